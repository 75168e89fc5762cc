"""Attention over keys and values that the caller has repeated for each group of heads, as `transformers` does.

Attention can share them itself, which spares the copies, and the sums over the copies' gradients.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from functrace import primitives as p
from functrace.ir import Atom, Equation, Program
from functrace.ir.builder import replay, rewrite
from functrace.ir.sizes import are_same

# The position of the keys among the operands. The values follow.
_KEYS_AT = {p.attention: 1, p.attention_backward: 4}
# In [batch, key heads, group, positions, features]
_GROUP = 2


def _repeats(x: Atom, producers: Mapping[Atom, Equation]) -> Atom | None:
    """The broadcast along the group that `x` is a reshape of."""
    merge = producers.get(x)
    if merge is None or merge.primitive is not p.reshape_p:
        return None
    (source,), repeat = merge.operands, producers.get(merge.operands[0])
    if repeat is None or repeat.primitive is not p.broadcast_p or _GROUP in repeat.params["dims"]:
        return None
    is_by_heads = are_same(source.shape[:1] + source.shape[3:], x.shape[:1] + x.shape[2:])
    return source if is_by_heads else None


def _sum_over_group(
    gradient: Atom, repeats: Atom, readers: Mapping[Atom, Sequence[Equation | None]]
) -> Equation | None:
    """The transpose of the repetition, if nothing else reads the gradient."""
    match readers[gradient]:
        case [Equation(primitive=p.reshape_p, outputs=(split,))] if are_same(split.shape, repeats.shape):
            match readers[split]:
                case [Equation(primitive=p.sum_p) as total] if _GROUP in total.params["axes"]:
                    return total
    return None


def share_repeated_heads(program: Program, _: object) -> Program:
    calls = [e for e in program.equations if e.primitive in _KEYS_AT]
    if not calls:
        return program
    producers = program.producers()
    readers: dict[Atom, list[Equation | None]] = collections.defaultdict(
        list, {x: [None] for x in program.outputs}
    )
    for equation in program.equations:
        for operand in equation.variables:
            readers[operand].append(equation)
    sources: dict[Equation, list[Atom]] = {}
    sums: set[Equation] = set()
    for call in calls:
        at = _KEYS_AT[call.primitive]
        k, v = (_repeats(x, producers) for x in call.operands[at : at + 2])
        if k is None or v is None or not are_same(k.shape[:3], v.shape[:3]):
            continue
        gradients = zip(
            call.outputs[1:], (k, v) if call.primitive is p.attention_backward else (), strict=False
        )
        found = [_sum_over_group(x, source, readers) for x, source in gradients if readers[x]]
        if all(found):
            sources[call] = [k, v]
            sums.update(filter(None, found))
    if not sources:
        return program
    values: dict[Atom, Atom] = {}
    splits = {producers[total.operands[0]] for total in sums}

    def emit(equation: Equation, operands: list[Atom]) -> Sequence[Atom]:
        results: Sequence[Atom]
        if equation in sources:
            at = _KEYS_AT[equation.primitive]
            for position, x in enumerate((values[x] for x in sources[equation]), at):
                operands[position] = p.reshape(
                    p.slice(x, _GROUP, 0, 1), x.shape[:_GROUP] + x.shape[_GROUP + 1 :]
                )
            results = equation.primitive.bind(operands, equation.params)
        elif equation in splits:
            results = operands
        elif equation in sums:
            others = [axis - (axis > _GROUP) for axis in equation.params["axes"] if axis != _GROUP]
            results = [p.sum(operands[0], others)]
        else:
            results = replay(equation, operands)
        values.update(zip(equation.outputs, results, strict=True))
        return results

    return rewrite(program, emit)
