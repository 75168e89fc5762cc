"""Polynomials with integer coefficients. A monomial is the sorted numbers of its factors."""

from __future__ import annotations

import itertools
from collections.abc import Callable

Monomial = tuple[int, ...]
Terms = dict[Monomial, int]


def total(a: Terms, b: Terms, sign: int = 1) -> Terms:
    return a | {monomial: a.get(monomial, 0) + sign * c for monomial, c in b.items()}


def product(a: Terms, b: Terms) -> Terms:
    result: Terms = {}
    for (left, c), (right, d) in itertools.product(a.items(), b.items()):
        monomial = tuple(sorted(left + right))
        result[monomial] = result.get(monomial, 0) + c * d
    return result


def composed(terms: Terms, factor: Callable[[int], Terms]) -> Terms:
    """`terms` with a polynomial in place of each factor."""
    result: Terms = {}
    for monomial, c in terms.items():
        term: Terms = {(): c}
        for number in monomial:
            term = product(term, factor(number))
        result = total(result, term)
    return result


def _rank(monomial: Monomial) -> tuple[int, Monomial]:
    return len(monomial), monomial[::-1]


def divided(a: Terms, b: Terms) -> tuple[Terms, Terms]:
    """Long division: (q, r) with a = q * b + r."""
    head = max(b, key=_rank)
    quotient: Terms = {}
    rest: Terms = {}
    while a := {monomial: c for monomial, c in a.items() if c}:
        monomial = max(a, key=_rank)
        others = list(monomial)
        for number in head:
            if number in others:
                others.remove(number)
        if len(others) + len(head) == len(monomial) and not a[monomial] % b[head]:
            step = {tuple(others): a[monomial] // b[head]}
            quotient, a = total(quotient, step), total(a, product(step, b), -1)
        else:
            rest = total(rest, {monomial: a.pop(monomial)})
    return quotient, rest


def text(terms: Terms, name: Callable[[int], str]) -> str:
    def term(monomial: Monomial, c: int) -> str:
        numeral = [str(abs(c))] * (abs(c) != 1 or not monomial)
        return "-+"[c > 0] + "*".join([*numeral, *map(name, monomial)])

    ordered = sorted(terms.items(), key=lambda item: (item[1] < 0, -len(item[0]), item[0]))
    return "".join(itertools.starmap(term, ordered)).removeprefix("+") or "0"
