"""Distributions that need a loop. Each attempt has a key, so an element never depends on how long the others take."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from functrace import primitives as p
from functrace.functions.random.bits import fractions, subkey
from functrace.functions.random.continuous import exponential, normal
from functrace.ir import Atom, Literal, Shape, TensorType, zeros
from functrace.ir.promotion import compute_dtype
from functrace.transforms.bodies import build_body, types_of
from functrace.transforms.while_loop import while_loop

# From this rate up, a Poisson draw is by rejection. Beyond the largest, that test would lose its digits.
_LARGE_RATE, _MAX_RATE = 10, 1e12
# Each step of a loop is a pass over memory.
_TERMS_PER_STEP = 8


def _first_accepted(
    attempt: Callable[..., tuple[Atom, Atom]], key: Atom, parameters: Sequence[Atom], pending: Atom
) -> Atom:
    """For each `pending` element, the first candidate that `attempt(number, key, *parameters)` accepts."""

    def step(fixed: list[Atom], state: list[Atom]) -> list[Atom]:
        number, pending, result = state
        candidate, is_accepted = attempt(number, *fixed)
        return [number + 1, pending & ~is_accepted, p.where(pending, candidate, result)]

    result = zeros(parameters[0].type)
    if 0 in result.shape:
        return result
    fixed, state = [key, *map(p.stop_gradient, parameters)], [zeros(key.type), pending, result]
    types = [types_of(fixed), types_of(state)]
    any_pending = build_body(types, lambda _, state: [p.max(state[1], range(result.ndim))])
    return while_loop(any_pending, build_body(types, step), fixed + state, ["attempt", "pending", "draw"])[2]


def _two_keys(key: Atom, number: Atom) -> tuple[Atom, Atom]:
    return p.threefry(key, 2 * number), p.threefry(key, 2 * number + 1)


def _power(x: Atom, exponent: float) -> Atom:
    return p.reproducible_exp(exponent * p.reproducible_log(x))


def _gamma_attempt(number: Atom, key: Atom, scale: Atom, spread: Atom) -> tuple[Atom, Atom]:
    """Marsaglia and Tsang (2000). Their test is rearranged, since its terms cancel when `scale` is large."""
    first, second = _two_keys(key, number)
    t = spread * normal(first, scale.shape, scale.dtype)
    root = 1 + t
    # log(1 + t), less the first three terms of its series.
    rest = p.reproducible_log(p.where(root > 0, root, 1)) - p.polynomial(
        t, coefficients=(0, 1, -1 / 2, 1 / 3)
    )
    terms = tuple((-1) ** (n + 1) / n for n in range(4, 11 if t.dtype == torch.float32 else 20))
    rest = p.where(p.abs(t) < 0.1, (t * t) * (t * t) * p.polynomial(t, coefficients=terms), rest)
    is_accepted = (root > 0) & (exponential(second, scale.shape, scale.dtype) >= -3 * (scale * rest))
    return scale * (root * root * root), is_accepted


def _gamma_factors(key: Atom, a: Atom, name: str) -> tuple[Atom, Atom]:
    """A gamma draw as x * exp(y), where x is never near underflow. Below 1, x is a draw for `a + 1`."""
    message = f"{name} needs parameters that are positive and finite, but one is {{}}."
    a = p.check(a, (a > 0) & p.isfinite(a), ValueError, message)
    a = p.maximum(a, torch.finfo(a.dtype).tiny * 64)  # or y could overflow
    is_small = a < 1
    raised = p.where(is_small, a + 1, a)
    scale = raised - 1 / 3
    everywhere = Literal(True, a.type.with_dtype(torch.bool))
    x = _first_accepted(_gamma_attempt, key, [scale, _power(scale, -0.5) * (1 / 3)], everywhere)
    y = -exponential(subkey(key, -1), a.shape, a.dtype) * p.reciprocal(a)
    return p.gamma_drawn(raised, x), p.where(is_small, y, 0)


def _positive(x: Atom, dtype: torch.dtype) -> Atom:
    """As in torch, a draw that underflows is the smallest normal number, so that its logarithm is finite."""
    return p.convert(p.maximum(x, torch.finfo(dtype).tiny), dtype)


def gamma(key: Atom, a: Atom, shape: Shape, dtype: torch.dtype) -> Atom:
    x, y = _gamma_factors(key, p.convert(a, compute_dtype(dtype)), "gamma")
    return _positive(x * p.reproducible_exp(y), dtype)


def _share(part: Atom, whole: Atom, dtype: torch.dtype) -> Atom:
    return _positive(p.minimum(part / whole, 1 - torch.finfo(dtype).eps / 2), dtype)


def beta(key: Atom, a: Atom, b: Atom, shape: Shape, dtype: torch.dtype) -> Atom:
    (x, x_exponent), (y, y_exponent) = (
        _gamma_factors(subkey(key, i), p.convert(each, compute_dtype(dtype)), "beta")
        for i, each in enumerate((a, b))
    )
    largest = p.stop_gradient(p.maximum(x_exponent, y_exponent))
    x, y = x * p.reproducible_exp(x_exponent - largest), y * p.reproducible_exp(y_exponent - largest)
    return _share(0.5 * x, 0.5 * x + 0.5 * y, dtype)  # their sum could overflow


def _sum_in_any_order(x: Atom, axis: int) -> Atom:
    """Of numbers in [0, 1], in fixed point: each backend adds floats in an order of its own."""
    scaled = p.convert(x, torch.float64) * 2.0**31
    high = p.floor(scaled)
    high, low = (
        p.convert(p.sum(p.convert(part, torch.int64), [axis]), torch.float64)
        for part in (high, (scaled - high) * 2.0**31)
    )
    return p.reroute(p.convert(high * 2.0**-31 + low * 2.0**-62, x.dtype), p.sum(x, [axis]))


def dirichlet(key: Atom, alpha: Atom, shape: Shape, dtype: torch.dtype) -> Atom:
    axis = len(shape) - 1

    def largest(x: Atom) -> Atom:
        return p.broadcast_along(p.max(p.stop_gradient(x), [axis]), shape, [axis])

    x, exponent = _gamma_factors(key, p.convert(alpha, compute_dtype(dtype)), "dirichlet")
    x = x * p.reproducible_exp(exponent - largest(exponent))
    x = x / largest(x)
    return _share(x, p.broadcast_along(_sum_in_any_order(x, axis), shape, [axis]), dtype)


def _log_factorial(count: Atom) -> Atom:
    """Stirling's series for `count + 8`, less the logarithm of the eight further factors."""
    n = count + 9
    factors = p.polynomial(count, coefficients=(40320, 109584, 118124, 67284, 22449, 4536, 546, 36, 1))
    inverse = p.reciprocal(n)
    series = p.polynomial(inverse * inverse, coefficients=(1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188))
    stirling = (n - 0.5) * p.reproducible_log(n) - n + 0.9189385332046727 + inverse * series
    return stirling - p.reproducible_log(factors)


def _poisson_attempt(number: Atom, key: Atom, rate: Atom, log_rate: Atom, b: Atom) -> tuple[Atom, Atom]:
    """Transformed rejection (Hörmann, 1993), in the paper's letters."""
    u, v = (fractions(each, rate.shape, rate.dtype) + 2.0**-53 for each in _two_keys(key, number))
    u, a = u - 0.5, 0.02483 * b - 0.059
    margin = 0.5 - p.abs(u)
    count = p.floor((2 * a / margin + b) * u + rate + 0.43)
    hat = v * (1.1239 + 1.1328 * p.reciprocal(b - 3.4)) / (a / (margin * margin) + b)
    log_mass = count * log_rate - rate - _log_factorial(p.maximum(count, 0))
    return count, (count >= 0) & (p.reproducible_log(hat) <= log_mass)


def _poisson_by_inversion(key: Atom, rate: Atom) -> Atom:
    """The number of the distribution's partial sums that a uniform draw reaches."""

    def is_beyond(rest: Atom, mass: Atom) -> Atom:
        return (rest >= 0) & (mass > 2.0**-60)  # the sums may round to less than 1

    def step(fixed: list[Atom], state: list[Atom]) -> list[Atom]:
        rest, mass, count, term = state
        for _ in range(_TERMS_PER_STEP):
            rest, term = rest - mass, term + 1
            count = p.where(is_beyond(rest, mass), count + 1, count)
            mass = mass * (fixed[0] * p.broadcast_to(p.reciprocal(term), rate.shape))
        return [rest, mass, count, term]

    first = fractions(key, rate.shape, rate.dtype), p.reproducible_exp(-rate)
    state = [*first, zeros(rate.type), zeros(rate.type.with_shape(()))]
    types = [[rate.type], types_of(state)]
    any_beyond = build_body(types, lambda _, state: [p.max(is_beyond(*state[:2]), range(rate.ndim))])
    return while_loop(any_beyond, build_body(types, step), [rate, *state], ["rest", "mass", "count", "term"])[
        2
    ]


def poisson(key: Atom, rate: Atom, shape: Shape, dtype: torch.dtype) -> Atom:
    if not math.prod(shape):
        return zeros(TensorType(shape, dtype, key.device))
    rate = p.stop_gradient(p.convert(rate, torch.float64))
    limit = min(_MAX_RATE, torch.iinfo(dtype).max / 2)
    message = f"poisson needs a rate from 0 to {limit:g} for {dtype}, but it is {{}}."
    rate = p.check(rate, (rate >= 0) & (rate <= limit), ValueError, message)
    is_large, large = rate >= _LARGE_RATE, p.maximum(rate, _LARGE_RATE)
    parameters = [large, p.reproducible_log(large), 0.931 + 2.53 * _power(large, 0.5)]
    by_rejection = _first_accepted(_poisson_attempt, key, parameters, is_large)
    by_inversion = _poisson_by_inversion(subkey(key, -1), p.where(is_large, 0, rate))
    return p.convert(p.where(is_large, by_rejection, by_inversion), dtype)
