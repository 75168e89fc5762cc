import math
from functools import partial

import torch

from functrace import primitives as p
from functrace.ir import zeros
from tests.support.programs import case, normal

CASES = [
    case("matmul", p.matmul_p, normal(2, 3), normal(3, 4, seed=1)),
    case("matmul of stacks", p.matmul_p, normal(2, 2, 3), normal(2, 3, 4, seed=1)),
    case("add_matmul", p.add_matmul, normal(2, 4, seed=2), normal(2, 3), normal(3, 4, seed=1)),
    case(
        "add_matmul with factors",
        lambda *xs: p.add_matmul(*xs, beta=0.5, alpha=3.0),
        normal(2, 4, seed=2),
        normal(2, 3),
        normal(3, 4, seed=1),
    ),
    case("add_matmul of stacks", p.add_matmul, normal(3, 2, 4, seed=2), normal(3, 2, 3), normal(3, 3, 4)),
]
ENDS = torch.tensor([2, 2, 4])
CASES += [
    case("grouped_matmul", p.grouped_matmul, normal(5, 3), normal(3, 3, 2, seed=1), ENDS, devices=("cpu",)),
    case("grouped_outer", p.grouped_outer, normal(5, 3), normal(5, 2, seed=1), ENDS, devices=("cpu",)),
]

q, k, v = normal(2, 4, 3, 5), normal(2, 2, 4, 5, seed=1), normal(2, 2, 4, 5, seed=2)
CAUSAL = {"causal": True, "scale": 0.7}
PLAIN = {"causal": False, "scale": 0.7}


def hiding(q, k, v, visible):
    mask = p.where(visible, zeros(visible.type.with_dtype(q.dtype)), -math.inf)
    return p.attention(q, k, v, mask, **PLAIN)


def tangent(dq, q, k, v):
    return p.attention_tangent(dq, v, k, *p.attention.many(q, k, v, **CAUSAL), q, k, v, **CAUSAL)


cpu_case = partial(case, devices=("cpu",))  # a GPU's kernels are checked in tests/cuda/on_gpu_attention.py
CASES += [
    cpu_case("attention", lambda *qkv: p.attention(*qkv, **CAUSAL), q, k, v),
    cpu_case(
        "attention with a bias", lambda *xs: p.attention(*xs, **PLAIN), q, k, v, normal(2, 1, 3, 4, seed=3)
    ),
    cpu_case(
        "attention with a hidden row", hiding, q, k, v, torch.ones(1, 1, 3, 4, dtype=torch.bool).tril(-1)
    ),
    cpu_case(
        "attention with a bias and dropout",
        lambda *xs: p.attention(*xs, **PLAIN, kernel="math", kept=1.25),
        *(q, k, v, normal(1, 4, 3, 4, seed=3), normal(2, 4, 3, 4, seed=4) > -1),
    ),
    cpu_case("attention_tangent", tangent, normal(2, 4, 3, 5, seed=3), q, k, v),
]

SLIDING = p.Sliding((2, 1), (1, 0), (1, 2), groups=2)
x, w, y = normal(2, 4, 6, 5), normal(6, 2, 3, 2, seed=1), normal(2, 6, 3, 3, seed=2)
AVERAGE = p.PlaneKernel("avg_pool2d", ((3, 2), (2, 2), (1, 0), True, False, None))
BILINEAR = p.PlaneKernel("upsample_bilinear2d", ((7, 3), False), channels_last=True)
LARGEST = p.PlaneKernel("max_pool2d_with_indices", ((3, 3), (1, 2)))

CASES += [
    case("convolution", partial(p.convolution, size=(3, 3), sliding=SLIDING), x, w),
    case("convolution_input", partial(p.convolution_input, size=(6, 5), sliding=SLIDING), w, y),
    case("convolution_weight", partial(p.convolution_weight, size=(3, 2), sliding=SLIDING), x, y),
    case(
        "convolution with channels last",
        partial(p.convolution, size=(3, 3), sliding=SLIDING._replace(channels_last=True)),
        x,
        w,
    ),
    case("resample by averaging", partial(p.resample, kernel=AVERAGE, size=(4, 3)), x),
    case("resample bilinearly", partial(p.resample, kernel=BILINEAR, size=(7, 3)), x),
    case("max_pool", partial(p.max_pool.many, kernel=LARGEST, size=(4, 2)), x),
]
