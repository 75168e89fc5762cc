// QR factors by Householder's reflections, with LAPACK's signs. `option` is the number of rows of R, and Q may be null.

static void by_lapack(const Factoring *job, S *q, S *r, i64 start, S *work) {
  const int m = job->m, n = job->n, inner = job->option, steps = LESSER(m, n), room = 64 * (m + n);
  S *x = work, *scales = x + m * (n > inner ? n : inner), *spare = scales + steps;
  int info;
  copy_matrix(x, job, start);
  ((void (*)(const int *, const int *, S *, const int *, S *, S *, const int *, int *))job->lapack[0])(
      &m, &n, x, &m, scales, spare, &room, &info);
  for (i64 j = 0; j < n; j++)
    for (i64 i = 0; i < inner; i++) r[j * inner + i] = i <= j ? x[j * m + i] : 0;
  if (!q) return;
  ((void (*)(const int *, const int *, const int *, S *, const int *, S *, S *, const int *, int *))job->lapack[1])(
      &m, &inner, &steps, x, &m, scales, spare, &room, &info);
  __builtin_memcpy(q, x, m * inner * sizeof(S));
}

// The reflection's vector is zero above position j, one there, and `v` below.
INLINE void reflect(V *column, const V *v, V scale, i64 j, i64 m) {
  V sum = column[j];
  for (i64 i = j + 1; i < m; i++) sum = FMA(v[i], column[i], sum);
  column[j] -= sum *= scale;
  for (i64 i = j + 1; i < m; i++) column[i] = FMA(v[i], -sum, column[i]);
}

void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const Factoring *job = (const Factoring *)buffers;
  const i64 m = job->m, n = job->n, inner = job->option, steps = LESSER(m - 1, n);
  S *q = job->results[0], *r = job->results[1];
  const V zero = {0};
  V *x = (V *)work, *column = x + m * n, *scales = column + m;
  for (i64 trip = begin; trip < end; trip++) {
    Lanes lanes, of_q;
    find_lanes(&lanes, job, trip, inner * n), find_lanes(&of_q, job, trip, m * inner);
    V is_sure = SPLAT(1);
    for (i64 j = 0; j < n; j++) {
      V *own = x + j * m, whole = SPLAT(0), below = SPLAT(0);
      for (i64 i = 0; i < m; i++) {
        own[i] = gather(job->a + i * job->row + j * job->column, lanes.from);
        whole = FMA(own[i], own[i], whole);
      }
      for (i64 k = 0; k < LESSER(j, steps); k++) reflect(own, x + k * m, scales[k], k, m);
      if (j < steps) {
        for (i64 i = j + 1; i < m; i++) below = FMA(own[i], own[i], below);
        // The sign follows that of the first element, and does not change at all if the others are zero.
        const V first = own[j], least = whole * (DOUBT * DOUBT) + LEAST * LEAST / DOUBT;
        is_sure = SELECT(LT(least, AT_MOST(first * first, below)), is_sure, SPLAT(0));
        own[j] = COPYSIGN(SQRT(FMA(first, first, below)), -first);
        scales[j] = (own[j] - first) / own[j];
        const V reciprocal = 1 / (first - own[j]);
        for (i64 i = j + 1; i < m; i++) own[i] *= reciprocal;
      }
      for (i64 i = 0; i < inner; i++) scatter(r + j * inner + i, lanes.to, i <= j ? own[i] : zero);
    }
    for (i64 j = 0; q && j < inner; j++) {
      for (i64 i = 0; i < m; i++) column[i] = SPLAT(i == j);
      for (i64 k = LESSER(j, steps - 1); k >= 0; k--) reflect(column, x + k * m, scales[k], k, m);
      for (i64 i = 0; i < m; i++) scatter(q + j * m + i, of_q.to, column[i]);
    }
    for (int l = 0; l < lanes.count; l++)
      if (!LANE(is_sure, l)) by_lapack(job, q ? q + of_q.to[l] : 0, r + lanes.to[l], lanes.from[l], (S *)work);
  }
}
