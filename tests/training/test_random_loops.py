"""Training loops drawn at random: some statements are in a jitted step, and others come between its calls."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from tests.support.training import assert_trains_like_eager, batch, network, state_of

OPTIMIZERS = [
    lambda params: optim.SGD(params, 0.05),
    lambda params: optim.SGD(params, 0.05, momentum=0.9, nesterov=True, foreach=True),
    lambda params: optim.Adam(params, 0.01, eps=1e-3, weight_decay=0.1),
    lambda params: optim.AdamW(params, 0.01, eps=1e-3, fused=True),
    lambda params: optim.NAdam(params, 0.01, eps=1e-3, foreach=True),
]
ANYWHERE = [
    *["loss = F.mse_loss(model(x), y); loss.backward(); out.append(loss)"] * 4,
    *["optimizer.step()"] * 3,
    "optimizer.zero_grad()",
    "optimizer.zero_grad(set_to_none=False)",
    "model[0].zero_grad()",
    "model[0](x).sin().mean().backward()",
    "F.mse_loss(model(x), y).backward(inputs=[model[2].bias])",
    "out.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3).item())",
    "model[2].bias.grad = y.mean(0)",
    "model[2].bias.grad = model[2].bias.detach()",
    "model[0].bias.grad = model[0].weight.grad[:, 0] if model[0].weight.grad is not None else None",
    "out.append(model[2].weight.grad)",
    "if model[2].weight.grad is not None: kept.append(model[2].weight.grad)",
    "model[2].weight.data.mul_(0.9)",
    "model[0].weight.requires_grad_(False)",
    "model[0].weight.requires_grad_(True)",
    "out.append(model(x).sum())",
]
BETWEEN = [
    *["pass"] * 20,
    "optimizer.param_groups[0]['lr'] *= 0.9",
    "optimizer.param_groups[0]['weight_decay'] = 0.05",
    "optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))",
    "optimizer.state.clear()",
    "model[0].bias.data = model[0].bias.data.clone()",
]


def random_loop(seed):
    draw = random.Random(seed)
    make = draw.choice(OPTIMIZERS)
    # Torch's foreach loops read overlapping tensors in another order than its fused kernels do.
    usable = [line for line in ANYWHERE if make is OPTIMIZERS[0] or not ("detach" in line or ":, 0" in line)]
    body = "\n    ".join(["out = []", *draw.choices(usable, k=draw.randint(2, 6)), "return out"])
    between = draw.choices(BETWEEN + usable, k=8)

    def script(wrap):
        model = network(dtype=torch.float64)
        scope = {"model": model, "optimizer": make(model.parameters()), "kept": [], "out": []}
        scope |= {"F": F, "nn": nn, "copy": copy, "__name__": "loop"}
        exec(f"def step(x, y):\n    {body}", scope)
        step, seen = wrap(scope["step"]), []
        for line in between:
            scope["x"], scope["y"] = (x.double() for x in batch())
            seen.append([step(scope["x"], scope["y"]), scope["kept"][:]])
            exec(line, scope)
        return seen, state_of(model, scope["optimizer"])

    return script


@pytest.mark.filterwarnings("ignore:jit keeps tracing")
@pytest.mark.parametrize("seed", [pytest.param(x, marks=[pytest.mark.sweep] * (x >= 5)) for x in range(200)])
def test_a_random_loop(seed):
    assert_trains_like_eager(random_loop(seed), traces=8, backend="cpu" if seed % 4 == 3 else "torch")
