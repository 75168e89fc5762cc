"""The `sizes` property: one jitted function agrees with eager in each of a series of calls."""

import contextlib
import functools
from unittest import mock

import torch

import functrace as ft
from functrace.ir.symbols import state
from functrace.jitting.cache import CacheEntry
from functrace.testing.comparison import copied
from fuzz import eager
from fuzz.properties import Waiting
from fuzz.rounding import Mismatch, Outcome, Spread, compare

VARIANTS = ("values", "values", "values", "donation", "vmap", "grad", "remat", "jvp", "backward", "second")
_REFUSALS = (RuntimeError, IndexError, ValueError, ZeroDivisionError)


def _weighted(x):
    """A sum to which each element gives a different amount."""
    return (x * (torch.arange(x.numel()) % 7 - 2.5).to(x).view(x.shape)).sum()


def _loss(results):
    return sum(map(_weighted, results))


def _gradients(loss, leaves, **options):
    if not loss.requires_grad:
        return [torch.zeros_like(x) for x in leaves]
    return list(torch.autograd.grad(loss, leaves, materialize_grads=True, **options))


def _plain(variant, f, *arguments):
    *tensors, k = arguments
    if variant == "vmap":
        rows = [f(*(x[i] for x in tensors), k) for i in range(len(tensors[0]))]
        return [torch.stack(column) for column in zip(*rows, strict=True)]
    if variant in ("grad", "remat", "jvp"):
        loss = _loss(f(*[x.requires_grad_() for x in tensors], k))
        gradients = _gradients(loss, tensors)
        # The mean of nothing has no gradient to be NaN, but its tangent is.
        return [sum(x.sum() for x in gradients) + 0 * loss] if variant == "jvp" else gradients
    return f(*arguments)


def _transformed(variant, f, *arguments):
    *tensors, k = arguments
    if variant == "vmap":
        return ft.vmap(lambda *rows: f(*rows, k))(*tensors)
    if variant == "jvp":
        return [ft.jvp(lambda *xs: _loss(f(*xs, k)), tensors, list(map(torch.ones_like, tensors)))[1]]
    if variant in ("grad", "remat"):
        g = ft.remat(f) if variant == "remat" else f
        return list(ft.grad(lambda xs: _loss(g(*xs, k)))(tensors))
    return f(*arguments)


class Sizes:
    def __init__(self, trial, backend):
        self.trial, self.variant = trial, VARIANTS[trial.option // 2]
        self.plain = functools.partial(_plain, self.variant, trial.function())
        self.jitted = ft.jit(
            functools.partial(_transformed, self.variant, trial.function(ft)),
            backend=backend,
            dynamic=True if trial.option % 2 else None,
            donate_argnums=range(len(trial.calls[0]) - 1) if self.variant == "donation" else (),
        )
        self._expected, self._started, self._outcomes, self._reused = {}, {}, {}, set()

    def start(self, f, number):
        """Make a call. Returns a function that gives what is to be compared, after any backward pass."""
        *tensors, k = self.trial.calls[number]
        tensors = [copied(x).detach().requires_grad_(self.variant in ("backward", "second")) for x in tensors]
        eager.seed()
        results = [x if isinstance(x, torch.Tensor) else torch.tensor(x) for x in f(*tensors, k)]

        def finish():
            extra = [] if self.variant == "donation" else tensors
            if self.variant in ("backward", "second"):
                extra = _gradients(_loss(results), tensors, create_graph=self.variant == "second")
            if self.variant == "second":
                extra += _gradients(_loss([x * x for x in extra]), tensors)
            return [x.detach() for x in (*results, *extra)]

        return finish

    @contextlib.contextmanager
    def _noting_reuse(self, number):
        run = CacheEntry.run

        def noting(entry, *arguments):
            if entry.pattern:
                symbols = entry.pattern.symbols
                if any(state.binding.factor(x) != symbols.example.factor(x) for x in symbols.inputs):
                    self._reused.add(number)
            return run(entry, *arguments)

        with mock.patch.object(CacheEntry, "run", noting):
            yield

    def _check_refusal(self, number, error):
        """An empty tensor hides some faults from one side or the other, so those calls are not judged."""
        try:
            self.start(self.jitted, number)
        except _REFUSALS:
            return Outcome("raises as eager does")
        if self.variant in ("values", "donation") and all(x.numel() for x in self.trial.calls[number][:-1]):
            raise Mismatch(f"functrace raises nothing, but eager raises {error!r}")
        return Outcome("skipped")

    def _call(self, number):
        try:
            if number not in self._expected:
                self._expected[number] = self.start(self.plain, number)()
        except _REFUSALS as error:
            self._outcomes[number] = self._check_refusal(number, error)
            return
        with self._noting_reuse(number):
            self._started[number] = self.start(self.jitted, number)

    def _compare(self, number):
        expected = self._expected[number]
        spread = Spread(lambda: self.start(self.plain, number)(), expected)
        derivatives = () if self.variant in ("values", "donation", "vmap") else range(len(expected))
        self._outcomes[number] = compare(self._started.pop(number)(), expected, spread, derivatives)

    def _for_each(self, numbers, step):
        """It goes on past a call that waits, so that the kernels of all are compiled together."""
        waits = False
        for number in numbers:
            try:
                step(number)
            except Waiting:
                waits = True
            except Exception as error:
                error.add_note(f"In call {number} of the variant {self.variant}")
                raise
        if waits:
            raise Waiting

    def outcome(self):
        """All calls are made before any backward pass."""
        done = self._outcomes | self._started
        self._for_each([x for x in range(len(self.trial.calls)) if x not in done], self._call)
        self._for_each(sorted(self._started), self._compare)
        judged = {n: x for n, x in self._outcomes.items() if x.verdict in ("exact", "within rounding")}
        verdict = max((x.verdict for x in judged.values()), default="skipped: eager refuses each call")
        elements, unjudged = (sum(x[field] for x in judged.values()) for field in (1, 2))
        return Outcome(verdict, elements, unjudged, calls=len(judged), reused=len(self._reused & set(judged)))
