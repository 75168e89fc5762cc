"""Factories."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from functrace.ir import Literal, TensorType
from functrace.tracing.lowerings.copies import full_device
from functrace.tracing.lowerings.registry import lowers


@lowers("zeros", "empty")
def _zeros(size: Sequence[int], dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Literal:
    return Literal(0, TensorType(tuple(size), dtype or torch.get_default_dtype(), full_device(device)))
