"""Checking many trials at once, since starting the compiler takes longer than compiling a program's kernels.

A check that needs a new kernel stops. Once all have stopped, their kernels are compiled together, and they
start again.
"""

import contextlib
import warnings

import pytest
import torch

from functrace import backends, cuda
from functrace.backends.cpu import driver, native, toolchain
from functrace.errors import BackendError
from functrace.ir import sizes
from fuzz import properties
from fuzz.donation import Donation
from fuzz.properties import Skipped, Waiting
from fuzz.results import Results
from fuzz.rounding import Outcome
from fuzz.sizes.check import Sizes
from fuzz.state.check import State
from tests.cuda import emulator

CHECKS = properties.CHECKS | {"state": State, "results": Results, "donation": Donation, "sizes": Sizes}


class _Kernels:
    def __init__(self, build):
        self._build, self._built, self._wanted = build, {}, {}
        self._waits = True

    def load(self, kernels):
        kernels = list(kernels)
        if missing := {kernel.name: kernel for kernel in kernels if kernel.name not in self._built}:
            if self._waits:
                self._wanted |= missing
                raise Waiting
            self._built |= self._build(list(missing.values()))
        return self._built

    def build(self):
        try:
            self._built |= self._build(list(self._wanted.values()))
        except (BackendError, AssertionError):  # each check now compiles its own, so the right one fails
            self._waits = False
        self._wanted = {}


@contextlib.contextmanager
def _deferred_kernels(backend, cuda_kernels):
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        if backend == "cuda":
            gpu = stack.enter_context(emulator.emulated(cuda_kernels))
            stack.enter_context(torch.device("cuda"))
            patch.setenv("FUNCTRACE_BACKEND", "cuda")
            patch.setenv("FUNCTRACE_CUDA_DEBUG", "1")
            load = gpu.load
            kernels = _Kernels(lambda wanted: load(wanted) or {kernel.name: gpu for kernel in wanted})
            patch.setattr(gpu, "load", kernels.load)
        else:
            kernels = _Kernels(lambda wanted: native.load_kernels(toolchain.current(), wanted))
            patch.setattr(driver, "load_kernels", lambda _, wanted: kernels.load(wanted))
        chosen = backends.BACKENDS[backend]
        patch.setitem(vars(chosen), "plan", sizes.cached(None)(chosen.plan))
        try:
            yield kernels
        finally:
            backends.release_memory()


def _on_gpu(trial):
    def moved(x):
        if not isinstance(x, torch.Tensor):
            return x
        memory = x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0).cuda()
        return memory.as_strided(x.shape, x.stride(), x.storage_offset())

    return trial._replace(
        arguments=list(map(moved, trial.arguments)), calls=tuple(list(map(moved, x)) for x in trial.calls)
    )


def check_trials(trials, backend, cuda_kernels=None, starting=lambda position: None):
    """For each trial, its `Outcome` or its exception. Emulated kernels are added to the dict `cuda_kernels`.

    `starting` is told the position of each trial before that runs, in case it crashes.
    """
    results = [None] * len(trials)
    with (
        _deferred_kernels(backend, {} if cuda_kernels is None else cuda_kernels) as kernels,
        warnings.catch_warnings(action="ignore"),
    ):
        trials = list(map(_on_gpu, trials)) if backend == "cuda" else trials
        pending = {position: CHECKS[trial.property](trial, backend) for position, trial in enumerate(trials)}
        while pending:
            for position, check in list(pending.items()):
                starting(position)
                try:
                    results[position] = check.outcome()
                except Waiting:
                    with contextlib.suppress(RuntimeError, IndexError):
                        cuda.synchronize()  # or the next trial would raise what this one's kernels have found
                    continue
                except Skipped as reason:
                    results[position] = Outcome(f"skipped: {reason}")
                except Exception as error:
                    results[position] = error
                del pending[position]
            kernels.build()
    return results
