"""Doing to each part of a concatenation what was to be done to the whole, up to the next sum.

That lets the gradients of many layers be flattened into one vector, and still be reordered each for itself.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from functrace import primitives as p
from functrace.ir import Atom, Equation, Literal, Program, replay
from functrace.ir.builder import rewrite
from functrace.ir.sizes import are_same


class _Joined(NamedTuple):
    parts: Sequence[Atom]
    axis: int


class _Distributor:
    def __init__(self, chosen: Collection[Equation]) -> None:
        self._chosen = chosen
        self._joined: dict[Atom, _Joined] = {}
        self._broadcasts: dict[Atom, tuple[Atom, Sequence[int]]] = {}

    def visit(self, equation: Equation, operands: list[Atom]) -> Sequence[Atom]:
        reads_parts = any(x in self._joined for x in operands)
        result = self._by_parts(equation, operands) if reads_parts else None
        if isinstance(result, Atom):
            return [result]
        if result is not None:
            self._joined[whole := p.concat(*result)] = result
            return [whole]
        outputs = replay(equation, operands)
        if equation in self._chosen:
            self._joined[outputs[0]] = _Joined(operands, equation.params["axis"])
        elif equation.primitive is p.broadcast_p:
            self._broadcasts[outputs[0]] = operands[0], equation.params["dims"]
        return outputs

    def _by_parts(self, equation: Equation, operands: list[Atom]) -> _Joined | Atom | None:
        primitive, params = equation.primitive, equation.params
        whole = next(x for x in operands if x in self._joined)
        parts, axis = joined = self._joined[whole]
        if primitive.elementwise and not equation.effects:
            columns = [self._split_like(x, joined) for x in operands]
            if not all(columns):
                return None
            return _Joined([primitive(*own, **params) for own in zip(*columns, strict=True)], axis)
        if primitive is p.permute_p:
            return _Joined([p.permute(x, params["order"]) for x in parts], params["order"].index(axis))
        if primitive is p.reshape_p:
            # The joined axis must stay the last, or the first.
            shape = params["shape"]
            if axis == whole.ndim - 1 and are_same(shape[-1:], whole.shape[-1:]):
                return _Joined([p.reshape(x, (*shape[:-1], x.shape[-1])) for x in parts], len(shape) - 1)
            if axis == 0 and are_same(shape[:1], whole.shape[:1]):
                return _Joined([p.reshape(x, (x.shape[0], *shape[1:])) for x in parts], 0)
        if primitive is p.sum_p:
            sums, axes = [p.sum(x, params["axes"]) for x in parts], params["axes"]
            if axis in axes:
                return functools.reduce(p.add, sums)
            return p.concat(sums, axis - sum(dim < axis for dim in axes))
        if primitive is p.matmul_p and operands[0] is not operands[1]:
            a, b = operands
            if whole is b and axis == b.ndim - 1:
                return p.concat([a @ x for x in parts], axis)
            if whole is a and axis == a.ndim - 2:
                return p.concat([x @ b for x in parts], axis)
        return None

    def _split_like(self, x: Atom, joined: _Joined) -> Sequence[Atom]:
        """The parts of `x` that line up with those of `joined`, if it has such without being sliced."""
        if isinstance(x, Literal):
            return [Literal(x.value, x.type.with_shape(part.shape)) for part in joined.parts]
        if x in self._broadcasts and joined.axis not in self._broadcasts[x][1]:
            source, dims = self._broadcasts[x]
            return [p.broadcast_in_dim(source, part.shape, dims, x.device) for part in joined.parts]
        if x not in self._joined:
            return []
        own = self._joined[x]
        lengths = ([part.shape[some.axis] for part in some.parts] for some in (own, joined))
        return own.parts if own.axis == joined.axis and are_same(*lengths) else []


def distributed(program: Program, concatenations: Collection[Equation]) -> Program:
    return rewrite(program, _Distributor(concatenations).visit)
