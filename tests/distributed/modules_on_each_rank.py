"""What each of two processes runs of tensor parallelism and FSDP2."""

import functools

import pytest
import torch
from torch.distributed._composable import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel

import functrace as ft
from functrace.errors import BudgetError, UnsupportedError
from functrace.jitting.new_entries import Attempt
from tests.distributed.models import (
    WORDS,
    assert_trains_like_one_process,
    each_block,
    llama,
    loss_of,
    net,
    parallel_llama,
    parallel_net,
    whole,
)
from tests.distributed.ranks import RANK, few
from tests.support.eager import assert_same

pytestmark = pytest.mark.counts_traces


@pytest.fixture(scope="module")
def mesh():
    return init_device_mesh("cpu", (2,))


@pytest.fixture(autouse=True)
def traces(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")
    log, real = [], Attempt.trace
    monkeypatch.setattr(Attempt, "trace", lambda *args, **kwargs: log.append(None) or real(*args, **kwargs))
    return log


# Each takes the model, and the function that parallelizes it. Then comes the number of traces.
PARALLEL = {
    "jit last": (lambda m, tp: ft.jit(tp(m)), 1),
    "jit first": (lambda m, tp: tp(ft.jit(m)), 1),
    "jit of each block last": (lambda m, tp: each_block(tp(m), ft.jit), 2),
    "jit of each block first": (lambda m, tp: tp(each_block(m, ft.jit)), 2),
    "remat of each block": (lambda m, tp: ft.jit(each_block(tp(m), ft.remat)), 1),
    "remat alone": (lambda m, tp: ft.remat(tp(m)), 0),
}


@pytest.mark.parametrize("by_sequence", few([False, True], True))
@pytest.mark.parametrize("order", few(PARALLEL, "jit first", "jit of each block last"))
def test_tensor_parallelism(mesh, order, by_sequence, traces):
    arrange, count = PARALLEL[order]
    parallel = functools.partial(parallel_net, mesh=mesh, by_sequence=by_sequence)
    assert_trains_like_one_process(net(), lambda m: arrange(m, parallel))
    assert len(traces) == count


def test_jit_of_the_parallel_layers_themselves(mesh):
    """Their hooks then run in eager, and hand over DTensors that are Partial, masked or in flight."""

    def distribute(model):
        model = parallel_net(model, mesh)
        for parent in (model, *(x.mlp for x in model.layers)):
            for name in {"embed", "head", "up", "down"} & dict(parent.named_children()).keys():
                setattr(parent, name, ft.jit(getattr(parent, name)))
        return model

    assert_trains_like_one_process(net(), distribute)


def test_logits_that_stay_sharded(mesh):
    with loss_parallel():
        assert_trains_like_one_process(net(), lambda m: ft.jit(parallel_net(m, mesh, keeps_logits=True)))


@pytest.mark.parametrize("name", few(["torch", "cpu"], "torch"))
def test_a_parallel_llama(mesh, name, sent, traces, monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", name)
    assert_trains_like_one_process(llama(), lambda m: ft.jit(parallel_llama(m, mesh)), steps=4)
    # As in eager: one for each row-wise layer and for the logits, and back for each column-wise layer.
    forward = ["all_reduce"] * 4 + ["all_gather"]
    assert [name for name, _ in sent] == (forward + ["all_reduce"] * 11) * 4
    assert len(traces) == 1


@pytest.mark.sweep
def test_grad_of_parallel_parameters(mesh):
    single, ids = net(), torch.randint(WORDS, (2, 4))
    loss_of(single, ids).backward()
    expected = [x.grad for x in single.parameters()]
    model = parallel_net(single, mesh, by_sequence=True)
    gradient = ft.grad(lambda own: loss_of(lambda x: torch.func.functional_call(model, own, x), ids))
    for f in (gradient, ft.jit(gradient)):
        assert_same(whole(list(f(dict(model.named_parameters())).values())), expected)


@pytest.mark.sweep
def test_a_budget_is_for_each_rank(mesh):
    ids = torch.randint(WORDS, (64, 16))
    single = net()
    expected = torch.autograd.grad(loss_of(single, ids), list(single.parameters()))
    model = parallel_net(single, mesh)
    with pytest.raises(BudgetError) as caught:
        ft.jit(ft.remat(model, budget=1))(ids)
    limited = ft.jit(ft.remat(model, budget=caught.value.minimum if RANK else "1GiB"))
    found = torch.autograd.grad(loss_of(limited, ids), list(model.parameters()))
    assert_same(whole(found), list(expected))


OPTIMIZERS = {
    "SGD": lambda x: torch.optim.SGD(x, 0.2, momentum=0.9),
    "AdamW": lambda x: torch.optim.AdamW(x, 0.01),
    "foreach": lambda x: torch.optim.AdamW([{"params": group} for group in _by_class(x)], 0.01, foreach=True),
    "fused": lambda x: torch.optim.AdamW([{"params": group} for group in _by_class(x)], 0.01, fused=True),
}


def _by_class(parameters):
    """Eager's operators on lists do not take both."""
    parameters = list(parameters)
    return list(
        filter(None, ([x for x in parameters if isinstance(x, DTensor) is flag] for flag in (True, False)))
    )


@pytest.mark.parametrize("name", few(OPTIMIZERS, "AdamW"))
def test_a_whole_step_under_jit(mesh, name, traces):
    options = {"steps": 5, "wrap": ft.jit, "optimizer": OPTIMIZERS[name]}
    single = net()
    model, ours, theirs = assert_trains_like_one_process(single, lambda m: parallel_net(m, mesh), **options)
    for x, y in zip(model.parameters(), single.parameters(), strict=True):
        assert_same({key: whole(value) for key, value in ours.state[x].items()}, theirs.state[y])
        assert type(x.grad) is (DTensor if isinstance(x, DTensor) else torch.Tensor)
    assert len(traces) <= 3


@pytest.mark.sweep
def test_a_step_that_accumulates_and_clips(mesh):
    def step(model, optimizer, ids):
        optimizer.zero_grad(set_to_none=False)
        losses = [loss_of(model, half) / 2 for half in ids.chunk(2)]
        for loss in losses:
            loss.backward()
        norm = torch.nn.utils.clip_grad_norm_([x.weight for x in (model.embed, model.head)], 0.1)
        optimizer.step()
        return norm

    single = net()
    model = net()
    model.load_state_dict(single.state_dict())
    pairs = [(m, torch.optim.SGD(m.parameters(), 0.2)) for m in (parallel_net(model, mesh), single)]
    jitted = ft.jit(step)
    for _ in range(4):
        ids = torch.randint(WORDS, (4, 6))
        assert_same(whole(jitted(*pairs[0], ids)), step(*pairs[1], ids))
    assert_same(whole(list(model.parameters())), list(single.parameters()))


def _budgeted(block):
    return ft.remat(block, budget="1MiB")


def _in_one_group(model, shard):
    shard(list(model.layers))
    return model


# Each takes the model, and fully_shard.
SHARDED = {
    "jit last": (lambda m, s: ft.jit(s(m)), 1),
    "jit first": (lambda m, s: s(ft.jit(m)), 1),
    "jit of each block last": (lambda m, s: s(each_block(m, lambda x: ft.jit(s(x)))), 2),
    "jit of each block first": (lambda m, s: s(each_block(m, lambda x: s(ft.jit(x)))), 2),
    "jit of each block at the very end": (lambda m, s: each_block(s(each_block(m, s)), ft.jit), 2),
    "sharded blocks, jit last": (lambda m, s: ft.jit(s(each_block(m, s))), 2),
    "sharded blocks, jit first": (lambda m, s: s(each_block(ft.jit(m), s)), 2),
    "jit twice": (lambda m, s: ft.jit(s(each_block(m, lambda x: ft.jit(s(ft.jit(x)))))), 2),
    "budgets": (lambda m, s: s(each_block(m, lambda x: ft.jit(s(_budgeted(x))))), 2),
    "budgets, jit of the root": (lambda m, s: ft.jit(s(each_block(m, lambda x: _budgeted(s(x))))), 2),
    "one group, jit first": (lambda m, s: s(_in_one_group(each_block(m, ft.jit), s)), 2),
    "one group, jit of the root": (lambda m, s: ft.jit(s(_in_one_group(m, s))), 2),
}


@pytest.mark.parametrize(
    "order",
    few(SHARDED, "jit last", "jit first", "jit of each block last", "sharded blocks, jit first", "budgets"),
)
def test_fully_shard(mesh, order, traces):
    arrange, count = SHARDED[order]
    shard = functools.partial(fully_shard, mesh=mesh)
    model, *_ = assert_trains_like_one_process(net(), lambda m: arrange(m, shard), data=mesh)
    assert isinstance(model, FSDPModule)
    assert all(isinstance(x, DTensor) for x in model.parameters())
    assert len(traces) == count


@pytest.mark.sweep
def test_a_sharded_llama_with_checkpoints(mesh, traces):
    def distribute(model):
        for layer in model.model.layers:
            checkpoint(layer)
        return ft.jit(fully_shard(each_block(model, lambda x: fully_shard(x, mesh=mesh)), mesh=mesh))

    assert_trains_like_one_process(llama(), distribute, data=mesh)
    assert 2 <= len(traces) <= 3  # torch sets something up in the first


@pytest.mark.sweep
def test_jit_of_the_optimizer_of_sharded_parameters(mesh, traces):
    shard = functools.partial(fully_shard, mesh=mesh)

    def optimizer(parameters):
        made = torch.optim.AdamW(parameters := list(parameters), 0.01)
        made.step = ft.jit(made.step) if isinstance(parameters[0], DTensor) else made.step
        return made

    assert_trains_like_one_process(net(), lambda m: shard(each_block(m, shard)), mesh, 5, optimizer=optimizer)
    assert 1 <= len(traces) <= 3


@pytest.mark.sweep
def test_generation_and_autocast(mesh):
    model, ids = parallel_llama(llama().eval(), mesh), torch.randint(WORDS, (2, 4))
    options = {
        "max_new_tokens": 5,
        "do_sample": False,
        "use_cache": True,
        "attention_mask": torch.ones_like(ids),
    }
    assert_same(ft.jit(model).generate(ids, **options), model.generate(ids, **options))
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert_same(ft.jit(model)(ids).logits, model(ids).logits + 0, atol=2e-3, rtol=2e-2)


def test_mixed_precision_and_blocks_that_are_freed(mesh):
    shard = functools.partial(fully_shard, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float32))
    ids, gradients = torch.randint(WORDS, (2, 4, 6))[RANK], []
    for wrap in (lambda x: x, ft.jit):
        torch.manual_seed(0)
        model = wrap(shard(each_block(net(), shard)))
        seen = []
        model.layers[0].register_forward_pre_hook(
            lambda block, _, seen=seen: seen.append(block.mlp.up.weight)
        )
        loss = loss_of(model, ids)
        assert loss.dtype is torch.float32
        assert seen[0].untyped_storage().nbytes() == 0
        loss.backward()
        gradients.append([whole(x.grad).float() for x in model.parameters()])
    assert_same(*gradients)


def test_where_the_hooks_would_be_traced_the_error_gives_the_order_that_works(mesh):
    shard, ids = functools.partial(fully_shard, mesh=mesh), torch.randint(WORDS, (2, 4))
    single = net()
    expected = single(ids)
    model = shard(each_block(single, shard))
    for f in (ft.jit(lambda x: model(x)), ft.remat(lambda x: model.layers[0](x.double()))):
        with pytest.raises(
            UnsupportedError, match=r"(?s)hooks by which fully_shard.*functrace\.jit\(model\)"
        ):
            f(ids)
    with pytest.raises(UnsupportedError, match="hooks by which fully_shard"):
        ft.remat(model, budget="1GiB")(ids)
    model.reshard()
    assert_same(ft.jit(model)(ids), expected)
    with pytest.raises(UnsupportedError, match="Transform them first"):
        ft.jit(_in_one_group(net(), shard).layers[0])
