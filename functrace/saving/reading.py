"""A program from the document that `writing.py` describes. Nothing in it is trusted, and nothing is run."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from functrace import torch_internals
from functrace.errors import BackendError, FormatError
from functrace.functions.primitives import UserPrimitive
from functrace.functions.programs import Closure
from functrace.functions.signatures import Signature, Source
from functrace.ir import (
    Atom,
    Equation,
    Literal,
    Location,
    Origin,
    Primitive,
    Program,
    Region,
    TensorType,
    Var,
)
from functrace.ir.atoms import PRIMITIVES
from functrace.ir.checker import check_program
from functrace.ir.origin import located
from functrace.ir.sizes import Size, bound
from functrace.ir.types import is_absent
from functrace.saving import vocabulary
from functrace.saving.archive import Archive
from functrace.saving.sizes import SizeReader, integer
from functrace.saving.trees import read_tree
from functrace.saving.vocabulary import CONSTANTS, RECORDS, Text, any_text
from functrace.staging.staged import Computed, Staged
from functrace.staging.write_back import Write


class Definitions:
    """The code that a file can only name, as the caller of `load` has given it."""

    def __init__(self, given: Iterable[Any]) -> None:
        self.primitives: dict[str, Primitive] = {}
        self.classes: dict[str, type] = {}
        self.operators: set[str] = set()
        for item in given:
            if isinstance(item, UserPrimitive):
                self.primitives[item.name] = item
            elif isinstance(item, type):
                self.classes[item.__name__] = item
            elif torch_internals.is_operator(item):
                self.operators.add(".".join(str(item).split(".")[:2]))
            else:
                message = f"A definition is a primitive, an operator from torch.ops or a class, not {item!r}."
                raise TypeError(located(message))


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _unknown(what: str) -> NoReturn:
    raise FormatError(
        f"The file has {what}, which this release of functrace lacks. A newer one may have written it."
    )


def _undefined(what: str, example: str) -> NoReturn:
    raise FormatError(
        f"The file names {what}, whose code it cannot hold. Pass load(..., definitions=[{example}])."
    )


def _location(parts: Any) -> Location | None:
    """In angle brackets, a name is one that Python never opens to quote a line."""
    return parts and Location(f"<{parts[0]}>", integer(parts[1]), str(parts[2]))


class _Reader:
    def __init__(self, archive: Archive, definitions: Definitions) -> None:
        self._archive, self._document, self._definitions = archive, archive.document, definitions
        self.sizes = SizeReader(self._document["sizes"], _location) if self._document["sizes"] else None
        self.type, self.tensor = functools.cache(self._type), functools.cache(self._tensor)
        self.program, self.origin = functools.cache(self._program), functools.cache(self._origin)

    def value(self, value: Any, text: Text | None = any_text) -> Any:
        if type(value) is list:
            return tuple([self.value(item, text) for item in value])
        if type(value) is not dict:
            _require(
                type(value) is not str or (text and text(value)), f"the string {value!r} is out of place"
            )
            return value
        ((kind, content),) = value.items()
        match kind:
            case "list":
                return list(self.value(content, text))
            case "float":
                return float(content)
            case "complex":
                return complex(*self.value(content, None))
            case "device":
                return torch.device(content)
            case "type":
                return self.type(content)
            case "size":
                assert self.sizes, "it has a size but no symbols"
                return self.sizes.size(content)
            case "program":
                _require(text, "a program is out of place")
                return self.program(content)
            case "constant":
                return CONSTANTS[content] if content in CONSTANTS else _unknown(f"the constant {content}")
            case "operator":
                return self._operator(content)
        record = RECORDS.get(kind) or _unknown(f"a parameter of the kind {kind}")
        return record.make(
            **{name: self.value(x, text and record.text.get(name)) for name, x in content.items()}
        )

    def _operator(self, path: str) -> Any:
        namespace, name, overload = path.split(".")
        if namespace != "aten" and f"{namespace}.{name}" not in self._definitions.operators:
            _undefined(f"the operator {namespace}.{name}", f"torch.ops.{namespace}.{name}")
        packet: Any = getattr(getattr(torch.ops, namespace), name, None)
        if not (torch_internals.is_operator(packet) and overload in packet.overloads()):
            raise FormatError(f"The file has the operator {path}, which torch {torch.__version__} lacks.")
        op = getattr(packet, overload)
        _require(namespace != "aten" or vocabulary.is_safe(op), f"no program can hold {path}")
        return op

    def _type(self, position: int) -> TensorType:
        shape, dtype, device = self.value(self._document["types"][position], None)
        has_shape = type(shape) is tuple and all(type(x) is Size or integer(x) >= 0 for x in shape)
        _require(
            has_shape and type(dtype) is torch.dtype and type(device) is torch.device, "a type is malformed"
        )
        return TensorType(shape, dtype, device)

    def _tensor(self, position: int) -> torch.Tensor:
        entry = self._document["tensors"][position]
        (shape, dtype, device), order = self.type(entry["type"]), entry["order"]
        _require(sorted(order) == list(range(len(shape))), "a tensor's layout is malformed")
        if is_absent(device):
            raise BackendError(f"The file has tensors for {device}, which this machine lacks.")
        stored = self._archive.tensor(position, tuple(integer(shape[dim]) for dim in order), dtype)
        tensor = stored.permute([order.index(dim) for dim in range(len(shape))])
        return tensor.to(device).detach().requires_grad_(entry["requires_grad"])

    def _origin(self, position: int) -> Origin:
        location, regions, backward, recomputed = self._document["origins"][position]
        regions = self.value(regions)
        _require(all(type(region) is Region for region in regions), "an origin is malformed")
        return Origin(_location(location), regions, bool(backward), bool(recomputed))

    def _primitive(self, name: Any) -> Primitive:
        if type(name) is dict:
            name = name["defined"]
            return self._definitions.primitives.get(name) or _undefined(f"the primitive {name}", name)
        is_known = name in PRIMITIVES and vocabulary.is_portable(PRIMITIVES[name])
        return PRIMITIVES[name] if is_known else _unknown(f"the primitive {name}")

    def _program(self, position: int) -> Program:
        entry = self._document["programs"][position]
        inputs = [Var(self.type(x)) for x in entry["inputs"]]
        variables, equations = list(inputs), []

        def atom(x: Any) -> Atom:
            return Literal(self.value(x[0], None), self.type(x[1])) if type(x) is list else variables[x]

        for name, operands, written, types, origin in entry["equations"]:
            primitive = self._primitive(name)
            params = {
                key: self.value(x, vocabulary.text_in(primitive, key, type(x) is dict and "program" in x))
                for key, x in written.items()
            }
            outputs = tuple([Var(self.type(x)) for x in types])
            equations.append(
                Equation(primitive, tuple(map(atom, operands)), outputs, params, self.origin(origin))
            )
            variables += outputs
        program = Program(inputs, equations, map(atom, entry["outputs"]), str(entry["name"]))
        check_program(program)
        hash(program)  # so that a parameter that is a list fails now
        return program


def program_from(archive: Archive, definitions: Definitions) -> Program:
    reader, document = _Reader(archive, definitions), archive.document
    symbols = reader.sizes.symbols if reader.sizes else None
    with bound(symbols.example if symbols else None):
        program, captured = (
            reader.program(document["program"]),
            list(map(reader.tensor, document["captured"])),
        )
        (argument_tree, arguments), (result_tree, results) = (
            (read_tree(part["tree"], reader.value, definitions.classes), list(reader.value(part["leaves"])))
            for part in (document["arguments"], document["results"])
        )
        writes = [Write(integer(operand), bool(is_tracked)) for operand, is_tracked in document["writes"]]
        strides = reader.value(document["strides"], None)
        inputs = [*(x for x in arguments if type(x) is TensorType), *map(TensorType.of, captured)]
        outputs = [x.type for x in results if type(x) is Computed]
        _require(
            (len(arguments), len(results)) == (argument_tree.num_leaves, result_tree.num_leaves)
            and inputs == program.input_types
            and outputs == program.output_types[: len(program.outputs) - len(writes)]
            and all(0 <= write.operand < len(inputs) for write in writes)
            and list(map(len, strides)) == [x.ndim for x in program.outputs],
            "its trees do not fit its program",
        )
    sources = [Source(*source) for source in document["sizes"]["sources"]] if symbols else []
    staged = Staged(
        program, captured, result_tree, results, writes, [], bool(document["has_derivatives"]), strides
    )
    staged.enables_grad = bool(document["enables_grad"])
    closure = Closure(
        staged, Signature(argument_tree, arguments, symbols, sources), bool(document["records_grad"])
    )
    return closure.attached_to(program.replace())
