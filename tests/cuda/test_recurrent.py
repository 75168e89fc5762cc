import inspect
from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call

import functrace as ft
from functrace.errors import UnsupportedError
from tests.cuda import on_gpu_recurrent as checks
from tests.cuda.on_gpu_libraries import assert_close
from tests.cuda.recording import calls_of
from tests.support.eager import assert_raises_like_eager


@pytest.fixture
def gpu(gpu, monkeypatch):
    """What is checked here is between the kernels, and an unrolled network would take long to compile."""
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")


@pytest.mark.parametrize("name", checks.CHECKS)
def test_checks(gpu, name):
    check = checks.CHECKS[name]
    takes_backend = "backend" in inspect.signature(check).parameters
    check("cuda", **{"backend": "torch"} if takes_backend else {})


def test_with_kernels(gpu):
    checks.network("deep lstm", True, "cuda")
    checks.under_autocast("lstm", torch.float16, True, "cuda")


def test_a_modules_step_is_two_calls_on_its_own_buffer(gpu):
    module, x = checks.made(checks.NETWORKS["lstm"], "cuda")
    module.requires_grad_(False)
    calls = [call for call in calls_of(ft.grad(lambda x: module(x)[0].sum()), x) if "cudnn" in call.name]
    assert [call.name for call in calls] == ["_cudnn_rnn", "_cudnn_rnn_backward"]
    assert {call.tensors[1].data_ptr() for call in calls} == {module.weight_ih_l0.data_ptr()}


def test_an_optimizer_step_keeps_the_weights_in_their_buffer(gpu):
    def train(module, x):
        module.flatten_parameters()
        weights = list(module.parameters())
        gradients = torch.autograd.grad(checks.loss_of(module(x)), weights)
        with torch.no_grad():
            torch._foreach_add_(weights, gradients, alpha=-0.1)

    results = []
    with checks.cudnn(True):
        for wrap in (partial(ft.jit, backend="cuda"), lambda f: f):
            module, x = checks.made(checks.NETWORKS["lstm"], "cuda")
            step = wrap(partial(train, module))
            for _ in range(3):
                step(x)
            results.append([module(x)[0], *module.parameters()])
    assert_close(*results, roundings=64)


def test_turning_cudnn_off_traces_again(gpu):
    module, x = checks.made(checks.NETWORKS["lstm"], "cuda")
    jitted = ft.jit(module)
    for enabled, dtype in ((True, torch.float16), (False, torch.bfloat16)) * 2:
        with checks.cudnn(enabled), torch.autocast("cuda", torch.bfloat16):
            assert jitted(x)[0].dtype == module(x)[0].dtype == dtype


def test_a_function_may_turn_cudnn_on_for_itself(gpu):
    module, x = checks.made(checks.NETWORKS["lstm"], "cuda")
    f = checks.cudnn(True)(lambda x: module(x)[0])
    with checks.cudnn(False):
        assert_close(checks.step(ft.jit(f), module, x), checks.step(f, module, x), roundings=64)
        assert not torch.backends.cudnn.enabled


def test_gradients_under_the_callers_modes(gpu):
    module, x = checks.made(checks.NETWORKS["gru"], "cuda")
    expected, jitted = checks.step(module, module, x), ft.jit(module)
    with torch.inference_mode():
        assert_close([ft.grad(lambda x: checks.loss_of(module(x)))(x.clone())], expected[2:3], roundings=64)
    checkpointed = lambda x: torch.utils.checkpoint.checkpoint(jitted, x, use_reentrant=False)
    assert_close(checks.step(checkpointed, module, x), expected, roundings=64)


def test_a_pullback_can_run_twice(gpu):
    module, x = checks.made(partial(nn.LSTM, 4, 5, 2, dropout=0.5), "cuda")
    module.requires_grad_(False)
    y, pullback = ft.vjp(lambda x: module(x)[0], x)
    assert_close(pullback(y.detach()), pullback(y.detach()), roundings=0)


def test_a_read_sees_the_masks_of_the_result(gpu):
    module, x = checks.made(partial(nn.GRU, 4, 5, 2, dropout=0.5), "cuda")

    def loss(x):
        total = checks.loss_of(module(x))
        return total * total.item()

    results = []
    for gradient in (ft.grad(loss), lambda x: torch.autograd.grad(loss(x.requires_grad_()), x)[0]):
        torch.manual_seed(1)
        results.append([gradient(x), gradient(x)])
    assert_close(*results, roundings=64)


def test_a_changed_read_after_hidden_masks_raises(gpu):
    module, x = checks.made(partial(nn.GRU, 4, 5, 2, dropout=0.5), "cuda")
    f = ft.jit(lambda x, limit: x if module(x)[0].sum() > limit else -x)
    f(x, torch.tensor(-99.0))
    with pytest.raises(UnsupportedError, match="cannot repeat"):
        f(x, torch.tensor(99.0))


@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_operands_that_do_not_fit_raise_as_in_eager(gpu):
    module, x = checks.made(checks.NETWORKS["gru"], "cuda")
    state = torch.zeros(2, 2, 5, dtype=torch.float64, device="cuda")
    assert_raises_like_eager(lambda x, state: module(x, state), x, state)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_the_plan_for_an_absent_gpu_does_not_grow_with_the_sequence(dropout):
    module = nn.LSTM(64, 64, 2, dropout=dropout)
    weights = {name: ft.TensorType(x.shape, x.dtype, "cuda") for name, x in module.named_parameters()}

    def loss(weights, x):
        with torch.autocast("cuda", torch.bfloat16):
            y = functional_call(module, weights, x)[0]
        assert y.dtype == torch.float16
        return y.float().sum()

    x = ft.TensorType((1000, 8, 64), torch.float32, "cuda")
    names = [equation.primitive.name for equation in ft.make_ir(ft.grad(loss))(weights, x).equations]
    assert names.count("rnn") == names.count("rnn_backward") == 1 and "matmul" not in names
    assert "rnn_backward" in str(ft.explain(ft.grad(loss), weights, x, backend="cuda"))


def test_explain_reads_a_networks_gradient_on_the_host():
    module, x = checks.made(partial(nn.GRU, 4, 5, 2, dropout=0.5), "cpu")
    gradient = ft.grad(lambda x: module(x)[0].sum())
    f = lambda x: x.sin() if gradient(x).abs().sum() > 0 else x.cos()
    assert "sin" in str(ft.explain(f, x, backend="cuda"))
