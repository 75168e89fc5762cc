"""What each of two processes runs of DTensor. The models are eager's DTensor and one process's plain tensors."""

import copy

import pytest
import torch
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import local_map
from torch.distributed.tensor.parallel import loss_parallel

import functrace as ft
from functrace.errors import DifferentiationError, StructureError, UnsupportedError
from functrace.ir.torch_version import TORCH_VERSION
from tests.distributed.models import whole
from tests.distributed.ranks import RANK, few
from tests.support.eager import assert_same

R, S0, S1 = Replicate(), Shard(0), Shard(1)


@pytest.fixture(scope="module")
def mesh():
    return init_device_mesh("cpu", (2,))


@pytest.fixture(autouse=True)
def _few_kernels(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def placed(mesh, x, placement):
    return distribute_tensor(x.detach().clone(), mesh, [placement], src_data_rank=None).requires_grad_(
        x.requires_grad
    )


def placed_like(model, x):
    return DTensor.from_local(x, model.device_mesh, [R]) if isinstance(model, DTensor) else x


def to(x, placement):
    return x.redistribute(placements=[placement]) if isinstance(x, DTensor) else x


def value_and_gradients(f, *args):
    result = f(*args)
    return result, torch.autograd.grad(whole(result).sin().sum(), args)


# The function, and the shape and the placement of each argument. Odd sizes make uneven shards.
CASES = {
    "columns": (lambda x, w: (x @ w).tanh(), ((3, 4), R), ((4, 5), S1)),
    "rows": (lambda x, w, b: F.linear(x, w, b), ((3, 5), S1), ((4, 5), S1), ((4,), R)),
    "rows, then more": (lambda x, w, y: (x @ w).exp() * y, ((3, 5), S1), ((5, 4), S0), ((3, 4), R)),
    "partial times replicated": (lambda x, y: x.sum(0) * y, ((5, 3), S0), ((3,), R)),
    "shards that differ": (lambda x, y: x * y, ((5, 3), S0), ((5, 3), S1)),
    "an empty shard": (lambda x, w: (x @ w).sin().sum(0).cos(), ((1, 3), S0), ((3, 2), R)),
    "an empty shard of a weight": (F.linear, ((3, 4), R), ((1, 4), S0), ((1,), S0)),
    "mean": (lambda x, w: (x * w).square().mean(), ((4, 3), S0), ((3,), R)),
    "uneven mean": (lambda x: x.square().mean(), ((5, 3), S0)),
    "norm": (lambda x: x / x.norm(), ((5, 3), S0)),
    "softmax": (lambda x: x.softmax(0), ((5, 3), S0)),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (4,), w, b), ((2, 3, 4), S1), ((4,), R), ((4,), R)),
    "linear of a sequence": (lambda x, w: F.linear(x, w), ((2, 4, 3), S1), ((5, 3), R)),
    "heads": (lambda q: (q @ q.sin().mT).softmax(-1) @ q, ((1, 2, 3, 4), S1)),
    "views": (lambda x: x.view(4, 2, 3).transpose(0, 1)[0].contiguous(), ((4, 6), S0)),
    "picks": (lambda x: to(x.gather(0, placed_like(x, torch.tensor([[4, 0, 2]]))), R), ((5, 3), S0)),
    "strided shards": (lambda x: x.reshape(-1).sin().view(3, 2, 2) * to(x.reshape(-1), R)[0], ((3, 4), S1)),
    "pieces": (lambda x, y: torch.cat([*x.chunk(2, 1), y], 1), ((5, 4), S0), ((5, 1), R)),
    "in place": (lambda x, y: (x * 2).add_(y).relu_(), ((4, 3), S0), ((3,), R)),
    "results in unlike places": (
        lambda x, y: sum(z.sum() for z in torch._foreach_mul([x, y], [x, y])),
        ((4, 3), S0),
        ((3,), R),
    ),
    "a plain scalar first": (lambda x: torch.tensor(2.0).sin() * x, ((5, 3), S0)),
    "gather": (lambda x: to(x.sin(), R), ((5, 3), S0)),
    "split": (lambda x: to(x.sin(), S0), ((5, 3), R)),
    "move": (lambda x: to(x.sin(), S1), ((5, 3), S0)),
    "reduce and scatter": (lambda x, w: to(x @ w, S0), ((5, 4), S1), ((4, 3), S0)),
    "full_tensor": (lambda x, w: whole(x @ w).sin(), ((5, 4), S1), ((4, 3), S0)),
}


@pytest.mark.parametrize(
    "name",
    few(
        CASES,
        "columns",
        "rows",
        "rows, then more",
        "an empty shard",
        "mean",
        "in place",
        "move",
        "reduce and scatter",
    ),
)
def test_values_placements_and_gradients(mesh, name):
    if name in ("linear of a sequence", "strided shards") and TORCH_VERSION < (2, 13):
        pytest.skip("this DTensor cannot flatten a sharded dimension into another")
    f, *specs = CASES[name]
    plain = [randn(*shape).requires_grad_() for shape, _ in specs]
    args = [placed(mesh, x, placement) for x, (_, placement) in zip(plain, specs, strict=True)]
    expected, gradients = value_and_gradients(f, *plain)
    jitted = ft.jit(f)
    for _ in range(3):  # a trace, a cached call, and the shortcut
        result, found = value_and_gradients(jitted, *args)
        assert_same(whole([result, *found]), [expected, *gradients])
    eager = f(*args)  # only now, or the trace would find DTensor's caches filled
    assert type(result) is type(eager)
    if isinstance(eager, DTensor):
        assert (result.placements, result.stride()) == (eager.placements, eager.stride())
        assert_same(result.to_local(), eager.to_local())
    found = ft.grad(lambda args: whole(ft.remat(f)(*args)).sin().sum())([x.detach() for x in args])
    assert_same(whole(found), list(gradients))
    assert [x.placements for x in found] == [x.placements for x in args]


@pytest.mark.parametrize(
    "name", few(["columns", "rows", "rows, then more", "mean", "move", "gather", "split"], "rows, then more")
)
def test_higher_derivatives_and_forward_mode(mesh, name):
    f, *specs = CASES[name]
    plain, directions = ([randn(*shape) for shape, _ in specs] for _ in range(2))
    args, tangents = (
        [placed(mesh, x, at) for x, (_, at) in zip(xs, specs, strict=True)] for xs in (plain, directions)
    )

    def loss(args):
        return whole(f(*args)).sin().sum()

    expected = list(torch.autograd.functional.vhp(lambda *x: loss(x), tuple(plain), tuple(directions))[1])
    assert_same(whole(ft.jvp(ft.grad(loss), (args,), (tangents,))[1]), expected)
    assert_same(whole(ft.vjp(ft.grad(loss), args)[1](tangents)[0]), expected)
    args = [x.requires_grad_() for x in args]
    first = torch.autograd.grad(ft.jit(loss)(args), args, create_graph=True)
    product = sum(whole((x * y).sum()) for x, y in zip(first, tangents, strict=True))
    assert_same(whole(torch.autograd.grad(product, args)), expected)


def test_grad_of_a_loss_that_is_a_dtensor(mesh):
    x = randn(4, 3).relu()
    x[:3, 0] = 9  # two ties on one rank, and one on the other
    for loss in (torch.sum, torch.mean, torch.max, torch.linalg.norm, lambda x: x.amax(0).sum()):
        value, gradient = ft.jit(ft.value_and_grad(loss))(placed(mesh, x, S0))
        assert_same(whole([gradient, value]), list(torch.func.grad_and_value(loss)(x)))


@pytest.mark.parametrize("labels", [[0, 1, -100, 2], [0.5, 1.0, -1.0, 2.0, 0.0]], ids=["ignored", "uneven"])
def test_a_mean_loss_has_the_gradient_of_one_process(mesh, labels):
    """Its value is eager's, the mean of the ranks' means."""
    if type(labels[0]) is int:
        loss, options, x, labels = F.cross_entropy, {}, randn(4, 3), torch.tensor(labels)
    else:
        loss, options, x, labels = F.huber_loss, {"delta": 0.5}, randn(5), torch.tensor(labels).double()
    args = placed(mesh, x.requires_grad_(), S0), placed(mesh, labels, S0)
    value = whole(ft.jit(loss)(*args, **options))
    assert_same(value, whole(loss(*args, **options)))
    expected = torch.autograd.grad(loss(x, labels, **options), x)
    assert_same(whole(torch.autograd.grad(value, args[0])), list(expected))


def test_from_local_and_to_local(mesh):
    def by_rows(x, w):
        return (DTensor.from_local(x, mesh, [S0]) @ DTensor.from_local(w, mesh, [R])).to_local()

    def summed(x, w):
        return DTensor.from_local(x @ w, mesh, [Partial()]).full_tensor()

    def averaged(x, w):
        return DTensor.from_local(x @ w, mesh, [Partial("avg")]).full_tensor()

    def gathered_weight(x, w):
        return x[:, :2].repeat(1, 3) @ DTensor.from_local(w, mesh, [S0]).full_tensor(
            grad_placements=[Partial()]
        )

    def own_collectives(x, w):
        y = functional.all_reduce(x @ w, "sum", mesh)
        return y * functional.all_reduce(y.detach() * RANK, "max", mesh)

    def mapped(x, w):
        squared = local_map(torch.square, [S0], ([S0],), device_mesh=mesh)
        return squared(DTensor.from_local(x @ w, mesh, [S0])).full_tensor()

    args = randn(2, 4, 3)[RANK].requires_grad_(), randn(3, 2).requires_grad_()
    for f in (by_rows, summed, averaged, gathered_weight, own_collectives, mapped):
        (result, found), (expected, gradients) = (value_and_gradients(g, *args) for g in (ft.jit(f), f))
        assert_same([x + 0 for x in (result, *found)], [x + 0 for x in (expected, *gradients)])


def test_the_other_functional_collectives(mesh):
    both, name = randn(2, 4, 6), mesh.get_group().group_name
    x = both[RANK]
    assert_same(ft.jit(lambda x: functional.broadcast(x, 1, mesh))(x), both[1])
    for how, expected in {"min": both.amin(0), "product": both.prod(0), "avg": both.mean(0)}.items():
        assert_same(ft.jit(lambda x, how=how: functional.all_reduce(x, how, mesh))(x), expected)
        scatter = torch.ops._c10d_functional.reduce_scatter_tensor
        assert_same(ft.jit(scatter)(x, how, 2, name), expected.chunk(2)[RANK])
    moved = ft.jit(torch.ops._dtensor.shard_dim_alltoall)(x, 0, 1, name)  # which DTensor uses on a GPU
    assert_same(moved, both.flatten(0, 1).chunk(2, 1)[RANK])


def test_partial_arguments_and_pending_results(mesh):
    x, w = randn(4, 6).requires_grad_(), randn(6, 2).requires_grad_()
    square = ft.jit(torch.square)
    for f in (
        lambda x, w, g: g(x @ w),
        lambda x, w, g: g(x.mean(1)) + w.sum(),
        lambda x, w, g: g(
            (x @ w).redistribute(placements=[R], async_op=True) if type(x) is DTensor else x @ w
        ),
        lambda x, w, g: g(
            (x @ w).redistribute(placements=[R], async_op=True).to_local() if type(x) is DTensor else x @ w
        ),
    ):
        result, found = value_and_gradients(
            lambda *a, f=f: f(*a, square), placed(mesh, x, S1), placed(mesh, w, S0)
        )
        expected, gradients = value_and_gradients(lambda *a, f=f: f(*a, torch.square), x, w)
        assert_same(whole([result, *found]), [expected, *gradients])


@pytest.mark.parametrize("inside", few([True, False], True))
def test_loss_parallel(mesh, inside, sent):
    x, w, labels = randn(6, 4), randn(7, 4).requires_grad_(), torch.tensor([0, 6, 3, -100, 4, 1])

    def loss(w, x):
        return F.cross_entropy(F.linear(x, w), labels)

    expected = value_and_gradients(lambda w: loss(w, x), w)
    sharded, x = placed(mesh, w, S0), placed(mesh, x, R)
    jitted = ft.jit(loss_parallel()(loss) if inside else loss)
    for _ in range(2):
        with torch.enable_grad() if inside else loss_parallel():
            result, found = value_and_gradients(lambda w: jitted(w, x), sharded)
        assert_same(whole([result, *found]), [expected[0], *expected[1]])
    assert max(size for _, size in sent) <= 2 * len(labels)  # the logits stay where they are


@pytest.mark.counts_traces
def test_updates_in_place_and_returns_the_same_dtensor(mesh):
    traces = []

    @ft.jit
    def step(w, x, rate):
        traces.append(None)
        gradient = ft.grad(lambda w: (x @ w).tanh().sum())(w)
        return w.sub_(rate * gradient)

    w, x = randn(3, 5), randn(4, 3)
    sharded = placed(mesh, w, S1)
    for rate in (0.1, 0.2, 0.3):
        assert step(sharded, placed(mesh, x, R), rate) is sharded
        w -= rate * torch.func.grad(lambda w: (x @ w).tanh().sum())(w)
    assert_same(whole(sharded), w)
    assert len(traces) == 1


@pytest.mark.filterwarnings("ignore:jit keeps tracing")
def test_a_captured_dtensor_is_read_afresh(mesh):
    layer = nn.Linear(3, 4, bias=False)
    layer.weight = nn.Parameter(placed(mesh, torch.ones(4, 3), S0))
    jitted, x = ft.jit(lambda x: layer(x.to(layer.weight.dtype))), placed(mesh, torch.ones(2, 3), R)

    def replace():
        layer.weight = nn.Parameter(placed(mesh, torch.full((4, 3), 5.0), S1))

    for change in (
        lambda: None,
        lambda: layer.weight.detach().mul_(2),
        replace,
        layer.double,
        lambda: layer.requires_grad_(False),
        lambda: layer.load_state_dict({"weight": placed(mesh, randn(4, 3), S1)}),
    ):
        change()
        for _ in range(3):
            result, expected = jitted(x), layer(x.to(layer.weight.dtype))
            assert_same(whole(result), whole(expected))
            assert result.requires_grad == expected.requires_grad


def test_a_write_before_the_backward_pass_raises_as_in_eager(mesh):
    x, w = (placed(mesh, randn(4, 4).requires_grad_(), at) for at in (R, S1))
    result = ft.jit(torch.matmul)(x, w)
    with torch.no_grad():
        w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_result_has_the_gradient_that_comes_through_other_results(mesh):
    x, w = (placed(mesh, randn(4, 4).requires_grad_(), at) for at in (R, S1))
    jitted = ft.jit(f := lambda x, w: (h := x @ w, h.sin()))
    found = []
    for g in (f, jitted, jitted, jitted):
        hidden, result = g(x, w)
        hidden.register_hook(lambda gradient: gradient * 2)
        hidden.retain_grad()
        w.grad = None
        whole(result).sum().backward()
        found.append(whole([hidden.grad, w.grad]))
    assert_same(found[1:], found[:1] * 3)


def test_autograd_grad_and_backward_inside_a_trace(mesh):
    def f(x, w):
        loss = (x @ w).square().mean()
        (first,) = torch.autograd.grad(loss, x, retain_graph=True)
        loss.backward()
        return first, w.grad * 1

    plain = [randn(4, 4).requires_grad_() for _ in range(2)]
    args = [placed(mesh, x, at) for x, at in zip(plain, (S0, R), strict=True)]
    jitted = ft.jit(f)
    for _ in range(3):  # the gradients add up
        assert_same(whole(jitted(*args)), list(f(*plain)))
    assert_same(whole([x.grad for x in args]), [x.grad for x in plain])
    args[1].grad = None
    (args[0] @ args[1]).sum().backward()
    with pytest.raises(UnsupportedError, match="placed unlike it"):
        jitted(*args)


def test_stored_dtensors_keep_their_history(mesh):
    plain, holder, log = randn(5).requires_grad_(), nn.Module(), []
    x = placed(mesh, plain, S0)

    def f(x):
        holder.last = x.sin()
        log.append(x.cos())
        return x * 2

    for g in [ft.jit(f)] * 3 + [ft.remat(f)]:
        g(x)
        (found,) = torch.autograd.grad(whole(holder.last + log[-1]).sum(), x)
        assert_same(whole(found), plain.cos() - plain.sin())


def test_sizes_that_vary_and_loops(mesh):
    w = randn(4, 4)
    sharded = placed(mesh, w, S1)
    f = ft.jit(lambda x: (DTensor.from_local(x, mesh, [R]) @ sharded).full_tensor())
    for rows in (2, 3, 5, 3):
        x = randn(rows, 4)
        assert_same(f(x), x @ w)
    assert_same(ft.vmap(f)(x.expand(2, 3, 4)), (x @ w).expand(2, 3, 4))

    def looped(w, x):
        return whole(ft.scan(lambda h, _: (to((h @ w).sin(), R), None), x, length=3)[0]).sum()

    assert_same(whole(ft.grad(looped)(sharded, placed(mesh, x, R))), ft.grad(looped)(w, x))


@pytest.mark.filterwarnings("ignore:jit keeps tracing")
def test_one_rank_alone_never_goes_back_to_eager(mesh, monkeypatch):
    """Its messages would be others."""
    w, seen = placed(mesh, randn(4).requires_grad_(), S0), []

    @ft.jit
    def f(w, step):
        total = w.square().sum().full_tensor()
        if RANK:
            seen.append((step, total.item()))
        return total

    monkeypatch.delenv("FUNCTRACE_BACKEND")
    for step in range(20):
        assert_same(f(w, str(step * RANK)), whole(w).square().sum())


def test_ranks_that_disagree_on_a_shape_raise(mesh):
    w = placed(mesh, randn(4, 2), S0)
    f = ft.jit(lambda x: (DTensor.from_local(x, mesh, [S1]) @ w).full_tensor())
    for _ in range(3):
        f(randn(3, 2))
    with pytest.raises(StructureError, match=r"rank 0: a sum of f64\[3,2\]\n  rank 1: a sum of f64\[4,2\]"):
        f(randn(3 + RANK, 2))


def test_what_is_refused(mesh):
    x = placed(mesh, randn(4, 2), S0)
    before = copy.deepcopy(x)
    with pytest.raises(UnsupportedError, match="add a dimension to a DTensor"):
        ft.vmap(torch.sin)(x)
    with pytest.raises(UnsupportedError, match="add a dimension to a DTensor"):
        ft.jacrev(torch.sin)(x)
    with pytest.raises(DifferentiationError, match="DTensor that is Partial"):
        ft.grad(torch.sum)(x.sum(0))
    with pytest.raises(UnsupportedError, match="torch's own c10d"):
        ft.jit(lambda x: distribute_tensor(x, mesh, [S0]))(randn(4))
    with pytest.raises(StructureError, match="psum takes plain tensors"):
        ft.distributed.psum(x)
    with pytest.raises(UnsupportedError, match="autograd would record it"):
        ft.jit(lambda x, y: x.add_(y))(x, x.clone().requires_grad_())
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        ft.jit(lambda x: x + torch.ones(4, 2))(x)
    for f in (lambda y: y.register_hook(print), lambda y: y.detach().requires_grad_(), lambda y: y.is_leaf):
        with pytest.raises(UnsupportedError, match="DTensor"):
            ft.jit(lambda x, f=f: f(x * 2))(x.clone().requires_grad_())
    assert_same(whole(x), whole(before))
