"""Applying a sampler to tensors and numbers, in a trace or in plain code."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from functrace import backends, torch_internals
from functrace import primitives as p
from functrace.errors import UnsupportedError
from functrace.ir import CPU, Atom, Shape, TensorType
from functrace.ir.evaluate import evaluate, scalar_tensor
from functrace.ir.origin import located
from functrace.runtime.apply import apply
from functrace.runtime.executables import LastExecutable
from functrace.runtime.operands import needs_grad_fn, resolved, without_subclasses
from functrace.tracing.floats import operand_of
from functrace.tracing.trace import Trace, state
from functrace.transforms.bodies import build_body

# (key, *parameters, **settings) -> a draw
Sampler = Callable[..., Atom]
Settings = tuple[tuple[str, Any], ...]
# In plain code, a draw gets kernels once it has made this many elements. A call counts as some too.
_WORTH_COMPILING, _CALL_COST = 1 << 18, 1 << 14
# A size is rounded up to this many leading bits, and to whole vectors.
_SIZE_BITS, _VECTOR = 4, 32


def _on_one_device(operands: Sequence[Atom]) -> list[Atom]:
    """As in torch, a 0-dim CPU value goes with any device."""
    device = next((x.device for x in operands if x.device != CPU), CPU)
    for x in operands:
        if x.device != device and (x.device != CPU or x.shape):
            message = (
                f"A key and its parameters must be on one device, but they are on {x.device} and {device}."
            )
            raise RuntimeError(located(message))
    return [p.broadcast_to(x, x.shape, device) for x in operands]


def _emit(sampler: Sampler, operands: Sequence[Atom], is_elementwise: bool, settings: Settings) -> Atom:
    (key, *parameters), options = _on_one_device(operands), dict(settings)
    if is_elementwise:
        parameters = [p.broadcast_to(x, options["shape"]) for x in parameters]
    return sampler(key, *parameters, **options)


def _tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if type(value) is int:
        return scalar_tensor(value, torch.int64)
    return torch.scalar_tensor(float(value), dtype=torch.float64, device=CPU)


class _PlainDraw:
    """One kind of draw outside any trace. Every backend gives the same bits, so only speed decides among them."""

    def __init__(self, sampler: Sampler, types: Sequence[TensorType], *options: Any) -> None:
        self._program = build_body([types], lambda xs: [_emit(sampler, xs, *options)], sampler.__name__)
        self._cost, self._spent = _CALL_COST + self._program.outputs[0].type.numel, 0
        self._kernels = LastExecutable(self._program, backends.KERNELS)

    def __call__(self, operands: list[torch.Tensor]) -> torch.Tensor:
        self._spent += self._cost
        is_worth_compiling = self._spent >= _WORTH_COMPILING
        backend = backends.requested("auto")
        if backend != "auto" or needs_grad_fn(operands):
            chosen = backends.KERNELS if is_worth_compiling else "torch"
            return apply(self._program, operands, chosen if backend == "auto" else backend)[0]
        if is_worth_compiling:
            return self._kernels(operands, 0)[0]
        (result,) = evaluate(self._program, without_subclasses(resolved(operands)))
        return result.clone(memory_format=torch.contiguous_format)


@functools.lru_cache(maxsize=512)
def _plain_draw(sampler: Sampler, types: tuple[Any, ...], *options: Any) -> _PlainDraw:
    return _PlainDraw(sampler, [TensorType(tuple(shape), *rest) for shape, *rest in types], *options)


def _run(sampler: Sampler, tensors: list[torch.Tensor], *options: Any) -> torch.Tensor:
    if torch_internals.inside_torch_func():
        message = "functrace.random cannot draw inside a torch.func transform."
        raise UnsupportedError(located(message, advice="Use functrace's own transforms."))
    return _plain_draw(sampler, tuple([(x.shape, x.dtype, x.device) for x in tensors]), *options)(tensors)


def _trace(sampler: Sampler, trace: Trace, operands: Sequence[Any], *options: Any) -> torch.Tensor:
    trace.mark()
    result = _emit(sampler, [operand_of(trace, x) for x in operands], *options)
    requires_grad = any(isinstance(x, torch.Tensor) and x.requires_grad for x in operands)
    return trace.wrap(result, None, requires_grad and result.dtype.is_floating_point)


def draw(sampler: Sampler, *operands: Any, **settings: Any) -> torch.Tensor:
    """The operands are a key and parameters. Numbers among them are inputs, so a new one makes no new program."""
    if state.trace is not None:
        return _trace(sampler, state.trace, operands, False, tuple(settings.items()))
    return _run(sampler, [*map(_tensor, operands)], False, tuple(settings.items()))


def draw_each(sampler: Sampler, *operands: Any, shape: Shape, **settings: Any) -> torch.Tensor:
    """`draw`, where an element follows from its position and its own parameters, which are broadcast to `shape`."""
    if state.trace is not None:
        return _trace(sampler, state.trace, operands, True, (("shape", shape), *settings.items()))
    tensors, count = [*map(_tensor, operands)], math.prod(shape)
    if count <= 1 or any(x.ndim or x.requires_grad for x in tensors):
        return _run(sampler, tensors, True, (("shape", shape), *settings.items()))
    # A draw is the start of any longer one, so a few lengths serve all shapes.
    step = max(_VECTOR, 1 << max(count.bit_length() - _SIZE_BITS, 0))
    flat = (-(-count // step) * step,)
    result = _run(sampler, tensors, True, (("shape", flat), *settings.items()))
    return result if shape == flat else result.resize_(shape)
