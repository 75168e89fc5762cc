// Singular values and, unless those results are null, vectors. Their signs are eager's because its LAPACK finds them.
// With `option`, U and V are square.

void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const Factoring *job = (const Factoring *)buffers;
  const int m = job->m, n = job->n, count = LESSER(m, n), left = job->option ? m : count, right = job->option ? n : count;
  const int room = 4 * count * count + m * left + right * n + 64 * (m + n);
  S *u = job->results[0], *values = job->results[1], *v = job->results[2], *x = (S *)work, *spare = x + m * n;
  void (*gesdd)(const char *, const int *, const int *, S *, const int *, S *, S *, const int *, S *, const int *, S *,
                const int *, int *, int *) = job->lapack[0];
  for (i64 index = begin; index < end; index++) {
    i64 starts[3];
    find_matrix(starts, job->stack, job->rank, index);
    copy_matrix(x, job, starts[0]);
    int info;
    gesdd(!u ? "N" : job->option ? "A" : "S", &m, &n, x, &m, values + index * count, u ? u + index * m * left : 0, &m,
          v ? v + index * right * n : 0, &right, spare, &room, (int *)(spare + room), &info);
    if (info) return report(failure, index, info);
  }
}
