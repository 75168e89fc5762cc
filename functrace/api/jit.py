"""`jit`: skipping the trace when a call is like an earlier one."""

from __future__ import annotations

import functools
import inspect
import threading
import types
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from functrace import backends
from functrace.api import execution, pytrees
from functrace.api.modules import jit_module
from functrace.api.references import References
from functrace.api.staging import Function, Staged, lift, name_of, stage, wraps
from functrace.ir import Atom
from functrace.ir.evaluate import scalar_tensor
from functrace.ir.random_state import RandomState, generators_of
from functrace.tracing import torch_internals
from functrace.tracing.floats import FloatTracer
from functrace.tracing.overlap import footprint
from functrace.tracing.trace import Trace, check_supported, is_scalar_operand, state

_MAX_KEYS = 64
# Traces kept for one key, which differ in the values that they read.
_MAX_VARIANTS = 8


class _Identity:
    """A key for a static value that cannot be hashed, or whose equality says too little."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _static_key(value: Any) -> Any:
    if isinstance(value, float | complex | np.generic):
        return type(value), repr(value)
    if isinstance(value, torch.Tensor) or not isinstance(value, Hashable):
        return _Identity(value)
    return type(value), value


def _metadata(tensor: torch.Tensor) -> Hashable:
    try:
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad, tensor.layout
    except RuntimeError:
        check_supported(tensor)
        raise


def _ambient_state() -> Hashable:
    autocast = torch_internals.autocast_enabled() and tuple(
        (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")
    )
    return torch.is_grad_enabled(), torch.get_default_dtype(), autocast, torch_internals.default_device()


def _sharing(staged: Staged, operands: Sequence[torch.Tensor]) -> list[tuple[int, int, int]]:
    """Which operands share memory with a written one, and at what distance."""
    places = [footprint(operand) for operand in operands]
    spaces: dict[Hashable, list[int]] = {}
    for index, place in enumerate(places):
        spaces.setdefault(place.space, []).append(index)
    return [
        (written, other, places[other].start - places[written].start)
        for written, _ in staged.writes
        for other in spaces[places[written].space]
        if other != written and places[written].meets(places[other])
    ]


class _Variant:
    """One trace, with all that must still hold for it to stand for another call."""

    def __init__(self, staged: Staged, arguments: Sequence[torch.Tensor], roots: Iterable[Any]) -> None:
        self.staged = staged
        self.references = References(roots)
        pinned = {var for guard in staged.guards for equation in guard.equations for var in equation.outputs}
        self._pinned = [var for var in staged.program.inputs if var in pinned]
        self._captured = staged.captured[: len(staged.captured) - len(self._pinned)]
        self._watched = [(x, _metadata(x)) for x in self._captured if not is_scalar_operand(x)]
        self._generators = generators_of(equation for guard in staged.guards for equation in guard.equations)
        self._sharing = staged.writes and _sharing(staged, [*arguments, *self._captured])

    def is_current(self) -> bool:
        return self.references.unchanged() and all(_metadata(x) == then for x, then in self._watched)

    def operands_for(self, arguments: list[torch.Tensor]) -> list[torch.Tensor] | None:
        """The program's operands for this call, or None, with nothing changed, if a guard fails."""
        staged = self.staged
        operands = arguments + self._captured
        if staged.writes and _sharing(staged, operands) != self._sharing:
            return None
        if not staged.guards:
            return operands
        values: dict[Atom, torch.Tensor] = dict(
            zip(staged.program.inputs, execution.resolved(operands), strict=False)
        )
        before = RandomState(self._generators)
        with torch.no_grad(), torch_internals.without_autocast():
            if all(guard.holds(values) for guard in staged.guards):
                return operands + [values[var] for var in self._pinned]
        before.restore()
        return None

    def run(self, operands: list[torch.Tensor], backend: str) -> Any:
        return self.staged.results(operands, execution.call_staged(self.staged, operands, backend=backend))


class Jitted:
    """A function whose traces are cached. See `jit`."""

    def __init__(
        self, f: Function, backend: str, static_argnums: Iterable[int], static_argnames: Iterable[str]
    ) -> None:
        wraps(f)(self)
        self.backend = backends.validated(backend)
        self._function = f
        self._static_positions, self._static_names = _static_parameters(f, static_argnums, static_argnames)
        self._variants: dict[Hashable, list[_Variant]] = {}
        self._generation = execution.Generation.current
        self._lock = threading.Lock()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if state.trace is not None:
            return self._function(*args, **kwargs)
        leaves, tree = pytrees.flatten_arguments((args, kwargs))
        static = (
            self._static_leaves(args, kwargs, tree) if self._static_positions or self._static_names else ()
        )
        backend = backends.requested(self.backend, backends.KERNELS)
        key: list[Hashable] = [tree, backend, _ambient_state()]
        arguments = []
        for position, leaf in enumerate(leaves):
            if position in static:
                key.append(_static_key(leaf))
            elif isinstance(leaf, torch.Tensor):
                key.append(_metadata(leaf))
                arguments.append(leaf)
            elif isinstance(leaf, float | np.floating):
                key.append(float)
                arguments.append(scalar_tensor(float(leaf), torch.float64))
            else:
                key.append(_static_key(leaf))
        variants = self._variants_for(tuple(key))
        for variant in tuple(variants):
            if not variant.is_current():
                variants[:] = [other for other in variants if other is not variant]
            elif (operands := variant.operands_for(arguments)) is not None:
                return variant.run(operands, backend)
        earlier = [other.references for group in list(self._variants.values()) for other in group]
        intact = [references for references in earlier if references.unchanged()]
        staged = self._stage(leaves, tree, static, arguments)
        for references in intact:
            references.accept_changes()  # they are the function's own, such as a line appended to a log
        roots = [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor)]
        variant = _Variant(staged, arguments, [self._function, *roots])
        variants[:] = [variant, *variants[: _MAX_VARIANTS - 1]]
        return variant.run(arguments + staged.captured, backend)

    def _variants_for(self, key: Hashable) -> list[_Variant]:
        if self._generation != execution.Generation.current:
            self._variants, self._generation = {}, execution.Generation.current
        variants = self._variants.get(key)
        if variants is None:
            with self._lock:
                if len(self._variants) >= _MAX_KEYS:
                    del self._variants[next(iter(self._variants))]
                variants = self._variants.setdefault(key, [])
        return variants

    def _static_leaves(self, args: Sequence[Any], kwargs: dict[str, Any], tree: pytrees.Tree) -> set[int]:
        flags = [
            i in self._static_positions or i - len(args) in self._static_positions for i in range(len(args))
        ]
        flags += [name in self._static_names for name in kwargs]
        subtrees = [*tree.child(0).children(), *tree.child(1).children()]
        per_leaf = [
            flag for flag, subtree in zip(flags, subtrees, strict=True) for _ in range(subtree.num_leaves)
        ]
        return {position for position, flag in enumerate(per_leaf) if flag}

    def _stage(
        self, leaves: list[Any], tree: pytrees.Tree, static: Any, arguments: list[torch.Tensor]
    ) -> Staged:
        tensors = iter(arguments)

        def stand_in(trace: Trace, position: int, leaf: Any) -> Any:
            if position in static:
                return leaf
            if isinstance(leaf, float | np.floating):
                trace.has_floats = True
                return FloatTracer(trace.argument(next(tensors)))
            return lift(trace, next(tensors) if isinstance(leaf, torch.Tensor) else leaf)

        def body(trace: Trace) -> Any:
            args, kwargs = tree.unflatten([stand_in(trace, *item) for item in enumerate(leaves)])
            return self._function(*args, **kwargs)

        return stage(name_of(self._function), body, pass_operands=True)


def _static_parameters(
    f: Function, argnums: Iterable[int], argnames: Iterable[str]
) -> tuple[set[int], set[str]]:
    """A parameter named either way is static however it is passed."""
    positions, names = set(argnums), set(argnames)
    if positions or names:
        try:
            parameters = list(inspect.signature(f).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        for position, parameter in enumerate(parameters):
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and (
                position in positions or parameter.name in names
            ):
                positions.add(position)
                names.add(parameter.name)
    return positions, names


def jit(
    f: Function | None = None,
    *,
    backend: str = "auto",
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
) -> Any:
    """`f`, traced and compiled once for each kind of call. Without `f`, a decorator with these options.

    Tensors and Python floats are run-time operands; every other leaf, and everything in the arguments
    named by `static_argnums` and `static_argnames`, is part of the cache key. `backend` is "auto",
    "torch" or "cpu". `donate_argnums` names arguments that the caller will not use again, which permits,
    but does not oblige, the call to reuse their memory.
    """
    if f is None:
        options = {"static_argnums": static_argnums, "static_argnames": static_argnames}
        return functools.partial(jit, backend=backend, donate_argnums=donate_argnums, **options)  # type: ignore[arg-type]
    if isinstance(f, torch.nn.Module):
        return jit_module(
            f,
            jit(
                None,
                backend=backend,
                static_argnums=static_argnums,
                static_argnames=static_argnames,
                donate_argnums=donate_argnums,
            ),
        )
    argnums = [static_argnums] if isinstance(static_argnums, int) else static_argnums
    return Jitted(
        f, backend, argnums, [static_argnames] if isinstance(static_argnames, str) else static_argnames
    )
