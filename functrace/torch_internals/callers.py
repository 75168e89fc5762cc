"""Telling which of torch's own functions a call comes from."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch


def _has_caller(matches: Callable[[CodeType], bool]) -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None and not matches(frame.f_code):
        frame = frame.f_back
    return frame is not None


def is_converting_module() -> bool:
    """Whether this call comes from `module.to(...)`, `module.double()` or the like."""
    return _has_caller(lambda code: code is torch.nn.Module._apply.__code__)


def parameter_being_made(frame: FrameType) -> type | None:
    """The class that `frame` is to make, if it is that of Parameter's constructor."""
    return frame.f_locals["cls"] if frame.f_code is torch.nn.Parameter.__new__.__code__ else None


def lists_module_tensors(frame: FrameType) -> bool:
    """Whether `frame` is torch's, and hashes a module's tensors only to list each of them once."""
    return frame.f_code.co_filename.startswith(_MODULE_LISTERS)


_MODULE_LISTERS = (torch.nn.modules.module.__file__, torch.nn.utils.stateless.__file__)


def is_checking_constraint() -> bool:
    """Whether this call comes from a constraint of torch.distributions."""
    return _has_caller(lambda code: code.co_filename == torch.distributions.constraints.__file__)


def is_in_optimizer() -> bool:
    """Whether this call comes from torch.optim, as one from any optimizer's `step` does."""
    return _has_caller(lambda code: code.co_filename.startswith(_OPTIM))


_OPTIM = os.path.dirname(torch.optim.__file__) + os.sep
