"""What functrace's loops and branches stand for, in plain Python. Programs run with either set of names."""

import functools
import math

import optree
import torch
import torch.nn.functional as F

from functrace import random
from fuzz import solvers
from tests.support import loops, primitives


def _copy(tree):
    return optree.tree_map(lambda x: x.clone(memory_format=torch.contiguous_format), tree)


def _on_copies(loop):
    """A body gets contiguous copies, and so does the caller. That decides what later writes reach."""

    def run(*arguments, **options):
        copying = [(lambda *given, f=x: f(*_copy(given))) if callable(x) else x for x in arguments]
        return _copy(loop(*copying, **options))

    return run


_PLAIN = {name: _on_copies(getattr(loops, name)) for name in ("scan", "fori_loop", "while_loop")}
_PLAIN |= {"cond": lambda *arguments: _copy(loops.cond(*arguments)), "remat": lambda f: f}
_PLAIN |= {"switch": lambda *arguments: _copy(loops.switch(*arguments))}
_PLAIN |= {"associative_scan": lambda *arguments: _copy(loops.associative_scan(*arguments))}


def _matrix(is_sparse, indices, values, size, starts=None):
    """A dense one stands for it in eager, where noise is added, and on the emulated GPU."""
    if not (is_sparse and values.is_cpu):
        return values.new_zeros(size).index_put(indices, values, accumulate=True)
    if starts is None:
        return torch.sparse_coo_tensor(torch.stack(indices), values, size, check_invariants=False)
    return torch.sparse_csr_tensor(starts, indices[1], values, size, check_invariants=False)


def namespace(control=None):
    """The globals of a program. With `control`, which is functrace, loops and branches are that module's."""
    names = {name: getattr(control, name) for name in _PLAIN} if control else _PLAIN
    if control and torch.get_default_device().type != "cpu":  # the index is on the host, as a Python int is
        names["fori_loop"] = lambda start, stop, body, *rest, **options: control.fori_loop(
            start, stop, lambda i, carry: body(i.cuda(), carry), *rest, **options
        )
    names = names | (solvers.TRACED if control else solvers.PLAIN)
    names = names | (primitives.DEFINED if control else primitives.PLAIN)
    return {
        "torch": torch,
        "F": F,
        "random": random,
        "inf": math.inf,
        "nan": math.nan,
        "sparse": functools.partial(_matrix, bool(control)),
        **names,
    }


def seed():
    """`torch.manual_seed` would also queue a call for each kind of device that is not there."""
    on_gpu = torch.get_default_device().type == "cuda"
    (torch.cuda.default_generators[0] if on_gpu else torch.default_generator).manual_seed(0)
