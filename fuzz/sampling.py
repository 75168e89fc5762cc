"""A trial from Hypothesis for each seed, and shrinking one that fails.

Each trial is the first of a search of its own. Most later examples of a search are variations on an earlier one.
"""

import contextlib
from unittest import mock

import hypothesis
from hypothesis.internal.conjecture import providers

from fuzz.batches import check_trials
from fuzz.trials import SHARES, trials


class _Found(BaseException):
    pass


def _search(seed, shares, test, *phases):
    settings = hypothesis.settings(
        max_examples=1,
        phases=[hypothesis.Phase.generate, *phases],
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    # Hypothesis would also draw the constants that it finds in functrace's source, so any edit would change a seed.
    with mock.patch.object(providers, "_get_local_constants", providers.Constants):
        hypothesis.seed(seed)(settings(hypothesis.given(trials(shares))(test)))()


def trial_of(seed, shares=SHARES):
    found = []

    def keep(trial):
        found.append(trial)
        raise _Found

    with contextlib.suppress(_Found):
        _search(seed, shares, keep)
    return found[0]


def shrink(seed, shares, backend):
    """Raises the failure of `trial_of(seed, shares)`, with the simplest trial that Hypothesis finds for it."""

    def check(trial):
        (outcome,) = check_trials([trial], backend)
        if isinstance(outcome, Exception):
            raise outcome

    _search(seed, shares, check, hypothesis.Phase.shrink)
