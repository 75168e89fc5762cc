"""Choosing which forward values a backward pass keeps, and which it computes again."""

from functrace.transforms.linearize import Linearized


def save_less(linearized: Linearized) -> Linearized:
    return linearized
