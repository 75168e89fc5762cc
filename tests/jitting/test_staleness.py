"""Python state that changes between the calls of a jitted function, or that the function itself changes."""

import collections
import dataclasses
import linecache
import random
import sys
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import functrace as ft
from tests.support.eager import assert_same

X = torch.arange(1.0, 4.0)
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def _no_kernels(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")


@pytest.mark.parametrize("static", [(), 1])
def test_numbers_that_are_equal_but_not_the_same(static):
    g = lambda x, k: (x.long() * k, 1 / (x * k), torch.full((1,), k))
    f = ft.jit(g, static_argnums=static)
    for k in (1, 1.0, True, 0.0, -0.0, 0, False, 0.0, 1):
        assert_same(f(X, k), g(X, k))


def test_captured_numbers_that_are_equal_but_not_the_same():
    g = lambda x: (x.long() * k, 1 / (x * k))
    f = ft.jit(g)
    for k in (1, 1.0, True, 0.0, -0.0):  # noqa: B007
        assert_same(f(X), g(X))


def test_static_values_that_are_equal_but_not_the_same():
    g = lambda x, ks: x.long() * (ks.start if isinstance(ks, range | slice) else min(ks))
    f = ft.jit(g)
    for ks in (frozenset({1}), frozenset({1.0}), range(0), range(2, 2), slice(1, 2), slice(1.0, 2)):
        assert_same(f(X, ks), g(X, ks))


def test_sibling_closures_share_code_and_nothing_else():
    def scaling(k, w):
        return lambda x: (x * k * w).sum()

    apply = ft.jit(lambda f, x: f(x))
    for k, w in ((2, X), (3, X), (2, -X), (2.0, X.double())):
        expected = (X * k * w).sum()
        assert_same([ft.jit(scaling(k, w))(X), apply(scaling(k, w), X)], [expected] * 2)
        assert_same(ft.grad(scaling(k, w))(X), (k * w).float())


def test_a_tensor_that_is_asked_only_for_its_shape():
    like = torch.ones(2)
    f = ft.jit(lambda x: x * len(like))
    f(X), f(X)
    like.resize_(5)
    assert_same(f(X), X * 5)


def test_a_captured_array_that_is_written():
    table = np.ones(3, np.float32)
    f = ft.jit(lambda x: x * torch.tensor(table))
    f(X), f(X)
    table[1] = 5
    assert_same(f(X), X * torch.tensor(table))


def test_inherited_slots_and_a_class_attribute_that_hides_another():
    class Base:
        __slots__ = ("rate",)
        power = 1

    class Settings(Base):
        __slots__ = ()

    settings = Settings()
    g = lambda x: (x * settings.rate) ** settings.power
    f = ft.jit(g)
    for owner, name, value in ((settings, "rate", 2), (settings, "rate", 3), (Settings, "power", 2)):
        setattr(owner, name, value)
        assert_same(f(X), g(X))


def test_a_module_that_is_imported_inside_the_function(monkeypatch):
    module = types.ModuleType("my_settings")
    monkeypatch.setitem(sys.modules, "my_settings", module)

    @ft.jit
    def f(x):
        from my_settings import RATE

        return x * RATE

    for module.RATE in (2, 3):
        assert_same(f(X), X * module.RATE)


def test_settings_that_are_read_all_at_once():
    settings = types.SimpleNamespace(min=1.5)
    f = ft.jit(lambda x: x.clamp(**vars(settings)))
    for settings.min in (1.5, 2.5):
        assert_same(f(X), X.clamp(settings.min))


def test_a_thread_s_own_attribute():
    local = threading.local()
    f = ft.jit(lambda x: x * local.rate)
    for local.rate in (1, 2):
        assert_same(f(X), X * local.rate)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda x: ft.vjp(f, x)[0]])
def test_an_absolute_place_in_an_argument_s_storage(wrap):
    whole, f = torch.arange(9.0), ft.jit(wrap(lambda x: x.as_strided((2,), (1,), 2) * 1))
    assert_same([f(whole[:6]), f(whole[1:7])], [whole[2:4]] * 2)


class Notebook:
    """Runs each cell as a file of its own in one namespace, as IPython does."""

    def __init__(self):
        self.names, self.cells = {"ft": ft, "torch": torch, "__name__": "__main__"}, 0

    def run(self, cell):
        self.cells += 1
        file = f"<cell-{self.cells}>"
        linecache.cache[file] = len(cell), None, cell.splitlines(True), file
        exec(compile(cell, file, "exec"), self.names)


def test_redefining_things_in_a_notebook():
    book = Notebook()
    book.run("RATE = 2\nclass Layer:\n def __call__(self, x): return x\nlayer = Layer()")
    book.run("def helper(x, k=1): return abs(x) * k * RATE")
    book.run("def loss(x): return layer(helper(x)).sum()")
    book.run("step = ft.jit(ft.grad(lambda x: loss(x)))")
    for cell, slope in (
        ("", 2),
        ("RATE = 3", 3),
        ("def helper(x, k=2): return abs(x) * k * RATE", 6),
        ("def abs(x): return -x", -6),
        ("def loss(x): return -layer(helper(x)).sum()", 6),
        ("Layer.__call__ = lambda self, x: x * 10", 60),
        ("helper.__defaults__ = (1,)", 30),
        ("helper.__code__ = (lambda x, k: x * k).__code__  # as %autoreload does", -10),
        ("step = ft.jit(ft.grad(lambda x: 2 * loss(x)))", -20),
    ):
        book.run(cell)
        for _ in range(2):
            assert_same(book.names["step"](X), torch.full((3,), float(slope)))


@pytest.mark.counts_traces
def test_a_global_named_like_an_attribute_or_a_key_costs_no_trace():
    book = Notebook()
    book.run("log = []\n@ft.jit\ndef step(batch):\n log.append(1)\n return batch['x'].mean()")
    book.run("for i in range(3):\n x = torch.ones(2) * i\n mean = step({'x': x})")
    assert (book.names["log"], book.names["mean"]) == ([1], 2)


class Normalizer(nn.Module):
    """Initialised from the first batch that it sees."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(()))
        self.is_ready = False

    def forward(self, x):
        if not self.is_ready:
            self.shift.copy_(x.mean())
            self.is_ready = True
        return x - self.shift


class Stretcher:
    """A longer input changes what shorter ones get."""

    longest = 2

    def __call__(self, x):
        if len(x) > self.longest:
            self.longest = len(x)
        return x / self.longest


def bias_correction():
    state = {"beta": 0.5, "t": 0}

    def f(x):
        state["t"] += 1
        return x / (1 - state["beta"] ** state["t"])

    return f


def warm_up():
    steps = 0

    def f(x):
        nonlocal steps
        steps += 1
        return x * min(steps, 4)

    return f


def schedule():
    rates = collections.deque(range(10))
    return lambda x: x * rates.popleft()


def seeded(seed, draw):
    seed(0)
    return lambda x: x * draw()


STATEFUL = {
    "a flag for the first call": Normalizer,
    "state that another shape changes": Stretcher,
    "a count in a dict": bias_correction,
    "a count in a closure": warm_up,
    "a queue": schedule,
    "an iterator": lambda: (lambda rates: lambda x: x * next(rates))(iter(range(10))),
    "Python's numbers": lambda: seeded(random.seed, lambda: random.uniform(0, 1)),
    "Python's numbers by a bound method": lambda: seeded(random.seed, random.random),
    "NumPy's numbers": lambda: seeded(np.random.seed, lambda: np.random.rand()),
    "a NumPy generator": lambda: (lambda rng: lambda x: x * rng.random())(np.random.default_rng(0)),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_a_function_that_changes_state_that_it_computes_with(name):
    inputs = [X[:2], X[:2] * 3, X, X[:2], X * 2, X[:2]]
    expected = list(map(STATEFUL[name](), inputs))
    assert_same(list(map(ft.jit(STATEFUL[name]()), inputs)), expected)


@pytest.mark.counts_traces
def test_counters_and_logs_cost_no_trace():
    count, log, totals, stats = 0, [], [0], {"calls": 0, "rate": 2}
    owner = types.SimpleNamespace(runs=0)

    @ft.jit
    def f(x):
        nonlocal count
        count += 1
        log.append(x.shape)
        totals[0] += 1
        stats["calls"] += 1
        owner.runs = owner.runs + 1
        owner.last = len(x)
        return x * stats["rate"]

    for x in [X, X[:2]] * 10:
        assert_same(f(x), x * 2)
    assert count == len(log) == totals[0] == stats["calls"] == owner.runs == 2


@dataclasses.dataclass(slots=True)
class State:
    total: torch.Tensor


def edits_its_arguments(batch, cache, state):
    labels = batch.pop("labels")
    batch["doubled"] = batch["x"] * 2
    cache[-1:] = [cache[-1] + 1, labels * 3]
    state.total = state.total + labels
    return labels.sum()


@pytest.mark.parametrize("transform", [ft.jit, ft.remat])
def test_edits_to_the_containers_in_arguments_reach_the_caller(transform):
    f = transform(edits_its_arguments)
    for k in range(3):
        ours, theirs = (({"x": X + k, "labels": X - k}, [X, X * k], State(X)) for _ in range(2))
        assert_same(f(*ours), edits_its_arguments(*theirs))
        assert_same([*ours[:2], ours[2].total], [*theirs[:2], theirs[2].total])
        assert ours[1][0] is X


def rebinding(step):
    global RATE
    RATE = step
    return (X,)


CAUSES = {
    r"the value of `step`": (lambda x, step: x * step, lambda i: (X, i)),
    r"the shape of `batch\['ids'\]`": (lambda batch: batch["ids"] + 1, lambda i: ({"ids": torch.ones(i)},)),
    r"the value of `act`": (lambda act, x: act(x), lambda i: (lambda x: x.sin(), X)),
    r"the structure of its arguments": (lambda xs: sum(xs), lambda i: ([X] * i,)),
    r"the global `RATE`": (lambda x: x * RATE, rebinding),
    r"the value that it reads at test_staleness.py:\d+": (lambda x: x * x[0].item(), lambda i: (X + i,)),
    r"the item 't' of the closure variable `state`, which it assigns": (bias_correction(), lambda i: (X,)),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_repeated_retracing_warns_once_and_names_what_changes(cause):
    g, arguments = CAUSES[cause]
    f = ft.jit(g, dynamic=False)
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        with pytest.warns(RuntimeWarning, match=f"What changes is {cause}\\.") as caught:
            for i in range(1, 20):
                f(*arguments(i))
    assert [warning.filename for warning in caught] == [__file__]
