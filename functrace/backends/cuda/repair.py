"""The kernel that turns a call's results to NaN, or undoes its writes, once a check has failed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from functrace.backends.c.arguments import Argument
from functrace.backends.c.expression import memory_type
from functrace.backends.cuda.library import CudaExpressions, CudaLibrary
from functrace.backends.cuda.source import CudaKernel, Parameter, cuda_kernel
from functrace.compiler.kernel import Constant
from functrace.ir.promotion import REAL_PART

_THREADS = 256


class Repair(NamedTuple):
    """A dense tensor to fill with NaN, or else to overwrite with the next operand."""

    dtype: torch.dtype
    numel: int
    copies: bool


def repair_kernel(repairs: Sequence[Repair], architecture: int, processors: int) -> CudaKernel:
    """It does nothing unless the flag, its first operand, is up."""
    library = CudaLibrary(architecture)
    c = CudaExpressions(library)
    blocks = min(processors, -(-max(repair.numel for repair in repairs) // _THREADS))
    parameters = [Parameter("failed", 0, torch.int32, "read")]
    arguments = [Argument("step", blocks * _THREADS, torch.int32)]
    lines = ["  if (!*failed) return;", f"  const long long first = blockIdx.x * {_THREADS} + threadIdx.x;"]
    for dtype, numel, copies in repairs:
        element = torch.uint8 if copies else REAL_PART.get(dtype, dtype)
        count = numel * dtype.itemsize * 8 // memory_type(element).bits
        target = len(parameters)
        parameters.append(Parameter(f"b{target}", target, element, "written"))
        if copies:
            parameters.append(Parameter(f"b{target + 1}", target + 1, element, "read"))
            value = f"b{target + 1}[i]"
        else:
            value = c.stored(c.constant(Constant(element, (), repr(math.nan))), element, 1)
        arguments.append(Argument(f"count{target}", count, torch.int64))
        lines.append(f"  for (long long i = first; i < count{target}; i += step) b{target}[i] = {value};")
    return cuda_kernel("repair", library, parameters, lines, blocks, _THREADS, arguments)
