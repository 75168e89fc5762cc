"""The stand-in for an int that a training step counts in a tensor, such as its correct answers."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir import CPU, Atom
from functrace.ir.sizes import Size
from functrace.tracing.floats import FloatTracer, concrete, defers_reads
from functrace.tracing.trace import current_trace, state
from functrace.tracing.tracer import Tracer

_INT64_LIMIT = 1 << 62


def _settled(value: Any) -> Any:
    """The number, for a count that has outlived its trace, and whose tensor has become real."""
    if type(value) is not CountTracer or isinstance(value.tensor, Tracer):
        return value
    with torch_internals.untraced():
        return value.tensor.item()


def _count_arithmetic(name: str) -> tuple[Any, Any]:
    """Sums, differences and products of ints stay traced, as do quotients and what involves a float."""
    plain = getattr(operator, name)

    def as_float(x: Any) -> Any:
        is_count = type(x) is CountTracer
        return FloatTracer(current_trace().wrap(p.convert(x.atom(), torch.float64))) if is_count else x

    def method(left: Any, right: Any) -> Any:
        operands = _settled(left), _settled(right)
        kinds = set(map(type, operands))
        if CountTracer in kinds and kinds <= {CountTracer, FloatTracer, Size, float, int}:
            (left if type(left) is CountTracer else right).atom()
            trace = current_trace()
            trace.mark()
            if name == "truediv" or kinds & {FloatTracer, float}:
                return plain(*map(as_float, operands))
            if all(type(x) is not int or abs(x) < _INT64_LIMIT for x in operands):
                atoms = [
                    x.atom() if type(x) is CountTracer else trace.scalar(x, torch.int64) for x in operands
                ]
                fits = p.abs(plain(*(p.convert(x, torch.float64) for x in atoms))) < float(_INT64_LIMIT)
                exact = p.check(plain(*atoms), fits, OverflowError, "A traced count does not fit in 63 bits.")
                return CountTracer(trace.wrap(exact))
        return plain(*map(concrete, operands))

    return method, lambda self, other: method(other, self)


def _on_value(function: Callable[..., Any]) -> Any:
    return lambda *args: function(*map(concrete, args))


def _on_values(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _on_value(function), _on_value(lambda right, left: function(left, right))


class CountTracer(FloatTracer):
    """The int from `mask.sum().item()`, as for a step's accuracy. It can be added up; any other use reads it."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __index__(self) -> int:
        if (number := _settled(self)) is not self:
            return number
        atom = self.atom()
        return current_trace().item(atom)

    __int__ = __index__
    __add__, __radd__ = _count_arithmetic("add")
    __sub__, __rsub__ = _count_arithmetic("sub")
    __mul__, __rmul__ = _count_arithmetic("mul")
    __truediv__, __rtruediv__ = _count_arithmetic("truediv")
    __pow__, __rpow__ = _on_values(operator.pow)
    __floordiv__, __rfloordiv__ = _on_values(operator.floordiv)
    __mod__, __rmod__ = _on_values(operator.mod)
    __divmod__, __rdivmod__ = _on_values(divmod)
    __and__, __rand__ = _on_values(operator.and_)
    __or__, __ror__ = _on_values(operator.or_)
    __xor__, __rxor__ = _on_values(operator.xor)
    __lshift__, __rlshift__ = _on_values(operator.lshift)
    __rshift__, __rrshift__ = _on_values(operator.rshift)
    __lt__, __gt__ = _on_values(operator.lt)
    __le__, __ge__ = _on_values(operator.le)
    __eq__, __ne__ = _on_value(operator.eq), _on_value(operator.ne)
    __neg__, __abs__, __invert__ = _on_value(operator.neg), _on_value(abs), _on_value(operator.invert)
    __float__, __round__, __hash__ = _on_value(float), _on_value(round), _on_value(hash)
    __format__, __bool__ = _on_value(format), _on_value(bool)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(int(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(int(self), dtype=dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return int, (int(self),)

    def __repr__(self) -> str:
        return "CountTracer()" if state.trace is None and _settled(self) is self else repr(int(self))


STAND_INS = (FloatTracer, CountTracer)


def stand_in_for(tensor: Tracer) -> FloatTracer:
    return (CountTracer if tensor.dtype == torch.int64 else FloatTracer)(tensor)


def deferred_count(x: Atom) -> CountTracer | None:
    """A stand-in for the one element of `x`, if this is a training step and that is a sum of ints.

    Other ints are mostly sizes and indices, which must be read anyway.
    """
    trace = current_trace()
    source = trace.reader.producer(x) if x.dtype == torch.int64 and x.type.numel == 1 else None
    if source is None or source.primitive is not p.sum_p or not defers_reads(trace):
        return None
    return CountTracer(trace.wrap(p.to_device(p.reshape(x, ()), CPU)))
