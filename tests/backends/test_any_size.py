"""One compiled kernel serves many sizes, whether they are symbolic or concrete."""

import pytest
import torch

import functrace as ft
from benchmarks.workloads import gpt
from functrace.backends.cpu import host, matmul
from functrace.ir import TensorType, sizes
from functrace.ir.builder import build_program
from functrace.ir.substitution import evaluated
from tests.support.any_size import CASES, builds_for
from tests.support.eager import assert_same

LENGTHS = [21, 31, 20, 32, 33, 64, 65, 127, 180]
ROWS = [500, 1023, 1024, 1025, 2049, 12_000]


def names(f, *args):
    return {kernel.name for kernel in ft.explain(f, *args, backend="cpu").kernels}


@pytest.mark.parametrize("case", CASES)
def test_one_class_serves_a_range_of_sizes(case, monkeypatch):
    assert not builds_for(monkeypatch, case, LENGTHS, "cpu")
    assert not builds_for(monkeypatch, case, ROWS[: 4 if case == "positions" else None], "cpu")


@pytest.mark.parametrize("case", CASES)
def test_sizes_around_a_vector(case, monkeypatch):
    assert len(builds_for(monkeypatch, case, [18, 19, 17, 16, 15, 9, 8, 7, 4, 3, 2], "cpu")) <= 4


@pytest.mark.parametrize("size", [128 * 8, 128 * 8 + 1, 64**2 * 8, 64**3 * 8 + 5])
def test_a_long_row_is_summed_in_blocks_at_every_level(size):
    x = torch.full((2, size), 0.1)
    assert_same(ft.jit(lambda x: x.sum(1), backend="cpu")(x), x.double().sum(1).float(), rtol=2e-6, atol=0)


def test_a_mean_and_an_index_check_take_their_constants_as_arguments():
    f = lambda table, rows: table[rows].square().mean()
    arguments = [(torch.randn(n, 32), torch.randint(n, (3 * n,))) for n in (41, 57)]
    assert names(f, *arguments[0]) == names(f, *arguments[1])
    compiled = ft.jit(f, backend="cpu")
    for table, rows in arguments:
        assert_same(compiled(table, rows), f(table, rows))
        with pytest.raises(IndexError, match=str(len(table))):
            compiled(table, rows * 0 + len(table))


def test_explain_shows_the_arguments():
    (kernel,) = ft.explain(lambda x: x.mean(1), torch.ones(50, 1000), backend="cpu").kernels
    assert "trips0 = 50" in kernel.source and "= 1000.0" in kernel.source


def test_a_symbolic_product_has_the_settings_of_each_concrete_one(monkeypatch):
    monkeypatch.setattr(host, "blas_is_narrow", lambda: False)

    @sizes.cached(None)
    def product(n):
        a, b = TensorType((3, 100, n), torch.float32), TensorType((3, n, n), torch.float32)
        (equation,) = build_program([a, b], lambda a, b: [a @ b]).equations
        ((kernel, settings, *_),) = matmul.routines(equation, [(100 * n, 1, 100), (n * n, n, 1)])
        return kernel, settings

    symbols = sizes.Symbols()
    n, symbols.is_open = symbols.new(20), False
    general = product(n)
    monkeypatch.setattr(matmul, "_SMALL", 1 << 40)
    for size in LENGTHS:
        with sizes.bound(symbols.binding(size)):
            assert product(n) is general
            assert evaluated(general) == product(size)


@pytest.mark.parametrize(("backend_name", "new"), [("cpu", 0), ("cuda", 1)])
def test_a_gpt_step_at_a_second_length_needs_hardly_a_new_kernel(backend_name, new):
    def kernels(length):
        loss, params, data = gpt(layers=1, width=128, heads=2, batch=4, length=length, vocab=96)
        report = ft.explain(ft.value_and_grad(loss), params, *data, backend=backend_name)
        return {kernel.name for kernel in report.kernels}

    assert len(kernels(45)) >= 8 and len(kernels(111) - kernels(45)) <= new
