"""The full backward hooks and backward pre-hooks of a module that is called inside a traced function.

As in torch, the module's inputs pass through one node and its outputs through another. Their backward functions
have torch's own `BackwardHook` call the hooks, with real tensors. The first node needs the outputs' gradients too,
so it has a further result for each output, a *link*, which is added to that output and so gets its gradient.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import BackwardHook

from functrace import primitives as p
from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir import CPU, Atom, Equation, Literal, Program, TensorType, Var
from functrace.ir.origin import located
from functrace.ir.substitution import settled
from functrace.staging.attributes import of_same_class
from functrace.staging.autograd.callbacks import FLAG, call_back, zeros_of
from functrace.staging.autograd.closures import Closure
from functrace.tracing.gradient_flow import needs_gradient
from functrace.tracing.trace import Trace, current_trace
from functrace.tracing.tracer import Storage, type_of
from functrace.transforms.bodies import build_body, types_of
from functrace.transforms.custom_rules import Backward, CustomRule, Variant, VjpDerivative, custom_p
from functrace.transforms.flags import Flags, parts, place, present, select

_NAME = "backward_hook"
_NOT_YET_COMPUTED = (
    "A module's backward hook refers to a tensor that the traced function stores or writes, "
    "in a backward pass that is traced too.\n"
    "Call backward() outside the function, or use Tensor.register_hook from a forward hook."
)
Gradients = Sequence[torch.Tensor | None]
Hook = Callable[..., Any]


class _Hooks(NamedTuple):
    """The arguments of `BackwardHook`."""

    module: torch.nn.Module
    full: tuple[Hook, ...]
    pre: tuple[Hook, ...]


class _NotYetComputed(torch.Tensor):
    """Stands, for a hook that runs within the program, for a tensor that is stored only after the run."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise UnsupportedError(_NOT_YET_COMPUTED)

    def item(self) -> Any:
        return self


class _HookedCalls:
    """The calls of modules with hooks, in a trace and those inside it."""

    def __init__(self) -> None:
        self.hooks: list[_Hooks] = []
        self.views: list[Storage] = []  # of what the nodes give, which in eager are views
        self._closure: tuple[Closure, int] | None = None

    def note_stored_tensors(self, trace: Trace) -> None:
        closure = Closure(tuple(self.hooks), trace)
        if count := len(closure.take_tensors()):
            self._closure = closure, count

    @contextlib.contextmanager
    def bound(self, number: int) -> Iterator[BackwardHook]:
        """Under autograd the call has returned, and the hooks find Python's state as they would in eager."""
        if self._closure is None or torch_internals.backward_pass_id() != -1:
            yield BackwardHook(*self.hooks[number])
            return
        closure, count = self._closure
        if not closure.has_all_places():
            raise UnsupportedError(_NOT_YET_COMPUTED)
        with closure.bound([torch.empty(0).as_subclass(_NotYetComputed)] * count) as hooks:
            yield BackwardHook(*(hooks if number < len(hooks) else self.hooks)[number])


_CALLS: weakref.WeakKeyDictionary[Trace, _HookedCalls] = weakref.WeakKeyDictionary()


def has_hooked_calls(trace: Trace) -> bool:
    return trace in _CALLS


def before_derivative(trace: Trace) -> None:
    """The hooks of the calls so far may be about to become part of `trace`'s own program."""
    if calls := _CALLS.get(trace.lineage()[-1]):
        calls.note_stored_tensors(trace)


def require_unwritten(trace: Trace) -> None:
    """Once the function has returned. A write would have taken the node out of eager's graph, so torch forbids it."""
    views = _CALLS[trace].views if trace in _CALLS else []
    written = next((storage for storage in views if storage.written), None)
    views.clear()
    if written:
        message = (
            "An input or output of a module with backward hooks is a view and is being modified inplace."
        )
        raise RuntimeError(located(message, written.location, "Clone it first."))


def _node(
    values: Sequence[Atom], links: Sequence[TensorType], backward: Callable[[Gradients], Gradients]
) -> dict[str, Any]:
    """The parameters of a `custom` equation that gives `values`, and zeros for the `links`.

    `backward` gets a gradient or None for each of those results.
    """
    types = types_of(values)
    results = [*types, *links]

    def run(*operands: torch.Tensor) -> Gradients:
        flags, gradients = parts(operands, len(results))
        return backward([x if flag else None for x, flag in zip(gradients, flags, strict=True)])

    program = build_body(
        [[FLAG] * len(results), results], lambda flags, cts: call_back(_NAME, run, [*flags, *cts], types)
    )
    inputs, own = list(map(Var, types)), list(map(Var, results))
    derivative = VjpDerivative(
        Program([*inputs, *own], [], [*own, *[Literal(True, FLAG)] * len(results)]),
        Backward(_NAME, (Variant(program, (True,) * len(types), None),), len(results)),
    )
    rule = CustomRule(_NAME, derivative, (True,) * len(types), (True,) * len(results), False)
    primal = Program(inputs, [], [*inputs, *(Literal(0.0, link) for link in links)], _NAME)
    return {"primal": primal, "rule": rule}


class _Side(NamedTuple):
    """A module's positional arguments, or its results: the types of the tensors, and which have a gradient."""

    items: list[TensorType | None]
    tracked: Flags

    @property
    def types(self) -> list[TensorType]:
        return list(filter(None, select(self.items, self.tracked)))

    def send(self, setup: Callable[[Any], Any], gradients: Gradients) -> Gradients:
        """What becomes of `gradients` in the node that `setup` puts on such tensors."""
        items: list[Any] = [x and zeros_of(x.with_shape(())).expand(settled(x.shape)) for x in self.items]
        leaves = [x.requires_grad_() for x in select(items, self.tracked)]
        with torch.enable_grad():
            roots = select(setup(tuple(items)), self.tracked)
        given = present(gradients)
        if not any(given):
            return gradients
        return torch.autograd.grad(select(roots, given), leaves, select(gradients, given), allow_unused=True)


class TracedBackwardHook:
    """Stands for torch's `BackwardHook` in one traced call of a module."""

    def __init__(self, module: torch.nn.Module, full: Sequence[Hook], pre: Sequence[Hook]) -> None:
        self._calls = _CALLS.setdefault(current_trace().lineage()[-1], _HookedCalls())
        self._number = len(self._calls.hooks)
        self._calls.hooks.append(_Hooks(module, tuple(full), tuple(pre)))
        self._inputs = self._outputs = _Side([], ())
        self._first_node: Equation | None = None

    def setup_input_hook(self, args: Any) -> Any:
        self._inputs, values = self._read(args)
        if not values or not self._calls.hooks[self._number].full:
            return self._replaced(args, self._inputs, values)
        passed = custom_p.many(*values, **_node(values, (), lambda gradients: gradients))
        self._first_node = current_trace().builder.equations[-1]
        return self._replaced(args, self._inputs, passed)

    def setup_output_hook(self, result: Any) -> Any:
        results = result if isinstance(result, tuple) else (result,)
        self._outputs, values = self._read(results)
        if not values:
            return result
        presence: Sequence[Atom] = []  # a link whose gradient says which of the others are not None
        if self._first_node:
            *links, last = self._add_links(self._first_node)
            values = [p.reroute(y, y + link) for y, link in zip(values, links, strict=True)]
            presence = [last]
        if self._calls.hooks[self._number].pre or not self._inputs.types:
            operands = [*values, *presence]
            values = [*custom_p.many(*operands, **_node(operands, (), self._at_outputs))[: len(values)]]
        results = self._replaced(results, self._outputs, values)
        return results if isinstance(result, tuple) else results[0]

    def _read(self, items: Sequence[Any]) -> tuple[_Side, list[Atom]]:
        trace = current_trace()
        trace.mark()
        tracked = tuple(
            torch.is_grad_enabled() and isinstance(x, torch.Tensor) and needs_gradient(x, trace)
            for x in items
        )
        values = list(map(trace.read, select(items, tracked)))
        return _Side([type_of(x) if isinstance(x, torch.Tensor) else None for x in items], tracked), values

    def _replaced(self, items: Any, side: _Side, values: Sequence[Atom]) -> Any:
        trace, items_now = current_trace(), list(items)
        for position, value in zip(select(range(len(items)), side.tracked), values, strict=True):
            new = trace.wrap(value, trace.alias(items[position]).layout.strides, requires_grad=True)
            self._calls.views.append(trace.alias(new).storage)
            items_now[position] = of_same_class(new, items[position])
        return items if not values else tuple(items_now) if type(items) is tuple else type(items)(*items_now)

    def _add_links(self, node: Equation) -> list[Var]:
        """The outputs' types are known only now, so the first node is replaced by one that has them."""
        types = [*self._outputs.types, TensorType((len(self._outputs.types),), torch.float32, CPU)]
        links, params = list(map(Var, types)), _node(node.operands, types, self._at_inputs)
        current_trace().reader.replace(node, node.replace(outputs=(*node.outputs, *links), params=params))
        return links

    def _at_outputs(self, gradients: Gradients) -> Gradients:
        """Calls the pre-hooks, and if no input has a gradient, also the others."""
        with self._calls.bound(self._number) as hook:
            hook.n_inputs = len(self._inputs.tracked)
            hook.input_tensors_index = [] if self._inputs.types else None  # type: ignore[assignment]
            found = self._outputs.send(hook.setup_output_hook, gradients[: len(self._outputs.types)])
        presence = torch.tensor(present(found), dtype=torch.float32, device=CPU)
        return [*found, presence][: len(gradients)]

    def _at_inputs(self, gradients: Gradients) -> Gradients:
        of_inputs, (*of_outputs, presence) = parts(gradients, len(self._inputs.types))
        if presence is not None:
            of_outputs = [x if flag else None for x, flag in zip(of_outputs, presence, strict=True)]
        elif not any(present(of_outputs)):  # the gradient has not come through the module
            return of_inputs
        with self._calls.bound(self._number) as hook:
            hook.grad_outputs = tuple(place(of_outputs, self._outputs.tracked))  # type: ignore[assignment]
            return self._inputs.send(hook.setup_input_hook, of_inputs)
