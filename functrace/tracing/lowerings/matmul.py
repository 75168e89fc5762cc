"""Matrix products. `matmul`, `linear` and `einsum` reach these through torch's composite definitions."""

from __future__ import annotations

from functrace.ir import Atom
from functrace.ir.types import require
from functrace.tracing.lowerings.registry import lowers


@lowers("mm")
def _mm(a: Atom, b: Atom) -> Atom:
    require(a.ndim == 2, "mm needs matrices")
    return a @ b
