// A product whose left operand has only a few rows, so that packing b would take longer than using it. b is read in
// place, FEW rows of a at a time. Its rows or else its columns are dense and at least a vector long, and DOTS says
// which. Trips run over the stack, and then over SPAN columns at a time. NARROW is for one row of a, and under four vectors.

#define TILE (FEW == 1 ? 4 : 3 - !DOTS)
#define BLOCK_COLUMNS 1024
#define START(j) (NARROW ? LESSER((j) * W, g->n - W) : (j) * W)  // of a tile's vector
#define RUN 1024  // a longer sum starts again after this many terms, which keeps its error small

INLINE void put(const Product *g, Matrices x, i64 i, i64 j, S sum, int is_first) {
  S *c = x.c + i * g->c_row + j * g->c_column;
  *c = sum + (!is_first ? *c : x.addend ? x.addend[i * g->addend_row + j * g->addend_column] : 0);
}

// Vectors run along the sums. Rows and columns past the end repeat the last one.
static void dot_products(const Product *g, Matrices x, i64 left, i64 right, S *work) {
  const i64 m = g->m;
  for (i64 p0 = 0, depth; p0 < g->k; p0 += depth) {
    depth = g->k - p0 < 8 * RUN + W ? g->k - p0 : 8 * RUN;
    const S *a = x.a + p0 * g->a_column;
    i64 a_row = g->a_row;
    if (g->a_column != 1) {
      for (i64 i = 0; i < m; i++)
        for (i64 p = 0; p < depth; p++) work[i * depth + p] = a[i * a_row + p * g->a_column];
      a = work, a_row = depth;
    }
    I is_new;  // the last vector overlaps the one before it
    for (int l = 0; l < W; l++) is_new[l] = -(l >= W - depth % W);
    for (i64 j0 = left; j0 < right; j0 += TILE)
      for (i64 i0 = 0; i0 < m; i0 += FEW) {
        _Alignas(64) V sums[FEW][TILE];
        const S *rows[FEW], *columns[TILE];
        UNROLLED for (int j = 0; j < TILE; j++) columns[j] = x.b + LESSER(j0 + j, right - 1) * g->b_column + p0;
        UNROLLED for (int i = 0; i < FEW; i++) {
          rows[i] = a + LESSER(i0 + i, m - 1) * a_row;
          UNROLLED for (int j = 0; j < TILE; j++) sums[i][j] = (V){0};
        }
        if (depth % W)
          UNROLLED for (int i = 0; i < FEW; i++)
            UNROLLED for (int j = 0; j < TILE; j++)
              sums[i][j] = (V)(is_new & (I)(*(const V *)(rows[i] + depth - W) * *(const V *)(columns[j] + depth - W)));
        for (i64 p = 0; p + W <= depth; p += W) {
          UNROLLED for (int j = 0; j < TILE; j++) __builtin_prefetch(columns[j] + TILE * g->b_column + p, 0, 2);
          UNROLLED for (int i = 0; i < FEW; i++)
            UNROLLED for (int j = 0; j < TILE; j++)
              sums[i][j] = FMA(*(const V *)(rows[i] + p), *(const V *)(columns[j] + p), sums[i][j]);
        }
        S totals[FEW][TILE];
        UNROLLED for (int i = 0; i < FEW; i++)
          UNROLLED for (int j = 0; j < TILE; j++) totals[i][j] = ACROSS_ADD(sums[i][j]);
        for (i64 i = i0; i < LESSER(i0 + FEW, m); i++)
          for (i64 j = j0; j < LESSER(j0 + TILE, right); j++) put(g, x, i, j, totals[i - i0][j - j0], !p0);
      }
  }
}

// `dot_products` for sums so short that adding up each one's lanes would be most of the work. W are added up together.
static void short_dot_products(const Product *g, Matrices x, i64 left, i64 right, S *work) {
  const i64 k = g->k, whole = (k - 1) / W, last = k - W;
  I lane;
  UNROLLED for (int l = 0; l < W; l++) lane[l] = l;
  for (i64 p = 0; p < k; p++) work[p] = x.a[p * g->a_column];
  const I is_new = lane >= (I){0} + (int)(whole * W - last);  // the last vector overlaps the one before it
  for (i64 j0 = left; j0 < right; j0 += W) {
    _Alignas(64) V sums[W];
    const S *columns[W];
    UNROLLED for (int j = 0; j < W; j++) {
      columns[j] = x.b + LESSER(j0 + j, right - 1) * g->b_column;
      sums[j] = (V)(is_new & (I)(*(const V *)(work + last) * *(const V *)(columns[j] + last)));
    }
    for (i64 p = 0; p < whole * W; p += W)
      UNROLLED for (int j = 0; j < W; j++) sums[j] = FMA(*(const V *)(work + p), *(const V *)(columns[j] + p), sums[j]);
    UNROLLED for (int half = W / 2; half; half /= 2)
      UNROLLED for (int j = 0; j < half; j++) {
        const I is_upper = (lane & half) != 0, exchanged = is_upper & ((I)sums[j] ^ (I)sums[j + half]);
        const V own = (V)((I)sums[j] ^ exchanged), other = (V)((I)sums[j + half] ^ exchanged);
        V moved;
        UNROLLED for (int l = 0; l < W; l++) moved[l] = other[l ^ half];
        sums[j] = own + moved;
      }
    if (j0 + W <= right && g->c_column == 1 && !x.addend) *(V *)(x.c + j0) = sums[0];
    else for (i64 j = j0; j < LESSER(j0 + W, right); j++) put(g, x, 0, j, sums[0][j - j0], 1);
  }
}

// Vectors run along the rows of b, of which a few at a time are added to `totals`. Tiles past the end move left.
static void scaled_rows(const Product *g, Matrices x, i64 left, i64 right, S *totals) {
  const i64 m = g->m, b_row = g->b_row, a_column = g->a_column, pitch = BLOCK_COLUMNS + W;
  for (i64 j0 = left; j0 < right; j0 += BLOCK_COLUMNS)
    for (i64 p0 = 0; p0 < g->k; p0 += RUN) {
      const i64 columns = LESSER(BLOCK_COLUMNS, right - j0), end = LESSER(p0 + RUN, g->k);
      const i64 last = NARROW ? 0 : LESSER(CEIL(columns, TILE * W) * TILE * W, g->n - j0) - TILE * W;
      for (i64 p1 = p0, depth; p1 < end; p1 += depth) {
        depth = LESSER(NARROW ? 64 : FEW == 1 ? 8 : 16, end - p1);
        for (i64 j1 = 0; j1 < columns; j1 += TILE * W)
          for (i64 i0 = 0; i0 < m; i0 += FEW) {
            _Alignas(64) V sums[FEW][TILE];
            const S *rows[FEW], *b = x.b + p1 * b_row + j0 + LESSER(j1, last);
            UNROLLED for (int i = 0; i < FEW; i++) {
              rows[i] = x.a + LESSER(i0 + i, m - 1) * g->a_row + p1 * a_column;
              UNROLLED for (int j = 0; j < TILE; j++) sums[i][j] = (V){0};
            }
            for (i64 p = 0; p < depth; p++, b += b_row) {
              UNROLLED for (int j = 0; j < TILE * W * !NARROW; j += 64 / sizeof(S)) __builtin_prefetch(b + depth * b_row + j, 0, 2);
              UNROLLED for (int i = 0; i < FEW; i++) {
                const V factor = rows[i][p * a_column] - (V){0};
                UNROLLED for (int j = 0; j < TILE; j++) sums[i][j] = FMA(factor, *(const V *)(b + START(j)), sums[i][j]);
              }
            }
            UNROLLED for (int i = 0; i < FEW; i++)
              UNROLLED for (int j = 0; j < TILE; j++) {
                V *total = (V *)(totals + (i0 + i) * pitch + j1) + j;
                if (p1 > p0) sums[i][j] += *total;
                *total = sums[i][j];
              }
          }
      }
      const i64 moved_from = (columns - 1) / (TILE * W) * (TILE * W);
      for (i64 i = 0; i < m; i++)
        for (i64 j = 0; j < columns; j++)
          put(g, x, i, j0 + j, totals[i * pitch + j + (NARROW ? j / W * W - START(j / W) : j < moved_from ? 0 : moved_from - last)], !p0);
    }
}

void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const Product *g = (const void *)buffers;
  const i64 spans = CEIL(g->n, SPAN);
  for (i64 index = begin / spans; index * spans < end; index++) {
    const i64 left = begin > index * spans ? (begin - index * spans) * SPAN : 0;
    const i64 right = LESSER((end - index * spans) * SPAN, g->n);
    (!DOTS ? scaled_rows : NARROW ? short_dot_products : dot_products)(g, matrices_at(g, index), left, right, (S *)work);
  }
}
