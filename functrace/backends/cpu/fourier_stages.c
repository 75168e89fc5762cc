// The passes of Stockham's algorithm, which sorts as it goes. A vector holds L complex numbers as they lie in memory.

#define L (W / 2)
#define MAX_RADIX 128
#define LOAD(at) (*(const V *)(at))
#define SWAPPED(v) MIX(v, v, I, SWAP)
#define SPLAT(x) ((x) - (V){0})
// A loop that is unrolled only for a known radix, since the compiler takes long over any other.
#define EACH(i, first, end, ...) \
  if (__builtin_constant_p(end)) { UNROLLED for (i64 i = first; i < (end); i++) { __VA_ARGS__; } } \
  else for (i64 i = first; i < (end); i++) { __VA_ARGS__; }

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
    const i64 end = radix / 2 + 1;
    y[0] = x[0];
    EACH(j, 1, end, y[0] += sums[j] = x[j] + x[radix - j], gaps[j] = x[j] - x[radix - j])
    EACH(k, 1, end,
      V even = x[0], odd = {0};
      i64 at = 0;
      EACH(j, 1, end,
        at += at + k < radix ? k : k - radix;
        even = FMA(sums[j], SPLAT(roots[2 * at]), even), odd = FMA(gaps[j], SPLAT(roots[2 * at + 1]), odd))
      y[k] = even + times_i(odd), y[radix - k] = even - times_i(odd))
  }
}

// Where runs fill vectors, a run's last vector overlaps the one before it, and its lanes share their twiddles.
// Otherwise each lane has its own and is stored alone, and `from` must have room for a vector after its end.
INLINE void pass_of(const Stage *stage, const S *from, S *to, const i64 radix) {
  const i64 count = stage->count, stride = stage->stride;
  const S *w = stage->twiddles, *const roots = stage->roots;
  Number *out = (Number *)to;
  for (i64 i = 0, in_run = 0; i < count;) {
    _Alignas(64) V x[MAX_RADIX], y[MAX_RADIX], lanes[MAX_RADIX];
    EACH(j, 0, radix, x[j] = LOAD(from + 2 * (i + j * count)))
    butterfly(x, y, radix, roots);
    if (stride >= L) {
      if (i >= stride) { EACH(k, 1, radix, y[k] = FMA(times_i(y[k]), SPLAT(w[2 * k - 1]), y[k] * w[2 * k - 2])) }
      EACH(k, 0, radix, *(V *)(out + i + k * stride) = y[k])
      const i64 left = stride - L - in_run;
      if (left) i += LESSER(left, L), in_run += LESSER(left, L);
      else i += L, in_run = 0, out += (radix - 1) * stride, w += 2 * (radix - 1);
    } else {
      if (count > stride) { EACH(k, 1, radix, y[k] = times(y[k], LOAD(w + 2 * (i + (k - 1) * count)))) }
      EACH(k, 0, radix, lanes[k] = y[k])
      for (i64 l = 0; l < L && i < count; l++, i++) {
        EACH(k, 0, radix, out[i + k * stride] = ((const Number *)lanes)[k * L + l])
        if (++in_run == stride) in_run = 0, out += (radix - 1) * stride;
      }
    }
  }
}
