"""The activations that are common enough to be one torch call each. The rest are lowered to arithmetic."""

import math

import torch
import torch.nn.functional as F

from functrace import primitives as p
from functrace.ir import Atom, Primitive
from functrace.ir.types import FLOAT, INEXACT, REAL
from functrace.primitives.rules import elementwise

# The tanh form of gelu is x * (1 + tanh(_LINEAR * x + _CUBIC * x**3)) / 2.
_LINEAR = math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _silu_tangent(dx: Atom, x: Atom, _: Atom) -> Atom:
    gate = p.sigmoid(x)
    return dx * (gate * (1 + x * (1 - gate)))


def _normal_density(x: Atom) -> Atom:
    return p.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))


def _gelu_tangent(dx: Atom, x: Atom, _: Atom) -> Atom:
    return dx * (normal_cdf(x) + x * _normal_density(x))


def _gelu_tanh_tangent(dx: Atom, x: Atom, _: Atom) -> Atom:
    square = x * x
    gate = p.tanh(x * (_LINEAR + _CUBIC * square))
    return dx * (0.5 * (1 + gate + x * (1 - gate * gate) * (_LINEAR + 3 * _CUBIC * square)))


relu = elementwise(
    "relu", torch.relu, REAL, "select(lt({0}, k(0)), k(0), {0})", lambda dx, x, y: p.where(y <= 0, 0, dx)
)
silu = elementwise("silu", F.silu, INEXACT, "{0} / (k(1) + exp(-{0}))", _silu_tangent)
# Its error is absolute, as that of 1 + erf is.
normal_cdf: Primitive = elementwise(
    "normal_cdf", torch.special.ndtr, FLOAT, "normal_cdf({0})", lambda dx, x, _: dx * _normal_density(x)
)
gelu = elementwise("gelu", F.gelu, FLOAT, "gelu({0})", _gelu_tangent)
gelu_tanh = elementwise(
    "gelu_tanh",
    lambda x: F.gelu(x, approximate="tanh"),
    FLOAT,
    f"k(0.5) * {{0}} * (k(1) + tanh({{0}} * (k({_LINEAR}) + k({_CUBIC}) * ({{0}} * {{0}}))))",
    _gelu_tanh_tangent,
)
