// h[i] = links[i - 1] * h[i - 1] + terms[i] along one axis. A trip is a few neighbouring rows, whose chains overlap.

// A zero wins over an infinity and a NaN.
INLINE S times(S a, S b) {
  const S product = a * b;
  return __builtin_expect(product != product, 0) && (a == 0 || b == 0) ? 0 : product;
}

void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  typedef struct { i64 size, link, term, out; } Dimension;
  const struct {
    const S *links, *terms;
    S *out;
    i64 reverse, group, rank;
    Dimension along, across, others[];
  } *g = (const void *)buffers;
  const Dimension along = g->along, across = g->across;
  const i64 groups = (across.size + g->group - 1) / g->group, step = g->reverse ? -1 : 1;
  for (i64 trip = begin; trip < end; trip++) {
    const i64 first = trip % groups * g->group, rows = LESSER(g->group, across.size - first);
    const S *link = g->links + first * across.link + g->reverse * (along.size - 2) * along.link;
    const S *term = g->terms + first * across.term + g->reverse * (along.size - 1) * along.term;
    S *out = g->out + first * across.out + g->reverse * (along.size - 1) * along.out;
    for (i64 d = g->rank - 1, rest = trip / groups; d >= 0; rest /= g->others[d--].size) {
      const i64 at = rest % g->others[d].size;
      link += at * g->others[d].link, term += at * g->others[d].term, out += at * g->others[d].out;
    }
    for (i64 r = 0; r < rows; r++) out[r * across.out] = term[r * across.term];
    for (i64 i = 1; i < along.size; i++, link += step * along.link) {
      const S *before = out;
      term += step * along.term, out += step * along.out;
      for (i64 r = 0; r < rows; r++)
        out[r * across.out] = times(link[r * across.link], before[r * across.out]) + term[r * across.term];
    }
  }
}
