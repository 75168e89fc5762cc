"""`jit`: skipping the trace when a call is like an earlier one."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Hashable, Iterable
from typing import Any, NamedTuple

import torch

from functrace import backends
from functrace.api import pytrees
from functrace.api.edits import apply_edits, call_noting_edits
from functrace.api.keys import Key, ambient_state, float_operand, is_float, metadata, static_key
from functrace.api.modules import jit_module
from functrace.api.references import References
from functrace.api.retracing import Cause, Retracing
from functrace.api.shortcut import Shortcut
from functrace.api.staging import Function, Staged, lift, name_of, stage
from functrace.api.tracebacks import hide_library_frames
from functrace.api.variants import Variant, Variants
from functrace.api.wrappers import Wrapper
from functrace.backends import progress
from functrace.tracing import torch_internals
from functrace.tracing.floats import FloatTracer
from functrace.tracing.trace import Trace, state


class Options(NamedTuple):
    backend: str
    static_argnums: tuple[int, ...]
    static_argnames: tuple[str, ...]
    donate_argnums: tuple[int, ...]

    def __call__(self, f: Function, /) -> Any:
        return jit_module(f, self.__call__) if isinstance(f, torch.nn.Module) else Jitted(f, self)


def _key(
    tree: pytrees.Tree, leaves: list[Any], static: Collection[int], backend: str
) -> tuple[Key, list[torch.Tensor]]:
    """Also returns the leaves that are operands, as tensors."""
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
    return tuple(key), arguments


def _settled(before: References, roots: list[Any], others: list[Variant]) -> References | Cause:
    """The guards for a trace that has just ended, or why it is good for this call alone."""
    if source := before.consumed():
        return Cause(f"{source}, which it draws from", "Draw outside it, or with torch.")
    if before.unchanged():
        return before
    after, change = References(roots), before.changed_state()
    if change or after.holds_tracers:
        subject = change or next(before.changes(), "a traced tensor")
        return Cause(f"{subject}, which it assigns", "Return the new value, or update a tensor in place.")
    for variant in others:
        if variant.references.changed_state() is None:
            variant.references.accept_changes()  # such as a line appended to a log
    return after


class Jitted(Wrapper):
    """A function whose traces are cached. See `jit`."""

    def __init__(self, f: Function, options: Options) -> None:
        super().__init__(f, options.__call__)
        self.backend = options.backend
        self._static = _Parameters.of(f, options.static_argnums, options.static_argnames)
        self._donated = _Parameters.of(f, options.donate_argnums, ())
        self._variants = Variants(f)
        self._retracing = Retracing(f)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (
            torch.compiler.is_dynamo_compiling()
            or torch_internals.dynamo_callback()
            or state.trace is not None
            or torch_internals.is_being_recorded()
        ):
            return self.__wrapped__(*args, **kwargs)
        try:  # `user_facing`, without the cost of a call
            leaves, tree = pytrees.flatten_arguments((args, kwargs))
            backend = backends.requested(self.backend, backends.KERNELS)
            variants = self._variants
            shortcut = variants.shortcut
            if shortcut and (result := shortcut.attempt(tree, leaves, backend)) is not NotImplemented:
                return result
            static = self._static.leaves_in(tree)
            key, arguments = _key(tree, leaves, static, backend)
            variant, operands = variants.find(key, arguments) or self._trace(key, leaves, static, arguments)
            result = variant.run(operands, backend)
            if variant.is_kept and variant.shortcut is None and Shortcut.suits(variant, operands):
                variant.shortcut = Shortcut(variant, tree, leaves, static, operands, backend)
            variants.shortcut = variant.shortcut
            return apply_edits(result, args, kwargs)
        except Exception as error:
            hide_library_frames(error)
            raise

    def _trace(
        self, key: Key, leaves: list[Any], static: Collection[int], arguments: list[torch.Tensor]
    ) -> tuple[Variant, list[torch.Tensor]]:
        tree, others = key[0], self._variants.drop_stale()
        causes = [] if self._retracing.has_warned else self._variants.causes(key)
        roots = [self.__wrapped__, *(leaf for leaf in leaves if not isinstance(leaf, torch.Tensor))]
        before = References(roots)
        with progress.tracing(self.__name__):
            staged = self._stage(leaves, tree, static, arguments)
        outcome = _settled(before, roots, others)
        given = [
            i
            for i, x in enumerate(leaves)
            if i not in static and (isinstance(x, torch.Tensor) or is_float(x))
        ]
        donated = self._donated.leaves_in(tree)
        references = before if isinstance(outcome, Cause) else outcome
        variant = Variant(staged, arguments, references, [n for n, i in enumerate(given) if i in donated])
        if isinstance(outcome, Cause):
            causes = [outcome]
        else:
            self._variants.add(key, variant)
        self._retracing.record(causes)
        return variant, arguments + staged.captured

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
            return call_noting_edits(self.__wrapped__, args, kwargs)

        return stage(name_of(self.__wrapped__), body, pass_operands=True)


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
