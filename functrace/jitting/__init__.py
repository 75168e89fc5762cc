"""Reusing a trace: the jitted function, its cache, its guards, and jitted modules."""
