"""A slice of `make conformance-cuda`, and proof that it notices the faults that it is for."""

import random
import sys

import pytest

from conformance.cuda.cases import cuda_entries
from conformance.cuda.verdicts import verdicts_of
from conformance.verdicts import WRONG, Settings
from functrace.tracing.modes import dispatch
from tests.cuda import on_gpu_autocast

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs GCC and glibc")


def wrong(names):
    return [(name, x) for name in names for x in verdicts_of(name, Settings(samples=1)) if x.kind == WRONG]


def test_no_entry_of_a_seeded_slice_is_wrong():
    names = random.Random(1).sample([name for name in cuda_entries() if not name.startswith("module")], 6)
    assert wrong([*names, "nn.functional.cross_entropy", "module.BatchNorm1d"]) == []


def test_a_skipped_cast_is_noticed(monkeypatch):
    monkeypatch.setattr(dispatch, "casts_inside", lambda *_: False)
    assert {x.aspect for _, x in wrong(["square"])} == {"types"}


def test_the_check_for_a_real_gpu_runs(gpu):
    assert {name for names in on_gpu_autocast.ENTRIES for name in names} <= cuda_entries().keys()
    on_gpu_autocast.operators(["nn.functional.threshold"], "cuda")
