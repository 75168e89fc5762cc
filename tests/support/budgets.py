"""Running functions under memory budgets."""

import pytest

import functrace as ft
from tests.support.eager import assert_same, seeded


def minimum_budget(transform, f, *args):
    with pytest.raises(ft.errors.BudgetError) as refused:
        ft.explain(transform(ft.remat(f, budget=0)), *args)
    return refused.value.minimum


def unlimited_peak(transform, f, *args):
    return ft.explain(transform(f), *args).peak_bytes


def assert_fits(transform, f, budget, *args, **tolerances):
    """Under `budget`, the plan stays within it and the results do not change. Returns the report."""
    limited = transform(ft.remat(f, budget=budget))
    report = ft.explain(limited, *args)
    assert report.peak_bytes <= budget
    assert_same(
        seeded(ft.jit(limited), *args), seeded(ft.jit(transform(f), backend="torch"), *args), **tolerances
    )
    return report


def loops_in(report):
    return [call.primitive for call in report.torch_calls if call.primitive in ("tiled", "revolve", "scan")]
