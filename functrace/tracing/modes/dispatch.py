"""Lowering the ATen operators that a traced function calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import optree
import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.errors import FunctraceError
from functrace.ir import Atom
from functrace.ir.origin import located
from functrace.ir.promotion import can_cast
from functrace.ir.strides import span
from functrace.ir.substitution import evaluated, simplified
from functrace.ir.types import require
from functrace.torch_internals import Op, Signature
from functrace.tracing.aliasing.overlapping_writes import refuse_overlap
from functrace.tracing.devices import usable
from functrace.tracing.floats import concrete
from functrace.tracing.lowerings import Lowering, Strided, find_lowering
from functrace.tracing.lowerings.registry import FOR_EACH, like_operands
from functrace.tracing.modes.autocast import autocast_inside, casts_inside, limit_autocast
from functrace.tracing.modes.definitions import DEFINITIONS
from functrace.tracing.monitoring import unobserved
from functrace.tracing.opaque.emit import emit_opaque
from functrace.tracing.sparse.operators import involves_sparse, lower_sparse
from functrace.tracing.symbolic import with_sizes_fixed_on_error
from functrace.tracing.trace import Trace, current_trace
from functrace.tracing.tracer import Layout, type_of
from functrace.tracing.wrappers import operators as wrappers

Handler = Callable[[Trace, Sequence[Any], dict[str, Any]], Any]


class DispatchMode:
    """Receives every ATen operator on a thread that is tracing."""

    def __torch_dispatch__(self, op: Op, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        trace = current_trace()
        trace.mark()
        kwargs = kwargs or {}
        if wrappers.is_for_class(types, args, kwargs, op):
            return wrappers.dispatch(self, op, args, kwargs)
        if trace.stand_ins:
            kwargs = trace.stand_ins.placed(kwargs)
        if trace.pending_floats and FOR_EACH not in op.name():
            args, kwargs = trace.pending_floats.restore(args, kwargs)
        if involves_sparse(op, args):
            return lower_sparse(trace, op, args, kwargs)
        try:
            handler = _handler(op)
            if trace.symbols is None:
                return handler(trace, args, kwargs)
            args, kwargs = simplified((args, kwargs)) if trace.symbols.replaced else (args, kwargs)
            return with_sizes_fixed_on_error(trace, lambda *a, **k: handler(trace, a, k), args, kwargs)
        except Exception as error:
            if isinstance(error, FunctraceError):
                raise
            raise _as_eager_would(error, op, args, kwargs) from None


MODE = DispatchMode()


@functools.cache
def _handler(op: Op) -> Handler:
    signature = torch_internals.signature_of(op)
    name = signature.name if signature.namespace == "aten" else f"{signature.namespace}::{signature.name}"
    fallback = functools.partial(_fall_back, op, signature)
    lowering = find_lowering(name, signature.overload)
    if lowering is not None and signature.outs:
        attempt = functools.partial(_write_out, lowering, signature)
    elif lowering is not None:
        attempt = functools.partial(_apply, lowering)
    elif signature.written and (lowering := find_lowering(_functional_name(name), signature.overload)):
        attempt = functools.partial(_write_in_place, lowering)
    else:
        return fallback

    writes = bool(signature.written) and not lowering.is_view
    elementwise = lowering.layout is like_operands or name == "copy_"

    def handle(trace: Trace, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if lowering.calls and not writes and casts_inside(op, args, lowering.calls):
            return fallback(trace, args, kwargs)
        if writes:
            for target in [kwargs[out] for out in signature.outs] or args[:1]:
                if isinstance(target, torch.Tensor):
                    refuse_overlap(trace, op, args, kwargs, target, same_is_fine=elementwise)
        result = attempt(trace, args, kwargs)
        return fallback(trace, args, kwargs) if result is NotImplemented else result

    return unobserved(handle)


def _functional_name(name: str) -> str:
    return f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")


def _apply(lowering: Lowering, trace: Trace, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if lowering.takes_tensors:
        return lowering.rule(trace, *args, **kwargs)
    tensors: list[torch.Tensor] = []
    values = [_unwrapped(trace, arg, tensors) for arg in args]
    result = lowering.rule(
        *values, **{key: _unwrapped(trace, value, tensors) for key, value in kwargs.items()}
    )
    return _wrapped(trace, result, lowering, tensors)


def _unwrapped(trace: Trace, value: Any, tensors: list[torch.Tensor]) -> Any:
    """`value` with atoms for tensors, which are added to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return trace.read(value)
    return [_unwrapped(trace, item, tensors) for item in value] if type(value) is list else value


def _wrapped(trace: Trace, result: Any, lowering: Lowering, tensors: list[torch.Tensor]) -> Any:
    if isinstance(result, Atom):
        layout = (
            lowering.cuda_layout if lowering.cuda_layout and result.device.type == "cuda" else lowering.layout
        )
        result = Strided(result, layout(result.shape, [trace.alias(x).layout for x in tensors]))
    if isinstance(result, Strided):
        return trace.wrap(result.value, result.strides, any(tensor.requires_grad for tensor in tensors))
    if type(result) in (tuple, list):
        return type(result)(_wrapped(trace, item, lowering, tensors) for item in result)
    return result


def _converted_for(trace: Trace, target: torch.Tensor, result: torch.Tensor, casts: bool) -> Atom:
    value, wanted = trace.read(result), type_of(target)
    fits = can_cast(value.dtype, wanted.dtype) if casts else value.dtype == wanted.dtype
    require(fits, "result type {} can't be cast to the desired output type {}", value.dtype, wanted.dtype)
    return p.broadcast_to(p.convert(value, wanted.dtype), value.shape, wanted.device)


def _write_in_place(lowering: Lowering, trace: Trace, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    target, result = args[0], _apply(lowering, trace, args, kwargs)
    if result is NotImplemented:
        return result
    if lowering.is_view:
        trace.rebind(target, result)
    else:
        trace.write(
            target, _converted_for(trace, target, result, lowering.casts_result), result.requires_grad
        )
    return target


def _write_out(
    lowering: Lowering, signature: Signature, trace: Trace, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    targets = [kwargs[name] for name in signature.outs]
    options = {key: value for key, value in kwargs.items() if key not in signature.outs}
    if lowering.dtype_from_out:
        wanted = options["dtype"] = options.get("dtype") or targets[0].dtype
        require(
            wanted == targets[0].dtype, "dtype={} differs from the dtype of out, {}", wanted, targets[0].dtype
        )
        if "self" not in signature.arguments:  # a factory
            options["device"] = type_of(targets[0]).device
    results = _apply(lowering, trace, args, options)
    if results is NotImplemented:
        return results
    for target, result in zip(targets, results if len(targets) > 1 else [results], strict=True):
        value = _converted_for(trace, target, result, lowering.casts_result)
        if value.shape == type_of(target).shape:
            trace.write(target, value)
        else:
            trace.replace(target, value, trace.alias(result).layout.strides)
    return tuple(targets) if len(targets) > 1 else targets[0]


def _fall_back(
    op: Op, signature: Signature, trace: Trace, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    args, kwargs = concrete(tuple(args)), {key: concrete(value) for key, value in kwargs.items()}
    if signature.namespace == "profiler":  # a `record_function` times the tracing
        return op(*args, **kwargs)
    autocast = autocast_inside(op, args)
    if not signature.composite:
        return emit_opaque(op, signature, trace, args, kwargs, tuple(autocast.items()))
    with torch_internals.redispatching_to(MODE):
        limit_autocast(autocast)
        result = DEFINITIONS[op](*args, **kwargs) if op in DEFINITIONS else NotImplemented
        if result is NotImplemented:
            result = torch_internals.run_composite(op, args, kwargs)
        if len(signature.outs) == 1 and isinstance(result, torch.Tensor):
            # Under a dispatch mode, matrix_rank's kernel returns a new tensor and leaves `out` alone.
            target = kwargs[signature.outs[0]]
            return target if result is target else target.resize_(result.shape).copy_(result)
    return result


def _as_eager_would(error: Exception, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Exception:
    """The error that eager raises for this call, with the user's line.

    A lowering only has to notice that a call is wrong. The class and the wording come from running the
    real operator on zeros; where that succeeds, the fault lies in the data or with us, and `error` stands.
    """
    if getattr(error, "_functrace_located", False):
        return error

    def blank(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return 1.0 if isinstance(value, float) and type(value) is not float else evaluated(value)
        shape, strides, _ = evaluated(Layout.of(value))
        memory = torch.zeros(span(shape, strides), dtype=value.dtype, device=usable(value.device))
        return memory.as_strided(shape, strides)

    line = located("")
    if not line or line not in str(error):
        if op.namespace == "aten":  # the user's own operators never see made-up values
            # With no room for the zeros, `error` stands too.
            with torch_internals.untraced(), torch.random.fork_rng(devices=[]), suppress(RuntimeError):
                real_args, real_kwargs = optree.tree_map(blank, (tuple(args), kwargs))  # type: ignore[arg-type]
                try:
                    op(*real_args, **real_kwargs)
                except Exception as eager_error:
                    error = eager_error
        if error.args and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]}\n{line}", *error.args[1:])
    error.__dict__["_functrace_located"] = True
    return error
