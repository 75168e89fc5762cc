"""One call of a function of one example, applied to a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from functrace import primitives as p
from functrace.errors import StructureError
from functrace.ir import Atom, Program
from functrace.ir.checker import checked
from functrace.ir.origin import located
from functrace.primitives.rules import Batching
from functrace.runtime.executables import derived
from functrace.staging import pytrees
from functrace.staging.objects import require_no_hidden_tracers
from functrace.staging.stage import lift, stage
from functrace.staging.staged import Computed, Staged
from functrace.staging.wrappers import Function, name_of
from functrace.tracing.sparse.matrices import is_dense
from functrace.tracing.supported import check_supported
from functrace.tracing.trace import Trace
from functrace.tracing.tracer import Layout, Tracer, type_of
from functrace.transforms.bodies import build_body
from functrace.transforms.chunks import emit_in_chunks
from functrace.transforms.needed_values import with_guarded_derivatives
from functrace.transforms.vmap import is_batched

Dims = tuple[int | None, ...]


def require_chunk_size(chunk_size: int | None) -> None:
    if chunk_size is not None and not (isinstance(chunk_size, int) and chunk_size > 0):
        raise ValueError(located(f"chunk_size must be a positive int or None, not {chunk_size!r}."))


class _Mapped(NamedTuple):
    program: Program
    missing_dims: list[int]  # the outputs that differ between examples but were given no batch dimension


def _mapped(program: Program, ins: Dims, outs: Dims, batching: Batching, chunk_size: int | None) -> _Mapped:
    types = [
        x.type if dim is None else x.type.with_shape((*x.shape[:dim], batching.size, *x.shape[dim:]))
        for x, dim in zip(program.inputs, ins, strict=True)
    ]
    missing_dims: list[int] = []

    def body(inputs: list[Atom]) -> list[Atom]:
        operands = [x if dim is None else p.move_axis(x, dim, 0) for x, dim in zip(inputs, ins, strict=True)]
        guarded = with_guarded_derivatives(program, tuple(dim is not None for dim in ins), batching)
        results = emit_in_chunks(guarded, operands, batching, chunk_size)
        batched = list(map(is_batched, results, program.outputs))
        missing_dims.extend(index for index, dim in enumerate(outs) if dim is None and batched[index])
        return [
            x if dim is None else p.move_axis(batching.lift(x, flag), 0, dim)
            for x, flag, dim in zip(results, batched, outs, strict=True)
        ]

    return _Mapped(checked(build_body([types], body, f"vmap_{program.name}")), missing_dims)


def _resolved(dims: Any, tree: Any, name: str, root: str, extra: int) -> list[int | None]:
    """A dimension from 0, or None, for each leaf of `tree`. `extra` counts the dimensions yet to be added."""
    leaves, structure = pytrees.flatten(tree)
    resolved = pytrees.broadcast_prefix(dims, tree, name, f"the {root}")
    for position, (leaf, dim) in enumerate(zip(leaves, resolved, strict=True)):
        if dim is not None and type(dim) is not int:
            raise StructureError(located(f"The leaves of {name} must be ints or None, not {dim!r}."))
        is_tensor = isinstance(leaf, torch.Tensor)
        if dim is None or not (is_tensor or pytrees.is_number(leaf)):
            resolved[position] = None
            continue
        rank = extra + (leaf.ndim if is_tensor else 0)
        if not -rank <= dim < rank:
            path = pytrees.leaf_paths(structure, root)[position]
            found = type_of(leaf) if is_tensor else "a Python number"
            advice = f"Give it None in {name} if all examples share it."
            raise StructureError(located(f"{name} has {dim} for {path}, but that is {found}.", advice=advice))
        resolved[position] = dim % rank
    return resolved


def _batch_size(leaves: Sequence[Any], dims: Sequence[int | None], tree: pytrees.Tree) -> int:
    mapped = {position: dim for position, dim in enumerate(dims) if dim is not None}
    if not mapped:
        raise StructureError(located("vmap needs at least one tensor whose in_dims is not None."))
    sizes = {leaves[position].shape[dim]: position for position, dim in reversed(mapped.items())}
    if len(sizes) > 1:
        paths = pytrees.leaf_paths(tree, "args")
        found = "; ".join(
            f"{paths[i]} is {type_of(leaves[i])}, mapped over dimension {mapped[i]}"
            for i in sorted(sizes.values())
        )
        advice = "Name each argument's batch dimension in in_dims, with None for those that examples share."
        raise StructureError(located(f"vmap got batches of unequal sizes: {found}.", advice=advice))
    return next(iter(sizes))


def _example(trace: Trace, batch: torch.Tensor, dim: int, reason: str) -> Tracer:
    if not isinstance(batch, Tracer):
        check_supported(batch)
    shape, strides, offset = Layout.of(batch)
    layout = Layout(shape[:dim] + shape[dim + 1 :], strides[:dim] + strides[dim + 1 :], offset)
    return trace.placeholder(type_of(batch).with_shape(layout.shape), reason, layout, batch)


def _missing_dim_error(staged: Staged, output: int) -> StructureError:
    type = staged.program.outputs[output].type
    if output >= staged.result_count:
        message = f"vmap cannot write a value that differs between examples into a {type} that they share."
        return StructureError(
            located(message, advice="Return the value instead, or map over that tensor too.")
        )
    paths = zip(pytrees.leaf_paths(staged.result_tree, "output"), staged.result_leaves, strict=True)
    path = [path for path, leaf in paths if isinstance(leaf, Computed)][output]
    message = f"out_dims has None for {path}, but that {type} differs between examples."
    return StructureError(located(message, advice="Give it a dimension in out_dims."))


def call_batched(
    f: Function,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    in_dims: Any,
    out_dims: Any,
    randomness: str,
    chunk_size: int | None,
) -> Any:
    leaves, tree = pytrees.flatten_arguments((args, kwargs))
    positional = tree.child(0)
    dims = _resolved(in_dims, tree.unflatten(leaves)[0], "in_dims", "args", extra=0)
    size = _batch_size(leaves, dims, positional)
    dims += [None] * (len(leaves) - len(dims))
    reason = f"under vmap it has one for each of {size} examples"
    outs: list[int | None] = []

    def body(trace: Trace) -> Any:
        trace.unreadable_draws = None if randomness == "same" else reason
        args, kwargs = tree.unflatten(
            lift(trace, leaf) if dim is None else _example(trace, leaf, dim, reason)
            for leaf, dim in zip(leaves, dims, strict=True)
        )
        result = f(*args, **kwargs)
        lone = isinstance(result, torch.Tensor) and isinstance(out_dims, tuple) and len(out_dims) == 1
        outs.extend(_resolved(out_dims[0] if lone else out_dims, result, "out_dims", "output", extra=1))
        results, structure = pytrees.flatten(result)
        require_no_hidden_tracers(results, "vmap")
        return structure.unflatten(
            x if dim is None else pytrees.as_tensor(x) for x, dim in zip(results, outs, strict=True)
        )

    staged = stage(name_of(f), body, runs=True)
    tensors = [(x, dim) for x, dim in zip(leaves, dims, strict=True) if is_dense(x)]
    operands = [x for x, _ in tensors] + staged.captured
    ins = (*(dim for _, dim in tensors), *[None] * len(staged.captured))
    outs = [dim for dim, leaf in zip(outs, staged.result_leaves, strict=True) if type(leaf) is Computed]
    outs += [None] * len(staged.escaped.outputs)
    outs += [ins[write.operand] for write in staged.writes]
    mapped = derived(_mapped, staged.program, ins, tuple(outs), Batching(size, randomness), chunk_size)
    if mapped.missing_dims:
        raise _missing_dim_error(staged, mapped.missing_dims[0])
    return staged.results(operands, staged.transformed(mapped.program).apply(operands))
