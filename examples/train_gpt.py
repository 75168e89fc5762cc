"""Train a small character-level GPT with functrace, after checking its gradients against torch.autograd."""

import argparse
import math
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import optree
import torch
import torch.nn.functional as F
from tqdm import tqdm

import functrace as ft

LAYERS, WIDTH, HEADS, CONTEXT, BATCH = 3, 96, 4, 64, 24
PEAK_RATE, WARMUP = 4e-3, 50


def initial_params(vocabulary):
    def matrix(rows, columns, scale=1.0):
        return torch.randn(rows, columns) * scale / math.sqrt(columns)

    def norm():
        return {"weight": torch.ones(WIDTH), "bias": torch.zeros(WIDTH)}

    def block():
        return {
            "attention_norm": norm(),
            "qkv": matrix(3 * WIDTH, WIDTH),
            "out": matrix(WIDTH, WIDTH, 0.3),
            "mlp_norm": norm(),
            "up": matrix(4 * WIDTH, WIDTH),
            "down": matrix(WIDTH, 4 * WIDTH, 0.3),
        }

    return {
        "tokens": matrix(vocabulary, WIDTH, 0.5),
        "positions": matrix(CONTEXT, WIDTH, 0.5),
        "blocks": [block() for _ in range(LAYERS)],
        "norm": norm(),
    }


def logits_of(params, tokens):
    """Plain torch code: nothing here knows about functrace."""
    h = F.embedding(tokens, params["tokens"]) + params["positions"][: tokens.shape[1]]
    for block in params["blocks"]:
        qkv = F.linear(F.layer_norm(h, (WIDTH,), **block["attention_norm"]), block["qkv"])
        q, k, v = (x.unflatten(-1, (HEADS, -1)).transpose(1, 2) for x in qkv.chunk(3, -1))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = h + F.linear(attended.transpose(1, 2).flatten(2), block["out"])
        hidden = F.linear(F.layer_norm(h, (WIDTH,), **block["mlp_norm"]), block["up"])
        h = h + F.linear(F.gelu(hidden, approximate="tanh"), block["down"])
    return F.linear(F.layer_norm(h, (WIDTH,), **params["norm"]), params["tokens"])


def loss_of(params, batch):
    return F.cross_entropy(logits_of(params, batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def autograd_value_and_grad(params, batch):
    leaves, tree = optree.tree_flatten(optree.tree_map(lambda x: x.detach().requires_grad_(), params))
    loss = loss_of(tree.unflatten(leaves), batch)
    return loss.detach(), tree.unflatten(torch.autograd.grad(loss, leaves))


def adam_step(value_and_grad):
    """A whole training step as a pure function. The rate and the step number are run-time floats."""

    def step(state, batch, rate, number):
        params, mean, square = state
        loss, grads = value_and_grad(params, batch)
        mean = optree.tree_map(lambda m, g: m.lerp(g, 0.1), mean, grads)
        square = optree.tree_map(lambda s, g: s.lerp(g * g, 0.01), square, grads)
        size = rate * (1 - 0.99**number) ** 0.5 / (1 - 0.9**number)
        params = optree.tree_map(lambda p, m, s: p - size * m / (s.sqrt() + 1e-8), params, mean, square)
        return (params, mean, square), loss

    return step


def check_gradients(params, batch):
    ours, theirs = ft.grad(loss_of)(params, batch), autograd_value_and_grad(params, batch)[1]
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)
    errors = optree.tree_leaves(
        optree.tree_map(lambda a, b: (a - b).abs().max() / b.abs().max(), ours, theirs)
    )
    print(f"All {len(errors)} gradients match torch.autograd (largest relative error {max(errors):.1e}).")


def sample(params, alphabet, prompt, length):
    tokens = prompt.tolist()
    for _ in range(length):
        logits = logits_of(params, torch.tensor([tokens[-CONTEXT:]]))[0, -1]
        tokens.append(torch.multinomial((logits / 0.7).softmax(0), 1).item())
    return "".join(alphabet[token] for token in tokens[len(prompt) :])


def step_times(steps, *args):
    times = {name: [] for name in steps}
    for _ in range(15):
        for name, step in steps.items():
            start = time.perf_counter()
            step(*args)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def read_text(parser, path):
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace") if path else "\n".join(topics.values())
    except OSError as error:
        parser.error(f"cannot read {path}: {error.strerror}")
    if len(text) <= CONTEXT + 1:
        parser.error(f"{path} is too short: it needs more than {CONTEXT + 1} characters")
    return text


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a text file (default: Python's own help topics)")
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    text = read_text(parser, options.text)

    torch.manual_seed(0)
    alphabet = sorted(set(text))
    number_of = {character: number for number, character in enumerate(alphabet)}
    windows = torch.tensor([number_of[character] for character in text]).unfold(0, CONTEXT + 1, 1)
    params = initial_params(len(alphabet))
    size = sum(leaf.numel() for leaf in optree.tree_leaves(params))
    print(f"A GPT of {size:,} parameters, on {len(text):,} characters.")

    def next_batch():
        return windows[torch.randint(len(windows), (BATCH,))]

    check_gradients(params, next_batch())
    step = ft.jit(adam_step(ft.value_and_grad(loss_of)))
    state = (params, *(optree.tree_map(torch.zeros_like, params) for _ in range(2)))
    losses = []
    with tqdm(range(1, options.steps + 1), desc="training", unit="step", mininterval=0.5) as progress:
        for number in progress:
            rate = PEAK_RATE * min(number / WARMUP, 1.05 - number / options.steps)
            state, loss = step(state, next_batch(), rate, float(number))
            losses.append(loss.item())
            progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)

    final = statistics.mean(losses[-20:])
    print(f"\nLoss: {losses[0]:.3f} at the start, {final:.3f} at the end.")
    print(f"\nA sample:\n{sample(state[0], alphabet, windows[0], 400)}\n")
    times = step_times(
        {"functrace": step, "eager": adam_step(autograd_value_and_grad)}, state, next_batch(), 1e-3, 9.0
    )
    print(
        f"One training step: {times['functrace'] * 1e3:.1f} ms with functrace, {times['eager'] * 1e3:.1f} ms "
        f"in eager torch ({times['eager'] / times['functrace']:.2f}x)."
    )
    return losses[0], final


if __name__ == "__main__":
    main()
