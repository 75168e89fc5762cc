// What the routines for matrix products are given: c = addend + a @ b, for each matrix of a stack.

#define CEIL(a, b) (((a) + (b) - 1) / (b))

typedef struct {
  const S *addend, *a, *b;  // the addend may be null
  S *c;
} Matrices;

// Steps are in elements. The matrices of c are dense, and follow each other.
typedef struct {
  Matrices first;
  i64 m, k, n, addend_row, addend_column, a_row, a_column, b_row, b_column, c_row, c_column, count, rank;
  i64 claimed;  // starts at zero in each launch, and is the threads' to count with
  struct { i64 size, addend, a, b; } stack[];
} Product;

static Matrices matrices_at(const Product *g, i64 index) {
  Matrices x = g->first;
  x.c += index * g->m * g->n;
  for (i64 d = g->rank - 1; index; index /= g->stack[d--].size) {
    const i64 i = index % g->stack[d].size;
    x.a += i * g->stack[d].a, x.b += i * g->stack[d].b;
    if (x.addend) x.addend += i * g->stack[d].addend;
  }
  return x;
}
