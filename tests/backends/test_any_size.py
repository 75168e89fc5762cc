"""One compiled kernel serves many sizes, whether they are symbolic or concrete."""

import pytest
import torch

import functrace as ft
from benchmarks.workloads import gpt
from functrace.backends.cpu import backend, codegen, host, matmul, steps
from functrace.ir import TensorType, sizes
from functrace.ir.sizes import value_of
from tests.support.any_size import CASES, MARKER, Symbolic
from tests.support.eager import assert_same

LENGTHS = [20, 31, 32, 33, 64, 65, 127, 180]
ROWS = [500, 1023, 1024, 1025, 2049, 12_000]


def evaluated(kernel):
    numbers = {name: value_of(getattr(kernel, name)) for name in ("trips", "max_threads", "work_bytes")}
    arguments = tuple(each.evaluated() for each in kernel.arguments)
    return kernel._replace(arguments=arguments, **numbers)


def names(f, *args):
    return {kernel.name for kernel in ft.explain(f, *args, backend="cpu").kernels}


@pytest.mark.parametrize("case", CASES)
def test_a_symbolic_kernel_has_one_class_but_for_short_sizes(case, monkeypatch):
    f, shapes = CASES[case]
    planned, classes = [], {}
    monkeypatch.setattr(
        backend, "generate", lambda kernel, _: planned.append(kernel) or codegen.generate(kernel)
    )
    names(f, *map(torch.empty, shapes(MARKER)))
    symbolic = Symbolic(planned)

    def generate(kernel, in_place):
        general = symbolic.standing_for(kernel)
        assert general or size < 20
        generated = codegen.generate(general or kernel, in_place)
        classes.setdefault(size, set()).add(id(generated))
        return evaluated(generated)

    monkeypatch.setattr(steps, "generate", generate)
    long = LENGTHS + ROWS[: 4 if case == "positions" else None]
    for size in [*long, 2, 3, 4, 7, 8, 9, 15, 16, 17]:
        args = [torch.randn(shape) for shape in shapes(size)]
        with symbolic.at(size):
            result = ft.jit(lambda *args: f(*args), backend="cpu")(*args)
        assert_same(result, f(*args), rtol=1e-4, atol=1e-4)
    assert all(classes[size] == classes[20] for size in long)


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
    (kernel,) = ft.explain(lambda x: x.mean(1), torch.ones(50, 4096), backend="cpu").kernels
    assert "trips0 = 50" in kernel.source and "= 4096.0" in kernel.source


def test_a_symbolic_product_has_the_settings_of_each_concrete_one(monkeypatch):
    monkeypatch.setattr(host, "blas_is_narrow", lambda: False)

    @sizes.cached(None)
    def product(n):
        a, b = TensorType((3, 100, n), torch.float32), TensorType((3, n, n), torch.float32)
        return matmul.native_product(a, (100 * n, 1, 100), b, (n * n, n, 1))

    symbols = sizes.Symbols()
    n, symbols.is_open = symbols.new(20), False
    general = product(n)
    monkeypatch.setattr(matmul, "_SMALL", 1 << 40)
    for size in LENGTHS:
        with sizes.bound(symbols.binding(size)):
            assert product(n) is general
            assert (evaluated(general.kernel), tuple(map(value_of, general.settings))) == product(size)


@pytest.mark.parametrize(("backend_name", "new"), [("cpu", 0), ("cuda", 1)])
def test_a_gpt_step_at_a_second_length_needs_hardly_a_new_kernel(backend_name, new):
    def kernels(length):
        loss, params, data = gpt(layers=1, width=64, heads=2, batch=4, length=length, vocab=96)
        report = ft.explain(ft.value_and_grad(loss), params, *data, backend=backend_name)
        return {kernel.name for kernel in report.kernels}

    assert len(kernels(45)) >= 8 and len(kernels(112) - kernels(45)) <= new
