import contextlib
import os
import signal
import sys
import tempfile

# Both are read when functrace is imported. Workers inherit the folder, so a run compiles each kernel once.
os.environ["FUNCTRACE_CHECK_IR"] = "1"
if "FUNCTRACE_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="functrace-tests-")
    os.environ["FUNCTRACE_CACHE_DIR"] = _cache.name
os.environ.pop("FUNCTRACE_BACKEND", None)

import pytest
import torch

pytest.register_assert_rewrite("tests.support")
# A shell's background job starts with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--sweeps", action="store_true", help="add the longer sweeps")
    parser.addoption(
        "--emulate-all", action="store_true", help="run just the tests that take a backend, on the emulator"
    )


def pytest_configure(config):
    """With --emulate-all, the tensors that test modules make on import are on the GPU too."""
    if config.getoption("emulate_all"):
        from tests.cuda.emulator.device import virtual_gpu

        undo = contextlib.ExitStack()
        config.add_cleanup(undo.close)
        undo.enter_context(virtual_gpu())
        undo.enter_context(torch.device("cuda"))


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = ["torch", "cpu"]
        if metafunc.config.getoption("emulate_all"):
            names = ["emulated_cuda"]
        elif metafunc.definition.get_closest_marker("emulated"):
            names.append("emulated_cuda")
        metafunc.parametrize("backend", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if config.getoption("emulate_all"):
            return "emulated_cuda" in item.name
        return config.getoption("sweeps") or not item.get_closest_marker("sweep")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture
def backend(request, monkeypatch):
    """Runs the test once per backend. Naming one also compiles programs that "auto" finds too small."""
    if request.param == "emulated_cuda":
        for mark in request.node.iter_markers("not_emulated"):
            if any(case in request.node.callspec.id for case in mark.kwargs.get("cases", [""])):
                pytest.skip(*mark.args)
        request.getfixturevalue("emulated_gpu")
        return "cuda"
    if (
        request.param == "cpu"
        and request.path.parent.name == "tracing"
        and request.config.getoption("sweeps")
    ):
        from tests.cuda.compiling import collect_kernels

        collect_kernels(monkeypatch, request.getfixturevalue("cuda_kernels"))
    monkeypatch.setenv("FUNCTRACE_BACKEND", request.param)
    return request.param


@pytest.fixture
def gpu(monkeypatch, cuda_kernels):
    """`device="cuda"` works, as for a user with a GPU, except that a failed check raises at once."""
    if sys.platform != "linux":
        pytest.skip("the emulator needs GCC and glibc")
    from tests.cuda.emulator import emulated

    monkeypatch.setenv("FUNCTRACE_CUDA_DEBUG", "1")
    with emulated(cuda_kernels) as gpu:
        yield gpu


@pytest.fixture
def emulated_gpu(gpu, monkeypatch):
    """`gpu`, which is also the default device and has the default backend."""
    monkeypatch.setenv("FUNCTRACE_BACKEND", "cuda")
    torch.manual_seed(0)
    with torch.device("cuda"):
        yield gpu


@pytest.fixture(scope="session")
def cuda_kernels():
    """Collects CUDA kernels by name. When the session ends, NVRTC must compile them all."""
    from tests.cuda.compiling import assert_all_compile

    kernels = {}
    yield kernels
    assert_all_compile(list(kernels.values()))


@pytest.fixture(autouse=True)
def _emulator_outlasts_other_fixtures(request):
    if request.config.getoption("emulate_all"):
        request.getfixturevalue("emulated_gpu")


@pytest.fixture(autouse=True)
def _same_start():
    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(True)  # torch.compile turns it off for good


@pytest.fixture(autouse=True)
def _traces_can_be_counted(request, monkeypatch):
    if request.node.get_closest_marker("counts_traces"):
        monkeypatch.delenv("FUNCTRACE_CHECK_GUARDS", raising=False)
