"""The sparse matrices that a jitted function captures. Each call takes them apart again, so no edit is missed."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from functrace import torch_internals
from functrace.jitting.keys import metadata
from functrace.staging.sparse import kind_of
from functrace.tracing.sparse.matrices import Matrix, SparseTracer, is_sparse, part_of, taken_apart


def _outline(matrix: torch.Tensor) -> tuple[Any, ...]:
    return matrix.shape, matrix.dtype, matrix.device, matrix.requires_grad


class CapturedMatrices:
    """The guard on the sparse matrices that a trace has reached. It also supplies their parts."""

    def __init__(self, captured: Sequence[torch.Tensor], reached: Iterable[torch.Tensor]) -> None:
        owners = {index: owner for index, x in enumerate(captured) if (owner := part_of(x))}
        self._matrices = list({id(x): x for x, _ in owners.values()}.values())
        numbers = {id(x): number for number, x in enumerate(self._matrices)}
        # For each of `captured` that is a part: which matrix has it, and where.
        self.places = {index: (numbers[id(x)], position) for index, (x, position) in owners.items()}
        self._latest = threading.local()
        with torch_internals.untraced(), torch_internals.with_autograd():
            # The function may have asked for the shape of one that it does not compute with.
            others = (
                x for x in reached if is_sparse(x) and type(x) is not SparseTracer and id(x) not in numbers
            )
            self._others = [(x, _outline(x)) for x in others]
            self._kinds = [(x.shape, kind_of(x)) for x in map(taken_apart, self._matrices)]
            self._metadata = [metadata(captured[index]) for index in self.places]
        self._parts_match = torch_internals.tensor_guard([captured[index] for index in self.places])

    def __bool__(self) -> bool:
        return bool(self.places or self._others)

    def _parts(self, matrices: Iterable[Matrix]) -> list[torch.Tensor]:
        parts = [matrix.parts for matrix in matrices]
        return [parts[number][position] for number, position in self.places.values()]

    def hold(self) -> bool:
        matrices = list(map(taken_apart, self._matrices))
        if [(x.shape, kind_of(x)) for x in matrices] != self._kinds:
            return False
        parts = self._latest.parts = self._parts(matrices)
        is_same = self._parts_match(*parts) or list(map(metadata, parts)) == self._metadata
        return is_same and all(_outline(x) == then for x, then in self._others)

    def supplied(self, captured: list[Any]) -> list[torch.Tensor]:
        """`captured` with the parts that `hold` has just seen."""
        parts = vars(self._latest).pop("parts", None) or self._parts(map(taken_apart, self._matrices))
        captured = captured.copy()
        for index, part in zip(self.places, parts, strict=True):
            captured[index] = part
        return captured
