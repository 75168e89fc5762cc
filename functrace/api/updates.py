"""Telling a counter or a log, which code only updates, from state that the code also computes with."""

from __future__ import annotations

import collections
import dis
import functools
import types
from collections.abc import Iterator

_ADDING_METHODS = frozenset({"add", "append", "appendleft", "extend", "update"})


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
    """Whether `codes` use `name`, and only on lines that assign to it or, with `items`, to an item."""
    found = False
    for code in codes:
        for line in _lines(code):
            stores = any(_names(instruction, name, "STORE") for instruction in line)
            if stores or any(_names(instruction, name, "LOAD") for instruction in line):
                if not (stores or (items and any(map(_updates_an_item, line)))):
                    return False
                found = True
    return found
