// What the routines for stacks of small matrices share. Steps are in elements, and results are dense.
//
// A factorization holds one matrix in each lane. Where rounding could decide whether it fails, or which of several
// valid results it gives, the matrix is in doubt. It then goes to the LAPACK function that eager calls.

#define DOUBT ((S)(sizeof(S) == 4 ? 0x1p-13 : 0x1p-33))
#define LEAST ((S)(sizeof(S) == 4 ? 0x1p-60 : 0x1p-500))  // whose square is still a normal number

#define PRAGMA(text) _Pragma(#text)
#define UNROLLED_BY(count) PRAGMA(GCC unroll count)
// A routine is compiled for one ORDER, or with 1 for any.
#define ORDER_OR(n) (ORDER > 1 ? ORDER : (n))
#define FOR(i, first, end) UNROLLED_BY(ORDER) for (i64 i = first; i < (end); i++)

#define LANES_1(f) f(0)
#define LANES_2(f) LANES_1(f), f(1)
#define LANES_4(f) LANES_2(f), f(2), f(3)
#define LANES_8(f) LANES_4(f), f(4), f(5), f(6), f(7)
#define LANES_16(f) LANES_8(f), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#define LANES_OF(count, f) LANES_##count(f)
#define EACH_LANE(count, f) LANES_OF(count, f)
#define LANE(x, l) ((S *)&(x))[l]
#define SPLAT(x) ((V)((S)(x) - (V){0}))

// Lanes beyond the last matrix or column repeat it, so they need no masks.
#define LOAD_LANE(l) base[at[l]]
#define STORE_LANE(l) base[at[l]] = LANE(x, l)
INLINE V gather(const S *base, const i64 *at) { return (V){EACH_LANE(W, LOAD_LANE)}; }
INLINE void scatter(S *base, const i64 *at, V x) { EACH_LANE(W, STORE_LANE); }

typedef struct {
  i64 size, steps[3];
} Dimension;

// Where matrix `index` starts in each of up to three operands.
INLINE void find_matrix(i64 starts[3], const Dimension *stack, i64 rank, i64 index) {
  starts[0] = starts[1] = starts[2] = 0;
  for (i64 d = rank - 1; d >= 0; d--) {
    const i64 i = d ? index % stack[d].size : index;
    if (d) index /= stack[d].size;
    UNROLLED for (int k = 0; k < 3; k++) starts[k] += i * stack[d].steps[k];
  }
}

// One m x n operand. What `option` means is up to the routine.
typedef struct {
  const S *a;
  void *results[3], *lapack[2];
  i64 m, n, row, column, option, count, rank;
  Dimension stack[];
} Factoring;

// For each lane: which matrix it has, where that starts, and where a result of `size` elements does.
typedef struct {
  i64 count, index[W], from[W], to[W];
} Lanes;

INLINE void find_lanes(Lanes *lanes, const Factoring *job, i64 trip, i64 size) {
  lanes->count = LESSER(W, job->count - trip * W);
  for (int l = 0; l < W; l++) {
    i64 starts[3];
    const i64 index = lanes->index[l] = trip * W + LESSER(l, lanes->count - 1);
    find_matrix(starts, job->stack, job->rank, index);
    lanes->from[l] = starts[0], lanes->to[l] = index * size;
  }
}

// A dense column-major copy, for LAPACK to overwrite.
INLINE void copy_matrix(S *to, const Factoring *job, i64 start) {
  for (i64 j = 0; j < job->n; j++)
    for (i64 i = 0; i < job->m; i++) *to++ = job->a[start + i * job->row + j * job->column];
}

INLINE void report(Failure *failure, i64 index, int info) {
  failure->check = 1, failure->whole = index << 32 | (unsigned)info;
}
