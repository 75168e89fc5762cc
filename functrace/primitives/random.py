"""Random draws from torch's generators."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from functrace import primitives as p
from functrace.errors import UnsupportedError
from functrace.ir import Atom, Effect, Equation, Primitive, TensorType, current_builder
from functrace.ir.evaluate import CheckFailure
from functrace.ir.origin import located
from functrace.ir.primitive import Redraw, Rule
from functrace.ir.random_state import RandomState, Source, generator_of, set_state, state_type
from functrace.ir.strides import Strides, contiguous_strides, is_dense, span
from functrace.primitives.rules import Batching

# (out, *operands, *arguments): fills `out` with the very call that eager makes, so the numbers are eager's.
Sampler = Callable[..., object]
# (a primitive that draws, *operands, **params) -> its results, from a fresh draw or from a repeated one
Emit = Callable[..., Sequence[Atom]]


def fill(out: torch.Tensor, generator: torch.Generator | None, method: str, *parameters: Any) -> None:
    """The sampler for a method such as `uniform_`."""
    getattr(out, method)(*parameters, generator=generator)


def bernoulli(out: torch.Tensor, probabilities: torch.Tensor, generator: torch.Generator | None) -> None:
    out.bernoulli_(probabilities, generator=generator)


def _infer(*_: TensorType, type: TensorType, **__: Any) -> TensorType:
    return type


def _no_tangent(*_: Any, **__: Any) -> None:
    return None


def _run(
    *operands: torch.Tensor, sampler: Sampler, arguments: tuple, type: TensorType, strides: Strides
) -> Any:
    out = torch.empty_strided(type.shape, strides, dtype=type.dtype, device=type.device)
    try:
        sampler(out, *operands, *arguments)
    except RuntimeError as error:  # torch refuses the distribution's parameters
        raise CheckFailure(error.__class__, str(error)) from None
    return out if is_dense(type.shape, strides) else out.contiguous()


def _result_strides(*_: TensorType, type: TensorType, strides: Strides, **__: Any) -> Strides:
    return strides if is_dense(type.shape, strides) else contiguous_strides(type.shape)


def _for_each_example(batching: Batching, type: TensorType, strides: Strides) -> dict[str, Any]:
    extent = span(type.shape, strides)
    return {"type": type.with_shape((batching.size, *type.shape)), "strides": (extent, *strides)}


def _batch(
    batching: Batching,
    operands: Sequence[Atom],
    batched: Sequence[bool],
    sampler: Sampler,
    arguments: tuple,
    type: TensorType,
    strides: Strides,
) -> Atom:
    if batching.randomness == "different":
        whole = _for_each_example(batching, type, strides)
        return draw_p(*batching.lift_all(operands, batched), sampler=sampler, arguments=arguments, **whole)
    if batching.randomness == "same" and not any(batched):
        return draw(sampler, type, strides, operands, arguments)
    refuse_batched_draw(batching, "from a distribution whose parameters are batched")


def refuse_batched_draw(batching: Batching, what: str = "") -> NoReturn:
    problem = (
        f'randomness="same" cannot draw {what}.'
        if batching.randomness == "same"
        else 'vmap met a random operation while randomness="error".'
    )
    advice = 'Pass randomness="different" for a draw per example, or "same" for one shared draw.'
    raise UnsupportedError(located(problem, current_builder().origin.location, advice))


def draw(
    sampler: Sampler,
    type: TensorType,
    strides: Strides | None = None,
    operands: Sequence[Atom] = (),
    arguments: tuple[Hashable, ...] = (),
) -> Atom:
    """A fresh draw. The numbers depend on the whole shape and on the strides, so both are parameters."""
    strides = contiguous_strides(type.shape) if strides is None else strides
    return draw_p(*operands, sampler=sampler, arguments=arguments, type=type, strides=strides)


# Replaying a draw. Its first argument is the generator, or None for the device's own.


def _source(arguments: tuple, device: torch.device) -> Source:
    return arguments[0] if arguments and isinstance(arguments[0], torch.Generator) else device


def _source_of(equation: Equation) -> Source:
    return _source(equation.params["arguments"], equation.outputs[0].device)


@contextmanager
def drawing_from(state: torch.Tensor, source: Source) -> Iterator[None]:
    """For kernels that take no generator. Afterwards, the generator is back where it was."""
    with RandomState([source]).replayed():
        set_state(generator_of(source), state.clone(memory_format=torch.contiguous_format))
        yield


def _batch_state(batching: Batching, *_: Any, generator: Source) -> Atom:
    """There is one state. Where each example has its own draw, batching it tells `redraw` so."""
    return batching.lift(generator_state(generator=generator), batching.randomness != "different")


# The state that the next draw starts from.
generator_state: Primitive = Primitive(
    "generator_state",
    lambda generator: state_type(generator),
    lambda generator: generator_of(generator).get_state(),
    batch=_batch_state,
    generators=lambda generator: [generator],
    effects=frozenset({Effect.RANDOM}),
)


def _run_redraw(state: torch.Tensor, *operands: torch.Tensor, arguments: tuple, **params: Any) -> Any:
    type = params["type"]
    state = state.clone(memory_format=torch.contiguous_format)
    if type.device.type == "cpu":
        # A branch that was not taken saves zeros, which the CPU's generator refuses. On a GPU they mean seed 0.
        if not state.any():
            return torch.zeros(type.shape, dtype=type.dtype, device=type.device)
        return _run(*operands, arguments=(torch.Generator().set_state(state), *arguments[1:]), **params)
    with drawing_from(state, _source(arguments, type.device)):
        return _run(*operands, arguments=arguments, **params)


def _single_state(state: Atom, batched: bool) -> Atom:
    """Each row is the one state, or zeros for an example that took another branch."""
    return p.max(state, (0,)) if batched else state


def _batch_redraw(
    batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], **params: Any
) -> Atom:
    state = _single_state(operands[0], batched[0])
    if batching.randomness != "different":
        return redraw(state, *operands[1:], **params)
    whole = _for_each_example(batching, params["type"], params["strides"])
    return redraw(state, *batching.lift_all(operands[1:], batched[1:]), **params | whole)


# redraw(state, *operands) is what `draw` gave from that state. It is pure: no generator moves.
redraw: Primitive = Primitive(
    "redraw",
    _infer,
    _run_redraw,
    _no_tangent,
    batch=_batch_redraw,
    repeats_draw=True,
    strides=_result_strides,
)

draw_p: Primitive = Primitive(
    "draw",
    _infer,
    _run,
    _no_tangent,
    batch=_batch,
    strides=_result_strides,
    effects=frozenset({Effect.RANDOM}),
    generators=lambda arguments, **_: [x for x in arguments if isinstance(x, torch.Generator)],
    scratch=lambda *_: 0,
    redraw=Redraw(_source_of, redraw),
    differentiable=False,
)


def drawing_kernel(name: str, infer: Rule, run: Rule, batch: Rule, **rules: Any) -> Primitive:
    """A primitive with several results, for a kernel that draws from the generator of its first operand's device.

    `batch` gets an `Emit` after its usual arguments. The primitive that repeats the draw is made here too.
    """

    def no_tangents(_: Any, __: Any, results: Sequence[Atom], **params: Any) -> list[None]:
        return [None] * len(results)

    def batch_fresh(
        batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], **params: Any
    ) -> Any:
        if batching.randomness == "error":
            refuse_batched_draw(batching)
        return batch(batching, operands, batched, Primitive.many, **params)

    def run_again(state: torch.Tensor, *operands: torch.Tensor, **params: Any) -> Any:
        with drawing_from(state, operands[0].device):
            return run(*operands, **params)

    def batch_again(
        batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], **params: Any
    ) -> Any:
        state = _single_state(operands[0], batched[0])

        def emit(primitive: Primitive, *operands: Atom, **params: Any) -> Sequence[Atom]:
            assert primitive.redraw is not None
            return primitive.redraw.primitive.many(state, *operands, **params)

        return batch(batching, operands[1:], batched[1:], emit, **params)

    def of_types(rule: Rule) -> Rule:
        return lambda _, *types, **params: rule(*types, **params)

    def of_equation(rule: Rule) -> Rule:
        return lambda equation, *more: rule(equation.replace(operands=equation.operands[1:]), *more)

    adapted = {
        "strides": of_types,
        "operand_strides": of_equation,
        "flops": of_equation,
        "scratch": of_equation,
    }
    stateful: dict[str, Any] = {key: adapted[key](x) if key in adapted else x for key, x in rules.items()}
    again = Primitive(
        f"{name}_again",
        of_types(infer),
        run_again,
        no_tangents,
        batch=batch_again,
        multiple=True,
        repeats_draw=True,
        **stateful,
    )
    return Primitive(
        name,
        infer,
        run,
        no_tangents,
        batch=batch_fresh,
        effects=frozenset({Effect.RANDOM}),
        redraw=Redraw(lambda equation: equation.operands[0].device, again),
        multiple=True,
        differentiable=False,
        **rules,
    )
