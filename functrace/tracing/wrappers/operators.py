"""An operator that is given wrappers. Their class carries it out, and what it does to their parts is traced."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import optree
import torch

from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir.origin import located
from functrace.torch_internals import Op
from functrace.torch_internals import wrappers as private
from functrace.torch_internals.distributed import dtensor_method_of
from functrace.tracing.floats import concrete
from functrace.tracing.modes.autocast import autocast_inside, limit_autocast
from functrace.tracing.subclasses import real_dict
from functrace.tracing.symbolic import fix_sizes
from functrace.tracing.trace import Trace, current_trace
from functrace.tracing.tracer import Tracer
from functrace.tracing.wrappers.dtensors import METHODS
from functrace.tracing.wrappers.kinds import ANY, PENDING, kind_of
from functrace.tracing.wrappers.links import is_traced, made, owner_of, taken_apart


class _State(threading.local):
    is_passing = False  # the next operator on wrappers is for their class
    depth = 0
    is_planning = False


_state = _State()
_OFFSETS = "_functrace_offsets"  # marks the real tensors that a class has made
_trees: Any = optree  # whose annotations fit no tree of arguments
_signature = functools.cache(torch_internals.signature_of)


def opened(value: Any) -> Any:
    """A real wrapper is replaced by one whose parts a trace can capture."""
    if (kind := kind_of(value)) is None:
        return value
    if kind is not PENDING and is_traced(kind.parts(value)[0]):
        return value
    parts, outline = taken_apart(kind, value)
    return kind.build(outline, parts, any(x.requires_grad for x in parts))


def _fixed(trace: Trace, value: Any) -> Any:
    """Wrappers compute with plain ints."""
    return value if trace.symbols is None or kind_of(value) else fix_sizes(trace, value)


def _is_from_outside(part: Any) -> bool:
    while isinstance(part, Tracer):
        part = part._alias.storage.source
    return owner_of(part) is not None


def _refuse_write(what: str) -> UnsupportedError:
    message = f"functrace cannot trace a write to a subclass from outside the function, where {what}."
    return UnsupportedError(located(message, advice="Write out of place, and return the result."))


def _outside_outlines(written: Sequence[Any]) -> list[Any]:
    """Of the wrappers that the caller has. Only their elements can be written back."""
    found = (kind.parts(x) for x in written if (kind := kind_of(x)))
    return [outline for parts, outline in found if any(map(_is_from_outside, parts))]


def _through_class(mode: Any, trace: Trace, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    given, tree = _trees.tree_flatten((tuple(args), kwargs), none_is_leaf=True)
    leaves, signature = [_fixed(trace, opened(x)) for x in given], _signature(op)
    args, kwargs = tree.unflatten(leaves)
    named = dict(zip(signature.arguments, args, strict=False)) | kwargs
    written = _trees.tree_leaves([named.get(name) for name in signature.written])
    tensors, targets = (
        {i: x for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)},
        set(map(id, written)),
    )
    read = {i: x for i, x in tensors.items() if id(x) not in targets}
    kinds, outlines = set(filter(None, map(kind_of, leaves))), _outside_outlines(written)
    if outlines and torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values()):
        raise _refuse_write("autograd would record it")

    def run(operands: Sequence[torch.Tensor]) -> Any:
        replaced = dict(zip(read, operands, strict=True))
        args, kwargs = tree.unflatten([replaced.get(i, x) for i, x in enumerate(leaves)])
        with torch_internals.dispatching_to(mode):
            _state.is_passing = bool(kinds)
            try:
                return op(*args, **kwargs)
            finally:
                _state.is_passing = False

    kind = ANY if ANY in kinds else next(iter(kinds), PENDING)
    _state.depth += 1
    try:
        with torch_internals.redispatching_to(mode):
            result = kind.call(trace, run, list(read.values()), written)
            result = kind.with_eager_derivative(trace, op, args, result)
    finally:
        _state.depth -= 1
    if outlines and _outside_outlines(written) != outlines:
        raise _refuse_write("it changes more than the elements")
    originals = {id(x): given[i] for i, x in tensors.items() if i not in read}
    return _trees.tree_map(lambda x: originals.get(id(x), x), result) if originals else made(result)


@contextmanager
def planning() -> Iterator[None]:
    """The operators that a class calls meanwhile are only for its own decisions, and run for real."""
    outer, _state.is_planning = _state.is_planning, True
    try:
        yield
    finally:
        _state.is_planning = outer


def _is_about_shapes(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a class is working out a shape or a shard's offsets, with tensors that have no part in the result."""
    if _state.is_planning or private.has_fake_mode():
        return True
    if op.overloadpacket is torch.ops.aten.arange:
        return str(kwargs.get("device")) in ("cpu", "None") and all(type(x) is int for x in args)
    tensors = [x for x in _trees.tree_leaves(args) if isinstance(x, torch.Tensor)]
    return bool(tensors) and all(_OFFSETS in real_dict(x) for x in tensors)


def is_for_class(types: Sequence[type], args: Sequence[Any], kwargs: dict[str, Any], op: Op) -> bool:
    """Whether an operator has wrappers, or is one by which their class works out a shape."""
    if _state.depth and _is_about_shapes(op, args, kwargs):
        return True
    return any(cls is not Tracer and private.is_wrapper_class(cls) for cls in types)


def _with_numbers(trace: Trace, arguments: Any) -> Any:
    """With the value of each float that is traced."""
    floats = trace.pending_floats
    return (
        _trees.tree_map(lambda x: concrete(floats.restore([x], {})[0][0]), arguments) if floats else arguments
    )


def dispatch(mode: Any, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For the dispatch mode, given an operator that `is_for_class`."""
    if _state.is_passing:
        _state.is_passing = False
        return NotImplemented
    trace = current_trace()
    wrappers = [(x, kind) for x in _trees.tree_leaves((args, kwargs)) if (kind := kind_of(x))]
    if not wrappers or _state.is_planning or (_state.depth and private.has_fake_mode()):
        result = op(*args, **kwargs)
        for x in _trees.tree_leaves(result):
            if type(x) is torch.Tensor:
                real_dict(x)[_OFFSETS] = True
        return result
    is_composite = private.is_implicit_composite(op)
    if is_composite or not all(kind.passes_floats_on(op, x) for x, kind in wrappers):
        args, kwargs = _with_numbers(trace, (tuple(args), kwargs))
    if not is_composite:
        return _through_class(mode, trace, op, args, kwargs)
    args, kwargs = _trees.tree_map(lambda x: _fixed(trace, x), (tuple(args), kwargs))
    autocast = autocast_inside(op, args)
    with torch_internals.redispatching_to(mode):
        limit_autocast(autocast)
        return torch_internals.run_composite(op, args, kwargs)


def method_of(function: type) -> Callable[..., torch.Tensor] | None:
    """What stands for `function.apply`, if that is how a class leads into or out of its wrappers."""
    if (name := dtensor_method_of(function)) is None:
        return None

    def apply(*args: Any) -> torch.Tensor:
        trace = current_trace()
        trace.mark()
        first, *rest = args
        return made(METHODS[name](trace, function, _fixed(trace, opened(first)), *_fixed(trace, rest)))

    return apply
