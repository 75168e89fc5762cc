"""A transformed function passes for the function, and can be pickled and copied."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
from torch import nn

import functrace as ft
from tests.support.eager import assert_same

X = torch.arange(1.0, 4.0)
COPIES = [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))]
TRANSFORMS = {
    "jit": functools.partial(ft.jit, static_argnames="scale"),
    "grad": ft.grad,
    "value_and_grad": ft.value_and_grad,
    "vmap": functools.partial(ft.vmap, chunk_size=2),
    "remat": functools.partial(ft.remat, policy=ft.policies.save_only_these_names("h"), budget="1MiB"),
    "jacrev": ft.jacrev,
    "jacfwd": ft.jacfwd,
    "hessian": ft.hessian,
    "custom_jvp": ft.custom_jvp,
    "custom_vjp": ft.custom_vjp,
    "a stack": lambda f: ft.jit(ft.vmap(ft.grad(ft.remat(f)))),
}


@pytest.fixture(autouse=True)
def _no_kernels(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")


def energy(x: torch.Tensor, scale=2.0, self=1) -> torch.Tensor:
    """Of a spring."""
    return (x * x).sum() * scale * self


@ft.jit
@ft.grad
def force(x):
    return energy(x)


def identity(x):
    return x


def with_no_residuals(x):
    return x, None


def clipped(_, cotangent):
    return (cotangent.clamp(max=1),)


@pytest.mark.parametrize("name", [*TRANSFORMS, "make_ir"])
def test_it_keeps_the_name_docstring_and_signature(name):
    f = TRANSFORMS.get(name, ft.make_ir)(energy)
    for attribute in ("__name__", "__qualname__", "__module__", "__doc__"):
        assert getattr(f, attribute) == getattr(energy, attribute)
    assert inspect.signature(f) == inspect.signature(energy)
    assert inspect.unwrap(f) is energy and "energy" in repr(f)


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_copy_of_one_that_has_run_gives_the_same(name, duplicate):
    f = TRANSFORMS[name](energy)
    expected = f(X, scale=3.0, self=2)
    assert_same(duplicate(f)(X, scale=3.0, self=2), expected)


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_decorated_function_is_copied_by_name_and_custom_rules_come_along(duplicate):
    assert duplicate(force) is force
    f = ft.custom_vjp(identity)
    f.defvjp(with_no_residuals, clipped)
    assert_same(ft.grad(lambda x: energy(duplicate(f)(x)))(X), torch.ones(3))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))
        self.slope = ft.jit(ft.grad(self.score))

    def score(self, x):
        return (self.weight * x).sum()

    @functools.partial(ft.grad, argnums=1)
    def decorated_slope(self, x):
        return self.score(x)


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_transformed_method_follows_the_copy_of_its_module(duplicate):
    model = Model()
    model.slope(X)
    other = duplicate(model)
    other.weight.data.mul_(5)
    assert_same(
        [other.slope(X), other.decorated_slope(X), model.slope(X)], [other.weight] * 2 + [model.weight]
    )
