"""What a kernel can do with each equation. Every pass that needs to know asks here."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from functrace.compiler.pieces import pieces_of
from functrace.ir import Atom, Equation, Fusion, Literal, Primitive
from functrace.ir.index_maps import is_reshape_or_permutation
from functrace.ir.types import ORDERED

_COMPLEX = frozenset({torch.complex64, torch.complex128})
_FREE = (Fusion.VIEW, Fusion.BECOMES_VIEWS)
_POINTWISE = (Fusion.EXPRESSION, Fusion.CONVERT, Fusion.BECOMES_ELEMENTWISE)
_KERNEL_VALUES = (Fusion.IOTA, Fusion.CONVERT, Fusion.CHECK, Fusion.GATHER, Fusion.REDUCTION)


def is_library_call(primitive: Primitive) -> bool:
    """Whether torch's implementation is to be kept, even if the primitive has an expansion."""
    return primitive.run is not None and (primitive.strides is not None or primitive.run_into is not None)


def expression_of(equation: Equation) -> str | None:
    """The scalar expression of an elementwise equation."""
    c = equation.primitive.c
    return c(equation.operands[-1].dtype, **equation.params) if callable(c) else c


def is_computed_by_readers(equation: Equation) -> bool:
    """Views and iotas are index arithmetic in each kernel that reads them, and belong to none."""
    return equation.primitive.view is not None or equation.primitive.fusion is Fusion.IOTA


def _takes_complex(primitive: Primitive) -> bool:
    """Whatever only moves elements needs no rule for that."""
    if primitive.fusion is Fusion.REDUCTION and primitive.combiner:
        return primitive.combiner.is_partwise
    return primitive.parts is not None or primitive.fusion in (Fusion.GATHER, Fusion.PIECES)


def _has_kernel_dtypes(equation: Equation) -> bool:
    others = {x.dtype for x in (*equation.operands, *equation.outputs)} - ORDERED
    return not others or (others <= _COMPLEX and _takes_complex(equation.primitive))


def is_fusible(equation: Equation, device_type: str) -> bool:
    """Whether a kernel for devices of `device_type` can compute an equation of a simplified program."""
    primitive = equation.primitive
    if primitive.fusion is Fusion.PIECES:
        known = pieces_of(equation) is not None
    else:
        known = primitive.fusion in _KERNEL_VALUES or bool(primitive.parts or expression_of(equation))
    atoms = (*equation.operands, *equation.outputs)
    return (
        known
        and _has_kernel_dtypes(equation)
        and all(x.device.type == device_type and 0 not in x.shape for x in atoms)
    )


def is_free(equation: Equation) -> bool:
    """Whether its results are only its operand's elements, which fusion can see through."""
    return equation.primitive.fusion in _FREE


def is_pointwise(equation: Equation) -> bool:
    """Whether any kernel can compute an element of its result where that is needed, with no loop or effect."""
    fusion = equation.primitive.fusion
    if fusion in _FREE or fusion is Fusion.IOTA:
        return True
    return fusion in _POINTWISE and not equation.effects and _has_kernel_dtypes(equation)


def is_expected_to_fuse(equation: Equation) -> bool:
    """An estimate of `is_fusible` for any device, and for a program that may not be simplified yet."""
    primitive = equation.primitive
    if primitive.expand is not None and primitive.run is not None and not is_library_call(primitive):
        return True
    if primitive.fusion in _POINTWISE:
        return is_pointwise(equation)
    if primitive.fusion is Fusion.PIECES:  # pieces that are selected by position come from memory
        pieces = pieces_of(equation)
        return pieces is not None and pieces.parts > 0
    return primitive.fusion is not Fusion.NONE


def is_zero(atom: Atom) -> bool:
    return isinstance(atom, Literal) and atom.value == 0


def is_partial_update(equation: Equation) -> bool:
    """Whether it is an update that no kernel takes in, and that so may be made in its operand's memory."""
    return equation.primitive.reaches is not None and pieces_of(equation) is None


def whole_source(atom: Atom, producers: Mapping[Atom, Equation]) -> Atom:
    """The value of which `atom` has each element once, through reshapes and permutations."""
    while (equation := producers.get(atom)) is not None and is_reshape_or_permutation(equation):
        atom = equation.operands[0]
    return atom


def through_views(atom: Atom, producers: Mapping[Atom, Equation]) -> tuple[Atom, list[Equation]]:
    """The value that `atom` is a view of, and the views between them, starting from `atom`'s."""
    chain = []
    while (equation := producers.get(atom)) is not None and equation.primitive.view:
        chain.append(equation)
        atom = equation.operands[0]
    return atom, chain
