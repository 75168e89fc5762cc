"""What a code object can read and write, as paths such as `self.config.rate` or `state["t"]`.

The instructions are run on a stack of paths. A path that meets an instruction which is not understood here
counts as read, so a new version of Python can only make the result less precise.
"""

from __future__ import annotations

import dis
import enum
import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple


class Use:
    """What code does with the end of a path. These are bits."""

    READ = 1  # the value may flow anywhere
    STORE = 2
    COUNT = 4  # as in `x.n += 1`: the value flows only back to its own place
    LOG = 8  # as in `x.append(y)`: the container is added to, and nothing comes out of it
    CALL = 16  # and nothing else. A Python function that does not start has not been used.
    HOLD = 32  # of a place: the container in it is only written to


class Scope(enum.Enum):
    LOCAL = enum.auto()  # also a closure variable
    GLOBAL = enum.auto()
    IMPORT = enum.auto()


class Variable(NamedTuple):
    name: str  # a relative import keeps its dots
    scope: Scope


# The key of an item that is known only as the code runs.
ANY: Any = object()


class Step(NamedTuple):
    """`kind` is "attribute", "all" of those, "item", "get", "len" or "next". A key may be a local `Variable`.

    It is "whole" for a value that is compared or turned into text.
    """

    kind: str
    key: Any = None


Steps = tuple[Step, ...]


class Path(NamedTuple):
    """Without a root, the steps start from a value that is not known, such as the result of a call."""

    root: Variable | None = None
    steps: Steps = ()

    def then(self, kind: str, key: Any = None) -> Path:
        return Path(self.root, (*self.steps, Step(kind, key)))


class Access(NamedTuple):
    path: Path
    use: int


class ComputedName(NamedTuple):
    """A call such as `getattr(owner, name)`, whose name is not a constant."""

    owner: Path
    name: Path
    use: int


class TypeTest(NamedTuple):
    """`type(subject)`, which is compared with `other`. Either may be a path with no root."""

    subject: Path
    other: Path


class Summary(NamedTuple):
    accesses: tuple[Access, ...]
    computed: dict[int, ComputedName]  # by the offset of the call
    # The variables whose value, when a frame starts, is the one that its instructions see.
    constant_locals: frozenset[str]
    type_tests: tuple[TypeTest, ...]
    identified: tuple[Path, ...]  # what it takes the `id` or the `hash` of


class _Constant(NamedTuple):
    value: Any


class _Sum(NamedTuple):
    """The value at `path`, with something added to it or the like."""

    path: Path


_UNKNOWN, _NULL = Path(), _Constant(None)
_IDENTIFIERS = [Path(Variable(name, Scope.GLOBAL)) for name in ("id", "hash")]
_NEXT = Step("next")
_ENDS_OF_EXPRESSIONS = ("JUMP", "STORE", "POP_TOP", "RETURN", "YIELD", "RAISE", "FOR_ITER")
_LOGGING_METHODS = frozenset({"add", "append", "appendleft", "extend", "update"})
_BY_NAME = {"getattr": Use.READ, "hasattr": Use.READ, "setattr": Use.STORE, "delattr": Use.STORE}
_UNBOUND: dict[Any, tuple[int, int]] = {"__getattribute__": (2, Use.READ), "__setattr__": (3, Use.STORE)}
# These hand over all of an object's attributes, or one by a computed name, without any event to tell of it.
_ALL_ATTRIBUTES = frozenset({"__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__"})
_ONE_RESULT = ("BUILD_", "FORMAT_", "UNARY_", "BINARY_", "COMPARE_OP", "IS_OP", "CONVERT_VALUE", "TO_BOOL")
_ONE_RESULT_EXACTLY = frozenset({"GET_ITER", "MAKE_FUNCTION", "LIST_EXTEND", "LOAD_SMALL_INT"})
_ON_THE_WHOLE = ("FORMAT_", "CONVERT_VALUE", "COMPARE_OP")
_NO_EFFECT = frozenset({"NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "MAKE_CELL", "COPY_FREE_VARS"})
_FORMAT_FIELD = re.compile(r"\{\w*([.[][^{}]*)")


def attributes_in(template: str) -> list[str]:
    """Those that `template.format` would read, as `rate` in "{0.rate}"."""
    return [name for field in _FORMAT_FIELD.findall(template) for name in re.findall(r"\.(\w+)", field)]


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions inside it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from nested_codes(constant)


def _as_key(value: Any) -> Any:
    if type(value) is _Constant and type(value.value) in (str, int, bool):
        return value.value
    is_local = type(value) is Path and value.root and value.root.scope is Scope.LOCAL and not value.steps
    return value.root if is_local else ANY


def _whole(value: Any) -> Any:
    return value.then("whole") if type(value) is Path and value != _UNKNOWN else value


def _place_of(path: Path) -> Path:
    return Path(path.root, tuple(Step("item", x.key) if x.kind == "get" else x for x in path.steps))


class _Interpreter:
    """The stack is emptied at each jump and at each target of one, so every block starts from nothing."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._stack: list[Any] = []
        self._has_keywords = False
        self.accesses: dict[Access, None] = {}
        self.computed: dict[int, ComputedName] = {}
        self.assigned: set[str] = set()
        self.identified: list[Path] = []
        self.type_tests: list[TypeTest] = []
        self._types: list[Path] = []  # the result of each of those calls, which only its identity tells apart
        self._in_expression: list[Path] = []  # those since the last jump, store or statement
        for instruction in dis.get_instructions(code):
            if instruction.is_jump_target:
                self._flush()
                self._in_expression.clear()
            if instruction.opname not in _NO_EFFECT:
                self._run(instruction)
        self._flush()

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() if self._stack else _UNKNOWN for _ in range(count)][::-1]

    def _emit(self, path: Path, use: int) -> None:
        if path != _UNKNOWN:
            self.accesses[Access(path, use)] = None
        if use == Use.READ and path in _IDENTIFIERS:  # as in `map(id, items)`
            self.identified.append(_UNKNOWN)

    def _read(self, *values: Any) -> None:
        for value in values:
            if type(value) is not _Constant:
                self._emit(value.path if type(value) is _Sum else value, Use.READ)

    def _read_anywhere(self, names: Iterable[str]) -> None:
        self._read(*[_UNKNOWN.then("attribute", name) for name in names])

    def _path(self, value: Any) -> Path:
        if type(value) is Path:
            return value
        self._read(value)
        return _UNKNOWN

    def _flush(self) -> None:
        self._read(*self._pop(len(self._stack)))

    def _store(self, target: Path, value: Any) -> None:
        if type(value) is _Sum and _place_of(value.path) == target:
            self._emit(target, Use.COUNT)
        else:
            self._read(value)
            self._emit(target, Use.STORE)

    def _item(self, container: Any, key: Any, kind: str = "item") -> Path:
        self._read(key)
        return self._path(container).then(kind, _as_key(key))

    def _run(self, instruction: dis.Instruction) -> None:
        name, value, stack = instruction.opname, instruction.argval, self._stack
        count = instruction.arg or 0
        if self._types:
            self._note_use_of_type(name)
        if instruction.opcode in dis.haslocal or instruction.opcode in dis.hasfree:
            self._run_on_locals(instruction)
        elif name == "LOAD_CONST":
            stack.append(_Constant(value))
            self._read_anywhere(attributes_in(value) if type(value) is str else ())
            if type(value) is CodeType and not value.co_flags & inspect.CO_OPTIMIZED:
                # The frame of a class's body does not show its closure.
                self._read(*[Path(Variable(x, Scope.LOCAL)) for x in value.co_freevars])
        elif name == "MATCH_CLASS":
            keywords = getattr(self._pop(1)[0], "value", ())
            self._read_anywhere([*keywords, *["__match_args__"] * bool(count)])
            self._flush()
        elif name == "PUSH_NULL":
            stack.append(_NULL)
        elif name == "LOAD_GLOBAL":
            stack += [_NULL, Path(Variable(value, Scope.GLOBAL))][-_effect(instruction) :]
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            self._load_attribute(self._path(*self._pop(1)), value)
            stack += [_NULL] * _effect(instruction)
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
            stack.append(self._item(*self._pop(2)))
        elif name == "CONTAINS_OP":
            key, container = self._pop(2)
            self._read(self._item(container, key, "get"))
            stack.append(_UNKNOWN)
        elif name == "BINARY_OP":
            left, right = self._pop(2)
            self._read(right)
            stack.append(left if type(left) is _Sum else _Sum(self._path(left)))
        elif name == "STORE_GLOBAL":
            self._store(Path(Variable(value, Scope.GLOBAL)), *self._pop(1))
        elif name == "STORE_ATTR":
            stored, owner = self._pop(2)
            self._store(self._path(owner).then("attribute", value), stored)
        elif name == "STORE_SUBSCR":
            stored, container, key = self._pop(3)
            self._store(self._item(container, key), stored)
        elif name == "COPY":
            values = self._pop(count)
            stack += [*values, values[0]]
        elif name == "SWAP":
            first, *middle, last = self._pop(count)
            stack += [last, *middle, first]
        elif name == "KW_NAMES":
            self._has_keywords = True
        elif name in ("CALL", "CALL_KW"):
            first, second, *arguments = self._pop(count + 2 + (name == "CALL_KW"))
            positional = [] if self._has_keywords or name == "CALL_KW" else arguments
            self._has_keywords = False
            stack.append(self._call(first, second, arguments, positional, instruction.offset))
        elif name == "IMPORT_NAME":
            level, names = (getattr(x, "value", None) for x in self._pop(2))
            module = "." * (level or 0) + (value if names else value.partition(".")[0])
            stack.append(Path(Variable(module, Scope.IMPORT)))
        elif name == "IMPORT_FROM":
            module = self._path(*self._pop(1))
            stack += [module, module.then("attribute", value)]
        elif name == "POP_TOP" and stack and type(stack[-1]) is Path and stack[-1].steps[-1:] == (_NEXT,):
            self._emit(stack.pop(), Use.COUNT)
        elif name == "POP_TOP":
            self._read(*[x for x in self._pop(1) if type(x) is not Path or x.steps])
        elif name.startswith(_ONE_RESULT) or name in _ONE_RESULT_EXACTLY:
            operands = self._pop(1 - _effect(instruction))
            self._read(*(map(_whole, operands) if name.startswith(_ON_THE_WHOLE) else operands))
            stack.append(_UNKNOWN)
        else:
            self._run_unknown(instruction)

    def _note_use_of_type(self, instruction: str) -> None:
        if instruction == "RAISE_VARARGS":  # as in `raise TypeError(f"Got {type(x)}")`
            for number in reversed(range(len(self._types))):
                if any(self._types[number] is result for result in self._in_expression):
                    del self.type_tests[number], self._types[number]
        if any(word in instruction for word in _ENDS_OF_EXPRESSIONS):
            self._in_expression.clear()
        for number, result in enumerate(self._types):
            others = [x for x in self._stack[-2:] if x is not result]
            if instruction in ("LOAD_ATTR", "LOAD_METHOD") and self._stack and self._stack[-1] is result:
                del self.type_tests[number], self._types[number]  # as in `type(x).__name__`
                return
            is_compared = instruction in ("IS_OP", "COMPARE_OP", "CONTAINS_OP") and len(self._stack) > 1
            if is_compared and len(others) == 1 and type(others[0]) is Path:
                self.type_tests[number] = self.type_tests[number]._replace(other=others[0])

    def _run_on_locals(self, instruction: dis.Instruction) -> None:
        name, value = instruction.opname, instruction.argval
        variables = value if type(value) is tuple else (value,)
        # From Python 3.13 one instruction may do two, as STORE_FAST_LOAD_FAST does.
        verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
        if name.endswith("CLEAR"):  # a comprehension borrows the variable
            self.assigned.update(variables)
        if "FROM_DICT" in name or len(verbs) != len(variables):
            self._flush()
            return self._read(*[Path(Variable(x, Scope.LOCAL)) for x in variables])
        for verb, variable in zip(verbs, variables, strict=True):
            path = Path(Variable(variable, Scope.LOCAL))
            is_cell = variable in self._code.co_cellvars or variable in self._code.co_freevars
            if verb == "LOAD":
                # A cell goes into a closure, whose own code says what is done with it.
                self._stack.append(_UNKNOWN if is_cell and "DEREF" not in name else path)
            elif variable in self._code.co_freevars:
                self._store(path, self._pop(1)[0] if verb == "STORE" else _NULL)
            else:
                self.assigned.add(variable)
                self._read(*self._pop(verb == "STORE"))
        return None

    def _run_unknown(self, instruction: dis.Instruction) -> None:
        self._flush()
        if instruction.opcode in dis.hasname:
            name = instruction.argval
            self._load_attribute(_UNKNOWN, name)
            self._read(*self._pop(1), Path(Variable(name, Scope.GLOBAL)))

    def _load_attribute(self, owner: Path, name: str) -> None:
        if name in _ALL_ATTRIBUTES or name == "__setattr__":
            use = Use.STORE if name == "__setattr__" else Use.READ
            # On `super()` or `object`, it is about the frame's own `self`.
            for path in (owner, *[Path(Variable(x, Scope.LOCAL)) for x in self._code.co_varnames[:1]]):
                self._emit(path.then("all"), use)
        self._stack.append(owner.then("attribute", name))

    def _call(
        self, first: Any, second: Any, arguments: list[Any], positional: list[Any], offset: int
    ) -> Path:
        callee = self._path(second if first is _NULL else first)
        self._read(_NULL if first is _NULL else second)
        method = callee.steps[-1].key if callee.steps and callee.steps[-1].kind == "attribute" else None
        builtin = (
            callee.root.name if callee.root and callee.root.scope is Scope.GLOBAL and not callee.steps else ""
        )
        if method == "get" and positional:
            self._read(*positional[1:])
            return self._item(Path(callee.root, callee.steps[:-1]), positional[0], "get")
        if builtin in _BY_NAME and len(positional) >= 2:
            return self._call_by_name(builtin, positional, offset)
        if (
            method in _UNBOUND and len(positional) == _UNBOUND[method][0]
        ):  # as in `object.__setattr__(x, name, y)`
            name = _as_key(positional[1])
            step = ("attribute", name) if type(name) is str else ("all", None)
            self._emit(self._path(positional[0]).then(*step), _UNBOUND[method][1])
        if builtin == "vars" and len(positional) == 1:
            return self._path(positional[0]).then("attribute", "__dict__")
        if builtin == "next" and len(positional) == 1:
            self._read(callee)
            return self._path(positional[0]).then("next")
        self._emit(callee, Use.CALL | (Use.LOG * (method in _LOGGING_METHODS)))
        if builtin == "len" and positional:
            self._read(self._path(positional[0]).then("len"))
        else:
            is_text = builtin in ("repr", "str", "format") or method == "format"
            self._read(*(map(_whole, arguments) if is_text else arguments))
        if builtin in ("id", "hash") and positional:
            self.identified.append(positional[0] if type(positional[0]) is Path else _UNKNOWN)
        if builtin == "type" and len(positional) == 1:
            subject = positional[0] if type(positional[0]) is Path else _UNKNOWN
            self.type_tests.append(TypeTest(subject, _UNKNOWN))
            self._types.append(Path())
            self._in_expression.append(self._types[-1])
            return self._types[-1]
        return _UNKNOWN

    def _call_by_name(self, builtin: str, arguments: list[Any], offset: int) -> Path:
        owner, name, use = self._path(arguments[0]), _as_key(arguments[1]), _BY_NAME[builtin]
        self._read(*arguments[1:])
        if type(name) is not str:
            self._read(owner)
            self.computed[offset] = ComputedName(owner, self._path(arguments[1]), use)
        elif builtin == "getattr":
            self._load_attribute(owner, name)
            return self._stack.pop()
        else:
            self._emit(owner.then("attribute", name), use)
        return _UNKNOWN


def _effect(instruction: dis.Instruction) -> int:
    return dis.stack_effect(instruction.opcode, instruction.arg)


@functools.lru_cache(maxsize=8192)
def summary_of(code: CodeType) -> Summary:
    found = _Interpreter(code)
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    constant = frozenset({*parameters, *code.co_freevars} - found.assigned)
    return Summary(
        tuple(found.accesses), found.computed, constant, tuple(found.type_tests), tuple(found.identified)
    )
