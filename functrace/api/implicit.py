"""Derivatives of what a solver finds."""

__all__: list[str] = []
