"""Symbolic sizes in listings, in the checker and in `explain`."""

import re

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.ir import Var
from functrace.ir.checker import InvalidProgram, checked

pytestmark = pytest.mark.counts_traces
WEIGHT = torch.ones(256, 8)


def pooled(x):
    return (x @ WEIGHT).tanh()[1:].mean(0)


def seen_twice(f):
    jitted = ft.jit(f)
    jitted(torch.ones(5, 256)), jitted(torch.ones(6, 256))
    return jitted


def test_the_listing_has_symbols_only_where_sizes_have_varied():
    x = torch.ones(7, 256)
    text = str(ft.make_ir(seen_twice(pooled))(x))
    assert "a: f32[n,256]" in text and "f32[n-1,8]" in text and not re.search(r"\bn:", text)
    assert "a: f32[7,256]" in str(ft.make_ir(ft.jit(pooled))(x))
    assert "a: f32[n,m]" in str(ft.make_ir(ft.jit(torch.sin, dynamic=True))(x))


def test_the_checker_tells_two_symbols_apart():
    program = ft.make_ir(ft.jit(torch.sin, dynamic=True))(torch.ones(3, 4))
    (equation,) = program.equations
    transposed = Var(equation.outputs[0].type.with_shape(equation.outputs[0].shape[::-1]))
    with pytest.raises(InvalidProgram):
        checked(program.replace(equations=[equation.replace(outputs=[transposed])], outputs=[transposed]))


def test_explain_lists_the_symbols_and_the_lines_that_assume_or_fix_them():
    def f(batch, steps):
        x = batch["x"]
        if len(x.T) > 3:
            x = x + 1
        if x.shape[0] > 4:
            x = x * steps
        return x.softmax(0)

    report = ft.explain(ft.jit(f, dynamic=True), {"x": torch.ones(9, 5)}, 3)
    first = f.__code__.co_firstlineno
    assert report.sizes == (
        "n is dimension 0 of `batch['x']`, here 9",
        "m is dimension 1 of `batch['x']`, here 5",
        "k is `steps`, here 3",
        f"fixed: m == 5  # test_symbolic_reports.py:{first + 2}",
        f"assumed: n >= 5  # test_symbolic_reports.py:{first + 4}",
    )
    assert report.sizes[3] in str(report) and "here 9" in report._repr_html_() and "f32[n,5]" in str(report)


@pytest.mark.parametrize("name", ["cpu", "cuda", "torch"])
def test_its_figures_are_those_of_the_call(name):
    f = ft.grad(lambda x: F.layer_norm(x @ WEIGHT, (8,)).softmax(1).square().mean())
    x = torch.ones(300, 256)
    symbolic, fixed = (ft.explain(ft.jit(f, dynamic=flag), x, backend=name) for flag in (True, False))
    assert (
        symbolic.sizes and not fixed.sizes and type(symbolic.peak_bytes) is type(symbolic.operations) is int
    )
    assert len(symbolic.kernels) == len(fixed.kernels)
    assert symbolic.peak_bytes == pytest.approx(fixed.peak_bytes, rel=0.05)
