"""The typed, pure SSA representation that every other layer reads or writes."""

from functrace.ir.atoms import Atom, Literal, Var, full_like, zeros
from functrace.ir.builder import build_program, inline, replay
from functrace.ir.origin import Location, Origin, Region
from functrace.ir.primitive import Effect, Fusion
from functrace.ir.program import Builder, Equation, Primitive, Program, building, current_builder
from functrace.ir.types import CPU, Number, Shape, TensorType, TypeRuleError

__all__ = [
    "CPU",
    "Atom",
    "Builder",
    "Effect",
    "Equation",
    "Fusion",
    "Literal",
    "Location",
    "Number",
    "Origin",
    "Primitive",
    "Program",
    "Region",
    "Shape",
    "TensorType",
    "TypeRuleError",
    "Var",
    "build_program",
    "building",
    "current_builder",
    "full_like",
    "inline",
    "replay",
    "zeros",
]
