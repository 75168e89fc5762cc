"""Python's own arithmetic in optimizers and schedulers: `max`, `min`, `math.sqrt`, `math.pow` and `math.cos`.

Each would read a stand-in, and so leave a guard on the step count or on all the gradients. They are replaced only in
the modules that define those.
"""

from __future__ import annotations

import math
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Atom
from functrace.ir.sizes import Size
from functrace.tracing.floats import FloatTracer, as_atom, checked_power
from functrace.tracing.trace import state


def _traced(plain: Callable[..., Any], count: int, emit: Callable[..., Atom]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        trace, kinds = state.trace, set(map(type, args))
        takes_numbers = len(args) == count and not kwargs and kinds <= {FloatTracer, Size, float, int}
        varies = FloatTracer in kinds or (Size in kinds and plain not in (max, min))  # which give an int
        if trace is None or not (trace.training.is_on and takes_numbers and varies):
            return plain(*args, **kwargs)
        trace.mark()
        return FloatTracer(trace.wrap(emit(*map(as_atom, args))))

    return function


def _sqrt(x: Atom) -> Atom:
    return p.sqrt(p.check(x, ~(x < 0), ValueError, "math domain error"))


def _cos(x: Atom) -> Atom:
    return p.cos(p.check(x, p.ne(p.abs(x), math.inf), ValueError, "math domain error"))


_MATH = types.ModuleType("math")
vars(_MATH).update(
    vars(math),
    cos=_traced(math.cos, 1, _cos),
    sqrt=_traced(math.sqrt, 1, _sqrt),
    pow=_traced(math.pow, 2, checked_power),
)
# By the name of the global, with what that must have been.
REPLACEMENTS = {
    "max": (None, _traced(max, 2, lambda x, y: p.where(y > x, y, x))),
    "min": (None, _traced(min, 2, lambda x, y: p.where(y < x, y, x))),
    "math": (math, _MATH),
}


def _modules(cls: Any) -> Iterator[str]:
    for subclass in cls.__subclasses__():
        yield getattr(subclass.__init__, "__module__", "")  # Adafactor hides its own
        yield from _modules(subclass)


def patch_optimizer_math() -> Callable[[], None]:
    """Returns the undo. Only torch's modules are given new globals: another might define its own `max` later."""
    names = {
        *_modules(torch.optim.Optimizer),
        *_modules(torch.optim.lr_scheduler.LRScheduler),
    } & sys.modules.keys()
    patched = [
        (namespace, name, original, replacement)
        for module in names
        for name, (original, replacement) in REPLACEMENTS.items()
        if (namespace := vars(sys.modules[module])).get(name) is original
        if original or module.startswith("torch.")
    ]
    for namespace, name, _, replacement in patched:
        namespace[name] = replacement

    def undo() -> None:
        for namespace, name, original, replacement in patched:
            if namespace.get(name) is replacement and original:
                namespace[name] = original
            elif namespace.get(name) is replacement:
                del namespace[name]

    return undo
