"""A change to what a function reads traces it again, and nothing else does."""

import collections
import dataclasses
import importlib
import os
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

import functrace as ft
from tests.state.read_cases import CASES, Box
from tests.support.eager import assert_same
from tests.support.traces import counting_traces

X = torch.arange(1.0, 4.0)


@pytest.fixture(autouse=True)
def _nothing_left_behind():
    yield
    os.environ.pop("A_RATE", None)
    vars(torch.nn.functional).pop("a_rate", None)


@pytest.mark.counts_traces
@pytest.mark.parametrize("name", CASES)
def test_a_change_traces_again_and_nothing_else_does(name):
    read, change = CASES[name]()
    f, traces = counting_traces(lambda x: x * read())
    seen = set()
    for k in (2, 3, 4):
        for _ in range(2):
            assert_same(f(X), X * read())
        before = len(traces)
        seen.add(f(X).sum().item())
        assert len(traces) == before
        change(k)
    assert len(seen) > 1


def test_a_relative_import(tmp_path, monkeypatch):
    (package := tmp_path / "a_package").mkdir()
    (package / "__init__.py").write_text(
        "def scaled(x):\n    from .settings import RATE\n    return x * RATE\n"
    )
    (package / "settings.py").write_text("RATE = 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    f = ft.jit(importlib.import_module("a_package").scaled)
    assert_same([f(X), f(X)], [X * 2] * 2)
    sys.modules.pop("a_package")
    settings = sys.modules["a_package.settings"]
    settings.RATE = 3
    assert_same(f(X), X * 3)
    del sys.modules["a_package.settings"]


def test_inference_mode():
    f = ft.jit(lambda x: x * torch.is_inference_mode_enabled())
    for mode, factor in [(torch.no_grad, 0), (torch.inference_mode, 1)]:
        with mode():
            assert_same(f(X), X * factor)


@pytest.mark.parametrize(
    "make",
    [
        lambda: dataclasses.make_dataclass("Batch", ["x"])(X),
        lambda: collections.namedtuple("Batch", "x")(X),
        lambda: X.as_subclass(type("Tagged", (torch.Tensor,), {})),
    ],
)
def test_the_class_of_an_argument(make):
    f, argument = ft.jit(lambda x, argument: x * argument.rate), make()
    for k in (2, 3):
        type(argument).rate = k
        assert_same(f(X, argument), X * k)


def test_a_key_of_an_argument():
    f, key = ft.jit(lambda parts: [box.rate * x for box, x in parts.items()]), Box()
    for key.rate in (2, 3):
        assert_same(f({key: X}), [X * key.rate])


def test_a_captured_parameter_can_be_swapped():
    layer = nn.Linear(3, 3)
    f = ft.jit(layer)
    f(X)
    torch.utils.swap_tensors(layer.bias, nn.Parameter(X.clone()))
    assert_same(f(X), layer(X))


def test_a_batch_that_is_a_userdict():
    batch, f = collections.UserDict(x=X), ft.jit(lambda batch: batch["x"] * 2)
    for k in range(3):
        batch["x"] = X + k
        assert_same(f(batch), (X + k) * 2)


@pytest.mark.parametrize("large", [lambda: [1.0] * 200_000, lambda: np.ones(5_000_000)])
def test_what_is_too_large_to_compare_is_traced_again(large):
    rates = large()
    f = ft.jit(lambda x: x * float(max(rates[-2:])))
    with pytest.warns(RuntimeWarning, match="`rates` is too large to compare"):
        for k in range(1, 10):
            rates[-1] = k
            assert_same(f(X), X * k)


@pytest.mark.counts_traces
def test_a_neighbour_that_no_code_reads_costs_no_trace():
    state, box = {"rate": 2, "step": 0}, types.SimpleNamespace(rate=3, step=0)
    f, traces = counting_traces(lambda x: x * state["rate"] * state.get("rate") * box.rate)
    for k in range(3):
        state["step"] = box.step = state[k] = k
        setattr(box, f"loss_{k}", k)
        assert_same(f(X), X * 12)
    assert len(traces) == 1


def test_guards_run_no_code_of_the_users():
    calls = []

    def noting(name, base):
        return lambda self, *args: (calls.append(name), getattr(base, name)(self, *args))[1]

    def loud(base):
        names = {"__len__", "__iter__", "__getitem__", "__eq__", "__getattribute__", "__repr__"} & set(
            dir(base)
        )
        return type(
            "Loud", (base,), {name: noting(name, base) for name in names} | {"__hash__": lambda self: 1}
        )

    key = loud(object)()
    things = [loud(list)([1]), loud(tuple)([1]), loud(dict)(a=1), loud(set)({1}), {key: 1}, loud(Box)()]
    f = ft.jit(lambda x: x * len([thing for thing in things if thing is not None]))
    calls.clear()
    assert_same([f(X), f(X), f(X)], [X * 6] * 3)
    assert calls == []
