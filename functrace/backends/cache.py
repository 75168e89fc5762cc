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
import time
import uuid
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

_MAX_BYTES = 512 << 20
_PROBE_BYTES = 1 << 16  # a disk with less room than this is full
_DIGEST_SIZE = hashlib.sha256().digest_size
_WORKSPACE = "functrace-build-"
_ABANDONED_SECONDS = 24 * 3600
# For each folder, the bytes that this process may add before it trims again.
_room: dict[Path, int] = {}


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40]


def _configured() -> str:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "functrace")
    return os.environ.get("FUNCTRACE_CACHE_DIR") or default


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):  # Windows has access lists, which `stat` does not report
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _why_unusable(folder: Path) -> str | None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(folder.stat()):
            return "other users can write to it, and its files are run as code"
        if hasattr(os, "statvfs") and os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):
            return "its file system does not allow running code"
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(_PROBE_BYTES))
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


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    """A new folder inside the cache, in which to build entries."""
    with tempfile.TemporaryDirectory(prefix=_WORKSPACE, dir=folder(), ignore_cleanup_errors=True) as path:
        yield Path(path)


def find(key: str) -> Path | None:
    """The entry for `key`, if it is there, whole and private. Each file ends with the digest of the rest."""
    try:
        path = _path(key)
        if not _is_private(path.stat()):
            return None
        data = path.read_bytes()
    except OSError:
        return None
    return path if hashlib.sha256(data[:-_DIGEST_SIZE]).digest() == data[-_DIGEST_SIZE:] else None


def add(file: Path, keys: Iterable[str]) -> None:
    """Make `file`, which lies in a workspace, the entry for each of `keys`, atomically."""
    data = file.read_bytes()
    _make_room(folder(), len(data))
    with file.open("ab") as stream:
        stream.write(hashlib.sha256(data).digest())
    file.chmod(0o700)
    for key in keys:
        staged = file.with_name(uuid.uuid4().hex)
        try:
            os.link(file, staged)
        except OSError:
            shutil.copy(file, staged)
        try:
            os.replace(staged, _path(key))
        except PermissionError:  # Windows cannot replace an entry that another process has open
            if find(key) is None:
                raise


def _make_room(folder: Path, size: int) -> None:
    """Listing the folder is slow, so each time that it is done, room is made for many more entries."""
    if _room.get(folder, 0) < size:
        _room[folder] = max(size, _MAX_BYTES // 16)
        _trim(folder, _MAX_BYTES - _room[folder])
    _room[folder] -= size


def _trim(folder: Path, limit: int) -> None:
    """Delete the oldest entries until the rest fit, and the workspaces that killed processes have left."""
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            status = path.stat()
            if path.suffix == ".kernel":
                entries.append((status.st_mtime_ns, status.st_size / status.st_nlink, path))
            elif path.name.startswith(_WORKSPACE) and status.st_mtime < time.time() - _ABANDONED_SECONDS:
                shutil.rmtree(path)
    excess = sum(size for _, size, _ in entries) - limit
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        with contextlib.suppress(FileNotFoundError, PermissionError):  # on Windows, it may be open
            path.unlink()
        excess -= size
