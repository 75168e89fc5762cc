"""Products, copies and loops that run inside the native call."""

import itertools

import pytest
import torch

import functrace as ft
from functrace.backends.cpu import matmul
from functrace.backends.driver import Driver
from tests.support.eager import assert_same


@pytest.fixture(autouse=True)
def _nothing_is_left_to_torch(monkeypatch):
    write_call = Driver.write_call

    def only_views(driver, call):
        assert call.equation.primitive.aliases, f"{call.equation} is not native"
        write_call(driver, call)

    monkeypatch.setattr(Driver, "write_call", only_views)
    monkeypatch.setattr(matmul, "_SMALL", 1 << 40)
    monkeypatch.setenv("FUNCTRACE_BACKEND", "cpu")
    ft.clear_caches()
    yield
    ft.clear_caches()


def layouts(*shape, dtype):
    """Small whole numbers, so that every order of summation gives the same result."""
    values = lambda *shape: torch.randint(-4, 5, shape).to(dtype)
    *stack, rows, columns = shape
    return values(*shape), values(*stack, columns, rows).mT, values(*stack, rows, 2 * columns + 1)[..., 1::2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 2, 1),
        (5, 7, 3),
        (2, 9, 4, 1),
        (7, 3, 19),
        (6, 16, 64),
        (33, 35, 97),
        (200, 300, 70),
        (101, 515, 601),
        (3, 13, 20, 40),
        (3, 130, 40, 260),
        (1, 1031, 1100),
        (2, 7, 8200, 67),
        (2, 3, 131, 70, 5),
    ],
    ids=str,
)
def test_products_of_any_size_and_layout(sizes, dtype):
    *stack, m, k, n = sizes
    for a, b in itertools.product(layouts(*stack, m, k, dtype=dtype), layouts(*stack, k, n, dtype=dtype)):
        assert torch.equal(ft.jit(torch.matmul)(a, b), a @ b)


@pytest.mark.parametrize("sizes", [(1, 200, 99), (99, 200, 3), (47, 700, 35), (1030, 9, 520)], ids=str)
def test_products_have_the_same_bits_on_any_number_of_threads(sizes, monkeypatch):
    m, k, n = sizes
    monkeypatch.setattr(matmul, "_WORK_PER_THREAD", 1)
    a, b, results = torch.randn(3, m, k), torch.randn(3, k, n), []
    for threads in (1, 2, 7, 48):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        ft.clear_caches()
        results.append(ft.jit(torch.bmm)(a, b))
    assert all(torch.equal(result, results[0]) for result in results)
    exact = a.double() @ b.double()
    assert ((results[0] - exact).abs() <= 1e-6 * (a.abs() @ b.abs())).all()


def test_padding_never_reaches_a_product():
    a, b = torch.ones(7, 5), torch.ones(5, 19)
    a[6, 0], b[1, 18] = torch.inf, torch.nan
    assert_same(ft.jit(torch.mm)(a, b), a @ b)
    a, b = torch.ones(3, 131), torch.ones(70, 131).T
    a[2, 127], b[126, 69] = torch.inf, torch.nan
    assert_same(ft.jit(torch.mm)(a, b), a @ b)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_joins_and_writes_to_slices(dtype):
    def f(x, y):
        z = x.clone()
        z[1::2, :, 3:] = y[:2, :, :67]
        return (
            torch.cat([x, y.transpose(0, 1).transpose(0, 1), torch.ones_like(x)], 2),
            torch.stack([x[0].t(), y[1].t()], 1),
            z,
        )

    x, y = torch.randint(0, 99, (2, 5, 300, 70)).to(dtype)
    assert_same(ft.jit(f)(x, y), f(x, y), rtol=0, atol=0)


@pytest.mark.parametrize("length", [1, 2, 7])
@pytest.mark.parametrize("reverse", [False, True])
def test_loops_in_loops_with_their_gradient(length, reverse):
    def python_scan(step, carry, xs, reverse=False):
        ys = [None] * len(xs)
        for i in reversed(range(len(xs))) if reverse else range(len(xs)):
            carry, ys[i] = step(carry, xs[i])
        return carry, torch.stack(ys)

    def loss(w, xs, scan):
        def outer(state, x):
            inner, ys = scan(lambda h, v: (torch.tanh(h @ w + v), h.sum()), state[0], x)
            return (inner + state[1], state[0]), ys

        (a, b), ys = scan(outer, (xs[0].t(), torch.zeros(5, 5)), xs, reverse=reverse)
        return (a * b).sum() + (ys * torch.arange(length)[:, None]).sum()

    w, xs = torch.randn(5, 5), torch.randn(length, 5, 5)
    expected = torch.func.grad(loss, (0, 1))(w, xs, python_scan)
    assert_same(ft.grad(loss, (0, 1))(w, xs, ft.scan), expected, rtol=1e-4, atol=1e-4)


def test_a_check_inside_a_loop_stops_it():
    def f(table, rows):
        return ft.scan(lambda total, row: (total + table[row], None), table[rows[0]], rows)[0]

    with pytest.raises(IndexError, match=r"\b9\b[\s\S]*in <lambda>"):
        ft.jit(f)(torch.ones(3, 4), torch.tensor([0, 1, 9, 2]))


def python_while(test, body, carry):
    while test(carry):
        carry = body(carry)
    return carry


def python_cond(predicate, if_true, if_false, *operands):
    return (if_true if predicate else if_false)(*operands)


def collatz(n, trail, while_loop=python_while, cond=python_cond):
    """Its loop takes 0 steps from 1, and an even or an odd number from others."""

    def step(carry):
        n, count, trail = carry
        n, trail = cond(n % 2 == 0, lambda n, x: (n // 2, x.T), lambda n, x: (3 * n + 1, x + n), n, trail)
        return n, count + 1, trail

    return while_loop(lambda carry: carry[0] > 1, step, (n, torch.zeros_like(n), trail.T))[1:]


def test_branches_in_a_while_loop_in_a_scan():
    def each(starts, trail):
        return ft.scan(lambda x, n: collatz(n, x, ft.while_loop, ft.cond)[::-1], trail, starts)

    starts, trail = torch.tensor([1, 2, 4, 27, 6]), torch.randint(9, (5, 5)).double()
    last, counts = ft.jit(each)(starts, trail)
    for start in starts:
        trail = collatz(start, trail)[1]
    assert counts.tolist() == [0, 1, 2, 111, 8] and torch.equal(last, trail)


def test_examples_stop_at_their_own_steps():
    starts, trail = torch.arange(1, 20), torch.randint(9, (2, 2)).float()
    counts, trails = ft.jit(ft.vmap(lambda n: collatz(n, trail, ft.while_loop, ft.cond)))(starts)
    assert_same(list(zip(counts, trails, strict=True)), [collatz(n, trail) for n in starts], rtol=0, atol=0)


def test_the_gradient_of_a_branch_at_symbolic_sizes():
    def loss(x, cond):
        return cond(x.sum() > 0, lambda x: x.sin().softmax(0) * x, lambda x: x * x.mean(), x).sum()

    gradient = ft.jit(ft.grad(lambda x: loss(x, ft.cond)), dynamic=True)
    for x in (torch.rand(40), -torch.rand(300), torch.rand(77)):
        assert_same(gradient(x), torch.func.grad(loss)(x, python_cond))


@pytest.mark.parametrize(("rows", "line"), [([7, 0, 0], "test"), ([0, 7, 0], "taken"), ([0, 0, 7], "other")])
def test_a_check_in_a_test_or_a_branch_has_its_own_line(rows, line):
    table = torch.ones(3)

    def f(rows):
        def test(total):
            return total < 3 * table[rows[0]]

        def taken():
            return table[rows[1]]

        def other():
            return table[rows[2]]

        return ft.while_loop(test, lambda total: total + ft.cond(total < 1, taken, other), table[0] * 0)

    with pytest.raises(IndexError, match=rf"\b7\b[\s\S]*in {line}"):
        ft.jit(f)(torch.tensor(rows))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.float64], ids=str)
def test_copies_of_runs_of_any_length(dtype):
    def f(x, long):
        pieces = [x[:, :, 3 : 3 + length] for length in (1, 2, 3, 5, 9, 33, 70)]
        filled = [torch.nn.functional.pad(x[:, 1:], (0, 0, 1, 0, 7, 30), value=value) for value in (0, 5)]
        return torch.cat(pieces, 2), torch.cat([x[1:], x[:1, :1].expand(3, 41, 80)]), filled, long[1:].flip(0)

    args = torch.randint(99, (90, 41, 80)).to(dtype), torch.randint(99, (4, 9000)).to(dtype)
    assert_same(ft.jit(f, backend="cpu")(*args), f(*args), rtol=0, atol=0)


@pytest.mark.parametrize("chance", [0.5, 1])
def test_the_positions_of_a_mask(chance):
    f = lambda mask: (mask.nonzero(), mask[1, :, 2].nonzero())
    mask = torch.rand(3, 37, 5) < chance
    assert_same(ft.jit(f, backend="cpu")(mask), f(mask))
