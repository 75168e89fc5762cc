import torch

from functrace import primitives as p
from tests.support.programs import case, normal

x = normal(3, 4)
wide = torch.tensor([0, -1, 2**62 + 12345, -(2**40), 7])
words = torch.tensor([0, -1, 2**31 - 1, -(2**31), 7], dtype=torch.int32)


def each_gamma(a):
    return [p.gamma_drawn(a, a * 0.7), p.gamma_slope(a, a * 0.7)]


CASES = [
    case("threefry", p.threefry, wide, wide.flip(0)),
    case("threefry_xor", p.threefry_xor, words, words.flip(0), words.roll(1), words.roll(2)),
    case("reinterpret", lambda i: p.reinterpret(p.reinterpret(i)), wide[2:]),
    case("polynomial", lambda x: p.polynomial(x, coefficients=(1.0, -0.5, 0.25, 2.0)), x),
    case("reproducible", lambda x: [p.reproducible_log(x), p.reproducible_exp(x)], x.exp()),
    # Their derivatives are not those of their values, so here the operands have none.
    case("gamma", lambda i: each_gamma(p.convert(i, torch.float64)), torch.tensor([1, 2, 30])),
]
