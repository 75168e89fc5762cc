// A matrix product for any strides, but for c's and the addend's, whose rows are dense.

#define LARGE_PART (512 * 256)  // of c, in elements: packing for it takes a few percent of its time

// How many of a matrix's `parts` lie below each other, so that the least is packed twice.
static i64 parts_down(i64 strips, i64 panels, i64 parts) {
  i64 best = 1, least = -1;
  for (i64 down = 1; down <= parts; down++) {
    if (parts % down) continue;
    // Packing a column of b takes as long as multiplying it with about 2 W rows. Reading a row of a costs less.
    const i64 cost = (CEIL(strips, down) * ROWS + 2 * W) * (CEIL(panels, parts / down) * WIDTH + W);
    if (least < 0 || cost < least) least = cost, best = down;
  }
  return best;
}

// Each matrix is cut into a grid of parts, so that every thread can have as many. Where they are large there are
// several for each, and a thread that is slower or was interrupted claims fewer. No thread waits for another.
void NAME(void *const *buffers, i64 thread, i64 threads, char *work, Failure *failure) {
  Product *g = (void *)buffers;
  const i64 strips = CEIL(g->m, ROWS), panels = CEIL(g->n, WIDTH), plenty = threads > 1 ? 8 * threads : 1;
  i64 parts = 1;
  while (g->count * parts < plenty && g->count * parts % threads) parts++;
  while (g->count * parts < plenty && g->m * g->n >= 2 * parts * LARGE_PART) parts *= 2;
  const i64 down = parts_down(strips, panels, parts), across = parts / down;
  const i64 total = g->count * parts, claims = LESSER(total, plenty);
  for (i64 claim = thread; claim < claims; claim = threads + __atomic_fetch_add(&g->claimed, 1, __ATOMIC_RELAXED))
    for (i64 part = total * claim / claims, end = total * (claim + 1) / claims; part < end; part++) {
      const i64 row = part % parts / across, column = part % across;
      const i64 top = strips * row / down * ROWS, bottom = LESSER(strips * (row + 1) / down * ROWS, g->m);
      const i64 left = panels * column / across * WIDTH, right = LESSER(panels * (column + 1) / across * WIDTH, g->n);
      Matrices x = matrices_at(g, part / parts);
      x.a += top * g->a_row, x.b += left * g->b_column, x.c += top * g->c_row + left;
      if (x.addend) x.addend += top * g->addend_row + left;
      if (top < bottom && left < right) multiply_part(g, x, bottom - top, right - left, (S *)work);
    }
}
