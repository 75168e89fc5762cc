"""What `remat` must know of a GPU, checked without one."""

from unittest import mock

import torch

import functrace as ft
from functrace import primitives as p
from functrace.backends import plan_for, planner_of
from functrace.backends.cuda.codegen import generate
from functrace.backends.cuda.layout import Properties
from functrace.ir import TensorType
from tests.cuda.placement import as_if_on_gpu


def test_a_draw_is_replayed_from_the_state_of_seed_zero(monkeypatch):
    """That is 16 bytes of zeros, which on the CPU would mean that the draw never happened."""
    generator, sampler, state = mock.Mock(), mock.Mock(), torch.zeros(16, dtype=torch.uint8)
    monkeypatch.setattr("functrace.primitives.random._generator", lambda *_: generator)
    type = TensorType((4,), torch.float32, torch.device("meta"))
    p.redraw.run(state, sampler=sampler, arguments=(None,), type=type, strides=(1,))
    assert torch.equal(generator.set_state.call_args_list[1].args[0], state)
    sampler.assert_called_once()


def test_the_planned_peak_counts_the_partial_sums_of_columns():
    x = torch.empty(4096, 1024)
    plan = plan_for(as_if_on_gpu(ft.make_ir(lambda x: x.softmax(1).sum(0))(x)), [x.stride()], "cuda")
    (launch,) = plan.steps
    ((count, dtype),) = generate(launch.kernel, Properties()).partials
    assert planner_of("cuda").footprint(plan).peak >= count * dtype.itemsize
