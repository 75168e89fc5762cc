"""Training steps of tiny models against eager on the same device, as plain functions of that device."""

import copy
import functools

import torch
from torch.func import functional_call

import functrace as ft

PRECISIONS = {"float32": None, "bfloat16 autocast": torch.bfloat16, "float16 autocast": torch.float16}
NAMES = ("llama", "resnet", "gpt2", "bert")


def assert_near(actual, expected, half=None, exact=None):
    """For dicts of tensors. A gradient is a sum that may cancel, so a small one is measured against the largest.

    A result may also be as far from `exact`, which is eager's in float32, as twice eager's own is.
    """

    def distance(x, y):
        return float((x.double() - y.double()).norm())

    tolerance = 2 * torch.finfo(half).eps if half else 1e-4
    floor = 1e-2 * max(float(x.double().norm()) for x in expected.values())
    for name, wanted in expected.items():
        got = actual[name]
        assert ft.TensorType.of(got) == ft.TensorType.of(wanted), name
        if not exact or not distance(got, exact[name]) <= 2 * distance(wanted, exact[name]):
            error = distance(got, wanted) / max(float(wanted.double().norm()), floor)
            assert error <= tolerance, f"{name} is off by {error:.2g}, over {tolerance:.2g}"


def _build(name, device):
    from tests.models.architectures import ARCHITECTURES  # importing transformers takes seconds

    make_model, make_batch = ARCHITECTURES[name]
    return make_model().to(device).train(), {key: x.to(device) for key, x in make_batch().items()}


def _autocast(half):
    return torch.autocast("cuda", half, enabled=half is not None)


def by_backward(model, batch, half):
    model.zero_grad()
    with _autocast(half):
        loss = model(**batch).loss
    loss.backward()
    return loss.detach(), {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def _assert_steps_agree(step, twin, batch, half):
    """Twice, with dropout on: the second call reuses the trace, and must draw anew."""
    for seed in range(2):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = by_backward(copy.deepcopy(twin), batch, None)[1]
            torch.manual_seed(seed)
            start = torch.cuda.get_rng_state()
            loss, gradients, state = step()
            end = torch.cuda.get_rng_state()
            torch.manual_seed(seed)
            expected_loss, expected = by_backward(twin, batch, half)
        assert torch.equal(end, torch.cuda.get_rng_state()), "the generator is not where eager leaves it"
        assert_near({"loss": loss}, {"loss": expected_loss}, half)
        # In another precision, dropout may have other masks.
        assert_near(gradients, expected, half, exact if torch.equal(start, end) else None)
        assert_near(state, twin.state_dict(), half)


def jitted_module(name, half, device):
    model, batch = _build(name, device)
    twin, jitted = copy.deepcopy(model), ft.jit(model, backend="cuda")
    _assert_steps_agree(lambda: (*by_backward(jitted, batch, half), model.state_dict()), twin, batch, half)


def jitted_gradient(name, half, device):
    model, batch = _build(name, device)

    def loss(params):
        with _autocast(half):
            return functional_call(model, params, (), batch).loss

    step = ft.jit(ft.value_and_grad(loss), backend="cuda")
    params = {key: x.detach() for key, x in model.named_parameters()}
    _assert_steps_agree(lambda: (*step(params), model.state_dict()), copy.deepcopy(model), batch, half)


CHECKS = {
    **{
        f"{name}, {precision}": functools.partial(jitted_module, name, half)
        for name in NAMES
        for precision, half in PRECISIONS.items()
    },
    **{
        f"gradient of {name}, bfloat16 autocast": functools.partial(jitted_gradient, name, torch.bfloat16)
        for name in NAMES[:2]
    },
}
