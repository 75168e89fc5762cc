"""functrace's loops and branches as plain Python, which is what they must equal."""

import optree
import torch


def stacked(trees):
    return optree.tree_map(lambda *leaves: torch.stack(leaves), *trees)


def scan(f, init, xs=None, length=None, reverse=False):
    steps = range(length or len(optree.tree_leaves(xs)[0]))
    carry, ys = init, {}
    for step in reversed(steps) if reverse else steps:
        carry, ys[step] = f(carry, optree.tree_map(lambda x, step=step: x[step], xs))
    return carry, stacked([ys[step] for step in steps])


def cond(pred, if_true, if_false, *operands):
    return if_true(*operands) if pred else if_false(*operands)


def while_loop(cond_fn, body_fn, init):
    while cond_fn(init):
        init = body_fn(init)
    return init


def fori_loop(lower, upper, body_fn, init):
    for index in range(lower, upper):
        init = body_fn(torch.tensor(index), init)
    return init


def vmap(f):
    return lambda *args: stacked([f(*example) for example in zip(*args, strict=True)])


def switch(index, branches, *operands):
    return branches[min(max(int(index), 0), len(branches) - 1)](*operands)


def associative_scan(fn, elems, reverse=False, dim=0):
    steps = range(optree.tree_leaves(elems)[0].shape[dim])
    total, totals = None, {}
    for step in reversed(steps) if reverse else steps:
        x = optree.tree_map(lambda x, step=step: x.narrow(dim, step, 1), elems)
        total = totals[step] = x if total is None else fn(total, x)
    return optree.tree_map(lambda *leaves: torch.cat(leaves, dim), *(totals[step] for step in steps))
