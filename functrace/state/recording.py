"""Noting what each frame that starts during a trace can touch."""

from __future__ import annotations

import importlib.util
import inspect
import logging
import random
import sys
import threading
import types
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import torch

from functrace import torch_internals
from functrace.ir.builder import collector_paused
from functrace.state import attributes
from functrace.state.bytecode import (
    ANY,
    Access,
    Path,
    Scope,
    Step,
    Steps,
    Use,
    Variable,
    nested_codes,
    summary_of,
)
from functrace.state.files import Kind, kind_of, standard_module
from functrace.state.opening import open_escaped
from functrace.state.places import ATOMS, MISSING, Place, is_simple_key
from functrace.state.reach import Reach
from functrace.state.type_tests import TypeTests, peek_at_start
from functrace.tracing import monitoring

_CELL = vars(types.CellType)["cell_contents"]
_MODULE_SETTERS = (torch.nn.Module.__setattr__.__code__, torch.nn.Module.__delattr__.__code__)
_OTHER_THREADS = (threading.Thread.start.__code__, ThreadPoolExecutor.submit.__code__)


class _Code:
    """One code object that has run, with its paths that start from a parameter or a closure variable."""

    def __init__(self, code: types.CodeType) -> None:
        self.code, self.summary = code, summary_of(code)
        self.accesses: list[Access] = []  # those that depend on the frame
        self.variables: list[str] = []
        self.frames: set[Hashable] = set()
        self.functions = 0  # how many of the known functions with this code have been looked into


class Recording:
    """`reach` has all the places that the code which ran could have read or written."""

    def __init__(self, roots: Iterable[Any], ignored: Iterable[Place] = ()) -> None:
        self.reach = Reach()
        self.type_tests = TypeTests()
        self.identified: set[int] = set()  # the ids that code may have taken. That of MISSING stands for any.
        self.has_run_apart = False  # whether code of the user's has run in a trace on another thread
        self._thread = threading.get_ident()
        self.is_complete = True
        self.uses_threads = self.draws_entropy = self.may_seed = False
        self.settings: dict[Callable[[], Any], str] = {}  # those that a lowering has read, with labels
        self._codes: dict[tuple[int, int], _Code] = {}
        self._ran: set[int] = set()
        self._nested: set[int] = set()
        self._cells: dict[tuple[int, str], list[Place]] = defaultdict(list)
        self._imports: list[tuple[str, Steps, int]] = []
        for root in roots:
            self.reach.add(root, "an object that it was given")
        self.ignored = list(map(self.reach.ignore, ignored))
        open_escaped(self.reach)

    @contextmanager
    def running(self) -> Iterator[None]:
        # A collection would run finalizers, which are no part of the function.
        with collector_paused(), monitoring.listening(self):
            yield
        self._follow_imports()
        open_escaped(self.reach)

    def close(self) -> None:
        self.reach.close()

    def has_run(self, code: types.CodeType) -> bool:
        return id(code) in self._ran

    def may_have_called(self, function: Any) -> bool:
        if type(function) is not types.FunctionType:
            return True
        return self.has_run(function.__code__) or kind_of(function.__code__.co_filename) is Kind.UNRECORDED

    def on_gap(self) -> None:
        self.is_complete = False

    def on_setting(self, label: str, getter: Callable[[], Any]) -> None:
        self.settings[getter] = label

    def on_object(self, value: object, label: str) -> None:
        self.reach.add(value, label)
        open_escaped(self.reach)

    def on_start(self, frame: types.FrameType) -> bool:
        key = id(frame.f_code), id(frame.f_globals)
        ran = self._codes.get(key)
        if ran is None:
            if not self._is_part_of_function(frame):
                return False
            ran = self._codes[key] = self._first_run(frame)
        functions = self.reach.functions.get(key[0], ())
        while ran.functions < len(functions):
            self._open_function(functions[ran.functions])
            ran.functions += 1
        if threading.get_ident() != self._thread:
            self.has_run_apart |= kind_of(frame.f_code.co_filename) in (Kind.USERS, Kind.INSTALLED)
        self.type_tests.on_start(frame, ran.summary)
        for path in ran.summary.identified:
            subject, kind = peek_at_start(frame, ran.summary, path), kind_of(frame.f_code.co_filename)
            # Libraries take the ids of all sorts of objects, for tables that last for one call.
            if kind is Kind.USERS or (kind is Kind.INSTALLED and subject is not MISSING):
                self.identified.add(id(subject))
        if ran.variables:
            self._follow_locals(ran, frame)
        self._follow_imports()
        open_escaped(self.reach)
        return bool(ran.summary.computed)

    def _is_part_of_function(self, frame: types.FrameType) -> bool:
        code, caller = frame.f_code, frame.f_back
        kind, is_called = kind_of(code.co_filename), caller is not None and id(caller.f_code) in self._ran
        if code is _MODULE_SETTERS[0] or code is _MODULE_SETTERS[1]:
            return self._note_module_store(frame)
        if is_called and kind in (Kind.UNRECORDED, Kind.FOUNDATION):
            self._note_standard_call(frame)
        if kind is Kind.UNRECORDED:
            return False
        if is_called or id(code) in self.reach.functions:
            return True
        if str(frame.f_globals.get("__name__")).startswith(("functrace.", "namedtuple_")):
            return False  # a method that Python has generated
        while caller is not None and id(caller.f_code) not in self._ran:
            if kind is Kind.FOUNDATION or standard_module(caller.f_code.co_filename) in (
                "importlib",
                "logging",
            ):
                return False
            caller = caller.f_back
        return True

    def _note_module_store(self, frame: types.FrameType) -> bool:
        """torch's `__setattr__` looks at all of a module only to choose where the name goes."""
        module, name = frame.f_locals["self"], frame.f_locals["name"]
        if id(module) in self.reach.known:
            own = Step("attribute", "__dict__")
            self.reach.follow_from(module, (own, Step("item", name)), Use.STORE)
            for table in torch_internals.MODULE_TABLES:
                self.reach.follow_from(module, (own, Step("item", table), Step("item", name)), Use.STORE)
            open_escaped(self.reach)
        return False

    def _note_standard_call(self, frame: types.FrameType) -> None:
        code = frame.f_code
        self.uses_threads |= any(code is x for x in _OTHER_THREADS)
        self.draws_entropy |= code.co_qualname.startswith("SystemRandom.") or (
            code is random.Random.seed.__code__ and frame.f_locals["a"] is None
        )
        if code is importlib.import_module.__code__:
            name, package = frame.f_locals["name"], frame.f_locals["package"]
            with suppress(ImportError, AttributeError):  # the call raises its own
                self._imports.append((importlib.util.resolve_name(name, package), (), Use.READ))
        elif code is logging.getLogger.__code__:
            self.reach.add(
                logging.root.manager.loggerDict.get(frame.f_locals["name"], logging.root), "a logger"
            )
        elif code is inspect.signature.__code__:
            for name in ("__defaults__", "__kwdefaults__"):
                self.reach.follow_from(frame.f_locals["obj"], (Step("attribute", name),), Use.READ)
        elif (
            code is logging.Logger.isEnabledFor.__code__ or code is logging.Logger.getEffectiveLevel.__code__
        ):
            level = self.reach.field(
                frame.f_locals["self"], code, logging.Logger.getEffectiveLevel, "a logger's level"
            )
            level.uses |= Use.READ
        open_escaped(self.reach)

    def _first_run(self, frame: types.FrameType) -> _Code:
        code, reach = frame.f_code, self.reach
        ran = _Code(code)
        if code.co_freevars and id(code) not in self._nested and id(code) not in reach.functions:
            for name in code.co_freevars:  # only code in C holds this closure
                reach.add(frame.f_locals.get(name), f"the closure variable `{name}`")
        self._ran.add(id(code))
        self._nested.update(map(id, nested_codes(code)))
        constant, variables = ran.summary.constant_locals, set()
        for access in ran.summary.accesses:
            (root, steps), use = access
            self.may_seed |= steps[-1:] == (Step("attribute", "seed"),) and bool(use & Use.CALL)
            needed = {
                x.name
                for x in (root, *(key for _, key in steps))
                if type(x) is Variable and x.scope is Scope.LOCAL
            }
            if needed & constant:
                ran.accesses.append(access)
                variables |= needed & constant
            else:
                self._follow(frame, root, _with_keys(steps, {}), use, {})
        # A parameter that is assigned to is like any other variable, so what it starts with escapes.
        for name in set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - constant:
            ran.accesses.append(Access(Path(Variable(name, Scope.LOCAL)), Use.READ))
            variables.add(name)
        ran.variables = sorted(variables)
        return ran

    def _open_function(self, function: types.FunctionType) -> None:
        reach, code = self.reach, function.__code__
        # A notebook's %autoreload puts the new definition into the old function.
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                label = f"the {name.strip('_').removeprefix('kw')} of `{function.__name__}`"
                reach.field(function, name, vars(types.FunctionType)[name].__get__, label).uses |= Use.READ
        defaults = function.__kwdefaults__ or {}
        for name in defaults:
            reach.entry(defaults, name, f"the default of `{name}`").uses |= Use.READ
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            place = reach.field(
                cell, "contents", _CELL.__get__, f"the closure variable `{name}`", _CELL.__set__
            )
            for inner in nested_codes(code):
                self._cells[id(inner), name].append(place)

    def _follow_locals(self, ran: _Code, frame: types.FrameType) -> None:
        everything, known, number = frame.f_locals, self.reach.known, id(ran.code)
        values = {name: everything.get(name, MISSING) for name in ran.variables}
        kinds = [
            id(x) if id(x) in known else x if type(x) in (str, int) else (id(type(x)),)
            for x in values.values()
        ]
        cells = [len(self._cells.get((number, name), ())) for name in ran.code.co_freevars]
        # Numbers in cells are not known objects, and yet they tell closures apart.
        key = (*kinds, *cells, *[id(values.get(name)) for name in ran.code.co_freevars])
        if key in ran.frames:
            return
        ran.frames.add(key)
        constant = {name: x for name, x in values.items() if name in ran.summary.constant_locals}
        # A key that the trace has made is in no place yet, and a path would keep it alive.
        keys = {name: x for name, x in constant.items() if type(x) in ATOMS or id(x) in known}
        for (root, steps), use in ran.accesses:
            self._follow(frame, root, _with_keys(steps, keys), use, constant if steps else values)

    def _follow(
        self, frame: types.FrameType, root: Variable | None, steps: Steps, use: int, values: Mapping[str, Any]
    ) -> None:
        reach = self.reach
        if root is None or (root.scope is Scope.LOCAL and root.name not in values):
            reach.loosen(steps, use)
            if root and steps[:1] == (Step("all"),) and use == Use.READ:
                reach.read_everything()
        elif root.scope is Scope.IMPORT:
            package = frame.f_globals.get("__package__")
            if package or not root.name.startswith("."):
                self._imports.append((importlib.util.resolve_name(root.name, package), steps, use))
        elif root.scope is Scope.GLOBAL and self._has_new_globals(frame):
            reach.loosen(steps, use)
            reach.add(frame.f_builtins.get(root.name), f"the builtin `{root.name}`")
        elif root.scope is Scope.GLOBAL:
            place = reach.entry(frame.f_globals, root.name, f"the global `{root.name}`")
            reach.follow(place, steps, use, root.name)
            if root.name == "globals":
                reach.add(frame.f_globals, "its globals")
            if place.value is MISSING and root.name in frame.f_builtins:
                reach.follow(
                    reach.entry(frame.f_builtins, root.name, f"the builtin `{root.name}`"), steps, use
                )
        else:
            value = values[root.name]
            cells = [x for x in self._cells.get((id(frame.f_code), root.name), ()) if x.read() is value]
            for cell in cells:
                reach.follow(cell, steps, use, root.name)
            if not cells:
                reach.follow_from(value, steps, use)
                if root.name in frame.f_code.co_freevars:  # a function that this one calls may assign to it
                    reach.note_assignment(root.name, steps, use)

    def _has_new_globals(self, frame: types.FrameType) -> bool:
        """Whether `exec` or `eval` runs it, in a dict that was made during the trace."""
        is_unknown = "__name__" not in frame.f_globals and id(frame.f_globals) not in self.reach.known
        return is_unknown and frame.f_code.co_name == "<module>"

    def _follow_imports(self) -> None:
        """A module that is not loaded yet waits until it is."""
        for item in [item for item in self._imports if item[0] in sys.modules]:
            self._imports.remove(item)
            self.reach.follow(self.reach.entry(sys.modules, item[0], f"the module `{item[0]}`"), *item[1:])

    def on_call(self, frame: types.FrameType, offset: int) -> None:
        """`getattr(owner, name)` and the like, at the moment when its variables have their values."""
        ran = self._codes.get((id(frame.f_code), id(frame.f_globals)))
        site = ran and ran.summary.computed.get(offset)
        if not site:
            return
        reach, owner, name, use = self.reach, _peek(frame, site.owner), _peek(frame, site.name), site.use
        if type(name) is str:
            reach.follow_from(owner, (Step("attribute", name),), use)
        elif owner is MISSING:
            reach.read_everything()
        elif id(owner) in reach.known:
            reach.touch_all(owner, use)
        elif id(type(owner)) in reach.known:
            reach.touch_all(type(owner), use)
        open_escaped(reach)


def _with_keys(steps: Steps, values: Mapping[str, Any]) -> Steps:
    def resolved(variable: Variable) -> Any:
        key = values.get(variable.name, ANY)
        return key if key is not MISSING and is_simple_key(key) else ANY

    return tuple([Step(kind, resolved(key) if type(key) is Variable else key) for kind, key in steps])


def _peek(frame: types.FrameType, path: Path) -> Any:
    if path.root is None:
        return MISSING
    values = frame.f_locals
    scope = frame.f_globals if path.root.scope is Scope.GLOBAL else values
    return attributes.peek(scope.get(path.root.name, MISSING), _with_keys(path.steps, values))
