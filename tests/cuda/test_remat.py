"""What `remat` must know of a GPU, checked without one."""

import torch

import functrace as ft
from functrace.backends import plan_for, planner_of
from functrace.backends.cuda.codegen import generate
from functrace.backends.cuda.layout import Properties


def test_the_planned_peak_counts_the_partial_sums_of_columns():
    x = ft.TensorType((4096, 1024), torch.float32, "cuda")
    plan = plan_for(ft.make_ir(lambda x: x.softmax(1).sum(0))(x), [(1024, 1)], "cuda")
    (launch,) = plan.steps
    ((count, dtype),) = generate(launch.kernel, Properties()).partials
    assert planner_of("cuda").footprint(plan).peak >= count * dtype.itemsize
