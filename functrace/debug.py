"""Seeing what a transformed function computes."""

from functrace.api.observed import nans

__all__ = ["nans"]
