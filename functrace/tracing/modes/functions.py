"""The torch calls that must be handled before they reach the dispatcher."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from functrace import primitives as p
from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir import Literal
from functrace.ir.origin import located
from functrace.ir.promotion import join, scalar_dtype
from functrace.ir.sizes import Size
from functrace.ir.substitution import evaluated, is_symbolic
from functrace.tracing.aliasing.steps import Detach
from functrace.tracing.counts import STAND_INS, deferred_count
from functrace.tracing.floats import concrete, deferred
from functrace.tracing.modes.direct import DIRECT, lower_directly
from functrace.tracing.modes.identity import is_leaf, is_lookup
from functrace.tracing.modes.optimizers import FUSED
from functrace.tracing.modes.scalar_indices import apply_scalar_indices, narrowed
from functrace.tracing.modes.smuggling import call_with_floats
from functrace.tracing.symbolic import with_sizes_fixed_on_error
from functrace.tracing.trace import Trace, current_trace
from functrace.tracing.tracer import Alias, Tracer, set_class

# (the torch function, *its arguments) -> its result
Interceptor = Callable[..., Any]
INTERCEPTORS: dict[Any, Interceptor] = {}
# What stands for each of torch's operators that take functions, by name.
HIGHER_ORDER_OPERATORS: dict[str, Callable[..., Any]] = {}
_BINDINGS = (BuiltinFunctionType, MethodDescriptorType)


def intercepts(*functions: Any) -> Callable[[Interceptor], Interceptor]:
    def register(interceptor: Interceptor) -> Interceptor:
        INTERCEPTORS.update(dict.fromkeys(functions, interceptor))
        return interceptor

    return register


def _substituted(substitutes: dict[int, Any], value: Any) -> Any:
    if type(value) is tuple or type(value) is list:
        return type(value)([_substituted(substitutes, item) for item in value])
    return substitutes.get(id(value), value)


def _higher_order_operator(name: str) -> Callable[..., Any]:
    if name not in HIGHER_ORDER_OPERATORS:
        advice = f"Of those it has {', '.join(HIGHER_ORDER_OPERATORS)}."
        raise UnsupportedError(
            located(f"functrace cannot trace torch's higher-order operator {name}.", advice=advice)
        )
    return HIGHER_ORDER_OPERATORS[name]


class FunctionMode(TorchFunctionMode):
    def __init__(self, interceptors: dict[Any, Interceptor]) -> None:
        super().__init__()
        self._interceptors = interceptors

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        trace = current_trace()
        if trace.substitutes:
            args = _substituted(trace.substitutes, args)
            kwargs = kwargs and {key: _substituted(trace.substitutes, x) for key, x in kwargs.items()}
        if trace.symbols and (isinstance(function, _BINDINGS) or torch_internals.is_operator(function)):
            return with_sizes_fixed_on_error(
                trace, lambda *a, **k: self._call(function, a, k), args, kwargs or {}
            )
        return self._call(function, args, kwargs or {})

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        interceptor = self._interceptors.get(function)
        if interceptor is not None:
            return interceptor(function, *args, **kwargs)
        if (
            function in DIRECT
            and not kwargs
            and (result := lower_directly(function, args)) is not NotImplemented
        ):
            return result
        if isinstance(function, torch_internals.HigherOrderOperator):
            with self:  # torch has taken this mode off, and the user's functions need it
                return _higher_order_operator(function.name())(*args, **kwargs)
        if function in FUSED:
            with self:
                return FUSED[function](*args, **kwargs)
        if kwargs and kwargs.get("requires_grad") is True and isinstance(function, _BINDINGS):
            # A factory would set the flag afterwards, unseen.
            result = self._call(function, args, {**kwargs, "requires_grad": False})
            return _set_requires_grad(torch.Tensor.requires_grad_, result)
        if current_trace().has_floats:
            return call_with_floats(function, args, kwargs)
        return function(*args, **kwargs)


def users_code() -> FunctionMode:
    """The context in which an interceptor calls back. torch takes the mode off while it serves a call."""
    return FunctionMode(current_trace().interceptors)


@intercepts(torch.Tensor.__getitem__)
def _subscript(function: Any, tensor: torch.Tensor, subscript: Any, *value: Any) -> Any:
    if type(subscript) is tuple and any(type(item) is list for item in subscript):
        subscript = tuple(map(_index_from_list, subscript))
    try:
        if not torch_internals.inside_torch_func():
            tensor, subscript = apply_scalar_indices(tensor, subscript)
        return function(tensor, subscript, *value)
    except IndexError as error:  # torch checks some subscripts before it dispatches any operator
        line = located("")
        raise error if line in str(error) else IndexError(f"{error}\n{line}") from None


def _index_from_list(item: Any) -> Any:
    holds_tensors = type(item) is list and any(isinstance(x, torch.Tensor) for x in _flatten(item))
    return _tensor_from_data(torch.tensor, item) if holds_tensors else item


@intercepts(torch.Tensor.__setitem__)
def _set_item(function: Any, tensor: torch.Tensor, subscript: Any, value: Any) -> None:
    if type(value) in STAND_INS:
        is_wide = tensor.dtype in (torch.float32, torch.float64)
        value = value.tensor.to(tensor.dtype) if is_wide else concrete(value)
    if isinstance(subscript, torch.Tensor) and subscript.dtype == torch.bool and not subscript.ndim:
        tensor, subscript = tensor[None], subscript[None]  # torch would read a 0-dim mask's value
    _subscript(function, tensor, subscript, value)


@intercepts(torch.narrow, torch.Tensor.narrow)
def _narrow(function: Any, *args: Any, **kwargs: Any) -> Any:
    is_plain = len(args) == 4 and not kwargs and not torch_internals.inside_torch_func()
    window = narrowed(*args) if is_plain else None
    return function(*args, **kwargs) if window is None else window


@intercepts(torch.tensor_split, torch.Tensor.tensor_split)
def _tensor_split(function: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch reads a tensor of cut points through raw memory."""
    if args and isinstance(args[0], torch.Tensor) and args[0].ndim == 1 and args[0].dtype == torch.int64:
        args = (_read_contents(torch.Tensor.tolist, args[0]), *args[1:])
    return function(tensor, *map(concrete, args), **kwargs)


@intercepts(torch.einsum)
def _einsum(function: Any, equation: Any, *operands: Any) -> Any:
    """The order of several contractions is chosen from plain ints. Any order is right, so this fixes no size."""
    planner = torch.backends.opt_einsum
    is_planned = (
        len(operands) > 2 and isinstance(equation, str) and planner.enabled and planner.is_available()
    )
    if not (is_planned and is_symbolic(shapes := [getattr(x, "shape", ()) for x in operands])):
        return function(equation, *operands)
    shapes = [tuple(shape) for shape in evaluated(shapes)]
    path, _ = planner.get_opt_einsum().contract_path(
        equation, *shapes, shapes=True, optimize=planner.strategy
    )
    return torch.ops.aten.einsum(equation, operands, path=[position for step in path for position in step])


@intercepts(torch.allclose, torch.Tensor.allclose)
def _allclose(function: Any, *args: Any, **kwargs: Any) -> bool:
    options = {key: concrete(value) for key, value in kwargs.items()}
    return bool(torch.isclose(*map(concrete, args), **options).all())


@intercepts(torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)
def _read_contents(function: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    trace = current_trace()
    if (
        function is not torch.Tensor.tolist
        and tensor.requires_grad
        and torch.is_grad_enabled()
        and not kwargs.get("force")
    ):
        message = "Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy()."
        raise RuntimeError(located(message))
    trace.mark()
    value = trace.concrete(trace.read(tensor))
    with torch_internals.untraced():
        contents = function(value, *args, **kwargs)
    if function is not torch.Tensor.tolist:
        contents.flags.writeable = False  # a write to this copy would never reach the tensor
    return contents


@intercepts(torch.Tensor.item)
def _item(function: Any, tensor: torch.Tensor) -> Any:
    trace = current_trace()
    trace.mark()
    defer = deferred_count if tensor.dtype == torch.int64 else deferred
    number = defer(trace.read(tensor)) if trace.training.caller else None
    return function(tensor) if number is None else number


@intercepts(torch.Tensor.__repr__)
def _print_captured(function: Any, tensor: torch.Tensor, **kwargs: Any) -> str:
    with torch_internals.untraced():
        return function(tensor, **kwargs)


def _flatten(data: Any) -> list[Any]:
    return [leaf for item in data for leaf in _flatten(item)] if isinstance(data, list | tuple) else [data]


@intercepts(torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)
def _tensor_from_data(function: Any, *args: Any, **kwargs: Any) -> Any:
    """torch copies the elements of a list through raw memory, which traced values do not have."""
    if kwargs.get("requires_grad") is True:
        made = _tensor_from_data(function, *args, **{**kwargs, "requires_grad": False})
        return _set_requires_grad(torch.Tensor.requires_grad_, made)
    position = int(function is torch.Tensor.new_tensor)
    data = args[position] if len(args) > position else kwargs.get("data", kwargs.get("obj"))
    device = kwargs.get("device") or (args[0].device if position else None)
    if str(device) == "meta" and not isinstance(data, torch.Tensor):  # torch would not report that tensor
        return _tensor_from_data(function, *args, **{**kwargs, "device": "cpu"}).to(device)
    if isinstance(data, torch.Tensor) or not any(
        isinstance(x, torch.Tensor) or type(x) in (*STAND_INS, Size) for x in _flatten(data)
    ):
        return function(*args, **kwargs)
    dtype = kwargs.get("dtype") or (args[0].dtype if position else None)
    if dtype is None:
        kinds = [
            x.dtype if isinstance(x, torch.Tensor) else scalar_dtype(x.__class__) for x in _flatten(data)
        ]
        dtype = kinds[0]
        for kind in kinds:
            dtype = join(dtype, kind)
    device = device or torch.get_default_device()

    def build(item: Any) -> torch.Tensor:
        if isinstance(item, list | tuple):
            return torch.stack([build(part) for part in item])
        if type(item) is Size:
            return torch.full((), item, dtype=dtype, device=device)
        if type(item) in STAND_INS or isinstance(item, torch.Tensor):
            element = item.tensor if type(item) in STAND_INS else item
            return element.detach().reshape(()).to(device, dtype, copy=True)
        return torch.tensor(item, dtype=dtype, device=device)

    return build(data)


def _as_argument(trace: Trace, captured: torch.Tensor) -> Tracer:
    """A tracer that takes the place of a real tensor from here on, since that must not change before the run."""
    alias = trace.alias(captured)
    tracer = Tracer.over(Alias(alias.storage, (), alias.layout, alias.current()), captured.requires_grad)
    tracer._is_argument = True
    trace.substitutes[id(captured)] = set_class(tracer, captured.__class__)
    return tracer


def _note_flag(argument: Tracer, requires_grad: bool) -> bool:
    """Returns whether that is what the caller's tensor has."""
    storage = argument._alias.storage
    flags = storage.trace.new_flags
    if flags.pop(storage, None) is None:
        flags[storage] = requires_grad
    return storage not in flags


@intercepts(torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _set_requires_grad(function: Any, tensor: torch.Tensor, requires_grad: bool = True) -> Any:
    if requires_grad != tensor.requires_grad:
        trace = current_trace()
        trace.mark()
        if torch_internals.is_functorch_wrapper(tensor):
            message = "functrace cannot trace the reverse-mode transforms of torch.func."
            raise UnsupportedError(located(message, advice="Use functrace.grad, vjp or jacrev there too."))
        if not isinstance(tensor, Tracer) and trace.training.caller is not None:
            tensor = _as_argument(trace, tensor)
        is_restored = isinstance(tensor, Tracer) and tensor._is_argument and _note_flag(tensor, requires_grad)
        if requires_grad and is_restored:
            storage = trace.alias(tensor).storage
            trace.rebind(tensor, Tracer.over(Alias(storage, (), storage.layout, storage.value), True))
        elif requires_grad:
            # A variable of its own, since derivatives may be taken with respect to it.
            alias = trace.own_alias(tensor, "change requires_grad of")
            alias.value = alias.leaf = trace.unshared(p.copy(alias.current()))
            trace.leaves.add(alias.value)
            if not getattr(tensor, "_is_argument", False):
                trace.made_leaves.setdefault(alias.storage, []).append(alias.leaf)
        else:
            trace.rebind(tensor, trace.view(tensor, trace.alias(tensor).layout, Detach()))
    return function(tensor, requires_grad)


@intercepts(torch_internals.is_all_true)
def _validate(function: Any, valid: torch.Tensor) -> torch.Tensor:
    """In a batch, a loop, a branch or a trace without values, torch's validation becomes a run-time check."""
    trace = current_trace()
    if trace.has_single_values and trace.stand_ins is None:
        return function(valid)
    trace.mark()
    flags = trace.read(valid)
    p.check(flags, flags, ValueError, "A distribution got a parameter or a value outside its support.")
    return trace.wrap(Literal(True, flags.type.with_shape(())))


intercepts(torch.Tensor.is_leaf.__get__)(is_leaf)  # type: ignore[attr-defined]


@intercepts(torch.Tensor.__eq__)
def _equal(function: Any, a: Any, b: Any) -> Any:
    if is_lookup(a, b):
        return True
    return call_with_floats(function, (a, b), {}) if current_trace().has_floats else function(a, b)


@intercepts(torch.Tensor.__bool__)
def _truth(function: Any, tensor: torch.Tensor) -> bool:
    """The constraints on matrices return early unless a first test passes, which is validation too."""
    trace = current_trace()
    if (trace.has_single_values and trace.stand_ins is None) or not torch_internals.is_checking_constraint():
        return function(tensor)
    return function(_validate(torch_internals.is_all_true, tensor))


_HOOK_ADVICE = "Use register_full_backward_hook or Tensor.register_hook to change or observe a gradient."


def _refuse(what: str, advice: str) -> Interceptor:
    def refuse(*_: Any, **__: Any) -> Any:
        raise UnsupportedError(located(f"functrace cannot trace {what}.", advice=advice))

    return refuse


intercepts(torch.Tensor.data_ptr, torch.Tensor.untyped_storage, torch.Tensor.__dlpack__)(
    _refuse("access to a tensor's memory", "Do this outside the transformed function.")
)


@intercepts(torch.Tensor.grad_fn.__get__)  # type: ignore[union-attr]
def _get_grad_fn(function: Any, tensor: torch.Tensor) -> Any:
    """A tracer has none, and torch would take that as a reason to drop a module's backward hook."""
    node = function(tensor)
    if (
        node is None
        and isinstance(tensor, Tracer)
        and tensor.requires_grad
        and not isinstance(tensor, torch.nn.Parameter)
    ):
        _refuse("grad_fn, which register_backward_hook needs too", _HOOK_ADVICE)()
    return node


@intercepts(torch.Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(function: Any, tensor: torch.Tensor, value: torch.Tensor) -> None:
    """`w.data -= step`, and `module.to(...)` to where it already is, assign the memory that is there."""
    trace = current_trace()
    trace.mark()
    old, new = trace.alias(tensor), trace.alias(value)
    steps = [[step for step in alias.steps if not isinstance(step, Detach)] for alias in (old, new)]
    if old.storage is new.storage and old.layout == new.layout and steps[0] == steps[1]:
        return
    if not torch_internals.is_converting_module():
        _refuse("an assignment to .data", "Write in place instead: tensor.data.copy_(value).")()
    if old.storage.source is not None or not isinstance(tensor, Tracer):
        _refuse("a change of a module's dtype or device", "Convert the module before the call.")()
    trace.rebind(tensor, trace.wrap(new.current(), new.layout.strides, tensor.requires_grad))


@intercepts(torch.Tensor.__deepcopy__)
def _deepcopy(function: Any, tensor: torch.Tensor, memo: dict[int, Any]) -> Tracer:
    result = memo[id(tensor)] = tensor.detach().clone()
    _set_requires_grad(torch.Tensor.requires_grad_, result, tensor.requires_grad)
    vars(result).update(copy.deepcopy(dict(vars(tensor)), memo))
    return set_class(result, tensor.__class__)
