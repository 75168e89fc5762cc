from functools import partial

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from tests.support.derivatives import assert_eager_strides, assert_higher_derivatives
from tests.support.eager import assert_matches_eager, assert_raises_like_eager, assert_same
from tests.support.programs import normal

# The function, and the shapes of its input, weight and bias.
VARIANTS = {
    "1-D": (partial(F.conv1d, stride=2, padding=1), (2, 3, 8), (4, 3, 3), (4,)),
    "2-D": (
        partial(F.conv2d, stride=(2, 1), padding=(0, 2), dilation=(1, 2)),
        (2, 3, 6, 5),
        (4, 3, 3, 2),
        (4,),
    ),
    "3-D": (partial(F.conv3d, padding=1), (2, 2, 3, 4, 3), (3, 2, 2, 3, 1), (3,)),
    "groups": (partial(F.conv2d, groups=2), (2, 4, 5, 5), (6, 2, 2, 2), (6,)),
    "same": (partial(F.conv2d, padding="same"), (1, 2, 5, 5), (3, 2, 2, 3)),
    "unbatched": (F.conv2d, (2, 4, 4), (3, 2, 2, 2), (3,)),
    "no examples": (F.conv2d, (0, 2, 4, 4), (3, 2, 2, 2), (3,)),
    "transposed": (
        partial(F.conv_transpose2d, stride=2, padding=1, output_padding=(1, 0), groups=2),
        (2, 4, 3, 4),
        (4, 3, 3, 2),
        (6,),
    ),
    "padded by a stride": (partial(F.conv_transpose1d, dilation=3, output_padding=2), (2, 2, 4), (2, 3, 2)),
    "transposed 3-D": (partial(F.conv_transpose3d, stride=2), (1, 2, 2, 3, 2), (2, 3, 2, 2, 2), (3,)),
}


def variant(name, dtype=torch.float64):
    f, *shapes = VARIANTS[name]
    return f, *(normal(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", VARIANTS)
def test_values_and_gradients(name, backend):
    assert_matches_eager(*variant(name))


@pytest.mark.parametrize("name", ["2-D", "groups", "transposed"])
def test_higher_derivatives(name, backend):
    assert_higher_derivatives(*variant(name))


@pytest.mark.parametrize("name", ["2-D", "transposed"])
def test_other_dtypes(name, backend):
    assert_matches_eager(*variant(name, torch.float32))
    assert_matches_eager(*variant(name, torch.complex128))
    f, *tensors = variant(name)
    assert_matches_eager(f, *((4 * x).long() for x in tensors))


@pytest.mark.not_emulated("with cuDNN, torch adds the bias afterwards")
def test_half_types_add_the_bias_before_they_round(backend):
    x, w, b = (torch.tensor(data, dtype=torch.bfloat16) for data in ([[[4096, 1]]], [[[1, 1]]], [-4096]))
    assert ft.jit(F.conv1d)(x, w, b).item() == 1


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("name", ["2-D", "3-D", "transposed"])
def test_channels_last(name, position, backend):
    f, *tensors = variant(name, torch.float32)
    tensors[position] = tensors[position].movedim(1, -1).contiguous().movedim(-1, 1)
    assert_eager_strides(f, *tensors)
    assert_matches_eager(f, *tensors)


@pytest.mark.parametrize("in_dims", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("size", [0, 3])
def test_batched_gradients(in_dims, size, backend):
    f, x, w, _ = variant("groups")

    def loss(x, w):
        return f(x, w).sin().sum()

    stacks = [
        t if dim is None else normal(3, *t.shape, seed=5) for t, dim in zip((x, w), in_dims, strict=True)
    ]
    expected = torch.func.vmap(torch.func.grad(loss, (0, 1)), in_dims)(*stacks)
    given = [t if dim is None else t[:size] for t, dim in zip(stacks, in_dims, strict=True)]
    assert_same(ft.vmap(ft.grad(loss, (0, 1)), in_dims)(*given), tuple(g[:size] for g in expected))


x, w = normal(2, 4, 5, 5), normal(4, 4, 3, 3)
REFUSED = {
    "rank": lambda: F.conv2d(x[0, 0], w),
    "channels": lambda: F.conv2d(x[:, :3], w),
    "groups": lambda: F.conv2d(x, w[:3, :2], groups=2),
    "no groups": lambda: F.conv2d(x, w, groups=0),
    "small input": lambda: F.conv2d(x, w, dilation=3),
    "stride": lambda: F.conv2d(x, w, stride=0),
    "strides": lambda: F.conv2d(x, w, stride=(1, 1, 1)),
    "padding": lambda: F.conv2d(x, w, padding=-1),
    "strided same": lambda: F.conv2d(x, w, stride=2, padding="same"),
    "mixed dtypes": lambda: F.conv2d(x, w.float()),
    "bools": lambda: F.conv2d(x > 0, w > 0),
    "bias size": lambda: F.conv2d(x, w, torch.zeros(1).double()),
    "bias dtype": lambda: F.conv2d(x, w, torch.zeros(4)),
    "output padding": lambda: F.conv_transpose2d(x, w, output_padding=1),
    "nothing left": lambda: F.conv_transpose2d(x, w, padding=4),
    "transposed channels": lambda: F.conv_transpose2d(x, w[:3]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(name):
    assert_raises_like_eager(REFUSED[name])
