"""Python floats under jit: run-time operands where possible, and guarded numbers otherwise."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from tests.support.eager import assert_raises_like_eager, assert_same

RATES = (0.1, 0.75, 2.5)


def traces_needed(f, x, rates=RATES):
    """How often jit traces `f` over `rates`, while every result equals eager's."""
    traces = []

    @ft.jit
    def counted(x, rate):
        traces.append(None)
        return f(x, rate)

    for rate in rates:
        assert_same(counted(x, rate), f(x, rate))
    return len(traces)


OPERANDS = {
    "operators": lambda x, r: (x + r, r + x, x - r, r - x, x * r, r * x, x / r, r / x, r**x, x > r, r == x),
    "division": lambda x, r: (x // r, r // x, x % r, r % x, x.fmod(r), x.div(r, rounding_mode="trunc")),
    "options": lambda x, r: (x.add(x, alpha=r), x.sub(r, alpha=-r), x.addcmul(x, x, value=r), x.lerp(-x, r)),
    "in place": lambda x, r: x.clone().mul_(r).add_(x, alpha=-r).addcdiv_(x, x, value=r).clamp_(max=r),
    "selection": lambda x, r: (
        (x.clamp(-r, r), x.clip(min=r), x.masked_fill(x > 0, r)),
        (torch.where(x > 0, r, x), torch.where(x > 0, r, -r), x.where(x > 0, r)),
    ),
    "copied": lambda x, r: x * copy.deepcopy({"rate": r})["rate"] * copy.copy(r),
    "activations": lambda x, r: (torch.celu(x, r), torch.threshold(x, r, -r), x.log().nan_to_num(r)),
    "among themselves": lambda x, r: x * ((1 - r) * r / 3 + abs(-r) ** 2),
}


@pytest.mark.counts_traces
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", OPERANDS)
def test_a_new_value_needs_no_new_trace(name, dtype, backend):
    assert traces_needed(OPERANDS[name], torch.randn(7).to(dtype)) == 1


GUARDED = {
    "math": lambda x, r: x * math.exp(r),
    "rounding": lambda x, r: (
        x * (int(r) + round(r, 1) + math.floor(r) + r // 0.3 + r % 0.3 + sum(divmod(r, 2)))
    ),
    "numpy": lambda x, r: x * np.sqrt(r) + np.float64(2) * r,
    "branch": lambda x, r: x + 1 if r > 0.5 else x - 1,
    "builtins": lambda x, r: x * max(r, 0.5) * isinstance(r, float),
    "text": lambda x, r: x * float(f"{r:.1f}"),
    "exponent": lambda x, r: x.abs() ** r,
    "python function": lambda x, r: F.leaky_relu(x, r),
    "complex": lambda x, r: x * (r * 1j),
}


@pytest.mark.parametrize("name", GUARDED)
def test_code_that_needs_the_number_never_sees_a_stale_one(name, backend):
    f, x = GUARDED[name], torch.randn(7)
    jitted = ft.jit(f)
    for rate in RATES + RATES:
        assert_same(jitted(x, rate), f(x, rate))


@pytest.mark.counts_traces
def test_a_float_promotes_as_a_python_scalar_and_keeps_its_precision(backend):
    def f(tensors, rate):
        return [x * rate for x in tensors], tensors[-1] * ((1 + rate * 1e-12) - 1) * 1e12

    tensors = [torch.ones((), dtype=torch.float16), torch.arange(3), torch.ones(2, dtype=torch.float64)]
    assert traces_needed(f, tensors) == 1


@pytest.mark.counts_traces
def test_special_values_pass_through(backend):
    assert traces_needed(lambda x, r: 1 / (x * r), torch.ones(2), (1.0, 0.0, -0.0, math.inf, math.nan)) == 1


def test_a_value_that_overflows_is_refused_at_run_time(backend):
    f = ft.jit(lambda x, value: x.masked_fill(x > 0, value))
    x = torch.ones(2, dtype=torch.float16)
    assert_same(f(x, -math.inf), x * -math.inf)
    with pytest.raises(RuntimeError, match="without overflow"):
        f(x, -1e9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("f", [lambda x, value: x.add(x, alpha=value), torch.full_like, torch.clamp_max])
def test_a_value_beyond_the_range_of_float32_is_refused_at_run_time(f, dtype):
    fast, x = ft.jit(f), torch.ones(2, dtype=dtype)
    assert_same(fast(x, 2.0), f(x, 2.0))
    for call in (f, fast):
        with pytest.raises(RuntimeError, match="without overflow"):
            call(x, 1e39)


def test_python_errors_stay_errors(backend):
    f = ft.jit(lambda x, rate: x * (1 / rate))
    assert_same(f(torch.ones(2), 2.0), torch.full((2,), 0.5))
    with pytest.raises(ZeroDivisionError):
        f(torch.ones(2), 0.0)
    assert_raises_like_eager(lambda x, rate: x.add(x, alpha=rate), torch.arange(3), 2.0)
