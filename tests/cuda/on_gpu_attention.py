"""Checks of attention, dropout and seeding against eager on the same GPU, as plain functions of a device."""

import functools
import operator

import optree
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import functrace as ft
from functrace.errors import UnsupportedError

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
RATE = 0.25  # some versions of cuDNN take only sixteenths
attend = F.scaled_dot_product_attention


def normal(device, *shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(device, dtype)


def qkv(device, heads=(4, 4, 4), lengths=(24, 24), widths=(16, 16), dtype=torch.bfloat16):
    """With the positions before the heads in memory, as they come from a projection."""
    sizes = zip((lengths[0], lengths[1], lengths[1]), heads, (widths[0], *widths), strict=True)
    return [normal(device, 2, *size, dtype=dtype, seed=i).transpose(1, 2) for i, size in enumerate(sizes)]


def assert_close(actual, expected):
    """Within a few roundings of each tensor's largest element, since a GPU sums gradients in any order."""
    for got, wanted in zip(optree.tree_leaves(actual), optree.tree_leaves(expected), strict=True):
        tolerance = max(4 * torch.finfo(wanted.dtype).eps, 1e-4) * wanted.abs().max().item()
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance)


def eager_step(f, *args):
    """The result, the gradients for a cotangent that has no layout in common with it, and the next draw."""
    leaves = [x.detach().requires_grad_() for x in args]
    torch.manual_seed(3)
    out = f(*leaves)
    ct = normal(out.device, *reversed(out.shape), dtype=out.dtype).permute(*reversed(range(out.ndim)))
    return out, torch.autograd.grad(out, leaves, ct), torch.rand(2, device=out.device)


def jitted_step(f, *args):
    def step(*args):
        out, pullback = ft.vjp(f, *args)
        return out, pullback(ct)

    with torch.no_grad():
        like = f(*args)
    ct = normal(like.device, *reversed(like.shape), dtype=like.dtype).permute(*reversed(range(like.ndim)))
    torch.manual_seed(3)
    return *ft.jit(step)(*args), torch.rand(2, device=like.device)


def assert_matches(f, *args, reference=None):
    """In one program and under autograd."""
    expected = eager_step(reference or f, *args)
    for actual in (jitted_step(f, *args), eager_step(ft.jit(f), *args)):
        assert_close(actual, expected)
        assert reference or actual[0].stride() == torch.empty_like(expected[0]).stride()


def _unaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


# name -> (the function, the options of `qkv`, the kernels that take it)
_ALL = tuple(BACKENDS)
VARIANTS = {
    "causal": (functools.partial(attend, is_causal=True), {}, _ALL),
    "contiguous": (lambda *xs: attend(*(x.contiguous() for x in xs), scale=0.3), {"lengths": (5, 40)}, _ALL),
    "copied": (lambda q, k, v: attend(_unaligned(q).clone(), k, v), {"dtype": torch.float16}, _ALL),
    "dropout": (functools.partial(attend, dropout_p=RATE, is_causal=True), {}, _ALL),
    "grouped": (functools.partial(attend, enable_gqa=True), {"heads": (4, 2, 2)}, ("flash", "cudnn")),
    "odd width": (attend, {"widths": (12, 12)}, ("flash",)),
    "narrow values": (attend, {"widths": (16, 8)}, ("cudnn", "efficient")),
    "float32": (functools.partial(attend, is_causal=True), {"dtype": torch.float32}, ("efficient",)),
    "mask": (
        lambda q, k, v: attend(
            q, k, v, q.detach()[:, :1, :, :1] > k.detach()[:, :1, :, 0][:, :, None] - 2, RATE
        ),
        {"lengths": (24, 19)},
        ("cudnn", "efficient"),
    ),
    "learned mask": (
        lambda q, k, v: attend(q, k, v, q[0, 0] @ k[0, 0].mT / 8, RATE),
        {"lengths": (24, 19)},
        ("efficient",),
    ),
}


def variant(name, kernel, device):
    f, options, _ = VARIANTS[name]
    with sdpa_kernel(BACKENDS[kernel]):
        assert_matches(f, *qkv(device, **options))


def _dropped(q, k, v):
    return attend(q, k, v, dropout_p=RATE).sin()


def recomputed(kernel, device):
    with sdpa_kernel(BACKENDS[kernel]):
        assert_matches(ft.remat(_dropped), *qkv(device), reference=_dropped)


def batched(kernel, device):
    """With a draw for each example, it equals one call on the whole batch."""
    q, k, v = qkv(device)
    queries = torch.stack([q, -q, q.cos()])

    def whole(queries, k, v):
        return _dropped(queries.flatten(0, 1), k.repeat(3, 1, 1, 1), v.repeat(3, 1, 1, 1)).view(queries.shape)

    def loss(q):
        return ft.remat(_dropped)(q, k, v).float().sum()

    with sdpa_kernel(BACKENDS[kernel]):
        assert_matches(
            ft.vmap(_dropped, (0, None, None), randomness="different"), queries, k, v, reference=whole
        )
        torch.manual_seed(3)
        actual = ft.vmap(ft.grad(loss), randomness="different")(queries)
        torch.manual_seed(3)
        assert_close(
            actual, torch.autograd.grad(whole(queries.requires_grad_(), k, v).float().sum(), queries)
        )


def many_cotangents(kernel, device):
    """Each must meet the one mask of the forward call."""
    q, k, v = qkv(device)
    f = lambda v: _dropped(q, k, v).float().mean((1, 2, 3))
    with sdpa_kernel(BACKENDS[kernel]):
        torch.manual_seed(3)
        actual = ft.jacrev(f)(v)
        torch.manual_seed(3)
        assert_close(actual, torch.autograd.functional.jacobian(f, v))


def higher_orders(device):
    """Eager has these only for the products."""

    def derivatives(t, q, k, v):
        f = lambda q: attend(q, k, v).float().sin()
        gradient = t.grad(lambda q: f(q).sum())
        return t.jvp(f, (q,), (q,)), t.grad(lambda q: gradient(q).float().square().sum())(q)

    for dtype in (torch.float32, torch.bfloat16):
        operands = qkv(device, lengths=(5, 8), dtype=dtype)
        with sdpa_kernel(SDPBackend.MATH):
            expected = derivatives(torch.func, *(x.float() for x in operands))
        assert_close(
            *optree.tree_map(operator.methodcaller("to", dtype), (derivatives(ft, *operands), expected))
        )


def captured(kernel, device):
    """Each replay of a graph draws as a call would."""
    f = ft.jit(ft.grad(lambda *xs: _dropped(*xs).float().sum(), (0, 1, 2)))
    operands, graph = qkv(device), torch.cuda.CUDAGraph()
    with sdpa_kernel(BACKENDS[kernel]):
        torch.manual_seed(3)
        expected = [f(*operands) for _ in range(3)]
        with torch.cuda.graph(graph):
            gradients = f(*operands)
    torch.manual_seed(3)
    for wanted in expected:
        graph.replay()
        assert_close(gradients, wanted)


def encoder_layer(device):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, RATE, batch_first=True, device=device)
    padding = torch.arange(10, device=device) >= torch.tensor([[10], [6]], device=device)
    f = lambda x: layer(x, src_key_padding_mask=padding)
    assert_matches(f, normal(device, 2, 10, 16, dtype=torch.float32))


def _in_layouts(x):
    h = x * 2
    views = x, x.t(), h[1:], h[:, ::2], h[:, 1:].t(), h[:1].expand(4, -1), x[1:].clone(), h.flatten()[2:-2]
    return [F.dropout(view, 0.3) for view in views]


def dropout(device):
    """The kernel's mask depends on its operand's strides and alignment."""

    def f(x):
        others = [
            F.dropout(x, 0.0),
            F.dropout(x, 1.0),
            F.dropout(x * 2, 0.3, inplace=True),
            F.dropout1d(x, 0.3),
        ]
        return torch.cat([y.flatten() for y in _in_layouts(x) + others])

    for dtype in (torch.bfloat16, torch.float64):
        x = normal(device, 17, 33, dtype=dtype)
        assert_matches(f, x)
    assert_matches(ft.remat(lambda x: f(x).sin()), x, reference=lambda x: f(x).sin())


def batched_dropout(device):
    f, x = lambda x: F.dropout(x, 0.3).sin(), normal(device, 4, 64, dtype=torch.float32)
    for randomness in ("same", "different"):
        ours = ft.vmap(ft.remat(f), randomness=randomness)
        assert_matches(ours, x, reference=torch.vmap(f, randomness=randomness))


def seeding(device):
    """The first call's seeding changes nothing, and must still be noticed."""

    def seeds():
        torch.cuda.manual_seed(7)
        return torch.rand(4, device=device)

    expected, jitted = (seeds(), torch.rand(4, device=device)), ft.jit(seeds)
    torch.cuda.manual_seed(7)
    for _ in range(3):
        assert_close((jitted(), torch.rand(4, device=device)), expected)
    try:
        ft.jit(lambda: (seeds(), seeds()))()
    except UnsupportedError:
        assert_close(torch.rand(4, device=device), expected[0])
    else:
        raise AssertionError("seeding after a draw was not refused")


CHECKS = {
    **{
        f"{kernel} attention, {name}": functools.partial(variant, name, kernel)
        for name, (_, _, kernels) in VARIANTS.items()
        for kernel in kernels
    },
    **{
        f"{kernel} attention, {f.__name__}": functools.partial(f, kernel)
        for f in (recomputed, batched, many_cotangents, captured)
        for kernel in BACKENDS
    },
    **{f.__name__: f for f in (higher_orders, encoder_layer, dropout, batched_dropout, seeding)},
}
