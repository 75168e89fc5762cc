"""The collectives, DTensor and FSDP2, on gloo processes that talk over the loopback interface."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import functrace as ft
from tests.distributed.ranks import few, run_on_ranks
from tests.support.processes import ON_LOOPBACK

ROOT = Path(__file__).parents[2]
needs_gloo = pytest.mark.skipif(not torch.distributed.is_available(), reason="torch was built without gloo")


@needs_gloo
def test_on_two_ranks(tmp_path, pytestconfig):
    run_on_ranks(
        2, ["dtensors_on_each_rank.py", "modules_on_each_rank.py", "on_each_rank.py"], tmp_path, pytestconfig
    )


@needs_gloo
def test_on_four_ranks(tmp_path, pytestconfig):
    run_on_ranks(4, ["on_four_ranks.py"], tmp_path, pytestconfig)


@needs_gloo
@pytest.mark.parametrize("example", few(["data_parallel", "model_parallel"], "model_parallel"))
def test_the_example_trains_under_torchrun(example):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command = [*torchrun, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [f"examples/{example}.py", "--steps=40"]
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
