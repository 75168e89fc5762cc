"""torch's own autograd features inside a traced function."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

import functrace as ft
from functrace.errors import UnsupportedError
from tests.support.eager import assert_matches_eager, assert_raises_like_eager, assert_same, seeded
from tests.support.programs import normal

x, w = normal(2, 3), normal(3, seed=1)


class Round(Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, scale, label):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.scale * grad, None, None, None


class Exp(Function):
    """Its derivatives are twice the true ones, so each order shows whether it went through backward."""

    @staticmethod
    def forward(x, shift=1.0):
        return (x + shift).exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0], None


class Product(Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, None, b)
        ctx.cosine = a.cos()
        return a * b + a.sin()

    @staticmethod
    def backward(ctx, grad):
        a, _, b = ctx.saved_tensors
        return grad * (b + ctx.cosine), (grad * a).float() if ctx.needs_input_grad[1] else None


class Sort(Function):
    @staticmethod
    def forward(ctx, x):
        best, where = x.max(-1, keepdim=True)
        gap = best - x
        ctx.mark_non_differentiable(where, gap)
        ctx.save_for_backward(where, x)
        return best, "label", where, gap

    @staticmethod
    def backward(ctx, grad, *_):
        where, x = ctx.saved_tensors
        return torch.zeros_like(x).scatter_(-1, where, grad.mul_(3))


class Double(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 5


class Dropout(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = torch.rand_like(x)
        return x * ctx.mask

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return ctx.mask.mul_(grad)


class Recomputed(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(x.sin(), x, grad)


class Flip(Function):
    @staticmethod
    def forward(ctx, x):
        return x.flip(-1)

    @staticmethod
    def backward(ctx, grad):
        return Flip.apply(grad) * 2


def written_into_zeros(x, w):
    z = torch.zeros_like(w)
    z[:2] = w[1:]
    return Product.apply(x, z)


def dirtied(x, w):
    y = x * w
    return Double.apply(y) * y


def sorted_parts(x, w):
    best, label, where, gap = Sort.apply(x * w)
    assert label == "label"
    return best * gap + where


bound_early = Round.apply
FUNCTIONS = {
    "straight_through": lambda x, w: bound_early(x * w) * x,
    "non_tensor_arguments": lambda x, w: Reverse.apply(x, 0.3, "domain").sin() * w,
    "setup_context": lambda x, w: Exp.apply(x) * Exp.apply(w, 0.5),
    "broadcast_gradient": Product.apply,
    "filled_argument": written_into_zeros,
    "non_differentiable_results": sorted_parts,
    "in_place": dirtied,
    "autograd_in_backward": lambda x, w: Recomputed.apply(x) + w,
    "apply_in_backward": lambda x, w: Flip.apply(x * w) * x,
}
each_function = pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)
FLOAT32 = {"rtol": 1e-5, "atol": 1e-6}  # Product's backward rounds one gradient to it


@each_function
def test_a_function_keeps_its_backward(f):
    assert_matches_eager(f, x, w)
    a, b = x.clone().requires_grad_(), w.clone().requires_grad_()
    expected = torch.autograd.grad(f(a, b).sum(), (a, b))
    for wrapped in (ft.jit(f), ft.remat(f), ft.vmap(f, (0, None))):
        assert_same(torch.autograd.grad(wrapped(a, b).sum(), (a, b)), expected, **FLOAT32)


@pytest.mark.parametrize(
    "name", ["straight_through", "setup_context", "broadcast_gradient", "apply_in_backward"]
)
def test_second_derivatives_are_those_of_double_backward(name):
    def loss(x):
        return FUNCTIONS[name](x, w).sin().sum()

    assert_same(ft.jacrev(ft.grad(loss))(x), torch.autograd.functional.hessian(loss, x))


def test_forward_mode_is_the_transpose_of_backward():
    assert_same(ft.jvp(Exp.apply, (x,), (x,))[1], 2 * x * (x + 1).exp())


def test_draws_and_scratch_writes(backend):
    assert_matches_eager(Dropout.apply, x)


def test_needs_input_grad_is_false_for_what_is_not_differentiated():
    seen = []

    class Probe(Round):
        @staticmethod
        def forward(ctx, *args):
            seen.append(ctx.needs_input_grad)
            return args[0].round()

        @staticmethod
        def backward(ctx, grad):
            return grad, None, None, None

    ft.grad(lambda x, y: Probe.apply(x, y, w, 2).sum())(x, x)
    assert seen == [(True, False, False, False)]


def test_a_function_updates_a_buffer_once_and_gives_captured_tensors_no_gradient():
    count = torch.zeros(())

    def loss(x, w):
        class Counting(Round):
            @staticmethod
            def forward(ctx, x):
                count.add_(1)
                return x * w

        return ft.vmap(Counting.apply)(x).sum()

    assert_same(ft.grad(loss, (0, 1))(x, w), (torch.ones_like(x), torch.zeros_like(w)))
    assert count == 1


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda g: (g, g), "returned 2 gradients"),
        (lambda g: g[:, :2], r"f64\[2,2\].*f64\[2,3\]"),
        (None, "must implement"),
    ],
)
def test_a_faulty_backward_raises_only_when_it_is_needed(rule, message):
    members = {"forward": staticmethod(Round.forward)}
    Faulty = type("Faulty", (Function,), members | ({"backward": lambda ctx, g: rule(g)} if rule else {}))
    assert_same(ft.jit(lambda x: Faulty.apply(x + 0))(x), x.round())
    with pytest.raises(RuntimeError, match=message):
        ft.grad(lambda x: Faulty.apply(x).sum())(x)


def test_functrace_runs_inside_an_eager_function():
    class Outer(Round):
        @staticmethod
        def forward(ctx, x):
            return ft.vmap(torch.sin)(x)

    assert_same(Outer.apply(x), x.sin())


def test_torch_is_unchanged_after_a_trace_and_for_other_threads_during_one():
    def snapshot():
        return [dict(vars(owner)) for owner in (*Function.__mro__, torch.utils.checkpoint)]

    leaf, before = x.clone().requires_grad_(), snapshot()

    def eager():
        checkpoint(lambda x: Reverse.apply(x, 2.0, "").exp(), leaf, use_reentrant=False).sum().backward()

    def traced(x):
        thread = threading.Thread(target=eager)
        thread.start()
        thread.join()
        raise KeyError

    with pytest.raises(KeyError):
        ft.jit(traced)(x)
    assert_same(leaf.grad, -2 * x.exp())
    assert snapshot() == before


each_checkpoint = pytest.mark.parametrize("use_reentrant", [False, True])


@each_checkpoint
def test_checkpoint_is_a_remat_region(use_reentrant):
    def block(x):
        return F.dropout(x.exp().exp(), 0.5) * w

    def loss(x):
        return checkpoint(block, x, use_reentrant=use_reentrant).square().sum()

    def names(f):
        return [equation.primitive.name for equation in ft.make_ir(ft.grad(f))(x).equations]

    assert names(loss) == names(lambda x: ft.remat(block)(x).square().sum())
    assert names(loss).count("exp") == 4
    assert_same(seeded(ft.grad(loss), x), seeded(torch.func.grad(lambda x: block(x).square().sum()), x))


@each_checkpoint
def test_checkpoints_nest_and_batch(use_reentrant):
    def block(x):
        return checkpoint(torch.sin, x * w, use_reentrant=use_reentrant).tanh()

    ft.testing.check_grads(ft.vmap(lambda x: checkpoint(block, x, use_reentrant=use_reentrant)), (x,))


def leaf(x):
    return x if x.requires_grad else x.detach().requires_grad_()


def force(x, w):
    x = leaf(x)
    return torch.autograd.grad((x @ w).tanh().sum(), x, create_graph=True)[0]


def laplacian(x, w):
    x = leaf(x)
    (slope,) = torch.autograd.grad((x * w).sin(), x, torch.ones_like(x), create_graph=True)
    return torch.autograd.grad(slope.sum(), x, create_graph=True)[0]


def of_intermediates(x, w):
    a = leaf(x) * w
    b = a.sin()
    return torch.autograd.grad([(a * b).sum(), b.exp().sum()], [a, b], create_graph=True)


def of_aliases(x, w):
    x = leaf(x)
    same, copied = x.reshape(2, 3), torch.zeros_like(x).copy_(x)
    return torch.autograd.grad(
        (same.sin() + x * w + copied.exp()).sum(), (same, x, copied), create_graph=True
    )


def without_graph(x, w):
    x = leaf(x)
    return torch.autograd.grad((x * w).sin().sum(), x, retain_graph=True)[0] * x


def with_unused(x, w):
    x, w = leaf(x), leaf(w)
    first = torch.autograd.grad(x.exp().sum(), (x, w), create_graph=True, allow_unused=True)
    return first, torch.autograd.grad(x.exp().sum(), w, materialize_grads=True)


def through_dropout(x, w):
    x = leaf(x)
    y = F.dropout(x * w, 0.5).square()
    return y, torch.autograd.grad(y.sum(), x, create_graph=True)


def through_function_and_scan(x, w):
    w = leaf(w)
    y, _ = ft.scan(lambda h, x: (Exp.apply(-h * x * x), None), w, x)
    return torch.autograd.grad(y.sum(), w, create_graph=True)


@pytest.mark.parametrize(
    "f",
    [
        force,
        laplacian,
        of_intermediates,
        of_aliases,
        without_graph,
        with_unused,
        through_dropout,
        through_function_and_scan,
        lambda x, w: checkpoint(force, x, w, use_reentrant=False),
    ],
)
def test_autograd_grad_inside_a_function(f):
    assert_matches_eager(f, x, w)


def test_autograd_grad_of_a_captured_parameter_and_under_vmap():
    parameter = w.clone().requires_grad_()
    step = ft.jit(lambda x: torch.autograd.grad((x * parameter).sin().sum(), parameter)[0])
    assert_same(step(x), (x * (x * w).cos()).sum(0))
    ft.testing.check_vmap(force, (x, w), (0, None))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: torch.autograd.grad(x.sum(), x),
        lambda x: torch.autograd.grad((y := leaf(x)).sin(), y),
        lambda x: torch.autograd.grad(leaf(x).sum(), leaf(x)),
        lambda x: torch.autograd.grad((y := leaf(x)).sin(), y, x[0]),
    ],
)
def test_autograd_grad_refuses_what_eager_does(f):
    assert_raises_like_eager(f, x)


def test_autograd_grad_refuses_a_path_that_it_cannot_see():
    def f(w):
        h = w.sin()
        return ft.vmap(lambda x: torch.autograd.grad((x * h * w).sum(), w)[0])(x).sum()

    with pytest.raises(UnsupportedError, match="starts outside"):
        ft.grad(f)(w)
    parameter = w.clone().requires_grad_()
    g = ft.jit(lambda a, b: torch.autograd.grad((a * b).sum(), a)[0])
    assert_same(g(parameter, parameter), 2 * w)
    with pytest.raises(UnsupportedError, match="starts outside"):
        g(parameter, parameter.sin().exp())


def test_autograd_grad_refuses_a_path_through_a_batch_an_update_or_a_carry():
    def updates_in_between(x):
        y = x * 2
        x.data.add_(1)
        return torch.autograd.grad((y + x * 3).sum(), x)

    def step(h, _):
        return h * parameter, torch.autograd.grad((h * parameter).sum(), parameter)

    parameter = w.clone().requires_grad_()
    for path, call in {
        "outside": lambda: ft.vmap(lambda x: torch.autograd.grad(x @ parameter, parameter))(x * parameter),
        "in-place update": lambda: ft.jit(updates_in_between)(parameter),
        "earlier steps": lambda: ft.scan(step, w, length=2),
    }.items():
        with pytest.raises(UnsupportedError, match=path):
            call()


def test_autograd_grad_in_steps_that_update_a_leaf():
    def ascends(x):
        shift, momentum = torch.zeros_like(x, requires_grad=True), 0
        for _ in range(3):
            momentum = momentum / 2 + torch.autograd.grad((x + shift + momentum).sin().sum(), shift)[0]
            shift.data.add_(momentum).clamp_(-1, 1)
            with torch.no_grad():
                shift *= 0.9
        return shift.detach()

    assert_same(ft.jit(ascends, backend="torch")(x), ascends(x))


def test_autograd_grad_looks_for_such_a_path_on_every_call():
    captured, a, b = (w.clone().requires_grad_() for _ in range(3))
    f = ft.jit(lambda a, b: torch.autograd.grad((a * b * captured).sum(), a)[0])
    for args in ((a, a.sin()), (a, a.view_as(a)), (captured, b)):
        for _ in range(2):
            assert_same(f(a, b.sin()), w.sin() * w)
        with pytest.raises(UnsupportedError, match="starts outside"):
            f(*args)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(3, requires_grad=True),
        lambda: torch.ones_like(w, requires_grad=True),
        lambda: w.new_zeros(3, requires_grad=True),
        lambda: torch.tensor(1.0, requires_grad=True),
        lambda: torch.tensor([w[0], w[1], w[2]], requires_grad=True),
        lambda: torch.nn.Parameter(torch.zeros(3)),
        lambda: torch.autograd.Variable(torch.zeros(3), requires_grad=True),
    ],
)
def test_autograd_grad_of_a_leaf_that_is_made_inside(make):
    def f(x):
        a, b = make(), make()
        return torch.autograd.grad(((x + a).sin() * (b + 2)).sum(), (a, b))

    assert_same(ft.jit(f, backend="torch")(x), f(x))


@pytest.mark.parametrize("wrap", [ft.jit, ft.remat])
def test_autograd_grad_heeds_no_grad_in_a_call_that_is_itself_under_no_grad(wrap):
    def f(a):
        before, row = a.sin(), a[0]
        with torch.enable_grad():
            h = a * 2
            with torch.no_grad():
                scale = h.sum()
                h.mul_(a)
            return torch.autograd.grad((a * before * row * scale + h).sum(), a)

    a = x.clone().requires_grad_()
    with torch.no_grad():
        assert_same(wrap(f)(a), f(a))
