"""`jit`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from functrace import backends
from functrace.jitting.function import Jitted
from functrace.jitting.module import jit_module, without_jit
from functrace.staging.wrappers import Function


class Options(NamedTuple):
    """`jit` with its options. Pickles of jitted functions and modules name this class."""

    backend: str
    static_argnums: tuple[int, ...]
    static_argnames: tuple[str, ...]
    donate_argnums: tuple[int, ...]
    cuda_graph: bool = False
    dynamic: bool | None = None

    def __call__(self, f: Function, /) -> Any:
        if not isinstance(f, torch.nn.Module):
            return Jitted(f, self.__call__, *self)
        for_parts = self._replace(static_argnums=(), static_argnames=(), donate_argnums=())
        return jit_module(without_jit(f), self.__call__, for_parts.__call__)


def _several(given: Any) -> tuple[Any, ...]:
    return (given,) if isinstance(given, int | str) else tuple(given)


def jit(
    f: Function | None = None,
    *,
    backend: str = "auto",
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
    cuda_graph: bool = False,
    dynamic: bool | None = None,
) -> Any:
    """`f`, traced and compiled once for each kind of call. Without `f`, a decorator with these options.

    When traces stop paying for themselves it warns once and calls plain `f` until the calls settle, unless
    a backend is named.

    Tensors and Python floats are run-time operands; every other leaf, and everything in the arguments
    named by `static_argnums` and `static_argnames`, is part of the cache key. `backend` is "auto",
    "torch", "cpu" or "cuda". `donate_argnums` names arguments that the caller will not use again: on the
    cpu and cuda backends, results then take over their memory.

    A dimension or an int that comes with a second value, as an argument or in Python state, becomes a symbol, and
    one trace then serves many values. `dynamic=True` makes them symbols from the first call, and
    `dynamic=False` never.

    With `cuda_graph`, the second call of a kind is captured as a CUDA graph, and later ones replay that. Results,
    writes, draws and errors stay the same. A call that cannot be captured runs as usual, with a warning that says why.
    """
    if cuda_graph and backend in ("torch", "cpu"):
        raise ValueError(f"cuda_graph=True needs the cuda backend, not {backend!r}.")
    if cuda_graph and dynamic:
        raise ValueError("A CUDA graph has fixed sizes, so cuda_graph=True does not go with dynamic=True.")
    static = _several(static_argnums), _several(static_argnames)
    dynamic = None if dynamic is None else bool(dynamic)
    options = Options(
        backends.validated(backend), *static, _several(donate_argnums), bool(cuda_graph), dynamic
    )
    return options if f is None else options(f)
