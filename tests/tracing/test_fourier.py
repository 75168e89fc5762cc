"""The functions of torch.fft, and the routine that runs the small ones."""

import numpy as np
import pytest
import torch
from torch import fft

import functrace as ft
from functrace.backends.cpu.driver import CpuDriver
from tests.support.eager import assert_matches_eager, assert_raises_like_eager, assert_same
from tests.support.programs import normal


def family(x, z):
    return [
        *(f(x) for f in (fft.fft, fft.ifft, fft.rfft, fft.ihfft, fft.fft2, fft.rfftn, fft.ihfft2)),
        *(f(z) for f in (fft.fft, fft.ifft2, fft.irfft, fft.hfft, fft.irfftn, fft.hfft2, fft.fftn)),
        fft.fft(z, 7, 0, "ortho"),
        fft.rfft(x[:, ::2], 3, 1, "forward"),
        fft.irfft(z.conj(), 9, 1, "ortho"),
        fft.irfftn(z, (2, 1), (2, 0), "forward"),
        fft.ifftn(z.permute(2, 0, 1), dim=(1, 0)),
        fft.rfft2(x[:1].expand(2, -1, -1), dim=(2, 0)),
        fft.fftshift(fft.fft(x)) * fft.fftfreq(6, dtype=x.dtype),
        fft.fftfreq(7, 0.3),
        fft.rfftfreq(5, 2),
    ]


def test_values_strides_and_gradients(backend):
    assert_matches_eager(
        family, normal(3, 4, 6), normal(2, 5, 4, dtype=torch.complex128), grad=backend == "torch"
    )


@pytest.mark.emulated
def test_gradients_of_real_transforms_on_each_device(backend):
    assert_matches_eager(lambda x: fft.irfft2(fft.rfft2(x) * 1j, (3, 5)), normal(3, 4))


def test_nothing_is_opaque():
    x, z = normal(3, 4, 6), normal(2, 5, 4, dtype=torch.complex128)
    program = ft.make_ir(ft.vmap(lambda x, z: ft.jvp(family, (x, z), (x, z))))(x[None], z[None])
    assert "opaque" not in str(program)


def test_an_empty_batch():
    assert ft.vmap(fft.rfft)(torch.ones(0, 6)).shape == (0, 4)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: fft.rfft(x * 1j),
        lambda x: fft.fft(x, 0),
        lambda x: fft.fft(x.bfloat16()),
    ],
)
def test_what_eager_refuses(f):
    assert_raises_like_eager(f, torch.ones(2, 4))


@pytest.fixture
def calls_from_python(monkeypatch):
    calls, write = [], CpuDriver.write_call

    def noting(self, call):
        calls.append(call.equation.primitive.name)
        write(self, call)

    monkeypatch.setattr(CpuDriver, "write_call", noting)
    return calls


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_the_routine_at_every_kind_of_length(dtype, calls_from_python):
    signals = [normal(n, dtype=dtype) for n in (*range(1, 21), 49, 64, 77, 106, 128, 360, 1000, 2048)]

    def transforms(fft, z, x):
        return fft.fft(z), fft.ifft(z), fft.rfft(x), fft.irfft(z[: len(z) // 2 + 1], len(z))

    reals = [z.real for z in signals]
    results = ft.jit(lambda *xs: [transforms(fft, *x) for x in zip(*xs, strict=True)], backend="cpu")(
        signals, reals
    )
    assert not calls_from_python
    for z, ours in zip(signals, results, strict=True):
        exact = z.numpy().astype(np.complex128)
        for got, wanted in zip(ours, transforms(np.fft, exact, exact.real), strict=True):
            assert abs(got.numpy() - wanted).max() <= 8 * torch.finfo(dtype).eps * abs(wanted).max()


def test_a_large_transform_is_one_torch_call(calls_from_python):
    x = normal(512, 256)
    assert_same(ft.jit(fft.rfft, backend="cpu")(x), fft.rfft(x))
    assert calls_from_python == ["rfft"]


def test_a_loop_with_transforms_and_a_complex_carry_is_native(calls_from_python):
    def evolve(psi, k, scan=ft.scan):
        def step(psi, _):
            psi = psi * torch.exp(-0.1j * psi.abs() ** 2)
            return fft.ifft(fft.fft(psi) * torch.exp(-0.05j * k * k)), psi[0]

        return scan(step, psi, k[:3])[0].real.square().sum()

    def in_python(step, carry, rows):
        for row in rows:
            carry, _ = step(carry, row)
        return carry, None

    psi, k = normal(24, dtype=torch.complex128), normal(24, seed=1)
    assert_same(ft.jit(ft.grad(evolve), backend="cpu")(psi, k), torch.func.grad(evolve)(psi, k, in_python))
    assert not calls_from_python
