"""Recording beside profilers and debuggers, and the switch that checks the guards."""

import cProfile
import pstats
import sys
import types

import pytest
import torch

import functrace as ft
from functrace.jitting.guards import StateGuards
from tests.support.eager import assert_same
from tests.support.traces import counting_traces

X = torch.arange(1.0, 4.0)


def check_a_setting(expected_traces):
    boxes = [types.SimpleNamespace(rate=2)]

    def scaled(x, names=("rate",)):
        for box in boxes:
            for name in names:
                return x * getattr(box, name)

    f, traces = counting_traces(scaled)
    for rate in (2, 2, 3, 3):
        boxes[0].rate = rate
        assert_same(f(X), X * rate)
    assert len(traces) in expected_traces


@pytest.mark.counts_traces
def test_under_a_profiler():
    with cProfile.Profile() as profile:
        check_a_setting({2})
    calls = {name: counts[0] for (_, _, name), counts in pstats.Stats(profile).stats.items()}
    assert calls["scaled"] == 2 and calls["assert_same"] >= 4


@pytest.mark.counts_traces
@pytest.mark.parametrize("hooks", [["trace"], ["profile"], ["trace", "profile"]], ids=str)
def test_under_other_hooks(hooks):
    heard, before = [], (sys.gettrace(), sys.getprofile())

    def hook(frame, event, _):
        heard.extend([None] * (event == "call" and frame.f_code.co_name == "scaled"))

    try:
        for name in hooks:
            getattr(sys, f"set{name}")(hook)
        check_a_setting({2, 4} if len(hooks) > 1 else {2})
        assert all(getattr(sys, f"get{name}")() is hook for name in hooks)
    finally:
        sys.settrace(before[0]), sys.setprofile(before[1])
    assert len(heard) >= 2 * len(hooks)


def test_the_switch_names_state_that_the_guards_missed(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_CHECK_GUARDS", "1")
    monkeypatch.setattr(StateGuards, "hold", lambda self: True)
    box = types.SimpleNamespace(rate=2)
    f, traces = counting_traces(lambda x: x * box.rate)
    assert_same([f(X), f(X)], [X * 2] * 2)
    assert len(traces) == 2
    box.rate = 3
    with pytest.raises(ft.errors.FunctraceError, match=r"missed a change to .*the attribute `rate`"):
        f(X)


def test_the_switch_finds_a_file_that_has_changed(monkeypatch, tmp_path):
    monkeypatch.setenv("FUNCTRACE_CHECK_GUARDS", "1")
    name = str(tmp_path / "power")

    @ft.jit
    def f(x):
        with open(name, "rb") as file:
            return x.sin() if file.read() else x.cos()

    (tmp_path / "power").write_text("")
    f(X)
    (tmp_path / "power").write_text("1")
    with pytest.raises(ft.errors.FunctraceError, match=r"(?s)outside Python.*cos.*sin"):
        f(X)


@pytest.mark.parametrize(
    ("option", "given"),
    [("static_argnames", "z"), ("static_argnums", 2), ("static_argnums", -3), ("donate_argnums", 2)],
)
def test_an_option_that_names_no_parameter_warns(option, given, recwarn):
    ft.jit(lambda *args, **kwargs: None, **{option: given})
    assert not recwarn
    with pytest.warns(UserWarning, match=f"{option} has {given!r}, which is no parameter") as caught:
        ft.jit(lambda x, y, *, w=1: x, **{option: given})
    assert caught[0].filename == __file__
