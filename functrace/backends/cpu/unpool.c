// The gradient of max pooling: each element of y is added at its index into a plane of zeros.
// Trips run over the examples, and within each over blocks of channels, which are neighbours if there are several.

void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const struct {
    const S *y;
    const i64 *index;
    S *x;
    i64 channels, block, windows, positions;
    struct { i64 example, channel, position; } y_steps, index_steps, x_steps;
  } *g = (const void *)buffers;
  const i64 blocks = (g->channels + g->block - 1) / g->block, x_step = g->x_steps.position;
  for (i64 trip = begin; trip < end; trip++) {
    const i64 example = trip / blocks, first = trip % blocks * g->block, count = LESSER(g->block, g->channels - first);
#define START(name) (g->name + example * g->name##_steps.example + first * g->name##_steps.channel)
    const S *y = START(y);
    const i64 *index = START(index), y_step = g->y_steps.channel, index_step = g->index_steps.channel;
    S *x = START(x);
    if (x_step == count) __builtin_memset(x, 0, g->positions * count * sizeof(S));
    else for (i64 i = 0; i < g->positions; i++) __builtin_memset(x + i * x_step, 0, count * sizeof(S));
    for (i64 i = 0; i < g->windows; i++, y += g->y_steps.position, index += g->index_steps.position)
      for (i64 channel = 0; channel < count; channel++) {
        const i64 position = index[channel * index_step];  // past the plane, for a window that holds only padding
        if ((unsigned long long)position < g->positions) x[position * x_step + channel] += y[channel * y_step];
      }
  }
}
