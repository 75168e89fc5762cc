import random

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from tests.support.eager import assert_matches_eager, assert_raises_like_eager, assert_same
from tests.support.layouts import assert_layouts_match_eager
from tests.support.programs import normal

block = normal(4, 3, 5)
rows = torch.tensor([2, 0, 2, 1])
grid = torch.tensor([[[0, 2], [1, 1]], [[2, 2], [0, 1]]])


def written(x, subscript, value):
    x = x.clone()
    x[subscript] = value
    return x


GROUPS = {
    "subscripts": lambda x, i: [
        x[i - 3],
        x[:, i],
        x[i, :, i.int()],
        x[None, 1:, i[:, None], i],
        x[..., [4, -1, 0]],
        x[i[:0]],
        x[i[0], 1:, i[1]],
        x[:, [i[0], i[1]]],
    ],
    "assignments": lambda x, i: [
        written(x, i[1:], x[:3].sin()),
        written(x, (slice(None), i), 2.5),
        written(x, (i[1:], slice(None), i[1:]), x[0, :, 0]),
        written(x, (..., i[0]), x[..., 0]),
        x.index_put((i, i), x[:, 0], accumulate=True),
        written(x, x > 0, 0.5),
        written(x, x[..., 0] > 0, x[0, 0]),
        x.index_put((x[:, 0, 0] > 0,), x[0], accumulate=True),
    ],
    "reads": lambda x, i: [
        x.index_select(0, i),
        x.index_select(-1, i[0]),
        x.gather(1, grid),
        x.gather(2, i.view(4, 1, 1).expand(4, 3, 1)),
        x.take(grid - 2),
        x.take_along_dim(i.view(4, 1, 1), 1),
        F.one_hot(i, 5),
    ],
    "writes": lambda x, i: [
        x.scatter(2, i[1:].view(1, 1, 3), x[:1, :1, :3].cos()),
        x.scatter(1, grid, -1.0),
        x.scatter(2, i.view(4, 1, 1).expand(4, 3, 1), x[..., :1].cos()),
        x.scatter_add(0, grid, x[:2, :2, :2].cos()),
        x.index_add(2, i, x[..., :4], alpha=0.5),
        x.index_copy(1, i[1:], x.cos()),
        x.index_fill(0, i, x[0, 0, 0]),
        x.index_fill(1, i[:2] - 3, 2.0),
        x.put(i, x[:, 0, 0], accumulate=True),
    ],
    "reducing writes": lambda x, i: [
        x.round().scatter_reduce(0, grid, x.flip(0).round()[:2, :2, :2], how, include_self=include_self)
        for how in ("sum", "mean", "amax", "amin")
        for include_self in (True, False)
    ],
    "embeddings": lambda x, i: [
        F.embedding(grid, x[0]),
        F.embedding(i.int(), x[0], padding_idx=-1),
        F.embedding(i, x[0], padding_idx=0, scale_grad_by_freq=True),
        F.embedding(i, x[0] * 1, max_norm=1.8),
    ],
    "data-dependent shapes": lambda x, i: [
        x[x > 0],
        x[:, x[0] > 9],
        x[x[:, 0, 0] > 0, 1:, 0],
        written(x, x > 0, x[x > 0] * 2),
        (x > 1).nonzero(),
        torch.where(i > 0),
        x.masked_select(x[0] < 0),
        x.masked_scatter(x[0] < 0, x.cos()),
        x.repeat_interleave(i, 0),
        i.bincount(minlength=2),
        i.bincount(x[:, 0, 0].detach()),
        x.detach().round().unique(return_inverse=True, return_counts=True),
        grid.unique_consecutive(return_counts=True),
        F.one_hot(i),
        i.unique(dim=0),
        x.tensor_split(i[1:3].cpu(), 2),
    ],
}


@pytest.mark.parametrize("f", GROUPS.values(), ids=GROUPS)
def test_matches_eager(f, backend):
    assert_matches_eager(f, block, rows)


def random_subscript(rng, shape):
    items, axis = [], 0
    while axis < len(shape) and rng.random() < 0.9:
        size = shape[axis]
        choices = [
            None,
            slice(None),
            slice(1, None, 2),
            -1,
            torch.tensor(-size),
            [size - 1, 0],
            torch.tensor([0, -1]),
            torch.tensor([[1], [0]]),
            torch.arange(size) < 2,
        ]
        items.append(rng.choice(choices))
        axis += items[-1] is not None
    if rng.random() < 0.3 and axis == len(shape):
        start = rng.randrange(len(items))
        items[start : start + 1] = [...]
    return tuple(items)


def check_subscript(x, subscript):
    assert_matches_eager(lambda x: [x[subscript], written(x, subscript, x[subscript].sin())], x)
    # The offset of a row chosen at run time is not known while tracing.
    if not any(isinstance(item, torch.Tensor) and not item.ndim for item in subscript):
        assert_layouts_match_eager(lambda x: x[subscript], x)


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_subscripts(seed, monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")
    rng = random.Random(seed)
    x = normal(3, 4, 3, 3).permute(rng.sample(range(4), 4))
    for _ in range(25):
        check_subscript(x, random_subscript(rng, x.shape))


def test_a_repeated_index_reads_the_old_row_and_passes_the_gradient_to_every_value(backend):
    assert_matches_eager(lambda x: written(x, [2, 0, 2, 2], x[[2, 0, 2, 2]] * 3 + 1), block)


@pytest.mark.not_emulated("on a GPU any of them may win")
def test_the_last_of_many_writes_to_one_position_wins(backend):
    index, values = torch.arange(60_000) % 3, torch.arange(60_000.0)
    assert_same(ft.jit(lambda x, i, v: x.scatter(0, i, v))(torch.zeros(3), index, values), values[-3:])


bad = torch.tensor([0, 9])
REFUSED = [
    lambda x: x[bad],
    lambda x: x[:, -bad],
    lambda x: x[bad[1]],
    lambda x: x[:0][bad],
    lambda x: x[bad.float()],
    lambda x: x[rows, bad],
    lambda x: x[bad > 0],
    lambda x: x[rows, rows, rows, rows],
    lambda x: x[rows[0], 0, 0, 0],
    lambda x: written(x, bad, 1.0),
    lambda x: written(x, rows, x[:2]),
    lambda x: written(x, rows, x.float()),
    lambda x: written(x, x > 0, x[0, 0, :2]),
    lambda x: written(x, x[0] > 0, 1.0),
    lambda x: F.embedding(bad, x[0]),
    lambda x: F.embedding(-rows, x[0]),
    lambda x: F.embedding(rows.short(), x[0]),
    lambda x: F.one_hot(bad, 9),
    lambda x: F.one_hot(-bad),
    lambda x: x.index_select(0, bad),
    lambda x: x.index_select(1, bad),
    lambda x: x.index_select(2, -rows),
    lambda x: x[0, 0].index_select(0, bad),
    lambda x: x.index_select(0, grid),
    lambda x: x.gather(0, grid + 2),
    lambda x: x.gather(0, -grid),
    lambda x: x.gather(0, rows),
    lambda x: x[:, :1].gather(0, grid),
    lambda x: x.scatter(1, grid + 1, 1.0),
    lambda x: x.scatter(1, grid, x[:1]),
    lambda x: x.scatter_add(1, grid, x.float()),
    lambda x: x.index_add(0, bad, x[:2]),
    lambda x: x.index_add(1, bad, x[:, :2]),
    lambda x: x[0, 0].index_add(0, bad, x[0, 0, :2]),
    lambda x: x.index_add(0, rows, x[:2]),
    lambda x: x.index_add(0, rows, x, alpha=1j),
    lambda x: x.index_copy(0, bad, x[:2]),
    lambda x: x.index_fill(0, bad, 1.0),
    lambda x: x.take(bad * 9),
    lambda x: x.masked_select(x),
    lambda x: x.masked_scatter(x > 0, x[0, 0]),
    lambda x: x.repeat_interleave(rows - 1, 0),
    lambda x: x.repeat_interleave(rows, 0, output_size=4),
    lambda x: x.put(torch.tensor([0]), torch.ones(1, dtype=torch.float16)),
    lambda x: (-rows).bincount(),
    lambda x: torch.index_select(x, 1, rows, out=x.new_zeros(1).expand(3)),
]


@pytest.mark.parametrize("f", REFUSED)
def test_refuses_what_eager_refuses(f, monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")
    assert_raises_like_eager(f, block)


@pytest.mark.parametrize("f", [lambda x, i: x[i].exp(), lambda x, i: written(x, i, 0.0)])
def test_a_cached_program_still_checks_its_indices(f, backend):
    jitted = ft.jit(f)
    jitted(block, rows)
    with pytest.raises(IndexError, match="index 40 is out of bounds for dimension 0 with size 4"):
        jitted(block, rows * 20)
    assert_same(jitted(block, rows), f(block, rows))


@pytest.mark.counts_traces
def test_zero_dim_indices_and_masked_assignments_read_no_value():
    calls = []

    def f(x, i):
        calls.append(None)
        x = x.clone()
        row = x[i]
        x[..., i] = 2.0
        row.neg_()
        x[x > 0.5] = 0.25
        return x, row, x[None, i, [0, 2], i]

    jitted, inputs = ft.jit(f), [(block + i, torch.tensor(i)) for i in (0, 3, -2)]
    results = [jitted(*args) for args in inputs]
    assert len(calls) == 1
    assert_same(results, [f(*args) for args in inputs])


def test_a_view_keeps_the_index_that_it_was_made_with():
    def f(x, i):
        row = x[i]
        i += 1
        row += 10
        return x[i], row

    assert_matches_eager(f, block, torch.tensor(1), grad=False)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_zero_dim_cpu_tensors_among_the_indices(device):
    def f(x, i, j):
        return x.index_put((i, j), x[0, 0]), x.index_put((j, i), torch.tensor(2.0).double(), True), x[j, i]

    args = block.to(device), torch.tensor(1), rows[1:].to(device)
    assert_same(ft.jit(f)(*args), f(*args))


def test_zero_dim_indices_and_masked_assignments_batch(backend):
    def f(x, i):
        return block[i].sin(), written(x, (i, slice(1, None)), x[0, :-1]), written(x, x > 0, 0.0)

    looped = [torch.stack(parts) for parts in zip(*map(f, block, rows - 2), strict=True)]
    assert_same(list(ft.vmap(f)(block, rows - 2)), looped)


def test_the_last_of_a_few_writes_to_a_long_tensor_wins(backend):
    index, values = torch.tensor([900, 5, 900]), torch.tensor([1.0, 2.0, 3.0])
    assert_matches_eager(lambda x: x.index_put((index,), values), torch.zeros(1000), grad=False)


def at_zero(x):
    return torch.zeros(x.shape, dtype=torch.long)


def column(x):
    return at_zero(x[:, 0])


ACCUMULATING = {
    "scatter_add": lambda x: torch.zeros_like(x).scatter_add(0, at_zero(x), x),
    "index_add": lambda x: torch.zeros_like(x).index_add(0, column(x), x),
    "index_add to a vector": lambda x: x.new_zeros(2).index_add(0, column(x), x[:, 0]),
    "index_add to a long vector": lambda x: x.new_ones(200_000).index_add(0, column(x) + 7, x[:, 0]),
    "index_put": lambda x: torch.zeros_like(x).index_put((column(x),), x, accumulate=True),
    "put": lambda x: x.new_zeros(2).put(at_zero(x), x / 64, accumulate=True),
    "sum": lambda x: x.scatter_reduce(0, at_zero(x), x, "sum", include_self=False),
    "mean": lambda x: x.scatter_reduce(0, at_zero(x), x * 64, "mean", include_self=False),
    "tied maxima": lambda x: torch.zeros_like(x).scatter_reduce(0, at_zero(x), x - x.detach() + 1, "amax"),
    "gather": lambda x: x.gather(0, at_zero(x)),
    "index_select": lambda x: x.index_select(0, column(x)),
    "take": lambda x: x.take(column(x)),
    "subscripts": lambda x: x[column(x), column(x)],
    "embedding": lambda x: F.embedding(column(x), x),
    "embedding by frequency": lambda x: F.embedding(column(x), x, scale_grad_by_freq=True),
    "max pooling": lambda x: F.adaptive_max_pool2d(x[None, :1, :1], 64),
}


@pytest.mark.parametrize("name", ACCUMULATING)
@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 1), (torch.bfloat16, 20), (torch.float16, 3)])
def test_many_half_precision_terms_in_one_place_are_rounded_once(name, dtype, width):
    f, x = ACCUMULATING[name], (torch.rand(3001, width) + 0.5).to(dtype)
    y, pullback = ft.vjp(f, x)
    exact, exact_pullback = torch.func.vjp(f, x.double())
    results = [y, *pullback(torch.ones_like(y))]
    expected = [exact, *exact_pullback(torch.ones_like(exact))]
    assert_same([z.double() for z in results], expected, rtol=torch.finfo(dtype).eps, atol=0)
