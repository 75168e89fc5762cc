"""Loops and branches of Python functions, as equations that hold programs."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from functrace.errors import StructureError, UnsupportedError
from functrace.functions.bodies import Body, Closure, Leaves, fitted, stage_body
from functrace.ir import Atom, TensorType
from functrace.ir.origin import located
from functrace.ir.sizes import maximum
from functrace.ir.types import INTEGER
from functrace.staging import pytrees
from functrace.staging.attributes import agreed, given_attributes, static_attributes
from functrace.staging.wrappers import Function, name_of
from functrace.state.bodies import Runs
from functrace.tracing.trace import current_trace
from functrace.tracing.tracer import type_of, untracked
from functrace.transforms import cond as conds
from functrace.transforms import scan as scans
from functrace.transforms import while_loop as whiles
from functrace.transforms.bodies import build_body, types_of
from functrace.transforms.flags import parts, select

_EACH_STEP = "inside a loop it has one for each step"
_CARRY_ADVICE = "A carry keeps its structure, shapes and dtypes: start it with those that the body returns."
# A Python number in the first carry takes the dtype that the body gives it, which takes another trace.
_MAX_REFITS = 3
_Attributes = list[dict[str, Any]]  # of each tensor of a result


class _Refit(Exception):
    """A function must be traced again, now that the type which a Python number should take is known."""


def _stage_step(
    name: str,
    init: Any,
    rows: list[TensorType],
    step: Callable[[Any, list[Any]], tuple[Any, list[Any]]],
    runs: Runs,
) -> tuple[Leaves, Body, _Attributes]:
    """Trace `step(carry, rows) -> (carry, rows)`.

    Returns the first carry, the body on flat tensors, and the attributes that the last carry is sure to have.
    """
    carry, refits = Leaves.of(init), 0
    attributes: _Attributes = []

    def flat(*inputs: torch.Tensor) -> list[torch.Tensor]:
        nonlocal attributes
        state, given = parts(inputs, len(carry.tensors))
        current_trace().carries.update(map(current_trace().read, state))
        result, ys = step(carry.build(state), given)
        if refits < _MAX_REFITS and Leaves.of(fitted(init, result)).types != carry.types:
            raise _Refit(result)
        tensors = carry.match(result, "carry", "the initial carry", _CARRY_ADVICE)
        initial = list(map(static_attributes, carry.tensors))
        attributes = [
            (first if new is old else {}) | static_attributes(new)
            for first, old, new in zip(initial, state, tensors, strict=True)
        ]
        attributes = attributes if runs is True else list(map(agreed, attributes, initial))
        return tensors + ys

    while True:
        try:
            return carry, stage_body(name, carry.types + rows, _EACH_STEP, flat, runs), attributes
        except _Refit as refit:
            carry, refits = Leaves.of(fitted(init, refit.args[0])), refits + 1


def _scan_length(xs: Leaves, length: int | None) -> int:
    steps = length if length is None or isinstance(length, torch.SymInt) else operator.index(length)
    lengths = [] if steps is None else [(steps, f"length is {steps}")]
    for path, type in zip(xs.paths("xs"), xs.types, strict=True):
        if not type.shape:
            advice = "Let the body close over a value that every step shares."
            raise StructureError(located(f"scan cannot step through {path}, which is {type}.", advice=advice))
        if not any(type.shape[0] == known for known, _ in lengths):
            lengths.append((type.shape[0], f"{path} is {type}"))
    if len(lengths) != 1 or lengths[0][0] < 0:
        found = "; ".join(text for _, text in lengths) or "it got neither a tensor in xs nor a length"
        advice = "Give every tensor in xs the same first dimension, or pass a length and no xs."
        raise StructureError(located(f"scan needs one number of steps, but {found}.", advice=advice))
    return lengths[0][0]


def _predicate(value: Any, what: str) -> torch.Tensor:
    tensors = Leaves.of(value)
    if not tensors.tree.is_leaf() or [type.numel for type in tensors.types] != [1]:
        found = tensors.types[0] if tensors.tree.is_leaf() and tensors.types else type(value).__name__
        advice = "Reduce it with .any() or .all(), or choose element by element with torch.where."
        raise StructureError(located(f"{what} must be one truth value, but it is {found}.", advice=advice))
    return tensors.tensors[0].reshape(()).to(torch.bool)


def _integer(value: Any, what: str) -> torch.Tensor:
    is_symbolic = isinstance(value, torch.SymInt)
    tensor = torch.full((), value, device="cpu") if is_symbolic else pytrees.as_tensor(value)
    found = type_of(tensor) if isinstance(tensor, torch.Tensor) else None
    if found is None or found.shape or found.dtype not in INTEGER:
        message = f"{what} must be an int or a 0-dim integer tensor, not {found or repr(value)}."
        raise StructureError(located(message))
    return tensor.to(torch.int64, copy=True)


class _Branch(NamedTuple):
    name: str
    function: Callable[[], Any]
    runs: Callable[[], bool]


def _stage_branches(
    caller: str, branches: Sequence[_Branch], model: Any = None, refits: int = 0
) -> tuple[Leaves, list[Body], _Attributes]:
    """A number from the first branch takes the type of its place in `model`, once another has returned that."""
    reason = f"inside a branch of {caller} it may never be computed"
    advice = f"Make {'both' if len(branches) == 2 else 'all'} branches return the same structure, shapes and dtypes."
    returned, outputs = None, Leaves.of(None)
    attributes: _Attributes = []
    # A recording finds the user's functions in closures and partials, and does not look into a `_Branch`.
    leading = branches[0].function

    def first() -> list[torch.Tensor]:
        nonlocal returned, outputs, attributes
        leaves, tree = pytrees.flatten(leading())
        returned = fitted(tree.unflatten(map(untracked, leaves)), model)
        outputs = Leaves.of(returned).untracked()
        own = (static_attributes(x) if isinstance(x, torch.Tensor) else {} for x in leaves)
        attributes = select(own, [isinstance(x, torch.Tensor) for x in outputs.leaves])
        return outputs.tensors

    def later(name: str, function: Function) -> list[torch.Tensor]:
        nonlocal attributes
        result = function()
        if refits < len(branches) - 1 and Leaves.of(fitted(returned, result)).types != outputs.types:
            raise _Refit(fitted(result, returned))
        tensors = outputs.match(result, f"{name}(...)", f"the result of {branches[0].name}", advice)
        attributes = list(map(agreed, attributes, map(static_attributes, tensors)))
        return tensors

    try:
        functions: list[Function] = [
            first,
            *(functools.partial(later, x.name, x.function) for x in branches[1:]),
        ]
        pairs = zip(functions, branches, strict=True)
        bodies = [stage_body("branch", [], reason, function, branch.runs) for function, branch in pairs]
    except _Refit as refit:
        return _stage_branches(caller, branches, refit.args[0], refits + 1)
    return outputs, bodies, attributes


def _call_branches(
    caller: str, branches: Sequence[_Branch], chooser: torch.Tensor, choose: Callable[..., list[Atom]]
) -> Any:
    """`choose(chooser, branch, operands)` emits the choice among each `branch(number, operands)`."""
    outputs, bodies, attributes = _stage_branches(caller, branches)
    closure = Closure(*bodies)
    closure.require_separate([])

    def branch(which: int, closed: list[Atom]) -> list[Atom]:
        results, written = closure.emit(bodies[which], [], closed)
        return results + written

    def emit(fixed: list[Atom], written: list[Atom], choosers: list[Atom]) -> list[Atom]:
        return choose(choosers[0], branch, fixed + written)

    return outputs.build(given_attributes(closure.call(caller, [[chooser]], emit), attributes))


def call_scan(f: Function, init: Any, xs: Any, length: int | None, reverse: bool) -> tuple[Any, Any]:
    inputs = Leaves.of(xs)
    steps = _scan_length(inputs, length)
    outputs = Leaves.of(None)

    def step(carry: Any, rows: list[Any]) -> tuple[Any, list[Any]]:
        nonlocal outputs
        result = f(carry, inputs.build(rows))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            advice = "Return (carry, None) if there is nothing to stack."
            raise StructureError(located("The body of a scan must return a pair (carry, y).", advice=advice))
        outputs = Leaves.of(result[1]).untracked()
        return result[0], outputs.tensors

    carry, body, attributes = _stage_step(
        name_of(f),
        init,
        [x.with_shape(x.shape[1:]) for x in inputs.types],
        step,
        steps > 0 or (lambda: False),
    )
    closure = Closure(body)
    closure.require_loopable(carry.tensors + inputs.tensors)

    def flat(fixed: list[Atom], written: list[Atom], state: list[Atom], rows: list[Atom]) -> list[Atom]:
        results, written = closure.emit(body, state + rows, fixed + written)
        return written + results

    def emit(fixed: list[Atom], written: list[Atom], state: list[Atom], stacks: list[Atom]) -> list[Atom]:
        program = build_body([*map(types_of, (fixed, written, state)), scans.rows_of(stacks)], flat)
        results = scans.scan(program, fixed, written + state, stacks, steps, bool(reverse))
        return results[len(written) :] + results[: len(written)]

    state, ys = parts(closure.call("scan", [carry.tensors, inputs.tensors], emit), len(carry.tensors))
    return carry.build(given_attributes(state, attributes)), outputs.build(ys)


def call_while_loop(cond_fn: Function, body_fn: Function, init: Any) -> Any:
    def goes_on(carry: Any) -> torch.Tensor:
        return _predicate(cond_fn(carry), "The result of cond_fn")

    carry, body, attributes = _stage_step(
        name_of(body_fn), init, [], lambda carry, _: (body_fn(carry), []), lambda: bool(goes_on(init))
    )
    test = stage_body(
        name_of(cond_fn),
        carry.types,
        _EACH_STEP,
        lambda *state: goes_on(carry.build(state)),
        lambda: True,
    )
    if test.staged.writes:
        message = "cond_fn cannot write to a captured tensor."
        raise UnsupportedError(located(message, advice="Do it in body_fn."))
    closure = Closure(body, test)
    closure.require_loopable(carry.tensors)

    def step(fixed: list[Atom], written: list[Atom], state: list[Atom]) -> list[Atom]:
        state, written = closure.emit(body, state, fixed + written)
        return written + state

    def emit(fixed: list[Atom], written: list[Atom], state: list[Atom]) -> list[Atom]:
        types = [types_of(group) for group in (fixed, written, state)]
        more = build_body(types, lambda fixed, written, state: closure.emit(test, state, fixed + written)[0])
        names = ["captured"] * len(written) + carry.paths("carry")
        results = whiles.while_loop(more, build_body(types, step), fixed + written + state, names)
        return results[len(written) :] + results[: len(written)]

    return carry.build(given_attributes(closure.call("while_loop", [carry.tensors], emit), attributes))


def call_fori_loop(lower: Any, upper: Any, body_fn: Function, init: Any) -> Any:
    counter = _integer(lower, "The lower bound of fori_loop")
    end = _integer(upper, "The upper bound of fori_loop")

    def step(carry: Any) -> Any:
        index = counter.clone()
        counter.add_(1)
        return body_fn(index, carry)

    if isinstance(lower, torch.Tensor) or isinstance(upper, torch.Tensor):
        return call_while_loop(lambda _: counter < end, step, init)
    return call_scan(lambda carry, _: (step(carry), None), init, None, maximum(upper - lower, 0), False)[0]


def call_cond(pred: Any, if_true: Function, if_false: Function, *operands: Any) -> Any:
    predicate = _predicate(pred, "The predicate of cond")
    leaves, tree = pytrees.flatten_arguments(operands)
    branches = [
        _Branch("if_true", lambda: if_true(*tree.unflatten(leaves)), lambda: bool(predicate)),
        _Branch("if_false", lambda: if_false(*tree.unflatten(leaves)), lambda: not predicate),
    ]
    return _call_branches("cond", branches, predicate, conds.emit_cond)


def call_switch(index: Any, functions: Iterable[Function], *operands: Any) -> Any:
    functions = list(functions) if isinstance(functions, Iterable) else []
    if not functions or not all(map(callable, functions)):
        raise StructureError(located("switch needs a sequence of one or more functions for its branches."))
    chosen = _integer(index, "The index of switch").clamp(0, len(functions) - 1)
    leaves, tree = pytrees.flatten_arguments(operands)

    def branch(number: int, function: Function) -> _Branch:
        return _Branch(
            f"branches[{number}]", lambda: function(*tree.unflatten(leaves)), lambda: bool(chosen == number)
        )

    branches = list(itertools.starmap(branch, enumerate(functions)))
    return _call_branches(
        "switch", branches, chosen, functools.partial(conds.emit_switch, range(len(branches)))
    )
