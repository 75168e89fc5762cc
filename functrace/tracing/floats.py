"""The stand-in for a Python float that a jitted function is given, or that a training step takes from a tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir import CPU, Atom
from functrace.ir.sizes import Size
from functrace.ir.types import FLOAT
from functrace.tracing.trace import Trace, current_trace, state
from functrace.tracing.tracer import Tracer, leak_error


def as_atom(value: FloatTracer | float) -> Atom:
    if type(value) is FloatTracer:
        return value.atom()
    return current_trace().scalar(value if type(value) is Size else float(value), torch.float64)


def operand_of(trace: Trace, value: Any) -> Atom:
    """For a tensor, a float or an int."""
    if isinstance(value, torch.Tensor):
        return trace.read(value)
    if issubclass(type(value), FloatTracer):
        return value.atom()
    return trace.scalar(value, torch.float64 if type(value) is float else torch.int64)


def _settled(value: Any) -> Any:
    """The number, for a stand-in that has outlived its trace, and whose tensor has become real.

    Likewise for one that lies in Python state, where another thread has found it.
    """
    if type(value) is not FloatTracer:
        return value
    if isinstance(value.tensor, Tracer):
        if value.number is None:
            return value
        is_ours = state.trace is not None and state.trace.lineage()[-1] is value.tensor._alias.storage.trace
        return value if is_ours else value.number
    with torch_internals.untraced():
        return value.tensor.item()


def _arithmetic(name: str, emit: Callable[[Atom, Atom], Atom | None]) -> tuple[Any, Any]:
    """A method and its reflection. Where `emit` gives None, Python computes on the numbers themselves."""

    def method(left: Any, right: Any) -> Any:
        left, right = _settled(left), _settled(right)
        kinds = {type(left), type(right)}
        if FloatTracer in kinds and kinds <= {FloatTracer, Size, float, int, bool}:
            (left if type(left) is FloatTracer else right).atom()
            current_trace().mark()
            result = emit(as_atom(left), as_atom(right))
            if result is not None:
                is_number = result.dtype == torch.float64
                return FloatTracer(current_trace().wrap(result)) if is_number else _holds(result)
        elif FloatTracer in kinds and any(issubclass(kind, torch.Tensor) for kind in kinds):
            return NotImplemented
        return getattr(operator, name)(concrete(left), concrete(right))

    return method, lambda self, other: method(other, self)


def _holds(condition: Atom) -> bool:
    return current_trace().item(condition)


def _divide(x: Atom, y: Atom) -> Atom | None:
    if current_trace().training.is_on:
        return x / p.check(y, p.ne(y, 0), ZeroDivisionError, "float division by zero")
    return x / y if _holds(p.ne(y, 0)) else None


def checked_power(x: Atom, y: Atom) -> Atom:
    result = p.pow(x, y)
    is_real = p.isfinite(result) | ~(p.isfinite(x) & p.isfinite(y))
    return p.check(result, is_real, ArithmeticError, "A power of two floats is not a finite real number.")


def _power(x: Atom, y: Atom) -> Atom | None:
    if current_trace().training.is_on:
        return checked_power(x, y)
    result = p.pow(x, y)
    return result if _holds((x > 0) & (result < math.inf)) else None


class FloatTracer:
    """A float whose value is a run-time operand. Code that needs the number gets it through a guard.

    It does not subclass float, or C functions such as `math.exp` would read it unnoticed.
    """

    __slots__ = ("number", "tensor")

    def __init__(self, tensor: Tracer, number: float | None = None) -> None:
        self.tensor, self.number = tensor, number

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float  # so that isinstance(rate, float) takes the branch that it takes in eager

    def atom(self) -> Atom:
        if state.trace is None:
            raise leak_error(self.tensor)
        if self.number is not None and _settled(self) is not self:
            return state.trace.scalar(self.number, torch.float64)
        return state.trace.read(self.tensor)

    def __float__(self) -> float:
        if (number := _settled(self)) is not self:
            return number
        atom = self.atom()
        return current_trace().item(atom)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Having this method gets the stand-in past torch's argument parser, and so to the function mode.
        return function(
            *map(concrete, args), **{key: concrete(value) for key, value in (kwargs or {}).items()}
        )

    __add__, __radd__ = _arithmetic("add", p.add)
    __sub__, __rsub__ = _arithmetic("sub", p.sub)
    __mul__, __rmul__ = _arithmetic("mul", p.mul)
    __truediv__, __rtruediv__ = _arithmetic("truediv", _divide)
    __pow__, __rpow__ = _arithmetic("pow", _power)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv", lambda x, y: None)
    __mod__, __rmod__ = _arithmetic("mod", lambda x, y: None)
    __lt__, __gt__ = _arithmetic("lt", p.lt)
    __le__, __ge__ = _arithmetic("le", p.le)
    __eq__, _ = _arithmetic("eq", p.eq)
    __ne__, _ = _arithmetic("ne", p.ne)

    def __neg__(self) -> FloatTracer:
        return self * -1.0

    def __pos__(self) -> FloatTracer:
        return self

    def __abs__(self) -> FloatTracer | float:
        if (number := _settled(self)) is not self:
            return abs(number)
        magnitude = p.abs(self.atom())
        return FloatTracer(current_trace().wrap(magnitude))

    def __bool__(self) -> bool:
        return self != 0.0

    def __int__(self) -> int:
        return int(float(self))

    def __trunc__(self) -> int:
        return int(self)

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)

    def __divmod__(self, other: float) -> tuple[float, float]:
        return divmod(float(self), concrete(other))

    def __rdivmod__(self, other: float) -> tuple[float, float]:
        return divmod(other, float(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(float(self), dtype=dtype)

    def __copy__(self) -> FloatTracer:
        return self

    def __deepcopy__(self, memo: object) -> FloatTracer:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return float, (float(self),)

    def __hash__(self) -> int:
        return hash(float(self))

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __repr__(self) -> str:
        return "FloatTracer()" if state.trace is None and _settled(self) is self else repr(float(self))

    def __getattr__(self, name: str) -> Any:
        if not hasattr(float, name):
            raise AttributeError(f"'float' object has no attribute {name!r}")
        return getattr(float(self), name)


def concrete(value: Any) -> Any:
    """`value`, with a stand-in (also inside a list or tuple) replaced by its guarded number."""
    if type(value) in (list, tuple):
        return type(value)(map(concrete, value))
    return value.__class__(value) if issubclass(type(value), FloatTracer) else value


def begin_training(trace: Trace) -> None:
    """From here on, arithmetic on stand-ins is checked by the run and not by guards."""
    if trace.training.caller is not None:
        trace.training.is_on = trace.has_floats = True


def defers_reads(trace: Trace) -> bool:
    """Whether `.item()` may give a stand-in, as it does in a training step."""
    caller = trace.training.caller
    is_step = caller is not None and (trace.training.is_on or torch_internals.is_in_optimizer())
    if caller is None or not is_step or not caller.may_defer_read():
        return False
    begin_training(trace)
    return True


def deferred(x: Atom) -> FloatTracer | None:
    """A stand-in for the one element of `x`, if this is a training step and that is a float."""
    trace = current_trace()
    if x.dtype not in FLOAT or x.type.numel != 1 or not defers_reads(trace):
        return None
    number = p.convert(p.reshape(p.stop_gradient(x), ()), torch.float64)
    return FloatTracer(trace.wrap(p.to_device(number, CPU)))
