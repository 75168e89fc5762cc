"""Running the checks of one entry."""

import collections
import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

import functrace as ft
from conformance import checks
from conformance.checks import Check
from conformance.comparison import difference, widened
from conformance.samples import entries, fresh, sample_of, samples_of

MATCH, RAISES, WRONG = "match", "clear error", "WRONG"
LISTED = "listed"  # a difference that has its reason in a table
DERIVATIVES = ("vjp", "jvp", "second order")
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.bool, torch.complex128)


class Settings(NamedTuple):
    samples: int = 4  # for each dtype
    compiled_samples: int = 2  # how many of those the cpu backend runs too
    seed: int = 0


class Verdict(NamedTuple):
    aspect: str
    backend: str
    kind: str
    label: str = ""
    detail: str = ""


def _checks_of(entry: Any, settings: Settings) -> Iterator[tuple[Check, bool]]:
    """Each check, and whether the cpu backend runs it too."""
    dtypes = [dtype for dtype in DTYPES if dtype in entry.supported_dtypes("cpu")]
    widest = torch.float64 if torch.float64 in dtypes else next(iter(dtypes), None)
    for dtype in dtypes:
        samples = samples_of(entry, dtype, settings.samples, settings.seed)
        others = samples_of(entry, dtype, settings.samples, settings.seed, 1) if dtype == widest else []
        for number, sample in enumerate(samples):
            # Strides are a part of what is compiled, so the rearranged sample takes a turn too.
            is_rearranged = number == len(samples) - 1 and dtype == torch.float32
            on_cpu = number < settings.compiled_samples or (is_rearranged and settings.compiled_samples > 0)
            families = [checks.value_checks(entry, sample)]
            if dtype != torch.bfloat16:
                families.append(checks.derivative_checks(entry, sample, higher=dtype != torch.float32))
            if dtype == widest:
                families += [
                    checks.form_checks(entry, sample),
                    checks.vmap_checks(entry, sample, others[number]),
                ]
            for family in families:
                found: list[Check] = []
                with contextlib.suppress(Exception):  # making a check runs only eager code
                    found.extend(family)
                for check in found:
                    yield check, on_cpu and check.aspect not in ("strides", "writes")


def _observed(function: Callable[..., Any], arguments: Any) -> tuple[Any, Any]:
    """The result, and the arguments afterwards."""
    arguments = fresh(arguments)
    torch.manual_seed(1)
    return function(*arguments), arguments


class Expectation:
    def __init__(self, check: Check, coarsest: torch.dtype | None = None) -> None:
        self.check, self._coarsest = check, coarsest
        untouched = torch.manual_seed(1).get_state()
        self._eager = _observed(check.eager, check.arguments)
        self.draws = not torch.equal(untouched, torch.get_rng_state())

    @functools.cached_property
    def _exact(self) -> Any:
        with contextlib.suppress(Exception):
            return _observed(self.check.eager, widened(self.check.arguments))

    def judge(self, observed: tuple[Any, Any], backend: str) -> Verdict:
        aspect, label, *_, by_type = self.check
        problem = difference(
            observed, self._eager, lambda: self._exact, by_type, aspect in DERIVATIVES, self._coarsest
        )
        return Verdict(aspect, backend, WRONG if problem else MATCH, label, problem)

    def run(self, backend: str, jitted: bool = True) -> Verdict:
        aspect, label, ours, _, arguments, _ = self.check
        try:
            with mock.patch.dict(os.environ, FUNCTRACE_BACKEND=backend):
                observed = _observed(ft.jit(ours, backend=backend) if jitted else ours, arguments)
        except ft.errors.FunctraceError as error:
            return Verdict(aspect, backend, RAISES, label, str(error).splitlines()[0])
        except Exception as error:
            return Verdict(aspect, backend, WRONG, label, f"{type(error).__name__}: {error}")
        return self.judge(observed, backend)


def _run_together(expectations: list[Expectation], backend: str) -> list[Verdict]:
    """One function for all the checks, which then share a run of the C compiler."""

    def everything(*groups: Any) -> list[Any]:
        return [x.check.ours(*arguments) for x, arguments in zip(expectations, groups, strict=True)]

    try:
        arguments = [fresh(x.check.arguments) for x in expectations]
        results = ft.jit(everything, backend=backend)(*arguments)
    except Exception as error:
        alone = [x.run(backend) for x in expectations]
        if all(verdict.kind == MATCH for verdict in alone):
            alone.append(Verdict("values", backend, WRONG, "all samples together", repr(error)))
        return alone
    observed = zip(results, arguments, strict=True)
    return [x.judge(pair, backend) for x, pair in zip(expectations, observed, strict=True)]


def refusals(entry: Any, dynamic: bool | None = None) -> Iterator[Verdict]:
    """What eager refuses, we refuse."""
    cases = []
    with contextlib.suppress(Exception):
        cases.extend(entry.error_inputs_func(entry, "cpu"))
    for number, case in enumerate(cases):
        sample = sample_of(case.sample_input, f"error input {number}")
        call = functools.partial(sample.call, entry.op)
        if _error_of(call, sample.leaves) and (refusal := f"/{case.error_regex}/"):
            error = _error_of(ft.jit(call, backend="torch", dynamic=dynamic), sample.leaves)
            right = isinstance(error, case.error_type | ft.errors.FunctraceError)
            detail = "" if right else f"{error!r} where eager raises {case.error_type.__name__} {refusal}"
            yield Verdict("errors", "torch", MATCH if right else WRONG, sample.label, detail)


def _error_of(function: Callable[..., Any], leaves: list[Any]) -> Exception | None:
    try:
        function(fresh(leaves))
    except Exception as error:
        return error
    return None


def verdicts_of(name: str, settings: Settings) -> list[Verdict]:
    entry, verdicts = entries()[name], []
    compiled: dict[bool, list[Expectation]] = collections.defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        for check, on_cpu in list(_checks_of(entry, settings)):
            try:
                expectation = Expectation(check)
            except Exception:
                continue
            verdicts.append(expectation.run("torch"))
            if on_cpu and verdicts[-1].kind == MATCH:
                compiled[expectation.draws].append(expectation)
        verdicts += [expectation.run("cpu") for expectation in compiled[True]]
        verdicts += _run_together(compiled[False], "cpu") if compiled[False] else []
        return verdicts + list(refusals(entry))
