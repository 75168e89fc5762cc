import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.errors import DifferentiationError
from tests.support.eager import assert_same, seeded
from tests.support.programs import normal

params, x = {"w": normal(3, 2), "b": normal(seed=1)}, normal(3, seed=2)
each_mode = pytest.mark.parametrize("name", ["jacrev", "jacfwd"])


def model(params, x):
    h = (x @ params["w"] + params["b"]).tanh()
    return {"h": h, "rest": (h.outer(x), x.sum(), torch.ones(2).double())}


@pytest.mark.parametrize("name", ["jacrev", "jacfwd", "hessian"])
@pytest.mark.parametrize("argnums", [0, 1, (1, 0)])
@pytest.mark.parametrize("chunk_size", [None, 1, 4])
def test_blocks_are_those_of_torch_func(name, argnums, chunk_size):
    expected = getattr(torch.func, name)(model, argnums)(params, x)
    assert_same(getattr(ft, name)(model, argnums, chunk_size=chunk_size)(params, x), expected)


def test_the_gradient_of_a_laplacian(backend):
    def loss(t, params):
        def field(x):
            return model(params, x)["h"].sum()

        return t.vmap(lambda x: t.hessian(field)(x).trace())(normal(4, 3)).square().mean()

    assert_same(ft.grad(loss, 1)(ft, params), torch.func.grad(loss, 1)(torch.func, params))


@pytest.mark.parametrize("name", ["jacrev", "jacfwd", "hessian"])
def test_aux(name):
    result, aux = getattr(ft, name)(lambda x: (x.exp(), {"x": x * 2}), has_aux=True)(x)
    assert_same((result, aux), (getattr(torch.func, name)(torch.exp)(x), {"x": x * 2}))


@each_mode
def test_integers_numbers_and_empty_tensors(name):
    jacobian = getattr(ft, name)
    assert_same(
        jacobian(lambda p: (p[0] * p[1], p[1] + 1))((2.0, torch.tensor(3))), ((torch.tensor(3.0), None), None)
    )
    assert jacobian(lambda x: x.sum().expand(2))(x[:0]).shape == (2, 0)
    assert jacobian(lambda x: x[:0])(x).shape == (0, 3)
    assert jacobian(torch.argmax)(x) is None


@each_mode
@pytest.mark.parametrize("chunk_size", [None, 5])
def test_the_function_draws_and_writes_once(name, chunk_size):
    calls, ones = torch.zeros(()), torch.ones(16)

    def f(x):
        calls.add_(1)
        return F.dropout(x)

    assert_same(seeded(getattr(ft, name)(f, chunk_size=chunk_size), ones), seeded(F.dropout, ones).diag())
    assert calls == 1


@each_mode
def test_complex_values_are_refused(name):
    with pytest.raises(DifferentiationError, match=r"output\[1\] is c128\[3\]"):
        getattr(ft, name)(lambda x: (x, x * 1j))(x)
    with pytest.raises(DifferentiationError, match=r"args\[0\] is c128\[3\]"):
        getattr(ft, name)(torch.abs)(x * 1j)
