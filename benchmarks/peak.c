// Multiplies and adds in registers, with enough independent sums to fill the processor's pipelines.
typedef float vector __attribute__((vector_size(BYTES)));
enum { SUMS = 12 };

// Returns the number of operations.
double spin(long trips, float *sink) {
  vector sums[SUMS], factor = (vector){0} + *sink, total = {0};
  for (int i = 0; i < SUMS; i++) sums[i] = factor + (float)i;
  for (long trip = 0; trip < trips; trip++)
#pragma GCC unroll 12
    for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + factor;
  for (int i = 0; i < SUMS; i++) total += sums[i];
  *sink = total[0];
  return 2.0 * trips * SUMS * (BYTES / sizeof(float));
}
