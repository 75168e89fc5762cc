"""A jitted function: it skips the trace when a call is like an earlier one."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Hashable, Iterable
from typing import Any, NamedTuple

import torch

from functrace import backends, torch_internals
from functrace.backends import progress
from functrace.ir import CPU, checker
from functrace.ir.random_state import RandomState
from functrace.ir.sizes import bound
from functrace.jitting.cache import Cache, CacheEntry
from functrace.jitting.checking import (
    Snapshot,
    comparable,
    is_checking_guards,
    may_have_read_other_draws,
    missed_change,
)
from functrace.jitting.fallback import Fallback
from functrace.jitting.fast_path import FastPath
from functrace.jitting.keys import Key, ambient_state, float_operand, is_float, metadata, static_key
from functrace.jitting.lookup import Lookup
from functrace.jitting.parameters import Parameters
from functrace.jitting.patterns import History, Numbers, Pattern, split_key
from functrace.jitting.plain_call import call_plainly
from functrace.jitting.recorded_call import RecordedCall
from functrace.jitting.retracing import Retracing, path_of
from functrace.runtime.executables import is_watching_nans
from functrace.staging import pytrees
from functrace.staging.attributes import with_attributes
from functrace.staging.mutation import apply_edits
from functrace.staging.stage import lift, stage
from functrace.staging.tracebacks import hide_library_frames
from functrace.staging.wrappers import Function, Wrapper, name_of
from functrace.state.changes import Cause
from functrace.state.comparison import same_traces
from functrace.state.places import Place
from functrace.tracing.floats import FloatTracer
from functrace.tracing.subclasses import have_attributes
from functrace.tracing.symbolic import Varying, use_symbols
from functrace.tracing.trace import Trace, state

_ESCAPES = Cause("a tensor that it stores", "Return the new value, or update a tensor in place.")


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


class _Varying(NamedTuple):
    outline: Key
    numbers: Numbers
    history: History


class _Call(NamedTuple):
    key: Key
    leaves: list[Any]
    static: Collection[int]
    arguments: list[torch.Tensor]  # the leaves that are operands, as tensors
    varying: _Varying | None = None  # if its sizes are to be symbols


class _Traced(NamedTuple):
    entry: CacheEntry
    operands: list[torch.Tensor]
    doubt: Cause | None  # why it is good for this call alone
    overwritten: list[Place]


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
        cuda_graph: bool,
        dynamic: bool | None = None,
    ) -> None:
        super().__init__(f, transform)
        self.backend, self._graphs = backend, backends.WITH_GRAPHS * cuda_graph
        self._static = Parameters.of(f, static_argnums, static_argnames, "static")
        self._donated = Parameters.of(f, donate_argnums, (), "donate")
        self._cache = Cache(f)
        self._retracing = Retracing(f)
        self._fallback = Fallback(self._cache, self._retracing)
        self._checks_guards = is_checking_guards()
        self._dynamic = False if self._checks_guards or cuda_graph else dynamic

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (
            torch.compiler.is_dynamo_compiling()
            or torch_internals.dynamo_callback()
            or state.trace is not None
            or torch_internals.is_being_recorded()
        ):
            return self.__wrapped__(*args, **kwargs)
        try:  # `user_facing`, without the cost of a call
            leaves, tree = pytrees.flatten_call(args, kwargs)
            backend = backends.requested(self.backend, backends.KERNELS) + self._graphs
            cache, fallback = self._cache, self._fallback
            fast_path = cache.fast_path
            if fast_path and (result := fast_path.attempt(tree, leaves, backend)) is not NotImplemented:
                if fallback.debt:
                    fallback.repay()
                return result
            leaves, tree = with_attributes(leaves, tree)
            static = self._static.leaves_in(tree)
            key, arguments = _key(tree, leaves, static, backend)
            call, lookup = _Call(key, leaves, static, arguments), Lookup()
            if self._dynamic is not False and key not in cache and (varying := self._varying(call)):
                call, key, lookup = call._replace(varying=varying), varying.outline, Lookup(varying.numbers)
            if self._may_fall_back(backend):
                found, is_plain = fallback.find(key, arguments, lookup)
                if is_plain:
                    return call_plainly(self.__wrapped__, args, kwargs, self._static, fallback.saves_operands)
            else:
                found = cache.find(key, arguments, lookup)
            if found and self._checks_guards:
                found = self._checked(*found, call)
            entry, operands = found or self._trace(call)
            with bound(entry.pattern and (lookup.binding if found else entry.pattern.symbols.example)):
                result = entry.run(operands, backend)
            if (
                entry.may_skip_lookup
                and not entry.fast_path
                and FastPath.suits(entry.staged, operands, entry.targets)
            ):
                entry.fast_path = FastPath(
                    entry.staged, entry.guards, tree, leaves, static, operands, backend, entry.targets
                )
            cache.fast_path = entry.fast_path
            return apply_edits(result, args, kwargs)
        except Exception as error:
            hide_library_frames(error)
            raise

    def _may_fall_back(self, backend: str) -> bool:
        """Not where the user has asked for what only a program can give."""
        return backend == backends.KERNELS and not is_watching_nans()

    def _varying(self, call: _Call) -> _Varying | None:
        outline, numbers, slots = split_key(call.key, call.leaves, call.static)
        history = self._cache.history_for(outline, numbers, slots)
        is_wanted = (self._dynamic or numbers != history.first) and history.is_worth_symbols
        return _Varying(outline, numbers, history) if is_wanted else None

    def _symbols_for(self, leaves: list[Any], tree: pytrees.Tree) -> Varying | None:
        """For `explain` and `make_ir`: the symbols that a new trace would have. It changes nothing."""
        static = self._static.leaves_in(tree)
        key, _ = _key(tree, leaves, static, backends.requested(self.backend, backends.KERNELS))
        outline, numbers, slots = split_key(key, leaves, static)
        history = copy.copy(self._cache.histories.get(outline)) or History(numbers, slots)
        if self._dynamic is False or not (self._dynamic or history.has_varied):
            return None
        pattern = history.pattern(numbers, leaves if self._dynamic else None)
        pattern.name_symbols(lambda leaf: path_of(self.__wrapped__, tree.accessors()[leaf]))
        return Varying(pattern.symbols, *pattern.stand_ins(leaves))

    def _trace(self, call: _Call) -> tuple[CacheEntry, list[torch.Tensor]]:
        key = call.key
        may_fall_back = self._may_fall_back(key[1])
        is_counting = not (self._fallback.floor.is_reached if may_fall_back else self._retracing.has_warned)
        causes = self._cache.causes(key, call.varying and call.varying.outline) if is_counting else []
        self._cache.drop_replaced()
        entry, operands, doubt, overwritten = self._with_symbols(call, call.varying) or self._new_entry(call)
        causes = [doubt] if doubt else causes
        if may_fall_back:
            self._fallback.note_trace(entry, operands, causes, is_kept=doubt is None)
        if doubt is None:
            entry.may_skip_lookup = not (
                entry.donated or entry.stores or entry.pattern or self._checks_guards
            )
            self._cache.add(key, entry, call.varying.outline if call.varying and entry.pattern else key)
        else:
            self._cache.note_unkept(key, doubt, overwritten)
        if not may_fall_back:
            self._retracing.record(causes)
        return entry, operands

    def _with_symbols(self, call: _Call, varying: _Varying | None) -> _Traced | None:
        """None if the function must be traced with its sizes as they are."""
        if varying is None:
            return None
        _, numbers, history = varying
        pattern = history.pattern(numbers, call.leaves if self._dynamic else None)
        recorded, draws = (
            self._recorded(call),
            RandomState({CPU, *(x.device for x in call.arguments)}),
        )
        try:
            with bound(pattern.symbols.example):
                traced = self._new_entry(call, pattern, recorded)
        except Exception as error:
            # A size is not quite an int. If the function has changed nothing, it can simply start again.
            history.give_up()
            if not recorded.is_undone or checker.CHECK_PASSES:
                error.add_note(
                    "Sizes were traced as symbols. If that is the cause, use jit(..., dynamic=False)."
                )
                raise
            draws.restore()
            return None
        finally:
            pattern.close()
        traced.entry.pattern = None if pattern.symbols.is_fixed else pattern
        history.note_trace(has_symbols=traced.entry.pattern is not None and traced.doubt is None)
        return traced

    def _checked(
        self, cached: CacheEntry, operands: list[torch.Tensor], call: _Call
    ) -> tuple[CacheEntry, list[torch.Tensor]]:
        """A new trace, which must agree with the one that the guards have let through."""
        assert cached.snapshot is not None
        cached.undo_reads()
        suspects = cached.snapshot.changed()
        fresh, fresh_operands, *_ = self._new_entry(call)
        # To assign the value that a place already holds is no store, so only one of them may have that.
        with_stores = len(cached.stores) == len(fresh.stores)
        traces = [
            comparable(x.staged, given[len(call.arguments) :], drop_stores=bool(x.stores) and not with_stores)
            for x, given in ((cached, operands), (fresh, fresh_operands))
        ]
        if not (same_traces(*traces) or may_have_read_other_draws(fresh.staged)):
            raise missed_change(self.__name__, traces[0], traces[1], suspects)
        return fresh, fresh_operands

    def _recorded(self, call: _Call) -> RecordedCall:
        others = [x for i, x in enumerate(call.leaves) if not _is_operand(call, i)]
        subclasses = {type(x) for x in call.arguments} - {torch.Tensor, torch.nn.Parameter}
        return RecordedCall(self.__wrapped__, [*others, *subclasses, *pytrees.static_parts(call.key[0])])

    def _new_entry(
        self, call: _Call, pattern: Pattern | None = None, recorded: RecordedCall | None = None
    ) -> _Traced:
        (tree, *_), leaves, static, arguments, _ = call
        given = [i for i in range(len(leaves)) if _is_operand(call, i)]
        tensors = dict(zip(given, arguments, strict=True))
        recorded = recorded or self._recorded(call)
        ints, layouts = pattern.stand_ins(leaves) if pattern else ({}, {})

        def stand_in(trace: Trace, position: int, leaf: Any) -> Any:
            if position in static or position in ints:
                return ints.get(position, leaf)
            if is_float(leaf):
                trace.has_floats = True
                return FloatTracer(trace.argument(tensors[position]))
            return lift(trace, leaf)

        def body(trace: Trace) -> Any:
            if pattern:
                use_symbols(trace, pattern.symbols, layouts)
            return recorded.run(*tree.unflatten([stand_in(trace, *item) for item in enumerate(leaves)]))

        with contextlib.closing(recorded.recording), progress.tracing(self.__name__):
            staged = stage(name_of(self.__wrapped__), body, pass_operands=True, runs=True)
            operands, reach, changes = arguments + staged.captured, recorded.recording.reach, recorded.changes
            doubt = changes.doubt or (_ESCAPES if staged.escaped else None)
            offered = () if staged.escaped or have_attributes(arguments) else self._donated.leaves_in(tree)
            donated = [index for index, position in enumerate(given) if position in offered]
            snapshot = Snapshot(reach) if self._checks_guards and not doubt else None
            entry = CacheEntry(staged, arguments, reach, changes, donated, snapshot)
        return _Traced(entry, operands, doubt, changes.overwritten)


def _is_operand(call: _Call, position: int) -> bool:
    leaf = call.leaves[position]
    return position not in call.static and (isinstance(leaf, torch.Tensor) or is_float(leaf))
