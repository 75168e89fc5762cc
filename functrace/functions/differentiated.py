"""A traced call whose arguments are being differentiated, and the trees of its tangents."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from functrace.errors import DifferentiationError, StructureError
from functrace.ir import Program, TensorType
from functrace.ir.origin import located
from functrace.ir.strides import Strides, preserved_strides
from functrace.ir.types import INEXACT
from functrace.staging import pytrees
from functrace.staging.stage import lift, stage
from functrace.staging.staged import Computed, Staged
from functrace.staging.wrappers import Function, name_of
from functrace.tracing.sparse.matrices import is_dense, is_sparse, refusal
from functrace.tracing.trace import Trace
from functrace.tracing.tracer import type_of
from functrace.tracing.wrappers.kinds import kind_of

Argnums = int | tuple[int, ...]


def positions_of(argnums: Argnums, count: int) -> list[int]:
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(isinstance(number, int) and -count <= number < count for number in numbers):
        message = f"argnums={argnums} does not fit a call with {count} positional arguments."
        raise StructureError(located(message))
    positions = [number % count for number in numbers]
    if len(set(positions)) < len(positions):
        raise StructureError(located(f"argnums={argnums} names an argument twice."))
    return positions


class TangentTree(NamedTuple):
    """The shape of the tangents and cotangents of a pytree. A leaf with no derivative has no type."""

    tree: pytrees.Tree
    types: list[TensorType | None]

    def build(self, values: Sequence[Any]) -> Any:
        """The tree, from a value per leaf that has a derivative. The other leaves are None."""
        given = iter(values)
        return self.tree.unflatten([next(given) if type else None for type in self.types])

    def leaves(self, given: Any, name: str, of: str) -> list[torch.Tensor]:
        """The inverse of `build`, for a tree from the user. The error calls it `name`, and its model `of`."""
        leaves = pytrees.match_leaves(self.tree, self.types, given, name, of)
        return [leaf for leaf, type in zip(leaves, self.types, strict=True) if type]


class Differentiated(NamedTuple):
    """The function's result is staged as the pair (output, aux)."""

    staged: Staged
    operands: list[torch.Tensor]
    active: tuple[bool, ...]  # for each operand, whether it is differentiated
    inputs: TangentTree  # a tuple of the differentiated arguments

    @property
    def program(self) -> Program:
        return self.staged.program

    @property
    def gradient_strides(self) -> tuple[Strides, ...]:
        """A gradient lies in memory as its argument does, so that an update reads both in step."""
        chosen = itertools.compress(self.operands, self.active)
        return tuple(map(_dense_like, chosen))

    @property
    def output(self) -> TangentTree:
        tree = self.staged.result_tree.child(0)
        leaves = self.staged.result_leaves[: tree.num_leaves]
        return TangentTree(tree, [leaf.type if _has_derivative(leaf) else None for leaf in leaves])

    @property
    def wanted(self) -> tuple[bool, ...]:
        """For each output of the program, whether it is a leaf of `output` with a derivative."""
        leaves = self.staged.result_leaves[: self.staged.result_tree.child(0).num_leaves]
        flags = [_has_derivative(leaf) for leaf in leaves if type(leaf) is Computed]
        return (*flags, *[False] * (len(self.program.outputs) - len(flags)))


def _dense_like(x: torch.Tensor) -> Strides:
    return x.stride() if x.is_contiguous() else preserved_strides(tuple(x.shape), x.stride())


def _has_derivative(leaf: Any) -> bool:
    return type(leaf) is Computed and leaf.is_tensor and leaf.type.dtype in INEXACT


def _with_plain_cotangents(output: Any) -> Any:
    """Such that the cotangent of each wrapper in it is one just like it."""
    leaves, tree = pytrees.flatten(output)
    if not any(map(kind_of, leaves)):
        return output
    return tree.unflatten([kind.as_result(x, True) if (kind := kind_of(x)) else x for x in leaves])


def differentiate(
    function: Function,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    positions: Sequence[int],
    has_aux: bool,
    check_output: Callable[[Any], None] = lambda _: None,
    reverse: bool = True,
    runs: bool = True,
) -> Differentiated:
    """Trace a call, to be differentiated in the positional arguments at `positions`."""
    primals = tuple(args[position] for position in positions)
    leaves, tree = pytrees.flatten_arguments(primals)
    for leaf in pytrees.flatten(primals)[0]:
        if kind := kind_of(leaf):
            kind.check_differentiable(leaf)
    if any(map(is_sparse, leaves)):
        advice = "Pass its values, and build it inside the function with torch.sparse_coo_tensor or its like."
        raise refusal("as the arguments to differentiate", advice)
    chosen = [pytrees.is_differentiable(leaf) for leaf in leaves]
    if not any(chosen):
        advice = "Only floating-point and complex tensors, arrays and numbers have derivatives."
        message = "No leaf of the differentiated arguments is a float."
        raise DifferentiationError(located(message, advice=advice))
    marked = [(pytrees.as_tensor(x) if flag else x, flag) for x, flag in zip(leaves, chosen, strict=True)]
    others = [None if position in positions else arg for position, arg in enumerate(args)]
    rest, rest_tree = pytrees.flatten_arguments((others, kwargs))

    def body(trace: Trace) -> Any:
        trace.has_tangents |= not reverse
        lifted = tree.unflatten([lift(trace, leaf, flag) for leaf, flag in marked])
        args, kwargs = rest_tree.unflatten([lift(trace, leaf) for leaf in rest])
        for position, arg in zip(positions, lifted, strict=True):
            args[position] = arg
        result = function(*args, **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            message = "With has_aux=True the function must return a pair (output, aux)."
            raise DifferentiationError(located(message))
        output, aux = result if has_aux else (result, None)
        check_output(output)
        return _with_plain_cotangents(output), aux

    with torch.enable_grad():
        staged = stage(name_of(function), body, runs=runs)
    tensors = [(leaf, flag) for leaf, flag in marked if isinstance(leaf, torch.Tensor)]
    operands = [leaf for leaf, _ in tensors] + [*filter(is_dense, rest)] + staged.captured
    active = (*(flag for _, flag in tensors), *[False] * (len(operands) - len(tensors)))
    return Differentiated(
        staged, operands, active, TangentTree(tree, [type_of(x) if flag else None for x, flag in marked])
    )
