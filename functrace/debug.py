"""Seeing what a transformed function computes."""

from functrace.api.debugging import nans, print

__all__ = ["nans", "print"]
