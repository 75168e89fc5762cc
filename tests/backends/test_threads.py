"""Kernels run on torch's own threads, whichever compiler builds them. `make test-compiler` runs this with another."""

import json
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import functrace as ft
from functrace.backends.cpu import host, native, toolchain
from functrace.backends.cpu.codegen import CpuKernel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and calls gettid")

THREADS = 3
RECORD_THREADS = """int gettid(void);
void record(void *const *buffers, long long begin, long long end, char *work, Failure *failure) {
  for (long long trip = begin; trip < end; trip++) ((long long *)buffers[0])[trip] = gettid();
}"""


def threads_of_a_launch():
    """The id of the thread that ran each trip of a kernel."""
    kernel = CpuKernel("record", {}, RECORD_THREADS, {}, THREADS, THREADS, work_bytes=0, combines=False)
    compiler, ids = toolchain.current(), torch.zeros(THREADS, dtype=torch.int64)
    steps = native.Steps(compiler, native.load_kernels(compiler, [kernel]))
    steps.launch(kernel, [native.Pointer(1)])
    steps.callable(1)(ids.data_ptr())
    return ids.tolist()


def process_state():
    runtimes = re.findall(r"/\S*/lib[gi]?omp\S*", Path("/proc/self/maps").read_text())
    return {"threads": sorted(map(int, os.listdir("/proc/self/task"))), "runtimes": sorted(set(runtimes))}


def observe(has_parallel_for):
    """For a new process, in which nothing else has started threads."""
    if not has_parallel_for:
        symbol = host.torch_symbol
        host.torch_symbol = lambda name: None if name == "torch_parallel_for" else symbol(name)
    torch.set_num_threads(THREADS)
    x = torch.linspace(0, 1, 1 << 20) * 2  # which starts torch's threads
    before = process_state()
    with warnings.catch_warnings(record=True, action="always") as caught:
        total = ft.jit(lambda x: (x * x).sum(), backend="cpu")(x)
        used = threads_of_a_launch()
    seen = {"before": before, "after": process_state(), "used": used, "total": total.item()}
    print(json.dumps(seen | {"warnings": [str(warning.message) for warning in caught]}))


def observed(has_parallel_for):
    script = f"from tests.backends.test_threads import observe; observe({has_parallel_for})"
    # A user's limits on OpenMP would cap torch's threads too.
    env = {
        name: value for name, value in os.environ.items() if name not in ("OMP_THREAD_LIMIT", "OMP_DYNAMIC")
    }
    return json.loads(
        subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=env)
    )


@pytest.fixture(scope="module")
def with_pool():
    return observed(has_parallel_for=True)


def test_each_share_runs_on_a_thread_that_torch_had_started(with_pool):
    assert len(set(with_pool["used"])) == THREADS
    assert set(with_pool["used"]) <= set(with_pool["before"]["threads"])
    assert with_pool["warnings"] == []


def test_no_thread_is_started_and_no_second_openmp_runtime_is_mapped(with_pool):
    assert with_pool["after"] == with_pool["before"]


def test_without_torchs_pool_it_warns_once_and_gives_the_same_bits_on_one_thread(with_pool):
    alone = observed(has_parallel_for=False)
    (warning,) = alone["warnings"]
    assert "one thread" in warning and len(set(alone["used"])) == 1 and all(alone["used"])
    assert alone["total"] == with_pool["total"]
