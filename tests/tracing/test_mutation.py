import pytest
import torch

import functrace as ft
from functrace.errors import UnsupportedError
from tests.support.eager import assert_matches_eager, assert_raises_like_eager, assert_same, fresh
from tests.support.programs import normal

matrix = normal(4, 3)


def shifted_history(x):
    older = x[:-2].clone()
    x[2:] = older
    return x.mean(1)


def chain_of_views(x):
    column = x.t()[1]
    before = column * 1
    x.view(2, 6)[1, 1:].mul_(2)
    column[::2] += x[0, 0].clone()
    x[1] -= x[2]
    return before, column, x


def into_out(x):
    total, resized = x.new_zeros(()), x.new_empty(0)
    torch.add(3, 0.25, out=total)
    torch.cat([x, x], out=resized)
    torch.mul(x[0], total, out=x[1])
    torch.index_select(resized, 0, torch.tensor([7, 0]), out=x[2:])
    return resized


def rotation(x):
    turn = torch.zeros(2, 2, dtype=x.dtype)
    turn[0, 0] = turn[1, 1] = x[0, 0].cos()
    turn[1, 0] = x[0, 0].sin()
    turn[0, 1] = -x[0, 0].sin()
    return turn


def fill_expanded(x):
    x[:1, 1:].expand(5, 2).fill_(3)
    x[2:3].expand(2, 3).zero_()


def under_no_grad(x):
    y = x * 2
    with torch.no_grad():
        y[1:].mul_(x[1:])
    return y.sin()


def through_detach(x):
    y = x * 2
    y.detach()[0].exp_()
    y.data[:, 1] = x[:, 2]
    return y.sin() + y.detach()


@pytest.mark.parametrize("f", [shifted_history, chain_of_views, into_out, fill_expanded])
def test_writes_to_an_argument(f, backend):
    assert_matches_eager(f, matrix, grad=False)


@pytest.mark.parametrize("f", [shifted_history, chain_of_views, rotation, under_no_grad, through_detach])
def test_gradients_through_writes(f, backend):
    assert_matches_eager(lambda x: f(x.clone()), matrix)


def interleaved(a, b):
    b.neg_()
    a.clamp_(min=-0.25)
    b += 10
    return a.sum(0) + b.sum()


SHARINGS = [
    lambda x: (x[:4], x[4:8]),
    lambda x: (x[:4], x[:4]),
    lambda x: (x[:4], x[1:5]),
    lambda x: (x[:4], x[2:6]),
    lambda x: (x[2:6], x[:4]),
    lambda x: (x[:4], x[:4].clone()),
    lambda x: (x, x[:, 1]),
    lambda x: (x[::2], x[1::2].t()),
]


def test_one_jitted_function_follows_each_call_s_sharing(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")
    jitted = ft.jit(interleaved)
    for share in SHARINGS * 2:
        ours, theirs = normal(8, 3), normal(8, 3)
        assert_same(jitted(*share(ours)), interleaved(*share(theirs)))
        assert_same(ours, theirs)


@pytest.mark.parametrize("transform", [ft.jit, lambda f: ft.jit(lambda *args: ft.vjp(f, *args)[0])])
def test_a_captured_tensor_that_shares_memory_with_an_argument(transform, backend):
    ours, theirs = fresh(matrix), fresh(matrix)
    jitted = transform(lambda column: interleaved(ours, column))
    for _ in range(2):
        assert_same(jitted(ours[:, 1]), interleaved(theirs, theirs[:, 1]))
        assert_same(ours, theirs)


def test_rows_chosen_at_run_time_cannot_be_told_apart_by_an_inner_transform():
    def f(x, i, j):
        return ft.vjp(interleaved, x[i], x[j])[0]

    with pytest.raises(UnsupportedError, match="shares memory"):
        ft.jit(f)(fresh(matrix), torch.tensor(0), torch.tensor(1))


@pytest.mark.parametrize("transform", [ft.jit, ft.grad, lambda f: ft.grad(ft.remat(f))])
def test_a_write_is_applied_once(transform):
    count = torch.zeros(())

    def f(x):
        count.add_(1)
        return (x * count).sin().sum()

    transformed = transform(f)
    for calls in (1, 2):
        transformed(matrix)
        assert count == calls


def test_nothing_is_written_by_a_call_that_fails(backend):
    count = torch.zeros(())

    @ft.jit
    def f(x, index):
        x.mul_(2)
        count.add_(1)
        return x[index]

    x = fresh(matrix)
    for index in (torch.tensor([4]), torch.tensor([0.5])):
        with pytest.raises(IndexError):
            f(x, index)
    assert_same((x, count), (matrix, torch.zeros(())))
    assert_same(f(x, torch.tensor([3])), matrix[3:] * 2)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[1:].copy_(x[:-1]),
        lambda x: x.add_(x[0]),
        lambda x: x[:3].mul_(x[:3].t()),
        lambda x: torch.sin(x[1:], out=x[:-1]),
        lambda x: torch.cat([x[:2], x[2:]], out=x),
        lambda x: x.index_add_(0, torch.arange(4), x),
        lambda x: x.index_put_((torch.tensor([1, 0]),), x[:2]),
        lambda x: x[:1].expand(4, 3).add_(1),
        lambda x: x.long().add_(x),
        lambda x: x[0].add_(x),
    ],
)
def test_refuses_the_writes_that_eager_refuses(f):
    assert_raises_like_eager(f, matrix)


def test_overlap_between_arguments_is_refused_even_after_a_call_without_any():
    f, x = ft.jit(lambda a, b: a.add_(b)), fresh(matrix)
    f(x[:2], x[2:])
    with pytest.raises(RuntimeError, match="single memory location"):
        f(x[:2], x[1:3])


def test_the_overlaps_that_eager_allows():
    def f(x):
        x.add_(x)
        x[:, 0] += x[:, 1]
        x[1].fill_(x[1, 1])
        x.masked_fill_(x > 1, x[0, 0].clone())
        x[torch.tensor(0)] += x[torch.tensor(2)]
        return torch.mul(x, x, out=x)

    assert_matches_eager(f, matrix, grad=False)


STRIDED_OVERLAPS = {
    "behind": (lambda x: x[0, 2::2].add_(x[0, :-2:2]), True),
    "shifted right": (lambda x: x[:, 1:].copy_(x[:, :-1]), True),
    "its own first column": (lambda x: x.sub_(x[:, :1]), True),
    "ahead": (lambda x: x[0, :-2:2].add_(x[0, 2::2]), False),
    "interleaved": (lambda x: x[:, 1::2].mul_(x[:, ::2]), False),
    "filled with its first column": (lambda x: x.copy_(x[:, :1]), False),
}


@pytest.mark.parametrize(("f", "is_refused"), STRIDED_OVERLAPS.values(), ids=STRIDED_OVERLAPS)
def test_a_strided_operand_that_eager_reads_after_writing_it_is_refused(f, is_refused):
    x, fast = torch.arange(1.0, 13.0).view(2, 6), ft.jit(f, backend="torch")
    if is_refused:
        with pytest.raises(ft.errors.UnsupportedError, match="just written"):
            fast(x)
    else:
        torch.testing.assert_close(fast(x.clone()), f(x.clone()))
