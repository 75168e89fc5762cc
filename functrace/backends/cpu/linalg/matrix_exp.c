// The matrix exponential: a matrix is halved until Taylor's series to degree 19 is exact, and the sum is squared as often.

#define WIDEST ((S)(sizeof(S) == 4 ? 3 : 1.1))  // of the norms for which that holds

// c += a @ b. Two sums at a time halve the wait for each product.
__attribute__((noinline))
static void add_product(V *restrict c, const V *restrict a, const V *restrict b, i64 order) {
  const i64 n = ORDER_OR(order);
  for (i64 i = 0; i < n; i += 2) {
    const i64 next = LESSER(i + 1, n - 1);
    FOR(j, 0, n) {
      V first = c[i * n + j], second = c[next * n + j];
      FOR(k, 0, n) first = FMA(a[i * n + k], b[k * n + j], first), second = FMA(a[next * n + k], b[k * n + j], second);
      c[i * n + j] = first, c[next * n + j] = second;
    }
  }
}

void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const Factoring *job = (const Factoring *)buffers;
  const i64 n = ORDER_OR(job->n), size = n * n;
  V *powers = (V *)work, *sum = powers + 4 * size, *other = sum + size, *kept;
  double terms[20] = {1};
  UNROLLED_BY(20) for (int k = 1; k < 20; k++) terms[k] = terms[k - 1] / k;
  for (i64 trip = begin; trip < end; trip++) {
    Lanes lanes;
    find_lanes(&lanes, job, trip, size);
    V norm = SPLAT(0), scale, squarings;
    for (i64 j = 0; j < n; j++) {
      V column = SPLAT(0);
      for (i64 i = 0; i < n; i++) column += ABS(powers[i * n + j] = gather(job->a + i * job->row + j * job->column, lanes.from));
      norm = MAXIMUM(norm, column);
    }
    int most = 0;
    for (int l = 0; l < W; l++) {
      S factor = 1 + LANE(norm, l) * 0;  // NaN unless the norm is finite
      int count = 0;
      for (; LANE(norm, l) * factor > WIDEST; factor /= 2) count++;
      LANE(scale, l) = factor, LANE(squarings, l) = count, most = count > most ? count : most;
    }
    for (i64 i = 0; i < size; i++) powers[i] *= scale;
    __builtin_memset(powers + size, 0, 3 * size * sizeof(V));
    for (int k = 1; k < 4; k++) add_product(powers + k * size, powers + (k - 1) * size, powers, n);
    // Horner's rule in the fourth power.
    for (int k = 16; k >= 0; k -= 4) {
      const S first = terms[k + 1], second = terms[k + 2], third = terms[k + 3];
      for (i64 i = 0; i < size; i++) other[i] = powers[2 * size + i] * third + powers[size + i] * second + powers[i] * first;
      if (k < 16) add_product(other, sum, powers + 3 * size, n);
      for (i64 i = 0; i < size; i += n + 1) other[i] += (S)terms[k];
      kept = sum, sum = other, other = kept;
    }
    for (int k = 0; k < most; k++) {
      __builtin_memset(other, 0, size * sizeof(V));
      add_product(other, sum, sum, n);
      for (i64 i = 0; i < size; i++) sum[i] = SELECT(LT(SPLAT(k), squarings), other[i], sum[i]);
    }
    for (i64 i = 0; i < size; i++) scatter((S *)job->results[0] + i, lanes.to, sum[i]);
  }
}
