"""When two results count as the same. The tolerances follow from the dtype alone."""

from collections.abc import Callable
from typing import Any

import optree
import torch

# (relative, absolute): the defaults of torch.testing.assert_close
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}
# Another order of summation errs differently. It may err this many times as much as eager does.
_SLACK = 4
_WIDER = {
    **dict.fromkeys([torch.float16, torch.bfloat16, torch.float32], torch.float64),
    torch.complex64: torch.complex128,
}


def widened(tree: Any) -> Any:
    def widen(x: Any) -> Any:
        if torch.is_tensor(x):
            return x.to(_WIDER.get(x.dtype, x.dtype))
        return _WIDER.get(x, x) if isinstance(x, torch.dtype) else x

    return optree.tree_map(widen, tree)


def _real(x: torch.Tensor) -> torch.Tensor:
    x = x.detach().resolve_conj()
    return torch.view_as_real(x) if x.is_complex() else x


def _agree(
    ours: Any, eager: Any, exact: Callable[[], Any], is_derivative: bool, coarsest: torch.dtype | None
) -> torch.Tensor:
    if not (eager.is_floating_point() or eager.is_complex()):
        return ours == eager
    rtol, atol = _TOLERANCES[_real(eager).dtype]
    unit = max(torch.finfo(dtype).eps for dtype in (_real(eager).dtype, coarsest) if dtype)
    ours, eager = _real(ours).double(), _real(eager).double()
    close = torch.isclose(ours, eager, rtol, atol, equal_nan=True)
    if is_derivative:
        close |= eager.isnan() & ours.isfinite()  # eager's zero times an infinity
    if close.all() or not torch.is_tensor(wide := exact()) or _real(wide).shape != eager.shape:
        return close
    wide = _real(wide).double()
    largest = lambda x: x.abs().nan_to_num(0, 0).max().item()
    if largest(eager - wide) > unit**0.5 * max(largest(wide), 1):  # other draws, or across a step
        return close
    allowed = _SLACK * max(largest(eager - wide), unit * largest(wide))
    return close | ((ours - wide).abs() <= allowed)


def difference(
    ours: Any,
    eager: Any,
    exact: Callable[[], Any],
    by_type: bool,
    is_derivative: bool,
    coarsest: torch.dtype | None = None,
) -> str:
    """How `ours` differs from `eager`, or "". `exact` gives eager's result in float64, or None.

    `coarsest` is a half type that results of any dtype may have been rounded to on the way.
    """
    (got, got_tree), (wanted, wanted_tree) = optree.tree_flatten(ours), optree.tree_flatten(eager)
    if got_tree != wanted_tree:
        return f"{got_tree} where eager gives {wanted_tree}"
    for position, (x, y) in enumerate(zip(got, wanted, strict=True)):
        if isinstance(x, float | complex) and type(x) is type(y):
            x, y = torch.tensor(x, dtype=torch.complex128), torch.tensor(y, dtype=torch.complex128)
        if not (torch.is_tensor(x) and torch.is_tensor(y)):
            if type(x) is not type(y) or not (x is y or x == y):
                return f"{x!r} where eager gives {y!r}"
        elif (x.shape, x.dtype, x.layout, x.device) != (y.shape, y.dtype, y.layout, y.device):
            return f"{x.dtype}{list(x.shape)} where eager gives {y.dtype}{list(y.shape)}"
        elif not by_type:
            leaf = lambda position=position: (optree.tree_leaves(exact()) or [None] * len(got))[position]
            bad = ~_agree(x, y, leaf, is_derivative, coarsest)
            if bad.any():
                first = [_real(tensor)[bad][0].item() for tensor in (x, y)]
                return (
                    f"leaf {position}: {first[0]} where eager gives {first[1]} ({bad.sum()} of {bad.numel()})"
                )
    return ""
