"""`functrace.tree` sees the containers that the transforms see."""

import collections
import dataclasses

import pytest
import torch

import functrace as ft
from functrace.errors import StructureError

Pair = collections.namedtuple("Pair", "first second")


def fresh_dataclass():
    """One that no transform has met yet."""
    return dataclasses.make_dataclass("Params", ["w", "rest"], frozen=True)


def test_map_takes_a_step_along_a_gradient():
    params = fresh_dataclass()(torch.ones(2), {"z": Pair(torch.ones(3), None), "a": [torch.tensor(2.0)]})

    def loss(params):
        return sum((x**2).sum() for x in ft.tree.leaves(params))

    def step(params):
        return ft.tree.map(lambda p, g: p - 0.25 * g, params, ft.grad(loss)(params))

    for stepped in (step(params), ft.jit(step, backend="torch")(params)):
        assert type(stepped) is type(params) and list(stepped.rest) == ["z", "a"]
        assert stepped.rest["z"].second is None
        assert [x.tolist() for x in ft.tree.leaves(stepped)] == [[0.5, 0.5], [0.5, 0.5, 0.5], 1.0]


def test_unflatten_undoes_flatten():
    tree = {"b": (1, "two"), "a": fresh_dataclass()(3.0, collections.deque([torch.Size([4])]))}
    leaves, structure = ft.tree.flatten(tree)
    assert leaves == [1, "two", 3.0, torch.Size([4])]
    assert ft.tree.unflatten(structure, iter(leaves)) == tree
    assert {structure: 1}[ft.tree.flatten(ft.tree.map(str, tree))[1]] == 1


def test_later_trees_match_by_key_and_may_go_deeper():
    assert ft.tree.map(lambda a, b: (a, b), {"x": 1, "y": 2}, {"y": [3], "x": 4}) == {
        "x": (1, 4),
        "y": (2, [3]),
    }


def test_is_leaf_stops_at_a_container():
    tree = fresh_dataclass()([1, 2], (None, [3]))
    assert ft.tree.leaves(tree, lambda x: x is None or isinstance(x, list)) == [[1, 2], None, [3]]
    assert ft.tree.map(len, tree, is_leaf=lambda x: isinstance(x, list)) == type(tree)(2, (None, 1))


def test_a_tensor_type_is_a_leaf():
    types = ft.eval_shape(lambda x: {"sum": x.sum(0)}, torch.ones(2, 3))
    assert ft.tree.map(lambda x: x.shape, types) == {"sum": (3,)}


def test_mismatches_are_refused():
    with pytest.raises(StructureError, match="position 3 does not have the structure of the first"):
        ft.tree.map(max, [1, 2], [1, 2], [1])
    leaves, structure = ft.tree.flatten([1, 2])
    with pytest.raises(StructureError, match="has 2 leaves, not 1"):
        ft.tree.unflatten(structure, [1])
    with pytest.raises(TypeError, match="a structure and then the leaves"):
        ft.tree.unflatten(leaves, structure)
