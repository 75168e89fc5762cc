"""The typed, pure SSA representation that every other layer reads or writes."""

from functrace.ir.builder import Builder, build_program, building, current_builder, inline, replay
from functrace.ir.origin import Location, Origin, Region
from functrace.ir.primitive import Effect, Primitive
from functrace.ir.program import Atom, Equation, Literal, Program, Var, full_like, zeros
from functrace.ir.types import CPU, Number, Shape, TensorType, TypeRuleError

__all__ = [
    "CPU",
    "Atom",
    "Builder",
    "Effect",
    "Equation",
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
