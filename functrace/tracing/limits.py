"""Limits far above real use, so that a runaway function is refused before it fills the memory."""

from functrace.errors import UnsupportedError
from functrace.ir.origin import located

MAX_EQUATIONS = 500_000
# Of transforms, loop bodies and branches inside one another.
MAX_DEPTH = 64


def too_long() -> UnsupportedError:
    message = f"The trace has passed the limit of {MAX_EQUATIONS:,} equations. A Python loop is unrolled."
    advice = "Write the loop with functrace.scan, fori_loop or while_loop, which trace its body once."
    return UnsupportedError(located(message, advice=advice))


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        message = f"Transforms, loops and branches are nested past the limit of {MAX_DEPTH} levels."
        advice = "cond traces both branches, so it cannot end a recursion: use functrace.while_loop or scan."
        raise UnsupportedError(located(message, advice=advice))
