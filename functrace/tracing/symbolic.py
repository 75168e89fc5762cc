"""A trace in which sizes are symbols: fixing those that an operator needs to know, and tidying up at the end."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import optree
import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir import Effect
from functrace.ir.sizes import Size, Symbols, value_of
from functrace.ir.substitution import is_symbolic, simplified, substituted
from functrace.tracing.floats import FloatTracer
from functrace.tracing.trace import Trace, state
from functrace.tracing.tracer import Layout, Tracer


class Varying(NamedTuple):
    """The symbols for one call, and what they stand for."""

    symbols: Symbols
    ints: dict[int, Any]  # by position among the leaves of the arguments
    layouts: dict[int, Layout]


def use_symbols(trace: Trace, symbols: Symbols, layouts: dict[int, Layout]) -> None:
    """Before an outermost trace has any input. `layouts` are for the tensors, by id, whose sizes vary."""
    trace.symbols, trace.layouts, symbols.as_float = symbols, layouts, _as_float


def _as_float(size: Size) -> FloatTracer | float:
    trace = state.trace
    if trace is None or trace.symbols is not size.symbols:  # another thread has found it in Python state
        return float(value_of(size))
    trace.mark()
    for each in trace.lineage():
        each.has_floats = True
    return FloatTracer(trace.wrap(p.size_value(size, torch.float64)))


def fix_sizes(trace: Trace, arguments: Any) -> Any:
    """Give each size among `arguments`, or of a tensor there, its value. Returns the arguments, with ints."""

    def fixed(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return substituted(value, int)
        substituted(trace.alias(value).layout, int)
        trace.read(value)  # which brings its type up to date
        if isinstance(value, Tracer):
            value._alias.simplify()
            with torch_internals.without_torch_function():
                value.take_metadata(Tracer.over(value._alias, value.requires_grad, tracked=False))
        return value

    return optree.tree_map(fixed, arguments) if trace.symbols else arguments


def fix_all_sizes(trace: Trace | None, arguments: Any = ()) -> Any:
    """For what outlives the call, and may look at any size when it is too late for a guard."""
    if trace is None or trace.symbols is None:
        return arguments
    for number in trace.symbols.inputs:
        int(trace.symbols.size({(number,): 1}))
    return fix_sizes(trace, arguments)


def _has_sizes(trace: Trace, arguments: Any) -> bool:
    leaves = optree.tree_leaves(arguments)
    own = [x._alias.layout for x in leaves if isinstance(x, Tracer)]
    with torch_internals.without_torch_function():
        shown = [x.shape for x in leaves if isinstance(x, Tracer)]
    return is_symbolic([leaves, own, shown])


def with_sizes_fixed_on_error(
    trace: Trace, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Much of torch's C++ refuses a symbolic tensor. A call that fails before it has any effect is made again."""
    equations = trace.builder.equations
    start, writes = len(equations), trace.write_count
    try:
        return function(*args, **kwargs)
    except Exception:
        has_effects = any(equation.effects - {Effect.CHECK} for equation in equations[start:])
        if has_effects or trace.write_count != writes or not _has_sizes(trace, (args, kwargs)):
            raise
    args, kwargs = fix_sizes(trace, (tuple(args), kwargs))
    return function(*args, **kwargs)


def tidy(trace: Trace) -> None:
    """Rewrite, in place, the sizes that have been eliminated since they were used."""
    if trace.symbols is not None and trace.symbols.replaced:
        for atom in (*trace.arguments, *trace.sources):
            atom.type = simplified(atom.type)
        for equation in itertools.chain(trace.builder.equations, *(x.equations for x in trace.reader.guards)):
            for atom in (*equation.operands, *equation.outputs):
                atom.type = simplified(atom.type)
            equation.params = simplified(equation.params)
