"""The parameters that `static_argnums`, `static_argnames` and `donate_argnums` name."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from functrace.ir.origin import user_location
from functrace.staging import pytrees
from functrace.staging.wrappers import Function, name_of


def _unmatched(
    parameters: Sequence[inspect.Parameter], positions: set[int], names: set[str]
) -> Iterator[tuple[str, int | str]]:
    kinds = [parameter.kind for parameter in parameters]
    count = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        yield from (("argnums", position) for position in sorted(positions) if not -count <= position < count)
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        known = {x.name for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}
        yield from (("argnames", name) for name in sorted(names - known))


class Parameters(NamedTuple):
    """Some of a function's parameters. One that was named either way counts however it is passed."""

    positions: set[int]
    names: set[str]

    @staticmethod
    def of(f: Function, argnums: Iterable[int], argnames: Iterable[str], option: str) -> Parameters:
        positions, names = set(argnums), set(argnames)
        try:
            parameters = list(inspect.signature(f).parameters.values()) if positions or names else []
        except (TypeError, ValueError):  # a builtin has no signature
            return Parameters(positions, names)
        for suffix, given in _unmatched(parameters, positions, names):
            message = (
                f"{option}_{suffix} has {given!r}, which is no parameter of `{name_of(f)}`, and is ignored."
            )
            file, line, _ = user_location() or ("<unknown>", 0, "")
            warnings.warn_explicit(message, UserWarning, file, line)
        for position, parameter in enumerate(parameters):
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and (
                position in positions or parameter.name in names
            ):
                positions.add(position)
                names.add(parameter.name)
        return Parameters(positions, names)

    def leaves_in(self, tree: pytrees.Tree) -> Collection[int]:
        """The positions of their leaves among those of `tree`, the structure of (args, kwargs)."""
        if not self.positions and not self.names:
            return ()
        args, kwargs = tree.children()
        flags = [not self.positions.isdisjoint((i, i - args.num_children)) for i in range(args.num_children)]
        flags += [name in self.names for name in kwargs.entries()]
        subtrees = zip(flags, args.children() + kwargs.children(), strict=True)
        per_leaf = [flag for flag, subtree in subtrees for _ in range(subtree.num_leaves)]
        return {position for position, flag in enumerate(per_leaf) if flag}
