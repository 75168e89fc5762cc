import torch

from functrace import primitives as p
from tests.support.programs import case, normal

x = normal(2, 3, 4)
z = normal(2, 3, dtype=torch.complex128)
with_zeros = torch.tensor([[1.5, 0, -2, 0.5, 3], [0, 2, 0, -1, 1], [0, 0, 0, 2, 1]], dtype=torch.float64)

CASES = [
    case("sum", lambda x: p.sum(x, (0, 2)), x),
    case("max", lambda x: p.max(x, (0, 2)), x),
    case("min", lambda x: p.min(x, (1,)), x),
    case("logsumexp", lambda x: p.logsumexp(x, (1, 2)), x),
    case("argmax", lambda x: p.pick(x, p.argmax(x, axis=1), axis=1), x),
    case("argmin", lambda x: p.pick(x, p.argmin(x, axis=2), axis=2), x),
    case("prod", lambda x: p.prod(x, axes=(0, 2)), x),
    case("prod_with_zeros", lambda x: p.prod(x, axes=(1,)), with_zeros),
    case("prod_complex", lambda z: p.prod(z, axes=(1,)), z),
    case("absorbing_mul", p.absorbing_mul, with_zeros, normal(3, 5)),
    case("cumsum", lambda x: p.cumsum(x, axis=1), x),
    case("cumprod", lambda x: p.cumprod(x, axis=1), x),
    case("cumprod_with_zeros", lambda x: p.cumprod(x, axis=1), with_zeros),
    case(
        "linear_recurrence",
        lambda a, b: p.linear_recurrence_p(a, b, axis=1, reverse=True),
        with_zeros,
        normal(3, 6),
    ),
    case("argsort", lambda x: p.gather(x, p.argsort(x, axis=0, descending=True, stable=True)), normal(5)),
    case(
        "argtopk",
        lambda x: p.gather(x, p.argtopk(x, axis=0, count=2, largest=False, ordered=True)),
        normal(5),
    ),
    case("softmax", lambda x: p.softmax(x, axis=1), x),
    case("log_softmax", lambda x: p.log_softmax(x, 2), x),
    case("moments", lambda x: p.moments(x, (0, 2)), x),
    case("standardize", lambda x, eps: p.standardize.many(x, eps, axes=(0, 2)), x, normal(3).exp()),
    case("binary_cross_entropy", p.binary_cross_entropy, normal(5).sigmoid(), normal(5, seed=1).sigmoid()),
]
