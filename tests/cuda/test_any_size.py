"""Kernels with symbolic sizes, on the emulator."""

import pytest
import torch

import functrace as ft
from functrace.backends.cuda import codegen, driver, multi_tensor
from functrace.ir.sizes import value_of
from tests.cuda.programs import assert_close
from tests.support.any_size import CASES, MARKER, Symbolic

pytestmark = pytest.mark.usefixtures("emulated_gpu")
LENGTHS = [20, 32, 33, 128, 129, 180]
ROWS = [500, 1025, 12_000]


def standing_in(monkeypatch, f, shapes):
    """From now on, symbolic kernels run in place of `f`'s. Gives them, and a list of their stages in each call."""
    planned, used = [], []

    def record(kernel, *rest):
        planned.append(kernel)
        return codegen.generate(kernel, *rest)

    def generate(kernel, *rest):
        general = symbolic.standing_for(kernel)
        stages = codegen.generate(general or kernel, *rest)
        used.extend([stages] * bool(general))
        return stages._replace(partials=tuple((value_of(count), dtype) for count, dtype in stages.partials))

    for module in (driver, multi_tensor):
        monkeypatch.setattr(module, "generate", record)
    ft.explain(f, *map(torch.empty, shapes(MARKER)))
    symbolic = Symbolic(planned)
    for module in (driver, multi_tensor):
        monkeypatch.setattr(module, "generate", generate)
    return symbolic, used


@pytest.mark.parametrize("case", CASES)
def test_a_symbolic_kernel_has_few_classes(case, monkeypatch):
    f, shapes = CASES[case]
    symbolic, used = standing_in(monkeypatch, f, shapes)
    for sizes in (LENGTHS, ROWS[: 1 if case == "positions" else None], [2, 8, 9]):
        classes = set()
        for size in sizes:
            args = [torch.randn(shape) for shape in shapes(size)]
            used.clear()
            with symbolic.at(size):
                assert_close(ft.jit(lambda *args: f(*args))(*args), f(*args))
            assert used or size < 20
            classes.add(frozenset(map(id, used)))
        assert len(classes) <= 4


@pytest.mark.parametrize("case", ["total", "rows_and_columns", "long_columns", "softmax"])
def test_a_kernel_made_for_a_large_size_is_right_for_a_small_one(case, monkeypatch):
    f, shapes = CASES[case]
    symbolic, _ = standing_in(monkeypatch, f, shapes)
    for size in (3000 if case == "softmax" else 17_000, 2049, 21):
        args = [torch.randn(shape) for shape in shapes(size)]
        with symbolic.at(size):
            assert_close(ft.jit(lambda *args: f(*args))(*args), f(*args))


def test_an_unaligned_operand_may_come_after_the_sizes_are_no_longer_bound(monkeypatch, emulated_gpu):
    f, shapes = CASES["rows_and_columns"]
    symbolic, _ = standing_in(monkeypatch, f, shapes)
    jitted, x, gain = ft.jit(f), torch.randn(900 * 24 + 1)[1:].view(900, 24), torch.randn(24)
    with symbolic.at(900):
        expected = jitted(x.clone(), gain)
    aligned = {kernel.name for kernel in emulated_gpu.launched}
    assert all(map(torch.equal, jitted(x, gain), expected))
    assert {kernel.name for kernel in emulated_gpu.launched} > aligned


def test_writes_in_place_take_symbolic_sizes(monkeypatch):
    def f(x, y):
        x.mul_(2)
        y.add_(x.sum())

    shapes = lambda n: [(n, 4), (3, n)]
    symbolic, used = standing_in(monkeypatch, f, shapes)
    for size in (50, 700):
        actual = [torch.randn(shape) for shape in shapes(size)]
        expected = [x.clone() for x in actual]
        f(*expected)
        with symbolic.at(size):
            ft.jit(lambda *args: f(*args))(*actual)
        assert_close(actual, expected)
    assert used
