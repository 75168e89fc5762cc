import functools

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse.linalg
import torch

import functrace as ft
from functrace.errors import ConcretizationError, DifferentiationError, StructureError, UnsupportedError
from functrace.runtime import executables
from tests.support.eager import assert_same
from tests.support.programs import normal
from tests.support.solvers import conjugate_gradients, dense_solve, iterate, newton, relax, richardson
from tests.support.traces import counting_traces

A, b, rows = normal(3, 3) / 5, normal(3, seed=1), normal(2, 3, seed=2)
EYE = torch.eye(3, dtype=torch.float64)


@pytest.fixture(autouse=True)
def _without_kernels(request, monkeypatch):
    if "backend" not in request.fixturenames:
        monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")


def solved(A, b, solve=richardson):
    return ft.custom_linear_solve(lambda x: x + A @ x, b, solve, solve)


def solved_densely(A, b):
    return torch.linalg.solve(EYE.to(b.device) + A, b)


def equilibrium(A, b, solve=relax, tangent_solve=richardson):
    return ft.custom_root(lambda z: z - (A @ z + b).tanh(), torch.zeros_like(b), solve, tangent_solve)


def unrolled(A, b):
    return functools.reduce(lambda z, _: (A @ z + b).tanh(), range(40), b)


def gradient(f):
    return ft.grad(lambda *args: f(*args).sin().sum(), (0, 1))


def eager_gradient(f, *args):
    leaves = [x.clone().requires_grad_() for x in args]
    return torch.autograd.grad(f(*leaves).sin().sum(), leaves)


def numpy_solve(matvec, b):
    return ft.pure_callback(np.linalg.solve, b, ft.jacfwd(matvec)(b), b)


def scipy_gmres(matvec, b):
    """SciPy calls `matvec` itself, with real tensors."""

    def solve(b):
        shape = len(b), len(b)
        operator = scipy.sparse.linalg.LinearOperator(
            shape, lambda x: matvec(torch.tensor(x)).numpy(), dtype=b.dtype
        )
        return scipy.sparse.linalg.gmres(operator, b, rtol=1e-13)[0]

    return ft.pure_callback(solve, b, b)


def scipy_root(f, guess):
    return ft.pure_callback(
        lambda x: scipy.optimize.root(lambda x: f(torch.tensor(x)).numpy(), x, tol=1e-13).x, guess, guess
    )


def python_loop(f, x):
    while f(x).abs().max() > 1e-13:
        x -= f(x)
    return x


each_problem = pytest.mark.parametrize(
    ("f", "reference"), [(solved, solved_densely), (equilibrium, unrolled)]
)


@pytest.mark.parametrize(
    "f",
    [
        solved,
        functools.partial(solved, solve=numpy_solve),
        equilibrium,
        functools.partial(equilibrium, solve=newton, tangent_solve=dense_solve),
        functools.partial(equilibrium, solve=scipy_root, tangent_solve=scipy_gmres),
    ],
    ids=["loop", "numpy", "root by loops", "newton", "scipy"],
)
def test_both_modes_match_finite_differences_to_second_order(f):
    ft.testing.check_grads(f, (A, b))


@each_problem
@pytest.mark.emulated
def test_per_example_gradients_compile(backend, f, reference):
    matrix, table = A.to(torch.get_default_device()), rows.to(torch.get_default_device())
    expected = zip(*(eager_gradient(reference, matrix, row) for row in table), strict=True)
    assert_same(ft.jit(ft.vmap(gradient(f), (None, 0)))(matrix, table), tuple(map(torch.stack, expected)))


@each_problem
@pytest.mark.parametrize("wrap", [lambda f: f, ft.jit, ft.remat], ids=["plain", "jit", "remat"])
def test_autograd_differentiates_twice(f, reference, wrap):
    def twice(f):
        leaves = A.clone().requires_grad_(), b.clone().requires_grad_()
        first = torch.autograd.grad(f(*leaves).sin().sum(), leaves, create_graph=True)
        sum(x.square().sum() for x in first).backward()
        return first, [leaf.grad for leaf in leaves]

    assert_same(twice(wrap(f)), twice(reference))


@each_problem
def test_a_solve_in_a_loop_and_a_branch(f, reference):
    def nest(f, A, b):
        def step(h, row):
            return ft.vmap(lambda h: ft.cond(h.sum() > 0, lambda: f(A, h + row), lambda: h * b))(h), None

        return ft.scan(step, torch.stack([b, -b]), rows)[0]

    assert_same(*(gradient(functools.partial(nest, g))(A, b) for g in (f, reference)))


def test_a_scalar_root_has_derivatives_of_every_order():
    def root(a):
        def solve(f, x):
            return iterate(lambda x: x - f(x) / ft.grad(f)(x), x)

        return ft.custom_root(lambda x: x * x - a, 1, solve, lambda g, y: y / g(1.0))

    a, factor = b[0].abs() + 2, 1
    for order in range(7):
        assert_same(root(a), factor * a ** (0.5 - order))
        root, factor = (ft.grad, ft.jacfwd)[order % 2](root), factor * (0.5 - order)


def test_a_python_loop_can_find_the_root_but_not_solve_for_every_right_hand_side():
    f, expected = functools.partial(equilibrium, solve=python_loop), eager_gradient(unrolled, A, b)
    assert_same(eager_gradient(f, A, b), expected)
    assert_same(gradient(f)(A, b), expected)
    f = functools.partial(equilibrium, tangent_solve=lambda g, y: python_loop(lambda x: g(x) - y, y.clone()))
    assert_same(ft.jit(f)(A, b), unrolled(A, b))
    with pytest.raises(ConcretizationError, match=r"functrace\.while_loop"):
        gradient(f)(A, b)


def test_a_module_gets_gradients_and_the_guess_none():
    layer, guess = torch.nn.Linear(3, 3).double(), b.clone().requires_grad_()

    def f(x):
        return ft.custom_root(lambda z: z - (layer(z) / 2 + x).tanh(), guess, relax, richardson)

    expected = eager_gradient(
        lambda A, c: unrolled(A / 2, c / 2 + b), layer.weight.detach(), layer.bias.detach()
    )
    for call in f, ft.jit(f):
        layer.zero_grad()
        call(b).sin().sum().backward()
        assert_same((layer.weight.grad, layer.bias.grad, guess.grad), (*expected, None))


def test_sinkhorn_on_a_tree_with_aux():
    def plan(cost):
        def residual(scalings):
            u, v = scalings["u"], scalings["v"]
            joint = (u[:, None] + torch.cat([v, v.new_zeros(1)]) - cost).exp()
            return {"u": (3 * joint.sum(1)).log(), "v": (3 * joint.sum(0)[:2]).log()}

        def solve(f, x):
            def step(state):
                x, steps = state
                x = x | {"u": x["u"] - f(x)["u"]}
                return x | {"v": x["v"] - f(x)["v"]}, steps + 1

            x, steps = ft.while_loop(lambda state: f(state[0])["u"].abs().max() > 1e-14, step, (x, 0))
            return x, {"steps": steps, "error": f(x)["u"].norm(), "method": "sinkhorn"}

        def normal_equations(g, y):
            transposed = ft.linear_transpose(g, y)
            return conjugate_gradients(lambda x: transposed(g(x))[0], transposed(y)[0])

        guess = {"u": cost.new_zeros(3), "v": cost.new_zeros(2)}
        x, aux = ft.custom_root(residual, guess, solve, normal_equations, has_aux=True)
        assert (aux["method"], aux["steps"].dtype, aux["error"].requires_grad) == (
            "sinkhorn",
            torch.int64,
            False,
        )
        return (x["u"][:, None] + torch.cat([x["v"], cost.new_zeros(1)]) - cost).exp() + aux["error"]

    def alternated(cost):
        joint = (-cost).exp()
        for axis in [0, 1] * 30:
            joint = joint / (3 * joint.sum(axis, keepdim=True))
        return joint

    assert_same(ft.jacrev(plan)(A), torch.autograd.functional.jacobian(alternated, A))
    assert_same(ft.jvp(plan, (A,), (EYE,)), torch.autograd.functional.jvp(alternated, A, EYE))


def test_a_linear_solve_on_a_tree_with_aux():
    def solve(matvec, b):
        x = richardson(matvec, b)
        return x, {"size": x[0].norm()}

    def f(A, b):
        def matvec(x):
            return x[0] + A[:2, :2] @ x[0] + A[:2, 2] * x[1], x[1] + A[2, :2] @ x[0] + A[2, 2] * x[1]

        x, aux = ft.custom_linear_solve(matvec, (b[:2], 2.0), solve, solve, has_aux=True)
        return torch.cat([x[0], x[1][None]]) * aux["size"]

    def reference(A, b):
        x = solved_densely(A, torch.cat([b[:2], b.new_full((1,), 2)]))
        return x * x[:2].norm().detach()

    assert_same(f(A, b), reference(A, b))
    assert_same(gradient(f)(A, b), eager_gradient(reference, A, b))
    assert_same(eager_gradient(f, A, b), eager_gradient(reference, A, b))


@pytest.mark.parametrize("kind", ["general", "symmetric", "hermitian", "not holomorphic"])
def test_complex_gradients_follow_torchs_convention(kind):
    Z, z = normal(3, 3, dtype=torch.complex128) / 8, normal(3, dtype=torch.complex128) / 4

    def matrix(Z):
        return EYE + {"symmetric": Z + Z.T, "hermitian": Z + Z.mH}.get(kind, Z)

    def f(Z, z):
        if kind == "not holomorphic":
            return ft.custom_root(lambda x: x - (Z @ x.conj() + z).sin(), z, relax, richardson)
        options = {"transpose_solve": richardson} if kind == "general" else {"symmetric": True}
        return ft.custom_linear_solve(lambda x: matrix(Z) @ x, z, richardson, **options)

    def reference(Z, z):
        if kind == "not holomorphic":
            return functools.reduce(lambda x, _: (Z @ x.conj() + z).sin(), range(40), z)
        return torch.linalg.solve(matrix(Z), z)

    assert_same(gradient(lambda *x: f(*x).imag)(Z, z), eager_gradient(lambda *x: reference(*x).imag, Z, z))
    assert_same(
        ft.jvp(f, (Z, z), (Z.T, z.exp())), torch.autograd.functional.jvp(reference, (Z, z), (Z.T, z.exp()))
    )


def test_a_solve_can_be_transposed_and_serve_a_rule():
    assert_same(ft.linear_transpose(lambda b: solved(A, b), b)(b)[0], solved_densely(A.T, b))
    f = functools.partial(
        equilibrium, tangent_solve=lambda g, y: ft.custom_linear_solve(g, y, richardson, dense_solve)
    )
    assert_same(gradient(f)(A, b), eager_gradient(unrolled, A, b))


def test_the_matrix_may_be_a_hessian_that_holds_a_loop():
    def energy(A, x):
        return x.square().sum() / 2 + ft.scan(lambda e, row: (e + (row @ x).cosh(), None), 0.0, A)[0]

    def f(A, b):
        def product(v):
            return ft.jvp(lambda x: ft.grad(energy, 1)(A, x), (b,), (v,))[1]

        return ft.custom_linear_solve(product, b, conjugate_gradients, conjugate_gradients)

    assert_same(
        gradient(f)(A, b), gradient(lambda A, b: torch.linalg.solve(ft.hessian(energy, 1)(A, b), b))(A, b)
    )


def test_a_matvec_that_solves_is_transposed_only_by_its_own_rule():
    def f(inner, A, b):
        return ft.custom_linear_solve(lambda x: inner(lambda v: v + A @ v, x), b, richardson, richardson)

    implicit = functools.partial(f, lambda *system: ft.custom_linear_solve(*system, richardson, richardson))
    assert_same(gradient(implicit)(A / 2, b), eager_gradient(lambda A, b: b + A @ b, A / 2, b))
    with pytest.raises(DifferentiationError, match="wrap that in"):
        gradient(functools.partial(f, richardson))(A / 2, b)


def test_the_function_of_a_root_may_hold_a_solver_or_a_loop():
    def nested(inner, A, b):
        return ft.custom_root(lambda z: z - inner(A, z / 2) / 2 - b, b, relax, dense_solve)

    def reference(A, b):
        return functools.reduce(lambda z, _: unrolled(A, z / 2) / 2 + b, range(20), b)

    expected = eager_gradient(reference, A, b)
    for inner in equilibrium, lambda A, b: iterate(lambda z: (A @ z + b).tanh(), b):
        assert_same(gradient(functools.partial(nested, inner))(A, b), expected)


def test_a_tangent_solver_that_ignores_its_function_is_transposed_or_refused():
    def f(solve, A, b):
        return ft.custom_root(lambda x: x + A @ x - b, b, relax, lambda g, y: solve(g, EYE + A, y))

    def by_numpy(g, matrix, y):
        return ft.pure_callback(np.linalg.solve, y, matrix, y)

    def wrapped(g, matrix, y):
        return ft.custom_linear_solve(g, y, lambda _, y: by_numpy(g, matrix, y))

    direct = functools.partial(f, lambda g, matrix, y: torch.linalg.solve(matrix, y))
    assert_same(gradient(direct)(A, b), eager_gradient(solved_densely, A, b))
    for solve in by_numpy, wrapped:
        assert_same(ft.jacfwd(functools.partial(f, solve))(A, b), ft.jacfwd(solved_densely)(A, b))
        with pytest.raises(DifferentiationError, match="does not use the linear function"):
            gradient(functools.partial(f, solve))(A, b)


def test_a_constant_gets_no_tangent_that_could_meet_an_infinite_slope():
    zero = torch.zeros_like(b)

    def f(b):
        root = ft.custom_root(lambda x: x - b - zero.sqrt(), b, relax, richardson)
        return ft.custom_linear_solve(lambda x: x * (1 + zero.sqrt()), root, richardson, symmetric=True)

    assert_same([ft.jacfwd(f)(b), ft.jacrev(f)(b)], [EYE, EYE])


def test_backward_solves_only_the_transposed_system():
    calls = []

    def logged(name, solve):
        def log(x):
            calls.append(name)
            return x

        return lambda f, x: solve(f, ft.pure_callback(log, x, x))

    f = ft.jit(
        functools.partial(
            equilibrium, solve=logged("root", newton), tangent_solve=logged("linear", richardson)
        )
    )
    eager_gradient(f, A, b)
    assert calls == ["root", "linear"]


@each_problem
@pytest.mark.counts_traces
def test_sizes_may_vary_and_nothing_is_compiled_again(f, reference):
    jitted, traces = counting_traces(gradient(f))
    for size in (20, 21, 26, 23):
        matrix, vector = normal(size, size) / 20, normal(size)
        expected = eager_gradient(
            reference if f is equilibrium else lambda A, b: torch.linalg.solve(torch.eye(len(b)) + A, b),
            matrix,
            vector,
        )
        assert_same(jitted(matrix, vector), expected)
    assert len(traces) == 2
    misses = {(gradient(f)(A * scale, b), executables.compiled.cache_info().misses)[1] for scale in (1, 0.5)}
    assert len(misses) == 1


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda A, b: solved(A, b.long()), StructureError, r"b is i64\[3\], but unknowns must be"),
        (lambda A, b: solved(A, b, lambda f, b: b[:2]), StructureError, r"solve\(...\) is f64\[2\]"),
        (lambda A, b: ft.custom_linear_solve(lambda x: (A @ x)[:2], b, relax), StructureError, "matvec"),
        (
            lambda A, b: ft.custom_linear_solve(A.mv, b, dense_solve),
            DifferentiationError,
            "Pass transpose_solve",
        ),
        (lambda A, b: ft.custom_linear_solve(A.mv, b, dense_solve, has_aux=True), StructureError, "a pair"),
        (lambda A, b: solved(A, b, lambda f, x: A.mul_(2)[0]), UnsupportedError, "cannot write"),
        (lambda A, b: equilibrium(A, b, lambda f, x: [x]), StructureError, r"solve\(...\) is list"),
        (lambda A, b: equilibrium(A, b, relax, lambda g, y: y.sum()), StructureError, "tangent_solve"),
        (
            lambda A, b: ft.custom_root(lambda x: x @ b, b, lambda f, x: x, richardson),
            StructureError,
            "as many",
        ),
        (
            lambda A, b: ft.custom_root(torch.rand_like, b, lambda f, x: x, richardson),
            UnsupportedError,
            "draws",
        ),
    ],
)
def test_misuse_is_refused(f, error, message):
    with pytest.raises(error, match=message):
        gradient(f)(A.clone(), b)


@functools.partial(ft.custom_vjp, nondiff_argnums=0)
def fixed_point(update, params, guess):
    return iterate(functools.partial(update, params), guess)


def fixed_point_backward(update, residuals, cotangent):
    def adjoint_update(packed, u):
        params, x, cotangent = packed
        return cotangent + ft.vjp(lambda x: update(params, x), x)[1](u)[0]

    params, x = residuals
    adjoint = fixed_point(adjoint_update, (params, x, cotangent), cotangent)
    return ft.vjp(lambda params: update(params, x), params)[1](adjoint)[0], torch.zeros_like(x)


fixed_point.defvjp(
    lambda update, params, guess: (x := fixed_point(update, params, guess), (params, x)), fixed_point_backward
)


def test_a_custom_vjp_fixed_point_has_a_hessian():
    def f(b):
        return fixed_point(lambda b, z: (A @ z + b).tanh(), b, b).sin().sum()

    assert_same(ft.hessian(f)(b), torch.autograd.functional.hessian(lambda b: unrolled(A, b).sin().sum(), b))


def test_a_backward_function_whose_linearity_does_not_show_gets_advice_that_works():
    def cube_root(a):
        return relax(lambda x: (x**3 - a) / 6, a / 2)

    f, a = ft.custom_vjp(cube_root), b[0].abs() + 2
    f.defvjp(lambda a: (x := f(a), x), lambda x, ct: (richardson(lambda u: u * x * x / 2, ct) / 6,))
    with pytest.raises(DifferentiationError, match=r"jacrev\(jacrev\(f\)\)") as error:
        ft.hessian(f)(a)
    assert "custom_vjp" not in str(error.value) and "Reverse mode cannot" not in str(error.value)
    assert_same(ft.jacrev(ft.jacrev(f))(a), -2 / 9 * a ** (-5 / 3))


def test_a_loop_whose_rule_is_not_constant_is_not_taken_for_linear():
    with pytest.raises(DifferentiationError):
        ft.linear_transpose(lambda b: fixed_point(lambda b, z: (A @ z + b).tanh(), b, b), b)(b)
