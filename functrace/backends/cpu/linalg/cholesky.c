// Cholesky factors. With `option`, the upper one from the upper triangle.

static void by_lapack(const Factoring *job, S *factor, int *info, i64 start) {
  const int n = job->n;
  copy_matrix(factor, job, start);
  for (i64 j = 0; j < n; j++)
    for (i64 i = j + 1; i < n; i++) factor[job->option ? j * n + i : i * n + j] = 0;
  ((void (*)(const char *, const int *, S *, const int *, int *))job->lapack[0])(job->option ? "U" : "L", &n, factor, &n, info);
}

void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const Factoring *job = (const Factoring *)buffers;
  const i64 n = ORDER_OR(job->n), upper = job->option;
  const i64 row = upper ? job->column : job->row, column = upper ? job->row : job->column;
  const i64 down = upper ? n : 1, across = upper ? 1 : n;
  const S *a = job->a;
  S *factor = job->results[0];
  int *info = job->results[1];
  V small[ORDER * ORDER], *restrict x = ORDER > 1 ? small : (V *)work;
  for (i64 trip = begin; trip < end; trip++) {
    Lanes lanes;
    find_lanes(&lanes, job, trip, n * n);
    V is_sure = SPLAT(1);
    FOR(j, 0, n) {
      const V given = gather(a + j * row + j * column, lanes.from);
      V pivot = given;
      FOR(k, 0, j) pivot = FMA(-x[j * n + k], x[j * n + k], pivot);
      is_sure = SELECT(LT(ABS(given) * DOUBT, pivot), is_sure, SPLAT(0));
      const V root = SQRT(pivot), reciprocal = 1 / root;
      scatter(factor + j * down + j * across, lanes.to, root);
      FOR(i, j + 1, n) {
        V sum = gather(a + i * row + j * column, lanes.from);
        FOR(k, 0, j) sum = FMA(-x[i * n + k], x[j * n + k], sum);
        scatter(factor + i * down + j * across, lanes.to, x[i * n + j] = sum * reciprocal);
        scatter(factor + j * down + i * across, lanes.to, SPLAT(0));
      }
    }
    for (int l = 0; l < lanes.count; l++)
      if (LANE(is_sure, l)) info[lanes.index[l]] = 0;
      else by_lapack(job, factor + lanes.to[l], info + lanes.index[l], lanes.from[l]);
  }
}
