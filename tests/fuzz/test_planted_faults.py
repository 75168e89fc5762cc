"""The fuzzer's comparisons must notice a small fault, and forgive rounding."""

import pytest
import torch

import functrace as ft
from functrace import primitives as p
from fuzz.batches import check_trials
from fuzz.rounding import Mismatch, Spread, compare
from fuzz.trials import Trial

x = torch.tensor([[1.0, 3.0, 3.0, -0.0], [0.5, -2.0, 7.0, 7.0]])


def outcome(property, expression):
    trial = Trial(property, f"def f(a):\n    return [{expression}]", [x], (0,), 1)
    ft.clear_caches()
    return check_trials([trial], "torch")[0]


@pytest.mark.parametrize(
    ("property", "expression", "primitive", "rule", "wrong"),
    [
        ("values", "a.exp()", p.exp, "run", lambda x: x.exp() * (1 + 4e-6)),
        ("values", "a * a", p.mul, "run", lambda x, y: (x * y).nextafter(x)),
        ("values", "a.floor()", p.floor, "run", lambda x: x.floor() + 0.0),
        ("gradient", "a.sin()", p.sin, "jvp", lambda dx, x, y: dx[0] * p.cos(x[0]) * (1 + 3e-5)),
        ("backward", "a.sin()", p.sin, "jvp", lambda dx, x, y: dx[0] * p.cos(x[0]) * float("nan")),
        (
            "remat",
            "a.amax(1)",
            p.max_p,
            "jvp",
            lambda dx, x, y, axes: p.pick(dx[0], p.argmax(x[0], axis=1), axis=1),
        ),
        ("adjoint", "-a", p.neg, "transpose", lambda ct, _: [ct * -1.0001]),
        ("vmap", "a.flip(0)", p.flip_p, "batch", lambda _, x, __, axes: p.flip(x[0], axes)),
    ],
)
def test_a_planted_fault_is_found(property, expression, primitive, rule, wrong, monkeypatch):
    assert not isinstance(outcome(property, expression), Exception)
    monkeypatch.setattr(primitive, rule, wrong)
    try:
        assert isinstance(outcome(property, expression), Mismatch)
    finally:
        ft.clear_caches()


def test_rounding_is_forgiven_where_it_is_magnified():
    def f(x):
        return [x.log().exp().floor(), ((x / 7).sum() - x.sum() / 7) * 1e6]

    whole = torch.arange(1.0, 200.0)
    precise = [y.float() for y in f(whole.double())]
    assert compare(precise, f(whole), Spread(lambda: f(whole), f(whole))).verdict == "within rounding"
    with pytest.raises(Mismatch):
        compare([precise[0] + 9, precise[1]], f(whole), Spread(lambda: f(whole), f(whole)))
