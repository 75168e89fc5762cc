// Eigenvalues and, unless that result is null, eigenvectors. Their signs are eager's because its LAPACK finds them.
// With `option`, it reads the upper triangle.

void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const Factoring *job = (const Factoring *)buffers;
  const int n = job->n, room = 2 * n * n + 64 * n, integer_room = 8 * n;
  S *values = job->results[0], *vectors = job->results[1], *spare = (S *)work + n * n;
  void (*syevd)(const char *, const char *, const int *, S *, const int *, S *, S *, const int *, int *, const int *,
                int *) = job->lapack[0];
  for (i64 index = begin; index < end; index++) {
    i64 starts[3];
    find_matrix(starts, job->stack, job->rank, index);
    S *x = vectors ? vectors + index * n * n : (S *)work;
    copy_matrix(x, job, starts[0]);
    int info;
    syevd(vectors ? "V" : "N", job->option ? "U" : "L", &n, x, &n, values + index * n, spare, &room,
          (int *)(spare + room), &integer_room, &info);
    if (info) return report(failure, index, info);
  }
}
