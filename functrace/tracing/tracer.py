"""Tracers: tensors with eager's metadata and, in place of memory, a value in the program being built."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from functrace import torch_internals
from functrace.errors import LeakedTracerError
from functrace.ir import Atom, Location, Shape, TensorType
from functrace.ir.origin import located
from functrace.ir.strides import Strides
from functrace.ir.substitution import simplified
from functrace.torch_internals.wrappers import is_wrapper_class
from functrace.tracing.aliasing.steps import Step
from functrace.tracing.subclasses import OWN_ATTRIBUTES, Attributes, real_dict, set_type, tracer_type


class Layout(NamedTuple):
    """Where eager would keep a tensor's elements. `reshape` and `contiguous` decide from it."""

    shape: Shape
    strides: Strides
    offset: int = 0

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout:
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())  # type: ignore[arg-type]


class Owner(Protocol):
    """What a tracer needs of its trace."""

    tracers: list[weakref.ref[Tracer]]
    new_flags: dict[Storage, bool]

    def guard_input(self, storage: Storage, subject: str, test: Callable[[torch.Tensor], bool]) -> None: ...


class Storage:
    """What a tensor and its views share. Writes replace `value`, which has the base tensor's layout."""

    __slots__ = ("layout", "location", "source", "trace", "tracked", "value", "version", "written")

    def __init__(
        self,
        trace: Owner,
        value: Atom,
        layout: Layout,
        location: Location | None,
        source: torch.Tensor | None = None,
    ) -> None:
        self.trace = trace  # the one that `value` belongs to
        self.value = value
        self.layout = layout
        self.source = source  # the caller's tensor, for an argument or a captured tensor
        self.location = location
        self.version = 0
        self.written = False
        self.tracked = False  # whether autograd would have seen one of the writes


class Alias:
    """One tensor's window on a storage. `value` is current while `version` is the storage's."""

    __slots__ = (
        "earlier",
        "first_version",
        "layout",
        "leaf",
        "retains_grad",
        "steps",
        "storage",
        "value",
        "version",
    )

    def __init__(self, storage: Storage, steps: tuple[Step, ...], layout: Layout, value: Atom) -> None:
        self.storage = storage
        self.steps = steps
        self.layout = layout
        self.value = value
        self.version = self.first_version = storage.version
        self.earlier: list[Atom] | None = None
        self.leaf: Atom | None = None  # its value when the function made it a leaf of autograd
        self.retains_grad = False

    def advance(self, value: Atom) -> None:
        self.earlier = self.earlier or []
        self.earlier.append(self.value)
        self.value, self.version = value, self.storage.version

    def simplify(self) -> None:
        """Drop the symbols that have been eliminated."""
        self.layout, self.storage.layout = simplified((self.layout, self.storage.layout))
        self.value.type = simplified(self.value.type)

    def current(self) -> Atom:
        storage = self.storage
        if self.version != storage.version:
            value = storage.value
            for step in self.steps:
                value = step.apply(value)
            self.advance(value)
        return self.value


class Tracer(torch.Tensor):
    """The stand-in for a tensor while a function is traced. Its `__class__` is that of the tensor."""

    _alias: Alias
    _class: type = torch.Tensor
    _is_argument = False
    _is_key: tuple[int, int] | None = None  # for an argument, where it was last hashed
    __torch_function__ = torch_internals.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def over(
        alias: Alias, requires_grad: bool = False, tracked: bool = True, device: torch.device | None = None
    ) -> Tracer:
        """A `tracked` one is made real if it outlives its trace. `device` is for torch to see in place of its own."""
        _, dtype, own = alias.value.type
        requires_grad = requires_grad and (dtype.is_floating_point or dtype.is_complex)
        tracer = torch_internals.make_wrapper(Tracer, *alias.layout, dtype, device or own, requires_grad)
        tracer._alias = alias
        if tracked:
            alias.storage.trace.tracers.append(weakref.ref(tracer))
        return tracer

    def become(self, tensor: torch.Tensor) -> None:
        """Turn into `tensor`, real or of an enclosing trace, which is used up. Attributes stay."""
        torch_internals.swap_contents(self, tensor)
        if isinstance(tensor, Tracer):
            self._alias, tensor._alias = tensor._alias, self._alias
            self._alias.storage.trace.tracers.append(weakref.ref(self))
        else:
            set_type(self, self._class)
            for name in OWN_ATTRIBUTES:
                real_dict(self).pop(name, None)

    def rebind(self, other: Tracer) -> None:
        """Become `other`, for operators such as `unsqueeze_` that change a tensor's metadata."""
        self.take_metadata(other)
        self._alias = other._alias

    def take_metadata(self, other: Tracer) -> None:
        with torch_internals.untraced():
            self.data = other
            self.requires_grad = other.requires_grad

    @property
    def __class__(self) -> type:
        return self._class

    @__class__.setter
    def __class__(self, cls: type) -> None:
        set_class(self, cls)

    @property  # type: ignore[override]
    def __dict__(self) -> Attributes:
        return Attributes(self)

    @__dict__.setter
    def __dict__(self, attributes: dict[str, Any]) -> None:
        attributes = dict(attributes)
        Attributes(self).clear()
        Attributes(self).update(attributes)

    def _get_parameter_flag(self) -> bool:
        return real_dict(self).get(torch_internals.PARAMETER_FLAG, False)

    def _set_parameter_flag(self, flag: bool) -> None:
        """`nn.Parameter(tracer)` flags what it takes for a subclass, and would have made a plain tensor a `cls`."""
        cls = torch_internals.parameter_being_made(sys._getframe(1))
        if cls is not None and type(self) is Tracer:
            set_class(self, cls)
        else:
            real_dict(self)[torch_internals.PARAMETER_FLAG] = flag

    def is_argument(self) -> bool:
        """Whether it stands for a tensor that the caller has passed, and is more than a view of one."""
        return self._is_argument and not self._alias.steps and self._alias.storage.source is not None

    def origin(self) -> torch.Tensor:
        """For an argument, the tensor that the outermost caller has passed. For any other tracer, itself."""
        source: Any = self._alias.storage.source if self.is_argument() else self
        return source.origin() if isinstance(source, Tracer) and source is not self else source

    def __hash__(self) -> int:
        """An argument finds its tensor in a dict. The trace is then good for that tensor alone."""
        if not self.is_argument():
            return id(self)
        storage, frame = self._alias.storage, sys._getframe(1)
        if not torch_internals.lists_module_tensors(frame):
            tracer: Any = self
            while isinstance(tracer, Tracer) and tracer.is_argument():
                storage, is_guarded = tracer._alias.storage, tracer._is_key
                tracer._is_key, tracer = (id(frame), frame.f_lasti), storage.source
            if not is_guarded and not isinstance(tracer, Tracer):
                known = weakref.ref(tracer)
                storage.trace.guard_input(storage, "the tensor that it uses as a key", lambda x: x is known())
        return id(self.origin())

    def was_just_hashed(self) -> bool:
        """Whether the instruction that hashed it is still running."""
        frame: Any = sys._getframe(1)
        while frame is not None and (id(frame), frame.f_lasti) != self._is_key:
            frame = frame.f_back
        return frame is not None

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(map(is_wrapper_class, types)):  # it is their turn
            return NotImplemented
        # A live trace takes every operator on its thread first, so this one is outside any.
        candidates = [
            x for arg in (*args, *(kwargs or {}).values()) for x in (arg if isinstance(arg, list) else [arg])
        ]
        raise leak_error(next(x for x in candidates if isinstance(x, Tracer)))

    def tolist(self) -> Any:
        return super(Tracer, self._while_traced()).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return super(Tracer, self._while_traced()).numpy(force=force)

    def _while_traced(self) -> Tracer:
        """For the methods that never reach the dispatcher, and that only a trace's function mode can serve."""
        if not torch.overrides.has_torch_function((self,)):
            raise leak_error(self)
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Tracer({self._alias.value.type})"


# Libraries such as opt_einsum choose their backend by the module and the name of an array's type.
Tracer.__module__, Tracer.__name__, Tracer.__qualname__ = "torch", "Tensor", "Tensor"
setattr(
    Tracer, torch_internals.PARAMETER_FLAG, property(Tracer._get_parameter_flag, Tracer._set_parameter_flag)
)


def set_class(tensor: Any, cls: Any) -> Any:
    """Make `tensor`, a tracer or not, an instance of a plain subclass in place."""
    if not isinstance(tensor, Tracer):
        set_type(tensor, cls)
    elif (cls := vars(cls).get("_class", cls) if issubclass(cls, Tracer) else cls) is not tensor._class:
        set_type(tensor, Tracer if cls in (torch.Tensor, torch.nn.Parameter) else tracer_type(cls, Tracer))
        tensor._class = cls
    return tensor


def untracked(value: Any) -> Any:
    """For a tracer, another with its value and class, for functrace itself to hold past the end of a trace."""
    if not isinstance(value, Tracer):
        return value
    with torch_internals.without_torch_function():
        twin = Tracer.over(value._alias, value.requires_grad, tracked=False)
    twin._is_argument = value._is_argument
    return set_class(twin, value._class)


def type_of(tensor: torch.Tensor) -> TensorType:
    return tensor._alias.value.type if isinstance(tensor, Tracer) else TensorType.of(tensor)


def leak_error(tracer: Tracer) -> LeakedTracerError:
    made = tracer._alias.storage.location
    advice = (
        "A stored tensor becomes real when that call returns, unless it has a value for each example or step, "
        "or comes from a branch or a rule. Return it from the function instead."
    )
    message = f"{tracer!r} was used outside the functrace call, or the thread, that traced it."
    return LeakedTracerError(
        located(message, advice=(f"It was made here:\n{made.quote()}\n" if made else "") + advice)
    )
