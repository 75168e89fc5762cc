"""Programs as text. A program prints itself, so this module knows one only by its attributes."""

import itertools
import keyword
import string
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from functrace.ir.atoms import Atom, Literal, Var
from functrace.ir.origin import Origin
from functrace.ir.primitive import Rules
from functrace.ir.types import DTYPE_NAMES

_COMMENT_COLUMN = 64
_ROUTINE = frozenset(
    {"add", "sub", "mul", "div", "neg", "convert", "materialize"}
    | {"where", "check", "eq", "ne", "lt", "le", "and", "or", "not"}
)


class _Equation(Protocol):
    operands: tuple[Atom, ...]
    outputs: tuple[Var, ...]
    params: dict[str, Any]
    origin: Origin

    @property
    def primitive(self) -> Rules: ...

    @property
    def bodies(self) -> Sequence[Any]: ...


class _Program(Protocol):
    name: str
    inputs: tuple[Var, ...]
    outputs: tuple[Atom, ...]

    @property
    def equations(self) -> Sequence[_Equation]: ...

    @property
    def symbols(self) -> Any: ...


def routine_last(primitives: Iterable[str]) -> list[str]:
    """For a summary that may be cut short: the primitives that nearly every kernel has go last."""
    return sorted(primitives, key=_ROUTINE.__contains__)


def _fresh_names() -> Iterator[str]:
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase, repeat=length):
            name = "".join(letters)
            if not keyword.iskeyword(name) and name not in ("inf", "nan"):
                yield name


def _format_param(value: object) -> str:
    if isinstance(value, torch.dtype):
        return DTYPE_NAMES.get(value, str(value))
    if type(value) is tuple:
        return f"({','.join(map(_format_param, value))}{',' * (len(value) == 1)})"
    return getattr(value, "__name__", None) or str(value)


def _format_literal(literal: Literal) -> str:
    """A float32 gets the fewest digits that identify it: 1e-05, and not 9.999999747378752e-06."""
    if literal.dtype != torch.float32:
        return repr(literal.value)
    with np.errstate(over="ignore"):
        return repr(float(str(np.float32(literal.value.real))))


class Printer:
    """Names values in the order in which it meets them."""

    def __init__(self, reserved: Collection[str] = ()) -> None:
        self._fresh = (name for name in _fresh_names() if name not in reserved)
        self._names: dict[Atom, str] = {}

    def name(self, atom: Atom) -> str:
        if isinstance(atom, Literal):
            return _format_literal(atom)
        if atom not in self._names:
            self._names[atom] = next(self._fresh)
        return self._names[atom]

    def declaration(self, atom: Atom) -> str:
        return f"{self.name(atom)}: {atom.type}"

    def equation(self, equation: _Equation) -> str:
        shown = {atom.shape for atom in equation.outputs} | {atom.dtype for atom in equation.outputs}
        hidden = ["device", "type", "message", *(body.name for body in equation.bodies)]
        params = ",".join(
            f"{key}={_format_param(value)}"
            for key, value in equation.params.items()
            if key not in hidden and not (key in ("shape", "dtype") and value in shown)
        )
        outputs = ", ".join(map(self.declaration, equation.outputs))
        call = equation.primitive.name + (f"[{params}]" if params else "")
        return " ".join([*([outputs, "="] if outputs else []), call, *map(self.name, equation.operands)])

    def program(self, program: _Program, name: str, indent: str = "") -> Iterator[str]:
        inputs = ", ".join(map(self.declaration, program.inputs))
        results = ", ".join(str(output.type) for output in program.outputs)
        yield f"{indent}program {name}({inputs}) -> {results or '()'}:"
        previous = ""
        for equation in program.equations:
            line, note = f"{indent}  {self.equation(equation)}", _note(equation)
            yield f"{line:<{_COMMENT_COLUMN}} # {note}" if note and note != previous else line
            previous = note
            for body in equation.bodies:
                yield from self.program(body.program, body.name, indent + "    ")
        yield f"{indent}  return {', '.join(map(self.name, program.outputs))}"


def _note(equation: _Equation) -> str:
    location, regions, backward, recomputed = equation.origin
    remat = regions and "remat " + ".".join(str(region.number) for region in regions)
    return ", ".join(
        str(part)
        for part in (location, "recomputed" if recomputed else backward and "backward", remat)
        if part
    )


def format_program(program: _Program) -> str:
    symbols = program.symbols
    reserved = [symbols.factors[number].text for number in symbols.inputs] if symbols else []
    return "\n".join(Printer(reserved).program(program, program.name))
