"""Errors that the cuda backend reports late, because it never waits for the device."""

from functrace.backends import BACKENDS as _BACKENDS

__all__ = ["synchronize"]


def synchronize() -> None:
    """Wait for the GPUs on which kernels check their data, and raise the error of any check that has failed."""
    _BACKENDS["cuda"].synchronize()
