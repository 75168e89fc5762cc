"""What torch's C++ calls to compute with a symbolic size: the protocol of its `SymNode`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any


def _method(function: Callable[..., Any]) -> Callable[..., Node]:
    return lambda *nodes: Node(function(*[node.value for node in nodes]), nodes[0].extreme)


def _comparison(function: Callable[[Any, Any], bool]) -> Callable[[Node, Node], Condition]:
    return lambda a, b: Condition(functools.partial(function, a.value, b.value))


def _of_floats(function: Callable[..., Any]) -> Callable[..., Node]:
    return _method(lambda *values: function(*map(float, values)))


class _Common:
    def has_hint(self) -> bool:
        return True

    def is_nested_int(self) -> bool:
        return False

    def clone(self) -> Any:
        return self

    def wrap_bool(self, value: bool) -> Condition:
        return Condition(lambda: value)


class Condition(_Common):
    """A bool that leaves its guard only if it is looked at."""

    def __init__(self, decide: Callable[[], bool]) -> None:
        self._decide = decide

    def bool_(self, *_: Any) -> bool:
        return bool(self._decide())

    guard_bool = expect_true = guard_size_oblivious = guard_or_false = guard_or_true = bool_
    statically_known_true = bool_

    def is_bool(self) -> bool:
        return True

    def is_int(self) -> bool:
        return False

    is_float = is_int

    def sym_and(self, other: Condition) -> Condition:
        return Condition(lambda: self.bool_() and other.bool_())

    def sym_or(self, other: Condition) -> Condition:
        return Condition(lambda: self.bool_() or other.bool_())

    def sym_not(self) -> Condition:
        return Condition(lambda: not self.bool_())

    def sym_ite(self, if_true: Node, if_false: Node) -> Node:
        return if_true if self.bool_() else if_false

    def str(self) -> str:
        return repr(self.bool_())


class Node(_Common):
    """An int, a size or a float. `extreme(min or max, a, b)` leaves no guard."""

    def __init__(self, value: Any, extreme: Callable[..., Any]) -> None:
        self.value, self.extreme = value, extreme

    def is_float(self) -> bool:
        return type(self.value) is float

    def is_int(self) -> bool:
        return type(self.value) is not float

    def is_bool(self) -> bool:
        return False

    def wrap_int(self, value: float) -> Node:
        return Node(value, self.extreme)

    wrap_float = wrap_int

    def maybe_as_int(self) -> int | None:
        value = +self.value
        return value if type(value) is int else None

    def guard_int(self, *_: Any) -> int:
        return int(self.value)

    int_ = guard_int

    def guard_float(self, *_: Any) -> float:
        return float(self.value)

    add, sub, mul, mod = map(_method, (operator.add, operator.sub, operator.mul, operator.mod))
    floordiv = int_floordiv = _method(operator.floordiv)
    neg = _method(operator.neg)
    truediv = float_truediv = int_truediv = _of_floats(operator.truediv)
    pow = float_pow = _of_floats(operator.pow)
    sym_float = _of_floats(float)
    eq, ne, lt, le = map(_comparison, (operator.eq, operator.ne, operator.lt, operator.le))
    gt, ge = map(_comparison, (operator.gt, operator.ge))

    def sym_min(self, other: Node) -> Node:
        return Node(self.extreme(min, self.value, other.value), self.extreme)

    def sym_max(self, other: Node) -> Node:
        return Node(self.extreme(max, self.value, other.value), self.extreme)

    def is_non_overlapping_and_dense(self, shape: Sequence[Node], strides: Sequence[Node]) -> Condition:
        pairs = [(stride.value, size.value) for size, stride in zip(shape, strides, strict=True)]

        def decide() -> bool:
            expected = 1
            for stride, size in sorted(pair for pair in pairs if pair[1] > 1):
                if stride != expected:
                    return False
                expected *= size
            return True

        return Condition(decide)

    def str(self) -> str:
        return repr(self.value)
