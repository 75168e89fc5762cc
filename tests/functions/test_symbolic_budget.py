"""A budget holds at every size, and one plan serves a range of them."""

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.backends import compilation
from functrace.compiler import budget
from functrace.ir import sizes
from functrace.ir.symbols import state
from tests.support import loops
from tests.support.eager import assert_same

pytestmark = pytest.mark.counts_traces
WIDTH, CLASSES = 32, 500


def chain(weights, h):
    """Each layer mixes the rows, so that only recomputation can save memory."""
    for w in weights:
        h = h + torch.tanh((h - h.mean(0)) @ w)
    return h.square().mean()


def classifier(weights, h):
    """Its scores must be made in pieces."""
    labels = torch.arange(h.shape[0]) % CLASSES
    return F.cross_entropy(h @ weights[0], labels)


def recurrence(weights, h):
    scan = ft.scan if type(h) is not torch.Tensor else loops.scan
    return scan(lambda h, _: (torch.tanh(h @ weights[0]), None), h, torch.empty(40))[0].sum()


def matrices(count, columns=WIDTH):
    return [torch.randn(WIDTH, columns, dtype=torch.float64) / WIDTH**0.5 for _ in range(count)]


CASES = {
    "recomputation": (chain, lambda: matrices(12), 900_000),
    "pieces": (classifier, lambda: matrices(1, CLASSES), 400_000),
    "snapshots": (recurrence, lambda: matrices(1), 1_200_000),
}


@pytest.fixture
def watched(monkeypatch):
    """The searches that are made, and the peak of each budgeted plan that runs, measured for its call's sizes."""
    searches, peaks, fit, build = [], [], budget._fit_goal, compilation._build

    def measured(plan, has_budgets, backend, is_labelled):
        run = build(plan, has_budgets, backend, is_labelled)

        def measure(*operands):
            with sizes.bound(state.binding, guards={}):
                held = sum(sizes.value_of(region.held) for region in plan.program.budgets)
                peaks.append(backend.planner.footprint(plan).peak + held)
            return run(*operands)

        return measure if has_budgets else run

    monkeypatch.setattr(budget, "_fit_goal", lambda goal, *rest: searches.append(goal) or fit(goal, *rest))
    monkeypatch.setattr(compilation, "_build", measured)
    return searches, peaks


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("through_backward", [False, True], ids=["grad", "backward"])
def test_a_budget_holds_at_every_size(name, through_backward, watched):
    f, make, limit = CASES[name]
    searches, peaks = watched
    weights, limited = [w.requires_grad_(through_backward) for w in make()], ft.remat(f, budget=limit)
    jitted = ft.jit(limited if through_backward else ft.grad(limited), backend="cpu")

    def check(rows):
        h = torch.randn(rows, WIDTH, dtype=torch.float64)
        found = torch.autograd.grad(jitted(weights, h), weights) if through_backward else jitted(weights, h)
        leaves = [w.detach().requires_grad_() for w in weights]
        assert_same(list(found), list(torch.autograd.grad(f(leaves, h), leaves)))

    for rows in (255, 256):
        check(rows)
    assert ft.explain(ft.grad(f), weights, torch.empty(256, WIDTH).double()).peak_bytes > limit
    made = len(searches)
    for rows in (250, 201, 173, 232):
        check(rows)
    assert len(searches) == made
    for rows in (330, 20, 1):
        check(rows)
    assert len(searches) > made and len(peaks) >= 9 and max(peaks) <= limit


def test_a_size_that_cannot_fit_is_refused_and_others_go_on():
    step, weights = ft.jit(ft.grad(ft.remat(chain, budget=900_000)), dynamic=True), matrices(12)
    small, large = (torch.randn(rows, WIDTH, dtype=torch.float64) for rows in (100, 9000))
    expected = step(weights, small)
    with pytest.raises(ft.errors.BudgetError, match=r"f64\[9000,32\]"):
        step(weights, large)
    assert_same(step(weights, small), expected)
