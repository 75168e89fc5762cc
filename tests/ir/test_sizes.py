"""Symbolic sizes against ints."""

import itertools
import operator
import random

import pytest

from functrace.ir import sizes
from functrace.ir.sizes import Symbols, bound, exact_quotient, maximum, minimum, value_of

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, maximum, minimum]
QUESTIONS = [operator.eq, operator.ne, operator.lt, operator.ge, operator.gt, lambda a, b: int(a)]


def random_run(seed, inputs):
    """The answers to some questions, and all the values that were computed."""
    choose, values, answers = random.Random(seed), [*inputs, *inputs, 1, 2, 3, -2], []
    for _ in range(8):
        a, b = choose.choices(values, k=2)
        try:
            if choose.random() < 0.25:
                answers.append(choose.choice(QUESTIONS)(a, b))
            else:
                values.append(choose.choice(ARITHMETIC)(a, b))
        except ZeroDivisionError:
            answers.append(None)
    return answers, values


def test_wherever_the_guards_hold_ints_would_have_given_the_same():
    reuses = 0
    for seed in range(400):
        symbols, choose = Symbols(), random.Random(-seed)
        example = choose.randint(2, 6), choose.randint(2, 6), choose.randint(-3, 3)
        answers, values = random_run(seed, list(map(symbols.new, example, (2, 2, None))))
        symbols.is_open = False
        assert symbols.binding(*example) is not None
        for inputs in itertools.product((2, 3, 4, 6), (2, 3, 5), (-2, 0, 1, 4)):
            if (binding := symbols.binding(*inputs)) is not None:
                with bound(binding):
                    assert (answers, list(map(value_of, values))) == random_run(seed, inputs), seed
                reuses += 1
    assert reuses > 5000


def test_equal_polynomials_are_one_object_and_need_no_guard():
    symbols = Symbols()
    n, m = symbols.new(5), symbols.new(7)
    assert (n + 1) * (m * 4) // (2 * n + 2) is 2 * m
    assert n * m > n > 1 and n != 0 and 4 * n != 6 and n * m % m == 0
    assert exact_quotient(4 * n, n) == 4 and exact_quotient(n, 5) is None
    assert not symbols.guards and symbols.text((n * m - 2 * (n // 2) + 1).terms) == "n*m+1-2*(n//2)"


def test_an_equality_eliminates_a_symbol():
    symbols = Symbols()
    n, m = symbols.new(6), symbols.new(6)
    assert n == m and m + 0 is n
    assert n % 3 == 0 and exact_quotient(m, 3) is n // 3
    assert list(map(str, symbols.guards)) == ["m == n", "3*(n//3) == n"]


@pytest.mark.parametrize("use", [int, float, range, lambda n: n * 0.5, lambda n: n / 2, lambda n: [0] * n])
def test_using_the_value_fixes_it(use):
    symbols = Symbols()
    n = symbols.new(5)
    assert use(n) == use(5) and type(n + 1) is int and list(map(str, symbols.guards)) == ["n == 5"]


def test_a_cached_result_is_reused_only_where_its_guards_hold():
    symbols, calls = Symbols(), []
    n = symbols.new(5)
    symbols.is_open = False
    is_long = sizes.cached(8)(lambda n: calls.append(None) or n > 10)
    describe = sizes.cached(8)(lambda n: "long" if is_long(n) else "short")
    for value in (5, 20, 7, 11, 10):
        with bound(symbols.binding(value)):
            assert (is_long(n), describe(n)) == ((True, "long") if value > 10 else (False, "short"))
    assert len(calls) == 2 and not symbols.guards
