"""The `backward` of a `torch.autograd.Function`.

It is traced along with `forward`. Where that cannot be done, as when it reads a gradient's value or calls
`.backward()`, each backward pass calls it with real tensors instead.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from functrace import torch_internals
from functrace.errors import ConcretizationError, StructureError, UnsupportedError
from functrace.ir import Atom, Effect, Literal, TensorType
from functrace.ir.origin import located
from functrace.ir.substitution import evaluated
from functrace.staging.autograd.callbacks import FLAG, call_back, zeros_of
from functrace.staging.autograd.closures import Closure
from functrace.staging.rules import StagedBackward, attempt, joined, stage_backward
from functrace.tracing.trace import Trace
from functrace.tracing.tracer import Tracer, type_of
from functrace.transforms.bodies import build_body
from functrace.transforms.custom_rules import Backward, FailedDerivative, Variant
from functrace.transforms.flags import Flags, parts, place, select

# Up to this many results, `backward` is traced for each choice of those whose gradient is None.
_MAX_TRACED_RESULTS = 3


class Context(torch.autograd.function.FunctionCtx):
    to_save: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    materialize_grads = True

    def __init__(self, /, **attributes: Any) -> None:
        vars(self).update(attributes)

    @property
    def saved_tensors(self) -> tuple[torch.Tensor | None, ...]:
        return tuple(self.to_save)


class Signature(NamedTuple):
    """Of one call. The type is None for what is no tensor."""

    name: str
    arguments: list[TensorType | None]
    needs: Flags
    results: list[TensorType | None]
    differentiable: Flags

    @property
    def cotangents(self) -> list[TensorType]:
        return list(filter(None, select(self.results, self.differentiable)))

    @property
    def gradients(self) -> list[TensorType]:
        return list(filter(None, select(self.arguments, self.needs)))

    def call(
        self, rule: Callable[..., Any], context: Context, cotangents: Sequence[torch.Tensor | None]
    ) -> list[torch.Tensor | None]:
        """The gradients of the arguments that need one, from the cotangents of the differentiable results."""
        grads = [
            zeros_of(type) if given is None and type and context.materialize_grads else given
            for given, type in zip(place(cotangents, self.differentiable), self.results, strict=True)
        ]
        given = rule(context, *grads)
        given, count = given if isinstance(given, tuple) else (given,), len(self.arguments)
        if len(given) < count or any(extra is not None for extra in given[count:]):
            message = (
                f"{self.name}.backward returned {len(given)} gradients, but forward has {count} arguments."
            )
            raise StructureError(
                located(message, advice="Return None for each argument that has no gradient.")
            )
        chosen = zip(select(enumerate(given), self.needs), self.gradients, strict=True)
        return [None if x is None else self._fitted(x, position, type) for (position, x), type in chosen]

    def _fitted(self, gradient: Any, position: int, type: TensorType) -> torch.Tensor:
        """Autograd sums a gradient down to its argument's shape, and converts it."""
        if isinstance(gradient, torch.Tensor) and gradient.ndim >= len(type.shape):
            sizes = zip(reversed(type.shape), reversed(gradient.shape), strict=False)
            if all(size in (1, full) for size, full in sizes):
                return gradient.sum_to_size(type.shape).to(type.device, type.dtype)
        found = type_of(gradient) if isinstance(gradient, torch.Tensor) else gradient.__class__.__name__
        message = f"{self.name}.backward returned {found} for argument {position}, which is {type}."
        raise StructureError(located(message, advice="Give each gradient the shape of its argument."))


def _with_own_containers(value: Any) -> Any:
    """Each trace of `backward` gets its own lists and dicts of tensors, since it may empty them."""
    if type(value) not in (list, dict):
        return value
    old = list(value.values()) if type(value) is dict else value
    new = list(map(_with_own_containers, old))
    if not any(x is not y or isinstance(x, torch.Tensor) for x, y in zip(old, new, strict=True)):
        return value
    return dict(zip(value, new, strict=True)) if type(value) is dict else new


def _traced(
    signature: Signature, rule: Callable[..., Any], context: Context, given: Flags
) -> StagedBackward | FailedDerivative:
    def backward(*cotangents: torch.Tensor | None) -> list[torch.Tensor | None]:
        if not cotangents or not any(signature.needs):
            return [None] * sum(signature.needs)
        own = Context(**_with_own_containers(vars(context)))
        return signature.call(rule, own, [x if x is None else x.clone() for x in cotangents])

    name = signature.name
    return attempt(
        name, lambda: stage_backward(name, signature.cotangents, signature.gradients, backward, given)
    )


def _is_own(tensor: torch.Tensor, trace: Trace) -> bool:
    return isinstance(tensor, Tracer) and tensor._alias.storage.trace is trace


def _can_be_called(trace: Trace, tensors: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> bool:
    """It would miss a graph that `forward` built, and a generator's state from before draws that were put off."""
    if any(_is_own(x, trace) and x.requires_grad and trace.read(x) not in trace.leaves for x in tensors):
        return False
    with torch_internals.untraced():
        state = type_of(torch.get_rng_state())
    draws = any(Effect.RANDOM in equation.effects for equation in trace.builder.equations)
    return not (draws and state in map(type_of, others))


def _called(
    signature: Signature, rule: Callable[..., Any], context: Context, trace: Trace, failure: FailedDerivative
) -> tuple[StagedBackward, bool]:
    """The variant that calls `rule` in the backward pass, and whether it can. If not, it raises `failure`."""
    # A parameter stays itself, so that `backward` can differentiate a module that uses it.
    saved = [x for x in context.to_save if x is not None and not (x.requires_grad and x.is_leaf)]
    closure = Closure((rule, vars(context)), trace, copies=True, also=saved)
    tensors = closure.take_tensors()
    works = _can_be_called(trace, tensors, closure.untraced)
    active = [x.requires_grad for x in tensors]
    shared = [not _is_own(x, trace) or trace.alias(x).storage.source is not None for x in tensors]
    outside = [not _is_own(x, trace) for x in tensors]
    count, gradients, name = len(signature.cotangents), signature.gradients, signature.name

    def run(*operands: torch.Tensor) -> list[torch.Tensor | None]:
        if not works:
            raise copy.copy(failure.error)
        values, flags, cotangents = parts(operands, len(active), count)
        for value in select(values, active):
            value.requires_grad_()
        versions = list(map(torch_internals.version_of, select(values, shared)))
        with closure.bound(values) as (rule, attributes):
            given = [x if flag else None for x, flag in zip(cotangents, flags, strict=True)]
            found = evaluated(signature).call(rule, Context(**attributes), given)
        if versions != list(map(torch_internals.version_of, select(values, shared))):
            raise UnsupportedError(f"{name}.backward cannot write to a tensor that the traced function uses.")
        if any(x.grad is not None for x in select(values, outside)):
            message = (
                f"{name}.backward accumulates into the .grad of a traced tensor, where it would be lost."
            )
            raise UnsupportedError(f"{message}\nPass that tensor to apply, and return its gradient.")
        return found

    def emit(operands: list[Atom]) -> Sequence[Atom]:
        return call_back(f"{name}.backward", run, operands, gradients)

    tensors += [trace.wrap(Literal(True, FLAG)) for _ in range(count)]
    program = build_body([[*map(type_of, tensors), *signature.cotangents]], emit, name)
    return StagedBackward(Variant(program, (True,) * len(gradients), None), tensors), works


def stage_function_backward(
    signature: Signature, rule: Callable[..., Any], context: Context, trace: Trace
) -> tuple[Backward | FailedDerivative, list[torch.Tensor]]:
    """The backward function and its residuals. `trace` is that of `forward`, which has just returned."""
    count = len(signature.cotangents)
    whole = _traced(signature, rule, context, (True,) * count)
    varies = not context.materialize_grads and count > 1 and any(signature.needs)
    if isinstance(whole, FailedDerivative):
        if varies or isinstance(whole.error, ConcretizationError | UnsupportedError):
            called, works = _called(signature, rule, context, trace, whole)
            if works:
                return joined(signature.name, [called])
        return whole, []
    found, failure = [whole], None
    if varies and count > _MAX_TRACED_RESULTS:
        message = f"functrace cannot give {signature.name}.backward None for a gradient."
        failure = FailedDerivative(UnsupportedError(located(message)), message)
    elif varies:
        for given in itertools.product((True, False), repeat=count):
            if any(given) and not all(given):
                variant = _traced(signature, rule, context, given)
                if isinstance(variant, FailedDerivative):
                    failure = variant
                else:
                    found.append(variant)
    if failure:
        found.append(_called(signature, rule, context, trace, failure)[0])
    return joined(signature.name, found)
