"""Faults that other tracers are reported to have, and more of the same kinds."""

import functools
import itertools

import pytest
import torch

import functrace as ft
from tests.reported import cases, variations
from tests.support.eager import assert_same, seeded

CASES = {
    name: case
    for module in (cases, variations)
    for name, case in vars(module).items()
    if isinstance(case, cases.Case)
}


def each(wanted):
    return pytest.mark.parametrize(
        "case", [pytest.param(x, id=name) for name, x in CASES.items() if wanted(x)]
    )


def test_each_kind_has_a_variation():
    reported = [case for case in CASES.values() if case.source]
    assert len(reported) == 24
    assert {case.kind for case in CASES.values() if not case.source} == {case.kind for case in reported}


@each(lambda case: True)
@pytest.mark.not_emulated(
    "the CPU sums the squares in float64, and CUDA in float32", cases=["std_at_extreme_scales"]
)
def test_values_and_writes(case, backend):
    (f, ours), (_, theirs) = case.build(), case.build()
    assert_same(seeded(ft.jit(f), *ours), seeded(f, *theirs))
    assert_same(ours, theirs)


def by_autograd(transform, case):
    f, args = case.build()
    inputs = [args[position].requires_grad_() for position in case.grad]
    output = seeded(transform(f), *args)
    cotangent = cases.normal(0, output.numel(), dtype=output.dtype).view_as(output)
    return cotangent, torch.autograd.grad(output, inputs, cotangent)


@each(lambda case: case.grad)
def test_gradients(case, backend):
    cotangent, expected = by_autograd(lambda f: f, case)
    f, args = case.build()
    assert_same(seeded(ft.grad(lambda *args: (f(*args) * cotangent).sum(), case.grad), *args), expected)
    assert_same(by_autograd(ft.jit, case)[1], expected)


@each(lambda case: case.kind == "vmap")
def test_vmap_equals_a_loop(case, backend):
    f, _ = case.build()
    in_dims, args = f.batch
    columns = [
        itertools.repeat(x) if dim is None else x.unbind(dim) for x, dim in zip(args, in_dims, strict=True)
    ]
    assert_same(ft.vmap(f, in_dims)(*args), torch.stack(list(map(f, *columns))))


@each(lambda case: case.kind == "cache")
@pytest.mark.parametrize("transform", [ft.jit, ft.remat])
def test_later_calls(case, transform, backend):
    f, args = case.build()
    transformed = functools.cache(transform)
    for function, arguments in [(f, args), *f.later]:
        assert_same(transformed(function)(*arguments), function(*arguments))


@each(lambda case: case.kind == "nested_grad")
@pytest.mark.parametrize("outer", [ft.jacfwd, ft.jacrev])
@pytest.mark.parametrize("inner", [ft.jacfwd, ft.jacrev])
def test_second_derivatives(case, outer, inner, backend):
    f, (x, *rest) = case.build()
    assert_same(outer(inner(f))(x, *rest), torch.autograd.functional.hessian(lambda x: f(x, *rest), x))
