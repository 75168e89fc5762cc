"""Programs that call the user's backward code in Python, and the gradients for which that gives None."""

from __future__ import annotations

from collections.abc import Sequence

from functrace import primitives as p
from functrace.errors import UnsupportedError
from functrace.ir import Atom, Builder, Effect, Equation, Program, building
from functrace.ir.origin import located


class Callback:
    """An opaque operator that calls a hook, or a Function's `backward`."""

    # If so, the second half of its results are flags, which tell those of the first half that were not None.
    gives_none: bool = False


def _calls_back(equation: Equation) -> bool:
    if isinstance(equation.params.get("op"), Callback):
        return True
    nested = (e for program in equation.subprograms for e in program.equations)
    return Effect.IO in equation.effects and any(map(_calls_back, nested))


def require_no_callbacks(again: Program) -> None:
    """What those in a loop, a branch or a batch gave is not recorded, so a restart would call them again."""
    for equation in filter(_calls_back, again.equations) if Effect.IO in again.effects else ():
        message = (
            "torch.autograd would have to run this again to differentiate a derivative, "
            f"and so repeat the gradient hooks or backward functions inside {equation.primitive.name}."
        )
        advice = "Take the outer derivative with functrace.grad or functrace.vjp too."
        raise UnsupportedError(located(message, equation.origin.location, advice))


def with_presence(pullback: Program, cotangents: Sequence[Atom]) -> tuple[Program, tuple[int, ...]]:
    """The outputs that the `cotangents` reach only through callbacks, and `pullback` with a flag after it for each.

    The flag is false if all of those callbacks gave None. The output is then zeros, where eager has None.
    """
    if Effect.IO not in pullback.effects:
        return pullback, ()
    certain = set(cotangents)
    flags: dict[Atom, Atom] = {}
    with building(Builder()) as builder:
        for equation in pullback.equations:
            op, outputs = equation.params.get("op"), equation.outputs
            operands = equation.operands[:1] if equation.primitive is p.reroute_p else equation.operands
            if isinstance(op, Callback) and op.gives_none:
                flags.update(zip(outputs, outputs[len(outputs) // 2 :], strict=False))
            elif not certain.isdisjoint(operands):
                certain.update(outputs)
            elif found := list(dict.fromkeys(flags[x] for x in operands if x in flags)):
                either = found.pop()
                for flag in found:
                    either = p.bitwise_or(either, flag)
                flags.update(dict.fromkeys(outputs, either))
    optional = tuple(position for position, x in enumerate(pullback.outputs) if x in flags)
    results = [*pullback.outputs, *(flags[pullback.outputs[position]] for position in optional)]
    return pullback.replace(equations=[*pullback.equations, *builder.equations]).pruned(results), optional
