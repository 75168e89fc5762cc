"""The ATen operators that make or take a sparse matrix. Any other is refused."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir import Atom, Number, TypeRuleError
from functrace.ir.origin import located
from functrace.ir.strides import contiguous_strides
from functrace.ir.types import NUMERIC, require
from functrace.primitives.sparse import TRANSPOSED_LAYOUT, linked_sparse_matmul, sparse_matmul
from functrace.torch_internals import Op
from functrace.tracing.aliasing.steps import Detach
from functrace.tracing.devices import full_device
from functrace.tracing.floats import concrete
from functrace.tracing.lowerings.operands import cast_like, widened
from functrace.tracing.sparse.matrices import LAYOUTS, Matrix, SparseTracer, is_sparse, matrix_of, refusal
from functrace.tracing.trace import Trace
from functrace.tracing.tracer import type_of

_TRANSPOSED = {torch.sparse_csr: torch.sparse_csc, torch.sparse_csc: torch.sparse_csr}


def _times(trace: Trace, matrix: Matrix, x: Atom, is_transposed: bool, is_masked: bool) -> Atom:
    """With `is_masked`, the matrix gets a gradient at its entries alone."""
    layout, indices = LAYOUTS[matrix.layout], list(map(trace.read, matrix.indices))
    if layout == "coo":
        indices = [p.reshape(p.slice(indices[0], 0, i, 1), indices[0].shape[1:]) for i in range(2)]
    if (matrix.is_flipped or layout == "csc") != is_transposed:
        indices.reverse()
    height, width = matrix.shape[::-1] if is_transposed else matrix.shape
    values = trace.read(matrix.values)
    require(
        width == x.shape[0],
        "a sparse matrix of shape {} cannot meet a length of {}",
        matrix.shape,
        x.shape[0],
    )
    require(values.type[1:] == x.type[1:], "cannot multiply the sparse values {} and {}", values.type, x.type)
    params = {"height": height, "layout": TRANSPOSED_LAYOUT[layout] if is_transposed else layout}
    if is_masked or matrix.link is None:
        return sparse_matmul(values, *indices, x, **params)
    link = p.transposed(trace.read(matrix.link)) if is_transposed else trace.read(matrix.link)
    return linked_sparse_matmul(p.stop_gradient(values), *indices, x, link, **params)


def _product(trace: Trace, a: Tensor, b: Tensor, is_masked: bool = False) -> Atom:
    if is_sparse(a) and is_sparse(b):
        raise refusal("as the other factor of a sparse matrix")
    x, matrix = trace.read(b if is_sparse(a) else a), matrix_of(trace, a if is_sparse(a) else b)
    require(x.ndim, "both factors of a product need dimensions")
    if is_sparse(a):
        if x.ndim > 2:
            raise refusal("as the left factor of a batch of matrices", "Use functrace.vmap.")
        y = _times(trace, matrix, p.reshape(x, (x.shape[0], math.prod(x.shape[1:]))), False, is_masked)
        return p.reshape(y, (y.shape[0], *x.shape[1:]))
    columns = p.transposed(p.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])))
    y = _times(trace, matrix, columns, True, is_masked)
    return p.reshape(p.transposed(y), (*x.shape[:-1], y.shape[0]))


def _require_ranks(ranks: tuple[int, ...], *factors: Tensor) -> None:
    require(tuple(x.ndim for x in factors) == ranks, "expected factors with {} dimensions", ranks)


def _matmul(
    trace: Trace, a: Tensor, b: Tensor, ranks: tuple[int, ...] = (), is_masked: bool = False
) -> Tensor:
    if ranks:
        _require_ranks(ranks, a, b)
    y, strides = _product(trace, a, b, is_masked), None
    if is_sparse(b) and (b.is_sparse or is_masked):  # torch takes the product of the transposes
        *others, last = contiguous_strides(y.shape[-1:] + y.shape[:-1])[::-1]
        strides = (*others[::-1], last)
    return trace.wrap(y, strides, a.requires_grad or b.requires_grad)


def _addmm(
    trace: Trace,
    addend: Tensor,
    a: Tensor,
    b: Tensor,
    beta: Number = 1,
    alpha: Number = 1,
    ranks: tuple[int, ...] = (2, 2),
    is_masked: bool = False,
) -> Tensor:
    if is_sparse(addend):
        raise refusal("as the term that is added to a product")
    _require_ranks(ranks, a, b)
    is_missing = b.is_sparse or (a.is_sparse and b.ndim == 1)
    require(not is_missing, "torch cannot add to a COO matrix's product with a vector, or one from the left")
    y, term = _product(trace, a, b, is_masked), trace.read(addend)
    require(term.dtype == y.dtype, "cannot add {} to {}", term.type, y.type)
    total, term = widened(y), widened(p.broadcast_to(term, y.shape))
    total = total if alpha == 1 else total * cast_like(alpha, total)
    if beta != 0:
        total += term if beta == 1 else term * cast_like(beta, term)
    return trace.wrap(p.convert(total, y.dtype), None, any(x.requires_grad for x in (addend, a, b)))


def _linear(trace: Trace, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    _require_ranks((2,), weight)
    if is_sparse(weight):
        columns: Tensor = _transposed(trace, weight)
    else:
        columns = trace.wrap(p.transposed(trace.read(weight)), None, weight.requires_grad)
    return _matmul(trace, x, columns) if bias is None else _addmm(trace, bias, x, columns, ranks=(x.ndim, 2))


def _copied(trace: Trace, matrix: Matrix, change: Callable[[Atom], Atom] = lambda x: x) -> Matrix:
    """With parts that later writes do not reach. `change` applies to all of them."""

    def copy(x: Tensor) -> Tensor:
        return trace.wrap(change(trace.read(x)), None, x.requires_grad)

    link = None if matrix.link is None else copy(matrix.link)
    return matrix._replace(values=copy(matrix.values), indices=tuple(map(copy, matrix.indices)), link=link)


def _view(trace: Trace, x: Tensor, *steps: Detach) -> Tensor:
    return trace.view(x, trace.alias(x).layout, *steps)


def _transposed(trace: Trace, tensor: Tensor) -> SparseTracer:
    """A copy of a COO tensor, and a view of a compressed one."""
    matrix = matrix_of(trace, tensor)
    if matrix.layout is torch.sparse_coo:
        matrix = _copied(trace, matrix)._replace(is_flipped=not matrix.is_flipped, is_coalesced=False)
    else:
        matrix = matrix._replace(layout=_TRANSPOSED[matrix.layout], values=_view(trace, matrix.values))
    link = None if matrix.link is None else trace.wrap(p.transposed(trace.read(matrix.link)), None, True)
    return SparseTracer.over(matrix._replace(shape=matrix.shape[::-1], link=link))


def _transpose(trace: Trace, tensor: Tensor, first: int, second: int) -> Tensor:
    if not (-2 <= first < 2 and -2 <= second < 2):
        raise IndexError(located(f"Dimension out of range: a matrix has no dimensions {first} and {second}."))
    return tensor if first % 2 == second % 2 else _transposed(trace, tensor)


def _coalesce(trace: Trace, tensor: Tensor) -> Tensor:
    """Products need no merging, and how many entries it leaves depends on the data."""
    matrix = matrix_of(trace, tensor)
    require(matrix.layout is torch.sparse_coo, "coalesce expected sparse coordinate tensor layout")
    if matrix.is_coalesced:
        return tensor
    return SparseTracer.over(_copied(trace, matrix)._replace(is_coalesced=True, has_own_entries=False))


def _detach(trace: Trace, tensor: Tensor) -> Tensor:
    matrix = matrix_of(trace, tensor)
    return SparseTracer.over(matrix._replace(values=_view(trace, matrix.values, Detach()), link=None))


def _to_copy(trace: Trace, tensor: Tensor, **options: Any) -> Tensor:
    matrix = matrix_of(trace, tensor)
    if options.get("layout") not in (None, torch.strided, matrix.layout):
        raise refusal("in a change of layout")
    dtype, device = options.get("dtype") or tensor.dtype, full_device(options.get("device") or tensor.device)
    moved = _copied(trace, matrix, lambda x: p.to_device(x, device))
    values, link = (
        x if x is None else trace.wrap(p.convert(trace.read(x), dtype), None, x.requires_grad)
        for x in (moved.values, moved.link)
    )
    return SparseTracer.over(moved._replace(values=values, link=link))  # type: ignore[arg-type]


def _accessor(
    get: Callable[[Trace, Matrix], Any], layout: torch.layout | None = None, needs_coalesced: bool = False
) -> Callable[[Trace, Tensor], Any]:
    def access(trace: Trace, tensor: Tensor) -> Any:
        matrix = matrix_of(trace, tensor)
        require(layout in (None, matrix.layout), "expected the layout {} but got {}", layout, matrix.layout)
        require(
            matrix.is_coalesced or not needs_coalesced, "the tensor is uncoalesced: call .coalesce() first"
        )
        if not matrix.has_own_entries:
            raise refusal(
                "where it would have to merge a matrix's entries", "Coalesce it outside the function."
            )
        return get(trace, matrix)

    return access


def _indices(trace: Trace, matrix: Matrix, position: int = 0) -> Tensor:
    indices = matrix.indices[position]
    return trace.wrap(p.flip(trace.read(indices), (0,))) if matrix.is_flipped else _view(trace, indices)


def _built(
    trace: Trace, layout: Any, indices: Sequence[Tensor], values: Tensor, size: Any, is_coalesced: bool = True
) -> Tensor:
    """Without a size, the indices are read."""
    entries, types = type_of(values), list(map(type_of, indices))
    if layout not in LAYOUTS or entries.ndim != 1 or (size is not None and len(size) != 2):
        raise refusal(f"beyond two sparse dimensions, not a {layout} one with the values {entries}")
    require(entries.dtype in NUMERIC, "cannot multiply with the sparse values {}", entries)
    listed = (2, *entries.shape) if layout is torch.sparse_coo else entries.shape
    fits = types[-1].shape == listed and (layout is torch.sparse_coo or types[0].ndim == 1)
    require(fits, "the indices {} do not fit a matrix with the values {}", types[-1], entries)
    if size is None:
        last = trace.read(indices[-1])
        rows = p.split(last, 0, [1, 1]) if layout is torch.sparse_coo else [last]
        size = [trace.item(p.max(x, range(x.ndim))) + 1 if x.type.numel else 0 for x in rows]
        if layout is not torch.sparse_coo:
            size.insert(layout is torch.sparse_csc, types[0].shape[0] - 1)
    return SparseTracer.over(Matrix(layout, tuple(size), values, tuple(indices), None, is_coalesced))


def _coo_tensor(trace: Trace, indices: Tensor, values: Tensor, size: Any = None, **options: Any) -> Tensor:
    is_coalesced = options.get("is_coalesced")
    is_coalesced = bool(values.numel() < 2) if is_coalesced is None else is_coalesced
    return _built(trace, torch.sparse_coo, [indices], values, size, is_coalesced)


def _compressed_tensor(
    trace: Trace, compressed: Tensor, plain: Tensor, values: Tensor, size: Any = None, **options: Any
) -> Tensor:
    return _built(trace, options.get("layout"), [compressed, plain], values, size)


_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "aten::sparse_coo_tensor.indices": _coo_tensor,
    "aten::sparse_coo_tensor.indices_size": _coo_tensor,
    "aten::sparse_compressed_tensor.comp_plain_value": _compressed_tensor,
    "aten::sparse_compressed_tensor.comp_plain_value_size": _compressed_tensor,
}
_plain_indices = functools.partial(_indices, position=1)
_OPERATORS: dict[str, Callable[..., Any]] = {
    "aten::matmul": _matmul,
    "aten::mm": functools.partial(_matmul, ranks=(2, 2)),
    "aten::mv": functools.partial(_matmul, ranks=(2, 1)),
    "aten::_sparse_mm": functools.partial(_matmul, ranks=(2, 2), is_masked=True),
    "aten::addmm": _addmm,
    "aten::addmv": functools.partial(_addmm, ranks=(2, 1)),
    "aten::_sparse_addmm": functools.partial(_addmm, is_masked=True),
    "aten::linear": _linear,
    **dict.fromkeys(("aten::t", "aten::mT", "aten::numpy_T"), _transposed),
    "aten::transpose.int": _transpose,
    "aten::coalesce": _coalesce,
    "aten::detach": _detach,
    "aten::_to_copy": _to_copy,
    "aten::values": _accessor(lambda trace, x: _view(trace, x.values), needs_coalesced=True),
    "aten::indices": _accessor(_indices, torch.sparse_coo, needs_coalesced=True),
    "aten::_values": _accessor(lambda trace, x: _view(trace, x.values, Detach()), torch.sparse_coo),
    "aten::_indices": _accessor(_indices, torch.sparse_coo),
    "aten::crow_indices": _accessor(_indices, torch.sparse_csr),
    "aten::col_indices": _accessor(_plain_indices, torch.sparse_csr),
    "aten::ccol_indices": _accessor(_indices, torch.sparse_csc),
    "aten::row_indices": _accessor(_plain_indices, torch.sparse_csc),
    "aten::_nnz": _accessor(lambda trace, x: int(trace.alias(x.values).layout.shape[0])),
    "aten::is_coalesced": lambda trace, x: matrix_of(trace, x).is_coalesced,
    "aten::sparse_dim": lambda trace, x: len(matrix_of(trace, x).shape),
    "aten::dense_dim": lambda trace, x: len(matrix_of(trace, x).shape) - 2,
}


def _convert(op: Op, trace: Trace, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The overloads of `to`."""
    options = dict(zip(torch_internals.signature_of(op).arguments[1:], args, strict=False)) | kwargs
    if (other := options.get("other")) is not None:
        options |= {"dtype": other.dtype, "device": other.device}
    wanted = options.get("dtype") or tensor.dtype, full_device(options.get("device") or tensor.device)
    is_same = wanted == (tensor.dtype, tensor.device) and options.get("layout") in (None, tensor.layout)
    return tensor if is_same and not options.get("copy") else _to_copy(trace, tensor, **options)


def involves_sparse(op: Op, args: Sequence[Any]) -> bool:
    return any(map(is_sparse, args)) or op.name() in _CONSTRUCTORS


def lower_sparse(trace: Trace, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = op.name()
    rule = _CONSTRUCTORS.get(name) or _OPERATORS.get(name)
    if name.startswith("aten::to.") and is_sparse(args[0]):
        rule = functools.partial(_convert, op)
    if rule is None:
        raise refusal(f"in {name.removeprefix('aten::')}")
    try:
        return rule(trace, *args, **{key: concrete(value) for key, value in kwargs.items()})
    except TypeRuleError as error:
        raise RuntimeError(located(f"{name.removeprefix('aten::')}: {error}")) from None
