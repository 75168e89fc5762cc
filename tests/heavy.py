"""The checks that need minutes, or about 10 GiB of memory. `make test-heavy` runs them."""

import gc
from pathlib import Path

import pytest
import torch

import functrace as ft
from functrace.errors import UnsupportedError
from functrace.tracing import limits
from tests.support.eager import assert_same

X = torch.ones(3)
ROWS, COLUMNS = 2**15 + 3, 2**16 + 5
LAST = ROWS * COLUMNS - 1


@pytest.fixture(scope="module")
def large():
    """More than 2**31 elements, in a pattern that a wrapped index would not repeat."""
    rows, columns = (
        (torch.arange(size) % period).to(torch.int8) for size, period in ((ROWS, 7), (COLUMNS, 11))
    )
    x = rows[:, None] + columns
    x[-1, -2] = 100
    return x


LARGE = {
    "pointwise": lambda x: x * 3 + 1,
    "transposed": lambda x: x.t() - x[:, 0],
    "strided": lambda x: x.view(-1)[5 :: 2**20] + 1,
    "total": lambda x: (x.amax(), x.sum(dtype=torch.int8)),
    "rows": lambda x: x - x.amax(1, keepdim=True),
    "columns": lambda x: x.amax(0),
    "argmax": lambda x: x.view(-1).argmax(),
    "gather": lambda x: x.view(-1)[torch.tensor([0, 2**31, LAST - 1, -2])] + 1,
    "scatter": lambda x: x.view(-1).index_fill(0, torch.tensor([2**31 + 1, LAST, LAST]), 50),
    "flip": lambda x: x.view(-1).flip(0) + 1,
    "concatenation": lambda x: torch.cat([x[1:], x[:1] + 1]),
    "scan": lambda x: ft.scan(lambda c, row: (c, row + c), x[0], x)[1],
}


@pytest.mark.parametrize("name", LARGE)
def test_more_than_2_to_the_31_elements(name, large):
    expected = large + large[0] if name == "scan" else LARGE[name](large)
    actual = ft.jit(LARGE[name], backend="cpu")(large)
    pairs = zip(actual, expected, strict=True) if name == "total" else [(actual, expected)]
    assert all(x.dtype == y.dtype and torch.equal(x, y) for x, y in pairs)
    ft.clear_caches()


def test_a_sum_and_a_gradient_over_more_than_2_to_the_31_elements(large):
    f = ft.jit(ft.value_and_grad(lambda w, x: (x * w).sum()), backend="cpu")
    value, gradient = f(torch.ones(COLUMNS, dtype=torch.float64), large)
    expected = sum(part.sum(0) for part in large.split(256)).double()
    assert_same([value, gradient], [expected.sum(), expected], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:jit keeps tracing")
def test_two_thousand_shapes_with_kernels_of_their_own():
    f, resident, mappings = ft.jit(lambda x: x * x + 1, backend="cpu"), [], []
    for sizes in (range(1, 1201), range(1201, 2001)):  # the first part fills every cache
        for size in sizes:
            assert (f(torch.ones(size)) == 2).all()
        gc.collect()
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096)
        mappings.append(len(Path("/proc/self/maps").read_text().splitlines()))
    print(f"resident bytes {resident}, mappings {mappings}")
    assert resident[1] - resident[0] < 8 << 20 and mappings[1] - mappings[0] < 50


def test_a_runaway_loop_meets_the_real_limit():
    def f(x):
        while True:
            x = x + 1

    with pytest.raises(UnsupportedError, match=r"(?s)500,000 equations.*scan"):
        ft.jit(f)(X)


@pytest.mark.parametrize(
    "nest",
    [
        lambda f: lambda x: ft.cond(x[0] > 0, f, torch.cos, x),
        lambda f: lambda x: ft.scan(lambda c, _: (f(c), None), x, length=1)[0],
    ],
)
def test_nesting_works_up_to_the_limit(nest):
    f = torch.sin
    for _ in range(limits.MAX_DEPTH - 1):
        f = nest(f)
    assert_same(ft.jit(f, backend="torch")(X), X.sin())
