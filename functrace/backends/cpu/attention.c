// What attention's two routines share. A block of up to HEIGHT queries meets a chunk of up to KEYS keys at a time,
// so their scores never leave the cache. attention.py defines those two sizes.

#define PITCH (KEYS + W)  // of the scores, whose rows would otherwise share cache sets
#define GREATER(a, b) ((a) > (b) ? (a) : (b))
#define ROUNDED_UP(n, unit) (((n) + (unit) - 1) / (unit) * (unit))
#define AT(pointer) (*(V *)(pointer))
#define SPLAT(x) ((S)(x) - (V){0})
#define HIDDEN ((S)-__builtin_inf())
// `mask` is the result of comparing vectors.
#define CHOOSE(mask, a, b) ((V)(((I)(mask) & (I)(a)) | (~(I)(mask) & (I)(b))))
// torch's kernel reads the keys in blocks of this many, and so passes on a NaN in hidden values that far.
#define FLASH_BLOCK 512

typedef struct {
  i64 batch, head, row, column;
} Steps;

// The operands that both routines start with. `bias` and `keep` may be null. `saved` holds each row's logsumexp if
// `is_flash`, and otherwise its largest score and the reciprocal of its sum.
typedef struct {
  const S *q, *k, *v, *bias;
  const unsigned char *keep;
  S *out, *saved;
  const S *ct;
  S *dq, *dk, *dv, *dscores;
  Steps q_steps, k_steps, v_steps, bias_steps, keep_steps, out_steps, saved_steps;
  Steps ct_steps, dq_steps, dk_steps, dv_steps, dscores_steps;
  i64 batch, key_heads, group, queries, keys, features, values, height, is_causal, is_flash, reads_in_place;
  double scale, kept;
} Attention;

// Some queries of one head, and the range of keys that they can see.
typedef struct {
  i64 example, key_head, head, top, rows, first, last;
} Block;

#define HEAD_OF(x, number) (g->x + b->example * g->x##_steps.batch + (number) * g->x##_steps.head)
#define KEY_ROW(x, j) (HEAD_OF(x, b->key_head) + (j) * g->x##_steps.row)
#define QUERY_ROW(x, i) (HEAD_OF(x, b->head) + (b->top + (i)) * g->x##_steps.row)
#define STEPS_OF(x) g->x##_steps.row, g->x##_steps.column

INLINE i64 trips_per_key_head(const Attention *g) { return g->group * ((g->queries + g->height - 1) / g->height); }

// Short and long causal blocks alternate, and so do examples with masks of their own, so that threads finish together.
static Block block_of(const Attention *g, i64 trip) {
  const i64 blocks = trips_per_key_head(g) / g->group, turn = trip % blocks, unit = trip / blocks / g->group;
  Block b = {unit / g->key_heads, unit % g->key_heads};
  if (g->bias && g->bias_steps.batch) b.example = unit % g->batch, b.key_head = unit / g->batch;
  b.head = b.key_head * g->group + trip / blocks % g->group;
  b.top = (!g->is_causal ? turn : turn % 2 ? blocks - 1 - turn / 2 : turn / 2) * g->height;
  b.rows = LESSER(g->height, g->queries - b.top);
  return b;
}

// The first `count` elements, up to a vector of them, and then `filler`.
INLINE V loaded(const S *x, i64 step, i64 count, S filler) {
  if (__builtin_expect(step == 1 && count >= W, 1)) return AT(x);
  V result = SPLAT(filler);
  for (i64 l = 0; l < LESSER(count, W); l++) result[l] = x[l * step];
  return result;
}

INLINE void store(S *x, V value, i64 count) {
  if (__builtin_expect(count >= W, 1)) AT(x) = value;
  else for (i64 l = 0; l < count; l++) x[l] = value[l];
}

INLINE S dot(const S *a, i64 a_step, const S *b, i64 b_step, i64 count) {
  V sum = {0};
  for (i64 j = 0; j < count; j += W)
    sum = FMA(loaded(a + j * a_step, a_step, count - j, 0), loaded(b + j * b_step, b_step, count - j, 0), sum);
  return ACROSS_ADD(sum);
}

// The largest sum of squares in a row, or more. It is not finite if an element is not.
static S largest_square(const S *x, i64 row_step, i64 step, i64 rows, i64 count) {
  V largest = {0}, nans = {0};
  for (i64 i = 0; i < rows; i++, x += row_step) {
    V sum = {0};
    for (i64 j = 0; j < count; j += W) {
      const V part = loaded(x + j * step, step, count - j, 0);
      sum = FMA(part, part, sum);
    }
    largest = CHOOSE(sum > largest, sum, largest), nans += sum - sum;
  }
  return ACROSS_ADD(largest + nans);
}

// Narrows the block to the keys whose weights are not exactly zero. No score is larger than `bound`. If that is not
// finite, a zero weight may still make a NaN, and nothing is left out that eager computes.
static void find_keys(const Attention *g, Block *b, S bound) {
  b->first = 0, b->last = g->keys;
  const int is_finite = bound - bound == 0;
  if (g->is_causal && (is_finite || g->is_flash)) {
    if (!is_finite) b->rows = LESSER(b->rows, FLASH_BLOCK - b->top % FLASH_BLOCK);
    b->last = LESSER(g->keys, is_finite ? ROUNDED_UP(b->top + b->rows, W) : ROUNDED_UP(b->top + 1, FLASH_BLOCK));
  }
  if (g->is_causal || !g->bias || !is_finite || g->bias_steps.column != 1) return;
  b->first = g->keys, b->last = 0;
  for (i64 i = g->bias_steps.row ? b->rows : 1; i-- && (b->first || b->last < g->keys);) {
    const S *bias = QUERY_ROW(bias, i);
    V largest = SPLAT(HIDDEN), sum = {0};
    for (i64 j = 0, keys = g->keys; j < keys; j += W) {
      const V part = loaded(bias + j, 1, keys - j, HIDDEN);
      largest = LARGER(part, largest), sum += part;
    }
    // Below this, even a double's exponential vanishes. It is NaN if the row has a NaN, or no finite peak.
    const S peak = ACROSS_MAXIMUM(CHOOSE(sum == sum, largest, sum)), least = peak - (4 * bound + 800) + (peak - peak);
#define IS_HIDDEN(j) (ACROSS_LARGER(loaded(bias + (j), 1, g->keys - (j), HIDDEN)) < least)
    i64 first = 0, last = ROUNDED_UP(g->keys, W);
    while (first < b->first && IS_HIDDEN(first)) first += W;
    while (last > b->last && IS_HIDDEN(last - W)) last -= W;
    b->first = LESSER(b->first, first), b->last = LESSER(GREATER(b->last, last), g->keys);
  }
  b->first -= b->first % WIDTH;
}

// Scales and masks the products of query `i` with `count` keys from `left` on. The last vector is filled with HIDDEN.
// Returns the largest in each lane.
INLINE V mask_scores(const Attention *g, const Block *b, S *scores, i64 i, i64 left, i64 count) {
  const S *bias = g->bias ? QUERY_ROW(bias, i) + left * g->bias_steps.column : 0;
  const i64 step = g->bias_steps.column, seen = g->is_causal ? LESSER(count, b->top + i + 1 - left) : count;
  const V scale = SPLAT(g->scale);
  V largest = SPLAT(HIDDEN);
  for (i64 j = 0; j < count; j += W) {
    V x = AT(scores + j) * scale;
    if (bias) x += loaded(bias + j * step, step, count - j, 0);
    if (j + W > seen) {
      const V lanes = {LANES}, future = g->is_flash ? SPLAT(HIDDEN) : x + HIDDEN;
      x = CHOOSE(lanes < (S)(seen - j), x, CHOOSE(lanes < (S)(count - j), future, SPLAT(HIDDEN)));
    }
    AT(scores + j) = x, largest = LARGER(x, largest);
  }
  return largest;
}

// Dropout's mask as ones and zeros. It is a factor, since eager turns a dropped infinity into NaN.
INLINE V kept_of(const unsigned char *keep, i64 step, i64 count) {
  if (__builtin_expect(step == 1 && count >= W, 1)) return FROM_BYTES(keep);
  V result = {0};
  for (i64 l = 0; l < LESSER(count, W); l++) result[l] = keep[l * step];
  return result;
}

// Packs keys or values for products that sum over their rows, a chunk at a time.
static void pack_chunks(S *panels, const S *x, i64 row_step, i64 step, i64 rows, i64 columns) {
  for (i64 j = 0; j < rows; j += KEYS)
    gemm_pack(panels + j * ROUNDED_UP(columns, WIDTH), x + j * row_step, row_step, step, LESSER(KEYS, rows - j), columns);
}

// c (+)= weights @ the `count` rows from `left` on, of the `keys` rows that pack_chunks was given.
static void times_chunk(S *c, i64 c_step, const S *weights, i64 rows, const S *panels, i64 keys, i64 left, i64 count,
                        i64 columns, int adds) {
  const i64 start = left - left % KEYS, depth = LESSER(KEYS, keys - start);
  panels += start * ROUNDED_UP(columns, WIDTH) + (left - start) * WIDTH;
  for (i64 j = 0; j < columns; j += WIDTH)
    gemm_block(c + j, c_step, weights, PITCH, 1, panels + j * depth, rows, count, LESSER(WIDTH, columns - j), adds);
}

#define FOR_EACH_CHUNK(left, count)                                                                    \
  for (i64 left = b->first, count; (count = LESSER(KEYS - left % KEYS, b->last - left)) > 0; left += count)
