"""What `make_ir` and `result_type` make of their arguments."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.functions.programs import Closure, shares_written_memory
from functrace.functions.signatures import Signature, Source
from functrace.ir import Atom, Equation, Literal, Program, TensorType, build_program, inline, replay
from functrace.ir.promotion import Operand, promoted_dtype
from functrace.ir.sizes import Size
from functrace.runtime.arrays import from_numpy
from functrace.runtime.executables import without_gaps
from functrace.staging import pytrees
from functrace.staging.stage import Vary, stage_types
from functrace.staging.wrappers import Function, name_of
from functrace.tracing.gradient_flow import assume_differentiated
from functrace.tracing.sparse.matrices import is_dense
from functrace.tracing.symbolic import Varying
from functrace.tracing.trace import current_trace, is_scalar_operand, state
from functrace.tracing.tracer import type_of


def with_numbers_inline(program: Program, operands: Sequence[torch.Tensor]) -> Program:
    """`program` with the function's Python numbers, which are inputs when it runs, as literals."""
    with torch_internals.untraced():
        numbers = [Literal(x.item(), type_of(x)) if is_scalar_operand(x) else None for x in operands]

    def emit(equation: Equation, values: list[Atom]) -> Sequence[Atom]:
        if equation.primitive is p.broadcast_p and isinstance(values[0], Literal):
            return [Literal(values[0].value, equation.outputs[0].type)]
        return replay(equation, values)

    def body(*inputs: Atom) -> list[Atom]:
        given = iter(inputs)
        return inline(program, [number or next(given) for number in numbers], emit)

    types = [var.type for var, number in zip(program.inputs, numbers, strict=True) if number is None]
    return build_program(types, body, program.name)


def _as_examples(args: Sequence[Any], kwargs: dict[str, Any], sizes_vary: bool) -> tuple[Any, Any]:
    """Arguments with nothing special that a later call would have to repeat.

    A tensor that is passed twice becomes two, and none has a stride that would become a symbol.
    """
    leaves, tree = pytrees.flatten_to_types((args, kwargs))
    examples, seen = list(leaves), set()
    for position, x in enumerate(leaves):
        if is_dense(x):
            example = x.view_as(x) if id(x) in seen else x
            examples[position] = without_gaps(example) if sizes_vary else example
            seen.add(id(x))
    return (args, kwargs) if all(map(operator.is_, examples, leaves)) else tree.unflatten(examples)


def _sources(varying: Varying, leaves: Sequence[Any]) -> list[Source]:
    """Ask before the trace, which may eliminate symbols."""
    shapes = [
        (leaf, varying.layouts[id(x)].shape) for leaf, x in enumerate(leaves) if id(x) in varying.layouts
    ]
    places = [(size, Source(leaf, dim)) for leaf, shape in shapes for dim, size in enumerate(shape)]
    places += [(size, Source(leaf, None)) for leaf, size in varying.ints.items()]
    return [
        next(source for size, source in places if type(size) is Size and size.terms == {(number,): 1})
        for number in varying.symbols.inputs
    ]


def _is_operand(leaf: Any) -> bool:
    return is_dense(leaf) or type(leaf) is TensorType or pytrees.is_numeric_array(leaf)


def trace_program(f: Function, args: Sequence[Any], kwargs: dict[str, Any], vary: Vary | None) -> Program:
    args, kwargs = _as_examples(args, kwargs, sizes_vary=vary is not None and state.trace is None)
    leaves, tree = pytrees.with_parts(*pytrees.flatten_to_types((args, kwargs)))
    leaves = [x.item() if isinstance(x, np.generic) else x for x in leaves]
    sources: list[Source] = []
    obstacles: list[str] = []

    def noting_symbols(given: list[Any], structure: pytrees.Tree) -> Varying | None:
        if varying := vary(given, structure) if vary else None:
            sources.extend(_sources(varying, given))
            leaves[:] = [varying.ints.get(i, leaf) for i, leaf in enumerate(leaves)]
        return varying

    def observed(*args: Any, **kwargs: Any) -> Any:
        trace = current_trace()
        if torch.is_grad_enabled():
            assume_differentiated(trace)
        result = f(*args, **kwargs)
        # A nested trace leaves its guards with the outermost one, where they are about this call's values.
        if trace.parent and not trace.reader.values.keys().isdisjoint(trace.arguments):
            obstacles.append("it was traced inside a transform, and read the value of an argument")
        return result

    observed.__name__ = name_of(f)
    staged, operands = stage_types(observed, args, kwargs, vary=noting_symbols)
    if shares_written_memory(staged, operands):
        obstacles.append("it was traced writing to a tensor that shares memory with another")
    types = iter(staged.program.input_types)
    expected = [next(types) if _is_operand(x) else +x if type(x) is Size else x for x in leaves]
    symbols = None if staged.symbols is None or staged.symbols.is_fixed else staged.symbols
    signature = Signature(tree, expected, symbols, sources)
    closure = Closure(staged, signature, torch.is_grad_enabled(), next(iter(obstacles), None))
    return closure.attached_to(with_numbers_inline(staged.program, operands))


def common_dtype_of(*operands: Any) -> torch.dtype:

    def described(operand: Any) -> Operand:
        if isinstance(operand, torch.dtype):
            return TensorType((1,), operand)
        if isinstance(operand, torch.Tensor):
            return type_of(operand)
        if isinstance(operand, TensorType):
            return operand
        number = operand.item() if isinstance(operand, np.generic) else operand
        for kind in (bool, int, float, complex):
            if isinstance(number, kind):
                return kind
        raise TypeError(
            f"result_type takes tensors, arrays, numbers and dtypes, not {type(operand).__name__}"
        )

    return promoted_dtype(described(from_numpy(x) if isinstance(x, np.ndarray) else x) for x in operands)
