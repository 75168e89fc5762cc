"""The caches are bounded, and keep nothing dead alive."""

import gc
import os
import sys
import weakref

import pytest
import torch
from torch import nn

import functrace as ft
from functrace.ir import Program
from functrace.runtime import executables
from tests.support.eager import assert_same

X = torch.ones(3)
pytestmark = pytest.mark.filterwarnings("ignore:jit keeps tracing")


@pytest.fixture(autouse=True)
def _no_kernels(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")


def assert_dead(references):
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


def weighted_by(weight):
    return lambda x: (x * weight).sum()


def with_rule(f):
    custom = ft.custom_vjp(f)
    custom.defvjp(lambda x: (f(x), x), lambda x, ct: (ct * f(x) * x,))
    return ft.grad(custom)


def test_a_function_and_what_it_captured_die():
    references = []
    looped = lambda f: lambda x: ft.scan(lambda c, _: (c + f(c), None), x, length=2)
    for transform in (ft.jit, ft.grad, ft.vmap, ft.remat, ft.hessian, with_rule, looped):
        weight = torch.ones(3)
        f = weighted_by(weight)
        for transformed in (transform(f), ft.jit(transform(f))):
            transformed(X), transformed(X)
        references += weakref.ref(f), weakref.ref(weight)
    del f, weight, transformed
    assert_dead(references)


class Model(nn.Linear):
    @ft.jit
    def predict(self, x):
        return self(x)


@pytest.mark.parametrize("grad_mode", [True, False])
def test_a_static_argument_dies_while_the_function_lives(grad_mode):
    apply, references = ft.jit(lambda f, x: f(x)), []
    for call in (
        lambda model: apply(model, X),
        lambda model: apply(model.forward, X),
        lambda model: apply(lambda x: model(x), X),
        lambda model: model.predict(X),
    ):
        model = Model(3, 3)
        with torch.set_grad_enabled(grad_mode):
            assert_same([call(model), call(model)], [model(X)] * 2)
        references += weakref.ref(model), weakref.ref(model.weight)
    del model
    assert_dead(references)


def test_a_replaced_capture_dies_with_the_next_call_of_any_kind():
    weight = torch.ones(())
    f, references = ft.jit(lambda x: x * weight), [weakref.ref(weight)]
    f(X), f(X[:2])
    weight = torch.zeros(())
    f(X)
    assert_dead(references)


@pytest.mark.counts_traces
def test_ten_thousand_calls_allocate_nothing_that_stays():
    f = ft.jit(ft.grad(lambda x, rate: (x * rate).sin().sum()), backend="cpu")
    counts = []
    for calls in (100, 10_000):
        for step in range(calls):
            f(X, step / 7)
        gc.collect()
        counts.append(sys.getallocatedblocks())
    assert counts[1] - counts[0] < 200


def test_many_shapes_leave_a_bounded_number_of_programs():
    f, counts = ft.jit(torch.abs), []
    for sizes in (range(270), range(270, 330)):
        for size in sizes:
            f(torch.empty(size))
        gc.collect()
        counts.append(sum(type(x) is Program for x in gc.get_objects()))
    assert counts[1] <= counts[0]
    assert executables.compiled.cache_info().currsize <= 256


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_a_kernel_is_unloaded_with_its_last_program():
    def mapped():
        gc.collect()
        with open("/proc/self/maps") as maps:
            return {line.split(maxsplit=5)[-1] for line in maps if os.environ["FUNCTRACE_CACHE_DIR"] in line}

    f, g = (ft.jit(lambda x, op=op: op(x).sum() * x, backend="cpu") for op in (torch.asinh, torch.atan))
    g(X)
    before = mapped()
    f(X)
    assert len(mapped() - before) == 1
    executables.compiled.cache_clear()  # as newer programs would
    del f
    assert mapped() <= before
    assert_same(g(X), X.atan().sum() * X)
