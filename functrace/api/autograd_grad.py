"""`torch.autograd.grad` inside a traced function: a VJP of the equations traced so far."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace.errors import DifferentiationError, StructureError, UnsupportedError
from functrace.ir import Atom, Effect, Equation, Literal, Program, Var, current_builder, full_like, replay
from functrace.ir.origin import located
from functrace.ir.program import dependents
from functrace.ir.types import FLOAT, INEXACT
from functrace.primitives.rules import Tangent
from functrace.tracing.functions import intercepts
from functrace.tracing.trace import Trace, current_trace
from functrace.tracing.tracer import Tracer
from functrace.transforms.linearize import linearize
from functrace.transforms.nested import build_body
from functrace.transforms.reverse import emit_primal, emit_pullback

_USE_OURS = "Use functrace.grad or functrace.vjp there."


def _between(
    equations: Sequence[Equation], inputs: Sequence[Atom], outputs: Sequence[Atom]
) -> list[Equation]:
    """The equations on a path from `inputs` to `outputs`. A draw has no derivative, so it is on none."""
    candidates = [equation for equation in equations if equation.primitive is not p.draw_p]
    reached, needed, found = dependents(candidates, inputs), set(outputs), []
    for equation in reversed(candidates):
        if not needed.isdisjoint(equation.outputs) and not reached.isdisjoint(equation.operands):
            if equation.effects - {Effect.CHECK}:
                message = (
                    f"torch.autograd.grad would have to repeat the effects of {equation.primitive.name}."
                )
                raise UnsupportedError(located(message, advice=_USE_OURS))
            found.append(equation)
            needed.update(equation.operands)
    return found[::-1]


def _emit_gradients(
    inputs: Sequence[Atom], outputs: Sequence[Atom], cotangents: Sequence[Atom]
) -> list[Tangent]:
    """The forward equations are emitted again for their residuals, and the compiler merges the copies."""
    path = _between(current_builder().equations, inputs, outputs)
    made = {var for equation in path for var in equation.outputs}
    read = [*inputs, *outputs, *(var for equation in path for var in equation.operands)]
    free = [var for var in dict.fromkeys(read) if isinstance(var, Var) and var not in made]
    # An input computed from another one passes its gradient on, so it gets its own through an added zero.
    inner = [var for var in dict.fromkeys(inputs) if var in made]

    def body(given: list[Atom], nudges: list[Atom]) -> list[Atom]:
        values: dict[Atom, Atom] = dict(zip(free, given, strict=True))
        nudge_of = dict(zip(inner, nudges, strict=True))
        for equation in path:
            current_builder().origin = equation.origin
            results = replay(equation, [values.get(x, x) for x in equation.operands])
            for var, result in zip(equation.outputs, results, strict=True):
                values[var] = result + nudge_of[var] if var in nudge_of else result
        return [values.get(output, output) for output in outputs]

    program: Program = build_body([[x.type for x in free], [x.type for x in inner]], body)
    chosen: list[Atom] = [var for var in (*free, *inner) if var in inputs]
    linearized = linearize(program, [var in inputs for var in (*free, *inner)])
    _, residuals = emit_primal(linearized, [*free, *(Literal(-0.0, x.type) for x in inner)])
    gradients = dict(zip(chosen, emit_pullback(linearized, residuals, cotangents), strict=True))
    return [gradients[var] for var in inputs]


def _require_local(trace: Trace, inputs: Sequence[torch.Tensor]) -> None:
    """Paths that run through an enclosing trace are not among this one's equations."""
    outer = trace.parent
    while outer is not None:
        roots = [x._alias.value for x in inputs if isinstance(x, Tracer) and x._alias.storage.trace is outer]
        reached = dependents(outer.builder.equations, roots).difference(roots)
        if any(isinstance(x, Tracer) and x._alias.value in reached for x in trace.sources.values()):
            message = "torch.autograd.grad cannot follow a path that starts outside this transform or body."
            raise UnsupportedError(located(message, advice=_USE_OURS))
        outer = outer.parent


def _cotangent(trace: Trace, position: int, output: Atom, given: torch.Tensor | None) -> Atom:
    if given is None:
        if output.type.numel != 1 or output.dtype not in FLOAT:
            raise DifferentiationError(
                located("grad can be implicitly created only for real scalar outputs.")
            )
        return full_like(output, 1)
    cotangent = trace.read(given)
    if cotangent.shape != output.shape or cotangent.dtype.is_complex != output.dtype.is_complex:
        message = f"grad_outputs[{position}] is {cotangent.type}, but outputs[{position}] is {output.type}."
        raise StructureError(located(message))
    return p.to_device(p.convert(cotangent, output.dtype), output.device)


@intercepts(torch.autograd.grad)
def _grad(
    _: Any,
    outputs: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    grad_outputs: Any = None,
    create_graph: bool = False,
    allow_unused: bool = False,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
    **__: Any,
) -> tuple[torch.Tensor | None, ...]:
    if is_grads_batched:
        raise UnsupportedError(
            located("functrace cannot trace is_grads_batched=True.", advice="Use functrace.jacrev.")
        )
    trace = current_trace()
    trace.mark()
    trace.has_derivatives = True
    ys, xs = [trace.read(y) for y in outputs], [trace.read(x) for x in inputs]
    if not all(x.requires_grad for x in inputs) or not all(y.dtype in INEXACT for y in ys):
        raise DifferentiationError(located("One of the differentiated Tensors does not require grad."))
    if any(isinstance(x, Literal) for x in xs):
        advice = "Call .requires_grad_() on it instead of passing requires_grad=True."
        raise UnsupportedError(
            located("torch.autograd.grad cannot tell this constant from others.", advice=advice)
        )
    _require_local(trace, inputs)
    given = [grad_outputs] if isinstance(grad_outputs, torch.Tensor) else grad_outputs or [None] * len(ys)
    if len(given) != len(ys):
        raise StructureError(located(f"There are {len(given)} grad_outputs for {len(ys)} outputs."))
    cotangents = [
        _cotangent(trace, position, *pair) for position, pair in enumerate(zip(ys, given, strict=True))
    ]
    gradients = _emit_gradients(xs, ys, cotangents)
    if not allow_unused and not all(gradients):
        message = "One of the differentiated Tensors appears to not have been used in the graph."
        raise DifferentiationError(located(message, advice="Set allow_unused=True if that is intended."))

    def wrap(gradient: Tangent, x: Atom) -> torch.Tensor | None:
        if gradient is None:
            return trace.wrap(full_like(x, 0)) if materialize_grads else None
        return trace.wrap(gradient if create_graph else p.stop_gradient(gradient), None, create_graph)

    with torch.enable_grad():
        return tuple(map(wrap, gradients, xs))
