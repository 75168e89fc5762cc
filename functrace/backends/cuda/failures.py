"""Checks that fail on the device, such as an index out of range, without waiting for the device.

The kernel goes on with a harmless value, raises a flag in device memory and fills in a record in pinned
memory. While the flag is up, calls turn their results to NaN and undo their writes. The host looks at the
record at the start of each call, and it lowers the flag when it raises the error.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import struct
import threading
from collections.abc import Hashable, Sequence

import torch

from functrace.backends.cuda.device import Gpu
from functrace.backends.cuda.launcher import Launcher
from functrace.backends.cuda.repair import Repair, repair_kernel
from functrace.backends.driver import reported_error
from functrace.ir import Equation
from functrace.ir.evaluate import scalar_tensor
from functrace.ir.strides import is_dense, same_strides

# Two addresses and a count for each must fit in the 4 KiB of a kernel's parameters.
_REPAIRS_PER_LAUNCH = 160


def is_debugging() -> bool:
    return os.environ.get("FUNCTRACE_CUDA_DEBUG", "0") not in ("", "0")


class Failures:
    """The flag and the record of one device."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        with torch.inference_mode(False):
            self.flag = torch.zeros((), dtype=torch.int32, device=gpu.device)
            self.record = gpu.pinned_zeros(3)  # the site, the check's number in it, and the value's bits
        gpu.synchronize()  # any stream may use the flag
        self._site = ctypes.c_int64.from_address(self.record.data_ptr())
        self._sites: dict[Hashable, int] = {}
        self._checks: list[Sequence[Equation]] = [()]
        self._lock = threading.Lock()
        self._launchers = functools.lru_cache(maxsize=256)(self._launcher)

    def site(self, checks: Sequence[Equation]) -> torch.Tensor:
        """The number by which a kernel with these checks reports."""
        key = tuple((*check.params.items(), check.origin, check.outputs[0].dtype) for check in checks)
        with self._lock:
            if key not in self._sites:
                self._sites[key] = len(self._checks)
                self._checks.append(checks)
            return scalar_tensor(self._sites[key], torch.int32)

    def poll(self) -> None:
        """Raise the error of a check that has failed by now. Otherwise this only reads host memory."""
        if not self._site.value or self.gpu.is_capturing():
            return
        with self._lock:
            self.gpu.synchronize()
            site, number, bits = self.record.tolist()
            self.record.zero_()
            self.flag.zero_()
            self.gpu.synchronize()
        if site:  # or another thread has raised it
            (real,) = struct.unpack("d", struct.pack("q", bits))
            error = reported_error(self._checks[site][number], bits, real)
            if not is_debugging():
                error.add_note(
                    "A GPU kernel of an earlier call found this. FUNCTRACE_CUDA_DEBUG=1 raises at once."
                )
            raise error

    def wait(self) -> None:
        if not self.gpu.is_capturing():
            self.gpu.synchronize()
            self.poll()

    def _launcher(self, repairs: tuple[Repair, ...]) -> Launcher:
        architecture, processors, _ = self.gpu.properties
        return Launcher(self.gpu, [repair_kernel(repairs, architecture, processors)])

    def _repair(self, jobs: Sequence[Sequence[torch.Tensor]]) -> None:
        for first in range(0, len(jobs), _REPAIRS_PER_LAUNCH):
            batch = jobs[first : first + _REPAIRS_PER_LAUNCH]
            repairs = tuple([Repair(job[0].dtype, job[0].numel(), len(job) > 1) for job in batch])
            self._launchers(repairs)(self.flag, *itertools.chain(*batch))

    def poison(self, results: Sequence[torch.Tensor]) -> None:
        """Have dense `results` filled with NaN if the flag is up."""
        self._repair([(result,) for result in results])

    def unless_failed(
        self, values: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """What to write to `targets`: `values`, which may be overwritten, or their own if the flag is up."""
        results, jobs = list(values), []
        for position, (value, target) in enumerate(zip(values, targets, strict=True)):
            if value.shape != target.shape or not value.numel():
                continue  # an `out=` that is resized has nothing to keep
            shape, strides = tuple(value.shape), value.stride()
            is_plain = not (target.is_conj() or target.is_neg())
            if is_plain and is_dense(shape, strides) and same_strides(shape, strides, target.stride()):
                jobs.append((value, target))
            else:
                results[position] = torch.where(self.flag != 0, target.detach(), value)
        self._repair(jobs)
        return results


class FailuresByDevice:
    """The `Failures` of each device on which a program with checks has been compiled."""

    def __init__(self) -> None:
        # Replaced and never changed, so that other threads can iterate over it.
        self._by_device: dict[torch.device, Failures] = {}
        self._lock = threading.Lock()

    def of(self, gpu: Gpu) -> Failures:
        with self._lock:
            if gpu.device not in self._by_device:
                self._by_device = self._by_device | {gpu.device: Failures(gpu)}
            return self._by_device[gpu.device]

    def poll(self) -> None:
        for failures in self._by_device.values():
            failures.poll()

    def wait(self) -> None:
        for failures in self._by_device.values():
            failures.wait()

    def unless_failed(
        self, values: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        results = list(values)
        for device, failures in self._by_device.items():
            here = [position for position, target in enumerate(targets) if target.device == device]
            kept = failures.unless_failed([values[i] for i in here], [targets[i] for i in here])
            for position, value in zip(here, kept, strict=True):
                results[position] = value
        return results
