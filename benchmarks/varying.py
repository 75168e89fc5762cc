"""Work whose shapes, reads or leaves vary from call to call: `jit` beside eager, from an empty kernel cache.

Each item runs in eager and under `jit`, in turn, and the results are compared. A ratio is eager's time over
`jit`'s. "Late" is the second half of the items.
"""

import argparse
import copy
import inspect
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import functrace as ft
from benchmarks.timing import check_results, machine, print_table


class Work(NamedTuple):
    """`eager` and `ours` each take an item, and return what is compared."""

    eager: Callable
    ours: Callable
    items: Iterable
    align: Callable = lambda: None  # after each item, so that rounding does not lead the two apart


def _llama(use_cache):
    import transformers

    transformers.logging.set_verbosity_error()
    config = transformers.LlamaConfig(
        vocab_size=8000,
        hidden_size=256,
        intermediate_size=688,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=use_cache,
    )
    return transformers.LlamaForCausalLM(config)


def _distinct(low, high, count):
    """In a random order. None repeats, unless there are too few."""
    sizes = random.sample(range(low, high + 1), high + 1 - low)
    return [sizes[i % len(sizes)] for i in range(count)]


def _training(model, loss, items):
    """A step is the forward pass, the backward pass and SGD. Each side has its own copy of `model`."""

    def step_of(module):
        optimizer = torch.optim.SGD(module.parameters(), lr=1e-3)

        def step(item):
            optimizer.zero_grad()
            value = loss(module, item)
            value.backward()
            optimizer.step()
            return value.detach(), [p.grad for p in module.parameters()]

        return step

    reference = copy.deepcopy(model)
    steps = step_of(reference), step_of(ft.jit(model))
    return Work(*steps, items, lambda: model.load_state_dict(reference.state_dict()))


def llama(count=100):
    """Training steps, each on 4 padded rows of another length from 20 to 180."""

    def batch(length):
        ids = torch.randint(3, 8000, (4, length))
        mask = (torch.arange(length) < torch.linspace(length, length * 0.6, 4)[:, None]).long()
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}

    batches = map(batch, _distinct(20, 180, count))
    return _training(_llama(use_cache=False), lambda model, batch: model(**batch).loss, batches)


def graphs(count=200, width=64, layers=3):
    """Gradients of a message-passing network, on 500 to 1,500 nodes with 8 edges each, beside `torch.func`."""

    def loss(params, x, sources, targets):
        for message, update in params:
            received = torch.zeros_like(x).index_add(0, targets, F.silu((x @ message)[sources] - x[targets]))
            x = F.layer_norm(x + received @ update, (width,))
        return x[:, 0].square().mean()

    def graph(nodes):
        return torch.randn(nodes, width), *(torch.randint(nodes, (8 * nodes,)) for _ in range(2))

    params = [[torch.randn(width, width) / width**0.5 for _ in range(2)] for _ in range(layers)]
    eager, ours = torch.func.grad(loss), ft.jit(ft.grad(loss))
    items = map(graph, _distinct(500, 1500, count))
    return Work(lambda item: eager(params, *item), lambda item: ours(params, *item), items)


def generate(count=40, tokens=48):
    """Greedy decoding with the default cache, from prompts of different lengths."""

    def decoder(module):
        options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        return lambda ids: module.generate(ids, attention_mask=torch.ones_like(ids), **options)

    model = _llama(use_cache=True).eval()
    prompts = (torch.randint(3, 8000, (1, length)) for length in _distinct(20, 180, count))
    return Work(decoder(copy.deepcopy(model)), decoder(ft.jit(model)), prompts)


class Experts(nn.Module):
    def __init__(self, width=64, experts=8):
        super().__init__()
        self.router = nn.Linear(width, experts)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(experts)
        )

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        total = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            total.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return total


def experts(count=200):
    """Training steps of a mixture of 8 experts, routed by `where` and `index_add_`."""
    items = (torch.randn(256, 64) for _ in range(count))
    return _training(Experts(), lambda model, x: F.mse_loss(model(x), x), items)


class Tagger(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.lstm, self.head = nn.LSTM(width, width, bidirectional=True), nn.Linear(2 * width, 1)

    def forward(self, x, lengths):
        states, _ = self.lstm(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return self.head(pad_packed_sequence(states)[0])


def bilstm(count=200):
    """Training steps of a packed bidirectional LSTM, on 16 sequences with new lengths of up to 40."""

    def batch():
        lengths = torch.randint(5, 41, (16,))
        return torch.randn(int(lengths.max()), 16, 64), lengths

    items = (batch() for _ in range(count))
    return _training(Tagger(), lambda model, item: model(*item).square().mean(), items)


def dopri5(count=200, width=16):
    """Solving a neural ODE with torchdiffeq's adaptive steps, and its gradient, with new parameters each time."""
    from torchdiffeq import odeint

    start, times = torch.randn(32, width), torch.linspace(0, 2, 3)

    def loss(inner, outer):
        path = odeint(lambda t, y: torch.tanh(y @ inner) @ outer, start, times, rtol=1e-5, atol=1e-6)
        return path.square().mean()

    def gradient_of(f):
        def value_and_gradient(params):
            value = f(*params)
            return value.detach(), torch.autograd.grad(value, params)

        return value_and_gradient

    def parameters():
        scale = random.uniform(1, 2) / width**0.5
        return [(torch.randn(width, width) * scale).requires_grad_() for _ in range(2)]

    return Work(gradient_of(loss), gradient_of(ft.jit(loss)), (parameters() for _ in range(count)))


def floats(count=20, leaves=10_000):
    """Calls with many floats among the arguments. All but the first are cached."""

    def f(item):
        x, rates = item
        return x * rates[-1]

    items = ((torch.randn(8), [random.random() for _ in range(leaves)]) for _ in range(count))
    return Work(f, ft.jit(f), items)


def views(count=20, leaves=1_000):
    """Calls that write to many views of one buffer. All but the first are cached."""

    def add(rows, step):
        for row in rows:
            row.add_(step)

    def on_a_buffer(f):
        buffer = torch.zeros(leaves, 8)
        rows = list(buffer)
        return lambda step: (f(rows, step), buffer)

    return Work(on_a_buffer(add), on_a_buffer(ft.jit(add)), (torch.randn(8) for _ in range(count)))


WORKS = {f.__name__: f for f in (llama, graphs, generate, experts, bilstm, dopri5, floats, views)}


def measure(name, work):
    """Seconds for each item, in eager and under `jit`. The two take turns to go first."""
    seconds, results = {"eager": [], "ours": []}, {}
    for number, item in enumerate(work.items):
        for side in ("eager", "ours")[:: 1 if number % 2 else -1]:
            start = time.perf_counter()
            results[side] = getattr(work, side)(item)
            seconds[side].append(time.perf_counter() - start)
        check_results(f"Item {number} of {name}", results["ours"], results["eager"])
        work.align()
    return seconds["eager"], seconds["ours"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORK", help=f"among {', '.join(WORKS)}; by default all")
    parser.add_argument("--items", type=int, help="for each work, in place of its own number")
    parser.add_argument("--tokens", type=int, help="that `generate` adds to each prompt")
    parser.add_argument("--leaves", type=int, help="of `floats` and `views`")
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKS):
        parser.error(f"unknown work: {', '.join(sorted(unknown))}")
    rows = []
    for name in options.names or WORKS:
        print(f"running {name}", file=sys.stderr)
        random.seed(0)
        torch.manual_seed(0)
        sizes = {"count": options.items, "tokens": options.tokens, "leaves": options.leaves}
        taken = inspect.signature(WORKS[name]).parameters
        with tempfile.TemporaryDirectory() as cache:
            os.environ["FUNCTRACE_CACHE_DIR"] = cache
            ft.clear_caches()
            work = WORKS[name](**{key: size for key, size in sizes.items() if size and key in taken})
            eager, ours = measure(name, work)
        late_eager, late_ours = (statistics.mean(side[len(side) // 2 :]) for side in (eager, ours))
        times = (f"{value * 1e3:.2f}" for value in (late_eager, late_ours))
        ratios = (f"{value:.3g}x" for value in (sum(eager) / sum(ours), late_eager / late_ours))
        rows.append([f"`{name}`", len(eager), *times, *ratios])
    print(f"{machine()}.\n")
    print_table(["Work", "Items", "Eager, late (ms)", "`jit`, late (ms)", "Whole run", "Late"], rows)


if __name__ == "__main__":
    main()
