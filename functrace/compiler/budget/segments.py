"""`segments`: a `sweep` in a fixed amount of memory, whatever its number of steps turns out to be.

The steps are cut into segments whose tape fits. Snapshots of the carries between segments are placed as
`revolve` places them between steps. The operands and results are the sweep's. The program `upto<k>` takes the
same operands, and runs the passes up to number k over a segment.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from functrace.compiler.budget.revolve import snapshot_stride
from functrace.compiler.budget.room import Params, Room
from functrace.ir import Atom, Equation, Primitive, Program, TensorType
from functrace.ir.evaluate import evaluate
from functrace.ir.primitive import Nesting
from functrace.ir.program import Body
from functrace.ir.sizes import value_of
from functrace.transforms.bodies import build_body, memoized, types_of
from functrace.transforms.flags import parts
from functrace.transforms.nested import contiguous_copies
from functrace.transforms.passes import (
    budgeted_passes_p,
    emit_replayed_passes,
    pass_numbers,
    passes_p,
    row_bytes,
    trip_count,
)
from functrace.transforms.prune import prune_deeply
from functrace.transforms.sweep import Sweep, sweep_p

# With the fewest, a step runs 8 times in a loop of 10,000. More than the most would only deepen the recursion.
_FEWEST_SLOTS, _MOST_SLOTS = 6, 128


class Carried(NamedTuple):
    """The generators' states and then the carries."""

    states: int
    numbers: tuple[int, ...]  # the pass of each
    snapshot_bytes: int
    row_bytes: int  # of the tape


class _Schedule:
    """`values` has, for each pass, the carries with which it enters the stretch of steps that is run next."""

    def __init__(
        self,
        run: Callable[..., list[torch.Tensor]],
        values: list[torch.Tensor],
        numbers: Sequence[int],
        most: int,
    ) -> None:
        self._run, self.values, self._numbers, self._most = run, values, numbers, most
        self._last = max(numbers)
        self.results: dict[int, torch.Tensor] = {}

    def _alongside(self, number: int) -> dict[int, torch.Tensor]:
        """The values of a pass, and of the earlier ones in its direction."""
        pairs = enumerate(zip(self._numbers, self.values, strict=True))
        return {i: x for i, (own, x) in pairs if own <= number and own % 2 == number % 2}

    def _put(self, values: dict[int, torch.Tensor]) -> None:
        for index, x in values.items():
            self.values[index] = x

    def _segment(self, steps: int, number: int) -> None:
        indices = [i for i, own in enumerate(self._numbers) if own <= number]
        results = dict(zip(indices, self._run(number, steps, self.values), strict=True))
        self._put({i: results.pop(i) for i in self._alongside(number)})
        if number == self._last and not self.results:  # where the last pass starts, the others end
            self.results = results

    def advance(self, steps: int, number: int, free: int) -> None:
        """Take a pass and those alongside it over `steps`, with `free` slots. The other values stay."""
        while number and steps > self._most:
            count = -(-steps // self._most)
            # Later passes run earlier ones over the near part too, so that must be short.
            far = max(snapshot_stride(count, free), count // 2 if number > 1 else 0) * self._most
            beyond = self._alongside(number - 1)
            self._meet(steps - far, far, number, free)
            self.advance(steps - far, number, max(free - 1, 0))
            self._put(beyond)
            steps = far
        self._segment(steps, number)

    def _meet(self, near: int, far: int, number: int, free: int) -> None:
        """Bring the passes that go against pass `number` over the far part."""
        first = [self._alongside(earlier) for earlier in range(number)]
        for earlier, values in enumerate(first):
            self._put(values)
            self.advance(far if (number - earlier) % 2 else near, earlier, free)
        if number > 1:
            self._put(first[-2])


def _with_holes(snapshot_bytes: int) -> int:
    """Snapshots are allocated one by one, between values that come and go."""
    return snapshot_bytes * 3 // 2


def _run(
    trips: torch.Tensor, *operands: torch.Tensor, carried: Carried, spare: int, **bodies: Program
) -> list[torch.Tensor]:
    states, fixed, state = parts(operands, carried.states, len(operands) - len(carried.numbers))
    steps, programs = trip_count(trips), list(bodies.values())
    if not steps:
        return contiguous_copies(state)

    def run(number: int, steps: int, values: list[torch.Tensor]) -> list[torch.Tensor]:
        states, state = parts(values, carried.states)
        return evaluate(programs[number], [torch.full_like(trips, steps), *states, *fixed, *state])

    row = max(carried.row_bytes, 1)
    most = steps if (steps - 1) * row <= spare else 1 + spare // 2 // row
    slots = _FEWEST_SLOTS + (spare - (most - 1) * row) // max(_with_holes(carried.snapshot_bytes), 1)
    schedule = _Schedule(run, states + state, carried.numbers, most)
    schedule.advance(steps, len(programs) - 1, min(slots, _MOST_SLOTS))
    return [schedule.results.get(i, x) for i, x in enumerate(schedule.values)][carried.states :]


def _infer(*operands: TensorType, carried: Carried, **_: Any) -> Sequence[TensorType]:
    return operands[len(operands) - len(carried.numbers) + carried.states :]


def _scratch(equation: Equation, _: object) -> int:
    """Besides the snapshots, a segment's operands and results, and where each further pass started."""
    carried, further = equation.params["carried"], max(len(equation.bodies) - 2, 0)
    results = sum(type.nbytes for type in equation.bodies[-1].program.output_types)
    return (
        (_FEWEST_SLOTS + 2) * _with_holes(carried.snapshot_bytes)
        + (2 + 2 * further) * results
        + equation.params["spare"]
    )


def _fit(room: Room, **params: Any) -> Params:
    """Memory that the bodies leave goes to a longer tape and more snapshots."""
    if any(_holds(x, segments_p) for x in params.values() if isinstance(x, Program)):
        spare, params = room.free // 2, room._replace(free=room.free // 2).with_limited_bodies(params)
    elif (spare := room.free - room.need(params)) < 0:
        return room.with_limited_bodies(params)
    # As in `revolve`, the carries that come and go leave holes in the heap.
    return params | {"spare": params["spare"] + spare * 4 // 5}


def _note(carried: Carried, spare: int, **_: Any) -> str:
    return f"with {_FEWEST_SLOTS} snapshots, and {spare} bytes for more and for a tape"


segments_p = Primitive(
    "segments",
    _infer,
    _run,
    scratch=_scratch,
    nesting=Nesting(
        bodies=lambda carried, spare, **bodies: [Body(*item) for item in bodies.items()], fit=_fit, note=_note
    ),
    multiple=True,
)


@memoized
def _holds(program: Program, primitive: Primitive) -> bool:
    return any(
        e.primitive is primitive or any(_holds(body, primitive) for body in e.subprograms)
        for e in program.equations
    )


def _as_segments(sweep: Equation, spare: int) -> Equation:
    body, backward, generators = Sweep(**sweep.params)
    numbers = (0,) * len(generators) + pass_numbers(body, backward)
    if not any(numbers):  # it keeps nothing
        return sweep

    is_in_region = any(region.budget is not None for region in sweep.origin.regions)

    def upto(last: int) -> Program:
        def emit(operands: list[Atom]) -> list[Atom]:
            results = emit_replayed_passes(
                operands, body, backward, generators, last, budgeted_passes_p if is_in_region else passes_p
            )
            return [x for x, number in zip(results, numbers, strict=True) if number <= last]

        return build_body([types_of(sweep.operands)], emit, body.name, sweep.origin.location)

    bodies = {f"upto{last}": upto(last) for last in range(max(numbers) + 1)}
    sizes = [type.nbytes for type in bodies[f"upto{max(numbers)}"].output_types]
    # A snapshot has the passes in one direction, but never the last.
    snapshots = [
        sum(
            size
            for size, number in zip(sizes, numbers, strict=True)
            if number % 2 == way and number < max(numbers)
        )
        for way in (0, 1)
    ]
    carried = Carried(len(generators), numbers, max(snapshots, key=value_of), row_bytes(body, backward))
    return Equation(
        segments_p,
        sweep.operands,
        sweep.outputs,
        {"carried": carried, "spare": spare, **bodies},
        sweep.origin,
    )


def _in_segments(program: Program, covers: Callable[[Equation], bool], spare: int) -> Program:
    def bounded(equation: Equation) -> Equation:
        inner = {
            body.name: _in_segments(body.program, lambda _: True, spare)
            for body in equation.bodies
            if _holds(body.program, sweep_p)
        }
        equation = equation.replace(params=equation.params | inner) if inner else equation
        return _as_segments(equation, spare) if equation.primitive is sweep_p else equation

    return program.replace(equations=[bounded(e) if covers(e) else e for e in program.equations])


def with_sweeps_in_segments(program: Program, covers: Callable[[Equation], bool], budget: int) -> Program:
    """At any depth. Each takes the whole budget, as a tape with no bound might, until the search gives it less."""
    return _in_segments(prune_deeply(program), covers, budget) if _holds(program, sweep_p) else program


def with_fewest_snapshots(program: Program, covers: Callable[[Equation], bool]) -> Program:
    chosen = {e for e in program.equations if e.primitive is segments_p and covers(e)}
    least = (e.replace(params=e.params | {"spare": 0}) if e in chosen else e for e in program.equations)
    return program.replace(equations=least) if chosen else program
