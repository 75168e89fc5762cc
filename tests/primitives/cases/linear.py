from functrace import primitives as p
from tests.support.programs import case, normal

CASES = [
    case("matmul", p.matmul_p, normal(2, 3), normal(3, 4, seed=1)),
    case("matmul of stacks", p.matmul_p, normal(2, 2, 3), normal(2, 3, 4, seed=1)),
    case("add_matmul", p.add_matmul, normal(2, 4, seed=2), normal(2, 3), normal(3, 4, seed=1)),
    case("add_matmul of stacks", p.add_matmul, normal(3, 2, 4, seed=2), normal(3, 2, 3), normal(3, 3, 4)),
]
