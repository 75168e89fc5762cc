"""Everyday code, written afresh from public reports on other tracers: Python state and random numbers."""

import functools
import types

import numpy as np
import torch
from torch import nn

from tests.everyday.toolkit import like_eager, train


# https://github.com/pytorch/pytorch/issues/128319
@like_eager()
def test_counter_kept_in_a_dict_read_into_another_item(t):
    """`out["y"] = x * state["n"]` sees the new count on each call."""
    state = {"n": 0}

    def f(x):
        out = {}
        state["n"] += 1
        out["y"] = x * state["n"]
        return out

    fast = t.jit(f)
    return [fast(torch.ones(1)) for _ in range(3)]


# https://github.com/pytorch/pytorch/issues/128319
@like_eager()
def test_counter_read_into_an_appended_value(t):
    """`parts.append(x * state["n"])` sees the new count on each call."""
    state = {"n": 0}

    def f(x):
        parts = []
        state["n"] += 1
        parts.append(x * state["n"])
        return parts[0]

    fast = t.jit(f)
    return [fast(torch.ones(1)) for _ in range(3)]


# https://github.com/pytorch/pytorch/issues/128319
@like_eager()
def test_counter_from_itertools_count(t):
    """`next(itertools.count())` from outside gives a new step on each call."""
    import itertools

    steps = itertools.count(1)
    fast = t.jit(lambda x: x * next(steps))
    return [fast(torch.ones(1)) for _ in range(3)]


# https://github.com/pytorch/pytorch/issues/128319
@like_eager()
def test_iterator_consumed_by_a_for_loop(t):
    """Looping over `islice` of an outside iterator takes new items on each call."""
    import itertools

    rates = iter([1.0, 2.0, 3.0, 4.0, 5.0, 6.0])

    def f(x):
        for rate in itertools.islice(rates, 2):
            x = x * rate
        return x

    fast = t.jit(f)
    return [fast(torch.ones(1)) for _ in range(3)]


# https://github.com/pytorch/pytorch/issues/155352
@like_eager()
def test_lru_cached_mask_reused(t):
    """A mask that `functools.lru_cache` made during one call still works in the next trace and in eager."""

    @functools.lru_cache
    def causal(n):
        return torch.ones(n, n).tril()

    f = lambda x: (x @ causal(x.shape[-1])).square().sum()
    fast, x = t.jit(t.grad(f)), torch.randn(2, 3)
    return fast(x), fast(x), fast(torch.randn(5, 3)), f(x)


# https://github.com/pytorch/pytorch/issues/155352
@like_eager()
def test_lru_cached_mask_in_a_jitted_module(t):
    """A module with an lru_cached table trains, then evaluates under no_grad."""

    @functools.lru_cache
    def table(n):
        return torch.arange(n).float().cos()

    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x * table(3))

    net, x = Net(3, 2), torch.randn(2, 3)
    fast = t.jit(net)
    out = train(net, lambda _: fast(x).square().sum())
    with torch.no_grad():
        return out, fast(x)


# https://github.com/pytorch/pytorch/issues/155352
@like_eager()
def test_captured_categorical_used_twice(t):
    """A captured Categorical, whose logits are a lazy property, can be used by two calls and then eagerly."""
    prior = torch.distributions.Categorical(probs=torch.tensor([0.2, 0.3, 0.5]))
    f = lambda w, k: (w * prior.log_prob(k)).sum()
    fast, k = t.jit(t.grad(f)), torch.tensor([0, 2])
    return fast(torch.ones(2), k), fast(torch.ones(2), k), f(torch.ones(2), k)


# https://github.com/pytorch/pytorch/issues/155352
@like_eager()
def test_captured_multivariate_normal_used_twice(t):
    """A captured MultivariateNormal's `precision_matrix` can be used by a call and then eagerly."""
    prior = torch.distributions.MultivariateNormal(torch.zeros(2), 2 * torch.eye(2))
    f = lambda x: x @ prior.precision_matrix @ x
    fast = t.jit(t.grad(f))
    return fast(torch.ones(2)), fast(torch.ones(2)), f(torch.ones(2))


# https://github.com/pytorch/pytorch/issues/128319
@like_eager()
def test_position_swapped_on_one_line(t):
    """`start, self.offset = self.offset, self.offset + n` advances on each call."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.offset = 0

        def forward(self, x):
            start, self.offset = self.offset, self.offset + len(x)
            return x + torch.arange(start, start + len(x))

    fast = t.jit(Net())
    return [fast(torch.zeros(2)) for _ in range(3)]


# https://github.com/pytorch/pytorch/issues/124717
@like_eager()
def test_distribution_parameter_replaced(t):
    """Assigning `prior.loc` between calls changes `prior.log_prob`."""
    prior = torch.distributions.Normal(torch.zeros(2), torch.ones(2))
    fast, out = t.jit(lambda x: prior.log_prob(x)), []
    for centre in (0.0, 1.0, 2.0):
        prior.loc = torch.full((2,), centre)
        out.append(fast(torch.ones(2)))
    return out


# https://github.com/pytorch/pytorch/issues/124717
@like_eager()
def test_settings_in_a_userdict_or_chainmap(t):
    """A setting in a UserDict or a ChainMap is read anew after it changes."""
    import collections

    out = []
    for config in (collections.ChainMap({"k": 1.0}), collections.UserDict(k=1.0)):
        fast = t.jit(lambda x: x * config["k"])
        for k in (1.0, 2.0):
            config["k"] = k
            out.append(fast(torch.ones(1)))
    return out


# https://github.com/pytorch/pytorch/issues/124717
@like_eager()
def test_helper_reached_through_an_operator(t):
    """State that only `__mul__` of a user's class reads is read anew after it changes."""

    class Gain:
        level = 1.0

        def __mul__(self, x):
            return x * self.level

    gain, out = Gain(), []
    gain.level = 1.0
    fast = t.jit(lambda x: gain * x)
    for level in (1.0, 2.0):
        gain.level = level
        out.append(fast(torch.ones(1)))
    return out


# https://github.com/pytorch/pytorch/issues/124717
@like_eager()
def test_helper_reached_through_a_constructor(t):
    """A setting that only a helper's `__init__` reads is read anew after it changes."""
    settings = types.SimpleNamespace(temperature=1.0)

    class Softened:
        def __init__(self, logits):
            self.probs = (logits / settings.temperature).softmax(-1)

    fast, out = t.jit(lambda x: Softened(x).probs), []
    for value in (1.0, 0.25):
        settings.temperature = value
        out.append(fast(torch.tensor([0.0, 1.0])))
    return out


# https://github.com/pytorch/pytorch/issues/124717
@like_eager()
def test_helper_reached_through_singledispatch(t):
    """A setting read by a `functools.singledispatch` overload is read anew after it changes."""
    settings = {"k": 1.0}

    @functools.singledispatch
    def scale(x):
        raise TypeError

    scale.register(torch.Tensor, lambda x: x * settings["k"])
    fast = t.jit(lambda x: scale(x))
    first = fast(torch.ones(1))
    settings["k"] = 2.0
    return first, fast(torch.ones(1))


# https://github.com/pytorch/pytorch/issues/124717
@like_eager()
def test_user_distribution_reached_from_torch_code(t):
    """A user's Transform whose `_call` torch invokes reads its attribute anew."""

    class Shift(torch.distributions.Transform):
        domain = codomain = torch.distributions.constraints.real

        def _call(self, x):
            return x + self.by

    shift, out = Shift(), []
    shift.by = 0.0
    fast = t.jit(lambda x: shift(x))
    for by in (1.0, 2.0):
        shift.by = by
        out.append(fast(torch.ones(1)))
    return out


# https://github.com/pytorch/pytorch/issues/124717
@like_eager()
def test_setting_read_by_len_or_bool(t):
    """`len(buffer)` of a user's class, through `__len__`, is read anew after it changes."""

    class Replay:
        def __init__(self):
            self.size = 1

        def __len__(self):
            return self.size

    replay = Replay()
    fast = t.jit(lambda x: x / len(replay))
    first = fast(torch.ones(1))
    replay.size = 4
    return first, fast(torch.ones(1))


# https://github.com/pytorch/pytorch/issues/124717
@like_eager()
def test_tensor_held_by_an_operator_class(t):
    """A user's linear operator applied with `@` uses its current matrix."""

    class Operator:
        def __matmul__(self, x):
            return self.matrix @ x

    a, out = Operator(), []
    a.matrix = torch.eye(2)
    fast = t.jit(lambda a, x: a @ x)
    for k in (1.0, 3.0):
        a.matrix = k * torch.eye(2)
        out.append(fast(a, torch.ones(2)))
    return out


# https://github.com/pytorch/pytorch/issues/153679
@like_eager(may_refuse=True)
def test_scan_body_counts_in_python(t):
    """A scan body that steps a Python counter or draws from `random` matches the loop, or is refused."""
    state = {"i": 0}

    def step(c, x):
        state["i"] += 1
        return c + x * state["i"], c

    return t.jit(lambda xs: t.scan(step, torch.zeros(()), xs)[0])(torch.ones(3))


# https://github.com/pytorch/pytorch/issues/153679
@like_eager(may_refuse=True)
def test_scan_over_a_stateful_module(t):
    """A scan over a module that keeps its state in an attribute matches the loop, or is refused."""

    class Leaky(nn.Module):
        def forward(self, x):
            self.level = 0.5 * self.level + x
            return self.level

    cell = Leaky()

    def f(xs):
        cell.level = torch.zeros(())
        return t.scan(lambda c, x: (c, cell(x)), torch.zeros(()), xs)[1]

    return t.jit(f)(torch.ones(3))


# https://github.com/pytorch/pytorch/issues/153679
@like_eager(may_refuse=True)
def test_scan_body_rebinds_a_nonlocal(t):
    """A scan body that rebinds a `nonlocal` tensor matches the loop, or is refused."""

    def f(xs):
        previous = torch.zeros(())

        def step(c, x):
            nonlocal previous
            change, previous = x - previous, x
            return c, change

        return t.scan(step, torch.zeros(()), xs)[1]

    return t.jit(f)(torch.tensor([1.0, 3.0, 6.0]))


# https://github.com/pytorch/pytorch/issues/153679
@like_eager(may_refuse=True)
def test_scan_body_draws_from_numpy(t):
    """A scan body that draws from NumPy gets new noise on each step, or is refused."""
    return t.jit(lambda xs: t.scan(lambda c, x: (c, x + np.random.rand()), torch.zeros(()), xs)[1])(
        torch.zeros(3)
    )


# https://github.com/pytorch/pytorch/issues/107187
@like_eager(may_refuse=True)
def test_fork_rng_with_a_fixed_seed(t):
    """fork_rng around a seeded draw gives fixed noise and leaves the outer stream alone."""

    def f(x):
        with torch.random.fork_rng():
            torch.manual_seed(5)
            return x + torch.randn(3)

    fast = t.jit(f)
    return fast(torch.ones(3)), fast(torch.ones(3)), torch.rand(1)


# https://github.com/pytorch/pytorch/issues/107187
@like_eager()
def test_seed_inside_with_no_draw_of_its_own(t):
    """A jitted function that only seeds resets the stream on every call."""

    def f(x):
        torch.manual_seed(5)
        return x + 1

    fast = t.jit(f)
    return [(fast(torch.ones(1)), torch.rand(1)) for _ in range(3)]


# https://github.com/pytorch/pytorch/issues/197085
@like_eager()
def test_fresh_numpy_generator_each_call(t):
    """`np.random.default_rng()` made inside the function gives different numbers on each call."""
    fast = t.jit(lambda x: x * np.random.default_rng().random())
    return len({fast(torch.ones(1)).item() for _ in range(3)})
