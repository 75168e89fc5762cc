import dataclasses

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace import debug
from functrace.runtime import executables

X = torch.tensor([1.0, 2.0, 3.0])


@pytest.fixture
def printed(capsys):
    def lines(f, *args):
        capsys.readouterr()
        f(*args)
        return capsys.readouterr().out.splitlines()

    return lines


def plain(x):
    y = x * 2
    debug.print("first {:.0f}", y.sum())
    debug.print("unused {:.0f}", (x + 1).max())
    debug.print("same")
    debug.print("same")
    return y.sin().exp().sum()


def in_scan(x):
    def step(carry, row):
        debug.print("step {:.0f}", row)
        return (carry * row).sin(), carry

    last, _ = ft.scan(ft.remat(step), x.sum(), x)
    debug.print("done")
    return last.exp()


def in_cond(x):
    def branch(name):
        return lambda x: debug.print("{} {:.0f}", name, x[0]) or x.exp().sum()

    return ft.cond(x[0] > 0, branch("positive"), branch("negative"), x).sin()


def in_while(x):
    def body(count):
        debug.print("count {:.0f}", count)
        return count + 1

    return (x * ft.while_loop(lambda count: count < 3, body, x[0]).detach()).sin().sum()


@ft.custom_jvp
def with_rule(x):
    debug.print("rule {:.0f}", x[0])
    return x.sin().sum()


with_rule.defjvp(lambda xs, dxs: (with_rule(*xs), (xs[0].cos() * dxs[0]).sum()))

FUNCTIONS = {
    plain: ["first 12", "unused 4", "same", "same"],
    in_scan: ["step 1", "step 2", "step 3", "done"],
    in_cond: ["positive 1"],
    in_while: ["count 1", "count 2"],
    with_rule: ["rule 1"],
}


def twice_backward(f):
    def run(x):
        x = x.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(ft.jit(f)(x), x, create_graph=True)
        gradient.sum().backward()

    return run


def inner_autograd(f):
    def gradient(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(f(x), x)

    return ft.jit(gradient)


TRANSFORMS = {
    "none": lambda f: f,
    "jit": ft.jit,
    "grad": ft.grad,
    "jvp": lambda f: lambda x: ft.jvp(f, (x,), (x,)),
    "vjp": lambda f: lambda x: list(map(ft.vjp(f, x)[1], [x[0], x[1]])),
    "linearize": lambda f: lambda x: list(map(ft.linearize(f, x)[1], [x, x])),
    "hessian": lambda f: ft.hessian(f, chunk_size=2),
    "remat": lambda f: ft.jit(ft.grad(ft.remat(ft.remat(f)))),
    "budget": lambda f: ft.jit(ft.grad(ft.remat(f, budget="1MiB"))),
    "backward": lambda f: lambda x: ft.remat(f)(x.clone().requires_grad_()).backward(),
    "backward of grad": lambda f: lambda x: ft.grad(f)(x.clone().requires_grad_()).sum().backward(),
    "twice backward": twice_backward,
    "inner autograd": inner_autograd,
    "value read": lambda f: ft.jit(ft.grad(lambda x: y if (y := f(x)) > 0 else -y)),
    "nans": lambda f: debug.nans()(ft.grad(f)),
}


@pytest.mark.parametrize("f", FUNCTIONS, ids=lambda f: f.__name__)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_each_print_happens_once_per_call_and_in_order(f, transform, printed):
    transformed = TRANSFORMS[transform](f)
    assert printed(transformed, X) == printed(transformed, X) == FUNCTIONS[f]


@pytest.mark.emulated
@pytest.mark.parametrize("f", FUNCTIONS, ids=lambda f: f.__name__)
def test_every_backend_prints_the_values_of_each_run(f, backend, printed):
    compiled = ft.jit(ft.value_and_grad(f), backend=backend)
    for x in X, -X:
        assert printed(compiled, x) == printed(f, x)
    torch.testing.assert_close(compiled(X)[0], f(X))


def test_vmap_prints_each_example_and_shared_values_once(printed):
    def f(x, shared):
        debug.print("shared {}", shared)
        debug.print("{} {}", x, shared)
        return x * shared

    nested = ft.vmap(ft.vmap(ft.grad(f), in_dims=(0, None)), in_dims=(1, None))
    expected = ["shared 5.0", "1.0 5.0", "3.0 5.0", "2.0 5.0", "4.0 5.0"]
    assert printed(nested, torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor(5.0)) == expected
    assert printed(ft.vmap(lambda x: debug.print("{}", x) or x, chunk_size=2), X) == ["1.0", "2.0", "3.0"]


def nested_in_cond(x):
    return ft.cond(x[0] > 0, lambda x: in_scan(x) + in_while(x) + in_cond(x - 2), plain, x)


def with_printing_test(x):
    return ft.while_loop(lambda n: debug.print("test {}", n) or n < 3, lambda n: n + 1, x[0]).detach() * x[1]


@pytest.mark.parametrize("f", [in_cond, in_while, nested_in_cond, with_printing_test])
def test_examples_that_skip_a_branch_or_a_step_print_nothing(f, printed):
    batch = torch.stack([X, -X, X + 1, X + 5])
    expected = [line for x in batch for line in printed(f, x)]
    for batched in ft.vmap(f), ft.vmap(ft.grad(f)), ft.grad(lambda xs: ft.vmap(f)(xs).sum()):
        assert sorted(printed(batched, batch)) == sorted(expected)
    assert sorted(printed(ft.vmap(ft.vmap(f)), batch.view(2, 2, 3))) == sorted(expected)
    torch.testing.assert_close(ft.vmap(f)(batch), torch.stack(list(map(f, batch))))


def test_a_backward_rule_prints_cotangents_after_the_forward_pass(printed):
    spy = ft.custom_vjp(lambda x: x)
    spy.defvjp(lambda x: (x, None), lambda _, ct: (debug.print("cotangent {}", ct) or ct,))

    def f(x):
        y = spy(x) * 3
        debug.print("value {}", y)
        return y

    assert printed(ft.jit(ft.grad(ft.remat(f))), X[1]) == ["value 6.0", "cotangent 3.0"]


def test_a_forward_rule_prints_once_under_double_backward(printed):
    double = ft.custom_vjp(lambda x: x * 2)
    double.defvjp(lambda x: (debug.print("forward") or x * 2, None), lambda _, ct: (ct * 2,))
    assert printed(twice_backward(lambda x: double(x).sin().sum()), X) == ["forward"]


def test_reruns_and_pieces_under_a_tight_budget_do_not_repeat_prints(printed, backend):
    def deep(weights, h):
        for depth, w in enumerate(weights):
            h = h + F.gelu(h @ w)
            debug.print("{} {:.2f}", depth, h.abs().max())
        return h.square().mean()

    args = [torch.randn(32, 32) / 32 for _ in range(12)], torch.randn(1024, 32)
    budget = ft.explain(ft.grad(deep), *args).peak_bytes // 2
    limited = ft.jit(ft.grad(ft.remat(deep, budget=budget)))
    assert printed(limited, *args) == printed(deep, *args)
    torch.testing.assert_close(limited(*args), ft.grad(deep)(*args))


def test_snapshots_of_a_scan_do_not_repeat_prints(printed):
    def loss(w, h):
        def step(h, i):
            debug.print("{}", i)
            return (h * w).tanh(), None

        return ft.scan(step, h, torch.arange(100))[0].sum()

    limited, args = ft.grad(ft.remat(loss, budget="1MiB")), (torch.ones(8192), torch.ones(8192))
    assert "revolve" in {call.primitive for call in ft.explain(limited, *args).torch_calls}
    assert printed(limited, *args) == list(map(str, range(100)))


def test_a_failed_guard_repeats_no_print(printed):
    @ft.jit
    def f(x):
        debug.print("before")
        count = ft.while_loop(lambda n: debug.print("test {}", n) or n < x[0], lambda n: n + 1, 0)
        return x * int(count)

    assert printed(f, X) == ["before", "test 0", "test 1"]
    assert printed(f, X + 1) == ["before", "test 0", "test 1", "test 2"]
    assert torch.equal(f(X + 1), (X + 1) * 2)


@dataclasses.dataclass
class Point:
    x: torch.Tensor
    label: str


@pytest.mark.parametrize(
    "text",
    [
        "{} | {} | {}",
        "{0!r} {0.shape} {0[1]:.2f} {{braces}} {1:>8.3e} {2:03d}",
        "{tree} {tree[b][1]} {word!r:>10}",
        "{1:{2}.{2}f}",
    ],
)
def test_formatting_is_that_of_str_format(text, printed):
    def values(x, rate, count):
        return (x, rate, count), {
            "tree": {"b": [x * 2, "{}"], "a": Point(x[0], "p"), "r": rate},
            "word": "{x}",
        }

    def f(*inputs):
        args, kwargs = values(*inputs)
        debug.print(text, *args, **kwargs)

    for rate in 0.1, 0.25:
        args, kwargs = values(X, rate, 7)
        assert printed(ft.jit(f), X, rate, 7) == printed(f, X, rate, 7) == [text.format(*args, **kwargs)]


def test_a_print_sees_writes_before_it_and_none_after(printed):
    def f(x):
        view = x[:2]
        x.add_(1)
        debug.print("{}", view)
        x.zero_()

    assert printed(ft.jit(f), torch.nn.Parameter(X.clone(), requires_grad=False)) == ["tensor([2., 3.])"]


def test_printing_a_step_count_makes_no_new_program(printed):
    gradient = ft.grad(lambda x, step: debug.print("{}", step) or x.sum())
    gradient(X, 0)
    before = executables.compiled.cache_info().misses
    assert printed(gradient, X, 1) == ["1"]
    assert executables.compiled.cache_info().misses == before


def test_looking_at_a_function_prints_nothing(printed):
    assert printed(ft.explain, plain, X) == printed(ft.eval_shape, plain, X) == []
    assert "print[template='first {0:.0f}']" in str(ft.make_ir(plain)(X))


def test_bad_formats_name_the_line():
    with pytest.raises(TypeError, match="format string first"):
        ft.jit(lambda x: debug.print(x))(X)
    with pytest.raises(TypeError, match=r"test_print.py:\d+ in <lambda>"):
        ft.jit(lambda x: debug.print("{:.2f}", x))(X)
