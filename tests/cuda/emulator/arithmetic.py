"""Stand-ins for CUDA's sums, products and quotients, which treat a number on the host unlike the CPU's.

They do not round it, or `alpha`, to a half type, and they divide by it through its reciprocal. A tensor on the device
is always rounded to the common dtype.
"""

import functools

import torch

from tests.cuda.emulator.operators import aten, implements

HALF = (torch.float16, torch.bfloat16)


def _is_on_host(x):
    return not torch.is_tensor(x) or x.is_cpu


def _unrounded(name, a, b, dtype, rounding_mode=None, **alpha):
    """The result in the dtype that it is computed in, or None where the CPU's kernel gives the same."""
    by_reciprocal = name == "div" and _is_on_host(b) and rounding_mode != "floor"
    if not (dtype.is_floating_point or dtype.is_complex) or not (dtype in HALF or by_reciprocal):
        return None
    if rounding_mode == "floor":
        return None
    wide = torch.promote_types(dtype, torch.float32)

    def operand(x, by_value):
        if not torch.is_tensor(x):
            x = torch.tensor(
                x, dtype={float: torch.float64, complex: torch.complex128}.get(type(x)), device="cpu"
            )
        return x.to(wide) if by_value else x.to(dtype).to(wide)

    a, b = operand(a, _is_on_host(a) and name != "div"), operand(b, _is_on_host(b))
    if not by_reciprocal:
        result = getattr(aten, name).Tensor(a, b, **alpha)
        return result.to(dtype).trunc() if rounding_mode else result
    quotient = a * b.reciprocal()
    return quotient.trunc() if rounding_mode else quotient


def _kernel(name, in_place, a, b, **options):
    """The `out=` form, which is still the CPU's, checks the call and lays out the result."""
    with torch._C.DisableTorchFunction():
        dtype = torch.result_type(a, b)
        if name == "div" and not (
            options.get("rounding_mode") or dtype.is_floating_point or dtype.is_complex
        ):
            dtype = torch.get_default_dtype()
        values = _unrounded(name, a, b, dtype, **options)
        if values is not None:
            options.pop("alpha", None)  # which need not fit a half type
        out = a if in_place else (b if _is_on_host(a) else a).new_empty(0, dtype=dtype)
        getattr(torch, name)(a, b, **options, out=out)
        return out if values is None else out.copy_(values.to(dtype))


for _name in ("add", "sub", "mul", "div"):
    for _overload in ("Tensor", "Scalar", *("Tensor_mode", "Scalar_mode") * (_name == "div")):
        for _suffix in ("", "_"):
            _run = functools.partial(_kernel, _name, bool(_suffix))
            if _overload == "Scalar" and _name in ("add", "sub"):
                _run = lambda a, b, alpha=1, run=_run: run(a, b, alpha=alpha)
            implements(f"{_name}{_suffix}.{_overload}")(_run)
implements("rsub.Tensor", "rsub.Scalar")(lambda a, b, alpha=1: _kernel("sub", False, b, a, alpha=alpha))
