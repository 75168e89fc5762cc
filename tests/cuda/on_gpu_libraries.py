"""Checks of the calls into cuBLAS, cuDNN and torch's own kernels for a real GPU, as plain functions of a device.

The tests run them on the virtual one.
"""

import contextlib
import functools

import torch
import torch.nn.functional as F

import functrace as ft

HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def normal(device, *shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def assert_close(ours, expected, roundings=2, dtype=None):
    """Dtypes and shapes are equal, and values within some roundings of the largest."""
    for x, y in zip(ours, expected, strict=True):
        tolerance = roundings * torch.finfo(dtype or y.dtype).eps * y.abs().max().item()
        torch.testing.assert_close(x, y, rtol=0, atol=tolerance)


def results_and_gradients(f, *args):
    leaves = [x.detach().requires_grad_() if x.is_floating_point() else x for x in args]
    y = f(*leaves)
    direction = normal(y.device, *y.shape, dtype=y.dtype, seed=9)
    return [
        y,
        *torch.autograd.grad(y, [x for x in leaves if x.requires_grad], direction, materialize_grads=True),
    ]


# Each reads a table at a vector of positions.
LOOKUPS = {
    "embedding": lambda table, i: F.embedding(i.view(2, -1), table).flatten(0, 1),
    "embedding with options": lambda table, i: F.embedding(i, table, padding_idx=1),
    "subscript": lambda table, i: table[i],
    "two subscripts": lambda table, i: table.unflatten(0, (2, -1))[i % 2, i // 2],
    "index_select": lambda table, i: table.index_select(0, i),
    "index_select of columns": lambda table, i: table.T.index_select(1, i).T,
    "gather by an expanded index": lambda table, i: table.gather(0, i[:, None].expand(-1, table.shape[1])),
    "gather": lambda table, i: table.gather(0, i[:, None].repeat(1, 2)),
    "take": lambda table, i: table.take(i),
}
# Each adds rows into a table.
ADDITIONS = {
    "index_add": lambda table, i, rows: table.index_add(0, i, rows),
    "index_put": lambda table, i, rows: table.index_put((i,), rows, accumulate=True),
    "scatter_add by an expanded index": lambda table, i, rows: table.scatter_add(
        0, i[:, None].expand_as(rows), rows
    ),
    "scatter_add": lambda table, i, rows: table.scatter_add(0, i[:, None].repeat(1, 2), rows),
}
# (the table's rows, its width, the positions): many wide rows, few rows of a long table, and a short table.
SIZES = ((5000, 32, 3200), (20000, 4, 1000), (6, 4, 1000))


def tokens(device, size, count):
    """Three in four are the same."""
    index = torch.randint(size, (count,), generator=torch.Generator().manual_seed(0))
    return index.where(torch.arange(count) % 4 == 0, 3).to(device)


def lookup_gradient(name, dtype, device, sizes=SIZES):
    """Against float64, since most of eager's own kernels round after each duplicate."""
    gradient = ft.jit(ft.grad(lambda table, i: (LOOKUPS[name](table, i) * 0.375).sum()), backend="cuda")
    for size, width, count in sizes:
        table, index = normal(device, size, width, dtype=dtype), tokens(device, size, count)
        exact = table.double().requires_grad_()
        (LOOKUPS[name](exact, index) * 0.375).sum().backward()
        if name.startswith("embedding"):
            (expected,) = torch.autograd.grad(
                (LOOKUPS[name](table.requires_grad_(), index) * 0.375).sum(), table
            )
            torch.testing.assert_close(gradient(table.detach(), index), expected, rtol=0, atol=0)
        if not name.startswith("embedding") or count > 3072:
            torch.testing.assert_close(gradient(table.detach(), index), exact.grad.to(dtype))


def addition(name, dtype, device, sizes=SIZES):
    for size, width, count in sizes:
        table, index = normal(device, size, width, dtype=dtype), tokens(device, size, count)
        rows = normal(device, count, width, dtype=dtype, seed=1).abs()
        exact = ADDITIONS[name](table.double(), index, rows.double())
        ours = ft.jit(ADDITIONS[name], backend="cuda")(table, index, rows)
        assert_close([ours], [exact.to(dtype)], roundings=1 if dtype.itemsize == 2 else 64)


@contextlib.contextmanager
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def deterministic_sums(device):
    """The setting counts when the function runs, whatever it was when that was traced."""
    table, index, rows = normal(device, 6, 4), tokens(device, 6, 4096), normal(device, 4096, 4, seed=1)
    for f in ADDITIONS.values():
        jitted = ft.jit(f, backend="cuda")
        jitted(table, index, rows)
        with deterministic():
            first = jitted(table, index, rows)
            assert all(torch.equal(jitted(table, index, rows), first) for _ in range(3))


# Each takes an addend [8], and stacks [3, 4, 16] and [3, 16, 8].
PRODUCTS = {
    "mm": lambda c, a, b, **options: torch.mm(a[0], b[0], **options),
    "bmm": lambda c, a, b, **options: torch.bmm(a, b, **options),
    "addmm": lambda c, a, b, **options: torch.addmm(c, a[0], b[0], **options),
    "addmm with factors": lambda c, a, b, **options: torch.addmm(
        c, a[0], b[0], beta=0.5, alpha=0.3, **options
    ),
    "baddbmm": lambda c, a, b, **options: torch.baddbmm(c.expand(3, 4, 8), a, b, alpha=0.25, **options),
    "baddbmm without its addend": lambda c, a, b, **options: torch.baddbmm(
        (c.detach() * torch.nan).expand(3, 4, 8), a, b, beta=0, alpha=0.25, **options
    ),
}


def matrices(device, dtype):
    shapes = (8,), (3, 4, 16), (3, 16, 8)
    return [normal(device, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def product(name, dtype, device):
    f, args = PRODUCTS[name], matrices(device, dtype)
    assert_close(results_and_gradients(ft.jit(f, backend="cuda"), *args), results_and_gradients(f, *args))


def wide_product(name, dtype, device):
    """Eager has no derivative for these, so the same product in float32 gives those."""
    f, args = functools.partial(PRODUCTS[name], out_dtype=torch.float32), matrices(device, dtype)
    widened = lambda *args: PRODUCTS[name](*(x.float() for x in args))
    y, *gradients = results_and_gradients(ft.jit(f, backend="cuda"), *args)
    assert_close([y, y], [f(*args), widened(*args)], roundings=16)
    assert_close(gradients, results_and_gradients(widened, *args)[1:])
    assert_close(ft.jvp(f, args, args), torch.func.jvp(widened, (*args,), (*args,)), roundings=16)
    for dims in ((0, 0, 0), (None, 0, None), (None, None, 0)):
        batch = [x if dim is None else torch.stack([x, x.flip(0)]) for x, dim in zip(args, dims, strict=True)]
        assert_close([ft.vmap(f, dims)(*batch)], [torch.vmap(widened, dims)(*batch)], roundings=16)


def max_pooling(memory_format, device):
    """Its windows overlap."""
    x = normal(device, 2, 8, 9, 9, dtype=torch.bfloat16).contiguous(memory_format=memory_format)
    f = lambda x: F.max_pool2d(x, 3, 1, 1)
    ours, eager = results_and_gradients(ft.jit(f, backend="cuda"), x), results_and_gradients(f, x)
    torch.testing.assert_close(ours, eager, rtol=0, atol=0)
    gradient = ft.grad(lambda x: f(x).square().sum())
    torch.testing.assert_close(
        ft.vmap(gradient)(torch.stack([x, -x])), torch.stack([gradient(x), gradient(-x)])
    )


def embedding_by_frequency(device):
    table, index = normal(device, 6, 4, dtype=torch.bfloat16), torch.full((3000,), 3, device=device)
    gradient = ft.grad(lambda table: F.embedding(index, table, scale_grad_by_freq=True).sum())
    assert_close([ft.jit(gradient, backend="cuda")(table)[3]], [torch.ones_like(table[3])], roundings=1)


def pooling_in_one_dimension(device):
    x, f = normal(device, 2, 6, 3).mT, lambda x: F.max_pool1d(x, 2)
    torch.testing.assert_close(ft.jit(f, backend="cuda")(x), f(x), check_stride=True)


def normalized(x, weight):
    return F.batch_norm(x, None, None, weight, weight, training=True).relu()


def channels_last_norm(device):
    """It is large enough to be split among blocks, whose kernels each widen it for themselves."""
    x = normal(device, 8, 16, 24, 24, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    weight = normal(device, 16, seed=1)
    exact = results_and_gradients(normalized, x.double(), weight.double())
    ours = results_and_gradients(ft.jit(normalized, backend="cuda"), x, weight)
    assert_close(
        ours, [y.to(like.dtype) for y, like in zip(exact, (x, x, weight), strict=True)], dtype=x.dtype
    )


def convolution_of_doubles(device):
    x, w = (normal(device, 2, 4, size, size, dtype=torch.float64) for size in (5, 3))
    x = x.contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(ft.jit(F.conv2d, backend="cuda")(x, w), F.conv2d(x, w), check_stride=True)


def _each(label, check, names, dtypes):
    return {
        f"{label}{name} in {short}": functools.partial(check, name, dtype)
        for name in names
        for short, dtype in dtypes.items()
    }


CHECKS = {
    **_each("gradient of ", lookup_gradient, LOOKUPS, {"bfloat16": torch.bfloat16, "float32": torch.float32}),
    **_each("", addition, ADDITIONS, {"bfloat16": torch.bfloat16, "float32": torch.float32}),
    "gradient of embedding by frequency": embedding_by_frequency,
    "deterministic sums": deterministic_sums,
    **_each("", product, PRODUCTS, HALVES),
    **_each("out_dtype of ", wide_product, PRODUCTS, HALVES),
    "max pooling": functools.partial(max_pooling, torch.contiguous_format),
    "max pooling, channels last": functools.partial(max_pooling, torch.channels_last),
    "batch norm, channels last": channels_last_norm,
    "max pooling in one dimension": pooling_in_one_dimension,
    "convolution of doubles": convolution_of_doubles,
}
