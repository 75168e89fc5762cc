"""Python state that the function itself changes."""

import collections
import functools
import itertools
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import functrace as ft
from tests.support.eager import assert_same, seeded
from tests.support.traces import counting_traces

X = torch.arange(1.0, 4.0)
pytestmark = pytest.mark.filterwarnings("ignore:jit keeps tracing")


def bias_correction():
    state = {"t": 0}

    def f(x):
        new = {}
        state["t"] += 1
        new["w"] = x / (1 - 0.9 ** state["t"])
        return new["w"]

    return f


def counter_read_through_an_alias():
    state = types.SimpleNamespace(n=0)
    aliases = [state]

    def f(x):
        state.n += 1
        return x * sum(alias.n for alias in aliases)

    return f


def length_of_a_log():
    log = []
    return lambda x: log.append(1) or x * len(log)


def counter_in_a_helper():
    counts = collections.Counter()
    bump = lambda key: counts.update([key])
    return lambda x: bump("a") or x * counts["a"]


def total_of_tensors():
    totals = {"a": 0}

    def f(x):
        totals["a"] += x.sum()
        return x * totals["a"]

    return f


def drawing_from(make):
    def build():
        items = make()
        return lambda x: x * next(items)

    return build


def sobol():
    engine = torch.quasirandom.SobolEngine(3, scramble=True, seed=0)
    return lambda x: x * engine.draw()[0]


def on_another_thread():
    counter = itertools.count(1)

    def f(x):
        with ThreadPoolExecutor(1) as pool:
            return x * pool.submit(lambda: next(counter)).result()

    return f


STATEFUL = [
    *(bias_correction, counter_read_through_an_alias, length_of_a_log, counter_in_a_helper, total_of_tensors),
    *(sobol, on_another_thread),
    drawing_from(lambda: itertools.cycle([1, 2, 3])),
    drawing_from(lambda: map(float, range(10))),
    drawing_from(lambda: (k * k for k in range(10))),
    drawing_from(lambda: iter({1: 0, 2: 0, 3: 0, 4: 0, 5: 0})),
]


@pytest.mark.parametrize("build", STATEFUL)
def test_each_call_sees_what_the_last_one_left(build):
    eager, f = build(), ft.jit(build())
    assert_same([f(X) for _ in range(4)], [eager(X) for _ in range(4)])


@pytest.mark.parametrize("draw", [lambda: random.Random().random(), lambda: random.SystemRandom().random()])
def test_a_generator_that_is_seeded_from_outside(draw):
    f = ft.jit(lambda x: x.double() * draw())
    assert len({f(X)[0].item() for _ in range(3)}) == 3


@pytest.mark.counts_traces
def test_generators_that_are_not_drawn_from_cost_no_trace():
    rng, items = np.random.default_rng(0), iter([1, 2])
    f, traces = counting_traces(lambda x: x * rng.random() * next(items) if x.ndim > 1 else x + 1)
    for _ in range(3):
        assert_same(f(X), X + 1)
        rng.random()
    assert len(traces) == 1


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


@pytest.mark.counts_traces
def test_a_module_s_counter_costs_no_trace():
    module = ft.jit(Counting(3, 2))
    for _ in range(3):
        module(X)
    assert module.calls == 1


def recorders():
    """Ways to keep what a hook sees: the hook for a name, what it has kept, and a way to start again."""
    by_name, by_module, listed, lists, space = (
        {},
        {},
        [],
        collections.defaultdict(list),
        types.SimpleNamespace(),
    )

    def by_key(name):
        def hook(module, args, output):
            by_name[name] = output.detach()

        return hook

    def on_module(module, args, output):
        module.kept = by_module[module] = output

    def with_store(store, name, module, args, output):
        store[f"{name}.out"] = output

    def swap():
        space.outputs = []

    swap()
    yield by_key, lambda: by_name, lambda: None
    yield lambda name: on_module, lambda: [(x, m.kept) for m, x in by_module.items()], lambda: None
    yield lambda name: lambda m, i, o: listed.append((name, o)), lambda: listed, listed.clear
    yield lambda name: lambda m, i, o: listed.append(o.mean()), lambda: listed, lambda: None
    yield lambda name: lambda m, i, o: lists[name].append(o), lambda: dict(lists), lists.clear
    yield lambda name: lambda m, i, o: space.outputs.append(o), lambda: space.outputs, swap
    yield lambda name: functools.partial(with_store, by_name, name), lambda: by_name, by_name.clear


@pytest.mark.counts_traces
@pytest.mark.parametrize("which", range(len(list(recorders()))))
def test_hooks_record_tensors_on_every_call_without_a_trace(which):
    def run(transform):
        net = seeded(lambda: nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2)))
        hook, kept, restart = list(recorders())[which]
        for name, layer in net.named_children():
            layer.register_forward_hook(hook(name))
        f, traces = transform(net)
        steps = []
        for k in range(6):
            restart()
            f(X + k)
            steps.append(torch.utils._pytree.tree_map(lambda x: x, kept()))
        return steps, traces

    steps, traces = run(counting_traces)
    assert_same(steps, run(lambda net: (net, None))[0])
    assert len(traces) <= 2


class Recurrent(nn.LSTMCell):
    state = None

    def forward(self, x):
        self.state = tuple(part.detach() for part in super().forward(x, self.state))
        self.total = getattr(self, "total", 0) + self.state[0].sum()
        return self.state[0] * self.total


@pytest.mark.counts_traces
def test_tensors_that_it_replaces_are_read_afresh():
    ours, theirs = (seeded(Recurrent, 3, 2) for _ in range(2))
    f, traces = counting_traces(ours)
    for k in range(8):
        assert_same([f(X + k), ours.state], [theirs(X + k), theirs.state])
        if k == 4:
            ours.state = theirs.state = (torch.ones(2), torch.zeros(2))
    assert len(traces) == 2


def test_a_plain_assignment_happens_on_every_call():
    box = types.SimpleNamespace(seen=False, size=None)

    @ft.jit
    def f(x):
        box.seen, box.size = True, [len(x)]
        return x

    for x in (X, X, X[:2], X):
        box.seen = False
        f(x)
        assert (box.seen, box.size) == (True, [len(x)])


@pytest.mark.parametrize(
    "assign",
    [
        lambda box, name: setattr(box, name.lower(), 5),
        lambda box, name: vars(box).update(rate=5),
        lambda box, name: object.__setattr__(box, name.lower(), 5),
        lambda box, name: exec("table[name.lower()] = 5", {"table": vars(box), "name": name}),
    ],
)
def test_an_assignment_to_a_computed_name_happens_on_every_call(assign):
    box = types.SimpleNamespace()
    f = ft.jit(lambda x: assign(box, "RATE") or x)
    for box.rate in (5, 1, 2):
        f(X)
        assert box.rate == 5


def test_an_assignment_to_a_slice_happens_on_every_call():
    sizes = []

    @ft.jit
    def f(x):
        sizes[:] = x.shape

    for k in range(3):
        sizes.append(k)
        f(X)
        assert sizes == [3]


def test_a_generator_that_it_seeds_is_seeded_on_every_call():
    generator = random.Random()
    f = ft.jit(lambda x: generator.seed(0) or x * generator.random())
    assert len({(f(X), f(X), generator.random())[-1] for _ in range(3)}) == 1


def on_a_stack():
    stack = []

    def note_depth():
        stack[-1]["depth"] = len(stack)

    def f(x):
        stack.append({})
        note_depth()
        return x * stack.pop()["depth"]

    return f


def with_cached_parametrization():
    layer = parametrize.register_parametrization(nn.Linear(3, 3), "weight", nn.Tanh())
    return parametrize.cached()(lambda x: layer(layer(x)))


def with_a_new_key():
    active = {}

    class Scope:
        def doubled(self):
            return 2 * self.x if self not in active else None

    def f(x):
        scope = Scope()
        scope.x = x + 1
        return scope.doubled()

    return f


def checkpointed():
    return lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False)


@pytest.mark.counts_traces
@pytest.mark.parametrize("build", [on_a_stack, with_a_new_key, with_cached_parametrization, checkpointed])
def test_state_that_ends_as_it_began_costs_no_trace(build):
    eager = build()
    expected, (f, traces) = eager(X), counting_traces(eager)
    assert_same([f(X) for _ in range(3)], [expected] * 3)
    assert len(traces) == 1


def test_a_store_into_a_thread_s_own_attribute():
    local, found = threading.local(), []

    @ft.jit
    def f(x):
        local.last = x * 2

    f(X)
    thread = threading.Thread(target=lambda: (f(X + 1), found.append(local.last)))
    thread.start(), thread.join()
    assert_same([local.last, *found], [X * 2, X * 2 + 2])
