"""Seeing what a transformed function computes."""

from functrace.api.observed import nans
from functrace.api.printing import print

__all__ = ["nans", "print"]
