"""What the plans, NVRTC's reports and the PTX say of kernels at full size."""

import re
import struct

import optree
import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from benchmarks import workloads
from benchmarks.contenders import functrace_function
from functrace import backends
from functrace.backends import cache
from functrace.backends.cuda import nvrtc
from functrace.backends.cuda.driver import stages_of
from functrace.backends.cuda.layout import Properties
from functrace.compiler.kernel_builder import Launch
from functrace.errors import BackendError
from functrace.staging.stage import stage_types
from tests.cuda.compiling import kernels_of, needs_nvrtc
from tests.cuda.placement import GPU


@pytest.fixture(autouse=True)
def _no_data(monkeypatch):
    """Nothing runs here, so the workloads' memory need never be touched."""
    monkeypatch.setattr(workloads, "_rand", lambda *shape, **_: torch.empty(shape))


def program_of(f, *args):
    staged, operands = stage_types(f, args, {}, pass_operands=True, target=GPU)
    return staged.program, [x.stride() for x in operands], staged.strides


def planned(f, *args, device=None):
    """The launches of the plan, each with its stages."""
    program, strides, results = program_of(f, *args)
    plan = backends.plan_for(program, strides, "cuda", results)
    return [
        (step, stages_of(step, device or Properties())) for step in plan.steps if isinstance(step, Launch)
    ]


def largest(f, *args, **options):
    return max(
        planned(f, *args, **options), key=lambda item: item[0].kernel.rows * item[0].kernel.row_length
    )[1]


@needs_nvrtc
@pytest.mark.parametrize(("name", "words"), [("cross_entropy", 4), ("narrow_nll", 2), ("norm_gelu", 4)])
def test_memory_bound_workload(name, words):
    """Rows of 30 floats are aligned to 8 bytes, and the others to 16."""
    loss, params, data = workloads.WORKLOADS[name]()
    f = ft.value_and_grad(loss)
    calls = ft.explain(f, params, *data, backend="cuda").torch_calls
    assert all(type.device.type == "cpu" for call in calls for type in call.types)
    traffic = 0
    for launch, stages in planned(f, params, *data):
        compiled = nvrtc.compile_source(stages.source, 90)
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", compiled.log)) == {"0"}
        if launch.kernel.row_length > 1:
            assert re.search(rf"ld\.global\.nc\.v{words}\.", compiled.ptx)
            assert re.search(rf"st\.global\S*\.v{words}\.", compiled.ptx)
            assert stages.kernels[0].function.count("read<") <= len(launch.reads)  # no pass loads a row again
        traffic += sum(var.type.nbytes for var in launch.reads + launch.writes)
        traffic += sum(2 * count * dtype.itemsize for count, dtype in stages.partials)
    assert traffic <= 1.6 * sum(x.nbytes for x in optree.tree_leaves((params, params, data)))


@pytest.mark.parametrize("name", [*workloads.WORKLOADS, *workloads.MEMORY, *workloads.COMPOSED])
def test_every_kernel_of_a_workload_compiles(name, cuda_kernels):
    if name in workloads.COMPOSED:
        f, args = functrace_function(name)
    else:
        loss, params, data = {**workloads.WORKLOADS, **workloads.MEMORY}[name]()
        f, args = ft.value_and_grad(loss), (params, *data)
    kernels = kernels_of(*program_of(f, *args))
    assert kernels
    cuda_kernels.update(kernels)


@needs_nvrtc
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_pointwise_moves_16_bytes_at_a_time_and_rounds_every_operation(dtype):
    ptx = nvrtc.compile_source(largest(lambda x: x * x + x, torch.empty(4096, dtype=dtype)).source, 90).ptx
    accesses = re.findall(r"\b(ld|st)\.global(?:\.nc)?(?:\.v(\d))?\.[a-z](\d+)", ptx)
    assert {(kind, int(count or 1) * int(bits)) for kind, count, bits in accesses} == {
        ("ld", 128),
        ("st", 128),
    }
    assert "fma" not in ptx and "ftz" not in ptx


@pytest.mark.parametrize("count", [100_000, 500_000, 1_000_000])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_nll_loss_uses_the_whole_grid(count, reduction):
    x, labels = torch.empty(count, 30), torch.empty(count, dtype=torch.int64)
    first = largest(lambda x, y: F.nll_loss(x, y, reduction=reduction), x, labels).kernels[0]
    assert first.blocks * first.threads >= count // 4


@pytest.mark.parametrize(
    ("length", "present", "absent"),
    [
        (30, "1, 4>", "block_reduce"),
        (256, "1, 32>", "block_reduce"),
        (32064, "1, 1024>", "decay"),
        (50257, "decay", "kept"),
    ],
)
def test_a_row_gets_part_of_a_warp_a_warp_or_a_block(length, present, absent):
    function = largest(lambda x: x.softmax(1), torch.empty(512, length)).kernels[0].function
    assert present in function and absent not in function


@pytest.mark.parametrize(
    ("f", "shape"),
    [
        (torch.sum, (1 << 24,)),
        (lambda x: x.mean(0), (1 << 20, 16)),
        (lambda x: x.mean(0), (4096, 4096)),
        (lambda x: x.mean(1), (4, 1 << 22)),
        (lambda x: x.sum(1), (4, 1 << 14, 256)),
        (lambda x: x.var((0, 2, 3)), (256, 16, 64, 64)),
        (lambda x: x.softmax(1), (8, 1 << 21)),
    ],
)
@pytest.mark.parametrize("processors", [20, 132])
def test_a_large_reduction_occupies_every_processor(f, shape, processors):
    launches = planned(f, torch.empty(shape), device=Properties(processors=processors))
    large = [stages for launch, stages in launches if launch.kernel.rows * launch.kernel.row_length > 1 << 20]
    assert large and all(stages.kernels[0].blocks >= processors for stages in large)


@needs_nvrtc
@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
def test_explain_gives_source_that_compiles_alone(architecture, monkeypatch):
    monkeypatch.setattr(
        "functrace.backends.cuda.backend.properties_of", lambda device: Properties(architecture)
    )
    report = ft.explain(
        lambda x, scale: (x * scale).amax(1), torch.ones(8, 64).bfloat16(), 0.5, backend="cuda"
    )
    (kernel,) = report.kernels
    assert report.backend == "cuda" and [type.device.type for type in kernel.reads] == ["cuda", "cpu"]
    assert kernel.name in nvrtc.compile_source(kernel.source, architecture).log


@needs_nvrtc
def test_cubins_are_whole_and_cached_and_a_damaged_one_is_built_again(monkeypatch, tmp_path):
    monkeypatch.setenv("FUNCTRACE_CACHE_DIR", str(tmp_path / "cache"))
    source = largest(torch.sin, torch.empty(64)).source
    (path,) = nvrtc.cubins([source], 90)
    cubin, written = path.read_bytes(), path.stat().st_mtime_ns
    # The ELF header says where its two tables end, and the later of them ends the cubin.
    programs, sections, *sizes = struct.unpack_from("<QQ6xHHHH", cubin, 32)
    assert (
        max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]) == len(cubin) - cache._DIGEST_SIZE
    )
    assert (
        nvrtc.cubins([source], 90) == [path] != nvrtc.cubins([source], 80)
        and path.stat().st_mtime_ns == written
    )
    path.write_bytes(cubin[:100])
    assert nvrtc.cubins([source], 90)[0].read_bytes() == cubin


@needs_nvrtc
def test_a_compile_error_carries_the_log():
    with pytest.raises(BackendError, match="nonsense"):
        nvrtc.compile_source("nonsense;", 90)
