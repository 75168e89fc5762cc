"""A program with a symbolic size beside one that is made for its size, on the workloads of `speed`.

The symbolic one is traced and planned at a smaller size than the one at which both are timed.
"""

import argparse
import functools
import inspect

import functrace as ft
from benchmarks import workloads
from benchmarks.contenders import functrace_function
from benchmarks.timing import ROUNDS, check_results, interleaved, machine, print_table

# The parameter of each workload that varies.
SIZES = {
    **dict.fromkeys(("cross_entropy", "narrow_nll", "norm_gelu", "clipped_sum"), "rows"),
    **dict.fromkeys(("tiny_mlp", "per_sample", "pinn"), "batch"),
    **dict.fromkeys(("gpt", "ode", "plain_attention"), "length"),
    "mixture": "points",
}


def contenders(name, size):
    """The two programs, as functions of no arguments."""
    function, args = functrace_function(name, **{SIZES[name]: size})
    traces = []
    symbolic = ft.jit(lambda *args: traces.append(None) or function(*args))
    for smaller in (size * 3 // 4 - 1, size * 7 // 8 - 1):
        symbolic(*functrace_function(name, **{SIZES[name]: smaller})[1])
    fixed = ft.jit(lambda *args: function(*args), dynamic=False)
    check_results(f"{name} with a symbolic size", symbolic(*args), fixed(*args))
    if len(traces) != 2:
        raise SystemExit(f"The symbolic trace of {name} does not serve another size.")
    return {"fixed": functools.partial(fixed, *args), "symbolic": functools.partial(symbolic, *args)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"among {', '.join(SIZES)}; by default all")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(SIZES):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    rows = []
    for name in options.names or SIZES:
        size = inspect.signature(getattr(workloads, name)).parameters[SIZES[name]].default
        fixed, symbolic = interleaved(contenders(name, size), options.rounds).values()
        times = (f"{seconds * 1e3:.3g}" for seconds in (fixed, symbolic))
        rows.append([f"`{name}`", f"{SIZES[name]} = {size:,}", *times, f"{symbolic / fixed:.2f}"])
    print(f"{machine()}.\n")
    print_table(["Workload", "Symbol", "Made for its size (ms)", "Symbolic (ms)", "Ratio"], rows)


if __name__ == "__main__":
    main()
