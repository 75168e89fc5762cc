"""Constant folding, common subexpressions, algebraic identities and dead code, in one pass.

It runs after the last transform, so it drops the markers that only transforms read. No rule changes a
value: `x + 0.0` stays, because it clears the sign of -0.0.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from functrace import primitives as p
from functrace.compiler.kinds import is_library_call, through_views
from functrace.ir import (
    CPU,
    Atom,
    Equation,
    Literal,
    Primitive,
    Program,
    Shape,
    TensorType,
    Var,
    current_builder,
)
from functrace.ir.builder import build_program, inline, rewrite
from functrace.ir.evaluate import scalar_tensor
from functrace.ir.promotion import JOIN
from functrace.ir.sizes import is_same
from functrace.ir.types import FLOAT, HALF, INEXACT, INTEGER, ORDERED
from functrace.transforms.prune import prune_deeply


def _is(atom: Atom, value: float) -> bool:
    """Whether `atom` is a real literal of exactly this value and sign."""
    return isinstance(atom, Literal) and atom.dtype in ORDERED and repr(float(atom.value.real)) == repr(value)


class _Simplifier:
    def __init__(self, program: Program, fuses: bool) -> None:
        self._fuses = fuses
        self._producers: dict[Atom, Equation] = {}
        self._known: dict[Hashable, Sequence[Atom]] = {}
        self._uses = collections.Counter(x for e in program.equations for x in e.operands)
        self._uses.update(program.outputs)
        self._rules: dict[Primitive, Callable[..., Atom | None]] = {
            p.copy: lambda x: x,
            p.reroute_p: lambda value, source, reverse_only: value,
            p.check_p: self._check,
            p.where: self._where,
            p.add: self._add,
            p.sub: lambda x, y: x if _is(y, 0.0) else None,
            p.mul: self._mul,
            p.div: lambda x, y: x if _is(y, 1.0) else None,
            p.neg: lambda x: self._operand_of(x, p.neg),
            p.conj_p: self._conj,
            p.real: lambda z: self._part(z, p.real),
            p.imag: lambda z: self._part(z, p.imag),
            p.convert_p: self._convert,
            p.reshape_p: self._reshape,
            p.permute_p: self._permute,
            p.broadcast_p: self._broadcast,
            p.concat_p: self._concat,
        }

    def visit(self, equation: Equation, operands: list[Atom]) -> Sequence[Atom]:
        primitive, params = equation.primitive, equation.params
        if primitive is p.permute_p and self._uses[equation.operands[0]] == 1:
            swapped = self._transposed_matmul(operands[0], **params)
            if swapped:
                return [swapped]
        used = [output for output in equation.outputs if self._uses[output]] if primitive.alone else ()
        if (
            primitive.alone
            and len(used) == 1
            and (lighter := primitive.alone(equation.outputs.index(used[0]), **params))
        ):
            (result,) = self.apply(primitive, operands, lighter, [used[0].type])
            return [result if output is used[0] else Literal(0, output.type) for output in equation.outputs]
        return self.apply(primitive, operands, params, [output.type for output in equation.outputs])

    def emit(self, primitive: Primitive, *operands: Atom, **params: Any) -> Atom:
        return self.apply(
            primitive, operands, params, [primitive.infer(*[x.type for x in operands], **params)]
        )[0]

    def apply(
        self, primitive: Primitive, operands: Sequence[Atom], params: dict[str, Any], types: list[TensorType]
    ) -> Sequence[Atom]:
        equation = Equation(
            primitive, tuple(operands), tuple(map(Var, types)), params, current_builder().origin
        )
        key = None
        if not equation.effects:
            if all(0 in type.shape for type in types):
                return [Literal(0, type) for type in types]
            key = (
                primitive,
                *[x.key if isinstance(x, Literal) else x for x in operands],
                *primitive.key(params),
            )
            if key in self._known:
                return self._known[key]
        results = self._rewritten(equation)
        if results is None:
            current_builder().equations.append(equation)
            self._producers.update(dict.fromkeys(equation.outputs, equation))
            results = equation.outputs
        if key is not None:
            self._known[key] = results
        return results

    def _rewritten(self, equation: Equation) -> Sequence[Atom] | None:
        primitive, operands, params = equation.primitive, equation.operands, equation.params
        rule = self._rules.get(primitive)
        result = _folded(equation) or (rule(*operands, **params) if rule else None)
        if result is None and primitive.elementwise:
            result = self._before_broadcast(equation)
        if result is not None:
            return [result]
        expand = self._expansion_rule(equation)
        if expand is None:
            return None
        body = build_program([x.type for x in operands], lambda *xs: primitive.listed(expand(*xs, **params)))
        return inline(body, operands, self.visit)

    def _expansion_rule(self, equation: Equation) -> Callable[..., Any] | None:
        primitive = equation.primitive
        if primitive.run is None:
            return primitive.expand
        if not self._fuses or any(x.dtype not in ORDERED for x in equation.operands):
            return None
        if primitive is p.pick:
            producer = self._producers.get(through_views(equation.operands[0], self._producers)[0])
            return primitive.expand if producer and producer.primitive.elementwise else _pick_from_memory
        if primitive is p.matmul_p:
            a = equation.operands[0]
            return _outer_product if a.shape[-1] == 1 and a.dtype in FLOAT - HALF else None
        return None if is_library_call(primitive) else primitive.expand

    def _made_by(self, atom: Atom, primitive: Primitive) -> Equation | None:
        equation = self._producers.get(atom)
        return equation if equation is not None and equation.primitive is primitive else None

    def _operand_of(self, atom: Atom, primitive: Primitive) -> Atom | None:
        equation = self._made_by(atom, primitive)
        return equation.operands[0] if equation else None

    def _check(self, x: Atom, valid: Atom, **params: Any) -> Atom | None:
        """An expanded index is checked before it is expanded."""
        if _is(valid, 1.0):
            return x
        broadcast = self._made_by(x, p.broadcast_p)
        if broadcast is None or broadcast.operands[0].device != x.device or 0 in x.shape:
            return None
        check = Equation(p.check_p, (x, valid), (Var(x.type),), params, current_builder().origin)
        return self._before_broadcast(check)

    def _where(self, condition: Atom, x: Atom, y: Atom) -> Atom | None:
        if isinstance(condition, Literal):
            return x if condition.value else y
        return x if x is y else None

    def _add(self, x: Atom, y: Atom) -> Atom | None:
        zero = -0.0 if x.dtype in INEXACT else 0.0
        return x if _is(y, zero) else y if _is(x, zero) else None

    def _mul(self, x: Atom, y: Atom) -> Atom | None:
        return x if _is(y, 1.0) else y if _is(x, 1.0) else None

    def _conj(self, z: Atom) -> Atom | None:
        if made := self._made_by(z, p.make_complex):
            return self.emit(p.make_complex, made.operands[0], self.emit(p.neg, made.operands[1]))
        return self._operand_of(z, p.conj_p)

    def _part(self, z: Atom, part: Primitive) -> Atom | None:
        if made := self._made_by(z, p.make_complex):
            return made.operands[part is p.imag]
        if source := self._operand_of(z, p.conj_p):
            own = self.emit(part, source)
            return self.emit(p.neg, own) if part is p.imag else own
        return None

    def _convert(self, x: Atom, dtype: Any) -> Atom | None:
        """Converting back after a widening that lost nothing."""
        source = self._operand_of(x, p.convert_p)
        same_family = {dtype, x.dtype} <= FLOAT or {dtype, x.dtype} <= INTEGER
        lossless = (
            source is not None and source.dtype == dtype and same_family and JOIN[dtype, x.dtype] == x.dtype
        )
        return source if lossless else None

    def _reshape(self, x: Atom, shape: Shape) -> Atom | None:
        if shape == x.shape:
            return x
        if source := self._operand_of(x, p.reshape_p):
            return self.emit(p.reshape_p, source, shape=shape)
        source = self._operand_of(x, p.broadcast_p)
        if source and not source.shape:
            return self.emit(p.broadcast_p, source, shape=shape, dims=(), device=x.device)
        return None

    def _permute(self, x: Atom, order: Shape) -> Atom | None:
        if order == tuple(range(x.ndim)):
            return x
        if inner := self._made_by(x, p.permute_p):
            return self.emit(
                p.permute_p, inner.operands[0], order=tuple(inner.params["order"][dim] for dim in order)
            )
        return None

    def _broadcast(self, x: Atom, shape: Shape, dims: Shape, device: Any) -> Atom | None:
        if shape == x.shape and device == x.device:
            return x
        if inner := self._made_by(x, p.broadcast_p):
            dims = tuple(dims[dim] for dim in inner.params["dims"])
            return self.emit(p.broadcast_p, inner.operands[0], shape=shape, dims=dims, device=device)
        if device != x.device and through_views(x, self._producers)[0].type.numel > 1:
            # A kernel takes a CPU value as a number, so it cannot pick one out of a larger tensor.
            return self.emit(
                p.broadcast_p, self.emit(p.materialize, x), shape=shape, dims=dims, device=device
            )
        return None

    def _concat(self, *parts: Atom, axis: int) -> Atom | None:
        filled = [part for part in parts if not is_same(part.shape[axis], 0)]  # or the type would change
        if len(filled) == len(parts):
            return None
        return self.emit(p.concat_p, *filled, axis=axis) if len(filled) > 1 else filled[0]

    def _transposed_matmul(self, x: Atom, order: Shape) -> Atom | None:
        """(a @ b).T as b.T @ a.T, so that a weight's gradient is contiguous without a copy."""
        matmul = self._made_by(x, p.matmul_p) or self._made_by(x, p.grouped_outer)
        if matmul is None or order != (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2):
            return None
        if matmul.primitive is p.grouped_outer:
            left, right, ends = matmul.operands
            return self.emit(p.grouped_outer, right, left, ends)
        a, b = (self.emit(p.permute_p, operand, order=order) for operand in matmul.operands)
        return self.emit(p.matmul_p, b, a)

    def _before_broadcast(self, equation: Equation) -> Atom | None:
        """Elementwise work on broadcasts is done once, on the dimensions that really vary."""
        broadcasts = [self._made_by(x, p.broadcast_p) for x in equation.variables]
        if not broadcasts or not all(broadcasts):
            return None
        sources = {broadcast.outputs[0]: broadcast for broadcast in broadcasts if broadcast}
        shape, _, device = equation.outputs[0].type
        dims = tuple(sorted({dim for broadcast in sources.values() for dim in broadcast.params["dims"]}))
        place = CPU if all(broadcast.operands[0].device == CPU for broadcast in sources.values()) else device
        if len(dims) == len(shape) and place == device:
            return None
        small = tuple(shape[dim] for dim in dims)

        def shrunk(x: Any) -> Atom:
            if isinstance(x, Literal):
                return Literal(x.value, TensorType(small, x.dtype, place))
            own = tuple(map(dims.index, sources[x].params["dims"]))
            return self.emit(p.broadcast_p, sources[x].operands[0], shape=small, dims=own, device=place)

        result = self.emit(equation.primitive, *map(shrunk, equation.operands), **equation.params)
        return self.emit(p.broadcast_p, result, shape=shape, dims=dims, device=device)


def _folded(equation: Equation) -> Atom | None:
    primitive, operands = equation.primitive, equation.operands
    literals = [operand for operand in operands if isinstance(operand, Literal)]
    if not literals or len(literals) < len(operands) or primitive.multiple:
        return None
    type = equation.outputs[0].type
    if primitive.view or primitive is p.to_device_p:
        return Literal(literals[0].value, type)
    if primitive.combiner and 0 in literals[0].shape:
        return Literal(primitive.combiner.identity(type.dtype), type)
    if (
        primitive.elementwise
        and primitive.run
        and all(x.dtype in ORDERED for x in (*literals, *equation.outputs))
    ):
        tensors = [scalar_tensor(literal.value, literal.dtype) for literal in literals]
        try:
            return Literal(primitive.run(*tensors, **equation.params).item(), type)
        except RuntimeError:  # such as a zero divisor, which a check reports when the program runs
            return None
    return None


def _pick_from_memory(x: Atom, index: Atom, axis: int) -> Atom:
    """A `pick` from a stored tensor reads one element of each row, and not the whole row."""
    others = [p.iota(index.shape, dim, index.device) for dim in range(index.ndim)]
    return p.gather(x, *others[:axis], index, *others[axis:])


def _outer_product(a: Atom, b: Atom) -> Atom:
    shape = (*a.shape[:-1], b.shape[-1])
    return p.broadcast_to(a, shape) * p.broadcast_to(b, shape) + 0.0  # a sum starts from +0.0


def simplify(program: Program, fuses: bool = False) -> Program:
    """With `fuses`, composite primitives are also expanded into those that kernels can run."""
    return prune_deeply(rewrite(program, _Simplifier(program, fuses).visit))
