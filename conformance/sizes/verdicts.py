"""Tracing the samples of one entry with symbolic sizes, and comparing calls at other sizes with eager."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import optree
import torch

import functrace as ft
from conformance.checks import DEFINITIONS, directions, is_inexact
from conformance.comparison import difference, widened
from conformance.samples import UNINITIALISED, Sample, entries, fresh, samples_of, tensors_in
from conformance.sizes.variations import dimensions, other_ints, other_sizes, with_sizes
from conformance.verdicts import MATCH, RAISES, WRONG, Settings, Verdict, refusals

RETRACES = "needs another trace"
Function = Callable[[list[Any]], Any]  # of a sample's leaves
_MAX_ELEMENTS = 20_000  # before each dimension is doubled
_BATCH = 11  # which few samples have as a size
# Eager itself reads or writes out of bounds if these get an empty or a smaller tensor than their sample has.
_MAY_ONLY_GROW = {
    *("_native_batch_norm_legit", "native_batch_norm", "grid_sampler_3d"),
    *(f"nn.functional.{name}" for name in ("ctc_loss", "multilabel_margin_loss", "pdist")),
}
_MAY_NOT_CHANGE = {"_segment_reduce"}


class _Form(NamedTuple):
    """One way to use an operator. `around(f, leaves)` calls either function, and stays outside `jit`."""

    aspect: str
    ours: Function
    eager: Function
    leaves: list[Any]
    around: Callable[[Function, list[Any]], Any] = lambda f, leaves: f(leaves)


class _Retrace(BaseException):
    """Not an Exception, which `jit` would take for the function's."""


def _inexact_results(sample: Sample, result: Any) -> list[torch.Tensor]:
    return list(filter(is_inexact, tensors_in(sample.for_gradients(result))))


def _gradients(ys: list[torch.Tensor], xs: list[torch.Tensor], cotangents: list[torch.Tensor]) -> list[Any]:
    total = sum((y * ct.conj()).sum().real for y, ct in zip(ys, cotangents, strict=True))
    if not (torch.is_tensor(total) and total.requires_grad):
        return [torch.zeros_like(x) for x in xs]
    return [x.to_dense() for x in torch.autograd.grad(total, xs, materialize_grads=True)]


def _forms(entry: Any, sample: Sample) -> Iterator[_Form]:
    positions = [] if entry.name in UNINITIALISED else sample.differentiable
    call = functools.partial(sample.call, entry.op)

    def defined(leaves: list[Any]) -> Any:
        result = call(leaves)  # which may refuse
        return sample.call(DEFINITIONS[entry.name], leaves) if entry.name in DEFINITIONS else result

    def with_backward(f: Function, leaves: list[Any]) -> Any:
        xs = [leaves[position].requires_grad_() for position in positions]
        result = f(leaves)
        ys = _inexact_results(sample, result) if xs else []
        return result, _gradients(ys, xs, directions(ys))

    def vjp(leaves: list[Any]) -> Any:
        others = [x.clone() if torch.is_tensor(x) else x for x in leaves]
        f = lambda xs: _inexact_results(sample, call(sample.replaced(positions, xs, others)))
        ys, pullback = ft.vjp(f, [leaves[position] for position in positions])
        return pullback([y.cos() for y in ys])[0]

    def eager_vjp(leaves: list[Any]) -> Any:
        leaves = fresh(leaves)
        xs = [leaves[position].requires_grad_() for position in positions]
        ys = _inexact_results(sample, defined(leaves))
        return _gradients(ys, xs, [y.detach().cos() for y in ys])

    def example(first: torch.Tensor, others: list[Any]) -> Any:
        return tensors_in(call([first, *(x.clone() if torch.is_tensor(x) else x for x in others)]))

    def vmap(leaves: list[Any]) -> Any:
        return ft.vmap(lambda x: example(x, leaves[1:]), randomness="different")(leaves[0])

    def loop(leaves: list[Any]) -> Any:
        return optree.tree_map(
            lambda *ys: torch.stack(ys), *[example(x.clone(), leaves[1:]) for x in leaves[0]]
        )

    yield _Form("values", call, defined, sample.leaves, with_backward)
    yield _Form("ints", call, defined, sample.leaves, with_backward)
    if positions:
        yield _Form("vjp", vjp, eager_vjp, sample.leaves)
    if torch.is_tensor(first := sample.leaves[0]) and first.layout == torch.strided:
        yield _Form("vmap", vmap, loop, [torch.stack([first] * _BATCH), *sample.leaves[1:]])


def _outcome(form: _Form, f: Function, leaves: list[Any]) -> Any:
    """The results and the arguments afterwards, or the error."""
    leaves = fresh(leaves)
    torch.manual_seed(1)
    try:
        return form.around(f, leaves), leaves
    except Exception as error:
        return error


class _Trial:
    """A jitted form. Its ints are arguments, and so symbols, only for the aspect "ints"."""

    def __init__(self, form: _Form, label: str, backend: str, by_type: bool) -> None:
        self._form, self._label, self._backend, self._by_type = form, label, backend, by_type
        constants = {i: x for i, x in enumerate(form.leaves) if type(x) is int and form.aspect != "ints"}
        filled = lambda leaves: form.ours([constants.get(i, x) for i, x in enumerate(leaves)])
        self._jitted = jitted = ft.jit(filled, backend=backend, dynamic=True)
        self._ours = lambda leaves: jitted([None if i in constants else x for i, x in enumerate(leaves)])

    def run(self, leaves: list[Any], change: str, may_trace: bool = False) -> Verdict | None:
        """None if there is nothing to compare."""
        form = self._form
        verdict = lambda kind, detail="": Verdict(
            form.aspect, self._backend, kind, f"{self._label} {change}", detail
        )
        untouched = torch.manual_seed(1).get_state()
        eager = _outcome(form, form.eager, leaves)
        is_refused = isinstance(eager, Exception)
        if is_refused and may_trace:
            return None
        draws = not torch.equal(untouched, torch.get_rng_state())
        forbidden = mock.patch.object(self._jitted, "_trace_and_run", side_effect=_Retrace)
        try:
            with contextlib.nullcontext() if may_trace else forbidden:
                ours = _outcome(form, self._ours, leaves)
        except _Retrace:
            return None if is_refused else verdict(RETRACES)
        if is_refused:
            is_right = isinstance(ours, type(eager) | ft.errors.FunctraceError)
            found = repr(ours) if isinstance(ours, Exception) else "a result"
            return None if is_right else verdict(WRONG, f"{found} where eager raises {eager!r}")
        if isinstance(ours, Exception):
            return verdict(RAISES if isinstance(ours, ft.errors.FunctraceError) else WRONG, repr(ours))
        exact = functools.cache(lambda: _outcome(form, form.eager, widened(leaves)))
        by_type = self._by_type or (draws and form.aspect == "vmap")
        known = lambda: None if isinstance(exact(), Exception) else exact()
        problem = difference(ours, eager, known, by_type, is_derivative=True)
        return verdict(WRONG if problem else MATCH, problem)


def _verdicts(form: _Form, trial: _Trial, may_shrink: bool) -> Iterator[Verdict | None]:
    first = trial.run(form.leaves, "as it is", may_trace=True)
    if first is None or first.kind != MATCH:
        yield first
        return
    has_ints = form.aspect == "ints"
    changes = other_sizes(form.leaves[:1] if form.aspect == "vmap" else form.leaves)
    for sizes in changes:
        is_safe = may_shrink or all(new > old for old, new in sizes.items())
        if is_safe and (form.aspect != "vmap" or _BATCH in sizes):
            yield trial.run(with_sizes(form.leaves, sizes, has_ints), f"with {sizes}")
    if has_ints and may_shrink:
        yield from (trial.run(leaves, f"with {change}") for change, leaves in other_ints(form.leaves))
    if form.aspect == "values" and may_shrink:
        known = dimensions(form.leaves)
        for size, small in zip((known[0], known[-1]), (0, 1), strict=True):
            leaves = with_sizes(form.leaves, {size: small}, ints_follow=False)
            verdict = trial.run(leaves, f"with {size} as {small}", may_trace=True)
            yield verdict and verdict._replace(aspect="small")


def _can_grow(x: torch.Tensor) -> bool:
    return x.layout == torch.strided and x.numel() <= _MAX_ELEMENTS


def _samples(entry: Any, settings: Settings) -> list[Sample]:
    """Those with the most distinct sizes, of some that the seed chooses."""
    dtypes = [
        x
        for x in (torch.float64, torch.float32, torch.int64, torch.complex128)
        if entry.supports_dtype(x, "cpu")
    ]
    found = (
        samples_of(entry, dtypes[0], 4 * settings.samples, settings.seed)
        if dtypes and entry.name not in _MAY_NOT_CHANGE
        else []
    )
    found = [x for x in found if all(map(_can_grow, tensors_in(x.leaves)))]
    return sorted(found, key=lambda sample: -min(len(dimensions(sample.leaves)), 3))[: settings.samples]


def verdicts_of(name: str, settings: Settings) -> list[Verdict]:
    entry, verdicts = entries()[name], []
    with warnings.catch_warnings(action="ignore"):
        for number, sample in enumerate(_samples(entry, settings)):
            for form in _forms(entry, sample):
                has_ints = any(type(x) is int for x in form.leaves)
                if has_ints if form.aspect == "ints" else dimensions(sample.leaves):
                    backend = "cpu" if number < settings.compiled_samples else "torch"
                    trial = _Trial(form, sample.label, backend, entry.name in UNINITIALISED)
                    verdicts += filter(None, _verdicts(form, trial, entry.name not in _MAY_ONLY_GROW))
        return verdicts + list(refusals(entry, dynamic=True))
