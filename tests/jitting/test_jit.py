"""When jit traces again, and when it does not."""

import types

import pytest
import torch

import functrace as ft
from tests.support.eager import assert_same

X = torch.arange(1.0, 4.0)
SCALE = 2.0


@pytest.fixture(autouse=True)
def _no_kernels(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")


def counted(f, **options):
    traces = []
    return ft.jit(lambda *args, **kwargs: traces.append(1) or f(*args, **kwargs), **options), traces


@pytest.mark.counts_traces
def test_one_trace_for_each_kind_of_call():
    f, traces = counted(lambda x, rate=1.0: x * rate)
    calls = [
        (X,),
        (X.double(),),
        (X[:2],),
        (torch.arange(6.0)[::2],),
        (X, 0.5),
        (X, 2),
        (X, True),
        (X.int(), 2.0),
    ]
    for args in calls + calls + [(X + 1,), (X, 0.25), (X, -0.0)]:
        assert_same(f(*args), args[0] * (args[1] if len(args) > 1 else 1.0))
    assert len(traces) == len(calls)
    assert f(X, -0.0).signbit().all()


def test_dict_order_is_part_of_the_key():
    f = ft.jit(lambda d: torch.stack(list(d.values())))
    assert_same(f({"a": X, "b": -X}), torch.stack([X, -X]))
    assert_same(f({"b": -X, "a": X}), torch.stack([-X, X]))


def test_static_arguments_by_position_or_name():
    def f(x, rate):
        assert type(rate) is float
        return x * rate

    for jitted in (ft.jit(f, static_argnums=1), ft.jit(static_argnames="rate")(f)):
        assert_same([jitted(X, 2.0), jitted(X, rate=3.0), jitted(X, 4.0)], [X * 2, X * 3, X * 4])


def scaled(x):
    return x * SCALE


def test_globals_of_called_functions_are_guarded(monkeypatch):
    f = ft.jit(lambda x: scaled(x) + 1)
    f(X)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert_same(f(X), X * 5 + 1)


@pytest.mark.counts_traces
def test_cells_containers_attributes_and_captured_tensors_are_guarded():
    shift, table, config = 1, {"w": torch.ones(3)}, types.SimpleNamespace(power=2)
    g = lambda x: (x * table["w"] + shift) ** config.power
    f, traces = counted(g)
    f(X)
    table["w"].mul_(3)
    assert_same(f(X), g(X))
    assert len(traces) == 1
    shift = 4
    assert_same(f(X), g(X))
    table["w"] = torch.full((3,), 7.0)
    assert_same(f(X), g(X))
    config.power = 3
    assert_same(f(X), g(X))
    table["w"].data = torch.ones(1, dtype=torch.float64)
    assert_same(f(X), g(X))


def test_a_captured_modules_mode_and_parameters_are_guarded():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout(1.0))
    f = ft.jit(lambda x: model(x))
    assert_same(f(X), torch.zeros(3))
    model.eval()
    assert_same(f(X), model(X))
    model[0].bias = torch.nn.Parameter(torch.ones(3))
    assert_same(f(X), model(X))


def test_ambient_modes_are_part_of_the_key():
    g = lambda x: (x[None].T @ x[None], torch.ones(1))
    f = ft.jit(g)
    f(X)
    with torch.autocast("cpu"):
        assert_same(f(X), g(X))
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(f(X), g(X))
    finally:
        torch.set_default_dtype(torch.float32)


def test_it_decorates_methods_and_keeps_names():
    class Model:
        gain = 2

        @ft.jit
        def predict(self, x):
            """Doubles."""
            return x * self.gain

    assert_same(Model().predict(X), X * 2)
    assert (Model.predict.__name__, Model.predict.__doc__) == ("predict", "Doubles.")


def test_clear_caches_forgets_traces():
    f, traces = counted(torch.sin)
    f(X)
    ft.clear_caches()
    f(X)
    assert len(traces) == 2
