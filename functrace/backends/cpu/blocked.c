// One thread's part of a product, in blocks. matmul.py defines the most rows and depth of a block of a, and the
// elements of a block of b. The order of each sum depends only on k.
//
// A block of b is packed and stays in the second-level cache, while strips of a, ROWS high, pass it one at a time.

// Copies a block of a so that its columns lie BLOCK_ROWS apart. In place they could evict each other from the cache.
static void pack_columns(S *block, const S *a, i64 column_step, i64 rows, i64 depth) {
  for (i64 p = 0; p < depth; p++, a += column_step, block += BLOCK_ROWS) {
    for (i64 i = 0; i + W < rows; i += W) *(V *)(block + i) = *(const V *)(a + i);
    if (rows >= W) *(V *)(block + rows - W) = *(const V *)(a + rows - W);
    else __builtin_memcpy(block, a, rows * sizeof(S));
  }
}

// The length of the fewest pieces of about `most` that cover `size` evenly, as a multiple of `unit`.
static i64 even_piece(i64 size, i64 most, i64 unit) {
  return CEIL(size <= most ? size : CEIL(size, CEIL(size, most)), unit) * unit;
}

// One thread's m x n part of a product.
static void multiply_part(const Product *g, Matrices x, i64 m, i64 n, S *work) {
  const i64 k = g->k, most_depth = LESSER(k, even_piece(k, BLOCK_DEPTH, W));
  const i64 most_columns = even_piece(n, BLOCK_ELEMENTS / most_depth / WIDTH * WIDTH, WIDTH);
  const int packs_a = g->a_row == 1 && g->a_column > 2 * BLOCK_ROWS && n > WIDTH;
  S *packed_a = work + most_depth * most_columns;
  for (i64 left = 0; left < n; left += most_columns)
    for (i64 p = 0; p < k; p += most_depth) {
      const i64 columns = LESSER(most_columns, n - left), depth = LESSER(most_depth, k - p);
      gemm_pack(work, x.b + p * g->b_row + left * g->b_column, g->b_row, g->b_column, depth, columns);
      for (i64 top = 0; top < m; top += BLOCK_ROWS) {
        const i64 rows = LESSER(BLOCK_ROWS, m - top);
        const S *a = x.a + top * g->a_row + p * g->a_column;
        if (packs_a) pack_columns(packed_a, a, g->a_column, rows, depth);
        S *c = x.c + top * g->c_row + left;
        const S *addend = p ? c : x.addend ? x.addend + top * g->addend_row + left : 0;
        gemm_block_sum(c, g->c_row, addend, p ? g->c_row : g->addend_row, packs_a ? packed_a : a, g->a_row,
                       packs_a ? BLOCK_ROWS : g->a_column, work, rows, depth, columns);
      }
    }
}
