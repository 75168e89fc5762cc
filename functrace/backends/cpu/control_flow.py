"""Loops and branches as native steps: the arguments of runtime.c's `ft_scan`, `ft_while` and `ft_cond`.

Their bodies run in a frame, which holds the bodies' temporaries, a second buffer for each carry, and a test's result.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from functrace.backends.cpu.native import Pointer, Steps
from functrace.compiler.plan import Call
from functrace.ir import Atom, Var
from functrace.ir.program import OperandLayout, Rows
from functrace.ir.sizes import maximum
from functrace.ir.strides import Strides, contiguous_strides
from functrace.transforms.flags import parts

_ADVANCES, _CARRY_IN, _CARRY_OUT, _IN_FRAME = range(4)
_LINE = 64


class NativeBody(NamedTuple):
    """`encode(steps, input_slots, result_slots)` writes it, with the frame as its arena."""

    encode: Callable[[Steps, Sequence[int], Sequence[int]], None]
    arena_bytes: int
    work: int
    is_test: bool


class _Slot(NamedTuple):
    """One of the slots of runtime.c's `Control`."""

    start: Pointer
    role: int = _ADVANCES
    step: int = 0
    spare: int = 0
    nbytes: int = 0


def body_strides(call: Call, layout: OperandLayout, strides_of: Callable[[Atom], Strides]) -> list[Strides]:
    _, fixed, carries, stacks = parts(call.reads, layout.own, layout.consts, layout.carries)
    carried = (contiguous_strides(x.shape) for x in carries)
    return [*map(strides_of, fixed), *carried, *(strides_of(x)[1:] for x in stacks)]


class ControlFlow:
    def __init__(self, call: Call, layout: OperandLayout, bodies: Sequence[NativeBody]) -> None:
        self._call, self._layout, self._bodies = call, layout, bodies
        self._flag = 0
        for body in bodies:
            self._flag = maximum(self._flag, body.arena_bytes)
        sizes = ((x.type.nbytes + _LINE - 1) // _LINE * _LINE for x in call.writes[: layout.carries])
        *self._spares, self.frame_bytes = itertools.accumulate(sizes, initial=self._flag + _LINE)

    @property
    def first_carries(self) -> list[tuple[Atom, Var]]:
        """These are copied into the results before the loop starts."""
        start = self._layout.own + self._layout.consts
        return list(zip(self._call.reads[start:], self._call.writes[: self._layout.carries], strict=False))

    def encode(
        self,
        steps: Steps,
        frame: Pointer | None,
        pointer: Callable[[Atom, int], Pointer],
        strides_of: Callable[[Atom], Strides],
    ) -> None:
        """With no `frame`, each run allocates one. `pointer(atom, n)` is `n` elements of memory into `atom`."""
        layout, rows = self._layout, self._layout.rows or Rows(0, 0, 0)
        own, fixed, _, stacks = parts(self._call.reads, layout.own, layout.consts, layout.carries)
        carries, others = parts(self._call.writes, layout.carries)

        def advancing(stack: Atom) -> _Slot:
            stride = strides_of(stack)[0] if layout.rows else 0
            return _Slot(pointer(stack, rows.first * stride), step=stride * stack.dtype.itemsize * rows.step)

        carried = [
            _Slot(pointer(x, 0), _CARRY_IN, 0, spare, x.type.nbytes)
            for x, spare in zip(carries, self._spares, strict=True)
        ]
        inputs = [*(_Slot(pointer(x, 0)) for x in fixed), *carried, *map(advancing, stacks)]
        results = [*(slot._replace(role=_CARRY_OUT) for slot in carried), *map(advancing, others)]
        flag = [_Slot(Pointer(0), _IN_FRAME, spare=self._flag)] * any(body.is_test for body in self._bodies)
        slots = inputs + results + flag
        input_slots, result_slots, flag_slot = parts(range(2, 2 + len(slots)), len(inputs), len(results))
        codes = [steps.nested() for _ in self._bodies]
        for body, code in zip(self._bodies, codes, strict=True):
            body.encode(code, input_slots, flag_slot if body.is_test else result_slots)
        work = min(1 + sum(body.work for body in self._bodies), 1 << 40)
        steps.add(
            "ft_scan" if layout.rows else "ft_while" if flag else "ft_cond",
            [
                *(codes[0], codes[-1], pointer(own[0], 0) if own else 0, rows.length, work),
                *(frame or 0, self.frame_bytes, len(slots), *itertools.chain.from_iterable(slots)),
            ],
        )
