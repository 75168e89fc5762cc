"""The support table."""

import collections
import re
import textwrap

import torch

from conformance.verdicts import MATCH, RAISES, WRONG, Settings, Verdict

Results = dict[str, list[Verdict]]

# What each aspect compares, and the percentage of the entries that must match.
ASPECTS = {
    "values": ("Results, and arguments after the call", 95),
    "vjp": ("`vjp` against `torch.autograd.grad`", 95),
    "jvp": ("`jvp` against the transpose of that, or else torch's forward mode", 90),
    "second order": ("`vjp` of `vjp` against double backward", 90),
    "vmap": ("`vmap` against a loop", 90),
    "writes": ("In-place and `out=` forms", 90),
    "strides": ("Strides of results while tracing", 90),
    "errors": ("Inputs that eager refuses are refused", 100),
}

_PAGE = """\
# Operator support

Any ATen operator or `torch.library.custom_op` can be traced. Common ones become functrace's own primitives,
which fuse. The rest become *opaque* equations, which `explain` lists as `.fallbacks`:

- One runs as a call of torch's kernel. Its types come from the meta kernel (`register_fake` for a custom
  operator), whose first use can import parts of `torch.compile` and take a few seconds.
- Where shapes depend on values, or a custom operator has no fake kernel, the operator also runs while
  tracing, and a guard holds the shapes. That cannot be done under `vmap` or inside `scan`.
- Its derivative is torch's own formula, traced, to any order that torch supports. Forward mode is the
  transpose of that formula, so it needs the formula to have a derivative itself.
- `vmap` uses the batching rule of torch or of `torch.library.register_vmap`, and without one calls it for each example.
- Calls of custom operators keep their order and are never merged, dropped or recomputed by `remat`. Tag one
  that draws random numbers with `torch.Tag.nondeterministic_seeded`, or reading its result draws twice.

## Conformance

`make conformance` writes this page. It ran the {count} entries of torch {version}'s OpInfo database on the CPU.

{table}

An entry counts in a row if eager can run that check, and matches only if every sample does.

- **Samples.** Up to {samples} per dtype, chosen by a seed, and one more with its tensors transposed or strided
  in memory. All run under `jit` on the `torch` backend. On the `cpu` backend the first {compiled} run, and the
  extra one in float32, except for the last three rows, which depend on tracing alone.
- **Dtypes.** Where the entry supports them, values use float32, float64, bfloat16, int64, bool and
  complex128; `vjp` float32, float64 and complex128; `jvp` and second order the last two; the rest float64.
- **Tolerance.** The defaults of `torch.testing.assert_close`. A result outside them still matches if it is
  within four times eager's own largest error, or four rounding units of the largest element, of eager's result
  in float64. A derivative may be finite where eager's is NaN.
- **Random operators** must give eager's numbers under the same seed. Under `vmap` they are compared by type,
  as are operators that leave memory uninitialised.
- **Two exceptions.** Eager's gradient of `as_strided_scatter` is wrong for its first argument. functrace gives
  the true one, and the oracle is a write through `as_strided`. For `cholesky` and `eigh`, torch's two modes
  agree only on Hermitian tangents, and `jvp` follows its forward mode.
- **Wrong** is a different result, a crash, or any error that is not a `functrace.errors.FunctraceError`.

`make conformance ARGS="'linalg.*' --samples 20 --seed 1"` checks some entries more deeply.

## Entries that raise

{reasons}
"""


def _worst(verdicts: list[Verdict], aspect: str) -> Verdict | None:
    own = [verdict for verdict in verdicts if verdict.aspect == aspect]
    return min(own, key=lambda verdict: (WRONG, RAISES, MATCH).index(verdict.kind), default=None)


def _counts(results: Results, aspect: str) -> collections.Counter[str]:
    return collections.Counter(x.kind for verdicts in results.values() if (x := _worst(verdicts, aspect)))


def missed_targets(results: Results) -> list[str]:
    counts = {aspect: _counts(results, aspect) for aspect in ASPECTS}
    return [
        aspect for aspect, count in counts.items() if 100 * count[MATCH] < ASPECTS[aspect][1] * count.total()
    ]


def summary(results: Results) -> str:
    rows = ["| Check | Entries | Match | Clear error | Wrong |", "|---|--:|--:|--:|--:|"]
    for aspect, (title, _) in ASPECTS.items():
        if count := _counts(results, aspect):
            share = f"{count[MATCH]} ({count[MATCH] / count.total():.1%})"
            rows.append(f"| {title} | {count.total()} | {share} | {count[RAISES]} | {count[WRONG]} |")
    return "\n".join(rows)


def _reason(message: str) -> str:
    """An error message without its particulars, so that entries with one cause share a row."""
    message = re.sub(r"\S+ INTERNAL ASSERT.*", "an assertion inside torch fails", message)
    message = re.sub(r"aten\.[\w.]*\w|(?<=derivative for )\S+|'\w+'", "…", message)
    return textwrap.shorten(re.sub(r"\b\d+\b", "N", message), 170, placeholder=" …").replace("|", "\\|")


def reasons(results: Results) -> str:
    grouped: dict[str, dict[str, list[str]]] = collections.defaultdict(dict)
    for name, verdicts in sorted(results.items()):
        failing = [x for aspect in ASPECTS if (x := _worst(verdicts, aspect)) and x.kind != MATCH]
        for verdict in failing[:1] if failing and failing[0].aspect == "values" else failing:
            grouped[_reason(verdict.detail)].setdefault(name, []).append(verdict.aspect)
    rows = ["| Error | Entries (checks) |", "|---|---|"]
    for reason, names in sorted(grouped.items(), key=lambda item: -len(item[1])):
        by_checks = collections.defaultdict(list)
        for name, aspects in names.items():
            by_checks[", ".join(aspects)].append(f"`{name}`")
        cell = "; ".join(f"{', '.join(group)} ({aspects})" for aspects, group in by_checks.items())
        rows.append(f"| {reason} | {cell} |")
    return "\n".join(rows)


def page(results: Results, settings: Settings) -> str:
    return _PAGE.format(
        count=len(results),
        version=torch.__version__.split("+")[0],
        table=summary(results),
        samples=settings.samples,
        compiled=settings.compiled_samples,
        reasons=reasons(results),
    )
