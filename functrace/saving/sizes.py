"""Symbolic sizes in a file. A size is a list of terms, each a coefficient and the positions of its factors.

The factors are the symbols, and then functions of earlier sizes. Loading does the arithmetic again, so it trusts no
bound from the file but those that each call checks.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from functrace.ir.sizes import Size, Symbols, bound, maximum, minimum
from functrace.tracing.modes.definitions import _scaled, _truncated_ratio

# By name: what a factor holds, and how to make one.
_FUNCTIONS: dict[str, tuple[Callable[..., int], Callable[..., Any]]] = {
    "floordiv": (operator.floordiv, operator.floordiv),
    "max": (max, maximum),
    "min": (min, minimum),
    "scaled": (_truncated_ratio, lambda size, numerator, denominator: _scaled(size, numerator / denominator)),
}
_HOLDS: dict[str, Callable[[Any], bool]] = {
    "==": lambda x: x == 0,
    "!=": lambda x: x != 0,
    ">=": lambda x: x >= 0,
}


def integer(value: Any) -> int:
    if type(value) is not int:
        raise ValueError(f"{value!r} is not an integer")
    return value


class SizeWriter:
    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self._positions = {number: position for position, number in enumerate(symbols.inputs)}
        self._functions: list[Any] = []

    def terms(self, size: Any) -> list[list[int]]:
        terms = size.terms if type(size) is Size else {(): size}
        return [[coefficient, *map(self._position, monomial)] for monomial, coefficient in terms.items()]

    def _position(self, number: int) -> int:
        if number not in self._positions:
            _, _, function, operands = self.symbols.factors[number]
            name = next(name for name, (known, _) in _FUNCTIONS.items() if known is function)
            self._functions.append([name, *map(self.terms, operands)])
            self._positions[number] = len(self._positions)
        return self._positions[number]

    def document(self, location: Callable[[Any], Any]) -> dict[str, Any]:
        symbols = self.symbols
        return {
            "symbols": [
                {"example": symbols.example.factor(n), "least": symbols.factors[n].least}
                for n in symbols.inputs
            ],
            "guards": [
                [self.terms(size), relation, location(at)] for (size, relation), at in symbols.guards.items()
            ],
            "functions": self._functions,
        }


class SizeReader:
    def __init__(self, document: dict[str, Any], location: Callable[[Any], Any]) -> None:
        self.symbols = symbols = Symbols()
        self._functions = document["functions"]
        self._inputs = [
            symbols.new(integer(x["example"]), None if x["least"] is None else integer(x["least"]))
            for x in document["symbols"]
        ]
        self._factors: dict[int, Any] = {}
        with bound(symbols.example):
            for terms, relation, at in document["guards"]:
                known = len(symbols.guards)
                if not _HOLDS[relation](self.size(terms)):  # which leaves the guard
                    raise ValueError("its sizes break its own assumptions")
                symbols.guards.update(dict.fromkeys(list(symbols.guards)[known:], location(at)))
                self._factors.clear()  # what is known now may simplify them
        symbols.is_open = False

    def size(self, terms: list[list[int]]) -> Any:
        return sum(math.prod(map(self._factor, factors), start=integer(c)) for c, *factors in terms)

    def _factor(self, position: int) -> Any:
        if position < len(self._inputs):
            return self._inputs[position]
        if position not in self._factors:
            name, *operands = self._functions[position - len(self._inputs)]
            self._factors[position] = _FUNCTIONS[name][1](*map(self.size, operands))
        return self._factors[position]
