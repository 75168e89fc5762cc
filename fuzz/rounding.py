"""Deciding whether two results differ by rounding alone.

No fixed tolerance is both safe and sharp for a random program: `floor(exp(x))` turns a last bit into a whole
unit, and a difference of sums can lose every digit. So eager runs again with noise, of the size of rounding
errors, in each operator whose last bits are not specified. An element may be off by a few times what that noise
moves it. A program with no such operator must match bit for bit.
"""

import math
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

MAX_RUNS = 64
WIDENING = 4
# What an inexact result is allowed before any noise counts, in units of the dtype's epsilon, by its bytes.
_EPSILONS = {2: 1, 4: 4, 8: 4}


def _names(text):
    return frozenset(text.split())


# Accurate for exact operands, so their results get noise.
_FUNCTIONS = _names(
    "exp expm1 exp2 log log1p log2 rsqrt sqrt sin cos tan tanh sigmoid erf erfc atan asin acos sinh cosh asinh "
    "atan2 hypot pow silu softplus"
)
# Formulas that can cancel, with the size that their error is relative to, from their first operand and results.
_FORMULAS = {
    **dict.fromkeys(_names("gelu elu log_sigmoid_forward logaddexp"), lambda x, *_: x.abs().clamp(min=1)),
    **dict.fromkeys(_names("logsumexp _log_softmax"), lambda _, y: torch.ones_like(y)),
    **dict.fromkeys(
        _names("gelu_backward silu_backward elu_backward log_sigmoid_backward"), lambda x, _: x.abs()
    ),
    "native_layer_norm": lambda x, _, __, scale: (x.double().abs() * scale).clamp(min=1),
}
# The order of their terms, or their use of FMA, is free. Their operands get noise too.
_SUMS = _names(
    "sum nansum mean var cumsum prod cumprod mm bmm mv dot linalg_vector_norm _softmax _log_softmax logsumexp "
    "native_layer_norm nll_loss_forward scatter_add index_add addcmul lerp addmm"
)
# Which of two equal operands they return, and so the sign of a zero, depends on eager's vector width.
_EITHER_ZERO = _names("maximum minimum fmax amax amin max min clamp clamp_min relu hardtanh remainder frac")
# Near overflow, eager's vector loops for these give infinities or NaN where its scalar loops do not.
_EITHER_LOOP = _names("sinh cosh fmod remainder floor_divide gelu")
# A derivative is one of many formulas that are equal on paper.
_ARITHMETIC = _names("add sub mul div reciprocal index_put _index_put_impl _to_copy")
# These select by their operands, so noise in those would hide a wrong choice at the kink.
_KINKS = _names("threshold_backward hardtanh_backward leaky_relu_backward")
# With a complex operand or result, the error of each of these is relative to its largest result.
_COMPLEX = _FUNCTIONS | _names("add sub mul div reciprocal abs angle sgn sum _fft_c2c _fft_r2c _fft_c2r")
# So is that of these, for the fuzzer's matrices.
_MATRICES = _names(
    "linalg_inv_ex _linalg_det _linalg_slogdet _linalg_svd linalg_cholesky_ex _linalg_eigh _linalg_solve_ex "
    "linalg_lu_solve linalg_solve_triangular cholesky_solve linalg_qr linalg_matrix_exp linalg_cross"
)


class Noise(TorchDispatchMode):
    """Without `functions`, elementwise functions of the forward pass are taken to be exact."""

    def __init__(self, seed, functions=True):
        super().__init__()
        self._generator, self._functions = torch.Generator().manual_seed(seed), functions
        self._is_odd = bool(seed % 2)
        self.was_added = False
        self.left_range = False  # whether some sum or derivative may overflow or underflow part of the way

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which saves importing it

    def _errors(self, x):
        """Between 1 and 2 epsilons, of either sign. Half types compute in float32, and so get half of that."""
        uniform = torch.rand(x.shape, generator=self._generator, dtype=torch.float64, device="cpu")
        uniform = uniform.sub_(0.5).to(x.device)
        return uniform.add_(uniform.sign(), alpha=0.5).mul_(
            torch.finfo(x.dtype).eps * min(x.itemsize // 2, 2)
        )

    def _noisy(self, x, scale=None):
        exact, size = x.double(), x.double().abs().clamp_(min=torch.finfo(x.dtype).tiny) * (x != 0)
        size = size if scale is None else size.maximum(scale.nan_to_num(0, 0))
        moved = torch.addcmul(exact, self._errors(x), size)
        if scale is not None and self._is_odd:  # it may cancel completely
            moved = moved.where(exact.abs() > (moved - exact).abs(), 0)
        return moved.where(exact.isfinite() & (size > 0), exact).to(x.dtype)

    def _by_one_loop(self, operator, args, kwargs, like):
        """All by eager's scalar loop, which takes operands with gaps, or all by its vector loop."""

        def arranged(x):
            flat = x.to(like.dtype).expand(like.shape).flatten()
            return flat.repeat_interleave(2)[::2] if self._is_odd else torch.cat([flat, flat.new_ones(256)])

        operands = [arranged(x) if isinstance(x, torch.Tensor) else x for x in args]
        return operator(*operands, **kwargs)[: like.numel()].reshape(like.shape)

    def _watch_range(self, values):
        for x in filter(_is_float, values):
            limits, size = torch.finfo(x.dtype), x.abs().nan_to_num_(0, 0)
            margin = limits.max ** (1 / 4 if x.dtype == torch.float16 else 1 / 2)
            too_small = (size > 0) & (size < limits.tiny * margin)
            self.left_range |= bool(((size > limits.max / margin) | too_small).any())

    def _either_sign(self, x, where):
        return x.where(~where | (self._errors(x) > 0), -x)

    def _with_shared_noise(self, result, operands):
        parts = torch.view_as_real(result) if result.is_complex() else result
        self._watch_range([parts, *(x.abs() for x in operands)])
        if parts.numel():
            noisy = self._noisy(parts, parts.abs().amax().double().expand(parts.shape))
            # Which elements an infinity turns into NaN depends on the algorithm.
            spoiled = torch.full_like(parts, math.nan if self._is_odd else 0)
            parts.copy_(self._either_sign(noisy, noisy == 0) if parts.isfinite().all() else spoiled)
            self.was_added = True
        return result

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        in_place, name = name.endswith("_"), name.removesuffix("_")
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        if name in _COMPLEX and (
            name == "_fft_r2c" or any(isinstance(x, complex) or _is_complex(x) for x in args)
        ):
            return self._with_shared_noise(operator(*args, **kwargs), tensors)
        if name in _MATRICES:
            results = operator(*args, **kwargs)
            for result in filter(_is_float, results if isinstance(results, tuple) else [results]):
                self._with_shared_noise(result, tensors)
            return results
        in_backward = torch._C._current_graph_task_id() != -1
        is_sum = name in _SUMS or (name in ("add", "sub") and kwargs.get("alpha", 1) != 1)
        is_sum |= in_backward and (name in _ARITHMETIC or name in _FUNCTIONS or "backward" in name)
        is_inexact = is_sum or (self._functions and (name in _FUNCTIONS or name in _FORMULAS))
        if name == "sum" and kwargs.get("dtype") and not _is_float(args[0]):
            args = [args[0].to(kwargs["dtype"]), *args[1:]]  # integers that are summed as floats
        if is_sum:
            self._watch_range(args)
        if is_sum and name not in _KINKS:
            args = [*args[:in_place], *(self._noisy(x) if _is_float(x) else x for x in args[in_place:])]
        if name == "copysign" and _is_float(args[1]):  # the sign of a NaN is not specified
            args = [args[0], self._either_sign(args[1], args[1].isnan())]
        results = operator(*args, **kwargs)
        floats = list(filter(_is_float, results if isinstance(results, tuple) else [results]))
        if is_sum:
            self._watch_range(floats)
        for position, result in enumerate(floats):
            if name in _EITHER_LOOP or (name == "div" and kwargs.get("rounding_mode") == "floor"):
                other = self._by_one_loop(operator, args, kwargs, result)
                result.copy_(result.where(result.isfinite() & other.isfinite(), other))
            if name == "var" and self._is_odd and result.numel():
                result.copy_(result.where(~result.isfinite(), _two_pass_variance(*args).view(result.shape)))
            if is_inexact:
                scale = _FORMULAS[name](args[0], *floats) if name in _FORMULAS and not position else None
                if name in _FUNCTIONS and _is_float(args[0]):  # a subnormal result may come out as zero
                    scale = (args[0] != 0).double() * torch.finfo(result.dtype).tiny
                result.copy_(self._noisy(result, scale))
                self.was_added = True
            if is_sum or name in _EITHER_ZERO:
                result.copy_(self._either_sign(result, result == 0))
        return results


def _two_pass_variance(x, dims):
    """Eager's one pass can be a hundred epsilons off where many values are tied, whatever their last bits."""
    squares = (x.double() - x.double().mean(dims, keepdim=True)).square()
    return squares.sum(dims) / (math.prod(x.shape[dim] for dim in dims) - 1)


def _is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def _is_complex(x):
    return isinstance(x, torch.Tensor) and x.is_complex()


def same(x, y):
    """Element by element: equal with the same sign, or both NaN."""
    if not x.is_floating_point():
        return x == y
    return ((x == y) & (x.signbit() == y.signbit())) | (x.isnan() & y.isnan())


class Spread:
    """How far noise has moved each element of eager's results, over the runs so far."""

    def __init__(self, run, exact, functions=True):
        self._run, self._exact, self._functions = run, exact, functions
        self.runs, self.is_inexact, self.left_range = 0, False, False
        # Infinite where noise changes an integer, or whether a float is finite.
        self.distances = [torch.zeros(x.shape, dtype=torch.float64) for x in exact]
        self.varies = [torch.zeros(x.shape, dtype=torch.bool) for x in exact]

    def widen(self):
        noise = Noise(self.runs, self._functions)
        self.runs += 1
        try:
            with noise:
                noisy = self._run()
        except (
            RuntimeError,
            IndexError,
        ):  # noise in a mask has changed a shape, or noise in a float an index
            noisy = [None] * len(self._exact)
        self.is_inexact |= noise.was_added
        self.left_range |= noise.left_range
        for x, exact, distance, varies in zip(noisy, self._exact, self.distances, self.varies, strict=True):
            if x is None or x.shape != exact.shape:
                distance.fill_(math.inf)
                continue
            moved = ~same(x, exact)
            gap = (
                (x.double() - exact.double()).abs().nan_to_num(math.inf, math.inf)
                if _is_float(x)
                else math.inf
            )
            torch.maximum(distance, torch.where(moved, gap, 0.0).double(), out=distance)
            varies |= moved

    def tolerance(self, position):
        """For each element of a result, how far it may be from eager's."""
        exact, allowed = self._exact[position], WIDENING * self.distances[position]
        if self.is_inexact and _is_float(exact):
            limits = torch.finfo(exact.dtype)
            size = exact.double().abs().nan_to_num(0, 0).clamp(min=limits.tiny)
            allowed = allowed + _EPSILONS[exact.itemsize] * limits.eps * size
        return allowed


class Mismatch(AssertionError):
    pass


class Outcome(NamedTuple):
    """How a comparison ended, how many elements it had, and how many of those it could not judge."""

    verdict: str
    elements: int = 0
    unjudged: int = 0
    is_threaded: bool = False  # whether a kernel overwrote a donated argument on two threads
    calls: int = 0  # for `sizes`, those that were compared
    reused: int = 0  # and those of them that ran a trace made at other sizes


def compare(actual, expected, spread, is_derivative=()):
    """Raises `Mismatch` unless `actual` is within `spread` of `expected`.

    In the results marked `is_derivative`, a zero has no sign, and a NaN of eager's may be a zero times an
    infinity, for which functrace may give zero. An infinity of eager's may be NaN.
    """
    for position, (x, y) in enumerate(zip(actual, expected, strict=True)):
        if (x.dtype, x.shape) != (y.dtype, y.shape):
            raise Mismatch(f"result {position} is {x.dtype} {tuple(x.shape)}, not {y.dtype} {tuple(y.shape)}")
    elements, unjudged, differing = sum(x.numel() for x in actual), 0, {}
    for position, (x, y) in enumerate(zip(actual, expected, strict=True)):
        differs = ~same(x, y)
        if position in is_derivative:
            is_free = y.isnan() | (y.isinf() & x.isnan())
            unjudged += int((differs & is_free).sum())
            differs &= (x != y) & ~is_free
        if differs.any():
            differing[position] = differs
    if not differing:
        return Outcome("exact", elements, unjudged)

    def beyond(position):
        x, y, allowed = actual[position], expected[position], spread.tolerance(position)
        gap = (x.double() - y.double()).abs()
        near = (gap <= allowed) & ((x != y) | spread.varies[position]) if _is_float(x) else False
        return differing[position] & ~(allowed.isinf() | near)

    while (wrong := next((p for p in differing if beyond(p).any()), None)) is not None:
        if spread.runs == MAX_RUNS:
            if spread.left_range:
                return Outcome("skipped: a sum or a derivative nears the limits of its dtype")
            where = tuple(beyond(wrong).nonzero()[0].tolist())
            raise Mismatch(
                f"{int(beyond(wrong).sum())} of the {actual[wrong].numel()} elements of result {wrong} differ. At "
                f"{where} it is {actual[wrong][where].item()}, not {expected[wrong][where].item()} "
                f"± {spread.tolerance(wrong)[where].item():.3g}"
            )
        spread.widen()
    unjudged += sum(int((differs & spread.distances[p].isinf()).sum()) for p, differs in differing.items())
    return Outcome("within rounding", elements, unjudged)
