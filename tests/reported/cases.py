"""Small cases for behaviour that public bug reports show other tracers getting wrong.

Each builder returns `(f, args)`, and `f` returns one tensor. `grad` lists the arguments to differentiate.
A "vmap" case also sets `f.batch = (in_dims, batched_args)`, and a "cache" case `f.later = [(f, args), ...]`.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

INF = float("inf")


class Case(NamedTuple):
    build: object
    source: str | None
    kind: str
    grad: tuple[int, ...]


def case(source=None, *, kind, grad):
    return lambda build: Case(build, source, kind, grad)


def normal(seed, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, device="cpu").to(torch.get_default_device(), dtype)


@case("https://github.com/Lightning-AI/lightning-thunder/issues/1239", kind="promotion", grad=(0, 1))
def zero_dim_double_divisor():
    """A 0-dim float64 divisor leaves a float32 matrix float32; each gradient keeps its input's dtype."""

    def f(scores, temperature):
        return scores.tanh() / temperature

    return f, (normal(1, 2, 5), torch.tensor(0.7, dtype=torch.float64))


@case("https://github.com/pytorch/pytorch/issues/121619", kind="promotion", grad=())
def python_scalars_into_out():
    """Two Python numbers can be added into a 0-dim out= tensor, which keeps its own dtype."""

    def f(counts):
        offset = torch.zeros((), dtype=torch.float64)
        torch.add(3, 0.25, out=offset)
        return counts + offset

    return f, (torch.tensor([4, -1, 9], dtype=torch.int32),)


@case("https://github.com/Lightning-AI/lightning-thunder/issues/1744", kind="loss", grad=(0,))
def padding_label_never_indexed():
    """The default ignore label is never used as an index, and its rows get a zero gradient."""

    def f(logits, labels):
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    return f, (normal(3, 2, 4, 7), torch.tensor([[1, 6, -100, -100], [0, 2, 5, 3]]))


@case("https://github.com/pytorch/pytorch/issues/15870", kind="loss", grad=(0,))
def loss_of_no_rows():
    """With no rows the summed loss is 0, the mean is NaN, and the gradient is all zeros."""

    def f(logits, labels):
        logp, none = logits.log_softmax(1)[:0], labels[:0]
        return torch.stack([F.nll_loss(logp, none, reduction="sum"), F.nll_loss(logp, none)])

    return f, (normal(5, 2, 5), torch.tensor([4, 1]))


@case("https://github.com/pytorch/pytorch/issues/120759", kind="loss", grad=(0,))
def loss_on_permuted_views():
    """cross_entropy differentiates when logits and labels are both non-contiguous views."""

    def f(pixels, labels):
        return F.cross_entropy(pixels.tanh().permute(0, 3, 1, 2), labels.transpose(1, 2))

    return f, (normal(6, 2, 3, 2, 5), (torch.arange(12) * 7 % 5).reshape(2, 2, 3))


@case("https://github.com/pytorch/pytorch/issues/59765", kind="loss", grad=(0,))
def uint8_labels():
    """uint8 labels are class numbers, not a mask, and label 156 is not the ignore value -100 wrapped."""

    def f(logits, labels):
        return F.cross_entropy(logits, labels, reduction="none")

    return f, (normal(7, 4, 160), torch.tensor([156, 0, 1, 159], dtype=torch.uint8))


@case("https://github.com/pytorch/pytorch/issues/186799", kind="reduction", grad=(0, 1))
def amin_gradient_finds_its_ties():
    """The backward of amin finds the forward's minima again and shares the gradient among ties."""

    def f(rise, run):
        return torch.atan2(rise, run).amin(1)

    rise, run = normal(9, 32, 5), normal(10, 32, 5)
    rise[:, 4], run[:, 4] = rise[:, 0], run[:, 0]
    return f, (rise, run)


@case("https://github.com/pytorch/pytorch/issues/154703", kind="reduction", grad=(0,))
def long_mean_stays_accurate():
    """A float32 mean of four million terms does not drift as one running total would."""

    def f(x):
        return (x[:, None] * x[None, :]).flatten().mean()

    return f, (0.3 + 0.001 * normal(11, 2048),)


@case("https://github.com/pytorch/pytorch/issues/197089", kind="reduction", grad=())
def std_at_extreme_scales():
    """On CPU, std of very large or very small float32 rows neither overflows nor flushes to zero."""

    def f(x, scale):
        return x.std(dim=1) / scale

    scale = torch.tensor([1e25, 1.0, 1e-25])
    return f, (normal(12, 3, 12) * scale[:, None], scale)


@case("https://github.com/jax-ml/jax/issues/1624", kind="reduction", grad=(0,))
def logsumexp_with_infinities():
    """logsumexp is -inf for a fully masked row, +inf for a row holding +inf, and skips masked entries."""

    def f(x):
        return x.logsumexp(dim=1)

    return f, (torch.tensor([[-INF, -INF, -INF], [0.5, -INF, 2.0], [1.0, INF, -3.0]]),)


@case("https://github.com/pytorch/pytorch/issues/174074", kind="indexing", grad=())
def repeated_row_update():
    """An update through a repeated index reads the old row every time, so it applies once."""

    def f(table):
        rows = [2, 0, 2, 2]
        table[rows] = table[rows] * 3 + 1
        return table.sum(1)

    return f, (normal(13, 3, 4),)


@case("https://github.com/pytorch/pytorch/issues/97365", kind="indexing", grad=(0,))
def negative_tensor_indices():
    """Negative entries of an index tensor count from the end, and repeats add up in the gradient."""

    def f(table, rows):
        return table[rows].exp()

    return f, (normal(14, 5, 3), torch.tensor([-1, 4, -5, 2, -1]))


@case("https://github.com/pytorch/pytorch/issues/197829", kind="aliasing", grad=())
def ring_buffer_shift():
    """A clone taken before an overlapping write keeps the old values."""

    def f(history):
        older = history[:-2].clone()
        history[2:] = older
        return history.mean(1)

    return f, (normal(20, 7, 9),)


@case("https://github.com/Lightning-AI/lightning-thunder/issues/2756", kind="aliasing", grad=())
def arguments_share_storage():
    """When one argument is a view of another, writes through either are seen by both, in order."""

    def f(whole, column):
        column.neg_()
        whole.clamp_(min=-0.25)
        column += 10
        return whole.sum(0) + column.sum()

    whole = normal(23, 4, 3)
    return f, (whole, whole[:, 1])


@case("https://github.com/Lightning-AI/lightning-thunder/issues/808", kind="codegen", grad=())
def integer_divmod_signs():
    """Integer // and % stay integers, round towards minus infinity, and are exact beyond 2**53."""

    def f(a, b):
        return torch.stack([a // b, a % b])

    a = torch.tensor([7, -7, 7, -7, 0, -9, 2**60 + 1, -(2**60) - 1, -1])
    return f, (a, torch.tensor([2, 2, -2, -2, -3, 3, 3, 7, 5]))


@case("https://github.com/pytorch/pytorch/issues/197895", kind="codegen", grad=())
def float_bucket_number():
    """Float // floors the exact quotient, not the quotient after it was rounded up to an integer."""

    def f(value, width):
        return value // width

    value = torch.tensor([2.0, 3.0, 4.0, -2.0, 7.0, 0.75], dtype=torch.float64)
    return f, (value, torch.tensor([0.4, 0.1, 0.8, -0.2, 0.05, 0.25], dtype=torch.float64))


@case("https://github.com/pytorch/pytorch/issues/189799", kind="codegen", grad=())
def adding_zero_clears_sign():
    """Adding +0.0 turns -0.0 into +0.0, so it may not be dropped; negation keeps the sign of zero."""

    def f(x):
        whole = x.trunc()
        cleared = whole + torch.zeros(x.shape)
        return 1 / torch.stack([whole, cleared, -cleared])

    return f, (torch.tensor([-0.3, 0.3, -0.0, -2.5]),)


@case("https://github.com/pytorch/pytorch/issues/185337", kind="codegen", grad=())
def narrowing_casts_really_round():
    """A cast to float16 or bfloat16 and back rounds, so the rounding error is not zero."""

    def f(x):
        return torch.stack([x - x.half().float(), x - x.bfloat16().float()]) * 1024

    return f, (normal(24, 20),)


@case("https://github.com/pytorch/pytorch/issues/190758", kind="remat", grad=(0,))
def recomputed_dropout_same_mask():
    """Backward uses the forward's dropout mask; then the random part cancels, whatever the seed."""

    def f(x):
        dropped = checkpoint(lambda t: F.dropout(t, 0.5), x, use_reentrant=False)
        mask = (dropped / x).detach()
        return (dropped - mask * x) + x.square()

    return f, (normal(25, 64).abs() + 0.5,)


@case("https://github.com/pytorch/pytorch/issues/102223", kind="remat", grad=(0, 1))
def derivative_inside_checkpoint():
    """A checkpointed block may take a derivative itself, and that derivative is differentiable."""

    def f(position, w):
        def force(p, w):
            with torch.enable_grad():
                p = p if p.requires_grad else p.detach().requires_grad_()
                energy = (p @ w).tanh().sum()
                return -torch.autograd.grad(energy, p, create_graph=True)[0]

        return checkpoint(force, position, w, use_reentrant=False)

    return f, (normal(26, 4, 3), normal(27, 3, 2))


@case("https://github.com/pytorch/pytorch/issues/124291", kind="vmap", grad=(0,))
def lookup_by_zero_dim_index():
    """Indexing with a 0-dim integer tensor batches like any other lookup."""

    def f(table, label):
        return table[label].sin()

    table = normal(28, 5, 3)
    f.batch = (None, 0), (table, torch.tensor([3, 0, 3, -1]))
    return f, (table, torch.tensor(3))


@case("https://github.com/pytorch/pytorch/issues/103329", kind="vmap", grad=(0,))
def fill_fresh_matrix():
    """Writing per-example values into a new torch.zeros matrix batches."""

    def f(angle):
        turn = torch.zeros(2, 2)
        turn[0, 0] = turn[1, 1] = angle.cos()
        turn[1, 0] = angle.sin()
        turn[0, 1] = -angle.sin()
        return turn

    f.batch = (0,), (normal(29, 5),)
    return f, (torch.tensor(0.4),)


@case("https://github.com/pytorch/pytorch/issues/196700", kind="nested_grad", grad=(0,))
def layer_norm_curvature():
    """Second derivatives of layer_norm agree in every order of forward and reverse mode."""

    def f(x, gain):
        return F.layer_norm(x, (3,), gain, eps=0.1).sum()

    return f, (normal(32, 2, 3, dtype=torch.float64), torch.tensor([0.5, -1.0, 3.0], dtype=torch.float64))


@case("https://github.com/pytorch/pytorch/issues/197889", kind="cache", grad=(0,))
def scheduled_float_stays_fresh():
    """A Python float that changes on each call is never replaced by an earlier call's value."""

    def f(x, rate):
        return F.huber_loss(x * rate, x.flip(0), delta=rate / 2, reduction="none")

    x = 3 * normal(34, 8)
    f.later = [(f, (x, rate)) for rate in (0.8, 1.7, 3.1)]
    return f, (x, 0.3)
