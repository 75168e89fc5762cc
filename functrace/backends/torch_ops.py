"""The backend with no kernels: each equation is a torch call, on any device."""

from __future__ import annotations

from functrace.backends.driver import Driver, NestedCompiler
from functrace.backends.interface import Backend
from functrace.compiler.plan import Plan


class TorchBackend(Backend):
    def require(self) -> None:
        """It runs wherever torch does."""

    def driver(self, plan: Plan, compile_nested: NestedCompiler) -> Driver:
        return Driver(plan, compile_nested)
