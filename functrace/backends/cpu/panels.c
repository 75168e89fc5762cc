// Products whose right operand was packed once, before a loop. PACKS chooses between packing it and using it.
// Trips run over the panels, and within one over strips of TALL rows. So a thread reads the same panels in every step,
// and they stay in its cache.

#if PACKS
typedef struct { const S *b; S *panels; i64 k, n, b_row, b_column; } Packing;

void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const Packing *g = (const void *)buffers;
  for (i64 j = begin * WIDTH; j < end * WIDTH; j += WIDTH) {
    const i64 columns = LESSER(WIDTH, g->n - j);
    if (columns < WIDTH) __builtin_memset(g->panels + j * g->k, 0, g->k * WIDTH * sizeof(S));
    gemm_pack(g->panels + j * g->k, g->b + j * g->b_column, g->b_row, g->b_column, g->k, columns);
  }
}
#else
typedef struct { const S *a, *panels; S *c; i64 m, k, n, a_row, a_column; } Packed;

#define DEPTH 128  // so much of a panel stays in the first-level cache while the strips pass it

// c = a @ panel, or c += that. With each row of the panel it prefetches from `next`, which moves by `next_step`.
INLINE void tile(const Packed *g, S *c, const S *a, const S *panel, i64 rows, i64 depth, i64 columns, int adds,
                 const char *next, i64 next_step) {
  _Alignas(64) V sums[TALL][WIDE];
  const S *starts[TALL];
  UNROLLED for (int i = 0; i < TALL; i++) {
    starts[i] = a + LESSER(i, rows - 1) * g->a_row;
    UNROLLED for (int j = 0; j < WIDE; j++) sums[i][j] = (V){0};
  }
  for (i64 at = 0, step = g->a_column; depth > 0; depth--, at += step, panel += WIDTH, next += next_step) {
    __builtin_prefetch(next, 0, 2);
    UNROLLED for (int i = 0; i < TALL; i++) {
      const V factor = starts[i][at] - (V){0};
      UNROLLED for (int j = 0; j < WIDE; j++) sums[i][j] = FMA(factor, ((const V *)panel)[j], sums[i][j]);
    }
  }
  if (columns == WIDE * W) {
    UNROLLED for (int i = 0; i < TALL; i++)
      if (i < rows)
        UNROLLED for (int j = 0; j < WIDE; j++) {
          V *out = (V *)(c + i * g->n) + j;
          if (adds) sums[i][j] += *out;
          *out = sums[i][j];
        }
    return;
  }
  S edge[TALL][WIDE * W];
  UNROLLED for (int i = 0; i < TALL; i++)
    UNROLLED for (int j = 0; j < WIDE; j++) ((V *)edge[i])[j] = sums[i][j];
  for (i64 i = 0; i < rows; i++, c += g->n) {
    i64 j = 0;
    for (; j + W <= columns; j += W) *(V *)(c + j) = *(V *)&edge[i][j] + (adds ? *(const V *)(c + j) : (V){0});
    for (; j < columns; j++) c[j] = edge[i][j] + (adds ? c[j] : 0);
  }
}

void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const Packed *g = (const void *)buffers;
  const i64 strips = (g->m + TALL - 1) / TALL;
  for (i64 trip = begin, count; trip < end; trip += count) {
    const i64 j = trip / strips * WIDTH, top = trip % strips;
    count = LESSER(strips - top, end - trip);
    const i64 share = LESSER(64, (WIDTH * sizeof(S) + count - 1) / count);
    for (i64 p = 0; p < g->k; p += DEPTH) {
      const i64 depth = LESSER(DEPTH, g->k - p);
      const S *panel = g->panels + j * g->k + p * WIDTH;
      for (i64 strip = 0, i = top * TALL; strip < count; strip++, i += TALL)
        tile(g, g->c + i * g->n + j, g->a + i * g->a_row + p * g->a_column, panel, LESSER(TALL, g->m - i), depth,
             LESSER(WIDTH, g->n - j), p > 0, (const char *)(panel + depth * WIDTH) + strip * share * depth, share);
    }
  }
}
#endif
