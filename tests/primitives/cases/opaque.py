import torch

import functrace as ft
from functrace.ir import inline
from tests.support.programs import case, normal


def traced(name, f, *inputs):
    return case(name, lambda *atoms: inline(ft.make_ir(f)(*[x.type for x in atoms]), atoms), *inputs)


CASES = [
    traced("opaque complex", lambda z: z[None].renorm(2, 0, 1), normal(4, dtype=torch.complex128)),
    traced("opaque of two operands", lambda x, y: torch.dist(x, y, 3), normal(3, 2), normal(3, 2, seed=1)),
    traced("opaque with several results", torch.linalg.lu, normal(3, 2)),
    traced("opaque in place", lambda x: x.clone().i0_(), normal(3)),
]
