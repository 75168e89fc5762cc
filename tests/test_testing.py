"""The checkers must fail, and say where, when something is wrong."""

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.testing import check_backends, check_grads, check_vmap
from tests.support.programs import normal


def with_slope(slope):
    f = ft.custom_jvp(torch.sin)
    f.defjvp(lambda xs, ts: (f(*xs), slope(*xs) * ts[0]))
    return f


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
def test_right_derivatives_pass(dtype):
    def f(params, x, scale, label):
        return {"y": (x @ params["w"]).sin() * scale, "label": label, "count": params["n"] + 1}

    check_grads(
        f, ({"w": normal(3, 2, dtype=dtype) / 2, "n": torch.tensor(1)}, normal(4, 3, dtype=dtype), 0.5, "a")
    )


def test_draws_and_writes_do_not_disturb_a_check():
    def f(x):
        return F.dropout(x.mul_(2)).sin()

    x, state = normal(2, 8), torch.get_rng_state()
    for check in (check_grads, check_vmap, check_backends):
        check(f, (x,))
    assert torch.equal(x, normal(2, 8)) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("mode", "leaf"), [("fwd", r"output\['y'\]"), ("rev", r"args\[0\]\['b'\]")])
@pytest.mark.parametrize("rows", [2, 300])
def test_a_wrong_derivative_is_located(mode, leaf, rows):
    error = torch.zeros(rows, 3).double()
    error[1, 2] = 0.5
    f = with_slope(lambda x: x.cos() + error)
    with pytest.raises(AssertionError, match=rf"mode {mode} differs.*worst is {leaf}\[1, 2\]: got"):
        check_grads(
            lambda p: {"x": p["a"], "y": f(p["b"])}, ({"a": normal(2), "b": normal(rows, 3)},), 1, [mode]
        )


def test_a_wrong_second_derivative_is_found():
    f = with_slope(lambda x: x.cos().detach())
    check_grads(f, (normal(3),), order=1)
    with pytest.raises(AssertionError, match="mode rev of rev"):
        check_grads(f, (normal(3),), modes=["rev"])


def test_a_nan_gradient_fails():
    with pytest.raises(AssertionError, match=r"args\[0\]\[1\]: got nan"):
        check_grads(lambda x: x.sqrt().where(x > 0, 0), (torch.tensor([1.0, -1.0]).double(),), 1, ["rev"])


@pytest.mark.parametrize("check", [check_vmap, check_backends])
def test_a_disagreement_is_located(check):
    def f(x):
        return x, x if type(x) is torch.Tensor else x * 2

    with pytest.raises(
        AssertionError,
        match=r"6 elements of output\[1\]. The worst is output\[1\]\[1, 2\]: got 10.0, expected 5.0",
    ):
        check(f, (torch.arange(6.0).view(2, 3),))


def test_a_check_of_nothing_is_refused():
    for options in ({"order": 0}, {"modes": ["reverse"]}, {"modes": []}):
        with pytest.raises(ValueError, match="check_grads needs"):
            check_grads(torch.sin, (normal(2),), **options)
    with pytest.raises(ValueError, match="floating-point leaf"):
        check_grads(torch.argmax, (normal(2),))
