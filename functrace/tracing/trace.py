"""A trace: the program being built for one call, and the tensors that stand for its values.

Traces nest. To an inner trace, the tracers of the one around it are captured tensors like any other:
it lifts them into inputs, and defers its writes to them until it has closed.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir import (
    Atom,
    Builder,
    Equation,
    Number,
    Origin,
    Program,
    Region,
    TensorType,
    Var,
    inline,
    replay,
)
from functrace.ir.checker import checked
from functrace.ir.evaluate import scalar_tensor
from functrace.ir.origin import Location, Policy, located, nothing_saveable, user_location
from functrace.ir.program import live_equations
from functrace.ir.sizes import Size, Symbols
from functrace.ir.strides import Strides, contiguous_strides
from functrace.ir.substitution import simplified
from functrace.ir.types import require
from functrace.tracing import limits
from functrace.tracing.aliasing.overlap import Overlaps
from functrace.tracing.aliasing.steps import Detach, Select, Step, steps_for_writing
from functrace.tracing.devices import StandIns
from functrace.tracing.interrupts import Interrupts
from functrace.tracing.monitoring import unobserved
from functrace.tracing.opaque.protocol import Formulas
from functrace.tracing.reads import Reader
from functrace.tracing.subclasses import Attributes, reaches_results, real_dict
from functrace.tracing.supported import check_supported
from functrace.tracing.tracer import Alias, Layout, Storage, Tracer, leak_error, set_class, type_of
from functrace.tracing.training import Training


class _State(threading.local):
    trace: Trace | None = None


state = _State()


def current_trace() -> Trace:
    assert state.trace is not None, "no function is being traced"
    return state.trace


@functools.lru_cache(maxsize=4096)
def _scalar_operand(value: Number, text: str, dtype: torch.dtype) -> torch.Tensor:
    """`text` is the value's repr, which keeps 1, 1.0 and True, or 0.0 and -0.0, apart in the cache."""
    with torch_internals.untraced(), torch.inference_mode(False):
        tensor = scalar_tensor(value, dtype)
    tensor.__dict__["_functrace_scalar"] = True
    return tensor


def is_scalar_operand(tensor: torch.Tensor) -> bool:
    """Whether `tensor` only carries a Python number from the traced code into a program."""
    return "_functrace_scalar" in real_dict(tensor)


def _require_distinct(layout: Layout) -> None:
    repeats = any(stride == 0 and size > 1 for size, stride in zip(*layout[:2], strict=True))
    require(not repeats or 0 in layout.shape, "several elements of the written tensor share one location")


class Hooks(NamedTuple):
    """A trace's gradient hooks, which `staging/autograd/hooks.py` puts into its program."""

    registered: dict[Atom, Any]
    copies: list[Any]  # the containers among the function's arguments
    closures: list[Any]  # of the hooks that are in a program already, shared by nested traces


class Trace:
    def __init__(self, parent: Trace | None, interrupts: Interrupts, formulas: Formulas) -> None:
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 1
        limits.check_depth(self.depth)
        self.interrupts, self.formulas = interrupts, formulas
        self.builder = Builder(Origin(user_location()))
        self.reader = Reader(self)
        self.arguments: list[Var] = []
        # The tensor that each input stands for, real or the parent's.
        self.sources: dict[Atom, torch.Tensor] = {}
        # Why an input, or any random draw, has no single value. Each completes "..., but".
        self.unreadable: dict[Atom, str] = {}
        self.unreadable_draws: str | None = None
        self.carries: set[Atom] = set()  # of a loop's body
        self.externals: dict[Var, Storage] = {}
        self.regions: tuple[Region, ...] = ()
        # Set by `explain`, to compare a function with what it would be without `remat`.
        self.ignores_regions: bool = parent is not None and parent.ignores_regions
        # Whether torch.no_grad() inside the function has a derivative to stop.
        self.heeds_no_grad = torch.is_grad_enabled()
        self.stand_ins: StandIns | None = parent.stand_ins if parent else None
        self.symbols: Symbols | None = parent.symbols if parent else None
        # For the real tensors whose sizes are symbols, by id.
        self.layouts: dict[int, Layout] = parent.layouts if parent else {}
        # The arguments that stand for tensors in Python state, by the ids of those.
        self.substitutes: dict[int, Tracer] = parent.substitutes if parent else {}
        self.old_objects: Container[int] = ()  # the ids of those that are known to be older than the trace
        self.write_count = 0
        self.is_formula = False
        self.is_backward = False  # of a custom rule, whose forward function is the parent
        self.has_floats: bool = parent is not None and parent.has_floats
        # The float stand-ins on their way to the operator that is being called.
        self.pending_floats: Any = None
        self.has_derivatives = False
        # The values that this transform differentiates, or that the function gave `requires_grad`.
        self.leaves: set[Atom] = set()
        # Whether this transform, or one around it, is in forward mode.
        self.has_tangents: bool = parent is not None and parent.has_tangents
        self.hooks: Hooks = Hooks({}, [], parent.hooks.closures if parent else [])
        self.training = Training()
        self.interceptors: dict[Any, Any] = parent.interceptors if parent else {}  # of the function mode
        self.tracers: list[weakref.ref[Tracer]] = []
        # Whether a nested trace has stored real tensors that were computed from this one's values.
        self.has_left_tensors = False
        # The operands whose `requires_grad` the function has changed, and to what.
        self.new_flags: dict[Storage, bool] = {}
        # The other tensors that it has made leaves of autograd.
        self.made_leaves: dict[Storage, list[Atom]] = {}
        self._argument_storages: set[Storage] = set()
        self._inputs: dict[Storage, Var] = {}
        self._shared: dict[int, weakref.ref[Tracer]] = {}
        self._region_count = 0
        self._held: set[Atom] = set()
        self._captured: dict[int, Alias] = {}
        self._scalars: dict[tuple[Location | None, str, torch.dtype], Var] = {}
        self._overlaps = Overlaps(self.constant)

    def mark(self) -> None:
        """Attribute the next equations to the user's current line. Here it is safe to stop the trace."""
        self.builder.origin = Origin(user_location(), self.regions)
        if len(self.builder.equations) > limits.MAX_EQUATIONS:
            raise limits.too_long()
        if self.interrupts.pending:
            self.interrupts.deliver()

    def enclose(self, origin: Origin) -> Origin:
        """The origin, here, of an equation from a nested trace."""
        return origin._replace(regions=self.regions + origin.regions) if self.regions else origin

    @contextmanager
    def region(self, policy: Policy = nothing_saveable, budget: int | None = None) -> Iterator[None]:
        outer = self.regions
        if not self.ignores_regions:
            self.regions += (Region(self._region_count, policy, budget),)
        self._region_count += 1
        try:
            yield
        finally:
            self.regions = outer

    def stops_gradients(self, requires_grad: bool) -> bool:
        """In a trace that began under no_grad, only `torch.autograd.grad` could take a derivative."""
        return not torch.is_grad_enabled() and (self.heeds_no_grad or (requires_grad and not self.is_formula))

    def before_draw(self, generator: torch.Generator | None, device: torch.device) -> None:
        repeating: Trace | None = self
        while repeating is not None and not repeating.unreadable_draws:
            repeating = repeating.parent
        self.reader.seeding.before_draw(generator, device, repeats=repeating is not None)

    @property
    def has_single_values(self) -> bool:
        """False anywhere inside a batch, a loop's body or a branch."""
        own = not (self.unreadable or self.unreadable_draws)
        return own and (self.parent is None or self.parent.has_single_values)

    def lineage(self) -> list[Trace]:
        """This trace, then those around it."""
        return [self, *(self.parent.lineage() if self.parent else ())]

    # Inputs

    def argument(self, source: torch.Tensor, requires_grad: bool = False) -> Tracer:
        """A new input for `source`, distinct from any other use of the same tensor."""
        with torch_internals.without_torch_function():  # or each attribute goes through the function mode
            var, alias = self._lift(source)
            self.arguments.append(var)
            if requires_grad:
                self.leaves.add(var)
            self._argument_storages.add(alias.storage)
            tracer = Tracer.over(alias, requires_grad or source.requires_grad)
        tracer._is_argument = True
        if source.__class__ is not torch.Tensor:
            set_class(tracer, source.__class__)
        if real_dict(source):
            Attributes(tracer).update(Attributes(source))
        return tracer

    def shared_argument(self, source: torch.Tensor) -> Tracer:
        """A new input for `source`. If that is passed again, the tracer is the same, and the input is unused."""
        if id(source) in self._shared and (tracer := self._shared[id(source)]()) is not None:
            self.arguments.append(self.constant(source))
            return tracer
        tracer = self.argument(source)
        self._shared[id(source)] = weakref.ref(tracer)
        return tracer

    def separate_input(self, source: torch.Tensor) -> Tracer:
        """A new input for `source` that no other use of it shares, since a later call has another tensor there."""
        return Tracer.over(self._lift(source)[1], source.requires_grad)

    def captured_argument(self, source: torch.Tensor) -> torch.Tensor:
        """A new input for `source`, which stands for itself: every use of it reads that input."""
        var, alias = self._lift(source)
        self.arguments.append(var)
        self._captured.setdefault(id(source), alias)
        return source

    def placeholder(
        self, type: TensorType, reason: str, layout: Layout | None = None, source: torch.Tensor | None = None
    ) -> Tracer:
        """A new input that has no single value, for `reason`. Writes to it go to `source`, if any."""
        var = Var(type)
        self.arguments.append(var)
        self.unreadable[var] = reason
        layout = layout or Layout(type.shape, contiguous_strides(type.shape))
        requires_grad = source is not None and source.requires_grad
        tracer = Tracer.over(self._external(var, layout, source), requires_grad)
        is_passed_on = source is not None and reaches_results(source.__class__)
        return set_class(tracer, source.__class__) if is_passed_on else tracer

    def constant(self, tensor: torch.Tensor) -> Var:
        """A new input for a tensor that nothing else can reach."""
        stand_ins = None if isinstance(tensor, Tracer) else self.stand_ins
        var = Var(stand_ins.type_of(tensor) if stand_ins else type_of(tensor))
        if self.symbols:
            layout = self.layouts.get(id(tensor))
            var.type = simplified(var.type.with_shape(layout.shape) if layout else var.type)
        self.sources[var] = tensor
        return var

    def scalar(self, value: Number, dtype: torch.dtype) -> Atom:
        """A Python number as an input, so that a program's structure does not depend on it.

        A line that uses one number many times, as in a loop over parameters, has one input for it.
        """
        if type(value) is Size and type(value := +value) is Size:
            return p.size_value(value, dtype)
        key = self.builder.origin.location, repr(value), dtype
        if key not in self._scalars:
            self._scalars[key] = self.constant(_scalar_operand(value, repr(value), dtype))
        return self._scalars[key]

    def _lift(self, source: torch.Tensor) -> tuple[Var, Alias]:
        if self.substitutes and self.parent:
            source = self.substitutes.get(id(source), source)
        if isinstance(source, Tracer):
            owner: Trace | None = self.parent
            while owner is not None and owner is not source._alias.storage.trace:
                owner = owner.parent
            if owner is None:
                raise leak_error(source)
            layout = source._alias.layout
        else:
            check_supported(source)
            layout = self.layouts.get(id(source)) or Layout.of(source)
        var = self.constant(source)
        return var, self._external(var, layout, source)

    def _external(self, var: Var, layout: Layout, source: torch.Tensor | None) -> Alias:
        storage = Storage(self, var, layout, self.builder.origin.location, source)
        alias = Alias(storage, (), layout, var)
        self._held.add(var)
        if source is not None:
            self.externals[var], self._inputs[storage] = storage, var
            self._overlaps.add(storage)
        return alias

    # Reading and writing tensors

    def alias(self, tensor: torch.Tensor) -> Alias:
        if self.substitutes:
            tensor = self.substitutes.get(id(tensor), tensor)
        if isinstance(tensor, Tracer) and tensor._alias.storage.trace is self:
            alias = tensor._alias
        else:
            alias = self._captured.get(id(tensor)) or self._captured.setdefault(
                id(tensor), self._lift(tensor)[1]
            )
        if self.symbols and self.symbols.replaced:
            alias.current()
            alias.simplify()
        return alias

    def own_alias(self, tensor: torch.Tensor, action: str) -> Alias:
        """The alias of a tensor whose metadata is about to change, which only this trace's tracers allow."""
        if not isinstance(tensor, Tracer) or tensor._alias.storage.trace is not self:
            advice = "Pass it as an argument, or do this before the call."
            raise UnsupportedError(located(f"functrace cannot {action} a captured tensor.", advice=advice))
        return tensor._alias

    def rebind(self, tensor: torch.Tensor, view: Tracer) -> None:
        """Turn `tensor` into `view`, as operators such as `unsqueeze_` and `detach_` do."""
        alias = self.own_alias(tensor, "reshape or detach in place")
        if alias.storage.source is not None and not alias.steps and view._alias.layout != alias.layout:
            advice = "Use the form without the trailing underscore."
            raise UnsupportedError(located("functrace cannot reshape an argument in place.", advice=advice))
        cast(Tracer, tensor).rebind(view)

    def read(self, tensor: torch.Tensor) -> Atom:
        """The value that `tensor` has now."""
        if type(tensor) is torch.Tensor and is_scalar_operand(tensor):
            return self.constant(tensor)
        return self.alias(tensor).current()

    def concrete(self, atom: Atom) -> torch.Tensor:
        """The real value of `atom`, guarded. Use it under `torch_internals.untraced()`."""
        return self.reader.read(atom)

    def guard_offset(self, tensor: torch.Tensor) -> None:
        """`jit` otherwise reuses a trace wherever in their storage the inputs start."""
        storage = self.alias(tensor).storage
        if storage.source is not None and self.parent is not None:
            self.parent.guard_offset(storage.source)
        elif storage.source is not None:
            offset = storage.layout.offset
            self.guard_input(
                storage, "the storage offset of an input", lambda x: x.storage_offset() == offset
            )

    def guard_input(self, storage: Storage, subject: str, test: Callable[[torch.Tensor], bool]) -> None:
        """Reuse this outermost trace only while the caller's tensor for `storage` passes `test`."""
        if self.parent is None:
            self.reader.require(subject, test, [self._inputs[storage]])

    def item(self, atom: Atom) -> Any:
        value = self.concrete(atom)
        with torch_internals.untraced():
            return value.item()

    def wrap(self, value: Atom, strides: Strides | None = None, requires_grad: bool = False) -> Tracer:
        """A new tensor that holds `value`."""
        if self.stops_gradients(requires_grad):
            value = p.stop_gradient(value, reverse_only=True)
        value = self.unshared(value) if requires_grad else value
        layout = Layout(value.shape, contiguous_strides(value.shape) if strides is None else strides)
        alias = Alias(Storage(self, value, layout, self.builder.origin.location), (), layout, value)
        return Tracer.over(alias, requires_grad and torch.is_grad_enabled())

    def view(self, tensor: torch.Tensor, layout: Layout, *steps: Step, value: Atom | None = None) -> Tracer:
        """A tensor that shares `tensor`'s storage. `value` is the result of `steps`, if it is at hand."""
        alias = self.alias(tensor)
        if len(steps) == 1 and isinstance(steps[0], Select):
            steps = (steps[0]._replace(window=(*layout[:2], layout.offset - alias.layout.offset)),)
        if value is None:
            value = alias.current()
            for step in steps:
                value = step.apply(value)
        if self.stops_gradients(tensor.requires_grad):
            steps += (Detach(reverse_only=True),)
            value = steps[-1].apply(value)
        detached = any(isinstance(step, Detach) for step in steps)
        requires_grad = tensor.requires_grad and not detached
        value = self.unshared(value) if requires_grad else value
        return Tracer.over(Alias(alias.storage, alias.steps + steps, layout, value), requires_grad)

    def unshared(self, value: Atom) -> Atom:
        """`value` in a variable of its own, by which `torch.autograd.grad` tells tensors apart."""
        value = p.copy(value) if value in self._held else value
        self._held.add(value)
        return value

    def write(self, tensor: torch.Tensor, value: Atom, requires_grad: bool = False) -> None:
        """Make `value` the contents of `tensor`, as every view of its storage will see."""
        alias = self.alias(tensor)
        storage = alias.storage
        require(value.type == alias.value.type, "cannot write {} into {}", value.type, alias.value.type)
        _require_distinct(alias.layout)
        if self.stops_gradients(requires_grad or tensor.requires_grad):
            value = p.reroute(value, alias.current(), reverse_only=True)
        value = self.unshared(value) if requires_grad else value
        steps, parents = steps_for_writing(alias.steps), [storage.value]
        for step in steps[:-1]:
            parents.append(step.apply(parents[-1]))
        whole = value
        for step, parent in reversed(list(zip(steps, parents, strict=False))):
            whole = step.update(parent, whole)
        detached = any(isinstance(step, Detach) for step in alias.steps)
        self._store(storage, whole, tracked=torch.is_grad_enabled() and not detached)
        # For autograd, a view that has been written is taken of its base again, as it is at its next read.
        if not alias.steps or detached or not (requires_grad or tensor.requires_grad):
            alias.advance(value)
        if (
            requires_grad
            and torch.is_grad_enabled()
            and isinstance(tensor, Tracer)
            and not tensor.requires_grad
            and value.dtype.is_floating_point
        ):
            with torch_internals.without_torch_function():
                tensor.requires_grad = True

    def replace(self, tensor: torch.Tensor, value: Atom, strides: Strides | None = None) -> None:
        """Resize `tensor` to hold `value`, as torch does to an `out=` tensor of another shape."""
        alias = self.own_alias(tensor, "resize")
        _require_distinct(alias.layout)
        is_view = alias.steps or (
            alias.storage.source is not None and not self._overlaps.is_alone(alias.storage)
        )
        if is_view and alias.value.type.numel:
            message = "functrace cannot resize a view."
            raise UnsupportedError(located(message, advice="Give it its final shape first."))
        resized = self.wrap(value, strides)
        if alias.storage.source is not None and not alias.steps:
            resized._alias.storage = alias.storage
            alias.storage.layout = resized._alias.layout
            self._store(alias.storage, value, tracked=torch.is_grad_enabled())
        cast(Tracer, tensor).rebind(resized)

    def _store(self, storage: Storage, value: Atom, tracked: bool) -> None:
        self.write_count += 1
        storage.value = value
        storage.version += 1
        storage.written = True
        storage.tracked |= tracked
        if storage.source is not None:
            self._overlaps.spread_write(storage)

    # Programs

    @unobserved
    def inline(
        self,
        program: Program,
        operands: Sequence[torch.Tensor],
        strides: Sequence[Strides | None] | None = None,
    ) -> list[torch.Tensor]:
        """Apply a finished program to tensors of this trace. Its results get `strides`, or are contiguous."""

        def emit(equation: Equation, values: list[Atom]) -> Sequence[Atom]:
            self.builder.origin = self.enclose(equation.origin)
            return replay(equation, values)

        self.mark()
        results = inline(program, [self.read(operand) for operand in operands], emit)
        requires_grad = any(operand.requires_grad for operand in operands)
        return [self.wrap(x, strides[i] if strides else None, requires_grad) for i, x in enumerate(results)]

    def close(self, outputs: Sequence[Atom], name: str, also: Sequence[Atom] = ()) -> Program:
        """The program. Its inputs are the arguments, then the captured tensors, then the pinned values.

        The captured tensors are those that it uses, and those in `also`.
        """
        pinned = set(self.reader.pinned)
        equations = live_equations([e for e in self.builder.equations if e not in pinned], outputs)
        used = {*outputs, *also, *(operand for equation in equations for operand in equation.operands)}
        # Also those that a write to another has reached, so that a guard sees whether they still overlap.
        used.update(var for var, storage in self.externals.items() if storage.version)
        used.update(var for var in self.reader.values if var in self.sources)
        used.difference_update(self.arguments)
        captured = [var for var in self.sources if var in used and isinstance(var, Var)]
        reused = [var for equation in self.reader.pinned for var in equation.outputs if var in used]
        return checked(Program([*self.arguments, *captured, *reused], equations, outputs, name))

    def input_of(self, storage: Storage) -> Var:
        return self._inputs[storage]

    def is_argument(self, storage: Storage) -> bool:
        return storage in self._argument_storages

    def discard(self) -> None:
        """Let go of the caller's tensors now: left in reference cycles, they would wait for the collector."""
        for storage in self.externals.values():
            storage.source = None
        vars(self.reader).clear()
        vars(self).clear()

    def operand(self, var: Var) -> torch.Tensor:
        """What to pass for an input of the closed program, once this trace is no longer current."""
        if var in self.sources:
            return self.sources[var]
        value = self.reader.values[var]
        return value if self.parent is None else self.parent.wrap(value)
