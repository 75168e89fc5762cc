"""Tensors and numbers in Python state that vary between calls, and objects among the arguments."""

import json
import threading
import types
import weakref

import numpy as np
import pytest
import torch

import functrace as ft
from functrace.jitting import function
from tests.support.eager import assert_same
from tests.support.traces import counting_traces

X = torch.arange(1.0, 4.0)
pytestmark = [pytest.mark.counts_traces, pytest.mark.filterwarnings("error:jit keeps tracing")]


def a_step_count():
    state = {"t": 0}

    def f(x):
        state["t"] += 1
        return x / (1 - 0.9 ** state["t"])

    return f, lambda k: None, lambda: state


def a_rate():
    groups = [{"lr": 1.0}]
    return lambda x: x * groups[0]["lr"], lambda k: groups[0].update(lr=1 / (k + 1)), lambda: groups


def a_rate_that_decays_in_a_cell():
    rate = 1.0

    def f(x):
        nonlocal rate
        rate *= 0.5
        return x * rate

    return f, lambda k: None, lambda: rate


def a_captured_batch():
    box = types.SimpleNamespace()

    def f(x):
        return (box.batch["rows"] * x).sum(0) / box.batch["rows"].shape[0]

    return f, lambda k: setattr(box, "batch", {"rows": torch.ones(k + 2, 3) * k}), lambda: box.batch


def a_growing_tensor():
    box = types.SimpleNamespace(keys=torch.ones(2, 3), length=2)

    def f(x):
        box.keys = torch.cat([box.keys, x[None] * box.keys.shape[0]])
        box.length, box.shape, box.last = len(x) + box.length, box.keys.shape, [slice(box.keys.size(0))]
        return box.keys.mean(0)

    return f, lambda k: None, lambda: vars(box)


def a_list_of_growing_tensors():
    layers = [torch.ones(2), torch.ones(3)]

    def f(x):
        for number, old in enumerate(layers):
            layers[number] = torch.cat([old, x])
        return sum(layer.sum() for layer in layers)

    return f, lambda k: None, lambda: layers


def a_ring_buffer():
    box = types.SimpleNamespace(rows=torch.zeros(16, 3), count=0)

    def f(x):
        box.rows[box.count % 16] = x
        box.count += 1
        return box.rows.sum(0) / box.count

    return f, lambda k: None, lambda: vars(box)


def state_under_transforms():
    box = types.SimpleNamespace(count=1, rate=1.0, keys=torch.ones(2))

    def f(x):
        box.count, box.rate, box.keys = box.count + 1, box.rate / 2, torch.cat([box.keys, x[:1]])
        scaled = lambda y: y * box.count * box.rate + y * box.keys.sum()
        total, _ = ft.scan(lambda total, y: (total + scaled(y), y), torch.zeros(()), x)
        return ft.grad(lambda y: scaled(y).sum())(x) + ft.vmap(scaled)(x) + total

    return f, lambda k: None, lambda: vars(box)


def exactly(value):
    """With the types, in which a stand-in would show."""
    if isinstance(value, dict):
        return {key: exactly(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), list(map(exactly, value))
    if isinstance(value, slice):
        return exactly((value.start, value.stop))
    return type(value), value.tolist() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize(
    "build",
    [
        a_step_count,
        a_rate,
        a_rate_that_decays_in_a_cell,
        a_captured_batch,
        a_growing_tensor,
        a_list_of_growing_tensors,
        a_ring_buffer,
        state_under_transforms,
    ],
)
def test_later_values_cost_no_trace(build):
    (eager, *theirs), (f, *ours) = build(), build()
    f, traces = counting_traces(f)
    for k in range(12):
        ours[0](k), theirs[0](k)
        assert_same(f(X + k), eager(X + k))
        assert exactly(ours[1]()) == exactly(theirs[1]())
    assert len(traces) <= 3


class Layer:
    keys = None

    def update(self, x):
        self.keys = x if self.keys is None else torch.cat([self.keys, x])
        return self.keys


class Cache:
    def __init__(self):
        self.layers, self.length = [Layer(), Layer()], 0


def decode(x, cache):
    cache.length += x.shape[0]
    for layer in cache.layers:
        x = x + layer.update(x.sin()).mean(0)
    return x / cache.length, cache


def test_new_objects_of_one_structure_share_their_traces():
    f, traces = counting_traces(decode)
    for length in range(2, 9):
        ours, theirs = Cache(), Cache()
        for x in [torch.randn(length, 3), *torch.randn(4, 1, 3)]:
            result, returned = f(x, ours)
            assert returned is ours
            assert_same(result, decode(x, theirs)[0])
            assert_same([x.keys for x in ours.layers], [x.keys for x in theirs.layers])
            assert exactly(ours.length) == exactly(theirs.length)
    assert len(traces) <= 4


def test_a_cache_in_an_attribute_that_is_replaced():
    ours, theirs = types.SimpleNamespace(), types.SimpleNamespace()
    f, traces = counting_traces(lambda x: decode(x, ours.cache)[0])
    for length in range(2, 9):
        ours.cache, theirs.cache, before = Cache(), Cache(), len(traces)
        for x in [torch.randn(length, 3), *torch.randn(4, 1, 3)]:
            assert_same(f(x), decode(x, theirs.cache)[0])
        if length == 2:
            first = weakref.ref(ours.cache.layers[0].keys)
    assert len(traces) == before
    assert first() is None


@pytest.mark.parametrize("order", [(0, 1, 2, 0, 3), (1, 2, 3, 0, 1)])
def test_an_argument_that_is_also_in_its_state(order):
    def build():
        boxes = [Cache() for _ in range(4)]
        shared = boxes[0]

        def f(x, box):
            box.length += 1
            return x * shared.length * (2 if box is shared else 3)

        return f, boxes

    (eager, theirs), (f, ours) = build(), build()
    f = ft.jit(f)
    for number in order:
        assert_same(f(X, ours[number]), eager(X, theirs[number]))


def test_an_argument_that_is_known_by_its_id():
    boxes = [Cache() for _ in range(4)]
    rates = {id(box): k for k, box in enumerate(boxes)}
    f = ft.jit(lambda x, box: x * rates[id(box)])
    assert_same([f(X, box) for box in boxes], [X * k for k in range(4)])


def test_an_argument_inside_a_new_object():
    f = ft.jit(lambda x, box: types.SimpleNamespace(box=box))
    for box in [Cache() for _ in range(4)]:
        assert f(X, box).box is box


def test_an_argument_that_is_also_captured_keeps_its_shape():
    first, second = torch.randn(3), torch.randn(4)
    f = ft.jit(lambda x: x.sum() + second.sum())
    for x in (first, second, torch.randn(6)):
        assert_same(f(x), x.sum() + second.sum())


def test_sizes_come_out_as_ints():
    log = []

    @ft.jit
    def f(x):
        log.append((x.shape, x.size(0) + 1))
        return types.SimpleNamespace(n=x.shape[0], shapes=[x.shape]), slice(x.shape[0])

    for n in range(2, 6):
        box, part = f(torch.ones(n))
        assert exactly([vars(box), part]) == exactly([{"n": n, "shapes": [torch.Size([n])]}, slice(n)])
    assert exactly(log) == exactly([(torch.Size([n]), n + 1) for n in (2, 3)])


def test_an_error_leaves_plain_numbers():
    state = {"t": 0, "rate": 1.0}

    @ft.jit
    def f(x, fails):
        state["t"] += 1
        state["rate"] /= 2
        return x * state["t"] * state["rate"] * (1 // (not fails))

    for _ in range(3):
        f(X, False)
    with pytest.raises(ZeroDivisionError):
        f(X, True)
    assert exactly(state) == exactly({"t": 4, "rate": 1 / 16})
    assert_same(f(X, False), X * 5 / 32)


def test_another_thread_can_use_a_number_during_the_trace():
    state, seen = {"n": 1, "rate": 1.0}, []
    started, finished = threading.Semaphore(0), threading.Semaphore(0)

    def look():
        for _ in range(2):
            started.acquire()
            seen.append((int(state["n"] + 1), state["n"] / 2, state["rate"] * 2, f"{state['rate']}"))
            finished.release()

    signal, wait = started.release, finished.acquire
    thread = threading.Thread(target=look, daemon=True)
    thread.start()
    f = ft.jit(lambda x: (signal(), wait(timeout=10), x * state["n"] * state["rate"])[-1])
    f(X)
    state.update(n=3, rate=0.5)
    assert_same(f(X), X * 1.5)
    thread.join()
    assert seen == [(2, 0.5, 2.0, "1.0"), (4, 1.5, 1.0, "0.5")]


def by_match(n):
    match n:
        case int(k):
            return k
    return -1


USES = [
    lambda n: 1 + (type(n) is int),
    lambda n: 1 + (type(n) == float),  # noqa: E721
    lambda n: {int: 2, float: 3}.get(type(n), 5),
    lambda n: len(json.dumps({"n": n}, default=str)),
    lambda n: np.array([n, 1]).sum().item(),
    lambda n: len(range(int(n))),
    lambda n: {2: 7, 3: 8, 4: 9}[n],
    lambda n: len(f"{n * 3}"),
    by_match,
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("kind", [int, float])
def test_a_stand_in_passes_for_its_number(use, dynamic, kind):
    box = types.SimpleNamespace()
    given, kept = ft.jit(lambda x, n: x * use(n), dynamic=dynamic), ft.jit(lambda x: x * use(box.n))
    for box.n in map(kind, (2, 3, 4)):
        assert_same([given(X, box.n), kept(X)], [X * use(box.n)] * 2)


@pytest.mark.counts_traces
def test_a_type_in_the_message_of_an_error_is_no_test():
    traces = []

    def f(x):
        traces.append(None)
        size = x.shape[0]
        if not isinstance(size, int):
            raise TypeError(f"Expected an int, not {type(size)}.")
        return x * size

    jitted = ft.jit(f, backend="torch")
    for size in range(2, 6):
        assert_same(jitted(torch.ones(size)), torch.full((size,), float(size)))
    assert len(traces) == 2


def test_a_second_attempt_repeats_no_effect():
    state, log = {"calls": 0}, []

    def f(x):
        state["calls"] += 1
        log.append(len(log))
        return torch.rand(2) * (type(x.shape[0]) is int)

    torch.manual_seed(0)
    result = ft.jit(f, dynamic=True)(X)
    assert (state, log) == ({"calls": 1}, [0])
    torch.manual_seed(0)
    assert_same(result, f(X))


def test_a_new_object_around_an_argument_that_it_changes():
    def f(x, box):
        box.layers[0].keys = x + 1
        return types.SimpleNamespace(twice=2 * x, inner=types.SimpleNamespace(box=box))

    f = ft.jit(f)
    for k, box in enumerate([Cache() for _ in range(5)]):
        assert f(X * k, box).inner.box is box
        assert_same(box.layers[0].keys, X * k + 1)


@pytest.mark.parametrize("table", [dict, weakref.WeakKeyDictionary])
def test_an_argument_that_is_a_key(table):
    boxes = [Cache() for _ in range(5)]
    rates = table({boxes[3]: 2})
    f = ft.jit(lambda x, box: x * rates.get(box, 1))
    assert_same([f(X, box) for box in boxes], [X, X, X, X * 2, X])


def test_values_that_have_come_twice_build_no_key(monkeypatch):
    f = ft.jit(decode)

    def run(f, start=3):
        cache = Cache()
        results = [f(x, cache)[0] for x in [torch.ones(start, 3), *torch.arange(24.0).view(8, 1, 3)]]
        return results, [x.keys for x in cache.layers], cache.length

    for _ in range(4):
        run(f)
    keyed, original = [], function.with_attributes
    monkeypatch.setattr(function, "with_attributes", lambda *x: keyed.append(None) or original(*x))
    assert_same(run(f), run(decode))
    assert len(keyed) <= 3  # where a call needs another trace than the last
    assert_same(run(f, 2), run(decode, 2))


def test_a_symbolic_fast_path_checks_the_other_sizes():
    def f(x, y, n):
        return x.sum(0) * n + y.sum()

    jitted = ft.jit(f, dynamic=True)
    x = torch.randn(4, 3)
    others = [
        (x, x[0, :2], 5),
        (x.T.contiguous().T, X, 5),
        (x, X, True),
        (x, X, 5.0),
        (x[0], X, 5),
        (x.double(), X, 5),
    ]
    for other in others:
        for args in [(x, X, 5)] * 3 + [other]:
            assert_same(jitted(*args), f(*args))


@pytest.mark.parametrize("kind", [int, float, torch.tensor])
def test_a_custom_operators_backward_reads_the_state_of_its_call(kind):
    box, name = types.SimpleNamespace(), f"state_tests::scaled_by_{kind.__name__}"
    op = torch.library.custom_op(name, lambda x: x * 1, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(torch.empty_like)
    op.register_autograd(lambda ctx, g: g * box.scale)
    gradient = ft.jit(ft.grad(lambda x: op(x).sum()))
    for box.scale in map(kind, (2, 3, 4, 5)):
        assert_same(gradient(X), torch.ones(3) * box.scale)


def test_the_attributes_of_a_tensor_in_a_place_that_varies_are_guarded():
    def tagged(scale):
        tensor = torch.ones(1)
        tensor.scale = np.full(2, scale, "f")
        return tensor

    holder = tagged(2)
    jitted, x = ft.jit(lambda x: x * torch.tensor(holder.scale)), torch.ones(2)
    assert jitted(x)[0] == jitted(x)[0] == 2
    holder = tagged(3)
    assert jitted(x)[0] == 3
    holder.scale = np.full(2, 4, "f")
    assert jitted(x)[0] == 4
