import dataclasses
import functools
import types
import warnings

import numpy as np
import pytest
import scipy.special
import torch

import functrace as ft
from functrace.errors import DifferentiationError, StructureError, UnsupportedError
from functrace.runtime import executables
from tests.cuda.on_gpu_graphs import replays
from tests.support import loops
from tests.support.eager import assert_same
from tests.support.programs import normal
from tests.support.traces import counting_traces

pytestmark = pytest.mark.counts_traces
x, rows = normal(4), normal(3, 4, seed=1)
SCALE = 2.0


def sine(x, **options):
    return ft.pure_callback(np.sin, x, x, **options)


def in_a_loop(f):
    return lambda x: ft.scan(lambda h, _: (f(h * 2) + h, None), x, length=3)[0]


@functools.partial(ft.custom_jvp, nondiff_argnums=0)
def bessel(order, z):
    return ft.pure_callback(scipy.special.jv, z, order, z, vmap_method="expand_dims")


@bessel.defjvp
def _(order, primals, tangents):
    slope = (bessel(order - 1, *primals) - bessel(order + 1, *primals)) / 2
    return bessel(order, *primals), slope * tangents[0]


@pytest.mark.emulated
def test_a_callback_runs_among_kernels_in_loops_and_in_branches(backend):
    def f(sin, x):
        h = in_a_loop(sin)(sin(x + 1).exp())
        h = ft.while_loop(lambda h: h.sum() < 40, lambda h: h + sin(h).abs() + 1, h)
        return ft.vmap(lambda h: ft.cond(h > 10, sin, torch.cos, h))(h)

    start = x.to(torch.get_default_device())
    assert_same(ft.jit(f)(sine, start), f(torch.sin, start))


def test_trees_keywords_numbers_and_other_arguments():
    def callback(point, label, *, power):
        assert (type(point["x"]), label, type(power)) == (np.ndarray, "text", float)
        return {"count": len(label), "parts": (point["x"][::-1] ** 2 * power, torch.tensor(point["n"] > 1))}

    def f(x, power):
        count = ft.TensorType((), torch.int32)
        types = {"parts": (np.empty(4), ft.TensorType([2], np.bool_)), "count": count}
        return ft.pure_callback(callback, types, {"x": x, "n": np.arange(1, 3)}, "text", power=power)

    jitted = ft.jit(f)
    for call, power in zip((f, jitted, jitted, jitted), (1.0, 2.0, 3.0, 4.0), strict=True):
        parts = x.flip(0) ** 2 * power, torch.tensor([False, True])
        assert_same(call(x, power), {"parts": parts, "count": torch.tensor(4, dtype=torch.int32)})


def test_a_named_tuple_is_a_tuple_and_complex_views_are_resolved():
    z = normal(3, 3, dtype=torch.complex128)
    values, _ = ft.jit(lambda z: ft.pure_callback(np.linalg.eigh, (z.real[0], z), z.mH))(z)
    assert_same(values, torch.linalg.eigvalsh(z.mH))
    assert_same(sine(z.conj()), z.conj().sin())


@pytest.mark.parametrize(
    ("method", "shapes"),
    [
        (None, [((4,), ())] * 6),
        ("sequential", [((4,), ())] * 6),
        ("sequential_unrolled", [((4,), ())] * 6),
        ("expand_dims", [((1, 3, 4), (2, 1))]),
        ("broadcast_all", [((2, 3, 4), (2, 3))]),
    ],
)
def test_vmap_methods_give_the_shapes_that_they_do_in_jax(method, shapes):
    seen = []

    def callback(a, b):
        seen.append((a.shape, b.shape))
        return a * b[..., None]

    def f(a, b):
        return ft.pure_callback(callback, a, a, b, vmap_method=method)

    assert_same(ft.vmap(ft.vmap(f, (0, None)), (None, 0))(rows, x[:2]), rows * x[:2, None, None])
    assert ft.vmap(f, (0, None))(rows[:0], x[0]).shape == (0, 4)
    assert seen == shapes


def test_a_callback_meets_no_value_that_a_python_loop_would_not():
    def root(x):
        def callback(a):
            assert a > 1
            return np.sqrt(a) - 0.5

        return ft.pure_callback(callback, x, x)

    def f(x):
        return ft.cond(x > 1, root, torch.neg, x), ft.while_loop(lambda x: x > 1, root, x)

    points = torch.tensor([-1.0, 4.0, 100.0])
    assert_same(ft.vmap(f)(points), tuple(map(torch.stack, zip(*map(f, points), strict=True))))


def test_a_custom_jvp_gives_a_scipy_function_derivatives():
    z = x.abs() + 1
    f = functools.partial(bessel, 1)
    for order, derivative in enumerate([f, ft.grad(f), ft.hessian(f), ft.grad(ft.jacfwd(ft.grad(f)))]):
        assert_same(ft.jit(ft.vmap(derivative))(z), torch.tensor(scipy.special.jvp(1, z.numpy(), order)))
    leaf = z.clone().requires_grad_()
    ft.remat(f)(leaf).sum().backward()
    assert_same(leaf.grad, torch.tensor(scipy.special.jvp(1, z.numpy())))


def test_a_backward_function_may_be_a_callback():
    f = ft.custom_vjp(sine)
    f.defvjp(lambda x: (f(x), x), lambda x, ct: (ft.pure_callback(lambda a, b: np.cos(a) * b, x, x, ct),))
    assert_same(ft.jit(ft.jacrev(f))(x), x.cos().diag())
    with pytest.raises(DifferentiationError, match="Stay in reverse mode"):
        ft.jacfwd(f)(x)


def backward(f, x):
    f(x.clone().requires_grad_()).sum().backward()


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda f: ft.grad(lambda x: f(x).sum())(x),
        lambda f: ft.jvp(f, (x,), (x,)),
        lambda f: ft.jacfwd(in_a_loop(f))(x),
        lambda f: backward(f, x),
        lambda f: backward(ft.jit(f), x),
    ],
)
def test_a_derivative_without_a_rule_is_an_error_only_if_it_is_needed(differentiate):
    with pytest.raises(
        DifferentiationError, match=r"(?s)pure_callback\(sin\) has no deriv.*in sine.*custom_vjp"
    ):
        differentiate(sine)
    differentiate(lambda x: x * sine(x).detach())
    differentiate(lambda x: x * (sine(x) > 0))


def test_what_a_callback_closes_over_is_not_silently_constant():
    with pytest.raises(DifferentiationError, match="closes over"):
        ft.grad(lambda w: ft.pure_callback(lambda a: a * w.numpy(), x, x).sum())(x)


@pytest.mark.parametrize(
    ("callback", "error", "message"),
    [
        (lambda a: (a[:2], a), StructureError, r"returned f64\[2\] for result\[0\], which must be f64\[4\]"),
        (lambda a: (a, a.astype("f")), StructureError, r"returned f32\[4\] for result\[1\]"),
        (lambda a: (a, torch.ones(4)), StructureError, r"returned f32\[4\]"),
        (lambda a: (a, 1.0), StructureError, "returned a Python float"),
        (lambda a: (a, a.tolist()), StructureError, "returned a list"),
        (lambda a: (a, a.astype(str)), StructureError, r"returned <U\d+\[4\]"),
        (lambda a: (a, None), StructureError, "returned None"),
        (lambda a: a, StructureError, "but result_shape_dtypes is"),
        (lambda a: np.linalg.inv(np.zeros((1, 1))), np.linalg.LinAlgError, "Singular"),
    ],
)
def test_a_failed_callback_names_its_line_and_leaves_everything_working(backend, callback, error, message):
    def flaky(a, fails):
        return callback(a) if fails else (a, a)

    @ft.jit
    def f(x, total, fails):
        total += 1
        return in_a_loop(lambda h: ft.pure_callback(flaky, (h, h), h, fails)[1])(x)

    total = torch.zeros(())
    for _ in range(2):
        with pytest.raises(error, match=rf"(?s){message}.*pure_callback\(flaky"):
            f(x, total, torch.tensor(True))
        assert_same(f(x, total, torch.tensor(False)), 27 * x)
    assert total == 2


def test_bad_calls_are_refused():
    with pytest.raises(StructureError, match=r"result_shape_dtypes\[0\] is 4"):
        ft.pure_callback(np.sin, (4,), x)
    with pytest.raises(ValueError, match="choose among sequential"):
        sine(x, vmap_method="parallel")
    with pytest.raises(TypeError, match="takes a function first"):
        ft.pure_callback(x, x, np.sin)
    with pytest.raises(UnsupportedError, match="bf16"):
        sine(x.bfloat16())
    with pytest.raises(StructureError, match=r"returned f64\[\] for result, which must be f64\[3\]"):
        ft.vmap(lambda x: ft.pure_callback(np.sum, x[0], x, vmap_method="broadcast_all"))(rows)


@pytest.mark.emulated
def test_a_callback_may_overwrite_and_keep_its_arguments_and_its_results(backend):
    kept = []

    def callback(a):
        for old in kept:
            old[:] = np.nan
        a += 1
        kept.append(a)
        return a

    def f(x):
        return in_a_loop(lambda h: ft.pure_callback(callback, h, h) * h)(ft.pure_callback(callback, x, x)) + x

    start = x.to(torch.get_default_device(), copy=True)
    results = [call(start) for call in [ft.jit(f)] * 2 + [f]]
    assert_same(results, [in_a_loop(lambda h: (h + 1) * h)(start + 1) + start] * 3)
    assert_same(start.cpu(), x)


def test_state_is_read_on_each_call_without_another_trace(monkeypatch):
    owner, array, shift = types.SimpleNamespace(weight=x), np.ones(4), 0

    def callback(a):
        return a * SCALE * owner.weight.numpy() * array + shift

    f, traces = counting_traces(lambda x: ft.pure_callback(callback, x, x))
    for shift in range(4):  # noqa: B007
        assert_same(f(x), torch.tensor(callback(x.numpy())))
        monkeypatch.setitem(globals(), "SCALE", SCALE + 1)
        owner.weight, array[0] = owner.weight + 1, 2 * array[0]
    assert len(traces) == 1


class Scaler:
    factor = 1

    def __init__(self):
        self.scale, self.steps, self.history, self.weight = 1.0, 0, [], torch.ones(4, dtype=torch.float64)

    def scaled(self, a):
        return a * self.scale * self.factor * SCALE + self.steps + len(self.history) + self.weight.numpy()

    def __call__(self, x):
        return ft.pure_callback(self.scaled, x, x)


def loop_variable(owner, x):
    return sum(ft.pure_callback(lambda a: a**n, x, x) for n in range(1, 4))  # noqa: B023


def growing_list(owner, x):
    terms, total = [], 0
    for n in range(3):
        terms.append(n)
        total = total + ft.pure_callback(lambda a: a * sum(terms), x, x)
    return total


def assigned_around(owner, x):
    global SCALE
    old, owner.scale, Scaler.factor, SCALE = owner.scale, 5.0, 7, 3.0
    y = owner(x)
    owner.scale, Scaler.factor, SCALE = old, 1, 2.0
    return y + owner(x)


def assigned_before(owner, x):
    owner.scale = 5.0
    return owner(x)


def counted_before(owner, x):
    owner.steps += 1
    return owner(x)


def counted_after(owner, x):
    y = owner(x)
    owner.steps += 1
    return y


def logged(owner, x):
    owner.history.append(x.sum())
    return owner(x)


def written_around(owner, x):
    first = owner(x)
    owner.weight += 1
    second = owner(x)
    owner.weight *= 2
    return first * second


def written_in_a_loop(owner, x):
    def step(h, _):
        h = owner(h)
        owner.weight += 1
        return h, None

    return ft.scan(step, x, length=3)[0]


def replaced(owner, x):
    weight = owner.weight
    owner.weight = weight + 1
    return ft.pure_callback(lambda a: a * weight.numpy(), x, x) + owner(x)


@pytest.mark.parametrize(
    "f",
    [
        *(loop_variable, growing_list, assigned_around, assigned_before, counted_before, counted_after),
        *(logged, written_around, written_in_a_loop, replaced),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_callback_sees_the_state_that_it_would_in_eager(f, monkeypatch):
    jitted, ours, theirs = ft.jit(f), Scaler(), Scaler()
    for call in range(6):
        with monkeypatch.context() as eager:
            eager.setattr(ft, "scan", loops.scan)
            expected = f(theirs, x)
        assert_same(jitted(ours, x), expected)
        ours.scale = theirs.scale = 1.0 + call // 3


def test_an_object_that_is_new_on_each_call_is_not_confused_with_an_earlier_one():
    f, owners = ft.jit(lambda owner, x: owner(x)), []
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        for _ in range(6):
            owners.append(owner := Scaler())
            assert_same(f(owner, x), owner(x))
            owner.factor = 10


def test_an_array_that_changes_after_the_callback_is_refused():
    def f(x):
        array = np.ones(4)
        y = ft.pure_callback(lambda a: a * array, x, x)
        array[0] = 2
        return y

    with pytest.raises(UnsupportedError, match="writes to a NumPy array"):
        ft.jit(f)(x)


@dataclasses.dataclass
class Point:
    x: torch.Tensor

    def times(self, a):
        return a * self.x.numpy()


def test_a_callback_may_close_over_traced_values():
    def f(params, rate):
        point = Point(params["w"] + 1)
        y = ft.pure_callback(lambda: (params["w"] * rate).numpy(), x, vmap_method="broadcast_all")
        return ft.pure_callback(point.times, y, y)

    jitted, traces = counting_traces(ft.vmap(f, (0, None)))
    for rate in (1.0, 2.0, 3.0, 4.0):
        w = rows + rate
        assert_same(jitted({"w": w}, rate), w * rate * (w + 1))
    assert len(traces) == 1


def test_a_result_can_be_read_and_the_callback_can_use_transforms():
    def f(x):
        y = ft.pure_callback(lambda a: ft.vmap(ft.grad(torch.sin))(torch.from_numpy(a)), x, x)
        return y if y.sum() > 0 else 2 * y

    jitted = ft.jit(f)
    for point in (x / 4, x / 4 + 3, x / 5):
        assert_same(jitted(point), f(point))


def test_a_callback_can_call_the_function_that_it_is_in(backend):
    @ft.jit
    def factorial(n):
        smaller = ft.pure_callback(lambda a: factorial(torch.tensor(a - 1)) if a[0] else a + 1, n, n)
        return in_a_loop(torch.zeros_like)(n.clamp(min=1)) * smaller

    assert_same(factorial(torch.full((3,), 4.0)), torch.full((3,), 24.0))


def test_sizes_may_vary(backend):
    def f(x):
        length = x.shape[1]
        pairs = ft.TensorType((2 * length,), x.dtype)
        return ft.vmap(lambda row: ft.pure_callback(lambda a, n: a.repeat(2) / n, pairs, row, length))(
            x
        ).exp()

    jitted, traces = counting_traces(f)
    for length in (20, 21, 26, 23, 29):
        table = normal(length + 7, length)
        assert_same(jitted(table), (table.repeat_interleave(2, 1) / length).exp())
    assert len(traces) == 2


def test_a_transform_outside_jit_reuses_its_program_for_a_callback_without_state():
    def f(x):
        return sine(x) + ft.pure_callback(lambda a: np.cos(a), x, x)

    misses = set()
    for table in (rows, rows + 1):
        assert_same(ft.vmap(f)(table), table.sin() + table.cos())
        misses.add(executables.compiled.cache_info().misses)
    assert len(misses) == 1


def test_a_cuda_graph_gives_way_to_a_callback_on_the_device_but_not_on_the_host(gpu):
    f = ft.jit(lambda x: sine(x + 1) * 2, cuda_graph=True)
    with replays() as seen, pytest.warns(RuntimeWarning, match="pure_callback"):
        for shift in range(4):
            assert_same(f(x.cuda() + shift).cpu(), (x + shift + 1).sin() * 2)
    assert not seen
    f = ft.jit(lambda x, rate: x * sine(rate), cuda_graph=True)
    with replays() as seen:
        for rate in x:
            assert_same(f(x.cuda(), rate.clone()).cpu(), x * rate.sin())
    assert seen
