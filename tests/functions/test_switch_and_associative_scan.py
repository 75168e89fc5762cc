import functools

import pytest
import torch

import functrace as ft
from functrace.errors import StructureError
from tests.support import loops
from tests.support.eager import assert_same, eager_vjp, seeded
from tests.support.programs import normal

h = normal(3)


def chosen(t, count, index, x):
    def branch(number, pair, scale):
        return {"y": (pair[0] * number).sin() * x + pair[1] * scale, "number": torch.tensor(number)}

    return t.switch(index, [functools.partial(branch, number) for number in range(count)], (x.exp(), x), 2.0)


@pytest.mark.parametrize("count", [1, 2, 7])
def test_switch_clamps_its_index(count, backend):
    f = ft.jit(ft.value_and_grad(lambda x, index: chosen(ft, count, index, x)["y"].sum()))
    for index in torch.arange(-2, count + 2):
        (value,), _, (gradient,) = eager_vjp(
            lambda x, index=index: chosen(loops, count, index, x)["y"].sum(), (h,), [h.new_ones(())]
        )
        assert_same(f(h, index), (value, gradient))
    assert_same(chosen(ft, count, 5, h), chosen(loops, count, 5, h))


def test_switch_has_more_branches_than_its_index_can_count():
    branches = [lambda x, number=number: x + number for number in range(130)]
    assert ft.switch(torch.tensor(127, dtype=torch.int8), branches, 1.0) == 128


def test_each_example_takes_its_own_branch_and_meets_no_other(backend):
    def f(t, index, x):
        return t.switch(index, [lambda: (-x).sqrt(), lambda: h[index * 2] * x, x.log, lambda: 1.0])

    indices, xs = torch.tensor([2, 0, 1, 9, -4]), torch.tensor([3.0, -4.0, 0.0, 0.0, -1.0]).double()
    looped = lambda xs: sum(f(loops, index, x) for index, x in zip(indices, xs, strict=True))
    (expected,) = eager_vjp(looped, (xs,), [h.new_ones(())])[2]
    assert_same(ft.grad(lambda xs: ft.vmap(functools.partial(f, ft))(indices, xs).sum())(xs), expected)
    assert_same(ft.vmap(ft.grad(functools.partial(f, ft), 1))(indices, xs), expected)


def test_only_the_chosen_branch_writes_and_draws():
    def f(t, index):
        counts = torch.zeros(3)
        branches = [lambda n=n: counts[n].add_(1) * torch.rand(n + 1).sum() for n in range(3)]
        return t.switch(index, branches), counts, torch.rand(1)

    for index in torch.arange(3):
        assert_same(seeded(ft.jit(functools.partial(f, ft)), index), seeded(f, loops, index))


def test_numbers_take_the_type_of_any_branch():
    branches = [lambda: (1.0, 2), lambda: (h[0], 3), lambda: (4.0, torch.tensor(5, dtype=torch.int32))]
    assert_same(ft.switch(0, branches), (h.new_tensor(1), torch.tensor(2, dtype=torch.int32)))


def affine(first, second):
    """Composing maps is associative, and not commutative."""
    return {"a": second["a"] @ first["a"], "b": second["a"] @ first["b"] + second["b"]}


@pytest.mark.parametrize(("reverse", "dim"), [(False, 0), (True, 1), (False, -3)])
def test_associative_scan_equals_a_loop_at_every_length(reverse, dim):
    for length in [*range(1, 10), 33]:
        shape = (length, 2) if dim == 0 else (2, length)
        elems = {"a": normal(*shape, 2, 2) / 2, "b": normal(*shape, 2, 1, seed=1)}
        expected = loops.associative_scan(affine, elems, reverse, dim)
        assert_same(ft.associative_scan(affine, elems, reverse, dim), expected)


@pytest.mark.emulated
def test_associative_scan_compiles_with_its_gradient(backend):
    compose = lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1])
    f = lambda t: lambda a, b: t.associative_scan(compose, (a, b), dim=1)[1].sin().sum()
    args = [torch.rand(2, 11, dtype=torch.float64) for _ in range(2)]
    expected = eager_vjp(f(loops), args, [args[0].new_ones(())])[2]
    assert_same(list(ft.jit(ft.grad(f(ft), (0, 1)))(*args)), expected)


def test_associative_scan_leaves_its_elements_alone():
    x = torch.arange(6)
    assert_same(ft.associative_scan(lambda a, b: a.add_(b), x), torch.arange(6).cumsum(0))
    ft.associative_scan(torch.add, x[:1]).add_(1)
    assert_same([x, ft.associative_scan(torch.add, x[:0])], [torch.arange(6), x[:0]])


def test_associative_scan_has_logarithmic_depth():
    calls = []
    ft.associative_scan(lambda a, b: calls.append(len(a)) or a + b, torch.ones(1024))
    assert len(calls) <= 20 and sum(calls) <= 2 * 1024


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ft.switch(0.5, [torch.sin], h), "index of switch must be an int"),
        (lambda: ft.switch(torch.tensor([0, 1]), [torch.sin], h), "0-dim integer tensor, not i64.2."),
        (lambda: ft.switch(0, [], h), "one or more functions"),
        (lambda: ft.switch(0, torch.sin, h), "one or more functions"),
        (lambda: ft.switch(0, [torch.sin, torch.cos, torch.sum], h), r"branches\[2\].*branches\[0\]"),
        (lambda: ft.associative_scan(torch.add, (h, h[:2])), r"elems\[0\] is f64.3.; elems\[1\] is f64.2."),
        (lambda: ft.associative_scan(torch.add, h, dim=1), "along dimension 1 of elems"),
        (lambda: ft.associative_scan(torch.add, ()), "no tensor"),
        (lambda: ft.associative_scan(torch.gt, h), r"fn\(...\).*bool"),
    ],
)
def test_misuse_names_the_line(call, message):
    with pytest.raises(StructureError, match=rf"(?s){message}.*test_switch_and_associative_scan.py"):
        call()
