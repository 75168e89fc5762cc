"""A program as a JSON document and a list of tensors.

Null, bools, ints, finite floats and strings stand for themselves, and an array for a tuple. Any other value is an
object with one key, which says what it is. Types, origins, tensors and programs are written once, in tables.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import torch

from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.functions.callbacks import _Callback
from functrace.functions.primitives import UserPrimitive
from functrace.functions.programs import Closure
from functrace.ir import Atom, Equation, Literal, Location, Origin, Program, TensorType
from functrace.ir.notebook import cell_name
from functrace.ir.origin import located
from functrace.ir.sizes import Size, Symbols
from functrace.ir.strides import memory_order
from functrace.runtime.autograd.callbacks import Callback
from functrace.saving import vocabulary
from functrace.saving.sizes import SizeWriter
from functrace.saving.trees import write_tree
from functrace.saving.vocabulary import CONSTANTS, RECORDS, Text, any_text
from functrace.tracing.trace import is_scalar_operand
from functrace.tracing.tracer import Tracer
from functrace.transforms.custom_rules import HookDerivative

_RECORD_NAMES = {record.cls: name for name, record in RECORDS.items()}
_CONSTANT_NAMES = {id(value): name for name, value in CONSTANTS.items()}
_WITHOUT_GUARDS = (
    "Use torch.where or functrace.cond in place of a read, functrace.random in place of a generator, "
    "and validate_args=False for a distribution."
)


def _refuse(reason: str, advice: str = "", location: Location | None = None) -> NoReturn:
    raise UnsupportedError(located(f"The program cannot be saved: {reason}.", location, advice))


def _location(location: Location | None) -> Any:
    """Without the folder, which is no reader's business."""
    if location is None:
        return None
    return [cell_name(location.file) or os.path.basename(location.file).strip("<>"), *location[1:]]


class _Writer:
    def __init__(self, symbols: Symbols | None) -> None:
        self.sizes = SizeWriter(symbols) if symbols else None
        self.tables: dict[str, list[Any]] = {"types": [], "origins": [], "tensors": [], "programs": []}
        self.tensors: list[torch.Tensor] = []
        self._positions: dict[Hashable, int] = {}
        self._primitives: dict[str, Any] = {}
        self._location: Location | None = None

    def _entry(self, table: str, key: Hashable, make: Callable[[], Any]) -> int:
        if (table, key) not in self._positions:
            self.tables[table].append(make())
            self._positions[table, key] = len(self.tables[table]) - 1
        return self._positions[table, key]

    def value(self, value: Any, text: Text | None = any_text) -> Any:
        """`text` says which strings may stand here. With None, neither may any inside it, nor a program."""
        value = +value if type(value) is Size else value
        kind = type(value)
        if value is None or kind in (bool, int) or (kind is float and math.isfinite(value)):
            return value
        if kind is str and text and text(value):
            return value
        if kind is tuple:
            return [self.value(item, text) for item in value]
        if kind is list:
            return {"list": self.value(tuple(value), text)}
        if kind is float:
            return {"float": repr(value)}
        if kind is complex:
            return {"complex": self.value((value.real, value.imag))}
        if kind is torch.device:
            return {"device": str(value)}
        if kind is TensorType:
            return {"type": self.type(value)}
        if kind is Size and self.sizes and value.symbols is self.sizes.symbols:
            return {"size": self.sizes.terms(value)}
        if kind is Program and text:
            return {"program": self.program(value)}
        if id(value) in _CONSTANT_NAMES:
            return {"constant": _CONSTANT_NAMES[id(value)]}
        if kind in _RECORD_NAMES:
            record = RECORDS[_RECORD_NAMES[kind]]
            fields = record.fields(value).items()
            return {
                _RECORD_NAMES[kind]: {
                    name: self.value(x, text and record.text.get(name)) for name, x in fields
                }
            }
        if torch_internals.is_operator(value) and (value.namespace != "aten" or vocabulary.is_safe(value)):
            return {"operator": str(value)}
        self._refuse_value(value)

    def _refuse_value(self, value: Any) -> NoReturn:
        if isinstance(value, Callback | HookDerivative | _Callback):
            advice = "A file holds no code. Write it in torch, or make it a functrace.extend.Primitive."
            _refuse(
                "it calls back into Python, as a gradient hook or a pure_callback does",
                advice,
                self._location,
            )
        if type(value) is Size:
            _refuse("it was traced inside a jitted function whose sizes vary")
        shown = getattr(value, "__name__", None) or (
            repr(value) if type(value) is str else f"a {type(value).__name__}"
        )
        advice = "A file holds tensors, numbers and strings, and no Python function or other object."
        _refuse(f"it refers to {shown}", advice, self._location)

    def type(self, type: TensorType) -> int:
        # A size's text, unlike its `==`, says nothing of the values in one call.
        return self._entry("types", str(type), lambda: self.value(tuple(type), None))

    def tensor(self, tensor: torch.Tensor) -> int:
        if isinstance(tensor, Tracer) or tensor.is_meta:
            _refuse("a tensor that it has captured has no values")

        def write() -> Any:
            order = tuple(memory_order(tensor.stride()))
            self.tensors.append(tensor.detach().permute(order))
            return {
                "type": self.type(TensorType.of(tensor)),
                "order": order,
                "requires_grad": tensor.requires_grad,
            }

        return self._entry("tensors", id(tensor), write)

    def _origin(self, origin: Origin) -> int:
        return self._entry("origins", origin, lambda: [_location(origin.location), *self.value(origin[1:])])

    def _primitive(self, equation: Equation) -> Any:
        primitive = equation.primitive
        if not vocabulary.is_portable(primitive):
            _refuse(
                f"it has the primitive {primitive.name}, which is for this process alone",
                location=self._location,
            )
        if not isinstance(primitive, UserPrimitive):
            return primitive.name
        if self._primitives.setdefault(primitive.name, primitive) is not primitive:
            _refuse(f"it has two primitives that are named {primitive.name}", location=self._location)
        return {"defined": primitive.name}

    def program(self, program: Program) -> int:
        return self._entry("programs", id(program), lambda: self._program(program))

    def _program(self, program: Program) -> dict[str, Any]:
        """Variables are numbered as they are defined. A literal is its value and its type."""
        numbers: dict[Atom, int] = {var: number for number, var in enumerate(program.inputs)}

        def atom(x: Atom) -> Any:
            return [self.value(x.value), self.type(x.type)] if isinstance(x, Literal) else numbers[x]

        equations = []
        for equation in program.equations:
            self._location = equation.origin.location
            primitive, origin = self._primitive(equation), self._origin(equation.origin)
            params = {
                name: self.value(x, vocabulary.text_in(equation.primitive, name, type(x) is Program))
                for name, x in equation.params.items()
            }
            types = [self.type(x.type) for x in equation.outputs]
            equations.append([primitive, list(map(atom, equation.operands)), params, types, origin])
            for output in equation.outputs:
                numbers[output] = len(numbers)
        self._location = None
        return {
            "name": program.name,
            "inputs": [self.type(x.type) for x in program.inputs],
            "equations": equations,
            "outputs": list(map(atom, program.outputs)),
        }


def _closure_of(program: Any) -> Closure:
    if not (isinstance(program, Program) and isinstance(program.caller, Closure)):
        message = (
            f"save takes a program from functrace.make_ir or functrace.load, not {type(program).__name__}."
        )
        raise TypeError(located(message, advice="Write save(functrace.make_ir(f)(*args), path)."))
    closure, staged = program.caller, program.caller.staged
    if closure.obstacle:
        _refuse(closure.obstacle)
    for guard in closure.fallible_guards():
        _refuse(f"it has a guard on {guard.subject}", _WITHOUT_GUARDS)
    if staged.appearances:
        _refuse("it returns a tensor that has a subclass or attributes, or that it has made require grad")
    return closure


def document_of(program: Program) -> tuple[dict[str, Any], list[torch.Tensor]]:
    closure = _closure_of(program)
    staged, signature = closure.staged, closure.signature
    captured = [x for x in closure.captured() if not is_scalar_operand(x)]
    writer = _Writer(signature.symbols)
    # The function's Python numbers are operands of `staged.program`, and literals in `program`.
    count = len(staged.program.inputs) - len(staged.captured)
    kept = [*range(count), *(count + i for i, x in enumerate(staged.captured) if not is_scalar_operand(x))]
    positions = {operand: position for position, operand in enumerate(kept)}
    document = {
        "program": writer.program(program),
        "captured": list(map(writer.tensor, captured)),
        "arguments": {
            "tree": write_tree(signature.tree, writer.value),
            "leaves": writer.value((*signature.leaves,)),
        },
        "results": {
            "tree": write_tree(staged.result_tree, writer.value),
            "leaves": writer.value((*staged.result_leaves,)),
        },
        "strides": writer.value(staged.strides),
        "writes": [[positions[operand], is_tracked] for operand, is_tracked in staged.writes],
        "records_grad": closure.records_grad,
        "enables_grad": staged.enables_grad,
        "has_derivatives": staged.has_derivatives,
    }
    sizes = writer.sizes and {**writer.sizes.document(_location), "sources": signature.sources}
    return {**document, "sizes": sizes, **writer.tables}, writer.tensors
