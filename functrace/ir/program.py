"""Values, equations and programs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from functrace.ir.highlight import abridged, listing_html
from functrace.ir.origin import Origin, Region
from functrace.ir.types import BOOL, COMPLEX, INTEGER, Number, Shape, TensorType

if TYPE_CHECKING:
    from functrace.ir.primitive import Effect, Primitive

# Every primitive by name. It lives here so that `x * y` can emit `mul` without importing the primitives.
PRIMITIVES: dict[str, Primitive] = {}


def _operator(name: str) -> Callable[[Atom, Atom | Number], Atom]:
    return lambda self, other: PRIMITIVES[name](self, other)


def _reflected(name: str) -> Callable[[Atom, Atom | Number], Atom]:
    return lambda self, other: PRIMITIVES[name](other, self)


class Atom:
    """An operand. Operators emit primitives and never promote or broadcast; `==` is identity."""

    __slots__ = ("type",)
    type: TensorType

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype

    @property
    def device(self) -> torch.device:
        return self.type.device

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __lt__, __gt__ = _operator("lt"), _reflected("lt")
    __le__, __ge__ = _operator("le"), _reflected("le")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __matmul__ = _operator("matmul")

    def __neg__(self) -> Atom:
        return PRIMITIVES["neg"](self)

    def __invert__(self) -> Atom:
        return PRIMITIVES["not"](self)


class Var(Atom):
    """An input of a program or a result of an equation."""

    __slots__ = ()

    def __init__(self, type: TensorType) -> None:
        self.type = type

    def __repr__(self) -> str:
        return f"Var({self.type})"


class Literal(Atom):
    """One number repeated over a whole type. It is part of the program's structure, and of its kernels."""

    __slots__ = ("value",)

    def __init__(self, value: Number, type: TensorType) -> None:
        dtype = type.dtype
        cast: Any = int if dtype in INTEGER else bool if dtype in BOOL else float
        self.value: Number = complex(value) if dtype in COMPLEX else cast(value)
        self.type = type

    @property
    def key(self) -> Hashable:
        return repr(self.value), self.type  # repr tells -0.0 from 0.0, and equates NaNs

    def __repr__(self) -> str:
        return f"Literal({self.value!r}, {self.type})"


def full_like(x: Atom, value: Number) -> Literal:
    return Literal(value, x.type)


def zeros(type: TensorType) -> Literal:
    return Literal(0, type)


class Equation:
    """`outputs = primitive[params](*operands)`. Never changed once made; `params` are hashable."""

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
    def subprograms(self) -> Iterator[Program]:
        return (value for value in self.params.values() if isinstance(value, Program))

    @property
    def effects(self) -> frozenset[Effect]:
        if self.primitive.effects_of:
            return self.primitive.effects_of(**self.params)
        if not self.primitive.nests:
            return self.primitive.effects
        return self.primitive.effects.union(*(program.effects for program in self.subprograms))

    def __repr__(self) -> str:
        return f"<{self.primitive.name} at {self.origin.location}>"


class Program:
    """A closed, pure function of tensors. Programs with the same structure and origins are equal."""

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
            parts += (equation.primitive, equation.origin, *equation.params.items())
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
        return self is other or (isinstance(other, Program) and self._structure == other._structure)

    def __repr__(self) -> str:
        from functrace.ir.printer import format_program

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
