"""`laplacian` as a user calls it."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.errors import DifferentiationError
from tests.support import loops
from tests.support.eager import assert_same, seeded
from tests.support.laplacians import eager_laplacian
from tests.support.programs import normal

X, W, V = normal(4), normal(4, 6, seed=1), normal(6, 6, seed=2)


def network(w, x):
    return ((x @ w).tanh() @ V).tanh().sum()


def wave_function(x):
    r = x.view(2, 2)
    orbitals = (r @ W[:2, :4]).tanh().view(2, 2, 2).transpose(0, 1) * (-r.norm(dim=1)).exp()[:, None]
    return torch.linalg.det(orbitals).sum().abs().log() + torch.linalg.slogdet(orbitals[0])[1]


def attention(x):
    q = (x @ W).view(1, 1, 3, 2)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.layer_norm(F.scaled_dot_product_attention(q, q.sin(), q.cos()).flatten(), (6,))


def with_constants(x):
    with torch.no_grad():
        scale = x.norm()
    return (x * scale).sin() * x.detach().sum()


def with_writes(x):
    y = x.clone()
    y[1:] *= x[:-1].exp()
    return y.clamp(max=0.5) * F.dropout(x, 0.5)


FUNCTIONS = {
    "network": lambda x: network(W, x),
    "matrix on the left": lambda x: (W.T @ x).sin() + F.linear(x, W.T, V[0]).square(),
    "linear": lambda x: x @ W,
    "wave function": wave_function,
    "attention": attention,
    "no_grad and detach": with_constants,
    "writes and draws": with_writes,
    "elu at its kink": lambda x: F.elu(x - x[0].detach()) + F.selu(x - x[1].detach()),
    "opaque": lambda x: torch.special.i0(x * x.sum()),
    "checkpoint": lambda x: torch.utils.checkpoint.checkpoint(network, W, x, use_reentrant=False),
}


@pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)
def test_it_equals_autograd_twice(f):
    assert_same(seeded(ft.laplacian(f), X), seeded(eager_laplacian, f, X))


def test_kernels_for_a_batch_and_its_gradient(backend):
    def loss(laplacian, vmap, w):
        return sum(y.square().sum() for y in vmap(lambda x: laplacian(lambda x: network(w, x), x))(V[:, :4]))

    ours = ft.jit(ft.grad(lambda w: loss(lambda f, x: ft.laplacian(f)(x), ft.vmap, w)), backend=backend)
    w = W.clone().requires_grad_()
    (expected,) = torch.autograd.grad(loss(eager_laplacian, loops.vmap, w), w)
    assert_same(ours(W), expected)


def test_autograd_reaches_a_modules_parameters():
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)).double()
    found, expected = (
        torch.autograd.grad(sum(y.square().sum() for y in results), [*model.parameters()])
        for results in (ft.laplacian(model)(X), eager_laplacian(model, X))
    )
    assert_same(found, expected)


def test_trees_argnums_and_aux():
    def f(unused, a, tree, *, power):
        b = tree["b"] * tree["count"]
        return {"y": (a[:, None] * b).sin(), "z": [a.sum() ** power, 7, b.argmax()]}, a * unused

    a, b = X[:2], X[1:]
    (value, gradient, laplacian), aux = ft.laplacian(f, (1, -1), has_aux=True)(
        3.0, a, {"b": b, "count": 2}, power=3
    )
    _, jacobian, second = eager_laplacian(lambda x: (x[:2, None] * x[2:] * 2).sin(), torch.cat([a, b]))
    assert_same((value, aux), f(3.0, a, {"b": b, "count": 2}, power=3))
    assert_same(gradient, ft.jacfwd(f, (1, 2), has_aux=True)(3.0, a, {"b": b, "count": 2}, power=3)[0])
    assert_same(gradient["y"][0], jacobian[..., :2])
    assert_same(laplacian, {"y": second, "z": [12 * a.sum(), None, None]})


def test_numbers_and_empty_arguments():
    assert ft.laplacian(lambda x: x**3)(2.0) == (8, 12, 12)
    value, gradient, laplacian = ft.laplacian(lambda x: (x.sum() + 1).exp())(X[:0])
    assert (value, gradient.shape, laplacian) == (torch.e, (0,), 0)


def test_results_may_be_complex_and_arguments_may_not():
    value, gradient, laplacian = ft.laplacian(lambda x: (1j * x @ X.to(torch.complex128)).exp())(X.cos())
    assert_same((gradient, laplacian), (1j * X * value, -X.square().sum() * value))
    with pytest.raises(DifferentiationError, match="Laplacian needs real values"):
        ft.laplacian(torch.exp)(X * 1j)


@pytest.mark.parametrize("x", [-60.0, 60.0])
def test_no_jacobian_is_squared_out_of_range(x):
    _, gradient, laplacian = ft.laplacian(lambda x: x.exp().log())(torch.tensor(x))
    assert_same((gradient, laplacian), (torch.tensor(1.0), torch.tensor(0.0)))


@pytest.mark.parametrize(
    "f",
    [
        lambda t, x: t.scan(lambda h, row: (h.sqrt() + row.exp(), h * row), x.new_zeros(()), x)[1],
        lambda t, x: t.cond(x[0] > 9, lambda: x.exp(), lambda: torch.zeros_like(x)).sqrt() + x.sin(),
        lambda t, x: t.while_loop(lambda h: h.sum() < 9, lambda h: h + h.sqrt() + x.exp(), x.new_zeros(4)),
    ],
    ids=["scan", "cond", "while_loop"],
)
def test_a_constant_meets_no_infinite_slope(f):
    assert_same(ft.laplacian(lambda x: f(ft, x))(X), eager_laplacian(lambda x: f(loops, x), X))


def test_a_rule_whose_loop_runs_as_long_as_its_tangent_needs():
    @ft.custom_jvp
    def geometric(x):
        return 1 / (1 - x)

    @geometric.defjvp
    def _(xs, tangents):
        (x,), y = xs, geometric(*xs)
        first = tangents[0] * y
        _, total = ft.while_loop(
            lambda c: c[0].abs().max() > 1e-30, lambda c: (c[0] * x, c[0] + c[1]), (first, 0 * x)
        )
        return y, total

    def f(g, x):
        return g(0.3 * (x @ W).sin()).prod()

    assert_same(ft.laplacian(f, 1)(geometric, X), eager_laplacian(lambda x: f(lambda x: 1 / (1 - x), x), X))


def test_effects_happen_once(capsys):
    def f(x):
        return ft.scan(lambda h, _: (ft.debug.print("step") or h.sin(), None), x, length=2)[0]

    ft.laplacian(f)(X)
    assert capsys.readouterr().out.count("step") == 2


def test_a_layer_costs_one_product_for_each_input():
    """The first needs none, since its Jacobian is its matrix."""
    program = ft.make_ir(ft.laplacian(network, 1))(W, X)
    rows = [x.operands[0].shape[0] for x in program.equations if x.primitive.name == "matmul"]
    assert sorted(rows) == [1, 1, 1, len(X)]


def test_sizes_may_vary_and_it_can_be_pickled():
    f = ft.jit(pickle.loads(pickle.dumps(ft.laplacian(torch.linalg.vector_norm))), backend="torch")
    for size in range(2, 7):
        x = normal(size)
        assert_same(f(x), (x.norm(), x / x.norm(), (size - 1) / x.norm()))


@pytest.mark.emulated
def test_dropout_has_eagers_mask(backend):
    f, x = lambda x: F.dropout(x.sin(), 0.5).square().sum(), torch.rand(12)
    assert_same(seeded(lambda: ft.laplacian(f)(x)[0]), seeded(lambda: f(x)))
