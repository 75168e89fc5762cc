"""`remat`: the same values in less memory."""

from typing import Any

from functrace.api.execution import call_staged
from functrace.api.staging import Function, stage_call, wraps
from functrace.tracing.trace import state


def remat(f: Function) -> Function:
    """`f`, but a backward pass computes its intermediate values again instead of keeping them.

    It applies under functrace's transforms and under `.backward()`, and it nests.
    """

    @wraps(f)
    def rematerialized(*args: Any, **kwargs: Any) -> Any:
        if state.trace is not None:
            with state.trace.region(None):
                return f(*args, **kwargs)
        staged, operands = stage_call(rematerialized, args, kwargs, pass_operands=True)
        return staged.results(operands, call_staged(staged, operands))

    return rematerialized
