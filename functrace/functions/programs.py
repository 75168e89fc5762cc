"""Calling a `Program`, and evaluating one of its equations."""

from __future__ import annotations

import collections
import copy
import dataclasses
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch

from functrace import torch_internals
from functrace.errors import ConcretizationError, DifferentiationError, StructureError, UnsupportedError
from functrace.functions.primitives import UserPrimitive
from functrace.functions.signatures import Signature, type_in_call
from functrace.ir import Atom, Effect, Equation, Literal, Origin, Program, TensorType, Var
from functrace.ir.evaluate import evaluate
from functrace.ir.origin import located
from functrace.ir.sizes import bound, value_of
from functrace.ir.substitution import is_symbolic, substituted
from functrace.runtime.apply import apply
from functrace.runtime.operands import needs_grad_fn, resolved, without_subclasses
from functrace.staging import pytrees
from functrace.staging.sparse import kind_of
from functrace.staging.staged import Staged
from functrace.staging.tracebacks import user_facing
from functrace.tracing.aliasing.overlap import footprint
from functrace.tracing.floats import concrete
from functrace.tracing.gradient_flow import needs_gradient
from functrace.tracing.reads import Guard
from functrace.tracing.sparse.matrices import Matrix, matrix_of, part_of, taken_apart
from functrace.tracing.trace import is_scalar_operand, state
from functrace.tracing.tracer import Tracer


def shares_written_memory(staged: Staged, operands: Sequence[torch.Tensor]) -> bool:
    if not staged.writes:
        return False
    with torch_internals.without_torch_function():
        places = list(map(footprint, operands))
    spaces = collections.defaultdict(list)
    for place in places:
        spaces[place.space].append(place)
    written = (places[write.operand] for write in staged.writes)
    return any(x is not y and x.meets(y) for x in written for y in spaces[x.space])


def _holds_for_any_operands(guard: Guard) -> bool:
    """Some are only about the process, as that an operator's derivative has not been replaced."""
    try:
        return guard.atom is None and guard.test({})
    except KeyError:
        return False


def _outline(matrix: Matrix) -> tuple[Any, ...]:
    return matrix.shape, kind_of(matrix)


class Closure:
    """What makes a program a function again. Caches hold `staged.program`, and so none of the captured tensors."""

    def __init__(
        self, staged: Staged, signature: Signature, records_grad: bool, obstacle: str | None = None
    ) -> None:
        self.staged, self.signature, self.records_grad = staged, signature, records_grad
        self.obstacle = obstacle  # why it can only be looked at
        self._captured_types = staged.program.input_types[len(staged.program.inputs) - len(staged.captured) :]
        self._primitives: dict[UserPrimitive, int] = {}  # each with its count of changes
        # For each captured tensor that is a part of a sparse matrix: that matrix, and which part.
        self._parts = {index: owner for index, x in enumerate(staged.captured) if (owner := part_of(x))}
        with torch_internals.untraced():
            self._matrices = {id(x): (x, _outline(taken_apart(x))) for x, _ in self._parts.values()}

    def __deepcopy__(self, memo: dict[int, Any]) -> Closure:
        staged = dataclasses.replace(self.staged, captured=copy.deepcopy(self.staged.captured, memo))
        twin = Closure(staged, self.signature, self.records_grad, self.obstacle)
        twin._primitives = self._primitives
        return twin

    def attached_to(self, program: Program) -> Program:
        """`program` is what users see of it: another object than its own, with no inputs for Python numbers."""
        program.caller = self
        program.captured = tuple(x for x in self.staged.captured if not is_scalar_operand(x))
        pending, seen = [program], set[int]()
        while pending:
            for equation in pending.pop().equations:
                if isinstance(equation.primitive, UserPrimitive):
                    self._primitives[equation.primitive] = equation.primitive.count_changes()
                for nested in equation.subprograms:
                    pending += [nested] * (id(nested) not in seen)
                    seen.add(id(nested))
                    nested.caller = _call_nested
        return program

    @user_facing
    def __call__(self, _: Program, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.obstacle:
            raise UnsupportedError(located(f"This program cannot be called: {self.obstacle}."))
        arguments, binding = self.signature.match(args, kwargs)
        staged, reads = self.staged, self._reads
        operands = arguments + self.captured()
        self._check(arguments, operands)
        if binding and state.trace:
            parts = staged.program, staged.strides, staged.result_leaves, reads
            program, strides, leaves, reads = substituted(parts, binding.__getitem__, {})
            staged = dataclasses.replace(staged, program=program, strides=strides, result_leaves=leaves)
        with (
            bound(binding) if state.trace is None else nullcontext(),
            nullcontext() if self.records_grad else torch.no_grad(),
        ):
            operands = self._guarded(reads, operands) if reads else operands
            return staged.results(operands, staged.apply(operands))

    def captured(self) -> list[torch.Tensor]:
        """As they are now. An edit of a sparse matrix may have given it other tensors for its parts."""
        captured, trace, parts = list(self.staged.captured), state.trace, {}
        for key, (tensor, outline) in self._matrices.items():
            matrix = matrix_of(trace, tensor) if trace else taken_apart(tensor)
            if _outline(matrix) != outline:
                message = (
                    "The program has captured a sparse matrix, which has since changed its shape, "
                    "whether it is coalesced, or whether it requires grad."
                )
                raise StructureError(located(message, advice="Trace the function again."))
            parts[key] = matrix.parts
        for index, (tensor, position) in self._parts.items():
            captured[index] = parts[id(tensor)][position]
        for tensor, wanted, is_pinned in zip(captured, self._captured_types, self._is_pinned, strict=True):
            if not is_pinned and (found := type_in_call(tensor)) != wanted:
                message = f"The program has captured a tensor as {wanted}, which is now {found}."
                raise StructureError(located(message, advice="Trace the function again."))
        return captured

    def _check(self, arguments: list[torch.Tensor], operands: list[torch.Tensor]) -> None:
        for primitive, changes in self._primitives.items():
            if primitive.count_changes() != changes:
                message = (
                    f"Something that a rule of {primitive.name} reads has changed since the program was made."
                )
                raise ConcretizationError(located(message, advice="Trace or load the program again."))
        if shares_written_memory(self.staged, operands):
            message = "The program writes to a tensor that shares memory with another one that it uses."
            raise UnsupportedError(located(message, advice="Clone one of them."))
        if not self.records_grad and torch.is_grad_enabled():
            given = [*arguments, *(x for x in self.staged.captured if isinstance(x, Tracer))]
            if any(needs_gradient(x, state.trace) for x in given):
                message = "The program was traced under torch.no_grad(), and so has no derivative."
                advice = "Call it under torch.no_grad(), or trace it with gradients enabled."
                raise DifferentiationError(located(message, advice=advice))

    def fallible_guards(self) -> list[Guard]:
        """Those that some call could fail. A value that comes from Python numbers alone is always the same."""
        staged = self.staged
        pairs = zip(reversed(staged.program.inputs), reversed(staged.captured), strict=False)
        constant: set[Atom] = {var for var, tensor in pairs if is_scalar_operand(tensor)}
        for equation in (equation for guard in staged.guards for equation in guard.equations):
            if equation.effects <= {Effect.CHECK} and constant.issuperset(equation.variables):
                constant.update(equation.outputs)
        return [x for x in staged.guards if x.atom not in constant and not _holds_for_any_operands(x)]

    @cached_property
    def _is_pinned(self) -> list[bool]:
        """For each captured tensor, whether it was computed on the way to a read. Those come last."""
        computed = {x for guard in self.staged.guards for e in guard.equations for x in e.outputs}
        inputs = self.staged.program.inputs
        return [x in computed for x in inputs[len(inputs) - len(self.staged.captured) :]]

    @cached_property
    def _reads(self) -> Program | None:
        """From the other inputs to the pinned ones, and then to each value that the function has read."""
        guards, inputs = self.staged.guards, self.staged.program.inputs
        count = len(inputs) - sum(self._is_pinned)
        outputs = [*inputs[count:], *(guard.atom for guard in guards if guard.atom)]
        return Program(inputs[:count], [e for x in guards for e in x.equations], outputs) if guards else None

    def _guarded(self, reads: Program, operands: list[torch.Tensor]) -> list[torch.Tensor]:
        """The operands with new pinned values, if the function would take the path that it took."""
        trace, given = state.trace, operands[: len(reads.inputs)]
        with torch.no_grad():
            results = apply(reads, given) if trace else _evaluated(reads, given)
        pinned = len(operands) - len(given)
        read = iter(results[pinned:])
        values: dict[Atom, torch.Tensor] = dict(zip(self.staged.program.inputs, given, strict=False))
        for guard in self.staged.guards:
            if guard.atom is None:
                holds = _holds_for_any_operands(guard) if trace else guard.test(values)
            else:
                value = trace.concrete(trace.read(next(read))) if trace else next(read)
                with torch_internals.untraced():
                    holds = guard.test({guard.atom: value})
            if not holds:
                message = f"The program depends on {guard.subject}, and does not hold for this call."
                advice = "Use torch.where or functrace.cond, or functrace.jit, which traces again."
                raise ConcretizationError(located(message, advice=advice))
        return given + results[:pinned]


def _evaluated(program: Program, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    with torch_internals.without_autocast():  # its casts are already in the program
        return evaluate(program, without_subclasses(resolved(operands)))


def _with_sizes_settled(program: Program) -> Program:
    """The symbols of a finished trace get the values that they had in it."""
    if not is_symbolic(program):
        return program
    return substituted(program, lambda size: +size if size.symbols.is_open else value_of(size), {})


def _require_types(name: str, given: Sequence[Any], types: Sequence[TensorType]) -> None:
    found = [type_in_call(x) if isinstance(x, torch.Tensor) else type(x).__name__ for x in given]
    if found != list(types):
        wanted, got = (", ".join(map(str, x)) for x in (types, found))
        raise StructureError(located(f"{name} takes ({wanted}), not ({got})."))


@user_facing
def _call_nested(program: Program, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    program = _with_sizes_settled(program)
    _require_types(f"The program {program.name}", [*args, *kwargs], program.input_types)
    return apply(program, args)


def evaluate_equation(equation: Equation, operands: Sequence[Any]) -> list[torch.Tensor]:
    if not isinstance(equation, Equation):
        raise TypeError(located(f"evaluate takes an equation first, not {type(equation).__name__}."))
    name, types = equation.primitive.name, [atom.type for atom in equation.operands]
    if len(operands) != len(types):
        raise StructureError(located(f"This {name} takes {len(types)} operands, not {len(operands)}."))
    atoms = [
        Literal(concrete(x), type) if pytrees.is_number(x) else Var(type)
        for x, type in zip(operands, types, strict=True)
    ]
    # A remat region means nothing for an equation that runs alone.
    own = equation.replace(atoms, origin=None if state.trace else Origin(equation.origin.location))
    program = _with_sizes_settled(Program(own.variables, [own], own.outputs, name))
    tensors = [x for x in operands if not pytrees.is_number(x)]
    _require_types(f"This {name}", tensors, program.input_types)
    if state.trace or needs_grad_fn(tensors):
        return apply(program, tensors, "torch")
    return _evaluated(program, tensors)
