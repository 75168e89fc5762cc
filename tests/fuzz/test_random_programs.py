"""A short run of the fuzzer on fixed seeds, with the compiler's usual flags. `make fuzz` is the long one."""

import collections
import sys

import pytest

from fuzz.batches import check_trials
from fuzz.sampling import trial_of
from fuzz.trials import PROPERTIES

SEEDS = {"torch": range(80), "cpu": range(100, 150), "cuda": range(160, 185)}


@pytest.mark.parametrize("name", SEEDS)
def test_random_programs_agree_with_eager(name, cuda_kernels):
    if name == "cuda" and sys.platform != "linux":
        pytest.skip("the emulator needs GCC and glibc")
    trials, checked = list(map(trial_of, SEEDS[name])), collections.Counter()
    for seed, trial, outcome in zip(
        SEEDS[name], trials, check_trials(trials, name, cuda_kernels), strict=True
    ):
        if isinstance(outcome, Exception):
            outcome.add_note(f"Seed {seed}:{trial}")
            raise outcome
        checked[trial.property] += not outcome.verdict.startswith("skipped")
    assert checked.total() >= 0.8 * len(trials)
    assert name != "torch" or all(checked[each] for each in PROPERTIES)


def test_a_seed_names_one_trial():
    assert repr(trial_of(7)) == repr(trial_of(7)) != repr(trial_of(8))
