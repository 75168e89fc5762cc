"""Transforms from programs to programs, and the primitives whose rules apply them."""
