"""A jitted function: it skips the trace when a call is like an earlier one."""

from __future__ import annotations

import copy
import threading
import traceback
from collections.abc import Iterable
from typing import Any

import torch

from functrace import backends, torch_internals
from functrace.compiler.budget import has_budget
from functrace.ir import CPU, checker
from functrace.ir.random_state import RandomState
from functrace.ir.sizes import bound
from functrace.ir.symbols import Binding
from functrace.jitting.cache import Cache, CacheEntry, Found
from functrace.jitting.calls import Call
from functrace.jitting.checking import (
    comparable,
    is_checking_guards,
    may_have_read_other_draws,
    missed_change,
)
from functrace.jitting.fallback import Fallback
from functrace.jitting.fast_path import FastPath, VaryingPath
from functrace.jitting.keys import is_float
from functrace.jitting.lookup import Lookup
from functrace.jitting.new_entries import Attempt
from functrace.jitting.parameters import Parameters
from functrace.jitting.patterns import History, split_key
from functrace.jitting.plain_call import call_plainly
from functrace.jitting.retracing import Retracing, path_of
from functrace.jitting.training import optimizers_in
from functrace.jitting.variables import Variables
from functrace.runtime.executables import is_watching_nans
from functrace.staging import pytrees
from functrace.staging.attributes import with_attributes
from functrace.staging.mutation import apply_edits
from functrace.staging.sparse import with_sparse_parts
from functrace.staging.tracebacks import hide_library_frames
from functrace.staging.wrappers import Function, Wrapper
from functrace.state.changes import Cause
from functrace.state.comparison import same_traces
from functrace.tracing.symbolic import Varying
from functrace.tracing.trace import state
from functrace.tracing.wrappers import dtensors

_AGAIN = object()  # more has been learned of how calls vary, so this one must be taken apart again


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
        self._checks_guards = is_checking_guards()
        self._dynamic = False if self._checks_guards or cuda_graph else dynamic
        self._variables = Variables(is_enabled=self._dynamic is not False)
        self._cache = Cache(f, self._variables)
        self._retracing = Retracing(f)
        self._fallback = Fallback(self._cache, self._retracing)
        # In eager those send other messages, which the other ranks would not expect.
        self._has_dtensors = False
        self._state_lock = threading.RLock()  # held while a trace has stand-ins in Python state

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
            fast_path = self._cache.fast_path
            if fast_path and (result := fast_path.attempt(tree, leaves, backend)) is not NotImplemented:
                if self._fallback.debt:
                    self._fallback.repay()
                return result
            if parts := with_sparse_parts(leaves, tree):
                leaves, tree = parts
                if fast_path and (result := fast_path.attempt(tree, leaves, backend)) is not NotImplemented:
                    self._fallback.repay()
                    return result
            leaves, tree = with_attributes(leaves, tree)
            result = _AGAIN
            while result is _AGAIN:
                call = self._variables.call(tree, leaves, self._static.leaves_in(tree), backend)
                result = self._look_up_and_run(call, args, kwargs)
            return result
        except Exception as error:
            hide_library_frames(error)
            raise

    def _look_up_and_run(self, call: Call, args: Any, kwargs: Any) -> Any:
        cache, fallback = self._cache, self._fallback
        if self._dynamic is not False and call.key not in cache:
            self._leave_out_numbers(call)
        lookup = Lookup(call.numbers, call.unpacked)
        if self._may_fall_back(call):
            found, is_plain = fallback.find(call.outline, call.arguments, lookup)
            if is_plain:
                return call_plainly(self.__wrapped__, args, kwargs, self._static, fallback.saves_operands)
        else:
            found = cache.find(call.outline, call.arguments, lookup)
        if found and not self._checks_guards:
            return apply_edits(self._run(call, *found, lookup.binding), args, kwargs)
        if not found and self._learn(call):
            return _AGAIN
        if call.unpacked and not self._state_lock.acquire(blocking=False):
            with self._state_lock:
                return _AGAIN
        try:
            outcome = self._check_and_run(call, found) if found else self._trace_and_run(call)
        finally:
            if call.unpacked:
                self._state_lock.release()
        return apply_edits(outcome, args, kwargs)

    def _run(
        self, call: Call, entry: CacheEntry, operands: list[torch.Tensor], binding: Binding | None
    ) -> Any:
        binding = binding if entry.pattern else None
        with bound(binding):
            result = entry.run(operands, entry.backend or call.key[1], call.unpacked)
            if entry.may_skip_lookup and type(entry.fast_path) is not FastPath:
                self._prepare_fast_path(call, entry, operands, binding)
        self._cache.fast_path = entry.fast_path
        return result

    def _prepare_fast_path(
        self, call: Call, entry: CacheEntry, operands: list[torch.Tensor], binding: Binding | None
    ) -> None:
        def make() -> FastPath:
            return FastPath(entry.staged, entry.guards, call, operands, entry.targets, entry.has_edits)

        if not FastPath.suits(entry.staged, operands, entry.targets, entry.has_edits):
            return
        if not (entry.pattern or call.unpacked):
            entry.fast_path = make()
            return
        if not isinstance(entry.fast_path, VaryingPath):
            entry.fast_path = VaryingPath(call, entry.pattern, self._variables, entry.known)
        entry.fast_path.note_call(call.leaves, binding, make)

    def _may_fall_back(self, call: Call) -> bool:
        """Not where the user has asked for what only a program can give."""
        return call.key[1] == backends.KERNELS and not (is_watching_nans() or self._has_dtensors)

    def _leave_out_numbers(self, call: Call) -> None:
        """If the call's sizes are to be symbols."""
        if not self._variables.has_stand_ins:
            return
        outline, numbers, slots = split_key(call.key, call.leaves, call.static)
        history = self._cache.histories.get(outline) or self._cache.add_history(
            outline, History(self._variables.earlier_numbers(call, numbers, slots), slots)
        )
        if history.is_worth_symbols and (self._dynamic or history.has_varied or history.varies_at(numbers)):
            call.outline, call.numbers, call.history = outline, numbers, history

    def _learn(self, call: Call) -> bool:
        """From a call that no trace fits. Returns whether more state is now taken as arguments."""
        if self._dynamic is False:
            return False
        variables = self._variables
        return variables.note_miss(call) or variables.note_changes(
            self._cache.changes(call) + variables.varying_options(), call
        )

    def _symbols_for(self, leaves: list[Any], tree: pytrees.Tree) -> Varying | None:
        """For `explain` and `make_ir`: the symbols that a new trace would have. It changes nothing."""
        static = self._static.leaves_in(tree)
        key = Call(tree, leaves, static, backends.requested(self.backend, backends.KERNELS)).key
        outline, numbers, slots = split_key(key, leaves, static)
        history = copy.copy(self._cache.histories.get(outline)) or History(numbers, slots)
        if self._dynamic is False or not (self._dynamic or history.has_varied):
            return None
        pattern = history.pattern(numbers, leaves if self._dynamic else None)
        pattern.name_symbols(lambda leaf: path_of(self.__wrapped__, tree.accessors()[leaf]))
        return Varying(pattern.symbols, *pattern.stand_ins(leaves))

    def _trace_and_run(self, call: Call, allows_stand_ins: bool = True) -> Any:
        may_fall_back, history = self._may_fall_back(call), call.history
        is_counting = not (self._fallback.floor.is_reached if may_fall_back else self._retracing.has_warned)
        causes = self._cache.causes(call.key, call.outline) if is_counting else []
        self._cache.drop_replaced()
        self._variables.note_numbers(call, *split_key(call.key, call.leaves, call.static)[1:])
        pattern = history.pattern(call.numbers, call.leaves if self._dynamic else None) if history else None
        with Attempt(self.__wrapped__, call, pattern) as attempt:
            attempt.recorded.allows_stand_ins = allows_stand_ins and self._variables.has_stand_ins
            attempt.recorded.training.is_on = self._variables.trains
            if (error := self._error_to_retry(attempt)) is None:
                self._keep(attempt, [attempt.doubt] if attempt.doubt else causes)
                return self._run(call, attempt.entry, attempt.operands, attempt.binding)
        outcome = self._run_without_stand_ins(call)
        if checker.CHECK_PASSES and error:
            raise AssertionError(f"The function fails with stand-ins alone:\n{error}")
        return outcome

    def _error_to_retry(self, attempt: Attempt) -> str | None:
        """Trace. Stand-ins are not quite numbers, so a function that fails and leaves no change gets another try.

        For that, it returns the traceback, or an empty string if the function has asked for an exact type.
        """
        call, recorded = attempt.call, attempt.recorded
        tests = recorded.recording.type_tests
        draws = RandomState({CPU, *(x.device for x in call.arguments)})
        operators = dtensors.state.count
        try:
            attempt.trace(self._donated.leaves_in(call.key[0]), self._checks_guards)
            return None
        except Exception as error:
            if recorded.is_undone:
                draws.restore()
                return "" if tests.place else traceback.format_exc()
            if recorded.may_start_again:
                self._do_without_stand_ins(call)
                error.add_note(
                    "Numbers were traced as symbols. If that is the cause, use jit(..., dynamic=False)."
                )
            raise
        finally:
            self._has_dtensors |= dtensors.state.count != operators
            if tests.place:
                self._variables.refuse_stand_ins()

    def _run_without_stand_ins(self, call: Call) -> Any:
        """If this fails too the error is the function's own, and no reason to do without them later."""
        tree, leaves = call.key[0], [call.objects.get(i, x) for i, x in enumerate(call.leaves)]
        leaves = leaves[: tree.num_leaves]
        floats = {i for i, leaf in enumerate(leaves) if is_float(leaf) and not self._variables.has_stand_ins}
        outcome = self._trace_and_run(
            Call(tree, leaves, floats.union(self._static.leaves_in(tree)), call.key[1]),
            allows_stand_ins=False,
        )
        self._do_without_stand_ins(call)
        return outcome

    def _do_without_stand_ins(self, call: Call) -> None:
        if call.history:
            call.history.give_up()
        else:
            self._variables.refuse_stand_ins()

    def _keep(self, attempt: Attempt, causes: list[Cause]) -> None:
        call, entry, doubt, variables = attempt.call, attempt.entry, attempt.doubt, self._variables
        if attempt.recorded.training.is_on:
            variables.note_training(optimizers_in(attempt.recorded.recording.reach))
        if call.history and attempt.pattern and attempt.pattern.sources:
            call.history.note_trace(has_symbols=entry.pattern is not None)
        if self._may_fall_back(call):
            self._fallback.note_trace(entry, attempt.operands, causes, is_kept=doubt is None)
        else:
            self._retracing.record(causes)
        if doubt is None:
            entry.may_skip_lookup = not (entry.donated or entry.stores or self._checks_guards)
            self._cache.add(call.key, entry, call.outline if entry.pattern else call.key)
        else:
            variables.refuse(attempt.recorded.refused)
            has_learned = variables.note_unkept(call, entry.guards.with_holders(attempt.overwritten))
            self._cache.note_unkept(call.outline, doubt, () if has_learned else attempt.overwritten)
            # The next trace will give another program, so kernels for this one would run once.
            if has_learned and self._may_fall_back(call) and not has_budget(entry.staged.program):
                entry.backend = "torch"

    def _check_and_run(self, call: Call, found: Found) -> Any:
        """With a new trace, which must agree with the one that the guards have let through."""
        cached, operands = found
        assert cached.snapshot is not None
        cached.undo_reads()
        suspects = cached.snapshot.changed()
        with Attempt(self.__wrapped__, call, None) as attempt:
            attempt.recorded.training.is_on = self._variables.trains
            attempt.trace(self._donated.leaves_in(call.key[0]), takes_snapshot=True)
            fresh = attempt.entry
            # To assign the value that a place already holds is no store, so only one of them may have that.
            with_stores = len(cached.stores) == len(fresh.stores)
            traces = [
                comparable(x.staged, given[len(call.arguments) :], bool(x.stores) and not with_stores)
                for x, given in ((cached, operands), (fresh, attempt.operands))
            ]
            if not (same_traces(*traces) or may_have_read_other_draws(fresh.staged)):
                raise missed_change(self.__name__, traces[0], traces[1], suspects)
            return self._run(call, fresh, attempt.operands, None)
