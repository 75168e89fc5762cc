"""The properties with programs of their own must each notice a fault of their kind, in programs that they draw."""

import pytest
import torch

import functrace as ft
from functrace.compiler import donation
from functrace.ir.symbols import Guard
from fuzz.batches import check_trials
from fuzz.rounding import Mismatch
from fuzz.sampling import trial_of
from tests.support import loops


@pytest.fixture(autouse=True)
def _no_program_outlives_its_fault():
    ft.clear_caches()
    yield
    ft.clear_caches()


def first_failure(property, backend="torch"):
    for seed in range(30):
        (outcome,) = check_trials([trial_of(seed, {property: 1})], backend)
        if isinstance(outcome, Exception):
            return outcome
    return None


@pytest.mark.parametrize("property", ["state", "results"])
def test_a_plain_call_passes(property, monkeypatch):
    monkeypatch.setattr(ft, "jit", lambda f, backend: f)
    for name in ("scan", "fori_loop", "while_loop", "cond"):
        monkeypatch.setattr(ft, name, getattr(loops, name))
    assert first_failure(property) is None


def unguarded(f, backend):
    """Runs `f` only for an argument that it has not seen."""
    results = {}

    def call(x):
        key = tuple(x.tolist())
        if key not in results:
            results[key] = f(x)
        return results[key]

    return call


def test_a_stale_result_is_found(monkeypatch):
    monkeypatch.setattr(ft, "jit", unguarded)
    assert isinstance(first_failure("state"), Mismatch)


def test_state_that_changes_twice_is_found(monkeypatch):
    monkeypatch.setattr(ft, "jit", lambda f, backend: lambda x: [f(x), f(x)][0])
    assert isinstance(first_failure("state"), Mismatch)


def test_a_refusal_is_a_failure_unless_a_body_changes_state(monkeypatch):
    def refuse(x):
        raise ft.errors.UnsupportedError("planted")

    monkeypatch.setattr(ft, "jit", lambda f, backend: refuse)
    assert isinstance(first_failure("state"), ft.errors.UnsupportedError)


class _Unshared(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.detach().clone()

    @staticmethod
    def backward(context, gradient):
        return gradient


@pytest.mark.parametrize(
    "wrong",
    [
        pytest.param(_Unshared.apply, id="copies"),
        pytest.param(lambda y: y.view_as(y), id="no result depends on another"),
    ],
)
def test_results_that_only_have_the_right_values_and_gradients_are_found(wrong, monkeypatch):
    monkeypatch.setattr(ft, "jit", lambda f, backend: lambda *arguments: list(map(wrong, f(*arguments))))
    outcomes = check_trials([trial_of(seed, {"results": 1}) for seed in range(10)], "torch")
    assert any(isinstance(outcome, Mismatch) for outcome in outcomes)


def test_a_race_on_a_donated_argument_is_found_in_the_plan(monkeypatch):
    def ignores_broadcasts(launch, source, result):
        return launch.kernel.schedule == "pointwise" and source.type.numel == 1

    monkeypatch.setattr(donation, "can_overwrite", ignores_broadcasts)
    assert "other iterations load" in str(first_failure("donation", "cpu"))


def test_overwriting_an_argument_that_was_not_donated_is_found(monkeypatch):
    jit = ft.jit

    def donates_all(f, backend, donate_argnums):
        return jit(f, backend=backend, donate_argnums=range(f.__code__.co_argcount))

    monkeypatch.setattr(ft, "jit", donates_all)
    assert isinstance(first_failure("donation", "cpu"), Mismatch)


@pytest.mark.counts_traces
def test_a_trace_that_serves_sizes_against_its_guards_is_found(monkeypatch):
    monkeypatch.setattr(Guard, "holds", lambda guard, binding: True)
    assert first_failure("sizes") is not None
