"""Python state in the body of a loop, or in a branch, gives the Python loop's answer or an error."""

import functools
import itertools
import logging
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import functrace as ft
from tests.support import loops
from tests.support.eager import assert_same

XS = torch.arange(1.0, 4.0)
ZERO = torch.zeros(())
CONSTRUCTS = {
    "scan": lambda step: ft.scan(lambda c, x: (c + step(x), None), ZERO, XS)[0],
    "fori_loop": lambda step: ft.fori_loop(1, 4, lambda i, c: c + step(i.float()), ZERO),
    "while_loop": lambda step: ft.while_loop(
        lambda c: c[0] < 4, lambda c: (c[0] + 1, c[1] + step(c[0])), (XS[0], ZERO)
    )[1],
    "cond": lambda step: ft.cond(XS[0] < 0, step, lambda x: x, XS[1]),
}
every_construct = pytest.mark.parametrize("construct", CONSTRUCTS)
with_and_without_jit = pytest.mark.parametrize("transform", [ft.jit, lambda f: f], ids=["jit", "plain"])


def assigning(initial, update):
    def build():
        box = types.SimpleNamespace(level=initial)

        def step(x):
            box.level = update(box.level, x)
            return x * box.level

        return step

    return build


def late_threshold():
    state = {"i": 0}

    def step(x):
        state["i"] += 1
        return x * (state["i"] > 2)

    return step


def first_step_flag():
    seen = {}

    def step(x):
        factor = 1 if "first" in seen else 2
        seen["first"] = True
        return x * factor

    return step


def drawing(draw):
    return lambda: lambda x: x * draw()


STATEFUL = {
    "level": assigning(ZERO, lambda level, x: 0.5 * level + x),
    "decay": assigning(torch.ones(()), lambda level, x: 0.5 * level),
    "number": assigning(1.0, lambda level, x: 0.5 * level),
    "none": assigning(None, lambda level, x: x if level is None else level + x),
    "threshold": late_threshold,
    "flag": first_step_flag,
    "numpy": drawing(np.random.rand),
    "random": drawing(lambda: random.uniform(0, 1)),
    "iterator": drawing(functools.partial(next, itertools.count())),
}


@with_and_without_jit
@every_construct
@pytest.mark.parametrize("name", STATEFUL)
def test_state_that_would_be_lost_is_refused(name, construct, transform):
    step = STATEFUL[name]()
    with pytest.raises(ft.errors.UnsupportedError, match="traced once"):
        transform(lambda: CONSTRUCTS[construct](step))()


def test_a_branch_that_may_not_be_taken_assigns_nothing_in_silence():
    box = types.SimpleNamespace(was_taken=False)

    def step(x):
        box.was_taken = True
        return x

    with pytest.raises(ft.errors.UnsupportedError, match="the attribute `was_taken`"):
        CONSTRUCTS["cond"](step)


def cached_table():
    table = functools.cache(lambda: torch.arange(3.0))
    return lambda x: (x * table()).sum()


def lazy_property():
    prior = torch.distributions.Categorical(probs=torch.tensor([0.2, 0.3, 0.5]))
    return lambda x: (x * prior.logits).sum()


def counted():
    log, box = [], types.SimpleNamespace(calls=0)

    def step(x):
        box.calls += 1
        log.append("step")
        return x * 2

    return step


@with_and_without_jit
@every_construct
@pytest.mark.parametrize("build", [cached_table, lazy_property, counted])
def test_caches_and_counters_are_no_state(build, construct, transform):
    step = build()
    result = transform(lambda: CONSTRUCTS[construct](step))()
    assert_same(result, XS[1] if construct == "cond" else sum(map(step, XS)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@every_construct
def test_a_weight_that_a_hook_computes(construct):
    layer = nn.utils.weight_norm(nn.Linear(1, 1))
    step = lambda x: layer(x[None])[0]
    assert_same(CONSTRUCTS[construct](step), XS[1] if construct == "cond" else sum(map(step, XS)))


def first_in_attribute():
    box = types.SimpleNamespace(first=None)

    def first(x):
        if box.first is None:
            box.first = x.mean()
        return box.first

    return first


def first_in_dict():
    seen = {"other": 1}

    def first(x):
        if "first" not in seen:
            seen["first"] = x.mean()
        return seen["first"]

    return first


def first_in_list():
    seen = []

    def first(x):
        if not seen:
            seen.append(x.mean())
        return seen[0]

    return first


GUARDED = {
    "if_true": (ft.cond, loops.cond, lambda cond, n, x, step: cond(n > 0, step, torch.neg, x)),
    "if_false": (ft.cond, loops.cond, lambda cond, n, x, step: cond(n == 0, torch.neg, step, x)),
    "while_loop": (
        ft.while_loop,
        loops.while_loop,
        lambda loop, n, x, step: loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, c[1] + step(x)), (n, x))[1],
    ),
}


@with_and_without_jit
@pytest.mark.parametrize("construct", GUARDED)
@pytest.mark.parametrize("build", [first_in_attribute, first_in_dict, first_in_list])
def test_a_body_that_does_not_run_fills_no_cache(build, construct, transform):
    ours, pythons, call = GUARDED[construct]

    def results(control, transform):
        first = build()
        f = transform(lambda n, x: call(control, n, x, lambda x: x - first(x)))
        return [f(torch.tensor(n), XS * scale) for scale, n in enumerate([0, 0, 1, 2, 0, 1])]

    assert_same(results(ours, transform), results(pythons, lambda f: f))


def test_a_branch_that_some_examples_take_caches_no_tensor():
    first = first_in_attribute()
    with pytest.raises(ft.errors.UnsupportedError, match="the attribute `first`"):
        ft.vmap(lambda x: ft.cond(x > 1, lambda: x - first(XS), lambda: x))(XS)
    assert first(ZERO) == 0


def test_a_branch_that_some_examples_take_may_log():
    logger = logging.Logger("quiet", logging.ERROR)

    def step(x):
        logger.debug("a step")
        return -x

    assert_same(ft.vmap(lambda x: ft.cond(x > 1, step, torch.clone, x))(XS), torch.where(XS > 1, -XS, XS))
