"""Operators stay symbolic: one trace serves other sizes, also those that coincide."""

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn

import functrace as ft
from tests.support.eager import assert_same
from tests.support.other_sizes import further_traces, randn

pytestmark = pytest.mark.counts_traces


def labels(x):
    return torch.arange(x.shape[0], device=x.device) % x.shape[1]


def written(x):
    y = x.clone()
    y[:, 0] = 1
    y[1:] += x[:-1]
    return y.masked_fill_(x > 1, 0).mul_(x)


def draws(x):
    noise = (
        torch.randn_like(x)
        + torch.rand(x.shape)
        + torch.randint(0, 5, x.shape)
        + x.detach().sigmoid().bernoulli()
    )
    return F.dropout(x, 0.3) * noise, torch.randperm(x.shape[0]), torch.multinomial(x.detach().softmax(1), 1)


def distributions(x):
    normal, classes = D.Normal(x, x.exp()), D.Categorical(logits=x)
    scores = normal.log_prob(normal.rsample()), classes.log_prob(classes.sample()), classes.entropy()
    return *scores, D.Gamma(x.exp(), 1.0).rsample(), D.kl_divergence(normal, D.Normal(0.0, 1.0))


def indexing(x):
    index = labels(x)
    picked = x.gather(1, index[:, None]), x[torch.arange(x.shape[0]), index], x.T.index_select(0, index)
    scattered = torch.zeros_like(x).scatter_add(1, index[:, None], x[:, :1]), x.T.index_add(0, index, x @ x.T)
    return *picked, *scattered, F.embedding(index, x.T)


# Of a matrix [n, m].
MATRICES = {
    "statistics": lambda x: (
        x.mean(0),
        x.var(1),
        x.std(),
        x.norm(dim=1),
        x.logsumexp(0),
        x.amax(1),
        x.argmin(),
    ),
    "scans": lambda x: (x.softmax(1), x.cumsum(0), x.sort(1), x.topk(2), x.logcumsumexp(1), x.cummax(0)),
    "losses": lambda x: (
        F.cross_entropy(x, labels(x), label_smoothing=0.1),
        F.mse_loss(x, x.flip(0)),
        F.binary_cross_entropy_with_logits(x, x.detach().sigmoid()),
        F.kl_div(x.log_softmax(1), x.flip(1).softmax(1), reduction="batchmean"),
        F.cosine_similarity(x, x.flip(0)),
    ),
    "products": lambda x: (x @ x.T, torch.einsum("ij,kj,kl->il", x, x, x), x[0].outer(x[:, 0]), x @ x[0]),
    "joining": lambda x: (torch.cat([x, x[1:]]), torch.stack([x, x], 1), x.repeat(2, 3), x.tile(2)),
    "splitting": lambda x: (
        x.repeat(1, 3)[:, 1:].chunk(2, 1)[0],
        x.split([1, x.shape[0] - 1])[0],
        torch.cat([x, x]).chunk(2),
    ),
    "padding": lambda x: [
        F.pad(x[None], (1, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")
    ],
    "shifts": lambda x: (x.roll(1, 0), x.roll(-2, 1), x.tril(), x.triu(3), x.diagonal(), x[:, :1], x[-2:]),
    "scattered slices": lambda x: (x.slice_scatter(x[:1] * 2, 0, -1), x.select_scatter(x[0] * 2, 0, -1)),
    "factories": lambda x: (
        torch.full(x.shape, 2.5),
        torch.eye(x.shape[0]),
        torch.arange(x.shape[1] - 1, -1, -1),
        x.new_ones(x.shape[0], x.shape[0]).bool().tril(),
    ),
    "indexing": indexing,
    "writes": written,
    "draws": draws,
    "distributions": distributions,
    "opaque": lambda x: (
        torch.linalg.solve(x @ x.T + torch.eye(x.shape[0]), x),
        torch.linalg.cholesky(x @ x.T + torch.eye(x.shape[0])),
        torch.fft.fft(x).abs(),
    ),
}
# Of images [n, 4, m + 8, n + m + 5], and weights [4, 4, 3, 3].
IMAGES = {
    "convolutions": lambda x, w: (
        F.conv2d(x, w, w[:, 0, 0, 0], 2, 1),
        F.conv2d(x, w[:, :2], padding="same", groups=2),
        F.conv_transpose2d(x, w, None, 2, 1, 1),
        F.conv1d(x.flatten(2), w[..., 0], dilation=2),
    ),
    "pools": lambda x, w: (
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x, 2, 3, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool1d(x.flatten(2), 3, 2, dilation=2),
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_avg_pool2d(x, (3, 2)),
        F.adaptive_max_pool2d(x, 2),
    ),
    "interpolations": lambda x, w: (
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, scale_factor=(0.5, 1.7), mode="bilinear"),
        F.interpolate(x, (5, 6), mode="bicubic", align_corners=True),
        F.interpolate(x[..., ::2, ::2], x.shape[2:], mode="bilinear") + x,
    ),
    "norms": lambda x, w: (
        F.batch_norm(x, None, None, w[0, :, 0, 0], training=True),
        F.group_norm(x, 2),
        F.instance_norm(x),
        F.layer_norm(x.movedim(1, -1), (4,)),
    ),
    "patches": lambda x, w: (
        F.pixel_shuffle(x, 2),
        F.unfold(x, 3),
    ),
}


@pytest.mark.parametrize("name", MATRICES)
def test_matrices_of_other_sizes(name):
    assert further_traces(MATRICES[name], lambda n, m: (randn(n, m),), "torch") == 0


@pytest.mark.parametrize("name", IMAGES)
def test_images_of_other_sizes(name):
    make = lambda n, m: (randn(n, 4, m + 8, n + m + 5), randn(4, 4, 3, 3))
    assert further_traces(IMAGES[name], make, "torch") == 0


def attend(q, k):
    mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(-q.shape[2] + 1)
    options = {}, {"attn_mask": mask}, {"is_causal": True}, {"attn_mask": q[..., :1] * k[..., 0].unsqueeze(2)}
    return [F.scaled_dot_product_attention(q, k, k, **each) for each in options]


def test_attention_of_other_lengths():
    assert further_traces(attend, lambda n, m: (randn(2, 2, n, 8), randn(2, 2, m, 8)), "torch") == 0


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_with_another_batch_and_length(kind):
    layer = kind(4, 6, 2, batch_first=True, bidirectional=True).double()
    assert further_traces(lambda x: layer(x), lambda n, m: (randn(n, m, 4),), "torch") == 0


def test_multi_head_attention_of_other_sizes():
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).double()
    f = lambda x: layer(x, src_key_padding_mask=x[..., 0] > 9)
    assert further_traces(f, lambda n, m: (randn(n, m, 8),), "torch") == 0


def test_a_write_to_an_argument_stays_symbolic():
    traces = []
    shift = ft.jit(lambda x: traces.append(None) or x[1:].add_(x.shape[0]), backend="torch", dynamic=True)
    for n in (5, 8):
        x = torch.zeros(n)
        shift(x)
        assert x.tolist() == [0, *[n] * (n - 1)]
    assert len(traces) == 1


def test_an_operator_that_needs_plain_sizes_takes_a_trace_for_each():
    f = lambda x: x.kthvalue(2).values + torch.quantile(x, 0.3, 1) + torch.vander(x[:, 0].detach())[:, 0]
    assert further_traces(f, lambda n, m: (randn(n, m),), "torch", [(5, 7), (4, 4)]) == 2


@pytest.mark.parametrize("pool", [torch.ops.aten.avg_pool2d, torch.ops.aten.avg_pool2d.default])
def test_a_symbol_where_a_schema_takes_one_int_for_a_list(pool):
    jitted, x = ft.jit(lambda x, size: pool(x, size), backend="torch", dynamic=True), randn(2, 6, 7)
    for size in (2, 3):
        torch.testing.assert_close(jitted(x, size), pool(x, size))


def test_a_window_that_no_longer_fits_raises_as_in_eager():
    pool = ft.jit(lambda x: F.max_pool2d(x, 4), backend="torch", dynamic=True)
    assert pool(torch.ones(2, 3, 9, 8)).shape == (2, 3, 2, 2)
    with pytest.raises(RuntimeError, match="too small"):
        pool(torch.ones(2, 4, 3, 8))


def test_an_empty_tensor_with_a_symbolic_size_has_no_elements():
    count = ft.jit(lambda x: x.new_ones(x.numel() + 1), backend="torch", dynamic=True)
    assert [len(count(torch.ones(n, 0))) for n in (3, 4)] == [1, 1]


def test_higher_derivatives_of_an_opaque_operator():
    f = lambda x: torch.cholesky_inverse(x @ x.T + torch.eye(x.shape[0])).sum()
    ours = lambda x: (ft.grad(f)(x), ft.jvp(f, (x,), (x.cos(),))[1])

    def eager(x):
        (gradient,) = torch.autograd.grad(f(x), x, create_graph=True)
        return gradient, (gradient * x.cos()).sum()

    assert further_traces(ours, lambda n, m: (randn(n, m),), "torch", [(3, 3), (4, 2)], eager) == 0


def test_the_gradient_of_an_opaque_operator_in_inference_mode():
    f = lambda x: torch.cholesky_inverse(x @ x.T + torch.eye(x.shape[0])).sum()
    jitted = ft.jit(ft.grad(f), backend="torch", dynamic=True)
    for x in (randn(3, 4), randn(5, 2)):
        with torch.inference_mode():
            gradient = jitted(x.detach().clone())
        torch.testing.assert_close(gradient, torch.autograd.grad(f(x), x)[0])


def test_a_product_over_a_size_that_happens_to_be_one(backend):
    def f(x):
        half = x[::2][: x.shape[0] // 2] * x[1::2]
        return half.mT @ half

    jitted = ft.jit(f, dynamic=True)
    for shape in (7, 5), (3, 5), (3, 2), (6, 2):
        x = torch.randn(shape)
        assert_same(jitted(x), f(x))
