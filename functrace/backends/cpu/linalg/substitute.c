// Triangular solves, and those with LU factors. Each lane has one column of the right-hand side.

#define UNIT 1   // of a pass: the diagonal counts as ones. With 0 there is no pass.
#define BEFORE 1 // of the swaps: they come before the passes, or with 2 are undone after them

typedef struct {
  const S *a;
  const int *pivots;
  const S *b;
  S *x;
  i64 n, columns, groups, a_row, a_column, pivot_step, b_row, b_column, forward, backward, swaps, rank;
  Dimension stack[];
} Solving;

// Through a lower triangle, or with negative steps through an upper one.
INLINE void substitute(V *x, i64 step, const S *a, i64 row, i64 column, i64 n, int is_unit) {
  FOR(i, 0, n) {
    V sum = x[i * step];
    FOR(k, 0, i) sum = FMA(SPLAT(a[i * row + k * column]), -x[k * step], sum);
    if (!is_unit) sum /= a[i * row + i * column];
    x[i * step] = sum;
  }
}

void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const Solving *given = (const Solving *)buffers, job = *given;
  const i64 n = ORDER_OR(job.n);
  V small[ORDER], *restrict x = ORDER > 1 ? small : (V *)work;
  i64 index = begin ? begin / job.groups : 0, group = begin - index * job.groups;
  for (i64 trip = begin; trip < end; index++, group = 0) {
    i64 starts[3], order[MOST_ORDER];
    find_matrix(starts, given->stack, job.rank, index);
    const S *a = job.a + starts[0], *b = job.b + starts[2];
    FOR(i, 0, n) order[i] = i;
    if (job.swaps) FOR(i, 0, n) {
      const i64 other = job.pivots[starts[1] + i * job.pivot_step] - 1, kept = order[i];
      order[i] = order[other], order[other] = kept;
    }
    for (; group < job.groups && trip < end; group++, trip++) {
      i64 from[W], to[W];
      UNROLLED for (int l = 0; l < W; l++) {
        const i64 column = LESSER(group * W + l, job.columns - 1);
        from[l] = column * job.b_column, to[l] = (index * job.columns + column) * n;
      }
      FOR(i, 0, n) x[i] = gather(b + (job.swaps == BEFORE ? order[i] : i) * job.b_row, from);
      if (job.forward) substitute(x, 1, a, job.a_row, job.a_column, n, job.forward == UNIT);
      const S *last = a + (n - 1) * (job.a_row + job.a_column);
      if (job.backward) substitute(x + n - 1, -1, last, -job.a_row, -job.a_column, n, job.backward == UNIT);
      FOR(i, 0, n) scatter(job.x + (job.swaps == BEFORE ? i : order[i]), to, x[i]);
    }
  }
}
