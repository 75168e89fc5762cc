"""The rules that a primitive can have. Passes ask for these, and keep no lists of primitives."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Rule = Callable[..., Any]


class Effect(enum.Enum):
    """Equations with effects are never dropped or merged, and keep their order."""

    RANDOM = "random"
    CHECK = "check"
    IO = "io"
    # Comes with IO. Other processes take part, so it is also never repeated, masked or reordered by a read.
    COLLECTIVE = "collective"
    # Comes with IO. No value depends on it, so whoever runs a program again leaves it out.
    PRINT = "print"


class Fusion(enum.Enum):
    """What a primitive becomes in a kernel."""

    NONE = enum.auto()  # it stays a torch call, or is replaced by its expansion
    # These four follow from the rules `view`, `c` or `parts`, `combiner` and `copies`.
    VIEW = enum.auto()
    EXPRESSION = enum.auto()
    REDUCTION = enum.auto()
    PIECES = enum.auto()
    BARRIER = enum.auto()  # a view whose operand is never computed in its reader's kernel
    # The kernel IR has a kind of value for each of these four.
    IOTA = enum.auto()
    CONVERT = enum.auto()
    CHECK = enum.auto()
    GATHER = enum.auto()
    # Simplification replaces these two, so a pass that runs before it must be told by what.
    BECOMES_VIEWS = enum.auto()
    BECOMES_ELEMENTWISE = enum.auto()


class Combiner(NamedTuple):
    """How a kernel reduces: by the C function `name`, starting from `identity(dtype)`."""

    name: str
    identity: Rule
    is_partwise: bool = False  # whether it reduces each part of complex numbers alone


class Block(NamedTuple):
    """Where an operand is copied to: the positions of the result from `start` on `axis`, `step` apart."""

    axis: int = 0
    start: int = 0
    step: int = 1


class Redraw(NamedTuple):
    """How to repeat a draw: `primitive(state, *operands, **params)`, from a state of `generator(equation)`."""

    generator: Rule
    primitive: Any


class Nesting(NamedTuple):
    """The rules of a primitive whose parameters hold programs. Each takes the parameters as keywords.

    bodies         () -> a `Body` for each of the programs
    layout         () -> the `OperandLayout`, if transforms and the NaN check can meet the primitive
    with_constant  () -> the parameters that change when the bodies take one more constant, in front
    with_carry     (like) -> the same for one more carry, which goes with the one at position `like`.
                   A branch only has one more result.
    prune          (which results are used) -> a `Pruned`, without dead operands and results
    fit            (room) -> the parameters with which it takes no more than a `Room`. By default only
                   its bodies are planned within that.
    unlimited      () -> its parameters with no limit on memory, if `fit` has not chosen them yet
    note           () -> what a report says of it
    in_place       whether the bodies get views of the operands and then of the results, and return nothing
    on_each_thread whether every thread of the CPU runs a body at once
    """

    bodies: Rule
    layout: Rule | None = None
    with_constant: Rule | None = None
    with_carry: Rule | None = None
    prune: Rule | None = None
    fit: Rule | None = None
    unlimited: Rule | None = None
    note: Rule | None = None
    in_place: bool = False
    on_each_thread: bool = False


@dataclass(eq=False, repr=False, slots=True)
class Rules:
    """All that is known of a primitive.

    These rules also take the equation's parameters as keywords. A rule returns one value, or a
    sequence if `multiple` is set. Tangents and cotangents are None where they are known to be zero.

    infer       (*operand types) -> result type; raises TypeRuleError
    run         (*tensors) -> tensor, in torch ops; it must not write to its operands
    jvp         (tangents, operands, result) -> tangent; called only if some tangent is not None
    joint_jvp   (tangents, operands, reverse) -> (results, tangents), both sequences; for rules that
                emit the primal themselves. `reverse` says that the tangents are going to be transposed.
    split_jvp   `joint_jvp` for `linearize`, where no equation may give both a result and a tangent
    transpose   (cotangent, operands) -> a cotangent per operand; linear operands arrive as `Linear`
    batch       (batching, operands, batched) -> result; batched values have the batch in dimension 0
    expand      (*operands) -> result, in other primitives; it stands in for any rule that is missing
    c           the scalar expression of an elementwise primitive (see backends/c/expression.py),
                or a function (dtype) -> expression
    parts       (*operands) -> result, in real primitives, with `Parts` for complex values; it stands in for `c`
    strides     (*operand types) -> the strides that `run` gives each result, if not contiguous
    run_into    (*tensors, out) -> None, where torch can write into a planned buffer
    alone       (a result's position) -> the parameters that give only that result, if that is less work
    effects_of  () -> the effects, where they depend on the parameters
    generators  () -> the generators that it draws from, besides the default ones
    needs_host  () -> why a CUDA graph cannot replay it, as a clause, if that shows in neither types nor effects
    view        (operand type) -> the `IndexMap` of a primitive that only selects and reorders elements
    copies      (*operand types) -> a `Block` for each, if it only copies them into its result, in order
    reaches     (*tensors) -> a subscript for the elements that it changes, if it is an update: its result is its
                first operand with the second written into it. `run_into` must then take that operand as `out`.

    The rules for planning take the equation.

    flops       -> the operations of a matmul or the like, which run at the processor's full rate
    elements    -> how many elements anything else works on, if not those of its largest result
    scratch     (strides_of) -> the bytes that `run` takes for itself. By default that is as much as its
                results, or nothing if it is elementwise or has `view`, `combiner` or `run_into`.
    operand_strides
                -> for some of its operands, the strides that spare `run` a copy
    takes_strides
                (index, strides) -> whether such an operand can have these strides. If not, it is copied first.
    absorbs_padding
                -> the image, if any, whose padded positions it can read as a number, so that they need no memory
    tiling      -> a `Factor` for each way to do it a piece at a time. Views and elementwise primitives need
                none. A parameter named `shape` must be the result's, and each piece gets its own.
    """

    name: str
    infer: Rule
    run: Rule | None = None
    jvp: Rule | None = None
    joint_jvp: Rule | None = None
    split_jvp: Rule | None = None
    transpose: Rule | None = None
    batch: Rule | None = None
    expand: Rule | None = None
    c: str | Rule | None = None
    parts: Rule | None = None
    strides: Rule | None = None
    run_into: Rule | None = None
    effects: frozenset[Effect] = frozenset()
    alone: Rule | None = None
    effects_of: Rule | None = None
    generators: Rule | None = None
    needs_host: Rule | None = None
    view: Rule | None = None
    copies: Rule | None = None
    reaches: Rule | None = None
    flops: Rule | None = None
    elements: Rule | None = None
    scratch: Rule | None = None
    operand_strides: Rule | None = None
    takes_strides: Rule | None = None
    absorbs_padding: Rule | None = None
    tiling: Rule | None = None
    fusion: Fusion = Fusion.NONE
    # For a reduction of one operand over the parameter `axes`.
    combiner: Combiner | None = None
    redraw: Redraw | None = None
    nesting: Nesting | None = None
    multiple: bool = False
    elementwise: bool = False
    # Whether `run` may return its first operand's memory.
    aliases: bool = False
    # Whether `run` takes a 0-dim CPU tensor for any operand, on every device.
    takes_cpu_scalars: bool = False
    # Whether its operands on the CPU are a generator's state, from which it makes a draw again.
    repeats_draw: bool = False
    # Whether the policy `dots_saveable` keeps its results.
    is_dot: bool = False
    # Whether `remat` may copy it into the backward pass, as far as its effects allow.
    rematerializable: bool = True
    # False for an effect that derivatives do not pass through.
    differentiable: bool = True
    # How many leading operands give only their value to the result, which has the derivative of the others.
    detached_operands: int = 0

    def __post_init__(self) -> None:
        if self.fusion is not Fusion.NONE:
            return
        if self.view:
            self.fusion = Fusion.VIEW
        elif self.c or self.parts:
            self.fusion = Fusion.EXPRESSION
        elif self.combiner:
            self.fusion = Fusion.REDUCTION
        elif self.copies:
            self.fusion = Fusion.PIECES

    @property
    def nests(self) -> bool:
        return self.nesting is not None

    def listed(self, result: Any) -> Sequence[Any]:
        """A rule's result as one item per output."""
        return result if self.multiple else (result,)

    def unlisted(self, results: Sequence[Any]) -> Any:
        """The inverse of `listed`."""
        return results if self.multiple else results[0]

    def __repr__(self) -> str:
        return self.name
