"""The backend of `torch.compile(model, backend="functrace")`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from functrace.api.jit import jit
from functrace.staging.wrappers import Function


def compile_graph(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None
) -> Function:
    """`options` are those of `jit`."""
    _ = (
        graph.code
    )  # or torch would generate `forward` during the trace, which would guard all that that reads

    @jit(**options or {})
    def traced(*args: Any) -> Any:
        return graph.forward(*args)

    return traced
