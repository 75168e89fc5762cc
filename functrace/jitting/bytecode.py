"""Which names a function's code uses, and how. Nothing here follows values or runs anything."""

from __future__ import annotations

import collections
import dis
import functools
import types
from collections.abc import Iterator

_GLOBAL_OPERATIONS = frozenset({"LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_ADDING_METHODS = frozenset({"add", "append", "appendleft", "extend", "update"})


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    nested = (names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    texts = (constant for constant in code.co_consts if isinstance(constant, str))  # for getattr(x, "name")
    return frozenset(code.co_names).union(texts, *nested)


@functools.lru_cache(maxsize=4096)
def globals_and_imports(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """In `output.loss`, `loss` is no global, although a script may well have one that changes each step."""
    named = [x for line in _lines(code) for x in line if x.opcode in dis.hasname]
    imports = frozenset(x.argval for x in named if x.opname == "IMPORT_NAME")
    variables = frozenset(x.argval for x in named if x.opname in _GLOBAL_OPERATIONS)
    return (names_in(code) if "globals" in variables else variables), imports


def _lines(code: types.CodeType) -> Iterator[list[dis.Instruction]]:
    lines = collections.defaultdict(list)
    for instruction in dis.get_instructions(code):
        lines[instruction.positions and instruction.positions.lineno].append(instruction)
    yield from lines.values()
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _lines(constant)


def _names(instruction: dis.Instruction, name: str, verb: str) -> bool:
    # One instruction may handle two variables, and one that builds a closure reads no value.
    names = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
    return instruction.opname.startswith(verb) and instruction.opname != "LOAD_CLOSURE" and name in names


def _updates_an_item(instruction: dis.Instruction) -> bool:
    is_method = instruction.opname in ("LOAD_METHOD", "LOAD_ATTR") and instruction.argval in _ADDING_METHODS
    return is_method or instruction.opname == "STORE_SUBSCR"


@functools.lru_cache(maxsize=256)
def is_only_updated(name: str, codes: tuple[types.CodeType, ...], items: bool) -> bool:
    """Whether `codes` use `name` only as a counter or a log: on lines that assign to it, or to its `items`."""
    found = False
    for code in codes:
        for line in _lines(code):
            stores = any(_names(instruction, name, "STORE") for instruction in line)
            if stores or any(_names(instruction, name, "LOAD") for instruction in line):
                if not (stores or (items and any(map(_updates_an_item, line)))):
                    return False
                found = True
    return found
