"""The backend of `torch.compile(model, backend="functrace")`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from functrace.api.jit import jit
from functrace.errors import UnsupportedError
from functrace.ir.origin import located
from functrace.ir.strides import preserved_strides
from functrace.staging.wrappers import Function
from functrace.tracing.aliasing.steps import Lookup, Reinterpret
from functrace.tracing.trace import current_trace
from functrace.tracing.tracer import Alias, Tracer


class _Window:
    """Where a result lies in its base, which is another result of the program or one of its operands."""

    def __init__(self, tensor: Tracer, base: int) -> None:
        alias = tensor._alias
        whole = alias.storage.layout
        dense = alias.storage.source is not None or whole.strides == preserved_strides(*whole[:2])
        if not dense or any(isinstance(step, Lookup | Reinterpret) for step in alias.steps):
            message = (
                "functrace cannot hand this view of a tensor from one graph of torch.compile to the next."
            )
            raise UnsupportedError(located(message, advice="Clone the view, or remove the graph break."))
        self.base, self.tracked = base, tensor.requires_grad
        self.layout = (
            alias.layout._replace(offset=alias.layout.offset - whole.offset) if alias.steps else None
        )

    def of(self, bases: Sequence[torch.Tensor]) -> torch.Tensor:
        base = bases[self.base]
        if self.layout is None:
            return base
        shape, strides, offset = self.layout
        return (base if self.tracked else base.detach()).as_strided(
            shape, strides, base.storage_offset() + offset
        )


def _split_views(results: Sequence[Any]) -> tuple[list[Any], list[torch.Tensor]]:
    """`results`, with each tensor that shares memory with an input or another result as a window on a base."""
    trace = current_trace()
    aliases = [trace.alias(x) if isinstance(x, Tracer) else None for x in results]
    storages = [alias.storage for alias in aliases if alias]
    shared = list(dict.fromkeys(x for x in storages if x.source is not None or storages.count(x) > 1))
    windows = [
        _Window(x, shared.index(alias.storage)) if alias and alias.storage in shared else x
        for x, alias in zip(results, aliases, strict=True)
    ]
    return windows, [Tracer.over(Alias(storage, (), storage.layout, storage.value)) for storage in shared]


def compile_graph(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None
) -> Function:
    """`options` are those of `jit`.

    The results of `jit` share no memory, but code after a graph break may write through a view that was
    made before it. So views leave the program as their bases, and are taken again outside.
    """

    @jit(**options or {})
    def traced(*args: Any) -> Any:
        return _split_views(graph.forward(*args))

    def run(*args: Any) -> list[Any]:
        results, bases = traced(*args)
        return [x.of(bases) if isinstance(x, _Window) else x for x in results]

    return run
