"""Complex values in kernels, on both backends that have them."""

import math

import pytest
import torch

import functrace as ft
from tests.support.eager import assert_matches_eager, assert_same
from tests.support.programs import normal

UNARY = "neg abs angle sgn reciprocal sqrt rsqrt exp log log2 log10 sigmoid sin cos tan sinh cosh tanh"
FUNCTIONS = {name: getattr(torch, name) for name in UNARY.split()}
FUNCTIONS |= {f"power {n}": lambda z, n=n: z**n for n in (2, -2, 0.5)}
OPERATORS = {name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "eq")}


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", request.param)
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


def sample(device, *shape, seed=0):
    return normal(*shape, seed=seed, dtype=torch.complex128).to(device)


def grid(sizes, dtype):
    parts = torch.tensor([*sizes, *(-size for size in sizes), math.nan], dtype=dtype)
    return torch.complex(*torch.meshgrid(parts, parts, indexing="ij")).flatten()


def assert_close_in_norm(name, got, wanted):
    """Each finite part is within a few ulp of the larger one, and the others are equal."""
    limits = torch.finfo(wanted.dtype if wanted.dtype != torch.bool else torch.float32)
    got, wanted = (torch.view_as_real(x.cpu().to(torch.complex128)) for x in (got, wanted))
    size = wanted.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
    is_close = (got - wanted).abs() <= 16 * limits.eps * (size + limits.tiny)
    assert (is_close | (got == wanted) | (got.isnan() & wanted.isnan())).all(), name


@pytest.mark.parametrize(
    "dtype, device", [(torch.float32, "cpu"), (torch.float64, "cuda")], indirect=["device"]
)
def test_large_tiny_and_non_finite_values(dtype, device):
    limits = torch.finfo(dtype)
    steep = math.log(limits.max)
    edges = [0.0, limits.tiny / 4, 1, 2.5, limits.max, math.inf]
    z = grid([*edges, 1e-4, 1.0001, steep / 2 + 3, steep + 0.2, steep * 1.9], dtype)
    # Eager's own products overflow differently where it contracts them, at the end of a row.
    z, few = torch.cat([z, z[: -len(z) % 64]]), grid(edges, dtype)[:160]
    a, b = (x.flatten() for x in torch.meshgrid(few, few[1::2], indexing="ij"))

    def f(z, a, b):
        return {name: g(z) for name, g in FUNCTIONS.items()} | {
            name: g(a, b) for name, g in OPERATORS.items()
        }

    operands = [x.to(device) for x in (z, a, b)]
    assert not ft.explain(f, *operands).torch_calls
    wanted = f(z, a, b)
    for name, got in ft.jit(f)(*operands).items():
        assert_close_in_norm(name, got, wanted[name])


def test_a_rotary_embedding_and_its_gradient_are_one_kernel_each(device):
    def rotate(x, turns):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)

    x, turns = normal(2, 5, 32).to(device), sample(device, 5, 16)
    for f in (rotate, ft.grad(lambda x, turns: (rotate(x, turns) * x).sum())):
        report = ft.explain(f, x, turns)
        assert len(report.kernels) == 1 and not report.torch_calls
    assert_matches_eager(rotate, x, turns)


def test_sums_pieces_lookups_and_numbers(device):
    def f(z, w, x, index):
        twice = torch.complex(x, x)
        sums = (z * w).sum(), (z + 2j).sum(0), z / (z.conj() * (1 - 3j)).mean(1, keepdim=True), twice.sum(0)
        moved = (
            torch.cat([z, w[:, :3]], 1) * 1j,
            z.T[index] - x[0, 0],
            torch.where(x > 0, z, w).to(torch.complex64),
        )
        return sums, moved, twice.sum(), x.to(z.dtype).sum(1), z.prod(0)

    z, w = sample(device, 5, 19), sample(device, 5, 19, seed=1)
    assert_matches_eager(f, z, w, normal(5, 19).to(device), torch.tensor([3, 0, 18]).to(device))


def test_writes_in_place_and_lazy_conjugates(device):
    def step(z, w, u):
        z.mul_(0.5 + 2j)
        w.copy_(torch.complex(w.imag, w.real) * u)

    ours, theirs = ([sample(device, n, seed=n) for n in (37, 21)] for _ in range(2))
    u = sample(device, 21).conj()
    assert not ft.explain(step, *ours, u).torch_calls
    ft.jit(step)(*ours, u)
    step(*theirs, u)
    assert_same(ours, theirs)
