"""Draws from keys. In the reference they are plain calls, which autograd differentiates."""

import torch

import functrace as ft


def keys(t, x):
    def step(h, key):
        first, second = ft.random.split(key)
        noise = ft.random.truncated_normal(first, x - 2, h.square() + 1)
        return h * ft.random.uniform(second, 3, None, x.sin(), 2.0) + noise, None

    key = ft.random.fold_in(ft.random.key(5), (x[0] > 0).long())
    return t.scan(step, x * ft.random.gamma(key, 2.0, 3, torch.float64), ft.random.split(key))[0]


FUNCTIONS = [keys]
