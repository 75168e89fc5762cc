"""What `remat` must know of a GPU, checked without one."""

import torch

import functrace as ft
from functrace.backends import plan_for, planner_of
from functrace.backends.cuda.codegen import generate
from functrace.backends.cuda.layout import Properties
from tests.cuda.placement import as_if_on_gpu


def test_the_planned_peak_counts_the_partial_sums_of_columns():
    x = torch.empty(4096, 1024)
    plan = plan_for(as_if_on_gpu(ft.make_ir(lambda x: x.softmax(1).sum(0))(x)), [x.stride()], "cuda")
    (launch,) = plan.steps
    ((count, dtype),) = generate(launch.kernel, Properties()).partials
    assert planner_of("cuda").footprint(plan).peak >= count * dtype.itemsize
