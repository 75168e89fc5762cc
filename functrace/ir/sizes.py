"""Symbolic sizes: integer polynomials that stand in for ints in shapes, strides and parameters.

A `Size` always has a value, that of the call at hand. Whatever looks at the value, by a comparison or by `int()`,
gets the true answer and leaves a guard, so code that knows nothing of symbols stays right. Code that only needs an
estimate asks `value_of`, which leaves none.
"""

from __future__ import annotations

import functools
import math
import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar

import numpy as np
import torch

from functrace.ir.polynomials import Terms
from functrace.ir.size_nodes import Node
from functrace.ir.symbols import Binding, Guard, SymbolTable, state

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
_MAX_VARIANTS = 64
_EXACT = 1 << 53
_COMPARISONS = (operator.eq, operator.ne, operator.ge, operator.gt)
_INTERMEDIARIES = (__name__, "collections", "dataclasses", "functools")
_PLAIN = (numbers.Number, Sequence, np.ndarray, np.generic)


class Symbols(SymbolTable):
    def __init__(self) -> None:
        super().__init__(Size)
        # While it is open: a size as a float that the user's code can compute with, and that fixes nothing.
        self.as_float: Callable[[Size], Any] = float
        self._loose_strides: list[Any] = []

    def assume(self, test: Callable[[], bool]) -> None:
        """Guard what no expression can say. `test` holds now, and is run once for each other set of values."""

        def passes() -> int:
            with bound(state.binding, guards={}):
                return int(test())

        self.is_natural(self.apply(passes, "test", 0) - 1)

    def assume_scale(self, factor: int = 16) -> None:
        """For a plan whose choices went by `value_of`: guard that no dimension changes by more than `factor`."""
        for number in self.inputs:
            if self.factors[number].least and type(size := +self.size({(number,): 1})) is Size:
                value = value_of(size)
                self.is_natural(size - value // factor)
                self.is_natural(value * factor - size)

    def strides_for(
        self, shape: Sequence[Any], strides: Sequence[int], otherwise: Callable[[int], Any] | None = None
    ) -> tuple[Any, ...]:
        """A real tensor's `strides` as sizes that have those values now, and are likely to in other calls too.

        For a dimension that does not simply follow another in memory, that is `otherwise(dim)`.
        """
        if not (otherwise or self._loose_strides or Size in map(type, shape)):
            return tuple(strides)
        result: list[Any] = list(strides)
        following = {1: 1}  # by their values
        for dim in sorted(range(len(shape)), key=lambda dim: (strides[dim], value_of(shape[dim]) > 1)):
            if strides[dim] in following:
                result[dim] = following[strides[dim]]
            elif strides[dim] and otherwise:
                result[dim] = otherwise(dim)
                self._loose_strides.append(result[dim])
            elif strides[dim]:
                known = (+x for x in self._loose_strides if value_of(x) == strides[dim])
                result[dim] = next(known, strides[dim])
            if strides[dim]:
                following.setdefault(strides[dim] * value_of(shape[dim]), result[dim] * shape[dim])
        return tuple(result)


class bound:
    """Make `binding` the call at hand. Given `guards` to add to, passes decide as for all sizes that meet those."""

    __slots__ = ("_inside", "_outside")  # every call enters one, and a generator would take twice as long

    def __init__(self, binding: Binding | None, guards: dict[Guard, None] | None = None) -> None:
        self._inside = binding, guards

    def __enter__(self) -> None:
        self._outside = state.binding, state.guards
        state.binding, state.guards = self._inside

    def __exit__(self, *_: object) -> None:
        state.binding, state.guards = self._outside


def _is_users_call() -> bool:
    """For a method of a size: whether code outside functrace has called it."""
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") in _INTERMEDIARIES and frame.f_code.co_name != "look_up":
        frame = frame.f_back
    return not frame.f_globals.get("__name__", "").startswith("functrace.")


def _fits_a_float(x: Any) -> bool:
    """Python computes exactly with larger ints. Only one that comes from an int argument needs a guard."""
    if type(x) is not Size or (abs(value_of(x)) < _EXACT and x.symbols.least(x) is not None):
        return type(x) is not int or abs(x) < _EXACT
    return -_EXACT < x < _EXACT


def _operator(rule: Callable[..., Any] | None, plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """A method and its reflection. Without a rule, or with anything but an integer, the size is used as its value."""

    def method(self: Size, other: Any, is_reflected: bool = False) -> Any:
        symbols, kind = self.symbols, type(other)
        is_integer = kind is int or (kind is Size and other.symbols is symbols)
        if rule and is_integer:
            return rule(symbols, other, self) if is_reflected else rule(symbols, self, other)
        if kind is bool:
            return method(self, int(other), is_reflected)
        if kind is not Size and not issubclass(kind, _PLAIN):
            return NotImplemented
        if kind is float and plain in _COMPARISONS and other.is_integer():
            return method(self, int(other), is_reflected)
        gives_float = kind is float or (is_integer and plain is operator.truediv)
        is_traced = gives_float and symbols.is_open and _is_users_call()
        value = symbols.as_float if is_traced and _fits_a_float(self) and _fits_a_float(other) else int
        operands = [value(x) if type(x) is Size else x for x in (self, other)]
        return plain(*operands[:: -1 if is_reflected else 1])

    return method, lambda self, other: method(self, other, True)


def _arithmetic(rule: Callable[..., Any], plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _operator(lambda symbols, a, b: symbols.compute(rule, a, b), plain)


def _quotient(symbols: Symbols, a: Any, b: Any) -> Any:
    if not b:
        raise ZeroDivisionError("integer division or modulo by zero")
    return symbols.compute(SymbolTable.floordiv, a, b)


def _power(_: Symbols, a: Any, b: Any) -> Any:
    is_small = type(b) is int and 0 <= b <= 4
    return functools.reduce(operator.mul, [a] * b, 1) if is_small else int(a) ** int(b)


def _equal(symbols: Symbols, a: Any, b: Any) -> bool:
    if type(b) is int:
        return symbols.is_zero(a - b, exactly=0 <= b <= 1)
    return a.key is b.key or symbols.is_zero(a - b, exactly=False)


def _extreme(function: Any, a: Any, b: Any) -> Any:
    size = a if type(a) is Size else b
    if type(size) is not Size or float in (type(a), type(b)):
        return function(a, b)
    return size.symbols.compute(SymbolTable.maximum if function is max else SymbolTable.minimum, a, b)


def _call_with_ints(function: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
    """For a size that has outlived its trace, as in a hook. torch would compute with a placeholder for it."""

    def plain(x: Any) -> Any:
        if type(x) is slice:
            return slice(*map(plain, (x.start, x.stop, x.step)))
        if type(x) in (tuple, list, torch.Size):
            return type(x)(map(plain, x))
        return int(x) if type(x) is Size else x

    return function(*map(plain, args), **{name: plain(x) for name, x in (kwargs or {}).items()})


if TYPE_CHECKING:
    _Base = int
else:
    _Base = torch.SymInt


class Size(_Base):
    """A polynomial that is not constant. It passes for an int, also in torch's C++."""

    def __init__(self, symbols: Any, terms: Terms) -> None:
        self.symbols, self.terms = symbols, terms
        self.key = object()  # the same for equal polynomials, and its `==` leaves no guard
        self.node = Node(self, _extreme)

    @staticmethod
    def take_over(made: torch.SymInt, node: Any) -> None:
        """torch has made a `SymInt` around `node`. If that is ours, it becomes the size."""
        if type(node) is Node:
            assert state.binding is not None
            size = node.value if type(node.value) is Size else Size(state.binding.symbols, {(): node.value})
            vars(made).update(vars(size))
            made.__class__ = Size  # type: ignore[assignment]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    __add__, __radd__ = _arithmetic(SymbolTable.add, operator.add)
    __sub__, __rsub__ = _arithmetic(SymbolTable.sub, operator.sub)
    __mul__, __rmul__ = _arithmetic(SymbolTable.mul, operator.mul)
    __floordiv__, __rfloordiv__ = _operator(_quotient, operator.floordiv)
    __mod__, __rmod__ = _operator(lambda _, a, b: a - a // b * b, operator.mod)
    __divmod__, __rdivmod__ = _operator(lambda _, a, b: (a // b, a % b), divmod)
    __pow__, __rpow__ = _operator(_power, operator.pow)
    __truediv__, __rtruediv__ = _operator(None, operator.truediv)
    __and__, __rand__ = _operator(None, operator.and_)
    __or__, __ror__ = _operator(None, operator.or_)
    __xor__, __rxor__ = _operator(None, operator.xor)
    __lshift__, __rlshift__ = _operator(None, operator.lshift)
    __rshift__, __rrshift__ = _operator(None, operator.rshift)
    __ge__, __le__ = _operator(lambda symbols, a, b: symbols.is_natural(a - b), operator.ge)
    __gt__, __lt__ = _operator(lambda symbols, a, b: symbols.is_natural(a - b - 1), operator.gt)
    __eq__, _ = _operator(_equal, operator.eq)
    __ne__, _ = _operator(lambda *operands: not _equal(*operands), operator.ne)

    def __pos__(self) -> Any:
        return self.symbols.simplified(self)

    __floor__ = __ceil__ = __trunc__ = __copy__ = __pos__

    def __deepcopy__(self, memo: object) -> Any:
        return self

    def __neg__(self) -> Any:
        return self * -1

    def __invert__(self) -> Any:
        return -1 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __round__(self, digits: Any = None) -> Any:
        return self if digits is None else round(int(self), digits)

    def __bool__(self) -> bool:
        return not self.symbols.is_zero(self)

    def __index__(self) -> int:
        return self.symbols.fix(self)

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __sym_float__(self) -> Any:
        return self * 1.0

    def __sym_min__(self, other: Any) -> Any:
        return minimum(self, other)

    def __sym_max__(self, other: Any) -> Any:
        return maximum(self, other)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(int(self), dtype=dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return int, (int(self),)

    def __getattr__(self, name: str) -> Any:
        if name == "__torch_function__" and not (self.symbols.is_open and state.binding is not None):
            return _call_with_ints
        if not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(int(self), name)

    # The user's code gets what an int would give. functrace's own keys and listings are of the expression.

    def __hash__(self) -> int:
        return hash(int(self)) if _is_users_call() else hash(self.key)

    def __format__(self, spec: str) -> str:
        return format(int(self) if _is_users_call() else self.symbols.text(self.terms), spec)

    def __repr__(self) -> str:
        return format(self)

    __str__ = __repr__


class HoldsSizes:
    """Marks a dataclass among an equation's parameters whose fields may have symbolic sizes in them."""

    def parts(self) -> list[Any]:
        return [getattr(self, name) for name in self.__match_args__]  # type: ignore[attr-defined]


def value_of(x: Any) -> Any:
    """What `x` is in the call at hand, with no guard. It may only choose among answers that are all right."""
    return x.symbols.current[x] if type(x) is Size else x


def maximum(a: Any, b: Any) -> Any:
    """`max` as an expression, where `max` itself would leave a guard."""
    return _extreme(max, a, b)


def minimum(a: Any, b: Any) -> Any:
    return _extreme(min, a, b)


def at_least(a: Any, b: Any) -> Any:
    """`a >= b` as an expression that is 1 or 0."""
    return minimum(1, maximum(0, a - b + 1))


def are_same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether two shapes are equal whatever the symbols are. Unlike `==`, it leaves no guard."""
    if state.binding is None:
        return a == b
    return len(a) == len(b) and all(
        type(difference := x - y) is int and not difference for x, y in zip(a, b, strict=True)
    )


def is_same(a: Any, b: Any) -> bool:
    """`are_same` for two sizes."""
    return type(difference := a - b) is int and not difference


def exact_quotient(a: Any, b: Any) -> Any:
    """`a // b` if `b` divides `a` whatever the symbols are, and otherwise None. It leaves no guard."""
    size = a if type(a) is Size else b
    quotient, rest = size.symbols.compute(SymbolTable.divided, a, b) if type(size) is Size else divmod(a, b)
    return quotient if type(rest) is int and not rest else None


def gcd(*sizes: Any) -> Any:
    """A divisor of all `sizes` whatever the symbols are. For ints, the greatest. It leaves no guard."""

    def of_two(a: Any, b: Any) -> Any:
        if type(a) is not Size and type(b) is not Size:
            return math.gcd(a, b)
        a, b = (a, b) if type(a) is Size else (b, a)
        step = math.gcd(*a.terms.values())
        if (quotient := exact_quotient(b, a // step)) is not None:
            return a // step * of_two(step, quotient)
        if type(b) is Size and exact_quotient(a, b // math.gcd(*b.terms.values())) is not None:
            return of_two(b, a)
        return of_two(step, b)

    return functools.reduce(of_two, sizes, 0)


def for_each_binding(make: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """A function that calls what `make` has given for the sizes of the call at hand."""

    def call(*args: Any) -> Any:
        assert state.binding is not None
        memo = state.binding.memo
        return (memo.get(make) or memo.setdefault(make, make()))(*args)

    return call


class Cached(Protocol[P, R]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def cache_clear(self) -> None: ...


def cached(maxsize: int | None) -> Callable[[Callable[P, R]], Cached[P, R]]:
    """`lru_cache` for a function that may look at sizes: each result is kept with the guards that it has left."""

    def decorate(function: Callable[P, R]) -> Cached[P, R]:
        variants_for = functools.lru_cache(maxsize)(lambda *_, **__: [])

        @functools.wraps(function)
        def look_up(*args: Any, **kwargs: Any) -> Any:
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
                variants[:] = [(guards, result), *variants[: _MAX_VARIANTS - 1]]
            if state.guards is not None:
                state.guards.update(guards)
            return result

        vars(look_up).update(cache_clear=variants_for.cache_clear, cache_info=variants_for.cache_info)
        return look_up  # type: ignore[return-value]

    return decorate
