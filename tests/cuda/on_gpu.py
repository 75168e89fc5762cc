"""Checks for a real GPU, as plain functions of a device, so that `benchmarks.gpu_check` needs no pytest."""

import functools
import importlib
import threading
from pathlib import Path

import optree
import torch
import torch.nn.functional as F

import functrace as ft
from functrace import cuda
from functrace.ir.evaluate import evaluate
from tests.cuda.placement import as_if_on_gpu
from tests.cuda.programs import EXAMPLES, assert_close, labels, normal
from tests.support.programs import program_of, run


def moved(tree, device):
    return optree.tree_map(lambda x: x.to(device), tree)


def example(name, device):
    """Against eager on the CPU, which is the same on every machine. Twice, for the same bits."""
    f, make, reference = EXAMPLES[name]
    args, jitted = make(), ft.jit(f, backend="cuda")
    first, second = (moved(jitted(*moved(args, device)), "cpu") for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    assert_close(first, (reference or f)(*args))


def primitives(table, device):
    for case in importlib.import_module(f"tests.primitives.cases.{table}").CASES:
        if "cuda" not in case.devices:
            continue
        program = program_of(case.body, case.inputs)
        results = run(as_if_on_gpu(program, host_scalars=False), moved(case.inputs, device), "cuda")
        expected = evaluate(program, case.inputs)
        torch.testing.assert_close(
            moved(results, "cpu"), expected, equal_nan=True, msg=f"{case.name}: {{}}".format
        )


def unaligned_views(device):
    f, memory = ft.jit(lambda x: (x.softmax(1), x * 2), backend="cuda"), normal(5 * 136 + 3).to(device)
    view = memory[3:].view(5, 136)
    torch.testing.assert_close(f(view), f(view.clone()), rtol=0, atol=0)


def scalars_by_value(device):
    f = lambda x, rate, half, on: torch.where(on, x * (1 - rate) + half, x)
    jitted, x = ft.jit(f, backend="cuda"), normal(40)
    for rate, on in ((0.25, True), (1e-3, True), (0.5, False)):
        scalars = rate, torch.tensor(1.5, dtype=torch.float16), torch.tensor(on)
        assert_close(jitted(x.to(device), *scalars).cpu(), f(x, *scalars))


def backward(device):
    x, y = normal(33, 1025), labels(33, 1025)
    leaf = x.to(device, copy=True).requires_grad_()
    ft.jit(lambda x, y: F.cross_entropy(x, y), backend="cuda")(leaf, y.to(device)).backward()
    assert_close(leaf.grad.cpu(), torch.func.grad(F.cross_entropy)(x, y))


def recomputed_dropout(device):
    """After `manual_seed(0)`, a GPU generator's state is all zeros."""
    f, x, gradients = lambda x: F.dropout(x, 0.5).square().sum(), normal(8192).to(device), []
    for loss in (f, ft.remat(f)):
        torch.manual_seed(0)
        gradients.append(ft.jit(ft.grad(loss), backend="cuda")(x).cpu())
    assert gradients[0].any()
    assert_close(*gradients)


def _training(device, backend="cuda"):
    """A step that writes to its arguments, those arguments, and what a step makes of the table."""

    def loss(table, tokens):
        return F.cross_entropy(F.embedding(tokens, table).tanh(), tokens)

    def step(table, tokens, rate):
        value, gradient = ft.value_and_grad(loss)(table, tokens)
        table -= rate * gradient
        return value

    def after(table, tokens):
        return table.cpu() - 0.5 * torch.func.grad(loss)(table.cpu(), tokens.cpu())

    return ft.jit(step, backend=backend), normal(64, 64).to(device), labels(600, 64).to(device), after


def index_out_of_range(device):
    step, table, tokens, after = _training(device)
    before = table.clone()
    assert step(table, tokens + 2**33, 0.5).isnan() and torch.equal(table, before)
    try:
        cuda.synchronize()
    except IndexError:
        step(table, tokens, 0.5)
        assert_close(table.cpu(), after(before, tokens))
    else:
        raise AssertionError("no error was raised")


def another_thread(device):
    f, x, results = ft.jit(torch.sin, backend="cuda"), normal(100).to(device), []
    f(x)
    thread = threading.Thread(target=lambda: results.append(f(x)))
    thread.start()
    thread.join()
    assert_close(results, [x.sin()])


def no_synchronization(device):
    step, table, tokens, _ = _training(device, backend="auto")
    step(table, tokens, 0.5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(table, tokens, 0.25)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def side_stream(device):
    """A kernel on any other stream would read `x` before the products are done and it is filled."""
    f, x = ft.jit(lambda x: x * 2, backend="cuda"), torch.zeros(1 << 20, device=device)
    square, stream = torch.zeros(8192, 8192, device=device), torch.cuda.Stream(device)
    f(x)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        for _ in range(8):
            square = square @ square
        assert f(x.fill_(1)).eq(2).all()


def graph_capture(device):
    step, table, tokens, after = _training(device)
    step(table, tokens, 0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(table, tokens, 0.5)
    for _ in range(2):
        expected = after(table, tokens.copy_(labels(600, 64)))
        graph.replay()
        assert_close(table.cpu(), expected)


def every_device(device):
    f, x = ft.jit(lambda x: x.softmax(1), backend="cuda"), normal(4, 100)
    for index in range(torch.cuda.device_count()):
        assert_close(f(x.to(index)).cpu(), x.softmax(1))
        assert torch.cuda.current_device() == device.index


_TABLES = sorted(path.stem for path in (Path(__file__).parents[1] / "primitives/cases").glob("*.py"))
# These can also run on the emulator, which tests the checks themselves.
PORTABLE = {
    f.__name__: f for f in (unaligned_views, scalars_by_value, backward, index_out_of_range, another_thread)
}
CHECKS = {
    **{name: functools.partial(example, name) for name in EXAMPLES},
    **{f"{table} primitives": functools.partial(primitives, table) for table in _TABLES if table != "opaque"},
    **PORTABLE,
    **{
        f.__name__: f
        for f in (recomputed_dropout, no_synchronization, side_stream, graph_capture, every_device)
    },
}
