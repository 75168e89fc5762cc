"""What a tracer that sits below autograd gets wrong unless it takes care. Each works, or is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import functrace as ft
from tests.support.eager import assert_matches_eager, assert_same, seeded


def write_to_contiguous(x):
    y = x * 1
    y.t().contiguous().add_(1)
    y.t().reshape(-1).add_(2)
    y.contiguous().reshape(-1).mul_(3)
    return y


def no_grad_inside(x):
    with torch.no_grad():
        scale, row = x.abs().sum(), x[0]
    return x * scale * row


class Flipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, cotangent):
        return -cotangent


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(x, scale=2.0):
        return x * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[1]

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent / ctx.scale, None


def functions_bound_before_tracing(x, flipped=Flipped.apply, scaled=Scaled.apply):
    with torch.no_grad():
        constant = flipped(x)
    return flipped(scaled(x)).mul_(x) + scaled(flipped(x), 3.0) * constant


def step_on_data(x):
    y = x * 2
    y.data -= x.data.sign()
    return y.sin()


def seeds_first(x):
    torch.manual_seed(5)
    return x * torch.rand(x.shape)


def write_through_views(x):
    y = x.clone()
    y.t()[1:].mul_(2)
    y[0] = x[1].exp()
    return y


def reshape_in_place(x):
    y = x.sin()
    return y.unsqueeze_(0).transpose_(1, 2).contiguous().view(-1), y


def fill_a_factory(x):
    y = torch.zeros(3, 3)
    y[1] = x[0]
    return y


def read_and_rebuild(x):
    return x[x[0, :2].argmax()] * torch.tensor([x[0, 0], x[1, 1], 2.0]) * len((x[0] > 0).tolist())


def attend_with_a_learned_mask(x):
    heads = x[None, None]
    return F.scaled_dot_product_attention(heads, heads, heads, attn_mask=x[:, :2].sin())


def casts_by_autocast(x):
    with torch.autocast("cpu"):
        return x @ x.t()


HANDLED = {
    "contiguous and reshape copy when eager does": write_to_contiguous,
    "no_grad": no_grad_inside,
    "detach and .data": lambda x: x * x.detach() * x.data,
    "edges of softplus and sinc": lambda x: F.softplus(x * 0 + 200) + torch.sinc(x - x.detach()),
    "std of a constant": lambda x: (x - x.detach() + 3).std(1),
    "an autograd.Function's backward": lambda x: Scaled.apply(Flipped.apply(x)),
    "an apply that was bound earlier": functions_bound_before_tracing,
    "an in-place update of .data": step_on_data,
    "seeding before a draw": seeds_first,
    "equal draws are not merged": lambda x: x * (torch.rand(3) - torch.rand(3)),
    "writes through views": write_through_views,
    "reshaping in place": reshape_in_place,
    "writing into a new tensor": fill_a_factory,
    "0-dim indices, lists of tensors and tolist": read_and_rebuild,
    "the gradient of an attention mask": attend_with_a_learned_mask,
    "composites inside composites": lambda x: F.cosine_similarity(x, F.normalize(x.flip(0))),
    "Python numbers are not 0-dim tensors": lambda x: (x.long() * 2.0, x.long() * torch.tensor(2.0).double()),
    "autocast": casts_by_autocast,
}


@pytest.mark.parametrize("name", HANDLED)
def test_it_matches_eager(name, backend):
    assert_matches_eager(HANDLED[name], torch.randn(2, 3))


def test_draws_are_not_folded_into_constants(backend):
    f = ft.jit(lambda: torch.rand(3))
    assert_same(seeded(lambda: [f(), f()]), seeded(lambda: [torch.rand(3), torch.rand(3)]))


@pytest.mark.parametrize("operator", [torch.native_batch_norm, torch.ops.aten._native_batch_norm_legit])
def test_batch_norm_writes_statistics_whatever_its_schema_says(operator, backend):
    def f(x, mean, variance):
        return operator(x, None, None, mean, variance, True, 0.1, 1e-5)[0]

    assert_matches_eager(f, torch.randn(4, 3), torch.zeros(3), torch.ones(3), grad=False)


def test_a_checkpoint_still_saves_memory():
    def loss(x, call):
        return call(lambda y: (y @ y).tanh() @ y, x).sin().sum()

    def recomputed(call):
        report = ft.explain(ft.grad(loss), torch.randn(4, 4), call, backend="torch")
        return {value.primitive for value in report.recomputed}

    assert "matmul" not in recomputed(lambda f, x: f(x))
    assert "matmul" in recomputed(lambda f, x: checkpoint(f, x, use_reentrant=False))


def test_lazily_negated_and_conjugated_arguments(backend):
    z = torch.randn(3, dtype=torch.complex64)
    f = ft.jit(lambda x: x + 1)
    assert z.conj().is_conj() and z.conj().imag.is_neg()
    for x in (z, z.conj(), z.imag, z.conj().imag):
        assert_same(f(x), x + 1)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize(
    "make",
    [lambda: nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), lambda: nn.LSTM(4, 4, batch_first=True)],
)
def test_layers_with_fused_kernels_are_traced_in_their_parts(make, grad_mode):
    layer, x = make().eval(), torch.randn(2, 3, 4)
    with grad_mode():
        assert_same(ft.jit(layer, backend="torch")(x), layer(x))
        assert ft.explain(layer, x).fallbacks == ()


def test_code_is_told_that_it_is_compiled_only_where_it_cannot_read_values():
    original, answers = torch.compiler.is_compiling, []

    def f(x):
        answers.append(torch.compiler.is_compiling())
        return x.sum()

    for transformed in (ft.grad(f), ft.vmap(f), ft.vmap(ft.grad(f))):
        ft.eval_shape(transformed, torch.ones(2))
    assert answers == [False, True, True]
    assert torch.compiler.is_compiling is original


def seeds_late(x):
    y = torch.rand(3)
    torch.manual_seed(0)
    return x + y


REFUSED = {
    r"assignment to \.data": lambda x: setattr(x, "data", x * 2),
    "grad_fn": lambda x: x.sin().grad_fn,
    "seeding": seeds_late,
    "reshape an argument": lambda x: x.unsqueeze_(0),
    "memory": lambda x: x.data_ptr(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_it_is_refused_at_the_user_s_line(message):
    with pytest.raises(ft.errors.UnsupportedError, match=rf"(?s){message}.*test_traps\.py:\d+"):
        ft.jit(REFUSED[message])(torch.randn(3, requires_grad=True))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
@pytest.mark.parametrize(
    "f", [lambda x: x.cuda()[0], lambda x: x.to("cuda").sin(), lambda x: torch.zeros(2, device="cuda")]
)
def test_a_missing_device_raises_as_in_eager(f):
    x = torch.ones(2, requires_grad=True)
    with pytest.raises((AssertionError, RuntimeError)) as eager:
        f(x)
    with pytest.raises(eager.type):
        ft.jit(f)(x)
