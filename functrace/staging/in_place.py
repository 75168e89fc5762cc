"""Running a staged call so that its last kernels write straight into the operands that it changes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext

import torch

from functrace.backends import Executable, Overwritten
from functrace.compiler.writes import Targets
from functrace.ir.strides import span
from functrace.runtime.autograd.stages import partition
from functrace.runtime.executables import executable_for
from functrace.runtime.kernel_choice import backend_for
from functrace.runtime.operands import needs_grad_fn, resolved, without_subclasses
from functrace.staging.staged import Staged
from functrace.staging.write_back import check_writes
from functrace.tracing.aliasing.overlap import clusters, footprint
from functrace.tracing.interrupts import Uninterrupted

_data_ptr = torch.Tensor.data_ptr


def targets_of(staged: Staged, operands: Sequence[torch.Tensor]) -> Targets:
    """The operand of each write, or None if it may overlap another.

    There are none for a call that has to resize an operand, or that autograd takes part in.
    """
    program, writes = staged.program, staged.writes
    if not writes or staged.flags or staged.hooks or staged.enables_grad:
        return ()
    values = program.outputs[-len(writes) :]
    if any(x.type != program.inputs[write.operand].type for write, x in zip(writes, values, strict=True)):
        return ()
    if needs_grad_fn(operands):
        active, history = [operand.requires_grad for operand in operands], staged.history
        is_seen = any(write.tracked and active[write.operand] for write in writes)
        if is_seen or partition(program, active, history.untracked, history.private, coarse=True).stages:
            return ()
    shared = {index for cluster in clusters(list(map(footprint, operands))) for index in cluster}
    return tuple(None if write.operand in shared else write.operand for write in writes)


class Separation:
    """A quick test, for operands that are laid out like `models`, that no written one overlaps another."""

    def __init__(self, staged: Staged, models: Sequence[torch.Tensor]) -> None:
        written = {write.operand for write in staged.writes}
        self._is_written = [index in written for index in range(len(models))]
        self._sizes = [x.numel() and span(x.shape, x.stride()) * x.itemsize for x in models]
        self._last_addresses: list[int] = []

    def holds(self, operands: Sequence[torch.Tensor]) -> bool:
        """It looks only at addresses, so it may say no for tensors on different devices."""
        addresses = list(map(_data_ptr, operands))
        if addresses == self._last_addresses:
            return True
        end = written_end = 0
        for start, size, is_written in sorted(zip(addresses, self._sizes, self._is_written, strict=True)):
            if size and start < (end if is_written else written_end):
                return False
            if start + size > end:
                end = start + size
            if is_written and size:
                written_end = start + size
        self._last_addresses = addresses
        return True


class InPlaceCall:
    """The executable for operands like these, which have passed the checks that `copy_` would make."""

    def __init__(
        self, staged: Staged, operands: Sequence[torch.Tensor], backend: str, targets: Targets
    ) -> None:
        check_writes(staged.writes, operands, [operands[write.operand] for write in staged.writes])
        plain = without_subclasses(resolved(operands))
        self._are_plain = all(map(operator.is_, plain, operands))
        if not self._are_plain:
            targets = tuple(None if i is None or plain[i] is not operands[i] else i for i in targets)
        self._staged, self._targets = staged, [index for index in targets if index is not None]
        self._grad_mode = torch.no_grad if needs_grad_fn(operands) else nullcontext
        backend = backend_for(staged.program, backend)
        self._run: Executable = executable_for(
            staged.program, plain, backend, staged.strides, Overwritten(targets=targets)
        )

    def __call__(
        self, operands: Sequence[torch.Tensor], also_write: Callable[[list[torch.Tensor]], None] | None = None
    ) -> list[torch.Tensor]:
        """As `Staged.apply`. Ctrl-C is held back from the first write on."""
        plain = operands if self._are_plain else without_subclasses(resolved(operands))
        with ExitStack() as stack:

            def before_writes() -> None:
                stack.enter_context(Uninterrupted())
                torch.autograd.graph.increment_version([operands[index] for index in self._targets])

            with self._grad_mode():
                outputs = self._run(*plain, before_writes)
            if also_write:
                stack.enter_context(Uninterrupted())
            self._staged.commit(operands, outputs)
            if also_write:
                also_write(outputs)
        return outputs
