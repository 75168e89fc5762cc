"""The errors that functrace raises on its own account.

Where eager torch would raise, functrace raises an instance of eager's built-in class instead.
"""

__all__ = [
    "BackendError",
    "BudgetError",
    "ConcretizationError",
    "DifferentiationError",
    "FormatError",
    "FunctraceError",
    "LeakedTracerError",
    "StructureError",
    "UnsupportedError",
]


class FunctraceError(Exception):
    """The base of every error class in this module."""


class UnsupportedError(FunctraceError, NotImplementedError):
    """The function does something that functrace cannot trace or transform."""


class ConcretizationError(FunctraceError, RuntimeError):
    """The function read a value where no single value exists."""


class LeakedTracerError(FunctraceError, RuntimeError):
    """A traced value was used outside the call that made it."""


class DifferentiationError(FunctraceError, TypeError, RuntimeError):
    """The requested derivative is not defined, as for the gradient of a non-scalar output."""


class StructureError(FunctraceError, TypeError, ValueError, RuntimeError):
    """A pytree or one of its leaves does not match the one it must mirror."""


class BackendError(FunctraceError, RuntimeError):
    """The requested backend cannot run here."""


class FormatError(FunctraceError, ValueError):
    """`load` cannot read the file: it is damaged, is from a newer release, or names code that was not given."""


class BudgetError(FunctraceError, RuntimeError):
    """No schedule was found within a `remat` budget. A budget of `minimum` bytes is accepted."""

    def __init__(self, message: str, minimum: int = 0) -> None:
        super().__init__(message)
        self.minimum = minimum
