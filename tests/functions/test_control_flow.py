import functools

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.errors import ConcretizationError, StructureError, UnsupportedError
from functrace.runtime import executables
from functrace.testing import check_grads, check_vmap
from tests.support import loops
from tests.support.eager import assert_same, eager_vjp, float_leaves, seeded
from tests.support.programs import normal

h, xs = normal(3), normal(4, 3, seed=1)


def trees(t, h, xs):
    def step(carry, x):
        state = carry["h"] * x[0] + x[1]
        return {"n": carry["n"] + 1, "h": state.tanh()}, (state, None, {"count": carry["n"]})

    return t.scan(step, {"h": h, "n": torch.tensor(0)}, (xs, xs.flip(0)), reverse=True)


def swapped_carries(t, h, xs):
    return t.scan(lambda c, x: ((c[1], c[0] * x), (x, h, c[0])), (h, torch.ones_like(h)), xs)


def indexed(t, h, xs):
    return t.fori_loop(1, 4, lambda i, c: c.sin() * xs[i], h)


def filled(t, h, xs):
    def step(i, table):
        table[i] = table[i - 1] * h
        return table

    return t.fori_loop(1, 4, step, xs.clone())


def random_steps(t, h, xs):
    def step(c, x):
        noise = t.cond(x[0] > 0, lambda: torch.randn(3).double(), lambda: F.dropout(x))
        return F.dropout(c * x, 0.3) + noise * h, c

    return t.scan(step, h, xs), torch.rand(2)


def captured_writes(t, h, xs):
    total, steps = h.clone(), torch.zeros(2)

    def step(c, x):
        total.mul_(x)
        t.cond(x[0] > 0, lambda: steps[:1].add_(1), lambda: steps[1:].add_(1))
        return c + total, None

    return t.scan(step, h, xs)[0], total, steps


def branch_writes(t, h, xs):
    h, xs = h.clone(), xs.clone()
    return t.cond(h[0] > 0, lambda a: a.mul_(xs[0]).sum(), lambda a: xs.sin_().sum(), h), h, xs


def no_grad_inside(t, h, xs):
    def step(c, x):
        with torch.no_grad():
            scale = c * x
        return c * scale + x.detach(), None

    return t.scan(step, h, xs)[0]


def unused_infinite_slope(t, h, xs):
    return t.scan(lambda c, x: ((c[0] * x, c[1] + (x - x).sqrt()), None), (h, h), xs)[0][0]


def remat_inside(t, h, xs):
    block = (ft.remat if t is ft else lambda f: f)(lambda c, x: (F.dropout((c * x).exp().sin()), c))
    return t.scan(block, h, xs)


def reads_an_invariant(t, h, xs):
    return t.scan(lambda c, x: (c * x if h.sum() > 0 else c + x, None), h, xs)[0]


def complex_steps(t, h, xs):
    return t.scan(lambda z, x: ((z * x * 1j).sin(), z.abs()), h * (1 + 2j), xs)


PROGRAMS = [
    trees,
    swapped_carries,
    indexed,
    filled,
    random_steps,
    captured_writes,
    branch_writes,
    no_grad_inside,
    unused_infinite_slope,
    remat_inside,
    reads_an_invariant,
    complex_steps,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_values_and_gradients_are_those_of_python(program, backend):
    ours, reference = functools.partial(program, ft), functools.partial(program, loops)
    assert_same(seeded(ft.jit(ours), h, xs), seeded(reference, h, xs))
    if program is not filled:  # autograd refuses the loop's writes to what it has saved
        _, cotangents, expected = eager_vjp(reference, (h, xs))
        _, pullback = seeded(ft.vjp, lambda *args: float_leaves(ours(*args)), h, xs)
        assert_same(list(pullback(cotangents)), expected)


@pytest.mark.parametrize("program", [trees, swapped_carries, indexed, filled, captured_writes, branch_writes])
def test_second_derivatives_and_batches(program):
    def f(h, xs):
        return [x for x in float_leaves(program(ft, h, xs)) if x.dtype == h.dtype]

    check_grads(f, (h, xs))
    assert_same(ft.linearize(f, h, xs)[1](h, xs), ft.jvp(f, (h, xs), (h, xs))[1])
    for in_dims in [(0, None), (None, 0), (0, 0)]:
        args = [x if dim is None else torch.stack([x, -x]) for x, dim in zip((h, xs), in_dims, strict=True)]
        check_vmap(functools.partial(program, ft), args, in_dims)


def test_loops_work_outside_any_transform_and_under_backward():
    weight, running = h.clone().requires_grad_(), torch.zeros(3).double()

    def step(c, x):
        running.add_(x)
        return c + weight * x, None

    ft.scan(step, torch.zeros_like(h), xs)[0].sum().backward()
    assert_same((weight.grad, running), (xs.sum(0), xs.sum(0)))


def test_the_body_owns_its_carry_and_its_row():
    init, rows = h.clone(), xs.clone()
    assert_same(ft.scan(lambda c, x: (c.add_(x.mul_(2)), None), init, rows)[0], h + 2 * xs.sum(0))
    assert_same((init, rows), (h, xs))


def test_no_steps():
    last, ys = ft.scan(lambda c, x: (c * x, c.outer(x)), h, xs[:0])
    assert_same(last, h)
    assert ys.shape == (0, 3, 3) and last.data_ptr() != h.data_ptr()
    assert_same(ft.fori_loop(3, 1, lambda i, c: c * 2, h), h)


def test_python_numbers_take_the_dtype_that_they_meet():
    assert_same(ft.scan(lambda c, x: (c + x.sum(), 1), 0, xs), (xs.sum(), torch.ones(4).long()))
    assert_same(ft.fori_loop(0, 2, lambda i, c: (c[0] + c[1], h[0]), (0, 0.1))[0], h[0] + 0.1)
    assert_same(ft.cond(True, lambda: 0.1, h.sum), torch.tensor(0.1, dtype=h.dtype))
    assert_same(ft.cond(torch.tensor([0]), h.sum, lambda: 2), torch.tensor(2, dtype=h.dtype))
    decay = ft.jit(lambda rate: ft.fori_loop(0, 2, lambda i, c: c * rate, h))
    assert_same([decay(0.5), decay(0.1)], [h * 0.25, h * 0.01])


def test_other_numbers_in_a_body_compile_nothing_new():
    def f(a, b):
        def loss(h):
            return ft.fori_loop(0, 2, lambda i, c: ft.cond(i > 0, lambda: c * a, lambda: c * b), h).sum()

        return ft.grad(loss)(h)

    f(0.5, 0.5)
    before = executables.compiled.cache_info().misses
    assert_same(f(2.0, 3.0), torch.full_like(h, 6))
    assert executables.compiled.cache_info().misses == before


def collatz_steps(t, n):
    def step(state):
        n, count = state
        return t.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return t.while_loop(lambda state: state[0] != 1, step, (n, torch.tensor(0)))[1]


def test_each_example_stops_at_its_own_step(backend):
    starts = torch.tensor([1, 6, 27, 2])
    expected = loops.vmap(functools.partial(collatz_steps, loops))(starts)
    assert_same(ft.vmap(functools.partial(collatz_steps, ft))(starts), expected)
    assert_same(
        ft.vmap(ft.vmap(functools.partial(collatz_steps, ft)))(starts.view(2, 2)), expected.view(2, 2)
    )
    assert ft.vmap(functools.partial(collatz_steps, ft))(starts[:0]).shape == (0,)


def test_a_finished_example_fails_no_check(backend):
    def prefix_sum(start, end):
        return ft.fori_loop(start, end, lambda i, total: total + h[i], 0.0)

    sums = ft.vmap(prefix_sum)(torch.tensor([0, 2, 9]), torch.tensor([3, 3, 9]))
    assert_same(sums, torch.stack([h.sum(), h[2], h[0] * 0]))
    with pytest.raises(IndexError, match=r"test_control_flow.py"):
        ft.vmap(prefix_sum)(torch.tensor([0, 2]), torch.tensor([3, 4]))


def test_a_while_loop_draws_once_per_test_and_step():
    def walk(t, x):
        return t.while_loop(lambda c: torch.rand(()) < 0.8, lambda c: c * torch.rand(3), x), torch.rand(1)

    expected = seeded(walk, loops, h)
    (value, after), (tangent, _) = seeded(ft.jvp, functools.partial(walk, ft), (h,), (h,))
    assert_same([(value, after), tangent], [expected, expected[0]])
    (value, after), pushforward = seeded(ft.linearize, functools.partial(walk, ft), h)
    assert_same([(value, after), pushforward(h)[0]], [expected, expected[0]])


def grow(x):
    return ft.while_loop(lambda c: c["x"].abs().sum() < 9, lambda c: {"x": c["x"] * 2 + x.sin()}, {"x": x})[
        "x"
    ]


def test_a_while_loop_has_derivatives_in_both_modes():
    check_grads(grow, (h,))
    assert_same(ft.jacfwd(grow)(h) @ h, ft.jvp(grow, (h,), (h,))[1])
    assert_same(
        ft.vmap(lambda x: ft.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] * x), (0, 1.0))[1])(h),
        h * h,
    )


def test_a_while_loop_that_the_gradient_does_not_need_runs_once():
    gradient, aux = ft.grad(lambda x: ((x * grow(x).detach()).sum(), grow(x)), has_aux=True)(h)
    assert_same([gradient, aux], [grow(h), grow(h)])
    assert "sweep" not in str(ft.make_ir(ft.grad(lambda x: (x.sum(), grow(x)), has_aux=True))(h))


@pytest.mark.parametrize("values", [[4.0, 0.0, -1.0], [0.0, -2.0, -1.0], [1.0, 4.0, 9.0], []])
def test_the_untaken_branch_leaves_no_nan_in_a_gradient(values, backend):
    def f(t, x, scale):
        return t.cond(x > 0, lambda: (x.sqrt() * scale).log(), lambda: x * scale)

    x, scale = torch.tensor(values).double(), h[0].abs()
    batched = ft.vmap(f, (None, 0, None))
    expected = torch.where(x > 0, 0.5 / x, scale), torch.where(x > 0, 1 / scale, x)
    assert_same(ft.vmap(ft.grad(f, (1, 2)), (None, 0, None))(ft, x, scale), expected)
    gradients = ft.grad(lambda x, scale: batched(ft, x, scale).sum(), (0, 1))(x, scale)
    assert_same(gradients, (expected[0], expected[1].sum()))


@pytest.mark.parametrize("indices", [[0, 7, 2], [7, 8, 9]])
def test_the_untaken_branch_fails_no_check(indices, backend):
    def lookup(i):
        return ft.cond(i < 3, lambda: h[i] * (6 // (7 - i)), lambda: -1.0)

    expected = torch.stack([h[i] * (6 // (7 - i)) if i < 3 else h.new_tensor(-1) for i in indices])
    assert_same(ft.vmap(lookup)(torch.tensor(indices)), expected)
    with pytest.raises(IndexError):
        ft.vmap(lookup)(torch.tensor([*indices[1:], -4]))


def test_a_distribution_validates_only_in_the_branch_taken():
    def entropy(taken, scale):
        return ft.cond(taken, lambda: torch.distributions.Normal(0.0, scale, True).entropy(), lambda: scale)

    assert entropy(False, torch.tensor(-1.0)) == -1
    with pytest.raises(ValueError, match="outside its support"):
        entropy(True, torch.tensor(-1.0))


def test_a_module_updates_its_buffers_at_each_step():
    ours, theirs = (torch.nn.BatchNorm1d(3).double() for _ in range(2))
    for t, module in ((ft, ours), (loops, theirs)):
        t.scan(lambda c, x, module=module: (module(c * x).sin(), None), xs, xs)[0].sum().backward()
    assert_same((dict(ours.state_dict()), ours.weight.grad), (dict(theirs.state_dict()), theirs.weight.grad))


def test_jit_guards_a_value_read_from_a_loop():
    def f(t, h):
        total = indexed(t, h, xs)
        return total if total.sum() > 0 else total.exp()

    jitted = ft.jit(ft.grad(lambda h: f(ft, h).sum()))
    for x in (h, -h, h * 0.9):
        assert_same(jitted(x), torch.func.grad(lambda h: f(loops, h).sum())(x))


def test_a_batched_predicate_does_not_copy_shared_weights_per_example():
    def loss(weights, xs):
        return ft.vmap(lambda x: ft.cond(x[0] > 0, lambda: x @ weights, lambda: x.sin() @ weights))(xs).sum()

    assert "[4,3,7]" not in str(ft.make_ir(ft.grad(loss))(normal(3, 7), xs))


def scanning(step, init=h, rows=xs, **options):
    return lambda: ft.scan(step, init, rows, **options)


def keep(carry, x):
    return carry, x


BAD = [
    (
        scanning(lambda c, x: ({"h": x[:2]}, x), {"h": h}),
        r"carry\['h'\] is f64\[2\], but it must be f64\[3\].*start it",
    ),
    (scanning(lambda c, x: (c.float(), x)), r"carry is f32\[3\], but it must be f64\[3\]"),
    (scanning(lambda c, x: (c + x, x), 0.0), r"carry is f64\[3\], but it must be f64\[\]"),
    (scanning(lambda c, x: ((c, c), x), [h, h]), "carry does not have the structure.*start it"),
    (scanning(lambda c, x: ((c[0], "b"), x), (h, "a")), r"carry\[1\] is 'b', but it must be 'a'"),
    (scanning(lambda c, x: c), r"must return a pair \(carry, y\)"),
    (scanning(keep, rows=(xs, h)), r"xs\[0\] is f64\[4,3\]; xs\[1\] is f64\[3\].*same first dimension"),
    (scanning(keep, length=2), r"length is 2; xs is f64\[4,3\]"),
    (scanning(keep, rows=None), "neither a tensor in xs nor a length"),
    (scanning(keep, rows=None, length=-1), "length is -1"),
    (scanning(keep, rows=[h[0]]), r"cannot step through xs\[0\]"),
    (
        lambda: ft.while_loop(lambda c: True, lambda c: [c[0].sum()], [h]),
        r"carry\[0\] is f64\[\], but it must be f64\[3\]",
    ),
    (
        lambda: ft.while_loop(lambda c: c > 0, lambda c: c, h),
        r"cond_fn must be one truth value, but it is bool\[3\]",
    ),
    (lambda: ft.fori_loop(0, torch.tensor(2), lambda i, c: c.long(), h), r"carry is i64\[3\]"),
    (lambda: ft.fori_loop(0, 2.0, keep, h), "upper bound"),
    (
        lambda: ft.cond(True, lambda: {"y": h}, lambda: {"y": xs}),
        r"\['y'\] is f64\[4,3\], but it must be f64\[3\].*both branches",
    ),
    (lambda: ft.cond(True, lambda: (h, h), lambda: [h]), "does not have the structure.*both branches"),
    (lambda: ft.cond(h > 0, h.sin, h.cos), r"bool\[3\].*torch.where"),
]


@pytest.mark.parametrize(("call", "message"), BAD)
def test_bad_input_names_the_leaf_the_types_and_the_way_out(call, message):
    with pytest.raises(StructureError, match="(?s)" + message):
        call()


def test_values_that_change_each_step_cannot_be_read():
    count = torch.zeros(())
    for step in (
        lambda c, x: (c if x[0] > 0 else -c, None),
        lambda c, x: (c * torch.rand(()).item(), None),
        lambda c, x: (c * count.add_(1).item(), None),
    ):
        with pytest.raises(ConcretizationError, match=r"test_control_flow.py"):
            ft.scan(step, h, xs)
    assert count == 0


def test_writes_that_a_loop_cannot_follow_are_refused():
    rows = xs.clone()
    row = rows[0]
    for call in (
        lambda: ft.scan(lambda c, x: (c, rows.add_(x)), h, rows),
        lambda: ft.scan(lambda c, x: (c + row, rows.add_(x)), h, xs),
        lambda: ft.cond(True, lambda: row.add_(1).sum(), lambda: rows.add_(1).sum()),
        lambda: ft.while_loop(lambda c: row.add_(1).sum() < 0, lambda c: c, h),
    ):
        with pytest.raises(UnsupportedError, match="write"):
            call()
    assert_same(rows, xs)
