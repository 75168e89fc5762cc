"""Writing a program with state: a generator, `world`, that sets up some variables and a function, and calls it.

A variable is a global, a closure cell or an attribute of `self`, with its value inside a chain of holders. Each read
takes its own routes along that chain, and may start from another name for one of its links. Between the calls, any
link may be edited, replaced or put back.
"""

import itertools
import re
import string
import textwrap
from typing import NamedTuple

from fuzz.scope import Tape
from fuzz.state import templates
from fuzz.state.templates import NUMBER, TENSOR, Holder, Use

_MAX_VARIABLES = 4


def _filled(template, **fields):
    """Fields that are not given stay as they are."""
    return string.Template(template).safe_substitute(fields)


def _function(signature, lines):
    return [f"def {signature}:", *textwrap.indent("\n".join(lines), "    ").splitlines()]


class _Variable(NamedTuple):
    root: str
    declaration: str  # what a function says before it assigns to the root
    holders: list[Holder]  # the outermost first
    use: Use

    def link(self, depth=None):
        """An expression for what lies inside the first `depth` holders."""
        text = self.root
        for holder in self.holders[:depth]:
            text = _filled(holder.get, o=text)
        return text

    def held(self, value, start=0, stop=None):
        for holder in reversed(self.holders[start:stop]):
            value = _filled(holder.make, v=value)
        return value

    def owner_depth(self, depth):
        """How far to go for the holder that an assignment at `depth` changes. None if it changes the root."""
        return next((i for i in reversed(range(depth)) if self.holders[i].put), None)

    def is_observed(self):
        """A number that is never read, and is added to a container or stored by a computed key, is a log too."""
        at = self.owner_depth(len(self.holders))
        is_added = at is not None and re.search(r"\.(add|append|update)\(|str\(", self.holders[at].setter())
        is_log = is_added and self.use.value == NUMBER and "READ" not in self.use.lines
        return bool(self.use.observed) and not is_log

    def assignment(self, depth, value, owner=None):
        """`owner` is an expression for the holder that changes."""
        at = self.owner_depth(depth)
        if at is None:
            return f"{self.root} = {self.held(value, 0, depth)}"
        return _filled(self.holders[at].setter(), o=owner or self.link(at), v=self.held(value, at + 1, depth))


class _World:
    def __init__(self):
        self.setup, self.statements, self.variables, self.edits = [], [], [], []
        self.aliases = []  # assignments that give a link another name, and so follow every change
        self.has_bodies = self.may_refuse = False
        self._counter = itertools.count()
        self._tape = Tape(b"")
        self._caches = True  # whether reads may go through one

    def _numbered(self, template):
        """A holder or a route with names of its own."""
        n = next(self._counter)
        return template._make(field and _filled(field, n=n) for field in template)

    def _small(self, template):
        return _filled(template, k=1 + self._tape.below(4))

    def _variable(self, use):
        tape, root = self._tape, f"s{next(self._counter)}"
        holders = [tape.choice(templates.HOLDERS) for _ in range(tape.choice((0, 1, 1, 1, 2, 2, 3)))]
        special = {NUMBER: templates.NUMBER_HOLDERS, TENSOR: templates.TENSOR_HOLDERS}.get(use.value)
        if special and tape.chance(0.3):
            holders.append(tape.choice(special))
        holders = list(map(self._numbered, holders))
        scope = tape.choice(("nonlocal", "global", None))
        root, declaration = (root, f"{scope} {root}") if scope else (f"net.{root}", "")
        variable = _Variable(root, declaration, holders, use)
        self.setup += [declaration] * (scope == "global") + [x.definition for x in holders if x.definition]
        self.setup.append(f"{root} = {variable.held(self._small(use.value))}")
        self.variables.append(variable)
        return variable

    def _route(self, route, argument, body):
        route = self._numbered(route)
        self.setup += filter(None, [_filled(route.definition, body=body)])
        self.edits += filter(None, [route.edit])
        instance = None
        if "$r" in route.use:
            name = re.match(r"class (\w+)", route.definition)[1]
            instance = f"{name}({argument})"
            if argument == "None":
                self.setup.append(f"{name.lower()} = {instance}")
                instance = name.lower()
        return _filled(route.use, a=argument, body=body, r=instance)

    def _reach(self, subject, holders, is_local=False, routes=templates.ROUTES):
        """An expression for what is inside `holders`, of which `subject` is the first."""
        tape = self._tape
        while tape.chance(0.25) or holders:
            if holders and not tape.chance(0.25):
                subject, holders = _filled(holders[0].get, o=subject), holders[1:]
                continue
            inside = len(holders) - tape.below(len(holders) + 1)
            route = tape.choice(routes if inside == len(holders) else templates.ROUTES)
            if is_local or tape.chance(0.5):
                subject = self._route(route, subject, self._reach("o", holders[:inside], is_local=True))
            else:
                subject = self._route(route, "None", self._reach(subject, holders[:inside]))
            holders = holders[inside:]
        return subject

    def _start(self, variable):
        """A name for a link that the function does not replace, and the holders from there on."""
        at = variable.owner_depth(len(variable.holders))
        if at is None or not self._tape.chance(0.2):
            return variable.root, variable.holders
        name, depth = f"alias{next(self._counter)}", self._tape.below(at + 1)
        self.aliases.append(f"{name} = {variable.link(depth)}")
        return name, variable.holders[depth:]

    def _read(self, variable):
        is_setting = variable.use in templates.SETTINGS
        # A number that is stored again must not be rounded on the way.
        routes = templates.ROUTES + templates.NUMBER_ROUTES * 2 * is_setting
        text = self._reach(*self._start(variable), routes=routes)
        # A counter behind a cache would not be read on every call, and so be a pure one on some.
        if is_setting and self._caches and self._tape.chance(0.1):
            return self._route(self._tape.choice(templates.CACHED_ROUTES), "None", text)
        return text

    def _other(self):
        numbers = [x for x in self.variables if x.use in templates.SETTINGS]
        return self._read(self._tape.choice(numbers) if numbers else self._variable(templates.SETTINGS[0]))

    def _with_reads(self, line, variable):
        return re.sub("READ|OTHER", lambda x: self._read(variable) if x[0] == "READ" else self._other(), line)

    def _with_target(self, line, variable):
        """The lines that stand for one with `PLACE` in it."""
        depth, margin = len(variable.holders), re.match(" *", line)[0]
        at = variable.owner_depth(depth)
        owner = None if at is None else self._reach(variable.root, variable.holders[:at])
        lines = []
        if owner and self._tape.chance(0.3):
            lines, owner = [f"{margin}owner = {owner}"], "owner"
        assignment = variable.assignment(depth, "new", owner)
        target = assignment.removesuffix(" = new")
        # An augmented assignment also reads its target, which may not exist yet.
        if target != assignment and (
            "+=" not in line or variable.assignment(depth, "new") == f"{variable.link()} = new"
        ):
            return [*lines, line.replace("PLACE", target)]
        lines += [f"{margin}new = READ"] * ("+=" in line)
        return [*lines, line.replace("PLACE", "new"), margin + assignment]

    def _in_frame(self, line):
        """Sometimes as a call, so that a frame starts between a write and a read."""
        if not self._tape.chance(0.3):
            return line
        if line.startswith("y = "):
            return f"y = (lambda: {line.removeprefix('y = ')})()"
        return f"(lambda: {line})()" if line.startswith("READ.") else line

    def add(self, step):
        """A variable, and the statements that use it."""
        self._tape = tape = Tape(step)
        use = tape.choice(tape.choice((templates.SETTINGS, templates.READS, templates.WRITES)))
        call = tape.choice(
            tape.choice(([None], [None], [None], templates.CALLS, templates.CALLS, templates.BODIES))
        )
        variable, lines = self._variable(use), []
        # Tracing a branch fills an `lru_cache` that it uses, also if it is not taken.
        self._caches = call != templates.COND
        for line in map(self._in_frame, use.lines.splitlines()):
            lines += self._with_target(line, variable) if "PLACE" in line else [line]
        lines = [self._with_reads(line, variable) for line in lines]
        if (
            variable.declaration
            and "PLACE" in use.lines
            and variable.owner_depth(len(variable.holders)) is None
        ):
            lines.insert(0, variable.declaration)
        if call:
            helper = f"h{next(self._counter)}"
            definition = _function(f"{helper}(y)", [*lines, "return y"])
            (self.setup if tape.chance(0.5) else self.statements).extend(definition)
            lines = [f"y = {self._with_reads(_filled(call, h=helper), variable)}"]
        self.statements += lines
        fills = any("defaultdict(lambda" in holder.make for x in self.variables for holder in x.holders)
        self.has_bodies |= call in templates.BODIES
        self.may_refuse |= call in templates.BODIES and (use.changes or fills or bool(self.edits))

    def _change(self):
        """A statement between two calls."""
        tape = self._tape
        variable = tape.choice(self.variables)
        depth = len(variable.holders) - tape.below(len(variable.holders) + 1) * tape.chance(0.5)
        edits = [_filled(edit, o=variable.link()) for edit in variable.use.edits]
        edits += [_filled(x.edit, o=variable.link(i)) for i, x in enumerate(variable.holders) if x.edit]
        if (edits or self.edits) and tape.chance(0.5):
            return self._small(tape.choice(edits + self.edits))
        if tape.chance(0.25):
            first = f"{variable.root.removeprefix('net.')}_{depth}"
            if (line := f"{first} = {variable.link(depth)}") not in self.setup:
                self.setup.append(line)
            return variable.assignment(depth, first)
        return variable.assignment(depth, variable.held(self._small(variable.use.value), depth))

    def calls(self, step):
        """Some changes, and then one or two calls."""
        self._tape = tape = Tape(step)
        lines = [self._change() for _ in range(1 + tape.below(2))] + self.aliases
        for _ in range(1 + tape.below(2)):
            x = f"torch.tensor([{tape.choice((1.0, -1.0, 2.0))}, 0.5])"
            lines.append(f"{'with torch.no_grad(): ' * tape.chance(0.1)}y = fast({x})\nyield y, state()")
        return lines


def write_program(tape, steps, rounds):
    """The source, and whether functrace may refuse it: a loop's body or a branch changes state."""
    world = _World()
    for step in steps[:_MAX_VARIABLES]:
        world.add(step)
    calls = [line for step in rounds for line in world.calls(step)]
    observed = [_filled(x.use.observed, o=x.link()) for x in world.variables if x.is_observed()]
    # A loop or a branch traces its body also without `jit`.
    entry = "net" if world.has_bodies and tape.chance(0.25) else tape.choice(templates.ENTRIES)
    statements = [line.replace("net.", "self.") for line in world.statements]
    lines = [
        tape.choice(templates.NETS),
        "net = Net()",
        *world.setup,
        *world.aliases,
        *_function("forward(self, x)", ["y = x", *statements, "return y"]),
        f"def state(): return [{', '.join(observed)}]",
        "Net.forward = forward",
        f"fast = {entry}",
        "for _ in range(2): yield fast(torch.tensor([1.0, 0.5])), state()",
        *calls,
    ]
    return "\n".join(_function("world()", lines)), world.may_refuse
