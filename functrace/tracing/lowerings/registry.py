"""The table of lowerings.

A lowering takes the operator's arguments, with atoms for tensors, and returns atoms. The in-place and
`out=` forms of the operator are derived from it. It may return NotImplemented to leave a call to torch's
composite definition. To refuse a call it may raise anything: the error that users see is eager's own.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from functrace.ir import Atom, Shape
from functrace.ir.strides import Strides, contiguous_strides, dense_strides, elementwise_order
from functrace.tracing.tracer import Layout

Rule = TypeVar("Rule", bound=Callable[..., Any])
# (the result's shape, the layouts of the tensor arguments) -> the strides that eager gives the result
LayoutRule = Callable[[Shape, Sequence[Layout]], Strides]


class Strided(NamedTuple):
    """A result together with eager's strides for it."""

    value: Atom
    strides: Strides


def contiguous(shape: Shape, _: Sequence[Layout]) -> Strides:
    return contiguous_strides(shape)


def like_operands(shape: Shape, operands: Sequence[Layout]) -> Strides:
    """Elementwise results follow the memory order of their operands."""
    if len(shape) < 2 or all(x.strides == contiguous_strides(x.shape) for x in operands):
        return contiguous_strides(shape)
    aligned = []
    for x in operands:
        extra = len(shape) - len(x.shape)
        own = zip(x.shape, x.strides, shape[extra:], strict=True)
        aligned.append([0] * extra + [stride if size == full else 0 for size, stride, full in own])
    return dense_strides(shape, elementwise_order(shape, aligned))


class Lowering(NamedTuple):
    rule: Callable[..., Any]
    layout: LayoutRule = contiguous
    # Where CUDA's kernel lays out its result in another way.
    cuda_layout: LayoutRule | None = None
    # The rule is `(trace, *arguments)`, takes tensors as they are, and returns tensors.
    takes_tensors: bool = False
    # It returns a view, so its in-place form changes metadata and not contents.
    is_view: bool = False
    # Its result may be written to a tensor of a wider kind of dtype, and not only of the same dtype.
    casts_result: bool = False
    # Its `dtype=` defaults to, and must agree with, the dtype of `out=`. A factory takes its device too.
    dtype_from_out: bool = False
    # Any float argument may be a FloatTracer. Using one as a number is still right, at the cost of a guard.
    takes_floats: bool = False
    # For a composite: the operators inside it that autocast may cast. Where it would, torch's definition runs.
    calls: tuple[str, ...] = ()


_TABLE: dict[str, Lowering] = {}
# Such an operator calls the one with the rest of its name for each tensor of its lists.
FOR_EACH = "_foreach_"


def lowers(*names: str, **options: Any) -> Callable[[Rule], Rule]:
    """Register a rule for operators ("sum") or single overloads ("max.dim"). `options` are Lowering's."""

    def register(rule: Rule) -> Rule:
        for name in names:
            assert name not in _TABLE, f"{name} has two lowerings"
            _TABLE[name] = Lowering(rule, **options)
        return rule

    return register


def find_lowering(name: str, overload: str) -> Lowering | None:
    return _TABLE.get(f"{name}.{overload or 'default'}") or _TABLE.get(name)


# Operators written in Python that hand their argument, untouched, to a binding with a lowering.
_FORWARDERS = {
    "__rsub__": "rsub",
    "__rdiv__": "mul",
    "__rtruediv__": "mul",
    "__rpow__": "pow",
    "huber_loss": "huber_loss",
    "__floordiv__": "floor_divide",
    "__rfloordiv__": "floor_divide",
    "__rmod__": "remainder",
}


def accepts_float_tracers(function: Any) -> bool:
    """Whether a float argument of the torch function reaches a lowering that can take a stand-in for it."""
    name = getattr(function, "__name__", "")
    if isinstance(function, types.BuiltinFunctionType | types.MethodDescriptorType):
        lowering = _TABLE.get(name.removeprefix(FOR_EACH).strip("_"))
    else:
        lowering = _TABLE.get(_FORWARDERS.get(name, ""))
    return lowering is not None and lowering.takes_floats
