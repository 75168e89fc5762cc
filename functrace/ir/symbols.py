"""The symbols of a trace: arithmetic on them, their values in a call, and what has been assumed of them.

Here a size is an int or a `sizes.Size`, which has `terms`, its `symbols` and a `key` that tables can hash.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from functrace.ir import polynomials
from functrace.ir.origin import Location, user_location
from functrace.ir.polynomials import Terms

_NAMES = "nmkpqrst"
BINDINGS_KEPT = 256
_UNREACHABLE = 1 << 62
_RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}


class _Factor(NamedTuple):
    """A symbol, or `function` of some sizes."""

    text: str
    least: int | None
    function: Callable[..., int] | None = None
    operands: tuple[Any, ...] = ()


def _terms(size: Any) -> Terms:
    return {(): size} if type(size) is int else size.terms


def _key(size: Any) -> Any:
    return size if type(size) is int else size.key


class Guard(NamedTuple):
    """`size` is ==, != or >= zero."""

    size: Any
    relation: str

    def holds(self, binding: Binding) -> bool:
        return _RELATIONS[self.relation](binding[self.size], 0)

    def __str__(self) -> str:
        left, right = ({m: sign * c for m, c in self.size.terms.items() if sign * c > 0} for sign in (1, -1))
        return f"{self.size.symbols.text(left)} {self.relation} {self.size.symbols.text(right)}"


class Binding:
    """The values of the symbols in one call. Indexing gives that of any size."""

    def __init__(self, symbols: SymbolTable, values: Sequence[int]) -> None:
        self.symbols = symbols
        self.factors = dict(zip(symbols.inputs, values, strict=True))
        self.memo: dict[Any, Any] = {}  # what others have worked out for these values
        self._values: dict[object, int] = {}

    def factor(self, number: int) -> int:
        if number not in self.factors:
            _, _, function, operands = self.symbols.factors[number]
            assert function is not None
            self.factors[number] = function(*[x if type(x) is int else self[x] for x in operands])
        return self.factors[number]

    def __getitem__(self, size: Any) -> int:
        if (value := self._values.get(size.key)) is None:
            value, factors = 0, self.factors
            for monomial, term in size.terms.items():  # each new set of values runs this hundreds of times
                for number in monomial:
                    term *= factors[number] if number in factors else self.factor(number)
                value += term
            self._values[size.key] = value
        return value


class _State(threading.local):
    binding: Binding | None = None  # of the call at hand
    guards: dict[Guard, None] | None = None  # of the innermost `sizes.cached` function that is running


state = _State()


class SymbolTable:
    """While it is open, an equality that is found to hold eliminates a symbol.

    Afterwards, passes take two different expressions for unequal, which at worst hides a shortcut. Only a
    comparison with 0 or 1 is looked at.
    """

    def __init__(self, make_size: Callable[[SymbolTable, Terms], Any]) -> None:
        self.is_open = True
        self.factors: list[_Factor] = []
        self.inputs: list[int] = []  # the numbers of the factors that are symbols
        self.meanings: list[str] = []  # of those, for a report
        self.guards: dict[Guard, Location | None] = {}
        self.replaced: dict[int, Any] = {}
        self.example = Binding(self, ())
        self.binding = functools.lru_cache(BINDINGS_KEPT)(self._binding)
        self.memo: dict[Any, Any] = {}  # what others have worked out for all values
        self._make_size = make_size
        self._sizes: dict[frozenset[Any], Any] = {}
        self._results: dict[tuple[Any, ...], Any] = {}
        self._applied: dict[tuple[Any, ...], Any] = {}
        self._lock = threading.Lock()  # threads may plan one program together

    def new(self, value: int, least: int | None = 2) -> Any:
        """A symbol whose values the caller promises to be at least `least`."""
        count = len(self.inputs)
        self.inputs.append(len(self.factors))
        self.example.factors[len(self.factors)] = value
        return self._add(_Factor(_NAMES[count] if count < len(_NAMES) else f"n{count}", least))

    def _add(self, factor: _Factor) -> Any:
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

    @property
    def is_fixed(self) -> bool:
        """Whether each symbol has been given one value."""
        return all(type(self.simplified(self.size({(number,): 1}))) is int for number in self.inputs)

    def size(self, terms: Terms) -> Any:
        terms = {monomial: c for monomial, c in terms.items() if c}
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        return (
            self._sizes[key]
            if key in self._sizes
            else self._sizes.setdefault(key, self._make_size(self, terms))
        )

    def text(self, terms: Terms) -> str:
        return polynomials.text(terms, lambda number: self.factors[number].text)

    def described(self) -> Iterator[str]:
        """Each symbol, and then what is assumed of them, with the line that has assumed it."""
        for number, meaning in zip(self.inputs, self.meanings, strict=True):
            yield f"{self.factors[number].text} is {meaning}, here {self.example.factor(number)}"
        for guard, location in self.guards.items():
            is_fixing = guard.relation == "==" and sum(map(len, guard.size.terms)) == 1
            yield f"{'fixed' if is_fixing else 'assumed'}: {guard}" + (f"  # {location}" if location else "")

    # Arithmetic. Go through `compute`.

    def compute(self, rule: Callable[..., Any], *operands: Any) -> Any:
        key = rule, *map(_key, operands)
        if key not in self._results:
            self._results[key] = rule(self, *map(self.simplified, operands))
        return self._results[key]

    def simplified(self, x: Any) -> Any:
        """`x` without the factors that have been eliminated."""
        if type(x) is int:
            return x
        if not self.replaced:
            return x if any(x.terms) else x.terms[()]  # torch's C++ can hand back a constant as a size
        if (key := (x.key,)) not in self._results:
            self._results[key] = self.size(
                polynomials.composed(x.terms, lambda n: _terms(self._replacement(n)))
            )
        return self._results[key]

    def _replacement(self, number: int) -> Any:
        if number in self.replaced:
            return self.simplified(self.replaced[number])
        symbols = list(self._symbols_in([number]))
        if symbols and all(type(self.replaced.get(symbol)) is int for symbol in symbols):
            return self.example.factor(number)
        return self.size({(number,): 1})

    def _symbols_in(self, numbers: Iterable[int]) -> Iterator[int]:
        for number in numbers:
            factor = self.factors[number]
            if factor.function is None:
                yield number
            for operand in factor.operands:
                yield from self._symbols_in(itertools.chain(*_terms(operand)))

    def apply(self, function: Callable[..., int], text: str, least: int | None, *operands: Any) -> Any:
        """A size that is `function` of the values of `operands`."""
        key = function, *map(_key, operands)
        with self._lock:
            if key not in self._applied:
                self._applied[key] = self._add(_Factor(text, least, function, operands))
        return self.simplified(self._applied[key])

    def add(self, a: Any, b: Any) -> Any:
        return self.size(polynomials.total(_terms(a), _terms(b)))

    def sub(self, a: Any, b: Any) -> Any:
        return self.size(polynomials.total(_terms(a), _terms(b), -1))

    def mul(self, a: Any, b: Any) -> Any:
        return self.size(polynomials.product(_terms(a), _terms(b)))

    def divided(self, a: Any, b: Any) -> tuple[Any, Any]:
        quotient, rest = polynomials.divided(_terms(a), _terms(b))
        return self.size(quotient), self.size(rest)

    def floordiv(self, a: Any, b: Any) -> Any:
        quotient, rest = self.divided(a, b)
        if type(rest) is int and (type(b) is int or not rest):
            return quotient + (rest and rest // b)
        if self.is_at_least(rest, 0) and self.is_at_least(b - rest, 1):
            return quotient
        common = math.gcd(*_terms(rest).values(), *_terms(b).values())
        rest, b = (self.divided(x, common)[0] for x in (rest, b))
        least = self.least(rest)
        if least is not None and type(b) is int and b > 0:
            least //= b
        else:
            least = 0 if self.is_at_least(rest, 0) and self.is_at_least(b, 1) else None
        texts = [x if x.lstrip("-").isalnum() else f"({x})" for x in map(self.text, map(_terms, (rest, b)))]
        return quotient + self.apply(operator.floordiv, f"({'//'.join(texts)})", least, rest, b)

    def _extreme(self, function: Any, a: Any, b: Any) -> Any:
        for larger, smaller in ((a, b), (b, a)):
            if self.is_at_least(larger - smaller, 0):
                return larger if function is max else smaller
        bounds = [least for least in map(self.least, (a, b)) if least is not None]
        least = function(bounds) if len(bounds) == 2 or (bounds and function is max) else None
        return self.apply(
            function, f"{function.__name__}({self.text(_terms(a))},{self.text(_terms(b))})", least, a, b
        )

    def maximum(self, a: Any, b: Any) -> Any:
        return self._extreme(max, a, b)

    def minimum(self, a: Any, b: Any) -> Any:
        return self._extreme(min, a, b)

    def least(self, x: Any) -> int | None:
        """A lower bound. There is one if no coefficient is negative when each factor counts from its own."""
        bounds: dict[int, Any] = {
            number: self.factors[number].least for number in itertools.chain(*_terms(x))
        }
        if None in bounds.values():
            return None
        shifted = polynomials.composed(_terms(x), lambda number: {(number,): 1, (): bounds[number]})
        return shifted.get((), 0) if all(c >= 0 for monomial, c in shifted.items() if monomial) else None

    def is_at_least(self, x: Any, bound: int) -> bool:
        """Whatever the symbols are."""
        least = self.compute(SymbolTable.least, x)
        return least is not None and least >= bound

    # Decisions, which leave guards

    def _assume(self, size: Any, relation: str) -> None:
        guard = Guard(size, relation)
        if guard in self.guards:
            return
        if self.is_open:
            self.guards[guard] = user_location()
            self._tighten(size, relation)
        elif state.guards is not None:
            state.guards[guard] = None

    def _is_of_dimensions(self, x: Any) -> bool:
        """Whether it is one dimension of a real tensor, or the negative of one."""
        (monomial, c), *others = x.terms.items()
        is_symbol = len(monomial) == 1 and self.factors[monomial[0]].function is None
        return not others and abs(c) == 1 and is_symbol and self.factors[monomial[0]].least is not None

    def _tighten(self, size: Any, relation: str) -> None:
        """A guard on one dimension, quotient or extreme may raise its lower bound, which spares many later guards."""
        terms = [(monomial, c) for monomial, c in size.terms.items() if monomial]
        (number, *others), scale = terms[0]
        factor = self.factors[number]
        is_python_int = factor.function is None and factor.least is None
        if len(terms) > 1 or others or scale < 0 or is_python_int or relation == "==":
            return
        least = -(size.terms.get((), 0) // scale)
        if relation == "!=" and least != factor.least:
            return
        least += relation == "!="
        if factor.least is None or least > factor.least:
            self.factors[number], self._results = factor._replace(least=least), {}

    def is_natural(self, x: Any) -> bool:
        x = self.simplified(x)
        if self.is_at_least(x, 0) or self.is_at_least(-x, 1):
            return self.is_at_least(x, 0)
        if abs(constant := x.terms.get((), 0)) >= _UNREACHABLE and self._is_of_dimensions(x - constant):
            return constant > 0  # as when a slice with no end is compared with the largest int64
        answer = self.current[x] >= 0
        self._assume(x if answer else -x - 1, ">=")
        return answer

    def is_zero(self, x: Any, exactly: bool = True) -> bool:
        x = self.simplified(x)
        if type(x) is int:
            return x == 0
        if not (exactly or self.is_open or state.guards is None):
            return False
        step = math.gcd(*[c for monomial, c in x.terms.items() if monomial])
        if x.terms.get((), 0) % step or self.is_at_least(x, 1) or self.is_at_least(-x, 1):
            return False
        x = x // (step if x.terms[max(x.terms)] > 0 else -step)
        answer = self.current[x] == 0
        self._assume(x, "==" if answer else "!=")
        if answer and self.is_open:
            self._eliminate(x)
        return answer

    def _eliminate(self, zero: Any) -> None:
        uses = list(itertools.chain(*zero.terms))
        alone = [m[0] for m, c in zero.terms.items() if len(m) == 1 and abs(c) == 1 and uses.count(m[0]) == 1]
        if alone:
            number = max(alone, key=lambda number: (self.factors[number].least is None, number))
            self.replaced[number] = self.size({(number,): 1}) - zero * zero.terms[number,]
            self._results = {}
        else:
            self.fix(zero)

    def fix(self, size: Any) -> int:
        """Its value, which it is now assumed to have."""
        value, size = self.current[size], self.simplified(size)
        if type(size) is int:
            return value
        if not self.is_open:
            self._assume(size - value, "==")
            return value
        for symbol in set(self._symbols_in(itertools.chain(*size.terms))):
            known = self.replaced[symbol] = self.example.factor(symbol)
            self._assume(self.size({(symbol,): 1, (): -known}), "==")
        self._results = {}
        return value
