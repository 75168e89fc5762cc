"""A short run of the fuzzer on fixed seeds, with the compiler's usual flags. `make fuzz` is the long one."""

import collections
import sys

import pytest

from fuzz.batches import check_trials
from fuzz.sampling import trial_of
from fuzz.trials import SHARES

SEEDS = {"torch": range(80), "cpu": range(100, 150), "cuda": range(160, 185)}


def passing(seeds, shares, backend, cuda_kernels=None):
    """Each trial with its outcome. Raises the first failure."""
    trials = [trial_of(seed, shares) for seed in seeds]
    outcomes = check_trials(trials, backend, cuda_kernels)
    for seed, trial, outcome in zip(seeds, trials, outcomes, strict=True):
        if isinstance(outcome, Exception):
            outcome.add_note(f"Seed {seed}:{trial}")
            raise outcome
    return list(zip(trials, outcomes, strict=True))


@pytest.mark.parametrize("name", SEEDS)
def test_random_programs_agree_with_eager(name, cuda_kernels):
    if name == "cuda" and sys.platform != "linux":
        pytest.skip("the emulator needs GCC and glibc")
    checked = collections.Counter()
    for trial, outcome in passing(SEEDS[name], SHARES, name, cuda_kernels):
        checked[trial.property] += not outcome.verdict.startswith("skipped")
    assert checked.total() >= 0.8 * len(SEEDS[name])
    assert name != "torch" or all(checked[each] for each in SHARES)


@pytest.mark.parametrize(("name", "count"), [("torch", 60), ("cpu", 4)])
def test_random_python_state_agrees_with_eager(name, count):
    verdicts = [outcome.verdict for _, outcome in passing(range(count), {"state": 1}, name)]
    assert verdicts.count("exact") >= 0.7 * count


@pytest.mark.parametrize(("name", "count"), [("torch", 60), ("cpu", 8)])
def test_random_uses_of_results_agree_with_eager(name, count):
    outcomes = [outcome for _, outcome in passing(range(count), {"results": 1}, name)]
    assert sum(outcome.elements > outcome.unjudged for outcome in outcomes) >= 0.9 * count


@pytest.mark.counts_traces
@pytest.mark.parametrize(("name", "count"), [("torch", 8), ("cpu", 2), ("cuda", 1)])
def test_random_programs_agree_with_eager_at_many_sizes(name, count, cuda_kernels):
    if name == "cuda" and sys.platform != "linux":
        pytest.skip("the emulator needs GCC and glibc")
    outcomes = [outcome for _, outcome in passing(range(count), {"sizes": 1}, name, cuda_kernels)]
    assert sum(outcome.calls for outcome in outcomes) >= 8 * count
    assert sum(outcome.reused for outcome in outcomes) >= 3 * count


def test_random_update_steps_donate_without_a_race():
    assert sum(outcome.is_threaded for _, outcome in passing(range(15), {"donation": 1}, "cpu")) >= 5


def test_a_seed_names_one_trial():
    assert repr(trial_of(7)) == repr(trial_of(7)) != repr(trial_of(8))
