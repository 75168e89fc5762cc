"""Complex values in kernels.

Fusion treats a complex equation like any other. A kernel has only real values: each complex one becomes its two parts,
and a complex buffer is one of reals in which the parts take turns.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch

from functrace.compiler.axes import Affine
from functrace.compiler.kernel import Value
from functrace.ir import Atom, Equation, Primitive, Program, TensorType
from functrace.ir.builder import build_program
from functrace.ir.promotion import REAL_PART
from functrace.primitives.parts import Parts


@dataclass(frozen=True)
class Pair(Value):
    """A complex value while a body is built. Its arguments are its parts, and only those reach the kernel."""


def element_dtype(dtype: torch.dtype) -> torch.dtype:
    return REAL_PART.get(dtype, dtype)


def addresses_of_parts(element: Affine, dtype: torch.dtype) -> list[Affine]:
    """Where an element's parts lie in a kernel's buffer. A real number is its own only part."""
    if not dtype.is_complex:
        return [element]
    terms = {term: 2 * step for term, step in element.terms.items()}
    return [Affine(terms, 2 * element.offset + part) for part in range(2)]


def formula_of(equation: Equation) -> Program:
    """An elementwise equation as a program from the parts of its operands to those of its result."""
    return _formula(equation.primitive, tuple(x.dtype for x in equation.operands), **equation.params)


@functools.lru_cache(maxsize=256)
def _formula(primitive: Primitive, dtypes: tuple[torch.dtype, ...], **params: Any) -> Program:
    def body(*inputs: Atom) -> tuple[Atom, ...]:
        assert primitive.parts is not None
        each = iter(inputs)
        operands = [Parts(next(each), next(each)) if dtype.is_complex else next(each) for dtype in dtypes]
        result = primitive.parts(*operands, **params)
        return result if isinstance(result, Parts) else (result,)

    types = [TensorType((), element_dtype(dtype)) for dtype in dtypes for _ in range(1 + dtype.is_complex)]
    return build_program(types, body, primitive.name)
