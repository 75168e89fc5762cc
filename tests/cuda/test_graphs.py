"""`jit(cuda_graph=True)`, on the virtual GPU."""

import gc
import pickle
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from tests.cuda import on_gpu_graphs as checks
from tests.cuda.emulator.device import waits
from tests.cuda.on_gpu_graphs import assert_close, graphed


@pytest.fixture(autouse=True)
def replays(gpu, monkeypatch):
    monkeypatch.delenv("FUNCTRACE_CUDA_DEBUG")
    with checks.replays() as seen, warnings.catch_warnings(action="error", category=RuntimeWarning):
        yield seen


def normal(*shape):
    return torch.randn(shape, device="cuda")


@pytest.mark.parametrize("name", [*(x for x in checks.CHECKS if x not in checks.MODELS), "cuda_graph: gpt2"])
def test_checks(gpu, name):
    checks.CHECKS[name](gpu.device)


def test_a_replay_launches_nothing_from_python_and_never_waits(gpu, replays):
    f, x = graphed(lambda x, rate: (x @ x).softmax(1) * rate), normal(4, 4)
    for _ in range(2):
        f(x, 1.0)
    before = len(gpu.launched), gpu.synchronizations, waits()
    f(x, 2.0)
    assert (len(gpu.launched), gpu.synchronizations, waits()) == before and len(replays) == 2


def test_only_tensors_that_keep_moving_are_copied(replays):
    f, w, xs = graphed(lambda w, x: w * x), normal(8), normal(8, 8)
    for x in xs[:3]:
        f(w, x)
    other = normal(8)
    for x in xs[3:]:
        assert_close(f(other, x), other * x)
    assert len(set(replays)) == 2 and [graph._moving for graph in replays] == [[1]] * 5


def test_captures_become_rare_however_tensors_move(replays):
    f, xs, old = graphed(lambda xs: torch.stack(xs).sum()), [normal(2) for _ in range(4)], []
    for step in range(60):
        if step % 4 == 3:
            old.append(xs[step // 4 % 4])
            xs[step // 4 % 4] = normal(2)
        assert_close(f(xs), torch.stack(xs).sum())
    assert len(set(replays)) <= 6


def test_a_setting_that_changes_kernels_is_not_replayed_over(replays):
    f, x = graphed(lambda x: x @ x), normal(4, 4)
    for _ in range(2):
        f(x)
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(4):
            f(x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert replays.count(replays[0]) == 1 and len(replays) == 3


def test_graphs_that_share_memory_can_take_turns(replays):
    fs, x = [lambda x: x.sin() * 2.5, lambda x: x.cos() * 3.5], normal(8)
    jitted = list(map(graphed, fs))
    assert_close([f(x) for _ in range(4) for f in jitted], [f(x) for _ in range(4) for f in fs])
    assert len(replays) == 6


def test_a_graph_from_inference_mode_serves_other_modes(replays):
    f, xs = graphed(lambda x: x * 2.5), normal(4, 8)
    with torch.inference_mode():
        assert all(f(x).is_inference() for x in xs[:2])
    for x in xs[2:]:
        assert_close(y := f(x), x * 2.5)
        assert not y.is_inference()
    assert len(replays) == 3


def test_clearing_the_caches_frees_graphs(replays):
    f, x = graphed(torch.sin), normal(4)
    for _ in range(2):
        f(x)
    graph = weakref.ref(replays.pop())
    ft.clear_caches()
    gc.collect()
    assert graph() is None
    assert_close([f(x) for _ in range(2)], [x.sin()] * 2)
    assert replays


def test_debugging_raises_from_the_replay_that_fails(replays, monkeypatch):
    monkeypatch.setenv("FUNCTRACE_CUDA_DEBUG", "1")
    f, x, index = graphed(lambda x, i: x[i]), normal(4), torch.arange(2, device="cuda")
    for _ in range(2):
        f(x, index)
    with pytest.raises(IndexError, match="10"):
        f(x, index.fill_(10))
    assert len(replays) == 2


def _decayed(xs, rate):
    return ft.scan(lambda total, x: (total * rate + x, None), xs[0], xs)[0]


def test_a_number_in_a_loop_is_fixed_by_a_capture_and_checked(replays):
    f, xs = graphed(_decayed), normal(3, 4)
    for rate in [0.5] * 3 + [0.25] * 4:
        assert_close(f(xs, rate), _decayed(xs, rate))
    assert len(replays) == 4
    with pytest.warns(RuntimeWarning, match="keeps changing"):
        for rate in (0.1, 0.2, 0.3, 0.4):
            assert_close(f(xs, rate), _decayed(xs, rate))


@torch.library.custom_op("graph_tests::double", mutates_args=())
def _double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


_double.register_fake(torch.empty_like)


def _printing(x):
    ft.debug.print("{}", x.sum())
    return x * 2


UNCAPTURED = {
    "cond waits": lambda x: ft.cond(x.sum() > 0, torch.sin, torch.cos, x),
    "while waits": lambda x: ft.while_loop(lambda x: x.abs().sum() < 50, lambda x: x * 2, x),
    "reads a value": lambda x: x.sin().cpu() * 2,
    "prints": _printing,
    "graph_tests.double may do more": _double,
    "waits for the GPU": lambda x: torch.linalg.inv(x + 9 * torch.eye(4, device="cuda")),
    "more than one device": lambda x: x.sin().to(1) * 2,
    "draws on the CPU": lambda x: ft.scan(lambda y, _: (y * torch.rand((), device="cpu"), None), x, x)[0],
    "copies a CPU tensor": lambda x: ft.scan(lambda y, _: (y + torch.arange(4.0).cuda(), None), x, x)[0],
}


@pytest.mark.parametrize("cause", UNCAPTURED)
def test_what_cannot_be_captured_runs_with_one_warning(cause, replays):
    f, xs = UNCAPTURED[cause], normal(3, 4, 4)
    jitted, runs = graphed(f), []
    with pytest.warns(RuntimeWarning, match=f"without a CUDA graph, because .*{cause}") as caught:
        for g in (jitted, ft.jit(f)):
            torch.manual_seed(0)
            runs.append([g(x) for x in xs])
    assert_close(*runs)
    assert len(caught) == 1 and caught[0].filename == __file__ and not replays


def test_attention_with_dropout(replays):
    q = normal(1, 2, 8, 8).half()
    f = lambda q: F.scaled_dot_product_attention(q, q, q, dropout_p=0.5).float().sum()
    jitted, plain = graphed(ft.grad(f)), ft.jit(ft.grad(f))
    checks.same_draws(q.device, lambda: jitted(q), lambda: plain(q))
    assert replays


def test_a_recurrent_network_is_captured_unless_it_has_dropout(replays):
    lstm, x = torch.nn.LSTM(4, 4, 2, dropout=0.5).cuda(), normal(3, 2, 4)
    jitted = graphed(lstm)
    with torch.no_grad():
        with pytest.warns(RuntimeWarning, match="cuDNN's dropout"):
            checks.same_draws(x.device, lambda: jitted(x), lambda: lstm(x))
        assert not replays
        assert_close([jitted.eval()(x) for _ in range(3)], [lstm(x)] * 3)
    assert len(replays) == 2


def test_a_budget_holds_a_loop_of_tiles(replays):
    f = lambda w, x: (x @ w).logsumexp(1).sum()
    jitted, w, xs = graphed(ft.grad(ft.remat(f, budget=40_000))), normal(8, 256), normal(3, 128, 8)
    assert_close([jitted(w, x) for x in xs], [torch.func.grad(f)(w, x) for x in xs], atol=1e-3)
    assert len(replays) == 2


def test_donated_arguments(replays):
    f, x = graphed(lambda x: x * 2 + 1, donate_argnums=0), torch.zeros(8, device="cuda")
    for _ in range(5):
        x = f(x)
    assert x.eq(31).all() and replays


def test_a_call_on_the_cpu_warns():
    with pytest.warns(RuntimeWarning, match="runs on the (cpu|torch) backend"):
        assert_close(graphed(torch.sin)(torch.ones(2)), torch.ones(2).sin())
    with pytest.raises(ValueError, match="needs the cuda backend"):
        graphed(torch.sin, backend="torch")


def test_the_option_survives_pickling(replays):
    f, x = pickle.loads(pickle.dumps(graphed(torch.nn.Tanh()))), normal(4)
    assert_close([f(x) for _ in range(2)], [x.tanh()] * 2)
    assert replays
