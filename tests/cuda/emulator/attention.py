"""Stand-ins for CUDA's fused attention and dropout kernels. `attention.cpp` chooses among the first.

They insist on what the real ones check or assume, and their masks depend on all that the real ones' do. The shapes
and strides of results are those of torch's meta kernels.
"""

import collections
import math

import torch

from tests.cuda.emulator.operators import implements

# How often each kernel has run.
calls = collections.Counter()
_captured_seeds = set()  # the addresses of the efficient kernel's that are on the GPU, as only a graph's are
_HALF = (torch.float16, torch.bfloat16)


def _by_position(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _like(x, model):
    """`x` with its dimensions in the order in which those of `model` lie in memory."""
    if x.shape == model.shape:
        return torch.empty_like(model).copy_(x)
    order = sorted(range(4), key=lambda dim: -model.stride(dim))
    return torch.empty_permuted(x.shape, order, dtype=model.dtype, device=x.device).copy_(x)


def _check_aligned(x, multiple):
    assert x.is_cuda and x.ndim == 4 and x.stride(3) == 1, "the last dimension must be contiguous"
    assert x.data_ptr() % 16 == 0, "misaligned address"
    assert all(
        size == 1 or stride % multiple == 0 for size, stride in zip(x.shape[:3], x.stride(), strict=False)
    )


def _check(kernel, q, k, v, mask, causal):
    for x in (q, k, v):
        assert x.dtype == q.dtype and x.shape[0] == q.shape[0] and x.shape[3] * x.itemsize % 16 == 0
        _check_aligned(x, 16 // x.itemsize)
    assert q.dtype in _HALF or (kernel == "efficient" and q.dtype == torch.float32)
    if kernel == "flash":
        assert k.shape == v.shape and (q.shape[2] == k.shape[2] or not causal)
    if kernel == "efficient":
        assert q.shape[1] == k.shape[1] == v.shape[1]
    if mask is not None and kernel == "efficient":
        if mask.dtype != q.dtype:
            raise RuntimeError("invalid dtype for bias - should match query's dtype")
        assert mask.shape == (*q.shape[:3], k.shape[2])
        _check_aligned(mask, 16 // mask.itemsize)
    elif mask is not None:
        assert mask.is_cuda and mask.ndim in (2, 4) and mask.is_floating_point() and mask.stride(-1) == 1


def _per_query_head(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1)


def _scores(q, k, mask, causal, scale):
    scores = q.float() @ _per_query_head(k, q).mT * scale
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores if mask is None else scores + mask


def _kept(kernel, like, seed, rate):
    """The dropout mask over 1 - rate: a hash of the kernel, the seed, and the place in the whole batch."""
    if not rate:
        return 1.0
    places = torch.arange(like.numel(), dtype=torch.float64, device=like.device).view(like.shape)
    noise = ((places * 12.9898 + seed % 100_003 + len(kernel)).sin() * 43758.5453) % 1
    return (noise >= rate) / (1 - rate)


def _forward(kernel, q, k, v, mask, rate, causal, scale):
    """The result, the logsumexp, and the seed, which may be negative."""
    _check(kernel, q, k, v, mask, causal)
    calls[kernel] += 1
    scores = _scores(q, k, mask, causal, scale or q.shape[3] ** -0.5)
    logsumexp = scores.logsumexp(3).nan_to_num(math.nan, math.inf, 0)
    seed = torch.randint(-(2**62), 2**62, (), device=q.device) if rate else q.new_empty((), dtype=torch.int64)
    weights = (scores - logsumexp[..., None]).exp() * _kept(kernel, scores, seed, rate)
    return (weights @ _per_query_head(v, q)).to(q.dtype), logsumexp, seed


def _backward(kernel, ct, q, k, v, mask, out, logsumexp, seed, rate, causal, scale):
    """The gradients of q, k, v and the scores. Like the real kernels, it trusts `out` and `logsumexp`."""
    _check(kernel, q, k, v, mask, causal)
    calls[f"{kernel} backward"] += 1
    assert ct.shape == out.shape == (*q.shape[:3], v.shape[3]) and ct.dtype == out.dtype == q.dtype
    assert logsumexp.dtype == torch.float32 and logsumexp.shape == q.shape[:3]
    scale, ct = scale or q.shape[3] ** -0.5, ct.float()
    weights = (_scores(q, k, mask, causal, scale) - logsumexp[..., None]).exp()
    kept = _kept(kernel, weights, seed, rate)
    dscores = weights * (ct @ _per_query_head(v, q).mT * kept - (ct * out).sum(3, keepdim=True))
    gradients = (
        dscores @ _per_query_head(k, q) * scale,
        dscores.mT @ q.float() * scale,
        (weights * kept).mT @ ct,
    )
    summed = [g.unflatten(1, (x.shape[1], -1)).sum(2) for g, x in zip(gradients, (q, k, v), strict=True)]
    return [x.to(q.dtype) for x in (*summed, dscores)]


def _check_dense_call(q, k, cumulative, lengths):
    assert cumulative == (None, None) and lengths == (q.shape[2], k.shape[2])


@implements("_scaled_dot_product_flash_attention")
def _flash(q, k, v, rate=0.0, causal=False, debug=False, scale=None):
    out, logsumexp, seed = _forward("flash", q, k, v, None, rate, causal, scale)
    state, unused = torch.stack([seed, seed]).view(torch.uint64), q.new_empty((), dtype=torch.uint64)
    return _like(out, q), logsumexp, None, None, q.shape[2], k.shape[2], state, unused, q.new_empty(0)


@implements("_scaled_dot_product_flash_attention_backward")
def _flash_backward(
    ct, q, k, v, out, logsumexp, cum_q, cum_k, max_q, max_k, rate, causal, state, _, scale=None
):
    _check_dense_call(q, k, (cum_q, cum_k), (max_q, max_k))
    assert state.is_cuda and state.shape == (2,) and state.dtype == torch.uint64
    assert state.is_contiguous() and logsumexp.is_contiguous()
    seed = state.view(torch.int64)[1]
    gradients = _backward("flash", ct, q, k, v, None, out, logsumexp, seed, rate, causal, scale)
    return tuple(map(_like, gradients, (q, k, v)))


@implements("_scaled_dot_product_cudnn_attention")
def _cudnn(q, k, v, mask, keeps_logsumexp, rate=0.0, causal=False, debug=False, scale=None):
    out, logsumexp, seed = _forward("cudnn", q, k, v, mask, rate, causal, scale)
    logsumexp = logsumexp[..., None] if keeps_logsumexp else None
    return _like(out, q), logsumexp, None, None, q.shape[2], k.shape[2], seed, seed.clone(), None


@implements("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(
    ct, q, k, v, out, logsumexp, seed, offset, mask, cum_q, cum_k, max_q, max_k, rate, causal, scale=None
):
    _check_dense_call(q, k, (cum_q, cum_k), (max_q, max_k))
    assert all(x.is_cuda and x.dtype == torch.int64 and x.numel() == 1 for x in (seed, offset))
    assert logsumexp.shape[3:] == (1,) and logsumexp.is_contiguous()
    pairs = zip(out.shape, out.stride(), _like(out, q).stride(), strict=True)
    assert all(size == 1 or own == wanted for size, own, wanted in pairs), "the result must lie as q does"
    gradients = _backward("cudnn", ct, q, k, v, mask, out, logsumexp[..., 0], offset, rate, causal, scale)
    return tuple(map(_like, gradients, (q, k, v)))


@implements("_scaled_dot_product_efficient_attention")
def _efficient(q, k, v, mask, keeps_logsumexp, rate=0.0, causal=False, scale=None):
    out, logsumexp, seed = _forward("efficient", q, k, v, mask, rate, causal, scale)
    logsumexp = torch.nn.functional.pad(logsumexp, (0, -q.shape[2] % 32), value=math.inf)
    if torch.cuda.is_current_stream_capturing():
        _captured_seeds.add(seed.data_ptr())
    else:
        seed = seed.cpu() if rate else torch.empty((), dtype=torch.int64, device="cpu")
    return _by_position(out), logsumexp if keeps_logsumexp else logsumexp[..., :0], seed, seed.clone()


@implements("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(
    ct, q, k, v, mask, out, logsumexp, seed, offset, rate, wanted, causal=False, scale=None
):
    assert all(x.dtype == torch.int64 and x.numel() == 1 for x in (seed, offset))
    assert not rate or (seed.is_cpu and offset.is_cpu) or seed.data_ptr() in _captured_seeds
    assert logsumexp.shape[2] == q.shape[2] + -q.shape[2] % 32 and logsumexp.is_contiguous()
    assert out.transpose(1, 2).is_contiguous(), "it takes the result's strides for granted"
    logsumexp = logsumexp[..., : q.shape[2]]
    *gradients, dmask = _backward("efficient", ct, q, k, v, mask, out, logsumexp, seed, rate, causal, scale)
    dmask = torch.nn.functional.pad(dmask, (0, -k.shape[2] % 16))[..., : k.shape[2]]
    return *map(_by_position, gradients), dmask if wanted[3] else None


@implements("native_dropout")
def _dropout(x, rate, train):
    """A dense operand gets its numbers in the order of its memory, and by vectors as far as it is aligned."""
    calls["dropout"] += 1
    mask = torch.empty_like(x, dtype=torch.bool)
    if train is False or rate == 1:
        return x.clone() if train is False else torch.zeros_like(x), mask.fill_(train is False)
    kept = torch.rand(x.numel(), dtype=torch.float32, device=x.device) >= rate
    if x.permute(sorted(range(x.ndim), key=lambda dim: -x.stride(dim))).is_contiguous():
        vector = math.gcd(x.data_ptr() // x.itemsize, 16 // x.itemsize, x.numel())
        mask.as_strided((x.numel(),), (1,)).copy_(kept.roll(vector))
    else:
        mask.copy_(kept.view(x.shape))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return torch.empty_like(x).copy_(wide * mask * (1 / (1 - rate))), mask
