"""Sizes and counts as messages and reports give them."""


def size_text(nbytes: float) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.2f} {unit}"
    return f"{nbytes} bytes"


def quantity(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
