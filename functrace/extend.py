"""Defining primitives, and interpreting programs."""

__all__: list[str] = []
