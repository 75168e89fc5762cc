"""Elementwise operators against eager, on ordinary values and on those where implementations differ."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from tests.support.eager import assert_matches_eager, assert_raises_like_eager, assert_same, eager_vjp

INF, NAN = math.inf, math.nan
KINKS = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 3.0, -3.0, 6.0, 20.0]
SPECIAL = [*KINKS, 0.3, -0.7, 1.5, 2.5, -20.0, 200.0, -200.0, 1e-30, 1e30, -1e30, INF, -INF, NAN]


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


UNARY = {
    "exponential": named(torch, "exp exp2 expm1 log log2 log10 log1p sigmoid sqrt rsqrt reciprocal"),
    "trigonometric": named(
        torch, "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh deg2rad rad2deg"
    ),
    "special": named(torch, "erf erfc erfinv lgamma digamma logit")
    | {"logit eps": lambda x: x.logit(0.25), "polygamma": lambda x: x.abs().polygamma(2)},
    "piecewise": named(torch, "neg abs sign sgn floor ceil trunc round frac angle nan_to_num")
    | {
        "round up": lambda x: x.round(decimals=1),
        "round down": lambda x: x.round(decimals=-1),
        "replacements": lambda x: x.nan_to_num(1.0, 2.0, -3.0),
        "clamp": lambda x: x.clamp(0, 1),
        "clamp crossed": lambda x: x.clamp(1, -1),
        "clamp nan": lambda x: x.clamp(NAN, 1),
        "clamp_min": lambda x: x.clamp_min(0.0),
        "clamp_max": lambda x: x.clamp_max(0.5),
        "masked_fill": lambda x: x.masked_fill(x > 1, -INF),
        "where": lambda x: torch.where(x > 0, 2, x) + torch.where(x < 1, 0.5, 3),
    },
    "powers": {
        f"power {e}": functools.partial(torch.pow, exponent=e)
        for e in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.7)
    }
    | {f"base {b}": functools.partial(torch.pow, b) for b in (0, 1, 2.5)}
    | {"square": torch.square},
    "smooth activations": named(F, "silu mish softplus logsigmoid elu selu celu softsign tanhshrink")
    | {
        # At infinity eager gives NaN or infinity, as it does or does not pick oneDNN.
        "gelu": lambda x: F.gelu(x.clamp(max=1e30)),
        "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
        "softplus options": lambda x: F.softplus(x, 2.0, 6.0),
        "celu alpha": lambda x: F.celu(x, 0.5),
    },
    "kinked activations": named(
        F, "relu relu6 leaky_relu hardtanh hardsigmoid hardswish softshrink hardshrink"
    )
    | {"threshold": lambda x: F.threshold(x, 0.5, -2.0), "hardtanh limits": lambda x: F.hardtanh(x, -3, 0.5)},
}
BINARY = {
    "arithmetic": named(torch, "add sub rsub mul div pow")
    | {
        "add alpha": lambda x, y: x.add(y, alpha=0.5),
        "sub alpha": lambda x, y: x.sub(y, alpha=2),
        "rsub alpha": lambda x, y: torch.rsub(x, y, alpha=2),
        "addcmul": lambda x, y: y.addcmul(x, y, value=0.5),
        "addcdiv": lambda x, y: y.addcdiv(x, y.clamp(min=0.5), value=-2),
    },
    "division": named(torch, "remainder fmod")
    | {mode: functools.partial(torch.div, rounding_mode=mode) for mode in ("floor", "trunc")},
    "curved": named(torch, "atan2 hypot copysign logaddexp logaddexp2 xlogy")
    | named(torch.special, "xlog1py"),
    "selecting": named(torch, "maximum minimum max min fmax fmin clamp_min clamp_max")
    | {
        "clamp below": lambda x, y: x.clamp(y, torch.ones_like(y)),
        "clamp above": lambda x, y: x.clamp(torch.zeros_like(y), y),
        "clamp bounds": lambda x, y: torch.full_like(x, 0.5).clamp(x, y),
        "prelu": lambda x, y: F.prelu(x[None], y)[0],
        "glu": lambda x, y: F.glu(torch.cat([x, y])),
    },
}


def applied(table):
    """One function of a whole table, giving each operator inputs of its own so that gradients stay apart."""
    return lambda inputs: {name: f(*inputs[name]) for name, f in table.items()}


def grid(values, arity, dtype):
    axis = torch.tensor(values, dtype=dtype)
    return [x.flatten() for x in torch.meshgrid([axis] * arity, indexing="ij")]


def assert_identical(actual, expected, name, signed_zeros=True):
    assert_same(actual, expected, msg=lambda text: f"{name}: {text}")
    if signed_zeros and expected.is_floating_point():
        zero = (expected == 0) & (actual == 0)
        assert torch.equal(actual[zero].signbit(), expected[zero].signbit()), name


# Eager's vector code and its scalar tail give these a zero of different signs.
EITHER_ZERO = {*BINARY["selecting"], "remainder", "softshrink"}
# They also disagree about some gradients, at the inputs that these functions pick out.
UNSETTLED = dict.fromkeys(["logit eps", "celu alpha", "hardtanh limits"], torch.isnan)
UNSETTLED |= dict.fromkeys(
    ["elu", "selu", "celu", "relu6", "hardtanh", "hardswish", "softshrink", "hardshrink"], torch.isnan
)
UNSETTLED["logit"] = torch.signbit
TABLES = [(table, 1) for table in UNARY.values()] + [(table, 2) for table in BINARY.values()]
each_table = pytest.mark.parametrize(("table", "arity"), TABLES, ids=[*UNARY, *BINARY])


@pytest.fixture
def without_onednn():
    """Eager hands a contiguous `gelu` to oneDNN, whose sign of zero depends on the processor. torch's own does not."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        yield


@each_table
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_special_values(table, arity, dtype, backend, without_onednn):
    inputs = {name: grid(SPECIAL, arity, dtype) for name in table}
    actual = ft.jit(applied(table))(inputs)
    for name, expected in applied(table)(inputs).items():
        settled = torch.ones_like(expected, dtype=torch.bool)
        if name in ("remainder", "fmod"):
            # Where a finite quotient overflows, eager's vector loop gives NaN and its scalar tail is exact.
            x, y = inputs[name]
            settled = ~((x / y).isinf() & x.isfinite() & (y != 0))
        assert_identical(actual[name][settled], expected[settled], name, signed_zeros=name not in EITHER_ZERO)


@each_table
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_gradients_at_special_values(table, arity, dtype, backend):
    inputs = {name: grid(SPECIAL, arity, dtype) for name in table}
    outputs, pullback = ft.vjp(applied(table), inputs)
    # Zeros too: a branch that `where` discards gets them, and must not turn them into NaN.
    for weight in (1.5, 0.0):
        cotangents = {name: torch.full_like(y, weight) for name, y in outputs.items()}
        (gradients,) = pullback(cotangents)
        for name, f in table.items():
            _, _, expected = eager_vjp(f, inputs[name], [cotangents[name]])
            for got, wanted in zip(gradients[name], expected, strict=True):
                defined = ~wanted.isnan()
                if name in UNSETTLED:
                    defined &= ~UNSETTLED[name](*inputs[name])
                assert_identical(got[defined], wanted[defined], name, signed_zeros=False)


@each_table
def test_half_types_round_once(table, arity, backend):
    inputs = {name: [(2 * torch.randn(40)).bfloat16() for _ in range(arity)] for name in table}
    actual = ft.jit(applied(table))(inputs)
    for name, f in table.items():
        # Eager itself rounds between the steps of these.
        wide = name in ("logit", "logit eps", "xlogy", "xlog1py")
        expected = f(*(x.float() for x in inputs[name])).bfloat16() if wide else f(*inputs[name])
        assert_identical(actual[name], expected, name, signed_zeros=False)


@each_table
def test_second_derivatives(table, arity, monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")
    for name, f in table.items():
        if name == "hardsigmoid":
            continue  # eager has no second derivative for it
        inputs = [torch.rand(30, dtype=torch.float64) * 4 - 2 for _ in range(arity)]

        def loss(inputs, f=f):
            return f(*inputs).sin().sum()

        leaves = [x.clone().requires_grad_() for x in inputs]
        first = torch.autograd.grad(loss(leaves), leaves, create_graph=True, materialize_grads=True)
        total = sum(g.sum() for g in first) + 0 * leaves[0].sum()
        expected = torch.autograd.grad(total, leaves, materialize_grads=True)
        _, actual = ft.jvp(ft.grad(loss), (inputs,), ([torch.ones_like(x) for x in inputs],))
        for got, wanted in zip(actual, expected, strict=True):
            assert_identical(got[~wanted.isnan()], wanted[~wanted.isnan()], name, signed_zeros=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int8, torch.bool], ids=str)
def test_predicates(dtype, backend):
    def f(x, y):
        binary = named(torch, "eq ne lt le gt ge logical_and logical_or logical_xor")
        unary = named(torch, "isnan isinf isfinite isposinf isneginf signbit logical_not")
        return [g(x, y) for g in binary.values()], [g(x) for g in unary.values()], x > 0.5, x == 300

    values = SPECIAL if dtype.is_floating_point else [0, 1, -1, 44, 127, -128]
    assert_matches_eager(f, *grid(values, 2, dtype), grad=False)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
def test_extreme_integers_wrap(dtype, backend):
    def f(x, y):
        divisor = torch.where((y == 0) | (y == -1), 3, y)
        binary = named(torch, "add sub mul maximum minimum fmax bitwise_and bitwise_or bitwise_xor")
        unary = named(torch, "neg abs sign square floor round relu bitwise_not nan_to_num")
        divisions = x // divisor, x % divisor, x.fmod(divisor), x.div(divisor, rounding_mode="trunc"), x / y
        scalars = x + 300, 7 - x, x * -3, x // 7, x % 5, x**3, x**5, x << 2, x >> 1, x & 6, x.clamp(1, 9)
        shifts = x << y, x >> y, x ** (y & 7), x.add(y, alpha=3), x.addcmul(x, y, value=2)
        return [g(x, y) for g in binary.values()], [g(x) for g in unary.values()], divisions, scalars, shifts

    info = torch.iinfo(dtype)
    values = [0, 1, 2, 7, 8, 31, 32, 64, info.max - 1, info.max]
    values += [-1, -2, -7, info.min + 1, info.min] if dtype.is_signed else []
    assert_matches_eager(f, *grid(values, 2, dtype))


def test_the_most_negative_integer_over_minus_one_wraps(backend):
    """Some of these end the process in eager."""

    def f(x, y):
        return x // y, x.div(y, rounding_mode="trunc"), x % y, x.fmod(y)

    lowest = torch.tensor([-(2**63)])
    assert_same(ft.jit(f)(lowest, torch.tensor([-1])), (lowest, lowest, lowest * 0, lowest * 0))


def test_bools_add_and_multiply_as_or_and_and(backend):
    def f(x, y):
        return x + y, x * y, x.add(y, alpha=False), x ^ y, ~x, x.sign(), x.maximum(y), x.clamp(max=y), x**True

    assert_matches_eager(f, *grid([False, True], 2, torch.bool))


def test_lerp_is_exact_at_both_ends(backend):
    def f(start, end, weight):
        return start.lerp(end, weight), start.lerp(end, 0.25), start.lerp(end, 1.0)

    start, end = torch.tensor([1e8, 1e-3, -2.0, 5.0]), torch.tensor([1e-3, 1e8, 7.0, 0.1])
    assert_matches_eager(f, start, end, torch.tensor([1.0, 0.0, 0.5, -3.0]))


def test_sinc_is_smooth_at_zero(backend):
    assert_matches_eager(torch.sinc, torch.tensor([0.0, 0.25, -1.0, 7.5], dtype=torch.float64))


def test_broadcasting_and_mixed_dtypes(backend):
    def f(column, row, counts, scalar):
        # The quotient is float32, and so is the precision of the divisor's gradient.
        return (
            (column * row + counts) / scalar.double(),
            torch.where(counts > 1, column, row),
            row.clamp(max=column),
        )

    scalar = torch.tensor(0.7)
    assert_matches_eager(f, torch.randn(3, 1), torch.randn(4).half(), torch.arange(4), scalar)
    assert_matches_eager(f, torch.randn(0, 1), torch.randn(4).half(), torch.arange(4), scalar)


def test_in_place_and_out_forms(backend):
    def f(x, y, bits):
        z = x.clone()
        z.add_(y, alpha=2).mul_(y).clamp_(-1, 2).pow_(2).lerp_(y, 0.3).addcdiv_(x, y).masked_fill_(x > 1, 0.5)
        bits &= 14
        bits <<= 2
        bits ^= bits >> 1
        bits //= 3
        return F.relu(z * 1, inplace=True), x.detach().clone().gt_(0), torch.add(3, 0.25, out=torch.empty(()))

    assert_matches_eager(f, torch.randn(6), torch.rand(6) + 1, torch.arange(6))


@pytest.mark.parametrize(
    "f",
    [
        torch.add,
        torch.rsub,
        lambda x, y: y * x,
        lambda x, y: 2**x,
        lambda x, y: F.gelu(x),
        lambda x, y: x.clamp(0, 1),
        lambda x, y: torch.where(y > 0, x, x),
        lambda x, y: x.masked_fill(x > 0, 1),
        lambda x, y: torch.complex(x, y).imag,
        lambda x, y: torch.view_as_real(torch.complex(x, y)),
    ],
)
def test_results_have_eagers_strides(f):
    x, y = torch.randn(4, 3, 2).permute(2, 0, 1), torch.randn(2, 4, 3)
    assert ft.eval_shape(lambda x, y: f(x, y).stride(), x, y) == f(x, y).stride()


FLOATS, INTEGERS = torch.tensor([1.0, 0.0, 2.0]), torch.tensor([1, 0, 2])
REFUSED = {
    "shapes": lambda x, i: x + x[:2],
    "growing in place": lambda x, i: x.add_(x[:, None]),
    "floats into integers": lambda x, i: i.mul_(x),
    "floor_divide by zero": lambda x, i: i // i,
    "trunc by zero": lambda x, i: i.div(i, rounding_mode="trunc"),
    "remainder by zero": lambda x, i: i % 0,
    "fmod by zero": lambda x, i: i.fmod(i),
    "divisor that wraps to zero": lambda x, i: i.byte() // 256,
    "unused division by zero": lambda x, i: (i % i, x)[1],
    "rounding mode": lambda x, i: x.div(x, rounding_mode="up"),
    "no bounds": lambda x, i: x.clamp(),
    "float condition": lambda x, i: torch.where(x, x, x),
    "integer mask": lambda x, i: x.masked_fill(i, 0),
    "fill with a vector": lambda x, i: x.masked_fill(x > 0, x),
    "fill that overflows": lambda x, i: x.half().masked_fill(x > 0, x[0] * 1e9),
    "lerp ends": lambda x, i: x.lerp(x.double(), 0.5),
    "integer addcdiv": lambda x, i: x.addcdiv(i, i),
    "integer decimals": lambda x, i: i.round(decimals=1),
    "polygamma order": lambda x, i: x.polygamma(-1),
    "gelu form": lambda x, i: F.gelu(x, approximate="erf"),
    "odd glu": lambda x, i: F.glu(x),
    "celu alpha": lambda x, i: F.celu(x, 0.0),
    "softshrink lambda": lambda x, i: F.softshrink(x, -1.0),
    "prelu weights": lambda x, i: F.prelu(x[None], x[:2]),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.not_emulated("a GPU divides by zero unchecked", cases=["by zero", "wraps to zero"])
def test_what_eager_refuses(name, backend):
    assert_raises_like_eager(REFUSED[name], FLOATS, INTEGERS)


def test_a_repeated_call_follows_the_default_dtype():
    f, x = ft.make_ir(lambda x: torch.sin(x) / x), torch.arange(3)
    assert f(x).output_types[0].dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert f(x).output_types[0].dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_gradient_of_sinc_near_zero_does_not_cancel(backend):
    x = torch.logspace(-6, 0, 50)
    exact = torch.func.grad(lambda x: x.sinc().sum())(x.double())
    assert_same(ft.grad(lambda x: x.sinc().sum())(x).double(), exact, rtol=1e-4, atol=1e-9)
