"""Fused attention and dropout, on the virtual GPU and traced for an absent one."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import functrace as ft
from functrace.errors import DifferentiationError, UnsupportedError
from tests.cuda import on_gpu_attention
from tests.cuda.emulator import emulated
from tests.cuda.emulator.attention import calls
from tests.cuda.on_gpu_attention import (
    BACKENDS,
    assert_close,
    assert_matches,
    attend,
    eager_step,
    normal,
    qkv,
)
from tests.cuda.placement import GPU
from tests.support.eager import assert_raises_like_eager, seeded
from tests.support.traces import counting_traces


@pytest.mark.parametrize("name", on_gpu_attention.CHECKS)
def test_a_check_passes_on_the_emulator(name, gpu):
    calls.clear()
    on_gpu_attention.CHECKS[name](GPU)
    kernel, _, variant = name.partition(" attention, ")
    assert not variant or set(calls) == {kernel, f"{kernel} backward"}


def typed(*shape, dtype=torch.bfloat16):
    return ft.TensorType(shape, dtype, "cuda")


def kernel_calls(f, *types):
    equations = ft.make_ir(f)(*types).equations
    return [
        (e.primitive.name, e.params, [x.type for x in e.outputs]) for e in equations if "kernel" in e.params
    ]


def gradient_of(f):
    return ft.grad(lambda *xs: f(*xs).float().square().sum(), (0, 1, 2))


Q, WIDE, ODD = typed(2, 4, 24, 16), typed(2, 4, 24, 256), typed(2, 4, 24, 12)
# name -> (the function, its operands, the kernel)
CHOICES = {
    "plain": (attend, [Q] * 3, "cudnn"),
    "dropout": (partial(attend, dropout_p=0.25), [Q] * 3, "cudnn"),
    "grouped": (partial(attend, enable_gqa=True), [Q, *[typed(2, 2, 24, 16)] * 2], "cudnn"),
    "mask": (attend, [Q, Q, Q, typed(24, 24, dtype=torch.bool)], "cudnn"),
    "mask for each head": (attend, [Q, Q, Q, typed(4, 24, 24)], "efficient"),
    "learned mask": (lambda q, k, v: attend(q, k, v, q @ k.mT), [Q] * 3, "efficient"),
    "wide": (attend, [WIDE] * 3, "flash"),
    "odd": (attend, [ODD] * 3, "flash"),
    "one key": (attend, [Q, *[typed(2, 4, 1, 16)] * 2], "flash"),
    "wide and oblong": (partial(attend, is_causal=True), [WIDE, *[typed(2, 4, 9, 256)] * 2], "efficient"),
    "float32": (attend, [typed(2, 4, 24, 12, dtype=torch.float32)] * 3, "efficient"),
    "float64": (attend, [typed(2, 4, 24, 16, dtype=torch.float64)] * 3, None),
    "no heads": (attend, [typed(2, 24, 16)] * 3, None),
    "by columns": (lambda q, k, v: attend(q, k.mT.contiguous().mT, v), [Q] * 3, None),
}


@pytest.mark.parametrize(("f", "types", "kernel"), CHOICES.values(), ids=CHOICES)
def test_an_absent_gpu_gets_the_calls_that_torch_makes_on_a_present_one(f, types, kernel, cuda_kernels):
    absent = kernel_calls(gradient_of(f), *types)
    assert {params["kernel"] for _, params, _ in absent} == {kernel} - {None}
    with emulated(cuda_kernels):
        assert kernel_calls(gradient_of(f), *types) == absent


@pytest.mark.parametrize("dropout_p", [0.0, 0.25])
@pytest.mark.parametrize("kernel", BACKENDS)
def test_no_score_matrix_is_planned_and_the_workspace_is(kernel, dropout_p):
    q = typed(4, 8, 4096, 64)
    with sdpa_kernel(BACKENDS[kernel]):
        report = ft.explain(gradient_of(partial(attend, dropout_p=dropout_p)), q, q, q, backend="cuda")
    # The result, its cotangent, q's gradient in float32, and for flash a copy by position
    assert 4 * q.nbytes <= report.peak_bytes <= 6 * q.nbytes


def test_a_value_is_read_through_attention_on_an_absent_gpu():
    def f(q):
        loss, gradient = ft.value_and_grad(lambda q: attend(q, q, q, dropout_p=0.25).float().square().sum())(
            q
        )
        return gradient if loss > 0 and gradient.any() else q

    assert "attention_drawn_backward" in str(ft.explain(f, normal("cpu", 2, 2, 8, 8), backend="cuda"))


@pytest.mark.counts_traces
def test_the_choice_is_guarded(gpu):
    f, traces = counting_traces(attend, backend="torch")
    operands = qkv(GPU)
    for kernel in ("cudnn", "flash", "flash", "efficient", "cudnn"):
        calls.clear()
        with sdpa_kernel(BACKENDS[kernel]):
            f(*operands)
        assert calls == {kernel: 1}
    assert len(traces) == 3


@pytest.mark.counts_traces
def test_a_function_that_chooses_for_itself_is_traced_once(gpu):
    f, traces = counting_traces(sdpa_kernel(SDPBackend.FLASH_ATTENTION)(attend), backend="torch")
    calls.clear()
    for _ in range(3):
        f(*qkv(GPU))
    assert (calls, len(traces)) == ({"flash": 3}, 1)


EDGES = {
    "hidden row": lambda q, k, v: attend(q, k, v, torch.ones(24, 24, dtype=torch.bool, device=GPU).tril(-1)),
    "mask of whole rows": lambda q, k, v: attend(q, k, v, q.detach()[..., :1].contiguous()),
    "transposed mask": lambda q, k, v: attend(q, k, v, (q @ k.mT).detach().mT.contiguous() / 8),
    "learned padding mask": lambda q, k, v: attend(q, k, v, k[:, :1, None, :, 0].contiguous()),
    "expanded keys": lambda q, k, v: attend(q, k[:1].expand_as(k).clone(), v[:, :1].expand_as(v)),
    "one query": lambda q, k, v: attend(q[:, :, :1], k, v),
    "one head": lambda q, k, v: attend(q[:, :1], k[:, 1:2], v[:, 2:3]),
    "packed": lambda q, k, v: attend(*torch.cat([q, k, v], 3).chunk(3, 3)),
    "three dimensions": lambda q, k, v: attend(q[0], k[0], v[0], dropout_p=0.25),
    "no keys": lambda q, k, v: attend(q, k[:, :, :0], v[:, :, :0]) + q * k * v,
}


@pytest.mark.parametrize("f", EDGES.values(), ids=EDGES)
def test_operands_in_unusual_forms(f, gpu):
    operands = qkv(GPU)
    assert_close(eager_step(ft.jit(f, backend="torch"), *operands), eager_step(f, *operands))


def test_an_empty_vmap(gpu):
    queries = normal(GPU, 0, 2, 4, 24, 16)
    assert ft.vmap(ft.grad(dropped), randomness="different")(queries).shape == queries.shape


def test_it_refuses_what_eager_refuses(gpu):
    q, k, v = qkv(GPU)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert_raises_like_eager(attend, q.float(), k.float(), v.float())
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert_raises_like_eager(attend, q, k, v, torch.zeros(24, 24, device=GPU))


def dropped(q):
    return attend(q, q, q, dropout_p=0.25).float().sin().sum()


def test_with_dropout_only_a_needed_higher_derivative_is_refused(gpu):
    q = qkv(GPU)[0]
    for derivative in (lambda q: ft.jvp(dropped, (q,), (q,)), ft.grad(lambda q: ft.grad(dropped)(q).sum())):
        with pytest.raises(DifferentiationError, match=r"(?s)test_attention.py.*SDPBackend.MATH"):
            derivative(q)
    first_order = ft.grad(lambda q: (ft.grad(dropped)(q).detach() * q).sum())
    assert_close(seeded(first_order, q), seeded(ft.grad(dropped), q))
    gradient = seeded(ft.jit(ft.grad(dropped)), q.requires_grad_())
    assert_close(gradient, torch.autograd.grad(seeded(dropped, q), q))
    with pytest.raises(DifferentiationError, match="sdpa_kernel"):
        gradient.sum().backward()


def test_the_products_draw_eager_s_mask_and_have_every_derivative(gpu):
    q = qkv(GPU, dtype=torch.float32)[0]
    second = lambda t: seeded(t.grad(lambda q: t.grad(dropped)(q).square().sum()), q)
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(second(ft), second(torch.func))


def test_a_shared_mask_needs_shared_operands(gpu):
    q, scales = qkv(GPU)[0], torch.arange(3.0, device=GPU)
    gradients = ft.vmap(ft.grad(lambda q, s: dropped(q) * s), (None, 0), randomness="same")
    assert_close(seeded(gradients, q, scales), seeded(ft.grad(dropped), q) * scales.view(3, 1, 1, 1, 1).to(q))
    for randomness in ("same", "error"):
        with pytest.raises(UnsupportedError, match=f'randomness="{randomness}"'):
            ft.vmap(dropped, randomness=randomness)(q[None])


@pytest.mark.parametrize("kernel", BACKENDS)
def test_dropout_in_a_loop_and_after_a_read(kernel, gpu):
    def step(h):
        return F.dropout(attend(h, h, h, dropout_p=0.25), 0.25)

    def reading(q):
        h = step(q)
        return step(h) if h.abs().sum() > 0 else h

    scanned = lambda q: ft.scan(lambda h, _: (step(h), ()), q, torch.zeros(2, device=GPU))[0]
    q = qkv(GPU)[0].contiguous()
    with sdpa_kernel(BACKENDS[kernel]):
        for f in (reading, scanned):
            assert_matches(f, q, reference=lambda q: step(step(q)))


def test_a_budget_repeats_the_kernels_with_their_masks(gpu):
    def layers(q):
        for _ in range(8):
            q = F.dropout(attend(q, q, q, dropout_p=0.25), 0.25)
        return q.float().square().sum()

    q = qkv(GPU, lengths=(128, 128), widths=(32, 32))[0]
    budget = ft.explain(ft.grad(layers), q).peak_bytes * 3 // 4
    calls.clear()
    actual = seeded(ft.grad(ft.remat(layers, budget=budget)), q)
    assert calls["cudnn"] > 8 and calls["dropout"] > 8
    assert_close(actual, seeded(ft.grad(layers), q))


def test_an_expanded_mask_stays_small_under_vmap(gpu):
    q = typed(3, 2, 4, 24, 16, dtype=torch.float32)
    program = ft.make_ir(ft.vmap(attend, (0, 0, 0, None)))(q, q, q, typed(24, 24, dtype=torch.bool))
    assert [e.operands[3].shape for e in program.equations if "kernel" in e.params] == [(1, 1, 24, 24)]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(autocast, need_weights, gpu):
    module = nn.MultiheadAttention(16, 2, 0.25, device=GPU)

    def f(x):
        with torch.autocast("cuda", torch.bfloat16) if autocast else contextlib.nullcontext():
            return module(x, x, x, need_weights=need_weights)[0]

    x = normal(GPU, 10, 2, 16, dtype=torch.float32)
    calls.clear()
    actual, made = eager_step(ft.jit(f), x), calls.copy()
    calls.clear()
    expected = eager_step(f, x)
    assert made == calls
    assert_close([y.to(actual[0].dtype) for y in actual[1]], [y.to(actual[0].dtype) for y in expected[1]])
    assert_close(actual[::2], expected[::2])


@pytest.mark.parametrize(
    ("transform", "draws"),
    [(lambda f: f, 1), (ft.remat, 2), (partial(ft.vmap, randomness="different"), 1)],
    ids=["plain", "remat", "vmap"],
)
def test_dropout_takes_no_more_launches_than_eager(transform, draws, gpu):
    f, x = transform(lambda x: F.dropout(x)), normal(GPU, 8, 16, 32).mT
    calls.clear()
    ft.jit(f, backend="cuda")(x)
    assert (calls, len(gpu.launched)) == ({"dropout": 1}, 0)
    gradient = lambda x: ft.vjp(f, x)[1](x)
    calls.clear()
    ft.jit(gradient, backend="cuda")(x)
    assert (calls, len(gpu.launched)) == ({"dropout": draws}, 1)


def test_higher_derivatives_do_not_widen_half_products():
    second = ft.grad(
        lambda q: ft.grad(lambda q: attend(q, q, q).float().sin().sum())(q).float().square().sum()
    )
    for f in (second, lambda q: ft.jvp(attend, (q, q, q), (q, q, q))):
        products = [e for e in ft.make_ir(f)(Q).equations if "matmul" in e.primitive.name]
        assert {x.dtype for e in products for x in e.operands} == {torch.bfloat16}
