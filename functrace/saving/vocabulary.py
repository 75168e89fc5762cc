"""All that a file can name, besides primitives and operators. A name that has been released must keep its meaning.

A record is written as its fields, by name. So a class may move, and may gain a field that has a default. After
any other change, its `make` here must still take the old fields. The files in `tests/releases/` hold all of these.
"""

from __future__ import annotations

import builtins
import dataclasses
import re
import string
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from functrace import errors, policies, torch_internals
from functrace.functions.primitives import UserPrimitive
from functrace.ir import Primitive, Region
from functrace.primitives import collectives, indexing, pooling, printing, random
from functrace.primitives.convolution import Sliding
from functrace.primitives.rules import Batching
from functrace.staging.stage import FRONTEND
from functrace.staging.staged import Computed
from functrace.torch_internals.cudnn import Network
from functrace.tracing.lowerings import random as samplers
from functrace.tracing.opaque import batches, calls, operators, pullbacks
from functrace.transforms import custom_rules, linear_solve, roots
from functrace.transforms.opaque import StridedType

# Whether a string may stand in some place.
Text = Callable[[str], object]


def any_text(_: str) -> bool:
    """For a place whose strings are only shown, compared, or passed to a function as values."""
    return True


def _no_text(_: str) -> bool:
    """For a place that holds records or programs."""
    return False


def _matching(pattern: str) -> Text:
    return re.compile(pattern, re.ASCII).fullmatch


def _is_plain_format(text: str) -> bool:
    """`str.format` would follow the attributes and items in a field, to any object in the process."""
    fields = ((name, spec or "") for _, name, spec, _ in string.Formatter().parse(text) if name is not None)
    return all(re.fullmatch(r"\d*|size", name) and "{" not in spec for name, spec in fields)


_NAME = _matching(r"[\w. ]+")

# Numbers are written into generated code. So strings, and the programs that hold some, are refused in all parameters
# and fields but those that are listed here and in RECORDS, none of which any generator writes.
TEXT_PARAMETERS: dict[str, Text] = {
    "advice": any_text,
    "api": _NAME,
    "arguments": _matching("(uniform|normal|bernoulli|exponential|random|cauchy|log_normal|geometric)_"),
    "backward": _no_text,
    "kernel": _matching("cpu|math|flash|efficient|cudnn"),
    "layout": _matching("coo|csr|csc"),
    "message": _is_plain_format,
    "mode": _matching("reduced|complete|r"),
    "name": any_text,
    "names": any_text,
    "network": _no_text,
    "of": _NAME,
    "op": _no_text,
    "reason": any_text,
    "rule": _no_text,
    "system": _no_text,
    "template": _no_text,
}


def text_in(primitive: Primitive, parameter: str, is_program: bool) -> Text | None:
    """A user's primitive gives its parameters to nothing but its own rules."""
    if isinstance(primitive, UserPrimitive) or (is_program and primitive.nests):
        return any_text
    return TEXT_PARAMETERS.get(parameter)


class Record(NamedTuple):
    """`fields` gives those of an instance of `cls`, and `make` takes them by keyword."""

    cls: type
    fields: Callable[[Any], dict[str, Any]]
    make: Callable[..., Any]
    text: dict[str, Text]


def _record(cls: Any, *nested: str, omit: tuple[str, ...] = (), make: Any = None, **text: Text) -> Record:
    """For a named tuple or a dataclass. The `nested` fields hold records or programs with strings in them."""
    names = [x.name for x in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else cls._fields

    def fields(value: Any) -> dict[str, Any]:
        return {name: getattr(value, name) for name in names if name not in omit}

    return Record(cls, fields, make or cls, dict.fromkeys(nested, _no_text) | text)


def _call(op: Any, **fields: Any) -> calls.Call:
    return calls.Call(op, torch_internals.signature_of(op), **fields)


def _failed_derivative(description: str) -> custom_rules.FailedDerivative:
    message = f"A derivative rule could not be traced before the program was saved. {description}"
    return custom_rules.FailedDerivative(errors.DifferentiationError(message), description)


RECORDS: dict[str, Record] = {
    # Parameters of primitives
    "IndexMessage": _record(indexing._Message, text=_is_plain_format),
    "Network": _record(Network, kind=_matching("lstm|gru|rnn_tanh|rnn_relu")),
    "PlaneKernel": _record(
        pooling.PlaneKernel, name=_matching(r"_?((adaptive_)?(avg|max)_pool|upsample_)\w+")
    ),
    "Sliding": _record(Sliding),
    "Template": _record(printing.Template, text=_is_plain_format),
    # Custom derivatives
    "Backward": _record(custom_rules.Backward, "variants", name=any_text),
    "BatchedDerivative": _record(custom_rules._BatchedDerivative, "primal", "rule", "batching"),
    "Batching": _record(Batching, randomness=_matching("error|same|different")),
    "CustomRule": _record(custom_rules.CustomRule, "derivative", name=any_text),
    "FailedDerivative": _record(
        custom_rules.FailedDerivative, omit=("error",), make=_failed_derivative, description=any_text
    ),
    "JvpDerivative": _record(custom_rules.JvpDerivative, "program"),
    "LinearSystem": _record(linear_solve.LinearSystem, "matvec", "transposed", name=any_text),
    "RootDerivative": _record(roots.RootDerivative, "function", "solve"),
    "Transposed": _record(linear_solve.Transposed, "matvec", "solve"),
    "Variant": _record(custom_rules.Variant, "program"),
    "VjpDerivative": _record(custom_rules.VjpDerivative, "forward", "backward"),
    # Opaque operators
    "Batched": _record(batches.Batched, "source"),
    "Call": _record(calls.Call, "template", omit=("signature",), make=_call, keywords=_NAME, autocast=_NAME),
    "Constant": _record(
        calls._Constant, omit=("text",), make=lambda value: calls._frozen(value, id), value=any_text
    ),
    "Drawn": _record(operators.Drawn, "source", omit=("effects",)),
    "Hole": _record(calls._Hole),
    "Outcome": _record(calls.Outcome, "template"),
    "Pullback": _record(pullbacks.Pullback, "source", omit=("effects",)),
    "StridedType": _record(StridedType),
    "TorchOperator": _record(
        operators.TorchOperator,
        "call",
        "outcome",
        omit=("formulas", "revision"),
        make=lambda call, outcome: operators.TorchOperator(call, outcome, FRONTEND.formulas),
    ),
    # remat
    "NamedPolicy": Record(
        policies._Named,
        lambda policy: {"names": tuple(sorted(policy.names))},
        lambda names: policies.save_only_these_names(*names),
        {"names": any_text},
    ),
    "Region": _record(Region, "policy"),
    # The leaves of arguments and results
    "Computed": _record(Computed),
    "Shape": Record(torch.Size, lambda shape: {"sizes": tuple(shape)}, lambda sizes: torch.Size(sizes), {}),
    "Slice": Record(slice, lambda x: {"parts": (x.start, x.stop, x.step)}, lambda parts: slice(*parts), {}),
}


def _errors(module: Any) -> dict[str, type]:
    return {name: x for name, x in vars(module).items() if isinstance(x, type) and issubclass(x, Exception)}


# The objects that are written as a name.
CONSTANTS: dict[str, Any] = {
    **{
        str(x): x for x in vars(torch).values() if type(x) in (torch.dtype, torch.layout, torch.memory_format)
    },
    **_errors(builtins),
    **_errors(errors),
    "LinAlgError": torch.linalg.LinAlgError,
    "list": list,
    "tuple": tuple,
    "policy.dots": policies.dots_saveable,
    "policy.everything": policies.everything_saveable,
    "policy.nothing": policies.nothing_saveable,
    "sampler.bernoulli": random.bernoulli,
    "sampler.binomial": samplers.binomial,
    "sampler.fill": random.fill,
    "sampler.multinomial": samplers.multinomial,
    "sampler.permutation": samplers.permutation,
    "sampler.poisson": samplers.poisson,
}


def is_portable(primitive: Primitive) -> bool:
    """Collectives are for one process of one job. What only the compiler emits is in no file, and may change freely."""
    others = ("functrace.compiler", "functrace.backends", "functrace.transforms.passes", collectives.__name__)
    return not primitive.infer.__module__.startswith(others)


def is_safe(op: Any) -> bool:
    """Whether one of ATen's operators only computes on its operands, as those in a trace do."""
    try:
        op.has_kernel_for_dispatch_key(torch.DispatchKey.CPU)
    except RuntimeError:  # it is TorchScript's, as `aten::save` is
        return False
    signature = torch_internals.signature_of(op)
    return not (
        signature.returns_alias or torch.Tag.inplace_view in op.tags or "filename" in signature.arguments
    )
