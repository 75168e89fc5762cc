"""Turning programs into callables."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

import torch

from functrace.ir import Program
from functrace.ir.evaluate import evaluate
from functrace.ir.strides import Strides

# (*operands) -> results that share memory with nothing else
Executable = Callable[..., list[torch.Tensor]]
NAMES = ("auto", "torch", "cpu")


def validated(name: str) -> str:
    if name not in NAMES:
        raise ValueError(f"Unknown backend {name!r}: choose among {', '.join(NAMES)}.")
    return name


def requested(name: str) -> str:
    """`name`, unless it is "auto" and FUNCTRACE_BACKEND says otherwise."""
    return validated(os.environ.get("FUNCTRACE_BACKEND") or name) if name == "auto" else name


def choose(program: Program, name: str) -> str:
    return "torch"


def compile_program(program: Program, strides: Sequence[Strides], backend: str) -> Executable:
    return lambda *operands: [
        x.detach().clone(memory_format=torch.contiguous_format) for x in evaluate(program, operands)
    ]


def release_memory() -> None:
    pass
