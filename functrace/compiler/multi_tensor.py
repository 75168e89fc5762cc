"""Running like kernels over many tensors in one launch, for devices where a launch is dear.

A launch waits for others of its kind until a step needs its results, and one that reads only inputs may move up
to an earlier one. Both keep tensors alive for longer, which they may only while the peak stays about as it was.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

from functrace.compiler.budget.footprint import measure
from functrace.compiler.budget.scope import Scope
from functrace.compiler.kernel_builder import Launch
from functrace.compiler.plan import Call, Plan, Step
from functrace.ir import Atom, Var
from functrace.ir.substitution import is_symbolic

# The peak may rise by this share of itself, or by this many bytes.
_SLACK, _SLACK_BYTES = 1 / 32, 1 << 20
# How many kinds of launch may be gathering later ones at a time. It keeps the pass linear.
_OPEN_KINDS = 8


def _kind(step: Step) -> Hashable:
    """Equal for launches that do the same work along one axis of any length, and None for other steps."""
    if isinstance(step, Call) or step.checks or len(step.kernel.sizes) > 1:
        return None
    return step.device, step.kernel.buffers, *(equation.primitive for equation in step.equations)


def _repeated_kinds(steps: Sequence[Step]) -> list[Hashable]:
    kinds = list(map(_kind, steps))
    counts = collections.Counter(kinds)
    return [kind if counts[kind] > 1 else None for kind in kinds]


def _new_bytes(plan: Plan, var: Var) -> int:
    return var.type.nbytes if plan.owner(var) is var and var not in plan.reused else 0


def _memory(plan: Plan) -> list[int]:
    """The bytes of the temporaries and the results that are alive during each step."""
    results = set(map(plan.owner, plan.program.outputs))
    made = (sum(_new_bytes(plan, var) for var in step.writes if var in results) for step in plan.steps)
    temporaries = measure(plan, Scope(), has_arena=False, inside=lambda _: ()).in_use
    return [a + b for a, b in zip(temporaries, itertools.accumulate(made), strict=True)]


def _nests(step: Step) -> bool:
    """No launch moves across such a step, whose memory `_memory` does not know."""
    return isinstance(step, Call) and step.equation.primitive.nests


def _hoisted(plan: Plan, steps: Sequence[Step], limit: int) -> list[Step]:
    inputs = set(plan.program.inputs)
    runs: list[list[Step]] = []
    # For each kind, the run to add to, and the least spare memory at any step since.
    gathering: dict[Hashable, tuple[list[Step], int]] = {}
    for step, kind, used in zip(steps, _repeated_kinds(steps), _memory(plan), strict=False):
        moves = isinstance(step, Launch) and kind and not step.reuses and inputs.issuperset(step.reads)
        needed = sum(var.type.nbytes for var in step.writes)
        if moves and kind in gathering and needed <= gathering[kind][1]:
            gathering[kind][0].append(step)
            gathering = {other: (run, spare - needed) for other, (run, spare) in gathering.items()}
        else:
            runs.append([step])
            if moves:
                gathering = dict([*gathering.items()][1 - _OPEN_KINDS :]) | {kind: (runs[-1], limit)}
        room = 0 if _nests(step) else limit - used
        gathering = {other: (run, min(spare, room)) for other, (run, spare) in gathering.items()}
    return [step for run in runs for step in run]


@dataclasses.dataclass(eq=False)
class _Group:
    """Launches of one kind that are put off. They come `after` groups of less depth, and so not after each other."""

    depth: int
    kind: Hashable
    number: int  # in the order of their making
    launches: list[Launch] = dataclasses.field(default_factory=list)
    after: set[_Group] = dataclasses.field(default_factory=set)


class _Waiting:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.groups: dict[tuple[int, Hashable], _Group] = {}
        self._writers: dict[Atom, _Group] = {}
        self._readers: dict[Atom, set[_Group]] = {}
        self._numbers = itertools.count()
        # The temporaries that would be gone by now, but for the groups that read them.
        self._held: dict[Atom, int] = {}
        self.held_bytes = 0

    def before(self, step: Step) -> set[_Group]:
        """The groups that write what `step` reads, or read what it overwrites."""
        found = {self._writers[atom] for atom in step.reads if atom in self._writers}
        pairs = step.reuses if isinstance(step, Launch) else ()
        sources = [source for _, source in pairs] + [self._plan.overwrites.get(x) for x in step.writes]
        return found.union(*(self._readers.get(source, ()) for source in filter(None, sources)))

    def add(self, launch: Launch, kind: Hashable) -> None:
        after = self.before(launch)
        depth = max((group.depth + 1 for group in after), default=0)
        group = self.groups.setdefault((depth, kind), _Group(depth, kind, next(self._numbers)))
        group.launches.append(launch)
        group.after |= after
        self._writers.update(dict.fromkeys(launch.writes, group))
        for atom in map(self._plan.owner, launch.reads):
            self._readers.setdefault(atom, set()).add(group)

    def hold(self, released: Sequence[Var]) -> None:
        for var in filter(self._readers.get, released):
            self._held[var] = _new_bytes(self._plan, var)
            self.held_bytes += self._held[var]

    def take(self, needed: Iterable[_Group]) -> list[Sequence[Step]]:
        """`needed` and those that they come after, in an order in which they can run."""
        taken, pending = [], list(needed)
        while pending:
            group = pending.pop()
            if self.groups.get((group.depth, group.kind)) is group:
                taken.append(group)
                pending += group.after
                self._remove(group)
        return [group.launches for group in sorted(taken, key=lambda group: (group.depth, group.number))]

    def _remove(self, group: _Group) -> None:
        del self.groups[group.depth, group.kind]
        for launch in group.launches:
            for var in launch.writes:
                del self._writers[var]
            for atom in map(self._plan.owner, launch.reads):
                self._readers[atom].discard(group)
                if not self._readers[atom]:
                    self.held_bytes -= self._held.pop(atom, 0)


def _grouped(plan: Plan, steps: Sequence[Step], limit: int) -> Iterator[Sequence[Step]]:
    waiting = _Waiting(plan)
    rows = zip(steps, _repeated_kinds(steps), _memory(plan), plan.last_uses, strict=False)
    for step, kind, used, released in rows:
        if used + waiting.held_bytes > limit or _nests(step):
            yield from waiting.take(waiting.groups.values())
        if kind and isinstance(step, Launch):
            waiting.add(step, kind)
        else:
            yield from waiting.take(waiting.before(step))
            yield [step]
        waiting.hold(released)
    yield from waiting.take(waiting.groups.values())


def _joined(parts: Sequence[Launch]) -> Launch:
    if len(parts) == 1:
        return parts[0]
    return parts[0]._replace(
        reads=tuple({var: None for part in parts for var in part.reads}),
        writes=tuple(var for part in parts for var in part.writes),
        equations=tuple(equation for part in parts for equation in part.equations),
        reuses=tuple(pair for part in parts for pair in part.reuses),
        parts=tuple(parts),
    )


def _numbers(launch: Launch) -> int:
    """A bound, in buffers, on the room for the sizes and strides of a launch whose sizes are symbols, or else 0."""
    buffers = launch.reads + launch.writes
    varying = sum(map(is_symbolic, buffers))
    return varying and 4 + len(launch.kernel.sizes) * (1 + varying)


def _launches(group: Sequence[Step], max_buffers: int) -> Iterator[Step]:
    """As few as hold the buffers of `group`. Tensors of about one size stay together, and share their code."""
    launches = [step for step in group if isinstance(step, Launch)]
    yield from (step for step in group if isinstance(step, Call))
    # Beside one with symbolic sizes, every launch needs room for the range of its blocks.
    least = 2 * any(map(_numbers, launches))
    for device in dict.fromkeys(launch.device for launch in launches):
        parts: list[Launch] = []
        buffers: set[Var] = set()
        numbers = 0
        here = (launch for launch in launches if launch.device == device)
        for launch in sorted(here, key=lambda launch: -launch.kernel.rows * launch.kernel.row_length):
            reused = dict(launch.reuses)
            own = {reused.get(var, var) for var in launch.reads + launch.writes}
            # A complex number that is passed by value takes two places.
            extra = least + _numbers(launch) + sum(x.dtype.is_complex and x.device != device for x in own)
            if parts and len(buffers) + len(own - buffers) + numbers + extra > max_buffers:
                yield _joined(parts)
                parts, buffers, numbers = [], set(), 0
            parts.append(launch)
            buffers |= own
            numbers += extra
        yield _joined(parts)


def with_multi_tensor_launches(plan: Plan, max_buffers: int) -> Plan:
    """A plan within a budget keeps its order, so only its writes are joined."""
    first_write = len(plan.steps) - plan.writing_steps
    steps, writes = plan.steps[:first_write], list(_launches(plan.steps[first_write:], max_buffers))
    if not plan.is_budgeted and any(_repeated_kinds(steps)):
        peak = max(_memory(plan))
        limit = peak + max(int(peak * _SLACK), _SLACK_BYTES)
        moved = _hoisted(plan, steps, limit)
        groups = _grouped(dataclasses.replace(plan, steps=moved + plan.steps[first_write:]), moved, limit)
        joined = [step for group in groups for step in _launches(group, max_buffers)]
        steps = joined if len(joined) < len(steps) else steps
    return dataclasses.replace(plan, steps=steps + writes, writing_steps=len(writes))
