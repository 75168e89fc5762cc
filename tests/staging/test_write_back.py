"""A function's writes are all carried out, or none is."""

import signal

import pytest
import torch
from torch.overrides import TorchFunctionMode

import functrace as ft


@ft.jit(backend="torch")
def step(a, b, c, by):
    for x in (a, b, c):
        x.add_(by)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_waits_for_the_last_write(presses):
    buffers, one = [torch.zeros(2) for _ in range(3)], torch.ones(())
    step(*buffers, one)
    handler = signal.getsignal(signal.SIGINT)

    class Pressing(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.copy_ and args[0] is buffers[1]:
                for _ in range(presses):
                    signal.raise_signal(signal.SIGINT)
            return function(*args, **kwargs or {})

    with pytest.raises(KeyboardInterrupt), Pressing():
        step(*buffers, one)
    assert [x.tolist() for x in buffers] == [[2.0, 2.0]] * 3
    assert signal.getsignal(signal.SIGINT) is handler and torch.is_grad_enabled()


def inference_tensor():
    with torch.inference_mode():
        return torch.zeros(2)


@pytest.mark.parametrize(
    "refusing",
    [
        inference_tensor,
        lambda: torch.zeros(2, requires_grad=True),
        lambda: (torch.zeros(4, requires_grad=True) * 1).chunk(2)[0],
    ],
)
def test_a_write_that_torch_refuses_leaves_the_others_undone(refusing):
    a, b = torch.zeros(2), torch.zeros(2)
    with pytest.raises(RuntimeError, match=r"[Ii]n-?place"):
        step(a, b, refusing(), torch.ones(()))
    assert not a.any() and not b.any()
