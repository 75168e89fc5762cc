"""Other dtypes, layouts and odd sizes beside eager, just above 100,000 elements and far above."""

import functools
import itertools

import torch
import torch.nn.functional as F

import functrace as ft
from benchmarks.timing import interleaved, machine, print_table

INPUTS = {
    "float32": lambda x: x,
    "float64": lambda x: x.double(),
    "bfloat16": lambda x: x.bfloat16(),
    "float16": lambda x: x.half(),
    "int32": lambda x: (x * 99).int(),
    "int64": lambda x: (x * 99).long(),
    "transposed": lambda x: x.transpose(2, 3).contiguous().transpose(2, 3),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
}
FLOAT_FUNCTIONS = {
    "map": lambda x, y: F.silu(x) * y + torch.tanh(y),
    "rows": lambda x, y: (x * y).softmax(-1),
    "channels": lambda x, y: ((x - y) ** 2).mean((0, 2, 3)),
}
INTEGER_FUNCTIONS = {
    "map": lambda x, y: torch.maximum(x * 3, y) ^ (x >> 2),
    "rows": lambda x, y: x - (x * y).amax(-1, keepdim=True),
    "channels": lambda x, y: (x * y).sum((0, 2, 3)),
}
SHAPES = ((3, 19, 37, 51), (16, 35, 61, 127))


def speedup(function, x, y):
    compiled = ft.jit(function)
    torch.testing.assert_close(
        compiled(x, y), function(x, y), **({"rtol": 0.02, "atol": 0.02} if x.itemsize == 2 else {})
    )
    seconds = interleaved({f: functools.partial(f, x, y) for f in (compiled, function)}, rounds=3)
    return f"{seconds[function] / seconds[compiled]:.1f}x"


def main():
    rows = []
    for name, convert in INPUTS.items():
        functions = INTEGER_FUNCTIONS if "int" in name else FLOAT_FUNCTIONS
        cases = itertools.product(SHAPES, functions.values())
        rows.append(
            [
                name,
                *(speedup(f, convert(torch.randn(shape)), convert(torch.randn(shape))) for shape, f in cases),
            ]
        )
    print(f"{machine()}. Eager's time over jit's.\n")
    sizes = (f"{torch.Size(shape).numel() / 1e6:.1f}M" for shape in SHAPES)
    print_table(
        ["input", *(f"{kind} {size}" for size, kind in itertools.product(sizes, FLOAT_FUNCTIONS))], rows
    )


if __name__ == "__main__":
    main()
