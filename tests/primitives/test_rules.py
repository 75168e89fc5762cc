"""Every primitive's rules, on the tables in cases/."""

import importlib
import itertools
from pathlib import Path

import pytest
import torch

from functrace.ir import build_program
from functrace.ir.atoms import PRIMITIVES
from functrace.ir.checker import check_program
from functrace.ir.evaluate import evaluate
from functrace.ir.types import INEXACT
from functrace.primitives.rules import Batching, dense
from functrace.transforms.jvp import jvp_program
from functrace.transforms.linearize import linearize
from functrace.transforms.reverse import emit_primal, emit_pullback
from functrace.transforms.vmap import emit_batched, is_batched
from tests.cuda.placement import as_if_on_gpu
from tests.support.eager import assert_same
from tests.support.programs import normal, program_of, run

TABLES = sorted(path.stem for path in (Path(__file__).parent / "cases").glob("*.py"))
CASES = [
    case for table in TABLES for case in importlib.import_module(f"tests.primitives.cases.{table}").CASES
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
STEP = 1e-6


def inexact(values):
    return [value.dtype in INEXACT for value in values]


def directions(values, seed):
    return [
        normal(*x.shape, seed=seed + i, dtype=x.dtype) for i, x in enumerate(values) if x.dtype in INEXACT
    ]


def finite_difference(program, inputs, tangents):
    def shifted(step):
        given = iter(tangents)
        outputs = evaluate(program, [x + step * next(given) if x.dtype in INEXACT else x for x in inputs])
        return [y for y in outputs if y.dtype in INEXACT]

    return [(high - low) / (2 * STEP) for high, low in zip(shifted(STEP), shifted(-STEP), strict=True)]


def inner(left, right):
    return torch.tensor(
        sum(float((a.conj() * b).sum().real) for a, b in zip(left, right, strict=True))
    ).double()


def vjp_program(program):
    linearized = linearize(program, inexact(program.inputs))
    count = len(program.inputs)

    def body(*atoms):
        _, residuals = emit_primal(linearized, atoms[:count])
        given = iter(atoms[count:])
        cotangents = [next(given) if flag else None for flag in inexact(program.outputs)]
        floats = [x for x in atoms[:count] if x.dtype in INEXACT]
        return list(map(dense, emit_pullback(linearized, residuals, cotangents), floats))

    return build_program(program.input_types + [t for t in program.output_types if t.dtype in INEXACT], body)


def check_derivatives(program, inputs, order):
    """Both modes against finite differences, and then both modes of each of those."""
    tangents, cotangents = directions(inputs, 10 * order), directions(program.outputs, 100 * order)
    numerical = finite_difference(program, inputs, tangents)
    forward = jvp_program(program, inexact(inputs), inexact(program.outputs))
    assert_same(evaluate(forward, [*inputs, *tangents])[: len(numerical)], numerical, rtol=1e-5, atol=1e-6)
    reverse = vjp_program(program)
    gradients = evaluate(reverse, [*inputs, *cotangents])
    assert_same(inner(gradients, tangents), inner(cotangents, numerical), rtol=1e-5, atol=1e-6)
    if order > 1:
        check_derivatives(forward, [*inputs, *tangents], order - 1)
        check_derivatives(reverse, [*inputs, *cotangents], order - 1)


@each_case
def test_derivatives_match_finite_differences_to_second_order(case):
    check_derivatives(program_of(case.body, case.inputs), case.inputs, order=2)


@each_case
def test_batching_equals_a_loop(case):
    program = program_of(case.body, case.inputs)
    batching = Batching(2)
    for flags in itertools.islice(itertools.product([True, False], repeat=len(case.inputs)), 16):
        pairs = list(zip(case.inputs, flags, strict=True))
        other = [x.flip(tuple(range(x.ndim))) if flag else x for x, flag in pairs]
        stacked = [torch.stack([x, y]) if flag else x for (x, flag), y in zip(pairs, other, strict=True)]

        def body(*atoms):
            outputs = emit_batched(program, atoms, batching)
            return batching.lift_all(outputs, list(map(is_batched, outputs, program.outputs)))

        batched = program_of(body, stacked)
        check_program(batched)
        expected = [
            torch.stack(pair)
            for pair in zip(evaluate(program, case.inputs), evaluate(program, other), strict=True)
        ]
        assert_same(evaluate(batched, stacked), expected)


@each_case
@pytest.mark.emulated
def test_backends_agree_with_the_reference(case, backend):
    if backend == "cuda" and "cuda" not in case.devices:
        pytest.skip("its kernel is the CPU's")
    with torch.device("cpu"):
        inputs = [x.cpu() for x in case.inputs]
        program = program_of(case.body, inputs)
        expected = evaluate(program, inputs)
        if backend == "cuda":
            inputs = [x.cuda() for x in inputs]
            is_traced = case.name.startswith("opaque")
            program = (
                program_of(case.body, inputs) if is_traced else as_if_on_gpu(program, host_scalars=False)
            )
        assert_same([y.cpu() for y in run(program, inputs, backend)], expected)


def primitives_in(program):
    for equation in program.equations:
        yield equation.primitive.name
        for nested in equation.subprograms:
            yield from primitives_in(nested)


# Their derivatives are by design not those of their values, or are not defined in both modes.
TESTED_ELSEWHERE = {"generator_state", "redraw", "custom", "custom_linear", "reroute", "draw"}
# It takes only half types, which are too coarse for finite differences.
TESTED_ELSEWHERE |= {"wide_matmul"}
# These need a GPU.
TESTED_ELSEWHERE |= {"rnn", "rnn_drawn", "rnn_tangent", "rnn_backward"}
# It is zero, and only checks a gradient.
TESTED_ELSEWHERE |= {"free_phase"}
# It takes a symbolic size.
TESTED_ELSEWHERE |= {"size"}
# It has no results.
TESTED_ELSEWHERE |= {"print"}
# A budget brings these in after the last transform, so they have no rules.
TESTED_ELSEWHERE |= {
    "tiled",
    "revolve",
    "segments",
    "budgeted_passes",
    "copy_into",
    "add_into",
    "add_product_into",
}
# A sweep expands into these. Only vmap emits the last, which is the identity.
TESTED_ELSEWHERE |= {"passes", "replay", "skipped_rows"}
# The cpu backend brings these in after the last transform.
TESTED_ELSEWHERE |= {"direct_convolution", "direct_convolution_input", "direct_convolution_weight"}
# These are draws on a GPU, with what gives them a first derivative.
TESTED_ELSEWHERE |= {"dropout", "dropout_again", "attention_draw", "attention_draw_again"}
TESTED_ELSEWHERE |= {"attention_drawn", "attention_drawn_backward", "unknown_tangent"}
# Rewrites for the CPU bring these in after the last transform.
TESTED_ELSEWHERE |= {"strided_scatter", "blocked", "write_tape", "read_tape"}
# They stand for a product with a constant in a loop.
TESTED_ELSEWHERE |= {"pack_panels", "panel_matmul"}
# These need other processes.
TESTED_ELSEWHERE |= {"collective", "collected", "varying"}


def test_every_primitive_has_a_case():
    covered = set()
    for case in CASES:
        program = program_of(case.body, case.inputs)
        forward = jvp_program(program, inexact(case.inputs), inexact(program.outputs))
        covered.update(primitives_in(program), primitives_in(forward), primitives_in(vjp_program(program)))
    assert set(PRIMITIVES) - covered - TESTED_ELSEWHERE == set()
