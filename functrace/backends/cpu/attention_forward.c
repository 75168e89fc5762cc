// Attention's result. Each row's sums are rescaled whenever a chunk of keys raises its largest score.

#define AHEAD 16

typedef struct {
  S *scores, *sums, *keys, *values;
} Work;

// The processor's own prefetching does not keep up with four rows that are read in turns.
INLINE void prefetch_rows(const S *x, i64 step, i64 count) {
  UNROLLED for (int l = AHEAD; l < AHEAD + 4; l++)
    for (i64 d = 0; d < count; d += 64 / sizeof(S)) __builtin_prefetch(x + l * step + d);
}

// For a few queries, packing would cost more than the products do, so these two read keys and values where they are.
static void dot_with_keys(const Attention *g, const Block *b, S *scores, i64 left, i64 count) {
  const i64 features = g->features, step = g->k_steps.row;
  const S *k = KEY_ROW(k, left), *queries = QUERY_ROW(q, 0);
  for (i64 j = 0, rows = b->rows; j < count; j += 4, k += 4 * step) {
    prefetch_rows(k, step, features);
    for (i64 i = 0; i < rows; i++) {
      const S *q = queries + i * g->q_steps.row;
      _Alignas(64) V sums[4] = {0};
      for (i64 d = 0; d < features; d += W)
        UNROLLED for (int l = 0; l < 4; l++) sums[l] = FMA(AT(q + d), AT(k + LESSER(l, count - j - 1) * step + d), sums[l]);
      UNROLLED for (int l = 0; l < 4; l++) scores[i * PITCH + j + l] = ACROSS_ADD(sums[l]);
    }
  }
}

static void add_values(const Attention *g, const Block *b, S *sums, i64 pitch, const S *weights, i64 left, i64 count) {
  const i64 values = g->values, step = g->v_steps.row;
  const S *v = KEY_ROW(v, left);
  for (i64 j = 0, rows = b->rows, taken; j < count; j += taken, v += taken * step) {
    taken = count - j < 4 ? 1 : 4;
    prefetch_rows(v, step, values);
    for (i64 i = 0; i < rows; i++) {
      _Alignas(64) V weight[4];
      UNROLLED for (int l = 0; l < 4; l++) weight[l] = SPLAT(weights[i * PITCH + j + l]);
      for (i64 d = 0; d < values; d += W) {
        V sum = weight[0] * AT(v + d);
        if (taken == 4) UNROLLED for (int l = 1; l < 4; l++) sum = FMA(weight[l], AT(v + l * step + d), sum);
        AT(sums + i * pitch + d) += sum;
      }
    }
  }
}

// Turns masked scores into weights that are not yet normalized, and returns their sums from before dropout.
INLINE V weigh(const Attention *g, const Block *b, S *scores, i64 i, i64 left, i64 count, S shift) {
  const i64 step = g->keep_steps.column;
  const unsigned char *keep = g->keep ? QUERY_ROW(keep, i) + left * step : 0;
  V total = {0};
  for (i64 j = 0; j < count; j += W) {
    V weight = EXP_OF_NEGATIVE(AT(scores + j) - shift);
    total += weight;
    if (keep) weight *= kept_of(keep + j * step, step, count - j);
    AT(scores + j) = weight;
  }
  return total;
}

static void attend(const Attention *g, const Block *b, Work work) {
  const i64 rows = b->rows, pitch = ROUNDED_UP(g->values, WIDTH);
  _Alignas(64) S peaks[HEIGHT + W] = {0}, shifts[HEIGHT + W], factors[HEIGHT + W], totals[HEIGHT + W] = {0};
  if (g->reads_in_place) __builtin_memset(work.sums, 0, rows * pitch * sizeof(S));
  for (i64 i = 0; i < HEIGHT + W; i++) peaks[i] = shifts[i] = HIDDEN;
  FOR_EACH_CHUNK(left, count) {
    if (g->reads_in_place) dot_with_keys(g, b, work.scores, left, count);
    else gemm_block(work.scores, PITCH, QUERY_ROW(q, 0), STEPS_OF(q), work.keys + left * g->features, rows, g->features,
                    ROUNDED_UP(count, WIDTH / 2), 0);
    for (i64 i = 0; i < rows; i++) shifts[i] = ACROSS_LARGER(mask_scores(g, b, work.scores + i * PITCH, i, left, count));
    for (i64 i = 0; i < rows; i += W) {
      const V before = AT(peaks + i), peak = LARGER(AT(shifts + i), before);
      const V shift = CHOOSE(peak == HIDDEN, (V){0}, peak);
      AT(peaks + i) = peak, AT(shifts + i) = shift, AT(factors + i) = EXP_OF_NEGATIVE(before - shift);
    }
    for (i64 i = 0; i < rows; i++) {
      totals[i] = totals[i] * factors[i] + ACROSS_ADD(weigh(g, b, work.scores + i * PITCH, i, left, count, shifts[i]));
      if (left > b->first)
        for (i64 d = 0; d < g->values; d += W) AT(work.sums + i * pitch + d) *= factors[i];
    }
    if (g->reads_in_place) add_values(g, b, work.sums, pitch, work.scores, left, count);
    else times_chunk(work.sums, pitch, work.scores, rows, work.values, g->keys, left, count,
                     ROUNDED_UP(g->values, WIDTH / 2), left > b->first);
  }
  for (i64 i = 0; i < rows; i += W) {
    const V total = CHOOSE(AT(totals + i) == 0, SPLAT(1), AT(totals + i));  // of a row that is wholly hidden
    AT(factors + i) = 1 / total;
    if (g->is_flash) AT(shifts + i) += LOG(total);
  }
  for (i64 i = 0; i < rows; i++) {
    S *out = QUERY_ROW(out, i), *saved = QUERY_ROW(saved, i);
    const S factor = factors[i] * (S)g->kept;
    for (i64 d = 0, values = g->values; d < values; d += W) store(out + d, AT(work.sums + i * pitch + d) * factor, values - d);
    saved[0] = shifts[i];
    if (!g->is_flash) saved[1] = factors[i];
  }
}

void NAME(void *const *buffers, i64 begin, i64 end, char *memory, Failure *failure) {
  const Attention *g = (const void *)buffers;
  const int skips = (g->is_causal || g->bias) && !g->reads_in_place;
  Work work = {(S *)memory};
  work.sums = work.scores + g->height * PITCH;
  work.keys = work.sums + g->height * ROUNDED_UP(g->values, WIDTH);
  work.values = work.keys + ROUNDED_UP(g->keys, WIDTH) * g->features;
  S key_square = __builtin_nan("");
  for (i64 trip = begin; trip < end; trip++) {
    Block block = block_of(g, trip), *b = &block;
    if (!g->reads_in_place && (trip == begin || trip % trips_per_key_head(g) == 0)) {
      gemm_pack(work.keys, KEY_ROW(k, 0), g->k_steps.column, g->k_steps.row, g->features, g->keys);
      pack_chunks(work.values, KEY_ROW(v, 0), STEPS_OF(v), g->keys, g->values);
      if (skips)
        key_square = largest_square(KEY_ROW(k, 0), STEPS_OF(k), g->keys, g->features) +
                     0 * largest_square(KEY_ROW(v, 0), STEPS_OF(v), g->keys, g->values);
    }
    const S square = skips ? key_square * largest_square(QUERY_ROW(q, 0), STEPS_OF(q), b->rows, g->features) : key_square;
    for (const i64 bottom = b->top + b->rows; b->top < bottom; b->top += b->rows) {
      b->rows = bottom - b->top;
      find_keys(g, b, __builtin_sqrt(square * g->scale * g->scale));
      attend(g, b, work);
    }
  }
}
