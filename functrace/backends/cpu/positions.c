// The positions at which a strided mask is true. It fails unless there are `size` of them.

void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const struct { const unsigned char *mask; i64 *out, length, stride, size; } g = *(const __typeof__(g) *)buffers;
  i64 count = 0, i = 0;
  // Every position is written, and the next one replaces it unless it counts. A branch would be mispredicted.
  for (; i < g.length && count < g.size; i++) g.out[count] = i, count += g.mask[i * g.stride] != 0;
  for (; i < g.length; i++) count += g.mask[i * g.stride] != 0;
  if (count != g.size) failure->check = 1, failure->whole = count;
}
