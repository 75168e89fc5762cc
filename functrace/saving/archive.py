"""The container: a zip file with `program.json`, and the bytes of each tensor as `tensors/NUMBER`.

Members are not compressed, so none can be larger than the file, and each has zip's checksum.
"""

from __future__ import annotations

import json
import math
import zipfile
from collections.abc import Sequence
from typing import IO, Any

import torch

from functrace.errors import FormatError
from functrace.ir import CPU, Shape

FORMAT = "functrace program"
# Raise it for a change that would make an earlier release misread a file. A name that it lacks needs no new version.
VERSION = 1
_DOCUMENT = "program.json"
_CHUNK = 1 << 22


def _as_bytes(tensor: torch.Tensor) -> memoryview:
    """Of a contiguous tensor on the CPU."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def write(file: Any, document: dict[str, Any], tensors: Sequence[torch.Tensor]) -> None:
    text = json.dumps(
        {"format": FORMAT, "version": VERSION, **document}, separators=(",", ":"), allow_nan=False
    )
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(
            zipfile.ZipInfo(_DOCUMENT), text
        )  # which has no date, so equal programs give equal files
        for number, tensor in enumerate(tensors):
            plain = tensor.detach().resolve_conj().resolve_neg().to(CPU).contiguous()
            with archive.open(zipfile.ZipInfo(f"tensors/{number}"), "w", force_zip64=True) as member:
                member.write(_as_bytes(plain))


class Archive:
    def __init__(self, file: IO[bytes]) -> None:
        self._zip = zipfile.ZipFile(file)
        members = self._zip.infolist()
        is_plain = all(member.compress_type == zipfile.ZIP_STORED for member in members)
        if not is_plain or sum(member.file_size for member in members) > file.seek(0, 2):
            raise ValueError("its members are compressed, or larger than the file")
        self.document = json.loads(self._zip.read(_DOCUMENT))
        version = self.document["version"]
        if self.document["format"] != FORMAT or type(version) is not int or version < 1:
            raise ValueError("it has another format")
        if version > VERSION:
            raise FormatError(
                f"The file has version {version} of the format, and this release of functrace reads up to "
                f"version {VERSION}. Upgrade functrace."
            )

    def tensor(self, number: int, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        info = self._zip.getinfo(f"tensors/{number}")
        if info.file_size != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"tensor {number} has the wrong number of bytes")
        tensor = torch.empty(shape, dtype=dtype, device=CPU)
        memory = _as_bytes(tensor)
        with self._zip.open(info) as member:
            for start in range(0, info.file_size, _CHUNK):
                memory[start : start + _CHUNK] = member.read(_CHUNK)
        return tensor
