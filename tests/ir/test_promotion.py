"""Type promotion against eager, for every pair of dtypes in every pair of forms."""

import itertools
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.ir.promotion import JOIN, can_cast
from functrace.ir.types import DTYPE_NAMES
from tests.support.eager import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:Casting complex")

DTYPES = list(DTYPE_NAMES)
NUMBERS = [True, 2, 2.5, 2j]
MASK = torch.tensor([True, False])


def tensors():
    return [torch.ones(shape, dtype=dtype) for shape in ((2,), ()) for dtype in DTYPES]


def described(x):
    return str(ft.TensorType.of(x)) if isinstance(x, torch.Tensor) else repr(x)


def outcome(f, *args):
    try:
        result = f(*args)
    except (RuntimeError, TypeError) as error:
        return type(error)
    return tuple(result.shape), result.dtype


def needs_complex_bfloat16(args):
    """Torch 2.14 has this dtype, and functrace refuses it even in the few operators that take it."""
    return len(args) == 2 and str(torch.result_type(*args)) == "torch.bcomplex32"


def disagreements(f, calls):
    found = {}
    for args in calls:
        ours, theirs = outcome(ft.eval_shape, f, *args), outcome(f, *args)
        if ours != theirs and not (isinstance(ours, type) and needs_complex_bfloat16(args)):
            found[", ".join(map(described, args))] = f"{ours}, but eager gives {theirs}"
    return found


BINARY = {
    "add": torch.add,
    "sub": torch.sub,
    "reflected sub": lambda x, y: torch.rsub(x, y),
    "mul": torch.mul,
    "div": torch.div,
    "floor_divide": torch.floor_divide,
    "remainder": torch.remainder,
    "pow": torch.pow,
    "atan2": torch.atan2,
    "xlogy": torch.xlogy,
    "eq": torch.eq,
    "lt": torch.lt,
    "logical_and": torch.logical_and,
    "bitwise_or": torch.bitwise_or,
    "bitwise_left_shift": torch.bitwise_left_shift,
    "maximum": torch.maximum,
    "complex": torch.complex,
    "where": lambda x, y: torch.where(MASK, x, y),
    "masked_fill": lambda x, y: torch.masked_fill(x, MASK, y),
    "clamp": lambda x, y: torch.clamp(x, y, y),
    "clamp_min": torch.clamp_min,
    "lerp": lambda x, y: torch.lerp(x, x, y),
    "addcmul": lambda x, y: torch.addcmul(x, y, y),
    "in place": lambda x, y: torch.Tensor.mul_(torch.clone(x), y),
}


@pytest.mark.parametrize("name", BINARY)
def test_binary_operators_promote_and_refuse_like_eager(name):
    assert disagreements(BINARY[name], itertools.product(tensors() + NUMBERS, repeat=2)) == {}


UNARY = """abs neg sign sgn angle square reciprocal sqrt exp sin erf sigmoid logit sinc lgamma digamma deg2rad
floor round frac isnan isinf isfinite isposinf signbit logical_not bitwise_not nan_to_num real imag conj
conj_physical"""
ACTIVATIONS = """relu relu6 leaky_relu elu celu selu gelu silu mish softplus logsigmoid hardtanh hardsigmoid
hardswish glu softshrink hardshrink"""


@pytest.mark.parametrize(
    "f",
    [getattr(torch, name) for name in UNARY.split()] + [getattr(F, name) for name in ACTIVATIONS.split()],
    ids=operator.attrgetter("__name__"),
)
def test_unary_operators_promote_and_refuse_like_eager(f):
    assert disagreements(f, [(x,) for x in tensors()]) == {}


@pytest.mark.parametrize(
    "f",
    [
        lambda x, number: torch.add(x, x, alpha=number),
        lambda x, number: torch.sub(x, x, alpha=number),
        lambda x, number: torch.addcmul(x, x, x, value=number),
        lambda x, number: torch.clamp(x, max=number),
        lambda x, number: torch.masked_fill(x, MASK, number),
        lambda x, number: torch.where(MASK, x, number),
        lambda x, number: torch.pow(x, number),
        lambda x, number: F.threshold(x, 0, number),
    ],
    ids=["add", "sub", "addcmul", "clamp", "masked_fill", "where", "pow", "threshold"],
)
def test_scalar_arguments_overflow_where_they_do_in_eager(f):
    numbers = [*NUMBERS, -1, -0.5, 128, -300, 2**40, 1e5, -1e39, float("inf"), float("nan")]
    assert disagreements(f, itertools.product(tensors()[: len(DTYPES)], numbers)) == {}


@pytest.mark.parametrize("name", ["add", "div", "eq", "pow", "maximum", "exp", "neg", "floor", "signbit"])
def test_out_accepts_the_dtypes_that_eager_does(name):
    def f(x, out):
        operands = (x,) if name in ("exp", "neg", "floor", "signbit") else (x, x)
        return getattr(torch, name)(*operands, out=out.clone())

    assert disagreements(f, itertools.product(tensors()[: len(DTYPES)], repeat=2)) == {}


@pytest.fixture(params=[torch.float32, torch.float64], ids=str)
def default_dtype(request):
    torch.set_default_dtype(request.param)
    yield
    torch.set_default_dtype(torch.float32)


def test_result_type_equals_torchs(default_dtype):
    for x, y in itertools.product(tensors() + NUMBERS, repeat=2):
        assert ft.result_type(x, y) == torch.result_type(x, y), (described(x), described(y))


def test_integers_divide_into_the_default_dtype(default_dtype):
    counts = torch.arange(3)
    assert_same(ft.jit(lambda x: (x / 2, x.exp(), x * 0.1))(counts), (counts / 2, counts.exp(), counts * 0.1))


def test_the_tables_equal_torchs():
    for a, b in itertools.product(DTYPES, repeat=2):
        assert JOIN[a, b] == torch.promote_types(a, b) == ft.result_type(a, b)
        assert can_cast(a, b) == torch.can_cast(a, b)


def test_result_type_takes_arrays_and_refuses_the_rest():
    assert ft.result_type(np.ones(2, np.int8), np.float64(1), torch.ones((), dtype=torch.half)) == torch.half
    for operands in ((), ("1",)):
        with pytest.raises(TypeError):
            ft.result_type(*operands)


def scalar_operators(x, s):
    """Each rounds a scalar to a half type first, or does not, by a rule of its own."""
    y = x.flip(0)
    both_sides = [torch.add, torch.sub, torch.mul, torch.div, torch.floor_divide, torch.remainder]
    both_sides += [operator.lt, operator.eq, lambda a, b: torch.div(a, b, rounding_mode="trunc")]
    results = [f(*operands) for f in both_sides for operands in ((x, s), (s, x))]
    return [*results, s * x, s / x, s - x, x.fmod(s), x.clamp(min=s), x.lerp(y, s)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "scalar", [0.3337123, torch.tensor(0.3337123, device="cpu")], ids=["number", "0-dim"]
)
def test_half_types_round_scalars_exactly_where_eager_does(dtype, scalar, backend):
    x = (torch.rand(4096) * 4).to(dtype)
    assert_same(ft.jit(scalar_operators)(x, scalar), scalar_operators(x, scalar), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "scalar", [0.3337123, torch.tensor(0.3337123, device="cpu")], ids=["number", "0-dim"]
)
@pytest.mark.not_emulated("CUDA does not round it")
def test_alpha_is_rounded_to_a_half_type_and_its_product_is_not(dtype, scalar, backend):
    """So does eager's vector loop. Its scalar loop, the only one in the plain build, rounds the product too."""
    f = lambda x, y, s: x.add(y, alpha=float(s))
    x, y = (torch.rand(2, 4096) * 4).to(dtype)
    alpha = torch.as_tensor(scalar).to(dtype)
    rounded_once, rounded_twice = (x.float() + y.float() * alpha.float()).to(dtype), x + y * alpha
    eager = f(x, y, scalar)
    assert ((eager == rounded_once) | (eager == rounded_twice)).all()
    assert_same(ft.jit(f)(x, y, scalar), rounded_once, rtol=0, atol=0)


@pytest.mark.not_emulated("on a GPU only a scalar on the host stays unrounded")
def test_a_scalar_beyond_float16_overflows_only_where_it_does_in_eager(backend):
    def f(x, big):
        return x * big, big * x, x / big, torch.mul(big, x), x + big, x.addcmul(x, x, value=1e5), x * 1e5

    x = torch.tensor([1e-3, -0.5], dtype=torch.float16)
    for big in (1e5, torch.tensor(1e5), torch.tensor([100_000])):
        results = ft.jit(f)(x, big)
        assert results[0].isfinite().all()
        assert_same(results, f(x, big), rtol=0, atol=0)
