"""Primitives that users define, with rules that are written in torch and traced when a pass needs them."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from functrace import torch_internals
from functrace.compiler.kinds import is_pointwise
from functrace.compiler.simplify import simplify
from functrace.errors import DifferentiationError, StructureError, UnsupportedError
from functrace.ir import (
    Atom,
    Equation,
    Literal,
    Primitive,
    Program,
    Shape,
    TensorType,
    Var,
    build_program,
    inline,
)
from functrace.ir.origin import located, user_location
from functrace.ir.primitive import Rules
from functrace.ir.program import current_builder
from functrace.ir.sizes import Size
from functrace.ir.substitution import is_symbolic, substituted
from functrace.ir.types import INEXACT, ORDERED
from functrace.primitives.rules import Batching, Linear, Tangent, dense
from functrace.runtime.apply import apply
from functrace.runtime.operands import needs_grad_fn, resolved, without_subclasses
from functrace.staging.stage import stage
from functrace.staging.tracebacks import user_facing
from functrace.staging.wrappers import Function
from functrace.state.inputs import Inputs
from functrace.tracing.floats import concrete
from functrace.tracing.monitoring import note_setting
from functrace.tracing.opaque.calls import unshared
from functrace.tracing.opaque.formulas import apart
from functrace.tracing.symbolic import fix_sizes
from functrace.tracing.trace import Trace, is_scalar_operand, state
from functrace.tracing.tracer import type_of
from functrace.transforms.bodies import build_body, inline_here, types_of
from functrace.transforms.flags import Flags, merged, place, present, reject, select
from functrace.transforms.scan import rows_of, scan
from functrace.transforms.vmap import emit_batched

Params = dict[str, Any]
_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device)
_UNREADABLE = "the rule of a primitive is traced for all values at once"
_MAX_TRACED = 256


class _State(threading.local):
    is_in_rule = False
    checking: tuple[Primitive, ...] = ()  # rules may call each other's primitives


_state = _State()


class _Request(NamedTuple):
    """One rule, for operands of `types`. `flags` mark those that are linear, or batched."""

    rule: str
    types: tuple[TensorType, ...]
    params: tuple[tuple[str, Any], ...]
    spelling: str
    flags: Flags = ()
    batch_size: int = 0


class _Traced(NamedTuple):
    """`program` gives only those of the rule's results that are not None."""

    program: Program
    present: Flags


def _spelling(params: Params) -> str:
    """It keeps 1, 1.0 and True apart, and 0.0 and -0.0."""
    return repr(params)


def _scalars(types: Iterable[TensorType]) -> tuple[TensorType, ...]:
    return tuple(type.with_shape(()) for type in types)


def _over(shape: Shape, program: Program, operands: Sequence[Atom]) -> list[Atom]:
    """Emit a program of scalars for each element of `operands`."""
    if not shape:
        return inline_here(program, operands)
    rows = [x.type.with_shape(shape[1:]) for x in operands]
    batching = Batching(shape[0])
    results = emit_batched(build_program(rows, lambda *xs: _over(shape[1:], program, xs)), operands, batching)
    return batching.lift_all(results, [x.ndim == len(shape) for x in results])


def _shown(value: Any) -> str:
    return str(type_of(value)) if isinstance(value, torch.Tensor) else type(value).__name__


class UserPrimitive(Primitive):
    """It is known by its identity and is in no table, so another of the same name shares no cache with it."""

    def __init__(self, name: str, rules: dict[str, Function | None], multiple: bool) -> None:
        if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
            raise ValueError(located(f"A primitive's name must be an ASCII identifier, not {name!r}."))
        for kind, rule in rules.items():
            if not callable(rule) and (rule is not None or kind in ("type_rule", "implementation")):
                raise TypeError(
                    located(f"The {kind} of {name} must be a function, not {type(rule).__name__}.")
                )
        self._rules: dict[str, Any] = rules
        self._traced: dict[_Request, _Traced] = {}
        self._inputs, self._revision = Inputs(), 0
        self._changes = 0  # the revisions for which a change was seen
        self._revision_getter = self._current_revision  # a guard holds it weakly
        self._is_pointwise = has_scalar = rules["scalar"] is not None
        Rules.__init__(
            self,
            name,
            self._infer,
            self._run,
            jvp=self._jvp if rules["jvp"] or not has_scalar else None,
            transpose=self._transpose if rules["transpose"] or not has_scalar else None,
            batch=self._batch,
            expand=self._expand if has_scalar else None,
            multiple=multiple,
            elementwise=has_scalar and not multiple,
        )

    def __post_init__(self) -> None:
        Rules.__post_init__(self)

    def key(self, params: Params) -> Iterable[Hashable]:
        return _spelling(params), self._revision

    # Calls

    @user_facing
    def __call__(self, /, *operands: Any, **params: Any) -> Any:
        if operands and isinstance(operands[0], Atom):  # from a pass
            return super().__call__(*operands, **params)
        for operand in operands:
            if not isinstance(operand, torch.Tensor):
                message = f"The operands of {self.name} must be tensors, not {type(operand).__name__}."
                raise TypeError(located(message, advice="Pass anything else by keyword, as a parameter."))
        params = {name: self._parameter(name, params[name]) for name in sorted(params)}
        if self._is_pointwise and len(operands) != 1:
            operands = self._aligned(operands)
        if state.trace is None and not needs_grad_fn(operands):
            with torch_internals.without_autocast():
                results = self.listed(self._run(*without_subclasses(resolved(operands)), **params))
        else:
            results = apply(self._program(operands, params), operands)
        return tuple(results) if self.multiple else results[0]

    def _parameter(self, name: str, value: Any) -> Any:
        value = int(value) if type(value) is Size else concrete(value)
        if type(value) in (tuple, list, torch.Size):
            return tuple(self._parameter(name, item) for item in value)
        if type(value) not in _PLAIN:
            message = f"The parameter {name} of {self.name} cannot be a {type(value).__name__}."
            advice = (
                "Use numbers, strings, dtypes, devices, None and tuples of those. Pass tensors by position."
            )
            raise TypeError(located(message, advice=advice))
        if name in ("self", "primitive") or (name == "shape" and self._is_pointwise):
            raise TypeError(located(f"A parameter of {self.name} cannot be named {name!r}."))
        return value

    def _aligned(self, operands: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        if len({x.device for x in operands}) != 1:
            message = f"{self.name} has a scalar expression, so it takes one or more operands on one device."
            raise StructureError(located(message))
        return torch.broadcast_tensors(*operands)

    def _program(self, operands: Sequence[torch.Tensor], params: Params) -> Program:
        trace = state.trace
        if trace and not self._is_pointwise:
            fix_sizes(trace, operands)
        types = [trace.read(x).type if trace else TensorType.of(x) for x in operands]
        self._infer(*types, **params)
        self.count_changes()
        if self._is_pointwise and not _state.is_in_rule:  # so that a bad expression fails at this line
            self._rule("scalar", _scalars(types), params)
        return build_body([types], lambda atoms: self.bind(atoms, params), self.name, user_location())

    def count_changes(self) -> int:
        """How often what its rules read has changed. A `jit` that is tracing watches for the next time."""
        self._current_revision()
        note_setting(f"something that a rule of {self.name} reads", self._revision_getter)
        return self._changes

    def _current_revision(self) -> int:
        """It grows when Python state has changed that a rule has read, and is part of every cache's key.

        `jit` asks on each call, since a rule may be traced long after the function, as in a backward pass.
        """
        if self not in (outer := _state.checking):
            _state.checking = (*outer, self)
            try:
                if (has_changed := self._inputs.have_changed()) or not self._inputs.is_complete:
                    self._changes += has_changed
                    self._traced, self._inputs, self._revision = {}, Inputs(), self._revision + 1
            finally:
                _state.checking = outer
        return self._revision

    # The rules that passes call

    def _result_types(self, types: Sequence[TensorType], params: Params) -> list[TensorType]:
        given = self._rules["type_rule"](*(_scalars(types) if self._is_pointwise else types), **params)
        is_sequence = isinstance(given, tuple | list) and not isinstance(given, TensorType)
        results = list(given) if is_sequence else [given]
        if is_sequence != self.multiple or not all(map(_is_type, results)):
            wanted = "a sequence of TensorTypes" if self.multiple else "a TensorType(shape, dtype, device)"
            advice = "For several results, pass multiple_results=True." * (is_sequence and not self.multiple)
            message = f"The type rule of {self.name} must return {wanted}, not {given!r}."
            raise StructureError(located(message, advice=advice))
        if self._is_pointwise and any(x.shape or x.device != types[0].device for x in results):
            message = (
                f"{self.name} has a scalar expression, so its type rule must keep the shape and the device."
            )
            raise StructureError(located(message))
        return [x.with_shape(types[0].shape if self._is_pointwise else x.shape) for x in results]

    def _infer(self, /, *types: TensorType, **params: Any) -> Any:
        return self.unlisted(self._result_types(types, params))

    def _checked(
        self,
        rule: str,
        given: Any,
        wanted: Sequence[TensorType | None],
        is_sequence: bool,
        may_lack: bool = False,
    ) -> list[Any]:
        """What a rule has returned, as a list. It has None wherever no type is wanted."""
        if is_sequence and not (isinstance(given, tuple | list) and len(given) == len(wanted)):
            message = (
                f"The {rule} of {self.name} must return a sequence of {len(wanted)}, not {_shown(given)}"
            )
            raise StructureError(
                located(message + (f" of {len(given)}." if isinstance(given, tuple | list) else "."))
            )
        results = [
            x if type else None for x, type in zip(given if is_sequence else [given], wanted, strict=True)
        ]
        for x, type in zip(results, wanted, strict=True):
            if type and not (type_of(x) == type if isinstance(x, torch.Tensor) else may_lack and x is None):
                message = f"The {rule} of {self.name} returned {_shown(x)}, where {type} was expected."
                raise StructureError(located(message, advice="The primitive's type rule decides that."))
        return results

    def _run(self, /, *operands: torch.Tensor, **params: Any) -> Any:
        """Kernels trust a result's type and strides, and the plan may write to its memory."""
        wanted = self._result_types(list(map(TensorType.of, operands)), params)
        given = [x.detach() for x in operands]
        watched = [(x, torch_internals.version_of(x)) for x in given if not x.is_inference()]
        with torch.no_grad():
            returned = self._rules["implementation"](*given, **params)
            if any(torch_internals.version_of(x) != version for x, version in watched):
                raise UnsupportedError(
                    located(f"The implementation of {self.name} has written to an operand.")
                )
            results = resolved(self._checked("implementation", returned, wanted, self.multiple))
            # Memory from NumPy may be an operand's, under another storage.
            own = [x.detach() if x.untyped_storage().resizable() else x.clone() for x in results]
            return self.unlisted(unshared([x.contiguous() for x in own], operands))

    def _expand(self, /, *operands: Atom, **params: Any) -> Any:
        program = self._rule("scalar", _scalars(types_of(operands)), params).program
        return self.unlisted(_over(operands[0].shape, program, operands))

    def _emit(
        self,
        rule: str,
        types: Sequence[TensorType],
        params: Params,
        inputs: Sequence[Atom],
        flags: Flags = (),
    ) -> list[Tangent]:
        """Only a primitive with a scalar expression can have symbolic sizes. Its rules then get scalars."""
        is_lifted = is_symbolic(types)
        program, found = self._rule(rule, _scalars(types) if is_lifted else types, params, flags)
        return place(_over(types[0].shape if is_lifted else (), program, inputs), found)

    def _missing(self, rule: str, why: str) -> DifferentiationError:
        advice = f"Pass {rule}= to functrace.extend.Primitive."
        message = f"{self.name} has no {rule} rule, which {why}."
        return DifferentiationError(located(message, current_builder().origin.location, advice))

    def _jvp(
        self, tangents: Sequence[Tangent], operands: Sequence[Atom], result: Any, /, **params: Any
    ) -> Any:
        if self._rules["jvp"] is None:
            raise self._missing("jvp", "its derivative needs")
        seeds = [dense(dx, x) for dx, x in zip(tangents, operands, strict=True) if x.dtype in INEXACT]
        return self.unlisted(
            self._emit("jvp", types_of(operands), params, [*seeds, *operands, *self.listed(result)])
        )

    def _transpose(self, cotangent: Any, operands: Sequence[Atom], /, **params: Any) -> list[Tangent]:
        if self._rules["transpose"] is None:
            raise self._missing("transpose", "reverse mode needs where it is applied to a tangent")
        types, linear = types_of(operands), tuple(isinstance(x, Linear) for x in operands)
        pairs = zip(self.listed(cotangent), self._result_types(types, params), strict=True)
        seeds = [dense(ct, Var(type)) for ct, type in pairs if type.dtype in INEXACT]
        return self._emit("transpose", types, params, [*seeds, *reject(operands, linear)], linear)

    def _batch(
        self, batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], /, **params: Any
    ) -> Any:
        size = batching.size
        if self._is_pointwise:
            return self.unlisted(self.bind(batching.lift_all(operands, batched), params))
        # A rule fixes the size of the batch, and after the trace it is too late for that.
        if self._rules["batch"] and (type(size) is not Size or size.symbols.is_open):
            rows = [x.type.with_shape(x.shape[flag:]) for x, flag in zip(operands, batched, strict=True)]
            traced = self._rule("batch", substituted(rows, int), params, tuple(batched), int(size))
            return self.unlisted(inline_here(traced.program, operands))

        def step(shared: list[Atom], rows: list[Atom]) -> Sequence[Atom]:
            return self.bind(merged(rows, shared, batched), params)

        shared, stacks = reject(operands, batched), select(operands, batched)
        body = build_body([types_of(shared), rows_of(stacks)], step)
        return self.unlisted(scan(body, shared, [], stacks, size, False))

    # Tracing the user's rules

    def _rule(
        self, rule: str, types: Sequence[TensorType], params: Params, flags: Flags = (), batch_size: int = 0
    ) -> _Traced:
        request = _Request(rule, tuple(types), tuple(params.items()), _spelling(params), flags, batch_size)
        if (traced := self._traced.get(request)) is None:
            traced = apart(self._trace_rule, request)
            self._traced = dict([*self._traced.items(), (request, traced)][-_MAX_TRACED:])
        return traced

    def _trace_rule(self, request: _Request) -> _Traced:
        """On a thread of its own."""
        _state.is_in_rule = True
        found: list[bool] = []

        def body(trace: Trace) -> list[Any]:
            trace.unreadable_draws = _UNREADABLE
            results = self._call_rule(request, lambda type: trace.placeholder(type, _UNREADABLE))
            found.extend(present(results))
            return results

        staged = stage(self.name, body)
        program, what = staged.program, f"The {request.rule} rule of {self.name}"
        if any(x.ndim or x.requires_grad for x in staged.captured) or staged.writes:
            message = f"{what} uses a tensor that is neither among its arguments nor computed from them."
            raise UnsupportedError(located(message, advice="Make that tensor an operand of the primitive."))
        for tensor in itertools.filterfalse(is_scalar_operand, staged.captured):
            self._inputs.add_number(tensor)
        numbers = [Literal(x.item(), TensorType.of(x)) for x in staged.captured]
        types = program.input_types[: len(program.inputs) - len(numbers)]
        closed = build_program(types, lambda *inputs: inline(program, [*inputs, *numbers]), self.name)
        if request.rule == "scalar" and (unfused := _first_unfused(closed)):
            name = unfused.params.get("op", unfused.primitive)
            message = f"{what} uses {name}, which kernels cannot compute for one element."
            raise UnsupportedError(
                located(message, unfused.origin.location, "Use elementwise arithmetic and torch.where.")
            )
        return _Traced(closed, tuple(found))

    def _call_rule(self, request: _Request, new: Callable[[TensorType], torch.Tensor]) -> list[Any]:
        """`new` makes the next input of the rule's program."""
        name, types, items, _, flags, size = request
        rule = functools.partial(self._inputs.call, self._rules[name])
        params, what = dict(items), f"{name} rule"
        results = self._result_types(types, params)

        def tangents(types: Iterable[TensorType]) -> tuple[Any, ...]:
            return tuple(new(type) if type.dtype in INEXACT else None for type in types)

        if name == "scalar":
            return self._checked(what, rule(*map(new, types), **params), results, self.multiple)
        if name == "jvp":
            given = rule(
                tangents(types), tuple(map(new, types)), self.unlisted(tuple(map(new, results))), **params
            )
            wanted = [type if type.dtype in INEXACT else None for type in results]
            return self._checked(what, given, wanted, self.multiple, may_lack=True)
        pairs = list(zip(types, flags, strict=True))
        if name == "transpose":
            cotangent = self.unlisted(tangents(results))
            given = rule(cotangent, tuple(type if flag else new(type) for type, flag in pairs), **params)
            return self._checked(what, given, [type if flag else None for type, flag in pairs], True)
        operands = tuple(new(type.with_shape((size, *type.shape)) if flag else type) for type, flag in pairs)
        stacked = [type.with_shape((size, *type.shape)) for type in results]
        return self._checked(what, rule(operands, flags, **params), stacked, self.multiple)


def _is_type(value: Any) -> bool:
    if not (isinstance(value, TensorType) and isinstance(value.shape, tuple | list)):
        return False
    has_shape = all(isinstance(size, int) and size >= 0 for size in value.shape)
    return has_shape and isinstance(value.dtype, torch.dtype) and isinstance(value.device, torch.device)


def _first_unfused(program: Program) -> Equation | None:
    """A primitive with complex operands stays one call of its implementation anyway."""
    if not ORDERED.issuperset(x.dtype for x in program.inputs):
        return next((equation for equation in program.equations if equation.effects), None)
    return next((x for x in simplify(program, fuses=True).equations if not is_pointwise(x)), None)
