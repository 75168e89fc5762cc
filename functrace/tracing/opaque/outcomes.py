"""Finding out what a call will return: from a meta kernel, from a run on zeros, or from the real values."""

from __future__ import annotations

import functools
import hashlib
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from functrace import torch_internals
from functrace.errors import ConcretizationError, FunctraceError, UnsupportedError
from functrace.ir import CPU, Atom, TensorType
from functrace.ir.origin import located
from functrace.ir.random_state import RandomState
from functrace.ir.strides import dense_strides, memory_order, same_strides, span
from functrace.ir.substitution import evaluated
from functrace.ir.types import is_absent
from functrace.tracing.devices import full_device, usable
from functrace.tracing.opaque.calls import NOTHING, Call, Outcome
from functrace.tracing.opaque.operators import Helper
from functrace.tracing.trace import Trace
from functrace.transforms.opaque import StridedType, opaque

# Operators whose names hold one of these have meta kernels that give other types or strides than eager does.
_MISDESCRIBED = (
    *("_fft_", "_linalg_svd", "linalg_eig.", "linalg_solve_triangular", "nonzero_static"),
    *(
        "batch_norm",
        "layer_norm",
        "group_norm",
        "embedding_bag",
        "max_unpool",
        "nll_loss2d",
        "channel_shuffle",
    ),
    *("soft_margin_loss", "heaviside", "ldexp", "native_dropout_backward"),
)
_READS_VALUES = frozenset({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output})


def _blank(operand: StridedType, device: torch.device | str) -> Tensor:
    (shape, dtype, _), strides = operand
    if device == "meta":
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return torch.zeros(span(shape, strides), dtype=dtype, device=device).as_strided(shape, strides)


def _device_of(call: Call, blanks: Sequence[Tensor]) -> tuple[torch.device, bool]:
    """Where the results are, and whether the call names that."""
    asked = call.arguments(blanks)[1].get("device")
    found = next((x.type.device for x in call.operands if x.type.device != CPU), CPU)
    return full_device(asked or found), asked is not None


def _moved(outcome: Outcome, source: str, device: torch.device) -> Outcome:
    tensors = [
        StridedType(type._replace(device=device) if type.device.type == source else type, strides)
        for type, strides in outcome.tensors
    ]
    return Outcome(outcome.template, tuple(tensors))


def _from_meta_kernel(call: Call) -> Outcome:
    blanks = [_blank(operand, "meta") for operand in call.operands]
    device, asked = _device_of(call, blanks)
    return _moved(call.make(blanks, **{"device": "meta"} if asked else {})[0], "meta", device)


def _from_zeros(call: Call) -> Outcome:
    blanks = [_blank(operand, usable(operand.type.device)) for operand in call.operands]
    device, asked = _device_of(call, blanks)
    devices = filter(torch_internals.has_default_generator, [CPU, usable(device)])
    with RandomState([*devices, *call.generators]).replayed():
        if is_absent(device):
            return _moved(call.make(blanks, **{"device": CPU} if asked else {})[0], "cpu", device)
        return call.make(blanks)[0]


def _is_better_run(call: Call) -> bool:
    """Whether zeros tell more than the meta kernel. On an absent device, they would only tell of the CPU."""
    if not call.operands or call.signature.outs:
        return True
    # Autocast does not reach into a meta kernel.
    is_doubtful = call.autocast or any(part in str(call.op) for part in _MISDESCRIBED)
    return bool(is_doubtful) and not any(is_absent(x.type.device) for x in call.operands)


@functools.lru_cache(maxsize=4096)
def from_types(call: Call) -> Outcome | str:
    """The outcome, if the operands' types decide it, and otherwise the reason why they do not."""
    if not call.signature.returns and not call.written:
        return NOTHING
    own = not call.is_custom
    if own and not _READS_VALUES.isdisjoint(call.op.tags):
        return "its result depends on the values of its operands"
    # Only torch's own operators are known to do no harm when they are run on made-up values.
    methods = [_from_meta_kernel, _from_zeros] if own else [_from_meta_kernel]
    if _is_better_run(call):
        methods.reverse()
    errors: list[Exception] = []
    with torch_internals.untraced(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for method in methods:
            try:
                return method(call)
            except FunctraceError:
                raise
            except Exception as error:
                errors.append(error)
    if own and not any(isinstance(error, NotImplementedError) for error in errors):
        raise errors[0]
    reason = str(errors[0]).partition("\n")[0]
    return f"no meta or fake kernel tells what it returns ({reason})"


def symbolic_outcome(call: Call) -> Outcome | None:
    """For a call with symbolic sizes, if its meta kernel can compute with those.

    The kernel leaves guards like any other code. It must agree with the outcome for the sizes at hand, and each run
    checks its answer again.
    """
    example = None if call.is_custom or call.written else from_types(evaluated(call))
    if example is NOTHING:
        return NOTHING
    if not isinstance(example, Outcome) or not example.tensors:
        return None
    with torch_internals.untraced(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        try:
            with torch_internals.with_python_kernels():
                found = _from_meta_kernel(call)
        except Exception:
            return None
    shapes = [[x.type.shape for x in outcome.tensors] for outcome in (evaluated(found), example)]
    if found.template != example.template or shapes[0] != shapes[1]:
        return None
    tensors = []
    for (type, strides), known in zip(found.tensors, example.tensors, strict=True):
        if not same_strides(known.type.shape, evaluated(strides), known.strides):
            strides = dense_strides(type.shape, memory_order(known.strides))
        tensors.append(StridedType(known.type.with_shape(type.shape), strides))
    return Outcome(example.template, tuple(tensors))


class _Probe(Helper):
    """Makes the call and gives a digest of its outcome. A guard on that lets the values themselves change."""

    results = (StridedType(TensorType((), torch.int64), ()),)
    outcome: Outcome

    def __init__(self, call: Call) -> None:
        self.call, self.operands = call, call.operands

    def run(self, *operands: Tensor) -> list[Tensor]:
        self.outcome = self.call.run(operands)[0]
        text = repr((self.outcome.template, [tensor.type for tensor in self.outcome.tensors]))
        digest = hashlib.blake2b(text.encode(), digest_size=7).digest()
        return [torch.tensor(int.from_bytes(digest), device=CPU)]

    def __str__(self) -> str:
        return f"outcome_of_{self.call.op}"


def find_outcome(trace: Trace, call: Call, operands: Sequence[Atom]) -> Outcome:
    # A custom operator's fake kernel can be registered, or replaced, at any time.
    outcome = from_types.__wrapped__(call) if call.is_custom else from_types(call)
    if isinstance(outcome, Outcome):
        return outcome
    problem = f"{call.op} must run while tracing, because {outcome}."
    if torch.Tag.nondeterministic_seeded in call.op.tags:
        advice = "It draws random numbers, so it cannot run twice. Give it a fake kernel with register_fake."
        raise UnsupportedError(located(problem, advice=advice))
    probe = _Probe(call)
    try:
        trace.concrete(opaque(*operands, op=probe))
    except ConcretizationError as error:
        raise ConcretizationError(f"{problem} {error}") from None
    return probe.outcome
