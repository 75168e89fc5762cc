"""One call of an operator, with its tensors taken out, and the outcome of making it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir import TensorType
from functrace.ir.origin import located
from functrace.ir.sizes import Size
from functrace.ir.strides import is_dense, same_strides
from functrace.torch_internals import Op, Signature
from functrace.tracing.trace import check_supported
from functrace.transforms.opaque import StridedType

# The device types for which it is on, each with its dtype.
Autocast = tuple[tuple[str, torch.dtype], ...]
# Their schemas do not say that they update the running statistics.
_SECRET_WRITERS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats")


@dataclass(frozen=True)
class _Hole:
    """The place of a tensor among arguments or results."""

    position: int


@dataclass(frozen=True)
class _Constant:
    """Any other value. Its text keeps 1, 1.0 and True apart, and equates NaNs."""

    text: Any
    value: Any = field(compare=False, repr=False)


def _frozen(value: Any, position_of: Callable[[Tensor], int]) -> Any:
    if isinstance(value, Tensor):
        return _Hole(position_of(value))
    if type(value) is Size:  # bare, so that it is found and evaluated
        return value
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple, *(_frozen(item, position_of) for item in value))
    if isinstance(value, torch.ScriptObject):
        raise UnsupportedError(located("functrace cannot trace an operator on TorchScript objects."))
    return _Constant(repr(value) if isinstance(value, int | float | complex) else value, value)


def _filled(template: Any, tensors: Sequence[Tensor]) -> Any:
    if isinstance(template, tuple):
        return template[0](_filled(item, tensors) for item in template[1:])
    if isinstance(template, _Hole):
        return tensors[template.position]
    return template.value if isinstance(template, _Constant) else template


def _leaves(template: Any) -> Iterator[Any]:
    if isinstance(template, tuple):
        for item in template[1:]:
            yield from _leaves(item)
    else:
        yield template


def strided_type(tensor: Tensor) -> StridedType:
    return StridedType(TensorType.of(tensor), tensor.stride())


class Outcome(NamedTuple):
    """What a call returns. Its tensors are the operands that it wrote to, and then the new ones."""

    template: Any
    tensors: tuple[StridedType, ...]

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        return _filled(self.template, tensors)

    @property
    def is_flat(self) -> bool:
        """Whether the call returns its tensors and nothing else: one alone, or all in a sequence."""
        holes = tuple(map(_Hole, range(len(self.tensors))))
        return (self.template[1:] if isinstance(self.template, tuple) else (self.template,)) == holes

    def agrees_with(self, other: Outcome) -> bool:
        """Strides may differ: they decide what is a view of what, and no value."""
        types = [[tensor.type for tensor in outcome.tensors] for outcome in (self, other)]
        return self.template == other.template and types[0] == types[1]

    def __str__(self) -> str:
        shown = [
            self.tensors[leaf.position].type if isinstance(leaf, _Hole) else leaf.value
            for leaf in _leaves(self.template)
        ]
        return f"({', '.join(map(str, shown))})"


NOTHING = Outcome(_Constant(None, None), ())


class Call(NamedTuple):
    op: Op
    signature: Signature
    template: Any  # of the positional arguments, and then of the keyword arguments
    keywords: tuple[str, ...]
    operands: tuple[StridedType, ...]
    written: tuple[int, ...]  # positions among the operands
    default_dtype: torch.dtype
    autocast: Autocast  # which applies to the operators that its kernel calls

    @staticmethod
    def of(
        op: Op, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], autocast: Autocast = ()
    ) -> tuple[Call, list[Tensor]]:
        """The call, and the tensors that were taken out of it."""
        tensors: list[Tensor] = []

        def take(tensor: Tensor) -> int:
            tensors.append(tensor)
            return len(tensors) - 1

        template = _frozen((*args, *kwargs.values()), take)
        targets = signature.written
        if signature.namespace == "aten" and signature.name in _SECRET_WRITERS:
            targets += ("running_mean", "running_var")
        names = [*signature.arguments[: len(args)], *kwargs]
        written = tuple(
            leaf.position
            for name, argument in zip(names, template[1:], strict=True)
            for leaf in _leaves(argument)
            if name in targets and isinstance(leaf, _Hole)
        )
        operands = tuple(map(strided_type, tensors))
        call = Call(
            op, signature, template, (*kwargs,), operands, written, torch.get_default_dtype(), autocast
        )
        return call, tensors

    @property
    def is_custom(self) -> bool:
        return self.signature.namespace != "aten"

    @property
    def generators(self) -> list[torch.Generator]:
        values = (leaf.value for leaf in _leaves(self.template) if isinstance(leaf, _Constant))
        return [value for value in values if isinstance(value, torch.Generator)]

    def arguments(self, operands: Sequence[Tensor]) -> tuple[Sequence[Any], dict[str, Any]]:
        values = _filled(self.template, operands)
        count = len(values) - len(self.keywords)
        return values[:count], dict(zip(self.keywords, values[count:], strict=True))

    def make(self, operands: Sequence[Tensor], **overrides: Any) -> tuple[Outcome, list[Tensor]]:
        """Call the operator on `operands` themselves. Also returns the outcome's tensors."""
        args, kwargs = self.arguments(operands)
        with torch_internals.autocasting(self.autocast) if self.autocast else nullcontext():
            return self.outcome_of(self.op(*args, **kwargs | overrides), operands)

    def outcome_of(self, returned: Any, operands: Sequence[Tensor]) -> tuple[Outcome, list[Tensor]]:
        tensors = [operands[position] for position in self.written]

        def position_of(tensor: Tensor) -> int:
            for position in range(len(self.written)):
                if tensors[position] is tensor:
                    return position
            tensors.append(tensor)
            return len(tensors) - 1

        template = _frozen(returned, position_of)
        for tensor in tensors:
            if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
                check_supported(tensor)
        return Outcome(template, tuple(map(strided_type, tensors))), tensors

    def run(self, operands: Sequence[Tensor]) -> tuple[Outcome, list[Tensor]]:
        """`make` as a pure function, whose results share memory with nothing."""
        given = [
            as_in_eager(x, wanted, position in self.written)
            for position, (x, wanted) in enumerate(zip(operands, self.operands, strict=True))
        ]
        outcome, results = self.make(given)
        return outcome, unshared(results, operands)

    def bound(self) -> Callable[[Sequence[Tensor]], Any]:
        """A quick way to call the operator on operands. It returns whatever the operator does."""
        op, count, autocast = self.op, len(self.operands), self.autocast
        args, kwargs = self.arguments([None] * count)  # type: ignore[list-item]
        if (
            not autocast
            and count <= len(args)
            and self.template[1 : 1 + count] == (*map(_Hole, range(count)),)
        ):
            rest = args[count:]
            return lambda operands: op(*operands, *rest, **kwargs)

        def call(operands: Sequence[Tensor]) -> Any:
            args, kwargs = self.arguments(operands)
            with torch_internals.autocasting(autocast) if autocast else nullcontext():
                return op(*args, **kwargs)

        return call


def have_types(tensors: Sequence[Any], expected: Sequence[StridedType]) -> bool:
    if len(tensors) != len(expected):
        return False
    for x, ((shape, dtype, device), _) in zip(tensors, expected, strict=True):
        if type(x) is not Tensor or x.layout is not torch.strided or x.is_nested:
            return False
        if x.shape != shape or x.dtype is not dtype or x.device != device:
            return False
    return True


def unshared(results: list[Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
    """`results`, each dense and in memory of its own."""
    taken = set(map(torch_internals.storage_identity, operands))
    for position, result in enumerate(results):
        memory = torch_internals.storage_identity(result)
        is_plain = memory not in taken and not result.is_conj() and not result.is_neg()
        if not is_plain or not (result.is_contiguous() or is_dense(result.shape, result.stride())):
            results[position] = result.clone()
        taken.add(memory)
    return results


def _is_dense(tensor: StridedType) -> bool:
    return is_dense(tensor.type.shape, tensor.strides)


def as_in_eager(x: Tensor, wanted: StridedType, copy: bool) -> Tensor:
    """Kernels may insist on the layout that their caller arranged, and random numbers follow it."""
    if not copy and x.stride() == wanted.strides:
        return x
    if not _is_dense(wanted):
        return x.clone() if copy else x
    if not copy and same_strides(wanted.type.shape, x.stride(), wanted.strides):
        return x
    return torch.empty_strided(x.shape, wanted.strides, dtype=x.dtype, device=x.device).copy_(x)
