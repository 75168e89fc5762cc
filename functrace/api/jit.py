"""`jit`: skipping the trace when a call is like an earlier one."""

from __future__ import annotations

import inspect
import threading
import types
from collections.abc import Collection, Hashable, Iterable
from typing import Any, NamedTuple

import torch

from functrace import backends
from functrace.api import execution, pytrees
from functrace.api.modules import jit_module
from functrace.api.staging import Function, Staged, lift, name_of, stage, wraps
from functrace.api.variants import (
    Shortcut,
    Variant,
    ambient_state,
    float_operand,
    is_float,
    metadata,
    static_key,
)
from functrace.tracing.floats import FloatTracer
from functrace.tracing.trace import Trace, state

_MAX_KEYS = 64
# Traces kept for one key, which differ in the values that they read.
_MAX_VARIANTS = 8


class Options(NamedTuple):
    backend: str
    static_argnums: tuple[int, ...]
    static_argnames: tuple[str, ...]
    donate_argnums: tuple[int, ...]

    def __call__(self, f: Function, /) -> Any:
        return jit_module(f, self.__call__) if isinstance(f, torch.nn.Module) else Jitted(f, self)


class Jitted:
    """A function whose traces are cached. See `jit`."""

    def __init__(self, f: Function, options: Options) -> None:
        wraps(f)(self)
        self.backend = options.backend
        self._function = f
        self._static = _Parameters.of(f, options.static_argnums, options.static_argnames)
        self._donated = _Parameters.of(f, options.donate_argnums, ())
        self._variants: dict[Hashable, list[Variant]] = {}
        self._generation = execution.Generation.current
        self._shortcut: Shortcut | None = None
        self._lock = threading.Lock()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if state.trace is not None:
            return self._function(*args, **kwargs)
        leaves, tree = pytrees.flatten_arguments((args, kwargs))
        backend = backends.requested(self.backend, backends.KERNELS)
        if self._generation != execution.Generation.current:
            self._variants, self._shortcut, self._generation = {}, None, execution.Generation.current
        shortcut = self._shortcut
        if shortcut and (result := shortcut.attempt(tree, leaves, backend)) is not NotImplemented:
            return result
        static = self._static.leaves_in(tree)
        variant, operands = self._look_up(tree, leaves, static, backend)
        result = variant.run(operands, backend)
        if variant.shortcut is None and Shortcut.suits(variant, operands):
            variant.shortcut = Shortcut(variant, tree, leaves, static, operands, backend)
        self._shortcut = variant.shortcut
        return result

    def _look_up(
        self, tree: pytrees.Tree, leaves: list[Any], static: Collection[int], backend: str
    ) -> tuple[Variant, list[torch.Tensor]]:
        """The variant for a call, traced now if there is none, and its operands."""
        key: list[Hashable] = [tree, backend, ambient_state()]
        arguments = []
        for position, leaf in enumerate(leaves):
            if position in static:
                key.append(static_key(leaf))
            elif isinstance(leaf, torch.Tensor):
                key.append(metadata(leaf))
                arguments.append(leaf)
            elif is_float(leaf):
                key.append(float)
                arguments.append(float_operand(leaf))
            else:
                key.append(static_key(leaf))
        variants = self._variants_for(tuple(key))
        for variant in tuple(variants):
            if not variant.is_current():
                variants[:] = [other for other in variants if other is not variant]
            elif (operands := variant.operands_for(arguments)) is not None:
                return variant, operands
        earlier = [other.references for group in list(self._variants.values()) for other in group]
        intact = [references for references in earlier if references.unchanged()]
        staged = self._stage(leaves, tree, static, arguments)
        for references in intact:
            references.accept_changes()  # they are the function's own, such as a line appended to a log
        roots = [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor)]
        given = [
            i
            for i, x in enumerate(leaves)
            if i not in static and (isinstance(x, torch.Tensor) or is_float(x))
        ]
        donated = self._donated.leaves_in(tree)
        variant = Variant(
            staged, arguments, [self._function, *roots], [n for n, i in enumerate(given) if i in donated]
        )
        variants[:] = [variant, *variants[: _MAX_VARIANTS - 1]]
        return variant, arguments + staged.captured

    def _variants_for(self, key: Hashable) -> list[Variant]:
        variants = self._variants.get(key)
        if variants is None:
            with self._lock:
                if len(self._variants) >= _MAX_KEYS:
                    del self._variants[next(iter(self._variants))]
                variants = self._variants.setdefault(key, [])
        return variants

    def _stage(
        self, leaves: list[Any], tree: pytrees.Tree, static: Collection[int], arguments: list[torch.Tensor]
    ) -> Staged:
        tensors = iter(arguments)

        def stand_in(trace: Trace, position: int, leaf: Any) -> Any:
            if position in static:
                return leaf
            if is_float(leaf):
                trace.has_floats = True
                return FloatTracer(trace.argument(next(tensors)))
            return lift(trace, next(tensors) if isinstance(leaf, torch.Tensor) else leaf)

        def body(trace: Trace) -> Any:
            args, kwargs = tree.unflatten([stand_in(trace, *item) for item in enumerate(leaves)])
            return self._function(*args, **kwargs)

        return stage(name_of(self._function), body, pass_operands=True)


class _Parameters(NamedTuple):
    """Some of a function's parameters. One that was named either way counts however it is passed."""

    positions: set[int]
    names: set[str]

    @staticmethod
    def of(f: Function, argnums: Iterable[int], argnames: Iterable[str]) -> _Parameters:
        positions, names = set(argnums), set(argnames)
        try:
            parameters = list(inspect.signature(f).parameters.values()) if positions or names else []
        except (TypeError, ValueError):
            parameters = []
        for position, parameter in enumerate(parameters):
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and (
                position in positions or parameter.name in names
            ):
                positions.add(position)
                names.add(parameter.name)
        return _Parameters(positions, names)

    def leaves_in(self, tree: pytrees.Tree) -> Collection[int]:
        """The positions of their leaves among those of `tree`, the structure of (args, kwargs)."""
        if not self.positions and not self.names:
            return ()
        args, kwargs = tree.children()
        flags = [not self.positions.isdisjoint((i, i - args.num_children)) for i in range(args.num_children)]
        flags += [name in self.names for name in kwargs.entries()]
        subtrees = zip(flags, args.children() + kwargs.children(), strict=True)
        per_leaf = [flag for flag, subtree in subtrees for _ in range(subtree.num_leaves)]
        return {position for position, flag in enumerate(per_leaf) if flag}


def _several(given: Any) -> tuple[Any, ...]:
    return (given,) if isinstance(given, int | str) else tuple(given)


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
    "torch", "cpu" or "cuda". `donate_argnums` names arguments that the caller will not use again: on the
    cpu backend, results then take over their memory.
    """
    options = Options(
        backends.validated(backend), *map(_several, (static_argnums, static_argnames, donate_argnums))
    )
    return options if f is None else options(f)
