"""remat(budget=...): what it accepts, what it bounds, and what it reports."""

import pickle
import re

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from benchmarks import budget as models
from benchmarks import workloads
from functrace.backends.cpu import arena
from functrace.errors import BudgetError
from functrace.functions.remat import budget_in_bytes
from functrace.staging import pytrees
from tests.support.budgets import assert_fits, loops_in, minimum_budget, unlimited_peak
from tests.support.eager import assert_same, seeded

MIB = 1 << 20
ROWS, WIDTH = 256, 32
LAYER = ROWS * WIDTH * 8


def chain(weights, h):
    """Each layer mixes the rows, so that only recomputation can save memory."""
    for w in weights:
        h = h + torch.tanh((h - h.mean(0)) @ w)
    return h.square().mean()


def chain_inputs(depth=24):
    weights = [torch.randn(WIDTH, WIDTH, dtype=torch.float64) / WIDTH for _ in range(depth)]
    return weights, torch.randn(ROWS, WIDTH, dtype=torch.float64)


@pytest.mark.parametrize(
    ("budget", "size"),
    [
        (0, 0),
        (4096, 4096),
        (2e9, 2 * 10**9),
        ("1.5GiB", 3 << 29),
        ("512 MB", 512 * 10**6),
        (" 2kib ", 2048),
        ("77", 77),
    ],
)
def test_sizes(budget, size):
    assert budget_in_bytes(budget) == size


@pytest.mark.parametrize(
    "budget", [-1, "-1MiB", "", "MiB", "lots", "1 MiBs", "5iB", 0.5, float("nan"), True, [1]]
)
def test_a_bad_budget_is_refused_at_once(budget):
    with pytest.raises(ValueError, match="budget"):
        ft.remat(chain, budget=budget)


def test_a_budget_that_cannot_be_met(backend):
    args, state = chain_inputs(6), torch.get_rng_state()
    noisy = lambda weights, h: chain(weights, F.dropout(h))
    with pytest.raises(
        BudgetError, match=r"(?s)f64\[256,32\](@cuda:0)? from .*test_budget.py:\d+ in chain"
    ) as refused:
        ft.grad(ft.remat(noisy, budget="1KiB"))(*args)
    assert torch.equal(torch.get_rng_state(), state)
    minimum = refused.value.minimum
    assert str(minimum) in str(refused.value) and pickle.loads(pickle.dumps(refused.value)).minimum == minimum
    assert_fits(ft.grad, noisy, minimum, *args)


def test_an_ample_budget_changes_nothing():
    args = chain_inputs(4)
    plain, limited = (ft.explain(ft.grad(f), *args) for f in (chain, ft.remat(chain, budget="1GiB")))
    assert limited.steps == plain.steps and limited.peak_bytes == plain.peak_bytes


def test_less_memory_costs_more_recomputation_and_the_same_bits(backend):
    args = chain_inputs()
    reports = [assert_fits(ft.grad, chain, layers * LAYER, *args) for layers in (30, 10)]
    assert 0 < reports[0].extra_operations < reports[1].extra_operations < reports[1].operations
    assert max(value.times for value in reports[1].recomputed) > 1
    assert "times" in repr(reports[1]) and "memory over time" in repr(reports[1])
    assert max(reports[1].memory) <= reports[1].peak_bytes
    limited = ft.jit(ft.grad(ft.remat(chain, budget=10 * LAYER)))
    assert_same(limited(*args), ft.jit(ft.grad(chain))(*args), rtol=0, atol=0)


def test_a_long_chain_is_checkpointed_about_binomially():
    loss, weights, data = models.coupled_net()
    report = ft.explain(ft.grad(ft.remat(loss, budget="128MiB")), weights, *data)
    assert sum(value.times for value in report.recomputed if value.primitive == "matmul") <= 3.2 * len(
        weights
    )


def squared_norm(tree):
    return sum(x.square().sum() for x in tree)


TRANSFORMS = {
    "vmap": lambda f: lambda w, h: ft.vmap(ft.grad(f), (None, 0))(w, h.view(2, -1, WIDTH)),
    "grad of vmap": lambda f: ft.grad(lambda w, h: ft.vmap(f, (None, 0))(w, h.view(2, -1, WIDTH)).sum()),
    "grad of grad": lambda f: ft.grad(lambda w, h: squared_norm(ft.grad(f)(w, h))),
    "jvp of grad": lambda f: lambda w, h: ft.jvp(lambda w: ft.grad(f)(w, h), (w,), (w,))[1],
    "traced vjp": lambda f: lambda w, h: ft.vjp(f, w, h)[1](h[0, 0]),
    "policy inside": lambda f: ft.grad(ft.remat(f, policy=ft.policies.everything_saveable)),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_the_budget_is_for_the_final_program(transform, monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")
    args = chain_inputs(16)
    assert_fits(transform, chain, unlimited_peak(transform, chain, *args) // 2, *args)


def test_a_budget_around_a_part_bounds_that_part(backend):
    weights, h = chain_inputs()

    def layers(weights, h):
        for w in weights:
            h = h + torch.tanh((h - h.mean(0)) @ w)
        return h

    def model(wrap):
        def f(weights, h):
            h = wrap(layers)(weights[12:], wrap(layers)(weights[:12], h))
            return (h @ h.t()).softmax(1).square().sum()  # eight layers' worth in each value

        return ft.grad(f)

    limited, plain = model(lambda f: ft.remat(f, budget=10 * LAYER)), model(lambda f: f)
    report = ft.explain(limited, weights, h)
    assert 10 * LAYER < report.peak_bytes < ft.explain(plain, weights, h).peak_bytes - 20 * LAYER
    assert {value.line.function for value in report.recomputed if value.primitive == "matmul"} == {"layers"}
    assert_same(limited(weights, h), plain(weights, h))


def test_budgets_nest():
    args = chain_inputs(12)
    for inner, outer in ((12, 20), (20, 12)):
        report = assert_fits(ft.grad, ft.remat(chain, budget=inner * LAYER), outer * LAYER, *args)
        assert report.peak_bytes <= 12 * LAYER


@pytest.mark.parametrize("layers", [12, 1000])
def test_what_a_grad_fn_holds_counts(layers, backend):
    weights, h = chain_inputs()
    noisy = lambda weights, h: chain(weights, F.dropout(h))
    for w in weights:
        w.requires_grad_()
    loss = seeded(ft.remat(noisy, budget=layers * LAYER), weights, h)
    arguments = {x.data_ptr() for x in (*weights, h)}
    held = sum(x.nbytes for x in loss.grad_fn.saved_tensors if x.data_ptr() not in arguments)
    assert held > 24 * LAYER if layers == 1000 else held < LAYER
    assert_same(torch.autograd.grad(loss, weights), torch.autograd.grad(seeded(noisy, weights, h), weights))


def test_a_pullback_that_cannot_fit_is_refused_before_the_forward_pass():
    args, one = chain_inputs(8), torch.ones((), dtype=torch.float64)
    forward_only = minimum_budget(lambda f: f, chain, *args)
    with pytest.raises(BudgetError) as refused:
        ft.vjp(ft.remat(chain, budget=forward_only), *args)
    _, pullback = ft.vjp(ft.remat(chain, budget=refused.value.minimum), *args)
    assert_same(pullback(one), ft.grad(chain, (0, 1))(*args))


def test_linearize():
    args = chain_inputs(8)
    _, pushforward = ft.linearize(ft.remat(chain, budget=12 * LAYER), *args)
    assert_same(pushforward(*args), ft.jvp(chain, args, args)[1])


def test_a_larger_pool_is_not_kept(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "cpu")
    args = chain_inputs()
    ft.grad(chain)(*args)
    ft.grad(ft.remat(chain, budget=10 * LAYER))(*args)
    assert 0 < sum(pool.size for pool in arena.idle) <= 10 * LAYER


def test_the_model_bounds_what_torch_allocates(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")
    args, step = chain_inputs(), ft.jit(ft.grad(ft.remat(chain, budget=10 * LAYER)))
    results = sum(x.nbytes for x in step(*args))
    with torch.profiler.profile(profile_memory=True) as profile:
        step(*args)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    allocated = (
        torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()
    )
    planned = ft.explain(step, *args).peak_bytes
    assert planned - LAYER <= allocated <= planned + results


# Splitting


def in_float64(workload):
    loss, params, data = workload
    widen = lambda x: x.double() if x.is_floating_point() else x
    leaves, tree = pytrees.flatten((params, *data))
    return loss, *tree.unflatten(list(map(widen, leaves)))


def head(loss):
    _, params, (labels,) = workloads.lm_head(rows=509, width=16, vocab=1000)
    return lambda p, y: loss(F.linear(p["h"], p["w"]), y), params, (labels,)


def two_heads(logits, y):
    return F.kl_div(logits.log_softmax(1), (logits.detach() / 2).softmax(1), reduction="batchmean")


SPLIT = {
    "cross entropy": lambda: head(
        lambda logits, y: F.cross_entropy(logits, y, ignore_index=3, label_smoothing=0.1)
    ),
    "a total that the gradient needs": lambda: head(lambda logits, y: logits.logsumexp(1).sum().log()),
    "distillation": lambda: head(two_heads),
    "deep_net": lambda: workloads.deep_net(rows=2048, depth=3, width=32),
    "gpt": lambda: workloads.gpt(layers=1, width=32, heads=2, batch=16, length=32, vocab=64),
    "one long text": lambda: workloads.gpt(layers=2, width=8, heads=2, batch=1, length=128, vocab=4096),
    "unet": lambda: models.unet(batch=8, size=32, width=4, levels=1),
}


@pytest.mark.parametrize("name", SPLIT)
def test_work_is_split_along_an_independent_axis(name, backend):
    loss, *args = in_float64(SPLIT[name]())
    report = assert_fits(ft.value_and_grad, loss, unlimited_peak(ft.value_and_grad, loss, *args) // 4, *args)
    assert "tiled" in loops_in(report)


def test_half_precision_pieces_are_added_in_float32():
    x, w = torch.rand(8192, 8).bfloat16(), torch.rand(8, 64).bfloat16()
    report = assert_fits(ft.grad, lambda w, x: (x @ w).square().sum(), 16384, w, x)
    assert loops_in(report) == ["tiled"]


def test_a_check_in_a_piece_still_raises(backend):
    loss, params, (labels,) = workloads.lm_head(rows=512, width=16, vocab=1000)
    labels[-1] = 1000
    with pytest.raises(IndexError, match=r"workloads.py:\d+"):
        ft.grad(ft.remat(loss, budget="1MiB"))(params, labels)


@pytest.mark.parametrize(
    ("name", "budget"), [("deep_net", 96), ("lm_head", 128), ("gpt", 60), ("unet", 50), ("long_scan", 64)]
)
def test_the_benchmarks_are_planned_within_their_budgets(name, budget):
    loss, params, data = models.WORKLOADS[name]()
    report = ft.explain(ft.value_and_grad(ft.remat(loss, budget=budget * MIB)), params, *data)
    assert report.peak_bytes <= budget * MIB
    assert name == "long_scan" or report.extra_operations < 0.05 * report.operations


# Loops


def stepped(step, reverse=False, length=60):
    def f(w, h):
        last, ys = ft.scan(
            lambda h, t: step(w, h, t), h, torch.linspace(0, 1, length).double() * w[0, 0], reverse=reverse
        )
        return last.square().sum() + (0 if ys is None else ys.sin().sum())

    return f


SCANS = {
    "plain": stepped(lambda w, h, t: (torch.tanh(h @ w + t), None)),
    "reversed, with outputs": stepped(lambda w, h, t: (torch.tanh(h @ w + t), h.mean(0)), reverse=True),
    "dropout": stepped(lambda w, h, t: (h + F.dropout(torch.tanh(h @ w + t), 0.2) / 9, None)),
    "nested": stepped(
        lambda w, h, t: (ft.fori_loop(0, 30, lambda i, h: torch.tanh(h @ w + t), h), None), length=30
    ),
}


@pytest.mark.parametrize("name", SCANS)
def test_a_scan_keeps_only_snapshots(name, backend):
    (w,), h = chain_inputs(1)
    transform = lambda f: lambda *args: (ft.value_and_grad(f, (0, 1))(*args), torch.rand(3))
    budget = (28 if name == "nested" else 18) * LAYER
    report = assert_fits(transform, SCANS[name], budget, w * 5, h)
    assert "revolve" in loops_in(report) and max(value.times for value in report.recomputed) > 1


def test_a_scan_under_backward():
    (w,), h = chain_inputs(1)
    expected = ft.grad(SCANS["plain"])(w, h)
    ft.remat(SCANS["plain"], budget=18 * LAYER)(w.requires_grad_(), h).backward()
    assert_same(w.grad, expected)


def test_a_budget_inside_a_loop_is_for_one_step():
    weights, h = chain_inputs(12)

    def model(wrap):
        return ft.grad(
            lambda weights, h: ft.fori_loop(0, 3, lambda i, h: h / wrap(chain)(weights, h), h).sum()
        )

    limited = model(lambda f: ft.remat(f, budget=10 * LAYER))
    assert (
        ft.explain(limited, weights, h).peak_bytes < (10 + 14) * LAYER
    )  # with the loop's stacks and carries
    assert_same(limited(weights, h), model(lambda f: f)(weights, h))
    with pytest.raises(BudgetError):
        ft.explain(model(lambda f: ft.remat(f, budget=LAYER)), weights, h)


def test_a_little_more_than_the_minimum_takes_few_pieces():
    def loss(w, xs):
        step = lambda h, x: (h := ((h @ w + x).tanh() @ w).tanh(), h.square().sum())
        return ft.scan(step, xs[0], xs)[1].sum()

    args = torch.randn(64, 64) / 8, torch.randn(20, 256, 64)
    with pytest.raises(BudgetError) as refusal:
        ft.explain(ft.grad(ft.remat(loss, budget=1)), *args)
    report = ft.explain(ft.grad(ft.remat(loss, budget=int(1.3 * refusal.value.minimum))), *args)
    assert 1 < max(map(int, re.findall(r"in (\d+) pieces", str(report)))) <= 16


def two_outputs(w, ids):
    h = F.embedding(ids, w).tanh()
    return F.cross_entropy(h @ w.T, ids) + F.cross_entropy(F.linear(h.sin(), w), ids.roll(1))


def two_lookups(w, ids):
    return F.cross_entropy(F.linear(F.embedding(ids, w) * F.embedding(ids.flip(0), w, padding_idx=0), w), ids)


@pytest.mark.parametrize("loss", [models.tied_head(1, 1, 1)[0], two_outputs, two_lookups])
def test_a_tied_weight_takes_less_than_one_more_gradient(loss, backend):
    _, w, (ids,) = models.tied_head(2003, 96, 64)
    w = w.double()
    report = assert_fits(ft.value_and_grad, loss, w.nbytes // 2, w, ids)
    assert report.extra_operations < 0.01 * report.operations
    fitted = ft.jit(ft.remat(loss, budget=w.nbytes // 2))
    w.requires_grad_()
    assert_same(*(torch.autograd.grad(f(w, ids), w) for f in (fitted, loss)))


@pytest.mark.parametrize("rows", [512, 8192])
def test_a_tied_embedding_of_gpt2s_size_fits(rows):
    loss = models.tied_head(1, 1, 1)[0]
    args = ft.TensorType((50257, 768), torch.float32), ft.TensorType((rows,), torch.int64)
    assert ft.explain(ft.value_and_grad(ft.remat(loss, budget="128MiB")), *args).peak_bytes <= 128 * MIB
