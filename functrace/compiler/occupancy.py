"""How much parallel work a device needs, which decides whether fusion may keep each row with one worker."""

from __future__ import annotations

from typing import NamedTuple


class Occupancy(NamedTuple):
    """A row whose reduction is used in its own kernel stays with one worker: a thread, or a block of a GPU."""

    rows: int  # enough to occupy the workers
    # With fewer rows, splitting them up does not pay for this many elements in all, or in each row.
    elements: int
    row_length: int
    # Whether a worker takes many rows at once where their elements are interleaved in memory.
    joins_interleaved_rows: bool = False

    def is_kept_busy(self, rows: int, elements: int) -> bool:
        return rows >= self.rows or elements <= max(self.elements, rows * self.row_length)
