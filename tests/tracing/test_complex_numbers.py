"""Complex arithmetic, and the views that share a complex tensor's memory."""

import pytest
import torch

from functrace.ir.torch_version import TORCH_VERSION
from tests.support.eager import assert_matches_eager, assert_raises_like_eager


def sample(*shape):
    return torch.randn(shape, dtype=torch.complex128)


def test_functions_and_their_conjugated_gradients(backend):
    def f(z, w, x):
        unary = [g(z) for g in (torch.exp, torch.log, torch.sqrt, torch.tanh, torch.square)]
        mixed = z * w, z / w, z**w, z * x, x + 2j, z.add(w, alpha=1j), z.lerp(w, 0.7j), z**1.5, 2**z, z == w
        built = torch.complex(x, x * x), torch.polar(x.abs(), x), torch.where(x > 0, z, w)
        return unary, mixed, built

    assert_matches_eager(f, sample(5), sample(5), torch.randn(5, dtype=torch.float64))


def test_polar_coordinates_at_the_origin_and_on_the_axes(backend):
    z = torch.tensor([0, 1, -1, 2j, -2j, 3 - 4j], dtype=torch.complex128)
    assert_matches_eager(lambda z: (z.abs(), z.angle(), z.sgn()), z)


def test_views(backend):
    def f(z, pairs):
        conjugates = z.conj() * z, z.conj().imag, z.conj().resolve_conj(), z.conj_physical(), z.mH
        return z.real, z.imag, torch.view_as_real(z), torch.view_as_complex(pairs), pairs.real, conjugates

    assert_matches_eager(f, sample(2, 3), torch.randn(3, 2, dtype=torch.float64))


WRITES = {
    "real": lambda z: z.real.mul_(2),
    "imag": lambda z: z.imag[1:].zero_(),
    "conj": lambda z: z.conj().add_(1j),
    "imag of conj": lambda z: z.conj().imag.add_(1),
    "pairs": lambda z: torch.view_as_real(z)[0].neg_(),
    "round trip": lambda z: torch.view_as_complex(torch.view_as_real(z)).mul_(1j),
    "conj_physical_": lambda z: z.conj_physical_(),
    "a resolved conj is a copy": lambda z: z.conj().resolve_conj().mul_(2),
    "a resolved neg is a copy": lambda z: z.conj().imag.resolve_neg().mul_(2),
    "nothing to resolve is no copy": lambda z: z.conj().conj().resolve_conj().mul_(2),
}


@pytest.mark.parametrize("name", WRITES)
def test_writes_through_views(name, backend):
    def f(z):
        base = z * 1
        return WRITES[name](base), base

    assert_matches_eager(f, sample(3))


@pytest.mark.parametrize(
    "f",
    [
        lambda z: z.real.imag,
        lambda z: z.abs_(),
        lambda z: torch.view_as_real(z.real),
        lambda z: torch.view_as_real(z.conj()),
        lambda z: torch.view_as_complex(z.real),
        lambda z: torch.view_as_complex(z.abs().flatten()[1:3]),
        lambda z: torch.complex(z.real, z.imag.float()),
        lambda z: torch.polar(z.real.bfloat16(), z.imag.bfloat16()),
    ],
)
def test_what_eager_refuses(f):
    assert_raises_like_eager(f, sample(3, 2))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_polar_takes_float16_where_eager_does(backend):
    def f(x):
        return torch.view_as_real(torch.polar(x, x).to(torch.complex64)).half()

    if TORCH_VERSION < (2, 14):
        assert_raises_like_eager(f, torch.rand(4).half())
    else:
        assert_matches_eager(f, torch.rand(4).half(), grad=False)
