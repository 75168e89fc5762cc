import torch

from functrace import primitives as p
from tests.support.programs import case, normal

x, y = normal(3, 4), normal(3, 4, seed=1)
unit, positive = 0.1 + 0.8 * x.sigmoid(), 1.5 + y.abs()
z, w = normal(5, seed=2, dtype=torch.complex128), normal(5, seed=3, dtype=torch.complex128)
i, j = torch.tensor([7, -7, 0, 12, -3]), torch.tensor([2, 3, 1, 5, 4])

ANALYTIC = "neg reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sigmoid silu"
TRIGONOMETRIC = "sin cos tan asin acos atan sinh cosh tanh asinh atanh"


def each(names):
    return lambda *operands: [getattr(p, name)(*operands) for name in names.split()]


def powers(x):
    return [p.power(x, exponent) for exponent in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.7)]


CASES = [
    case("arithmetic", each("add sub mul div maximum minimum copysign atan2 hypot"), x, y),
    case("analytic", each(ANALYTIC), unit),
    case("trigonometric", each(TRIGONOMETRIC), unit),
    case("acosh", p.acosh, positive),
    case("special", each("erf erfc erfinv logit lgamma"), unit),
    # torch computes the first order to only eight digits, too few for finite differences.
    case("polygamma", lambda x: p.polygamma(x, order=2), positive),
    case("activations", each("relu gelu gelu_tanh"), x),
    case("piecewise", each("abs sign floor ceil trunc round"), x),
    case("powers", powers, positive),
    case("logarithmic", each("pow xlogy xlog1py logaddexp logaddexp2"), unit, positive),
    case("float division", each("floor_divide trunc_divide remainder fmod"), 3 * x, y),
    case("comparisons", lambda x, y: [*each("eq ne lt le")(x, y), *each("signbit isnan isinf")(x)], x, y),
    case("where", lambda x, y: p.where(x < y, x * x, y), x, y),
    case("check", lambda x: p.check(x, p.isfinite(x), ValueError, "{} is not finite"), x),
    case("integer division", each("floor_divide trunc_divide remainder fmod pow"), i, j),
    case("bits", each("bitwise_and bitwise_or bitwise_xor shift_left shift_right"), i, j),
    case("bitwise_not", p.bitwise_not, i),
    case("convert", lambda x, i: [p.convert(x, torch.complex128), p.convert(i, torch.float64)], x, i),
    case("complex arithmetic", each("add sub mul div pow logaddexp"), z, w),
    case("complex analytic", each(f"{ANALYTIC} {TRIGONOMETRIC} acosh"), z),
    case("complex powers", powers, z),
    case("complex parts", each("real imag conj abs sign"), z),
    case("make_complex", p.make_complex, x, y),
]
