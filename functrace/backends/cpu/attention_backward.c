// Attention's gradients. The weights are computed again, and a thread sums the gradients of a head's keys and values
// in its own memory. If it starts in the middle of a head, its sums for that one wait to be combined.

typedef struct {
  S *weights, *changes, *queries, *cts, *keys_across, *values_across, *keys, *sums, *waiting_sums;
} Work;

// A row of the sums has a key's gradient, and from here on its value's.
#define VALUES_AT ROUNDED_UP(g->features, WIDTH / 2)
#define SUMS_PITCH (VALUES_AT + ROUNDED_UP(g->values, WIDTH / 2))

static Work work_in(const Attention *g, char *memory) {
  Work work = {(S *)memory};
  work.changes = work.weights + g->height * PITCH;
  work.queries = work.changes + g->height * PITCH;
  work.cts = work.queries + g->height * ROUNDED_UP(g->features, WIDTH);
  work.keys_across = work.cts + g->height * ROUNDED_UP(g->values, WIDTH);
  work.values_across = work.keys_across + ROUNDED_UP(g->keys, WIDTH) * g->features;
  work.keys = work.values_across + ROUNDED_UP(g->keys, WIDTH) * g->values;
  work.sums = work.keys + g->keys * ROUNDED_UP(g->features, WIDTH);
  work.waiting_sums = work.sums + g->keys * SUMS_PITCH;
  return work;
}

// From masked scores and the weights' cotangents, to the weights after dropout and the products' cotangents.
INLINE void through_softmax(const Attention *g, const Block *b, S *weights, S *changes, i64 i, i64 left, i64 count,
                            S mean_change) {
  const i64 step = g->keep_steps.column;
  const unsigned char *keep = g->keep ? QUERY_ROW(keep, i) + left * step : 0;
  S *dscores = g->dscores ? QUERY_ROW(dscores, i) + left : 0;
  const S *saved = QUERY_ROW(saved, i), shift = saved[0], factor = g->is_flash ? 1 : saved[g->saved_steps.column];
  const S scale = g->scale, kept = g->kept;
  for (i64 j = 0; j < count; j += W) AT(weights + j) = EXP_OF_NEGATIVE(AT(weights + j) - shift) * factor;
  if (shift != shift && g->is_flash && g->is_causal)  // torch's kernel clears these after the exponential
    for (i64 j = GREATER(0, b->top + i + 1 - left); j < count; j++) weights[j] = 0;
  for (i64 j = 0; j < count; j += W) {
    const V weight = AT(weights + j);
    V change = AT(changes + j);
    if (keep) {
      const V dropout = kept_of(keep + j * step, step, count - j) * kept;
      change *= dropout, AT(weights + j) = weight * dropout;
    }
    change = weight * (change - mean_change);
    if (dscores) store(dscores + j, change, count - j);
    AT(changes + j) = change * scale;
  }
}

static void pull_back(const Attention *g, const Block *b, const Work *work, S *sums) {
  const i64 rows = b->rows, features = g->features, values = g->values;
  S mean_changes[HEIGHT];
  gemm_pack(work->queries, QUERY_ROW(q, 0), STEPS_OF(q), rows, features);
  gemm_pack(work->cts, QUERY_ROW(ct, 0), STEPS_OF(ct), rows, values);
  for (i64 i = 0; i < rows; i++) {
    mean_changes[i] = dot(QUERY_ROW(ct, i), g->ct_steps.column, QUERY_ROW(out, i), g->out_steps.column, values);
    if (g->dscores) {
      __builtin_memset(QUERY_ROW(dscores, i), 0, b->first * sizeof(S));
      __builtin_memset(QUERY_ROW(dscores, i) + b->last, 0, (g->keys - b->last) * sizeof(S));
    }
  }
  FOR_EACH_CHUNK(left, count) {
    const i64 columns = ROUNDED_UP(count, WIDTH / 2);
    S *own = sums + left * SUMS_PITCH;
    gemm_block(work->weights, PITCH, QUERY_ROW(q, 0), STEPS_OF(q), work->keys_across + left * features, rows, features, columns, 0);
    gemm_block(work->changes, PITCH, QUERY_ROW(ct, 0), STEPS_OF(ct), work->values_across + left * values, rows, values, columns, 0);
    for (i64 i = 0; i < rows; i++) {
      mask_scores(g, b, work->weights + i * PITCH, i, left, count);
      through_softmax(g, b, work->weights + i * PITCH, work->changes + i * PITCH, i, left, count, mean_changes[i]);
    }
    gemm_block(own + VALUES_AT, SUMS_PITCH, work->weights, 1, PITCH, work->cts, count, rows, SUMS_PITCH - VALUES_AT, 1);
    gemm_block(own, SUMS_PITCH, work->changes, 1, PITCH, work->queries, count, rows, VALUES_AT, 1);
    times_chunk(QUERY_ROW(dq, 0), g->dq_steps.row, work->changes, rows, work->keys, g->keys, left, count, features,
                left > b->first);
  }
}

static void write_rows(S *target, i64 step, const S *sums, i64 pitch, i64 rows, i64 count, int adds) {
  for (i64 i = 0; i < rows; i++, target += step, sums += pitch)
    for (i64 d = 0; d < count; d += W)
      store(target + d, AT(sums + d) + loaded(target + d, 1, adds ? count - d : 0, 0), count - d);
}

static void write_sums(const Attention *g, const Block *b, const S *sums, int adds) {
  write_rows(KEY_ROW(dk, 0), g->dk_steps.row, sums, SUMS_PITCH, g->keys, g->features, adds);
  write_rows(KEY_ROW(dv, 0), g->dv_steps.row, sums + VALUES_AT, SUMS_PITCH, g->keys, g->values, adds);
}

void NAME(void *const *buffers, i64 begin, i64 end, char *memory, Failure *failure) {
  const Attention *g = (const void *)buffers;
  const Work work = work_in(g, memory);
  const i64 trips = trips_per_key_head(g);
  const int skips = g->is_causal || g->bias;
  for (i64 trip = begin; trip < end;) {
    Block block = block_of(g, trip), *b = &block;
    S *sums = trip % trips ? work.waiting_sums : work.sums;
    gemm_pack(work.keys_across, KEY_ROW(k, 0), g->k_steps.column, g->k_steps.row, g->features, g->keys);
    gemm_pack(work.values_across, KEY_ROW(v, 0), g->v_steps.column, g->v_steps.row, g->values, g->keys);
    pack_chunks(work.keys, KEY_ROW(k, 0), STEPS_OF(k), g->keys, g->features);
    __builtin_memset(sums, 0, g->keys * SUMS_PITCH * sizeof(S));
    const S key_square = skips ? largest_square(KEY_ROW(k, 0), STEPS_OF(k), g->keys, g->features) : 0;
    const S value_square = skips ? largest_square(KEY_ROW(v, 0), STEPS_OF(v), g->keys, g->values) : 0;
    for (const i64 last = LESSER(end, ROUNDED_UP(trip + 1, trips)); trip < last; trip++) {
      block = block_of(g, trip);
      const S square = !skips ? 0 :
          key_square * largest_square(QUERY_ROW(q, 0), STEPS_OF(q), b->rows, g->features) +
          0 * (value_square * largest_square(QUERY_ROW(ct, 0), STEPS_OF(ct), b->rows, g->values));
      for (const i64 bottom = b->top + b->rows; b->top < bottom; b->top += b->rows) {
        b->rows = bottom - b->top;
        find_keys(g, b, __builtin_sqrt(square * g->scale * g->scale));
        pull_back(g, b, &work, sums);
      }
    }
    if (sums == work.sums) write_sums(g, b, sums, 0);
  }
}

#define JOINED(a, b) a##b
#define COMBINE(name) JOINED(name, _combine)

void COMBINE(NAME)(void *const *buffers, i64 threads, char *memory, i64 pitch) {
  const Attention *g = (const void *)buffers;
  const i64 trips = trips_per_key_head(g);
  for (i64 thread = 1; thread < threads; thread++) {
    const i64 begin = g->batch * g->key_heads * trips * thread / threads;
    const Block block = block_of(g, begin);
    if (begin % trips) write_sums(g, &block, work_in(g, memory + thread * pitch).waiting_sums, 1);
  }
}
