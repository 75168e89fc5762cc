"""Draws as native steps, with the numbers that torch would draw.

draws.c runs torch's generator itself, for each kind of draw in which it agrees with the installed torch.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.backends.cpu import toolchain
from functrace.backends.cpu.codegen import CpuKernel
from functrace.backends.cpu.native import Steps, load_kernels
from functrace.backends.cpu.routines import Header, Routine, from_template
from functrace.ir import CPU, Equation, Shape
from functrace.ir.strides import Strides, contiguous_strides, is_dense, same_strides

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FLOATS = (torch.float32, torch.float64)
_MASKS = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, *_FLOATS)
_LARGE = 1e38
_BAD_CHANCE = {"error": RuntimeError, "message": "Expected p_in >= 0 && p_in <= 1 to be true, but got false."}


class _Kind(NamedTuple):
    """What a method such as `normal_` draws. Parameters that it does not accept are left to torch, and its errors."""

    dtypes: tuple[torch.dtype, ...]
    defaults: tuple[float | None, ...]
    accepts: Callable[..., bool]
    # Parameters with which a difference in rounding would show.
    trial: tuple[float, ...]


_KINDS = {
    "bernoulli_": _Kind(_MASKS, (0.5,), lambda chance: 0 <= chance <= 1, (0.7,)),
    "bernoulli_each": _Kind(_MASKS, (), lambda: True, ()),
    "uniform_": _Kind(_FLOATS, (0, 1), lambda low, high: low < high, (-0.3, 1.7)),
    "random_": _Kind(
        (torch.int32, torch.int64, *_FLOATS),
        (None, None),
        lambda low, high: type(low) is type(high) is int and -(1 << 24) < low < high <= 1 << 24,
        (-3, 1000),
    ),
    "normal_": _Kind(_FLOATS, (0, 1), lambda _, deviation: deviation >= 0, (0.3, 1.7)),
    "log_normal_": _Kind(_FLOATS, (1, 2), lambda _, deviation: deviation > 0, (0.3, 1.7)),
    "exponential_": _Kind(_FLOATS, (1,), lambda rate: rate > 0, (1.7,)),
    "cauchy_": _Kind(_FLOATS, (0, 1), lambda _, scale: scale > 0, (0.3, 1.7)),
    "geometric_": _Kind(_FLOATS, (None,), lambda chance: 0 < chance < 1, (0.3,)),
}
_NUMBERS = {method.strip("_").upper(): number for number, method in enumerate(_KINDS)}
_TWISTER = Header("twister.c", lambda _: _NUMBERS)
_NORMALS = Header("normals.c", lambda dtype: {"BITS": 8 * dtype.itemsize})


class _Draw(NamedTuple):
    """A call such as `result.normal_(*parameters)`. For "bernoulli_each", `element` is the dtype of the chances."""

    method: str
    dtype: torch.dtype
    element: torch.dtype
    repeats: bool
    parameters: tuple[Any, ...]

    @property
    def kernel(self) -> CpuKernel:
        headers = (_TWISTER, _NORMALS) if "normal" in self.method else (_TWISTER,)
        macros = {"KIND": [*_KINDS].index(self.method), "ITEM": self.dtype.itemsize, "REPEATS": self.repeats}
        kernel = from_template("draws.c", self.element, headers, **{k: int(v) for k, v in macros.items()})
        return kernel._replace(trips=1, max_threads=1)

    def settings(
        self, shape: Shape, strides: Strides, addresses: tuple[int, int], step: int = 1
    ) -> tuple[int, ...]:
        """`step` is the distance between chances."""
        first, second, *_ = *self.parameters, 0, 0
        if self.method.startswith("bernoulli"):
            with torch_internals.untraced():
                one = int(torch.ones((), dtype=self.dtype, device=CPU).view(_INTEGERS[self.dtype.itemsize]))
            own = math.ceil(first * 2**53) if self.parameters else step, one
        elif self.method == "random_":
            own = first, second - first
        else:
            own = struct.unpack("2q", struct.pack("2d", first, second))
        in_blocks = self.method == "normal_" and same_strides(shape, strides, contiguous_strides(shape))
        return math.prod(shape), int(in_blocks), *own, *addresses


@functools.cache
def _agrees_with_torch(draw: _Draw) -> bool:
    """In the numbers and in the state afterwards. torch takes other ways for short, long and transposed results."""
    ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
    addresses, kernel = torch_internals.twister_addresses(ours), draw.kernel
    libraries = load_kernels(toolchain.current(), [kernel])
    assert addresses is not None
    for shape in ((1, 3), (1, 40_001), (999, 5), (1, 16), (1, 2)):
        found, wanted = (torch.empty(shape, dtype=draw.dtype, device=CPU).T for _ in range(2))
        state, steps = theirs.get_state(), Steps(toolchain.current(), libraries)
        operands, given = [state] * draw.repeats, draw.parameters
        if draw.method == "bernoulli_each":
            given = (torch.linspace(0, 1, found.numel(), dtype=draw.element, device=CPU).view(shape).T,)
            operands += given
        settings = draw.settings(found.shape, found.stride(), addresses)
        steps.launch(kernel, [*(x.data_ptr() for x in (*operands, found)), *settings])
        steps.callable(0)()
        getattr(wanted, draw.method.removesuffix("each"))(*given, generator=theirs)
        if not torch.equal(found, wanted) or not (
            draw.repeats or torch.equal(ours.get_state(), theirs.get_state())
        ):
            return False
    return True


def _draw_of(equation: Equation) -> _Draw | None:
    sampler, (_, *arguments) = equation.params["sampler"], equation.params["arguments"]
    dtype, repeats = equation.outputs[0].dtype, equation.primitive.repeats_draw
    if sampler is p.bernoulli:
        element = equation.operands[-1].dtype
        return (
            _Draw("bernoulli_each", dtype, element, repeats, ())
            if element in _FLOATS and dtype in _MASKS
            else None
        )
    if sampler is not p.fill or (kind := _KINDS.get(arguments[0])) is None:
        return None
    method, *given = arguments
    parameters: tuple[Any, ...] = (
        (0, *given) if method == "random_" and len(given) == 1 else (*given, *kind.defaults[len(given) :])
    )
    if dtype not in kind.dtypes or not all(type(x) in (int, float) and abs(x) < _LARGE for x in parameters):
        return None
    element = torch.float32 if method == "bernoulli_" else dtype
    return _Draw(method, dtype, element, repeats, parameters) if kind.accepts(*parameters) else None


def routines(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    (result,), layout = equation.outputs, equation.params["strides"]
    draw = _draw_of(equation)
    if draw is None or not is_dense(result.shape, layout) or (draw.repeats and strides[0] != (1,)):
        return []
    is_each = draw.method == "bernoulli_each"
    step = int(is_each and any(strides[-1]))
    if step and not same_strides(result.shape, strides[-1], layout):
        return []
    kind = _KINDS[draw.method]
    trial = draw if draw.parameters == kind.defaults else draw._replace(parameters=kind.trial)
    with torch_internals.untraced():
        addresses = torch_internals.twister_addresses(
            equation.params["arguments"][0] or torch.default_generator
        )
        if addresses is None or not _agrees_with_torch(trial):
            return []
    checks = [Equation(p.check_p, (), (result,), _BAD_CHANCE, equation.origin)] * is_each
    return [Routine(draw.kernel, draw.settings(result.shape, layout, addresses, step), checks=checks)]
