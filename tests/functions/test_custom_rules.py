import pytest
import torch

import functrace as ft
from functrace.errors import DifferentiationError, StructureError, UnsupportedError
from functrace.runtime import executables
from tests.support.eager import assert_same, seeded
from tests.support.programs import normal

x, w = normal(4), normal(4, seed=1)


def scaled_sine_jvp():
    """sin, whose rule claims that each derivative is twice what it is, and calls the function itself."""
    f = ft.custom_jvp(lambda x: x.sin())
    f.defjvp(lambda primals, tangents: (f(*primals), 2 * primals[0].cos() * tangents[0]))
    return f


def scaled_sine_vjp():
    f = ft.custom_vjp(lambda x: x.sin())
    f.defvjp(lambda x: (f(x), x.cos()), lambda cosine, ct: (2 * cosine * ct,))
    return f


@ft.custom_vjp
def clip_gradient(limit, x):
    return x


clip_gradient.defvjp(lambda limit, x: (x, limit), lambda limit, ct: (None, ct.clamp(-limit, limit)))

each_kind = pytest.mark.parametrize("make", [scaled_sine_jvp, scaled_sine_vjp])
WRAPPERS = {
    "plain": lambda f: f,
    "jit": ft.jit,
    "remat": ft.remat,
    "vmap": ft.vmap,
    "vmap_twice": lambda f: lambda x: ft.vmap(ft.vmap(f))(x.view(2, 2)).flatten(),
    "vmap_in_chunks": lambda f: ft.vmap(f, chunk_size=3),
    "scan": lambda f: lambda x: ft.scan(lambda _, x: (None, f(x)), None, x)[1],
    "cond": lambda f: ft.vmap(lambda x: ft.cond(x > 0, f, f, x)),
}


@each_kind
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_rule_survives_other_transforms(make, wrapper):
    f = WRAPPERS[wrapper](make())
    assert_same(f(x), x.sin())
    assert_same(ft.grad(lambda x: f(x).sum())(x), 2 * x.cos())
    assert_same(ft.jvp(f, (x,), (w,)), (x.sin(), 2 * x.cos() * w))
    assert_same(ft.hessian(lambda x: f(x).sum())(x), (-2 * x.sin()).diag())
    leaf = x.clone().requires_grad_()
    f(leaf).sum().backward()
    assert_same(leaf.grad, 2 * x.cos())


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
@pytest.mark.parametrize("derivative", [ft.grad, ft.jacfwd])
def test_a_rule_that_uses_its_own_result_holds_at_every_order(kind, derivative):
    if kind == "jvp":
        f = ft.custom_jvp(torch.exp)
        f.defjvp(lambda primals, tangents: (y := f(*primals), 3 * y * tangents[0]))
    else:
        f = ft.custom_vjp(torch.exp)
        f.defvjp(lambda x: (y := f(x), y), lambda y, ct: (3 * y * ct,))
    g = f
    for order in range(1, 7):
        g = derivative(g)
        assert_same(g(x[0]), 3**order * x[0].exp())


def test_rules_that_call_each_other_hold_to_the_fourth_order():
    sin, cos = ft.custom_jvp(torch.sin), ft.custom_jvp(torch.cos)
    sin.defjvp(lambda xs, ts: (sin(*xs), 2 * cos(*xs) * ts[0]))
    cos.defjvp(lambda xs, ts: (cos(*xs), -2 * sin(*xs) * ts[0]))
    fourth = ft.grad(ft.grad(ft.grad(ft.grad(sin))))
    assert_same(fourth(x[0]), 16 * x[0].sin())
    with pytest.raises(DifferentiationError, match="order 4"):
        ft.grad(fourth)(x[0])


@each_kind
def test_a_repeated_call_is_not_compiled_again(make):
    def gradient(scale):
        return ft.grad(lambda x: (make()(x * scale) + clip_gradient(scale, x)).sum())(x)

    gradient(0.5)
    before = executables.compiled.cache_info().misses
    assert_same(gradient(0.25), 0.5 * (x / 4).cos() + 0.25)
    assert executables.compiled.cache_info().misses == before


def test_a_backward_function_need_not_be_linear(backend):
    assert_same(
        ft.jit(ft.grad(lambda x, limit: (clip_gradient(limit, x) * w).sum()))(x, 0.3), w.clamp(-0.3, 0.3)
    )
    with pytest.raises(DifferentiationError, match="clip_gradient to be linear"):
        ft.jvp(lambda x: clip_gradient(0.3, x), (x,), (w,))


def test_a_shared_argument_gets_the_sum_of_each_examples_gradient():
    f = ft.custom_vjp(torch.mul)
    f.defvjp(lambda a, b: (a * b, b), lambda b, ct: ((ct * b).clamp(max=0.1), None))
    assert_same(ft.grad(lambda a: ft.vmap(f, (None, 0))(a, w).sum())(x[0]), w.clamp(max=0.1).sum())


def test_a_batched_residual_makes_the_gradient_of_an_unbatched_result_vary():
    assert_same(
        ft.grad(lambda a: ft.vmap(clip_gradient, (0, None))(w.abs(), a).sum())(x[0]),
        w.abs().clamp(max=1).sum(),
    )


def test_trees_defaults_and_nondifferentiable_arguments():
    def f(op, point, count=2):
        return {"sum": op(point["a"]) + point["b"] * count, "steps": point["n"] + 1}

    f = ft.custom_vjp(f, nondiff_argnums=(0,))

    def backward(op, count, ct):
        assert ct["steps"] is None
        return {"b": ct["sum"] * count * 10, "n": None, "a": op(ct["sum"])}, None

    f.defvjp(lambda op, point, count: (f(op, point, count), count), backward)
    point = {"a": x, "b": w, "n": torch.tensor(1)}
    gradient = ft.grad(lambda point: f(torch.exp, point=point)["sum"].sum())(point)
    assert_same(gradient, {"a": torch.ones_like(x).exp(), "b": torch.full_like(w, 20), "n": None})


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_closed_over_value_has_its_ordinary_derivative(kind):
    def loss(x, w):
        f = getattr(ft, f"custom_{kind}")(lambda x: x * w)
        if kind == "jvp":
            f.defjvp(lambda xs, ts: (f(*xs), 5 * w * ts[0]))
        else:
            f.defvjp(lambda x: (f(x), None), lambda _, ct: (5 * w * ct,))
        return f(x).sum()

    assert_same(ft.grad(loss, (0, 1))(x, w), (5 * w, x))
    assert_same(ft.vmap(ft.grad(loss, (0, 1)))(x, w), (5 * w, x))
    assert_same(ft.grad(lambda w: ft.grad(loss)(x, w).sum())(w), torch.full_like(w, 5))


def test_a_method_can_have_a_rule():
    class Layer:
        scale = 3

        @ft.custom_jvp
        def apply(self, x):
            return x

        apply.defjvp(lambda xs, ts: (xs[1], xs[0].scale * ts[1]))

    assert ft.grad(Layer().apply)(x[0]) == 3


def test_a_pullback_can_be_a_residual():
    f = ft.custom_vjp(torch.tanh)
    f.defvjp(lambda x: ft.vjp(torch.tanh, x), lambda pullback, ct: pullback(2 * ct))
    assert_same(ft.grad(lambda x: f(x).sum())(x), 2 / x.cosh() ** 2)


def test_a_jvp_rule_may_hold_a_loop():
    def loop(x):
        return ft.fori_loop(0, 3, lambda _, x: x.sin(), x)

    f = ft.custom_jvp(loop)
    f.defjvp(lambda xs, ts: ft.jvp(loop, xs, ts))
    ft.testing.check_grads(f, (x,))


def test_a_custom_vjp_gives_a_while_loop_a_gradient():
    @ft.custom_vjp
    def root(a):
        return ft.while_loop(lambda r: (r * r - a).abs() > 1e-14, lambda r: (r + a / r) / 2, a + 1)

    root.defvjp(lambda a: (r := root(a), r), lambda r, ct: (ct / (2 * r),))
    a = x.abs() + 0.5
    assert_same(ft.vmap(ft.grad(ft.grad(root)))(a), -0.25 * a**-1.5)


def test_complex_gradients_follow_torchs_convention():
    f = ft.custom_vjp(torch.sin)
    f.defvjp(lambda z: (f(z), z), lambda z, ct: (ct * z.cos().conj(),))
    ft.testing.check_grads(f, (normal(3, dtype=torch.complex128),))


@pytest.mark.parametrize("calls_itself", [True, False])
def test_draws_happen_once(calls_itself):
    def noisy(x):
        return x * torch.rand_like(x)

    f = ft.custom_vjp(noisy)
    f.defvjp(lambda x: (y := (f if calls_itself else noisy)(x), y / x), lambda noise, ct: (ct * noise,))
    value, gradient, after = seeded(lambda: (*ft.value_and_grad(lambda x: f(x).sum())(x), torch.rand(1)))
    noise, expected_after = seeded(lambda: (torch.rand_like(x), torch.rand(1)))
    assert_same((value, gradient, after), ((x * noise).sum(), noise, expected_after))


def test_jit_notices_a_change_in_what_a_rule_refers_to():
    scale = 2.0
    f = ft.custom_vjp(torch.sin)
    f.defvjp(lambda x: (x.sin(), None), lambda _, ct: (ct * scale,))
    gradient = ft.jit(ft.grad(lambda x: f(x)))
    assert gradient(x[0]) == 2
    scale = 3.0
    assert gradient(x[0]) == 3


def pair(point):
    return point["a"] * point["b"]


def forward(point):
    return pair(point), None


BAD_VJPS = [
    (
        forward,
        lambda _, ct: ({"a": ct, "b": ct[:2]},),
        r"(?s)gradients\[0\]\['b'\] is f64\[2\].* f64\[4\].*Return a tuple",
    ),
    (forward, lambda _, ct: ({"a": ct.float(), "b": None},), r"\['a'\] is f32\[4\].* f64\[4\]"),
    (forward, lambda _, ct: {"a": ct, "b": ct}, "(?s)structure of the arguments of pair.*Return a tuple"),
    (forward, lambda _, ct: ((ct, ct),), "structure of the arguments of pair"),
    (pair, None, r"must return a pair \(output, residuals\)"),
    (lambda point: (pair(point).sum(), None), None, r"output is f64\[\], but it must be f64\[4\]"),
]


@pytest.mark.parametrize(("fwd", "bwd", "message"), BAD_VJPS)
def test_a_vjp_rule_of_the_wrong_tree_is_refused_once_it_is_needed(fwd, bwd, message):
    f = ft.custom_vjp(pair)
    f.defvjp(fwd, bwd)
    assert_same(ft.jit(f)({"a": x, "b": w}), x * w)
    with pytest.raises(StructureError, match=message):
        ft.grad(lambda point: f(point).sum())({"a": x, "b": w})


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (
            lambda xs, ts: ((*xs, *xs), (ts[0], ts[0][:1])),
            r"(?s)tangent\[1\] is f64\[1\].* f64\[4\].*Give each",
        ),
        (lambda xs, ts: ((*xs, *xs), ts[0]), "tangent does not have the structure"),
        (lambda xs, ts: ts[0], r"must return a pair \(output, tangent\)"),
    ],
)
def test_a_jvp_rule_of_the_wrong_tree_is_refused(rule, message):
    f = ft.custom_jvp(lambda x: (x, x))
    f.defjvp(rule)
    with pytest.raises(StructureError, match=message):
        ft.jvp(f, (x,), (w,))


def test_other_faulty_rules_are_refused():
    with pytest.raises(DifferentiationError, match="no rule defined"):
        ft.grad(ft.custom_jvp(torch.sin))(x[0])
    f = ft.custom_jvp(torch.sin)
    f.defjvp(lambda xs, ts: (xs[0].sin(), ts[0].sin()))
    with pytest.raises(DifferentiationError, match="not linear"):
        ft.grad(f)(x[0])
    with pytest.raises(UnsupportedError, match="cannot write"):
        ft.jit(ft.custom_vjp(lambda x: x.mul_(2)))(x.clone())


@pytest.mark.parametrize("steps", [2, torch.tensor(2)])
def test_a_backward_function_that_ignores_its_cotangent_counts_in_a_loop(steps):
    constant = ft.custom_vjp(torch.sin)
    constant.defvjp(lambda x: (x.sin(), None), lambda *_: (torch.ones(()),))
    f = lambda x: ft.fori_loop(0, steps, lambda _, c: c + constant(3 * x), torch.zeros(()))
    assert ft.grad(f)(torch.tensor(1.0)) == 6
