// Products of groups of rows: c = a @ b for each group. With `is_outer` a group is a range of the inner dimension and
// has a matrix of c to itself. Otherwise it is a range of the rows of a and c, and has a matrix of b.

typedef struct {
  const S *a, *b;
  const i64 *ends;
  S *c;
  i64 m, k, n, a_row, a_column, b_matrix, b_row, b_column, groups, ends_step, is_outer;
} Groups;

static i64 size_of(const Groups *g, i64 group, i64 start) {
  return g->ends[group * g->ends_step] > start ? g->ends[group * g->ends_step] - start : 0;
}

// In rows. Packing a matrix, or clearing one, takes as long as some more of them.
static i64 cost_of(const Groups *g, i64 size) { return size || g->is_outer ? size + 2 * W : 0; }

// Where a group's `rows` of c are cut, at `position` along its cost.
static i64 cut(i64 rows, i64 position, i64 cost) {
  return position <= 0 ? 0 : position >= cost ? rows : (rows * position / cost) / ROWS * ROWS;
}

// The groups lie end to end by their costs, and each thread takes an equal stretch. So few are packed twice.
void NAME(void *const *buffers, i64 thread, i64 threads, char *work, Failure *failure) {
  const Groups *g = (const void *)buffers;
  i64 total = 0, last = 0;
  for (i64 group = 0; group < g->groups; last += size_of(g, group++, last)) total += cost_of(g, size_of(g, group, last));
  i64 begin = total * thread / threads, end = total * (thread + 1) / threads;
  Product product = {
      .a_row = g->a_row, .a_column = g->a_column, .b_row = g->b_row, .b_column = g->b_column, .c_row = g->n};
  for (i64 group = 0, start = 0; group < g->groups; start += size_of(g, group++, start)) {
    const i64 size = size_of(g, group, start), cost = cost_of(g, size), rows = g->is_outer ? g->m : size;
    const i64 top = cut(rows, begin, cost), bottom = cut(rows, end, cost);
    begin -= cost, end -= cost;
    if (top == bottom) continue;
    Matrices x = {0, g->a + top * g->a_row, g->b, g->c + top * g->n};
    if (g->is_outer) x.a += start * g->a_column, x.b += start * g->b_row, x.c += group * g->m * g->n;
    else x.a += start * g->a_row, x.b += group * g->b_matrix, x.c += start * g->n;
    product.k = g->is_outer ? size : g->k;
    if (size) multiply_part(&product, x, bottom - top, g->n, (S *)work);
    else __builtin_memset(x.c, 0, (bottom - top) * g->n * sizeof(S));
  }
  if (!g->is_outer && !thread) __builtin_memset(g->c + last * g->n, 0, (g->m - last) * g->n * sizeof(S));
}
