"""A loop's products with a constant matrix, which is packed into panels once instead of in every step."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from functrace import primitives as p
from functrace.backends.c.arguments import ceil_div
from functrace.backends.cpu.gemm import GEMM, panel_width
from functrace.backends.cpu.routines import Routine, RoutineRule, from_template, lanes_of
from functrace.compiler.kinds import through_views
from functrace.compiler.loop_products import has_products_to_move, with_loops_replaced
from functrace.compiler.simplify import simplify
from functrace.ir import CPU, Atom, Equation, Primitive, Program, TensorType, Var, replay
from functrace.ir.builder import rewrite
from functrace.ir.program import OperandLayout
from functrace.ir.sizes import maximum, minimum, value_of
from functrace.ir.strides import Strides, contiguous_strides
from functrace.transforms.flags import parts

_MIN_ELEMENTS, _MAX_ROWS = 512, 512
# In multiplications, for the rows of a tile at least.
_WORK_PER_THREAD = 1 << 18


def _infer_pack(b: TensorType, width: int) -> TensorType:
    return b.with_shape((ceil_div(b.shape[1], width), b.shape[0], width))


def _run_pack(b: torch.Tensor, width: int) -> torch.Tensor:
    panels = F.pad(b, (0, -b.shape[1] % width)).unflatten(1, (-1, width)).transpose(0, 1)
    return panels.clone(memory_format=torch.contiguous_format)


pack_panels = Primitive(
    "pack_panels",
    _infer_pack,
    _run_pack,
    strides=lambda b, width: contiguous_strides(_infer_pack(b, width).shape),
)
# a @ b, where `panels` has the first `columns` columns of b
panel_matmul = Primitive(
    "panel_matmul",
    lambda a, panels, columns: a.with_shape((a.shape[0], columns)),
    lambda a, panels, columns: a @ panels.transpose(0, 1).flatten(1)[:, :columns],
    strides=lambda a, panels, columns: contiguous_strides((a.shape[0], columns)),
    flops=lambda equation: 2 * equation.operands[0].type.numel * equation.params["columns"],
    is_dot=True,
)


def _pack(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    (b,), (panels,) = equation.operands, equation.outputs
    kernel = from_template("panels.c", b.dtype, (GEMM,), PACKS=1)
    threads = maximum(1, minimum(panels.shape[0], b.type.numel // (1 << 15)))
    return [Routine(kernel._replace(trips=panels.shape[0], max_threads=threads), (*b.shape, *strides[0]))]


def _multiply(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    (a, panels), (c,) = equation.operands, equation.outputs
    (m, k), n, lanes = a.shape, c.shape[1], lanes_of(a.dtype)
    # Any height is right for any rows. A lower tile loads more for each multiplication.
    tall = min((6, 4, 2, 1), key=lambda rows: ceil_div(value_of(m), rows) * max(rows + 0.25, 2.5 + rows / 8))
    wide = panels.shape[2] // lanes if type(n) is not int else ceil_div(min(n, panels.shape[2]), lanes)
    trips = panels.shape[0] * ceil_div(m, tall)
    threads = maximum(1, minimum(trips, maximum(m, 8) * k * n // _WORK_PER_THREAD))
    kernel = from_template("panels.c", a.dtype, (GEMM,), PACKS=0, TALL=tall, WIDE=wide)
    return [Routine(kernel._replace(trips=trips, max_threads=threads), (m, k, n, *strides[0]))]


ROUTINES: dict[Primitive, RoutineRule] = {pack_panels: _pack, panel_matmul: _multiply}


def _is_worth_packing(product: Equation) -> bool:
    a, b = product.operands
    if b.ndim != 2 or b.device != CPU or b.dtype not in (torch.float32, torch.float64):
        return False
    is_large = value_of(b.type.numel) >= _MIN_ELEMENTS and value_of(b.shape[1]) >= lanes_of(b.dtype)
    return is_large and value_of(a.shape[0]) <= _MAX_ROWS


def _with_constant_operand(body: Program, consts: int, primitive: Primitive) -> list[Equation]:
    """The equations of `primitive` whose last operand is the same in every step."""
    fixed, producers = set(body.inputs[:consts]), body.producers()
    equations = (e for e in body.equations if e.primitive is primitive)
    return [e for e in equations if through_views(e.operands[-1], producers)[0] in fixed]


def _with_panels(body: Program, consts: int) -> Program:
    """The body with its products on panels, which it still packs itself, also for the loops inside it."""
    products = set(filter(_is_worth_packing, _with_constant_operand(body, consts, p.matmul_p)))

    def emit(equation: Equation, operands: list[Atom]) -> Sequence[Atom]:
        if equation not in products:
            return replay(equation, operands)
        a, b = operands
        return [panel_matmul(a, pack_panels(b, width=panel_width(b.dtype)), columns=b.shape[1])]

    return simplify(with_packed_weights(rewrite(body, emit), None))  # which merges equal packings


def _packed_before(loop: Equation, params: dict[str, Any], name: str, consts: list[Atom]) -> list[Atom]:
    """Changes `params` for one of the loop's bodies. Returns the constants that must come before `consts`."""
    body, nesting = params[name], loop.primitive.nesting
    assert nesting and nesting.with_constant
    known, producers = dict[Atom, Atom](zip(body.inputs, consts, strict=False)), body.producers()
    packs, packed = _with_constant_operand(body, len(consts), pack_panels), []
    for pack in packs:
        base, views = through_views(pack.operands[0], producers)
        packed.append(functools.reduce(lambda x, e: replay(e, [x])[0], [*reversed(views), pack], known[base]))
    params[name] = body.replace(equations=[e for e in body.equations if e not in packs])
    for var in [pack.outputs[0] for pack in reversed(packs)]:
        params |= {
            x.name: x.program.replace(inputs=[var if x.name == name else Var(var.type), *x.program.inputs])
            for x in nesting.bodies(**params)
        }
        params |= nesting.with_constant(**params)
    params[name] = params[name].pruned()
    return packed


def _emit(
    loop: Equation, layout: OperandLayout, bodies: dict[str, Program], operands: list[Atom]
) -> list[Atom]:
    own, consts, rest = parts(operands, layout.own, layout.consts)
    params = loop.params | bodies
    for name in bodies:
        consts[:0] = _packed_before(loop, params, name, consts)
    return list(loop.primitive.bind([*own, *consts, *rest], params))


def with_packed_weights(program: Program, _: object) -> Program:
    """A matrix is packed before the outermost loop in which it is constant."""
    emitters = {}
    for loop in program.equations:
        if (layout := loop.layout) and has_products_to_move(loop, also_inside=True):
            steps = {
                x.name: _with_panels(simplify(x.program), layout.consts) for x in loop.bodies if x.is_step
            }
            if bodies := {
                k: x for k, x in steps.items() if _with_constant_operand(x, layout.consts, pack_panels)
            }:
                emitters[loop] = functools.partial(_emit, loop, layout, bodies)
    return with_loops_replaced(program, emitters)  # type: ignore[arg-type]
