"""Primitives of a user's, and programs that are called, interpreted, or saved and loaded."""

import torch

import functrace as ft
from tests.support.interpreter import interpreted, reloaded
from tests.support.primitives import DEFINED, PLAIN


def own_primitives(t, x):
    softplus, running_sum, polar = (DEFINED if t is ft else PLAIN).values()

    def step(h, _):
        return torch.mul(*polar(softplus(h, sharpness=2.0), running_sum(h * x))), None

    return t.scan(step, x.sin(), length=2)[0]


def saved_and_loaded(f):
    """Traced for a type, since the argument may have no values."""

    def call(x):
        program = ft.make_ir(f)(ft.TensorType(tuple(x.shape), x.dtype))
        try:
            program = reloaded(program, definitions=DEFINED.values())
        except ft.errors.UnsupportedError as error:  # it is then only called
            assert "calls back into Python" in str(error)
        return program(x)

    return call


FUNCTIONS = [own_primitives]
TRANSFORMS = {
    "saved": (saved_and_loaded, lambda f: f),
    "interpreted": (interpreted, lambda f: f),
}
