"""The numbers that a kernel gets at its launch, so that one compiled kernel serves many shapes.

Each is named for its role, and never for its value or its symbols. So a kernel with symbolic sizes has the
same source as the concrete ones that are scheduled alike.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import torch

from functrace.backends.c.expression import register_type
from functrace.compiler.kernel import Address, Apply, Constant, Kernel
from functrace.ir.evaluate import scalar_tensor
from functrace.ir.sizes import Size, exact_quotient, value_of

# Concrete numbers up to this stay in the source. They seldom vary, and compilers make the most of them.
SHORT = 16
# What a symbolic size is taken to be at least, where a choice must suit all of its values.
_TYPICAL = 128
# Past this many buffers and arguments, concrete numbers stay in the source. A GPU has little room for them.
_ROOM = 200
_SIMPLE_FLOATS = (0, 0.5, 1, 2, math.inf)
# The operations that are no quicker when the compiler knows an operand.
_PLAIN = re.compile(r"(l[te]|eq|ne|add|select|m..imum)\([{}\d, ]+\)|\{0\} - \{1\}")
_PLAIN_FOR_FLOATS = re.compile(r"mul\([{}\d, ]+\)|\{0\} / \{1\}")


class Argument(NamedTuple):
    name: str
    value: int | float  # or a `Size`
    dtype: torch.dtype

    def evaluated(self) -> Argument:
        return self._replace(value=value_of(self.value)) if type(self.value) is Size else self


def is_symbolic(*numbers: int) -> bool:
    return any(type(number) is Size for number in numbers)


def is_short(number: int) -> bool:
    return not is_symbolic(number) and abs(number) <= SHORT


def is_multiple(number: int, factor: int) -> bool:
    """Whatever the symbols are."""
    return exact_quotient(number, factor) is not None


def common_factor(power: int, *numbers: int) -> int:
    """The largest power of two up to `power` that divides all of `numbers`, whatever the symbols are."""
    while not all(is_multiple(number, power) for number in numbers):
        power //= 2
    return power


def is_small(number: int, limit: int, leeway: int) -> bool:
    """For a choice that is right either way, and where only the one for small numbers can go very wrong.

    A symbolic number that starts small counts as small up to `leeway` times the limit. A large one leaves no guard.
    """
    return value_of(number) <= limit and number <= leeway * limit


def ceil_div(count: int, divisor: int) -> int:
    return (count + divisor - 1) // divisor


def estimate(number: int) -> int:
    """A magnitude to weigh costs by. It leaves no guard."""
    return max(abs(value_of(number)), _TYPICAL) if is_symbolic(number) else abs(number)


class Arguments:
    """Gives the text for each number. The loops over `fixed` axes have their bounds in the source."""

    def __init__(self, kernel: Kernel, fixed: Collection[int], index: torch.dtype = torch.int64) -> None:
        self._index = index
        self._kernel, self.fixed = kernel, frozenset(fixed)
        self._by_name: dict[str, Argument] = {}
        self._families: dict[str, list[tuple[str, int]]] = {}
        self._known = self._constants_worth_knowing()

    def __iter__(self) -> Iterator[Argument]:
        return iter(self._by_name.values())

    def _has_room_for(self, name: str) -> bool:
        return name in self._by_name or len(self._by_name) + len(self._kernel.buffers) < _ROOM

    def named(self, name: str, value: int, dtype: torch.dtype | None = None) -> str:
        if not is_symbolic(value) and not self._has_room_for(name):
            return str(value)
        self._by_name.setdefault(name, Argument(name, value, dtype or self._index))
        return name

    def size(self, name: str, value: int, axes: Iterable[int]) -> str:
        """A number that follows from the sizes of `axes`."""
        return (
            str(value) if self.fixed.issuperset(axes) and not is_symbolic(value) else self.named(name, value)
        )

    def number(self, family: str, value: int, slack: int = 0) -> str:
        """Equal numbers of a family share an argument, and so do those within `slack` of each other."""
        if is_short(value):
            return str(value)
        members = self._families.setdefault(family, [])
        for name, member in members:
            if not is_symbolic(gap := value - member) and abs(gap) <= slack:
                return f"({name} {'-+'[gap > 0]} {abs(gap)})" if gap else name
        name = self.named(f"{family}_{len(members)}", value)
        members += [(name, value)] * (name in self._by_name)
        return name

    def stride(self, axis: int, stride: int) -> str:
        return self.number(f"stride{axis}", stride)

    def terms(self, address: Address, positions: Iterable[str], is_index: bool = False) -> list[str]:
        """What adds up to `address`. An index, unlike a place in memory, is as fixed as its axes are."""
        is_known = (
            is_index and self._is_fixed(address.axes) and not is_symbolic(*address.strides, address.offset)
        )
        terms = []
        for axis, (position, stride) in enumerate(zip(positions, address.strides, strict=False)):
            text = str(stride) if is_known else self.stride(axis, stride)
            terms += [position + f" * {text}" * (text != "1")] * (text != "0")
        offset = str(address.offset) if is_known else self.number("offset", address.offset, SHORT)
        return terms + [offset] * (offset != "0")

    def limit(self, position: Address, size: int) -> str:
        """The end of a bound."""
        return (
            str(size)
            if self._is_fixed(position.axes) and not is_symbolic(size)
            else self.number("limit", size)
        )

    def constant(self, number: int) -> str | None:
        """The name of the constant that is value `number`, unless it stays in the source."""
        constant = self._kernel.body[number]
        assert isinstance(constant, Constant)
        value, is_float = constant.value, constant.dtype.is_floating_point
        is_simple = abs(value) in _SIMPLE_FLOATS or value != value if is_float else abs(value) <= SHORT
        name = f"constant{number}"
        if is_simple or number in self._known or not self._has_room_for(name):
            return None
        if name not in self._by_name:
            wide = getattr(torch, f"{'float' if is_float else 'int'}{register_type(constant.dtype).bits}")
            self._by_name[name] = Argument(name, scalar_tensor(value, constant.dtype).item(), wide)
        return name

    def _is_fixed(self, axes: frozenset[int]) -> bool:
        return bool(axes) and axes <= self.fixed

    def _constants_worth_knowing(self) -> set[int]:
        kernel = self._kernel
        known: set[int] = set()
        for value, axes in zip(kernel.body, kernel.dependencies, strict=True):
            if not isinstance(value, Apply):
                continue
            last, expression = kernel.body[value.args[-1]], value.expression
            if not last.dtype.is_floating_point:
                is_plain = bool(_PLAIN.fullmatch(expression)) and not self._is_fixed(axes)
            elif "/" in expression and isinstance(last, Constant) and axes:
                is_plain = math.frexp(abs(last.value))[0] != 0.5  # or else it becomes a multiplication
            else:
                is_plain = bool(_PLAIN.fullmatch(expression) or _PLAIN_FOR_FLOATS.fullmatch(expression))
            known.update(() if is_plain else value.args)
        # An expression that spells out the same number may share work with its users, as gelu does with its gradient.
        spelled = "".join(value.expression for value in kernel.body if isinstance(value, Apply))
        return known | {
            n for n, x in enumerate(kernel.body) if isinstance(x, Constant) and f"k({x.text})" in spelled
        }


def described(arguments: Iterable[Argument]) -> str:
    """A comment with their values, for `explain`."""
    values = ", ".join(f"{name} = {value!r}" for name, value, _ in arguments)
    return f"// {values}\n" if values else ""
