"""Operators with no lowering: torch's long tail, and the user's own."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import functrace as ft
from functrace.errors import ConcretizationError, DifferentiationError, UnsupportedError
from tests.support.eager import assert_matches_eager, assert_raises_like_eager, assert_same, eager_vjp, seeded
from tests.support.other_sizes import further_traces
from tests.support.programs import normal

calls = []
gain = torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64)


@torch.library.custom_op("functrace_tests::cube", mutates_args=())
def cube(x: Tensor) -> Tensor:
    calls.append("cube")
    return torch.from_numpy(x.detach().view(-1).cpu().numpy() ** 3).view(x.shape).to(x.device) * gain


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, ct: 3 * ct * gain * ctx.saved_tensors[0] * ctx.saved_tensors[0] * 1.0,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("functrace_tests::frozen_square", mutates_args=())
def frozen_square(x: Tensor) -> Tensor:
    return x * x


frozen_square.register_autograd(
    lambda ctx, ct: ct * (ctx.saved_tensors[0] + ctx.saved_tensors[0].detach()),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("functrace_tests::accumulate", mutates_args=("totals",))
def accumulate(totals: list[Tensor], x: Tensor, rate: float) -> None:
    for total in totals:
        total += rate * x


@torch.library.custom_op("functrace_tests::positives", mutates_args=())
def positives(x: Tensor) -> tuple[Tensor, int]:
    return x[x > 0], int((x > 0).sum())


@torch.library.custom_op("functrace_tests::noisy", mutates_args=())
def noisy(x: Tensor) -> Tensor:
    return x + torch.rand_like(x)


noisy.register_fake(torch.empty_like)


@torch.library.custom_op("functrace_tests::misdescribed", mutates_args=())
def misdescribed(x: Tensor) -> Tensor:
    return x[1:].clone()


misdescribed.register_fake(torch.empty_like)


def opaque_names(f, *args):
    equations = ft.make_ir(f)(*args).equations
    return [str(equation.params["op"]) for equation in equations if equation.primitive.name == "opaque"]


def with_out(x):
    values, positions = torch.empty(0, dtype=x.dtype), torch.empty(3, dtype=torch.long)
    torch.kthvalue(x.detach(), 2, out=(values, positions))
    return values, positions


FORMS = {
    "several results": lambda x: torch.linalg.lu(x),
    "complex results": lambda x: torch.fft.irfft(torch.fft.rfft(x.T) * (1 + 2j)),
    "lazily conjugated result": lambda x: torch.linalg.svd(x * (1 + 1j)).Vh.abs(),
    "in place on a view": lambda x: (y := x * 2, y[1:].i0_())[0],
    "out": with_out,
    "no operand": lambda x: x * torch.hann_window(3, dtype=x.dtype),
    "no meta kernel": lambda x: torch.geqrf(x.detach()),
    "needs a contiguous operand": lambda x: torch.pdist(x.T.contiguous()),
    "is its own view": lambda x: (y := torch.linalg.inv(x), y.mT.view(-1).mul_(torch.arange(9)))[0].detach(),
    "lengths in lists": lambda x: F.ctc_loss(x[:, None].log_softmax(2), torch.tensor([[1, 2]]), [3], [2]),
    "weight norm": lambda x: torch._weight_norm(x, x[:, :1] + 1),
    "profiled": torch.profiler.record_function("name")(torch.sin),
    "custom": lambda x: cube(x.T.contiguous()),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms_match_eager(name, backend):
    assert_matches_eager(FORMS[name], normal(3, 3))


def derivative(f, x, order):
    x = x.clone().requires_grad_()
    y = f(x)
    for _ in range(order):
        (y,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
    return y.detach()


@pytest.mark.parametrize("f", [torch.linalg.pinv, cube, frozen_square])
def test_third_derivatives_match_autograd(f):
    x, ours = normal(3, 3), f
    for _ in range(3):
        ours = ft.grad(lambda x, inner=ours: inner(x).sin().sum())
    assert_same(ours(x), derivative(f, x, 3))


@pytest.mark.parametrize("f", [torch.linalg.pinv, cube, lambda x: torch.fft.fft(x).imag])
def test_forward_mode_is_the_transpose_of_the_formula(f, backend):
    x = normal(3, 3)
    assert_same(ft.jacfwd(f)(x), torch.autograd.functional.jacobian(f, x))


def test_a_pushforward_can_be_transposed():
    x, ct = normal(3, 3), normal(3, 3, seed=1)
    transposed = ft.linear_transpose(ft.linearize(torch.linalg.pinv, x)[1], x)
    assert_same(transposed(ct), ft.vjp(torch.linalg.pinv, x)[1](ct))


def test_operators_can_be_transposed_where_they_are_linear():
    a, x, ct = normal(3, 3), normal(3, 3, seed=1), normal(3, 3, seed=2)
    for f in (lambda x: torch.linalg.solve(a, x), lambda x: torch.fft.fft(x * 1j).real):
        assert_same(ft.linear_transpose(f, x)(ct), ft.vjp(f, x)[1](ct))
    for f in (lambda x: torch.linalg.solve(x, a), torch.special.i0):
        with pytest.raises(DifferentiationError, match="not linear"):
            ft.linear_transpose(f, x)


def test_a_custom_operator_is_never_stale():
    @torch.library.custom_op("functrace_tests::reversal", mutates_args=())
    def reversal(x: Tensor) -> Tensor:
        return x.clone()

    x, strength = normal(3), [1.0]
    with pytest.raises(ConcretizationError, match="fake"):
        ft.vmap(reversal)(x)
    reversal.register_fake(torch.empty_like)
    reversal.register_autograd(lambda _, ct: -strength[0] * ct)
    for strength[0] in (1.0, 2.0):
        assert_same(ft.vmap(ft.grad(reversal))(x), torch.full_like(x, -strength[0]))


def test_unused_results_stay_out_of_the_formula():
    """With cotangents of zero for the vectors, it would divide by the gaps between equal values."""
    assert_matches_eager(lambda x: torch.linalg.eigh(x).eigenvalues.sum(), torch.eye(3))
    assert_matches_eager(lambda x: torch.linalg.svd(x).S.sum(), torch.eye(3))


def test_a_formula_is_traced_the_same_in_any_mode():
    x = normal(3, 3).float()
    expected = derivative(torch.cholesky_inverse, x, 1)
    for mode in (torch.inference_mode(), torch.no_grad(), torch.autocast("cpu")):
        ft.clear_caches()
        with mode:
            assert_same(ft.jit(ft.grad(lambda x: torch.cholesky_inverse(x).sin().sum()))(x), expected)


def test_a_formula_reads_its_captured_tensors_each_time():
    f, x = ft.jit(ft.grad(lambda x: cube(x).sum())), normal(3)
    before = f(x)
    gain.neg_()
    try:
        assert_same(f(x), -before)
    finally:
        gain.neg_()


@pytest.mark.parametrize("f", [noisy, lambda x: torch.igamma(x, x)])
def test_a_missing_derivative_is_an_error_only_where_it_is_needed(f):
    x = normal(3).abs()
    with pytest.raises(DifferentiationError, match=r"(?s)no derivative.*test_opaque.py:\d+"):
        ft.grad(lambda x: f(x).sum())(x)
    with pytest.raises(DifferentiationError, match="no derivative"):
        ft.jvp(f, (x,), (x,))
    assert_same(ft.grad(lambda x: (x.sum(), f(x)), has_aux=True)(x)[0], torch.ones_like(x))


@pytest.mark.parametrize("size", [0, 4])
def test_batching_loops(size, backend):
    a, b = normal(size, 3, 3), normal(3, 2, seed=1)
    assert_same(ft.vmap(torch.linalg.solve, in_dims=(0, None))(a, b), torch.linalg.solve(a, b))
    assert_same(ft.vmap(ft.grad(lambda a: cube(a).sum()))(a), 3 * gain * a * a)


@torch.library.custom_op("functrace_tests::scaled", mutates_args=())
def scaled(x: Tensor, scale: Tensor) -> Tensor:
    calls.append(tuple(x.shape))
    return x * x * scale


def _scaled_gradients(ctx, ct):
    x, scale = ctx.saved_tensors
    return 2 * ct * x * scale, scaled(x, ct)


def _scaled_over_batch(info, dims, *operands):
    x, scale = (
        y.expand(info.batch_size, *y.shape) if d is None else y.movedim(d, 0)
        for y, d in zip(operands, dims, strict=True)
    )
    return scaled(x, scale), 0


scaled.register_fake(lambda x, scale: torch.empty_like(x))
scaled.register_autograd(
    _scaled_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)
scaled.register_vmap(_scaled_over_batch)


def test_a_registered_vmap_rule_serves_the_operator_and_its_derivatives(backend):
    x, scale = normal(5, 4, 3), normal(3, seed=1)
    twice = ft.vmap(ft.vmap(scaled, (0, None)), (1, None), 1)
    calls.clear()
    assert_same(twice(x, scale), x * x * scale)
    assert_same(ft.grad(lambda scale: twice(x, scale).sum())(scale), (x * x).sum((0, 1)))
    assert set(calls) == {(4, 5, 3)} and len(calls) == 3
    calls.clear()
    assert_same(ft.vmap(ft.grad(lambda x: scaled(x, scale).sum()))(x[0]), 2 * x[0] * scale)
    assert calls == [(4, 3), (4, 3)]  # its backward function calls it too


def test_a_wrong_vmap_rule_is_noticed():
    @torch.library.custom_op("functrace_tests::misbatched", mutates_args=())
    def misbatched(x: Tensor) -> Tensor:
        return x + 1

    misbatched.register_fake(torch.empty_like)
    misbatched.register_vmap(lambda info, dims, x: (x[:, :1] + 1, 0))
    with pytest.raises(UnsupportedError, match=r"returned f64\[2,1\], and not f64\[2,3\]"):
        ft.vmap(misbatched)(normal(2, 3))


def sampled(image, grid):
    """The first operator has a batching rule in torch, and the second has none."""
    return F.grid_sample(image, grid, align_corners=False).renorm(2, 1, 0.5).kthvalue(2)[0]


def test_torchs_batching_rules_replace_the_loop(backend):
    images, grid = normal(4, 1, 2, 3, 3), normal(1, 2, 3, 2, seed=1) / 2
    looped = lambda images, grid: torch.stack([sampled(image, grid) for image in images])
    _, (cotangent,), expected = eager_vjp(looped, (images, grid))
    results, pullback = ft.vjp(ft.vmap(sampled, (0, None)), images, grid)
    assert_same([results, *pullback(cotangent)], [looped(images, grid), *expected])
    with torch.profiler.profile() as profile:
        ft.vmap(sampled, (0, None))(images, grid)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["aten::grid_sampler_2d"] < 4 <= counts["aten::renorm"]


def test_batched_derivatives_with_symbolic_sizes():
    loss = lambda x: x.cummax(0)[0].renorm(2, 0, 0.5).sin().sum()
    eager = lambda xs: torch.stack([*map(torch.func.grad(loss), xs)])
    make = lambda n, m: (normal(n, m, 3),)
    assert further_traces(ft.vmap(ft.grad(loss)), make, "torch", eager=eager) == 0


def test_a_bad_example_raises_its_own_error():
    f = ft.vmap(lambda x: torch.multinomial(x, 1), randomness="different")
    with pytest.raises(RuntimeError, match=r"(?s)probability.*test_opaque.py:\d+"):
        f(torch.tensor([[1.0, 2.0], [-1.0, 2.0]]))
    assert not torch._C._are_functorch_transforms_active()


def test_a_check_with_no_result_is_kept(backend):
    assert_raises_like_eager(lambda x: (torch.linalg.cholesky(x), x + 1)[1], -torch.eye(2))


def test_bad_operands_raise_eagers_error():
    assert_raises_like_eager(torch.linalg.inv, normal(2, 3))
    assert_raises_like_eager(torch.linalg.inv, torch.eye(2, dtype=torch.long))


def test_a_custom_operator_writes_to_its_arguments(backend):
    assert_matches_eager(
        lambda a, b, x: accumulate([a, b[1]], x, 0.5), normal(3), normal(2, 3), gain, grad=False
    )


def test_a_custom_operator_runs_once_for_each_call(backend):
    calls.clear()
    ft.grad(lambda x: (cube(x) + cube(x)).sum())(normal(3))
    assert calls == ["cube", "cube"]
    assert_matches_eager(lambda x: (noisy(x), torch.rand(2), noisy(x)), normal(3), grad=False)


@pytest.mark.counts_traces
@pytest.mark.parametrize("f", [positives, lambda x: torch.unique(x.sign()[:, None], dim=0)])
def test_only_the_shapes_of_a_data_dependent_result_are_guarded(f, backend):
    traces = []
    jitted = ft.jit(lambda x: (traces.append(None), f(x))[1])
    for values, count in [([1.0, -2, 3], 1), ([-4.0, 5, 6], 1), ([1.0, 2, 3], 2)]:
        assert_same(jitted(torch.tensor(values)), f(torch.tensor(values)))
        assert len(traces) == count
    with pytest.raises(ConcretizationError, match="must run while tracing"):
        ft.vmap(f)(torch.ones(2, 3))


def test_a_wrong_fake_kernel_is_noticed(backend):
    with pytest.raises(
        UnsupportedError, match=r"returned \(f64\[2\](@cuda:0)?\), but .* \(f64\[3\](@cuda:0)?\)"
    ):
        ft.jit(misdescribed)(normal(3))


def test_draws_are_eagers_and_the_derivative_does_not_repeat_them(backend):
    def f(x):
        return F.rrelu(x.T, training=True), torch.distributions.Gamma(x.exp(), 1.0).rsample(), torch.rand(2)

    assert_matches_eager(f, normal(3, 4))


def test_a_draw_that_is_read_keeps_its_derivative(backend):
    def f(x):
        gamma = torch.distributions.Gamma(x.exp(), 1.0, validate_args=True)
        return gamma.log_prob(gamma.rsample())

    assert_matches_eager(f, normal(4))


def test_an_explicit_generator_is_replayed_for_a_double_backward():
    generator = torch.Generator()

    def second(f):
        generator.manual_seed(3)
        return derivative(f, -normal(5).abs(), 2), generator.get_state()

    f = lambda x: torch.rrelu(x, training=True, generator=generator) ** 2
    assert_same(second(ft.jit(f)), second(f))


def test_vmap_heeds_randomness():
    f, x = lambda x: torch.binomial(x, torch.full_like(x, 0.5)), torch.full((2, 20), 100.0)
    assert_same(seeded(ft.vmap(f, randomness="different"), x), seeded(lambda: torch.stack([*map(f, x)])))
    shared = ft.vmap(lambda _: f(x[0]), randomness="same")(x)
    assert torch.equal(shared[0], shared[1])
    for randomness in ("error", "same"):
        with pytest.raises(UnsupportedError, match="randomness"):
            ft.vmap(f, randomness=randomness)(x)


def test_equal_calls_give_equal_programs():
    programs = [ft.make_ir(lambda x, n=n: torch.histc(x, 3, max=n))(normal(4)) for n in (1, 1, 2)]
    assert programs[0] == programs[1] != programs[2]
    assert opaque_names(lambda x: torch.histc(x, 3), normal(4)) == ["aten.histc"]


@pytest.mark.parametrize("f", [lambda x: x.clone().set_(x), lambda x: x.is_set_to(x), Tensor.to_sparse])
def test_operators_on_memory_itself_are_refused(f):
    with pytest.raises(UnsupportedError, match=r"test_opaque.py:\d+"):
        ft.jit(f)(normal(3))


def test_common_code_does_not_import_torchs_compiler():
    code = (
        "import sys, torch, functrace as ft\n"
        "ft.grad(lambda x: (x @ x).softmax(0).sum())(torch.ones(2, 2))\n"
        "assert not {'torch._dynamo', 'sympy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
