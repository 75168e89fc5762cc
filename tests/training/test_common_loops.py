"""Habits of the training loops that people write."""

import copy
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler

import functrace as ft
from tests.support.training import assert_trains_like_eager, batch, network, state_of

pytestmark = pytest.mark.counts_traces


def train(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()


def test_a_discriminator_with_constant_labels(backend):
    def script(wrap):
        model = network()

        @wrap
        def step(x):
            scores, labels = model(x).sigmoid(), torch.full((16, 3), 1.0)
            F.binary_cross_entropy(scores, labels).backward()
            return F.binary_cross_entropy(labels / 2, scores.detach())

        return step(batch()[0]), [p.grad for p in model.parameters()]

    assert_trains_like_eager(script, backend=backend)


def test_a_gradient_of_zeros_is_not_none():
    """Weight decay and the optimizer's state tell them apart."""

    def script(wrap):
        params = [nn.Parameter(torch.randn(3)) for _ in range(4)]
        optimizer = optim.AdamW(params, lr=0.1)

        @wrap
        def step():
            a, b, c, d = params
            loss = (a * b.round() + (c > 0) + d.sign()).sum()
            found = torch.autograd.grad(loss, [b, c], retain_graph=True, allow_unused=True)
            loss.backward()
            optimizer.step()
            return found

        return step(), params, [p.grad for p in params], optimizer.state_dict()["state"]

    assert_trains_like_eager(script)


def test_hooks_on_parameters_run_in_eagers_order():
    def script(wrap):
        layers = nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Conv1d(16, 16, 1), nn.BatchNorm1d(4)
        model = nn.Sequential(*layers, layers[0], nn.Linear(4, 3))
        for p in model.parameters():
            p.register_hook(lambda g: g + torch.randn(g.shape))
        wrap(lambda x, y: F.mse_loss(model(x), y).backward())(*batch())
        return [p.grad for p in model.parameters()]

    assert_trains_like_eager(script)


def test_a_parameters_hook_cannot_change_the_shape():
    p = torch.ones(3, requires_grad=True)
    p.register_hook(torch.sum)
    with pytest.raises(RuntimeError, match="hook has changed"):
        ft.jit(lambda: (p * p).sum().backward(), backend="torch")()


def test_totals_and_a_trainers_counts_are_kept():
    def script(wrap):
        model, total, examples = network(), 0.0, 0
        trainer = types.SimpleNamespace(optimizer=optim.SGD(model.parameters(), 0.1), global_step=0)

        @wrap
        def step(x, y):
            nonlocal total, examples
            total += train(model, trainer.optimizer, x, y) * x.size(0)
            examples += x.size(0)
            trainer.global_step += 1

        for _ in range(6):
            step(*batch())
        return torch.tensor(total / examples), trainer.global_step

    assert_trains_like_eager(script)


def test_a_schedule_in_a_numpy_array():
    def script(wrap):
        model = network()
        optimizer = optim.AdamW(model.parameters())
        step = wrap(lambda x, y: train(model, optimizer, x, y))
        for rate in np.linspace(0.02, 0.01, 6):
            optimizer.param_groups[0].update(lr=rate, weight_decay=rate * 2)
            step(*batch())
            assert optimizer.param_groups[0]["lr"] is rate
        return state_of(model, optimizer)

    assert_trains_like_eager(script)


@pytest.mark.parametrize(
    "schedule",
    [lambda x: lr_scheduler.CosineAnnealingLR(x, 10), lambda x: lr_scheduler.OneCycleLR(x, 0.1, 10)],
    ids=["annealing", "one cycle"],
)
def test_a_cosine_schedule_inside_the_step(schedule):
    def script(wrap):
        model = network()
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
        scheduler = schedule(optimizer)
        step = wrap(lambda x, y: (train(model, optimizer, x, y), scheduler.step()))
        for _ in range(8):
            step(*batch())
        return state_of(model, optimizer), scheduler.get_last_lr()

    assert_trains_like_eager(script)


@pytest.mark.sweep
def test_accumulation_with_accelerate():
    """It flips a flag that it also reads."""
    from accelerate import Accelerator

    def script(wrap):
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=3), network()
        model, optimizer = accelerator.prepare(model, optim.AdamW(model.parameters(), 0.01))

        @wrap
        def step(x, y):
            with accelerator.accumulate(model):
                accelerator.backward(F.mse_loss(model(x), y))
                optimizer.step()
                optimizer.zero_grad()

        flags = []
        for _ in range(20):
            step(*batch())
            flags.append(accelerator.sync_gradients)
        return flags, state_of(model, optimizer)

    assert_trains_like_eager(script, traces=7)


def test_a_flag_that_the_function_flips_has_a_trace_for_each_value():
    def script(wrap):
        state = {"is_odd": False}

        @wrap
        def step(x):
            state["is_odd"] = not state["is_odd"]
            return x + 1 if state["is_odd"] else -x

        return [(step(torch.ones(2)), state["is_odd"]) for _ in range(7)]

    assert_trains_like_eager(script, traces=2)


USES = {
    "read": (lambda s, g: setattr(s, "gradient", g), lambda s: None, lambda s: s.gradient * 2),
    "reset": (lambda s, g: setattr(s, "gradient", g), lambda s: setattr(s, "gradient", None), lambda s: None),
    "new list": (lambda s, g: s.log.append(g), lambda s: setattr(s, "log", []), lambda s: None),
    "in place": (lambda s, g: s.gradient.copy_(g), lambda s: None, lambda s: s.gradient * 2),
}


@pytest.mark.parametrize("on_module", [False, True])
@pytest.mark.parametrize("use", USES)
def test_a_step_that_uses_what_its_hooks_write_is_refused(use, on_module):
    """It would see the last step's gradient, or wipe out this one's."""
    (record, before, after), model = USES[use], network()
    seen = types.SimpleNamespace(gradient=torch.zeros(16, 8), log=[])
    optimizer, weight = optim.SGD(model.parameters(), 0.1), model[0].weight.clone()

    def hook(gradient):
        record(seen, gradient)

    if on_module:
        model[1].register_full_backward_hook(lambda module, _, gradients: hook(gradients[0]))
    else:
        model[1].register_forward_hook(lambda module, _, y: y.register_hook(hook) and None)

    def step(x, y):
        before(seen)
        train(model, optimizer, x, y)
        return after(seen)

    with pytest.raises(ft.errors.UnsupportedError, match="hook of this backward pass"):
        ft.jit(step, backend="torch")(*batch())
    assert torch.equal(model[0].weight, weight)


def test_a_step_that_misses_what_a_hook_stores_is_told_why():
    model, seen = network(), {}
    model[1].register_full_backward_hook(lambda module, _, gradients: seen.update(gradient=gradients[0]))
    with pytest.raises(KeyError) as error:
        ft.jit(lambda x: (model(x).sum().backward(), seen["gradient"]))(batch()[0])
    assert "run after the trace" in " ".join(error.value.__notes__)


def test_counting_the_correct_answers(backend):
    def script(wrap):
        model, correct, history = network(), 0, []
        optimizer = optim.Adam(model.parameters(), 0.01)

        @wrap
        def step(x, y):
            nonlocal correct
            hits = model(x).argmax(1).eq(y.argmax(1)).sum().item()
            train(model, optimizer, x, y)
            correct += hits
            history.append(len(x) - hits)
            return hits, 100 * hits / len(x)

        results = [step(*batch(64)) for _ in range(10)]
        assert {type(x) for x in (correct, *history, *(hits for hits, _ in results))} == {int}
        return results, correct, history

    assert_trains_like_eager(script, backend=backend)


@pytest.mark.parametrize(
    "use",
    [
        "n + 1, 2 - n, n * n, n / 4, 3 / n, n + 0.5, n * loss, loss - n, loss / n, loss**n, n + True, n + 2**70",
        "n // 2, 9 % n, n**2, -n, abs(n), n & 3, 1 << n, divmod(n, 2), round(n), float(n), int(n), n.bit_length()",
        "n > 2, 2.5 < n, loss < n, n == 3, bool(n), max(n, 1), f'{n:03d}{n}' == '0033', {n: 1}[n], isinstance(n, int)",
        "len(range(n)), x[:n], x[n], x.view(-1)[:n].view(n), torch.zeros(n), torch.arange(n), [0] * n, x.topk(n, 0)[0]",
        "x.long() + n, n * x.long(), x / n, torch.tensor(n), torch.tensor([n, loss]), torch.full((2,), n)",
        "x.long().__setitem__(0, n), int(np.int64(2) * n), int(np.sum([n, n])), copy.deepcopy(n), type(n) is int",
        "ft.grad(lambda a: a.sum() * n)(x), ft.vmap(lambda a, k: a * k, (0, None))(x, n), ft.jit(lambda k: k + 1)(n)",
    ],
    ids=["arithmetic", "as an int", "comparisons", "sizes", "operands", "elsewhere", "transforms"],
)
def test_a_count_is_an_int(use):
    def script(wrap):
        model, scope = network(), {"torch": torch, "np": np, "copy": copy, "ft": ft, "__name__": "loop"}
        optimizer, apply = optim.SGD(model.parameters(), 0.1), eval(f"lambda x, loss, n: ({use})", scope)
        step = wrap(lambda x, y: apply(x, train(model, optimizer, x, y), (y > 0).sum().item()))
        results = [step(torch.randn(16, 4), torch.eye(16, 3) * (torch.arange(3) < n)) for n in (3, 2, 3)]
        return results, [[isinstance(x, int) for x in each] for each in results]

    assert_trains_like_eager(script, traces=4)
