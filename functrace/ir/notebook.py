"""What functrace asks of IPython, which it never imports."""

import sys
from typing import Any


def shell() -> Any:
    """The running IPython shell, or None."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython and get_ipython()


def cell_name(file: str) -> str | None:
    """Such as "In[3]", if `file` is the made-up name of a cell."""
    name_of = getattr(getattr(shell(), "compile", None), "format_code_name", None)
    label = name_of and name_of(file)
    return label[1] if label else None
