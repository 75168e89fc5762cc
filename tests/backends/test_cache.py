"""The disk cache under faults, and with many writers. test_toolchain.py has the compiler's own faults."""

import errno
import gc
import multiprocessing
import os
import pathlib
import shutil
import sys
import tempfile
import types

import pytest
import torch

import functrace as ft
from functrace.backends import cache
from functrace.backends.cpu import host, toolchain
from tests.support.eager import assert_same

X = torch.linspace(-1, 1, 50)


def run():
    ft.clear_caches()
    assert_same(ft.jit(lambda x: x * x - x, backend="cpu")(X), X * X - X)
    ft.clear_caches()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    toolchain.current()  # so that the runtime is not built again
    path = tmp_path / "a cache's $name"
    monkeypatch.setenv("FUNCTRACE_CACHE_DIR", str(path))
    return path


def add(key, size):
    with cache.workspace() as workspace:
        (workspace / "built").write_bytes(bytes(size))
        cache.add(workspace / "built", [key])


def test_the_key_has_the_source_the_compiler_the_flags_and_the_instruction_set(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain.Toolchain, "_runtime", lambda _: None)
    compiler = tmp_path / "cc"
    key = lambda source="a", flags=(): toolchain.Toolchain([str(compiler), *flags]).key(source)
    compiler.write_text("1")
    keys = [key(), key("b"), key(flags=["-O0"])]
    assert key() == keys[0]
    compiler.write_text("22")
    keys.append(key())
    monkeypatch.setattr(host, "simd", lambda: host.Simd(16, (), ("-msse4.2",)))
    assert len({*keys, key()}) == 5


def flip_a_bit(data):
    return data[:4500] + bytes([data[4500] ^ 1]) + data[4501:]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:5000], flip_a_bit, None])
def test_an_entry_that_is_damaged_or_open_to_others_is_never_loaded(damage, folder):
    add("key", 9000)
    entry = cache.find("key")
    assert entry.stat().st_mode & 0o777 == 0o700
    if damage:
        entry.write_bytes(damage(entry.read_bytes()))
    else:
        entry.chmod(0o766)
    assert cache.find("key") is None
    add("key", 9000)
    assert cache.find("key") == entry


def test_another_kernel_in_an_entry_s_place_and_a_cache_deleted_while_in_use(folder):
    ft.clear_caches()
    ft.jit(lambda x: x * x + x, backend="cpu")(X)
    (other,) = folder.iterdir()
    run()
    gc.collect()
    (own,) = set(folder.iterdir()) - {other}
    other.replace(own)
    run()
    shutil.rmtree(folder)
    run()


def test_it_is_bounded_within_one_process_and_drops_abandoned_builds(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 100_000)
    abandoned = cache.folder() / "functrace-build-1"
    abandoned.mkdir()
    os.utime(abandoned, (0, 0))
    for number in range(100):
        add(str(number), 3000 - 32)
        os.utime(cache.find(str(number)), (number, number))
        assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 101_000
    assert cache.find("99") and cache.find("80") and not cache.find("0") and not abandoned.exists()


def failing(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


def test_an_entry_that_another_process_has_open_stays(folder, monkeypatch):
    """Windows can neither replace nor delete one."""
    add("key", 9000)
    monkeypatch.setattr(cache, "_MAX_BYTES", 1000)
    monkeypatch.setattr(cache, "_room", {})
    monkeypatch.setattr(os, "replace", failing(errno.EACCES))
    monkeypatch.setattr(pathlib.Path, "unlink", failing(errno.EACCES))
    add("key", 9000)
    assert cache.find("key")
    with pytest.raises(PermissionError):
        add("other", 9000)


# Permissions do not stop root, and only root can mount, so the file system's answers are mocked.
UNUSABLE = {
    "Read-only": lambda patch: patch.setattr(tempfile, "TemporaryFile", failing(errno.EROFS)),
    "No space": lambda patch: patch.setattr(tempfile, "TemporaryFile", failing(errno.ENOSPC)),
    "running code": lambda patch: patch.setattr(
        os, "statvfs", lambda _: types.SimpleNamespace(f_flag=os.ST_NOEXEC)
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs ST_NOEXEC")
@pytest.mark.parametrize("reason", UNUSABLE)
def test_an_unusable_folder_is_replaced_by_a_temporary_one(reason, folder, monkeypatch):
    UNUSABLE[reason](monkeypatch)
    with pytest.warns(RuntimeWarning, match=reason):
        run()
    assert not os.listdir(folder)


def test_a_disk_that_fills_up_later_gives_a_result_or_a_clear_error(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pathlib.Path, "write_text", failing(errno.ENOSPC))
        with pytest.raises(ft.errors.BackendError, match=r"No space.*FUNCTRACE_CACHE_DIR"):
            run()
    monkeypatch.setattr(os, "replace", failing(errno.ENOSPC))
    run()
    assert not os.listdir(folder)


@pytest.mark.parametrize("body", ["exit 0", 'while [ "$1" != -o ]; do shift; done; echo text > "$2"'])
def test_a_compiler_that_succeeds_without_making_a_library(body, folder, tmp_path, monkeypatch):
    script = tmp_path / "cc"
    script.write_text(f"#!/bin/sh\n{body}\n")
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))
    with pytest.raises(ft.errors.BackendError, match="Compiling with"):
        run()
    assert not os.listdir(folder)


@pytest.mark.filterwarnings("ignore:This .* multi-threaded")
def test_eight_processes_fill_it_at_once(folder):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(8)
    workers = [context.Process(target=lambda: (barrier.wait(), run(), run())) for _ in range(8)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
        worker.kill()
    assert [worker.exitcode for worker in workers] == [0] * 8
    (entry,) = folder.iterdir()
    assert cache.find(entry.stem)
