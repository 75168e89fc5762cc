"""A jitted function's last kernels write straight into the tensors that it changes."""

import contextlib
import copy
import itertools
import signal

import numpy as np
import optree
import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import functrace as ft
from tests.support import optimizers
from tests.support.eager import assert_same

SHAPES = [(37, 21), (21,), (1,), (3, 5, 2), (37, 21)]


@pytest.fixture(params=["cpu", "cuda"])
def kernels(request):
    """The name of a backend with kernels, whose device is the default."""
    if request.param == "cuda":
        request.getfixturevalue("emulated_gpu")
    return request.param


class Copies(TorchFunctionMode):
    """Counts torch's copies into the tensors of a tree."""

    def __init__(self, tree):
        super().__init__()
        self.count, self._targets = 0, set(map(id, optree.tree_leaves(tree)))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.Tensor.copy_ and id(args[0]) in self._targets
        return function(*args, **kwargs or {})


def check(f, make, backend, copies=0, **tolerances):
    """`make` gives the arguments. Checks two calls against eager, and how many writes torch has to copy."""
    jitted = ft.jit(f, backend=backend)
    ours, theirs = (torch.manual_seed(0) and make() for _ in range(2))
    for _ in range(2):
        with Copies(ours) as seen:
            result = jitted(*ours)
        assert_same((result, ours), (f(*theirs), theirs), **tolerances)
    assert seen.count == copies


@pytest.mark.parametrize("step", ["adamw", "foreach_adamw", "clipped_adamw", "lamb"])
def test_an_optimizer_stores_no_new_value_twice(step, kernels):
    step = getattr(optimizers, step)
    check(step, lambda: optimizers.state_for(SHAPES), kernels)
    large = optimizers.state_for([(1000, 1000)] * 4, lambda shape: ft.TensorType(shape, torch.float32))
    assert ft.explain(step, *large, backend=kernels).peak_bytes < 100_000


def loss(params, x, y):
    for weight, bias in zip(params[::2], params[1::2], strict=True):
        x = F.linear(x, weight, bias).tanh()
    return F.cross_entropy(x, y)


def train(params, _, means, squares, count, rate, x, y, loss=loss):
    value, grads = ft.value_and_grad(loss)(params, x, y)
    return value, optimizers.clipped_adamw(params, grads, means, squares, count, rate)


def training_state(width=9):
    return *optimizers.state_for([(width, width), (width,)] * 2), torch.rand(6, width), torch.arange(6)


def test_a_training_step_holds_its_gradients_and_nothing_more(kernels):
    check(train, training_state, kernels)
    state = training_state(width=1000)
    gradients = sum(p.nbytes for p in state[0])
    assert gradients <= ft.explain(train, *state, backend=kernels).peak_bytes < 1.05 * gradients


def test_a_step_with_a_budget_writes_in_place(kernels):
    check(lambda *state: train(*state, loss=ft.remat(loss, budget=1 << 20)), training_state, kernels)


def test_a_step_takes_its_budget_and_its_gradients(kernels):
    def peak(loss):
        state = optimizers.state_for([(256, 256), (256,)] * 8, lambda s: ft.TensorType(s, torch.float32))
        batch = ft.TensorType((8192, 256), torch.float32), ft.TensorType((8192,), torch.int64)
        return ft.explain(lambda *xs: train(*xs, loss=loss), *state, *batch, backend=kernels).peak_bytes

    budget, gradients = 30 << 20, 8 * 257 * 256 * 4
    assert peak(ft.remat(loss, budget=budget)) <= budget + gradients < peak(loss)


def test_running_out_of_memory_at_any_allocation_leaves_everything_as_it_was(emulated_gpu, monkeypatch):
    allocate, allowed = emulated_gpu.empty_strided, []

    def failing(*args):
        if not allowed:
            raise torch.OutOfMemoryError
        return allowed.pop() and allocate(*args)

    step, state = ft.jit(train), training_state()
    before, after = copy.deepcopy(state), copy.deepcopy(state)
    train(*after)
    monkeypatch.setattr(emulated_gpu, "empty_strided", failing)
    for count in itertools.count():
        allowed[:] = [True] * count
        with contextlib.suppress(torch.OutOfMemoryError):
            step(*state)
            break
        assert_same(state, before, rtol=0, atol=0)
    assert count > 5
    assert_same(state, after)


def test_a_failed_check_leaves_everything_as_it_was(kernels):
    step, state = ft.jit(train, backend=kernels), training_state()
    step(*state)
    before = copy.deepcopy(state[:-1])
    with pytest.raises(IndexError):
        step(*state[:-1], state[-1] + 100)
    assert_same(state[:-1], before, rtol=0, atol=0)


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def decaying(x, rate):
    x.mul_(rate[0, 0])
    rate.mul_(0.5)


def long_chain(x, y):
    for _ in range(130):
        x.mul_(0.5).add_(y)
    y.add_(x)


def shares_a_value_in_two_orders(x, y):
    z = y.exp()
    x.add_(z + z.t())


WRITES = {
    "swap": swap,
    "a value that is broadcast, then changed": decaying,
    "a long chain": long_chain,
    "a value in two orders": shares_a_value_in_two_orders,
    "its own transpose": lambda x, y: x.copy_(x + x.t()),
    "its own reverse": lambda x, y: x.add_(x.flip(0)),
    "each from the other": lambda x, y: (x.add_(y.t()), y.add_(x.t())),
    "through views": lambda x, y: (x.t().mul_(y), y[None].neg_()),
    "a slice": lambda x, y: x[1:-1].add_(y[2:]),
    "constants": lambda x, y: (x.zero_(), y.fill_(3.5)),
    "positions": lambda x, y: x.add_(torch.arange(len(x))),
    "a value that is read again": lambda x, y: (x.add_(y) @ y, x.sum(), x * 2, x[0]),
    "a product that is also returned": lambda x, y: [(z := (x @ y).t()), y.add_(z)],
    "a sum of many products": lambda x, y: x.sub_(sum(y @ (y + i) for i in range(5))),
    "a row of a large temporary": lambda x, y: x.copy_((y.repeat(40, 1) @ y)[: len(x)]),
    "a normalization": lambda x, y: x.div_(x.sum(1, keepdim=True)),
}


@pytest.mark.parametrize("name", WRITES)
def test_no_write_is_seen_by_a_read_that_came_before_it(name, kernels):
    check(WRITES[name], lambda: (torch.rand(19, 19), torch.rand(19, 19)), kernels)


@pytest.mark.parametrize(
    "view",
    [lambda x: x[::2, 1::3], torch.t, lambda x: x.view(-1)[1:], lambda x: x[:, :-1], lambda x: x[0, 0]],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_strided_target_is_written_in_place_and_nothing_around_it(view, dtype, kernels):
    whole = torch.randint(9, (38, 39), dtype=dtype)
    expected, target = whole.clone(), view(whole)
    with Copies(target) as seen:
        ft.jit(lambda x: x.mul_(2).add_(1), backend=kernels)(target)
    view(expected).mul_(2).add_(1)
    assert torch.equal(whole, expected) and not seen.count


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_only_what_overlaps_or_has_no_kernel_is_copied(kernels):
    def step(a, b, alone, z):
        a.add_(1)
        alone.add_(b)
        z.mul_(1j)

    def make():
        shared = torch.rand(30)
        return shared[:20], shared[10:], torch.rand(20), torch.rand(3).to(torch.complex32)

    check(step, make, kernels, copies=2)


def test_views_of_one_flat_buffer_are_written_in_place(kernels):
    def make():
        return *(list(torch.rand(151).split([33, 65, 53])) for _ in range(4)), torch.ones(()), 0.1

    check(optimizers.adamw, make, kernels)


def test_a_later_call_notices_that_its_arguments_overlap(kernels):
    def f(x, y):
        x.add_(1)
        return y * 2

    jitted = ft.jit(f, backend=kernels)
    for start in (20, 20, 20, 10, 20, 0):
        ours, theirs = torch.zeros(40), torch.zeros(40)
        result = jitted(ours[:20], ours[start : start + 20])
        assert_same((result, ours), (f(theirs[:20], theirs[start : start + 20]), theirs))


def test_a_later_call_notices_that_its_longer_arguments_overlap(kernels):
    def f(x, y):
        x.add_(1)
        return y * 2

    jitted, ours, theirs = ft.jit(f, backend=kernels, dynamic=True), torch.zeros(90), torch.zeros(90)
    for size in (20, 24, 30, 50, 22):
        result = jitted(ours[:size], ours[32 : 32 + size])
        assert_same((result, ours), (f(theirs[:size], theirs[32 : 32 + size]), theirs))


def test_an_optimizer_with_symbolic_sizes(kernels):
    step = ft.jit(optimizers.clipped_adamw, backend=kernels, dynamic=True)
    for size in (40, 52, 1500):
        ours, theirs = (
            torch.manual_seed(0) and optimizers.state_for([(size, 3), (size,), (7,)]) for _ in range(2)
        )
        assert_same((step(*ours), ours), (optimizers.clipped_adamw(*theirs), theirs))


def test_a_later_call_refuses_what_the_first_would(kernels):
    step, x = ft.jit(lambda x: x.add_(1), backend=kernels), torch.zeros(3)
    for _ in range(3):
        assert step(x) is x
    with torch.inference_mode():
        frozen = torch.zeros(3)
    with pytest.raises(RuntimeError, match="inference tensor"):
        step(frozen)
    assert x.tolist() == [3.0] * 3 and x._version == 3 and not frozen.any()


def test_a_later_call_refuses_an_array_that_is_read_only():
    step, array = ft.jit(lambda x: x.add_(1), backend="cpu"), np.zeros(3)
    for _ in range(3):
        step(array)
    array.flags.writeable = False
    with pytest.raises(ft.errors.UnsupportedError, match="read-only"):
        step(array)
    assert array.tolist() == [3.0] * 3


def test_parameters_are_written_in_place_under_no_grad_and_autograd_notices(kernels):
    weight = torch.nn.Parameter(torch.ones(5))

    @ft.jit(backend=kernels)
    def step(x):
        gradient = ft.grad(lambda w: (w * w * x).sum())(weight)
        with torch.no_grad():
            weight.sub_(gradient)

    stale = (weight * weight).sum()
    with Copies(weight) as seen:
        step(torch.full((5,), 0.25))
    assert not seen.count and weight.tolist() == [0.5] * 5 and weight.is_leaf
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_write_that_autograd_follows_gets_its_history(kernels):
    x, total = torch.ones(5, requires_grad=True), torch.zeros(5)
    ft.jit(lambda total, x: total.add_(3 * x), backend=kernels)(total, x)
    assert torch.autograd.grad(total.sum(), x)[0].tolist() == [3.0] * 5


def test_a_step_that_fails_after_the_write_in_the_code_leaves_it_undone(kernels):
    @ft.jit(backend=kernels)
    def step(x, matrix):
        x.add_(1)
        return torch.linalg.cholesky(matrix)

    x = torch.zeros(5)
    step(x, torch.eye(2))
    with pytest.raises(torch.linalg.LinAlgError):
        step(x, -torch.eye(2))
    assert x.tolist() == [1.0] * 5 and x._version == 1


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_ctrl_c_after_the_first_write_waits_for_the_copies(kernels, monkeypatch):
    step = ft.jit(lambda x, z: (x.add_(1), z.add_(1)), backend=kernels)
    state = torch.zeros(3), torch.zeros(3, dtype=torch.complex32)
    monkeypatch.setattr(
        torch.autograd.graph, "increment_version", lambda _: signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        step(*state)
    assert [x.tolist() for x in state] == [[1] * 3] * 2


def test_looking_for_nans_still_writes_once():
    x = torch.zeros(3)
    with ft.debug.nans():
        ft.jit(lambda x: x.add_(1), backend="cpu")(x)
    assert x.tolist() == [1.0] * 3


def test_a_loop_over_parameters_takes_each_number_once():
    def inputs(count):
        state = optimizers.state_for([(3,)] * count)
        return len(ft.explain(optimizers.adamw, *state, backend="torch").program.inputs)

    assert inputs(10) - inputs(1) == 9 * 4
