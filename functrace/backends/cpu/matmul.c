// A matrix product for any strides. matmul.py defines the block sizes.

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
        gemm_pack(panels, b, g->b_row, g->b_column, depth, columns);
        for (i64 i0 = top; i0 < bottom; i0 += BLOCK_ROWS) {
          const i64 height = LESSER(BLOCK_ROWS, bottom - i0);
          const S *a = g->a + batch * g->a_batch + i0 * g->a_row + p * g->a_column;
          i64 depth_step = g->a_column;
          if (g->packs_a) {  // a is transposed, and its columns would evict each other from the cache
            for (i64 q = 0; q < depth; q++) __builtin_memcpy(block + q * BLOCK_ROWS, a + q * depth_step, height * sizeof(S));
            a = block, depth_step = BLOCK_ROWS;
          }
          gemm_block(g->c + (batch * g->m + i0) * g->n + j0, g->n, a, g->a_row, depth_step, panels, height, depth, columns, p);
        }
      }
  }
}
