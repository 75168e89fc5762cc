"""A call that skips the dispatcher traces to what the dispatcher would have given."""

import itertools

import torch

import functrace as ft
from functrace.tracing.modes import direct, functions

BASE = torch.ones(3, 3)
TENSORS = [BASE.t().requires_grad_(), BASE[0].half(), BASE[:, ::2].bool(), BASE[0, 0].to(torch.uint8)]
OTHERS = [*TENSORS, 2, -1, 0.5, 2**62]


def outcome(function, args):
    layouts = []

    def call(*args):
        result = function(*args)
        layouts.append(result is NotImplemented or (result.stride(), result.requires_grad))
        return result

    try:
        return str(ft.make_ir(call)(*args)), layouts
    except (RuntimeError, TypeError) as error:
        return type(error), str(error)


def test_every_direct_call(monkeypatch):
    for function, (_, count) in direct.DIRECT.items():
        for args in itertools.product(TENSORS, *[OTHERS] * (count - 1)):
            outcomes = []
            for table in (direct.DIRECT, {}):
                monkeypatch.setattr(functions, "DIRECT", table)
                outcomes.append(outcome(function, args))
            assert outcomes[0] == outcomes[1], (function, args)
