"""Autograd's engine, nodes and hooks."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from functrace.torch_internals.tensors import unchecked_alias

_C: Any = torch._C


def run_backward(roots: Any, cotangents: Any, leaves: Any) -> tuple[torch.Tensor | None, ...]:
    """`torch.autograd.grad` on this thread, with the formulas that are meant to be differentiated again."""
    engine: Any = torch.autograd.Variable._execution_engine
    with torch.autograd.set_multithreading_enabled(False):
        return engine.run_backward(
            tuple(roots), tuple(cotangents), True, True, tuple(leaves), True, accumulate_grad=False
        )


def inside_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def with_history_of(model: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """The memory of `value`, with the present history of `model`."""
    with torch.inference_mode(False), torch.enable_grad():
        tensor = unchecked_alias(model)
    tensor.data = value
    return tensor


def with_weak_history_of(model: torch.Tensor, value: torch.Tensor) -> Callable[[], torch.Tensor | None]:
    """Gives `with_history_of(model, value)` while that history lives, or None before torch 2.12."""
    if not hasattr(_C._autograd, "_make_saved_tensor"):
        return lambda: None
    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: value):
        return _C._autograd._make_saved_tensor(model, is_output=True, is_inplace_on_view=True).unpack


def direct_apply(function: Any) -> Any:
    """`function.apply`, without the Python in front of it that only torch.func needs."""
    if _C._are_functorch_transforms_active():
        return function.apply
    return super(torch.autograd.Function, function).apply


def with_direct_backward(function: Any) -> Any:
    """Has autograd call a Function's `backward` without first choosing, each time, between that and `vjp`."""
    function._backward_cls.apply = function.backward
    return function


def backward_pass_id() -> int:
    return _C._current_graph_task_id()


def is_dead_end(node: Any) -> bool:
    """Whether the backward pass that is running wants none of the gradients that `node` gives."""
    try:
        return not any(x and _C._will_engine_execute_node(x) for x, _ in node.next_functions)
    except RuntimeError:  # one goes to a leaf among the inputs of `autograd.grad`
        return False


def keep_for_backward_pass(value: object) -> None:
    """Keep `value` alive until the backward pass that is running ends, even by an error."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: value)


def requested_nodes() -> Callable[[Any], bool]:
    """A test for the nodes whose outputs may be among the `inputs` of the backward pass that is running.

    The engine does not tell those from the nodes on the way to them. So they are read from the frame that
    started it, which is on another thread if the node runs on a GPU.
    """
    if torch.autograd._is_checkpoint_valid():  # there are no `inputs`
        return lambda _: False
    code, calls = torch.autograd.graph._engine_run_backward.__code__, []
    frame: Any
    for frame in sys._current_frames().values():
        while frame is not None:
            if frame.f_code is code:
                calls.append(frame.f_locals["args"])
            frame = frame.f_back
    if not calls:  # started from C++
        return lambda _: True
    inputs = [x for _, _, _, requested, *_ in calls for x in requested]
    return {x.grad_fn if isinstance(x, torch.Tensor) else x.node for x in inputs}.__contains__


def told_of_hooks(function: Any) -> Any:
    """Has an autograd.Function's `before_hook(ctx, output)` called for a hook on an output, or on its node."""

    def notifying(register: Callable[..., Any]) -> Callable[..., Any]:
        def method(node: Any, argument: Any) -> Any:
            function.before_hook(node, argument if isinstance(argument, torch.Tensor) else None)
            return register(node, argument)

        return method

    for name in ("_register_hook_dict", "register_hook", "register_prehook"):
        setattr(function._backward_cls, name, notifying(getattr(function._backward_cls, name)))
    return function
