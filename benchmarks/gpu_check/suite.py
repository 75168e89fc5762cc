"""What is checked and timed, with the most telling first."""

import contextlib
import functools
import importlib
from pathlib import Path

import torch

from benchmarks.gpu_check import timings
from tests import cuda

TIME = "time: "
# Every schedule, the ways of passing arguments, autograd's thread, failed checks, and then whole models.
SMOKE = (
    "size 33",
    "scalars_by_value",
    "backward",
    "index_out_of_range",
    "recomputed_dropout",
    "side_stream",
    "graph_capture",
    "llama, bfloat16 autocast",
    "resnet, bfloat16 autocast",
)


def checks():
    """The `CHECKS` of each tests/cuda/on_gpu*.py, by name. Each is a function of the device."""
    names = sorted(path.stem for path in Path(cuda.__file__).parent.glob("on_gpu*.py"))
    tables = [importlib.import_module(f"tests.cuda.{name}").CHECKS for name in names]
    merged = {name: check for table in tables for name, check in table.items()}
    assert len(merged) == sum(map(len, tables)), "two checks have one name"
    return {name: merged[name] for name in SMOKE} | merged


def _alone(function, device):
    torch.manual_seed(0)
    result = function(device)
    torch.cuda.synchronize(device)  # so that a kernel's fault is blamed on its own check
    return result


@contextlib.contextmanager
def open_suite():
    """The smoke stage, the models' times, and then the other checks and times."""
    models, kernels = ({TIME + name: f for name, f in x.items()} for x in (timings.MODELS, timings.KERNELS))
    functions = dict.fromkeys(SMOKE) | models | checks() | kernels
    device = torch.device("cuda", 0)
    yield {name: functools.partial(_alone, function, device) for name, function in functions.items()}
