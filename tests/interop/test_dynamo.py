import copy
import importlib.metadata
import pkgutil
import tomllib
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import functrace as ft
from tests.models.architectures import ARCHITECTURES
from tests.support.eager import assert_same, fresh, seeded
from tests.support.modules import assert_trains_alike

GROUP = "torch_dynamo_backends"


@pytest.fixture(scope="module", autouse=True)
def _registered():
    """An installed package is found through its entry point. A bare checkout registers the same target."""
    if "functrace" not in importlib.metadata.entry_points(group=GROUP).names | set(
        torch.compiler.list_backends()
    ):
        project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
        torch._dynamo.register_backend(
            pkgutil.resolve_name(project["entry-points"][GROUP]["functrace"]), "functrace"
        )
    yield
    torch.compiler.reset()


def compiled(f, **settings):
    return torch.compile(f, backend="functrace", options={"backend": "torch"}, **settings)


def test_a_compiled_model_trains(backend):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 2))
    ours, x = torch.compile(copy.deepcopy(model), backend="functrace", fullgraph=True), torch.randn(8, 3)
    assert_trains_alike(ours, model, (x,))
    assert "Functrace" in ours(x).grad_fn.name()


def test_a_transformer():
    make_model, make_batch = ARCHITECTURES["gpt2"]
    model = make_model()
    assert_trains_alike(compiled(copy.deepcopy(model)), model, kwargs=make_batch(), loss=lambda x: x.loss)


def test_shapes_and_numbers_that_vary():
    def f(x, rate):
        return x.view(x.shape[0] // 2, -1).sum(1) * rate + x.shape[0]

    ours = compiled(f)
    for size, rate in [(4, 0.5), (6, 0.25), (8, 2.0), (8, 3.0)]:
        x = torch.randn(size, 3)
        assert_same(ours(x, rate), f(x, rate))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, cotangent):
        return -cotangent


def branches(x):
    y = x.sin()
    return y * 2 if y.sum() > 0 else y.exp()


def writes_through_a_view_of_a_result(x):
    y = x.t() * 2
    row, frozen = y[1], y.detach()[2]
    torch._dynamo.graph_break()
    row.mul_(3)
    return y * frozen


def scopes(x):
    with torch.no_grad():
        scale = x.abs().mean()
    with torch.autocast("cpu"):
        return (x @ x.t()).float() * scale


@pytest.mark.parametrize(
    "f",
    [
        branches,
        writes_through_a_view_of_a_result,
        scopes,
        lambda x: Reversed.apply(x).sin(),
        lambda x: checkpoint(lambda y: nn.functional.dropout(y).sin(), x, use_reentrant=False),
    ],
)
def test_values_and_gradients(f):
    def with_gradient(f, x):
        y = f(x.requires_grad_())
        return y, torch.autograd.grad(y.sum(), x)

    ours = compiled(f)
    for x in (torch.rand(2, 3), -torch.rand(2, 3)):
        assert_same(seeded(with_gradient, ours, x), seeded(with_gradient, f, x))


def test_a_view_of_an_argument_stays_one_across_a_graph_break():
    def f(x):
        x.add_(1)
        column = x[:, 1]
        torch._dynamo.graph_break()
        column.neg_()
        return x.sum(0)

    ours = compiled(f)
    for start in (0, 2):
        whole = torch.randn(4, 3)
        expected = fresh(whole)
        assert_same(ours(whole[start : start + 2]), f(expected[start : start + 2]))
        assert_same(whole, expected)


@pytest.mark.counts_traces
def test_torch_compile_elsewhere_causes_no_trace():
    """It counts its calls, and notes that count whenever a module is made."""
    layers, x, traces = nn.Sequential(nn.Tanh(), nn.ReLU()), torch.randn(3), []
    ours, theirs = (
        ft.jit(lambda x: traces.append(None) or layers[:1](x)),
        torch.compile(torch.sin, backend="eager"),
    )
    for _ in range(4):
        theirs(x)
        assert_same(ours(x), x.tanh())
    assert len(traces) == 1
