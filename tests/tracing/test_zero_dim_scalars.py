"""0-dim CPU tensors beside tensors on another device: the emulated GPU, or else `meta`."""

import pytest
import torch

import functrace as ft
from tests.support.eager import assert_matches_eager, assert_raises_like_eager, assert_same

pytestmark = pytest.mark.emulated
FLOAT_OPERATORS = """add sub rsub mul div floor_divide remainder fmod pow atan2 hypot copysign xlogy logaddexp
maximum minimum fmax fmin eq ne lt le gt ge logical_and logical_or logical_xor"""
INTEGER_OPERATORS = "floor_divide remainder pow bitwise_and bitwise_or bitwise_xor bitwise_left_shift"
FAMILIES = pytest.mark.parametrize(
    ("names", "dtype"),
    [(FLOAT_OPERATORS, torch.float32), (INTEGER_OPERATORS, torch.int32)],
    ids=["float", "int"],
)


@pytest.fixture
def other(backend):
    with torch.device("cpu"):
        yield torch.device("cuda:0" if backend == "cuda" else "meta")


def on_either_side(names):
    return lambda x, s: [getattr(torch, name)(*pair) for name in names.split() for pair in ((x, s), (s, x))]


@FAMILIES
def test_results_are_on_the_other_device(names, dtype, other):
    f, x, scalar = on_either_side(names), torch.ones(2, 3, dtype=dtype), torch.tensor(2, dtype=dtype)
    expected = [ft.TensorType((2, 3), y.dtype, other) for y in f(x, scalar)]
    assert [ft.TensorType.of(y) for y in ft.jit(f)(x.to(other), scalar)] == expected


@FAMILIES
def test_values_on_the_cpu(names, dtype, backend):
    x = torch.tensor([[1, 2, 3], [4, 5, 7]], dtype=dtype)
    assert_matches_eager(on_either_side(names), x, torch.tensor(3, dtype=dtype), grad=False)


@FAMILIES
def test_the_scalar_stays_an_input_on_the_cpu(names, dtype):
    f, x = on_either_side(names), torch.ones(2, 3, dtype=dtype, device="meta")
    first, second = (ft.make_ir(f)(x, torch.tensor(value, dtype=dtype)) for value in (2, 3))
    assert first == second
    assert first.input_types[1] == ft.TensorType((), dtype, torch.device("cpu"))
    assert "to_device" not in {equation.primitive.name for equation in first.equations}


def test_a_scalar_made_inside_is_not_baked_in(other):
    def scaled(value):
        return lambda x: x * torch.tensor(value)

    x = torch.ones(2, 3, device=other)
    first, second = (ft.make_ir(scaled(value))(x) for value in (0.5, 0.25))
    assert first == second
    assert ft.jit(scaled(0.5))(x).device == other


@pytest.mark.counts_traces
def test_a_new_value_needs_no_new_trace(backend):
    traces = []

    @ft.jit
    def f(x, scale):
        traces.append(None)
        return scale * x

    x = torch.randn(2, 3)
    for value in (0.5, -2.0, 0.0):
        assert_same(f(x, torch.tensor(value)), x * value)
    assert len(traces) == 1


def test_the_scalar_may_select_bound_and_fill(other):
    def f(x, s):
        return (
            torch.where(x > s, s, x),
            torch.where(s > 0, x, s),
            x.clamp(s),
            x.masked_fill(x > 0, s),
            x.mul_(s),
        )

    results = ft.jit(f)(torch.ones(2, 3, device=other), torch.tensor(0.5))
    assert {ft.TensorType.of(y) for y in results} == {ft.TensorType((2, 3), torch.float32, other)}


def test_gradients_stay_on_their_operands_devices(other):
    def loss(x, s):
        return (x * s).sum()

    x, scalar = torch.ones(2, 3, device=other), torch.tensor(0.5, dtype=torch.float64)
    assert ft.TensorType.of(ft.grad(loss)(x, scalar)) == ft.TensorType.of(x)
    assert ft.eval_shape(ft.grad(loss, argnums=1), x, scalar) == ft.TensorType.of(scalar)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_a_zero_dim_float16_yields_to_a_matrix_but_not_to_a_number(on_cpu, other):
    device = "cpu" if on_cpu else other.type
    scalar, matrix = (
        torch.tensor(1.5, dtype=torch.float16),
        torch.ones(2, 2, dtype=torch.bfloat16, device=device),
    )
    results = ft.jit(lambda s, m: (s + m, m + s, s + 2))(scalar, matrix)
    assert [y.dtype for y in results] == [torch.bfloat16, torch.bfloat16, torch.float16]
    assert [y.device.type for y in results] == [device, device, "cpu"]


@pytest.mark.parametrize("f", [lambda x, one: x * one, lambda x, one: one - x, lambda x, one: x < one])
def test_one_element_with_a_dimension_is_a_device_error(f, other):
    assert_raises_like_eager(f, torch.ones(2, 3, device=other), torch.ones(1))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64], ids=str)
def test_integer_pow_with_negative_tensor_exponents(dtype, backend):
    def f(base, exponents, minus_three):
        return base[:, None] ** exponents, base**minus_three, 2**exponents, (-1) ** exponents

    values = torch.arange(-3, 4, dtype=dtype)
    assert_matches_eager(f, values, values.clone(), torch.tensor(-3))
    assert_raises_like_eager(lambda base: base**-3, values)
