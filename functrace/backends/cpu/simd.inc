// Helpers for GCC's and Clang's vector extensions. ../c/library.py explains the notation.
// A function gives the same bits for every width, so a value computed twice is the same value.

//: flag vector
T k(S x) { return (T){0} - (x != 0); }
T invert(T x) { return ~x; }

// GCC compares a vector of two registers lane by lane, but splits arithmetic into halves.
//: i64 vector oversized
B negative(T x) { return -CAST((U)x >> 63, B); }
B ne(T a, T b) { return negative((a ^ b) | -(a ^ b)); }
B lt(T a, T b) { return negative((a - b) ^ ((a ^ b) & ((a - b) ^ a))); }
B eq(T a, T b) { return ~ne(a, b); }
B le(T a, T b) { return ~lt(b, a); }

//: number vector
// Subtracting zero, unlike adding it, keeps the sign of -0.0.
T k(S x) { return x - (T){0}; }
B eq(T a, T b) { return CAST(a == b, B); }
B ne(T a, T b) { return CAST(a != b, B); }
B lt(T a, T b) { return CAST(a < b, B); }
B le(T a, T b) { return CAST(a <= b, B); }
T select(B m, T a, T b) { I wide = CAST(m, I); return (T)((wide & (I)a) | (~wide & (I)b)); }

//: float vector
I bits(T x) { return (I)x; }
T from_bits(I x) { return (T)x; }

//: float scalar
I bits(T x) { I r; __builtin_memcpy(&r, &x, BITS / 8); return r; }
T from_bits(I x) { T r; __builtin_memcpy(&r, &x, BITS / 8); return r; }

// Inline assembly serves every width, and needs no header, which would take longer to parse than a kernel.
//: float vector x86
T fma(T a, T b, T c) { __asm__("vfmadd213$p %2, %1, %0" : "+v"(a) : "v"(b), "v"(c)); return a; }
T accumulate(T a, T b, T c) { __asm__("vfmadd231$p %2, %1, %0" : "+v"(c) : "v"(a), "v"(b)); return c; }
T maximum(T a, T b) { T r; __asm__("vmax$p %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return select(ne(a, a), a, r); }
T minimum(T a, T b) { T r; __asm__("vmin$p %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return select(ne(a, a), a, r); }
T larger(T a, T b) { T r; __asm__("vmax$p %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return r; }
T at_most(T x, T limit) { T r; __asm__("vmin$p %2, %1, %0" : "=v"(r) : "v"(limit), "v"(x)); return r; }
T sqrt(T x) { T r; __asm__("vsqrt$p %1, %0" : "=v"(r) : "v"(x)); return r; }

//: float vector avx512
T rint(T x) { T r; __asm__("vrndscale$p $8, %1, %0" : "=v"(r) : "v"(x)); return r; }
T floor(T x) { T r; __asm__("vrndscale$p $9, %1, %0" : "=v"(r) : "v"(x)); return r; }
T ceil(T x) { T r; __asm__("vrndscale$p $10, %1, %0" : "=v"(r) : "v"(x)); return r; }
T trunc(T x) { T r; __asm__("vrndscale$p $11, %1, %0" : "=v"(r) : "v"(x)); return r; }
T scale(T x, T n) { T r; __asm__("vscalef$p %2, %1, %0" : "=v"(r) : "v"(x), "v"(n)); return r; }

//: float vector x86
T rint(T x) { T r; __asm__("vround$p $8, %1, %0" : "=x"(r) : "x"(x)); return r; }
T floor(T x) { T r; __asm__("vround$p $9, %1, %0" : "=x"(r) : "x"(x)); return r; }
T ceil(T x) { T r; __asm__("vround$p $10, %1, %0" : "=x"(r) : "x"(x)); return r; }
T trunc(T x) { T r; __asm__("vround$p $11, %1, %0" : "=x"(r) : "x"(x)); return r; }

//: f32 vector x86 wide
T from_f16(H x) { T r; __asm__("vcvtph2ps %1, %0" : "=v"(r) : "v"(x)); return r; }
H to_f16(T x) { H r; __asm__("vcvtps2ph $0, %1, %0" : "=v"(r) : "v"(x)); return r; }

//: f32
T from_f16(H x) {
  I wide = CAST(x, I), shifted = (wide & 0x7fff) << 13;
  I finite = bits(from_bits(shifted) * 0x1p112f);
  return from_bits(select<I>(lt<I>(shifted, k<I>(0x7c00 << 13)), finite, shifted | 0x7f800000) | ((wide >> 15) << 31));
}
H to_f16(T x) {
  I size = bits(abs(x));
  I subnormal = bits(abs(x) + 0.5f) - 0x3f000000;  // the addition rounds at the last place of a subnormal half
  I normal = (size - (112 << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  I result = select<I>(lt<I>(size, k<I>(113 << 23)), subnormal, minimum<I>(normal, k<I>(0x7c00)));
  return CAST(select<I>(ne(x, x), k<I>(0x7e00), result) | ((bits(x) >> 16) & 0x8000), H);
}
// x * 2**n for a whole n in [-252, 252]. The first product is exact, so a subnormal result rounds once.
T scale(T x, T n) {
  I whole = bits(n + 0x1.8p23f) - 0x4b400000, half = whole >> 1;
  return x * from_bits((half + 127) << 23) * from_bits((whole - half + 127) << 23);
}

// The hottest functions are inlined. The rest come from SLEEF or from libm.
// Their polynomials are minimax fits for relative error.
T exp_in_range(T x) {
  T n = fma(x, k(0x1.715476p0f), k(0x1.8p23f)) - 0x1.8p23f;
  T r = fma(n, k(-0x1.7f7d1cp-20f), fma(n, k(-0x1.62e4p-1f), x));
  T tail = fma(fma(fma(fma(k(0.001381457f), r, k(0.008368738f)), r, k(0.04166839f)), r, k(0.16666521f)), r, k(0.49999994f));
  return scale(fma(tail, r * r, r) + 1, n);
}
T exp(T x) {
  B vanishes = lt(x, k(-104));  // set aside, since underflow is slow on some processors
  return select(vanishes, k(0), exp_in_range(select(vanishes, k(0), at_most(x, k(89)))));
}
// `exp` up to 40, with fewer steps. The power of two is made 2**64 too large, so that it is never subnormal.
T exp_of_negative(T x) {
  B vanishes = lt(x, k(-104));
  x = select(vanishes, k(0), x);
  T biased = fma(x, k(0x1.715476p0f), k(0x1.8p23f + 191)), n = biased - (0x1.8p23f + 191);
  T r = fma(n, k(-0x1.7f7d1cp-20f), fma(n, k(-0x1.62e4p-1f), x));
  T tail = fma(fma(fma(fma(k(0.001381457f), r, k(0.008368738f)), r, k(0.04166839f)), r, k(0.16666521f)), r, k(0.49999994f));
  return fma(fma(tail, r * r, r), k(0x1p-64f), k(0x1p-64f)) * select(vanishes, k(0), from_bits(bits(biased) << 23));
}
T tanh(T x) {
  T size = abs(x), s = x * x;
  T tail = fma(fma(fma(fma(k(-0.0057049333f), s, k(0.020639041f)), s, k(-0.0537397f)), s, k(0.13331442f)), s, k(-0.3333328f));
  T far = 1 - 2 / (exp_in_range(at_most(size + size, k(20))) + 1);
  return copysign(select(lt(size, k(0.625)), fma(tail * s, size, size), far), x);
}
T log(T x) {
  B is_subnormal = lt(x, k(0x1p-126f));
  I scaled = bits(select(is_subnormal, x * 0x1p23f, x));
  I e = (scaled - 0x3f3504f3) >> 23;  // leaves a mantissa between the square roots of 1/2 and of 2
  T f = from_bits(scaled - (e << 23)) - 1, n = CAST(e, T) - select(is_subnormal, k(23), k(0));
  T tail = fma(fma(k(-0.07636383f), f, k(0.12763762f)), f, k(-0.13160527f));
  tail = fma(fma(fma(tail, f, k(0.14201492f)), f, k(-0.16623297f)), f, k(0.20001236f));
  tail = fma(fma(tail, f, k(-0.25000823f)), f, k(0.3333333f));
  T y = fma(n, k(0x1.62e4p-1f), fma(fma(tail, f, k(-0.5)), f * f, fma(n, k(0x1.7f7d1cp-20f), f)));
  T special = select(eq(x, k(0)), k(-__builtin_inff ()), select(lt(x, k(0)), k(__builtin_nanf ("")), x));
  return select(lt(k(0), x) & lt(x, k(__builtin_inff ())), y, special);
}
T erf(T x) {
  T size = at_most(abs(x), k(3.93)), s = x * x;
  T near = fma(fma(k(8.185046e-05f), s, k(-0.0008097692f)), s, k(0.005196951f));
  near = fma(fma(fma(near, s, k(-0.026857704f)), s, k(0.11283664f)), s, k(-0.37612632f));
  near = fma(near, s, k(0.12837917f));
  T far = fma(fma(k(-1.23388345e-05f), size, k(0.00033395406f)), size, k(-0.0036880828f));
  far = fma(fma(fma(far, size, k(0.023859218f)), size, k(-0.106350504f)), size, k(-0.63508207f));
  far = fma(far, size, k(-1.1286657f));
  return copysign(select(lt(size, k(0.95)), fma(near, size, size), 1 - exp_in_range(far * size)), x);
}

//: f32 vector x86
T from_bytes(const unsigned char *x) { I r; __asm__("vpmovzxbd %1, %0" : "=v"(r) : "m"(*(const char (*)[W])x)); return CAST(r, T); }

//: float vector
T from_bytes(const unsigned char *x) { T r; for (int l = 0; l < W; l++) r[l] = x[l]; return r; }

//: float
// `minimum` for a limit that is not NaN.
T at_most(T x, T limit) { return select(lt(limit, x), limit, x); }
// `maximum`, but it gives `b` if either is NaN.
T larger(T a, T b) { return select(lt(b, a), a, b); }
T exp_of_negative(T x) { return exp(x); }
// Adds a block's sum to the lowest level, and each level that is then full to the next. Returns zero.
T carry(T *levels, T sum, i64 terms, i64 block) {
  for (; (terms /= block) % block == 0; *levels++ = k(0)) sum += *levels;
  *levels += sum;
  return k(0);
}
