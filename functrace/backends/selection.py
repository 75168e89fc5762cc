"""The backends by name, and which of them runs a program."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Iterable

import torch

from functrace.backends.cpu.backend import CpuBackend
from functrace.backends.cuda.backend import CudaBackend
from functrace.backends.interface import Backend
from functrace.backends.torch_ops import TorchBackend
from functrace.errors import BackendError
from functrace.ir import Equation, Program
from functrace.ir.sizes import value_of

BACKENDS: dict[str, Backend] = {"torch": TorchBackend(), "cpu": CpuBackend(), "cuda": CudaBackend()}
NAMES = ("auto", *BACKENDS)
# What `jit` makes of "auto": kernels wherever they can run, however small the program.
KERNELS = "kernels"
# At the end of any name, this asks for CUDA graphs too.
WITH_GRAPHS = "+graphs"
# Work is counted in elements, and a torch call's overhead is about that of this many.
_CALL_COST = 2000
_WORTH_COMPILING = 1 << 21

# Every call of a jitted function looks here. `os.environ` would take ten times as long, to catch an error.
_environment, _VARIABLE = os.environ._data, os.environ.encodekey("FUNCTRACE_BACKEND")  # type: ignore[attr-defined]


def named(name: str) -> Backend:
    return BACKENDS[name.removesuffix(WITH_GRAPHS)]


def validated(name: str) -> str:
    if name not in NAMES:
        raise ValueError(f"Unknown backend {name!r}: choose among {', '.join(NAMES)}.")
    return name


def requested(name: str, default: str = "auto") -> str:
    """`name`. For "auto", that is FUNCTRACE_BACKEND if it is set, and otherwise `default`."""
    if name == "auto":
        if _VARIABLE not in _environment:
            return default
        name = validated(os.environ["FUNCTRACE_BACKEND"] or name)
    return default if name == "auto" else name


def work(equations: Iterable[Equation], call_cost: int = _CALL_COST) -> int:
    """Roughly what it takes to run them as torch calls."""
    total = 0
    for equation in equations:
        if not equation.primitive.aliases:
            total += call_cost + sum(value_of(output.type.numel) for output in equation.outputs)
        total += sum(value_of(body.runs) * work(body.program.equations) for body in equation.bodies)
    return total


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"{reason} functrace will use torch ops, without fused kernels.", RuntimeWarning, stacklevel=2
    )


def _for_devices(program: Program) -> str | None:
    """The backend with kernels for the program's devices. Beside an accelerator, the CPU's share runs in torch."""
    atoms = [*program.inputs, *(output for equation in program.equations for output in equation.outputs)]
    types = {atom.device.type for atom in atoms} - {"cpu"} or {"cpu"}
    return next((name for name, x in BACKENDS.items() if x.target and types == {x.target.device_type}), None)


def choose(program: Program, name: str, may_be_absent: bool = False) -> str:
    """The backend that runs `program`. It depends on nothing but the program and the machine.

    With `may_be_absent`, a machine that lacks the program's device is taken to have all that its backend needs.
    """
    if name.endswith(WITH_GRAPHS):
        return choose(program, name.removesuffix(WITH_GRAPHS), may_be_absent) + WITH_GRAPHS
    if name not in ("auto", KERNELS):
        return name
    candidate = _for_devices(program)
    if candidate is None:
        return "torch"
    backend = BACKENDS[candidate]
    if name == "auto" and not backend.is_needed(program) and work(program.equations) < _WORTH_COMPILING:
        return "torch"
    if (
        may_be_absent
        and backend.target
        and not torch.get_device_module(backend.target.device_type).is_available()
    ):
        return candidate
    try:
        backend.require()
    except BackendError as error:
        _warn_once(str(error))
        return "torch"
    return candidate
