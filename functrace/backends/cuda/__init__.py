"""Kernels for NVIDIA GPUs, compiled by NVRTC and launched through CuPy, which is imported only when needed."""

from functrace.backends.cuda.failures import WATCHED

__all__ = ["synchronize"]


def synchronize() -> None:
    """Wait for the GPUs on which kernels check their data, and raise the error of any check that has failed."""
    for failures in tuple(WATCHED.values()):
        failures.wait()
