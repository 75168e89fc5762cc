"""Interpreters from programs to programs. None of them touches a tensor."""

from functrace.transforms import opaque  # noqa: F401 (it gives the primitive of that name its rules)
