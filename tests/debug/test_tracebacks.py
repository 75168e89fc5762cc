import traceback

import pytest
import torch

import functrace as ft

X = torch.ones(3)
LAYER = torch.nn.Linear(4, 4)


def mismatched(x):
    return LAYER(x).sum()


def frames(f, *args, error=RuntimeError):
    with pytest.raises(error) as caught:
        f(*args)
    return [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)][1:], caught.value


@pytest.mark.parametrize(
    "transform",
    [
        ft.jit,
        ft.grad,
        ft.vmap,
        ft.remat,
        ft.hessian,
        ft.make_ir,
        lambda f: ft.jit(ft.vmap(ft.value_and_grad(ft.remat(f)))),
    ],
)
def test_only_the_users_frames_are_left(transform):
    names, error = frames(transform(mismatched), torch.ones(2, 3))
    assert names == ["mismatched"]
    assert len(error.__notes__) == 1 and "FUNCTRACE_FULL_TRACEBACKS=1" in error.__notes__[0]


@pytest.mark.parametrize(
    "call",
    [
        lambda: ft.vjp(mismatched, X),
        lambda: ft.jvp(mismatched, (X,), (X,)),
        lambda: ft.linearize(mismatched, X),
        lambda: ft.linear_transpose(mismatched, X),
        lambda: ft.explain(mismatched, X),
        lambda: ft.eval_shape(mismatched, X),
        lambda: ft.cond(X[0] > 0, mismatched, mismatched, X),
        lambda: ft.while_loop(mismatched, mismatched, X),
        lambda: ft.fori_loop(0, 2, lambda _, x: mismatched(x), X),
        lambda: ft.scan(lambda x, _: mismatched(x), X, length=2),
        lambda: ft.custom_vjp(mismatched)(X),
    ],
)
def test_so_too_for_calls_that_return_no_function(call):
    assert [name for name in frames(call)[0] if name != "<lambda>"] == ["mismatched"]


def test_a_jitted_module_leaves_the_frames_of_its_own_code():
    class Model(torch.nn.Module):
        def forward(self, x):
            return mismatched(x)

    assert frames(ft.jit(Model()), X)[0][-2:] == ["forward", "mismatched"]


def test_an_error_while_running_ends_at_the_call_and_quotes_the_line(backend):
    gather = ft.jit(lambda x, i: x[i])
    for _ in range(2):
        gather(X, torch.tensor([1]))
        names, error = frames(gather, X, torch.tensor([7]), error=IndexError)
        assert names == [] and "lambda x, i: x[i]" in str(error)
    assert frames(ft.vjp(torch.sin, X)[1], torch.ones(4), error=ft.errors.StructureError)[0] == []


def test_the_users_own_error_is_the_one_raised():
    def f(x):
        raise mine from cause

    mine, cause = ValueError("mine"), KeyError("why")
    names, error = frames(ft.jit(ft.grad(f)), X, error=ValueError)
    assert names == ["f"] and error is mine and error.__cause__ is cause and str(error) == "mine"


def test_the_switch_shows_every_frame(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_FULL_TRACEBACKS", "1")
    names, error = frames(ft.jit(mismatched), X)
    assert {"stage", "mismatched", "forward"} <= set(names) and not hasattr(error, "__notes__")
