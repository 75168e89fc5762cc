"""Loops, branches and small linear algebra under `jit`, beside JAX and torch.func, in one run."""

import argparse
import functools
import inspect
import sys
import tempfile
import time

import torch

import functrace as ft
from benchmarks import namespaces
from benchmarks.programs import PROGRAMS
from benchmarks.startup import seconds_in_new_process
from benchmarks.timing import check_results, interleaved, machine, print_table

PEERS = ("JAX", "torch.func", "torch.compile")
# torch.compile would unroll the loops of the others.
COMPILED_BY_TORCH = ("small_factors",)
# JAX has another generator.
DRAWS = ("langevin",)


def contender(name, library, scale=1):
    """None if the library has no way to run the program."""
    make = PROGRAMS[name]
    _, size, *_ = inspect.signature(make).parameters.values()
    if library == "JAX":
        import jax

        jax.config.update("jax_enable_x64", True)
        return namespaces.jitted_by_jax(*make(namespaces.for_jax(), size.default * scale))
    if library == "torch.compile" and name not in COMPILED_BY_TORCH:
        return None
    function, args = make(
        namespaces.FUNCTRACE if library == "jit" else namespaces.TORCH_FUNC, size.default * scale
    )
    wrap = {"jit": ft.jit, "torch.compile": torch.compile}.get(library)
    return functools.partial(wrap(function) if wrap else function, *args)


def seeded(run):
    torch.manual_seed(0)
    return run()


def measure(name, peers, rounds):
    runs = {library: run for library in ("jit", *peers) if (run := contender(name, library))}
    reference = seeded(contender(name, "torch.func"))
    tolerance = 1e-3 if reference.dtype == torch.float32 else 1e-7
    for library, run in runs.items():
        if library != "JAX" or name not in DRAWS:
            check_results(f"{name} on {library}", seeded(run), reference, tolerance)
    return interleaved(runs | {"tenfold": contender(name, "jit", 10)}, rounds)


def print_first_result(name, library):
    run = contender(name, library)
    start = time.perf_counter()
    run()
    print(time.perf_counter() - start)


def first_result(name, library):
    with tempfile.TemporaryDirectory() as cache:
        return seconds_in_new_process("-m", __spec__.name, name, "--first-result-of", library, cache=cache)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PROGRAM", help=f"among {', '.join(PROGRAMS)}")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--first", action="store_true", help="add the seconds to the first result")
    parser.add_argument("--first-result-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(PROGRAMS):
        parser.error(f"unknown programs: {', '.join(sorted(unknown))}")
    if options.first_result_of:
        print_first_result(*options.names, options.first_result_of)
        return
    libraries, rows = ("jit", *options.peers), []
    for name in options.names or PROGRAMS:
        print(f"timing {name}", file=sys.stderr)
        seconds = measure(name, options.peers, options.rounds)
        best = min((seconds[peer] for peer in options.peers if peer in seconds), default=float("nan"))
        times = (f"{seconds[x] * 1e3:.3g}" if x in seconds else "" for x in libraries)
        ratios = f"{best / seconds['jit']:.2f}x", f"{seconds['tenfold'] / seconds['jit']:.1f}x"
        firsts = (f"{first_result(name, x):.2f} s" for x in ("jit", "JAX") * options.first)
        rows.append([f"`{name}`", *times, *ratios, *firsts])
    header = ["Program", *libraries, "Over the fastest peer", "At ten times the size"]
    print(f"{machine()}. Times in ms.\n")
    print_table(header + ["First result", "JAX's"] * options.first, rows)


if __name__ == "__main__":
    main()
