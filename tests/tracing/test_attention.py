from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend

import functrace as ft
from functrace import primitives as p
from functrace.ir import TensorType
from functrace.ir.torch_version import TORCH_VERSION
from tests.support.derivatives import assert_eager_strides, assert_higher_derivatives
from tests.support.eager import assert_matches_eager, assert_raises_like_eager, assert_same
from tests.support.programs import normal

q, k, v = normal(2, 4, 3, 8), normal(2, 4, 5, 8, seed=1), normal(2, 4, 5, 8, seed=2)
visible = torch.ones(3, 5, dtype=torch.bool).tril(-1)  # the first query sees nothing
bias = normal(2, 1, 3, 5, seed=3)

VARIANTS = {
    "plain": attend,
    "causal": partial(attend, is_causal=True, scale=0.3),
    "hidden row": partial(attend, attn_mask=visible),
    "hidden row without the kernel": partial(attend, attn_mask=visible[None]),
    "mask and causal": partial(attend, attn_mask=bias, is_causal=True),
    "padding mask": partial(attend, attn_mask=(bias[:, :, :1] > 0).expand(2, 4, 3, 5)),
    "transposed mask": partial(attend, attn_mask=normal(5, 3).T),
    "mask of whole rows": partial(attend, attn_mask=visible[:, :1]),
    "learned mask": lambda q, k, v: attend(q, k, v, q[:1, :, :, :5]),
    "grouped": lambda q, k, v: attend(q, k[:, :2], v[:, :2], enable_gqa=True),
    "unevenly grouped": lambda q, k, v: attend(q[0], k[0, :2], v[0, :1], enable_gqa=True),
    "shared keys": lambda q, k, v: attend(q, k[:1, :1], v[0]),
    "expanded keys": lambda q, k, v: attend(q, k[:1, :, :1].expand_as(v), v),
    "other ranks": lambda q, k, v: (
        attend(q[0, 0], k[0, 0], v[0, 0]) + attend(q[None], k[None], v[None], is_causal=True)
    ),
    "narrow values": lambda q, k, v: attend(q, k, v[..., :3]),
    "strided features": lambda q, k, v: attend(q[..., ::2], k[..., ::2], v[..., ::2]),
    "dropout": partial(attend, dropout_p=0.4, is_causal=True),
    "dropout of everything": partial(attend, dropout_p=1.0),
    "empty": lambda q, k, v: [attend(q[:, :, :0], k, v), attend(q, k[:, :, :0], v[:, :, :0])],
    "no features": lambda q, k, v: attend(q[..., :0], k[..., :0], v),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_values_and_gradients(name, backend):
    refused = name == "mask and causal" and (TORCH_VERSION >= (2, 14) or q.is_cuda)
    (assert_raises_like_eager if refused else assert_matches_eager)(VARIANTS[name], q, k, v)


@pytest.mark.parametrize("name", ["causal", "hidden row", "learned mask", "grouped"])
def test_higher_derivatives(name, backend):
    assert_higher_derivatives(VARIANTS[name], q, k, v)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types(dtype, backend):
    def f(q, k, v):
        return attend(q, k, v, bias.float()), attend(q[0], k[0], v[0], visible)

    assert_matches_eager(f, q.to(dtype), k.to(dtype), v.to(dtype), rtol=2e-2, atol=2e-2)


def primitives_of(f, *args):
    return [equation.primitive.name for equation in ft.make_ir(f)(*args).equations]


@pytest.mark.not_emulated("CUDA has no fused attention in float64")
def test_batched_gradients_run_on_the_kernels_alone(backend):
    gradient = ft.grad(lambda q, k: attend(q, k, v, visible).square().sum(), (0, 1))
    batched, queries = ft.vmap(gradient, (0, None)), normal(3, *q.shape)
    names = primitives_of(batched, queries, k)
    assert (names.count("attention"), names.count("attention_backward"), names.count("matmul")) == (1, 1, 0)
    looped = zip(*(gradient(x, k) for x in queries), strict=True)
    assert_same(batched(queries, k), tuple(map(torch.stack, looped)))


def test_an_empty_vmap(backend):
    gradient = ft.vmap(ft.grad(lambda q: attend(q, k, v).sum()))
    assert gradient(normal(0, *q.shape)).shape == (0, *q.shape)


def test_the_kernel_is_left_out_when_turned_off_or_missing(monkeypatch):
    def kernels():
        return [equation.params["kernel"] for equation in ft.make_ir(attend)(q, k, v).equations]

    with sdpa_kernel(SDPBackend.MATH):
        assert kernels() == ["math"]
    monkeypatch.setattr("functrace.torch_internals.attention.has_cpu_kernel", lambda: False)
    assert kernels() == ["math"]
    assert_matches_eager(VARIANTS["grouped"], q, k, v)


def by_position(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def test_the_kernels_give_the_strides_that_their_rules_state():
    operands = [by_position(x) for x in (q, k, v)]
    out, logsumexp = p.attention.run(*operands, causal=True, scale=1.0)
    for primitive, tensors in [
        (p.attention, operands),
        (p.attention_backward, [out, out, logsumexp, *operands]),
    ]:
        results = primitive.run(*tensors, causal=True, scale=1.0)
        assert [x.stride() for x in results] == primitive.strides(
            *map(TensorType.of, tensors), causal=True, scale=1.0
        )


@pytest.mark.parametrize("name", ["plain", "dropout", "narrow values", "hidden row without the kernel"])
def test_strides(name):
    assert_eager_strides(VARIANTS[name], q, k, v)
    assert_eager_strides(VARIANTS[name], by_position(q), k, v)


padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
encoder = partial(nn.TransformerEncoderLayer, 8, 2, 16, batch_first=True)
MODULES = {
    "attention weights": (partial(nn.MultiheadAttention, 8, 2, 0.2), lambda x: ((x, x, x), {})),
    "attention": (
        partial(nn.MultiheadAttention, 8, 2, batch_first=True),
        lambda x: ((x, x, x), {"key_padding_mask": padding, "need_weights": False}),
    ),
    "encoder layer": (encoder, lambda x: ((x,), {"src_key_padding_mask": padding})),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", MODULES)
def test_modules(name, training, backend):
    make, arguments = MODULES[name]
    module = make().double().train(training)
    weights = {key: x.detach() for key, x in module.named_parameters()}
    assert_matches_eager(
        lambda weights, x: functional_call(module, weights, *arguments(x)), weights, normal(2, 5, 8)
    )


def test_an_encoder_in_inference_avoids_the_fused_layer():
    module = nn.TransformerEncoder(encoder(), 2).eval()
    with torch.no_grad():
        assert_matches_eager(module, torch.randn(2, 5, 8), grad=False)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_padded_encoder_in_inference_matches_where_there_are_tokens():
    module = nn.TransformerEncoder(encoder(), 2).eval()
    with torch.no_grad():
        assert_matches_eager(
            lambda x: module(x, src_key_padding_mask=padding)[~padding], torch.randn(2, 5, 8), grad=False
        )


REFUSED = {
    "mixed dtypes": lambda: attend(q, k.float(), v),
    "integers": lambda: attend(q.long(), k.long(), v.long()),
    "vectors": lambda: attend(q[0, 0, 0], k[0, 0, 0], v[0, 0, 0]),
    "features": lambda: attend(q, k[..., :4], v),
    "heads": lambda: attend(q, k[:, :2], v[:, :2]),
    "groups": lambda: attend(q, k[:, :3], v[:, :3], enable_gqa=True),
    "mask dtype": lambda: attend(q, k, v, visible.long()),
    "mask shape": lambda: attend(q, k, v, visible.T),
    "mask that widens": lambda: attend(q[0], k[0], v[0], bias),
    "mask and causal": lambda: attend(q[0], k[0], v[0], visible, is_causal=True),
    "dropout rate": lambda: attend(q, k, v, dropout_p=1.5),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(name):
    assert_raises_like_eager(REFUSED[name])
