"""Tracing torch's own derivative formula for an operator.

Autograd records one call on tracers, whose results are handed to it ready-made so that nothing is computed
or drawn again. What its engine then runs is traced like any other torch code.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir import Atom, Literal, Program, TensorType, build_program, inline
from functrace.ir.types import is_absent
from functrace.tracing import monitoring
from functrace.tracing.modes.dispatch import MODE
from functrace.tracing.opaque.calls import strided_type
from functrace.tracing.opaque.emit import deliver
from functrace.tracing.opaque.hidden_device import HidingDevice, shown
from functrace.tracing.opaque.operators import Helper, TorchOperator
from functrace.tracing.trace import Trace, is_scalar_operand
from functrace.tracing.tracer import Layout, Tracer, type_of
from functrace.transforms.flags import Flags
from functrace.transforms.opaque import Formula, StridedType, opaque

T = TypeVar("T")
_NO_VALUES = "a derivative formula is traced for all values at once"


def apart(function: Callable[..., T], *args: Any) -> T:
    """Call it on a new thread, which has none of the caller's traces, modes, hooks, autocast or inference mode."""
    results: list[T] = []
    errors: list[BaseException] = []
    listeners = monitoring.listeners()

    def work() -> None:
        try:
            with monitoring.listening(*listeners) if listeners else nullcontext():
                results.append(function(*args))
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=work, name="functrace-formula", daemon=True)
    thread.start()
    thread.join()
    if errors:
        raise errors.pop()
    return results[0]


def _memoized_apart(function: Callable[..., T]) -> functools._lru_cache_wrapper[T]:
    return functools.lru_cache(maxsize=1024)(functools.partial(apart, function))


class _UnderAutograd:
    """The dispatch mode while autograd is at work."""

    def __init__(self, trace: Trace, operator: TorchOperator, results: Sequence[Atom]) -> None:
        self._trace, self._operator, self._results = trace, operator, results
        self.recording = True
        self.operands: Sequence[Tensor] = ()

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.detach.default and torch_internals.is_shallow_copy():
            # Autograd is saving or unpacking a tensor. Higher derivatives must pass through.
            view = self._trace.view(args[0], self._trace.alias(args[0]).layout)
            return Tracer.over(view._alias)
        if op is torch.ops.aten.allclose.default and not self._operator.call.is_custom:
            return self._assert_close(args, kwargs)
        if not self.recording:
            return MODE.__torch_dispatch__(op, types, args, kwargs)
        with torch.no_grad():  # which tensors require grad is autograd's to say
            if op is self._operator.call.op and self.operands:
                operands, self.operands = self.operands, ()
                return deliver(self._trace, self._operator, operands, self._results)
            return MODE.__torch_dispatch__(op, types, args, kwargs)

    def _assert_close(self, args: Sequence[Any], kwargs: Any) -> bool:
        """The formulas of complex decompositions ask this only in order to raise, which can wait."""
        close = self._trace.read(MODE.__torch_dispatch__(torch.ops.aten.isclose.default, (), args, kwargs))
        message = f"The loss depends on the phase of the vectors from {self._operator}, which is arbitrary."
        p.check(close, close, RuntimeError, message)
        return True


class _Recorded(NamedTuple):
    trace: Trace
    leaves: list[Tensor]
    results: list[Tensor]


def _placeholder(trace: Trace, tensor: StridedType, requires_grad: bool = False) -> Tracer:
    tracer = trace.placeholder(tensor.type, _NO_VALUES, Layout(tensor.type.shape, tensor.strides))
    return shown(Tracer.over(tracer._alias, requires_grad), requires_grad)


class TracedFormulas:
    """`Formulas`, traced inside the traces that `tracing` opens."""

    def __init__(self, tracing: Callable[[], AbstractContextManager[Trace]]) -> None:
        self._tracing = tracing
        self.differentiable = _memoized_apart(self._differentiable)
        self.formula = _memoized_apart(self._formula)

    @contextmanager
    def _recorded(self, operator: TorchOperator, active: Sequence[bool]) -> Iterator[_Recorded]:
        """A trace whose arguments are the operands and the results, in which autograd has seen the call."""
        with self._tracing() as trace:
            trace.heeds_no_grad, trace.is_formula = False, True
            leaves = [_placeholder(trace, x, flag) for x, flag in zip(operator.operands, active, strict=True)]
            mode = _UnderAutograd(
                trace, operator, [trace.read(_placeholder(trace, y)) for y in operator.results]
            )
            absent = [x.type.device for x in operator.operands if is_absent(x.type.device)]
            with torch_internals.dispatching_to(HidingDevice(mode, absent[0]) if absent else mode):
                with torch_internals.with_autograd():
                    written = operator.call.written
                    operands = [x.clone() if index in written else x for index, x in enumerate(leaves)]
                    mode.operands = operands
                    _, results = operator.call.make(operands)
                mode.recording = False
                yield _Recorded(trace, list(itertools.compress(leaves, active)), results)

    def _differentiable(self, operator: TorchOperator, active: Flags) -> Flags:
        with self._recorded(operator, active) as recorded:
            return tuple(result.requires_grad for result in recorded.results)

    def _formula(self, operator: TorchOperator, active: Flags, present: Flags) -> Formula:
        with self._recorded(operator, active) as (trace, leaves, results):
            roots = list(itertools.compress(results, present))
            if any("WarnNotImplemented" in root.grad_fn.name() for root in roots if root.grad_fn):
                raise NotImplementedError("no autograd kernel is registered for it")
            cotangents = [shown(trace.placeholder(type_of(root), _NO_VALUES)) for root in roots]
            gradients = torch_internals.run_backward(roots, cotangents, leaves)
            program = trace.close([trace.read(x) for x in gradients if x is not None], "formula")
        return Formula(_without_captures(program, trace), tuple(x is not None for x in gradients))

    def revision(self, operator: TorchOperator, active: Flags) -> Hashable:
        """The whole formula, traced afresh: a backward function can be replaced, or read a global."""
        try:
            return self.formula.__wrapped__(
                operator, active, self.differentiable.__wrapped__(operator, active)
            )
        except Exception as error:  # which matters only if the derivative is asked for
            return str(error)

    def clear(self) -> None:
        self.differentiable.cache_clear()
        self.formula.cache_clear()


class _Captured(Helper):
    """A tensor that a formula written in Python refers to. It is read each time."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.results = tensor, (strided_type(tensor),)

    def run(self) -> list[Tensor]:
        return [self._tensor.detach().clone()]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Captured) and other._tensor is self._tensor and other.results == self.results
        )

    def __hash__(self) -> int:
        return id(self._tensor)

    def __str__(self) -> str:
        return "captured_tensor"


def _without_captures(program: Program, trace: Trace) -> Program:
    def constant(tensor: Tensor) -> Atom:
        if is_scalar_operand(tensor):
            return Literal(tensor.item(), TensorType.of(tensor))
        return opaque(op=_Captured(tensor))

    count = len(trace.arguments)
    captured = [trace.operand(var) for var in program.inputs[count:]]
    return build_program(
        program.input_types[:count],
        lambda *inputs: inline(program, [*inputs, *map(constant, captured)]),
        program.name,
    )
