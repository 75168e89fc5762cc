"""Scatters that run as native steps."""

import pytest
import torch

import functrace as ft
from tests.support.eager import assert_same


def on_cpu(f):
    return ft.jit(f, backend="cpu")


def scatters(x, index, source, dim):
    return [
        x.scatter(dim, index, source),
        x.scatter(dim, index, 2),
        x.scatter_add(dim, index, source),
        x.scatter_reduce(dim, index, source, "amax"),
        x.scatter_reduce(dim, index, source, "amin", include_self=False),
    ]


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_each_combiner_along_each_axis(dim):
    def f(x, index, source):
        vector = index[0, 0, : index.shape[dim]]
        expanded = vector.view(-1, *[1] * (2 - dim)).expand(index.shape)
        return scatters(x, index, source, dim) + scatters(x, expanded, source, dim)

    x, source = torch.randn(37, 6, 5).permute(2, 1, 0), torch.randn(5, 7, 40)
    x[1, 2, 3] = source[2, 1, 30] = torch.nan
    args = x, torch.randint(5, (4, 6, 35)), source
    assert_same(on_cpu(f)(*args), f(*args), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64], ids=str)
def test_the_last_write_to_a_position_stays(dtype):
    def f(x, rows, columns, values):
        return x.index_put((rows, columns), values), x.index_copy(1, columns, values.expand(3, -1, -1))

    x, values = torch.randint(2, (3, 4, 70)).to(dtype), torch.randint(2, (50, 70)).to(dtype)
    rows, columns = torch.randint(-3, 3, (50,)), torch.randint(4, (50,))
    put, copied = x.clone(), x.clone()
    for row, column, value in zip(rows, columns, values, strict=True):
        put[row, column] = copied[:, column] = value
    assert_same(on_cpu(f)(x, rows, columns, values), (put, copied), rtol=0, atol=0)


def test_sums_have_the_same_bits_on_any_number_of_threads():
    def f(x, index, source):
        flat = x.flatten().index_add(0, index.flatten(), source.flatten())
        return x.scatter_add(0, index, source), x.index_add(0, index[:, 0], source), flat

    args = torch.randn(9, 70), torch.randint(9, (3000, 70)), torch.randn(3000, 70)
    jitted, before = on_cpu(f), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = jitted(*args)
        torch.set_num_threads(3)
        assert_same(jitted(*args), expected, rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)
    assert_same(expected, f(*args), rtol=1e-4, atol=1e-4)


def test_sizes_may_vary():
    f = lambda x, index, source: x.index_add(1, index, source)
    jitted = on_cpu(f)
    for size in (20, 31, 45, 1):
        args = torch.randn(size + 3, 7), torch.randint(7, (size,)), torch.randn(size + 3, size)
        assert_same(jitted(*args), f(*args))


def test_an_index_is_checked_without_being_stored():
    f = lambda x, index, source: x.scatter_add(1, index, source)
    x, index, source = torch.zeros(50, 10), torch.randint(10, (50, 40)), torch.ones(50, 40)
    assert ft.explain(f, x, index, source, backend="cpu").peak_bytes < index.nbytes
    for bad in (-1, 10, 1 << 40):
        index[7, 9] = bad
        with pytest.raises(RuntimeError, match=f"index {bad} is out of bounds"):
            on_cpu(f)(x, index, source)


def test_a_reshape_that_strides_cannot_describe():
    f = lambda x, index, source: x.index_add(0, index.flip(0), source.T.reshape(4, 6))
    args = torch.randn(3, 6), torch.tensor([2, 0, 2, 1]), torch.randn(8, 3)
    assert_same(on_cpu(f)(*args), f(*args))
