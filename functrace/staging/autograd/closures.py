"""Python objects that refer to traced tensors, and that are used while the program runs."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from functrace import primitives as p
from functrace.errors import UnsupportedError
from functrace.ir import building
from functrace.ir.sizes import Size
from functrace.tracing.counts import STAND_INS
from functrace.tracing.trace import Trace
from functrace.tracing.tracer import Tracer

_ABSENT = object()
_SEQUENCES = (list, collections.deque)


@dataclass(frozen=True)
class Hole:
    """The place of one of a closure's tensors, or of a traced float or a symbolic size."""

    position: int
    is_number: bool = False


class _Shape(tuple[Any, ...]):
    """A `torch.Size` with holes."""


def _call_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _contents(holder: Any) -> dict[Any, Any]:
    if issubclass(type(holder), dict):
        return dict(dict.items(holder))
    if issubclass(type(holder), _SEQUENCES):
        return dict(enumerate(holder))
    with contextlib.suppress(ValueError):  # a cell may be empty
        return {None: holder.cell_contents}
    return {}


def _item(holder: Any, key: Any) -> Any:
    if isinstance(holder, dict):
        return dict.get(holder, key, _ABSENT)
    if isinstance(holder, _SEQUENCES):
        return holder[key] if key < len(holder) else _ABSENT
    return _contents(holder).get(key, _ABSENT)


def _store(holder: Any, key: Any, value: Any) -> None:
    if type(holder) is types.CellType:
        holder.cell_contents = value
    elif isinstance(holder, dict):
        dict.__setitem__(holder, key, value)
    else:
        holder[key] = value


def _same(left: Iterable[Any], right: Iterable[Any]) -> bool:
    return list(map(id, left)) == list(map(id, right))


def substituted(value: Any, convert: Callable[[Any], Any], copies: bool, within: tuple[int, ...] = ()) -> Any:
    """`value` with `convert` of each leaf. Only the parts that change are built anew.

    Tuples and functions are looked into, and with `copies` also lists and dicts.
    """
    kind = type(value)

    def each(items: Iterable[Any], copies: bool = False) -> list[Any]:
        return [substituted(item, convert, copies, (*within, id(value))) for item in items]

    if id(value) in within:
        return value
    if kind is torch.Size or kind is _Shape:
        items = each(value)
        kind = _Shape if Hole in map(type, items) else torch.Size
        return value if _same(items, value) else kind(items)
    if kind is tuple or (copies and kind is list) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        items = each(value, copies)
        make: Any = getattr(kind, "_make", kind)
        return value if _same(items, value) else make(items)
    if copies and kind is dict:
        items = each(value.values(), copies)
        return value if _same(items, value.values()) else dict(zip(value, items, strict=True))
    if kind is functools.partial:
        parts = [value.func, *value.args, *value.keywords.values()]
        items, count = each(parts), 1 + len(value.args)
        keywords = dict(zip(value.keywords, items[count:], strict=True))
        return value if _same(items, parts) else functools.partial(items[0], *items[1:count], **keywords)
    if kind is types.BuiltinMethodType and issubclass(type(value.__self__), Tracer):
        return functools.partial(_call_method, convert(value.__self__), value.__name__)
    return _with_variables(value, each) if kind is types.FunctionType else convert(value)


def _with_variables(function: Any, each: Callable[[Iterable[Any]], list[Any]]) -> Any:
    cells = function.__closure__ or ()
    keywords = function.__kwdefaults__ or {}
    if cells and any(step.opname == "STORE_DEREF" for step in dis.get_instructions(function)):
        cells = ()  # it may assign to them, so they must stay shared
    parts = [function.__defaults__, tuple(keywords.values()), *(_contents(cell).get(None) for cell in cells)]
    items = each(parts)
    if _same(items, parts):
        return function
    changes = zip(cells, parts[2:], items[2:], strict=True)
    closure = tuple(cell if new is old else types.CellType(new) for cell, old, new in changes)
    copy = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, items[0], closure or function.__closure__
    )
    copy.__kwdefaults__ = dict(zip(keywords, items[1], strict=True))
    return copy


def referents(value: Any) -> Iterable[Any]:
    """What code that is given `value` can reach through it, short of classes and global variables."""
    kind = type(value)
    if issubclass(kind, type | types.ModuleType | torch.Tensor):
        return ()
    if issubclass(kind, tuple):
        return value
    if kind is types.FunctionType:
        return value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if kind in (types.MethodType, types.BuiltinMethodType):
        return value.__self__, getattr(value, "__func__", None)
    return [object.__getattribute__(value, "__dict__")] if kind.__dictoffset__ else ()


class Holes:
    """Turns each value that only the running program will know into a `Hole`. `tensors` has one for each.

    Those are the traced values, the tensors that the trace has written to, and the ones in `also`.
    """

    def __init__(self, trace: Trace, also: Iterable[Any] = ()) -> None:
        self.tensors: list[torch.Tensor] = []
        self._trace, self._traces = trace, trace.lineage()
        self._changing = set(map(id, also))
        self._changing.update(id(s.source) for t in self._traces for s in t.externals.values() if s.written)
        self._positions: dict[int, int] = {}

    def __call__(self, leaf: Any) -> Any:
        tensor = leaf.tensor if type(leaf) in STAND_INS else leaf
        if type(leaf) is Size and leaf.symbols is self._trace.symbols:
            with building(self._trace.builder):
                tensor = self._trace.wrap(p.size_value(+leaf, torch.int64))
        if not issubclass(type(tensor), torch.Tensor):
            return leaf
        is_live = isinstance(tensor, Tracer) and tensor._alias.storage.trace in self._traces
        if not is_live and id(tensor) not in self._changing:
            return leaf
        if id(tensor) not in self._positions:
            self._positions[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return Hole(self._positions[id(tensor)], tensor is not leaf)


class _Slot(NamedTuple):
    holder: Any  # a dict, a list or a cell
    key: Any
    template: Any


class Closure:
    """`root`, with holes for the traced tensors that it refers to. `bound` fills those with real ones.

    Mutable objects are never copied, since the code may record something in them: their items are swapped
    while it runs. With `copies`, the lists and dicts that make up `root` are its own, and are copied.
    """

    def __init__(self, root: Any, trace: Trace, copies: bool = False, also: Iterable[Any] = ()) -> None:
        self._copies, self._lock = copies, threading.RLock()
        self._slots: list[_Slot] = []
        self._holders: dict[int, Any] = {}
        self._frozen: list[Any] = []
        self.untraced: list[torch.Tensor] = []
        punch = Holes(trace, also)
        self._root = substituted(root, punch, copies)
        self._find_slots(punch)
        self._tensors = punch.tensors

    def _find_slots(self, punch: Callable[[Any], Any]) -> None:
        pending, seen = [self._root], {}
        while pending:
            value = pending.pop()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            pending += referents(value)
            if issubclass(type(value), torch.Tensor):
                self.untraced += [value] * (not isinstance(value, Tracer))
            elif issubclass(type(value), (dict, *_SEQUENCES, types.CellType)):
                self._holders[id(value)] = value
                for key, item in _contents(value).items():
                    pending.append(template := substituted(item, punch, False))
                    if template is not item:
                        self._slots.append(_Slot(value, key, template))

    def take_tensors(self) -> list[torch.Tensor]:
        """The tensors for the holes. The closure lets go of them, since it outlives their trace."""
        tensors, self._tensors = self._tensors, []
        return tensors

    def has_all_places(self) -> bool:
        """Whether each item that held a traced tensor is still there, for `bound` to fill."""
        return all(_item(holder, key) is not _ABSENT for holder, key, _ in self._slots)

    def freeze(self, containers: Iterable[Any]) -> None:
        """The caller sees only copies of `containers`, so a change to one of them would be lost."""
        for container in containers:
            holders = container, getattr(container, "__dict__", None)
            self._frozen += [holder for holder in holders if id(holder) in self._holders]

    @contextlib.contextmanager
    def bound(self, values: Sequence[torch.Tensor | None]) -> Iterator[Any]:
        """Gives the root. A value is None if the tensor does not exist yet where the code is called."""

        def fill(leaf: Any) -> Any:
            if type(leaf) is not Hole:
                return leaf
            if (value := values[leaf.position]) is None:
                raise LookupError
            return value.item() if leaf.is_number else value

        with self._lock if self._slots else contextlib.nullcontext(), contextlib.ExitStack() as undo:
            for holder, key, template in self._slots:
                if (old := _item(holder, key)) is not _ABSENT:
                    with contextlib.suppress(LookupError):
                        _store(holder, key, new := substituted(template, fill, False))
                        undo.callback(_restore, holder, key, new, old)
            try:
                root = substituted(self._root, fill, self._copies)
            except LookupError:
                raise UnsupportedError(
                    "A gradient hook refers to a random tensor that is drawn after the hook's own tensor is used."
                    "\nDraw it before that."
                ) from None
            before = [list(_contents(holder).values()) for holder in self._frozen]
            yield root
            if not all(
                _same(_contents(x).values(), old) for x, old in zip(self._frozen, before, strict=True)
            ):
                raise UnsupportedError(
                    "A gradient hook changes a container in the traced function's arguments or results, "
                    "which is only a copy.\nKeep that container outside the function."
                )


def _restore(holder: Any, key: Any, new: Any, old: Any) -> None:
    if _item(holder, key) is new:
        _store(holder, key, old)
