"""Stride arithmetic, shared by the tracer (eager's layouts) and the compiler (planned layouts)."""

from collections.abc import Iterable, Sequence

from functrace.ir.sizes import cached
from functrace.ir.types import Shape

Strides = tuple[int, ...]


@cached(4096)
def contiguous_strides(shape: Shape) -> Strides:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))


def dense_strides(shape: Shape, order: Sequence[int]) -> Strides:
    """Gapless strides whose dimensions lie in memory in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


def channel_strides(shape: Shape, channels_last: bool) -> Strides:
    """Gapless strides for [examples, channels, *positions] in one of torch's two memory formats."""
    return dense_strides(shape, (0, *range(2, len(shape)), 1)) if channels_last else contiguous_strides(shape)


def looks_channels_last(shape: Shape, strides: Sequence[int]) -> bool:
    """Whether torch's image kernels answer an input like this in the channels-last format."""
    if len(shape) not in (4, 5) or 0 in shape or strides[1] == 0:
        return False
    least = strides[1]
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True


def memory_order(strides: Sequence[int]) -> list[int]:
    """Dimensions from the largest stride to the smallest."""
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def same_strides(shape: Shape, left: Sequence[int], right: Sequence[int]) -> bool:
    """Whether the two address the same elements: the stride of a dimension of size 1 is arbitrary."""
    return 0 in shape or all(a == b or size == 1 for size, a, b in zip(shape, left, right, strict=True))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements of memory from a tensor's first to its last. An empty dimension counts as one of size 1."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True) if size)


def is_dense(shape: Shape, strides: Sequence[int]) -> bool:
    """Whether the elements fill a block of memory, with no gap and no overlap."""
    return same_strides(shape, strides, dense_strides(shape, memory_order(strides)))


def has_distinct_elements(shape: Shape, strides: Sequence[int]) -> bool:
    """Whether each dimension steps over all those with smaller strides, so that no two elements share memory."""
    reach = 1
    for stride, size in sorted(
        (stride, size) for size, stride in zip(shape, strides, strict=True) if size > 1
    ):
        if stride < reach:
            return False
        reach += (size - 1) * stride
    return True


@cached(4096)
def preserved_strides(shape: Shape, strides: Strides) -> Strides:
    """The strides of a copy that keeps the memory order, as `clone` does."""
    return strides if is_dense(shape, strides) else dense_strides(shape, elementwise_order(shape, [strides]))


def reshaped_strides(shape: Shape, strides: Sequence[int], target: Shape) -> Strides | None:
    """The strides of a view with shape `target`, or None if reshaping must copy."""
    if 0 in shape:
        return tuple(strides) if shape == target else contiguous_strides(target)
    runs: list[list[int]] = []  # [elements, stride] of each evenly spaced run, innermost first
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size == 1:
            continue
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= size
        else:
            runs.append([size, stride])
    pending = iter(runs)
    left, step = next(pending, (1, 1))
    result = []
    for size in reversed(target):
        if left == 1 and size != 1:
            left, step = next(pending)
        if left % size:
            return None
        result.append(step)
        left //= size
        step *= size
    return tuple(reversed(result))


def elementwise_order(shape: Shape, operand_strides: Iterable[Sequence[int]]) -> list[int]:
    """The memory order that torch gives an elementwise result: earlier operands decide first.

    Each operand has one stride per dimension of `shape`, 0 where it is broadcast.
    """
    operands = list(operand_strides)

    def compare(inner: int, outer: int) -> int:
        for strides in operands:
            a, b = strides[inner], strides[outer]
            if a and b:
                if a != b:
                    return 1 if a > b else -1
                if shape[inner] > shape[outer]:
                    return 1
        return 0

    # An insertion sort, because broadcast dimensions make the comparison partial.
    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            verdict = compare(order[other], order[moving])
            if verdict > 0:
                order[other], order[moving] = order[moving], order[other]
                moving = other
            elif verdict < 0:
                break
    return order[::-1]
