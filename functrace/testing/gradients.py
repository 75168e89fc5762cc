"""Checking derivatives against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from functrace.api.derivatives import jvp, vjp
from functrace.staging import pytrees
from functrace.staging.wrappers import Function
from functrace.testing.comparison import assert_close, element, repeatable
from functrace.transforms.flags import merged, reject

Tensors = list[torch.Tensor]


class _Flat(NamedTuple):
    """A function from the float leaves of the arguments to float tensors, with a name for each of those."""

    function: Callable[[Tensors], Tensors]
    outputs: list[str]
    modes: tuple[str, ...] = ()  # the derivatives already taken, innermost first

    def __call__(self, xs: Tensors) -> Tensors:
        return repeatable(self.function, [xs])


def _inner(left: Sequence[torch.Tensor], right: Sequence[torch.Tensor]) -> float:
    pairs = zip(left, right, strict=True)
    return sum(float((a.cpu().to(torch.complex128).conj() * b.cpu()).sum().real) for a, b in pairs)


def _norm(tensors: Sequence[torch.Tensor]) -> float:
    return _inner(tensors, tensors) ** 0.5


class _Checker:
    def __init__(
        self, xs: Tensors, paths: list[str], step: float, rounding: float, rtol: float, atol: float
    ) -> None:
        self._xs, self._paths = xs, paths
        self._step, self._rtol, self._atol = step, rtol, atol
        self._noise = rounding / step  # the error that rounding an output of size one leaves in a quotient
        self._generator = torch.Generator().manual_seed(0)

    def check(self, f: _Flat, order: int, modes: Sequence[str]) -> None:
        for mode in modes if order else ():
            taken = " of ".join((mode, *reversed(f.modes)))
            what = f"The derivative in mode {taken} differs from finite differences"
            function, outputs = (self._forward if mode == "fwd" else self._reverse)(f, what)
            self.check(_Flat(function, outputs, (*f.modes, mode)), order - 1, modes)

    def _random_like(self, tensors: Tensors) -> Tensors:
        return [torch.randn(x.shape, dtype=x.dtype, generator=self._generator).to(x.device) for x in tensors]

    def _difference(self, f: _Flat, directions: dict[int, torch.Tensor]) -> Tensors:
        """The central difference along `directions`, which has an entry for each leaf that moves."""
        high, low = (
            f([x + step * directions[i] if i in directions else x for i, x in enumerate(self._xs)])
            for step in (self._step, -self._step)
        )
        return [(a.detach() - b.detach()) / (2 * self._step) for a, b in zip(high, low, strict=True)]

    def _forward(self, f: _Flat, what: str) -> tuple[Function, list[str]]:
        tangents = self._random_like(self._xs)

        def derivative(xs: Tensors) -> Tensors:
            return jvp(f.function, (xs,), (tangents,))[1]

        expected = self._difference(f, dict(enumerate(tangents)))
        for y, got, wanted, path in zip(
            f(self._xs), repeatable(derivative, [self._xs]), expected, f.outputs, strict=True
        ):
            size = float(y.detach().abs().nan_to_num(0, 0).max()) if y.numel() else 0
            assert_close(got, wanted, self._rtol, self._atol + self._noise * size, what, path)
        return derivative, f.outputs

    def _reverse(self, f: _Flat, what: str) -> tuple[Function, list[str]]:
        ys = [y.detach() for y in f(self._xs)]
        cotangents = self._random_like(ys)
        atol = self._atol + self._noise * _norm([y.nan_to_num(0, 0, 0) for y in ys])

        def derivative(xs: Tensors) -> Tensors:
            return vjp(f.function, xs)[1](cotangents)[0]

        def slope(leaf: int, direction: torch.Tensor) -> float:
            return _inner(cotangents, self._difference(f, {leaf: direction}))

        gradients = [gradient.detach() for gradient in repeatable(derivative, [self._xs])]
        for leaf, (gradient, direction) in enumerate(
            zip(gradients, self._random_like(self._xs), strict=True)
        ):
            error = abs(_inner([gradient], [direction]) - slope(leaf, direction))
            if not error <= atol + self._rtol * _norm([gradient]):
                position, got, wanted = _worst_element(gradient, lambda x, leaf=leaf: slope(leaf, x))  # type: ignore[misc]
                path = self._paths[leaf]
                raise AssertionError(
                    f"{what} in the gradient of {path}. The worst is "
                    f"{path}{element(position, gradient.shape)}: "
                    f"got {got}, expected {wanted} (rtol={self._rtol:.2g}, atol={atol:.2g})."
                )
        return derivative, [f"the gradient of {path}" for path in self._paths]


def _worst_element(gradient: torch.Tensor, slope: Callable[[torch.Tensor], float]) -> tuple[int, Any, Any]:
    """Where `gradient` is furthest from the slopes, by differences in each element once few are left."""
    flat = gradient.flatten()

    def along(start: int, values: torch.Tensor) -> tuple[float, float]:
        direction = torch.zeros_like(flat)
        direction[start : start + len(values)] = values
        return _inner([flat], [direction]), slope(direction.view(gradient.shape))

    def distance(got: Any, wanted: Any) -> float:
        return abs(got - wanted) if abs(got - wanted) >= 0 else torch.inf  # NaN is the worst

    start, end = 0, len(flat)
    noise = torch.randn(end, dtype=flat.dtype, generator=torch.Generator().manual_seed(0))
    while end - start > 256:
        halves = (start, (start + end) // 2), ((start + end) // 2, end)
        start, end = max(halves, key=lambda half: distance(*along(half[0], noise[half[0] : half[1]])))
    units = [1, 1j] if flat.is_complex() else [1]
    found = [
        (i, flat[i].item(), sum(unit * along(i, flat.new_tensor([unit]))[1] for unit in units))
        for i in range(start, end)
    ]
    return max(found, key=lambda item: distance(*item[1:]))


def _float_leaves(tree: Any, root: str) -> tuple[Tensors, list[str]]:
    leaves, structure = pytrees.flatten(tree)
    named = zip(leaves, pytrees.leaf_paths(structure, root), strict=True)
    chosen = [(x, path) for x, path in named if isinstance(x, torch.Tensor) and pytrees.is_differentiable(x)]
    return [x for x, _ in chosen], [path for _, path in chosen]


def check_grads(
    f: Function,
    args: Sequence[Any],
    order: int = 2,
    modes: Sequence[str] = ("fwd", "rev"),
    *,
    eps: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Every mix of `modes`, up to `order`, must agree with finite differences of `f` at `args`.

    The step `eps` and the tolerances default to what the least precise dtype allows, so float64 arguments
    make a far sharper check. Every call of `f` gets the same random draws, and copies of `args`.
    """
    if order < 1 or not modes or not set(modes) <= {"fwd", "rev"}:
        raise ValueError(
            f'check_grads needs an order from 1 and modes among "fwd" and "rev", not {order} and {modes}.'
        )
    leaves, tree = pytrees.flatten_arguments(tuple(args))
    flags = [pytrees.is_differentiable(leaf) for leaf in leaves]
    leaves = [
        pytrees.as_tensor(x, torch.float64 if type(x) is float else None) if flag else x
        for x, flag in zip(leaves, flags, strict=True)
    ]
    xs, paths = _float_leaves(tree.unflatten(leaves), "args")
    ys, outputs = _float_leaves(repeatable(f, tree.unflatten(leaves)), "output")
    if not xs or not ys:
        raise ValueError("check_grads needs a floating-point leaf both in the arguments and in the output.")

    def flat(values: Tensors) -> Tensors:
        arguments = merged(values, reject(leaves, flags), flags)
        copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in arguments]
        return _float_leaves(f(*tree.unflatten(copies)), "output")[0]

    rounding = max(torch.finfo(x.dtype).eps for x in xs + ys)
    tolerance = 2 * rounding ** (1 / 3)
    checker = _Checker(
        [x.detach() for x in xs],
        paths,
        rounding ** (1 / 3) / 2 if eps is None else eps,
        rounding,
        tolerance if rtol is None else rtol,
        tolerance / 4 if atol is None else atol,
    )
    checker.check(_Flat(flat, outputs), order, modes)
