// Helpers for every C dialect. library.py explains the notation.

//: flag scalar
T k(S x) { return x != 0; }
T invert(T x) { return !x; }

//: flag
T add(T a, T b) { return a | b; }
T mul(T a, T b) { return a & b; }
T maximum(T a, T b) { return a | b; }
T minimum(T a, T b) { return a & b; }
T ne(T a, T b) { return a ^ b; }
T eq(T a, T b) { return invert(a ^ b); }
T lt(T a, T b) { return invert(a) & b; }
T le(T a, T b) { return invert(a) | b; }
T select(T m, T a, T b) { return (m & a) | (invert(m) & b); }

//: number scalar
T k(S x) { return x; }
B eq(T a, T b) { return a == b; }
B ne(T a, T b) { return a != b; }
B lt(T a, T b) { return a < b; }
B le(T a, T b) { return a <= b; }
T select(B m, T a, T b) { return m ? a : b; }

//: number
T add(T a, T b) { return a + b; }
T mul(T a, T b) { return a * b; }

//: int
T invert(T x) { return ~x; }
T negate(T x) { return -x; }
T abs(T x) { return select(lt(x, k(0)), negate(x), x); }
T maximum(T a, T b) { return select(lt(b, a), a, b); }
T minimum(T a, T b) { return select(lt(a, b), a, b); }
// Dividing by 0, or the most negative integer by -1, would trap. A check reports the first.
T safe_divisor(T b) { return select(eq(b, k(0)) | eq(b, k(-1)), k(1), b); }
T trunc_divide(T a, T b) { return select(eq(b, k(-1)), negate(a), a / safe_divisor(b)); }
T fmod(T a, T b) { return a % safe_divisor(b); }
T floor_divide(T a, T b) { return trunc_divide(a, b) - select(overshoots(fmod(a, b), b), k(1), k(0)); }
T shift_left(T a, T b) { return select(le(k(0), b) & lt(b, k(BITS)), a << (b & (BITS - 1)), k(0)); }
T shift_right(T a, T b) { return a >> select(le(k(0), b) & lt(b, k(BITS)), b, k(BITS - 1)); }

//: int scalar
T pow(T base, T exponent) {
  if (exponent < 0) return base == 1 ? 1 : base != -1 ? 0 : exponent & 1 ? -1 : 1;
  unsigned long long result = 1, factor = base;
  for (; exponent; exponent >>= 1, factor *= factor)
    if (exponent & 1) result *= factor;
  return result;
}

//: number
// Whether a truncated division, which left `rest`, rounded up.
B overshoots(T rest, T b) { return ne(rest, k(0)) & (lt(rest, k(0)) ^ lt(b, k(0))); }
T modulo(T a, T b) { T rest = fmod(a, b); return select(overshoots(rest, b), add(rest, b), rest); }

//: float
T abs(T x) { return from_bits(bits(x) & ~bits(k(-0.0))); }
T copysign(T x, T y) { return from_bits(bits(abs(x)) | (bits(y) & bits(k(-0.0)))); }
T maximum(T a, T b) { return select(lt(b, a) | ne(a, a), a, b); }
T minimum(T a, T b) { return select(lt(a, b) | ne(a, a), a, b); }
T trunc_divide(T a, T b) { return trunc(a / b); }
T normal_cdf(T x) { return k(0.5) * (k(1) + erf(x * k(0.7071067811865476))); }
T gelu(T x) { return k(0.5) * x * (k(1) + erf(x * k(0.7071067811865476))); }
// Floors the exact quotient, which flooring a / b does not.
T floor_divide(T a, T b) {
  T rest = fmod(a, b), quotient = (a - rest) / b - select(overshoots(rest, b), k(1), k(0));
  T whole = floor(quotient);
  whole = select(lt(k(0.5), quotient - whole), whole + 1, whole);
  return select(eq(b, k(0)), a / b, select(eq(quotient, k(0)), copysign(k(0), a / b), whole));
}

//: f32
T from_bf16(H x) { return from_bits(CAST(x, I) << 16); }
T round_bf16(T x) {
  I b = bits(x);
  return from_bits(select<I>(ne(x, x), k<I>(0x7fc00000), add<I>(b, 0x7fff + ((b >> 16) & 1)) & -65536));
}
// For values that are already rounded.
H to_bf16(T x) { return CAST(bits(x) >> 16, H); }
T round_f16(T x) { return from_f16(to_f16(x)); }

//: int
// Threefry-2x32, as in primitives/threefry.py.
void mix(U32 *x, int distance) { x[0] += x[1], x[1] = (x[1] << distance | x[1] >> (32 - distance)) ^ x[0]; }
void encrypt(U32 *x, U32 a, U32 b) {
  const U32 c = a ^ b ^ 0x1BD11BDA;
  x[0] += a, x[1] += b;
  mix(x, 13), mix(x, 15), mix(x, 26), mix(x, 6), x[0] += b, x[1] += c + 1;
  mix(x, 17), mix(x, 29), mix(x, 16), mix(x, 24), x[0] += c, x[1] += a + 2;
  mix(x, 13), mix(x, 15), mix(x, 26), mix(x, 6), x[0] += a, x[1] += b + 3;
  mix(x, 17), mix(x, 29), mix(x, 16), mix(x, 24), x[0] += b, x[1] += c + 4;
  mix(x, 13), mix(x, 15), mix(x, 26), mix(x, 6), x[0] += c, x[1] += a + 5;
}
T threefry(T key, T counter) {
  U32 x[2] = {CAST((U)counter >> 32, U32), CAST(counter, U32)};
  encrypt(x, CAST((U)key >> 32, U32), CAST(key, U32));
  return (T)(CAST(x[0], U) << 32 | CAST(x[1], U));
}
T threefry_xor(T key_high, T key_low, T high, T low) {
  U32 x[2] = {(U32)high, (U32)low};
  encrypt(x, (U32)key_high, (U32)key_low);
  return (T)(x[0] ^ x[1]);
}
