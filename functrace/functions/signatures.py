"""The arguments that a program takes, and matching those of a call with them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
import torch

from functrace.errors import StructureError
from functrace.ir import Program, TensorType
from functrace.ir.origin import located
from functrace.ir.sizes import Size, Symbols
from functrace.ir.substitution import substituted
from functrace.ir.symbols import Binding
from functrace.staging import pytrees
from functrace.tracing.floats import concrete
from functrace.tracing.sparse.matrices import is_dense
from functrace.tracing.trace import state

_RETRACE = (
    "A program serves the types and the Python values that it was traced with. Trace it again for these."
)
Path = tuple[Hashable, ...]


class Source(NamedTuple):
    """Where a symbol gets its value: a dimension of a tensor among the leaves, or with None an int there."""

    leaf: int
    dim: int | None


def context_of(node: pytrees.Tree) -> Any:
    """What a container has besides its class, its keys and its children."""
    if node.kind is optree.PyTreeKind.NAMEDTUPLE:
        return node.type._fields
    if node.kind not in (optree.PyTreeKind.CUSTOM, optree.PyTreeKind.DEQUE):
        return None
    return node.walk(range(node.num_leaves), lambda _, data, __: data)


def _outline(node: pytrees.Tree, path: Path = ()) -> dict[Path, Any]:
    """Classes go by name, since a loaded program may lack them, and a notebook defines them again."""
    if node.is_leaf():
        return {path: None}
    outline: dict[Path, Any] = {path: (node.type.__name__, context_of(node))}
    for key, child in zip(node.entries(), node.children(), strict=True):
        outline.update(_outline(child, (*path, key)))
    return outline


def _is_same(given: Any, wanted: Any) -> bool:
    if given is wanted:
        return True
    given, wanted = given.item() if isinstance(given, np.generic) else concrete(given), concrete(wanted)
    kinds = {int if type(x) is Size else type(x) for x in (given, wanted)}
    if len(kinds) > 1 or isinstance(given, Program | np.ndarray | torch.Tensor):  # whose `==` says too little
        return False
    # repr tells -0.0 from 0.0, and equates NaNs.
    return repr(given) == repr(wanted) if kinds <= {float, complex} else given == wanted


def type_in_call(tensor: torch.Tensor) -> TensorType:
    return TensorType.of(tensor) if state.trace is None else state.trace.read(tensor).type


class Signature:
    """`tree` is of `(args, kwargs)`. Its `leaves` are a type for each tensor, and any other argument itself."""

    def __init__(
        self, tree: pytrees.Tree, leaves: list[Any], symbols: Symbols | None, sources: Sequence[Source]
    ) -> None:
        self.tree, self.leaves, self.symbols = tree, leaves, symbols
        self.sources = list(sources) if symbols else []
        self._last_order: tuple[pytrees.Tree, list[int]] | None = None

    def match(self, args: Any, kwargs: dict[str, Any]) -> tuple[list[torch.Tensor], Binding | None]:
        """The call's tensors, and the values of the symbols. Those are sizes of the current trace, if it has any."""
        leaves, tree = pytrees.flatten_call(args, kwargs)
        if tree != self.tree:
            leaves = [leaves[position] for position in self._order(tree)]
        found = [type_in_call(x) if is_dense(x) else x for x in leaves]
        binding, expected = None, self.leaves
        if self.symbols:
            binding = self._bind(self.symbols, found)
            expected = [
                substituted(x, binding.__getitem__) if type(x) in (TensorType, Size) else x for x in expected
            ]
        for position, (given, wanted) in enumerate(zip(found, expected, strict=True)):
            if type(wanted) is TensorType:
                fits = type(given) is TensorType and given == wanted
            else:
                fits = _is_same(given, wanted)
            if not fits:
                raise self._mismatch(position, given, wanted)
        return list(filter(is_dense, leaves)), binding

    def _order(self, tree: pytrees.Tree) -> list[int]:
        """For each of its own leaves, the position in `tree`."""
        if (last := self._last_order) and last[0] == tree:
            return last[1]
        if _outline(tree) != _outline(self.tree):
            message = f"The program takes (args, kwargs) of the structure {self.tree}, not {tree}."
            raise StructureError(located(message))
        positions = {path: position for position, path in enumerate(tree.paths())}
        order = [positions[path] for path in self.tree.paths()]
        self._last_order = tree, order
        return order

    def _bind(self, symbols: Symbols, found: list[Any]) -> Binding:
        values = []
        for number, (leaf, dim) in zip(symbols.inputs, self.sources, strict=True):
            given, wanted = found[leaf], self.leaves[leaf]
            if dim is None:
                if type(given) not in (int, Size):
                    raise self._mismatch(leaf, given, "an int")
                value = given
            elif type(given) is TensorType and given.ndim == wanted.ndim:
                value = given.shape[dim]
            else:
                raise self._mismatch(leaf, given, wanted)
            name, least = symbols.factors[number][:2]
            if least is not None and value < least:
                raise self._mismatch(leaf, given, f"{wanted} with {name} >= {least}")
            values.append(value)
        if Size not in map(type, values) and (binding := symbols.binding(*values)):
            return binding
        binding = Binding(symbols, values)
        for guard, location in symbols.guards.items():
            if not guard.holds(binding):
                names = (symbols.factors[number].text for number in symbols.inputs)
                here = ", ".join(f"{name} = {value}" for name, value in zip(names, values, strict=True))
                message = f"The program assumes {guard}{f' at {location}' * bool(location)}, but {here}."
                raise StructureError(located(message, advice=_RETRACE))
        return binding

    def _mismatch(self, position: int, given: Any, wanted: Any) -> StructureError:
        accessor = self.tree.accessors()[position]
        path = accessor[1:].codify(("args", "kwargs")[accessor[0].entry])
        return StructureError(located(f"{path} is {given}, but the program takes {wanted}.", advice=_RETRACE))
