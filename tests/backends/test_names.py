"""Names from the user's code never become generated code."""

import pytest
import torch

import functrace as ft
from functrace.backends import driver
from tests.support.eager import assert_same

ODD = "zq*/ \"'\\\n#error {0} {x} %s %n ); é"
X = torch.linspace(0, 1, 6).view(2, 3)


def oddly_named(f):
    f.__name__ = f.__qualname__ = ODD
    f.__code__ = f.__code__.replace(co_name=ODD, co_filename=ODD)
    return f


@oddly_named
def step(carry, row):
    return carry + row.sin(), None


@oddly_named
def loss(params, index):
    hidden = ft.checkpoint_name(params[ODD].exp(), ODD)
    return ft.scan(step, hidden[0], hidden)[0][index].sum()


def test_they_are_in_no_source_and_errors_quote_them_as_text(backend, monkeypatch):
    sources = []
    monkeypatch.setattr(
        driver, "compile", lambda text, *rest: sources.append(text) or compile(text, *rest), raising=False
    )
    f, arguments = ft.grad(ft.remat(loss)), ({ODD: X}, torch.tensor([0, 2]))
    x = X.clone().requires_grad_()
    (x.exp()[0] + x.exp().sin().sum(0))[[0, 2]].sum().backward()
    assert_same(ft.jit(f)(*arguments), {ODD: x.grad})
    for target in ("cpu", "cuda"):
        sources += [kernel.source for kernel in ft.explain(f, *arguments, backend=target).kernels]
    assert len(sources) > 3 and not any("zq" in source for source in sources)
    with pytest.raises(IndexError) as caught:
        ft.jit(f)({ODD: X}, torch.tensor([0, 7]))
    assert f" in {ODD}" in str(caught.value)
