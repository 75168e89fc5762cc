"""All that the compiler derives from a view's index map agrees with what the view does."""

import itertools

import pytest
import torch

from functrace import primitives as p
from functrace.compiler.axes import Affine, coordinates_in_operand
from functrace.compiler.budget.factors import factors_of
from functrace.compiler.layouts import Place, place_of_view
from functrace.ir.evaluate import evaluate
from functrace.ir.index_maps import is_reshape_or_permutation
from tests.support.programs import program_of

X = torch.arange(48).view(2, 6, 4)
# Each with the dimensions of its result that can be tiled, and whether it is a reshape or a permutation.
VIEWS = {
    "broadcast": (lambda x: p.broadcast_along(x, (2, 3, 6, 4), [1]), [0, 1, 2, 3], False),
    "new dimension": (lambda x: p.broadcast_along(x, (1, 2, 6, 4), [0]), [0, 1, 2, 3], False),
    "reshape": (lambda x: p.reshape(x, (2, 3, 8)), [0, 1], True),
    "permute": (lambda x: p.permute(x, (2, 0, 1)), [0, 1, 2], True),
    "prefix": (lambda x: p.slice(x, 1, 0, 3), [0, 2], False),
    "slice": (lambda x: p.slice(x, 1, 1, 2, 3), [0, 2], False),
    "flip": (lambda x: p.flip(x, (0, 2)), [1], False),
    "barrier": (lambda x: p.optimization_barrier(x, level=()), [0, 1, 2], False),
}


@pytest.mark.parametrize(("body", "tiled", "is_dense"), VIEWS.values(), ids=VIEWS)
def test_coordinates_strides_and_factors(body, tiled, is_dense):
    program = program_of(body, [X])
    (view,), (result,) = program.equations, evaluate(program, [X])
    _, strides, offset = place_of_view(view, Place(program.inputs[0], X.stride()))
    for position in itertools.product(*map(range, result.shape)):
        source = coordinates_in_operand(view, [Affine({}, i) for i in position])
        assert X[tuple(coordinate.offset for coordinate in source)] == result[position]
        assert (
            offset + sum(i * stride for i, stride in zip(position, strides, strict=True)) == result[position]
        )
    assert [factor.results[0] for factor in factors_of(view)] == tiled
    assert is_reshape_or_permutation(view) == is_dense
