"""Matrix products that leave a scan, to be one product for all of its steps.

    before the loop   a row of its inputs, times a constant
    after it          a row of its results that is a product with a constant
    after it          a product that is only added to a carry, as for a weight's gradient

A step's product has few rows, so it waits for its constant operand or its sum to come from memory. In return the loop
stacks more, which is held to a multiple of what it stacks anyway.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from functrace import primitives as p
from functrace.compiler.kinds import is_zero, through_views
from functrace.compiler.simplify import simplify
from functrace.ir import Atom, Equation, Literal, Program, Var, current_builder, replay
from functrace.ir.builder import rewrite
from functrace.ir.sizes import value_of
from functrace.ir.types import HALF
from functrace.primitives.rules import Batching, total
from functrace.transforms.flags import parts
from functrace.transforms.scan import scan, scan_p
from functrace.transforms.vmap import emit_batched

_MIN_STEPS = 4
# A smaller constant or sum stays in the first-level cache, and a product with more rows is efficient as it is.
_MIN_ELEMENTS, _MAX_ROWS = 512, 128
_MAX_GROWTH = 4


def has_products_to_move(loop: Equation, also_inside: bool = False) -> bool:
    """In its step, or `also_inside` the loops there. A budget has chosen what a loop keeps, so its loops stay."""
    if any(region.budget is not None for region in loop.origin.regions):
        return False
    steps = [body.program for body in loop.bodies if body.is_step and not body.program.budgets]
    if (layout := loop.layout) is None or (layout.rows and value_of(layout.rows.length) < _MIN_STEPS):
        return False
    if also_inside and any(
        has_products_to_move(e, True) for step in steps for e in step.equations if e.layout
    ):
        return True
    equations = (e for step in steps for e in step.equations if e.primitive.is_dot)
    return any(value_of(x.type.numel) >= _MIN_ELEMENTS for e in equations for x in (*e.operands, *e.outputs))


def _bytes(atoms: Sequence[Atom]) -> int:
    return sum(value_of(x.type.nbytes) for x in atoms)


class _Loop:
    def __init__(self, equation: Equation) -> None:
        self._params, self._body = equation.params, simplify(equation.params["body"])
        body, carries = self._body, equation.params["carries"]
        self._consts, self._carries, self._rows = parts(body.inputs, equation.params["consts"], carries)
        self._next, self._ys = parts(body.outputs, carries)
        self._producers = body.producers()
        self._uses = body.uses()
        self._stacked: dict[Atom, None] = dict.fromkeys([*self._rows, *self._ys])
        # What remat computes again must not be stacked after all.
        is_remat = any(e.origin.regions or e.origin.recomputed for e in body.equations)
        self._spare = 0 if is_remat else _MAX_GROWTH * _bytes([*self._stacked])
        self.before: list[Equation] = []
        self.after: list[Equation] = []
        self.summed: dict[Atom, list[Atom]] = {}  # for a carry, the terms that are added after the loop
        self._kept: dict[Atom, list[Atom]] = {}
        for carry, following in zip(self._carries, self._next, strict=True):
            self._find_sums(carry, following)
        products = [e for e in body.equations if e.primitive is p.matmul_p and self._has_few_rows(e)]
        for e in products:
            if all(self._base(x) in (*self._consts, *self._rows) for x in e.operands):
                self.before += [e] * self._affords(e.outputs)
        for y in self._ys:
            maker = self._made_only_for(y)
            if maker and maker in products and maker not in self.before and self._can_stack(maker):
                self.after.append(maker)

    def _base(self, x: Atom) -> Atom:
        return through_views(x, self._producers)[0]

    def _made_only_for(self, x: Atom) -> Equation | None:
        """The equation of whose result `x` is a view, if that has no other use."""
        base, views = through_views(x, self._producers)
        is_alone = all(self._uses[y] == 1 for y in (base, *(view.outputs[0] for view in views)))
        return self._producers.get(base) if is_alone else None

    def _has_few_rows(self, product: Equation) -> bool:
        fixed = [self._base(x) in self._consts for x in product.operands]
        if sum(fixed) != 1 or any(isinstance(self._base(x), Literal) for x in product.operands):
            return False
        a, b = product.operands
        constant, rows = (a, b.shape[-1]) if fixed[0] else (b, a.shape[-2])
        return value_of(constant.type.numel) >= _MIN_ELEMENTS and value_of(rows) <= _MAX_ROWS

    def _affords(self, values: Sequence[Atom], most: float = math.inf) -> bool:
        new = [x for x in dict.fromkeys(values) if x not in self._stacked]
        if _bytes(new) > min(self._spare, most):
            return False
        self._spare -= _bytes(new)
        self._stacked.update(dict.fromkeys(new))
        return True

    def _can_stack(self, equation: Equation, most: float = math.inf) -> bool:
        return self._affords([x for x in map(self._base, equation.operands) if x not in self._consts], most)

    def _terms(self, x: Atom) -> Iterator[Atom]:
        pending = [x]
        while pending:
            made = self._producers.get(x := pending.pop())
            if made and made.primitive is p.add and self._uses[x] == 1:
                pending += reversed(made.operands)
            else:
                yield x

    def _find_sums(self, carry: Atom, following: Atom) -> None:
        terms = list(self._terms(following))
        # A sum of a half type rounds in every step.
        if self._uses[carry] != 1 or carry not in terms or carry.dtype in HALF:
            return
        if moved := [term for term in terms if self._is_summed_later(term)]:
            self.summed[carry], self._kept[following] = moved, [x for x in terms if x not in moved]

    def _is_summed_later(self, term: Atom) -> bool:
        made = self._made_only_for(term)
        if made is None or any(
            x in self._consts or type(x) is Literal for x in map(self._base, made.operands)
        ):
            return False
        if made.primitive is p.sum_p:  # as for a bias
            return self._base(made.operands[0]) in self._ys
        if made.primitive is not p.matmul_p or value_of(made.outputs[0].type.numel) < _MIN_ELEMENTS:
            return False
        return self._can_stack(made, 2 * _bytes(made.outputs))

    def _for_all_steps(self, x: Atom, whole: Mapping[Atom, Atom]) -> Atom:
        """`x` from the values in `whole`, as a stack if any of those that it needs is one."""
        if x in whole or isinstance(x, Literal):
            return whole.get(x, x)
        made = self._producers[x]
        inputs = [Var(y.type) for y in made.operands]
        origin = current_builder().origin._replace(location=made.origin.location)
        program = Program(inputs, [made.replace(inputs, origin=origin)], [x])
        operands = [self._for_all_steps(y, whole) for y in made.operands]
        return emit_batched(program, operands, Batching(self._params["length"]))[0]

    def _summed_over_steps(self, term: Atom, whole: dict[Atom, Atom]) -> Atom:
        made = self._producers[self._base(term)]
        operands = [self._for_all_steps(x, whole) for x in made.operands]
        if made.primitive is p.sum_p:
            result = p.sum(operands[0], [0, *(axis + 1 for axis in made.params["axes"])])
        else:
            result = p.transposed(_steps_in_rows(p.transposed(operands[0]))) @ _steps_in_rows(operands[1])
        return self._for_all_steps(term, {made.outputs[0]: result})

    def emit(self, operands: Sequence[Atom]) -> list[Atom]:
        consts, first, xs = parts(operands, len(self._consts), len(self._carries))
        whole: dict[Atom, Atom] = dict(zip([*self._consts, *self._rows], consts + xs, strict=True))
        early = [e.outputs[0] for e in self.before]
        whole.update([(x, self._for_all_steps(x, whole)) for x in early])
        late = {e.outputs[0] for e in self.after}
        stacked = [x for x in self._stacked if x not in whole and self._base(x) not in late]
        body = self._remaining(early, stacked)
        rows = [whole[x] for x in (*self._rows, *early)]
        results = scan(body, consts, first, rows, self._params["length"], self._params["reverse"])
        last, stacks = parts(results, len(first))
        whole.update(zip(stacked, stacks, strict=True))
        for position, (carry, following) in enumerate(zip(self._carries, self._next, strict=True)):
            if carry in self.summed:
                sums = [self._summed_over_steps(term, whole) for term in self.summed[carry]]
                rest = first[position] if self._kept[following] == [carry] else last[position]
                last[position] = total([None if is_zero(rest) else rest, *sums]) or rest
        ys = (self._for_all_steps(y, whole) for y in self._ys)
        batching = Batching(self._params["length"])
        return last + [batching.lift(y, y.ndim > row.ndim) for y, row in zip(ys, self._ys, strict=True)]

    def _remaining(self, early: Sequence[Var], stacked: Sequence[Atom]) -> Program:
        equations = [e for e in self._body.equations if e not in self.before]
        outputs = []
        for following in self._next:
            first, *terms = self._kept.get(following, [following])
            for term in terms:
                origin = self._producers[following].origin
                equations.append(Equation(p.add, (first, term), (first := Var(term.type),), {}, origin))
            outputs.append(first)
        return self._body.replace([*self._body.inputs, *early], equations, [*outputs, *stacked]).pruned()


def _steps_in_rows(x: Atom) -> Atom:
    """[steps, ..., rows, columns] as [..., steps * rows, columns]."""
    x = p.move_axis(x, 0, -3)
    return p.reshape(x, (*x.shape[:-3], x.shape[-3] * x.shape[-2], x.shape[-1]))


def with_loops_replaced(program: Program, emitters: dict[Equation, Callable[..., list[Atom]]]) -> Program:
    if not emitters:
        return program
    return rewrite(
        program, lambda e, operands: emitters[e](operands) if e in emitters else replay(e, operands)
    )


def with_products_outside_loops(program: Program, _: object) -> Program:
    loops = {e: _Loop(e) for e in program.equations if e.primitive is scan_p and has_products_to_move(e)}
    return with_loops_replaced(
        program, {e: x.emit for e, x in loops.items() if x.before or x.after or x.summed}
    )
