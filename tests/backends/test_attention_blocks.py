"""The cpu backend's attention, at sizes that have several blocks, chunks and remainders."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend

import functrace as ft
from tests.support.eager import assert_same, seeded
from tests.support.programs import normal
from tests.support.traces import counting_traces

LOWEST = torch.finfo(torch.float32).min


def operands(queries, keys, features=16, values=None, heads=4, key_heads=2, batch=2, dtype=torch.float32):
    """With positions before heads in memory, as projections give them."""
    sizes = (queries, heads, features), (keys, key_heads, features), (keys, key_heads, values or features)
    return [normal(batch, *size, seed=seed).to(dtype).transpose(1, 2) for seed, size in enumerate(sizes)]


def with_gradients(f, *args):
    args = [x.detach().requires_grad_(x.requires_grad or n < 3) for n, x in enumerate(args)]
    out = seeded(f, *args)
    return out, torch.autograd.grad(
        out, [x for x in args if x.requires_grad], normal(*out.shape).to(out.dtype)
    )


def assert_like_eager(*args, **options):
    def f(*args):
        return attend(*args, enable_gqa=True, **options)

    tolerance = 1e-4 if args[0].dtype == torch.float32 else 1e-11
    ours = with_gradients(ft.jit(f, backend="cpu"), *args)
    assert_same(ours, with_gradients(f, *args), rtol=tolerance, atol=tolerance)


def window(queries, keys, hidden):
    """Each query sees 40 keys, except that the first sees none."""
    distance = torch.arange(queries)[:, None] * (keys // queries) - torch.arange(keys)
    return torch.where((distance > 0) & (distance <= 40), normal(queries, keys).float(), hidden)


CASES = {
    "short": (operands(65, 65), {}),
    "causal": (operands(300, 300, batch=1), {"is_causal": True}),
    "causal with more keys": (operands(50, 300), {"is_causal": True, "dropout_p": 0.3}),
    "causal with more queries": (operands(130, 20), {"is_causal": True}),
    "odd widths": (operands(50, 270, 5, 70), {"dropout_p": 0.1, "scale": 2.0}),
    "window": ([*operands(100, 600), window(100, 600, -math.inf)], {}),
    "learned window": (
        [*operands(100, 600), window(100, 600, -math.inf).requires_grad_()],
        {"dropout_p": 0.2},
    ),
    "finite window": ([*operands(100, 600), window(100, 600, LOWEST)], {}),
    "learned finite window": ([*operands(100, 600), window(100, 600, LOWEST).requires_grad_()], {}),
    "scores that outweigh the mask": ([*operands(100, 600), window(100, 600, -900.0)], {"scale": 128.0}),
    "padding": ([*operands(60, 300), torch.arange(300) < torch.tensor([300, 17]).view(2, 1, 1, 1)], {}),
    "transposed bias": ([*operands(50, 70), normal(70, 50).float().T.requires_grad_()], {}),
    "one query": (operands(1, 531, 32), {}),
    "one query with masks": ([*operands(1, 531), normal(1, 4, 1, 531).float()], {"dropout_p": 0.5}),
    "one query in a large group": (operands(1, 300, heads=100, key_heads=1, batch=1), {}),
    "three queries": (operands(3, 258), {}),
    "doubles": (
        [*operands(70, 300, dtype=torch.float64), window(70, 300, -1e9).double()],
        {"dropout_p": 0.1},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    args, options = CASES[name]
    if "outweigh" in name:
        args = [x.double() for x in args]
    assert_like_eager(*args, **options)


@pytest.mark.parametrize("kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
@pytest.mark.parametrize("mask", ["causal", "window"])
@pytest.mark.parametrize("operand", range(3))
def test_a_nan_passes_through_hidden_keys_as_in_eager(operand, mask, kernel):
    args = operands(600, 600, heads=1, key_heads=1, batch=1)
    args[operand][0, 0, 550, 3] = math.nan
    with sdpa_kernel(kernel):
        assert_like_eager(
            *args, *[window(600, 600, -math.inf)] * (mask == "window"), is_causal=mask == "causal"
        )


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_threads_that_share_a_head(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_like_eager(*operands(300, 300, batch=1), is_causal=True)
    finally:
        torch.set_num_threads(before)


def repeated(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


REPEATED = {
    "keys and values": (lambda q, k, v: attend(q, repeated(k), repeated(v), dropout_p=0.1).sum(), 2),
    "keys with another reader": (
        lambda q, k, v: attend(q, k := repeated(k), repeated(v)).sum() + k.sin().sum(),
        4,
    ),
    "tiled heads": (lambda q, k, v: attend(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1)).sum(), 4),
}


@pytest.mark.parametrize("name", REPEATED)
def test_repeated_heads(name):
    (f, heads), args = REPEATED[name], operands(30, 40)
    ours = with_gradients(ft.jit(f, backend="cpu"), *args)
    assert_same(ours, with_gradients(f, *args), rtol=1e-4, atol=1e-4)
    report = str(ft.explain(ft.grad(f, (0, 1, 2)), *args, backend="cpu"))
    assert f"attention_backward -> f32[2,4,30,16], f32[2,{heads},40,16]" in report


@pytest.mark.counts_traces
def test_lengths_stay_symbolic():
    def f(q, k, v, bias):
        return attend(q, k, v, bias, 0.1, enable_gqa=True)

    jitted, traces = counting_traces(f, backend="cpu")
    for queries, keys in [(20, 30), (21, 37), (100, 290), (3, 5)]:
        args = *operands(queries, keys), normal(queries, keys).float().requires_grad_()
        assert_same(with_gradients(jitted, *args), with_gradients(f, *args), rtol=1e-4, atol=1e-4)
    assert len(traces) == 2


def test_no_scores_are_stored():
    gradient = ft.grad(lambda *qkv: attend(*qkv, dropout_p=0.1, enable_gqa=True).square().sum(), (0, 1, 2))
    weights = 2 * 4 * 1000 * 1000
    peak = ft.explain(gradient, *operands(1000, 1000), backend="cpu").peak_bytes
    assert peak < 2 * weights + torch.get_num_threads() * 2**21  # the scores alone take 4 bytes a weight


def test_a_mask_that_each_layer_builds_is_saved_once():
    def layers(q, k, v, bias):
        for _ in range(3):
            q = attend(q, k, v, bias.cumsum(1), enable_gqa=True)
        return q

    args, saved = (*operands(30, 40), normal(30, 40).float().requires_grad_()), set()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.add((x.numel(), x.data_ptr())) or x, lambda x: x
    ):
        ours = with_gradients(ft.jit(layers, backend="cpu"), *args)
    assert_same(ours, with_gradients(layers, *args), rtol=1e-4, atol=1e-4)
    assert sum(size == 30 * 40 and address != args[3].data_ptr() for size, address in saved) == 1
