"""The arrays, transforms and loops of each library under common names, so that a workload is written once.

`put(table, i, row)` is `table[i] = row`, and gives the table. `noisy_scan(step, carry, length, shape)` gives
`step(carry, noise)` fresh standard normal noise, drawn inside the loop.
"""

import types

import torch

import functrace as ft


def _namespace(xp, transforms, loops, **others):
    functions = {name: getattr(transforms, name) for name in ("grad", "vmap", "hessian")}
    functions |= {name: getattr(loops, name) for name in ("scan", "cond", "while_loop", "fori_loop")}
    return types.SimpleNamespace(xp=xp, **functions, **others)


class _PythonLoops:
    @staticmethod
    def scan(step, carry, xs):
        ys = []
        for x in xs:
            carry, y = step(carry, x)
            ys.append(y)
        return carry, torch.stack(ys)

    @staticmethod
    def cond(predicate, if_true, if_false, *operands):
        return (if_true if predicate else if_false)(*operands)

    @staticmethod
    def while_loop(condition, step, carry):
        while condition(carry):
            carry = step(carry)
        return carry

    @staticmethod
    def fori_loop(start, stop, step, carry):
        for i in range(start, stop):
            carry = step(i, carry)
        return carry


def _for_torch(transforms, loops):
    def put(table, i, row):
        table[i] = row
        return table

    def noisy_scan(step, carry, length, shape):
        return loops.fori_loop(0, length, lambda _, x: step(x, torch.randn(shape, dtype=x.dtype)), carry)

    return _namespace(
        torch, transforms, loops, softmax=lambda x: x.softmax(-1), put=put, noisy_scan=noisy_scan
    )


FUNCTRACE = _for_torch(ft, ft)
TORCH_FUNC = _for_torch(torch.func, _PythonLoops)


def for_jax():
    import jax

    def noisy_scan(step, carry, length, shape):
        keys = jax.random.split(jax.random.key(0), length)
        with_noise = lambda x, key: (step(x, jax.random.normal(key, shape, x.dtype)), None)  # noqa: E731
        return jax.lax.scan(with_noise, carry, keys)[0]

    return _namespace(
        jax.numpy,
        jax,
        jax.lax,
        softmax=jax.nn.softmax,
        put=lambda table, i, row: table.at[i].set(row),
        noisy_scan=noisy_scan,
    )


def jitted_by_jax(function, args):
    """A function of no arguments that waits for its results."""
    import jax

    arrays = jax.block_until_ready(jax.tree.map(lambda x: jax.numpy.asarray(x.numpy()), args))
    compiled = jax.jit(function)
    return lambda: jax.block_until_ready(compiled(*arrays))
