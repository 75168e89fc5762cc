"""`debug.print`: a format string becomes a template with a field for each value known only at run time."""

from __future__ import annotations

import re
import string
from collections.abc import Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Literal, TensorType
from functrace.ir.origin import located
from functrace.ir.sizes import Size, value_of
from functrace.ir.substitution import substituted
from functrace.staging import pytrees
from functrace.tracing.floats import concrete, operand_of
from functrace.tracing.trace import state

_MARK = re.compile("\0field (\\d+)\0")


def _is_operand(value: Any) -> bool:
    """Numbers are operands too, so that printing a step count does not make each step another program."""
    is_int = type(value) in (int, Size) and -(2**63) <= value_of(value) < 2**63
    return isinstance(value, torch.Tensor) or type(value) is float or is_int or pytrees.is_traced_float(value)


def _fixed(value: Any) -> Any:
    return substituted(concrete(value), int)


class _Shown:
    """A value that shows as `text`, also inside a container."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


class _Formatter(string.Formatter):
    """Formats all that is static, and leaves a mark for each operand."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._fields: list[str] = []

    def _mark(self, value: Any, field: str) -> str:
        self.values.append(value)
        self._fields.append(field)
        return f"\0field {len(self.values) - 1}\0"

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        return value, conversion

    def format_field(self, converted: Any, spec: str) -> str:
        value, conversion = converted
        spec = _MARK.sub(lambda mark: format(_fixed(self.values[int(mark[1])])), spec)  # as in {:{width}}
        if _is_operand(value):
            return self._mark(value, (f"!{conversion}" if conversion else "") + (f":{spec}" if spec else ""))
        leaves, tree = pytrees.flatten(value)
        if any(isinstance(leaf, torch.Tensor) or pytrees.is_traced_float(leaf) for leaf in leaves):
            value = tree.unflatten([_Shown(self._mark(x, "!r")) if _is_operand(x) else x for x in leaves])
        return format(super().convert_field(_fixed(value), conversion), spec)

    def template(self, marked: str) -> p.Template:
        escaped = marked.replace("{", "{{").replace("}", "}}")
        text = _MARK.sub(lambda mark: f"{{{mark[1]}{self._fields[int(mark[1])]}}}", escaped)
        return p.Template(text, tuple(not isinstance(x, torch.Tensor) for x in self.values))


def print_formatted(format_string: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if not isinstance(format_string, str):
        message = f"debug.print takes a format string first, not {type(format_string).__name__}."
        raise TypeError(located(message, advice='Write debug.print("x = {}", x).'))
    formatter = _Formatter()
    template = formatter.template(formatter.vformat(format_string, args, kwargs))
    trace = state.trace
    if trace is None:
        values = [x.detach() if isinstance(x, torch.Tensor) else x for x in formatter.values]
        print(template.text.format(*values), flush=True)
        return
    trace.mark()
    always = Literal(True, TensorType((), torch.bool))
    p.print_p.many(always, *[operand_of(trace, value) for value in formatter.values], template=template)
