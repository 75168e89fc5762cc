"""`passes` as native steps: a scan for each pass, inside runtime.c's `ft_with_tape`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from functrace import primitives as p
from functrace.backends.c.arguments import ceil_div
from functrace.backends.cpu.native import Cursor, Pointer, Steps
from functrace.compiler.plan import Call
from functrace.ir import CPU, Atom, Equation, Var, inline
from functrace.ir.program import OperandLayout, Rows
from functrace.transforms.bodies import build_body
from functrace.transforms.flags import parts
from functrace.transforms.passes import tape_types
from functrace.transforms.scan import scan_p

Locator = Callable[[Var | None], Pointer]
# The scans are planned for a length that leaves their stacks' strides as they are for any other.
_LENGTH = 2
_ALIGNMENT = 8


class Tape:
    """Its columns lie one after the other, and each is a stack of the scans."""

    def __init__(self, call: Call) -> None:
        equation, (self.trips, *operands) = call.equation, call.reads
        passes, self._rows = equation.params["passes"], tape_types(**equation.params)
        self.is_native = all(row.device == CPU and row.numel for row in self._rows)
        self.stacks = [Var(row.with_shape((_LENGTH, *row.shape))) for row in self._rows]
        self.scans: list[tuple[Call, OperandLayout]] = []
        counts, stacks = [own.carries for own in passes], iter(self.stacks)
        fixed, *states, _ = parts(operands, equation.params["consts"], *counts)
        groups = zip(passes, equation.subprograms, states, parts(call.writes, *counts), strict=False)
        for number, (own, body, state, results) in enumerate(groups):
            reads = (*fixed, *state, *(self.stacks[column] for column in own.columns))
            writes = (*results, *itertools.islice(stacks, len(body.outputs) - own.carries))
            sizes = {"length": _LENGTH, "consts": len(fixed), "carries": own.carries}
            scan = Equation(scan_p, reads, writes, {"body": body, "reverse": False, **sizes}, equation.origin)
            layout = OperandLayout(0, len(fixed), own.carries, Rows(0, _LENGTH, -1 if number % 2 else 1))
            self.scans.append((Call(scan, reads), layout))

    def encode(
        self, steps: Steps, trips: Pointer, scans: Sequence[Callable[[Steps, Locator], None]], outer: Locator
    ) -> None:
        moves: list[tuple[int, Pointer]] = []
        widths = (ceil_div(row.nbytes, _ALIGNMENT) * _ALIGNMENT for row in self._rows)
        *starts, row_bytes = itertools.accumulate(widths, initial=0)
        columns = dict(zip(self.stacks, zip(starts, self._rows, strict=True), strict=True))

        def locate(is_backward: int, var: Var | None) -> Pointer:
            """For a stack, the row that the pass starts at."""
            if var not in columns:
                return outer(var)
            start, row = columns[var]
            skipped = row.nbytes if is_backward else 0
            return Pointer(Cursor(moves, Pointer(0), Pointer(0), start + skipped), -skipped)

        def add_scans() -> None:
            for number, scan in enumerate(scans):
                scan(steps, functools.partial(locate, number % 2))

        steps.add_control("ft_with_tape", [trips, row_bytes], [add_scans], moves)


def with_rows_copied(scan: Call) -> Call:
    """The same scan, in which only kernels touch the tape. No tensor owns it, so torch cannot be given a row."""
    params = scan.equation.params
    body, carries = params["body"], params["carries"]

    def emit(others: list[Atom], rows: list[Atom]) -> list[Atom]:
        state, rows = parts(inline(body, [*others, *map(p.materialize, rows)]), carries)
        return [*state, *map(p.materialize, rows)]

    copying = build_body(parts(body.input_types, params["consts"] + carries), emit, body.name)
    return scan._replace(equation=scan.equation.replace(params=params | {"body": copying}))
