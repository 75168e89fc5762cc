"""Taking a sparse matrix apart, and the stand-in for one whose parts are traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir.origin import located
from functrace.torch_internals.sparse import stored_entries, was_built_from_values
from functrace.tracing.subclasses import real_dict
from functrace.tracing.trace import Trace, state
from functrace.tracing.tracer import Tracer

LAYOUTS = {torch.sparse_coo: "coo", torch.sparse_csr: "csr", torch.sparse_csc: "csc"}
_PART_OF = "_functrace_part_of"


def is_sparse(value: Any) -> bool:
    return type(value) is not Tracer and isinstance(value, Tensor) and value.layout in LAYOUTS


def is_dense(value: Any) -> bool:
    """Whether a leaf of the arguments is an operand. A sparse one is left as it is, and its parts are captured."""
    return isinstance(value, Tensor) and not is_sparse(value)


def refusal(where: str, advice: str = "Do that outside the function.") -> UnsupportedError:
    message = (
        f"functrace takes dense tensors only {where}. It can multiply a sparse matrix with a dense tensor."
    )
    return UnsupportedError(located(message, advice=advice))


class Matrix(NamedTuple):
    """`indices` are those of a COO tensor, or the compressed and then the plain ones."""

    layout: torch.layout
    shape: tuple[int, ...]
    values: Tensor
    indices: tuple[Tensor, ...]
    # Zeros of its shape, which take no memory. Their gradient becomes the matrix's, for products that give a dense one.
    link: Tensor | None = None
    is_coalesced: bool = True
    has_own_entries: bool = True  # False where eager's are merged and these are not, or the other way round
    is_flipped: bool = False  # a COO tensor's indices have the columns first

    @property
    def parts(self) -> list[Tensor]:
        return [self.values, *self.indices, *[self.link] * (self.link is not None)]  # type: ignore[list-item]

    def assembled(self) -> Tensor:
        """The real tensor, from real parts."""
        options: dict[str, Any] = {
            "size": self.shape,
            "device": self.values.device,
            "check_invariants": False,
        }
        if self.layout is not torch.sparse_coo:
            return torch.sparse_compressed_tensor(*self.indices, self.values, layout=self.layout, **options)  # type: ignore[call-arg, arg-type]
        indices = self.indices[0].flip(0) if self.is_flipped else self.indices[0]
        matrix = torch.sparse_coo_tensor(indices, self.values, **options)
        return matrix.coalesce() if self.is_coalesced else matrix


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, matrix: Tensor) -> Tensor:
        context.set_materialize_grads(False)
        return torch.empty_strided(matrix.shape, (0, 0), dtype=matrix.dtype, device=matrix.device).zero_()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


def taken_apart(matrix: Tensor) -> Matrix:
    """A real one, as it is now. Autograd leads from the parts back to it."""
    if type(matrix) is SparseTracer:
        return matrix.matrix
    layout, shape = matrix.layout, tuple(matrix.shape)
    if len(shape) != 2 or matrix.dense_dim():
        raise refusal(f"beyond two sparse dimensions, not this {layout} one of shape {shape}")
    if not matrix.requires_grad:
        return _with_entries(matrix, layout, shape)
    with torch.enable_grad():
        link = None if was_built_from_values(matrix) else _Link.apply(matrix)
        if layout is not torch.sparse_coo:
            return _with_entries(matrix, layout, shape)._replace(link=link)
        # Only a coalesced tensor's values have a history.
        merged, is_coalesced = matrix.coalesce(), matrix.is_coalesced()
        return Matrix(layout, shape, merged.values(), (merged.indices(),), link, is_coalesced, is_coalesced)


def _with_entries(matrix: Tensor, layout: torch.layout, shape: tuple[int, ...]) -> Matrix:
    if layout is torch.sparse_csr:
        return Matrix(layout, shape, matrix.values(), (matrix.crow_indices(), matrix.col_indices()))
    if layout is torch.sparse_csc:
        return Matrix(layout, shape, matrix.values(), (matrix.ccol_indices(), matrix.row_indices()))
    values, indices = stored_entries(matrix)
    return Matrix(layout, shape, values, (indices,), None, matrix.is_coalesced())


def matrix_of(trace: Trace, tensor: Tensor) -> Matrix:
    """A captured one is taken apart once for all nested traces, and `part_of` knows its parts."""
    if type(tensor) is SparseTracer:
        return tensor.matrix
    captured = vars(trace.lineage()[-1]).setdefault("_sparse_matrices", {})
    if id(tensor) not in captured:
        with torch_internals.untraced(), torch_internals.with_autograd():
            captured[id(tensor)] = taken_apart(tensor)
        for position, part in enumerate(captured[id(tensor)].parts):
            real_dict(part)[_PART_OF] = tensor, position
    return captured[id(tensor)]


def part_of(tensor: Tensor) -> tuple[Tensor, int] | None:
    """For a part of a captured sparse matrix: that matrix, and the position among its `parts`."""
    return real_dict(tensor).get(_PART_OF)


class SparseTracer(Tensor):
    """Stands for a sparse matrix that is built in a trace, or passed to `jit`. To torch's C++ it is dense."""

    matrix: Matrix

    @staticmethod
    def over(matrix: Matrix) -> SparseTracer:
        with torch_internals.without_torch_function():
            dtype, device = matrix.values.dtype, matrix.values.device
        tracer = torch_internals.make_wrapper(SparseTracer, matrix.shape, (0, 0), 0, dtype, device, False)
        tracer.matrix = matrix
        return tracer

    __class__ = property(lambda self: Tensor)
    layout = property(lambda self: self.matrix.layout)
    is_sparse = property(lambda self: self.matrix.layout is torch.sparse_coo)
    is_sparse_csr = property(lambda self: self.matrix.layout is torch.sparse_csr)
    requires_grad = property(lambda self: self.matrix.values.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Tracer({self.matrix.layout}, size={self.matrix.shape})"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """One that the function has stored outlives its trace. Its parts are real by then."""
        if state.trace is None:
            args, kwargs = optree.tree_map(_as_real, (tuple(args), kwargs or {}))  # type: ignore[arg-type, assignment]
        with torch_internals.without_subclass_functions():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise refusal(f"in {op}")


def _as_real(value: Any) -> Any:
    return value.matrix.assembled() if type(value) is SparseTracer else value
