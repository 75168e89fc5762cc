"""A jitted function: it skips the trace when a call is like an earlier one."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Hashable, Iterable
from typing import Any, NamedTuple

import torch

from functrace import backends, torch_internals
from functrace.backends import progress
from functrace.jitting.cache import Cache, CacheEntry
from functrace.jitting.fast_path import FastPath
from functrace.jitting.guards import StateGuards
from functrace.jitting.keys import Key, ambient_state, float_operand, is_float, metadata, static_key
from functrace.jitting.retracing import Cause, Retracing
from functrace.staging import pytrees
from functrace.staging.attributes import with_attributes
from functrace.staging.mutation import apply_edits, call_noting_edits
from functrace.staging.stage import lift, stage
from functrace.staging.staged import Staged
from functrace.staging.tracebacks import hide_library_frames
from functrace.staging.wrappers import Function, Wrapper, name_of
from functrace.tracing.floats import FloatTracer
from functrace.tracing.subclasses import have_attributes
from functrace.tracing.trace import Trace, state

_STORES = Cause("a tensor that it stores", "Return the new value, or update a tensor in place.")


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


def _settled(before: StateGuards, roots: list[Any], others: list[CacheEntry]) -> StateGuards | Cause:
    """The guards for a trace that has just ended, or why it is good for this call alone."""
    if source := before.consumed():
        return Cause(f"{source}, which it draws from", "Draw outside it, or with torch.")
    if before.unchanged():
        return before
    after, change = StateGuards(roots), before.changed_state()
    if change or after.holds_tracers:
        subject = change or next(before.changes(), "a traced tensor")
        return Cause(f"{subject}, which it assigns", "Return the new value, or update a tensor in place.")
    for entry in others:
        if entry.references.changed_state() is None:
            entry.references.accept_changes()  # such as a line appended to a log
    return after


class Jitted(Wrapper):
    """A function whose traces are cached. See `jit`."""

    def __init__(
        self,
        f: Function,
        transform: Function,
        backend: str,
        static_argnums: Iterable[int],
        static_argnames: Iterable[str],
        donate_argnums: Iterable[int],
    ) -> None:
        super().__init__(f, transform)
        self.backend = backend
        self._static = _Parameters.of(f, static_argnums, static_argnames)
        self._donated = _Parameters.of(f, donate_argnums, ())
        self._cache = Cache(f)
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
            cache = self._cache
            fast_path = cache.fast_path
            if fast_path and (result := fast_path.attempt(tree, leaves, backend)) is not NotImplemented:
                return result
            leaves, tree = with_attributes(leaves, tree)
            static = self._static.leaves_in(tree)
            key, arguments = _key(tree, leaves, static, backend)
            entry, operands = cache.find(key, arguments) or self._trace(key, leaves, static, arguments)
            result = entry.run(operands, backend)
            if (
                entry.is_kept
                and not (entry.fast_path or entry.donated)
                and FastPath.suits(entry.staged, operands)
            ):
                entry.fast_path = FastPath(
                    entry.staged,
                    entry.references,
                    entry.captured,
                    entry.watched,
                    tree,
                    leaves,
                    static,
                    operands,
                    backend,
                )
            cache.fast_path = entry.fast_path
            return apply_edits(result, args, kwargs)
        except Exception as error:
            hide_library_frames(error)
            raise

    def _trace(
        self, key: Key, leaves: list[Any], static: Collection[int], arguments: list[torch.Tensor]
    ) -> tuple[CacheEntry, list[torch.Tensor]]:
        tree, others = key[0], self._cache.drop_stale()
        causes = [] if self._retracing.has_warned else self._cache.causes(key)
        roots = [self.__wrapped__, *(leaf for leaf in leaves if not isinstance(leaf, torch.Tensor))]
        before = StateGuards(roots)
        with progress.tracing(self.__name__):
            staged = self._stage(leaves, tree, static, arguments)
        outcome = _STORES if staged.escaped else _settled(before, roots, others)
        given = [
            i
            for i, x in enumerate(leaves)
            if i not in static and (isinstance(x, torch.Tensor) or is_float(x))
        ]
        donated = () if staged.escaped or have_attributes(arguments) else self._donated.leaves_in(tree)
        references = before if isinstance(outcome, Cause) else outcome
        entry = CacheEntry(staged, arguments, references, [n for n, i in enumerate(given) if i in donated])
        if isinstance(outcome, Cause):
            causes = [outcome]
        else:
            self._cache.add(key, entry)
        self._retracing.record(causes)
        return entry, arguments + staged.captured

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

        return stage(name_of(self.__wrapped__), body, pass_operands=True, runs=True)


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
