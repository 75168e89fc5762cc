import re

import torch

import functrace as ft


def loss(w, x):
    h = torch.tanh(x.float() @ w * 0.5)
    return h.sum()


ARGS = torch.ones(8, 4), torch.ones(2, 8, dtype=torch.bfloat16)


def test_a_program_prints_with_types_and_lines():
    lines = [re.sub(r" +#", " #", line) for line in str(ft.make_ir(loss)(*ARGS)).splitlines()]
    assert lines == [
        "program loss(a: f32[8,4], b: bf16[2,8]) -> f32[]:",
        "  c: f32[2,8] = convert b # test_inspection.py:9",
        "  d: f32[2,4] = matmul c a",
        "  e: f32[2,4] = mul d 0.5",
        "  f: f32[2,4] = tanh e",
        "  g: f32[] = sum[axes=(0,1)] f # test_inspection.py:10",
        "  return g",
    ]


def test_eval_shape_runs_nothing_and_writes_nothing():
    x = torch.ones(1).expand(10**6, 10**6)
    assert ft.eval_shape(lambda x: {"y": (x @ x).argmax(0), "n": 3}, x) == {
        "y": ft.TensorType((10**6,), torch.int64),
        "n": 3,
    }
    y = torch.ones(2)
    ft.eval_shape(lambda y: y.mul_(2), y)
    assert y.tolist() == [1, 1]


def test_explain_reports_kernels_calls_and_lines():
    report = ft.explain(ft.grad(loss), ARGS[0].repeat(64, 64), ARGS[1].repeat(64, 64), backend="cpu")
    assert [call.primitive for call in report.torch_calls] == ["matmul", "matmul"]
    assert any("tanh" in kernel.primitives and kernel.name in kernel.source for kernel in report.kernels)
    assert not report.fallbacks and report.peak_bytes > 0
    assert "test_inspection.py:9" in str(report)
    assert ft.explain(ft.grad(loss), *ARGS, backend="torch").kernels == []
