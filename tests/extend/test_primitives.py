"""Primitives that users define."""

import copy

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.errors import DifferentiationError, StructureError, UnsupportedError
from functrace.extend import Primitive
from tests.support.eager import assert_same
from tests.support.primitives import polar, running_sum, softplus
from tests.support.programs import normal

X, Y = normal(4, 3, seed=2), normal(4, 3, seed=3)


def same(x, **_):
    return x


@pytest.fixture(autouse=True)
def _torch_backend(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x, y: softplus(x, sharpness=2.0) * y, lambda x, y: F.softplus(x, 2.0) * y),
        (lambda x, y: running_sum(x * y).sin(), lambda x, y: (x * y).cumsum(-1).sin()),
        (polar, lambda x, y: (x.hypot(y), y.atan2(x))),
    ],
    ids=["scalar", "linear", "several"],
)
def test_values_derivatives_and_batches(ours, theirs):
    assert_same([ours(X, Y), ft.jit(ours)(X, Y)], [theirs(X, Y)] * 2)
    ft.testing.check_grads(ours, (X, Y))
    assert_same(ft.vmap(ours, (1, None))(X, Y[:, 0]), torch.vmap(theirs, (1, None))(X, Y[:, 0]))
    assert torch.autograd.gradgradcheck(ours, (X[0].clone().requires_grad_(), Y[0].clone().requires_grad_()))


@pytest.mark.emulated
def test_a_scalar_expression_fuses(backend):
    calls = []
    leaky = Primitive(
        "leaky",
        lambda x, slope: x,
        lambda x, slope: calls.append(x) or torch.where(x > 0, x, x * slope),
        scalar=lambda x, slope: torch.where(x > 0, x, x * slope),
    )

    def loss(f, g):
        return lambda x, slope: g(f(x.sin(), slope)).square().sum()

    x, slope = normal(64, 33).float(), normal(33).float()
    ours = ft.value_and_grad(loss(leaky, softplus))
    expected = ft.value_and_grad(loss(lambda x, slope: torch.where(x > 0, x, x * slope), F.softplus))(
        x, slope
    )
    assert_same(ft.jit(ours)(x, slope), expected)
    assert_same(ft.jit(loss(leaky, softplus))(x, slope), expected[0])
    assert len(calls) == (backend == "torch")
    if backend != "torch":
        report = ft.explain(ours, x, slope, backend=backend)
        assert len(report.kernels) == 1 and not report.torch_calls


def test_it_is_one_equation_between_kernels(backend):
    def f(x):
        return running_sum(x.t().sin()).t().exp() + softplus(x, sharpness=3.0)

    assert_same(ft.jit(f)(X), X.sin().cumsum(0).exp() + F.softplus(X, 3.0))
    (equation,) = [e for e in ft.make_ir(f)(X).equations if e.primitive is softplus]
    assert equation.params == {"sharpness": 3.0} and "softplus[sharpness=3.0]" in str(ft.make_ir(f)(X))
    assert copy.deepcopy(softplus) is softplus


def test_the_rule_and_not_the_expression_gives_the_derivative(backend):
    rounded = Primitive("rounded", same, torch.round, lambda dx, x, y: 2 * dx[0], scalar=torch.round)
    assert_same(
        ft.jit(ft.value_and_grad(lambda x: rounded(x).sum()))(X), (X.round().sum(), torch.full_like(X, 2))
    )


def test_sizes_may_vary(backend):
    traces = []

    def loss(x):
        traces.append(x.ndim)
        return softplus(x).sum()

    elementwise = ft.jit(loss, dynamic=True)
    general = ft.jit(lambda x: ft.vmap(running_sum)(x).sin().sum() + polar(x, x.exp())[0].sum(), dynamic=True)
    for shape in ((4, 3), (6, 5)):
        x = normal(*shape).requires_grad_()
        expected = F.softplus(x).sum() + x.cumsum(1).sin().sum() + x.hypot(x.exp()).sum()
        assert_same(torch.autograd.grad(elementwise(x) + general(x), x), torch.autograd.grad(expected, x))
    assert len(traces) == 1


def test_a_budget_cuts_it_into_pieces():
    x, w = normal(512, 8), normal(8, 256)
    limited = ft.grad(ft.remat(lambda x: softplus(x @ w).sum(), budget=512 * 256 * 2))
    assert_same(limited(x), torch.func.grad(lambda x: F.softplus(x @ w).sum())(x))


def test_a_new_definition_meets_no_old_cache(backend):
    cell = {}
    step = ft.jit(ft.value_and_grad(lambda x: cell["scaled"](x).sum()))
    for k in (2.0, 3.0):
        times = lambda x, k=k: x * k
        cell["scaled"] = Primitive("scaled", same, times, lambda dx, x, y, k=k: dx[0] * -k, scalar=times)
        assert_same(step(X), (k * X.sum(), torch.full_like(X, -k)))


def test_rules_see_what_has_changed(backend):
    config = {"k": 2.0}
    times = lambda x: x * config["k"]
    scaled = Primitive("scaled", same, times, lambda dx, x, y: -times(*dx), scalar=times)
    step, forward = ft.value_and_grad(lambda x: scaled(x).sum()), ft.jit(lambda x: scaled(x).sum())
    jitted = ft.jit(step)
    for config["k"] in (2.0, 3.0):
        x = X.clone().requires_grad_()
        forward(x).backward()
        expected = (config["k"] * X.sum(), torch.full_like(X, -config["k"]))
        assert_same([jitted(X), step(X), (forward(X), x.grad)], [expected] * 3)


def _reading(rule, config):
    """`x * config[name]`, where only `rule` reads that for the gradient."""

    def times(x, name):
        return x * config[name]

    inner = Primitive("scaled", same, times, scalar=times)
    rules = {
        "jvp": {"jvp": lambda dx, x, y, name: times(*dx, name)},
        "scalar": {"scalar": times},
        "transpose": {
            "jvp": lambda dx, x, y, name: scaled(*dx, name=name),
            "transpose": lambda ct, x, name: [times(ct, name)],
        },
        "another primitive's": {"jvp": lambda dx, x, y, name: inner(*dx, name=name)},
    }
    scaled = Primitive("scaled", same, times, **rules[rule])
    return scaled


@pytest.mark.parametrize("in_tensor", [False, True])
@pytest.mark.parametrize("rule", ["jvp", "scalar", "transpose", "another primitive's"])
def test_each_rule_sees_a_change_for_each_parameter(rule, in_tensor):
    config = {"a": torch.tensor(2.0).double() if in_tensor else 2.0, "b": 3.0}
    scaled = _reading(rule, config)

    def total(x):
        return (scaled(x, name="a") + scaled(x, name="b")).sum()

    forward, step = ft.jit(total), ft.jit(ft.grad(total))
    for a in (2.0, 4.0, 5.0):
        config["a"] = config["a"].fill_(a) if in_tensor else a
        x = X.clone().requires_grad_()
        found = [*torch.autograd.grad(forward(x), x), step(X), ft.grad(total)(X)]
        assert_same(found, [torch.full_like(X, a + 3)] * 3)


def test_a_program_refuses_rules_that_have_changed():
    config = {"a": 2.0}
    scaled = _reading("scalar", config)
    trace = ft.make_ir(lambda x: ft.fori_loop(0, 2, lambda _, x: scaled(x, name="a"), x))
    programs = [trace(X), trace(X), ft.jit(trace(X))]
    assert_same([program(X) for program in programs], [4 * X] * 3)
    config["a"] = 3.0
    for program in programs:
        with pytest.raises(ft.errors.ConcretizationError, match="a rule of scaled reads has changed"):
            program(X)
    assert_same(trace(X)(X), 9 * X)


def test_parameters_that_only_compare_equal_are_kept_apart():
    signed = Primitive("signed", same, lambda x, like: x.copysign(like))
    both = ft.jit(lambda x: [signed(x, like=0.0), signed(x, like=-0.0)])
    assert_same(both(X), [X.abs(), -X.abs()])
    one = ft.jit(lambda x, like: signed(x, like=like))
    assert_same([one(X, 0.0), one(X, -0.0), one(X, 1.0)], [X.abs(), -X.abs(), X.abs()])


@pytest.mark.parametrize("implementation", [same, lambda x: torch.from_numpy(x.numpy())])
def test_a_result_shares_no_memory(implementation, backend):
    x, identity = X.clone(), Primitive("identity", same, implementation)
    identity(x).zero_()
    ft.jit(lambda x: identity(x))(x).zero_()
    assert_same(x, X)


def test_an_integer_operand_has_no_tangent():
    def jvp(tangents, operands, result):
        assert tangents[1] is None
        return tangents[0] * operands[1]

    times = Primitive("times", lambda x, n: x, torch.mul, jvp)
    assert_same(ft.grad(lambda x: times(x, torch.arange(3)).sum())(X[0]), torch.arange(3).double())


def of(type_rule=same, implementation=torch.sin, **rules):
    return Primitive("mine", type_rule, implementation, **rules)


def gradient(primitive):
    return ft.grad(lambda x: primitive(x).sum())(X)


def linear(**rules):
    primitive = of(jvp=lambda dx, x, y: primitive(*dx), **rules)
    return primitive


MISUSE = [
    (lambda: Primitive("no name", same, same), ValueError, "identifier"),
    (lambda: of(implementation=None), TypeError, "implementation of mine must be a function"),
    (lambda: of(scalar="sin({0})"), TypeError, "scalar of mine must be a function, not str"),
    (lambda: of()(1.0), TypeError, "must be tensors, not float"),
    (lambda: of()(X, weight=Y), TypeError, "parameter weight of mine cannot be a Tensor"),
    (lambda: of(lambda x: x.shape)(X), StructureError, "must return a TensorType"),
    (lambda: of(lambda x: [x, x])(X), StructureError, "multiple_results=True"),
    (lambda: of(multiple_results=True)(X), StructureError, "a sequence of TensorTypes"),
    (lambda: ft.jit(of(implementation=torch.t))(X), StructureError, r"returned f64\[3,4\], where f64\[4,3\]"),
    (lambda: of(implementation=lambda x: x.numpy())(X), StructureError, "returned ndarray"),
    (lambda: of(implementation=torch.sin_)(X.clone()), UnsupportedError, "has written to an operand"),
    (lambda: gradient(of()), DifferentiationError, "mine has no jvp rule"),
    (lambda: gradient(linear()), DifferentiationError, "mine has no transpose rule"),
    (lambda: gradient(linear(transpose=lambda ct, x: ct)), StructureError, "must return a sequence of 1"),
    (
        lambda: gradient(of(jvp=lambda dx, x, y: dx[0].sum())),
        StructureError,
        r"jvp rule of mine returned f64\[\]",
    ),
    (
        lambda: gradient(of(jvp=lambda dx, x, y: dx[0].sin())),
        DifferentiationError,
        "not linear, because of sin",
    ),
    (lambda: gradient(of(jvp=lambda dx, x, y: dx[0] * Y)), UnsupportedError, "Make that tensor an operand"),
    (
        lambda: gradient(of(jvp=lambda dx, x, y: dx[0] * y.max().item())),
        ft.errors.ConcretizationError,
        "rule",
    ),
    (lambda: ft.vmap(of(batch=lambda x, _: x[0][0]))(X), StructureError, "batch rule of mine returned"),
    (lambda: ft.jit(of(scalar=torch.special.i0))(X), UnsupportedError, "uses aten.i0, which kernels cannot"),
    (
        lambda: ft.jit(of(scalar=lambda x: x.float()))(X),
        StructureError,
        r"scalar rule of mine returned f32\[\]",
    ),
    (lambda: of(lambda x: x._replace(shape=(2,)), scalar=same)(X), StructureError, "must keep the shape"),
]


@pytest.mark.parametrize(("misuse", "error", "message"), MISUSE, ids=[row[2] for row in MISUSE])
def test_misuse_is_explained(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()
