"""Draws from keys. In the reference they are plain calls, which autograd differentiates."""

import functrace as ft


def keys(t, x):
    def step(h, key):
        return h * ft.random.uniform(key, 3, None, x.sin(), 2.0), None

    key = ft.random.fold_in(ft.random.key(5), (x[0] > 0).long())
    return t.scan(step, x * ft.random.gamma(key, 0.9, 3), ft.random.split(key))[0]


FUNCTIONS = [keys]
