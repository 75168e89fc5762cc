import pytest
import torch

import functrace as ft
from functrace.errors import UnsupportedError
from tests.support.eager import assert_matches_eager, assert_raises_like_eager
from tests.support.layouts import assert_layouts_match_eager
from tests.support.programs import normal

INPUTS = {
    "contiguous": normal(4, 3, 6),
    "permuted": normal(6, 4, 3).permute(1, 2, 0),
    "sliced": normal(5, 3, 12)[1:, :, ::2],
}

# No two elements of these views share a location, so they can be written.
VIEWS = [
    lambda x: x[1:, None, -1, ::2],
    lambda x: x.permute(2, 0, 1)[1:5].mT,
    lambda x: x.unflatten(2, (2, 3)).movedim(0, -1).squeeze(),
    lambda x: x.narrow(1, 1, 2).unsqueeze(-1).expand(1, -1, -1, -1, 1),
    lambda x: x[:, :1].expand(2, 4, 5, 6)[0, 1:, 2],
    lambda x: x.unfold(2, 3, 1)[:, :, 1].detach(),
    lambda x: x.unfold(2, 3, 1)[..., 0],
    lambda x: x.diagonal(),
    lambda x: x.diagonal(2, 2, 0)[1],
    lambda x: x.diagonal(-1, 0, 1),
    lambda x: x.diagonal(7),
    lambda x: x.unfold(2, 2, 3),
    lambda x: x.unfold(0, 2, 2)[:, 1],
    lambda x: x[0, 0, 0].unfold(0, 1, 1),
    lambda x: x.as_strided((2, 3), (x.stride(0), 2 * x.stride(2)), x.storage_offset() + x.stride(1)),
]
# These copy for some strides and not for others, or repeat elements.
OTHERS = [
    lambda x: x.reshape(12, 6),
    lambda x: x.flatten(1),
    lambda x: x.contiguous(),
    lambda x: x.mT.clone(),
    lambda x: x.to(torch.float32),
]
PARTS = [lambda x: x.chunk(4, 2)[1].unbind(1)[2], lambda x: x.split([1, 3])[1][0].t()]
REPEATING = [lambda x: x[:, :1].expand(2, 4, 5, 6), lambda x: x.unfold(2, 3, 1)]


def read_all(x):
    return [view(x) for view in VIEWS + OTHERS + PARTS + REPEATING]


def test_reading(backend):
    assert_matches_eager(read_all, INPUTS["sliced"])


@pytest.mark.parametrize("x", INPUTS.values(), ids=INPUTS)
def test_layouts(x):
    assert_layouts_match_eager(read_all, x)


@pytest.mark.parametrize("x", INPUTS.values(), ids=INPUTS)
@pytest.mark.parametrize("view", VIEWS + OTHERS + PARTS)
def test_a_write_reaches_the_base_exactly_when_it_does_in_eager(view, x, monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")

    def f(x):
        earlier = x[2]
        view(x).mul_(3).sin_()
        return x, earlier

    assert_matches_eager(f, x, grad=False)
    # Autograd refuses writes to the results of an operator that returns several views.
    assert_matches_eager(lambda x: f(x.clone()), x, grad=view not in PARTS)


def test_views_of_the_bits(backend):
    def f(x):
        y = x.float()
        y.view(torch.int32).bitwise_and_(-(2**16))
        x[1].view(torch.uint8)[:, 7::8] = 63
        return y, x.view(torch.int16), y[1:].view(torch.int64), y.mT.view(torch.int32)

    assert_matches_eager(f, INPUTS["contiguous"], grad=False)
    assert_layouts_match_eager(f, INPUTS["contiguous"])


def test_changing_metadata_in_place():
    def f(x):
        y = x.clone()
        row = y[0]
        y.unsqueeze_(0).transpose_(1, 3).squeeze_(0)[1] = 5
        return y, row, torch.empty(0).resize_(2, 3).fill_(1)

    assert_matches_eager(f, INPUTS["contiguous"])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.mT.view(-1),
        lambda x: x.view(5, -1),
        lambda x: x.view(-1, -1),
        lambda x: x.permute(0, 0, 1),
        lambda x: x.expand(4, 4, 6),
        lambda x: x[4],
        lambda x: x.narrow(0, 3, 2),
        lambda x: x.split([1, 1]),
        lambda x: x.diagonal(0, 1, 1),
        lambda x: x.unfold(0, 5, 1),
        lambda x: x.unfold(0, 2, 0),
        lambda x: x.as_strided((2,), (-1,)),
        lambda x: x.mT.view(torch.int32),
        lambda x: x.float()[..., 1:5].view(torch.int64),
    ],
)
def test_refuses_what_eager_refuses(f):
    assert_raises_like_eager(f, INPUTS["contiguous"])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[1].as_strided((2,), (1,), 0),
        lambda x: x[..., ::2].as_strided((2,), (1,)),
        lambda x: x[torch.tensor(1)].as_strided((2,), (1,), 0),
        lambda x: x.clone().resize_(100),
    ],
)
def test_memory_beyond_the_tensor_is_refused(f):
    with pytest.raises(UnsupportedError, match=r"test_views\.py"):
        ft.jit(f)(INPUTS["contiguous"])
