"""A partial write costs what it writes, and a call that raises has written nothing."""

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.backends.cpu.steps import NativePlan
from functrace.backends.driver import Driver
from functrace.compiler import nested_parts, writes
from functrace.compiler.plan import Call
from functrace.ir.sizes import value_of
from tests.support.eager import assert_same, fresh

ROWS, WIDTH = 300, 128


@pytest.fixture(autouse=True)
def _small_tensors_count_as_large(monkeypatch):
    monkeypatch.setattr(writes, "_MIN_UNDONE_ON_GPU", writes._MIN_UNDONE_ON_CPU)
    monkeypatch.setattr(nested_parts, "_MIN_FOR_TORCH", 256)


@pytest.fixture
def passes(monkeypatch):
    """Gives the steps that write `size` elements or more into new memory, for each plan that has been built."""
    built = []

    def recorded(method):
        def record(self, *args, **kwargs):
            result = method(self, *args, **kwargs)
            built.append(self.plan)
            return result

        return record

    monkeypatch.setattr(NativePlan, "__init__", recorded(NativePlan.__init__))
    monkeypatch.setattr(Driver, "build", recorded(Driver.build))

    def count(plan, size):
        steps = (x for x in plan.steps if not (isinstance(x, Call) and x.equation.primitive.aliases))
        made = (var for step in steps for var in step.writes if var not in plan.overwrites)
        return sum(value_of(var.type.numel) >= size for var in made)

    return lambda size: [count(plan, size) for plan in {id(plan): plan for plan in built}.values()]


def check(f, *args, backend, reference=None, **options):
    jitted, ours, theirs = ft.jit(f, backend=backend, **options), fresh(args), fresh(args)
    for _ in range(2):
        assert_same((jitted(*ours), ours), ((reference or f)(*theirs), theirs), rtol=1e-4, atol=1e-4)


def table(*shape):
    return torch.randn(*shape or (ROWS, WIDTH))


def of_each_kind(buffer, index, rows, steps):
    old = buffer[7].clone(), buffer[index[0]].clone()
    buffer[index] = rows
    buffer[7] = buffer[8]
    buffer[index[1]] += 1
    buffer.index_add_(0, index, rows)
    buffer[:, index[2]] = 0.5
    buffer[10:40:10, 5] *= 2
    buffer[index, index] = rows[:, 0]
    steps += old[0][0]
    return old, buffer.sum(0)


@pytest.mark.emulated
@pytest.mark.parametrize("view", [lambda x: x[:ROWS, :WIDTH].clone(), lambda x: x.t()[1::2, :WIDTH]])
def test_parts_of_an_argument_are_written_where_it_lies(view, backend, passes):
    buffer = view(table(2 * ROWS, 2 * ROWS))
    check(of_each_kind, buffer, torch.tensor([3, 90, 41]), table(3, WIDTH), torch.zeros(()), backend=backend)
    assert not any(passes(ROWS * WIDTH))


@pytest.mark.emulated
def test_a_captured_cache_is_written_and_then_read(backend, passes):
    def decode(cache, x, position):
        for keys, values in cache:
            keys.index_copy_(2, position, x.sin())
            values.index_copy_(2, position, x.cos())
            x = x + (x @ keys.mT).softmax(-1) @ values
        return x

    ours = table(2, 2, 1, 3, 100, 32)
    theirs = ours.clone()
    step = ft.jit(lambda x, position: decode(ours, x, position), backend=backend)
    for position in torch.tensor([[0], [1], [99]]):
        x = table(1, 3, 1, 32)
        assert_same((step(x, position), ours), (decode(theirs, x, position), theirs), rtol=1e-4, atol=1e-4)
    assert not any(passes(ours[0, 0].numel()))


@pytest.mark.emulated
def test_a_call_that_raises_takes_its_writes_back(backend):
    @ft.jit(backend=backend)
    def step(buffer, first, second, third, matrix):
        buffer[first] = 1.0
        buffer[2:4] *= 2
        factor = torch.linalg.cholesky(matrix + 0 * buffer[:2, :2])
        buffer.index_add_(0, second, buffer[first])
        return factor, buffer[third]

    buffer, good, bad = table(), torch.tensor([3, 3, 5]), torch.tensor([3, ROWS, 5])
    step(buffer, good, good, good, torch.eye(2))
    before, version = buffer.clone(), buffer._version
    for *indices, sign in (
        (bad, good, good, 1),
        (good, bad, good, 1),
        (good, good, bad, 1),
        (good, good, good, -1),
    ):
        with pytest.raises((IndexError, RuntimeError)):
            step(buffer, *indices, sign * torch.eye(2))
        assert torch.equal(buffer, before)
    assert buffer._version == version or backend == "cuda"  # whose checks fail after the call has ended


def test_ctrl_c_takes_the_writes_back(backend):
    interrupts = []

    @torch.library.custom_op(f"functrace_tests::interrupted_on_{backend}", mutates_args=())
    def interrupted(x: torch.Tensor) -> torch.Tensor:
        if interrupts:
            raise interrupts.pop()
        return x.clone()

    interrupted.register_fake(torch.empty_like)
    step, buffer = ft.jit(lambda x: interrupted(x[5].add_(1) + x[:, 0].sum()), backend=backend), table()
    step(buffer)
    before = buffer.clone()
    interrupts.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        step(buffer)
    assert torch.equal(buffer, before)


def test_an_old_value_that_is_still_needed_is_kept(backend):
    def f(x, y, z, i):
        old, made = x.clone(), y.exp()
        kept = made.clone()
        x[i], made[3], z[4] = 0, 1, 2
        y.copy_(old)
        return old * x, made, kept, z.clone()

    check(f, table(), table(), table(), torch.tensor(5), backend=backend)


@pytest.mark.emulated
def test_rows_of_a_temporary_are_written_one_after_the_other(backend, passes):
    def f(h):
        out, earlier = h.new_zeros(20, 4, WIDTH), []
        for t in range(20):
            earlier.append(out[t - 1].clone())
            out[t] = h = torch.tanh(h + earlier[-1])
        return out, sum(earlier)

    check(f, table(4, WIDTH), backend=backend)
    assert max(passes(20 * 4 * WIDTH)) == 1


class PythonLoops:
    @staticmethod
    def fori_loop(start, stop, step, carry):
        for i in range(start, stop):
            carry = step(torch.tensor(i), carry)
        return carry

    @staticmethod
    def cond(predicate, if_true, if_false):
        return (if_true if predicate else if_false)()


def rows_and_columns(loops, x, fixed, count):
    def step(i, carry):
        x, fixed, total = carry
        old = x[i].clone()
        x[i] = x[i - 1].tanh() + fixed[i]
        x[:, i] += 1
        x[0] = x[1]
        return x, fixed, total + old * x[2]

    return loops.fori_loop(1, count, step, (x.clone(), fixed, x[0]))


@pytest.mark.emulated
@pytest.mark.parametrize("is_while", [False, True])
def test_a_loop_writes_to_its_carry_in_place(is_while, backend, passes):
    count = torch.tensor(6) if is_while else 6
    f, reference = (lambda *xs, loops=loops: rows_and_columns(loops, *xs) for loops in (ft, PythonLoops))
    check(f, table(), table(), count, reference=reference, backend=backend)
    assert sorted(passes(ROWS * WIDTH))[:-1] == [0] * (len(passes(1)) - 1)


def test_so_do_the_loops_and_branches_inside_it(passes):
    def fill(loops, x):
        def cell(i, j):
            def write():
                x[i, j] = x[i - 1, j] + x[i, j - 1]

            loops.cond(x[i, j] > 0, write, lambda: None)

        x = x.clone()
        loops.fori_loop(1, 5, lambda i, _: loops.fori_loop(1, 4, lambda j, _: cell(i, j), None), None)
        return x

    check(lambda x: fill(ft, x), table(ROWS, ROWS), reference=lambda x: fill(PythonLoops, x), backend="cpu")
    assert sorted(passes(ROWS)) == [0, 0, 0, 0, 1]


def test_branches_that_differ_and_carries_that_trade_places(backend):
    def f(loops, x, y):
        def step(i, carry):
            a, b = carry
            b = loops.cond(i % 2 == 0, lambda: b.index_copy(0, i[None], a[:1]), lambda: b.flip(0))
            a = loops.cond(i > 1, lambda: a.index_add(0, i[None], a.sum(0)[None]), lambda: a)
            return b, a

        return loops.fori_loop(0, 5, step, (x, y)), x

    check(
        lambda *xs: f(ft, *xs), table(), table(), reference=lambda *xs: f(PythonLoops, *xs), backend=backend
    )


def recurrence(loops, x, decay):
    def step(t, carry):
        h, total = carry
        return torch.tanh(h * decay + x[:, t] * x[:, 0]), total + (h * h).mean()

    if loops:
        return loops.fori_loop(1, x.shape[1], step, (x[:, 0], x.new_zeros(())))[1]
    carry = x[:, 0], 0
    for t in range(1, x.shape[1]):
        carry = step(t, carry)
    return carry[1]


@pytest.mark.emulated
@pytest.mark.parametrize("loops", [None, ft])
def test_gradients_of_slices_accumulate_in_place(loops, backend, passes):
    x, reference = table(4, 12, WIDTH), torch.func.grad(lambda *xs: recurrence(None, *xs))
    check(ft.grad(lambda *xs: recurrence(loops, *xs)), x, table(WIDTH), reference=reference, backend=backend)
    assert sorted(passes(x.numel()))[:-1] == [0] * (len(passes(1)) - 1)
    assert max(passes(x.numel())) <= 3


def test_so_do_those_from_inner_loops_and_branches(passes):
    def f(loops, x):
        def cell(i, j, total):
            return total + loops.cond(x[i, j] > 0, lambda: x[i, j] * x[j, i], lambda: total.sin())

        def row(i, total):
            return loops.fori_loop(0, 3, lambda j, total: cell(i, j, total), total) * x[i, 0]

        return loops.fori_loop(0, 4, row, x.new_zeros(()))

    reference = torch.func.grad(lambda x: f(PythonLoops, x))
    check(ft.grad(lambda x: f(ft, x)), table(ROWS, ROWS), reference=reference, backend="cpu")
    assert sum(passes(ROWS)) == 1


def test_gradients_of_writes_and_of_shared_tables(backend):
    def f(x, tokens):
        out = x * 1
        for t in range(1, 4):
            out[t] = out[t - 1].clone().sin() * x[t, t]
            out[tokens[t]] = 2 * x[t]
        return (F.embedding(tokens, x) @ out.t()).tanh().sum()

    check(ft.grad(f), table() / 9, torch.tensor([5, 2, 5, 9]), reference=torch.func.grad(f), backend=backend)


def test_with_symbolic_sizes(backend, passes):
    def f(cache, rows, start, index):
        cache[1, :, start : start + rows.shape[1]] = rows
        cache[0].index_copy_(1, index, rows[:, :1])
        return cache[1].amax(1)

    jitted = ft.jit(f, backend=backend, dynamic=True)
    for length, count, start in (200, 3, 20), (230, 4, 50), (260, 5, 2):
        ours = table(2, 3, length, 64), table(3, count, 64), start, torch.tensor([start])
        theirs = fresh(ours)
        assert_same((jitted(*ours), ours), (f(*theirs), theirs))
    assert not any(passes(3 * 200 * 64))
