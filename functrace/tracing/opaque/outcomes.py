"""Finding out what a call will return: from a meta kernel, from a run on zeros, or from the real values."""

from __future__ import annotations

import functools
import hashlib
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from functrace.errors import ConcretizationError, FunctraceError, UnsupportedError
from functrace.ir import CPU, Atom, TensorType
from functrace.ir.origin import located
from functrace.primitives.opaque import Laid, opaque
from functrace.tracing import torch_internals
from functrace.tracing.opaque.calls import Call, Outcome
from functrace.tracing.opaque.operators import Helper
from functrace.tracing.trace import Trace

# Their meta kernels describe another device's results, or none.
_MISDESCRIBED = frozenset(
    {
        "_fft_c2c",
    }
)
_READS_VALUES = frozenset({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output})


def _blank(operand: Laid, device: torch.device | str) -> Tensor:
    (shape, dtype, _), strides = operand
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True) if size)
    return torch.zeros(extent, dtype=dtype, device=device).as_strided(shape, strides)


def _from_meta_kernel(call: Call) -> Outcome:
    blanks = [_blank(operand, "meta") for operand in call.operands]
    asked = call.arguments(blanks)[1].get("device")
    device = asked or next((x.type.device for x in call.operands if x.type.device != CPU), CPU)
    outcome, _ = call.make(blanks, **{"device": "meta"} if asked else {})
    tensors = [
        Laid(type._replace(device=device) if type.device.type == "meta" else type, strides)
        for type, strides in outcome.tensors
    ]
    return Outcome(outcome.template, tuple(tensors))


def _from_zeros(call: Call) -> Outcome:
    states = {generator: generator.get_state() for generator in call.generators}
    devices = {x.type.device for x in call.operands if x.type.device.type == "cuda"}
    try:
        with torch.random.fork_rng(devices):
            return call.make([_blank(operand, operand.type.device) for operand in call.operands])[0]
    finally:
        for generator, state in states.items():
            generator.set_state(state)


@functools.lru_cache(maxsize=4096)
def from_types(call: Call) -> Outcome | str:
    """The outcome, if the operands' types decide it, and otherwise the reason why they do not."""
    own = call.signature.namespace == "aten"
    if own and not _READS_VALUES.isdisjoint(call.op.tags):
        return "its result depends on the values of its operands"
    with torch_internals.untraced(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        if own and (not call.operands or call.signature.name in _MISDESCRIBED):
            return _from_zeros(call)
        try:
            return _from_meta_kernel(call)
        except FunctraceError:
            raise
        except Exception as error:
            # Only torch's own operators are known to do no harm when they are run on made-up values.
            if not own:
                return f"it has no fake kernel that works without values ({str(error).splitlines()[0]})"
        return _from_zeros(call)


class _Probe(Helper):
    """Makes the call and gives a digest of its outcome. A guard on that lets the values themselves change."""

    results = (Laid(TensorType((), torch.int64), ()),)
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
    outcome = from_types(call)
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
