import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace import debug

X = torch.tensor([4.0, 0.0, -1.0])


def blamed(f, *args):
    """The message, whose second line quotes the source."""
    with debug.nans(), pytest.raises(FloatingPointError) as caught:
        f(*args)
    return str(caught.value).splitlines()


def bad_forward(x):
    y = x * 2
    z = y.log()
    return (z + 1).exp().sum()


def bad_backward(x):
    y = x.abs() + 0
    z = y.sqrt() * y
    return z.sum()


@pytest.mark.parametrize(
    "transform",
    [
        ft.jit,
        ft.grad,
        ft.remat,
        ft.hessian,
        lambda f: ft.jit(ft.value_and_grad(ft.remat(f, budget="1MiB"))),
        lambda f: lambda x: ft.jvp(f, (x,), (x,)),
        lambda f: lambda x: ft.vmap(f)(x[:, None]),
    ],
)
def test_the_first_line_to_make_a_nan_is_named(transform, backend):
    what, line = blamed(transform(bad_forward), X)[:2]
    assert what.startswith("log(-2) made a NaN at index [2") and what.endswith(" in this line:")
    assert line.endswith("in bad_forward:  z = y.log()")


@pytest.mark.parametrize(
    "gradient",
    [
        ft.grad(bad_backward),
        ft.jit(ft.grad(ft.remat(bad_backward))),
        lambda x: ft.vjp(bad_backward, x)[1](torch.tensor(1.0)),
        lambda x: ft.jit(bad_backward)(x.clone().requires_grad_()).backward(),
    ],
)
def test_a_nan_from_the_backward_pass_names_its_forward_line(gradient, backend):
    what, line = blamed(gradient, X)[:2]
    assert f"made a NaN at index [1] of {ft.TensorType.of(X)} in the backward pass of this line" in what
    assert line.endswith("z = y.sqrt() * y")


@pytest.mark.counts_traces
def test_a_compiled_function_is_watched_only_inside_and_not_traced_again(backend):
    traces = []
    f = ft.jit(lambda x: traces.append(1) or bad_forward(x))
    assert f(X).isnan() and f(X).isnan()
    assert blamed(f, X)[1].endswith("z = y.log()")
    with debug.nans(), debug.nans(False):
        assert f(X).isnan()
    assert f(X).isnan() and len(traces) == 1


def test_only_the_backward_pass_may_be_watched():
    loss = ft.jit(bad_backward)(X.clone().requires_grad_())
    assert "backward pass" in blamed(loss.backward)[0]


def test_a_nan_that_is_dropped_is_neither_reported_nor_blamed():
    def masked(x):
        return torch.where(x > 0, x.log(), 0)

    def both(x):
        dropped = x.log()
        kept = (x - 1).sqrt()
        return torch.where(x < 0, 0, dropped) + torch.where(x < 0, kept, dropped)

    with debug.nans():
        torch.testing.assert_close(ft.jit(masked)(X), masked(X))
    assert blamed(ft.jit(both), X)[1].endswith("kept = (x - 1).sqrt()")


def step(carry, x):
    carry = carry - x
    root = carry.sqrt()
    return carry, root


def test_loops_name_the_line_and_the_step(backend):
    start, xs = torch.tensor(2.5), torch.ones(5)
    message = blamed(ft.jit(lambda c: ft.scan(step, c, xs)), start)
    assert message[1].endswith("root = carry.sqrt()")
    assert message[2].startswith("That was in step 2 of the scan at test_nans.py:")

    def unbounded(c):
        return ft.while_loop(lambda s: s[0] < 5, lambda s: (s[0] + 1, (s[1] - 1).sqrt() * 2 - 1), (0, c))

    what, _, where = blamed(unbounded, torch.tensor(1.25))
    assert what.startswith("sqrt(-1) made a NaN") and where.startswith("That was in step 1 of the while")


def test_the_backward_pass_of_a_loop_counts_steps_as_the_forward_pass_does():
    def loss(xs):
        return ft.scan(lambda total, x: (total + bad_backward(x), None), torch.tensor(0.0), xs)[0]

    what, line, where = blamed(ft.grad(loss), torch.tensor([1.0, 0.0, 2.0, 3.0]))[:3]
    assert "backward pass" in what and line.endswith("z = y.sqrt() * y") and "step 1 of" in where


def test_a_carry_is_blamed_on_what_made_its_own_nan():
    def body(carry, x):
        unused = (-x).sqrt()
        used = (carry - x).log()
        return used, unused

    f = ft.jit(lambda xs: ft.scan(body, torch.tensor(5.0), xs)[0])
    assert blamed(f, torch.ones(4))[1].endswith("used = (carry - x).log()")


def test_branches_and_custom_rules_name_their_own_lines():
    @ft.custom_vjp
    def f(x):
        return x.acosh()

    f.defvjp(lambda x: (x * 2, x), lambda x, ct: (ct * x.sqrt(),))
    assert blamed(ft.jit(f), X)[1].endswith("return x.acosh()")
    assert "x.sqrt()" in blamed(ft.grad(lambda x: f(x).sum()), X)[1]
    branch = ft.jit(lambda x: ft.cond(x.sum() > 0, bad_forward, torch.sum, x))
    assert blamed(branch, X)[1].endswith("z = y.log()")


def test_nans_in_arguments_and_infinite_operands_are_told_apart():
    given = torch.tensor([1.0, torch.nan])
    assert blamed(ft.jit(lambda x: x.sin().sum()), given)[0].startswith("A NaN was already in an argument")
    assert blamed(ft.jit(lambda x: (x - 2).log()), given)[0].startswith("log(-1) made a NaN at index [0]")
    overflow = ft.jit(lambda x: (x * 1e38 * 1e38)[None] @ torch.zeros(3, 2))
    assert blamed(overflow, X)[-1] == "An operand was infinite."


def test_a_failed_call_writes_nothing():
    x = X.clone()
    blamed(ft.jit(lambda x: x.log_()), x)
    assert torch.equal(x, X)


def test_a_clean_call_gives_what_it_gives_unwatched(backend):
    def loss(w, x, y):
        h = F.dropout(F.layer_norm(x @ w, (4,)), 0.5)
        return F.cross_entropy(ft.scan(lambda c, row: (c + row, c * row), h[0], h)[1], y)

    f = ft.jit(lambda w, *data: (ft.value_and_grad(loss)(w, *data), w.t() + 0, w[0]))
    args = torch.randn(3, 4), torch.randn(5, 3), torch.tensor([0, 1, 2, 3, -100])
    torch.manual_seed(1)
    expected, state = f(*args), torch.get_rng_state()
    torch.manual_seed(1)
    with debug.nans():
        found = f(*args)
    torch.testing.assert_close(found, expected, check_stride=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert found[2].data_ptr() == args[0].data_ptr()


@pytest.mark.parametrize("f", [lambda x: torch.linalg.cholesky(x.diag()), lambda x: x[x.long() + 9]])
def test_other_errors_name_their_line_once(f):
    with debug.nans(), pytest.raises((RuntimeError, IndexError)) as caught:
        ft.jit(f)(X)
    assert str(caught.value).count("test_nans.py:") == 1


def test_misuse_is_refused():
    with pytest.raises(ft.errors.UnsupportedError, match="around the call"):
        ft.jit(debug.nans()(bad_forward))(X)
    with pytest.raises(TypeError, match="takes a bool"), debug.nans(bad_forward):
        pass
