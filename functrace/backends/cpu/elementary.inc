// Functions that are built on others, where SLEEF's are slow, or wrong for large arguments, and libm's are scalar.

//: f32
T expm1(T x) {
  T size = at_most(-at_most(-x, k(20)), k(89));
  T n = fma(size, k(0x1.715476p0f), k(0x1.8p23f)) - 0x1.8p23f;
  T r = fma(n, k(-0x1.7f7d1cp-20f), fma(n, k(-0x1.62e4p-1f), size));
  T tail = fma(fma(fma(fma(fma(k(1. / 5040), r, k(1. / 720)), r, k(1. / 120)), r, k(1. / 24)), r, k(1. / 6)), r, k(0.5));
  T near = fma(tail, r * r, r);
  T half = from_bits((bits(n + 0x1.8p23f) + 126) << 23);  // 2**(n - 1), since 2**128 would overflow
  return copysign(select(eq(n, k(0)), near, 2 * fma(half, near, half - 0.5f)), x);
}
T exp2_in_range(T x) {
  T n = (x + 0x1.8p23f) - 0x1.8p23f, r = x - n;
  T tail = fma(fma(fma(k(0.00015403524f), r, k(0.0013390756f)), r, k(0.009618238f)), r, k(0.055503573f));
  return scale(fma(fma(fma(tail, r, k(0.24022649f)), r, k(0.6931472f)), r, k(1)), n);
}
T exp2(T x) {
  B vanishes = lt(x, k(-151));
  return select(vanishes, k(0), exp2_in_range(select(vanishes, k(0), at_most(x, k(129)))));
}
// For x >= 0, (1 + 2x) exp(x * x) erfc(x) is nearly flat in (x - 2) / (x + 2), and a polynomial fits it.
T erfc(T x) {
  T size = at_most(abs(x), k(10.1)), square = size * size, step = 1 / (size + 2), q = (size - 2) * step;
  q = fma(fma(-q, size, fma(q + 1, k(-2), size)), step, q);
  T tail = fma(fma(fma(k(-0.0004005533f), q, k(-0.0012298935f)), q, k(0.0013135131f)), q, k(0.008631655f));
  tail = fma(fma(fma(tail, q, k(-0.008059876f)), q, k(-0.054204293f)), q, k(0.16405535f));
  tail = fma(fma(fma(tail, q, k(-0.16603142f)), q, k(-0.09276398f)), q, k(0.2769784f));
  T inverse = 1 / fma(size, k(2), k(1)), ratio = fma(tail, inverse, inverse);
  ratio = fma(fma(-ratio, size + size, (1 - ratio) + tail), inverse, ratio);  // what the division has left over
  T y = fma(ratio, fma(-size, size, square), ratio) * exp_in_range(-square);  // with the square's rounding error
  return select(lt(x, k(0)), 2 - y, y);
}
// The tail of the normal distribution is 2**polynomial. That errs by 1e-7 at most, as does rounding 1 + erf.
T normal_cdf(T x) {
  T size = at_most(abs(x), k(5.5)), square = size * size;
  T low = fma(fma(k(-0.052778285f), size, k(-0.45912796f)), square, fma(k(-1.1511126f), size, k(-1)));
  T high = fma(fma(k(5.7298657e-06f), size, k(-2.9698593e-05f)), square, fma(k(-0.00050095865f), size, k(0.0075111655f)));
  T tail = select(lt(size, k(5.5)), exp2_in_range(fma(high, square * square, low)), k(0));
  return select(ne(x, x), x, select(lt(x, k(0)), tail, 1 - tail));
}
T gelu(T x) { return x * normal_cdf(x); }
// The exponent is taken out first, so that a power of two gives a whole number.
T log2(T x) {
  B is_subnormal = lt(x, k(0x1p-126f));
  T normal = select(is_subnormal, x * 0x1p23f, x);
  I e = select<I>(lt(k(0), x) & lt(x, k(__builtin_inff ())), (bits(normal) - 0x3f3504f3) >> 23, k<I>(0));
  T whole = CAST(e, T) - select(is_subnormal, k(23), k(0));
  return fma(log(from_bits(bits(normal) - (e << 23))), k(1.4426950408889634), whole);
}

//: f64
T expm1(T x) {
  T size = at_most(-at_most(-x, k(40)), k(710));
  T n = fma(size, k(0x1.71547652b82fep0), k(0x1.8p52)) - 0x1.8p52;
  T r = fma(n, k(-0x1.a39ef35793c76p-33), fma(n, k(-0x1.62e42feep-1), size)), s = r * r;
  T even = fma(fma(fma(k(1. / 479001600), s, k(1. / 3628800)), s, k(1. / 40320)), s, k(1. / 720));
  T odd = fma(fma(fma(k(1. / 6227020800), s, k(1. / 39916800)), s, k(1. / 362880)), s, k(1. / 5040));
  even = fma(fma(even, s, k(1. / 24)), s, k(0.5)), odd = fma(fma(odd, s, k(1. / 120)), s, k(1. / 6));
  T near = fma(fma(odd, r, even), s, r);
  T half = from_bits((bits(n + 0x1.8p52) - 0x4338000000000000 + 1022) << 52);
  return copysign(select(eq(n, k(0)), near, 2 * fma(half, near, half - 0.5)), x);
}
T tanh(T x) {
  T t = expm1(at_most(abs(x), k(20)) * 2);
  return copysign(t / (t + 2), x);
}

//: float
// The last term restores what rounding x + 1 has lost.
T log1p(T x) {
  T sum = x + 1, lost = x - (sum - 1), y = log(sum);
  return select(eq(sum, k(1)), x, select(lt(k(0), abs(lost)), y + lost / sum, y));
}
// A large argument is halved, since its exponential overflows before the result does.
T sinh(T x) {
  B is_large = lt(k(80), abs(x));
  T t = expm1(select(is_large, abs(x) * k(0.5), abs(x)));
  return copysign(select(is_large, k(0.5) * t * t, k(0.5) * (t + t / (t + 1))), x);
}
T cosh(T x) {
  B is_large = lt(k(80), abs(x));
  T t = exp(select(is_large, abs(x) * k(0.5), abs(x)));
  return select(is_large, k(0.5) * t * t, k(0.5) * t + k(0.5) / t);
}
// For a large argument, whose square may overflow, these two are log(x) + log(2).
T asinh(T x) {
  B is_large = lt(k(0x1p54), abs(x));
  T y = log1p(abs(x) + select(is_large, k(0), x * x / (1 + sqrt(1 + x * x))));
  return copysign(y + select(is_large, k(0.6931471805599453), k(0)), x);
}
T acosh(T x) {
  B is_large = lt(k(0x1p54), x);
  T t = x - 1, y = log1p(t + select(is_large, k(0), sqrt(t * (x + 1))));
  return select(lt(x, k(1)), k(__builtin_nan ("")), y + select(is_large, k(0.6931471805599453), k(0)));
}
T atanh(T x) { return copysign(k(0.5) * log1p(2 * (abs(x) / (1 - abs(x)))), x); }

// With a fused multiply-add the remainder is exact, while the quotient fits the mantissa. So it has libm's bits.
//: float vector x86
T fmod(T a, T b) {
  T quotient = abs(a) / abs(b), rest = fma(-trunc(quotient), abs(b), abs(a));
  rest = select(lt(rest, k(0)), rest + abs(b), rest);  // the quotient was rounded up to a whole number
  T r = select(lt(abs(a), abs(b)), a, copysign(rest, a));
  B is_hard = invert<B>(lt(quotient, k(BITS == 32 ? 0x1p23 : 0x1p52)));
  if (__builtin_expect(across_add<B>(is_hard), 0))
    for (int l = 0; l < W; l++) if (is_hard[l]) r[l] = fmod<S>(a[l], b[l]);
  return r;
}
