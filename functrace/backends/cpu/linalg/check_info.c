// Reports the first status that is not zero. Its buffers are the statuses, and their stack's rank and dimensions.

void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  for (i64 index = begin; index < end; index++) {
    i64 starts[3];
    find_matrix(starts, (const Dimension *)(buffers + 2), (i64)buffers[1], index);
    const int info = ((const int *)buffers[0])[starts[0]];
    if (info) return report(failure, index, info);
  }
}
