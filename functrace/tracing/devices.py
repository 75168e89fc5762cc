"""Tracing for a device without using it: the tensors that stand for ones there, and what can still be read."""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from functrace import torch_internals
from functrace.ir import CPU, Equation, Literal, Program, TensorType, Var
from functrace.ir.types import is_absent

_HOST = ("cpu", "meta")
_lock = threading.Lock()
_users: collections.Counter[str] = collections.Counter()
_undo: dict[str, ExitStack] = collections.defaultdict(ExitStack)


def usable(device: torch.device) -> torch.device:
    """Where to run an operator that is only run to see what it returns or raises."""
    return CPU if is_absent(device) else device


def full_device(device: torch.device | None) -> torch.device:
    """`device` as a tensor made on it reports it: "cuda" means the current one."""
    if device is None or device.type in _HOST:
        return torch.device(device.type if device else "cpu")
    if device.index is not None:
        return device
    return torch.device(device.type, 0 if is_absent(device) else torch.accelerator.current_device_index())


@contextmanager
def _as_if_present(device_type: str) -> Iterator[None]:
    with _lock:
        if not _users[device_type]:
            _undo[device_type].enter_context(torch_internals.as_if_present(device_type))
        _users[device_type] += 1
    try:
        yield
    finally:
        with _lock:
            _users[device_type] -= 1
            if not _users[device_type]:
                _undo[device_type].close()


class StandIns:
    """Which tensors of a call that is only looked at stand for ones elsewhere.

    With a `target`, all on the CPU or on "meta" stand for tensors there, but for the CPU's 0-dim ones.
    """

    def __init__(self, target: torch.device | None = None) -> None:
        self.target = target
        self._devices: dict[torch.Tensor, torch.device] = {}

    def tensor_for(self, type: TensorType) -> torch.Tensor:
        """A contiguous tensor that has no values."""
        try:
            with torch_internals.untraced():
                tensor = torch.empty(type.shape, dtype=type.dtype, device="meta")
            self._devices[tensor] = full_device(torch.device(type.device))
        except (TypeError, RuntimeError) as error:
            error.add_note(f"{type!r} describes no tensor.")
            raise
        return tensor

    def move_to(self, target: torch.device) -> None:
        """Take `target`, or the device of its kind that the types are on. Types on another kind rule it out."""
        named = [device for device in self._devices.values() if device.type not in _HOST]
        if all(device.type == target.type for device in named):
            self.target = named[0] if named else target

    def place(self, device: torch.device) -> torch.device:
        return self.target if self.target and device.type in _HOST else device

    def type_of(self, tensor: torch.Tensor) -> TensorType:
        with torch_internals.without_torch_function():
            shape, dtype, device = TensorType.of(tensor)
        device = self._devices.get(tensor, device)
        return TensorType(shape, dtype, self.place(device) if shape or device != CPU else device)

    def placed(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """An operator's keyword arguments."""
        return {key: self.place(x) if isinstance(x, torch.device) else x for key, x in options.items()}

    @property
    def absent(self) -> set[str]:
        return {device.type for device in (*self._devices.values(), self.target or CPU) if is_absent(device)}

    @property
    def reads_on_host(self) -> bool:
        return bool(self.target or self.absent)

    @contextmanager
    def devices_present(self) -> Iterator[None]:
        with torch_internals.moving_data_by_operator(), ExitStack() as stack:
            for device_type in self.absent:
                stack.enter_context(_as_if_present(device_type))
            yield


def _on_host(value: Any, variables: dict[Var, Var] | None) -> Any:
    """Variables are replaced, and noted in `variables`, unless that is None."""
    if isinstance(value, Program):
        return program_on_host(value)
    if isinstance(value, Equation):
        params = {name: _on_host(x, variables) for name, x in value.params.items()}
        return value.replace(_on_host(value.operands, variables), _on_host(value.outputs, variables), params)
    if isinstance(value, Var) and variables is not None:
        return variables.setdefault(value, Var(value.type._replace(device=CPU)))
    if isinstance(value, Literal):
        return Literal(value.value, value.type._replace(device=CPU))
    if isinstance(value, TensorType):
        return value._replace(device=CPU)
    if type(value) is tuple:
        return tuple([_on_host(item, variables) for item in value])
    return CPU if isinstance(value, torch.device) else value


def equations_on_host(equations: Sequence[Equation]) -> Sequence[Equation]:
    """Equations of the same variables that `run_equations` runs on the CPU."""
    return _on_host(tuple(equations), None)


def program_on_host(program: Program) -> Program:
    parts = tuple(program.inputs), tuple(program.equations), tuple(program.outputs)
    return program.replace(*_on_host(parts, {}))
