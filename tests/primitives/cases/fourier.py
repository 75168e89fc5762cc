import torch

from functrace import primitives as p
from tests.support.programs import case, normal


def transforms(z):
    return [
        p.fft(z, rank=1, scaling=0, forward=True),
        p.fft(z, rank=2, scaling=0.5, forward=False),
        p.irfft(z, rank=1, scaling=1, size=5),
        p.irfft(z, rank=2, scaling=0, size=4),
        p.rfft(p.real(z), rank=1, scaling=1, onesided=True),
        p.rfft(p.transposed(p.imag(z)), rank=2, scaling=0.5, onesided=True),
        p.rfft(p.real(z), rank=2, scaling=0, onesided=False),
    ]


CASES = [case("fourier", transforms, normal(4, 3, dtype=torch.complex128))]
