"""Passes ask a primitive for its rules. Only a rewrite that is about one primitive may ask which it has."""

import ast
import importlib
from pathlib import Path

import functrace
from functrace.ir import Primitive
from functrace.ir.atoms import PRIMITIVES

PACKAGE = Path(functrace.__file__).parent
# These define or emit primitives.
EXEMPT = ("primitives/", "tracing/lowerings/")
# Their job is algebraic identities, each of which is about a few primitives.
EXEMPT += ("compiler/simplify.py", "compiler/contractions/")
EXEMPT += ("compiler/sparse_sums.py", "compiler/nested_parts.py")
# It has the table of the primitives with C of their own.
EXEMPT += ("backends/cpu/steps.py",)
PEEPHOLES = {
    "backends/cpu/scatter.py": {
        "and",
        "broadcast",
        "check",
        "le",
        "lt",
        "permute",
        "scatter",
        "scatter_add",
        "scatter_extremum",
    },
    "backends/cpu/sparse.py": {"sampled_matmul", "sparse_matmul"},
    "backends/cpu/channels_last.py": {
        "add",
        "broadcast",
        "convolution",
        "max_pool",
        "resample",
        "resample_back",
        "slice",
        "unpool",
    },
    "backends/cpu/direct_convolutions.py": {"convolution", "convolution_input", "convolution_weight"},
    "backends/cpu/driver.py": {"reshape"},
    "backends/cpu/panels.py": {"pack_panels", "panel_matmul"},
    "backends/cuda/graphs/obstacles.py": {"broadcast", "to_device"},
    "backends/nans.py": {"where"},
    "compiler/blocks/chains.py": {"add_matmul", "matmul", "reshape"},
    "compiler/addends.py": {"add", "matmul", "reshape"},
    "compiler/budget/revolve.py": {"scan"},
    "compiler/budget/scope.py": {"materialize"},
    "compiler/budget/segments.py": {"segments", "sweep"},
    "compiler/budget/tiles.py": {"matmul"},
    "compiler/early_tapes.py": {"passes", "while"},
    "compiler/loop_products.py": {"add", "matmul", "scan", "sum"},
    "compiler/padding.py": {"concat"},
    "compiler/vector_products.py": {"matmul"},
    "compiler/budget/shared_sums.py": {"add", "matmul"},
    "compiler/grouped_heads.py": {"attention", "attention_backward", "broadcast", "reshape", "sum"},
    "functions/inspection.py": {"broadcast"},
    "reports/build.py": {"opaque"},
    "runtime/autograd/callbacks.py": {"reroute"},
    "runtime/residuals.py": {"copy"},
    "staging/autograd/accumulation.py": {"permute", "reroute"},
    "tracing/counts.py": {"sum"},
    "tracing/modes/scalar_indices.py": {"add", "broadcast", "copy", "mul", "size", "sub"},
    "tracing/wrappers/dtensors.py": {"collected", "varying"},
    "transforms/laplacian.py": {"copy", "matmul", "permute", "reshape"},
    "transforms/masked_prints.py": {"print"},
    "transforms/opaque.py": {"check"},
    "transforms/remat.py": {"copy", "name"},
    "transforms/restart.py": {"collected", "collective"},
    "transforms/safe_rows.py": {"skipped_rows"},
}


def named_primitives(source, namespace):
    """The primitives that `source` compares with or puts in a table, as objects or by their names."""

    def resolved(node):
        if isinstance(node, ast.Attribute):
            return getattr(resolved(node.value), node.attr, None)
        return namespace.get(node.id) if isinstance(node, ast.Name) else None

    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.Dict | ast.List | ast.Set | ast.Tuple | ast.MatchValue):
            values = map(resolved, ast.iter_child_nodes(node))
            yield from (value.name for value in values if isinstance(value, Primitive))
        if isinstance(node, ast.Compare) and "primitive" in ast.unparse(node):
            constants = (x.value for x in ast.walk(node) if isinstance(x, ast.Constant))
            yield from filter(PRIMITIVES.__contains__, constants)


def test_only_peepholes_name_a_primitive():
    found = {}
    for file in PACKAGE.rglob("*.py"):
        path = file.relative_to(PACKAGE).as_posix()
        if not path.startswith(EXEMPT):
            module = importlib.import_module(
                f"functrace/{path[:-3]}".replace("/", ".").removesuffix(".__init__")
            )
            if names := set(named_primitives(file.read_text(encoding="utf-8"), vars(module))):
                found[path] = names
    assert found == PEEPHOLES


def test_the_scan_sees_comparisons_tables_and_names():
    source = "e.primitive is p.sin; {p.cos: 1}; e.primitive in (p.exp,); e.primitive.name == 'log'; p.tanh(x)"
    assert set(named_primitives(source, {"p": functrace.primitives})) == {"sin", "cos", "exp", "log"}
