// Helpers for CUDA. ../c/library.py explains the notation.

// NVRTC cannot be told that signed overflow wraps, so these compute without a sign.
//: int
T add(T a, T b) { return (T)((U)a + (U)b); }
T mul(T a, T b) { return (T)((U)a * (U)b); }
T negate(T x) { return (T)-(U)x; }

//: f32
I bits(T x) { return __float_as_int(x); }
T from_bits(I x) { return __int_as_float(x); }
T from_f16(H x) { T r; asm ("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(x)); return r; }
H to_f16(T x) { H r; asm ("cvt.rn.f16.f32 %0, %1;" : "=h"(r) : "f"(x)); return r; }

//: f64
I bits(T x) { return __double_as_longlong(x); }
T from_bits(I x) { return __longlong_as_double(x); }

//: f32 sm_80
T round_bf16(T x) { H r; asm ("cvt.rn.bf16.f32 %0, %1;" : "=h"(r) : "f"(x)); return from_bf16(r); }
T ordered_maximum(T a, T b) { T r; asm ("max.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r; }
T ordered_minimum(T a, T b) { T r; asm ("min.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r; }

//: float
// These put -0.0 before 0.0, so that threads that combine in different orders still agree.
T ordered_maximum(T a, T b) { return a == b ? from_bits(bits(a) & bits(b)) : maximum(a, b); }
T ordered_minimum(T a, T b) { return a == b ? from_bits(bits(a) | bits(b)) : minimum(a, b); }
// The exponential of the smaller less the larger, and 1 for equal infinities.
T decay(T a, T b) { return a == b ? 1 : exp(-abs(a - b)); }
