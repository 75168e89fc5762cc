"""What the fuzzer has found, each cut down to its cause."""

import functools

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.testing import check_vmap
from tests.support.eager import assert_matches_eager, assert_same


@pytest.mark.parametrize("shape", [(), (3,)])
def test_assigning_through_a_zero_dim_mask_reads_no_value(shape):
    def f(x):
        y = x * 2
        y[y.sum() > 0] = 5
        y[x.sum() < 0] = x
        return y

    batch = torch.tensor([1.0, -1.0, 0.0]).view(3, *[1] * len(shape)).expand(3, *shape).clone()
    check_vmap(f, [batch])
    for example in batch:
        assert_matches_eager(f, example)


@pytest.mark.emulated
def test_a_reduction_of_doubles_that_do_not_vary_along_the_vectors(backend):
    def f(y):
        spread = y[:, None].expand(-1, 64)
        return spread.amin(), spread.amax(1), y[0].expand(64).amin()

    assert_matches_eager(f, torch.randn(3, dtype=torch.float64), grad=False)


def test_a_table_of_vectors_that_varies_along_a_leading_axis(backend):
    def f(x):
        return x[::3, 2:5, ::3, ::3, None].expand(-1, -1, -1, -1, 30).permute(1, 0, 4, 2, 3)

    assert_matches_eager(f, torch.arange(144).view(4, 1, 3, 12).expand(4, 7, 3, 12))


def noisy_loss(x):
    return sum((F.dropout(x * scale) + torch.randn_like(x)).sin().cumsum(1).cos().sum() for scale in (1, 2))


def test_the_cuda_backend_is_explained_without_a_gpu_when_draws_are_replayed():
    x = torch.randn(64, 256)
    assert ft.explain(ft.grad(ft.remat(noisy_loss)), x, backend="cuda").recomputed
    with pytest.raises(ft.errors.BudgetError):
        ft.explain(ft.grad(ft.remat(noisy_loss, budget=1)), x, backend="cuda")


def test_a_checked_index_that_two_passes_over_a_row_use(backend):
    def f(x):
        picked = x.gather(0, (index * 5 % 7).flatten()).view(3, 40)
        return picked * picked.detach().sum(1, keepdim=True)

    index, x = torch.arange(120), torch.randn(7)
    derivative = lambda jvp: lambda x, t: jvp(f, (x,), (t,))[1]
    assert_same(ft.jit(derivative(ft.jvp))(x, x.sin()), derivative(torch.func.jvp)(x, x.sin()))


def test_a_second_derivative_through_a_result_and_one_that_it_depends_on(backend):
    def f(a, b):
        hidden = b.tanh()
        return (hidden + 1) * a, hidden

    def penalized(f):
        leaves = [torch.tensor(values, requires_grad=True) for values in ([0.3, 0.7], [0.5, -0.2])]
        y, hidden = f(*leaves)
        (slope,) = torch.autograd.grad(hidden.sin().sum() + y.sin().sum(), leaves[1], create_graph=True)
        return torch.autograd.grad(slope.square().sum() + y.sum(), leaves)

    assert_same(penalized(ft.jit(f)), penalized(f))


def test_a_result_that_saves_nothing_can_be_differentiated_twice(backend):
    x = torch.ones(3, requires_grad=True)
    total, curve = ft.jit(lambda x: (-x.sum(), x.sin()))(x.clone())
    (total + curve.sum()).backward()
    assert_same(torch.autograd.grad(total, x, create_graph=True)[0], -torch.ones(3))
    with pytest.raises(RuntimeError, match="second time"):
        curve.sum().backward()


@pytest.mark.parametrize("subscript", [..., (slice(None), slice(None))])
def test_a_subscript_that_takes_everything_is_not_the_argument_itself(subscript):
    x = torch.ones(2, 2, requires_grad=True)
    y = ft.jit(lambda x: x[subscript])(x)
    assert y is not x and not y.is_leaf and y.data_ptr() == x.data_ptr()


def test_an_expanded_result_repeats_its_elements(backend):
    y = ft.jit(lambda x: x.exp()[:, None].expand(2, 3))(torch.zeros(2))
    y[0, 0] = 5
    assert y.tolist() == [[5, 5, 5], [1, 1, 1]]


def test_the_gradient_of_an_expanded_result_includes_that_of_a_view_of_it(backend):
    def f(x):
        spread = x[:, None].expand(2, 3)
        turned = spread.t()
        return turned.sin().sum(), turned, spread

    def gradient(f):
        total, _, spread = f(torch.tensor([1.0, 2.0], requires_grad=True))
        return torch.autograd.grad(total, spread)

    assert_same(gradient(ft.jit(f)), gradient(f))


@pytest.mark.parametrize(
    ("parent", "child"),
    [
        (lambda x: (x + 1).mul_(x)[1:], lambda v: v.t()),
        (lambda x: x.expand(2, 3, 3), lambda v: v.diagonal(0, 0, 1)),
        (lambda x: x.expand(2, 3, 3), lambda v: v.unfold(0, 1, 2)),
    ],
    ids=["of a written tensor", "a diagonal of repeats", "windows on repeats"],
)
def test_a_returned_view_descends_from_the_returned_view_that_it_was_taken_of(parent, child):
    def f(x):
        view = parent(x)
        return child(view), view

    def gradient(f):
        inner, outer = f(torch.arange(9.0).view(3, 3).requires_grad_())
        return torch.autograd.grad(inner.sin().sum(), outer)

    assert_same(gradient(ft.jit(f)), gradient(f))


def test_a_branch_that_is_not_taken_leaves_no_tensor_behind():
    log, module, x = [], torch.nn.Module(), torch.ones(2)
    module.register_buffer("last", torch.zeros(2))

    def store(y):
        module.last = y * 2
        return y

    with pytest.raises(ft.errors.UnsupportedError, match="traced once"):
        ft.cond(x[0] < 0, lambda y: log.append(y) or y, torch.neg, x)
    with pytest.raises(ft.errors.FunctraceError):
        ft.cond(x[0] < 0, store, torch.neg, x)
        module.last + 1


def test_a_new_attribute_that_a_branch_assigns_on_every_run_is_no_cache():
    class Cell:
        last = None

    cell, x = Cell(), torch.ones(2)

    def store(y):
        cell.last = y * 2
        return y * (cell.last is not None)

    ft.cond(x[0] < 0, store, torch.neg, x)
    assert cell.last is None
    with pytest.raises(ft.errors.FunctraceError):
        ft.cond(x[0] > 0, store, torch.neg, x)
        cell.last + 1


def test_a_store_to_an_object_behind_a_staticmethod_is_seen():
    class Cell:
        pass

    class Holder:
        cell = staticmethod(Cell())

    def store(y):
        next(iter([Holder])).cell.last = y * 2
        return y

    with pytest.raises(ft.errors.UnsupportedError, match="traced once"):
        ft.cond(torch.tensor(False), store, torch.neg, torch.ones(2))


def test_a_generator_that_has_not_started_is_not_drawn_from():
    def twos():
        yield 2

    spare = twos()

    def step(carry, _):
        return carry * next(twos()) * (spare is not None), None

    assert ft.scan(step, torch.ones(()), length=3)[0] == 8


def test_a_captured_tensor_is_logged_on_every_call():
    log, weight = [], torch.ones(2)
    f = ft.jit(lambda x: log.append(weight) or x * weight)
    for _ in range(3):
        f(torch.ones(2))
    assert len(log) == 3 and all(x is weight for x in log)


def test_a_short_tile_of_halves_on_the_stack_is_aligned(backend):
    def f(rows, a, b, c):
        return (rows + rows).sum(1) + -(a + b + c)

    rows, *columns = (torch.randint(9, shape).half() for shape in [(1650, 5), *[(1650,)] * 3])
    assert_matches_eager(f, rows, *columns, grad=False)


def test_a_view_that_was_written_descends_from_its_base():
    def f(x):
        base = x * 2
        view = base.t().relu_()
        return base, view, view.t(), view.sin()

    def gradients(f):
        x = torch.tensor([[1.0, -2, 3], [4, 5, -6]], requires_grad=True)
        results = f(x)
        return torch.autograd.grad(sum(y.sum() * 10**i for i, y in enumerate(results)), (x, *results))

    assert_same(gradients(ft.jit(f)), gradients(f))


@pytest.mark.parametrize("index", [0, slice(None)])
def test_a_list_that_held_what_is_assigned_is_swapped_for_one_that_does_not(index):
    items, value = [2], 2 if index == 0 else [2]

    @ft.jit
    def f(x):
        items[index] = value
        return x + 1

    f(torch.ones(2))
    items = [3]
    f(torch.ones(2))
    assert items == [2]


def test_a_counter_that_starts_on_the_class_and_is_read_by_another_name():
    class Counter:
        count = 0

    first = second = Counter()

    def read():
        return second.count

    @ft.jit
    def f(x):
        owner = first
        owner.count += 1
        return x * read()

    assert [f(torch.ones(())).item() for _ in range(3)] == [1, 2, 3]


def test_a_pass_that_ends_at_a_result_needs_nothing_that_was_saved():
    x, y = torch.ones(2, requires_grad=True) * 1, torch.ones(2, requires_grad=True)
    total = ft.jit(lambda x, y: (x * y).sum())(x, y)
    x.add_(total)
    x.sum().backward(inputs=[total])
    assert total.grad == 2


def test_a_branch_that_fills_a_cache_and_returns_its_operand():
    rate = functools.singledispatch(lambda _: 2)
    f = ft.jit(lambda x: ft.cond(x[0] > 0, lambda y: y if rate(1) else -y, torch.neg, x))
    assert_same(f(torch.ones(2)), torch.ones(2))


def test_the_gradient_through_an_empty_view_can_be_differentiated():
    x = torch.ones(3, requires_grad=True)
    (gradient,) = torch.autograd.grad(ft.jit(lambda x: x[1:1])(x).sin().sum(), x, create_graph=True)
    assert_same(torch.autograd.grad(gradient.sum(), x)[0], torch.zeros(3))


def test_a_budget_does_not_outlast_its_call():
    def log(x):
        a = x + 5
        solve = lambda g, y: y / g(torch.ones_like(y))
        return ft.custom_root(lambda z: z.exp() - a, a, lambda _, guess: guess.log(), solve).square()

    x = torch.rand(7, 5) + 1
    programs = [ft.make_ir(f)(x) for f in (ft.remat(log, budget=1), log)]
    assert [any(e.origin.regions for e in program.equations) for program in programs] == [True, False]
