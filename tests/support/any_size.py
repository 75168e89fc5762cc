"""Kernels with a symbolic size, made from concrete ones, and functions of a size to make them from."""

import dataclasses

import torch
import torch.nn.functional as F

from functrace.compiler.kernel import Address, Bound, Load, readdressed
from functrace.ir import sizes

# A size that no other number in these kernels comes near, so that each is a polynomial in it in one way.
MARKER = 10007


def renumbered(kernel, change):
    def moved(address):
        return Address(tuple(map(change, address.strides)), change(address.offset))

    def changed(value):
        value = readdressed(value, moved)
        if not isinstance(value, Load):
            return value
        bounds = tuple(Bound(position, change(size)) for position, size in value.bounds)
        return dataclasses.replace(value, scales=tuple(map(change, value.scales)), bounds=bounds)

    stores = tuple(store._replace(address=moved(store.address)) for store in kernel.stores)
    body = tuple(map(changed, kernel.body))
    return dataclasses.replace(kernel, sizes=tuple(map(change, kernel.sizes)), body=body, stores=stores)


class Symbolic:
    """`kernels`, which were planned for the size MARKER, with a symbol in its place."""

    def __init__(self, kernels):
        self._symbols = sizes.Symbols()
        self._size = self._symbols.new(MARKER)
        self._symbols.is_open = False
        self.kernels = [renumbered(kernel, self._polynomial) for kernel in kernels]

    def _polynomial(self, number):
        high, low = divmod(number + MARKER // 2, MARKER)
        return (high and self._polynomial(high) * self._size) + low - MARKER // 2

    def at(self, size):
        return sizes.bound(self._symbols.binding(size))

    def standing_for(self, kernel):
        """The one that is `kernel` at the current size. The plan for a short size may have other kernels."""
        return next((x for x in self.kernels if renumbered(x, sizes.value_of) == kernel), None)


def _softmax(x, gain):
    y = (x * gain).softmax(-1)
    return y, y.amax(-1)


def _normalized(x, gain):
    y = x * (x.square().sum(-1, keepdim=True) + 1).rsqrt() * gain
    return y, (x * y).sum(0), y.sum()


def _rotated(x, turn):
    return x * turn + torch.cat([-x[..., 8:], x[..., :8]], -1)


def _masked(x):
    positions = torch.arange(x.shape[-1], device=x.device)
    return torch.where(positions[:, None] >= positions, x, -9.0).logsumexp(-1)


# Each function, with the shapes of its arguments for a size.
CASES = {
    "pointwise": (lambda x, y: (x * 0.3 + y).tanh(), lambda n: [(n,), (n,)]),
    "total": (lambda x: x.abs().sum(), lambda n: [(n,)]),
    "softmax": (_softmax, lambda n: [(40, n), (n,)]),
    "rows_and_columns": (_normalized, lambda n: [(n, 24), (24,)]),
    "long_columns": (lambda x: (x.square().sum(0), x.amax(1)), lambda n: [(20, n)]),
    "short_rows": (_softmax, lambda n: [(n, 5), (5,)]),
    "transpose": (lambda x, y: x.transpose(1, 2) * y, lambda n: [(2, 40, n), (2, n, 40)]),
    "pieces": (_rotated, lambda n: [(2, n, 16), (n, 16)]),
    "bounds": (lambda x, y: F.pad(x, (3, 0)) * y, lambda n: [(5, n), (5, n + 3)]),
    "positions": (_masked, lambda n: [(n, n)]),
    "gather": (lambda x, at: x[(at > 0).long()].exp(), lambda n: [(2, n), (7,)]),
}
