// y = a @ x for a sparse matrix a, or with SAMPLES the elements of y @ x.T at its entries. The rows of x and y are
// dense. sparse.py defines that, the LAYOUT, the INDEX_BITS, and whether x IS_VECTOR.
//
// One thread adds all the entries of a row, so the bits do not depend on the number of threads.

#define COO 0
#define CSR 1
#define CSC 2
#define BAD_INDEX 1
#define BAD_START 2
#if INDEX_BITS == 32
#define INDEX int
#else
#define INDEX i64
#endif
#define FAIL(kind, value) return (void)(failure->check = kind, failure->whole = value)
#define CHECK(index, size) if (__builtin_expect((unsigned long long)(index) >= (size), 0)) FAIL(BAD_INDEX, index)

typedef struct {
  S *values;
  const INDEX *rows, *columns;
  const S *x;
  S *y;
  i64 count, entries, height, width, length;
  struct { i64 matrix, next; } of_values, of_rows, of_columns, of_x, of_y;  // steps
} Sparse;

#define VALUE(e) g.values[(e) * g.of_values.next]
#define ROW(e) g.rows[(e) * g.of_rows.next]
#define COLUMN(e) g.columns[(e) * g.of_columns.next]
#define START(i) (LAYOUT == CSR ? ROW(i) : COLUMN(i))
#define LINES (LAYOUT == CSR ? g.height : g.width)
#define LENGTH (IS_VECTOR ? 1 : g.length)

// Where a part of the compressed rows or columns begins, so that all parts have about as many lines and entries.
static i64 first_line(const Sparse g, i64 part, i64 parts) {
  const i64 wanted = (g.entries + LINES) * part / parts;
  i64 low = part == parts ? LINES : 0, high = part ? LINES : 0;
  while (low < high) {
    const i64 middle = (low + high) / 2;
    if (START(middle) < wanted - middle) low = middle + 1;
    else high = middle;
  }
  return low;
}

// `vectors` of a row's sums from column `at` on, in registers.
INLINE void sum_vectors(int vectors, const Sparse g, i64 begin, i64 end, S *y, i64 at, Failure *failure) {
  _Alignas(64) V sums[8];
  UNROLLED for (int v = 0; v < vectors; v++) sums[v] = (V){0};
  for (i64 e = begin; e < end; e++) {
    const i64 j = COLUMN(e);
    CHECK(j, g.width);
    const V factor = VALUE(e) - (V){0}, *x = (const V *)(g.x + j * g.of_x.next + at);
    UNROLLED for (int v = 0; v < vectors; v++) sums[v] = FMA(factor, x[v], sums[v]);
  }
  UNROLLED for (int v = 0; v < vectors; v++) ((V *)(y + at))[v] = sums[v];
}

INLINE void sum_row(const Sparse g, i64 begin, i64 end, S *y, Failure *failure) {
  i64 at = 0;
  for (; at + 8 * W <= LENGTH; at += 8 * W) sum_vectors(8, g, begin, end, y, at, failure);
  for (; at + 2 * W <= LENGTH; at += 2 * W) sum_vectors(2, g, begin, end, y, at, failure);
  // The last vector may overlap the one before it.
  for (; LENGTH >= W && at < LENGTH; at += W) sum_vectors(1, g, begin, end, y, LESSER(at, LENGTH - W), failure);
  for (; at < LENGTH; at++) {
    S sums[4] = {0};
    i64 e = begin;
#define ADD_TERM(k) do { \
    const i64 j = COLUMN(e + k); \
    CHECK(j, g.width); \
    sums[k] += VALUE(e + k) * g.x[j * g.of_x.next + at]; \
  } while (0)
    for (; e + 4 <= end; e += 4) UNROLLED for (int k = 0; k < 4; k++) ADD_TERM(k);
    UNROLLED for (int k = 0; k < 3; k++) {
      if (e + k >= end) break;
      ADD_TERM(k);
    }
    y[at] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
}

// One entry, which is skipped unless it is in the rows from `top` to `bottom`.
INLINE void visit(const Sparse g, i64 e, i64 i, i64 j, i64 top, i64 bottom) {
  if (i < top || i >= bottom) return;
  const S *x = g.x + j * g.of_x.next;
  S *y = g.y + i * g.of_y.next;
  i64 at = 0;
  if (SAMPLES) {
    V sums = {0};
    for (; at + W <= LENGTH; at += W) sums = FMA(*(const V *)(y + at), *(const V *)(x + at), sums);
    S sum = LENGTH >= W ? ACROSS_ADD(sums) : 0;
    for (; at < LENGTH; at++) sum += y[at] * x[at];
    VALUE(e) = sum;
    return;
  }
  const S factor = VALUE(e);
  for (; at + W <= LENGTH; at += W) *(V *)(y + at) = FMA(factor - (V){0}, *(const V *)(x + at), *(V *)(y + at));
  for (; at < LENGTH; at++) y[at] += factor * x[at];
}

// Where entries add to rows in any order, each part looks at all of them and takes those in its own rows.
INLINE void run_part(const Sparse g, i64 part, i64 parts, Failure *failure) {
  const int scatters = !SAMPLES && LAYOUT != CSR;
  const i64 top = scatters ? g.height * part / parts : 0, bottom = scatters ? g.height * (part + 1) / parts : g.height;
  if (scatters) __builtin_memset(g.y + top * LENGTH, 0, (bottom - top) * LENGTH * sizeof(S)), part = 0, parts = 1;
  if (LAYOUT == COO) {
    for (i64 e = g.entries * part / parts, end = g.entries * (part + 1) / parts; e < end; e++) {
      const i64 i = ROW(e), j = COLUMN(e);
      CHECK(i, g.height);
      CHECK(j, g.width);
      visit(g, e, i, j, top, bottom);
    }
    return;
  }
  if (START(0)) FAIL(BAD_START, START(0));
  if (START(LINES) != g.entries) FAIL(BAD_START, START(LINES));
  const i64 first = first_line(g, part, parts), last = first_line(g, part + 1, parts);
  i64 begin = START(first);
  if (begin < 0) FAIL(BAD_START, begin);
  for (i64 line = first, end; line < last; line++, begin = end) {
    end = START(line + 1);
    if (end < begin || end > g.entries) FAIL(BAD_START, end);
    if (!SAMPLES && LAYOUT == CSR) sum_row(g, begin, end, g.y + line * LENGTH, failure);
    else
      for (i64 e = begin; e < end; e++) {
        const i64 other = LAYOUT == CSR ? COLUMN(e) : ROW(e);
        CHECK(other, LAYOUT == CSR ? g.width : g.height);
        visit(g, e, LAYOUT == CSR ? line : other, LAYOUT == CSR ? other : line, top, bottom);
      }
  }
}

// Threads take whole matrices of a stack that has enough of them, and otherwise a part of each.
void NAME(void *const *buffers, i64 thread, i64 threads, char *work, Failure *failure) {
  const Sparse *all = (const void *)buffers;
  const int whole = all->count >= 4 * threads || all->count % threads == 0;
  const i64 end = whole ? all->count * (thread + 1) / threads : all->count;
  for (i64 n = whole ? all->count * thread / threads : 0; n < end && !failure->check; n++) {
    Sparse g = *all;
    g.values += n * g.of_values.matrix, g.rows += n * g.of_rows.matrix, g.columns += n * g.of_columns.matrix;
    g.x += n * g.of_x.matrix, g.y += n * g.of_y.matrix;
    // The usual steps get a loop of their own, which has fewer numbers to keep in registers.
    if (IS_VECTOR && g.of_values.next == 1 && g.of_rows.next == 1 && g.of_columns.next == 1 && g.of_x.next == 1) {
      g.of_values.next = g.of_rows.next = g.of_columns.next = g.of_x.next = 1;
      run_part(g, whole ? 0 : thread, whole ? 1 : threads, failure);
    } else run_part(g, whole ? 0 : thread, whole ? 1 : threads, failure);
  }
}
