// The passes of Stockham's algorithm, which sorts as it goes. A vector holds L complex numbers as they lie in memory.

#define L (W / 2)
#define MAX_RADIX 128
#define LOAD(at) (*(const V *)(at))
#define SWAPPED(v) MIX(v, v, I, SWAP)
#define SPLAT(x) ((x) - (V){0})

// One pass over `count` butterflies. Its results go to runs of `stride` numbers, with the radix's outputs in turn.
typedef struct {
  i64 radix, count, stride;
  const S *roots, *twiddles;
} Stage;

typedef struct {
  i64 length, stage_count;
  const Stage *stages;
} Axis;

typedef struct {
  S parts[2];
} Number;

INLINE V times_i(V v) { return SWAPPED(v) * (V){SIGNS}; }
INLINE V conjugate(V v) { return v * -(V){SIGNS}; }
INLINE V times(V v, V w) { return FMA(times_i(v), MIX(w, w, I, IMAGS), v * MIX(w, w, I, REALS)); }

INLINE void butterfly(const V *x, V *y, const i64 radix, const S *roots) {
  if (radix == 2) {
    y[0] = x[0] + x[1], y[1] = x[0] - x[1];
  } else if (radix == 4) {
    const V a = x[0] + x[2], b = x[0] - x[2], c = x[1] + x[3], d = x[1] - x[3];
    const V turned = SWAPPED(d) * ((V){SIGNS} * roots[3]);
    y[0] = a + c, y[1] = b + turned, y[2] = a - c, y[3] = b - turned;
  } else {
    // Opposite inputs share a cosine and a sine, and so do opposite outputs.
    _Alignas(64) V sums[MAX_RADIX / 2], gaps[MAX_RADIX / 2];
    y[0] = x[0];
    _Pragma("GCC unroll 2") for (i64 j = 1; j <= radix / 2; j++)
      y[0] += sums[j] = x[j] + x[radix - j], gaps[j] = x[j] - x[radix - j];
    _Pragma("GCC unroll 2") for (i64 k = 1; k <= radix / 2; k++) {
      V even = x[0], odd = {0};
      _Pragma("GCC unroll 2") for (i64 j = 1, at = k; j <= radix / 2; j++, at += at + k < radix ? k : k - radix)
        even = FMA(sums[j], SPLAT(roots[2 * at]), even), odd = FMA(gaps[j], SPLAT(roots[2 * at + 1]), odd);
      y[k] = even + times_i(odd), y[radix - k] = even - times_i(odd);
    }
  }
}

// The last vector of a run overlaps the one before it. The last stage has no twiddles.
INLINE void long_runs(const Stage stage, const S *from, S *to, const i64 radix) {
  const i64 count = stage.count, stride = stage.stride;
  const S *w = stage.twiddles;
  for (i64 start = 0; start < count; start += stride, w += 2 * (radix - 1))
    for (i64 next = 0; next < stride; next += L) {
      const i64 i = LESSER(next, stride - L);
      _Alignas(64) V x[MAX_RADIX], y[MAX_RADIX];
      _Pragma("GCC unroll 5") for (i64 j = 0; j < radix; j++) x[j] = LOAD(from + 2 * (start + i + j * count));
      butterfly(x, y, radix, stage.roots);
      _Pragma("GCC unroll 5") for (i64 k = 0; k < radix; k++) {
        if (k && start) y[k] = FMA(times_i(y[k]), SPLAT(w[2 * k - 1]), y[k] * w[2 * k - 2]);
        *(V *)(to + 2 * (start * radix + i + k * stride)) = y[k];
      }
    }
}

// Each lane has a twiddle of its own, and is stored alone. `from` must have room for a vector after its end.
INLINE void short_runs(const Stage stage, const S *from, S *to, const i64 radix) {
  const i64 count = stage.count, stride = stage.stride;
  Number *out = (Number *)to;
  for (i64 i = 0, in_run = 0; i < count; i += L) {
    _Alignas(64) V x[MAX_RADIX], y[MAX_RADIX];
    _Pragma("GCC unroll 5") for (i64 j = 0; j < radix; j++) x[j] = LOAD(from + 2 * (i + j * count));
    butterfly(x, y, radix, stage.roots);
    if (count > stride)
      _Pragma("GCC unroll 4") for (i64 k = 1; k < radix; k++)
        y[k] = times(y[k], LOAD(stage.twiddles + 2 * (i + (k - 1) * count)));
    for (i64 l = 0; l < LESSER(L, count - i); l++, out++) {
      _Pragma("GCC unroll 5") for (i64 k = 0; k < radix; k++) out[k * stride] = ((const Number *)y)[k * L + l];
      if (++in_run == stride) in_run = 0, out += (radix - 1) * stride;
    }
  }
}

INLINE void pass_of(const Stage *stage, const S *from, S *to, const i64 radix) {
  if (stage->stride >= L) long_runs(*stage, from, to, radix);
  else short_runs(*stage, from, to, radix);
}
