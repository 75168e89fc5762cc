"""What fusion needs to know of each type of device."""

from __future__ import annotations

from typing import NamedTuple


class Target(NamedTuple):
    """A row whose reduction is used in its own kernel stays with one worker: a thread, or a block of a GPU."""

    rows: int  # enough to occupy the workers
    # With fewer rows, splitting them up does not pay for this many elements in all, or in each row.
    elements: int
    row_length: int

    def is_kept_busy(self, rows: int, elements: int) -> bool:
        return rows >= self.rows or elements <= max(self.elements, rows * self.row_length)


TARGETS = {
    "cpu": Target(rows=4, elements=1 << 15, row_length=0),
    "cuda": Target(rows=64, elements=0, row_length=1 << 15),
}
