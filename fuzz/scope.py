"""Writing a function one statement at a time. Each runs in eager as it is written, so it is well typed."""

import itertools
from typing import NamedTuple

import torch

from fuzz import eager

MAX_ELEMENTS = 50_000


class Rejected(Exception):
    """The statement being written does not suit the values at hand."""


class Tape:
    """The choices for one statement, read from bytes. Zeros give the simplest one, which shrinking aims for."""

    def __init__(self, data):
        self._bytes = itertools.chain(data, itertools.repeat(0))

    def below(self, count):
        if count < 1:
            raise Rejected
        return next(self._bytes) % count if count > 1 else 0

    def choice(self, options):
        return options[self.below(len(options))]

    def chance(self, probability):
        return next(self._bytes) >= 256 * (1 - probability)

    def shuffled(self, items):
        items = list(items)
        return [items.pop(self.below(len(items))) for _ in range(len(items))]


class Rules(NamedTuple):
    """What a program may do. Each property has its own."""

    dtypes: tuple
    families: tuple
    writes_arguments: bool = False
    has_float: bool = False  # whether the Python float `rate` is an argument
    prefers_floats: bool = False


class Scope:
    """The statements of one function, and the names of the tensors that it can read."""

    def __init__(self, rules, arguments):
        self.rules, self.lines, self.names, self.depth = rules, [], list(arguments), 0
        self.unread = []
        self.values = eager.namespace() | arguments
        # Memory that must not be written: a loop's body may write only to what it has made.
        self.frozen = set() if rules.writes_arguments else set(map(self.memory, arguments))
        self._counter = itertools.count()

    def inner(self, parameters, closed_over=()):
        """The scope of a nested function. `parameters` has an expression for a value of each."""
        scope = Scope(self.rules, {})
        scope.values, scope._counter, scope.depth = self.values, self._counter, self.depth + 1
        for name, expression in parameters.items():
            self.values[name] = self.evaluate(expression)
        scope.names = [*closed_over, *parameters]
        scope.frozen = set(map(self.memory, scope.names))
        return scope

    def __getitem__(self, name):
        return self.values[name]

    def memory(self, name):
        return self[name].untyped_storage().data_ptr()

    def fresh(self, prefix="v"):
        return f"{prefix}{next(self._counter)}"

    def evaluate(self, expression):
        try:
            return eval(expression, self.values)
        except (RuntimeError, IndexError, TypeError, ValueError, OverflowError) as error:
            raise Rejected from error

    def run(self, *lines):
        try:
            exec("\n".join(lines), self.values)
        except (RuntimeError, IndexError, TypeError, ValueError, OverflowError) as error:
            raise Rejected from error
        self.lines += lines

    def let(self, expression):
        name, value = self.fresh(), self.evaluate(expression)
        if not isinstance(value, torch.Tensor) or value.numel() > MAX_ELEMENTS or value.ndim > 5:
            raise Rejected
        self.values[name] = value
        self.lines.append(f"{name} = {expression}")
        self.declare(name)
        return name

    def declare(self, *names):
        self.names += names
        self.unread += names

    def pick(self, tape, suits=lambda x: True):
        """A tensor's name, most often a recent one so that chains are long. None if none suits."""
        names = [name for name in reversed(self.names) if suits(self[name])]
        if not names:
            return None
        if self.rules.prefers_floats and not tape.chance(0.2):
            names = [name for name in names if self[name].is_floating_point()] or names
        name = tape.choice(names if tape.chance(0.4) else names[:2])
        if name in self.unread:
            self.unread.remove(name)
        return name
