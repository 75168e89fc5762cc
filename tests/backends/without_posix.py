"""Uses functrace in a process that lacks what Windows lacks. test_portability.py runs it."""

import ctypes
import importlib.util
import mmap
import os
import pkgutil
import signal
import sys
import warnings

import pytest
import torch

POSIX_ONLY = {
    os: """chown fchown fdatasync fork forkpty fstatvfs getegid geteuid getgid getloadavg getpgid getuid killpg
    mkfifo nice pathconf pread pwrite register_at_fork sched_getaffinity sched_setaffinity setsid statvfs sysconf
    uname ST_NOEXEC""",
    signal: "alarm pthread_kill pthread_sigmask setitimer SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGUSR1",
    mmap: "MADV_HUGEPAGE MAP_ANONYMOUS MAP_PRIVATE MAP_SHARED PROT_READ PROT_WRITE",
}


class NamedLibrary(ctypes.CDLL):
    def __init__(self, name, *args, **kwargs):
        if name is None:
            raise TypeError("Windows has no library that stands for the whole process")
        super().__init__(name, *args, **kwargs)


def load_dependencies():
    """These are their Linux builds, which may use anything while they load."""
    for name in ("concurrent.futures.thread", "hypothesis", "networkx", "numpy.random", "uuid"):
        importlib.import_module(name)
    if importlib.util.find_spec("cupy"):
        importlib.import_module("cupy.cuda").nvrtc.getVersion()


def remove_posix():
    for module, names in POSIX_ONLY.items():
        for name in names.split():
            vars(module).pop(name, None)
    sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
    ctypes.CDLL = NamedLibrary


def import_everything():
    import functrace

    for module in pkgutil.walk_packages(functrace.__path__, "functrace."):
        importlib.import_module(module.name)


def check_gradient(backend):
    import functrace as ft

    x, rows = torch.randn(4, 8), torch.tensor([0, 3])
    gradient = ft.jit(ft.grad(lambda x: x[rows].sin().sum()), backend=backend)(x)
    torch.testing.assert_close(gradient, torch.zeros(4, 8).index_copy(0, rows, x[rows].cos()))


def use_the_torch_fallback():
    import functrace as ft

    with pytest.warns(RuntimeWarning, match="POSIX.*torch ops"):
        check_gradient("auto")
    with pytest.raises(ft.errors.BackendError, match="POSIX"):
        check_gradient("cpu")
    ft.clear_caches()


def use_the_cuda_backend():
    import functrace as ft
    from functrace.backends.cuda import nvrtc
    from tests.cuda.compiling import HAS_WHEELS
    from tests.cuda.emulator import emulated

    (kernel,) = ft.explain(torch.sin, torch.ones(64), backend="cuda").kernels
    if HAS_WHEELS:
        (cubin,) = nvrtc.cubins([kernel.source], 90)
        assert str(cubin.parent) == os.environ["FUNCTRACE_CACHE_DIR"] and cubin.read_bytes()[1:4] == b"ELF"
    with emulated({}) as gpu, gpu.device:
        check_gradient("cuda")
        ft.cuda.synchronize()
    assert gpu.launched


if __name__ == "__main__":
    load_dependencies()
    remove_posix()
    import_everything()
    warnings.filterwarnings("error", "functrace cannot keep kernels")
    use_the_torch_fallback()
    use_the_cuda_backend()
