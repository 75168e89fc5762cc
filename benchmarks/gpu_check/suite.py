"""What is checked and timed, with the most telling first."""

import contextlib
import functools

import torch

from benchmarks.gpu_check import timings
from tests.cuda.on_gpu import CHECKS, SMOKE

TIME = "time: "


def _alone(function, device):
    torch.manual_seed(0)
    result = function(device)
    torch.cuda.synchronize(device)  # so that a kernel's fault is blamed on its own check
    return result


@contextlib.contextmanager
def open_suite():
    """The smoke stage, the models' times, and then the other checks and times."""
    models, kernels = (
        {TIME + name: f for name, f in each.items()} for each in (timings.MODELS, timings.KERNELS)
    )
    functions = {name: CHECKS[name] for name in SMOKE} | models | CHECKS | kernels
    device = torch.device("cuda", 0)
    yield {name: functools.partial(_alone, function, device) for name, function in functions.items()}
