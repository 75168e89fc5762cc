"""Programs with loops, branches and small linear algebra.

Each takes one of `namespaces.py` and gives `(function, args)`. Its second parameter counts steps or rows.
"""

import torch


def _rand(*shape, scale=1.0, seed=0, dtype=torch.float64):
    return (
        torch.randn(*shape, generator=torch.Generator().manual_seed(seed + sum(shape)), dtype=dtype) * scale
    )


def _kalman_likelihood(t, steps):
    xp = t.xp

    def likelihood(scales, a, eye, ys):
        q, r = eye * xp.exp(scales[:4]), eye * xp.exp(scales[4:])

        def step(carry, y):
            mean, cov = a @ carry[0], a @ carry[1] @ a.T + q
            s, miss = cov + r, y - mean
            gain = xp.linalg.solve(s, cov).T
            cost = miss @ xp.linalg.solve(s, miss) + xp.linalg.slogdet(s)[1]
            return (mean + gain @ miss, cov - gain @ cov), cost

        return t.scan(step, (eye[0], eye), ys)[1].sum()

    return likelihood, (
        _rand(8, scale=0.1),
        _rand(4, 4, scale=0.3),
        torch.eye(4, dtype=torch.float64),
        _rand(steps, 4),
    )


def kalman(t, steps=1000):
    """The gradient of a Kalman filter's likelihood: 4x4 solves and determinants inside a scan."""
    likelihood, args = _kalman_likelihood(t, steps)
    return t.grad(likelihood), args


def kalman_hessian(t, steps=1000):
    likelihood, args = _kalman_likelihood(t, steps)
    return t.hessian(likelihood), args


def adaptive_steps(t, end=20):
    """Van der Pol's oscillator by Heun's method with step control: a branch inside a while loop."""
    xp = t.xp

    def solve(y, now, size):
        def slope(y):
            return xp.stack([y[1], 2 * (1 - y[0] ** 2) * y[1] - y[0]])

        def attempt(carry):
            y, now, size = carry
            size = xp.minimum(size, end - now)
            k1 = slope(y)
            k2 = slope(y + size * k1)
            error = xp.abs(size * (k2 - k1)).max() / 1e-3 + 1e-9
            y, now = t.cond(
                error < 1,
                lambda y, now: (y + size * (k1 + k2) / 2, now + size),
                lambda y, now: (y, now),
                y,
                now,
            )
            return y, now, size * xp.clip(0.9 / xp.sqrt(error), 0.2, 2.0)

        return t.while_loop(lambda carry: carry[1] < end - 1e-9, attempt, (y, now, size))[0]

    return solve, tuple(torch.tensor(v, dtype=torch.float64) for v in ([2.0, 0.0], 0.0, 0.01))


def langevin(t, steps=5000):
    """Four chains of Langevin dynamics: a gradient and a draw in every step. Libraries differ in their draws."""

    def sample(x, precision):
        force = t.grad(lambda x: -((x @ precision) * x).sum() / 2 - (x**4).sum() / 10)
        return t.noisy_scan(lambda x, noise: x + 0.01 * force(x) + 0.02**0.5 * noise, x, steps, (4, 10))

    return sample, (_rand(4, 10), torch.eye(10, dtype=torch.float64) + 0.05)


def fill_table(t, rows=4000):
    """Each step writes one row of its carry."""

    def step(i, table):
        return t.put(table, i, t.xp.tanh(table[i - 1]) + 0.1)

    return (lambda table: t.fori_loop(1, rows, step, table)), (_rand(rows, 100),)


def spectral(t, steps=500, points=128):
    """The gradient through Burgers' equation, with FFTs inside a scan."""
    fft = t.xp.fft

    def energy(u, k):
        def step(u, _):
            modes = fft.rfft(u)
            return fft.irfft(modes - 1e-3 * (0.05 * k * k * modes + 0.5j * k * fft.rfft(u * u)), points), u[0]

        return (t.scan(step, u, k[:1].repeat(steps))[0] ** 2).sum()

    return t.grad(energy), (_rand(points, scale=0.1), torch.arange(points // 2 + 1, dtype=torch.float64))


def small_factors(t, count=10000):
    """Per-example gradients through a 4x4 Cholesky factor."""
    xp = t.xp

    def one(a, eye):
        return xp.log(xp.diag(xp.linalg.cholesky(a @ a.T + eye))).sum()

    return (lambda a, eye: t.vmap(lambda a: t.grad(one)(a, eye))(a)), (
        _rand(count, 4, 4),
        torch.eye(4, dtype=torch.float64),
    )


def time_loop(t, steps=200):
    """A recurrence as a Python loop over `x[:, i]`, as research code writes it."""

    def loss(x, decay):
        h, total = x[:, 0], 0
        for i in range(1, steps):
            h = t.xp.tanh(h * decay + x[:, i])
            total = total + (h * h).mean()
        return total

    return t.grad(loss), (
        _rand(32, steps, 256, dtype=torch.float32),
        _rand(256, scale=0.5, dtype=torch.float32),
    )


PROGRAMS = {
    f.__name__: f
    for f in (
        kalman,
        kalman_hessian,
        adaptive_steps,
        langevin,
        fill_table,
        spectral,
        small_factors,
        time_loop,
    )
}
