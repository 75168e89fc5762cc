"""`pure_callback`: a Python function of NumPy arrays, as an opaque operator."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch

from functrace import primitives as p
from functrace.errors import DifferentiationError, StructureError, UnsupportedError
from functrace.ir import CPU, Effect, Location, Shape, TensorType, sizes, symbols
from functrace.ir.origin import located, user_location
from functrace.ir.promotion import can_cast
from functrace.ir.strides import contiguous_strides
from functrace.ir.substitution import simplified
from functrace.ir.types import ALL, DTYPE_NAMES, INEXACT
from functrace.runtime.operands import needs_grad_fn, resolved
from functrace.staging import pytrees
from functrace.staging.wrappers import Function, name_of
from functrace.state.deferred import Deferred
from functrace.state.places import ATOMS
from functrace.tracing.trace import Trace, state
from functrace.tracing.tracer import type_of
from functrace.transforms.flags import Flags, merged, reject, select
from functrace.transforms.opaque import StridedType, opaque

Arrays = Sequence[np.ndarray]
VMAP_METHODS = ("sequential", "sequential_unrolled", "expand_dims", "broadcast_all")
_NUMPY_DTYPES = {x: np.dtype(str(x).removeprefix("torch.")) for x in ALL - {torch.bfloat16, torch.complex32}}
_TORCH_DTYPES = {numpy: dtype for dtype, numpy in _NUMPY_DTYPES.items()}
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_NO_DERIVATIVE = (
    "it runs in Python. A custom_jvp or a custom_vjp can supply one for arguments, "
    "but not for what the callback closes over."
)


@dataclass(frozen=True)
class _Signature:
    """How flat arrays become the callback's arguments, and its result flat arrays again."""

    name: str
    arguments: pytrees.Tree
    are_tensors: Flags
    result: pytrees.Tree
    location: Location | None

    def call(self, root: Sequence[Any], arrays: Arrays, results: Arrays) -> None:
        """Fill `results`. `root` is the callback and its other arguments. It shares no memory with the program."""
        callback, *others = root
        copies = [x.copy() for x in arrays]
        args, kwargs = self.arguments.unflatten(
            merged(copies, others, self.are_tensors) if others else copies
        )
        returned = callback(*args, **kwargs)
        leaves = [returned] if self.result.is_leaf() else self._leaves(returned)
        for position, (leaf, result) in enumerate(zip(leaves, results, strict=True)):
            fits = type(leaf) is np.ndarray and leaf.shape == result.shape and leaf.dtype == result.dtype
            result[...] = leaf if fits else self._checked(leaf, result, position)

    def _leaves(self, returned: Any) -> list[Any]:
        if self.result.type in (tuple, list) and isinstance(returned, tuple | list):
            returned = self.result.type(returned)  # NumPy and SciPy return named tuples
        try:
            return self.result.flatten_up_to(returned)
        except ValueError:
            self._refuse(f"returned {pytrees.flatten(returned)[1]}, but result_shape_dtypes is {self.result}")

    def _checked(self, leaf: Any, result: np.ndarray, position: int) -> Any:
        wanted = TensorType(result.shape, _TORCH_DTYPES[result.dtype])
        if type(leaf) in _NUMBER_DTYPES:
            fits, found = (
                can_cast(_NUMBER_DTYPES[type(leaf)], wanted.dtype),
                f"a Python {type(leaf).__name__}",
            )
            if fits and not wanted.shape:
                return leaf
        elif isinstance(leaf, torch.Tensor):
            if (leaf.shape, leaf.dtype) == wanted[:2]:
                return leaf.numpy(force=True)
            found = str(TensorType(tuple(leaf.shape), leaf.dtype))
        elif hasattr(leaf, "__array__") and not isinstance(leaf, np.ma.MaskedArray):
            array = np.asarray(leaf)
            dtype = _TORCH_DTYPES.get(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
            if (array.shape, dtype) == wanted[:2]:
                return array
            found = str(TensorType(array.shape, dtype or array.dtype))  # type: ignore[arg-type]
        else:
            found = "None" if leaf is None else f"a {type(leaf).__name__}"
        path = pytrees.leaf_paths(self.result, "result")[position]
        self._refuse(f"returned {found} for {path}, which must be {wanted}")

    def _refuse(self, problem: str) -> NoReturn:
        advice = (
            "Convert the result in the callback, as with .astype(x.dtype), or correct result_shape_dtypes."
        )
        raise StructureError(located(f"The callback {self.name} {problem}.", self.location, advice)) from None


def _strided(types: Sequence[TensorType]) -> list[StridedType]:
    return [StridedType(type, contiguous_strides(type.shape)) for type in types]


@dataclass(frozen=True)
class _Code:
    """Equal only to code that is sure to do the same, so that a transform outside jit can reuse its program."""

    key: Hashable
    bound: Callable[[Sequence[torch.Tensor]], Any] = field(compare=False)


@dataclass(frozen=True)
class _Callback(sizes.HoldsSizes):
    """Its operands are the tensors among the arguments, then those that the callback closes over."""

    code: _Code
    signature: _Signature
    vmap_method: str
    operand_types: tuple[TensorType, ...]
    result_types: tuple[TensorType, ...]  # of one example
    batch: Shape = ()  # a size for each vmap, the outermost first
    mapped: tuple[Flags, ...] = ()  # for each vmap, the operands that have its dimension

    # It may raise, so it runs just where eager would run it, and never on the leftovers of a masked batch.
    effects = frozenset({Effect.CHECK})
    needs_host = "it calls a pure_callback in Python"

    @property
    def operands(self) -> list[StridedType]:
        return _strided(self.operand_types)

    @property
    def results(self) -> list[StridedType]:
        return _strided(self._batched_results)

    @cached_property
    def _argument_count(self) -> int:
        return sum(self.signature.are_tensors)

    @cached_property
    def _batched_results(self) -> list[TensorType]:
        return [type.with_shape((*self.batch, *type.shape)) for type in self.result_types]

    def batched(self, size: int, mapped: Flags) -> _Callback:
        pairs = zip(self.operand_types, mapped, strict=True)
        types = tuple(x.with_shape((size, *x.shape)) if flag else x for x, flag in pairs)
        return replace(self, operand_types=types, batch=(size, *self.batch), mapped=(mapped, *self.mapped))

    def differentiable(self, active: Flags) -> Flags:
        """So that it is an error only to need the derivative."""
        return tuple(type.dtype in INEXACT for type in self.result_types)

    def formula(self, active: Flags, present: Flags) -> NoReturn:
        raise DifferentiationError(_NO_DERIVATIVE)

    def run(self, *operands: torch.Tensor) -> list[torch.Tensor]:
        if (
            state.trace is not None
        ):  # for a value that is read. The callback's own torch code is no part of it.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self._run_in, symbols.state.binding, operands).result()
        arrays = [x.numpy(force=True) for x in operands[: self._argument_count]]
        results = [np.empty(shape, _NUMPY_DTYPES[dtype]) for shape, dtype, _ in self._batched_results]
        with torch.set_grad_enabled(False):
            (self._fill_batch if self.batch else self._fill)(results, arrays, operands[len(arrays) :])
        pairs = zip(map(torch.from_numpy, results), self.result_types, strict=True)
        return [x if type.device == CPU else x.to(type.device) for x, type in pairs]

    def _run_in(self, binding: Any, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with sizes.bound(binding):
            return self.run(*operands)

    def _fill(self, results: Arrays, arrays: Arrays, closure: Sequence[torch.Tensor]) -> None:
        with self.code.bound(closure) as root:
            self.signature.call(root, arrays, results)

    def _fill_batch(self, results: Arrays, arrays: Arrays, closure: Sequence[torch.Tensor]) -> None:
        def expanded(x: Any, position: int) -> Any:
            """With a dimension of size 1 for each vmap that it takes no part in."""
            return x[(*(slice(None) if flags[position] else None for flags in self.mapped), ...)]

        count, depth = len(arrays), len(self.batch)
        arrays = list(map(expanded, arrays, range(count)))
        # What it closes over has no place for a batch dimension.
        is_closure_mapped = any(any(flags[count:]) for flags in self.mapped)
        if self.vmap_method != "expand_dims" or is_closure_mapped:
            arrays = [np.broadcast_to(x, (*self.batch, *x.shape[depth:])) for x in arrays]
        indices = ((*index, ...) for index in np.ndindex(self.batch))
        if is_closure_mapped:
            closure = [expanded(x, position) for position, x in enumerate(closure, count)]
            closure = [x.expand(*self.batch, *x.shape[depth:]) for x in closure]
            for i in indices:
                self._fill([y[i] for y in results], [x[i] for x in arrays], [x[i] for x in closure])
        elif self.vmap_method.startswith("sequential"):
            with self.code.bound(closure) as root:
                for i in indices:
                    self.signature.call(root, [x[i] for x in arrays], [y[i] for y in results])
        else:
            self._fill(results, arrays, closure)

    def __str__(self) -> str:
        return f"pure_callback({self.signature.name})"


class _WithoutDerivative(torch.autograd.Function):
    """A call outside any trace, whose results must not pass for constants."""

    @staticmethod
    def forward(ctx: Any, op: _Callback, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.name, ctx.location = str(op), op.signature.location
        return tuple(op.run(*operands))

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        advice = "Give it one with functrace.custom_jvp or functrace.custom_vjp, or detach its arguments."
        raise DifferentiationError(located(f"{ctx.name} has no derivative.", ctx.location, advice))


def _result_type(leaf: Any, position: int, tree: pytrees.Tree) -> TensorType:
    if isinstance(leaf, torch.Tensor):
        return type_of(leaf)
    try:
        shape, dtype = tuple(leaf.shape), leaf.dtype
        dtype = dtype if isinstance(dtype, torch.dtype) else _TORCH_DTYPES[np.dtype(dtype)]
        device = (
            torch.empty(0, device=leaf.device).device
            if type(leaf) is TensorType and leaf.device != CPU
            else CPU
        )
        is_valid = all(isinstance(size, int | np.integer | torch.SymInt) and size >= 0 for size in shape)
    except (AttributeError, KeyError, TypeError):
        is_valid = False
    if not is_valid:
        path = pytrees.leaf_paths(tree, "result_shape_dtypes")[position]
        advice = "Give a functrace.TensorType(shape, dtype), or a tensor that is like the result."
        raise StructureError(located(f"{path} is {leaf!r}, which is no shape and dtype.", advice=advice))
    return TensorType(tuple(int(x) if isinstance(x, np.integer) else x for x in shape), dtype, device)


def _key(root: Sequence[Any], deferred: Deferred) -> Hashable:
    callback, *others = root
    if deferred.has_state or not ATOMS.issuperset(map(type, others)):
        return deferred
    is_bare = type(callback) is types.FunctionType and not (callback.__defaults__ or callback.__kwdefaults__)
    # The program keeps the callback, and so those ids taken.
    function = (id(callback.__code__), id(callback.__globals__)) if is_bare else id(callback)
    return function, *map(repr, others)


def _emit(
    trace: Trace, op: _Callback, root: Sequence[Any], tensors: list[torch.Tensor]
) -> list[torch.Tensor]:
    trace.mark()
    deferred = Deferred(root, trace)
    tensors, deferred.traced = tensors + deferred.traced, []
    # As in eager, no gradient reaches a real tensor through Python code that refers to it.
    operands = [*map(trace.read, tensors), *(p.stop_gradient(trace.read(x)) for x in deferred.untraced)]
    types = simplified(tuple(x.type for x in operands))
    code = _Code(_key(root, deferred), deferred.bound if deferred.has_state else op.code.bound)
    op = replace(op, code=code, operand_types=types, result_types=simplified(op.result_types))
    requires_grad = any(x.requires_grad for x in tensors)
    return [trace.wrap(y, None, requires_grad and y.dtype in INEXACT) for y in opaque.many(*operands, op=op)]


def call_pure_callback(
    callback: Function, result: Any, args: Sequence[Any], kwargs: dict[str, Any], vmap_method: str | None
) -> Any:
    if not callable(callback):
        raise TypeError(located(f"pure_callback takes a function first, not {type(callback).__name__}."))
    if vmap_method not in (None, *VMAP_METHODS):
        raise ValueError(located(f"vmap_method is {vmap_method!r}: choose among {', '.join(VMAP_METHODS)}."))
    models, result_tree = pytrees.flatten_to_types(result)
    types = tuple(_result_type(leaf, position, result_tree) for position, leaf in enumerate(models))
    leaves, tree = pytrees.flatten_arguments((args, kwargs))
    flags = tuple(isinstance(leaf, torch.Tensor) for leaf in leaves)
    tensors, root = select(leaves, flags), (callback, *reject(leaves, flags))
    for dtype in {x.dtype for x in (*tensors, *types)}.difference(_NUMPY_DTYPES):
        message = f"pure_callback cannot pass {DTYPE_NAMES.get(dtype, dtype)} values to NumPy, or back."
        raise UnsupportedError(located(message, advice="Convert them outside it, as with .float()."))
    signature = _Signature(name_of(callback), tree, flags, result_tree, user_location())
    code = _Code(None, lambda _: contextlib.nullcontext(root))
    op = _Callback(code, signature, vmap_method or "sequential", (), types)
    if state.trace is not None:
        return result_tree.unflatten(_emit(state.trace, op, root, tensors))
    tensors = resolved(tensors)
    return result_tree.unflatten(
        _WithoutDerivative.apply(op, *tensors) if needs_grad_fn(tensors) else op.run(*tensors)
    )
