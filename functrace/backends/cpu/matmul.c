// A matrix product for any strides. matmul.py defines S (the element), V (a vector of W of them), NAME, the
// tile of ROWS x VECTORS accumulators, the block sizes, and the lane lists ZIP_LOW and ZIP_HIGH.

#define WIDTH (VECTORS * W)
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define UNROLLED _Pragma("GCC unroll 16")
#define JOIN(a, b) a##b
#define NAMED(a, b) JOIN(a, b)
#if defined(__clang__)
#define ZIP(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define ZIP(a, b, ...) __builtin_shuffle(a, b, (I){__VA_ARGS__})
#endif

// Copies `depth` x `columns` of b into panels WIDTH wide, padded with zeros to whole half panels.
static void NAMED(NAME, _pack)(S *panels, const S *b, i64 row_step, i64 column_step, i64 depth, i64 columns) {
  for (i64 j = 0; j < columns || j % (WIDTH / 2); j += W) {
    S *out = panels + j / WIDTH * WIDTH * depth + j % WIDTH;
    const S *in = b + j * column_step;
    i64 p = 0;
    if (j + W <= columns && column_step == 1) {
      for (; p < depth; p++) *(V *)(out + p * WIDTH) = *(const V *)(in + p * row_step);
    } else if (j + W <= columns && row_step == 1) {
      for (; p + W <= depth; p += W) {  // log2(W) perfect shuffles transpose a square
        _Alignas(64) V x[W], y[W];
        UNROLLED for (int l = 0; l < W; l++) x[l] = *(const V *)(in + l * column_step + p);
#pragma GCC unroll 1
        for (int round = 1; round < W; round *= 2) {
          UNROLLED for (int l = 0; l < W / 2; l++) {
            y[2 * l] = ZIP(x[l], x[l + W / 2], ZIP_LOW);
            y[2 * l + 1] = ZIP(x[l], x[l + W / 2], ZIP_HIGH);
          }
          UNROLLED for (int l = 0; l < W; l++) x[l] = y[l];
        }
        UNROLLED for (int l = 0; l < W; l++) *(V *)(out + (p + l) * WIDTH) = x[l];
      }
    }
    for (const i64 lanes = LESSER(W, columns - j); p < depth; p++) {
      *(V *)(out + p * WIDTH) = (V){0};
      for (i64 l = 0; l < lanes; l++) out[p * WIDTH + l] = in[l * column_step + p * row_step];
    }
  }
}

// A tile of fewer than ROWS rows computes its last row again, and does not store the repeats.
static inline __attribute__((always_inline)) void NAMED(NAME, _tile)(
    int vectors, S *c, i64 c_step, const S *a, i64 row_step, i64 depth_step, const S *panel, i64 depth, i64 rows,
    i64 columns, int adds) {
  _Alignas(64) V sums[ROWS][VECTORS];
  i64 starts[ROWS];
  UNROLLED for (int i = 0; i < ROWS; i++) {
    starts[i] = LESSER(i, rows - 1) * row_step;
    UNROLLED for (int j = 0; j < vectors; j++) {
      sums[i][j] = (V){0};
      __builtin_prefetch(c + LESSER(i, rows - 1) * c_step + j * W, 1);
    }
  }
  for (i64 p = 0; p < depth; p++, a += depth_step, panel += WIDTH)
    UNROLLED for (int i = 0; i < ROWS; i++) {
      const V factor = a[starts[i]] - (V){0};
      UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = FMA(factor, ((const V *)panel)[j], sums[i][j]);
    }
  if (rows == ROWS && columns == vectors * W) {
    if (adds)
      UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += ((V *)(c + i * c_step))[j];
    UNROLLED for (int i = 0; i < ROWS; i++)
      UNROLLED for (int j = 0; j < vectors; j++) ((V *)(c + i * c_step))[j] = sums[i][j];
    return;
  }
  S edge[ROWS][WIDTH];
  UNROLLED for (int i = 0; i < ROWS; i++)
    UNROLLED for (int j = 0; j < vectors; j++) ((V *)edge[i])[j] = sums[i][j];
  for (i64 i = 0; i < rows; i++, c += c_step) {
    i64 j = 0;
    for (; j + W <= columns; j += W) *(V *)(c + j) = *(V *)&edge[i][j] + (adds ? *(V *)(c + j) : (V){0});
    for (; j < columns; j++) c[j] = edge[i][j] + (adds ? c[j] : 0);
  }
}

// Trips run over the batch, then over tiles along whichever of rows and columns the threads share out.
void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const struct {
    const S *a, *b;
    S *c;
    i64 m, k, n, a_batch, a_row, a_column, b_batch, b_row, b_column, shares_columns, packs_a, panel_bytes;
  } *g = (const void *)buffers;
  S *panels = (S *)work, *block = (S *)(work + g->panel_bytes);
  const i64 unit = g->shares_columns ? WIDTH : ROWS, length = g->shares_columns ? g->n : g->m;
  const i64 tiles = (length + unit - 1) / unit;
  for (i64 batch = begin / tiles; batch * tiles < end; batch++) {
    const i64 first = begin > batch * tiles ? (begin - batch * tiles) * unit : 0;
    const i64 last = LESSER((end - batch * tiles) * unit, length);
    const i64 top = g->shares_columns ? 0 : first, bottom = g->shares_columns ? g->m : last;
    const i64 left = g->shares_columns ? first : 0, right = g->shares_columns ? last : g->n;
    for (i64 j0 = left; j0 < right; j0 += BLOCK_COLUMNS)
      for (i64 p = 0; p < g->k; p += BLOCK_DEPTH) {
        const i64 columns = LESSER(BLOCK_COLUMNS, right - j0), depth = LESSER(BLOCK_DEPTH, g->k - p);
        const S *b = g->b + batch * g->b_batch + p * g->b_row + j0 * g->b_column;
        NAMED(NAME, _pack)(panels, b, g->b_row, g->b_column, depth, columns);
        for (i64 i0 = top; i0 < bottom; i0 += BLOCK_ROWS) {
          const i64 height = LESSER(BLOCK_ROWS, bottom - i0);
          const S *a = g->a + batch * g->a_batch + i0 * g->a_row + p * g->a_column;
          i64 depth_step = g->a_column;
          if (g->packs_a) {  // a is transposed, and its columns would evict each other from the cache
            for (i64 q = 0; q < depth; q++) __builtin_memcpy(block + q * BLOCK_ROWS, a + q * depth_step, height * sizeof(S));
            a = block, depth_step = BLOCK_ROWS;
          }
          for (i64 i = 0; i < height; i += ROWS)
            for (i64 j = 0; j < columns; j += WIDTH) {
#define TILE(vectors)                                                                                     \
  NAMED(NAME, _tile)(vectors, g->c + (batch * g->m + i0 + i) * g->n + j0 + j, g->n, a + i * g->a_row, g->a_row, \
                     depth_step, panels + j * depth, depth, LESSER(ROWS, height - i), LESSER(WIDTH, columns - j), p)
              if (columns - j > WIDTH / 2) TILE(VECTORS);
              else TILE(VECTORS / 2);
            }
        }
      }
  }
}
