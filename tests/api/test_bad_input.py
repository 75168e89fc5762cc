"""Each error names its cause and the user's line, changes no argument, and leaves functrace working."""

import threading

import pytest
import torch

import functrace as ft
from functrace import errors
from tests.support.eager import assert_raises_like_eager, assert_same

X = torch.ones(2, 3)


@pytest.fixture(autouse=True)
def _still_works_afterwards():
    yield
    assert_same(ft.grad(lambda x: (x * x).sum())(X), 2 * X)
    assert type(X + 1) is torch.Tensor


def raises(error, cause):
    return pytest.raises(error, match=rf"{cause}[\s\S]*test_bad_input.py:\d+ in ")


@pytest.mark.parametrize(
    ("f", "found"),
    [
        (lambda x: x * 2, r"f32\[2,3\]"),
        (lambda x: x.sum().long(), r"i64\[\]"),
        (lambda x: x.sum() * 1j, r"c64\[\]"),
        (lambda x: (x.sum(), x), "tuple"),
        (lambda x: None, "NoneType"),
    ],
)
def test_grad_needs_a_real_scalar(f, found):
    with raises(RuntimeError, f"scalar, but it returned {found}"):
        ft.grad(f)(X)


def test_grad_needs_something_to_differentiate():
    with raises(errors.DifferentiationError, "No leaf"):
        ft.grad(torch.sum)(torch.arange(3))
    with raises(errors.StructureError, "argnums=1"):
        ft.grad(torch.sum, 1)(X)
    with raises(errors.DifferentiationError, "pair"):
        ft.grad(torch.sum, has_aux=True)(X)


@pytest.mark.parametrize(
    ("f", "other"),
    [
        (torch.add, torch.ones(4)),
        (torch.matmul, torch.ones(2, 3)),
        (torch.matmul, torch.ones(3, 2, dtype=torch.float64)),
        (torch.mul, torch.ones(3, device="meta")),
        (lambda x, y: x.long().add_(y), torch.ones(3)),
        (lambda x, y: x.sum(y), 5),
        (lambda x, y: x[y], torch.tensor([2])),
        (lambda x, y: x.t().view(y), 6),
    ],
)
def test_mismatches_raise_as_in_eager(f, other, backend):
    assert_raises_like_eager(f, X, other)


@pytest.mark.parametrize(
    ("cotangent", "cause"),
    [
        ([X], "structure"),
        ({"z": X}, "structure"),
        ({"y": X[0]}, r"cotangent\['y'\] is f32\[3\], but it must be f32\[2,3\]"),
        ({"y": X.double()}, "f64"),
        ({"y": X.to("meta")}, "meta"),
        ({"y": None}, "NoneType"),
    ],
)
def test_cotangents_must_mirror_the_output(cotangent, cause):
    _, pullback = ft.vjp(lambda x: {"y": x.sin()}, X)
    with raises(RuntimeError, cause):
        pullback(cotangent)


def test_tangents_must_mirror_the_primals():
    with raises(errors.StructureError, r"tangents\[0\] is f32\[3\]"):
        ft.jvp(torch.sin, (X,), (X[0],))
    with raises(errors.StructureError, "tuples"):
        ft.jvp(torch.sin, X, X)


def test_linear_transpose_needs_a_linear_function():
    for f in (torch.sin, lambda x: x * x, lambda x: 1 / x):
        with raises(errors.DifferentiationError, "not linear"):
            ft.linear_transpose(f, X)


def test_an_unsupported_operator_is_named():
    with raises(errors.UnsupportedError, "memory"):
        ft.jit(lambda x: x.data_ptr())(X)
    with raises(errors.UnsupportedError, "sparse"):
        ft.jit(lambda x: x.to_sparse())(X)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("transform", [ft.jit, ft.grad])
def test_sparse_and_nested_tensors_are_refused(transform):
    for tensor in (X.to_sparse(), X.to_sparse_csr(), torch.nested.nested_tensor([X, X[:1]])):
        with raises(errors.UnsupportedError, "dense tensors only"):
            transform(lambda x: x.sum())(tensor)


def test_a_leaked_tracer_says_where_it_was_made():
    leaked = []
    ft.vmap(lambda x: leaked.append(x.sin()) or x.sum())(X[None])
    uses = (
        lambda: leaked[0] + 1,
        lambda: ft.jit(torch.sin)(leaked[0]),
        lambda: ft.jit(lambda x: x + leaked[0])(X),
    )
    for use in (*uses, leaked[0].tolist, lambda: torch.cat([X, leaked[0]]), lambda: float(leaked[0][0, 0])):
        with raises(errors.LeakedTracerError, "outside") as caught:
            use()
        assert "leaked.append" in str(caught.value)


def test_other_threads_are_not_traced():
    seen = []

    def f(x):
        thread = threading.Thread(target=lambda: seen.append(torch.ones(2) + 1))
        thread.start()
        thread.join()
        return x.sum()

    ft.grad(f)(X)
    assert type(seen[0]) is torch.Tensor


@pytest.mark.parametrize("failure", ["python", "data"])
def test_arguments_are_unchanged_after_a_failure(failure, backend):
    def f(x, rows):
        x.mul_(2)
        if failure == "python":
            raise KeyboardInterrupt
        return x[rows]

    x = X.clone()
    with pytest.raises(KeyboardInterrupt if failure == "python" else IndexError):
        ft.jit(f)(x, torch.tensor([9]))
    assert_same(x, X)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev])
def test_reverse_mode_of_torch_func_inside_a_trace_names_the_way_out(transform):
    with pytest.raises(ft.errors.UnsupportedError, match=r"(?s)torch\.func.*Use functrace\.grad"):
        ft.jit(transform(torch.sum))(torch.ones(2))
