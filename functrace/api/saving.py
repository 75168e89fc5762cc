"""Programs in files."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import nullcontext
from typing import IO, Any

from functrace import torch_internals
from functrace.errors import BackendError, FormatError
from functrace.ir import Program
from functrace.ir.builder import collector_paused
from functrace.saving import archive
from functrace.saving.reading import Definitions, program_from
from functrace.saving.writing import document_of
from functrace.staging.tracebacks import user_facing

File = str | os.PathLike[str] | IO[bytes]


@user_facing
def save(program: Program, path: File) -> None:
    """Write a program from `make_ir` to a path or a binary file, with the values that its captured tensors have now.

    The file holds no pickle and no code, and every later release reads it. A program that has read a tensor's value,
    or that calls back into Python, is refused before anything is written.
    """
    with torch_internals.untraced(), collector_paused():
        archive.write(path, *document_of(program))


@user_facing
def load(path: File, *, definitions: Iterable[Any] = ()) -> Program:
    """The program that `save` wrote. It can be called and transformed, and loading it runs nothing from the file.

    `definitions` supplies what a file can only name: each `extend.Primitive`, and each operator from `torch.ops` that
    is not ATen's. It may also have the classes of the results, which otherwise get stand-ins with the same fields.
    """
    given = Definitions(definitions)
    with open(path, "rb") if isinstance(path, str | os.PathLike) else nullcontext(path) as file:
        try:
            with torch_internals.untraced(), collector_paused():
                return program_from(archive.Archive(file), given)
        except (FormatError, BackendError, MemoryError):
            raise
        except Exception as error:
            detail = f"{type(error).__name__}: {error}"
            raise FormatError(f"The file is damaged, or is not a saved program ({detail}).") from error
