"""Draws inside transforms, with numbers and sizes that vary, and with bad arguments."""

import math

import numpy as np
import pytest
import torch

import functrace as ft
from functrace import random
from tests.random.draws import float_draws, integer_draws
from tests.support.eager import assert_same
from tests.support.traces import counting_traces

KEY = random.key(11)
EXACTLY = {"rtol": 0, "atol": 0}


@pytest.mark.counts_traces
def test_new_seeds_steps_and_parameters_need_no_new_trace(backend):
    def noise(seed, step, rate):
        return random.uniform(random.fold_in(random.key(seed), step), 5, maxval=rate)

    jitted, traces = counting_traces(noise)
    for step in range(30):
        arguments = (step * 2**55 + 3, step, 1 + step / 7)
        assert torch.equal(jitted(*arguments), noise(*arguments))
    assert len(traces) <= 3


@pytest.mark.counts_traces
def test_sizes_that_vary():
    def draws(key, x):
        n = x.shape[0]
        others = random.permutation(key, x), random.choice(key, n, 2, p=x), random.randint(key, 3, 0, n)
        return float_draws(key, (n, 2), torch.float32), integer_draws(key, (n,)), others

    jitted, traces = counting_traces(draws, backend="torch", dynamic=True)
    for n in (20, 35):
        assert_same(jitted(KEY, torch.arange(n) + 1.0), draws(KEY, torch.arange(n) + 1.0), **EXACTLY)
    assert len(traces) == 1


@pytest.mark.emulated
def test_a_kernel_serves_sizes_that_vary(backend):
    jitted, key = ft.jit(lambda key, n: random.normal(key, (3, n)), dynamic=True), random.key(11)
    for n in (20, 35):
        assert torch.equal(jitted(key, n).cpu().flatten(), random.normal(KEY.cpu(), 3 * n))


def test_a_key_is_a_carry(backend):
    def step(state):
        key, total = state
        key, sub = random.split(key)
        return key, total + random.exponential(sub)

    def walk(key):
        return ft.while_loop(lambda state: state[1] < 5, step, (key, torch.zeros(())))[1]

    keys, expected = random.split(KEY, 3), []
    for key in keys:
        state = key, torch.zeros(())
        while state[1] < 5:
            state = step(state)
        expected.append(state[1])
    assert torch.equal(ft.jit(ft.vmap(walk))(keys), torch.stack(expected))


def test_remat_makes_a_draw_again():
    def loss(x):
        return (x * random.normal(KEY, x.shape)).sum()

    assert torch.equal(ft.grad(ft.remat(loss))(torch.ones(5)), random.normal(KEY, 5))


def test_one_key_with_a_batch_of_parameters():
    a = torch.tensor([0.5, 2.0, 40.0])
    expected = torch.stack([random.gamma(KEY, each, 4) for each in a])
    assert torch.equal(ft.vmap(lambda a: random.gamma(KEY, a, 4))(a), expected)


def test_empty_and_scalar_shapes():
    assert all(x.shape[0] == 0 for x in float_draws(KEY, (0,), torch.float32).values())
    assert sum(x.numel() for x in integer_draws(KEY, (0,)).values()) == 3
    assert random.gamma(KEY, 2.0).shape == random.poisson(KEY, 20).shape == random.choice(KEY, 3).shape == ()


def test_dtypes_and_shapes_follow_the_parameters():
    x = random.beta(KEY, torch.ones(3, 1), torch.ones(4, dtype=torch.float64))
    assert (x.shape, x.dtype) == ((3, 4), torch.float64)
    assert random.gamma(KEY, torch.tensor([1, 2])).dtype == torch.get_default_dtype()
    assert torch.equal(
        random.normal(random.key(np.int32(11)), np.int64(3)), random.normal(KEY, torch.Size([3]))
    )
    assert random.key(2**64 - 1) == random.key(-1)


def test_a_key_on_the_cpu_goes_with_parameters_on_a_gpu(gpu):
    p = torch.full((40,), 0.5)
    x = random.bernoulli(KEY, p.cuda())
    assert x.is_cuda and torch.equal(x.cpu(), random.bernoulli(KEY, p))
    with pytest.raises(RuntimeError, match="on one device"):
        random.bernoulli(KEY.cuda(), p)


REFUSED = [
    (TypeError, "must be a key.* it is 0", lambda key: random.normal(0)),
    (TypeError, "must be a key.* a tuple", lambda key: random.normal((2, 3), key)),
    (TypeError, r"must be a key.* f32\[\]", lambda key: random.split(key.float())),
    (ValueError, r"batch of them, of type i64\[2\]", lambda key: random.normal(random.split(key))),
    (TypeError, "seed must be an int", lambda key: random.key(0.5)),
    (ValueError, "64 bits", lambda key: random.key(2**64)),
    (ValueError, "one integer", lambda key: random.fold_in(key, torch.arange(3))),
    (TypeError, "must hold integers", lambda key: random.fold_in(key, torch.ones(()))),
    (ValueError, "negative size", lambda key: random.split(key, -1)),
    (TypeError, "size must be an int", lambda key: random.normal(key, (2.5,))),
    (TypeError, "floating-point dtype", lambda key: random.uniform(key, 3, 0.0, 1.0)),
    (ValueError, "does not broadcast", lambda key: random.bernoulli(key, torch.ones(3), (2,))),
    (ValueError, "maxval - minval", lambda key: random.uniform(key, minval=2.0)),
    (ValueError, "minval < maxval", lambda key: random.randint(key, 3, 4, 4)),
    (ValueError, "out of range", lambda key: random.randint(key, 3, 0, 257, torch.uint8)),
    (ValueError, "lower < upper", lambda key: random.truncated_normal(key, 1.0, math.nan)),
    (ValueError, "within 35", lambda key: random.truncated_normal(key, -50.0, -40.0)),
    (ValueError, "positive and finite", lambda key: random.gamma(key, torch.tensor([1.0, math.nan]))),
    (ValueError, "needs a rate", lambda key: random.poisson(key, -1.0)),
    (ValueError, "largest is finite", lambda key: random.categorical(key, torch.full((3,), -math.inf))),
    (IndexError, "dimension 1", lambda key: random.categorical(key, torch.ones(3), 1)),
    (ValueError, "4 from 3 without", lambda key: random.choice(key, 3, 4, replace=False)),
    (ValueError, "not all zero", lambda key: random.choice(key, 3, p=torch.zeros(3))),
    (ValueError, "only 1 of", lambda key: random.choice(key, 2, 2, False, torch.tensor([0.0, 1.0]))),
    (ValueError, "vector of 3", lambda key: random.choice(key, 3, p=torch.ones(2))),
]


@pytest.mark.parametrize(("error", "message", "call"), REFUSED, ids=[message for _, message, _ in REFUSED])
def test_bad_arguments(error, message, call):
    for run in (call, ft.jit(call, backend="torch")):
        with pytest.raises(error, match=message) as caught:
            run(KEY)
        assert "test_calls.py" in str(caught.value)


def test_a_kernel_refuses_a_bad_parameter(backend):
    with pytest.raises(ValueError, match="only 1 of"):
        random.choice(KEY, 2, 2, False, torch.tensor([0.0, 1.0]))
    with pytest.raises(ValueError, match="but one is -1"):
        random.gamma(KEY, -1.0, 100)


def test_gamma_has_no_second_derivative():
    with pytest.raises(ft.errors.DifferentiationError, match="only a first derivative"):
        ft.grad(ft.grad(lambda a: random.gamma(KEY, a)))(torch.tensor(2.0))


def test_torch_func_is_refused():
    with pytest.raises(ft.errors.UnsupportedError, match=r"inside a torch\.func transform"):
        torch.func.vmap(random.normal)(random.split(KEY))
