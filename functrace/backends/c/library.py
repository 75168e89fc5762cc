"""Helper functions, written once and instantiated for each type that a kernel calls them on.

A template file holds C functions under headings such as `//: f32 f64 vector`. A heading lists the element
types that its functions are for, and tags that the target must have. In a function:

    T         the type it is instantiated for, a scalar or a vector
    S, W      T's element type, and its number of lanes
    I, U      the signed and the unsigned integer as wide as S, with T's lanes
    F         the float as wide as S, with T's lanes
    U32       uint32, with T's lanes
    B, H      bool and uint16, with T's lanes
    BITS      the width of S
    $f, $p    "f" and "ps" for f32, "" and "pd" for f64
    name(     a call of the helper `name` for T; `name<I>(` calls it for I, and so on
    CAST(x, T)  a conversion of each lane

Names that start with two underscores, and anything with a space before its parenthesis, are left alone.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_ELEMENTS = {
    "flag": ("int", 32),
    "u8": ("unsigned char", 8),
    "i8": ("signed char", 8),
    "u16": ("unsigned short", 16),
    "i16": ("short", 16),
    "i32": ("int", 32),
    "u32": ("unsigned", 32),
    "i64": ("long long", 64),
    "u64": ("unsigned long long", 64),
    "f32": ("float", 32),
    "f64": ("double", 64),
}
_FAMILIES = {"float": ("f32", "f64"), "int": ("i32", "i64"), "number": ("f32", "f64", "i32", "i64")}
# The functions of C's math library that take more than one argument.
ARITY = {"pow": 2, "atan2": 2, "hypot": 2, "fmod": 2, "nextafter": 2, "fma": 3}
_CALL = re.compile(r"(?<![\w$])([a-z]\w*)(?:<([SBIF])>)?\(")
_TOKEN = re.compile(r"\b(?:[TSWBIUHF]|U32|BITS|CAST)\b|\$[fp]")
_FUNCTION = re.compile(r"^(?=\w+ \w+\()", re.MULTILINE)


class CType(NamedTuple):
    """A scalar or a SIMD vector. A `flag` is 0 or 1 as a scalar, and a mask of 32-bit lanes as a vector."""

    element: str
    lanes: int = 1

    @property
    def bits(self) -> int:
        return _ELEMENTS[self.element][1]

    @property
    def nbytes(self) -> int:
        return self.bits // 8 * self.lanes

    def of(self, element: str) -> CType:
        return CType(element, self.lanes)

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"{self.element}x{self.lanes}"


class Template(NamedTuple):
    elements: frozenset[str]
    tags: frozenset[str]
    text: str


@functools.cache
def load_templates(*files: Path) -> dict[str, list[Template]]:
    """The templates of each helper. The first one that applies is used."""
    templates: dict[str, list[Template]] = {}
    for file in files:
        for section in file.read_text().split("\n//: ")[1:]:
            heading, _, body = section.partition("\n")
            words = {element for word in heading.split() for element in _FAMILIES.get(word, (word,))}
            elements = frozenset(words & _ELEMENTS.keys())
            for text in _FUNCTION.split(re.sub(r"^//.*\n", "", body, flags=re.MULTILINE))[1:]:
                name = text.split("(")[0].split()[1]
                templates.setdefault(name, []).append(
                    Template(elements, frozenset(words - elements), text.strip())
                )
    return templates


PORTABLE = Path(__file__).with_name("portable.inc")


class Library:
    """Collects the declarations that one kernel needs, each after those that it uses."""

    files: tuple[Path, ...] = (PORTABLE,)
    qualifiers = "static inline"

    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}

    def tags(self, type: CType) -> Iterable[str]:
        return ("scalar" if type.lanes == 1 else "vector",)

    def undefined(self, name: str, type: CType) -> str:
        """The template for a helper that no file defines."""
        raise KeyError(f"no helper {name} for {type}")

    def type(self, type: CType) -> str:
        name = str(type)
        if name not in self.declarations:
            if type.lanes == 1:
                self.declarations[name] = f"typedef {_ELEMENTS[type.element][0]} {name};"
            else:
                attributes = f"__attribute__((vector_size({type.nbytes}), aligned(1), may_alias))"
                self.declarations[name] = f"typedef {self.type(CType(type.element))} {name} {attributes};"
        return name

    def cast(self, text: str, target: CType) -> str:
        name = self.type(target)
        return f"({name})({text})" if target.lanes == 1 else f"__builtin_convertvector({text}, {name})"

    def function(self, name: str, type: CType) -> str:
        instance = f"{name}_{type}"
        if instance not in self.declarations:
            tags = set(self.tags(type))
            candidates = load_templates(*self.files).get(name, ())
            text = next((t.text for t in candidates if type.element in t.elements and t.tags <= tags), None)
            head, _, rest = (text or self.undefined(name, type)).partition("(")
            result, body = self.expand(head.split()[0], type), self.expand(rest, type)
            self.declarations[instance] = f"{self.qualifiers} {result} {instance}({body}"
        return instance

    def expand(self, text: str, type: CType) -> str:
        """`text` with its tokens and helper calls instantiated for `type`."""
        related = {
            "T": type,
            "S": CType(type.element),
            "B": type.of("flag"),
            "I": type.of(f"i{type.bits}"),
            "U": type.of(f"u{type.bits}"),
            "F": type.of(f"f{type.bits}"),
            "U32": type.of("u32"),
            "H": type.of("u16"),
        }
        single = type.element == "f32"
        words = {
            "W": str(type.lanes),
            "BITS": str(type.bits),
            "$f": "f" * single,
            "$p": "ps" if single else "pd",
        }

        def token(match: re.Match[str]) -> str:
            if match[0] != "CAST":
                return self.type(related[match[0]]) if match[0] in related else words[match[0]]
            if type.lanes > 1:
                return "__builtin_convertvector"
            self.declarations.setdefault("CAST", "#define CAST(x, type) ((type)(x))")
            return "CAST"

        return _TOKEN.sub(token, _CALL.sub(lambda m: self.function(m[1], related[m[2] or "T"]) + "(", text))
