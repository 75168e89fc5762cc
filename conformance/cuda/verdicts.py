"""Running the checks of one entry for CUDA.

Fake tensors give eager's types by meta kernels, and the virtual GPU gives types and values by the CPU's kernels.
Both run CUDA's own autocast and composites.
"""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import functrace as ft
from conformance import checks
from conformance.cuda.cases import Case, cases_of, cpu_cases_of, cuda_entries
from conformance.cuda.exceptions import CUDA_DIFFERS, KNOWN, META_DIFFERS, reason_in
from conformance.samples import fresh, tensors_in
from conformance.verdicts import LISTED, MATCH, RAISES, WRONG, Expectation, Settings, Verdict
from tests.cuda.emulator import emulated

_NO_KERNEL = re.compile("not implemented for|doesn't support tensors of type|Could not run")


def _described(result: Any) -> list[str]:
    """Only the strides that address anything are shown."""

    def describe(x: torch.Tensor) -> str:
        strides = [
            step if size > 1 and x.numel() else 0 for size, step in zip(x.shape, x.stride(), strict=True)
        ]
        return f"{x.dtype}{list(x.shape)} on {x.device} by {strides}".replace("torch.", "")

    return [describe(x) for x in tensors_in(result) if x.layout == torch.strided]


def _outcome(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return error.with_traceback(None)


def _on_fake_tensors(case: Case) -> list[str]:
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        leaves = [mode.from_tensor(x) if torch.is_tensor(x) else x for x in case.sample.leaves]
        return _described(case(leaves))


def _while_tracing(case: Case) -> list[str]:
    """Nothing runs, so this needs no kernel."""
    seen: list[str] = []
    ft.eval_shape(lambda leaves: seen.extend(_described(case(leaves))), fresh(case.sample.leaves))
    return seen


def _shown(outcome: Any) -> str:
    return " ".join(repr(outcome).split())[:200]


def _compared(aspect: str, label: str, ours: Any, expected: Any, oracle: str) -> Verdict:
    if ours == expected or (isinstance(ours, Exception) and isinstance(expected, Exception)):
        return Verdict(aspect, "torch", MATCH, label)
    if isinstance(ours, ft.errors.FunctraceError):
        return Verdict(aspect, "torch", RAISES, label, str(ours).splitlines()[0])
    return Verdict(aspect, "torch", WRONG, label, f"{_shown(ours)} where {oracle} gives {_shown(expected)}")


def _types(case: Case, is_virtual: bool) -> Iterator[Verdict]:
    """A real GPU is the only oracle that it needs."""
    label, leaves = case.sample.label, case.sample.leaves
    eager = _outcome(lambda: _described(case(fresh(leaves))))
    lacks_kernel = is_virtual and isinstance(eager, Exception) and _NO_KERNEL.search(str(eager))
    if isinstance(eager, Exception) and not (lacks_kernel and case.is_supported):
        # Meta kernels check little. A call that is opaque raises when it runs.
        yield _compared(
            "errors", label, _outcome(ft.jit(case.__call__, backend="torch"), fresh(leaves)), eager, "eager"
        )
        return
    ours = _outcome(_while_tracing, case)
    fake = _outcome(_on_fake_tensors, case) if is_virtual else eager
    if not isinstance(fake, Exception) and (lacks_kernel or reason_in(CUDA_DIFFERS, case.entry.full_name)):
        yield _compared("types", label, ours, fake, "a fake tensor")
    elif not lacks_kernel:
        yield _compared("types", label, ours, eager, "eager")
        if (
            fake != eager
            and not isinstance(fake, Exception)
            and not reason_in(META_DIFFERS, case.entry.full_name)
        ):
            yield _compared("types", label, ours, fake, "a fake tensor")


def _values(case: Case, backend: str) -> Iterator[Verdict]:
    found = list(checks.value_checks(case, case.sample))
    with contextlib.suppress(Exception):  # making a check runs only eager code
        found.extend(checks.derivative_checks(case, case.sample, higher=False))
    for check in found:
        try:
            expectation = Expectation(check, case.coarsest if check.aspect == "vjp" else None)
        except Exception:
            continue
        # Recording what jit must guard takes longer than all the rest, and a vjp is traced without it.
        yield expectation.run(backend, jitted=check.aspect != "vjp")


def _without_values(case: Case, differentiated: bool) -> Callable[[], Any]:
    """A function that gives the types of the results and the gradients, and holds no tensor."""
    leaves = [
        ft.TensorType(tuple(x.shape), x.dtype, x.device) if torch.is_tensor(x) else x
        for x in case.sample.leaves
    ]
    positions = case.sample.differentiable if differentiated else []
    case = case._replace(sample=case.sample._replace(leaves=[]))

    def f(leaves: list[Any], _: Any) -> Any:
        call = lambda xs: tensors_in(case(case.sample.replaced(positions, xs, leaves)))
        if not positions:
            return call([])
        floats = lambda xs: [y for y in call(xs) if y.is_floating_point() or y.is_complex()]
        results, pullback = ft.vjp(floats, [leaves[i] for i in positions])
        return results, pullback(results)

    # A factory has no argument of its own that names the device.
    return lambda: _outcome(ft.eval_shape, f, leaves, ft.TensorType((), torch.bool, "cuda"))


def _judged(case: Case, backend: str, is_virtual: bool) -> list[Verdict]:
    verdicts = list(_types(case, is_virtual))
    return [*verdicts, *_values(case, backend)] if all(x.kind == MATCH for x in verdicts) else verdicts


def _excused(name: str, verdict: Verdict) -> Verdict:
    reason = verdict.kind == WRONG and reason_in(KNOWN, f"{name}: {verdict.aspect}, {verdict.label}")
    return verdict._replace(kind=LISTED, detail=reason) if reason else verdict


def verdicts_on_gpu(name: str, settings: Settings) -> list[Verdict]:
    """With the cuda backend, on the GPU that is there."""
    with warnings.catch_warnings(action="ignore"):
        cases = list(cases_of(cuda_entries()[name], settings.samples, settings.seed))
        return [_excused(name, x) for case in cases for x in _judged(case, "cuda", is_virtual=False)]


def verdicts_of(name: str, settings: Settings) -> list[Verdict]:
    """On the virtual GPU, then with the GPU absent, and under the CPU's autocast."""
    entry, verdicts, later = cuda_entries()[name], [], []
    with warnings.catch_warnings(action="ignore"):
        with emulated({}):
            for case in list(cases_of(entry, settings.samples, settings.seed)):
                own = _judged(case, "torch", is_virtual=True)
                matching = {x.aspect for x in own if x.kind == MATCH}
                if case.autocast and "values" in matching and len(later) < settings.samples:
                    types = _without_values(case, "vjp" in matching)
                    later.append((case.sample.label, types, types()))
                verdicts += own
        verdicts += [_compared("absent", label, types(), present, "a GPU") for label, types, present in later]
        for case in list(cpu_cases_of(entry, settings.samples, settings.seed)):
            verdicts += [x._replace(aspect="cpu") for x in _values(case, "torch")]
    return [_excused(name, verdict) for verdict in verdicts]
