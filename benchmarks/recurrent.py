"""Two-layer bidirectional RNNs under `jit`, forward and backward, beside eager and its oneDNN kernels."""

import argparse
import sys
import tempfile
import time
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import functrace as ft
from benchmarks.startup import seconds_in_new_process
from benchmarks.timing import check_results, interleaved, machine, print_table


class Case(NamedTuple):
    kind: type
    steps: int
    rows: int
    width: int
    packed: bool = False


CASES = {
    "bilstm": Case(nn.LSTM, 100, 16, 64),
    "long": Case(nn.LSTM, 1000, 16, 64),
    "many_rows": Case(nn.LSTM, 100, 160, 64),
    "wide": Case(nn.LSTM, 100, 16, 256),
    "very_wide": Case(nn.LSTM, 100, 16, 640),
    "one_row": Case(nn.LSTM, 100, 1, 128),
    "packed": Case(nn.LSTM, 100, 16, 64, packed=True),
    "gru": Case(nn.GRU, 100, 16, 64),
    "rnn": Case(nn.RNN, 100, 16, 64),
}


def contenders(name):
    """A training step and an inference, each in eager and jitted."""
    kind, steps, rows, width, packed = CASES[name]
    torch.manual_seed(0)
    module, x = kind(width, width, 2, bidirectional=True), torch.randn(steps, rows, width)
    lengths = torch.linspace(steps, steps // 8, rows).long()

    def loss(x):
        outputs = module(pack_padded_sequence(x, lengths))[0].data if packed else module(x)[0]
        return outputs.square().mean()

    def training(f):
        return lambda: torch.autograd.grad(f(x), list(module.parameters()))

    def inference(f):
        return torch.no_grad()(lambda: f(x))

    functions = {"eager": loss, "jit": ft.jit(loss)}
    return {(use.__name__, key): use(f) for use in (training, inference) for key, f in functions.items()}


def first_gradient(name):
    with tempfile.TemporaryDirectory() as cache:
        return seconds_in_new_process("-m", __spec__.name, name, "--time-first", cache=cache)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"among {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--first", action="store_true", help="add the seconds to the first gradient, with no cache"
    )
    parser.add_argument("--time-first", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    if options.time_first:
        run = contenders(*options.names)["training", "jit"]
        start = time.perf_counter()
        run()
        print(time.perf_counter() - start)
        return
    rows = []
    for name in options.names or CASES:
        print(f"timing {name}", file=sys.stderr)
        runs = contenders(name)
        row = [f"`{name}`", " x ".join(map(str, CASES[name][1:4]))]
        for use in ("training", "inference"):
            check_results(f"{name}'s {use}", runs[use, "jit"](), runs[use, "eager"]())
            seconds = interleaved({key: runs[use, key] for key in ("eager", "jit")}, options.rounds)
            row += [
                *(f"{x * 1e3:.3g}" for x in seconds.values()),
                f"{seconds['eager'] / seconds['jit']:.2f}x",
            ]
        rows.append(row + ([f"{first_gradient(name):.2f} s"] if options.first else []))
    header = [
        "Case",
        "Steps x rows x width",
        "Training: eager",
        "jit",
        "Ratio",
        "Inference: eager",
        "jit",
        "Ratio",
    ]
    print(f"{machine()}. Times in ms.\n")
    print_table(header + ["First gradient"] * options.first, rows)


if __name__ == "__main__":
    main()
