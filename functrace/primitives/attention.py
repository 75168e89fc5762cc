"""Scaled dot-product attention that keeps no score matrix.

Operands are [batch, heads, positions, features], then an optional additive mask that may have size 1 in any
dimension. Keys and values may have fewer heads than queries. The parameters are `attention_kernels.Options`.
With the kernel "math", which is for the CPU, the last operand may be a dropout mask of bools.

The kernels serve values and first gradients. Every other derivative comes from the formulas, which start again
from the queries, keys and values. A GPU's kernel never stores its dropout mask, so with dropout there are no others.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import (
    CPU,
    Atom,
    Equation,
    Fusion,
    Primitive,
    TensorType,
    build_program,
    zeros,
)
from functrace.ir.atoms import PRIMITIVES
from functrace.ir.evaluate import evaluate
from functrace.ir.primitive import Rule
from functrace.ir.promotion import compute_dtype
from functrace.ir.strides import Strides, same_strides
from functrace.ir.types import FLOAT, require
from functrace.primitives import attention_formulas as formulas
from functrace.primitives import attention_kernels as kernels
from functrace.primitives import attention_math
from functrace.primitives.attention_kernels import Options
from functrace.primitives.random import Emit, drawing_kernel, refuse_batched_draw
from functrace.primitives.rules import Batching, Linear, NotLinear, Tangent, dense
from functrace.primitives.tiling import Factor

# Types and layouts


def _infer(q: TensorType, k: TensorType, v: TensorType, *mask: TensorType, **params: Any) -> list[TensorType]:
    fits = q.ndim == k.ndim == v.ndim == 4 and q[1:] == k[1:] == v[1:] and q.dtype in FLOAT
    fits = fits and all(q.shape[1:] + k.shape[1:] + v.shape[1:])
    fits = fits and q.shape[::3] == k.shape[::3] and k.shape[::2] == v.shape[::2]
    fits = fits and q.shape[1] % k.shape[1] == q.shape[1] % v.shape[1] == 0
    require(fits, "no attention of {} over {} and {}", q, k, v)
    for m in mask:
        fits = (
            m.ndim == 4 and m.dtype in (q.dtype, compute_dtype(q.dtype), torch.bool) and m.device == q.device
        )
        sizes = zip(m.shape, _scores(q, k).shape, strict=True)
        require(fits and all(own in (1, full) for own, full in sizes), "mask {} does not fit {}", m, q)
    return kernels.result_types(q, v, Options(**params))


def _scores(q: TensorType, k: TensorType) -> TensorType:
    return q.with_shape((*q.shape[:3], k.shape[2]))


def _split(operands: Sequence[Any], options: Options, leading: int = 1) -> tuple[Any, Any, Any]:
    """The leading tangents or cotangent, the forward kernel's results, and its operands."""
    return (
        operands[:leading],
        operands[leading : leading + options.saved],
        operands[leading + options.saved :],
    )


def _infer_backward(*types: TensorType, **params: Any) -> list[TensorType]:
    options = Options(**params)
    q, k, v = _split(types, options)[2][:3]
    return [q, k, v, _scores(q, k)][: 3 + options.mask_gradient]


def _strides(*types: TensorType, **params: Any) -> list[Strides]:
    options = Options(**params)
    flags = kernels.results_by_position(options)[0], options.kernel == "cpu", False, False
    return [
        kernels.strides_for(x.shape, flag) for x, flag in zip(_infer(*types, **params), flags, strict=False)
    ]


def _backward_strides(*types: TensorType, **params: Any) -> list[Strides]:
    pairs = zip(
        _infer_backward(*types, **params),
        (*kernels.results_by_position(Options(**params)), False),
        strict=False,
    )
    return [kernels.strides_for(x.shape, flag) for x, flag in pairs]


def _operand_strides(equation: Equation) -> dict[Atom, Strides]:
    options = Options(**equation.params)
    pairs = zip(equation.operands, options.by_position, strict=False)
    return {x: kernels.strides_for(x.shape, flag) for x, flag in pairs if x.device != CPU}


def _cotangent_strides(equation: Equation) -> dict[Atom, Strides]:
    options, ct = Options(**equation.params), equation.operands[0]
    by_position = options.by_position[0] or options.kernel != "cudnn"
    return {} if ct.device == CPU else {ct: kernels.strides_for(ct.shape, by_position)}


# Running


def _on_host(formula: Rule, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A trace for an absent GPU reads its values on the CPU. It is never run, so it can do without dropout."""
    return evaluate(build_program(map(TensorType.of, operands), formula), operands)


def _run(*operands: torch.Tensor, **params: Any) -> Sequence[torch.Tensor]:
    options = Options(**params)
    if options.kernel == "math":
        return attention_math.forward(operands, options)
    if options.kernel == "cpu" or not operands[0].is_cpu:
        return kernels.forward(operands, options)

    def formula(*xs: Atom) -> list[Atom]:
        saved = _infer(*[x.type for x in xs], **params)[1:]
        return [formulas.forward(xs, options)[0], *map(zeros, saved)]

    return _on_host(formula, operands)


def _run_backward(*tensors: torch.Tensor, **params: Any) -> Sequence[torch.Tensor]:
    options = Options(**params)
    (ct,), saved, operands = _split(tensors, options)
    if options.kernel == "math":
        return attention_math.backward(ct, saved[0], operands, options)
    if options.kernel == "cpu" or not ct.is_cpu:
        return kernels.backward(ct, saved, operands, options)
    return _on_host(lambda *xs: _expand_backward(*xs, **params), tensors)


# Derivatives


def _expand_backward(*atoms: Atom, **params: Any) -> list[Atom]:
    options = Options(**params)
    (ct,), _, operands = _split(atoms, options)
    return formulas.backward(ct, operands, options)[: 3 + options.mask_gradient]


def _tangent(
    tangents: Sequence[Tangent], saved: Sequence[Atom], operands: Sequence[Atom], reverse: bool, params: Any
) -> Atom:
    options, mask_gradient = Options(**params), any(tangents[3:])
    if not reverse or (mask_gradient and options.kernel not in ("efficient", "math")):
        if options.rate:
            return _unknown_tangent(tangents, saved[0])
        return formulas.tangent(tangents, operands, options)
    linear = list(map(dense, tangents[:3], operands))
    if mask_gradient:
        linear += [
            p.broadcast_to(x, _scores(operands[0].type, operands[1].type).shape) for x in tangents[3:] if x
        ]
        params = params | {"mask_gradient": True}
    return attention_tangent(*linear, *saved, *operands, **params)


def _jvp(
    tangents: Sequence[Tangent], operands: Sequence[Atom], reverse: bool, **params: Any
) -> tuple[Sequence[Atom], list[Tangent]]:
    results = attention.many(*operands, **params)
    return results, [_tangent(tangents, results, operands, reverse, params), None]


def _jvp_drawn(
    tangents: Sequence[Tangent], atoms: Sequence[Atom], reverse: bool, **params: Any
) -> tuple[list[Atom], list[Tangent]]:
    own = tangents[4:]
    tangent = _tangent(own, atoms[:4], atoms[4:], reverse, params) if any(own) else None
    return [attention_drawn(*atoms, **params)], [tangent]


def _split_tangent(atoms: Sequence[Any], options: Options) -> tuple[Any, Any, Any]:
    return _split(atoms, options, 3 + options.mask_gradient)


def _expand_tangent(*atoms: Atom, **params: Any) -> Atom:
    return _tangent(*_split_tangent(atoms, Options(**params)), False, params)


def _transpose_tangent(ct: Atom, atoms: Sequence[Atom], **params: Any) -> Sequence[Tangent]:
    _, saved, operands = _split_tangent(atoms, Options(**params))
    if any(isinstance(x, Linear) for x in (*saved, *operands)):
        raise NotLinear
    backward = attention_drawn_backward if params.get("rate") else attention_backward
    return backward.many(ct, *saved, *operands, **params)


def _jvp_drawn_backward(
    tangents: Sequence[Tangent], atoms: Sequence[Atom], results: Sequence[Atom], **_: Any
) -> list[Atom]:
    return [_unknown_tangent(tangents, x) for x in results]


def _unknown_tangent(tangents: Sequence[Tangent], of: Atom) -> Atom:
    reason = "Fused attention with dropout has only a first gradient, in functrace as in torch."
    advice = (
        "For forward mode or higher orders, call it under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
    )
    return p.unknown_tangent(*filter(None, tangents), type=of.type, reason=reason, advice=advice)


# Batching. `at` is the position of the queries among the operands.


def _folded(batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], at: int) -> list[Atom]:
    """With the batch folded into dimension 0, except for seeds, and for a mask that does not vary along it."""
    leading = batching.size, operands[at].shape[-4]
    folded = []
    for position, (x, flag) in enumerate(zip(operands, batched, strict=True)):
        if x.dtype == torch.int64:
            # Each row is the one seed, or zeros for an example that took another branch.
            largest = p.max(x, (0,))
            x = p.where(largest > 0, largest, -p.max(-x, (0,)))
        elif position < at + 3 or flag or x.shape[0] != 1:
            rest = x.shape[1 + flag :]
            x = p.reshape(p.broadcast_to(x, leading + rest), (math.prod(leading), *rest))
        folded.append(x)
    return folded


def _unfolded(batching: Batching, results: Sequence[Atom], examples: int) -> list[Atom]:
    return [
        batching.lift(y, False)
        if y.dtype == torch.int64
        else p.reshape(y, (batching.size, examples, *y.shape[1:]))
        for y in results
    ]


def _one_by_one(
    primitive: Primitive, size: int, operands: Sequence[Atom], batched: Sequence[bool], params: Any
) -> list[Atom]:
    def example(index: int) -> list[Atom]:
        pairs = zip(operands, batched, strict=True)
        return [p.reshape(p.slice(x, 0, index, 1), x.shape[1:]) if flag else x for x, flag in pairs]

    columns = zip(*(primitive.bind(example(index), params) for index in range(size)), strict=True)
    return [p.concat([p.reshape(y, (1, *y.shape)) for y in column], 0) for column in columns]


def _batch_rule(name: str, queries_at: Callable[[Options], int]) -> Rule:
    def batch(batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], **params: Any) -> Any:
        primitive, options = PRIMITIVES[name], Options(**params)
        at = queries_at(options)
        if not batching.size:
            examples = [x.type.with_shape(x.shape[flag:]) for x, flag in zip(operands, batched, strict=True)]
            types = primitive.listed(primitive.infer(*examples, **params))
            return primitive.unlisted([zeros(x.with_shape((0, *x.shape))) for x in types])
        # The dropout mask depends on the place in the batch, so this is folded only if the forward call was.
        if options.rate and not (batching.randomness == "different" and batched[at - 1]):
            return primitive.unlisted(_one_by_one(primitive, batching.size, operands, batched, params))
        results = primitive.bind(_folded(batching, operands, batched, at), params)
        return primitive.unlisted(_unfolded(batching, results, operands[at].shape[-4]))

    return batch


def _batch_draw(
    batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], emit: Emit, **params: Any
) -> Sequence[Atom]:
    if batching.randomness == "different":
        results = emit(attention_draw, *_folded(batching, operands, batched, 0), **params)
        return _unfolded(batching, results, operands[0].shape[-4])
    if any(batched):
        refuse_batched_draw(batching, "fused attention's dropout for operands that are batched")
    return emit(attention_draw, *operands, **params)


# Planning


def _product_flops(operands: Sequence[Atom], with_keys: int, with_values: int) -> int:
    q, k, v = operands[:3]
    return 2 * _scores(q.type, k.type).numel * (with_keys * k.shape[3] + with_values * v.shape[3])


def _forward_operands(equation: Equation) -> Sequence[Atom]:
    return _split(equation.operands, Options(**equation.params))[2]


def _cpu_scratch(equation: Equation, operands: Sequence[Atom], matrices: int) -> int:
    """The kernel "math" holds that many `matrices` of scores, and copies of its operands."""
    results, (q, k, v) = sum(x.type.nbytes for x in equation.outputs), (x.type for x in operands[:3])
    if Options(**equation.params).kernel == "cpu":
        return results
    return results + matrices * _scores(q, k).nbytes + q.nbytes + k.nbytes + v.nbytes


def _scratch(equation: Equation, strides_of: Callable[[Atom], Strides]) -> int:
    kernel = Options(**equation.params).kernel
    if kernel in ("cpu", "math"):
        return _cpu_scratch(equation, equation.operands, 2)
    return kernels.copied_bytes(equation.operands, strides_of, kernel)


def _backward_scratch(equation: Equation, strides_of: Callable[[Atom], Strides]) -> int:
    options = Options(**equation.params)
    if options.kernel in ("cpu", "math"):
        return _cpu_scratch(equation, _forward_operands(equation), 3)
    (ct,), (out, *_), operands = _split(equation.operands, options)
    wanted = _cotangent_strides(equation)[ct]
    copies = sum(x.type.nbytes for x in (ct, out) if not same_strides(x.shape, strides_of(x), wanted))
    workspace = kernels.backward_workspace(*[x.type for x in operands[:3]])
    return workspace + copies + kernels.copied_bytes(operands, strides_of, options.kernel)


def _tiling(count: int) -> Rule:
    """Examples and heads. The masks, which follow the first `count` operands, may be shared along either."""

    def tiling(equation: Equation) -> list[Factor]:
        masks, results = equation.operands[count:], len(equation.outputs)
        return [
            Factor((*[dim] * count, *[dim if m.shape[dim] > 1 else None for m in masks]), (dim,) * results)
            for dim in range(2)
        ]

    return tiling


_FORWARD_RULES: dict[str, Any] = {
    "strides": _strides,
    "operand_strides": _operand_strides,
    "flops": lambda equation: _product_flops(equation.operands, 1, 1),
    "scratch": _scratch,
    "is_dot": True,
}
_BACKWARD_RULES: dict[str, Any] = {
    "strides": _backward_strides,
    "operand_strides": _cotangent_strides,
    "flops": lambda equation: _product_flops(_forward_operands(equation), 3, 2),
    "scratch": _backward_scratch,
    "multiple": True,
}

# (q, k, v, mask?) -> (out, logsumexp). The second is only for the backward kernel, and has no derivative.
attention: Primitive = Primitive(
    "attention",
    _infer,
    _run,
    joint_jvp=_jvp,
    batch=_batch_rule("attention", lambda _: 0),
    tiling=_tiling(3),
    multiple=True,
    **_FORWARD_RULES,
)
# (dq, dk, dv, dscores?, *the forward kernel's results, q, k, v, mask?) -> the tangent of out.
# It exists to be transposed.
attention_tangent: Primitive = Primitive(
    "attention_tangent",
    lambda *types, **params: _split_tangent(types, Options(**params))[1][0],
    transpose=_transpose_tangent,
    batch=_batch_rule("attention_tangent", lambda options: 3 + options.mask_gradient + options.saved),
    expand=_expand_tangent,
)
# (the cotangent of out, out, logsumexp, q, k, v, mask?) -> the cotangents of q, k, v and perhaps the scores
attention_backward: Primitive = Primitive(
    "attention_backward",
    _infer_backward,
    _run_backward,
    batch=_batch_rule("attention_backward", lambda _: 3),
    expand=_expand_backward,
    tiling=_tiling(6),
    **_BACKWARD_RULES,
)

# With dropout: (q, k, v, mask?) -> (out, logsumexp, seed, offset). As a draw it has no derivative.
attention_draw: Primitive = drawing_kernel("attention_draw", _infer, _run, _batch_draw, **_FORWARD_RULES)
# (*those results, q, k, v, mask?) -> out, with its derivative
attention_drawn: Primitive = Primitive(
    "attention_drawn",
    lambda out, *_, **__: out,
    joint_jvp=_jvp_drawn,
    batch=_batch_rule("attention_drawn", lambda _: 4),
    expand=lambda out, *_, **__: out,
    fusion=Fusion.BECOMES_VIEWS,
    detached_operands=4,
)
# `attention_backward` with the seed and the offset after the logsumexp. A part of the batch has another mask.
attention_drawn_backward: Primitive = Primitive(
    "attention_drawn_backward",
    _infer_backward,
    _run_backward,
    _jvp_drawn_backward,
    batch=_batch_rule("attention_drawn_backward", lambda _: 5),
    repeats_draw=True,
    **_BACKWARD_RULES,
)
