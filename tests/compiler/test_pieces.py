"""Concatenation, padding, slices and slice updates inside kernels."""

import re

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from tests.support.eager import assert_matches_eager, assert_same


def rotary(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def interleaved_rotary(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def partial_rotary(x, cos, sin):
    width = x.shape[-1] // 4
    return torch.cat([rotary(x[..., :width], cos[..., :width], sin[..., :width]), x[..., width:]], -1)


def norm_swiglu(x, weight):
    gate, up = (F.rms_norm(x, x.shape[-1:]) * weight).chunk(2, -1)
    return F.silu(gate) * up


def filled(x, y):
    out = x.sin()
    out[:, 8:16] = y[:, :8] * 2
    out[1] += 1
    return out * y


def stored_and_sliced(x):
    y = x.sin()
    return y, y[:, :12] * y[:, 12:]


def checked_halves(table, index):
    return table[index][0] * 2


HEADS = (2, 3, 5, 16), (5, 16), (5, 16)
# A function, its arguments' shapes, and the number of steps that it takes.
CASES = {
    "rotary": (rotary, HEADS, 1),
    "interleaved rotary": (interleaved_rotary, HEADS, 1),
    "partial rotary": (partial_rotary, HEADS, 1),
    "norm and swiglu": (norm_swiglu, [(70, 38), (38,)], 1),
    "unequal parts": (lambda x, y: torch.cat([x * 2, y.exp(), y.cos()], 1).tanh(), [(5, 36), (5, 9)], 1),
    "softmax of a cat": (lambda x, y: torch.cat([x * 2, -y], 1).softmax(1), [(70, 20), (70, 20)], 1),
    "sum of a stack": (lambda x, y: torch.stack([x.sin(), y, x * y]).sum(0), [(5, 20), (5, 20)], 1),
    "totals of a stack": (lambda x, y: torch.stack([x.sin(), y]).sum((1, 2)), [(5, 20), (5, 20)], 1),
    "columns of a cat": (lambda x, y: torch.cat([x.sin(), y], 1).sum(0), [(70, 20), (70, 20)], 1),
    "stored and sliced": (stored_and_sliced, [(5, 24)], 1),
    "updates": (filled, [(2, 24), (2, 24)], 1),
    "padded rows": (lambda x, y: F.pad(x, (3, 2), value=1.5) * y, [(5, 37), (5, 42)], 1),
    "padded by vectors": (lambda x, y: F.pad(x, (8, 16)) * y, [(5, 64), (5, 88)], 1),
    "a token in front": (
        lambda x, token: F.layer_norm(torch.cat([token.expand(3, 1, 16), x], 1), (16,)),
        [(3, 30, 16), (16,)],
        1,
    ),
    "merged heads": (
        lambda x, y: torch.cat([y, x.transpose(1, 2).flatten(2)], 2).sin(),
        [(2, 3, 5, 4), (2, 5, 7)],
        1,
    ),
    "reflected": (lambda x: F.pad(x, (2, 3), mode="reflect").sum(1), [(5, 21)], 1),
    "rolled": (lambda x: x.roll(3, 1) - x, [(5, 21)], 1),
    "computed and padded": (lambda x, y: F.pad((x * y).tanh(), (1, 2, 2, 0)), [(3, 21, 19), (3, 1, 1)], 1),
    "padded twice": (lambda x: F.pad(F.pad(x.sin(), (1, 2)), (2, 1), value=3.0), [(5, 22)], 1),
    "computed and sliced": (lambda x, y: (x * y).exp()[1:, 2:-1].softmax(1), [(5, 21), (21,)], 1),
    "transposed pieces": (lambda x, y: torch.cat([x.T, y], 0).exp(), [(40, 33), (4, 40)], 1),
}


def steps_of(f, *args):
    return len(ft.explain(f, *args, backend="cpu").steps)


@pytest.mark.emulated
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_eagers(name, backend):
    f, shapes, _ = CASES[name]
    assert_matches_eager(f, *map(torch.randn, shapes), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_pieces_take_no_step_of_their_own(name):
    f, shapes, count = CASES[name]
    assert steps_of(f, *map(torch.randn, shapes)) == count


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("f", [rotary, interleaved_rotary, partial_rotary])
def test_a_large_rotary_embedding_is_one_kernel_each_way(f, target):
    def backward(x, cos, sin, cotangent):
        return ft.vjp(lambda x: f(x, cos, sin), x)[1](cotangent)

    x, table = torch.empty(2, 4, 64, 128, dtype=torch.bfloat16), torch.empty(64, 128)
    for report in (
        ft.explain(f, x, table, table, backend=target),
        ft.explain(backward, x, table, table, x.float(), backend=target),
    ):
        assert len(report.kernels) == 1 and report.torch_calls == [] and report.peak_bytes == 0


@pytest.mark.parametrize("name", ["rotary", "padded by vectors"])
def test_aligned_pieces_move_in_vectors_on_a_gpu(name):
    f, shapes, _ = CASES[name]
    (kernel,) = ft.explain(f, *map(torch.empty, shapes), backend="cuda").kernels
    assert "read<4>" in kernel.source and "write<4>" in kernel.source
    assert not re.search(r"\bb\d+\[", kernel.source)


def test_a_row_loss_over_halves_and_its_gradient_pass_over_the_data_once():
    loss = ft.value_and_grad(lambda x, w: norm_swiglu(x, w).square().sum(), argnums=(0, 1))
    report = ft.explain(loss, torch.empty(300, 1100), torch.empty(1100), backend="cpu")
    assert [kernel.schedule for kernel in report.kernels] == ["rows_and_columns"]
    assert report.torch_calls == []


@pytest.mark.emulated
@pytest.mark.parametrize("cut", [8, 5], ids=["unrolled", "selected"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_summed_gradients_of_slices_have_eagers_zeros_and_nans(cut, dtype, backend):
    def f(x):
        return x[:, :cut], x[:, cut:]

    x = torch.zeros(4, 16, dtype=dtype, requires_grad=True)
    values = torch.tensor([-0.0, 0.0, torch.nan, -torch.inf], dtype=dtype)[:, None]
    cotangents = values.repeat(1, cut), values.repeat(1, 16 - cut)
    (expected,) = torch.autograd.grad(f(x), x, cotangents)
    (actual,) = ft.jit(lambda x, cotangents: ft.vjp(f, x)[1](cotangents))(x.detach(), cotangents)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual[:2].signbit(), expected[:2].signbit())


@pytest.mark.emulated
def test_an_index_is_checked_in_the_part_that_is_not_used(backend):
    table, index = torch.randn(5, 4), torch.tensor([[0, 1, 2], [3, 4, 5]])
    with pytest.raises(IndexError):
        ft.jit(checked_halves)(table, index)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_interleaved_pairs_of_each_width(dtype):
    def f(x):
        return torch.stack([x[1::2] + 1, x[::2] * 2], -1)

    x = torch.arange(90).to(dtype)
    assert torch.equal(ft.jit(f, backend="cpu")(x), f(x))


@pytest.mark.parametrize("f", [rotary, interleaved_rotary])
@pytest.mark.parametrize("width", [64, 38])
def test_a_donated_argument_can_take_its_own_halves_swapped(f, width):
    x, cos, sin = torch.randn(3, 51, width)
    expected = f(x, cos, sin)
    torch.testing.assert_close(ft.jit(f, backend="cpu", donate_argnums=0)(x.clone(), cos, sin), expected)


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (lambda cache, new: torch.cat([cache, new], 1), [(4, 100, 16), (4, 1, 16)]),
        (lambda x, y: torch.stack([x, y]), [(100, 16)] * 2),
        (lambda *xs: torch.cat(xs).sin(), [(10, 16)] * 100),
        (lambda x, y: x.slice_scatter(y, 0, 5, 6).sin(), [(100, 16), (1, 16)]),
    ],
)
def test_a_plain_copy_many_pieces_and_a_small_update_stay_copies(f, shapes):
    assert len(ft.explain(f, *map(torch.empty, shapes), backend="cpu").torch_calls) == 1


def test_a_large_kernel_is_not_unrolled_along_its_vectors():
    def f(x):
        y = x.exp()
        return y, y[:, 0] * 2

    assert steps_of(f, torch.empty(10_000, 4)) == 2


def test_a_symbolic_start_chooses_among_unrolled_parts():
    def f(x, start, stop):
        pairs = x.unsqueeze(-1) * x.flatten()[:2]
        pairs[..., start:stop] *= -1
        return pairs

    jitted, x = ft.jit(f, dynamic=True, backend="cpu"), torch.randn(8, 2, 11)
    for bounds in (1, 2), (0, 1):
        assert_same(jitted(x, *bounds), f(x, *bounds))
