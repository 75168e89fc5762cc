"""Checks of `jit(cuda_graph=True)` for a real GPU, as functions of a device. The tests run them on the virtual one."""

import concurrent.futures
import contextlib
import copy
import functools
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import functrace as ft
from functrace import cuda
from functrace.backends.cuda.graphs.graph import Graph
from tests.cuda.on_gpu_models import assert_near
from tests.support.optimizers import adamw

graphed = functools.partial(ft.jit, cuda_graph=True)
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5, equal_nan=True)
CHECKS = {}


@contextlib.contextmanager
def replays():
    """Gives a list, with the graph of each replay inside."""
    seen, replay = [], Graph.replay
    with mock.patch.object(Graph, "replay", lambda graph, *args: seen.append(graph) or replay(graph, *args)):
        yield seen


def check(at_least):
    """A check that must replay so often, and warn of nothing that it does not expect.

    The count leaves room for the allocator: a temporary that stays at first and then moves costs a few replays.
    """

    def register(function):
        def run(device):
            ft.clear_caches()
            with replays() as seen, warnings.catch_warnings(action="error", category=RuntimeWarning):
                function(device)
            assert len(seen) >= at_least, f"only {len(seen)} replays"

        CHECKS[f"cuda_graph: {function.__name__.replace('_', ' ')}"] = run
        return function

    return register


def same_draws(device, ours, eager, calls=4):
    """Each of a run of calls gives what eager's does, and leaves the generator where that does."""
    runs = []
    for f in (ours, eager):
        torch.manual_seed(1)
        runs.append(
            [(f(), torch.cuda.get_rng_state(device), torch.rand(2, device=device)) for _ in range(calls)]
        )
        torch.manual_seed(2)
        runs[-1].append(f())
    assert_close(*runs)


@check(at_least=4)
def new_arguments_and_results_that_the_caller_owns(device):
    def f(x, w, row):
        return (x @ w + row).softmax(1), x.t(), (x > 0).sum()

    jitted, w = graphed(f), torch.randn(8, 8, device=device)
    rows = [torch.randn(9, device=device)[1:].expand(4, 8) for _ in range(5)]
    calls = [(torch.randn(4, 16, device=device)[:, ::2], w, row) for row in rows]
    assert_close([jitted(*args) for args in calls], [f(*args) for args in calls])


@check(at_least=6)
def numbers_that_change(device):
    def f(x, rate, count, on):
        return torch.where(on, x * (1 - rate) + count, x / rate), rate * 2, count + 1

    jitted, x = graphed(f), torch.randn(40, device=device)
    for step, rate in enumerate((0.5, 0.5, 0.25, 0.25, 0.0, -0.0, float("nan"))):
        numbers = rate, torch.tensor(step), torch.tensor(step < 3)
        assert_close(jitted(x, *numbers), f(x, *numbers))


@check(at_least=2)
def deterministic_mode(device):
    """There `torch.empty` fills its memory, and a graph would do that again after the copies."""
    jitted, xs = graphed(torch.mul), torch.randn(3, 8, device=device)
    torch.use_deterministic_algorithms(True)
    try:
        assert_close([jitted(x, 2.5) for x in xs], list(xs * 2.5))
    finally:
        torch.use_deterministic_algorithms(False)


@check(at_least=1)
def cpu_tensors(device):
    f = lambda x, host: (x * (host + torch.rand(4)).to(device), host.sum())
    x, host, jitted = torch.randn(4, device=device), torch.randn(4), graphed(f)
    same_draws(device, lambda: jitted(x, host), lambda: f(x, host))


@check(at_least=7)
def parameters_that_are_updated_or_replaced(device):
    model, x = nn.Linear(8, 8).to(device), torch.randn(4, 8, device=device)
    jitted, old = graphed(model), []
    with torch.no_grad():
        for step in range(14):
            model.weight += 1
            if step in (3, 9):
                old.append(model.bias.data)
                model.bias.data = torch.randn(8, device=device)
            if step == 6:
                old.append(model.weight)
                model.weight = nn.Parameter(torch.randn(8, 8, device=device))
            assert_close(jitted(x), model(x))


@check(at_least=3)
def writes_to_arguments(device):
    def f(kept, moving, cleared, count):
        kept += moving.sum()
        moving *= 2
        cleared.zero_()
        count += 1
        return kept * count

    jitted, runs = graphed(f), []
    for g in (jitted, f):
        kept, count = torch.ones(8, device=device), torch.tensor(0)
        fresh = [torch.full((2, 6), step + 1.0, device=device) for step in range(4)]
        cleared = [torch.ones(3, device=device) for _ in fresh]
        runs.append(
            [
                [g(kept, x[:, ::2], y, count) for x, y in zip(fresh, cleared, strict=True)],
                kept,
                fresh,
                cleared,
                count,
            ]
        )
    assert_close(*runs)


def _training(device, compile):
    torch.manual_seed(0)
    layers = nn.Embedding(16, 8), nn.BatchNorm1d(8), nn.Dropout(0.25), nn.Linear(8, 16)
    model = nn.Sequential(*layers).to(device)
    params, count = list(model.parameters()), torch.tensor(0.0)
    means, squares = ([torch.ones_like(x) for x in params] for _ in range(2))

    @compile
    def step(tokens, rate):
        loss = F.cross_entropy(model(tokens), tokens)
        gradients = torch.autograd.grad(loss, params)
        with torch.no_grad():
            adamw(params, gradients, means, squares, count, rate)
        return loss.detach()

    batches = torch.randint(16, (6, 12), device=device)
    return [step(tokens, 0.1 / (i + 1)) for i, tokens in enumerate(batches)], model.state_dict(), count


@check(at_least=5)
def a_training_step(device):
    assert_close(_training(device, graphed), _training(device, lambda f: f))


@check(at_least=4)
def fresh_draws(device):
    x, f = torch.randn(64, device=device), lambda x: (F.dropout(x), torch.randn_like(x))
    jitted = graphed(f)
    same_draws(device, lambda: jitted(x), lambda: f(x))


@check(at_least=3)
def draws_from_a_generator(device):
    generator = torch.Generator(device)
    f = lambda x: x + torch.rand(8, device=device, generator=generator)
    x, runs = torch.randn(8, device=device), []
    for g in (graphed(f), f):
        generator.manual_seed(3)
        runs.append([*(g(x) for _ in range(4)), generator.get_state()])
    assert_close(*runs)


def _noisy(x):
    return (F.dropout(x.sin()) * torch.rand_like(x)).square().sum()


def _gradient(f, x, **options):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(f(x), x, **options)[0]


@check(at_least=4)
def draws_that_remat_repeats(device):
    x, jitted = torch.randn(64, device=device), graphed(ft.grad(lambda x: ft.remat(_noisy)(x) * _noisy(x)))
    same_draws(device, lambda: jitted(x), lambda: _gradient(lambda x: _noisy(x) * _noisy(x), x))


@check(at_least=8)
def draws_that_backward_repeats(device):
    x, jitted = torch.randn(64, device=device), graphed(_noisy)
    for options in ({}, {"create_graph": True}):
        same_draws(device, *(functools.partial(_gradient, f, x, **options) for f in (jitted, _noisy)))


@check(at_least=8)
def draws_that_remat_repeats_in_a_separate_pass(device):
    x, jitted = torch.randn(64, device=device), graphed(lambda x: _noisy(x) * ft.remat(_noisy)(x))
    twice = lambda f: lambda x: f(x) + f(x * 2)
    same_draws(
        device,
        lambda: _gradient(twice(jitted), x),
        lambda: _gradient(twice(lambda x: _noisy(x) * _noisy(x)), x),
    )


@check(at_least=4)
def several_forward_passes_before_backward(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
    twin, batches = copy.deepcopy(model), torch.randn(4, 3, 8, device=device)
    for f in (graphed(model), twin):
        with torch.autocast("cuda", torch.bfloat16):
            losses = [f(x).float().square().sum() for x in batches]
        for loss in losses:
            loss.backward()
    assert_close(*([x.grad for x in each.parameters()] for each in (model, twin)), rtol=0.05, atol=0.05)


@check(at_least=4)
def an_index_out_of_range(device):
    @graphed
    def step(table, tokens):
        loss, gradient = ft.value_and_grad(lambda table: F.cross_entropy(table, tokens))(table)
        table -= gradient
        return loss

    table, tokens = torch.randn(4, 8, device=device), torch.arange(4, device=device)
    for _ in range(3):
        step(table, tokens)
    before = table.clone()
    assert step(table, tokens.add_(99)).isnan() and table.equal(before)
    try:
        step(table, tokens.sub_(99))
    except IndexError:
        assert_close(step(table, tokens), F.cross_entropy(before, tokens))
        cuda.synchronize()
    else:
        raise AssertionError("no error was raised")


@check(at_least=12)
def streams_and_threads(device):
    f = lambda x, rate: (x @ x).tanh() * rate
    jitted, xs = graphed(f), torch.randn(4, 32, 32, device=device) / 8
    expected = [f(x, 1.0 + i) for i, x in enumerate(xs)]
    for x in xs[:2]:
        jitted(x, 1.0)
    torch.cuda.synchronize(device)

    def work(i):
        with torch.cuda.stream(torch.cuda.Stream(device)):
            return [jitted(xs[i], 1.0 + i) for _ in range(3)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(4)))
    torch.cuda.synchronize(device)
    assert_close(results, [[y] * 3 for y in expected])


@check(at_least=1)
def inside_a_capture_or_a_transform(device):
    f = lambda x, rate: (x * rate).sin().sum()
    jitted, x, outer = graphed(f), torch.randn(3, 8, device=device), torch.cuda.CUDAGraph()
    for _ in range(2):
        jitted(x, 2.0)
    with torch.cuda.graph(outer):
        y = jitted(x, 3.0)
    x += 1
    assert_close(jitted(x, 4.0), f(x, 4.0))
    outer.replay()
    assert_close(y, f(x, 3.0))
    assert_close(ft.vmap(ft.grad(jitted), (0, None))(x, 2.0), 2 * (2 * x).cos())


@check(at_least=4)
def a_value_read(device):
    f = lambda x: x.sin() if x.sum() > 0 else x.cos()
    jitted, x = graphed(f), torch.ones(8, device=device)
    for _ in range(6):
        assert_close(jitted(x.neg_()), f(x))


@check(at_least=2)
def a_capture_that_fails(device):
    """An operator that waits for the device, with no tag to say so. Draws and other graphs work afterwards."""
    f = lambda x: torch.histc(x, 4) + torch.rand(4, device=device)
    x, jitted, other = torch.randn(64, device=device), graphed(f), graphed(_noisy)
    with warnings.catch_warnings(record=True, action="always") as caught:
        same_draws(device, lambda: jitted(x), lambda: f(x))
    assert ["the capture failed" in str(x.message) for x in caught] == [True], caught
    same_draws(device, lambda: other(x), lambda: _noisy(x))


def _model(name, device):
    """Whole steps, the gradient included, against `jit` with no graph."""
    from tests.models.architectures import ARCHITECTURES  # importing transformers takes seconds

    make_model, make_batch = ARCHITECTURES[name]
    model, batch = make_model().to(device).train(), {key: x.to(device) for key, x in make_batch().items()}
    params = {key: x.detach() for key, x in model.named_parameters()}

    def loss(params):
        with torch.autocast("cuda", torch.bfloat16):
            return torch.func.functional_call(model, params, (), batch).loss

    ours, plain = (compile(ft.value_and_grad(loss)) for compile in (graphed, ft.jit))
    with replays() as seen:
        for seed in range(3):
            results = []
            for step in (ours, plain):
                torch.manual_seed(seed)
                value, gradients = step(params)
                results.append({"loss": value, **gradients})
            assert_near(*results, torch.bfloat16)
    assert len(seen) == 2


MODELS = {f"cuda_graph: {name}": functools.partial(_model, name) for name in ("gpt2", "llama", "resnet")}
CHECKS |= MODELS
