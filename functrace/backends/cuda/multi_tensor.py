"""One CUDA function for several launches, or for a launch that writes into its inputs.

Each launch gets a range of the blocks, and runs the code that it would have alone, so the bits are the same.
Every address is a parameter, so there is no table to upload, and a graph can capture the launch. The function
looks at the alignment of each tensor itself: nothing is left to compile once a call has begun to write.
Addresses take up the room for parameters, so several launches have their concrete sizes in the source.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from functrace.backends.c.arguments import Argument, ceil_div, is_symbolic
from functrace.backends.c.expression import register_type
from functrace.backends.cuda.codegen import Stages, generate
from functrace.backends.cuda.layout import Properties
from functrace.backends.cuda.library import CudaExpressions, CudaLibrary
from functrace.backends.cuda.source import CudaKernel, Parameter, cuda_kernel
from functrace.compiler.kernel import Constant, Kernel, Load
from functrace.compiler.kernel_builder import Launch
from functrace.ir import CPU, Var

# A function's parameters take at most 4 KiB. The rest of that is for partial results and the flag.
MAX_BUFFERS = 4096 // 8 - 8
# Each launch's partial results start at a multiple of this many elements, so that they are aligned.
_PARTIALS_ALIGNMENT = 16


class _Operand(NamedTuple):
    """An operand of the whole launch, from this element on."""

    operand: int
    offset: int = 0


class _Numbers:
    """The text for the launches' numbers. Those that are not in the source are the function's `arguments`."""

    def __init__(self, library: CudaLibrary, in_source: bool) -> None:
        self._c, self._in_source = CudaExpressions(library), in_source
        self.library = library
        self.arguments: dict[object, Argument] = {}

    def text(self, value: int | float, dtype: torch.dtype, role: object) -> str:
        if self._in_source and not is_symbolic(value):
            return self._c.constant(Constant(dtype, (), repr(value)))
        key = (id(value), dtype) if self._in_source else role
        return self.arguments.setdefault(key, Argument(f"n{len(self.arguments)}", value, dtype)).name

    def address(self, operand: _Operand) -> str:
        number, offset = operand
        is_start = not is_symbolic(offset) and not offset
        return f"p{number}" if is_start else f"p{number} + {self.text(offset, torch.int64, operand)}"


class _Code(NamedTuple):
    """One stage of a launch, and the operands of each launch that has the same, with the same sizes."""

    aligned: CudaKernel
    unaligned: CudaKernel
    calls: list[list[_Operand]]

    @property
    def shared_memory(self) -> list[str]:
        return [line for line in self.aligned.lines if "__shared__" in line]


def _in_place(launch: Launch) -> tuple[Kernel, list[Var]]:
    """The kernel with one buffer for an input and the result that replaces it, and the value for each buffer."""
    kernel, values = launch.kernel, launch.reads + launch.writes
    successors = {source: var for var, source in launch.reuses}
    kept = [var for var in values if var not in successors]
    numbers = [kept.index(successors.get(var, var)) for var in values]
    body = (
        dataclasses.replace(x, buffer=numbers[x.buffer]) if isinstance(x, Load) else x for x in kernel.body
    )
    stores = (store._replace(buffer=numbers[store.buffer]) for store in kernel.stores)
    dtypes = tuple(var.dtype for var in kept)
    return dataclasses.replace(kernel, buffers=dtypes, body=tuple(body), stores=tuple(stores)), kept


def _body(kernel: CudaKernel, numbers: _Numbers) -> Iterator[str]:
    for name, value, dtype in kernel.arguments:
        text = numbers.text(value, dtype, (kernel.name, name))
        yield f"      const {numbers.library.type(register_type(dtype))} {name} = {text};"
    yield from (
        "    " + line.replace("blockIdx.x", "block") for line in kernel.lines if "__shared__" not in line
    )


def _blocks_of(code: _Code, first: int, threads: int, numbers: _Numbers) -> Iterator[str]:
    """The lines for the blocks from `first` on, which choose their launch's operands and then run it."""
    kernel, calls = code.aligned, [list(map(numbers.address, call)) for call in code.calls]
    start, each, end = (
        numbers.text(count, torch.int32, (kernel.name, role))
        for role, count in enumerate((first, kernel.blocks, first + kernel.blocks * len(calls)))
    )
    yield f"  if (blockIdx.x < {end}) {{"
    if kernel.threads < threads:
        yield f"    if (threadIdx.x >= {kernel.threads}) return;"
    yield f"    const unsigned block = (blockIdx.x - {start}){f' % {each}' * (len(calls) > 1)};"
    for parameter, argument in zip(kernel.parameters, calls[0], strict=True):
        yield f"    {parameter.declaration(numbers.library)} = {argument};"
    if len(calls) > 1:
        yield f"    switch ((blockIdx.x - {start}) / {each}) {{"
        for number, arguments in enumerate(calls[1:], 1):
            rows = zip(kernel.parameters, arguments, calls[0], strict=True)
            changes = (f"{x.name} = {own}; " for x, own, usual in rows if own != usual)
            yield f"      case {number}: {''.join(changes)}break;"
        yield "    }"
    if code.unaligned.name == kernel.name:
        yield "    {"
    else:
        rests = (
            f"(unsigned long long){x.name} % {x.alignment}" for x in kernel.parameters if x.alignment > 1
        )
        yield f"    if ({' | '.join(rests)}) {{"
        yield from _body(code.unaligned, numbers)
        yield "    } else {"
    yield from _body(kernel, numbers)
    yield "    }"
    yield "    return;"
    yield "  }"


def _function(codes: Sequence[_Code], flag: int | None, architecture: int) -> CudaKernel:
    library = CudaLibrary(architecture)
    parameters: dict[int, Parameter] = {}
    for code in codes:
        library.declarations.update(code.aligned.declarations | code.unaligned.declarations)
        for arguments in code.calls:
            for each, (operand, _) in zip(code.aligned.parameters, arguments, strict=True):
                parameters[operand] = Parameter(f"p{operand}", operand, each.dtype, each.kind)
    lines = list({line: None for code in codes for line in code.shared_memory})
    if flag is not None:
        parameters[flag] = Parameter("failed", flag, torch.int32, "read")
        lines.append("  if (*failed) return;")
    blocks, threads = 0, max(code.aligned.threads for code in codes)
    is_several = sum(len(code.calls) for code in codes) > 1
    numbers = _Numbers(library, in_source=is_several)
    for code in codes:
        lines += _blocks_of(code, blocks, threads, numbers)
        blocks += code.aligned.blocks * len(code.calls)
    kind = "multi_tensor" if is_several else "in_place"
    return cuda_kernel(
        kind, library, list(parameters.values()), lines, blocks, threads, numbers.arguments.values()
    )


def multi_tensor_stages(launch: Launch, device: Properties) -> Stages:
    """The operands are as for any launch, with one buffer of partial results for each dtype. The flag is last."""
    operands = {var: number for number, var in enumerate(launch.reads + launch.writes)}
    partials: dict[torch.dtype, int] = {}
    # Stages that wait at barriers can only share a function if their blocks are of one size.
    functions: dict[tuple[bool, int], dict[object, _Code]] = {}
    for part in launch.parts or [launch]:
        kernel, values = _in_place(part)
        by_value = frozenset(buffer for buffer, var in enumerate(values) if var.device == CPU)
        aligned = generate(kernel, device, by_value)
        assert aligned.unaligned
        arguments = [_Operand(operands[var]) for var in values]
        for count, dtype in aligned.partials:
            start = partials.setdefault(dtype, 0)
            arguments.append(_Operand(len(operands) + list(partials).index(dtype), start))
            partials[dtype] += ceil_div(count, _PARTIALS_ALIGNMENT) * _PARTIALS_ALIGNMENT
        if part.checks:  # it is then the only part. These are the flag, the record and the site.
            arguments += (_Operand(len(operands) + len(partials) + i) for i in range(3))
        for stage, (usual, fallback) in enumerate(zip(aligned.kernels, aligned.unaligned(), strict=True)):
            code = _Code(usual, fallback, [])
            codes = functions.setdefault((stage > 0, usual.threads if code.shared_memory else 0), {})
            codes.setdefault((usual.name, usual.blocks, usual.arguments), code).calls.append(
                [arguments[x.operand] for x in usual.parameters]
            )
    flag = len(operands) + len(partials) if launch.is_guarded else None
    kernels = (
        _function(list(functions[key].values()), flag, device.architecture) for key in sorted(functions)
    )
    return Stages(tuple(kernels), tuple((count, dtype) for dtype, count in partials.items()))
