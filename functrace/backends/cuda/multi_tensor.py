"""One CUDA function for several launches, or for a launch that writes into its inputs.

Each launch gets a range of the blocks, and runs the code that it would have alone, so the bits are the same.
Every address is a parameter, so there is no table to upload, and a graph can capture the launch. The function
looks at the alignment of each tensor itself: nothing is left to compile once a call has begun to write.
Addresses take up the room for parameters, so several launches have their concrete sizes in the source.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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
    part: str = "real"  # of a number

    @property
    def name(self) -> str:
        return f"p{self.operand}" + "_imag" * (self.part == "imag")


class _Numbers:
    """The text for the launches' numbers. Those that are not in the source are the function's `arguments`."""

    def __init__(self, library: CudaLibrary, in_source: bool) -> None:
        self._c, self._in_source = CudaExpressions(library), in_source
        self.library = library
        self.arguments: dict[object, Argument] = {}

    def text(self, value: Any, dtype: torch.dtype, role: object) -> str:
        if self._in_source and not is_symbolic(value):
            return self._c.constant(Constant(dtype, (), repr(value)))
        key = (id(value), dtype) if self._in_source else role
        return self.arguments.setdefault(key, Argument(f"n{len(self.arguments)}", value, dtype)).name

    def address(self, operand: _Operand) -> str:
        name, offset = operand.name, operand.offset
        is_start = not is_symbolic(offset) and not offset
        return name if is_start else f"{name} + {self.text(offset, torch.int64, operand)}"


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
    dtypes = tuple(kernel.buffers[values.index(var)] for var in kept)
    return dataclasses.replace(kernel, buffers=dtypes, body=tuple(body), stores=tuple(stores)), kept


def _body(kernel: CudaKernel, variant: str) -> Iterator[str]:
    yield from (f"      const auto {x.name} = {variant}_{x.name};" for x in kernel.arguments)
    yield from (
        "    " + line.replace("blockIdx.x", "block") for line in kernel.lines if "__shared__" not in line
    )


def _choice(codes: Sequence[_Code], first: int, numbers: _Numbers) -> Iterator[str]:
    """The lines by which a block finds its launch, and defines that one's operands and sizes."""
    kernel, library = codes[0].aligned, numbers.library
    declarations = {x.name: x.declaration(library) for x in kernel.parameters} | {"block": "unsigned block"}
    cases: list[dict[str, str]] = []
    tests = []
    for code in codes:
        blocks, count = code.aligned.blocks, len(code.calls)
        start, each, end = (
            numbers.text(number, torch.int32, (kernel.name, role))
            for role, number in enumerate((first, blocks, first + blocks * count))
        )
        sizes = {"block": f"(blockIdx.x - {start})" + f" % {each}" * (count > 1)}
        # The two variants number their strides separately.
        for variant, own in (("aligned", code.aligned), ("unaligned", code.unaligned)):
            for name, value, dtype in own.arguments:
                declarations[f"{variant}_{name}"] = f"{library.type(register_type(dtype))} {variant}_{name}"
                sizes[f"{variant}_{name}"] = numbers.text(value, dtype, (own.name, name))
        tests.append((end, f"{len(cases)}" + f" + (blockIdx.x - {start}) / {each}" * (count > 1)))
        for call in code.calls:
            cases.append(dict(zip(declarations, map(numbers.address, call), strict=False)) | sizes)
        first += blocks * count
    yield from (f"    {declarations[name]} = {text};" for name, text in cases[0].items())
    if len(cases) > 1:
        # A switch stays a tree of branches. With ifs, each thread might select among all the addresses.
        earlier = "".join(f"blockIdx.x < {end} ? {case} : " for end, case in tests[:-1])
        yield f"    switch ({earlier}{tests[-1][1]}) {{"
        for number, case in enumerate(cases[1:], 1):
            changes = (f"{name} = {text}; " for name, text in case.items() if text != cases[0][name])
            yield f"      case {number}: {''.join(changes)}break;"
        yield "    }"


def _blocks_of(
    codes: Sequence[_Code], first: int, end: int, threads: int, numbers: _Numbers
) -> Iterator[str]:
    """The lines for the blocks from `first` to `end`, whose launches differ only in their operands and sizes."""
    kernel, unaligned, _ = codes[0]
    yield f"  if (blockIdx.x < {numbers.text(end, torch.int32, (kernel.name, 'end'))}) {{"
    if kernel.threads < threads:
        yield f"    if (threadIdx.x >= {kernel.threads}) return;"
    yield from _choice(codes, first, numbers)
    if unaligned.name == kernel.name:
        yield "    {"
    else:
        rests = (
            f"(unsigned long long){x.name} % {x.alignment}" for x in kernel.parameters if x.alignment > 1
        )
        yield f"    if ({' | '.join(rests)}) {{"
        yield from _body(unaligned, "unaligned")
        yield "    } else {"
    yield from _body(kernel, "aligned")
    yield "    }"
    yield "    return;"
    yield "  }"


def _function(codes: Sequence[_Code], flag: int | None, architecture: int) -> CudaKernel:
    library = CudaLibrary(architecture)
    parameters: dict[str, Parameter] = {}
    for code in codes:
        library.declarations.update(code.aligned.declarations | code.unaligned.declarations)
        for arguments in code.calls:
            for each, x in zip(code.aligned.parameters, arguments, strict=True):
                parameters[x.name] = Parameter(x.name, x.operand, each.dtype, each.kind, part=each.part)
    lines = list({line: None for code in codes for line in code.shared_memory})
    if flag is not None:
        parameters["failed"] = Parameter("failed", flag, torch.int32, "read")
        lines.append("  if (*failed) return;")
    blocks, threads = 0, max(code.aligned.threads for code in codes)
    is_several = sum(len(code.calls) for code in codes) > 1
    numbers = _Numbers(library, in_source=is_several)
    by_text: dict[tuple[str, str], list[_Code]] = {}
    for code in codes:
        by_text.setdefault((code.aligned.name, code.unaligned.name), []).append(code)
    for alike in by_text.values():
        first, blocks = blocks, blocks + sum(code.aligned.blocks * len(code.calls) for code in alike)
        lines += _blocks_of(alike, first, blocks, threads, numbers)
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
                [arguments[x.operand]._replace(part=x.part) for x in usual.parameters]
            )
    flag = len(operands) + len(partials) if launch.is_guarded else None
    kernels = (
        _function(list(functions[key].values()), flag, device.architecture) for key in sorted(functions)
    )
    return Stages(tuple(kernels), tuple((count, dtype) for dtype, count in partials.items()))
