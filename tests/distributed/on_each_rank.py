"""What each of the two processes of test_collectives.py runs of `functrace.distributed`.

A model here takes values with a leading dimension of ranks. That has one row when it runs on the collectives,
and two when eager torch runs both ranks in one process, as `Together`.
"""

import collections
import contextlib
import copy
import datetime
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import functrace as ft
from functrace import distributed as apart
from functrace.distributed import all_gather, pmean, psum, reduce_scatter
from tests.distributed.ranks import RANK
from tests.support.budgets import loops_in, minimum_budget
from tests.support.eager import assert_same


class Together:
    @staticmethod
    def psum(x):
        return x.sum(0).expand_as(x)

    @staticmethod
    def pmean(x):
        return x.mean(0).expand_as(x)

    @staticmethod
    def all_gather(x, dim):
        return torch.stack([torch.cat(x.unbind(), dim - 1)] * 2)

    @staticmethod
    def reduce_scatter(x, dim):
        return torch.stack(x.sum(0).chunk(2, dim - 1))


def both(*shape, dtype=torch.float64):
    return torch.randn(2, *shape, dtype=dtype)


def mine(x):
    return x[RANK : RANK + 1].detach().clone()


def model(ranks, x):
    """Takes [ranks, 4, 3]."""
    h = (x - ranks.pmean(x.mean(1, keepdim=True))).sin()
    h = ranks.all_gather(h, 2).tanh() * x[:, :, :1]
    h = ranks.reduce_scatter(h, 1).cos() * x[:, :2, 1:2]
    return (ranks.psum(h.sum(1)) * x[:, 0, :1]).square().sum()


def loss(x):
    return model(apart, x)


FORWARD = [("all_reduce", 3), ("all_gather", 12), ("reduce_scatter", 12), ("all_reduce", 6)]
BACKWARD = [("all_reduce", 6), ("all_gather", 12), ("reduce_scatter", 12), ("all_reduce", 3)]


def gradient(f, x, order=1):
    """Eager's gradient for both ranks. Each further order is that of the squared norm of the one before."""
    x = x.detach().requires_grad_()
    (result,) = torch.autograd.grad(f(Together, x), x, create_graph=True)
    for _ in range(order - 1):
        (result,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
    return mine(result)


def plain_or_jitted(test):
    return pytest.mark.parametrize("wrap", [lambda f: f, ft.jit], ids=["plain", "jit"])(test)


@plain_or_jitted
def test_values(wrap):
    x = both(4, 6)
    own = mine(x).transpose(1, 2).contiguous().transpose(1, 2)
    for name, *dims in [["psum"], ["pmean"], *itertools.product(["all_gather", "reduce_scatter"], [1, 2])]:
        assert_same(wrap(getattr(apart, name))(own, *dims), mine(getattr(Together, name)(x, *dims)))
    assert_same(wrap(all_gather)(own, -1), mine(Together.all_gather(x, 2)))
    assert_same(own, mine(x))


@plain_or_jitted
def test_a_tree_takes_one_message_for_each_dtype(wrap, sent):
    def tree(rank):
        return {
            "floats": [torch.full((2, 2), 1.5 + rank), torch.tensor(rank * 2.0), torch.ones(0, 2), None],
            "bool": torch.tensor([True, rank == 1]),
            "complex": torch.tensor([1j, rank]),
            "half": torch.tensor([6e4, 2.0 * rank], dtype=torch.float16),
            "number": 3,
        }

    total = wrap(psum)(tree(RANK))
    assert sent == [("all_reduce", 5), ("all_reduce", 3), ("all_reduce", 4), ("all_reduce", 2)]
    assert_same(total["floats"], [torch.full((2, 2), 4.0), torch.tensor(2.0), torch.ones(0, 2), None])
    assert_same([total["bool"], total["number"]], [torch.tensor([2, 1]), torch.tensor(6)])
    assert_same(total["complex"], torch.tensor([2j, 1]))
    mean = wrap(pmean)(tree(RANK))
    assert_same([mean["half"], mean["bool"]], [torch.tensor([6e4, 1]).half(), torch.tensor([1, 0.5])])
    gathered = wrap(all_gather)(tree(RANK))
    assert_same(gathered["floats"][1:3], [torch.tensor([0.0, 2.0]), torch.ones(0, 2)])
    assert_same(gathered["bool"], torch.tensor([True, False, True, True]))
    assert_same(gathered["complex"], torch.tensor([1j, 0, 1j, 1]))
    assert_same(wrap(reduce_scatter)(tree(RANK)["complex"]), total["complex"][RANK : RANK + 1])
    assert wrap(psum)({}) == {}


def test_gradient_is_that_of_the_sum_of_all_losses(backend, sent):
    x, step = both(4, 3), ft.jit(ft.grad(loss))
    for _ in range(3):  # a trace, a cached call, and the shortcut
        assert_same(step(mine(x)), gradient(model, x))
    assert sent == (FORWARD + BACKWARD) * 3


@plain_or_jitted
def test_backward_and_double_backward_repeat_nothing(wrap, sent):
    x = both(4, 3)
    own = mine(x).requires_grad_()
    wrap(loss)(own).backward()
    assert_same(own.grad, gradient(model, x))
    (first,) = torch.autograd.grad(wrap(loss)(own), own, create_graph=True)
    assert sent == (FORWARD + BACKWARD) * 2
    assert_same(torch.autograd.grad(first.square().sum(), own)[0], gradient(model, x, 2))
    assert sent == (FORWARD + BACKWARD) * 3  # the last eight transpose the eight before


def test_backward_through_a_gradient_repeats_nothing(sent):
    x = both(4, 3)
    own = mine(x).requires_grad_()
    ft.grad(loss)(own).square().sum().backward()
    assert_same(own.grad, gradient(model, x, 2))
    assert (
        sent == FORWARD + BACKWARD + FORWARD + BACKWARD
    )  # each of the last eight transposes one of the first


def test_higher_orders_and_forward_mode():
    x, v = both(4, 3), both(4, 3)
    second = ft.grad(lambda x: ft.grad(loss)(x).square().sum())
    assert_same(ft.grad(lambda x: second(x).square().sum())(mine(x)), gradient(model, x, 3))
    product = torch.autograd.functional.vhp(lambda x: model(Together, x), x, v)[1]
    assert_same(ft.jvp(ft.grad(loss), (mine(x),), (mine(v),))[1], mine(product))
    assert_same(ft.linearize(ft.grad(loss), mine(x))[1](mine(v)), mine(product))
    assert_same(ft.grad(lambda x: ft.jvp(loss, (x,), (mine(v),))[1])(mine(x)), mine(product))


def test_transposes_and_complex_gradients(sent):
    x, ct = both(2, dtype=torch.complex128), both(4, dtype=torch.complex128)
    (transposed,) = ft.linear_transpose(lambda x: all_gather(x * 1j, 1), mine(x))(mine(ct))
    assert sent == [("reduce_scatter", 4)]
    assert_same(transposed, mine(Together.reduce_scatter(ct, 1)) * 1j)

    def energy(ranks, x):
        return (ranks.psum(x * x) * x).abs().sum()

    assert_same(ft.grad(lambda x: energy(apart, x))(mine(x)), gradient(energy, x))


def test_jacobians_seed_every_rank_at_once():
    x = both(3)

    def f(ranks, x):
        return ranks.psum(x.sin()) * x

    whole = torch.autograd.functional.jacobian(lambda x: f(Together, x), x)
    assert_same(ft.jacfwd(lambda x: f(apart, x))(x[RANK]), whole[RANK].sum(1))
    assert_same(ft.jacrev(lambda x: f(apart, x), chunk_size=2)(x[RANK]), whole[:, :, RANK].sum(0))


def test_vmap_sends_the_batch_as_one_message(sent):
    xs = torch.stack([both(4, 3) for _ in range(3)])
    own, expected = torch.stack([mine(x) for x in xs]), torch.stack([gradient(model, x) for x in xs])
    assert_same(ft.vmap(ft.grad(loss))(own), expected)
    assert sent == [(name, 3 * size) for name, size in FORWARD + BACKWARD]
    assert_same(ft.grad(lambda xs: ft.vmap(loss, chunk_size=2)(xs).sum())(own), expected)
    shared, batch = torch.full((2,), 1.0 + RANK), torch.arange(6.0).view(3, 2) * (1 + RANK)
    ours = ft.vmap(lambda x: all_gather((x, shared)), out_dims=(0, None))(batch)
    assert_same(ours, (all_gather(batch, 1), torch.tensor([1.0, 1, 2, 2])))


@pytest.mark.parametrize("count", [0, 1])
def test_ranks_may_have_batches_of_other_sizes(count):
    x, w = torch.randn(3 + count, 4), torch.randn(4, 2)

    def f(w, x, total):
        h = (x @ w).tanh()
        return (h - total(h.sum(0)) / total(len(x))).sin().sum()

    expected = torch.autograd.functional.vjp(lambda w: f(w, x, lambda x: x), w)[1]
    assert_same(psum(ft.grad(f)(w, x.split([3, count])[RANK], psum)), expected)


def test_unused_and_equal_collectives_all_run_in_order(backend, sent):
    def f(x):
        psum(x[:1])
        late, early = psum(x[:2].exp()), psum(x[:3])
        return early.sum() + psum(x[:3]).sum(), late

    ft.jit(ft.grad(f, has_aux=True))(torch.ones(3))
    assert [size for _, size in sent] == [1, 2, 3, 3, 3, 3]


def test_remat_repeats_nothing_even_if_one_rank_alone_uses_it(sent):
    x, v = both(4, 3), mine(both(4, 3))
    f = ft.remat(ft.remat(loss)) if RANK else loss
    assert_same(ft.jit(ft.grad(f))(mine(x)), gradient(model, x))
    assert_same(ft.vjp(f, mine(x))[1](torch.tensor(1.0).double())[0], gradient(model, x))
    assert sent == (FORWARD + BACKWARD) * 2
    assert_same(ft.jvp(ft.grad(f), (mine(x),), (v,)), ft.jvp(ft.grad(loss), (mine(x),), (v,)))
    assert_same(ft.grad(lambda x: ft.grad(f)(x).square().sum())(mine(x)), gradient(model, x, 2))


def deep(ranks, x):
    for width in range(1, 5):
        for _ in range(2):
            x = (x @ torch.eye(32, dtype=x.dtype).roll(1, 0)).sin() * 1.1
        x = x * ranks.pmean(x[:, :, :width].mean(1)).sum(1).cos()[:, None, None]
    return x.square().mean((1, 2)).sum()


def test_budgets_that_differ_between_ranks_keep_the_messages(backend, sent):
    x = both(1024, 32)

    def f(x):
        return deep(apart, x)

    unlimited = ft.explain(ft.grad(f), mine(x)).peak_bytes
    least = minimum_budget(ft.grad, f, mine(x))
    assert least < unlimited / 2
    limited = ft.remat(f, budget=least if RANK else unlimited)
    assert_same(ft.jit(ft.grad(limited))(mine(x)), gradient(deep, x))
    own = mine(x).requires_grad_()
    ft.remat(f, budget=unlimited * (0.8 if RANK else 2))(own).backward()
    assert_same(own.grad, gradient(deep, x))
    assert [size for _, size in sent] == [1, 2, 3, 4, 4, 3, 2, 1] * 2


def looped(ranks, x, steps=3, wrap=lambda f: f):
    def step(h, _):
        return (ranks.pmean(h) * x).sin() + h, None

    if ranks is apart:
        return ft.scan(wrap(step), x, length=steps)[0].sum()
    h = x
    for _ in range(steps):
        h = step(h, None)[0]
    return h.sum()


@pytest.mark.parametrize("wrap", [lambda f: f, ft.remat], ids=["plain", "remat"])
def test_scan(wrap, backend, sent):
    x = both(5)
    assert_same(ft.jit(ft.grad(lambda x: looped(apart, x, wrap=wrap)))(mine(x)), gradient(looped, x))
    assert sent == [("all_reduce", 5)] * 6


def test_higher_derivatives_of_nested_scans(sent):
    x, v = both(2), both(2)

    def nested(ranks, x):
        def repeat(step, h, length):
            if ranks is apart:
                return ft.scan(lambda h, _: (step(h), None), h, length=length)[0]
            return functools.reduce(lambda h, _: step(h), range(length), h)

        def outer(h):
            return repeat(lambda h: (ranks.psum(h) + x).sin(), h * x, 2)

        return repeat(outer, torch.ones_like(x), 3).sum()  # this carry starts with no derivative

    first = ft.grad(lambda x: nested(apart, x))
    product = torch.autograd.functional.vhp(lambda x: nested(Together, x), x, v)[1]
    assert_same(ft.jvp(first, (mine(x),), (mine(v),)), (gradient(nested, x), mine(product)))
    assert_same(ft.grad(lambda x: first(x).square().sum())(mine(x)), gradient(nested, x, 2))
    assert len(sent) == 2 * 4 * 6


def test_a_budget_takes_no_snapshots_of_a_loop_that_communicates():
    x = torch.ones(1, 4096)

    def f(x):
        return looped(apart, x, steps=100)

    assert "revolve" not in loops_in(
        ft.explain(ft.grad(ft.remat(f, budget=minimum_budget(ft.grad, f, x))), x)
    )


def test_cond_and_while_loop_on_shared_predicates(sent):
    x = both(3)

    def branch(ranks, x):
        return (ranks.psum(x) * x.sin()).sum()

    step = ft.jit(ft.grad(lambda x, flag: ft.cond(flag, lambda: branch(apart, x), x.sum)))
    assert_same(step(mine(x), torch.tensor(True)), gradient(branch, x))
    assert_same(step(mine(x), torch.tensor(False)), torch.ones(1, 3).double())
    assert len(sent) == 2
    start = torch.tensor(1.0 + RANK)
    assert ft.while_loop(lambda x: psum(x) < 20, lambda x: x * 2, start) == 8 * start


def test_examples_cannot_part_ways_around_a_collective(sent):
    with pytest.raises(ft.errors.UnsupportedError, match=r"own branch.*\n.*on_each_rank.py"):
        ft.vmap(lambda x: ft.cond(x > 0, psum, torch.neg, x))(torch.ones(3))
    with pytest.raises(ft.errors.UnsupportedError, match="own step"):
        ft.vmap(lambda x: ft.while_loop(lambda x: x < 9, psum, x))(torch.ones(3))
    assert sent == []


@plain_or_jitted
def test_one_rank_alone_may_read_a_result(wrap, sent):
    seen = []

    def reading(x):
        psum(x[0, 0, :2])
        total = loss(x)
        if RANK == 0:
            seen.append(total.item())
        return total

    step = wrap(ft.grad(reading))
    for x in (both(4, 3), both(4, 3)):
        for _ in range(2):
            assert_same(step(mine(x)), gradient(model, x))
    assert sent == [("all_reduce", 2), *FORWARD, *BACKWARD] * 4
    assert len(seen) == (0 if RANK else 4)


def test_a_guard_that_fails_on_one_rank_repeats_nothing(sent):
    @ft.jit
    def f(x):
        count = psum((x > 0).sum())
        scale = 2 if x[0] > 0 else 3
        return psum(x * scale) * (count if x[1] > 0 else count.item())

    for first, second in [(1, 1), (-1, 1), (1, -1), (1, -1), (1, 1)]:
        xs = torch.tensor([[1.0, 1.0], [first, second]])
        expected = (2 * xs[0] + (2 if first > 0 else 3) * xs[1]) * (xs > 0).sum()
        assert_same(f(xs[RANK]), expected)
    assert [size for _, size in sent] == [1, 2] * 5


def test_what_cannot_be_read_or_repeated_raises(sent):
    x = torch.ones(1, 2)

    def after_a_loop(x):
        ft.scan(lambda _, row: (None, psum(row.long())), None, x)
        return psum(x).sum().item()

    with pytest.raises(ft.errors.ConcretizationError, match="scan"):
        ft.jit(after_a_loop)(x)
    with pytest.raises(ft.errors.ConcretizationError, match="each step"):
        ft.scan(lambda carry, _: (carry * psum(x).sum().item(), None), x, length=2)
    assert sent == []
    value = ft.jit(lambda x: looped(apart, x))(x.requires_grad_())
    with pytest.raises(ft.errors.UnsupportedError, match="collectives inside scan"):
        torch.autograd.grad(value, x, create_graph=True)
    assert len(sent) == 3


def test_inspection_does_not_communicate(sent):
    x = mine(both(4, 3))
    assert ft.eval_shape(all_gather, x, 1).shape == (1, 8, 3)
    assert "collective[exchange=gather,ranks=2]" in str(ft.make_ir(loss)(x))
    calls = [call.primitive for call in ft.explain(ft.grad(loss), x).torch_calls]
    assert calls.count("collective") == len(FORWARD + BACKWARD)
    assert sent == []


def test_autograd_grad_and_custom_rules_inside_a_trace(sent):
    x = both(4, 3)
    inside = ft.jit(lambda x: torch.autograd.grad(loss(x), x)[0])
    assert_same(inside(mine(x).requires_grad_()), gradient(model, x))
    assert sent == FORWARD + BACKWARD

    replicated = ft.custom_vjp(lambda x: x)
    replicated.defvjp(lambda x: (x, None), lambda _, ct: (psum(ct),))
    assert_same(ft.jit(ft.grad(lambda w: (replicated(w) * x[RANK]).sum()))(x[0]), x.sum(0))


def test_subgroups():
    alone, pair = [dist.new_group([rank]) for rank in range(2)], dist.new_group([0, 1])
    x = torch.tensor([1.0 + RANK])
    f = ft.jit(ft.value_and_grad(lambda x, group: all_gather(x, group=group).square().sum()))
    assert_same(f(x, alone[RANK]), (x[0] ** 2, 2 * x))
    assert_same(f(x, pair), (torch.tensor(5.0), 4 * x))
    with pytest.raises(ValueError, match="that it is not in"):
        psum(x, group=alone[1 - RANK])


@plain_or_jitted
@pytest.mark.parametrize("calls", [0, 4], ids=["first", "settled"])
def test_ranks_that_disagree_all_raise_and_can_go_on(wrap, calls):
    @wrap
    def f(x, how="sum"):
        total = psum(x.sum(0))
        return {"sum": psum, "gather": all_gather, "twice": lambda x: psum(psum(x[0]))}[how](x) + total.sum()

    x = torch.ones(2, 3)
    others = {
        r"f32\[3\]\n  rank 1: a sum of f32\[4\]": (torch.ones(2, 4),),
        r"f32\[2,3\]\n  rank 1: a sum of f32\[0,3\]": (torch.ones(0, 3),),
        r"rank 1: a sum of f64\[3\]": (x.double(),),
        r"rank 0: a sum of f32\[2,3\]\n  rank 1: a gather of f32\[2,3\]": (x, "gather"),
        r"rank 1: a sum of f32\[3\]": (x, "twice"),
    }
    for message, args in others.items():
        for _ in range(calls):
            f(x)
        with pytest.raises(ft.errors.StructureError, match=f"(?s)The ranks disagree.*{message}"):
            f(*args) if RANK else f(x)
    assert_same(f(x), x * 14)
    with pytest.raises(ft.errors.StructureError, match="The ranks disagree"):
        wrap(psum)(x.view(3, 2) if RANK else x)  # the sizes of the messages are the same


def test_a_rank_that_skips_a_collective_is_found_at_its_next_one():
    @ft.jit
    def step(x):
        x = x * psum(x.sum()) if x[0] > 0 else x
        return pmean(x)

    for _ in range(3):
        step(torch.ones(3))
    with pytest.raises(
        ft.errors.StructureError, match=r"rank 0: a sum of f32\[\]\n  rank 1: a sum of f32\[3\]"
    ):
        step(torch.ones(3) - 2 * RANK)


def test_a_rank_that_never_comes_is_an_error_after_the_groups_timeout():
    group = dist.new_group()
    dist.barrier(group)
    group.set_timeout(datetime.timedelta(milliseconds=100))
    if RANK == 0:
        with pytest.raises(RuntimeError, match=r"waiting for a sum of f32\[2\].*such as a barrier"):
            ft.jit(psum)(torch.ones(2), group=group)
    dist.barrier()


def test_ranks_that_have_settled_send_nothing_to_compare(monkeypatch):
    def step():
        for size in [5] * 6 + [7, 9] * 3 + [5]:
            psum(torch.ones(size))

    for _ in range(3):
        step()
    counts = collections.Counter()
    for name in ("all_reduce", "all_gather"):
        counted = functools.partial(
            lambda real, *a, **k: counts.update([real.__name__]) or real(*a, **k), getattr(dist, name)
        )
        monkeypatch.setattr(dist, name, counted)
    step()
    assert counts == {"all_reduce": 13}


def test_bad_input(sent):
    with pytest.raises(ft.errors.StructureError, match=r"tree\['name'\] is a str"):
        psum({"name": "a"})
    with pytest.raises(
        ft.errors.StructureError, match=r"2 ranks can share equally, but tree\[1\] is f32\[3\]"
    ):
        reduce_scatter([torch.ones(2), torch.ones(3)])
    with pytest.raises(ft.errors.StructureError, match="dimension 2"):
        all_gather(torch.ones(2, 2), 2)
    with pytest.raises(TypeError, match="must be a ProcessGroup"):
        pmean(torch.ones(2), group="batch")
    assert sent == []


@pytest.mark.parametrize("call", [dist.all_reduce, lambda x: dist.broadcast(x, 0), lambda x: dist.barrier()])
def test_torchs_own_collectives_are_refused_in_a_trace(call):
    with pytest.raises(ft.errors.UnsupportedError, match=r"functrace\.distributed"):
        ft.jit(call)(torch.ones(2))


class Centred(nn.Module):
    """Subtracts the mean over the whole batch, so that each rank's loss depends on the other's data."""

    def __init__(self):
        super().__init__()
        self.first, self.last, self.unused = nn.Linear(3, 8), nn.Linear(8, 1), nn.Linear(1, 1)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, mean):
        self.calls += 1
        h = self.first(x).tanh()
        return self.last((h - mean(h.mean(0))).sin()).square().mean()


def test_a_jitted_module_trains_inside_distributed_data_parallel(backend):
    single = Centred()
    parallel = DistributedDataParallel(ft.jit(copy.deepcopy(single)), find_unused_parameters=True)
    optimizers = [torch.optim.SGD(module.parameters(), 0.5, foreach=False) for module in (single, parallel)]
    for _ in range(3):
        for is_last in (False, True):
            x = both(4, 3, dtype=torch.float32)
            single(x.flatten(0, 1), lambda mean: mean).backward()
            with contextlib.nullcontext() if is_last else parallel.no_sync():
                parallel(x[RANK], pmean).backward()
        assert_same(*([p.grad for p in module.parameters()] for module in (parallel, single)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(dict(parallel.module.state_dict()), dict(single.state_dict()))


def test_distributed_data_parallel_inside_jit_is_refused():
    parallel = DistributedDataParallel(nn.Linear(2, 1))
    for f in (parallel, parallel.forward, lambda x: parallel(x)):
        with pytest.raises(ft.errors.UnsupportedError, match="Put it outermost"):
            ft.jit(f)(torch.ones(2))
    parallel(torch.full((2,), float(RANK))).sum().backward()
    assert_same(parallel.module.weight.grad, torch.full((1, 2), 0.5))


@pytest.mark.counts_traces
def test_a_trace_for_another_number_of_ranks_is_refused():
    """It comes last, since it replaces the group."""
    mean, x = ft.jit(pmean), torch.ones(2)
    mean(x)
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with pytest.raises(RuntimeError, match="traced for 2 ranks"):
        mean(x)
    ft.clear_caches()
    assert_same(mean(x), x)
