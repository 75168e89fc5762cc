"""Any subclass that has `__tensor_flatten__` and `__tensor_unflatten__`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir import Atom, Program, Var
from functrace.ir.origin import located
from functrace.ir.types import INEXACT
from functrace.torch_internals.wrappers import is_wrapper_class
from functrace.tracing.trace import Trace
from functrace.transforms.custom_rules import CustomRule, FailedDerivative, custom

# (an operator's tensors that it only reads, or others in their place) -> its result
Run = Callable[[Sequence[torch.Tensor]], Any]


class _Outline(NamedTuple):
    cls: Any
    context: Any
    shape: torch.Size
    strides: tuple[int, ...]
    inner: tuple[tuple[str, _Outline | None], ...]  # by attribute. None stands for a plain tensor.
    others: tuple[tuple[str, Any], ...]  # the attributes that are no tensors


def _parts(wrapper: Any, found: list[torch.Tensor]) -> _Outline | None:
    if not is_wrapper_class(type(wrapper)):
        found.append(wrapper)
        return None
    names, context = wrapper.__tensor_flatten__()
    items = [(name, getattr(wrapper, name)) for name in names]
    inner = tuple((name, _parts(x, found)) for name, x in items if isinstance(x, torch.Tensor))
    others = tuple((name, x) for name, x in items if not isinstance(x, torch.Tensor))
    return _Outline(type(wrapper), context, wrapper.shape, wrapper.stride(), inner, others)


def _built(outline: _Outline | None, parts: Iterator[torch.Tensor]) -> torch.Tensor:
    if outline is None:
        return next(parts)
    inner = {name: _built(x, parts) for name, x in outline.inner} | dict(outline.others)
    return outline.cls.__tensor_unflatten__(inner, outline.context, outline.shape, outline.strides)


def marked(trace: Trace, tensor: torch.Tensor, mark: Callable[[Atom], Atom]) -> torch.Tensor:
    """`tensor`, with the derivative that the identity `mark` gives it."""
    return trace.view(tensor, trace.alias(tensor).layout, value=mark(trace.read(tensor)))


def without_derivative(trace: Trace, tensor: torch.Tensor, what: str, advice: str) -> torch.Tensor:
    """`tensor`, such that a derivative through it raises."""
    if tensor.dtype not in INEXACT or not torch.is_grad_enabled():
        return tensor
    message = f"functrace cannot differentiate {what}."
    failure = FailedDerivative(UnsupportedError(located(message, advice=advice)), message)
    rule = CustomRule("no_derivative", failure, (True,), (True,))

    def mark(x: Atom) -> Atom:
        own = Var(x.type)
        return custom(Program([own], [], [own]), rule, [x])[0]

    return marked(trace, tensor, mark)


_ADVICE = "Call it under torch.no_grad(), or convert it to a plain tensor before the call."


class Kind:
    """How to take a wrapper apart, put it together, and differentiate through it.

    Eager differentiates the operators on a wrapper, and not what they do to its parts, which may be to round
    them. So a kind has a derivative only if it says how the two are related.
    """

    def parts(self, wrapper: Any) -> tuple[list[torch.Tensor], Any]:
        """Its plain tensors, and the rest, which can be compared."""
        found: list[torch.Tensor] = []
        return found, _parts(wrapper, found)

    def build(self, outline: Any, parts: Sequence[torch.Tensor], requires_grad: bool) -> torch.Tensor:
        """A wrapper with no history."""
        wrapper = _built(outline, iter(parts))
        with torch_internals.without_torch_function():
            return wrapper.requires_grad_(requires_grad and wrapper.dtype in INEXACT)

    def build_gradient(self, outline: Any, gradients: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
        """In torch's backward pass: a wrapper's gradient, from those of its parts."""
        raise UnsupportedError(f"functrace cannot differentiate a {outline.cls.__name__}.\n{_ADVICE}")

    def gradient_parts(self, outline: Any, gradient: torch.Tensor) -> Sequence[torch.Tensor | None]:
        """The opposite."""
        raise UnsupportedError(f"functrace cannot differentiate a {outline.cls.__name__}.\n{_ADVICE}")

    def as_result(self, wrapper: Any, is_differentiated: bool) -> torch.Tensor:
        """What a trace returns for it. If it `is_differentiated`, its cotangent is a wrapper just like it."""
        return wrapper

    def is_like(self, wrapper: Any, other: Any) -> bool:
        """Whether their parts correspond, element by element."""
        return bool(self.parts(wrapper)[1] == self.parts(other)[1])

    def check_differentiable(self, wrapper: Any) -> None:
        """Whether its gradient is a wrapper just like it."""
        message = f"functrace cannot differentiate a {type(wrapper).__name__}."
        raise UnsupportedError(located(message, advice=_ADVICE))

    def passes_floats_on(self, op: Any, wrapper: Any) -> bool:
        """Whether `op` hands its floats to the parts unread, so that a trace can serve other values."""
        return False

    def with_eager_derivative(self, trace: Trace, op: Any, args: Sequence[Any], result: Any) -> Any:
        """For the operators whose derivative in eager is not that of what they do to the parts."""
        return result

    def call(self, trace: Trace, run: Run, operands: Sequence[Any], written: Sequence[Any]) -> Any:
        """Trace an operator, whose arguments have wrappers of this kind."""
        name = next(type(x).__name__ for x in (*written, *operands) if is_wrapper_class(type(x)))

        def refusing(tensor: torch.Tensor) -> torch.Tensor:
            parts: list[torch.Tensor] = []
            outline = _parts(tensor, parts)
            return _built(
                outline, (without_derivative(trace, x, f"through a {name}", _ADVICE) for x in parts)
            )

        return run(list(map(refusing, operands)) if torch.is_grad_enabled() else operands)
