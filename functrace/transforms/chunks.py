"""Batching a program a chunk at a time, which bounds the memory of its intermediate values."""

from collections.abc import Sequence

from functrace import primitives as p
from functrace.ir import Atom, Effect, Program, inline, zeros
from functrace.primitives.rules import Batching
from functrace.transforms.bodies import build_body, types_of
from functrace.transforms.flags import merged, parts, reject, select
from functrace.transforms.nested import batched_body
from functrace.transforms.scan import rows_of, scan
from functrace.transforms.vmap import emit_batched, is_batched


def emit_in_chunks(
    program: Program, operands: Sequence[Atom], batching: Batching, chunk_size: int | None
) -> list[Atom]:
    """`emit_batched`, as a loop over whole chunks followed by the examples that are left."""
    # All examples must share one draw, but each chunk would make its own.
    shares_draws = batching.randomness == "same" and Effect.RANDOM in program.effects
    if chunk_size is None or chunk_size >= batching.size or shares_draws:
        return emit_batched(program, operands, batching)
    count, left = divmod(batching.size, chunk_size)
    whole = count * chunk_size
    batched = tuple(map(is_batched, operands, program.inputs))
    step = batched_body(program, batched, batching._replace(size=chunk_size))
    fixed = reject(operands, batched)
    xs = [
        p.reshape(p.slice(x, 0, 0, whole), (count, chunk_size, *x.shape[1:]))
        for x in select(operands, batched)
    ]
    # Results that are the same for every chunk are passed in the carries, so that they are not stacked.
    shared = [zeros(type) for type in reject(program.output_types, step.flags)]

    def emit(fixed: list[Atom], _: list[Atom], rows: list[Atom]) -> list[Atom]:
        results = inline(step.program, merged(rows, fixed, batched))
        return reject(results, step.flags) + select(results, step.flags)

    body = build_body([types_of(fixed), types_of(shared), rows_of(xs)], emit)
    last, ys = parts(scan(body, fixed, shared, xs, count), len(shared))
    ys = [p.reshape(y, (whole, *y.shape[2:])) for y in ys]
    if left:
        rest = merged([p.slice(x, 0, whole, left) for x in select(operands, batched)], fixed, batched)
        tails = select(emit_batched(program, rest, batching._replace(size=left)), step.flags)
        ys = [p.concat(pair, 0) for pair in zip(ys, tails, strict=True)]
    return merged(ys, last, step.flags)
