"""Sums and norms of per-example gradients, without the gradients."""

import math
import random

import optree
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import functrace as ft
from functrace import backends
from functrace.backends.torch_ops import TorchBackend
from functrace.compiler import contractions
from functrace.compiler.contractions import reorder_contractions
from functrace.compiler.simplify import simplify
from functrace.ir.strides import contiguous_strides
from tests.support.eager import assert_same

EXAMPLES = 32


@pytest.fixture(autouse=True)
def _torch_ops_are_reordered_too(monkeypatch):
    """So that most of these tests need compile nothing."""
    plan = TorchBackend.plan

    def reordered_plan(self, program, *layout):
        return plan(self, reorder_contractions(simplify(program, fuses=True), ()), *layout)

    monkeypatch.setattr(TorchBackend, "plan", reordered_plan)


def forms(f, args, numel, backend="cpu"):
    """Whether the plan computes a value with this many elements, in memory or in registers."""
    program = ft.explain(f, *args, backend=backend).program
    plan = backends.plan_for(program, [contiguous_strides(x.shape) for x in program.inputs], backend)
    return any(x.type.numel >= numel for e in plan.program.equations for x in e.outputs)


def gradients(transforms, loss):
    return transforms.vmap(transforms.grad(loss), in_dims=(None, 0))


def column(scale, g):
    return scale.view(-1, *[1] * (g.ndim - 1))


def squared_and_scaled(grads):
    scale = sum(g.square().flatten(1).sum(1) for g in grads).rsqrt().clamp(max=1)
    return [(g * column(scale, g)).sum(0) for g in grads]


def stacked_norms_and_einsum(grads):
    norms = torch.linalg.vector_norm(torch.stack([g.flatten(1).norm(dim=1) for g in grads], 1), dim=1)
    return norms, [torch.einsum("b,b...->...", (1 / (norms + 1e-6)).clamp(max=1), g) for g in grads]


def divided_and_mean(grads):
    norms = sum((g**2).sum(-1).view(len(g), -1).sum(-1) for g in grads).sqrt().clamp(min=1)
    return [(g / column(norms, g)).mean(0) for g in grads]


def products_with_vectors(grads):
    rows = [g.flatten(1) for g in grads]
    scale = sum(torch.einsum("bi,bi->b", row, row) for row in rows).rsqrt()
    return [(scale @ rows[0], rows[0].T @ scale), *(torch.tensordot(scale, g, 1) for g in grads)]


def one_vector(grads):
    flat = torch.cat([g.flatten(1) for g in grads], 1)
    scale = 1 / flat.norm(dim=1, keepdim=True).clamp(min=1)
    return (flat * scale).sum(0), scale[:, 0] @ flat


def selected(grads):
    norms = sum(g.flatten(1).pow(2).sum(1) for g in grads).sqrt()
    is_small, is_real = norms < norms.mean(), torch.arange(EXAMPLES) % 3 > 0
    clipped = (torch.where(column(is_small, g), g, g / column(norms, g)) for g in grads)
    return [torch.where(column(is_real, g), g, 0.25).sum(0) for g in clipped]


def microbatches(grads):
    return squared_and_scaled([g.unflatten(0, (4, -1)).mean(1) for g in grads])


def moments(grads):
    return [(g.mean(0), g.square().mean(0)) for g in grads]


def mlp(params, x):
    first, bias, second = params
    return torch.tanh(F.linear(x, first, bias) @ second).square().sum()


def mlp_arguments(*length, dtype=torch.float32):
    shapes = [(160, 128), (160,), (160, 128)]
    return [(torch.randn(shape) / 12).to(dtype) for shape in shapes], torch.randn(EXAMPLES, *length, 128).to(
        dtype
    )


def in_float64(tree):
    return optree.tree_map(lambda x: x.double() if x.is_floating_point() else x, tree)


def assert_reordered(make, args, numel, backend="torch"):
    assert not forms(make(ft), args, numel)
    assert_same(ft.jit(make(ft), backend=backend)(*args), make(torch.func)(*args), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "reduce",
    [
        squared_and_scaled,
        stacked_norms_and_einsum,
        divided_and_mean,
        products_with_vectors,
        one_vector,
        selected,
        microbatches,
        moments,
    ],
)
def test_each_way_to_write_it(reduce):
    assert_reordered(
        lambda t: lambda *args: reduce(gradients(t, mlp)(*args)), mlp_arguments(), EXAMPLES * 128 * 160
    )


def clipped_inside(t, loss):
    def clipped(params, x):
        grads = t.grad(loss)(params, x)
        norm = torch.stack([g.norm() for g in grads]).norm()
        return norm, [g * (1 / norm).clamp(max=1) for g in grads]

    def step(params, xs):
        norms, grads = t.vmap(clipped, in_dims=(None, 0))(params, xs)
        return norms, [g.sum(0) for g in grads]

    return step


def sequence():
    return mlp, mlp_arguments(5), 128 * 160


def used_three_times():
    def loss(params, x):
        (w,) = params
        return (torch.tanh(torch.tanh(x @ w) @ w.T) @ w).square().sum()

    return loss, ([torch.randn(128, 160) / 12], torch.randn(EXAMPLES, 128)), 128 * 160


def module(model, x):
    names, params = zip(*((name, w.detach()) for name, w in model.named_parameters()), strict=True)

    def loss(params, x):
        return functional_call(model, dict(zip(names, params, strict=True)), x[None]).sin().sum()

    return loss, (list(params), x), max(w.numel() for w in params)


def convolution():
    layer = nn.Conv2d(64, 96, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2), groups=2)
    return module(layer, torch.randn(EXAMPLES, 64, 4, 5))


def transposed_convolution():
    return module(nn.ConvTranspose1d(96, 64, 3, stride=2), torch.randn(EXAMPLES, 96, 4))


def embedding():
    return module(nn.Embedding(500, 40, padding_idx=0), torch.randint(5, (EXAMPLES, 6)))


def tied_embedding():
    model = nn.Sequential(nn.Embedding(300, 96), nn.Tanh(), nn.Linear(96, 300))
    model[2].weight = nn.Parameter(model[0].weight / 10)
    model[0].weight = model[2].weight
    return module(model, torch.randint(5, (EXAMPLES, 4)))


LAYERS = [sequence, used_three_times, convolution, transposed_convolution, embedding, tied_embedding]


@pytest.mark.parametrize("layer", LAYERS)
def test_each_kind_of_layer(layer):
    loss, args, numel = layer()
    assert_reordered(lambda t: clipped_inside(t, loss), args, EXAMPLES * numel)


def test_in_kernels():
    loss, args, numel = tied_embedding()
    assert_reordered(lambda t: clipped_inside(t, loss), args, EXAMPLES * numel, "cpu")


def test_on_a_gpu(emulated_gpu):
    loss, args, numel = embedding()
    step = clipped_inside(ft, loss)
    assert not forms(step, args, EXAMPLES * numel, "cuda")
    on_cpu = optree.tree_map(torch.Tensor.cpu, args)
    with torch.device("cpu"):
        expected = clipped_inside(torch.func, loss)(*on_cpu)
    assert_same(optree.tree_map(torch.Tensor.cpu, ft.jit(step)(*args)), expected, rtol=1e-4, atol=1e-5)


def test_gradients_are_formed_where_that_costs_less():
    long = torch.empty(EXAMPLES, 600, 128), torch.empty(EXAMPLES, 600, 160), torch.empty(EXAMPLES)
    assert not forms(norms_and_sum, long, EXAMPLES * 600 * 600)
    returned = lambda *args: (grads := gradients(ft, mlp)(*args), squared_and_scaled(grads))
    assert forms(returned, mlp_arguments(5), EXAMPLES * 128 * 160)


def test_symbolic_sizes():
    step = ft.jit(clipped_inside(ft, mlp), backend="torch")
    params, _ = mlp_arguments()
    for shape in [(16, 5), (18, 6), (21, 4)]:
        x = torch.randn(*shape, 128)
        assert_same(step(params, x), clipped_inside(torch.func, mlp)(params, x), rtol=1e-4, atol=1e-5)


def norms_and_sum(u, v, scale):
    products = u.mT @ v
    return products.flatten(1).norm(dim=1), torch.einsum("b,bij->ij", scale, products)


def factors(length):
    return torch.randn(EXAMPLES, length, 128), torch.randn(EXAMPLES, length, 160), torch.rand(EXAMPLES)


def reordered(f, *args):
    assert not forms(f, args, EXAMPLES * 20_000)
    return ft.jit(f, backend="torch")(*args)


def test_terms_that_cancel():
    u, v, scale = factors(2)
    u[:, 1] = u[:, 0]
    v[:, 1] = -v[:, 0] * (1 + torch.logspace(-1, -8, EXAMPLES)[:, None])
    exact, _ = norms_and_sum(*in_float64((u, v, scale)))
    ours, _ = reordered(norms_and_sum, u, v, scale)
    terms = u[:, 0].norm(dim=1) * v[:, 0].norm(dim=1)
    assert ((ours - exact).abs() <= torch.finfo().eps * terms).all()
    # There is no wider type to make up for the digits that Gram matrices lose.
    assert forms(norms_and_sum, in_float64((u, v, scale)), EXAMPLES * 128 * 160)


@pytest.mark.parametrize("length", [1, 2])
def test_factors_of_extreme_magnitude(length):
    u, v, scale = factors(length)
    magnitude = torch.logspace(-30, 30, EXAMPLES)[:, None, None]
    args = u * magnitude, v / magnitude, scale
    assert_same(reordered(norms_and_sum, *args), norms_and_sum(*args), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_round_once(dtype):
    """In float16, the squares of `u` would overflow, and `v` times the scales would vanish."""
    u, v, scale = factors(2)
    args = (u * 1e3).to(dtype), (v * 1e-3).to(dtype), (scale * 1e-3).to(dtype)
    exact = [x.to(dtype) for x in norms_and_sum(*in_float64(args))]
    assert_same(list(reordered(norms_and_sum, *args)), exact, rtol=torch.finfo(dtype).eps, atol=1e-7)


def test_a_cast_to_a_narrower_type_is_kept():
    assert forms(lambda u, v: (u.mT @ v).half().float().sum(0), factors(2)[:2], EXAMPLES * 128 * 160)


@pytest.mark.parametrize("length", [1, 2])
def test_infinities_and_nans(length):
    u, v, scale = factors(length)
    u[0, 0, 0], u[1, 0, 1], v[2, 0, 2] = math.inf, math.nan, -math.inf
    u[3, 0, 3], v[3, 0, 3] = math.inf, 0
    u[4], v[5] = 0, 1e30
    ours, eager = reordered(norms_and_sum, u, v, scale), norms_and_sum(u, v, scale)
    assert_same(ours[0], eager[0], rtol=1e-5, atol=0)
    assert torch.equal(ours[1].isfinite(), eager[1].isfinite())


def test_a_scale_that_is_nan_reaches_the_rows_that_were_not_looked_up():
    loss, ((table,), ids), _ = embedding()
    table[7], ids[3, 0] = math.nan, 7
    _, (total,) = ft.jit(clipped_inside(ft, loss), backend="torch")([table], ids)
    assert total.isnan().all()


def test_an_example_that_is_masked_out_may_be_nan():
    loss, ((table,), ids), _ = embedding()
    table[7], ids[3, 0] = math.nan, 7

    def step(transforms, table, ids):
        (g,) = gradients(transforms, loss)([table], ids)
        norms = column(g.flatten(1).norm(dim=1), g)
        return torch.where(norms.isfinite(), g / norms, 0).sum(0)

    assert_same(reordered(lambda *args: step(ft, *args), table, ids), step(torch.func, table, ids))


def random_view(x, choose):
    if choose.random() < 0.5:
        return x.permute(choose.sample(range(x.ndim), x.ndim))
    dim = choose.randrange(x.ndim)
    if choose.random() < 0.5 and x.shape[dim] % 2 == 0:
        return x.unflatten(dim, (2, -1))
    return x.flatten(dim, min(dim + 1, x.ndim - 1))


def random_chain(seed, u, v, weights):
    choose = random.Random(seed)
    x = u.mT @ v if choose.random() < 0.7 else u[:, :, 0, :, None] * v[:, :, 0, None]
    x = choose.choice([x, x - (v.mT @ u.sin()).mT, -x / 3])
    for _ in range(choose.randrange(3)):
        x = random_view(x, choose)
    dim = choose.randrange(x.ndim)
    x = (x.movedim(dim, -1) * weights[: x.shape[dim]]).movedim(-1, dim) if choose.random() < 0.5 else x
    x = x.square() if choose.random() < 0.5 else x
    while x.ndim > 1:
        yield (x := x.sum(choose.randrange(x.ndim)))
        x = random_view(x, choose) if choose.random() < 0.3 else x


def test_random_views_scales_and_sums(monkeypatch):
    monkeypatch.setattr(contractions.rules, "_MIN_ELEMENTS", 0)
    monkeypatch.setattr(contractions._Family, "gains", lambda *_: True)
    args = torch.randn(4, 3, 2, 6), torch.randn(4, 3, 2, 4), torch.randn(300)
    for seed in range(40):
        f = lambda *args, seed=seed: list(random_chain(seed, *args))
        assert_same(ft.jit(f, backend="torch")(*args), f(*args), rtol=1e-4, atol=1e-4)
