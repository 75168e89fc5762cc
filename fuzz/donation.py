"""The `donation` property: an update step whose arguments are donated, at a size that takes two threads."""

import contextlib
import functools
import math
from unittest import mock

import torch

import functrace as ft
from functrace.backends.cpu.codegen import generate
from functrace.compiler import donation
from functrace.compiler.kernel import Load
from functrace.testing.comparison import copied
from fuzz.fields import broadcasts_to
from fuzz.properties import Values
from fuzz.rounding import Mismatch
from fuzz.scope import Rules, Scope
from fuzz.statements import write_statements

_SHAPES = ((49_999,), (220, 220), (7, 7001), (3001, 16), (5, 99, 99))
_RULES = Rules((torch.float32, torch.float64), ("arithmetic", "arithmetic", "selections", "reductions"))
# The next value of {x}, from values that broadcast to it. The last ones read it in another order.
_UPDATES = (
    *["{x} + 1", "{x} * 0.5 + {y}", "{x} - {y} / ({z}.abs() + 1)", "{x} * {y} - {z}"] * 2,
    "torch.where({y} > 0, {x} + {z}, {x} * 2)",
    "({x} - {x}.amax()) * {y}",
    "{x} * {y} + {x}.flip(list(range({x}.ndim)))",
    "{x} * {y} + {x}.flatten()[0]",
    "{x} * {y} - {x}.flatten().roll(1).view({x}.shape)",
)


def shapes(tape):
    """Some 0-dim or broadcast ones, and then one or two large ones."""
    shape = tape.choice(_SHAPES)
    parts = [(), (), (1,), shape[-1:], (*shape[:-1], 1)]
    small = sorted((tape.choice(parts) for _ in range(1 + tape.below(2))), key=math.prod)
    return small + [shape] * (1 + tape.below(2))


def _can_update(x, operand):
    return operand.is_floating_point() and broadcasts_to(operand.shape, x.shape)


def write_program(tape, arguments, steps):
    scope = Scope(_RULES, {f"a{number}": x for number, x in enumerate(arguments)})
    parameters, results = list(scope.names), []
    for x in parameters:
        if tape.chance(0.3):
            write_statements(scope, [steps.pop() for _ in steps[:1]])
        y, z = (scope.pick(tape, functools.partial(_can_update, scope[x])) for _ in "yz")
        results.append(scope.let(tape.choice(_UPDATES).format(x=x, y=y, z=z)))
    results = tape.shuffled(results + [scope.pick(tape)] * tape.chance(0.2))
    return "\n    ".join([f"def f({', '.join(parameters)}):", *scope.lines, f"return [{', '.join(results)}]"])


def _elements(address, sizes):
    """For each iteration of a kernel, the element that it accesses."""
    elements = torch.tensor(address.offset)
    for size, stride in zip(sizes, address.strides, strict=True):
        elements = elements[..., None] + torch.arange(size) * stride
    return elements.flatten()


def _check_overwriting(launch, source, result):
    """No iteration may load from `source` an element that another stores to `result`, which is the same memory.

    This tries every iteration, so that it shares no reasoning with the compiler.
    """
    kernel, buffers = launch.kernel, launch.reads + launch.writes
    loads = [x for x in kernel.body if isinstance(x, Load) and buffers[x.buffer] is source]
    for store in (x for x in kernel.stores if buffers[x.buffer] is result):
        stored = _elements(store.address, kernel.sizes)
        writers = stored.bincount(minlength=source.type.numel)
        for load in loads:
            loaded = _elements(load.address, kernel.sizes)
            if load.args or (writers[loaded] > (loaded == stored)).any():
                raise Mismatch(f"a kernel overwrites a donated {source.type} that other iterations load")


@contextlib.contextmanager
def _two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Donation(Values):
    """With donated arguments, `jit(f)` gives eager's results and spares the others, by a plan that has no race."""

    def __init__(self, trial, backend):
        super().__init__(trial, backend)
        # The option's bits are the arguments that are kept.
        self.donated = [i for i in range(len(trial.arguments)) if not trial.option >> i & 1]
        self._function = ft.jit(self.traced, backend=backend, donate_argnums=self.donated)
        self.overwrites_on_threads = False

    def call(self, f):
        arguments = [copied(x).detach() for x in self.trial.arguments]
        return [*f(*arguments), *(x for i, x in enumerate(arguments) if i not in self.donated)]

    def run(self):
        choose = donation.reused_arguments

        def checked(plan, donated):
            reused = choose(plan, donated)
            for step in plan.steps:
                for result in (x for x in step.writes if reused.get(x) in step.reads):
                    _check_overwriting(step, reused[result], result)
                    self.overwrites_on_threads |= generate(step.kernel, True).max_threads > 1
            return reused

        with mock.patch.object(donation, "reused_arguments", checked), _two_threads():
            return self.call(self._function)

    def outcome(self):
        return super().outcome()._replace(is_threaded=self.overwrites_on_threads)
