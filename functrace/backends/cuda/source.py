"""A CUDA function with its launch. Its signature and its arguments come from `parameters`, and then `arguments`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import torch

from functrace.backends import cache
from functrace.backends.c.arguments import Argument, described
from functrace.backends.c.expression import memory_type, register_type
from functrace.backends.c.library import Library
from functrace.ir.sizes import value_of


class Parameter(NamedTuple):
    """A tensor's address, or the number that a 0-dim CPU tensor holds."""

    name: str
    operand: int  # among those of the launch
    dtype: torch.dtype
    kind: Literal["read", "written", "value"]
    alignment: int = 1
    part: Literal["real", "imag"] = "real"  # of a number

    def declaration(self, library: Library) -> str:
        if self.kind == "value":
            return f"{library.type(register_type(self.dtype))} {self.name}"
        return f"{'const ' * (self.kind == 'read')}{library.type(memory_type(self.dtype))} *__restrict__ {self.name}"


class CudaKernel(NamedTuple):
    """The name and the source do not depend on `blocks` or on the arguments' values, which may be symbolic."""

    name: str
    declarations: dict[str, str]
    function: str
    parameters: tuple[Parameter, ...]
    blocks: int
    threads: int
    lines: tuple[str, ...]  # the function's body
    arguments: tuple[Argument, ...]

    def evaluated(self) -> CudaKernel:
        """With the sizes of the call at hand."""
        return self._replace(
            blocks=value_of(self.blocks), arguments=tuple([x.evaluated() for x in self.arguments])
        )

    @property
    def launch_comment(self) -> str:
        return f"// {self.name}<<<{self.blocks}, {self.threads}>>>\n{described(self.arguments)}"


def cuda_kernel(
    kind: str,
    library: Library,
    parameters: Sequence[Parameter],
    lines: Sequence[str],
    blocks: int,
    threads: int,
    arguments: Iterable[Argument] = (),
) -> CudaKernel:
    arguments = tuple(arguments)
    declarations = [parameter.declaration(library) for parameter in parameters]
    declarations += (f"{library.type(register_type(dtype))} {name}" for name, _, dtype in arguments)
    rest = "\n".join([f"({', '.join(declarations)}) {{", *lines, "}"])
    name = f"{kind}_{cache.key_of(str(threads), *library.declarations.values(), rest)[:16]}"
    function = f'extern "C" __global__ void __launch_bounds__({threads}) {name}{rest}'
    return CudaKernel(
        name, library.declarations, function, tuple(parameters), blocks, threads, tuple(lines), arguments
    )


def joined_source(kernels: Iterable[CudaKernel]) -> str:
    """One translation unit, which needs no header."""
    distinct = {kernel.name: kernel for kernel in kernels}.values()
    declarations = {name: text for kernel in distinct for name, text in kernel.declarations.items()}
    return "\n".join([*declarations.values(), *(f"\n{kernel.function}" for kernel in distinct), ""])
