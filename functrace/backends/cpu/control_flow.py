"""Loops and branches as native steps: the arguments of runtime.c's `ft_scan`, `ft_while` and `ft_cond`.

Their bodies run in a frame, which holds the bodies' temporaries, a test's result, and a second buffer for each
carry that is not changed in place.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from functrace import primitives as p
from functrace.backends.cpu.native import Cursor, Pointer, Steps
from functrace.compiler.plan import Call, Given, Plan, extended
from functrace.ir import Atom, Equation, Origin, Var
from functrace.ir.program import OperandLayout
from functrace.ir.sizes import maximum
from functrace.ir.strides import Strides, contiguous_strides, same_strides
from functrace.transforms.flags import parts

_LINE = 64


class NativeBody(NamedTuple):
    """`encode(steps, arena, inputs, results)` adds its steps."""

    encode: Callable[[Steps, Pointer, Sequence[Pointer], Sequence[Pointer]], None]
    arena_bytes: int
    work: int
    is_test: bool
    updated: Given  # the inputs that it changes in place, each with its result


def body_strides(call: Call, layout: OperandLayout, strides_of: Callable[[Atom], Strides]) -> list[Strides]:
    _, fixed, carries, stacks = parts(call.reads, layout.own, layout.consts, layout.carries)
    carried = (contiguous_strides(x.shape) for x in carries)
    return [*map(strides_of, fixed), *carried, *(strides_of(x)[1:] for x in stacks)]


def with_contiguous_results(body: Plan) -> Plan:
    """`body`, with a copy of each result that a call or a view leaves in another order."""
    copies = {
        x: Var(x.type)
        for x in body.program.outputs
        if body.copied_bytes(x) or not same_strides(x.shape, body.strides_of(x), contiguous_strides(x.shape))
    }
    if not copies:
        return body
    equations = [Equation(p.materialize, (x,), (copy,), {}, Origin()) for x, copy in copies.items()]
    return extended(body, equations, [copies.get(x, x) for x in body.program.outputs], body.result_strides)


class ControlFlow:
    def __init__(
        self, call: Call, layout: OperandLayout, bodies: Sequence[NativeBody], trips: Atom | None = None
    ) -> None:
        """With `trips`, that is a scan's length."""
        self._call, self._layout, self._bodies, self._trips = call, layout, bodies, trips
        self._flag = 0
        for body in bodies:
            self._flag = maximum(self._flag, body.arena_bytes)
        self._updated = bodies[-1].updated
        self._swapped = sorted(set(range(layout.carries)).difference(result for _, result in self._updated))
        sizes = ((call.writes[i].type.nbytes + _LINE - 1) // _LINE * _LINE for i in self._swapped)
        *self._spares, self.frame_bytes = itertools.accumulate(sizes, initial=self._flag + _LINE)

    @property
    def first_values(self) -> list[tuple[int, int]]:
        """The operands that must be in results before a body runs, each with that result."""
        layout = self._layout
        pairs = [*self._updated, *((layout.consts + i, i) for i in self._swapped)]
        return [(layout.own + index, result) for index, result in pairs]

    def encode(
        self,
        steps: Steps,
        frame: Pointer | None,
        pointer: Callable[[Atom, int], Pointer],
        strides_of: Callable[[Atom], Strides],
    ) -> None:
        """With no `frame`, each run allocates one. `pointer(atom, n)` is `n` elements of memory into `atom`."""
        moves: list[tuple[int, Pointer]] = []
        if frame is None:
            allocated = Pointer(Cursor(moves, Pointer(0), Pointer(0), 1))
            inside = functools.partial(self.encode, steps, allocated, pointer, strides_of)
            steps.add_control("ft_with_frame", [self.frame_bytes], [inside], moves)
            return
        layout, rows = self._layout, self._layout.rows
        own, fixed, _, stacks = parts(self._call.reads, layout.own, layout.consts, layout.carries)
        carries, others = parts(self._call.writes, layout.carries)

        def row_of(stack: Atom) -> Pointer:
            if not rows:
                return pointer(stack, 0)
            stride = strides_of(stack)[0]
            first = pointer(stack, rows.first * stride)
            return Pointer(Cursor(moves, first, first, stride * stack.dtype.itemsize * rows.step))

        inputs = [*(pointer(x, 0) for x in (*fixed, *carries)), *map(row_of, stacks)]
        results, flag = [*(pointer(x, 0) for x in carries), *map(row_of, others)], frame.plus(self._flag)
        swapped = [
            (results[i], frame.plus(spare), carries[i].type.nbytes)
            for i, spare in zip(self._swapped, self._spares, strict=True)
        ]
        for i, (result, spare, _) in zip(self._swapped, swapped, strict=True):
            inputs[layout.consts + i] = Pointer(Cursor(moves, result, spare))
            results[i] = Pointer(Cursor(moves, spare, result))
        for index, position in self._updated:
            inputs[index] = results[position]
        bodies = [
            functools.partial(body.encode, steps, frame, inputs, [flag] if body.is_test else results)
            for body in self._bodies
        ]
        decider: Pointer | int
        if self._trips:
            function, decider = "ft_counted_scan", pointer(self._trips, 0)
        elif rows:
            function, decider = "ft_scan", rows.length
        else:
            function, decider = ("ft_cond", pointer(own[0], 0)) if own else ("ft_while", flag)
        work = min(1 + sum(body.work for body in self._bodies), 1 << 40)
        steps.add_control(function, [decider, work, len(swapped), *itertools.chain(*swapped)], bodies, moves)
