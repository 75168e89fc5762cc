"""Which steps of a plan need no Python, and how each is written into a list of native steps."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import torch

from functrace import primitives as p
from functrace.backends.cpu import (
    attention,
    blocks,
    direct_convolutions,
    draws,
    fourier,
    grouped_products,
    linalg,
    matmul,
    panels,
    scatter,
    serial,
    sparse,
    torch_steps,
    unpool,
)
from functrace.backends.cpu.callbacks import Callback
from functrace.backends.cpu.codegen import CpuKernel, generate
from functrace.backends.cpu.control_flow import ControlFlow, NativeBody, body_strides, with_contiguous_results
from functrace.backends.cpu.copies import Copy, as_long_runs, copy_launch
from functrace.backends.cpu.native import Pointer, Steps
from functrace.backends.cpu.routines import Routine, RoutineRule
from functrace.backends.cpu.tape import Tape, with_rows_copied
from functrace.compiler.blocks.loop import blocked_p
from functrace.compiler.budget import has_budget
from functrace.compiler.buffers import Arena, in_cpu_arena, lay_out_arena
from functrace.compiler.kernel import Address
from functrace.compiler.kernel_builder import Launch
from functrace.compiler.layouts import Place, place_of_view
from functrace.compiler.plan import Call, Given, Plan, Step, plan_program
from functrace.compiler.updates import updated_operands
from functrace.ir import CPU, Atom, Equation, Literal, Primitive, Var
from functrace.ir.evaluate import scalar_tensor
from functrace.ir.primitive import Block
from functrace.ir.program import OperandLayout
from functrace.ir.sizes import is_same, maximum, value_of
from functrace.ir.strides import Strides, contiguous_strides, is_dense
from functrace.transforms.passes import budgeted_passes_p, passes_p

# The address of a stored value's first element. None stands for the frame of a loop or a branch.
Locator = Callable[[Var | None], Pointer]
Encoder = Callable[[Steps, Locator], None]
_MAX_PIECES_IN_TURN, _SHORT_ROW = 8, 2048
# Past this, copying torch's results into a loop's buffers costs more than running the loop in Python.
_MAX_COPIED_BYTES = 1 << 18
_SIZE_DTYPES = (torch.int64, torch.float64, torch.float32)


def _store_size(equation: Equation, _: Sequence[Strides]) -> list[Routine]:
    """runtime.c's `ft_store_size`, so that a symbolic size does not take a loop's body back to Python."""
    value, dtype = equation.params["value"], equation.params["dtype"]
    kernel = CpuKernel("ft_store_size", {}, "", {}, 1, 1, 0, False)
    return [Routine(kernel, (value, _SIZE_DTYPES.index(dtype)))] if dtype in _SIZE_DTYPES else []


# The primitives that have C of their own.
ROUTINES: dict[Primitive, RoutineRule] = {
    p.draw_p: draws.routines,
    p.redraw: draws.routines,
    p.attention: attention.forward,
    p.attention_backward: attention.backward,
    p.matmul_p: matmul.routines,
    p.size_p: _store_size,
    p.add_matmul: matmul.routines,
    p.grouped_matmul: grouped_products.routines,
    p.grouped_outer: grouped_products.routines,
    scatter.strided_scatter: scatter.routines,
    p.unpool: unpool.routines,
    **sparse.ROUTINES,
    **dict.fromkeys((p.fft, p.rfft, p.irfft), fourier.routines),
    **direct_convolutions.ROUTINES,
    **panels.ROUTINES,
    p.check_info: linalg.check_info,
    p.cholesky: linalg.cholesky,
    p.eigh: linalg.eigh,
    p.factorize: linalg.factorize,
    p.lu_solve: linalg.lu_solve,
    p.matrix_exp: linalg.matrix_exp,
    p.qr: linalg.qr,
    p.svd: linalg.svd,
    p.triangular_solve: linalg.triangular_solve,
    p.linear_recurrence_p: serial.linear_recurrence,
    p.repeat_positions: serial.true_positions,
}
# A block's thread cannot call torch.
_IN_BLOCKS = ROUTINES | dict.fromkeys(
    (p.matmul_p, p.add_matmul), functools.partial(matmul.routines, always=True)
)


class Callbacks(enum.Enum):
    """Where a step that only torch can run may be called from native code."""

    NOWHERE = enum.auto()
    IN_LOOPS = enum.auto()
    HERE = enum.auto()


class NativePlan:
    """A plan's native steps, the kernels that they need, and the arena for its temporaries."""

    def __init__(
        self,
        plan: Plan,
        is_profiled: bool = False,
        in_block: bool = False,
        callbacks: Callbacks = Callbacks.IN_LOOPS,
    ) -> None:
        self._rules = _IN_BLOCKS if in_block else ROUTINES
        # A profile names torch's calls, and a budget has counted their memory as in a loop that Python runs.
        self._callbacks = Callbacks.NOWHERE if is_profiled or in_block or plan.is_budgeted else callbacks
        self.plan, self._is_profiled = plan, is_profiled
        self.kernels: list[CpuKernel] = []
        self.places = dict(plan.places)
        self._encoders: dict[int, Encoder] = {}
        self.work = 0  # in elements, by which a loop paces its polls for Ctrl-C
        self._frame_bytes = 0  # of the largest loop or branch, whose frame follows the temporaries
        self._nested_updates: dict[Equation, Sequence[tuple[int, int]]] = {}
        for step in plan.steps:
            if encoder := self._encoder(step):
                self._encoders[id(step)] = encoder
                self.work += 100 + _elements(step)
            elif self._callbacks is Callbacks.HERE:
                for var in step.writes:
                    self.places.setdefault(var, Place(var, contiguous_strides(var.shape)))
        if self._callbacks is Callbacks.HERE:
            self._call_back_for_the_rest()
        # A view that only native steps read need not become a tensor.
        self.views: set[int] = set()
        if self._nested_updates and not plan.is_budgeted:
            self.plan = plan = dataclasses.replace(plan, nested_updates=self._nested_updates)
        early = plan.steps[: plan.first_sure_step(lambda step: id(step) in self._encoders)]
        in_python = set(plan.program.outputs).union(*(x.reads for x in early if plan.updates_operand(x)))
        for step in reversed(plan.steps):
            if self._is_placed_view(step) and in_python.isdisjoint(step.writes):
                self.views.add(id(step))
            elif id(step) not in self._encoders:
                in_python.update(step.reads)
        # A budget was met with a loop's results outside the arena, so there they stay.
        pooled = {} if plan.is_budgeted else self._encoders
        self.arena: Arena = lay_out_arena(
            plan, lambda step, var: in_cpu_arena(step, var) or id(step) in pooled
        )

    @property
    def arena_bytes(self) -> int:
        return self.arena.size + self._frame_bytes

    def is_native(self, step: Step) -> bool:
        return id(step) in self._encoders or id(step) in self.views

    def encode(
        self, steps: Iterable[Step], into: Steps, arena: Pointer, outside: Callable[[Var], Pointer]
    ) -> None:
        """`outside` locates the values that are not in the arena."""
        offsets = self.arena.offsets

        def locate(var: Var | None) -> Pointer:
            if var is None:
                return arena.plus(self.arena.size)
            return arena.plus(offsets[var]) if var in offsets else outside(var)

        for step in steps:
            if encoder := self._encoders.get(id(step)):
                encoder(into, locate)

    def _is_placed_view(self, step: Step) -> bool:
        if not (isinstance(step, Call) and step.equation.primitive.view and step.writes[0] in self.places):
            return False
        return self.places[step.writes[0]].base is not step.writes[0]

    def _strides(self, atom: Atom) -> Strides:
        return (0,) * atom.ndim if isinstance(atom, Literal) else self.places[atom].strides

    def _pointer(self, atom: Atom, steps: Steps, locate: Locator, skipped: int = 0) -> Pointer:
        """The address of `atom`'s first element, or of the one `skipped` elements of memory further on."""
        if isinstance(atom, Literal):
            constant = scalar_tensor(atom.value, atom.dtype)
            steps.referents.append(constant)
            return Pointer(0, constant.data_ptr())
        base, _, offset = self.places[atom]
        return locate(base).plus((offset + skipped) * atom.dtype.itemsize)

    def _encoder(self, step: Step) -> Encoder | None:
        if isinstance(step, Launch) and not step.overwrites_a_read and (copy := as_long_runs(step.kernel)):
            source, target = step.reads + step.writes
            return lambda steps, locate: steps.launch(*copy_launch([(locate(source), locate(target), copy)]))
        if isinstance(step, Launch):
            kernel = generate(step.kernel, step.overwrites_a_read)
            self.kernels.append(kernel)
            return lambda steps, locate: steps.launch(
                kernel, [*map(locate, step.reads + step.writes)], step.checks
            )
        primitive = step.equation.primitive
        placed = all(isinstance(atom, Literal) or atom in self.places for atom in step.reads)
        if not placed or any(
            atom.device != CPU or not atom.type.numel for atom in (*step.reads, *step.writes)
        ):
            return None
        if primitive.view and primitive.aliases and not isinstance(step.reads[0], Literal):
            # torch copies a view that strides cannot describe, and native steps can read that copy.
            (view,) = step.writes
            place = place_of_view(step.equation, self.places[step.reads[0]])
            self.places[view] = place or Place(view, contiguous_strides(view.shape))
            return self._reshaped_copy(step) if not place and self._callbacks is Callbacks.HERE else None
        if primitive.copies:
            blocks = primitive.copies(*[x.type for x in step.reads], **step.equation.params)
            return self._copies(
                [(x, step.writes[0], block) for x, block in zip(step.reads, blocks, strict=True)]
            )
        if primitive is blocked_p:
            return self._blocks(step)
        if primitive in (passes_p, budgeted_passes_p):
            return self._passes(step)
        if layout := step.equation.layout:
            return self._control_flow(step, layout)
        return self._routines(step) if primitive in self._rules else None

    def _routines(self, call: Call) -> Encoder | None:
        equation = call.equation
        strided = (*call.reads, *call.writes) if equation.primitive.reaches else call.reads
        routines = self._rules[equation.primitive](equation, [*map(self._strides, strided)])
        if not routines:
            return None
        self.kernels += (kernel for kernel, *_ in routines if kernel.functions)  # or it is in runtime.c
        self.work += value_of(equation.primitive.flops(equation)) // 16 if equation.primitive.flops else 0

        def encode(steps: Steps, locate: Locator) -> None:
            steps.referents.append((equation, routines))  # a setting may point into a parameter or a table
            is_in_place = not self.plan.overwrites.keys().isdisjoint(call.writes)
            for kernel, settings, buffers, checks, _ in routines[is_in_place:]:
                atoms = buffers or (*call.reads, *call.writes)
                pointers = [Pointer(0) if x is None else self._pointer(x, steps, locate) for x in atoms]
                steps.launch(kernel, [*pointers, *settings], checks)

        return encode

    def _copies(self, copies: Sequence[tuple[Atom, Var, Block]]) -> Encoder:
        """Each is a source, a target, and the block of the target that the source goes to."""
        layouts = []
        for source, target, (axis, start, step) in copies:
            strides = self._strides(target)
            steps = tuple(stride * step if dim == axis else stride for dim, stride in enumerate(strides))
            addresses = Address(self._strides(source)), Address(steps, start and start * strides[axis])
            layouts.append(Copy(source.shape, source.dtype.itemsize, *addresses))

        def encode(steps: Steps, locate: Locator) -> None:
            blocks = [
                (self._pointer(source, steps, locate), self._pointer(target, steps, locate), copy)
                for (source, target, _), copy in zip(copies, layouts, strict=True)
                if isinstance(source, Literal)
                or self.plan.overwrites.get(target) is not self.places[source].base
            ]
            for together in [blocks] if _share_short_rows(copies) else ([block] for block in blocks):
                steps.launch(*copy_launch(together))

        return encode

    def _reshaped_copy(self, call: Call) -> Encoder:
        (source,), (target,) = call.reads, call.writes
        addresses = Address(self._strides(source)), Address(contiguous_strides(source.shape))
        copy = Copy(source.shape, source.dtype.itemsize, *addresses)
        return lambda steps, locate: steps.launch(
            *copy_launch([(self._pointer(source, steps, locate), locate(target), copy)])
        )

    def _call_back_for_the_rest(self) -> None:
        """Each run of steps that are not native becomes one callback, unless the loop is better left to Python."""
        runs = [
            torch_steps.without_outer_views([x for x in run if isinstance(x, Call)], self._is_placed_view)
            for is_native, run in itertools.groupby(self.plan.steps, lambda step: id(step) in self._encoders)
            if not is_native
        ]
        run_of = {id(call): number for number, run in enumerate(runs) for call in run}
        writers = {var: run_of[id(call)] for run in runs for call in run for var in call.writes}
        readers = [(run_of.get(id(x)), x.reads) for x in self.plan.steps if not self._is_placed_view(x)]
        bases = (
            (run, self.places[x].base)
            for run, reads in [*readers, (None, self.plan.program.outputs)]
            for x in reads
            if isinstance(x, Var)
        )
        needed = {base for run, base in bases if writers.get(base, run) != run}
        calls = [call for run in runs for call in run]
        into = {call.writes[0] for call in calls if call.equation.primitive.run_into}
        if (
            any(program for call in calls for program in call.equation.subprograms)
            or any(x.device != CPU for call in calls for x in (*call.reads, *call.writes))
            or not all(is_dense(x.shape, self._strides(x)) for x in needed if x.type.numel)
            or sum(value_of(x.type.nbytes) for x in needed - into) > _MAX_COPIED_BYTES
        ):
            return
        for run in filter(None, runs):
            self._encoders.update({id(call): lambda *_: None for call in run})
            self._encoders[id(run[0])] = self._callback(*torch_steps.as_function(run, needed | into))

    def _callback(self, function: Callable[..., object], atoms: Sequence[Var]) -> Encoder:
        callback = Callback(function, [(x.type, self._strides(x)) for x in atoms])
        return lambda steps, locate: steps.call_back(
            callback, [self._pointer(x, steps, locate) for x in atoms]
        )

    def _passes(self, call: Call) -> Encoder | None:
        tape = Tape(call)
        if self._is_profiled or not tape.is_native:
            return None
        self.places.update({x: Place(x, contiguous_strides(x.shape)) for x in tape.stacks})
        encoders = []
        for scan, layout in tape.scans:
            encoder = self._control_flow(scan, layout, tape.trips, Callbacks.NOWHERE)
            if encoder is None and self._callbacks is not Callbacks.NOWHERE:
                encoder = self._control_flow(with_rows_copied(scan), layout, tape.trips)
            if encoder is None:
                return None
            encoders.append(encoder)
        return lambda steps, locate: tape.encode(
            steps, self._pointer(tape.trips, steps, locate), encoders, locate
        )

    def _control_flow(
        self, call: Call, layout: OperandLayout, trips: Atom | None = None, callbacks: Callbacks | None = None
    ) -> Encoder | None:
        # A profile shows the steps of a branch or a while loop.
        if not layout.rows.length if layout.rows else self._is_profiled:
            return None
        strides = body_strides(call, layout, self._strides)
        given = tuple((index - layout.own, result) for index, result in updated_operands(call.equation))
        bodies = self._bodies(call, strides, given, callbacks=callbacks)
        # Branches share their operands' places, so each must change in place what the other does.
        while bodies and not layout.carries and any(body.updated != given for body in bodies):
            given = tuple(pair for pair in given if all(pair in body.updated for body in bodies))
            bodies = self._bodies(call, strides, given, callbacks=callbacks)
        if bodies is None:
            return None
        self.work += value_of(layout.rows.length if layout.rows else 1) * sum(body.work for body in bodies)
        control = ControlFlow(call, layout, bodies, trips)
        first_values = self._copies(
            [(call.reads[i], call.writes[j], Block()) for i, j in control.first_values]
        )
        self._nested_updates[call.equation] = control.first_values
        # A budget was met with the frame alive only during its step.
        if not self.plan.is_budgeted:
            self._frame_bytes = maximum(self._frame_bytes, control.frame_bytes)

        def encode(steps: Steps, locate: Locator) -> None:
            first_values(steps, locate)
            frame = None if self.plan.is_budgeted else locate(None)
            control.encode(steps, frame, lambda x, n: self._pointer(x, steps, locate, n), self._strides)

        return encode

    def _blocks(self, call: Call) -> Encoder | None:
        atoms = (*call.reads, *call.writes)
        bodies = self._bodies(call, [*map(self._strides, call.reads)], in_block=True)
        if bodies is None:
            return None
        self.work += sum(
            value_of(x.runs) * body.work for x, body in zip(call.equation.bodies, bodies, strict=True)
        )

        def encode(steps: Steps, locate: Locator) -> None:
            starts = [self._pointer(x, steps, locate) for x in atoms]
            blocks.encode(call.equation, bodies, starts, [*map(self._strides, atoms)], steps)

        return encode

    def _bodies(
        self,
        call: Call,
        strides: Sequence[Strides],
        given: Given = (),
        in_block: bool = False,
        callbacks: Callbacks | None = None,
    ) -> list[NativeBody] | None:
        """None unless all of them are native."""
        bodies, kernels, strides = [], [], list(strides)
        for index, result in given:
            strides[index] = contiguous_strides(call.writes[result].shape)
        is_loop = any(body.is_step for body in call.equation.bodies)
        callbacks = callbacks or self._callbacks
        callbacks = Callbacks.HERE if is_loop and callbacks is Callbacks.IN_LOOPS else callbacks
        for body in call.equation.bodies:
            program = body.program
            if has_budget(program):
                return None
            wanted = [contiguous_strides(x.shape) for x in program.outputs]
            plan = plan_program(program, strides, wanted, self.plan.target, () if body.is_test else given)
            inner = NativePlan(with_contiguous_results(plan), in_block=in_block, callbacks=callbacks)
            if (results := inner.result_bases()) is None:
                return None
            encode_body = functools.partial(inner._encode_as_body, results)
            bodies.append(
                NativeBody(encode_body, inner.arena_bytes, inner.work, body.is_test, inner.plan.updated)
            )
            kernels += inner.kernels
        self.kernels += kernels
        return bodies

    def _encode_as_body(
        self,
        bases: Sequence[Var],
        steps: Steps,
        arena: Pointer,
        inputs: Sequence[Pointer],
        results: Sequence[Pointer],
    ) -> None:
        given = dict(zip((*self.plan.program.inputs, *bases), (*inputs, *results), strict=True))
        for var, source in reversed(self.plan.overwrites.items()):
            if var in given:
                given[source] = given[var]
        self.encode(self.plan.steps, steps, arena, given.__getitem__)

    def result_bases(self) -> list[Var] | None:
        """If the whole plan is native, the stored value behind each result."""
        if not all(id(step) in self._encoders or self._is_placed_view(step) for step in self.plan.steps):
            return None
        return [self.places[output].base for output in self.plan.program.outputs]


def _elements(step: Step) -> int:
    """About how many it reads and writes."""
    if isinstance(step, Launch):
        return value_of(math.prod(step.kernel.sizes)) * len(step.reads + step.writes)
    if step.equation.primitive.view or step.equation.layout:  # the work of bodies is counted apart
        return 0
    atoms = step.reads[1:] if step.equation.primitive.reaches else (*step.reads, *step.writes)
    return sum(value_of(x.type.numel) for x in atoms)


def _share_short_rows(copies: Sequence[tuple[Atom, Var, Block]]) -> bool:
    """Whether they are a few pieces that stand side by side in many rows of one target, and do not overlap."""
    if not 1 < len(copies) <= _MAX_PIECES_IN_TURN:
        return False
    _, target, (axis, _, _) = copies[-1]
    is_tiled = all(other is target for _, other, _ in copies) and is_same(
        sum(source.shape[axis] for source, _, _ in copies), target.shape[axis]
    )
    return is_tiled and value_of(math.prod(target.shape[axis:])) * target.dtype.itemsize <= _SHORT_ROW
