"""The disk cache of compiled kernels. It is disposable: an entry that does not check out is built again."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import stat
import tempfile
import uuid
import warnings
from collections.abc import Iterable
from pathlib import Path

_MAX_BYTES = 512 << 20
_DIGEST_SIZE = hashlib.sha256().digest_size


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40]


def _configured() -> str:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "functrace")
    return os.environ.get("FUNCTRACE_CACHE_DIR") or default


def _why_unusable(folder: Path) -> str | None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            return "other users can write to it, and its files are run as code"
        if os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):
            return "its file system does not allow running code"
        with tempfile.TemporaryFile(dir=folder):
            return None
    except OSError as error:
        return str(error)


@functools.cache
def _usable(configured: str) -> Path:
    folder = Path(configured).absolute()
    reason = _why_unusable(folder)
    if reason is None:
        return folder
    message = f"functrace cannot keep kernels in {folder} ({reason}), so each process compiles its own."
    warnings.warn(f"{message} Set FUNCTRACE_CACHE_DIR to a folder of your own.", RuntimeWarning, stacklevel=2)
    temporary, owner = tempfile.mkdtemp(prefix="functrace-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(temporary, ignore_errors=True) if os.getpid() == owner else None)
    return Path(temporary)


def folder() -> Path:
    path = _usable(_configured())
    path.mkdir(mode=0o700, parents=True, exist_ok=True)  # it may have been deleted since
    return path


def _path(key: str) -> Path:
    return folder() / f"{key}.kernel"


def find(key: str) -> Path | None:
    """The entry for `key`, if it is there and whole. Each file ends with the digest of the rest of it."""
    path = _path(key)
    try:
        data = path.read_bytes()
    except OSError:
        return None
    return path if hashlib.sha256(data[:-_DIGEST_SIZE]).digest() == data[-_DIGEST_SIZE:] else None


def add(file: Path, keys: Iterable[str]) -> None:
    """Make `file`, which lies inside the cache folder, the entry for each of `keys`, atomically."""
    digest = hashlib.sha256(file.read_bytes()).digest()
    with file.open("ab") as stream:
        stream.write(digest)
    for key in keys:
        staged = file.with_name(uuid.uuid4().hex)
        try:
            os.link(file, staged)
        except OSError:
            shutil.copyfile(file, staged)
        os.replace(staged, _path(key))


@functools.cache
def trim(folder: Path) -> None:
    """Delete the oldest entries until the rest fit. Once in a process is enough."""
    entries = []
    for path in folder.glob("*.kernel"):
        with contextlib.suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_size / status.st_nlink, path))
    excess = sum(size for _, size, _ in entries) - _MAX_BYTES
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= size
