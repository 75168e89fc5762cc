"""Writes the API reference and the promotion tables from the code. Run it with `make docs`."""

import inspect
import re
from pathlib import Path

import torch

import functrace as ft
from functrace.ir.types import DTYPE_NAMES
from functrace.testing import strategies

DOCS = Path(__file__).parent
OPERATORS = {
    "`x + x`, and most others": lambda x: x + x,
    "`x / x`, `sin`, `exp`, `sqrt`, ...": lambda x: x / x,
    "`x == x`, other comparisons": lambda x: x == x,
    "`abs`": torch.abs,
    "`sum`, `prod`, `cumsum`": torch.sum,
    "`mean`": torch.mean,
}


def public_names():
    return [*exported(ft), *exported(strategies)]  # which `import functrace` leaves out


def exported(module):
    """(dotted name, value) for `module`, for what it exports, and then likewise for the modules among that."""
    members = [(f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__]
    yield module.__name__, module
    for name, value in sorted(members, key=lambda member: member[0].lower()):
        if not inspect.ismodule(value):
            yield name, value
            # Of a class, only a wrapper's methods are for users. Those of the IR are for its passes.
            if inspect.isclass(value) and value.__module__.startswith("functrace.api"):
                yield from ((f"{name}.{key}", x) for key, x in vars(value).items() if is_method(key, x))
    for _, value in members:
        if inspect.ismodule(value):
            yield from exported(value)


def is_method(name, value):
    return inspect.isfunction(value) and not name.startswith("_")


def is_type_alias(value):
    return hasattr(value, "__origin__")


def signature(value):
    if inspect.isclass(value) and issubclass(value, Exception):
        return f"({', '.join(base.__name__ for base in value.__bases__)})"
    parameters = inspect.signature(value).parameters.values()
    plain = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(plain)))


def prose(value):
    """A docstring as Markdown. A paragraph that is laid out in columns or indented stays as it is."""
    paragraphs = inspect.getdoc(value).split("\n\n")
    return "\n\n".join(f"```text\n{text}\n```" if "  " in text else text for text in paragraphs)


def entry(name, value):
    if inspect.ismodule(value):
        return f"## {name}\n\n{prose(value)}"
    short = name.removeprefix("functrace.")
    if is_type_alias(value):
        return f"### {short}\n\nThe type `{re.sub(r'[a-z_.]+[.]', '', str(value))}`."
    keyword = "class " if inspect.isclass(value) else ""
    return f"### {short}\n\n`{keyword}{name.rpartition('.')[2]}{signature(value)}`\n\n{prose(value)}"


def reference():
    head = "# API reference\n\nThese are all the public names. `make docs` writes this page from their docstrings."
    return "\n\n".join([head, *(entry(*item) for item in public_names())]) + "\n"


def table(rows, columns, cell):
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    lines += [[f"**{name}**", *(cell(row, x) for x in columns.values())] for name, row in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def promoted(*operands):
    # From torch 2.14 there is one more, which the page describes.
    return DTYPE_NAMES.get(ft.result_type(*operands), "c64")


def operator_result(operator, dtype):
    try:
        return DTYPE_NAMES[ft.eval_shape(operator, torch.ones(2, dtype=dtype)).dtype]
    except RuntimeError:
        return "error"


def promotion():
    dtypes = {name: dtype for dtype, name in DTYPE_NAMES.items()}
    numbers = {"`True`": True, "`1`": 1, "`1.0`": 1.0, "`1j`": 1j}
    scalars = {f"0-dim {name}": ft.TensorType((), dtypes[name]) for name in ("i32", "f16", "f64", "c128")}
    common = {name: dtypes[name] for name in ("bool", "u8", "i32", "f16", "bf16", "f32", "c64")}
    tables = {
        "tensors": table(dtypes, dtypes, promoted),
        "scalars": table(dtypes, numbers | scalars, promoted),
        "operators": table(OPERATORS, common, operator_result),
    }
    text = (DOCS / "promotion.md").read_text(encoding="utf-8")
    return re.sub(r"(<!-- (\w+) -->\n)(\|.*\n)*", lambda found: f"{found[1]}{tables[found[2]]}\n", text)


PAGES = {"api.md": reference, "promotion.md": promotion}

if __name__ == "__main__":
    for name, write in PAGES.items():
        (DOCS / name).write_text(write(), encoding="utf-8")
