"""Checks for functions that functrace transforms. Each raises an AssertionError that names the leaf."""

from functrace.testing.agreement import check_backends, check_vmap
from functrace.testing.gradients import check_grads

__all__ = ["check_backends", "check_grads", "check_vmap"]
