"""`torch.autograd.grad` inside a traced function: a VJP of the equations traced so far."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.errors import DifferentiationError, StructureError, UnsupportedError
from functrace.ir import (
    Atom,
    Effect,
    Equation,
    Literal,
    Program,
    Var,
    building,
    current_builder,
    full_like,
    replay,
)
from functrace.ir.origin import located
from functrace.ir.program import dependents
from functrace.ir.types import FLOAT, INEXACT
from functrace.primitives.rules import Tangent
from functrace.staging.autograd.hooks import bound_hooks
from functrace.tracing.trace import Trace, current_trace
from functrace.tracing.tracer import Tracer
from functrace.transforms.bodies import build_body, types_of
from functrace.transforms.linearize import linearize
from functrace.transforms.restart import is_recorded
from functrace.transforms.reverse import emit_primal, emit_pullback

_USE_OURS = "Use functrace.grad or functrace.vjp there."


def _between(
    equations: Sequence[Equation], inputs: Sequence[Atom], outputs: Sequence[Atom]
) -> list[Equation]:
    """The equations on a path from `inputs` to `outputs`. A draw, a `collective` or a callback is on none."""
    candidates = [
        p.without_nested_prints(e) for e in equations if e.primitive.differentiable and not is_recorded(e)
    ]
    reached, needed, found = dependents(candidates, inputs), set(outputs), []
    for equation in reversed(candidates):
        if not needed.isdisjoint(equation.outputs) and not reached.isdisjoint(equation.operands):
            if equation.effects - {Effect.CHECK}:
                message = (
                    f"torch.autograd.grad would have to repeat the effects of {equation.primitive.name}."
                )
                raise UnsupportedError(located(message, advice=_USE_OURS))
            found.append(equation)
            # A region computes even its detached values again. Elsewhere they may hold all the earlier steps.
            needed.update(equation.operands if equation.origin.regions else equation.differentiable_operands)
    return found[::-1]


def _read_here(owner: Trace, values: Sequence[Atom]) -> Sequence[Atom]:
    if owner is current_trace():
        return values
    with building(owner.builder), torch.enable_grad():
        tensors = list(map(owner.wrap, values))
    return list(map(current_trace().read, tensors))


def _owner(trace: Trace, outputs: Sequence[torch.Tensor]) -> Trace:
    """The trace that has the graph. A backward function may use one that its forward function has built."""
    owners = {y._alias.storage.trace if isinstance(y, Tracer) else None for y in outputs}
    return trace.parent if trace.is_backward and trace.parent and owners == {trace.parent} else trace


def _has_outside_hooks(trace: Trace, value: Atom) -> bool:
    """Eager would call the hooks that an input has from outside, on the gradient that it returns."""
    if value not in trace.sources or value in trace.leaves:
        return False
    source, parent, has_hooks = trace.sources[value], trace.parent, torch_internals.has_gradient_hooks
    if parent is None:
        trace.reader.require("the gradient hooks of its inputs", lambda x: not has_hooks(x), [value])
        return has_hooks(source)
    outer = parent.alias(source).value
    registered = parent.hooks.registered.get(outer)
    return bool(registered and registered.functions) or _has_outside_hooks(parent, outer)


def emit_gradients(
    trace: Trace, inputs: Sequence[Atom], outputs: Sequence[Atom], cotangents: Sequence[Tangent]
) -> list[Tangent]:
    """The forward equations are emitted again, for the residuals that they have not already given.

    They and their values are those of `trace`, which is the current one or its parent.
    """
    path = _between(trace.builder.equations, inputs, outputs)
    made = {var for equation in path for var in equation.outputs}
    read = [*inputs, *outputs, *(var for equation in path for var in equation.operands)]
    free = [var for var in dict.fromkeys(read) if isinstance(var, Var) and var not in made]
    originals = [var for equation in path for var in equation.outputs]
    # An input computed from another one passes its gradient on, so it gets its own through an added zero.
    inner = [var for var in dict.fromkeys(inputs) if var in made]

    with building(trace.builder):
        hooks = bound_hooks(trace, [*inputs, *made])
    kept = list(dict.fromkeys(x for bound in hooks.values() for x in bound.residuals))

    def body(given: list[Atom], nudges: list[Atom], residuals: list[Atom]) -> list[Atom]:
        residual_of = dict(zip(kept, residuals, strict=True))

        def hooked(var: Atom, value: Atom) -> Atom:
            if var not in hooks:
                return value
            return hooks[var].emit(value, [residual_of[x] for x in hooks[var].residuals], stays=False)

        values: dict[Atom, Atom] = {var: hooked(var, x) for var, x in zip(free, given, strict=True)}
        nudge_of = dict(zip(inner, nudges, strict=True))
        copies: list[Atom] = []
        for equation in path:
            # A second derivative must pass the hooks, which a recomputed copy would not have.
            is_hooked = not hooks.keys().isdisjoint(equation.outputs)
            current_builder().origin = equation.origin._replace(regions=()) if is_hooked else equation.origin
            results = replay(equation, [values.get(x, x) for x in equation.operands])
            copies += results
            for var, result in zip(equation.outputs, results, strict=True):
                value = hooked(var, result)  # eager returns an inner input's gradient before its hooks run
                values[var] = value + nudge_of[var] if var in nudge_of else value
        return [values.get(output, output) for output in outputs] + copies

    program: Program = build_body([types_of(free), types_of(inner), types_of(kept)], body)
    wanted = set(inputs)
    chosen: list[Atom] = [var for var in (*free, *inner) if var in wanted]
    linearized = linearize(program, [var in wanted for var in (*free, *inner)] + [False] * len(kept))
    # The gradients must depend on the user's own tensors, in which they may be differentiated in turn.
    known = dict(zip(linearized.primal.outputs[len(outputs) :], _read_here(trace, originals), strict=False))
    nudges = [Literal(-0.0, x.type) for x in inner]
    _, residuals = emit_primal(
        linearized, [*_read_here(trace, free), *nudges, *_read_here(trace, kept)], known
    )
    cotangents = [*cotangents, *[None] * len(originals)]
    gradients = dict(zip(chosen, emit_pullback(linearized, residuals, cotangents), strict=True))
    linked = _surely_linked(path, outputs)
    return [full_like(x, 0) if gradients[x] is None and x in linked else gradients[x] for x in inputs]


def _surely_linked(path: Sequence[Equation], outputs: Sequence[Atom]) -> set[Atom]:
    """The values for which eager has a gradient, if only zeros, as behind `round`. A custom rule may give None."""
    linked = set(outputs)
    for equation in reversed(path):
        if not equation.primitive.nests and any(y in linked and y.dtype in INEXACT for y in equation.outputs):
            linked.update(equation.differentiable_operands)
    return linked


def _ancestors(tensors: Sequence[torch.Tensor]) -> set[Any]:
    """The autograd nodes, and the ids of the leaves, that the real `tensors` were computed from."""
    pending, found = [edge for x in tensors if x.grad_fn for edge in x.grad_fn.next_functions], set()
    while pending:
        node = pending.pop()[0]
        if node is not None and node not in found:
            found.update([node, id(getattr(node, "variable", None))])
            pending += node.next_functions
    return found


def _reach_others(
    roots: Sequence[torch.Tensor], shared: Sequence[bool], used: Sequence[torch.Tensor]
) -> bool:
    """Whether one of `used` is a root, other than the root's own place there if it is `shared`, or comes from one."""
    ancestors, counts = _ancestors(used), Counter(map(id, used))
    pairs = zip(roots, shared, strict=True)
    return any(counts[id(x)] > own or (x.grad_fn or id(x)) in ancestors for x, own in pairs)


def _has_outside_path(trace: Trace, inputs: Sequence[Atom], outputs: Sequence[Atom]) -> bool:
    """Whether `inputs` also reach `outputs` through another tensor that was handed to this trace."""
    sources: dict[Atom, Any] = {var: storage.source for var, storage in trace.externals.items()}
    read = feeding(trace, outputs, ())
    used = {var: x for var, x in sources.items() if var in read and x.requires_grad}
    roots = [var for var in dict.fromkeys(inputs) if var in sources]
    parent = trace.parent
    if parent is None:
        shared = [var in used for var in roots]

        def is_closed(*tensors: torch.Tensor) -> bool:
            return not _reach_others(tensors[: len(shared)], shared, tensors[len(shared) :])

        if len(used) == 1 and roots == list(used):
            return False
        if roots:
            trace.reader.require("the autograd history of its inputs", is_closed, [*roots, *used])
        return bool(roots) and not is_closed(*[sources[var] for var in (*roots, *used)])
    outer = {var: parent.alias(sources[var]).value for var in (*roots, *used)}
    reached, uses = (
        dependents(parent.builder.equations, map(outer.__getitem__, roots)),
        Counter(map(outer.get, used)),
    )
    computed = {y for e in parent.builder.equations if not reached.isdisjoint(e.operands) for y in e.outputs}
    if not computed.isdisjoint(uses) or any(uses[outer[root]] > (root in used) for root in roots):
        return True
    return bool(roots) and _has_outside_path(parent, [outer[x] for x in roots], [outer[x] for x in used])


def feeding(trace: Trace, outputs: Sequence[Atom], stops: Sequence[Atom]) -> set[Atom]:
    """The values whose gradients `outputs` have without going back through one of `stops`."""
    needed, stopping = set(outputs), set(stops)
    for equation in reversed(trace.builder.equations):
        if any(y in needed and y.dtype in INEXACT and y not in stopping for y in equation.outputs):
            needed.update(equation.differentiable_operands)
    return needed


def _hidden_path(trace: Trace, inputs: Sequence[torch.Tensor], outputs: Sequence[Atom]) -> str | None:
    """How else autograd could get from `inputs` to `outputs`, where the equations do not show it."""
    aliases = [trace.alias(x) for x in inputs]
    roots = [alias.value for alias in aliases]
    if _has_outside_path(trace, roots, outputs):
        return "starts outside this transform or body"
    earlier = [value for alias in aliases if not alias.storage.tracked for value in alias.earlier or ()]
    carries = trace.carries if any(root in trace.externals for root in roots) else set()
    reached = feeding(trace, outputs, roots) if earlier or carries else set()
    if not reached.isdisjoint(earlier):
        return "starts before an in-place update of its input"
    if any(carry.dtype in INEXACT for carry in reached & carries):
        return "may lead through the loop's earlier steps"
    return None


def cotangent_for(trace: Trace, position: int, output: Atom, given: torch.Tensor | None) -> Atom:
    if given is None:
        if output.type.numel != 1 or output.dtype not in FLOAT:
            message = "grad can be implicitly created only for real scalar outputs."
            raise DifferentiationError(located(message))
        return full_like(output, 1)
    cotangent = trace.read(given)
    if cotangent.shape != output.shape or cotangent.dtype.is_complex != output.dtype.is_complex:
        message = f"grad_outputs[{position}] is {cotangent.type}, but outputs[{position}] is {output.type}."
        raise StructureError(located(message))
    return p.to_device(p.convert(cotangent, output.dtype), output.device)


def autograd_grad(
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
        message = "functrace cannot trace is_grads_batched=True."
        raise UnsupportedError(located(message, advice="Use functrace.jacrev."))
    trace = current_trace()
    trace.mark()
    trace.has_derivatives = True
    owner = _owner(trace, outputs)
    with building(owner.builder):
        ys, xs = [owner.read(y) for y in outputs], [owner.read(x) for x in inputs]
    if not all(x.requires_grad for x in inputs) or not all(y.dtype in INEXACT for y in ys):
        raise DifferentiationError(located("One of the differentiated Tensors does not require grad."))
    if any(isinstance(x, Literal) for x in xs):
        advice = "Call .requires_grad_() on a clone of it."
        message = "torch.autograd.grad cannot tell this constant from others."
        raise UnsupportedError(located(message, advice=advice))
    if path := _hidden_path(owner, inputs, ys):
        message = f"torch.autograd.grad cannot follow a path that {path}."
        advice = "Compute the tensors on that path here, detach them, or use functrace.grad."
        raise UnsupportedError(located(message, advice=advice))
    if any(_has_outside_hooks(owner, x) for x in xs):
        message = "torch.autograd.grad cannot call a gradient hook that was registered outside."
        raise UnsupportedError(located(message, advice="Register it here, on a clone of the tensor."))
    given = [grad_outputs] if isinstance(grad_outputs, torch.Tensor) else grad_outputs or [None] * len(ys)
    if len(given) != len(ys):
        raise StructureError(located(f"There are {len(given)} grad_outputs for {len(ys)} outputs."))
    cotangents = [
        cotangent_for(trace, position, *pair) for position, pair in enumerate(zip(ys, given, strict=True))
    ]
    gradients = emit_gradients(owner, xs, ys, cotangents)
    if not allow_unused and not all(gradients):
        message = "One of the differentiated Tensors appears to not have been used in the graph."
        raise DifferentiationError(located(message, advice="Set allow_unused=True if that is intended."))

    def wrap(gradient: Tangent, x: Atom) -> torch.Tensor | None:
        if gradient is None:
            return trace.wrap(full_like(x, 0)) if materialize_grads else None
        return trace.wrap(gradient if create_graph else p.stop_gradient(gradient), None, create_graph)

    with torch.enable_grad():
        return tuple(map(wrap, gradients, xs))
