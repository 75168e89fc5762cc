"""A slice of `make conformance`, and proof that it can tell right from wrong."""

import random

import pytest
import torch

from conformance import report, samples, workers
from conformance.comparison import difference
from conformance.sizes import verdicts as sizes
from conformance.verdicts import MATCH, RAISES, WRONG, Settings, Verdict, verdicts_of

# Each of these was once wrong, in a way that some other entry could be too.
ONCE_WRONG = [
    *("addr", "broadcast_shapes", "nn.functional.batch_norm", "nn.functional.glu"),
    *(
        "addbmm",
        "as_strided_copy",
        "as_strided_scatter",
        "fft.rfftn",
        "gather",
        "linalg.eig",
        "linalg.svdvals",
    ),
    *("linalg.matrix_rank.hermitian", "logcumsumexp", "native_batch_norm", "nn.functional.embedding_bag"),
]


def problems(names, settings, allowed):
    return [(name, x) for name in names for x in verdicts_of(name, settings) if x.kind not in allowed]


def test_no_entry_of_a_seeded_slice_is_wrong():
    names = random.Random(0).sample(list(samples.entries()), 16)
    assert problems(names, Settings(samples=2, compiled_samples=1), [MATCH, RAISES]) == []


def test_entries_that_were_once_wrong_match():
    for name, verdict in problems(ONCE_WRONG, Settings(compiled_samples=0), [MATCH]):
        reads_gaps = name.startswith("as_strided") and "rearranged" in verdict.label
        assert reads_gaps and verdict.kind == RAISES, (name, verdict)


def test_no_entry_of_a_slice_is_wrong_at_other_sizes():
    names = random.Random(1).sample(list(samples.entries()), 6)
    verdicts = [(name, x) for name in names for x in sizes.verdicts_of(name, Settings(1, 0))]
    assert [(name, x) for name, x in verdicts if x.kind == WRONG] == []
    assert {"values", "vjp", "vmap"} <= {x.aspect for _, x in verdicts if x.kind == MATCH}


@pytest.mark.parametrize(
    ("ours", "is_same"),
    [
        (torch.tensor([1.0, 2.000001]), True),
        (torch.tensor([1.0, 2.001]), False),
        (torch.tensor([1.0, torch.nan]), False),
        (torch.tensor([1.0, 2.0]).double(), False),
        (torch.tensor([[1.0, 2.0]]), False),
    ],
)
def test_differences_are_noticed(ours, is_same):
    eager = torch.tensor([1.0, 2.0])
    assert (not difference(ours, eager, eager.double, by_type=False, is_derivative=True)) == is_same


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_crash_is_a_wrong_verdict():
    def fake_verdicts(name, _):
        if name == "bad":
            raise SystemExit
        return [Verdict("values", "torch", MATCH)]

    results = dict(workers.run_entries(fake_verdicts, ["bad", "good"], Settings(), jobs=1))
    assert [results[name][0].kind for name in ("bad", "good")] == [WRONG, MATCH]
    assert report.missed_targets(results) == ["values"]
