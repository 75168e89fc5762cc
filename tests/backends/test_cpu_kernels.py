"""The numerics of generated C."""

import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch

import functrace as ft
from functrace.backends.cpu import host
from functrace.ir.types import ORDERED
from tests.support.eager import assert_matches_eager, assert_same

DTYPES = sorted(ORDERED, key=str)


def compiled(f):
    return ft.jit(f, backend="cpu")


def floats_across_the_range(step):
    """Every `step`-th float32 bit pattern: both signs, subnormals, infinities and NaNs."""
    patterns = torch.arange(-(2**31), 2**31, step).int().view(torch.float32)
    return torch.cat(
        [patterns, torch.tensor([0.0, -0.0, torch.inf, -torch.inf, 88.72283, 88.72284, -103.97208])]
    )


FUNCTIONS = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc"
)


@pytest.mark.parametrize("name", [*FUNCTIONS.split(), "sqrt", "rsqrt"])
def test_math_is_within_4_ulp_across_its_range(name):
    f, x = getattr(torch, name), floats_across_the_range(8191)
    actual, expected = compiled(f)(x), f(x.double()).float()
    assert torch.equal(actual.isnan(), expected.isnan()) and torch.equal(actual.isinf(), expected.isinf())
    actual, expected = actual[~expected.isnan()], expected[~expected.isnan()]
    assert torch.equal(actual.signbit(), expected.signbit())
    assert (actual.view(torch.int32) - expected.view(torch.int32)).abs().max() <= 4


def test_float64_functions_that_are_built_on_others():
    names = ("expm1", "tanh", "log1p", "sinh", "cosh", "arcsinh", "arccosh", "arctanh")
    x = torch.arange(-(2**15), 2**15).mul(2**48 - 12345).view(torch.float64)
    x = torch.cat(
        [x, torch.randn(999).double(), torch.tensor([1, -1, torch.inf, -torch.inf, 709.7, 710, -0.0])]
    )
    with np.errstate(all="ignore"):
        expected = [torch.from_numpy(getattr(np, name)(x.numpy())) for name in names]
    assert_same(compiled(lambda x: [getattr(x, name)() for name in names])(x), expected, rtol=1e-15, atol=0)


def test_gelu_errs_no_more_than_rounding_one_plus_erf_does():
    x = torch.cat([torch.linspace(-9, 9, 50001), torch.tensor([-1e30, 1e30, 1e-30])])
    error = compiled(torch.nn.functional.gelu)(x) - torch.nn.functional.gelu(x.double())
    assert (error.abs() <= 2.4e-7 * x.abs()).all()


def test_log2_and_exp2_are_exact_at_powers_of_two():
    exponents = torch.arange(-149.0, 128.0)
    powers = torch.tensor([2.0**n for n in exponents.tolist()])
    assert_same(compiled(lambda: (powers.log2(), exponents.exp2()))(), (exponents, powers), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_remainders_are_exact(dtype):
    specials = torch.tensor(
        [0.0, -0.0, 1e-44, 0.1, -3, 6, 2**24 + 2, 1e38, torch.inf, torch.nan], dtype=dtype
    )
    x, y = torch.randn(2, 9000, dtype=dtype) * 10 ** torch.randint(-9, 9, (2, 9000)).to(dtype)
    pairs = [(x, y), (y * torch.randint(1, 999, y.shape), y), torch.cartesian_prod(specials, specials).T]
    x, y = map(torch.cat, zip(*pairs, strict=True))
    with np.errstate(invalid="ignore"):
        expected = torch.from_numpy(np.fmod(x.numpy(), y.numpy()))
    actual = compiled(torch.fmod)(x, y)
    assert_same(actual, expected, rtol=0, atol=0)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


def test_comparing_integers_that_rows_share():
    f = lambda x, a, b: [
        torch.where(test, x, 0) - x.amax(1, True) for test in (a < b, a <= b, a == b, a != b)
    ]
    edges = torch.tensor([-(2**63), -(2**32), -1, 0, 1, 2**32, 2**63 - 1])
    args = torch.randn(49, 4), *torch.cartesian_prod(edges, edges).T.contiguous()[..., None]
    assert_same(compiled(f)(*args), f(*args), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.bool], ids=str)
def test_a_transposition_goes_through_blocks(dtype):
    f = lambda x, y: (x.mT.contiguous(), torch.where(y > torch.arange(y.shape[-2])[:, None] % 2, y, x.mT))
    jitted = compiled(f)
    for shape in [(3, 45, 67), (2, 64, 96), (2, 70, 5)][: 3 if dtype == torch.float32 else 1]:
        x = torch.randint(3, shape).to(dtype)
        args = x, x.mT.contiguous().flip(0)
        assert_same(jitted(*args), f(*args), rtol=0, atol=0)
    assert any("_columns" in kernel.source for kernel in ft.explain(f, *args, backend="cpu").kernels)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [1, 4, 64])
def test_half_conversions_are_exact(dtype, width):
    """The width decides between the portable bit tricks and the processor's instructions."""
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    wide = every.float()
    between = torch.cat([(wide[1:] + wide[:-1]) / 2, wide[:1], floats_across_the_range(65521)[:65536]])
    spaced = [torch.cat([x.view(-1, width)] * 2, 1)[:, :width] for x in (every, between)]
    f = lambda half, single: (half.float(), single.to(dtype))
    assert_same(compiled(f)(*spaced), f(*spaced), rtol=0, atol=0)


@pytest.mark.parametrize("size", [1, 3, 37])
def test_every_dtype_converts_to_every_other(size):
    values = torch.tensor([0.0, 1.0, 2.5, 100.75, 127.0, 3.0, 0.25] * 6)[:size]
    inputs = [values.to(dtype) for dtype in DTYPES] + [torch.tensor([-3, 300, -129, 2**40 + 5] * 10)[:size]]
    f = lambda inputs: [[x.to(dtype) for dtype in DTYPES] for x in inputs]
    assert_same(compiled(f)(inputs), f(inputs), rtol=0, atol=0)


def test_a_value_has_the_same_bits_at_every_vector_width():
    f = compiled(lambda x: torch.tanh(x) * torch.exp(x) + torch.sin(x * 50) / torch.log(x.abs()))
    x = 3 * torch.randn(70)
    whole = f(x)
    for size in (1, 3, 5, 9, 17):
        assert torch.equal(f(x[:size]), whole[:size])


@pytest.mark.parametrize(
    ("shape", "dim"), [((1 << 22,), 0), ((4, 1 << 20), 1), ((1 << 19, 8), 0), ((2, 1 << 17, 16), 1)]
)
def test_long_sums_do_not_drift(shape, dim):
    x = torch.full(shape, 0.1)
    assert_same(compiled(lambda x: x.sum(dim))(x), x.double().sum(dim).float())


@pytest.mark.parametrize("width", [1, 2, 7, 30, 31, 33, 1025])
def test_rows_and_columns_of_any_length(width, monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "cpu")

    def f(x, gain):
        y = (x * gain).softmax(1)
        return y, y.sum(0), x.amax(1), y.square().sum(), (x > 0).sum(0), (x > 1).any(1)

    assert_matches_eager(f, torch.randn(301, width).double(), torch.randn(width).double())


@pytest.mark.parametrize("width", [4, 10, 30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int8], ids=str)
def test_short_rows_are_transposed_so_that_vectors_run_across_them(dtype, width):
    def f(x, mask, labels):
        y = torch.where(mask, x, 1) - x.amax(1, keepdim=True)
        return (
            y,
            y > y.amin(1, keepdim=True) + 1,
            x.gather(1, labels),
            y.sum(0, dtype=torch.float64).int() > 0,
        )

    x = (torch.randn(203, width + 3) * 9).round().to(dtype)[:, 2:-1]
    args = x, torch.rand(203, width) < 0.7, torch.randint(width, (203, 1))
    assert_same(compiled(f)(*args), f(*args), rtol=0, atol=0)
    if width == 4:
        sources = "".join(kernel.source for kernel in ft.explain(f, *args, backend="cpu").kernels)
        assert "read_columns" in sources and "write_columns" in sources


def test_a_small_strided_operand_is_gathered_once():
    f = lambda x, centres: (x[:, None] - centres).square().sum(-1)
    args = torch.randn(1001, 3), torch.randn(19, 3)
    (kernel,) = ft.explain(f, *args, backend="cpu").kernels
    assert "table0" in kernel.source
    assert_same(compiled(f)(*args), f(*args))


def test_a_table_may_vary_along_any_outer_axis():
    f = lambda x, shifts: x + shifts.t()[:, None]
    args = torch.randn(4, 300, 16), torch.randn(16, 4)
    assert "table0" in ft.explain(f, *args, backend="cpu").kernels[0].source
    assert_same(compiled(f)(*args), f(*args))


def test_results_repeat_for_a_thread_count_and_agree_across_them():
    f, x = compiled(lambda x: (x.sum(), x.sum(0), x.softmax(1))), torch.rand(1001, 515)
    before = torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            assert_same(f(x), f(x), rtol=0, atol=0)
            assert_same(f(x), (x.double().sum().float(), x.double().sum(0).float(), x.softmax(1)))
    finally:
        torch.set_num_threads(before)


def test_a_bad_index_in_any_thread_is_reported_and_the_next_call_works():
    f, table = compiled(lambda table, rows: table[rows].sum()), torch.ones(10, 64)
    for position in (0, 19_999):
        rows = torch.zeros(20_000, dtype=torch.int64)
        rows[position] = 1 << 40
        with pytest.raises(IndexError, match=rf"{1 << 40}[\s\S]*test_cpu_kernels.py"):
            f(table, rows)
    assert f(table, torch.zeros(20_000, dtype=torch.int64)) == 64 * 20_000


def test_a_later_call_never_overwrites_a_result():
    f = compiled(lambda x: [(h := torch.tanh(x @ x)) @ h, h.t(), h.sum(0)])
    x = torch.randn(64, 64)
    first = f(x)
    kept = [result.clone() for result in first]
    f(x + 1)
    assert_same(first, kept, rtol=0, atol=0)


def test_each_kernels_source_compiles_on_its_own(tmp_path):
    report = ft.explain(
        ft.grad(lambda x: x.softmax(1).log().sum(0).sin().sum()), torch.randn(90, 40), backend="cpu"
    )
    assert report.kernels
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *host.simd().flags]
    flags = ["-fsyntax-only", "-Werror=implicit-function-declaration", "-Wno-psabi"]
    for kernel in report.kernels:
        (tmp_path / "kernel.c").write_text(kernel.source)
        subprocess.run([*compiler, *flags, "kernel.c"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_narrower_instruction_sets(capability):
    if capability == "avx2" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("the other tests already run on this machine's widest instruction set")
    chosen = "(4_ulp and (exp] or log] or tanh] or erf] or sin])) or half_conv or same_bits"
    chosen += " or (any_length and 33) or (every_dtype and 37) or (products and 97) or joins"
    chosen += " or (short_rows and float32)"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        "-p",
        "no:cacheprovider",
        os.path.dirname(__file__),
        "-k",
        chosen,
    ]
    result = subprocess.run(
        command, env={**os.environ, "ATEN_CPU_CAPABILITY": capability}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("length", [17, 40, 163, 1100])
def test_an_unrolled_pass_keeps_its_values_for_the_next(length):
    def f(x, index):
        rows = x.gather(1, index)
        return rows - rows.sum(1, keepdim=True)

    def strided(x):
        return x[:, ::3] - x[:, ::3].amax(1, keepdim=True)

    x, index = torch.randn(9, 3 * length), torch.randint(length, (9, length))
    assert_same(compiled(strided)(x), strided(x))
    assert_same(compiled(f)(x, index), f(x, index), rtol=1e-4, atol=1e-4)
