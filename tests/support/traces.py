"""Counting how often a jitted function is traced."""

import functrace as ft


def counting_traces(f, **options):
    """`jit(f)`, and a list that gets an item for each trace."""
    traces = []

    def counted(*args, **kwargs):
        traces.append(None)
        return f(*args, **kwargs)

    return ft.jit(counted, **options), traces
