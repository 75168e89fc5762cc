"""Policies for `remat`: which values a backward pass may keep. It computes the others again.

A policy is any function from a `Value` to a bool. Define it once, outside the training loop: a compiled
program is found again only under an equal policy.
"""

from __future__ import annotations

from dataclasses import dataclass

from functrace.ir.atoms import PRIMITIVES
from functrace.ir.origin import Policy, Value, everything_saveable, nothing_saveable

__all__ = [
    "Policy",
    "Value",
    "dots_saveable",
    "everything_saveable",
    "nothing_saveable",
    "save_only_these_names",
]


def dots_saveable(value: Value) -> bool:
    """Keep the results of matrix products, convolutions and attention."""
    return value.primitive in PRIMITIVES and PRIMITIVES[value.primitive].is_dot


@dataclass(frozen=True)
class _Named:
    names: frozenset[str]

    def __call__(self, value: Value) -> bool:
        return not self.names.isdisjoint(value.names)


def save_only_these_names(*names: str) -> Policy:
    """Keep the values that `checkpoint_name` gave one of `names`."""
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"save_only_these_names takes strings, one for each name, but got {names}.")
    return _Named(frozenset(names))
