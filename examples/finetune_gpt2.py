"""Fine-tunes the pretrained DistilGPT2 under a memory budget, beside the same run in eager torch.

The model is transformers' own, unedited. The text is Python's reference manual, which ships with Python.
The first run downloads the weights (about 350 MB). Exits with an error if the two runs drift apart.
"""

import argparse
import copy
import sys
from pydoc_data.topics import topics

import torch
from torch.func import functional_call
from transformers import AutoModelForCausalLM, AutoTokenizer

import functrace as ft

TOLERANCE = 1e-3  # on the loss, in nats


def batches(name, steps, size, length):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    starts = torch.randint(len(tokens) - length, (steps, size, 1), generator=torch.Generator().manual_seed(0))
    return tokens[starts + torch.arange(length)]


def with_functrace(model, budget):
    """A function of a batch that sets each parameter's `.grad` and returns the loss."""

    def loss_fn(params, tokens):
        return functional_call(model, params, tokens, {"labels": tokens, "use_cache": False}).loss

    step = ft.jit(ft.value_and_grad(ft.remat(loss_fn, budget=budget)))
    params = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def differentiate(tokens):
        loss, grads = step(params, tokens)
        for name, parameter in model.named_parameters():
            parameter.grad = grads[name]
        return loss

    return differentiate


def with_autograd(model):
    def differentiate(tokens):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        return loss

    return differentiate


def train(model, differentiate, data):
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for index, tokens in enumerate(data):
        torch.manual_seed(index)  # so that both runs draw the same dropout masks
        loss = differentiate(tokens)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--budget", default="512MiB", help="for the temporaries of one gradient")
    options = parser.parse_args()

    data = batches(options.model, options.steps, options.batch, options.length)
    model = AutoModelForCausalLM.from_pretrained(options.model).train()
    twin = copy.deepcopy(model)
    runs = train(model, with_functrace(model, options.budget), data), train(twin, with_autograd(twin), data)
    print("step  functrace      eager")
    for step, (ours, theirs) in enumerate(zip(*runs, strict=True), 1):
        print(f"{step:4}  {ours:9.5f}  {theirs:9.5f}", flush=True)
        if not abs(ours - theirs) <= TOLERANCE:
            sys.exit(f"The losses differ by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
