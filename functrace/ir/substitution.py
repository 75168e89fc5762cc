"""Replacing the symbolic sizes inside parameters, types and programs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from functrace.ir.atoms import Literal, Var
from functrace.ir.program import Equation, Program
from functrace.ir.sizes import HoldsSizes, Size, value_of
from functrace.ir.symbols import Binding

Replace = Callable[[Size], Any]


def _parts(value: Any) -> Any:
    kind = type(value)
    if issubclass(kind, tuple) or kind is list:
        return value
    if kind is dict:
        return value.values()
    if kind is slice:
        return value.start, value.stop, value.step
    if kind is functools.partial:
        return value.args, value.keywords
    if kind is Var or kind is Literal:
        return value.type.shape
    if issubclass(kind, HoldsSizes):
        return value.parts()
    if kind is Equation:
        return value.operands, value.outputs, value.params
    return (value.inputs, value.equations, value.outputs) if kind is Program else ()


def sizes_in(value: Any) -> Iterator[Size]:
    for part in (value,) if type(value) is Size else _parts(value):
        if type(part) is Size:
            yield part
        elif type(part) is not int:
            yield from sizes_in(part)


def is_symbolic(value: Any) -> bool:
    return next(sizes_in(value), None) is not None


def substituted(value: Any, replace: Replace, variables: dict[Var, Var] | None = None) -> Any:
    """`value` with `replace(size)` for each size. Variables and programs stay, unless `variables` is to map them."""
    kind = type(value)
    if kind is Size:
        return replace(value)
    if kind is Literal:
        return Literal(value.value, substituted(value.type, replace))
    if kind is Var and variables is not None:
        return variables.get(value) or variables.setdefault(value, Var(substituted(value.type, replace)))
    if kind is Var or (kind is Program and variables is None) or not (parts := _parts(value)):
        return value
    own: Any = {} if kind is Program else variables
    return _rebuilt(value, [part if type(part) is int else substituted(part, replace, own) for part in parts])


def _rebuilt(value: Any, new: list[Any]) -> Any:
    """`value` with other `_parts`."""
    kind = type(value)
    if kind is tuple or kind is list or kind is torch.Size:
        return kind(new)
    if kind is dict:
        return dict(zip(value, new, strict=True))
    if kind is functools.partial:
        return functools.partial(value.func, *new[0], **new[1])
    if kind is Equation or kind is Program:
        return value.replace(*new)
    return kind(*new)


def evaluated(value: Any) -> Any:
    """`value` with the sizes of the call at hand."""
    return substituted(value, value_of)


def evaluator(value: Any) -> Callable[[], Any]:
    """Gives `evaluated(value)` for each call at hand, and goes through only those parts that have sizes."""
    size, evaluate = next(sizes_in(value), None), _evaluator(value)
    if size is None or evaluate is None:
        return lambda: value
    symbols = size.symbols
    return lambda: evaluate(symbols.current)


def _evaluator(value: Any) -> Callable[[Binding], Any] | None:
    """None if there is nothing to evaluate."""
    kind = type(value)
    if kind is Size:
        return operator.itemgetter(value)
    if kind is Literal or kind is Equation:
        return lambda _: evaluated(value)
    parts = [] if kind is Var or kind is Program else list(_parts(value))
    sizes = [(i, part) for i, part in enumerate(parts) if type(part) is Size]
    inner = [(i, _evaluator(part)) for i, part in enumerate(parts) if type(part) not in (int, Size)]
    nested = [(i, part) for i, part in inner if part]

    def evaluate(binding: Binding) -> Any:
        new = parts.copy()
        for position, size in sizes:
            new[position] = binding[size]
        for position, part in nested:
            new[position] = part(binding)
        return tuple(new) if kind is tuple else _rebuilt(value, new)

    return evaluate if sizes or nested else None


def settled(value: Any) -> Any:
    """`evaluated`, for what may be used on tracers too: the sizes of a trace that is still open stay."""
    return substituted(value, lambda size: +size if size.symbols.is_open else value_of(size))


def simplified(value: Any) -> Any:
    """`value`, with any programs in it, without the symbols that have been eliminated."""
    return substituted(value, operator.pos, {})
