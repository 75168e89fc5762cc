"""Dropout's masks and uniform numbers as native steps, with the numbers that torch would draw.

torch makes them one at a time. draws.c runs the same generator with vectors, if it agrees with the installed torch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.backends.cpu import toolchain
from functrace.backends.cpu.native import Steps, load_kernels
from functrace.backends.cpu.routines import Routine, from_template
from functrace.ir import CPU, Equation
from functrace.ir.strides import Strides, is_dense

_BERNOULLI, _UNIFORM = range(2)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FLOATS = (torch.float32, torch.float64)
_MASKS = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, *_FLOATS)


def _routine(
    dtype: torch.dtype, count: int, repeats: bool, generator: torch.Generator | None, method: str, *given: Any
) -> Routine | None:
    """For a call such as `result.bernoulli_(0.9, generator=generator)`, on a dense result."""
    addresses = torch_internals.twister_addresses(generator or torch.default_generator)
    if addresses is None or not all(type(x) in (int, float) for x in given):
        return None
    if method == "bernoulli_" and dtype in _MASKS and 0 <= (chance := given[0] if given else 0.5) <= 1:
        with torch_internals.untraced():
            one = int(torch.ones((), dtype=dtype, device=CPU).view(_INTEGERS[dtype.itemsize]))
        kind, element, settings = _BERNOULLI, torch.float32, (math.ceil(chance * 2**53), one)
    elif method == "uniform_" and dtype in _FLOATS and given in ((), (0,), (0, 1)):
        kind, element, settings = _UNIFORM, dtype, (0, 0)
    else:
        return None
    kernel = from_template("draws.c", element, KIND=kind, ITEM=dtype.itemsize, REPEATS=int(repeats))
    return Routine(kernel._replace(trips=1, max_threads=1), (count, *settings, *addresses))


@functools.cache
def _agrees_with_torch(dtype: torch.dtype, repeats: bool, method: str) -> bool:
    """In the numbers and in the state afterwards, from the middle of one block of words and across others."""
    ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
    for generator in (ours, theirs):
        torch.rand(3, generator=generator, device=CPU)
    # A build of torch may take another way for long draws.
    found, wanted = (torch.empty(40_001, dtype=dtype, device=CPU) for _ in range(2))
    given = (0.7,) if method == "bernoulli_" else ()
    routine, state = _routine(dtype, len(found), repeats, ours, method, *given), ours.get_state()
    assert routine is not None
    steps = Steps(toolchain.current(), load_kernels(toolchain.current(), [routine.kernel]))
    steps.launch(routine.kernel, [*[state.data_ptr()] * repeats, found.data_ptr(), *routine.settings])
    steps.callable(0)()
    getattr(wanted, method)(*given, generator=theirs)
    return torch.equal(found, wanted) and (repeats or torch.equal(ours.get_state(), theirs.get_state()))


def routines(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    params, type = equation.params, equation.outputs[0].type
    repeats = equation.primitive.repeats_draw
    if params["sampler"] is not p.fill or not is_dense(type.shape, params["strides"]):
        return []
    if repeats and strides[0] != (1,):
        return []
    routine = _routine(type.dtype, type.numel, repeats, *params["arguments"])
    with torch_internals.untraced():
        return (
            [routine] if routine and _agrees_with_torch(type.dtype, repeats, params["arguments"][1]) else []
        )
