"""Primitives, equations and programs, which refer to each other."""

from __future__ import annotations

import collections
import copy
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

from functrace.ir.atoms import PRIMITIVES, Atom, Literal, Var
from functrace.ir.highlight import abridged, listing_html
from functrace.ir.origin import Origin, Region, located
from functrace.ir.primitive import Effect, Rules
from functrace.ir.printer import format_program
from functrace.ir.sizes import HoldsSizes, Size, Symbols
from functrace.ir.types import TensorType


class Primitive(Rules):
    """An operation of the IR, made from its `Rules`. Calling it emits an equation into the current builder."""

    __slots__ = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if PRIMITIVES.setdefault(self.name, self) is not self:
            raise ValueError(f"two primitives are named {self.name}")

    def bind(self, operands: Sequence[Atom], params: dict[str, Any]) -> tuple[Var, ...]:
        try:
            types = self.infer(*[operand.type for operand in operands], **params)
        except (AttributeError, TypeError):
            self.require_atoms(operands)
            raise
        outputs = tuple(map(Var, types)) if self.multiple else (Var(types),)
        builder = current_builder()
        builder.equations.append(Equation(self, tuple(operands), outputs, params, builder.origin))
        return outputs

    def __call__(self, *operands: Any, **params: Any) -> Atom:
        return self.bind(operands, params)[0]

    def many(self, *operands: Atom, **params: Any) -> tuple[Var, ...]:
        """Emit a primitive with several results."""
        return self.bind(operands, params)

    def __deepcopy__(self, memo: object) -> Primitive:
        return self

    def key(self, params: dict[str, Any]) -> Iterable[Hashable]:
        """Equal for two equations of this primitive that compute the same from the same operands."""
        return params.items()

    def require_atoms(self, operands: Sequence[Any]) -> None:
        if not all(isinstance(x, Atom) for x in operands):
            message = f"The built-in primitive {self.name} cannot be called on tensors."
            advice = "Call the torch function, or functrace.extend.evaluate(equation, *operands)."
            raise TypeError(located(message, advice=advice)) from None


class Builder:
    """A growing list of equations, and the origin that the next one gets."""

    __slots__ = ("equations", "origin")

    def __init__(self, origin: Origin | None = None) -> None:
        self.equations: list[Equation] = []
        self.origin = origin or Origin()


class _State(threading.local):
    """Each thread has its own current builder."""

    builder: Builder | None = None


_state = _State()


def current_builder() -> Builder:
    builder = _state.builder
    if builder is None:
        raise RuntimeError("primitives can only be emitted while a program is being built")
    return builder


@contextmanager
def building(builder: Builder) -> Iterator[Builder]:
    previous, _state.builder = _state.builder, builder
    try:
        yield builder
    finally:
        _state.builder = previous


def current_origin() -> Origin | None:
    return _state.builder.origin if _state.builder else None


class Body(NamedTuple):
    """The nested program in the parameter `name`, and how often it runs: once, where only the data can tell."""

    name: str
    program: Program
    runs: int = 1
    runs_without_recomputation: int | None = None  # if that differs
    is_step: bool = False  # of a loop
    is_test: bool = False  # its result steers the equation, and is none of its results


class Rows(NamedTuple):
    """A `range` whose numbers may be symbolic."""

    first: int
    length: int
    step: int


class OperandLayout(NamedTuple):
    """An equation's operands: `own` ones that no body sees, constants, carries, and then stacks.

    Its results are the last carries, and then the rest. A loop with stacks has one body, which takes a row of
    each stacked operand and gives a row of each stacked result, for each of `rows` in turn.
    """

    own: int
    consts: int
    carries: int = 0
    rows: Rows | None = None


class Equation:
    """One step of a program: `outputs = primitive[params](*operands)`. It must not be changed.

    `operands` are `Var`s and `Literal`s, and `outputs` are `Var`s. `primitive.name` is the name that a program prints.
    `params` is a dict of hashable values, such as the axes of a sum or the `Program` that is a loop's body.
    """

    __slots__ = ("operands", "origin", "outputs", "params", "primitive")

    def __init__(
        self,
        primitive: Primitive,
        operands: tuple[Atom, ...],
        outputs: tuple[Var, ...],
        params: dict[str, Any],
        origin: Origin,
    ) -> None:
        self.primitive = primitive
        self.operands = operands
        self.outputs = outputs
        self.params = params
        self.origin = origin

    def replace(
        self,
        operands: Iterable[Atom] | None = None,
        outputs: Iterable[Var] | None = None,
        params: dict[str, Any] | None = None,
        origin: Origin | None = None,
    ) -> Equation:
        """A new equation of the same primitive, with the parts that are given in place of its own."""
        return Equation(
            self.primitive,
            self.operands if operands is None else tuple(operands),
            self.outputs if outputs is None else tuple(outputs),
            self.params if params is None else params,
            self.origin if origin is None else origin,
        )

    @property
    def variables(self) -> list[Var]:
        """The operands that are not literals."""
        return [operand for operand in self.operands if isinstance(operand, Var)]

    @property
    def differentiable_operands(self) -> tuple[Atom, ...]:
        """The operands that autograd would link the results to."""
        return self.operands[self.primitive.detached_operands :]

    @property
    def bodies(self) -> Sequence[Body]:
        nesting = self.primitive.nesting
        return nesting.bodies(**self.params) if nesting else ()

    @property
    def layout(self) -> OperandLayout | None:
        nesting = self.primitive.nesting
        return nesting.layout(**self.params) if nesting and nesting.layout else None

    @property
    def subprograms(self) -> Iterator[Program]:
        return (value for value in self.params.values() if isinstance(value, Program))

    @property
    def effects(self) -> frozenset[Effect]:
        if self.primitive.effects_of:
            return self.primitive.effects_of(**self.params)
        if self.primitive.nesting is None:
            return self.primitive.effects
        return self.primitive.effects.union(*(program.effects for program in self.subprograms))

    def __repr__(self) -> str:
        return f"<{self.primitive.name} at {self.origin.location}>"


class Program:
    """A pure function of tensors, from `make_ir` or `load`. Call it like the function that was traced.

    `inputs` are `Var`s: one for each tensor among the arguments, and then one for each tensor in `captured`.
    `equations` compute the `outputs` from those, in order. A program among an equation's parameters is called with a
    tensor for each input, and returns a list. Programs with the same structure and lines are equal, whatever they
    have captured.
    """

    captured: tuple[Any, ...] = ()
    # (program, args, kwargs) -> result. It comes from a layer that can run programs, with those that users get.
    caller: Callable[..., Any] | None = None

    def __init__(
        self,
        inputs: Iterable[Var],
        equations: Iterable[Equation],
        outputs: Iterable[Atom],
        name: str = "main",
    ) -> None:
        self.inputs = tuple(inputs)
        self.equations = tuple(equations)
        self.outputs = tuple(outputs)
        self.name = name
        self._was_compared = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.caller is None:
            raise TypeError(located("Only a program from functrace.make_ir or functrace.load can be called."))
        return self.caller(self, args, kwargs)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            located("A program cannot be pickled.", advice="Use functrace.save and functrace.load.")
        )

    def __copy__(self) -> Program:
        twin = self.replace()
        twin.captured, twin.caller = self.captured, self.caller
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Program:
        """Only what it has captured can change."""
        twin = self.replace()
        twin.captured, twin.caller = copy.deepcopy((self.captured, self.caller), memo)
        return twin

    @property
    def input_types(self) -> list[TensorType]:
        return [var.type for var in self.inputs]

    @property
    def output_types(self) -> list[TensorType]:
        return [atom.type for atom in self.outputs]

    @cached_property
    def effects(self) -> frozenset[Effect]:
        return frozenset().union(*(equation.effects for equation in self.equations))

    @cached_property
    def budgets(self) -> tuple[Region, ...]:
        """The regions that have a budget, each before those inside it. Nested programs have their own."""
        stacks = {equation.origin.regions: None for equation in self.equations}
        return tuple({region: None for stack in stacks for region in stack if region.budget is not None})

    @cached_property
    def symbols(self) -> Symbols | None:
        """Those of its symbolic sizes, if it has any."""
        pending: list[Any] = [self._structure, [x.type for e in self.equations for x in e.outputs]]
        while pending:
            part = pending.pop()
            if type(part) is Size:
                return part.symbols
            if type(part) is Program and part.symbols:
                return part.symbols
            if isinstance(part, tuple | list) and type(part) is not Origin:
                pending += part
            elif isinstance(part, HoldsSizes):
                pending += part.parts()
        return None

    def uses(self) -> collections.Counter[Atom]:
        """How often each value is an operand or an output."""
        return collections.Counter([*self.outputs, *(x for e in self.equations for x in e.operands)])

    def producers(self) -> dict[Atom, Equation]:
        return {output: equation for equation in self.equations for output in equation.outputs}

    def replace(
        self,
        inputs: Iterable[Var] | None = None,
        equations: Iterable[Equation] | None = None,
        outputs: Iterable[Atom] | None = None,
    ) -> Program:
        """A new program of the same name, with the parts that are given in place of its own."""
        return Program(
            self.inputs if inputs is None else inputs,
            self.equations if equations is None else equations,
            self.outputs if outputs is None else outputs,
            self.name,
        )

    def pruned(self, outputs: Sequence[Atom] | None = None) -> Program:
        """The program without the pure equations that `outputs` (by default its own) do not need."""
        outputs = self.outputs if outputs is None else outputs
        return self.replace(equations=live_equations(self.equations, outputs), outputs=outputs)

    @cached_property
    def _structure(self) -> tuple[Hashable, ...]:
        numbers: dict[Atom, Hashable] = {var: number for number, var in enumerate(self.inputs)}
        parts: list[Hashable] = [var.type for var in self.inputs]
        for equation in self.equations:
            parts += (equation.primitive, equation.origin, *equation.primitive.key(equation.params))
            parts += [atom.key if type(atom) is Literal else numbers[atom] for atom in equation.operands]
            for output in equation.outputs:
                numbers[output] = len(numbers)
        parts.append(tuple(atom.key if type(atom) is Literal else numbers[atom] for atom in self.outputs))
        return tuple(parts)

    @cached_property
    def _hash(self) -> int:
        return hash(self._structure)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Program):
            return self is other
        if self._structure is other._structure:
            return True
        is_equal = self._structure == other._structure
        is_repeated, self._was_compared, other._was_compared = (
            self._was_compared and other._was_compared,
            True,
            True,
        )
        if is_equal and is_repeated and self.symbols is None and other.symbols is None:
            # A cache compares the same two on every call, which for a whole model takes a millisecond.
            other._structure = self._structure
        return is_equal

    def __repr__(self) -> str:
        return format_program(self)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text("\n".join(abridged(repr(self))))

    def _repr_html_(self) -> str:
        return listing_html(repr(self))


def live_equations(equations: Sequence[Equation], outputs: Iterable[Atom]) -> list[Equation]:
    """Those of `equations` that have effects, or that `outputs` or the effects need."""
    needed, live = set(outputs), []
    for equation in reversed(equations):
        if not needed.isdisjoint(equation.outputs) or equation.effects:
            live.append(equation)
            needed.update(equation.operands)
    return live[::-1]


def dependents(equations: Iterable[Equation], sources: Iterable[Atom]) -> set[Atom]:
    """`sources` and every value computed from one of them."""
    reached = set(sources)
    for equation in equations:
        if not reached.isdisjoint(equation.operands):
            reached.update(equation.outputs)
    return reached
