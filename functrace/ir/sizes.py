"""Symbolic sizes: integer polynomials that stand in for ints in shapes, strides and parameters.

A `Size` always has a value, that of the call at hand. Whatever looks at the value, by a comparison or by `int()`,
gets the true answer and leaves a guard, so code that knows nothing of symbols stays right. Code that only needs an
estimate asks `value_of`, which leaves none.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from functrace.ir.origin import Location, user_location

F = TypeVar("F", bound=Callable[..., Any])
_NAMES = "nmkpqrst"
_BINDINGS_KEPT = 256
_RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}


class _Factor(NamedTuple):
    """A symbol, or `function` of two sizes. Monomials refer to it by its number."""

    text: str
    least: int | None
    function: Callable[[int, int], int] | None = None
    operands: tuple[Any, ...] = ()


# For each monomial, a sorted tuple of the numbers of its factors, the coefficient.
_Terms = dict[tuple[int, ...], int]


class Guard(NamedTuple):
    """`size` is ==, != or >= zero."""

    size: Size
    relation: str

    def holds(self, binding: Binding) -> bool:
        return _RELATIONS[self.relation](binding[self.size], 0)

    def __str__(self) -> str:
        left, right = ({m: sign * c for m, c in self.size.terms.items() if sign * c > 0} for sign in (1, -1))
        return f"{self.size.symbols.text(left)} {self.relation} {self.size.symbols.text(right)}"


class Binding(dict["Size", int]):
    """The values of the symbols in one call. Indexing gives that of any size."""

    def __init__(self, symbols: Symbols, values: Sequence[int]) -> None:
        self.symbols = symbols
        self._factors = dict(zip(symbols.inputs, values, strict=True))
        self.memo: dict[Any, Any] = {}  # what others have worked out for these values

    def factor(self, number: int) -> int:
        if number not in self._factors:
            _, _, function, operands = self.symbols.factors[number]
            assert function is not None
            self._factors[number] = function(*[self[x] if type(x) is Size else x for x in operands])
        return self._factors[number]

    def __missing__(self, size: Size) -> int:
        value = self[size] = sum([c * math.prod(map(self.factor, m)) for m, c in size.terms.items()])
        return value


class _State(threading.local):
    binding: Binding | None = None
    guards: dict[Guard, None] | None = None  # of the innermost `cached` function that is running


state = _State()


@contextmanager
def bound(binding: Binding | None) -> Iterator[None]:
    """Make `binding` the call at hand."""
    previous = state.binding, state.guards
    state.binding, state.guards = binding, None
    try:
        yield
    finally:
        state.binding, state.guards = previous


class Symbols:
    """The symbols of one trace, and what it has assumed of them.

    While it is open, an equality that is found to hold eliminates a symbol. Afterwards, passes take two different
    expressions for unequal, which at worst hides a shortcut: only a comparison with 0 or 1 is looked at.
    """

    def __init__(self) -> None:
        self.is_open = True
        self.factors: list[_Factor] = []
        self.inputs: list[int] = []
        self.guards: dict[Guard, Location | None] = {}
        self.replaced: dict[int, Any] = {}
        self.example = Binding(self, ())
        self._sizes: dict[frozenset[Any], Size] = {}
        self._results: dict[tuple[Any, ...], Any] = {}
        self._applied: dict[tuple[Any, ...], Size] = {}
        self.binding = functools.lru_cache(_BINDINGS_KEPT)(self._binding)

    def new(self, value: int, least: int | None = 2) -> Size:
        """A symbol whose values the caller promises to be at least `least`."""
        count = len(self.inputs)
        self.inputs.append(len(self.factors))
        self.example._factors[len(self.factors)] = value
        return self._add(_Factor(_NAMES[count] if count < len(_NAMES) else f"n{count}", least))

    def _add(self, factor: _Factor) -> Size:
        self.factors.append(factor)
        return self.size({(len(self.factors) - 1,): 1})

    def _binding(self, *values: int) -> Binding | None:
        """For a closed trace, the binding with these values, or None if the trace does not hold for them."""
        binding = Binding(self, values)
        return binding if all(guard.holds(binding) for guard in self.guards) else None

    @property
    def current(self) -> Binding:
        binding = state.binding
        return binding if binding is not None and binding.symbols is self else self.example

    def size(self, terms: _Terms) -> Any:
        terms = {monomial: c for monomial, c in terms.items() if c}
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        return self._sizes[key] if key in self._sizes else self._sizes.setdefault(key, Size(self, terms))

    def text(self, terms: _Terms) -> str:
        def term(monomial: tuple[int, ...], c: int) -> str:
            numeral = [str(abs(c))] * (abs(c) != 1 or not monomial)
            return "-+"[c > 0] + "*".join(numeral + [self.factors[number].text for number in monomial])

        ordered = sorted(terms.items(), key=lambda item: (item[1] < 0, -len(item[0]), item[0]))
        return "".join(itertools.starmap(term, ordered)).removeprefix("+") or "0"

    # Arithmetic. Operands are ints and sizes.

    def compute(self, rule: Callable[..., Any], *operands: Any) -> Any:
        key = rule, *[x.key if type(x) is Size else x for x in operands]
        if key not in self._results:
            self._results[key] = rule(self, *map(self.simplified, operands) if self.replaced else operands)
        return self._results[key]

    def simplified(self, x: Any) -> Any:
        """`x` without the factors that have been eliminated."""
        if type(x) is not Size:
            return x
        if (key := ("simplified", x.key)) not in self._results:
            total: _Terms = {}
            for monomial, c in x.terms.items():
                product: _Terms = {(): c}
                for number in monomial:
                    product = _product(product, _terms(self._replacement(number)))
                total = _sum(total, product)
            self._results[key] = self.size(total)
        return self._results[key]

    def _replacement(self, number: int) -> Any:
        if number in self.replaced:
            return self.simplified(self.replaced[number])
        if all(type(self.replaced.get(symbol)) is int for symbol in self.symbols_in([number])):
            return self.example.factor(number)
        return self.size({(number,): 1})

    def symbols_in(self, numbers: Iterable[int]) -> Iterator[int]:
        for number in numbers:
            factor = self.factors[number]
            if factor.function is None:
                yield number
            for operand in factor.operands:
                yield from self.symbols_in(itertools.chain(*_terms(operand)))

    def apply(self, function: Any, text: str, least: int | None, a: Any, b: Any) -> Size:
        key = function, *[x.key if type(x) is Size else x for x in (a, b)]
        if key not in self._applied:
            self._applied[key] = self._add(_Factor(text, least, function, (a, b)))
        return self.simplified(self._applied[key])

    def least(self, x: Any) -> int | None:
        """A lower bound. It exists if `x` has no negative coefficient when each factor counts from its own."""
        total: _Terms = {}
        for monomial, c in _terms(x).items():
            product: _Terms = {(): c}
            for number in monomial:
                if (least := self.factors[number].least) is None:
                    return None
                product = _product(product, {(number,): 1, (): least})
            total = _sum(total, product)
        return total.get((), 0) if all(c >= 0 for monomial, c in total.items() if monomial) else None

    def is_at_least(self, x: Any, bound: int) -> bool:
        least = self.compute(Symbols.least, x)
        return least is not None and least >= bound

    # Decisions

    def _assume(self, size: Size, relation: str) -> None:
        guard = Guard(size, relation)
        if guard in self.guards:
            return
        if self.is_open:
            self.guards[guard] = user_location()
        elif state.guards is not None:
            state.guards[guard] = None

    def is_natural(self, x: Any) -> bool:
        x = self.simplified(x)
        if type(x) is not Size:
            return x >= 0
        if self.is_at_least(x, 0) or self.is_at_least(-x, 1):
            return self.is_at_least(x, 0)
        answer = self.current[x] >= 0
        self._assume(x if answer else -x - 1, ">=")
        return answer

    def is_zero(self, x: Any, exactly: bool = True) -> bool:
        x = self.simplified(x)
        if type(x) is not Size:
            return x == 0
        step = math.gcd(*[c for monomial, c in x.terms.items() if monomial])
        if x.terms.get((), 0) % step or self.is_at_least(x, 1) or self.is_at_least(-x, 1):
            return False
        if not (exactly or self.is_open or state.guards is None):
            return False
        x = x // (step if x.terms[max(x.terms)] > 0 else -step)
        answer = self.current[x] == 0
        self._assume(x, "==" if answer else "!=")
        if answer and self.is_open:
            self._eliminate(x)
        return answer

    def _eliminate(self, zero: Size) -> None:
        uses = list(itertools.chain(*zero.terms))
        alone = [m[0] for m, c in zero.terms.items() if len(m) == 1 and abs(c) == 1 and uses.count(m[0]) == 1]
        if alone:
            number = max(alone, key=lambda number: (self.factors[number].least is None, number))
            self.replaced[number] = self.size({(number,): 1}) - zero * zero.terms[number,]
            self._results = {}
        else:
            self.fix(zero)

    def fix(self, size: Size) -> int:
        """Its value, which it is now assumed to have."""
        value = self.current[size]
        if not self.is_open:
            self._assume(size - value, "==")
        elif type(size := self.simplified(size)) is Size:
            for symbol in set(self.symbols_in(itertools.chain(*size.terms))):
                known = self.example.factor(symbol)
                self._assume(self.size({(symbol,): 1, (): -known}), "==")
                self.replaced[symbol] = known
            self._results = {}
        return value


def _terms(x: Any) -> _Terms:
    return x.terms if type(x) is Size else {(): x}


def _sum(a: _Terms, b: _Terms, sign: int = 1) -> _Terms:
    return a | {monomial: a.get(monomial, 0) + sign * c for monomial, c in b.items()}


def _product(a: _Terms, b: _Terms) -> _Terms:
    result: _Terms = {}
    for (left, c), (right, d) in itertools.product(a.items(), b.items()):
        monomial = tuple(sorted(left + right))
        result[monomial] = result.get(monomial, 0) + c * d
    return result


def _add(symbols: Symbols, a: Any, b: Any) -> Any:
    return symbols.size(_sum(_terms(a), _terms(b)))


def _sub(symbols: Symbols, a: Any, b: Any) -> Any:
    return symbols.size(_sum(_terms(a), _terms(b), -1))


def _mul(symbols: Symbols, a: Any, b: Any) -> Any:
    return symbols.size(_product(_terms(a), _terms(b)))


def _divided(symbols: Symbols, a: Any, b: Any) -> tuple[Any, Any]:
    """Long division of polynomials: (q, r) with a = q * b + r."""

    def rank(monomial: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
        return len(monomial), monomial[::-1]

    left, divisor = dict(_terms(a)), _terms(b)
    head = max(divisor, key=rank)
    quotient: _Terms = {}
    rest: _Terms = {}
    while left := {monomial: c for monomial, c in left.items() if c}:
        monomial = max(left, key=rank)
        others = list(monomial)
        for number in head:
            others.remove(number) if number in others else None
        if len(others) + len(head) == len(monomial) and not left[monomial] % divisor[head]:
            step = {tuple(others): left[monomial] // divisor[head]}
            quotient, left = _sum(quotient, step), _sum(left, _product(step, divisor), -1)
        else:
            rest[monomial] = left.pop(monomial)
    return symbols.size(quotient), symbols.size(rest)


def _floordiv(symbols: Symbols, a: Any, b: Any) -> Any:
    quotient, rest = _divided(symbols, a, b)
    if type(rest) is int and (type(b) is int or not rest):
        return quotient + (rest and rest // b)
    if symbols.is_at_least(rest, 0) and symbols.is_at_least(b - rest, 1):
        return quotient
    common = math.gcd(*_terms(rest).values(), *_terms(b).values())
    rest, b = (_divided(symbols, x, common)[0] for x in (rest, b))
    least = symbols.least(rest)
    if least is not None:
        least = (
            least // b
            if type(b) is int and b > 0
            else 0
            if least >= 0 and symbols.is_at_least(b, 1)
            else None
        )
    texts = [f"({x})" if type(x) is Size and not str(x).isalnum() else str(x) for x in (rest, b)]
    return quotient + symbols.apply(operator.floordiv, "({}//{})".format(*texts), least, rest, b)


def _max(symbols: Symbols, a: Any, b: Any) -> Any:
    if symbols.is_at_least(a - b, 0) or symbols.is_at_least(b - a, 0):
        return a if symbols.is_at_least(a - b, 0) else b
    least = max([x for x in map(symbols.least, (a, b)) if x is not None], default=None)
    return symbols.apply(max, f"max({a},{b})", least, a, b)


def _min(symbols: Symbols, a: Any, b: Any) -> Any:
    if symbols.is_at_least(a - b, 0) or symbols.is_at_least(b - a, 0):
        return b if symbols.is_at_least(a - b, 0) else a
    low, high = map(symbols.least, (a, b))
    return symbols.apply(min, f"min({a},{b})", None if low is None or high is None else min(low, high), a, b)


def _operator(rule: Callable[..., Any], plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """A method and its reflection. With anything but an integer, the size is used as its value."""

    def method(a: Any, b: Any) -> Any:
        symbols = (a if type(a) is Size else b).symbols
        if all(type(x) in (int, bool) or (type(x) is Size and x.symbols is symbols) for x in (a, b)):
            return rule(symbols, a, b)
        if all(type(x) is Size or type(x) in (float, complex, list, tuple, str) for x in (a, b)):
            return plain(*[int(x) if type(x) is Size else x for x in (a, b)])
        return NotImplemented

    return method, lambda self, other: method(other, self)


def _arithmetic(rule: Callable[..., Any], plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _operator(lambda symbols, a, b: symbols.compute(rule, a, b), plain)


def _quotient(symbols: Symbols, a: Any, b: Any) -> Any:
    if not b:
        raise ZeroDivisionError("integer division or modulo by zero")
    return symbols.compute(_floordiv, a, b)


def _equal(symbols: Symbols, a: Any, b: Any) -> bool:
    return a is b or symbols.is_zero(a - b, exactly=type(b) is not Size and b in (0, 1))


def _as_values(plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _operator(lambda _, a, b: plain(int(a), int(b)), plain)


class Size:
    """A polynomial that is not constant. There is one object for each, and it passes for an int."""

    __slots__ = ("key", "symbols", "terms")

    def __init__(self, symbols: Symbols, terms: _Terms) -> None:
        self.symbols, self.terms = symbols, terms
        self.key = object()  # for tables, in which `==` would leave guards

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    __add__, __radd__ = _arithmetic(_add, operator.add)
    __sub__, __rsub__ = _arithmetic(_sub, operator.sub)
    __mul__, __rmul__ = _arithmetic(_mul, operator.mul)
    __floordiv__, __rfloordiv__ = _operator(_quotient, operator.floordiv)
    __mod__, __rmod__ = _operator(lambda _, a, b: a - a // b * b, operator.mod)
    __divmod__, __rdivmod__ = _operator(lambda _, a, b: (a // b, a % b), divmod)
    __truediv__, __rtruediv__ = _as_values(operator.truediv)
    __pow__, __rpow__ = _as_values(operator.pow)
    __ge__, __le__ = _operator(lambda symbols, a, b: symbols.is_natural(a - b), operator.ge)
    __gt__, __lt__ = _operator(lambda symbols, a, b: symbols.is_natural(a - b - 1), operator.gt)
    __eq__ = _operator(_equal, operator.eq)[0]
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return not self.symbols.is_zero(self)

    def __index__(self) -> int:
        return self.symbols.fix(self)

    def __repr__(self) -> str:
        return self.symbols.text(self.terms)


def value_of(x: Any) -> Any:
    """What `x` is in the call at hand, with no guard. It may only choose among answers that are all right."""
    return x.symbols.current[x] if type(x) is Size else x


def maximum(a: Any, b: Any) -> Any:
    """`max` as an expression, where `max` itself would leave a guard."""
    size = a if type(a) is Size else b
    return size.symbols.compute(_max, a, b) if type(size) is Size else max(a, b)


def minimum(a: Any, b: Any) -> Any:
    size = a if type(a) is Size else b
    return size.symbols.compute(_min, a, b) if type(size) is Size else min(a, b)


def at_least(a: Any, b: Any) -> Any:
    """`a >= b` as an expression that is 1 or 0."""
    return minimum(1, maximum(0, a - b + 1))


def exact_quotient(a: Any, b: Any) -> Any:
    """`a // b` if `b` divides `a` whatever the symbols are, and otherwise None. It leaves no guard."""
    size = a if type(a) is Size else b
    quotient, rest = size.symbols.compute(_divided, a, b) if type(size) is Size else divmod(a, b)
    return quotient if type(rest) is int and not rest else None


def cached(maxsize: int | None) -> Callable[[F], F]:
    """`lru_cache` for a function that may look at sizes: each result is kept with the guards that it has left."""

    def decorate(function: F) -> F:
        variants_for = functools.lru_cache(maxsize)(lambda *_, **__: [])

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            variants = variants_for(*args, **kwargs)
            for guards, result in variants:
                if not guards:
                    return result
                if all(guard.holds(guard.size.symbols.current) for guard in guards):
                    break
            else:
                outer, guards = state.guards, {}
                state.guards = guards
                try:
                    result = function(*args, **kwargs)
                finally:
                    state.guards = outer
                    if outer is not None:  # an error may be what they decided
                        outer.update(guards)
                variants.append((guards, result))
            if state.guards is not None:
                state.guards.update(guards)
            return result

        vars(call).update(cache_clear=variants_for.cache_clear, cache_info=variants_for.cache_info)
        return call  # type: ignore[return-value]

    return decorate
