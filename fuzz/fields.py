"""Filling in a template. Each field is chosen once, to suit the template's subject: {x}, {f} or {i}."""

import math

import torch

from fuzz.scope import Rejected

SIZES = (3, 2, 4, 5, 1, 7, 8, 16, 17, 33, 6, 12, 30, 70)
_NUMBERS = ("2", "0.5", "-1", "0", "1", "3", "-1.5", "0.1", "-0.0", "True", "100", "1e-3", "1000.0")
_EXTREMES = ("inf", "-inf", "nan", "2**31", "-2**31", "2**63 - 1", "1e30", "65504.0")


def is_integer(x):
    return not x.is_floating_point() and x.dtype != torch.bool


def broadcasts_to(shape, target):
    return len(shape) <= len(target) and all(
        a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False)
    )


def fitted(scope, name, like):
    """An expression with the shape and dtype of the tensor `like`, made from the tensor `name`."""
    value, shape = scope[name], tuple(like.shape)
    text = name if value.dtype == like.dtype else f"{name}.to({like.dtype})"
    if value.shape == shape:
        return text
    if value.numel() == like.numel():
        return f"{text}.reshape({shape})"
    if broadcasts_to(value.shape, shape):
        return f"{text}.expand({shape})"
    if value.numel() > like.numel():
        return f"{text}.flatten()[:{like.numel()}].reshape({shape})"
    return f"{name}.sum().to({like.dtype}).expand({shape})"


class Fields(dict):
    """For `str.format_map`. With `subject`, the other fields share no memory with that tensor."""

    def __init__(self, scope, tape, template, subject=None):
        self._scope, self._tape, self._written = scope, tape, subject
        if subject is None and "{f}" in template:
            subject = self._of_kind(torch.is_floating_point, ".float()")
        elif subject is None and "{i}" in template:
            subject = self._of_kind(is_integer, ".int()")
        subject = subject or scope.pick(tape)
        self._x = scope[subject]
        super().__init__(x=subject, f=subject, i=subject)

    def __missing__(self, field):
        self[field] = getattr(self, f"_{field}")()
        return self[field]

    def _pick(self, suits):
        name = self._scope.pick(self._tape, suits)
        if name and self._written and self._scope.memory(name) == self._scope.memory(self._written):
            # What eager reads from memory that it is also writing depends on the order of its loops.
            return self._scope.let(f"{name}.clone()")
        return name

    def _of_kind(self, suits, conversion):
        return self._pick(suits) or self._scope.let(self._pick(lambda _: True) + conversion)

    # Tensors

    def _y(self, suits=lambda _: True):
        """One that broadcasts with the subject, and most often to it."""
        x = self._x
        if self._tape.chance(0.1) and not self._written and x.numel() < 100:
            return f"{self._pick(lambda y: y.numel() < 100 and suits(y)) or self['x']}.reshape(-1{', 1' * x.ndim})"
        other = self._pick(
            lambda y: y is not x and suits(y) and (broadcasts_to(y.shape, x.shape) or y.numel() == x.numel())
        )
        other = other or self._pick(lambda y: y is x)
        return (
            other
            if broadcasts_to(self._scope[other].shape, x.shape)
            else f"{other}.reshape({tuple(x.shape)})"
        )

    def _z(self):
        return self._y()

    def _like(self):
        """One of the subject's shape and dtype."""
        kind = self._x.is_floating_point()
        return fitted(self._scope, self._pick(lambda y: y.is_floating_point() == kind), self._x)

    def _mask(self):
        y = self._y()
        return (
            y if self._scope.evaluate(y).dtype == torch.bool else f"({y} > {self._tape.choice((0, 1, -0.5))})"
        )

    # Tensors or numbers

    def _s(self):
        return self._number() if self._tape.chance(0.35) else self._y()

    def _whole(self):
        if self._tape.chance(0.3):
            return self._tape.choice(("3", "1", "7", "31", "32", "64", "(-2)", "200"))
        return self._y(is_integer)

    def _divisor(self):
        """Never 0. Nor -1, by which eager cannot divide the most negative integer without a signal."""
        if self._tape.chance(0.4):
            return self._tape.choice(("3", "2", "(-3)", "7", "0.5", "(-1.5)"))
        y = self._y()
        return f"({y} & -2 | 2)" if is_integer(self._scope.evaluate(y)) else f"({y} + 0.25)"

    # Numbers

    def _number(self):
        if self._scope.rules.has_float and self._tape.chance(0.2):
            return self._tape.choice(("rate", "(1 - rate)"))
        return f"({self._tape.choice(_EXTREMES if self._tape.chance(0.04) else _NUMBERS)})"

    def _small(self):
        return self._tape.choice((1, 0, 2, -1))

    def _exponent(self):
        return self._tape.choice((2, 3, 0.5, -1, -2, -0.5, 1.5, 0, 1, 5))

    def _fraction(self):
        return self._tape.choice((0.25, 0.75, 0.0, 1.0))

    def _flag(self):
        return self._tape.chance(0.5)

    def _dtype(self):
        return self._tape.choice(self._scope.rules.dtypes)

    def _reduction(self):
        return repr(self._tape.choice(("none", "mean", "sum")))

    # Dimensions

    def _size(self):
        return self._tape.choice(SIZES[: 14 if self._x.numel() < 100 else 4])

    def _rank(self):
        return self._tape.choice((2, 3, 4, 1, 5))

    def _parts(self):
        return self._tape.choice((2, 3, 4, 8))

    def _step(self):
        return self._tape.choice((1, 2, 3))

    def _d(self):
        return self._tape.below(self._x.ndim)

    def _before(self):
        """The subscripts ahead of dimension {d}."""
        return ":, " * self["d"]

    def _length(self):
        return self._x.shape[self["d"]]

    def _last(self):
        return self._x.shape[-1] if self._x.ndim else 1

    def _position(self):
        return self._tape.below(2 * self["length"]) - self["length"]

    def _order(self):
        return tuple(self._tape.shuffled(range(self._x.ndim)))

    def _dims(self):
        return tuple(sorted(self._order()[: 1 + self._tape.below(self._x.ndim) * self._flag()]))

    def _factored(self):
        count, shape = self._x.numel(), []
        while count > 1 and len(shape) < 3 and (not shape or self._flag()):
            small = [size for size in range(1, math.isqrt(count) + 1) if count % size == 0]
            shape.append(self._tape.choice([*small, *(count // size for size in small)]))
            count //= shape[-1]
        return (*shape, count)

    def _slices(self):
        def subscript(size):
            start, stop = self._tape.below(max(size // 2, 1) + 1), size - self._tape.below(max(size // 2, 1))
            return self._tape.choice(
                (":", f"{start}:{stop}", f"{start}::2", f":{stop}", f"{start % max(size, 1)}", "::3")
            )

        return ", ".join(map(subscript, self._x.shape)) or "..."

    # Indices along dimension {d}

    def _unchecked(self):
        data = self._pick(lambda y: is_integer(y) and y.numel())
        count = self._tape.choice(SIZES[:9])
        return (
            f"{data}.flatten()[:{count}].long()" if data else f"(torch.arange({count}) * 7 - {self._small()})"
        )

    def _index(self):
        if not self["length"]:
            raise Rejected
        return self._scope.let(f"{self._unchecked()} % {self['length']}")

    def _signed(self):
        return f"({self['index']} - {self['length'] * self._flag()})"

    def _index_of(self, shape):
        data = self._pick(lambda y: is_integer(y) and y.numel())
        like = torch.empty(shape, dtype=torch.int64)
        source = (
            fitted(self._scope, data, like) if data else f"torch.arange({like.numel()}).view({shape}) * 5"
        )
        return self._scope.let(f"{source} % {self['length']}")

    def _indices(self):
        """One for each of the subject's elements."""
        return self._index_of(tuple(self._x.shape))

    def _one_index(self):
        """One for each row, so that no two are written to the same place."""
        return self._index_of(tuple(1 if d == self["d"] else size for d, size in enumerate(self._x.shape)))
