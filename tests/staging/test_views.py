"""Results that share memory with an operand or with each other."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import grad

import functrace as ft
from tests.support.eager import assert_same
from tests.support.uses import assert_use_matches_eager, leaves

ROW = torch.tensor(1)
VIEWS = {
    "row": lambda x: x[1],
    "strided": lambda x: x.t()[::2, 1:],
    "flat": lambda x: x.view(-1)[2:7],
    "diagonal": lambda x: x.diagonal(1),
    "windows": lambda x: x.unfold(1, 2, 2),
    "detached": lambda x: x.detach()[0],
    "by a tensor": lambda x: x[ROW][1::2],
    "windows by a tensor": lambda x: x[:, 1:][ROW].unfold(0, 2, 2),
    "diagonal of bits": lambda x: x.diagonal(1).view(torch.int64)[None].expand(1, 3),
    "bits": lambda x: x[1].view(torch.int64),
    "complex": lambda x: torch.view_as_complex(x.view(3, 2, 2)).conj().imag,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("of", ["argument", "captured", "result"])
@pytest.mark.parametrize("tracked", [False, True])
def test_a_write_to_a_view_shows_in_its_base(view, of, tracked):
    def run(wrap):
        w, seen = torch.randn(5, 4, dtype=torch.float64, requires_grad=tracked), []
        captured = (w * 1)[1:4]

        def f(x):
            base = {"argument": x, "captured": captured, "result": x + 1}[of]
            return view(base), base

        fast = wrap(f)
        for start in (0, 2, 1):
            x = (w * 1)[start : start + 3]
            part, base = fast(x)
            assert (base is x, base is captured) == (of == "argument", of == "captured")
            part.add_(1)
            seen.append((part.detach().clone(), base.detach().clone(), part.stride(), part.requires_grad))
            if tracked:
                seen.append(grad(base.sin().sum() + part.sum(), w, retain_graph=True))
        return seen

    assert_use_matches_eager(run)


@pytest.mark.parametrize("wrap", [ft.jit, ft.remat])
def test_the_same_tensor_twice_is_one_object(wrap):
    fast = wrap(lambda x: {"a": (y := x * 2), "b": [y, y.clone()]})
    for x in (torch.ones(2), torch.ones(2), torch.ones(2), *leaves((2,))):
        result = fast(x)
        assert result["a"] is result["b"][0] and result["a"].data_ptr() != result["b"][1].data_ptr()


def test_overlapping_views_of_a_tensor_that_is_not_returned(backend):
    def run(wrap):
        head, tail = wrap(lambda x: ((y := x * 2)[:3], y[2:]))(torch.ones(5))
        head.zero_()
        return head, tail

    assert_use_matches_eager(run)


def test_views_that_do_not_overlap_are_apart():
    columns = ft.jit(lambda x: (x * 2).unbind(1))(torch.ones(2, 3))
    assert [column.untyped_storage().nbytes() for column in columns] == [8] * 3


@pytest.mark.parametrize("of_argument", [False, True])
def test_gradients_in_views_that_other_results_depend_on(of_argument):
    def f(x):
        hidden = x if of_argument else x.sin()
        first = hidden[:, 0]
        corner = first[:1]
        return (first.square().sum() + corner.exp().sum()) * hidden.sum(), hidden, first, corner

    def run(wrap):
        (x,) = leaves((2, 3))
        y, hidden, first, corner = wrap(f)(x * 1)
        corner.register_hook(lambda g: g * 3)
        return grad(y + corner.sum(), [x, hidden, first], retain_graph=True), grad(corner.sum(), first)

    assert_use_matches_eager(run)


def test_a_view_of_an_expanded_argument():
    def run(wrap):
        x = leaves((3,))[0].expand(2, 3)
        return grad(wrap(lambda x: x[0, 1:])(x).sum(), x)

    assert_use_matches_eager(run)


def test_a_viewed_argument_is_not_donated(backend):
    x = torch.ones(1000)
    view, doubled = ft.jit(lambda x: (x[:2], x * 2), donate_argnums=0)(x)
    assert_same((view, doubled), (torch.ones(2), torch.full((1000,), 2.0)))


def test_a_constant_made_from_an_array_is_new_in_each_call():
    f = ft.jit(lambda: torch.from_numpy(np.ones(3))[1:])
    f().zero_()
    assert_same(f(), torch.ones(2, dtype=torch.float64))


@pytest.mark.parametrize(
    "f", [nn.Linear(3, 4), lambda x: (x * 2).transpose(0, 2), lambda x: x.sin().flatten(), lambda x: x.sum()]
)
@pytest.mark.parametrize("records", [False, True])
def test_any_result_can_be_written(f, records, backend):
    def run(wrap):
        x, w = torch.randn(2, 5, 3, requires_grad=True), torch.ones((), requires_grad=True)
        with torch.set_grad_enabled(records):
            # Eager allows no such write to a view made under no_grad. The compiler drops the clone.
            y = wrap(f if records else lambda x: f(x).clone())(x)
        y *= w
        return grad(y.relu_().sum(), [x, w], allow_unused=True)

    assert_use_matches_eager(run)


@pytest.mark.parametrize("tracked", [False, True])
def test_views_of_a_tensor_that_has_gaps(tracked, backend):
    def f(x):
        y = torch.empty_strided((3, 4), (10, 2), dtype=x.dtype).copy_(x)
        row = y[1]
        return y[1:], row, y[2].expand(2, 4), row.sum()

    def run(wrap):
        x = torch.randn(3, 4, dtype=torch.float64, requires_grad=tracked)
        rows, row, wide, total = wrap(f)(x)
        gradients = grad(total, [row, x]) if tracked else None
        rows.mul_(2)
        return rows, row, wide, wide.stride(), gradients

    assert_use_matches_eager(run)
