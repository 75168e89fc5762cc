import itertools

import pytest
import torch

import functrace as ft
from tests.support.eager import assert_same, fresh, seeded
from tests.support.programs import normal
from tests.support.traces import counting_traces

INPUTS = [normal(6), -normal(6), normal(6, seed=1).abs(), normal(6) * 2]


def branch(x):
    return (x.sin() if x.sum() > 0 else x.cos()).sum()


def item(x):
    return (x**3).sum() * x.max().item()


def to_list(x):
    return sum(x[i] ** 3 for i, positive in enumerate((x > 0).tolist()) if positive)


def mask(x):
    return x[x > 0].exp().mean()


def compared(x):
    return (x**3).sum() if torch.allclose(x, x.abs(), atol=0.1) else x.exp().sum()


def loop(x):
    while x.abs().max() > 0.3:
        x = x * x.cos() / 2
    return x.sum()


def random_branch(x):
    noise = torch.rand_like(x)
    kept = x[noise > 0.4]
    return (kept**3).sum() * torch.rand(()) + (x * noise).sin().sum()


def checked_then_read(x):
    loss = torch.nn.functional.binary_cross_entropy(x.sigmoid(), torch.ones_like(x))
    return loss * 2 if loss > 0.7 else loss


READERS = [branch, item, to_list, mask, compared, loop, random_branch, checked_then_read]


def autograd(f):
    def gradient(x):
        x = x if x.requires_grad else x.clone().requires_grad_()
        return torch.autograd.grad(f(x), x, create_graph=True)[0]

    return gradient


def curvature(grad, f):
    return grad(lambda x: grad(f)(x).square().sum())


TRANSFORMS = {
    "jit": (ft.jit, lambda f: f),
    "grad": (ft.grad, autograd),
    "jit of grad": (lambda f: ft.jit(ft.grad(f)), autograd),
    "grad of remat": (lambda f: ft.grad(ft.remat(f)), autograd),
    "nested grad": (lambda f: curvature(ft.grad, f), lambda f: curvature(autograd, f)),
    "jit of nested grad": (lambda f: ft.jit(curvature(ft.grad, f)), lambda f: curvature(autograd, f)),
}


@pytest.mark.parametrize("f", READERS)
@pytest.mark.parametrize(("ours", "theirs"), TRANSFORMS.values(), ids=TRANSFORMS)
def test_each_call_follows_its_own_values(f, ours, theirs, monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")
    transformed = ours(f)

    def run_all(g):
        return [g(x).detach() for x in INPUTS * 2], torch.rand(3)

    assert_same(seeded(run_all, transformed), seeded(run_all, theirs(f)))


@pytest.mark.parametrize("f", [branch, mask])
def test_reads_on_every_backend(f, backend):
    jitted = ft.jit(ft.grad(f))
    for x in INPUTS[:2]:
        assert_same(jitted(x), autograd(f)(x))


@pytest.mark.counts_traces
@pytest.mark.parametrize(("f", "traces"), [(branch, 2), (mask, 3), (item, 4)])
def test_only_a_new_reading_retraces(f, traces):
    jitted, calls = counting_traces(f)
    for x in INPUTS * 2:
        jitted(x)
    assert len(calls) == traces


@pytest.mark.counts_traces
def test_a_mask_with_the_same_count_reuses_the_trace():
    calls = []
    jitted = ft.jit(lambda x: calls.append(None) or x[x > 0])
    for x in (INPUTS[0], INPUTS[0].flip(0)):
        assert_same(jitted(x), x[x > 0])
    assert len(calls) == 1


def test_a_failed_guard_writes_nothing_and_draws_nothing(backend):
    def step(state, x):
        state += torch.randn_like(state)
        if (state * x).sum() > 0:
            state *= -1
        return torch.rand(2)

    def run_all(g):
        state = fresh(INPUTS[0])
        return [g(state, x) for x in INPUTS * 3], state, torch.rand(2)

    assert_same(seeded(run_all, ft.jit(step)), seeded(run_all, step))


def test_what_is_read_is_what_the_run_uses():
    def f(x):
        noise = torch.rand(3, dtype=x.dtype)
        return noise, noise.tolist()

    jitted = ft.jit(f)
    for _ in range(3):
        noise, numbers = jitted(INPUTS[0])
        assert noise.tolist() == numbers


def test_a_bad_index_met_by_a_guard_raises_eager_s_error():
    jitted = ft.jit(lambda x, i: x * 2 if x[i].sum() > 0 else x)
    jitted(INPUTS[0], torch.tensor([1]))
    with pytest.raises(IndexError, match=r"test_value_reads\.py"):
        jitted(INPUTS[0], torch.tensor([6]))


@pytest.mark.counts_traces
def test_an_asynchronous_assertion_is_checked_on_every_call_without_a_read(backend):
    calls = itertools.count()

    @ft.jit
    def f(x):
        next(calls)
        torch.ops.aten._assert_async.msg(x[0] > 0, "the {first} element must be positive")
        return x * 2

    assert_same(f(INPUTS[2]), INPUTS[2] * 2)
    with pytest.raises(RuntimeError, match=r"the \{first\} element"):
        f(-INPUTS[2])
    assert next(calls) == 1
