"""Imports point one way, and stay light."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import functrace
from functrace.tracing import torch_internals

PACKAGE = Path(functrace.__file__).parent
MAY_IMPORT = {
    "ir": set(),
    "primitives": {"ir"},
    "transforms": {"ir", "primitives"},
    "tracing": {"ir", "primitives", "transforms"},
    "compiler": {"ir", "primitives", "transforms"},
    "backends": {"ir", "primitives", "transforms", "compiler"},
    "reports": {"ir", "compiler"},
}


def imported_layers(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = ((prefix + alias.name).split(".") for alias in node.names)
            yield from (path[1] for path in paths if path[0] == "functrace")


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_one_way(layer):
    for file in (PACKAGE / layer).rglob("*.py"):
        assert set(imported_layers(file)) <= MAY_IMPORT[layer] | {layer, "errors"}, file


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
