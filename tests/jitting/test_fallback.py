"""When traces stop paying, jit calls the plain function, and it compiles again once the calls settle."""

import collections
import concurrent.futures
import copy
import gc
import pickle
import random
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import functrace as ft
from functrace.backends import selection
from functrace.errors import UnsupportedError
from functrace.tracing.reads import Guard
from tests.support.eager import assert_same

X = torch.arange(1.0, 4.0)
pytestmark = [
    pytest.mark.counts_traces,
    pytest.mark.filterwarnings("ignore:jit (keeps tracing|runs the plain)"),
]


@pytest.fixture(autouse=True)
def _no_kernels(monkeypatch):
    """Naming a backend would turn the fallback off."""
    monkeypatch.setattr(selection, "_for_devices", lambda program: None)


class Watched:
    """`jit(f)`. Calling it says how the call went: "traced", "plain" or "cached". The first argument is a tensor."""

    def __init__(self, f, reference=None, **options):
        self.log = log = []
        self.reference, options = reference or f, {"dynamic": False} | options
        self.jitted = ft.jit(lambda x, *rest: log.append(type(x) is torch.Tensor) or f(x, *rest), **options)

    def __call__(self, *args):
        before = len(self.log)
        assert_same(self.jitted(*args), self.reference(*args))
        assert len(self.log) <= before + 1
        return "cached" if len(self.log) == before else "plain" if self.log[-1] else "traced"

    def count(self, calls):
        return collections.Counter(self(*args) for args in calls)


def sized(sizes):
    return ((torch.ones(size),) for size in sizes)


def fallen(f, **options):
    """`jit(f)`, which is plain for the next three calls of any kind. With an int alone, it does nothing."""
    jitted = ft.jit(
        lambda *args, **kwargs: None if type(args[0]) is int else f(*args, **kwargs), dynamic=False, **options
    )
    for number in range(8):
        jitted(number)
    return jitted


def state_set_outside():
    state = types.SimpleNamespace(rate=0)

    def arguments(step):
        state.rate = step
        return (X,)

    return Watched(lambda x: x * state.rate), arguments


def tensor_replaced_outside():
    state = types.SimpleNamespace(weight=X)

    def arguments(step):
        if state.weight[0] != step:
            state.weight = torch.full((3,), float(step))
        return (X,)

    return Watched(lambda x: x * state.weight), arguments


def state_set_inside():
    def counting():
        state = {"count": 0}

        def f(x, goes_on):
            if goes_on:
                state["count"] += 1
            return x * state["count"]

        return f

    seen = set()
    return Watched(counting(), counting()), lambda step: (
        X,
        torch.tensor(step not in seen and not seen.add(step)),
    )


def growing_state():
    def growing():
        state = types.SimpleNamespace(past=X)

        def f(x, grows):
            state.past = torch.cat([state.past if grows else state.past[3:], x])
            return state.past.sum()

        return f

    seen = set()
    return Watched(growing(), growing()), lambda step: (X, step not in seen and not seen.add(step))


# Each gives a function, and its arguments for a step. Calls are alike only if their steps are.
CAUSES = {
    "a shape": lambda: (Watched(torch.sin), lambda step: (torch.ones(step),)),
    "an int": lambda: (Watched(torch.mul), lambda step: (X, step)),
    "a value that is read": lambda: (Watched(lambda x: x * x[0].item()), lambda step: (X + step,)),
    "a shape from data": lambda: (Watched(lambda x: x[x > 0]), lambda step: (step - torch.arange(400.0),)),
    "state set outside": state_set_outside,
    "a tensor replaced outside": tensor_replaced_outside,
    "state set inside": state_set_inside,
    "state that grows": growing_state,
}


@pytest.mark.parametrize("cause", CAUSES)
def test_calls_that_are_always_new_are_plain_until_they_settle(cause):
    f, arguments = CAUSES[cause]()
    with pytest.warns(RuntimeWarning, match="What changes is .*The plain function runs") as caught:
        warnings.simplefilter("always")
        assert [f(*arguments(step)) for step in range(1, 201)] == ["traced"] * 8 + ["plain"] * 192
    assert [warning.filename for warning in caught] == [__file__]
    assert [f(*arguments(300)) for _ in range(12)][-4:] == ["cached"] * 4


def test_a_new_object_for_each_call_is_not_taken_for_an_old_one_at_its_address():
    f = Watched(lambda x, act: act(x))
    assert f.count((X, lambda x: x.sin()) for _ in range(100)) == {"traced": 8, "plain": 92}


def test_what_cannot_be_watched_is_traced_ever_more_rarely():
    ours, theirs = random.Random(0), random.Random(0)
    f = Watched(lambda x: x * ours.random(), lambda x: x * theirs.random())
    traced = [step for step in range(1000) if f(X) == "traced"]
    assert traced == [*range(8), 11, 27, 91, 347]


@pytest.mark.parametrize(("kinds", "rounds"), [(8, 1), (9, 5), (20, 5), (64, 5)])
def test_a_cycle_of_shapes_ends_up_compiled(kinds, rounds):
    f, sizes = Watched(torch.sin), range(1, kinds + 1)
    assert f.count(sized([*sizes] * rounds))["traced"] == kinds
    assert f.count(sized(sizes)) == {"cached": kinds}


def test_shapes_in_a_random_order_end_up_compiled_after_many_that_never_return():
    f, rng = Watched(torch.sin), random.Random(0)
    f.count(sized(range(100, 400)))
    assert f.count(sized(rng.choices(range(1, 13), k=400)))["traced"] == 12
    assert f.count(sized(range(1, 13))) == {"cached": 12}


def branchy(x):
    for flag in x[:4]:
        x = x + 2 if flag > 0 else x * 2
    return x


@pytest.mark.parametrize(("sizes", "branches"), [(1, 16), (4, 8)])
def test_a_cycle_of_branches_ends_up_compiled(sizes, branches):
    f = Watched(branchy)
    flags = [[float(number >> bit & 1) for bit in range(4)] for number in range(branches)]
    calls = [(torch.tensor(x + [0.0] * extra),) for x in flags for extra in range(sizes)]
    assert f.count(calls * 30)["traced"] == len(calls)
    assert f.count(calls) == {"cached": len(calls)}


@pytest.mark.parametrize(
    ("f", "calls"),
    [(torch.sin, list(sized(range(1, 71)))), (lambda x: x * x[0].item(), [(X + i,) for i in range(20)])],
    ids=["keys", "reads"],
)
def test_more_kinds_than_the_cache_holds_do_not_evict_each_other(f, calls):
    assert Watched(f).count(calls * 30)["traced"] <= 9


def test_short_runs_of_shapes_that_never_return_are_soon_left_alone():
    f = Watched(torch.sin)
    assert f.count(sized(size for size in range(1, 101) for _ in range(10)))["traced"] == 9


def test_traces_that_pay_never_reach_the_floor():
    f = Watched(torch.sin)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert f.count(sized(size for size in range(1, 21) for _ in range(70))) == {
            "traced": 20,
            "cached": 1380,
        }


def test_a_frequent_shape_is_compiled_among_new_ones_and_buys_them_no_traces():
    f = Watched(torch.sin)
    f.count(sized(range(2, 20)))
    mixed = [size for new in range(20, 420) for size in (1, new)]
    assert f.count(sized(mixed[:100]))["traced"] == 1
    assert f.count(sized(mixed[100:])) == {"cached": 350, "plain": 350}


def deep(x, depth):
    for _ in range(depth):
        x = x.sin()
    return x


@pytest.fixture
def replayed(monkeypatch):
    """The number of equations in each guard that is checked."""
    counts, holds = [], Guard.holds
    monkeypatch.setattr(Guard, "holds", lambda x, values: counts.append(len(x.equations)) or holds(x, values))
    return counts


def test_costly_guards_that_fail_are_seldom_tried(replayed):
    f = Watched(lambda x: deep(x * deep(x, 50)[0].item(), 200))
    f.count((X * step / 300,) for step in range(1, 70))
    replayed.clear()
    assert f.count((X * step / 300,) for step in range(70, 270)) == {"plain": 200}
    assert 0 < sum(replayed) < 200 * 250 / 50
    assert [f(X) for _ in range(50)][-1] == "cached"


def test_one_read_finds_the_right_trace_among_many(replayed):
    f, calls = Watched(lambda x: x * x[0].item()), [(X + i,) for i in range(8)]
    f.count(calls)
    replayed.clear()
    assert f.count(calls) == {"cached": 8}
    assert len(replayed) == 2 * 8


def test_a_trace_whose_guards_do_all_its_work_is_given_up():
    f = Watched(lambda x: y if (y := deep(x, 200)).sum() > 0 else -y)
    with pytest.warns(
        RuntimeWarning, match=r"most of its work to check the value that it reads at test_fall"
    ):
        counts = f.count([(X,)] * 100)
    assert counts["traced"] == 1 and counts["plain"] >= 97


@pytest.mark.parametrize("by", ["argument", "environment"])
def test_a_named_backend_never_falls_back(by, monkeypatch):
    if by == "environment":
        monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")
    f = Watched(torch.sin, **({"backend": "torch"} if by == "argument" else {}))
    with pytest.warns(RuntimeWarning, match="What changes is the shape of `x`. Trace"):
        assert f.count(sized(range(1, 30))) == {"traced": 29}


def test_nans_are_still_found():
    f = fallen(torch.log)
    with ft.debug.nans(), pytest.raises(FloatingPointError):
        f(-X)


def test_clear_caches_and_copies_start_afresh():
    f = Watched(torch.sin)
    f.count(sized(range(1, 12)))
    ft.clear_caches()
    assert f(X) == "traced"
    g = ft.jit(torch.sin, dynamic=False)
    for size in range(12):
        g(torch.ones(size))
    assert_same([h(X) for h in (pickle.loads(pickle.dumps(g)), copy.deepcopy(g))], [X.sin()] * 2)


def test_draws_and_writes_happen_once_whichever_way_a_call_goes():
    def f(x, total):
        total += 1
        return x * (torch.rand(()) * x[0]).long().item() + torch.rand(3)

    def history(g):
        torch.manual_seed(0)
        total = torch.zeros(())
        return [g(X * scale, total) for scale in [1000] * 40 + [0] * 20], total, torch.rand(())

    assert_same(history(ft.jit(f)), history(f))


def test_a_plain_call_gets_numpy_values_as_a_trace_does():
    def f(batch, rate, count):
        batch["x"].add_(1)
        batch["y"] = batch.pop("z").sin()
        return batch["x"] * rate, type(count)

    for g in (ft.jit(f), fallen(f)):
        batch = {"x": np.zeros(3, np.float32), "z": X.numpy()[::-1]}
        array = batch["x"]
        result, kind = g(batch, np.float64(2), np.int64(3))
        assert_same([result, batch["y"]], [torch.full((3,), 2.0), X.flip(0).sin()])
        assert kind is int and list(batch) == ["x", "y"] and batch["x"] is array and array.tolist() == [1] * 3


def test_a_plain_call_leaves_a_static_numpy_number_as_it_is():
    f = fallen(lambda x, n, m: (type(n), type(m)), static_argnums=1)
    assert f(X, np.int64(3), m=np.int64(3)) == (np.int64, int)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_plain_call_refuses_a_write_that_would_be_lost(mode):
    with mode(), pytest.raises(UnsupportedError, match="NumPy array"):
        fallen(lambda x: x.add_(1))(np.zeros(3)[::-1])


def test_a_backward_pass_does_not_see_later_writes_to_an_array():
    weight = torch.ones(3, requires_grad=True)
    f = ft.jit(lambda x, calls: (calls.add_(1), (x * weight[0]).sum())[1])
    for size in range(1, 12):
        array, calls = np.ones(size, np.float32), np.zeros(1)
        loss = f(array, calls)
        array[:] = 5
        assert torch.autograd.grad(loss, weight)[0][0] == size and calls == 1


def test_a_plain_call_does_not_take_what_is_donated():
    x = X.clone()
    assert_same([fallen(torch.sin, donate_argnums=0)(x), x], [X.sin(), X])


def test_transforms_apply_inside_and_around_a_plain_call():
    loss = lambda x: x.sin().sum()
    assert_same(fallen(ft.vmap(ft.grad(loss)))(X), X.cos())
    assert_same(ft.grad(fallen(loss))(X), X.cos())
    assert_same(ft.jit(fallen(ft.jit(loss)))(X), loss(X))


def test_a_jitted_module_trains_as_eager_does():
    theirs = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    ours = ft.jit(copy.deepcopy(theirs), dynamic=False)
    with pytest.warns(RuntimeWarning, match="The plain function runs"):
        for rows in [*range(2, 14), *[20] * 8]:
            x = torch.randn(rows, 3)
            for model in (ours, theirs):
                torch.manual_seed(rows)
                model(x).sin().sum().backward()
    assert_same(ours.state_dict(), theirs.state_dict())
    assert_same(ours[0].weight.grad, theirs[0].weight.grad, atol=1e-3, rtol=1e-3)


def test_plain_calls_keep_nothing_alive():
    state, references = types.SimpleNamespace(), []
    f = ft.jit(lambda x, model: model(x) * state.weight)
    for size in range(1, 80):
        model, x = nn.ReLU(), torch.ones(size)
        state.weight = torch.ones(())
        references += map(weakref.ref, (model, x, state.weight, f(x, model)))
    del model, x, state.weight
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_threads_may_fall_back_and_return_together():
    f = ft.jit(lambda x: x * x[0].item())

    def work(offset):
        for step in range(300):
            x = torch.ones(1 + step % 3) * (offset + step * (step < 150))
            assert torch.equal(f(x), x * x[0])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_calls_that_differ_only_in_size_have_settled():
    watched = Watched(lambda x, *_: x.sum(), dynamic=None)
    assert watched.count((X, str(k)) for k in range(12))["plain"] == 4
    assert watched.count(sized(range(2, 12)))["traced"] == 1
    assert watched.count(sized(range(12, 40))) == {"cached": 28}


def test_state_that_no_symbol_can_stand_for_reaches_the_floor():
    state = types.SimpleNamespace(count=0)
    watched, outcomes = Watched(lambda x: sum([x] * state.count, x), dynamic=None), []
    for state.count in range(24):
        outcomes.append(watched(X))
    assert outcomes.count("traced") <= 16
    assert outcomes[-4:] == ["plain"] * 4
