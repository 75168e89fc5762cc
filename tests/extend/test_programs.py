"""Calling programs, and interpreting them."""

import collections
import copy
import dataclasses
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.errors import ConcretizationError, DifferentiationError, StructureError, UnsupportedError
from tests.support.eager import assert_same, seeded
from tests.support.interpreter import interpreted
from tests.support.programs import normal

W, X, Y = normal(3, 3, seed=1), normal(4, 3, seed=2), normal(4, 3, seed=3)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    extra: dict


@pytest.fixture(autouse=True)
def _torch_backend(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")


def layer(batch, scale, *, name):
    h = (batch.x @ W * scale).tanh() + batch.extra["b"] - batch.extra["a"]
    return {"pair": Pair(h, h.sum(0).t()), "name": name, "nothing": None}


def test_a_program_takes_and_returns_trees():
    program = ft.make_ir(layer)(Batch(X, {"a": X[0], "b": X[1]}), 0.5, name="first")
    batch = Batch(Y, {"b": Y[0], "a": Y[1]})
    result, expected = program(batch, 0.5, name="first"), layer(batch, 0.5, name="first")
    assert type(result["pair"]) is Pair and result["name"] == "first" and result["nothing"] is None
    assert_same(result["pair"], expected["pair"])
    assert type(program) is ft.Program and len(program.captured) == 1 and program.captured[0] is W


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X[:2], 2.0), {}, r"args\[0\] is f64\[2,3\], but the program takes f64\[4,3\]"),
        ((X.float(), 2.0), {}, r"args\[0\] is f32"),
        ((1.0, 2.0), {}, r"args\[0\] is 1.0"),
        ((X, 3.0), {}, r"args\[1\] is 3.0, but the program takes 2.0"),
        ((X, 2), {}, r"args\[1\] is 2,"),
        ((X, X), {}, r"args\[1\] is f64"),
        ((X,), {}, "structure"),
        ((X, 2.0), {"out": None}, "structure"),
    ],
)
def test_other_arguments_are_refused(args, kwargs, message):
    program = ft.make_ir(torch.mul)(X, 2.0)
    for call in (program, ft.jit(program)):
        with pytest.raises(StructureError, match=message):
            call(*args, **kwargs)


def test_one_example_may_serve_for_two_arguments():
    assert_same(ft.make_ir(lambda x, y: x * y.sin())(X, X)(X, Y), X * Y.sin())


def test_a_program_from_types_runs():
    assert_same(ft.make_ir(torch.sin)(ft.TensorType((4, 3), torch.float64))(X), X.sin())


def test_captured_tensors_are_read_written_and_differentiated():
    ours, theirs = (torch.nn.BatchNorm1d(3).double() for _ in range(2))
    program = ft.make_ir(ours)(X)
    assert ours.num_batches_tracked == 0
    for call, module in ((program, ours), (theirs, theirs)):
        module.weight.data.mul_(2)
        call(Y).sin().sum().backward()
    assert_same([*ours.buffers(), ours.weight.grad], [*theirs.buffers(), theirs.weight.grad])
    ours.float()
    with pytest.raises(StructureError, match="captured a tensor as f64"):
        program(Y)


def test_writes_reach_the_arguments_unless_those_overlap():
    def f(x, y):
        return x.mul_(2) + y

    program, x = ft.make_ir(f)(X.clone(), Y), X.clone()
    assert_same([program(x, Y), x], [2 * X + Y, 2 * X])
    with pytest.raises(UnsupportedError, match="shares memory"):
        program(x, x)
    with pytest.raises(UnsupportedError, match="shares memory"):
        ft.make_ir(f)(x, x)(x, Y)
    assert_same(x, 2 * X)


def test_a_sparse_argument_stays_the_same():
    matrix = X.relu().to_sparse()
    program = ft.make_ir(torch.mm)(matrix, W)
    assert_same(program(matrix, -W), -X.relu() @ W)
    with pytest.raises(StructureError, match=r"args\[0\]"):
        program(matrix * 2, W)


def test_each_call_draws():
    program = ft.make_ir(lambda x: F.dropout(x))(X)
    assert_same(seeded(lambda: [program(X), program(X)]), seeded(lambda: [F.dropout(X), F.dropout(X)]))


@pytest.mark.parametrize("wrap", [lambda f: f, ft.jit])
def test_reads_are_checked(wrap):
    def f(x):
        mask = x + torch.rand_like(x) > -9
        return x * mask.cumsum(0) if mask.all() else -x

    program = wrap(ft.make_ir(f)(X))
    assert_same(seeded(lambda: (program(Y), torch.rand(1))), seeded(lambda: (f(Y), torch.rand(1))))
    with pytest.raises(ConcretizationError, match="the value that it reads at test_programs"):
        program(Y - 20)


def test_a_mask_is_computed_again():
    program = ft.make_ir(lambda x: x[x > 0])(torch.tensor([1.0, -1.0, 2.0]))
    assert program(torch.tensor([-1.0, 3.0, 4.0])).tolist() == [3, 4]
    with pytest.raises(ConcretizationError):
        program(torch.ones(3))


def test_a_read_inside_a_transform_is_not_taken_for_all_values():
    with pytest.raises(UnsupportedError, match="read the value of an argument"):
        ft.jit(lambda x: ft.make_ir(lambda y: y if y[0, 0] > 0 else -y)(x)(-x))(X)


def test_a_functions_backward_is_kept_though_the_example_needs_no_gradient():
    class Rounded(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, grad: 3 * grad if ctx.needs_input_grad[0] else None)

    program = ft.make_ir(lambda x: Rounded.apply(2 * x).sum())(X)
    assert_same(ft.grad(program)(X), torch.full_like(X, 6))


def test_a_program_traced_without_gradients_has_none():
    with torch.no_grad():
        program = ft.make_ir(lambda x: x.sin().sum())(X)
    assert_same(program(Y), Y.sin().sum())
    with pytest.raises(DifferentiationError, match="was traced under"):
        ft.grad(program)(X)


def test_jit_tells_equal_programs_apart():
    first, second = (ft.make_ir(lambda x, w=w: x * w)(X) for w in (X, Y))
    assert first == second
    holder = [first]
    passed, found = ft.jit(lambda program, x: program(x)), ft.jit(lambda x: holder[0](x))
    for holder[0], w in ((first, X), (second, Y)):
        assert_same([passed(holder[0], X), found(X)], [X * w, X * w])


def test_no_cache_keeps_what_a_program_has_captured():
    w = X.clone()
    reference = weakref.ref(w)
    ft.make_ir(w.mul)(X)(Y)
    del w
    gc.collect()
    assert reference() is None


def pooled(x, y, count):
    return (x[1:] * y[:-1]).mean(0) * count, x.reshape(-1)[::2], x.shape[0]


def test_sizes_vary(backend):
    program = ft.make_ir(ft.jit(pooled, dynamic=True))(normal(6, 3), normal(6, 3), 11)
    total = lambda f: lambda x, y: sum(z.sin().sum() for z in f(x, y, 4)[:2])
    outer = ft.jit(ft.grad(total(program)), dynamic=True)
    for rows, columns in ((5, 4), (9, 2)):
        x, y = normal(rows, columns), normal(rows, columns, seed=1)
        assert_same(program(x, y, rows + 7), pooled(x, y, rows + 7))
        expected = torch.func.grad(total(pooled))(x, y)
        total(program)(x.requires_grad_(), y).backward()
        assert_same([x.grad, outer(x.detach(), y)], [expected] * 2)
    with pytest.raises(StructureError, match=r"args\[1\] is f64\[5,3\], but the program takes f64\[4,3\]"):
        program(X, normal(5, 3), 2)
    with pytest.raises(StructureError, match="n >= "):
        program(X[:1], X[:1], 2)


def test_a_call_need_not_repeat_the_examples_strides():
    program = ft.make_ir(ft.jit(torch.sin, dynamic=True))(normal(4, 8)[:, :3])
    for x in (normal(5, 6), normal(5, 6).t(), normal(5, 6)[:, 1::2]):
        assert_same(program(x), x.sin())


def test_a_deep_copy_has_tensors_of_its_own():
    w = W.clone()
    program = ft.make_ir(ft.jit(lambda x: torch.special.i0(x @ w), dynamic=True))(X)
    twin = copy.deepcopy(program)
    twin.captured[0].zero_()
    assert_same([program(Y[:2]), twin(Y[:2])], [torch.special.i0(Y[:2] @ W), torch.ones_like(Y[:2])])
    assert twin == program


@pytest.mark.parametrize("edit", [lambda a: a.mul_(2), torch.Tensor.t_, lambda a: a.copy_(-a.t())])
def test_a_sparse_matrix_is_read_as_it_is_then(edit):
    matrix = W.tril().to_sparse().t().t()
    program = ft.make_ir(lambda x: matrix @ x.t())(X)
    jitted, file = ft.jit(program), io.BytesIO()
    jitted(X)
    edit(matrix)
    ft.save(program, file)
    assert_same([program(Y), jitted(Y), ft.load(file)(Y)], [matrix.to_dense() @ Y.t()] * 3)
    matrix.zero_()
    with pytest.raises(StructureError, match="Trace the function again"):
        program(Y)


def test_it_is_copied_but_not_pickled():
    program = ft.make_ir(lambda x: x @ W)(X)
    assert_same(copy.copy(program)(Y), Y @ W)
    with pytest.raises(TypeError, match=r"Use functrace\.save"):
        pickle.dumps({"model": program})


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.jacrev])
@pytest.mark.parametrize(
    "make",
    [
        lambda: ft.make_ir(torch.sin)(X[0]),
        lambda: ft.jit(torch.sin),
        lambda: ft.extend.Primitive("sine", lambda x: x, torch.sin),
        lambda: lambda x: ft.pure_callback(lambda x: x, x, x),
    ],
    ids=["program", "jit", "primitive", "callback"],
)
def test_a_transform_of_torchs_is_refused_also_after_plain_calls(make, transform):
    f = make()
    f(X[0]), f(X[0])
    with pytest.raises(UnsupportedError, match=r"inside a torch\.func transform"):
        transform(f)(X if transform is torch.func.vmap else X[0])


def test_what_a_trace_assumed_of_sizes_is_checked():
    program = ft.make_ir(ft.jit(lambda x: x if x.shape[0] % 2 else -x, dynamic=True))(X)
    assert_same(program(normal(6, 3)), -normal(6, 3))
    with pytest.raises(StructureError, match=r"assumes .* at test_programs.py:\d+, but n = 5"):
        program(normal(5, 3))


def looping(x):
    h, ys = ft.scan(lambda h, row: ((h @ W + row).tanh(), h.sum()), x[0], x)
    return torch.special.i0(h) * 2.5 + ys.max(), torch.ones(2)


def test_an_interpreter_gives_the_functions_results_and_gradients():
    assert_same(interpreted(looping)(X), looping(X))
    x = X.clone().requires_grad_()
    interpreted(looping)(x)[0].sum().backward()
    assert_same(x.grad, ft.grad(lambda x: looping(x)[0].sum())(X))
    names = [
        [e.primitive.name for e in ft.make_ir(f)(X).equations] for f in (torch.sin, interpreted(torch.sin))
    ]
    assert names == [["sin"], ["sin"]]


def test_a_loops_body_can_be_called():
    (loop,) = ft.make_ir(lambda xs: ft.scan(lambda h, x: (h * x, None), xs[0], xs))(X).equations[-1:]
    assert_same(loop.params["body"](X[0], X[1]), [X[0] * X[1]])
    with pytest.raises(StructureError, match=r"takes \(f64\[3\], f64\[3\]\), not \(f64\[4,3\]\)"):
        loop.params["body"](X)


def test_misuse_of_an_equation_is_explained():
    sin, product = ft.make_ir(lambda x: x.sin() @ W)(X).equations
    for equation in (sin, product):
        with pytest.raises(TypeError, match=r"cannot be called on tensors.*\n.*\n.*extend.evaluate"):
            equation.primitive(*[W] * len(equation.operands))
    with pytest.raises(StructureError, match="takes 1 operands, not 2"):
        ft.extend.evaluate(sin, X, X)
    with pytest.raises(StructureError, match=r"takes \(f64\[4,3\]\), not \(f64\[3,3\]\)"):
        ft.extend.evaluate(sin, W)
    with pytest.raises(TypeError, match="an equation first"):
        ft.extend.evaluate(sin.primitive, X)
