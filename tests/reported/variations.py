"""For each kind of reported fault, a case that no report describes."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.reported.cases import INF, case, normal


@case(kind="promotion", grad=(0, 2))
def mixed_priorities_in_where():
    """An integer matrix meets a 0-dim float64, and the float64 result then outranks a float32 vector."""

    def f(x, counts, floor):
        return torch.where(x > 0, x, floor) + (counts * floor) / 2

    return f, (normal(40, 3), torch.arange(6).view(2, 3), torch.tensor(0.1, dtype=torch.float64))


@case(kind="loss", grad=(0,))
def smoothing_with_weights_and_an_ignored_class():
    """A class that exists may be the ignored one, and the mean divides by the weights of the other rows."""

    def f(logits, labels, weight):
        return F.cross_entropy(logits, labels, weight, ignore_index=2, label_smoothing=0.2)

    return f, (normal(41, 5, 4), torch.tensor([2, 0, 3, 2, 1]), torch.tensor([0.5, 0.0, 2.0, 1.5]))


@case(kind="reduction", grad=(0,))
def products_through_zeros():
    """The gradient of a product is not the product divided by each factor."""

    def f(x):
        return x.prod(1) + x.cumprod(1).sum(1) + x.masked_fill(x == 0, -INF).amax(1)

    return f, (torch.tensor([[2.0, 0.0, 3.0], [0.0, 0.0, 5.0], [1.5, 1.5, -2.0]]),)


@case(kind="indexing", grad=(0, 1))
def separated_index_tensors():
    """Index tensors with a slice between them put their axis first, in a read and in a repeated sum."""

    def f(table, values):
        rows, columns = torch.tensor([1, -1, 0]), torch.tensor([2, -2, 0])
        total = table.index_put((rows,), values, accumulate=True)
        return total[rows, 1:, columns].sin()

    return f, (normal(42, 2, 3, 4), normal(43, 3, 3, 4))


@case(kind="aliasing", grad=())
def swap_through_views():
    """Swapping rows by tuple assignment swaps views, so both rows end up as the second."""

    def f(x, diagonal):
        x[0], x[1] = x[1], x[0]
        diagonal.mul_(2)
        return x.t() + diagonal

    x = normal(44, 3, 3)
    return f, (x, x.diagonal())


@case(kind="codegen", grad=())
def narrow_integers_wrap():
    """Arithmetic on 8-bit integers wraps at each step, although C would compute it in int."""

    def f(a, b):
        return torch.stack([(a + b) // 2, (a * b) >> 1, a.abs(), (-a).clamp(min=0), (a - b > 0).to(a.dtype)])

    return f, (
        torch.tensor([127, -128, 100, -7], dtype=torch.int8),
        torch.tensor([1, 1, 3, 2], dtype=torch.int8),
    )


@case(kind="remat", grad=(0,))
def nested_checkpoints_between_draws():
    """Recomputing a draw neither changes it nor moves the draws after it."""

    def f(x):
        def block(t):
            return checkpoint(lambda u: (u * torch.rand_like(u)).sin(), F.dropout(t), use_reentrant=False)

        return checkpoint(block, x, use_reentrant=False) * torch.randn_like(x)

    return f, (normal(45, 32),)


@case(kind="vmap", grad=(0,))
def write_at_each_example_s_position():
    """A shared row, written at a position that differs between examples, batches along a later axis."""

    def f(row, position, value):
        copy = row.clone()
        copy[position] = value.square().sum()
        return copy.cumsum(0)

    row = normal(46, 4)
    f.batch = (None, 0, 1), (row, torch.tensor([3, 0, -2]), normal(47, 2, 3))
    return f, (row, torch.tensor(1), normal(48, 2))


@case(kind="nested_grad", grad=(0,))
def batch_norm_curvature():
    """The batch's mean and variance are differentiated twice too."""

    def f(x, gain):
        return F.batch_norm(x, None, None, gain, training=True, eps=0.1).softmax(1)[:, 0].sum()

    return f, (normal(49, 3, 2, dtype=torch.float64), torch.tensor([0.5, -2.0], dtype=torch.float64))


@case(kind="cache", grad=(0,))
def equal_numbers_of_other_types():
    """1, 1.0 and True are equal in Python, as are 0.0 and -0.0, but each gives another result."""

    def f(x, number):
        return 1 / (x * number)

    def g(x, number):
        return x * number

    mask = torch.tensor([True, False])
    f.later = [(f, (normal(50, 2), number)) for number in (0.0, -0.0)]
    f.later += [(g, (mask, number)) for number in (1, 1.0, True)]
    return f, (normal(50, 2), 2.0)
