"""The changes of shape that several families of lowerings make."""

from functrace import primitives as p
from functrace.ir import Atom, Shape


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `sizes` in place of one of its dimensions."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def at_least_1d(x: Atom) -> Atom:
    """Operators along a dimension take a 0-dim tensor for a row of one element."""
    return p.reshape(x, x.shape or (1,))


def flattened(x: Atom) -> Atom:
    return p.reshape(x, (x.type.numel,))
