"""The memory that is left for a loop or a branch, and bodies that are planned within it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from functrace.ir import Program

Params = dict[str, Any]


class LimitedProgram(Program):
    """A nested program that is planned within `limit` bytes, or as near as the search comes."""

    def __init__(self, program: Program, limit: int, most_pieces: int | None) -> None:
        super().__init__(program.inputs, program.equations, program.outputs, program.name)
        self.limit, self.most_pieces = limit, most_pieces


class Room(NamedTuple):
    """What a `fit` rule is given."""

    free: int  # beyond what the equation takes without its bodies, with the parameters that it has now
    unsplit: int  # about what it would take in one piece
    need: Callable[[Params], int]  # what its bodies take with these parameters
    most_pieces: int | None  # for a loop and those inside it together

    def with_limited_bodies(self, params: Params) -> Params:
        return {
            name: LimitedProgram(x, self.free, self.most_pieces) if isinstance(x, Program) else x
            for name, x in params.items()
        }
