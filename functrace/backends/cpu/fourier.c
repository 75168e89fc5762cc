// Fourier transforms. A trip is one signal, of any rank. Without ODD, every radix is 2 or 4.

#define COMPLEX 0
#define FROM_REAL 1
#define TO_REAL 2

typedef struct {
  const S *in;
  S *out;
  const Axis *axes;  // the last dimension's first
  const S *scale, *twiddles;
  // `points` and `bins` are the lengths of a row in the signal and in the spectrum.
  i64 kind, rank, rows, points, bins, step, spare_length, dimension_count;
  struct { i64 size, stride; } dimensions[];  // the operand's, but for the last
} Fourier;

// `from` may be `to`, or the second of the two spare buffers.
static void transform(const Axis *axis, const S *from, S *to, S *const *spares) {
  const i64 last = axis->stage_count - 1;
  if (last < 0) return (void)__builtin_memmove(to, from, axis->length * sizeof(Number));
  const int reads_past_end = axis->stages->stride < L && axis->stages->count % L;
  if (from != spares[1] && (reads_past_end || (from == to && !last)))
    from = __builtin_memcpy(spares[1], from, axis->length * sizeof(Number));
  for (i64 s = 0; s <= last; s++) {
    const Stage *stage = axis->stages + s;
    S *target = s == last ? to : spares[s % 2];
    if (stage->radix == 4) pass_of(stage, from, target, 4);
    else if (stage->radix == 2) pass_of(stage, from, target, 2);
#if ODD
    else if (stage->radix == 3) pass_of(stage, from, target, 3);
    else if (stage->radix == 5) pass_of(stage, from, target, 5);
    else pass_of(stage, from, target, stage->radix);
#endif
    from = target;
  }
}

// A real signal of 2n points is transformed as n complex ones. This goes between the two spectra, in either direction,
// for the bins 1 to n - 1. `from` has room for a vector on both sides, and `to` has it after its end.
__attribute__((noinline))
static void untangle(const S *from, S *to, i64 n, const S *twiddles, S scale) {
  for (i64 k = 1; k < n; k += L) {
    const V own = LOAD(from + 2 * k), behind = LOAD(from + 2 * (n - k - L + 1));
    const V mirrored = conjugate(MIX(behind, behind, I, REVERSE));
    const V whole = own + mirrored + times(own - mirrored, LOAD(twiddles + 2 * k));
    *(V *)(to + 2 * k) = whole * scale;
  }
}

// `to` may be `from`.
__attribute__((noinline))
static void scale_into(const S *from, S *to, i64 count, S scale) {
  i64 i = 0;
  if (from == to && scale == 1) return;
  for (; i + W <= count; i += W) *(V *)(to + i) = LOAD(from + i) * scale;
  for (; i < count; i++) to[i] = from[i] * scale;
}

__attribute__((noinline))
static void gather(const S *from, i64 step, S *to, i64 count) {
  if (step == 1) scale_into(from, to, 2 * count, 1);
  else for (i64 i = 0; i < count; i++) ((Number *)to)[i] = ((const Number *)from)[i * step];
}

static void from_real(const Fourier *g, const S *in, S *to, S *const *spares) {
  const i64 points = g->points, half = points / 2, step = g->step;
  const S scale = *g->scale;
  S *const packed = spares[1], *const row = spares[2];
  if (points % 2) for (i64 i = 0; i < points; i++) packed[2 * i] = in[i * step], packed[2 * i + 1] = 0;
  else if (step != 1) for (i64 i = 0; i < points; i++) packed[i] = in[i * step];
  transform(g->axes, points % 2 || step != 1 ? packed : in, row, spares);
  if (points % 2) {
    scale_into(row, to, points + 1, scale);
  } else {
    untangle(row, packed, half, g->twiddles, 0.5);
    scale_into(packed, to, points, scale);
    to[0] = (row[0] + row[1]) * scale, to[points] = (row[0] - row[1]) * scale, to[points + 1] = 0;
  }
  to[1] = 0;
  for (i64 k = half + 1; k < g->bins; k++) to[2 * k] = to[2 * (points - k)], to[2 * k + 1] = -to[2 * (points - k) + 1];
}

// The imaginary parts of the bins that are their own mirror images are ignored.
static void to_real(const Fourier *g, const S *in, S *to, S *const *spares) {
  const i64 points = g->points, half = points / 2;
  const S scale = *g->scale;
  S *const packed = spares[1], *const row = spares[2];
  if (points % 2) {
    packed[0] = in[0], packed[1] = 0;
    for (i64 k = 1; k <= half; k++) {
      packed[2 * k] = packed[2 * (points - k)] = in[2 * k];
      packed[2 * k + 1] = in[2 * k + 1], packed[2 * (points - k) + 1] = -in[2 * k + 1];
    }
    transform(g->axes, packed, row, spares);
    for (i64 i = 0; i < points; i++) to[i] = row[2 * i] * scale;
  } else {
    untangle(in, packed, half, g->twiddles, 1);
    packed[0] = in[0] + in[points], packed[1] = in[0] - in[points];
    transform(g->axes, packed, to, spares);
    scale_into(to, to, points, scale);
  }
}

static const S *row_at(const Fourier *g, i64 number) {
  i64 offset = 0;
  for (i64 d = g->dimension_count - 1; d > 0; number /= g->dimensions[d--].size)
    offset += number % g->dimensions[d].size * g->dimensions[d].stride;
  if (g->dimension_count) offset += number * g->dimensions->stride;
  return g->in + offset * (g->kind == FROM_REAL ? 1 : 2);
}

void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const Fourier *g = (const Fourier *)buffers;
  const i64 rows = g->rows, bins = g->bins, length = g->spare_length;
  S *const first = (S *)work + W, *const spares[] = {first, first + length, first + 2 * length};
  // Lanes past an end are computed and dropped. What was left in memory might be subnormal, and so slow.
  if (length <= 512) __builtin_memset(work, 0, (4 * length + W) * sizeof(S));
  for (i64 trip = begin; trip < end; trip++) {
    S *const spectrum = g->kind == TO_REAL ? first + 3 * length : g->out + 2 * trip * rows * bins;
    for (i64 r = 0; r < rows; r++) {
      const S *in = row_at(g, trip * rows + r);
      S *const to = spectrum + 2 * r * bins;
      if (g->kind == COMPLEX) {
        if (g->step != 1) gather(in, g->step, spares[1], bins), in = spares[1];
        transform(g->axes, in, to, spares);
        scale_into(to, to, 2 * bins, *g->scale);
      } else if (g->kind == FROM_REAL) {
        from_real(g, in, to, spares);
      } else {
        gather(in, g->step, to, bins);
      }
    }
    for (const Axis *axis = g->axes + 1; axis < g->axes + g->rank; axis++)
      for (S *block = spectrum; block < spectrum + 2 * rows * bins; block += 2 * axis->length)
        transform(axis, block, block, spares);
    for (i64 r = 0; g->kind == TO_REAL && r < rows; r++)
      to_real(g, spectrum + 2 * r * bins, g->out + (trip * rows + r) * g->points, spares);
  }
}
