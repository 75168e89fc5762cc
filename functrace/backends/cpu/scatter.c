// Copies a strided tensor into the result, or combines updates with it at INDICES positions from data.
// scatter.py defines that, the element's BYTES, and the COMBINER.

#define SET 0
#define ADD 1
#define MAX 2
#define MIN 3

#if COMBINER != SET
#define ELEMENT S
#elif BYTES == 1
#define ELEMENT char
#elif BYTES == 2
#define ELEMENT short
#elif BYTES == 4
#define ELEMENT int
#else
#define ELEMENT i64
#endif

// As in eager, a NaN wins, and a tie keeps the old value.
#if COMBINER == SET
#define ONE(old, new) (new)
#define MANY(old, new) (new)
#elif COMBINER == ADD
#define ONE(old, new) ((old) + (new))
#define MANY(old, new) ((old) + (new))
#else
#define ONE(old, new) MANY((old) - (V){0}, (new) - (V){0})[0]
#define MANY(old, new) (COMBINER == MAX ? MAXIMUM(new, old) : MINIMUM(new, old))
#endif

// A step of 0 or 1 between the updates makes vectors of them.
INLINE void write_run(ELEMENT *out, const ELEMENT *updates, i64 step, i64 count, int copies) {
  typedef ELEMENT Run __attribute__((vector_size(sizeof(V)), aligned(1), may_alias));
  const i64 lanes = sizeof(V) / sizeof(ELEMENT);
  if (copies && step == 1) return (void)__builtin_memcpy(out, updates, count * sizeof(ELEMENT));
  i64 i = 0;
  if (step == 0 || step == 1) {
    const Run same = *updates - (Run){0};
    for (; i + lanes <= count; i += lanes) {
      const Run new = step ? *(const Run *)(updates + i) : same;
      *(Run *)(out + i) = copies ? new : (Run)MANY(*(Run *)(out + i), new);
    }
  }
  for (; i < count; i++) out[i] = copies ? updates[i * step] : ONE(out[i], updates[i * step]);
}

// Each trip is `grain` positions of the loop `divided`, so no two threads write to one element.
void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  typedef struct { i64 size, out, source, index[INDICES]; } Loop;
  const struct {
    const ELEMENT *x, *updates;
    const i64 *index[INDICES];
    ELEMENT *out;
    i64 copies, divided, grain, rank;
    struct { i64 size, stride; } axes[INDICES];
    Loop loops[];
  } *g = (const void *)buffers;
  const i64 last = g->rank - 1;
  i64 first[g->rank], stop[g->rank], at[g->rank];
  for (i64 d = 0; d <= last; d++) {
    at[d] = first[d] = d == g->divided ? begin * g->grain : 0;
    stop[d] = d == g->divided ? LESSER(end * g->grain, g->loops[d].size) : g->loops[d].size;
  }
  const Loop inner = g->loops[last];
  const i64 count = stop[last] - first[last];
  i64 size[INDICES], stride[INDICES], is_run = inner.out == 1;
  UNROLLED for (int k = 0; k < INDICES; k++)
    size[k] = g->axes[k].size, stride[k] = g->axes[k].stride, is_run &= !inner.index[k];
#define ADVANCE(pointer, k) do { \
    const i64 position = *index[k]; \
    if (__builtin_expect((unsigned long long)position >= size[k], 0)) \
      return (void)(failure->check = k + 1, failure->whole = position); \
    pointer += position * stride[k]; \
  } while (0)
  for (i64 d = 0; d >= 0;) {
    ELEMENT *out = g->out;
    const ELEMENT *source = g->copies ? g->x : g->updates;
    const i64 *index[INDICES];
    UNROLLED for (int k = 0; k < INDICES; k++) index[k] = g->index[k];
    for (d = 0; d <= last; d++) {
      out += at[d] * g->loops[d].out, source += at[d] * g->loops[d].source;
      UNROLLED for (int k = 0; k < INDICES; k++) index[k] += at[d] * g->loops[d].index[k];
    }
    if (g->copies) {
      write_run(out, source, inner.source, count, 1);
    } else if (is_run) {
      UNROLLED for (int k = 0; k < INDICES; k++) ADVANCE(out, k);
      write_run(out, source, inner.source, count, 0);
    } else if (INDICES == 1 && !inner.out && inner.source == 1 && inner.index[0] == 1 && stride[0] == 1) {
      _Pragma("GCC unroll 4") for (const ELEMENT *stop = source + count; source < stop; source++, index[0]++) {
        ELEMENT *element = out;
        ADVANCE(element, 0);
        *element = ONE(*element, *source);
      }
    } else {
      for (i64 i = 0; i < count; i++, out += inner.out, source += inner.source) {
        ELEMENT *element = out;
        UNROLLED for (int k = 0; k < INDICES; k++) {
          ADVANCE(element, k);
          index[k] += inner.index[k];
        }
        *element = ONE(*element, *source);
      }
    }
    for (d = last - 1; d >= 0 && ++at[d] == stop[d]; d--) at[d] = first[d];
  }
}
