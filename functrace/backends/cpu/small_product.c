// A product of matrices so small that it is done before matmul.c would have set up its blocks.
//
// Each vector holds LANES neighbouring columns. The last one may overlap the one before it.

#if LANES == 1
#define Columns S
#define GATHERED(from, step) (*(from))
#else
#define Columns S __attribute__((vector_size(LANES * sizeof(S))))
#define GATHERED(from, step) ({ Columns x; UNROLLED for (int l = 0; l < LANES; l++) x[l] = (from)[l * (step)]; x; })
#endif
#define LOADED(from) ({ Columns x; __builtin_memcpy(&x, from, sizeof x); x; })

// `count` is a constant, so the sums stay in registers.
INLINE void multiply_rows(const Product *g, const S *addend, const S *a, const S *b, i64 b_row, S *c, int count) {
  const i64 depth = g->k, a_row = g->a_row, a_column = g->a_column, c_row = g->c_row;
  Columns sums[4] = {0};
  for (i64 k = 0; k < depth; k++, a += a_column, b += b_row) {
    const Columns row = LOADED(b);
    UNROLLED for (int i = 0; i < count; i++) sums[i] += a[i * a_row] * row;
  }
  UNROLLED for (int i = 0; i < count; i++) {
    const Columns sum = addend ? sums[i] + LOADED(addend + i * g->addend_row) : sums[i];
    __builtin_memcpy(c + i * c_row, &sum, sizeof sum);
  }
}

void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const Product *g = (const Product *)buffers;
  for (i64 index = begin; index < end; index++) {
    const Matrices x = index ? matrices_at(g, index) : g->first;
    for (i64 start = 0; start < g->n; start += LANES) {
      const i64 left = LESSER(start, g->n - LANES);
      const S *b = x.b + left * g->b_column;
      i64 b_row = g->b_row, top = 0;
      if (LANES > 1 && g->b_column != 1) {
        for (i64 k = 0; k < g->k; k++) ((Columns *)work)[k] = GATHERED(b + k * b_row, g->b_column);
        b = (const S *)work, b_row = LANES;
      }
#define MULTIPLY_ROWS(count)                                                                                   \
  for (; top + count <= g->m; top += count)                                                                    \
    multiply_rows(g, x.addend ? x.addend + top * g->addend_row + left : 0, x.a + top * g->a_row, b, b_row,     \
                  x.c + top * g->c_row + left, count)
      MULTIPLY_ROWS(4);
      MULTIPLY_ROWS(1);
    }
  }
}
