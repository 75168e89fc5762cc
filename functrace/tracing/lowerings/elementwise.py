"""Elementwise operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from functrace import primitives as p
from functrace.ir import Atom
from functrace.ir.promotion import Kind
from functrace.tracing.lowerings.operands import Value, promote
from functrace.tracing.lowerings.registry import like_operands, lowers


def elementwise_op(*names: str) -> Any:
    return lowers(*names, layout=like_operands, casts_result=True, takes_floats=True)


def _promoting(name: str, kind: Kind, emit: Callable[..., Atom]) -> None:
    """An operator that promotes all of its arguments together, and rounds once."""

    @elementwise_op(name)
    def rule(*values: Value) -> Atom:
        operands, dtype = promote(kind, *values)
        return p.convert(emit(*operands), dtype)


for _name in ("exp", "log", "sin", "cos", "tanh", "sqrt", "rsqrt", "div"):
    _promoting(_name, Kind.INT_TO_FLOAT, getattr(p, _name))
for _name in ("add", "sub", "mul", "neg"):
    _promoting(_name, Kind.DEFAULT, getattr(p, _name))
_promoting("gt", Kind.ALWAYS_BOOL, lambda x, y: x > y)


@elementwise_op("pow")
def _pow(x: Atom, exponent: int) -> Atom:
    return p.power(x, exponent)
