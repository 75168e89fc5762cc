"""The collectives, on two gloo processes that talk over the loopback interface."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import functrace as ft
from tests.support.processes import ON_LOOPBACK

ROOT = Path(__file__).parents[2]
needs_gloo = pytest.mark.skipif(not torch.distributed.is_available(), reason="torch was built without gloo")


@needs_gloo
def test_on_two_ranks(tmp_path):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "-pno:cacheprovider",
        Path(__file__).with_name("on_each_rank.py"),
    ]
    shared = os.environ | ON_LOOPBACK | {"RENDEZVOUS": (tmp_path / "store").as_uri(), "OMP_NUM_THREADS": "1"}
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                env = shared | {"RANK": str(rank)}
                ranks.append(subprocess.Popen(command, cwd=ROOT, env=env, stdout=output, stderr=output))
        codes = [process.wait(timeout=900) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert codes == [0, 0], "\n".join(log.read_text() for log in logs)


@needs_gloo
def test_the_example_trains_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command = [*torchrun, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["examples/data_parallel.py", "--steps=40"]
    env = os.environ | ON_LOOPBACK | {"FUNCTRACE_BACKEND": "torch"}
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    assert "2 ranks match one process" in result.stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("name", ft.distributed.__all__)
def test_without_a_group_the_error_says_how_to_start_one(name):
    for wrap in (lambda f: f, ft.jit):
        with pytest.raises(ft.errors.BackendError, match=r"(?s)torchrun.*init_process_group"):
            wrap(getattr(ft.distributed, name))(torch.ones(2))
