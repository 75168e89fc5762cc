"""What the nodes of one call share. It must hold nothing that leads back to them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from functrace import torch_internals
from functrace.ir import symbols
from functrace.ir.random_state import RandomState
from functrace.runtime.autograd.plan import AutogradPlan
from functrace.runtime.autograd.spare import Watch
from functrace.torch_internals import version_of
from functrace.tracing.trace import is_scalar_operand

_NO_DRAWS = RandomState(())


class Call:
    def __init__(self, plan: AutogradPlan) -> None:
        self.plan, self.binding = plan, symbols.state.binding
        self.random_state = RandomState(plan.generators) if plan.generators else _NO_DRAWS
        self.held: dict[int, tuple[torch.Tensor, int]] = {}  # spare operands, with their versions
        self.watches: dict[int, Watch] = {}  # for the spare operands that the nodes save instead
        self.results: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}  # with their versions
        self.nodes: list[weakref.ref[Any]] = []
        self.hooked: set[int] = set()  # the results that may have a hook
        self.anchors: dict[int, Callable[[], torch.Tensor | None]] = {}
        self.passes: dict[int, weakref.ref[Any]] = {}

    def keep_spare(self, operands: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        """Returns what the nodes must save, in a form that autograd does not check for writes."""
        to_save = {}
        for position in self.plan.spare:
            x = operands[position]
            if type(x) is torch.nn.Parameter or (x.is_leaf if x.requires_grad else is_scalar_operand(x)):
                self.held[position] = x, version_of(x)  # it lives on anyway
            else:
                self.watches[position] = Watch(x)
                to_save[position] = torch_internals.unchecked_alias(x)
        return to_save

    def node_of(self, index: int) -> Any:
        return self.nodes[self.plan.partition.owners[index]]()

    def result(self, index: int) -> torch.Tensor | None:
        """An output as the call gave it, unless it has been dropped or written."""
        reference, version = self.results[index]
        tensor = reference()
        if tensor is None or tensor.grad_fn is not self.node_of(index):
            return None
        return tensor if version_of(tensor) == version else None

    def is_observed(self, index: int) -> bool:
        if index in self.hooked:
            return True
        tensor = self.results[index][0]()
        return tensor is not None and tensor.retains_grad

    def note_hook(self, index: int, tensor: torch.Tensor) -> None:
        """A second derivative must pass the hook, even once the caller has dropped or written the result.

        So the call can get at an anchor: a tensor with the result's history and no memory. The nodes that read
        the result keep it. Its own node cannot, since that would be a cycle.
        """
        self.hooked.add(index)
        if not tensor.requires_grad:
            return
        blank = torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
        readers = [node for number in self.plan.readers.get(index, ()) if (node := self.nodes[number]())]
        if not readers:
            self.anchors[index] = torch_internals.with_weak_history_of(tensor, blank)
            return
        anchor = torch_internals.with_history_of(tensor, blank)
        self.anchors[index] = weakref.ref(anchor)
        for node in readers:
            vars(node).setdefault("anchors", {})[index] = anchor

    def anchor(self, index: int) -> torch.Tensor | None:
        return self.anchors[index]() if index in self.anchors else None
