// LU factors with partial pivoting, in LAPACK's form.

static void by_lapack(const Factoring *job, S *lu, int *pivots, int *info, i64 start) {
  const int n = job->n;
  copy_matrix(lu, job, start);
  ((void (*)(const int *, const int *, S *, const int *, int *, int *))job->lapack[0])(&n, &n, lu, &n, pivots, info);
}

void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const Factoring *job = (const Factoring *)buffers;
  const i64 n = ORDER_OR(job->n), row = job->row, column = job->column;
  const S *a = job->a;
  S *lu = job->results[0];
  int *pivots = job->results[1], *info = job->results[2];
  V *restrict x = (V *)work;
  for (i64 trip = begin; trip < end; trip++) {
    Lanes lanes;
    find_lanes(&lanes, job, trip, n * n);
    FOR(j, 0, n) FOR(i, 0, n) x[j * n + i] = gather(a + i * row + j * column, lanes.from);
    V is_sure = SPLAT(1);
    FOR(j, 0, n) {
      // Column j takes the updates of all earlier ones at once, so that each element is stored once.
      V *own = x + j * n, largest = SPLAT(0), best = SPLAT(0), second = SPLAT(0), chosen = SPLAT(j);
      FOR(i, 0, n) {
        V sum = own[i];
        FOR(k, 0, LESSER(i, j)) sum = FMA(-x[k * n + i], own[k], sum);
        const V size = ABS(own[i] = sum);
        largest = LARGER(largest, size);
        if (i < j) continue;
        if (j) second = LARGER(second, AT_MOST(size, best));  // in the first column, a tie is exact
        chosen = SELECT(LT(best, size), SPLAT(i), chosen), best = LARGER(best, size);
      }
      is_sure = SELECT(LT(largest * DOUBT + LEAST, best - second), is_sure, SPLAT(0));
      for (int l = 0; l < W; l++) {
        const i64 other = LANE(chosen, l);
        pivots[lanes.index[l] * n + j] = other + 1;
        if (other != j) FOR(k, 0, n) {
          const S kept = LANE(x[k * n + j], l);
          LANE(x[k * n + j], l) = LANE(x[k * n + other], l), LANE(x[k * n + other], l) = kept;
        }
      }
      const V reciprocal = 1 / own[j];
      FOR(i, j + 1, n) own[i] *= reciprocal;
    }
    FOR(j, 0, n) FOR(i, 0, n) scatter(lu + j * n + i, lanes.to, x[j * n + i]);
    for (int l = 0; l < lanes.count; l++)
      if (LANE(is_sure, l)) info[lanes.index[l]] = 0;
      else by_lapack(job, lu + lanes.to[l], pivots + lanes.index[l] * n, info + lanes.index[l], lanes.from[l]);
  }
}
