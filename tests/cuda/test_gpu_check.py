"""The checks for a real GPU, where there is one, and `benchmarks.gpu_check` itself everywhere."""

import json

import pytest
import torch

from benchmarks import gpu_models
from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import report, runner, suite, timings
from benchmarks.gpu_check.report import Timing
from tests.cuda import on_gpu, suites
from tests.cuda.on_gpu_models import by_backward


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_real_gpu():
    for check in suite.checks().values():
        check(torch.device("cuda", 0))


@pytest.mark.parametrize("name", [*on_gpu.PORTABLE, "broadcasts", "indexing primitives", "every_device"])
def test_a_check_passes_on_the_emulator(name, gpu, monkeypatch):
    monkeypatch.delenv("FUNCTRACE_CUDA_DEBUG")
    on_gpu.CHECKS[name](gpu.device)
    assert gpu.launched


def test_with_no_gpu_it_says_so_and_fails(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_check.main([]) == 2
    assert "no GPU" in capsys.readouterr().err


MEAN, NONE = (report.nll_name(1_000_000, reduction) for reduction in ("mean", "none"))


@pytest.mark.parametrize(
    ("times", "missed"),
    [
        ({"norm_gelu": Timing(1, 5, 1, copy=0.9), "gpt": Timing(1, 5, 1), "llama": Timing(1, 5, 1.2)}, []),
        ({"norm_gelu": Timing(1, 5, 2, copy=0.8)}, ["norm_gelu reaches 80% of copy bandwidth, under 85%"]),
        ({"gpt": Timing(4, 5, 2)}, ["gpt is 0.50x as fast as torch.compile, under 1x"]),
        ({"resnet": Timing(1, 5, 1.05)}, ["resnet is 1.05x as fast as torch.compile, under 1.1x"]),
        ({"gpt": Timing(3, 5, None)}, ["gpt was not compared with torch.compile"]),
        ({MEAN: Timing(1.4, 5, 5), NONE: Timing(1, 5, 5)}, []),
        ({MEAN: Timing(2, 5, 5), NONE: Timing(1, 5, 5)}, [f"{MEAN} takes 2.00x as long as none, over 1.5x"]),
    ],
)
def test_targets(times, missed):
    assert list(report.missed_targets(times)) == missed


@pytest.fixture
def run(tmp_path):
    def run(open_suite, *flags):
        record = tmp_path / "record.json"
        status = gpu_check.check(open_suite, gpu_check.options_from(["--record", str(record), *flags]))
        return status, json.loads(record.read_text())

    return run


def test_no_check_spoils_another_and_a_run_resumes(run, capsys):
    assert run(suites.unruly, "--time-limit", "0") == (3, {})
    status, outcomes = run(suites.unruly, "--only", "spoils|after|crashes")
    assert (
        status == 1 and "illegal" in outcomes["spoils"]["error"] and outcomes["after that"] == {"result": 1}
    )
    assert "status 7" in outcomes["crashes"]["error"]
    capsys.readouterr()
    status, outcomes = run(suites.unruly, "--resume", "--only", "spoils|time")
    output = capsys.readouterr().out
    assert status == 1 and "spoils:" not in output and "| gpt | 1.000 | - | 4.000 | 2.000 |" in output
    assert run(suites.unruly, "--retry", "--only", "time")[0] == 0


def test_a_check_that_hangs_fails(tmp_path):
    outcomes, left = runner.run_suite(suites.unruly, tmp_path / "record", "hangs".__eq__, 10**6, patience=0.1)
    assert "No answer" in outcomes["hangs"]["error"] and not left


def test_checks_pass_with_autograds_thread_for_the_device(run, gpu):
    status, outcomes = run(suites.on_emulator, "--only", "^(backward|recomputed_dropout|graph_capture)$")
    assert status == 0 and len(outcomes) == 3, outcomes


def test_the_float32_reference_is_that_of_the_whole_batch():
    model, batch = gpu_models.llama(1, 3, 8, vocab_size=32, hidden_size=64, intermediate_size=16)
    loss, gradients = by_backward(model, batch, None)
    torch.testing.assert_close(timings.float32_step(model, batch), {"loss": loss, **gradients})


TIMED = {
    "workload": lambda device: timings.workload("norm_gelu", device, (4, 32)),
    "nll": lambda device: timings.nll(50, "mean", device),
    "llama": lambda device: timings.model(
        "llama", device, layers=1, rows=1, length=8, vocab_size=32, hidden_size=64, intermediate_size=16
    ),
    "resnet": lambda device: timings.model(
        "resnet", device, rows=4, side=16, embedding_size=4, hidden_sizes=[8], depths=[1]
    ),
}


@pytest.mark.parametrize("name", TIMED)
def test_a_timing_has_every_figure(name, gpu, monkeypatch):
    for constant, value in {"COPY_BYTES": 1024, "ROUNDS": 1, "CALLS": 1, "STEPS": 1}.items():
        monkeypatch.setattr(timings, constant, value)
    monkeypatch.setattr(torch, "compile", lambda f: f)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 1)
    figures = TIMED[name](gpu.device)
    assert all(figures.values()) and Timing(**figures).compiled
