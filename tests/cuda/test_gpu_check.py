"""The checks for a real GPU, where there is one, and the logic of `benchmarks.gpu_check` everywhere."""

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.gpu_check import Timing
from tests.cuda import on_gpu
from tests.cuda.placement import GPU


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_real_gpu():
    for check in on_gpu.CHECKS.values():
        check(torch.device("cuda", 0))


@pytest.mark.parametrize(
    "name", [*on_gpu.PORTABLE, "broadcasts", "indexing primitives", "recomputed_dropout"]
)
def test_a_check_passes_on_the_emulator(name, gpu, monkeypatch):
    monkeypatch.delenv("FUNCTRACE_CUDA_DEBUG")
    on_gpu.CHECKS[name](GPU)
    assert gpu.launched


def test_with_no_gpu_it_says_so_and_fails(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_check.main() == 2
    assert "no GPU" in capsys.readouterr().err


MEAN, NONE = (gpu_check.nll_name(1_000_000, reduction) for reduction in ("mean", "none"))


@pytest.mark.parametrize(
    ("timings", "missed"),
    [
        ([Timing("norm_gelu", 90, 1, 5, 1), Timing("gpt", 1, 1, 5, 2)], []),
        ([Timing("norm_gelu", 80, 1, 5, 2)], ["norm_gelu reaches 80% of copy bandwidth, under 85%"]),
        ([Timing("gpt", 1, 3, 5, 2)], ["gpt takes 1.50x as long as torch.compile"]),
        ([Timing("gpt", 1, 3, 5, None)], ["gpt was not compared with torch.compile"]),
        ([Timing(MEAN, 1, 1.4, 5, 5), Timing(NONE, 1, 1, 5, 5)], []),
        (
            [Timing(MEAN, 1, 2, 5, 5), Timing(NONE, 1, 1, 5, 5)],
            [f"{MEAN} takes 2.00x as long as none, over 1.5x"],
        ),
    ],
)
def test_targets(timings, missed):
    assert list(gpu_check.missed_targets(timings, copy_rate=100)) == missed


@pytest.fixture
def quick(gpu, monkeypatch):
    for name, value in {"COPY_BYTES": 1024, "ROUNDS": 1, "CALLS": 1}.items():
        monkeypatch.setattr(gpu_check, name, value)
    monkeypatch.setattr(torch, "compile", lambda f: f)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)


@pytest.mark.usefixtures("quick")
def test_a_run_reports_each_case_and_goes_on_after_a_failure(capsys):
    good, nll = gpu_check.workload_case("norm_gelu", 4, 32), gpu_check.nll_case(50, "mean")
    wrong = nll._replace(name="wrong", eager=lambda x, y: nll.eager(x, y) + 1)
    checks = {"broken": lambda device: 1 / 0, "fine": lambda device: None}
    assert gpu_check.check(GPU, checks, [wrong, good, nll._replace(compiled=lambda: 1 / 0)]) == 1
    output = capsys.readouterr().out
    for text in ("1 of 2 checks pass", "wrong failed", "| norm_gelu |", "nll_loss 50 mean was not compared"):
        assert text in output


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize(("deadline", "status"), [(10**6, 0), (0, 1)])
def test_the_status_is_zero_only_if_all_is_compared_in_time(deadline, status, monkeypatch):
    monkeypatch.setattr(gpu_check, "seconds", lambda function, device: 1.0)
    monkeypatch.setattr(gpu_check, "LAST_COMPILE", deadline)
    assert gpu_check.check(GPU, {}, [gpu_check.nll_case(50, "mean")]) == status
