"""torch's own tracers cannot see a kernel, so they get the plain function or an error."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import functrace as ft
from tests.support.eager import assert_same

X = torch.arange(3.0)


def with_fake_tensors(f):
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert f(X).shape == X.shape
    return f


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "record", [lambda f: torch.jit.trace(f, X), lambda f: make_fx(f)(X), with_fake_tensors]
)
def test_a_recorder_sees_through_jit_and_is_refused_by_the_rest(record):
    f = ft.jit(lambda x: x.sin() * 2, backend="cpu")
    f(X)
    assert_same(record(lambda x: f(x))(X + 1), (X + 1).sin() * 2)
    with pytest.raises(ft.errors.UnsupportedError, match="make_fx"):
        record(lambda x: ft.vmap(f)(x))


def test_torch_compile_around_a_transform_and_inside_one(monkeypatch):
    distribution = torch.distributions.Distribution
    monkeypatch.setattr(distribution, "_validate_args", distribution._validate_args)  # compile turns it off
    compiled = lambda f: torch.compile(f, backend="eager")
    f = lambda x: x.sin().sum()
    by_vjp = lambda x: ft.vjp(f, x)[1](x.new_ones(()))[0]
    for gradient in (*map(compiled, (ft.grad(f), ft.jit(ft.grad(f)), by_vjp)), ft.grad(compiled(f))):
        assert_same(gradient(X), X.cos())
