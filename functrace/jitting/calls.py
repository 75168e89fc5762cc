"""One call of a jitted function, taken apart into a key and operands."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any

import torch

from functrace.jitting.keys import Key, ambient_state, float_operand, is_float, metadata, static_key
from functrace.jitting.patterns import History, Numbers
from functrace.staging import pytrees
from functrace.state.unpacking import Unpacked


class Call:
    """Its leaves are those of `tree`, and then those of `unpacked`."""

    __slots__ = (
        "arguments",
        "history",
        "key",
        "leaves",
        "numbers",
        "objects",
        "outline",
        "static",
        "unpacked",
    )

    def __init__(
        self,
        tree: pytrees.Tree,
        leaves: list[Any],
        static: Collection[int],
        backend: str,
        unpacked: Unpacked | None = None,
        objects: dict[int, Any] | None = None,
    ) -> None:
        key: list[Hashable] = [tree, backend, ambient_state(), unpacked and tuple(unpacked.structure)]
        self.arguments: list[torch.Tensor] = []  # the leaves that are operands, as tensors
        for position, leaf in enumerate(leaves):
            if position in static:
                key.append(static_key(leaf))
            elif isinstance(leaf, torch.Tensor):
                key.append(metadata(leaf))
                self.arguments.append(leaf)
            elif is_float(leaf):
                key.append(float)
                self.arguments.append(float_operand(leaf))
            else:
                key.append(static_key(leaf))
        self.key: Key = tuple(key)
        self.leaves, self.static, self.unpacked = leaves, static, unpacked
        self.objects = objects or {}  # the arguments that are unpacked, by position. The leaf is the class.
        self.outline = self.key  # under which its trace is looked for
        self.numbers: Numbers = ()  # what the outline leaves out
        self.history: History | None = None  # if those are to be symbols

    def is_operand(self, position: int) -> bool:
        leaf = self.leaves[position]
        return position not in self.static and (isinstance(leaf, torch.Tensor) or is_float(leaf))
