"""The losses of workloads.py as a JAX user would write them. They take the same arguments, as arrays."""

import jax
import jax.numpy as jnp


def _picked(log_probabilities, labels):
    return jnp.take_along_axis(log_probabilities, labels[..., None], -1)


def _standardized(x):
    centered = x - x.mean(-1, keepdims=True)
    return centered * jax.lax.rsqrt((centered**2).mean(-1, keepdims=True) + 1e-5)


def cross_entropy(x, y):
    return (jax.nn.logsumexp(x, 1) - _picked(x, y)[:, 0]).sum()


def narrow_nll(x, y):
    return -_picked(jax.nn.log_softmax(x, 1), y).mean()


def norm_gelu(p, target):
    h = jax.nn.gelu(_standardized(p["x"]) * p["w"] + p["b"])
    return ((h + p["x"] - target) ** 2).mean()


def norm_swiglu(p, target):
    x = p["x"]
    h = x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + jnp.finfo(x.dtype).eps) * p["w"]
    gate, up = jnp.split(h, 2, -1)
    return ((jax.nn.silu(gate) * up - target) ** 2).mean()


def mixture(p, x):
    z = (x[:, None, :] - p["mu"]) * jnp.exp(-p["log_sd"])
    log_p = (-0.5 * z * z - p["log_sd"]).sum(-1) + jax.nn.log_softmax(p["logit"])
    return -jax.nn.logsumexp(log_p, 1).mean()


def tiny_mlp(p, x, y):
    for w, b in p[:-1]:
        x = jnp.tanh(x @ w + b)
    return ((x @ p[-1][0] + p[-1][1] - y) ** 2).mean()


def gpt(p, tokens, targets, heads=4):
    h = p["wte"][tokens] + p["wpe"]
    for b in p["blocks"]:
        qkv = (_standardized(h) * b["g1"] + b["b1"]) @ b["qkv"].T
        q, k, v = (t.reshape(*tokens.shape, heads, -1) for t in jnp.split(qkv, 3, -1))
        h = h + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(h.shape) @ b["out"].T
        h = h + jax.nn.gelu((_standardized(h) * b["g2"] + b["b2"]) @ b["up"].T) @ b["down"].T
    return -_picked(jax.nn.log_softmax(h @ p["wte"].T), targets).mean()
