"""The properties. Each is a way to run a trial in eager, a way to run it in functrace, and a comparison."""

import functools
import itertools
import re

import torch

import functrace as ft
from functrace.testing.comparison import copied
from fuzz import eager
from fuzz.rounding import MAX_RUNS, Mismatch, Outcome, Spread, compare
from tests.support import primitives
from tests.support.interpreter import interpreted, reloaded
from tests.support.laplacians import eager_laplacian


class Waiting(BaseException):
    """For a kernel to be compiled. Not an `Exception`, so that nothing on the way takes it for a failure."""


class Skipped(Exception):
    """Eager has no answer to compare with. The message says why."""


def _is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def _share_memory(x, y):
    return x.numel() and y.numel() and x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()


def _floats(values):
    return list(filter(_is_float, values))


def _with_floats(values, floats):
    given = iter(floats)
    return [next(given) if _is_float(x) else x for x in values]


def _directions(like, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in like]


def _autograd(f, arguments, cotangents):
    """The results of `f`, then the gradient of each float argument."""
    leaves = [x.detach().requires_grad_() for x in _floats(arguments)]
    results = f(*_with_floats(arguments, leaves))
    pairs = [(y, ct) for y, ct in zip(_floats(results), cotangents, strict=True) if y.requires_grad]
    gradients = [torch.zeros_like(x) for x in leaves]
    if pairs:
        outputs, seeds = zip(*pairs, strict=True)
        gradients = torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)
    return [x.detach() for x in (*results, *gradients)]


def _vjp(f, arguments, cotangents):
    """The same, by functrace."""

    def of_floats(*floats):
        results = f(*_with_floats(arguments, floats))
        return _floats(results), results

    _, pullback, results = ft.vjp(of_floats, *_floats(arguments), has_aux=True)
    return [*results, *pullback(cotangents)]


def _loop(f, in_dims, arguments):
    size = arguments[0].shape[in_dims[0]]
    pairs = list(zip(arguments, in_dims, strict=True))
    rows = [f(*(x if dim is None else x.select(dim, i) for x, dim in pairs)) for i in range(size)]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def _first_example(trial):
    pairs = zip(trial.arguments, trial.in_dims, strict=True)
    return [x if dim is None else x.select(dim, 0) for x, dim in pairs]


class Values:
    """`jit(f)` gives eager's results and writes, or raises eager's error."""

    derivatives = ()  # their positions among the results

    def __init__(self, trial, backend):
        self.trial, self.backend = trial, backend
        self.plain, self.traced = trial.function(), trial.function(ft)
        self._jitted = {}

    def eager(self, *arguments):
        return self.plain(*arguments)

    def ours(self, *arguments):
        return self.traced(*arguments)

    def call(self, f):
        arguments = list(map(copied, self.trial.arguments))
        eager.seed()
        results = f(*arguments)
        return [*results, *(x for x in arguments if isinstance(x, torch.Tensor))]

    def jitted(self, f):
        """Kept, so that a check that has had to wait for its kernels does not trace again."""
        if f not in self._jitted:
            self._jitted[f] = ft.jit(f, backend=self.backend)
        return self._jitted[f]

    def run(self):
        return self.call(self.jitted(self.ours))

    @functools.cached_property
    def expected(self):
        return self.call(self.eager)

    @functools.cached_property
    def spread(self):
        return Spread(lambda: self.call(self.eager), self.expected)

    def outcome(self):
        try:
            expected = self.expected
        except (RuntimeError, IndexError) as error:
            return self.check_refusal(error)
        actual = self.run()
        outcome = compare(actual, expected, self.spread, self.derivatives)
        self.check_memory(actual, expected)
        return outcome

    def check_memory(self, actual, expected):
        """Results share memory only where eager's do."""
        for (i, x), (j, y) in itertools.combinations(enumerate(actual), 2):
            if _share_memory(x, y) and not _share_memory(expected[i], expected[j]):
                raise Mismatch(f"results {i} and {j} share memory")

    def check_refusal(self, error):
        if self.backend == "cuda" and str(error) == "ZeroDivisionError":
            raise Skipped("a GPU divides by zero unchecked")  # the emulated one has the CPU's kernel
        try:
            self.run()
        except type(error):
            return Outcome("raises as eager does")
        raise Mismatch(f"functrace raises nothing, but eager raises {error!r}")


class Gradient(Values):
    """`vjp` gives autograd's gradients."""

    def example(self):
        return self.call(self.plain)[: -sum(isinstance(x, torch.Tensor) for x in self.trial.arguments)]

    @functools.cached_property
    def cotangents(self):
        results = self.example()
        self.derivatives = range(len(results), len(results) + len(_floats(self.trial.arguments)))
        return _directions(_floats(results), 1)

    def eager(self, *arguments):
        return _autograd(self.plain, arguments, self.cotangents)

    def ours(self, *arguments):
        return _vjp(self.traced, arguments, self.cotangents)

    def outcome(self):
        if re.search(r"addcmul\(.*value=-", self.trial.source) and "uint8" in repr(self.trial):
            raise Skipped("autograd's addcmul wraps a negative multiple of uint8")
        _ = self.cotangents  # made now, since that resets the generator
        return super().outcome()

    def check_refusal(self, error):
        if self.backend == "cuda" and str(error) == "ZeroDivisionError":
            raise Skipped("a GPU divides by zero unchecked")  # the emulated one has the CPU's kernel
        raise Skipped("autograd refuses the program")


class Backward(Gradient):
    """So does autograd, through `jit(f)`."""

    def run(self):
        return self.call(lambda *arguments: _autograd(self.jitted(self.traced), arguments, self.cotangents))


class Remat(Gradient):
    """So does `vjp` of `remat(f)`. It also keeps the ties and masks that the same backend finds without `remat`."""

    budget = 1

    def rematerialized(self, *arguments):
        option = self.trial.option
        policy = ft.policies.dots_saveable if option % 3 == 1 else None
        f = ft.remat(self.traced, policy=policy, budget=self.budget if option == 11 else None)
        return _vjp(f, arguments, self.cotangents)

    def run(self):
        try:
            self.results = self.call(self.jitted(self.rematerialized))
        except ft.errors.BudgetError as error:
            self.budget, self._jitted = error.minimum, {}
            self.results = self.call(self.jitted(self.rematerialized))
        return self.results

    def outcome(self):
        outcome = super().outcome()
        spread = Spread(lambda: self.call(self.eager), self.expected, functions=False)
        plain = Gradient.run(self)
        for position in self.derivatives:  # the noise says nothing of elements that are not finite in eager
            plain[position] = plain[position].where(self.expected[position].isfinite(), torch.nan)
        without = compare(self.results, plain, spread, self.derivatives)
        return outcome if without.elements else without


class Adjoint(Gradient):
    """For random `t` and `c`, `c · jvp(t)` equals `vjp(c) · t`."""

    @functools.cached_property
    def tangents(self):
        return _directions(_floats(self.trial.arguments), 2)

    def ours(self, *arguments):
        def of_floats(*floats):
            return _floats(self.traced(*_with_floats(arguments, floats)))

        primals = _floats(arguments)
        if self.trial.option % 3:
            pushed = ft.jvp(of_floats, primals, self.tangents)[1]
        else:
            pushed = ft.linearize(of_floats, *primals)[1](*self.tangents)
        return [*pushed, *ft.vjp(of_floats, *primals)[1](self.cotangents)]

    def outcome(self):
        cotangents, tangents = self.cotangents, self.tangents
        try:
            gradients = [self.expected[position] for position in self.derivatives]
        except RuntimeError as error:
            return self.check_refusal(error)
        results = self.run()
        pulled = results[len(cotangents) :][: len(tangents)]
        forward = torch.cat(
            [torch.zeros(1), *((c.double() * y).flatten() for c, y in zip(cotangents, results, strict=False))]
        )
        reverse = torch.cat([(t.double() * x).flatten() for t, x in zip(tangents, pulled, strict=True)])
        if not all(x.isfinite().all() for x in (forward, reverse, *gradients)):
            raise Skipped("a derivative is not finite")
        least = max(torch.finfo(x.dtype).eps for x in cotangents + tangents)
        while True:
            slack = (
                t.abs() * self.spread.tolerance(p) for t, p in zip(tangents, self.derivatives, strict=True)
            )
            allowed = sum(x.nan_to_num(torch.inf, torch.inf).sum() for x in slack)
            allowed += least * (forward.abs().sum() + reverse.abs().sum())
            if allowed.isinf():
                raise Skipped("rounding decides whether a derivative is finite")
            if (forward.sum() - reverse.sum()).abs() <= allowed:
                return Outcome("within rounding", 1)
            if self.spread.runs == MAX_RUNS:
                raise Mismatch(
                    f"forward mode gives {forward.sum()}, and reverse {reverse.sum()} ± {allowed:.3g}"
                )
            self.spread.widen()


class Laplacian(Gradient):
    """Over a plane through the arguments, `laplacian` of a random sum of the results equals autograd's, twice."""

    @functools.cached_property
    def slopes(self):
        return [_directions(_floats(self.trial.arguments), seed) for seed in (2, 3)]

    def _on_plane(self, f, arguments, point):
        triples = zip(_floats(arguments), *self.slopes, strict=True)
        moved = [x + point[0].to(x.dtype) * u + point[1].to(x.dtype) * v for x, u, v in triples]
        pairs = zip(_floats(f(*_with_floats(arguments, moved))), self.cotangents, strict=True)
        return sum(((c * y).sum().double() for y, c in pairs), point.square().sum())

    def eager(self, *arguments):
        on_plane = functools.partial(self._on_plane, self.plain, arguments)
        return [x.detach() for x in eager_laplacian(on_plane, torch.zeros(2, dtype=torch.float64))]

    def ours(self, *arguments):
        return ft.laplacian(self._on_plane, 2)(self.traced, arguments, torch.zeros(2, dtype=torch.float64))

    def outcome(self):
        _ = self.cotangents, self.slopes
        try:
            expected = self.expected[:3]
        except RuntimeError as error:
            return self.check_refusal(error)
        actual = self.run()[:3]
        if not all(x.isfinite().all() for x in (*actual[1:], *expected)):
            raise Skipped("a derivative is not finite")
        return compare(actual, expected, self.spread, range(3))


class Vmap(Values):
    """`vmap(f)` equals a Python loop."""

    def eager(self, *arguments):
        return _loop(self.plain, self.trial.in_dims, arguments)

    def ours(self, *arguments):
        chunk_size = 2 if self.trial.option >= 10 else None
        return ft.vmap(self.traced, self.trial.in_dims, chunk_size=chunk_size)(*arguments)


class VmapGradient(Gradient):
    """`vmap` of `vjp` equals a loop over autograd."""

    def example(self):
        return self.plain(*_first_example(self.trial))

    def eager(self, *arguments):
        return _loop(super().eager, self.trial.in_dims, arguments)

    def ours(self, *arguments):
        return ft.vmap(super().ours, self.trial.in_dims)(*arguments)


class VmapDraws(Values):
    """With random operators, `vmap(f)` equals `torch.func.vmap(f)` under the same seed."""

    def __init__(self, trial, backend):
        super().__init__(trial, backend)
        self.dtypes = [x.dtype for x in self.plain(*_first_example(trial))]

    def _mapped(self, vmap, f, arguments):
        return vmap(f, self.trial.in_dims, randomness="same" if self.trial.option % 2 else "different")(
            *arguments
        )

    def eager(self, *arguments):
        results = self._mapped(torch.func.vmap, self.plain, arguments)
        if [x.dtype for x in results] != self.dtypes:
            raise Skipped("torch.func.vmap promotes a batched 0-dim tensor as eager does not")
        return results

    def ours(self, *arguments):
        return self._mapped(ft.vmap, self.traced, arguments)

    def check_refusal(self, error):
        if self.backend == "cuda" and str(error) == "ZeroDivisionError":
            raise Skipped("a GPU divides by zero unchecked")  # the emulated one has the CPU's kernel
        raise Skipped("torch.func.vmap refuses the program")


class AsProgram(Values):
    """`make_ir(f)` does what `f` does: as it is, after saving and loading, and an equation at a time."""

    def run(self):
        if not self._jitted:
            self.traced = self._as_program(self.trial.function(ft))
        return super().run()

    def _as_program(self, f):
        program = ft.make_ir(f)(*map(copied, self.trial.arguments))
        has_writes = len(program.outputs) > len(ft.eval_shape(f, *self.trial.arguments))
        if self.trial.option % 4 == 0 or program.caller.fallible_guards():
            return program
        if self.trial.option % 4 == 1 and not has_writes:
            return interpreted(f)
        if "numpy_square" in self.trial.source:  # no file holds a callback, or a guard
            return program
        return reloaded(program, definitions=primitives.DEFINED.values())


class AsProgramGradient(AsProgram, Gradient):
    """And has its gradients."""


CHECKS = {
    "values": Values,
    "gradient": Gradient,
    "backward": Backward,
    "remat": Remat,
    "adjoint": Adjoint,
    "laplacian": Laplacian,
    "program": AsProgram,
    "program_gradient": AsProgramGradient,
    "vmap": Vmap,
    "vmap_gradient": VmapGradient,
    "vmap_draws": VmapDraws,
}
