import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.errors import ConcretizationError, StructureError, UnsupportedError
from functrace.testing import check_vmap
from tests.support import loops
from tests.support.eager import assert_same, seeded
from tests.support.programs import normal

x, w = normal(5, 3), normal(3, 4, seed=1)
labels = torch.tensor([2, 0, -1, 1, 2])


def fill(angle):
    turn = torch.zeros(2, 2, dtype=angle.dtype)
    turn[0, 0] = turn[1, 1] = angle.cos()
    turn[1] += angle.sin()
    return turn


CASES = {
    "shared_weights": (lambda x, w: (x @ w).tanh(), (x, w), (0, None)),
    "batched_weights": (lambda x, w: x @ w, (x, normal(3, 2, 4)), (None, 1)),
    "convolution_weights": (F.conv1d, (normal(2, 1, 3, 6), normal(2, 4, 3, 2)), 0),
    "negative_dim": (lambda x: x.cumsum(0), (x,), -1),
    "batched_index": (lambda w, i: w[i].sin(), (w, labels), (None, 0)),
    "both_indexed": (lambda x, i: x[i], (x, labels), 0),
    "fresh_zeros": (fill, (x[:, 0],), 0),
    "unbatched_result": (lambda x, w: (x, w * 2, 3, None), (x, w), [0, None]),
    "tree": (
        lambda p: p["a"] * p["b"][0] + p["b"][1],
        ({"a": x, "b": (x.T, 2.0)},),
        ({"b": (1, None), "a": 0},),
    ),
    "static_leaf": (lambda x, op: op(x), (x, torch.exp), 0),
    "zero_dim_promotion": (lambda s: s * w.float(), (x[:, 0],), 0),
    "reads_shared_value": (lambda x, w: x if w.sum() > 0 else -x, (x, w), (0, None)),
    "strided_example": (lambda x: x.T.contiguous().view(-1), (normal(3, 2, 4),), 1),
}


@pytest.mark.parametrize(("f", "args", "in_dims"), CASES.values(), ids=CASES)
def test_vmap_equals_a_loop(f, args, in_dims, backend):
    check_vmap(f, args, in_dims)


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_layers(layer):
    check_vmap(layer(3, 4).double(), (normal(2, 3, 3),))


@pytest.mark.parametrize(
    ("out_dims", "each"),
    [(0, (0, 0, 0)), (-1, (1, 2, 2)), ((1, 0), (1, 0, 0)), ((0, {"b": None, "a": -2}), (0, 1, None))],
)
@pytest.mark.parametrize("chunk_size", [None, 1, 2, 9])
def test_out_dims_and_chunks(out_dims, each, chunk_size):
    def f(x, w, *, bias):
        return x @ w + bias, {"a": x.outer(x), "b": w.sin()}

    y, rest = loops.vmap(lambda x: f(x, w, bias=w[0]))(x)
    y, a, b = (
        z[0] if dim is None else z.movedim(0, dim)
        for z, dim in zip((y, rest["a"], rest["b"]), each, strict=True)
    )
    assert_same(
        ft.vmap(f, (0, None), out_dims, chunk_size=chunk_size)(x, w, bias=w[0]), (y, {"a": a, "b": b})
    )


def test_chunks_are_a_loop_with_small_intermediates():
    def f(x):
        return x.outer(x).sum()

    program = ft.make_ir(ft.vmap(f, chunk_size=4))(normal(400, 30))
    assert "[4,30,30]" in str(program) and "[400,30,30]" not in str(program)
    ft.testing.check_grads(ft.vmap(f, chunk_size=2), (x,))


def test_nested_maps_close_over_each_other(backend):
    assert_same(ft.vmap(lambda a: ft.vmap(lambda b: (a * b).sum(), 1)(w))(x), x @ w)


def test_arrays_dataclasses_and_empty_batches():
    @dataclasses.dataclass
    class Point:
        x: object
        w: object

    f = ft.vmap(lambda point: point.x @ point.w, (Point(0, None),))
    assert_same(f(Point(x.numpy(), np.asarray(w))), x @ w)
    assert f(Point(x[:0], w)).shape == (0, 4)


def test_results_have_a_history():
    leaf = w.clone().requires_grad_()
    ft.vmap(lambda x: x @ leaf)(x).sum().backward()
    assert_same(leaf.grad, x.sum(0)[:, None].expand(3, 4))


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_writes_reach_batched_arguments_and_shared_tensors_once(chunk_size):
    target, calls = x.T.clone(), torch.zeros(())

    def f(column, w):
        calls.add_(1)
        column[1:] = w[1:, 0]
        return column.mul_(2).sum()

    sums = ft.vmap(f, (1, None), chunk_size=chunk_size)(target, w)
    assert_same(target, 2 * torch.cat([x.T[:1], w[1:, :1].expand(2, 5)]))
    assert_same((sums, calls), (target.sum(0), torch.tensor(1.0)))


def test_a_batched_write_to_a_shared_tensor_is_refused():
    total = torch.zeros(3).double()
    with pytest.raises(StructureError, match=r"differs between examples into a f64\[3\]"):
        ft.vmap(total.add_)(x)
    assert not total.any()


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_draws_are_those_of_torch_func(randomness, chunk_size):
    def f(x):
        return x + torch.rand(3, dtype=x.dtype)

    ours, theirs = (
        vmap(f, randomness=randomness, chunk_size=chunk_size) for vmap in (ft.vmap, torch.func.vmap)
    )
    assert_same(seeded(ours, x), seeded(theirs, x))


def test_draws_need_a_mode_also_inside_a_loop():
    for f in (F.dropout, lambda x: ft.fori_loop(0, 2, lambda _, x: x + torch.rand(()), x)):
        with pytest.raises(UnsupportedError, match='randomness="different"'):
            ft.vmap(f)(x)
        results = ft.vmap(f, randomness="different")(torch.ones(2, 64))
        assert not torch.equal(*results)


def test_reading_a_batched_value_names_the_line():
    with pytest.raises(ConcretizationError, match=r"(?s)5 examples.*test_vmap.py.*if x.sum\(\) > 0.*cond"):
        ft.vmap(lambda x: x if x.sum() > 0 else -x)(x)
    with pytest.raises(ConcretizationError):
        ft.vmap(lambda x: x * torch.rand(()).item(), randomness="different")(x)


def test_distributions_still_validate():
    def log_prob(scale):
        return torch.distributions.Normal(0.0, scale, validate_args=True).log_prob(scale).sum()

    assert_same(ft.vmap(ft.grad(log_prob))(x.abs()), loops.vmap(torch.func.grad(log_prob))(x.abs()))
    with pytest.raises(ValueError, match=r"(?s)outside its support.*test_vmap.py"):
        ft.vmap(log_prob)(x)


def first(a, *_):
    return a


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ft.vmap(first)(x, {"w": w}),
            r"(?s)args\[0\] is f64\[5,3\].*args\[1\]\['w'\] is f64\[3,4\].*in_dims",
        ),
        (lambda: ft.vmap(first, 2)(x), r"in_dims has 2 for args\[0\], but that is f64\[5,3\]"),
        (lambda: ft.vmap(first)(x, 0.5), r"(?s)args\[1\], but that is a Python number.*None"),
        (lambda: ft.vmap(first, (0, 0))(x), "does not fit the structure"),
        (lambda: ft.vmap(first, None)(x), "at least one tensor"),
        (lambda: ft.vmap(first, "0")(x), "ints or None"),
        (lambda: ft.vmap(first, 0, 2)(x), "out_dims has 2 for output"),
        (lambda: ft.vmap(first, 0, (0, 0))(x), "does not fit the structure"),
        (lambda: ft.vmap(first, 0, None)(["a", x]), r"None for output\[1\]"),
        (lambda: ft.vmap(first, randomness="any"), "randomness must be"),
        (lambda: ft.vmap(first, chunk_size=0), "chunk_size must be"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_sparse_batches_are_refused():
    with pytest.raises(UnsupportedError, match="dense tensors only"):
        ft.vmap(first)(x.to_sparse())
