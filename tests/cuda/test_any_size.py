"""Kernels with symbolic sizes, on the emulator."""

import pytest
import torch

import functrace as ft
from tests.cuda.programs import assert_close
from tests.support.any_size import CASES, builds_for

pytestmark = pytest.mark.usefixtures("emulated_gpu")


@pytest.mark.parametrize("case", CASES)
def test_a_few_classes_serve_a_range_of_sizes(case, monkeypatch):
    assert len(builds_for(monkeypatch, case, [21, 31, 20, 32, 33, 64, 65, 128, 129, 180], "cuda")) <= 3


@pytest.mark.parametrize("case", ["total", "rows_and_columns", "long_columns", "short_rows", "transpose"])
@pytest.mark.parametrize("lengths", [[700, 900, 500, 2048, 2049, 12_000], [17_000, 17_001, 1100, 9, 2]])
def test_sizes_on_either_side_of_a_second_stage(case, lengths, monkeypatch):
    assert len(builds_for(monkeypatch, case, lengths, "cuda")) <= 4


def test_an_unaligned_operand_has_the_same_bits_at_each_size(emulated_gpu):
    jitted, gain = ft.jit(CASES["rows_and_columns"][0], dynamic=True), torch.randn(24)
    for rows in (900, 1500, 1100):
        x = torch.randn(rows * 24 + 1)[1:].view(rows, 24)
        assert all(map(torch.equal, jitted(x, gain), jitted(x.clone(), gain)))


def test_joined_writes_in_place_take_symbolic_sizes(emulated_gpu):
    def f(x, y):
        x.mul_(2)
        y.mul_(2)

    jitted, names = ft.jit(f), []
    for size in (501, 701, 1001, 803):
        actual = [torch.randn(size, 4), torch.randn(3, size)]
        expected = [x * 2 for x in actual]
        jitted(*actual)
        assert_close(actual, expected)
        names.append(emulated_gpu.launched[-1].name)
    assert len(set(names[1:])) == 1 and names[-1].startswith("multi_tensor")


def test_a_graph_is_captured_for_each_size():
    f = lambda x: (x * 2).sum(0)
    jitted = ft.jit(f, cuda_graph=True)
    for size in (40, 50, 50, 50, 50, 60, 60, 60, 60, 50):
        x = torch.randn(size, 8)
        assert_close(jitted(x), f(x))
