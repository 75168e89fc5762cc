"""Imports point one way, and stay light."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import networkx
import pytest
import torch

import functrace
from functrace import torch_internals

PACKAGE = Path(functrace.__file__).parent
# Each layer may import those before it.
LAYERS = [
    *("errors", "torch_internals", "ir", "primitives", "transforms", "compiler", "backends", "reports"),
    *(
        "tracing",
        "runtime",
        "policies",
        "staging",
        "state",
        "functions",
        "jitting",
        "saving",
        "api",
        "interop",
    ),
]
# Tracing makes programs, and knows nothing of how they run.
APART = {"tracing": {"compiler", "backends", "reports"}}
MODULES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        file.read_text(encoding="utf-8")
    )
    for file in PACKAGE.rglob("*.py")
}


def layer_of(module):
    return module.partition(".")[2].partition(".")[0]


def imported_names(tree):
    """(the name that is bound, the module that it is or comes from), also in functions and for type checkers."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if path.startswith("functrace."):
                yield alias.asname or alias.name, path if path in MODULES else node.module


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    allowed = set(LAYERS[: LAYERS.index(layer) + 1]) - APART.get(layer, set())
    trees = {name: tree for name, tree in MODULES.items() if layer_of(name) == layer}
    assert trees
    for name, tree in trees.items():
        assert {layer_of(source) for _, source in imported_names(tree)} <= allowed, name


def test_every_folder_is_a_layer():
    assert {file.parent.name for file in PACKAGE.glob("*/__init__.py")} - set(LAYERS) == {"testing"}


def test_there_are_no_import_cycles():
    graph = networkx.DiGraph(
        (name, source) for name in MODULES for _, source in imported_names(MODULES[name])
    )
    # The rules of primitives are mutually recursive, as `sum` transposes to a broadcast. They look each other up late.
    graph.remove_edges_from(
        [(name, "functrace.primitives") for name in MODULES if layer_of(name) == "primitives"]
    )
    assert [sorted(x) for x in networkx.strongly_connected_components(graph) if len(x) > 1] == []


def run_on_import(node):
    """The nodes of a module that are outside the bodies of its functions."""
    yield node
    is_function = isinstance(node, ast.FunctionDef | ast.Lambda)
    for child in getattr(node, "decorator_list", ()) if is_function else ast.iter_child_nodes(node):
        yield from run_on_import(child)


def changed_on_import(tree):
    """The names whose items or attributes a module sets, or that it calls for an effect or to decorate."""
    for node in run_on_import(tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            targets = [node]
        elif isinstance(node, ast.Expr):
            targets = [node.value]
        else:
            targets = [x for x in getattr(node, "decorator_list", ()) if isinstance(x, ast.Call)]
        for target in targets:
            while isinstance(target, ast.Attribute | ast.Subscript | ast.Call):
                target = target.func if isinstance(target, ast.Call) else target.value
            yield getattr(target, "id", None)


# A trace that meets `torch.cond` must call a transform, which in turn traces. No order of layers allows that.
FILLS_IN = {"functrace.interop.higher_order": {"HIGHER_ORDER_OPERATORS"}}


def test_no_module_fills_in_another_folder_on_import():
    for name, tree in MODULES.items():
        folder = name.rpartition(".")[0]
        foreign = {
            x for x, source in imported_names(tree) if folder not in (source, source.rpartition(".")[0])
        }
        foreign -= FILLS_IN.get(name, set())
        assert (foreign - {"cached", "sizes"}).isdisjoint(changed_on_import(tree)), (
            name
        )  # `cached` registers nothing


def test_only_one_module_uses_private_names_of_torch():
    private = {name for owner in (torch, torch._C, torch.Tensor, torch.nn.Module()) for name in dir(owner)}
    for name, tree in MODULES.items():
        nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        own = {node.attr for node in nodes if isinstance(node.ctx, ast.Store)}
        own |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        used = {node.attr for node in nodes if re.fullmatch("_[a-zA-Z].*", node.attr)}
        assert layer_of(name) == "torch_internals" or not (used - own) & private, name


def test_torch_has_every_private_name_that_we_use():
    assert torch_internals.missing_names() == []


def test_common_code_imports_neither_dynamo_nor_sympy():
    script = """
import sys, functrace as ft
from benchmarks import workloads
for loss, params, data in (workloads.gpt(1, 32, 2, 2, 8, 50), workloads.mixture(100), workloads.tiny_mlp()):
    ft.jit(ft.value_and_grad(loss))(params, *data)
print(sorted({"torch._dynamo", "sympy", "cupy"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=PACKAGE.parent, text=True) == "[]\n"
