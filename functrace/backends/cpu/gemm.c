// The core of a matrix product, on one thread. Steps are in elements. gemm.py defines the tile of ROWS x VECTORS
// sums that stay in registers, and the lane lists ZIP_LOW and ZIP_HIGH.
//
// Most callers need only gemm_pack and gemm_block. One that gathers its rows, as a convolution does, makes its own
// tiles from gemm_clear, gemm_accumulate and gemm_store, whose `vectors` must be a constant of at most VECTORS.

#define WIDTH (VECTORS * W)

// Copies `depth` x `columns` of b into panels WIDTH wide, padded with zeros to whole half panels. The panel that
// starts at column j is at `panels + j * depth`, and its rows are WIDTH apart.
static void gemm_pack(S *panels, const S *b, i64 row_step, i64 column_step, i64 depth, i64 columns) {
  for (i64 j = 0; j < columns || j % (WIDTH / 2); j += W) {
    S *out = panels + j / WIDTH * WIDTH * depth + j % WIDTH;
    const S *in = b + j * column_step;
    i64 p = 0;
    if (j + W <= columns && column_step == 1) {
      for (; p < depth; p++) *(V *)(out + p * WIDTH) = *(const V *)(in + p * row_step);
    } else if (j + W <= columns && row_step == 1) {
      for (; p + W <= depth; p += W) {  // log2(W) perfect shuffles transpose a square
        _Alignas(64) V x[W], y[W];
        UNROLLED for (int l = 0; l < W; l++) x[l] = *(const V *)(in + l * column_step + p);
#pragma GCC unroll 1
        for (int round = 1; round < W; round *= 2) {
          UNROLLED for (int l = 0; l < W / 2; l++) {
            y[2 * l] = MIX(x[l], x[l + W / 2], I, ZIP_LOW);
            y[2 * l + 1] = MIX(x[l], x[l + W / 2], I, ZIP_HIGH);
          }
          UNROLLED for (int l = 0; l < W; l++) x[l] = y[l];
        }
        UNROLLED for (int l = 0; l < W; l++) *(V *)(out + (p + l) * WIDTH) = x[l];
      }
    }
    for (const i64 lanes = LESSER(W, columns - j); p < depth; p++) {
      *(V *)(out + p * WIDTH) = (V){0};
      for (i64 l = 0; l < lanes; l++) out[p * WIDTH + l] = in[l * column_step + p * row_step];
    }
  }
}

INLINE void gemm_clear(int vectors, V sums[ROWS][VECTORS]) {
  UNROLLED for (int i = 0; i < ROWS; i++)
    UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = (V){0};
}

// sums[i] += a[starts[i] + p * depth_step] * (the vectors at b + p * b_step), for each p below `depth`.
INLINE void gemm_accumulate(int vectors, V sums[ROWS][VECTORS], const S *a, const i64 starts[ROWS], i64 depth_step,
                            const S *b, i64 b_step, i64 depth) {
#pragma GCC unroll 2
  for (; depth > 0; depth--, a += depth_step, b += b_step)
    UNROLLED for (int i = 0; i < ROWS; i++) {
      const V factor = a[starts[i]] - (V){0};
      UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = FMA(factor, ((const V *)b)[j], sums[i][j]);
    }
  // Or GCC moves sums between registers inside the loop, to suit the code that follows.
  UNROLLED for (int i = 0; i < ROWS; i++)
    UNROLLED for (int j = 0; j < vectors; j++) {
      V sum = sums[i][j];
      IN_REGISTER(sum);
      sums[i][j] = sum;
    }
}

// Stores the first `rows` x `columns` sums in c, plus the addend unless that is null. It may be c itself.
INLINE void gemm_store_sum(int vectors, V sums[ROWS][VECTORS], S *c, i64 c_step, const S *addend, i64 addend_step,
                           i64 rows, i64 columns) {
  if (rows == ROWS && columns == vectors * W) {
    if (addend)
      UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += ((const V *)(addend + i * addend_step))[j];
    UNROLLED for (int i = 0; i < ROWS; i++)
      UNROLLED for (int j = 0; j < vectors; j++) ((V *)(c + i * c_step))[j] = sums[i][j];
    return;
  }
  S edge[ROWS][WIDTH];
  UNROLLED for (int i = 0; i < ROWS; i++)
    UNROLLED for (int j = 0; j < vectors; j++) ((V *)edge[i])[j] = sums[i][j];
  for (i64 i = 0; i < rows; i++, c += c_step) {
    i64 j = 0;
    for (; j + W <= columns; j += W)
      *(V *)(c + j) = *(V *)&edge[i][j] + (addend ? *(const V *)(addend + i * addend_step + j) : (V){0});
    for (; j < columns; j++) c[j] = edge[i][j] + (addend ? addend[i * addend_step + j] : 0);
  }
}

// Stores those sums in c, or adds them to it.
INLINE void gemm_store(int vectors, V sums[ROWS][VECTORS], S *c, i64 c_step, i64 rows, i64 columns, int adds) {
  gemm_store_sum(vectors, sums, c, c_step, adds ? c : 0, c_step, rows, columns);
}

// A tile of fewer than ROWS rows computes its last row again, and does not store the repeats.
INLINE void gemm_tile(int vectors, S *c, i64 c_step, const S *addend, i64 addend_step, const S *a, i64 row_step,
                      i64 depth_step, const S *panel, i64 rows, i64 depth, i64 columns) {
  _Alignas(64) V sums[ROWS][VECTORS];
  i64 starts[ROWS];
  UNROLLED for (int i = 0; i < ROWS; i++) {
    starts[i] = LESSER(i, rows - 1) * row_step;
    UNROLLED for (int j = 0; j < vectors * W; j += 64 / sizeof(S)) __builtin_prefetch(c + i * c_step + j, 1);
  }
  gemm_clear(vectors, sums);
  gemm_accumulate(vectors, sums, a, starts, depth_step, panel, WIDTH, depth);
  gemm_store_sum(vectors, sums, c, c_step, addend, addend_step, rows, columns);
}

// c = addend + a @ b, where the addend may be null, a is `rows` x `depth` with any steps, and gemm_pack has made
// `panels` from b. It does no blocking: the panels should fit in the second-level cache.
__attribute__((noinline))
static void gemm_block_sum(S *c, i64 c_step, const S *addend, i64 addend_step, const S *a, i64 row_step,
                           i64 depth_step, const S *panels, i64 rows, i64 depth, i64 columns) {
  for (i64 i = 0; i < rows; i += ROWS)
    for (i64 j = 0; j < columns; j += WIDTH) {
#define GEMM_TILE(vectors)                                                                                   \
  gemm_tile(vectors, c + i * c_step + j, c_step, addend ? addend + i * addend_step + j : 0, addend_step,     \
            a + i * row_step, row_step, depth_step, panels + j * depth, LESSER(ROWS, rows - i), depth,       \
            LESSER(WIDTH, columns - j))
      if (columns - j > WIDTH / 2) GEMM_TILE(VECTORS);
      else GEMM_TILE(VECTORS / 2);
    }
}

// c = a @ b, or c += a @ b.
INLINE void gemm_block(S *c, i64 c_step, const S *a, i64 row_step, i64 depth_step, const S *panels, i64 rows,
                       i64 depth, i64 columns, int adds) {
  gemm_block_sum(c, c_step, adds ? c : 0, c_step, a, row_step, depth_step, panels, rows, depth, columns);
}
