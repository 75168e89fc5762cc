"""Running test files on several gloo processes that talk over the loopback interface.

As a plugin of pytest in each of them, this starts the group and provides fixtures.
"""

import datetime
import multiprocessing
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support.processes import ON_LOOPBACK

RANK = int(os.environ.get("RANK", "0"))
# The ranks are forks of one process, which imports these once.
_SHARED = [
    "pytest",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "transformers.models.llama.modeling_llama",
]


def few(names, *kept):
    """Parameters, of which all but the `kept` ones run only with --sweeps."""
    assert set(kept) <= set(names)
    return [x if x in kept else pytest.param(x, marks=pytest.mark.sweep) for x in names]


def _rank(files, variables, log):
    global RANK
    os.environ.update(variables)
    RANK = int(variables["RANK"])
    with log.open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    torch.set_num_threads(1)
    sys.exit(pytest.main(["-qx", "-pno:cacheprovider", f"-p{__name__}", *files]))


def run_on_ranks(size, names, folder, config):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SHARED)
    files = [str(Path(__file__).with_name(name)) for name in names]
    files += ["--sweeps"] * config.getoption("sweeps")
    shared = ON_LOOPBACK | {"RENDEZVOUS": (folder / "store").as_uri(), "WORLD_SIZE": str(size)}
    logs = [folder / f"{rank}.log" for rank in range(size)]
    ranks = [
        context.Process(target=_rank, args=(files, shared | {"RANK": str(i)}, log))
        for i, log in enumerate(logs)
    ]
    for process in ranks:
        process.start()
    try:
        for process in ranks:
            process.join(900)
        codes = [process.exitcode for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert codes == [0] * size, "\n".join(log.read_text() for log in logs)


@pytest.fixture(scope="session", autouse=True)
def _group():
    patience, size = datetime.timedelta(seconds=120), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", os.environ["RENDEZVOUS"], patience, world_size=size, rank=RANK)
    yield
    dist.destroy_process_group()


@pytest.fixture
def sent(monkeypatch):
    """The name of each of functrace's messages, and how many real numbers it has for one rank."""
    from functrace.primitives import collectives  # only after conftest.py has set the environment

    log, real = [], collectives.send
    names = {"sum": "all_reduce", "gather": "all_gather", "scatter": "reduce_scatter"}

    def send(parts, exchange, *rest):
        log.append((names[exchange], sum(x.shape[1] for x in parts) * (1 + parts[0].is_complex())))
        return real(parts, exchange, *rest)

    monkeypatch.setattr(collectives, "send", send)
    return log
