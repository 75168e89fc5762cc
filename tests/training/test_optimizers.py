"""torch's own optimizers, in a whole step under jit."""

import copy
import inspect
import io
import math
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import functrace as ft
from functrace.staging.gradients import Gradients
from tests.support.training import assert_trains_like_eager, batch, network, state_of

pytestmark = pytest.mark.counts_traces
DENSE = [x for x in optim.Optimizer.__subclasses__() if x.__module__.startswith("torch.optim")]
DENSE = [optim.AdamW, *(x for x in DENSE if x not in (optim.LBFGS, optim.SparseAdam, optim.AdamW))]
# Each optimizer gets those that it has, in its second parameter group.
OPTIONS = {
    "momentum": 0.9,
    "nesterov": True,
    "weight_decay": 0.1,
    "amsgrad": True,
    "centered": True,
    "lr_decay": 0.1,
}
FORMS = [
    pytest.param(cls, {form: True} if form else {}, id=f"{cls.__name__}-{form or 'plain'}")
    for cls in DENSE
    for form in ("", "foreach", "fused")
    if not form or form in inspect.signature(cls).parameters
]


def whole_step(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss, norm

    return step


def training(make, schedule=None, steps=20, dtype=torch.float32):
    def script(wrap):
        model = network(bias=False, dtype=dtype)
        optimizer = make(model)
        scheduler = schedule(optimizer) if schedule else None
        step, results = wrap(whole_step(model, optimizer)), []
        for _ in range(steps):
            results.append(step(*(x.to(dtype) for x in batch())))
            if scheduler:
                scheduler.step()
        return results, state_of(model, optimizer)

    return script


def in_groups(cls, form):
    options = {key: x for key, x in OPTIONS.items() if key in inspect.signature(cls).parameters}
    return lambda model: cls(
        [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.02, **options}],
        lr=0.01,
        **form,
    )


def staircase(optimizer):
    """The rate first changes after RAdam has changed its formula."""
    return lr_scheduler.StepLR(optimizer, 8, 0.5)


@pytest.mark.parametrize(("cls", "form"), FORMS)
def test_twenty_steps(cls, form):
    assert_trains_like_eager(training(in_groups(cls, form), staircase))


@pytest.mark.parametrize("cls", [optim.AdamW, optim.Adafactor], ids=lambda cls: cls.__name__)
def test_twenty_steps_in_kernels(cls):
    assert_trains_like_eager(training(in_groups(cls, {}), staircase), backend="cpu")


@pytest.mark.parametrize("cls", [optim.SGD, optim.RAdam], ids=lambda cls: cls.__name__)
def test_a_scheduler_that_also_sets_the_momentum(cls):
    schedule = lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=21)
    assert_trains_like_eager(training(lambda model: cls(model.parameters()), schedule))


@pytest.mark.parametrize(
    "make",
    [
        lambda params: optim.SGD(params, lr=torch.tensor(0.1), momentum=0.9),
        lambda params: optim.Adam(params, lr=torch.tensor(0.01), maximize=True),
        lambda params: optim.Adam(params, lr=torch.tensor(0.01), maximize=True, fused=True),
    ],
)
def test_a_rate_in_a_tensor(make):
    schedule = lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9)
    assert_trains_like_eager(training(lambda model: make(model.parameters()), schedule, steps=6))


def test_fused_steps_round_half_types_once():
    def script(wrap):
        w = nn.Parameter(torch.randn(64, dtype=torch.bfloat16))
        optimizer = optim.AdamW([w], lr=0.1, fused=True)
        step = wrap(lambda: optimizer.step())
        for _ in range(4):
            w.grad = torch.randn_like(w)
            step()
        return w, optimizer.state_dict()["state"]

    assert_trains_like_eager(script, rtol=0, atol=0)


def test_updates_are_in_place():
    model = network()
    optimizer = optim.AdamW(model.parameters())
    step = ft.jit(whole_step(model, optimizer))
    step(*batch())
    tensors = lambda: [
        *model.parameters(),
        *(x for state in optimizer.state.values() for x in state.values()),
    ]
    before = [(x, x.data_ptr(), x.clone()) for x in tensors()]
    for _ in range(3):
        step(*batch())
    for now, (then, address, value) in zip(tensors(), before, strict=True):
        assert now is then and now.data_ptr() == address and not torch.equal(now, value)


def test_checkpoints_pass_both_ways():
    def script(wrap):
        model = network()
        optimizer = optim.AdamW(model.parameters(), lr=0.01)
        twin = copy.deepcopy(model)
        other = optim.AdamW(twin.parameters())
        runs = [
            (model, optimizer, wrap(whole_step(model, optimizer))),
            (twin, other, whole_step(twin, other)),
        ]
        for source, target in (runs, runs[::-1], runs):
            for _ in range(3):
                source[2](*batch())
            torch.save([x.state_dict() for x in source[:2]], file := io.BytesIO())
            for owner, saved in zip(target, torch.load(io.BytesIO(file.getvalue())), strict=False):
                owner.load_state_dict(saved)
        return state_of(model, optimizer)

    assert_trains_like_eager(script)


def test_the_model_and_optimizer_as_arguments_and_batches_of_any_size():
    def step(model, optimizer, x, y):
        return whole_step(model, optimizer)(x, y)[0].item()

    def script(wrap):
        model, jitted, losses = network(), wrap(step), []
        optimizer = optim.Adam(model.parameters())
        scheduler = lr_scheduler.LinearLR(optimizer, total_iters=20)
        for rows in range(5, 15):
            losses.append(jitted(model, optimizer, *batch(rows)))
            scheduler.step()
        assert {type(x) for x in losses} == {float}
        return losses, state_of(model, optimizer)

    assert_trains_like_eager(script, rtol=1.3e-6, atol=1e-5)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation_inside_a_step(set_to_none):
    def script(wrap):
        model, log = network(), []
        optimizer = optim.AdamW(model.parameters(), lr=0.01)

        @wrap
        def step(xs, ys):
            for x, y in zip(xs.chunk(4), ys.chunk(4), strict=True):
                loss = F.mse_loss(model(x), y) / 4
                log.append(loss.item())
                loss.backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none)

        for _ in range(6):
            step(*batch())
        assert {type(x) for x in log} == {float}
        return log, state_of(model, optimizer)

    assert_trains_like_eager(script, rtol=1.3e-6, atol=1e-5)


def test_accumulation_across_calls():
    def script(wrap):
        model = network()
        optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        accumulate = wrap(lambda x, y: F.mse_loss(model(x), y).backward())
        update = wrap(lambda: (optimizer.step(), optimizer.zero_grad()))
        for count in range(1, 15):
            accumulate(*batch())
            if count % 3 == 0:
                update()
        return state_of(model, optimizer)

    assert_trains_like_eager(script)


@pytest.mark.parametrize(
    "average", [swa_utils.get_ema_multi_avg_fn(0.9), swa_utils.get_swa_multi_avg_fn(), None]
)
def test_averaged_models(average):
    def script(wrap):
        model = network()
        optimizer = optim.AdamW(model.parameters(), lr=0.01)
        averaged = swa_utils.AveragedModel(model, multi_avg_fn=average)
        step = wrap(lambda *data: (whole_step(model, optimizer)(*data), averaged.update_parameters(model)))
        for _ in range(6):
            step(*batch())
        return averaged.state_dict()

    assert_trains_like_eager(script)


class InPythonNumbers(optim.Optimizer):
    """As optimizers outside torch are written."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            state = self.state[p]
            if len(state) == 0:
                state.update(step=0, square=torch.zeros_like(p.data))
            state["step"] += 1
            state["square"].lerp_(p.grad.data**2, math.pow(state["step"], -0.8))
            rate = group["lr"] * math.sqrt(1 - 0.9 ** state["step"])
            p.data.addcdiv_(p.grad, state["square"].sqrt() + 1e-8, value=-rate)


def test_an_optimizer_that_counts_in_python():
    assert_trains_like_eager(training(lambda model: InPythonNumbers(model.parameters()), staircase))
    assert type(math.sqrt) is type(len) and "max" not in vars(inspect.getmodule(optim.ASGD))


def test_a_scheduler_inside_the_step():
    def script(wrap):
        model = network()
        optimizer = optim.AdamW(model.parameters(), lr=0.01)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
        step = wrap(lambda *data: (whole_step(model, optimizer)(*data), scheduler.step()))
        return [step(*batch()) for _ in range(8)], state_of(model, optimizer), scheduler.last_epoch

    assert_trains_like_eager(script)


def test_a_language_model_with_dropout_on_batches_of_any_length():
    import transformers

    def script(wrap):
        config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, n_positions=32)
        model = transformers.GPT2LMHeadModel(config).train()
        optimizer = optim.AdamW(model.parameters(), eps=1e-4)
        scheduler, losses = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 20), []

        @wrap
        def step(ids):
            output = model(ids, labels=ids)
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return output

        for length in (5, 9, 7, 12, 6):
            losses.append(step(torch.randint(50, (2, length))).loss)
            scheduler.step()
        return losses, state_of(model, optimizer)

    assert_trains_like_eager(script)


@pytest.mark.parametrize("form", [{}, {"fused": True}], ids=str)
def test_on_the_emulated_gpu(form, emulated_gpu):
    make = lambda params: optim.AdamW(params, 0.01, **form)
    assert_trains_like_eager(scaled_training(make, {2}, device="cuda", steps=4), backend="cuda")


class Counting(optim.SGD):
    def step(self):
        self.param_groups[0]["steps"] = self.param_groups[0].get("steps", 0) + 1
        super().step()


def scaled_training(make, overflows, unscales=True, device="cpu", steps=9):
    def script(wrap):
        model, scaler = network(), torch.amp.GradScaler(device, init_scale=4.0, growth_interval=3)
        optimizer = make(model.parameters())

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            scaler.scale(F.mse_loss(model(x), y)).backward()
            if unscales:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()

        states = []
        for count in range(steps):
            x, y = batch()
            step(x, y * (torch.inf if count in overflows else 1))
            states.append(copy.deepcopy((state_of(model, optimizer)[:3], scaler.state_dict())))
        return states

    return script


@pytest.mark.parametrize("unscales", [True, False])
@pytest.mark.parametrize("form", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_scaler_skips_steps_with_no_trace(form, unscales):
    assert_trains_like_eager(scaled_training(lambda x: optim.Adam(x, 0.01, **form), {3, 4, 7}, unscales))


def test_a_skipped_first_step_leaves_the_optimizer_empty():
    assert_trains_like_eager(scaled_training(lambda x: optim.SGD(x, 0.1, 0.9, 0.5), {0, 5}))


def test_a_skipped_step_changes_no_python_state():
    assert_trains_like_eager(scaled_training(lambda x: Counting(x, 0.1), {2, 5}), traces=9)


@pytest.mark.parametrize("cls", [optim.Adam, optim.LBFGS])
def test_closures(cls):
    def script(wrap):
        model = network(dtype=torch.float64)
        optimizer = cls(model.parameters(), lr=0.1, **({"max_iter": 3} if cls is optim.LBFGS else {}))

        @wrap
        def step(x, y):
            def closure():
                optimizer.zero_grad()
                loss = F.mse_loss(model(x.double()), y.double())
                loss.backward()
                return loss

            return optimizer.step(closure)

        return [step(*batch()) for _ in range(3)], state_of(model, optimizer)

    assert_trains_like_eager(script)


def test_sparse_gradients_are_refused_by_name():
    table = nn.Embedding(5, 3, sparse=True)
    optimizer = optim.SparseAdam(table.parameters())
    with pytest.raises(ft.errors.UnsupportedError, match="sparse gradient of an embedding"):
        ft.jit(lambda ids: table(ids).sum().backward())(torch.tensor([1]))
    bag = nn.EmbeddingBag(5, 3, sparse=True)
    with pytest.raises(ft.errors.DifferentiationError, match=r"embedding_bag.*sparse"):
        ft.jit(lambda ids: bag(ids).sum().backward())(torch.tensor([[1]]))
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(ft.errors.UnsupportedError, match=r"(?i)sparse"):
        ft.jit(lambda: optimizer.step())()
    assert not optimizer.state


@pytest.mark.parametrize("earlier_steps", [0, 3])
@pytest.mark.parametrize("error", [IndexError, KeyError], ids=["in the run", "in Python"])
def test_a_step_that_raises_changes_nothing(earlier_steps, error, backend):
    def script(wrap):
        model = network()
        optimizer = optim.AdamW(model.parameters(), lr=0.01)

        def step(x, labels, key):
            optimizer.zero_grad()
            F.cross_entropy(model(x), labels).backward()
            optimizer.step()
            return {"known": None}[key]

        jitted, labels = wrap(step), torch.tensor([0, 2])
        for _ in range(earlier_steps):
            jitted(torch.randn(2, 4), labels, "known")
        if jitted is not step:
            before = copy.deepcopy(state_of(model, optimizer)[:3])
            with pytest.raises(error):
                jitted(torch.ones(2, 4), *((labels + 5, "known") if error is IndexError else (labels, "new")))
            torch.testing.assert_close(state_of(model, optimizer)[:3], before, rtol=0, atol=0)
        for _ in range(4):
            jitted(torch.randn(2, 4), labels, "known")
        return state_of(model, optimizer)

    assert_trains_like_eager(script, traces=5, backend=backend)


def test_an_interrupt_after_the_first_update_keeps_its_state(monkeypatch):
    model = network()
    optimizer = optim.Adam(model.parameters())
    assign = Gradients.assign
    monkeypatch.setattr(
        Gradients, "assign", lambda *args: (signal.raise_signal(signal.SIGINT), assign(*args))[1]
    )
    with pytest.raises(KeyboardInterrupt):
        ft.jit(whole_step(model, optimizer))(*batch())
    assert [optimizer.state[p]["step"] for p in model.parameters() if p.grad is not None] == [1] * 4


def test_torchs_functional_form_is_traced_once():
    from torch.optim.adamw import adamw

    options = {
        "amsgrad": False,
        "beta1": 0.9,
        "beta2": 0.99,
        "weight_decay": 0.1,
        "eps": 1e-8,
        "maximize": False,
    }

    def script(wrap):
        step = wrap(lambda *state, rate: adamw(*state, lr=rate, **options))
        params, means, squares = ([make(3), make(2, 2)] for make in (torch.randn, torch.zeros, torch.zeros))
        counts = [torch.tensor(0.0), torch.tensor(0.0)]
        for count in range(1, 8):
            step(params, list(map(torch.randn_like, params)), means, squares, [], counts, rate=0.1 / count)
        return params, means, squares, counts

    assert_trains_like_eager(script, traces=1)


@pytest.mark.parametrize("name", ["sgd", "adamw", "rmsprop"])
def test_torchopt_is_traced_once(name):
    import torchopt

    def script(wrap):
        optimizer, params = getattr(torchopt, name)(lr=0.1), {"w": torch.randn(4, 3), "b": torch.zeros(3)}

        @wrap
        def step(params, state, x, y):
            grads = ft.grad(lambda p: F.mse_loss(x @ p["w"] + p["b"], y))(params)
            updates, state = optimizer.update(grads, state, params=params, inplace=False)
            return torchopt.apply_updates(params, updates, inplace=False), state

        state = optimizer.init(params)
        for _ in range(6):
            params, state = step(params, state, *batch())
        return params, state

    assert_trains_like_eager(script, traces=1)


def test_parameters_whose_counts_differ_take_their_own_branches():
    def script(wrap):
        model = network()
        optimizer = optim.RAdam(model.parameters(), lr=0.01)
        step = wrap(whole_step(model, optimizer))
        for count in range(8):
            step(*batch())
            optimizer.state[model[2].weight]["step"] += 2 * (count == 1)
        return state_of(model, optimizer)

    assert_trains_like_eager(script, traces=4)
