"""Sums that a matrix product takes in as it stores its result."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import torch

from functrace import primitives as p
from functrace.compiler.kinds import is_computed_by_readers, is_fusible
from functrace.compiler.layouts import Place, place_of_view, result_strides
from functrace.ir import CPU, Atom, Equation, Program, Var
from functrace.ir.program import Builder, building
from functrace.ir.sizes import value_of
from functrace.ir.strides import Strides, reshaped_strides

# A smaller result is still in the cache when a kernel adds to it.
_MIN_BYTES = 1 << 17
# A product is put off past at most this many other calls, since its operands live that much longer.
_MAX_DELAY = 1


class _Sums:
    def __init__(self, program: Program, input_strides: Sequence[Strides]) -> None:
        self._producers = program.producers()
        self._readers: collections.defaultdict[Atom, list[Equation]] = collections.defaultdict(list)
        for equation in program.equations:
            for operand in equation.operands:
                self._readers[operand].append(equation)
        self._outputs = set(program.outputs)
        # Of the values that are in memory whatever fuses.
        self._places: dict[Atom, Place] = {
            x: Place(x, strides) for x, strides in zip(program.inputs, input_strides, strict=True)
        }
        self._calls = 0
        self._calls_until: dict[Atom, int] = {}

    def rewritten(self, equation: Equation) -> list[Equation]:
        equations = [equation]
        if equation.primitive is p.add:
            x, y = equation.operands
            equations = self._joined(equation, x, y) or self._joined(equation, y, x) or equations
        for each in equations:
            if each.primitive.view:
                place = self._places.get(each.operands[0])
                if place and (place := place_of_view(each, place)):
                    self._places[each.outputs[0]] = place
            elif _is_call(each):
                self._calls += 1
                for output, strides in zip(each.outputs, result_strides(each), strict=True):
                    self._places[output], self._calls_until[output] = Place(output, strides), self._calls
        return equations

    def _joined(self, add: Equation, addend: Atom, term: Atom) -> list[Equation] | None:
        (total,) = add.outputs
        if total.device != CPU or total.dtype not in (torch.float32, torch.float64):
            return None
        product, place = self._product_behind(term), self._places.get(addend)
        if product is None or place is None or value_of(total.type.nbytes) < _MIN_BYTES:
            return None
        shape = product.outputs[0].shape
        strides = reshaped_strides(total.shape, place.strides, shape)
        if strides is None or strides[-1] != 1:
            return None
        # A kernel that reads the sum adds a bias for nothing, but would keep all of many products until it runs.
        is_bias = 0 in strides
        if self._is_read_by_a_kernel(total) if is_bias else place.base not in self._calls_until:
            return None
        with building(Builder(product.origin)) as builder:
            result = p.add_matmul(p.reshape(addend, shape), *product.operands)
        view = Equation(p.reshape_p, (result,), (total,), {"shape": total.shape}, add.origin)
        return [*builder.equations, view]

    def _product_behind(self, atom: Atom) -> Equation | None:
        """The recent product of which `atom` is a reshape, if nothing else reads it."""
        while len(self._readers[atom]) == 1 and atom not in self._outputs and atom in self._producers:
            producer = self._producers[atom]
            if producer.primitive is p.matmul_p:
                return producer if self._calls - self._calls_until[atom] <= _MAX_DELAY else None
            if producer.primitive is not p.reshape_p:
                break
            atom = producer.operands[0]
        return None

    def _is_read_by_a_kernel(self, value: Var) -> bool:
        return any(
            self._is_read_by_a_kernel(reader.outputs[0]) if reader.primitive.view else not _is_call(reader)
            for reader in self._readers[value]
        )


def _is_call(equation: Equation) -> bool:
    return not is_computed_by_readers(equation) and not is_fusible(equation, CPU.type)


def with_addends_in_products(program: Program, input_strides: Sequence[Strides]) -> Program:
    sums = _Sums(program, input_strides)
    equations = [new for equation in program.equations for new in sums.rewritten(equation)]
    if len(equations) == len(program.equations):
        return program
    return program.replace(equations=equations).pruned()
