"""ATen operators in terms of primitives, one family to a file. Every file here is imported."""

import importlib
import pkgutil

from functrace.tracing.lowerings.registry import Lowering, Strided, accepts_float_tracers, find_lowering

__all__ = ["Lowering", "Strided", "accepts_float_tracers", "find_lowering"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
