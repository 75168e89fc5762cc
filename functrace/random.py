"""Random numbers from explicit keys.

A key is a 0-dim int64 tensor. A draw depends only on its key and its other arguments, has the same bits on every
backend, and is made on the device of its key or its parameters. A `dtype` of None is that of the parameters, if
they are float tensors, and otherwise torch's default. A `shape` of None is that of the parameters.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from functrace.functions.random import arguments as _args
from functrace.functions.random import bits as _bits
from functrace.functions.random import continuous as _continuous
from functrace.functions.random import discrete as _discrete
from functrace.functions.random import rejection as _rejection
from functrace.functions.random.calls import Sampler as _Sampler
from functrace.functions.random.calls import draw as _draw
from functrace.functions.random.calls import draw_each as _draw_each
from functrace.ir.origin import located as _located
from functrace.ir.types import REAL as _REAL
from functrace.staging.tracebacks import user_facing as _user_facing

__all__ = [
    "bernoulli",
    "beta",
    "bits",
    "categorical",
    "choice",
    "dirichlet",
    "exponential",
    "fold_in",
    "gamma",
    "gumbel",
    "key",
    "laplace",
    "normal",
    "permutation",
    "poisson",
    "rademacher",
    "randint",
    "split",
    "truncated_normal",
    "uniform",
]

Tensor = torch.Tensor
Shape = int | Sequence[int]


@_user_facing
def key(seed: int | Tensor, *, device: torch.device | str | None = None) -> Tensor:
    """The key for an integer of up to 64 bits."""
    seed = _args.as_word(seed, "The seed")
    if isinstance(seed, Tensor):
        return seed.to(device or seed.device, torch.int64, copy=True)
    return torch.full((), seed, dtype=torch.int64, device=device)


@_user_facing
def split(key: Tensor, num: Shape = 2) -> Tensor:
    """A tensor of `num` new keys. The first ones are the same whatever `num` is."""
    return _draw_each(_bits.bits, _args.as_key(key), shape=_args.as_shape(num), dtype=torch.int64)


@_user_facing
def fold_in(key: Tensor, data: int | Tensor) -> Tensor:
    """A new key for an integer, such as the number of a step. `fold_in(key, i)` is `split(key, n)[i]`."""
    return _draw(_bits.fold_in, _args.as_key(key), _args.as_word(data, "The data of fold_in"))


@_user_facing
def bits(key: Tensor, shape: Shape = (), dtype: torch.dtype = torch.int32) -> Tensor:
    """Integers whose bits are all random, the sign included."""
    key = _args.as_key(key)
    return _draw_each(_bits.bits, key, shape=_args.as_shape(shape), dtype=_args.integer_dtype(dtype))


def _floats(sampler: _Sampler, key: Tensor, shape: object, dtype: object, **parameters: object) -> Tensor:
    key, reals = _args.as_key(key), [_args.as_reals(x, name) for name, x in parameters.items()]
    shape = _args.shape_for(shape, *reals) if reals else _args.as_shape(shape)
    return _draw_each(sampler, key, *reals, shape=shape, dtype=_args.float_dtype(dtype, *reals))


@_user_facing
def uniform(
    key: Tensor,
    shape: Shape = (),
    dtype: torch.dtype | None = None,
    minval: float | Tensor = 0.0,
    maxval: float | Tensor = 1.0,
) -> Tensor:
    """Uniform in [minval, maxval)."""
    if type(minval) is type(maxval) is float and (minval, maxval) == (0, 1):
        return _floats(_continuous.unit_uniform, key, shape, dtype)
    return _floats(_continuous.uniform, key, shape, dtype, minval=minval, maxval=maxval)


@_user_facing
def normal(key: Tensor, shape: Shape = (), dtype: torch.dtype | None = None) -> Tensor:
    """Normal with mean 0 and variance 1."""
    return _floats(_continuous.normal, key, shape, dtype)


@_user_facing
def truncated_normal(
    key: Tensor,
    lower: float | Tensor,
    upper: float | Tensor,
    shape: Shape | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Standard normal, given that it lies in [lower, upper]. A bound may be infinite."""
    return _floats(_continuous.truncated_normal, key, shape, dtype, lower=lower, upper=upper)


@_user_facing
def exponential(key: Tensor, shape: Shape = (), dtype: torch.dtype | None = None) -> Tensor:
    """Exponential with mean 1."""
    return _floats(_continuous.exponential, key, shape, dtype)


@_user_facing
def gumbel(key: Tensor, shape: Shape = (), dtype: torch.dtype | None = None) -> Tensor:
    """Gumbel with location 0 and scale 1."""
    return _floats(_continuous.gumbel, key, shape, dtype)


@_user_facing
def laplace(key: Tensor, shape: Shape = (), dtype: torch.dtype | None = None) -> Tensor:
    """Laplace with location 0 and scale 1."""
    return _floats(_continuous.laplace, key, shape, dtype)


@_user_facing
def gamma(
    key: Tensor, a: float | Tensor, shape: Shape | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """Gamma with concentration `a` and scale 1."""
    return _floats(_rejection.gamma, key, shape, dtype, a=a)


@_user_facing
def beta(
    key: Tensor,
    a: float | Tensor,
    b: float | Tensor,
    shape: Shape | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Beta with mean a / (a + b)."""
    return _floats(_rejection.beta, key, shape, dtype, a=a, b=b)


@_user_facing
def dirichlet(
    key: Tensor, alpha: Tensor, shape: Shape | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """Probabilities along the last dimension of `alpha`, which follows `shape` in the result."""
    key, (alpha, _) = _args.as_key(key), _args.as_rows(alpha, "alpha")
    shape = (*_args.broadcast_shape(shape, tuple(alpha.shape[:-1])), alpha.shape[-1])
    return _draw_each(_rejection.dirichlet, key, alpha, shape=shape, dtype=_args.float_dtype(dtype, alpha))


@_user_facing
def bernoulli(key: Tensor, p: float | Tensor = 0.5, shape: Shape | None = None) -> Tensor:
    """Bools that are true with probability `p`: `uniform(key, shape) < p`."""
    return _floats(_discrete.bernoulli, key, shape, None, p=p)


@_user_facing
def rademacher(key: Tensor, shape: Shape = (), dtype: torch.dtype = torch.int64) -> Tensor:
    """-1 or 1, equally often."""
    key, dtype = _args.as_key(key), _args.dtype_among(dtype, _REAL - {torch.uint8}, "a signed")
    return _draw_each(_discrete.rademacher, key, shape=_args.as_shape(shape), dtype=dtype)


@_user_facing
def randint(
    key: Tensor, shape: Shape, minval: int | Tensor, maxval: int | Tensor, dtype: torch.dtype = torch.int64
) -> Tensor:
    """Uniform integers in [minval, maxval)."""
    key, low, high = (
        _args.as_key(key),
        _args.as_integers(minval, "minval"),
        _args.as_integers(maxval, "maxval"),
    )
    is_narrow = not (isinstance(low, Tensor) or isinstance(high, Tensor)) and high - low < 2**32
    shape, dtype = _args.shape_for(shape, low, high), _args.integer_dtype(dtype)
    return _draw_each(_discrete.randint, key, low, high, shape=shape, dtype=dtype, is_narrow=is_narrow)


@_user_facing
def poisson(
    key: Tensor, lam: float | Tensor, shape: Shape | None = None, dtype: torch.dtype = torch.int64
) -> Tensor:
    """Poisson with mean `lam`, in int32 or int64."""
    key, lam = _args.as_key(key), _args.as_reals(lam, "lam")
    dtype = _args.dtype_among(dtype, (torch.int32, torch.int64), "the int32 or the int64")
    return _draw_each(_rejection.poisson, key, lam, shape=_args.shape_for(shape, lam), dtype=dtype)


@_user_facing
def categorical(key: Tensor, logits: Tensor, dim: int = -1, shape: Shape | None = None) -> Tensor:
    """Positions along `dim`, with probabilities `logits.softmax(dim)`. Its other dimensions broadcast to `shape`."""
    key, (logits, axis) = _args.as_key(key), _args.as_rows(logits, "logits", dim)
    sizes = list(_args.broadcast_shape(shape, (*logits.shape[:axis], *logits.shape[axis + 1 :])))
    position = axis + len(sizes) + 1 - logits.ndim
    sizes.insert(position, logits.shape[axis])
    return _draw(_discrete.categorical, key, logits, shape=tuple(sizes), axis=position)


def _population(x: int | Tensor, dim: int, name: str) -> tuple[int, int]:
    """How many there are to draw from, and along which dimension."""
    if isinstance(x, Tensor):
        axis = _args.as_dim(dim, x, name)
        return x.shape[axis], axis
    return _args.as_shape(_args.as_int(x, name))[0], 0


def _taken(x: int | Tensor, positions: Tensor, axis: int) -> Tensor:
    if not isinstance(x, Tensor):
        return positions
    taken = x.index_select(axis, positions.flatten().to(x.device))
    return taken.reshape((*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :]))


@_user_facing
def permutation(key: Tensor, x: int | Tensor, dim: int = 0) -> Tensor:
    """A tensor shuffled along `dim`, or for an int, `arange(x)` shuffled."""
    key, (count, axis) = _args.as_key(key), _population(x, dim, "x")
    return _taken(x, _draw(_discrete.permutation, key, count=count), axis)


@_user_facing
def choice(
    key: Tensor,
    a: int | Tensor,
    shape: Shape = (),
    replace: bool = True,
    p: Tensor | None = None,
    dim: int = 0,
) -> Tensor:
    """Slices of a tensor along `dim`, or for an int, numbers below it. The weights `p` need not sum to 1."""
    key, (count, axis), shape = _args.as_key(key), _population(a, dim, "a"), _args.as_shape(shape)
    if math.prod(shape) > count and not (replace and count > 0):
        manner = "" if replace else " without replacement"
        raise ValueError(_located(f"choice cannot draw {math.prod(shape)} from {count}{manner}."))
    weights = [] if p is None else [_args.as_rows(p, "p")[0]]
    if p is not None and tuple(p.shape) != (count,):
        raise ValueError(_located(f"p must be a vector of {count} weights, but it is {_args.described(p)}."))
    positions = _draw(_discrete.choice, key, *weights, count=count, shape=shape, replace=bool(replace))
    return _taken(a, positions, axis)
