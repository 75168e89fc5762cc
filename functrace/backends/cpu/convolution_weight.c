// A convolution's gradient for its weights. It is summed in the panels that windows.c describes, and then unpacked.
// The walk's source is the input, and its target is the cotangent, which is only read.

static void unpack(S *weights, const Geometry *g, const S *sums, const Panel *panels, i64 count, Row *rows, i64 slice) {
  const i64 step = g->output_step, width = g->width;
  const Row *end = rows + g->taps * slice;
  list_weight_rows(rows, g, slice);
  for (i64 q = 0; q < count; q++, sums += g->taps * slice * width)
    for (i64 column = 0; column < panels[q].columns; column += W) {
      const i64 lanes = LESSER(W, panels[q].columns - column);
      for (const Row *r = rows; r < end; r++) {
        S *out = weights + panels[q].weight + column * step + r->offset;
        _Alignas(64) V four[4];
        if (lanes == W && starts_quad(r, end)) {
          UNROLLED for (int i = 0; i < 4; i++) four[i] = *(const V *)(sums + r[i].number * width + column);
          WRITE_COLUMNS(four, out, step);
          r += 3;
        } else {
          for (i64 lane = 0; lane < lanes; lane++) out[lane * step] = sums[r->number * width + column + lane];
        }
      }
    }
}

#if DEPTHWISE

#define TAPS_AT_ONCE 9
#define PIXELS_AT_ONCE 32

// The taps past the last repeat it, and are not stored.
static void add_class(S *sums, const Geometry *g, const Walk *walk, const S *source, const S *target,
                      const Panel *panels, i64 count, i64 slice, S *gathered, Row *rows) {
  for (i64 first = 0; first < walk->pixel_count; first += PIXELS_AT_ONCE) {
    const i64 *begin = walk->sources + first, *end = walk->sources + LESSER(first + PIXELS_AT_ONCE, walk->pixel_count);
    for (i64 tap = 0; tap < walk->tap_count; tap += TAPS_AT_ONCE) {
      const i64 left = walk->tap_count - tap;
      i64 offsets[TAPS_AT_ONCE];
      UNROLLED for (int i = 0; i < TAPS_AT_ONCE; i++) offsets[i] = walk->taps[tap + LESSER(i, left - 1)].offset;
      const i64 lead = g->lead + offsets[TAPS_AT_ONCE - 1];
      for (i64 q = 0; q < count; q++) {
        const S *x = source + panels[q].target, *y = target + panels[q].target;
        _Alignas(64) V totals[TAPS_AT_ONCE] = {0};
        for (const i64 *pixel = begin; pixel < end; pixel++) {
          const V factor = *(const V *)(y + pixel[walk->targets - walk->sources]);
          const S *in = x + *pixel;
          __asm__("" : "+r"(in));  // or the compiler adds the pixel to each tap apart
          __builtin_prefetch(in + lead, 0, 2);
          UNROLLED for (int i = 0; i < TAPS_AT_ONCE; i++) totals[i] = FMA(*(const V *)(in + offsets[i]), factor, totals[i]);
        }
        UNROLLED for (int i = 0; i < TAPS_AT_ONCE; i++)
          if (i < left) ((V *)sums)[q * g->taps + walk->taps[tap + i].number] += totals[i];
      }
    }
  }
}

#else

// The rows past `count` repeat the last one, and are not stored.
INLINE void tile(int height, int vectors, S *sums, i64 width, const Row *rows, i64 count, const S *source,
                 const Walk *walk, const S *gathered, i64 lead) {
  _Alignas(64) V totals[6][VECTORS];
  i64 offsets[6];
  UNROLLED for (int i = 0; i < height; i++) {
    offsets[i] = rows[LESSER(i, count - 1)].offset;
    UNROLLED for (int j = 0; j < vectors; j++) totals[i][j] = (V){0};
  }
  lead += offsets[0];
  const i64 *pixel = walk->sources, *end = pixel + walk->pixel_count;
  do {
    const S *a = source + *pixel;
    __asm__("" : "+r"(a));  // or the compiler adds the pixel to each row apart
    __builtin_prefetch(a + lead, 0, 2);
    UNROLLED for (int i = 0; i < height; i++) {
      const V factor = a[offsets[i]] - (V){0};
      UNROLLED for (int j = 0; j < vectors; j++) totals[i][j] = FMA(factor, ((const V *)gathered)[j], totals[i][j]);
    }
    gathered += width;
  } while (++pixel < end);
  UNROLLED for (int i = 0; i < height; i++)
    if (i < count) {
      V *out = (V *)(sums + rows[i].number * width);
      UNROLLED for (int j = 0; j < vectors; j++) out[j] += totals[i][j];
    }
}

static void gather(S *gathered, i64 width, const Walk *walk, const S *target, i64 columns) {
  for (i64 pixel = 0; pixel < walk->pixel_count; pixel++, gathered += width) {
    const S *in = target + walk->targets[pixel];
    i64 j = 0;
    for (; j + W <= columns; j += W) *(V *)(gathered + j) = *(const V *)(in + j);
    if (j < columns) *(V *)(gathered + j) = (V){0};
    for (; j < columns; j++) gathered[j] = in[j];
  }
}

static void add_class(S *sums, const Geometry *g, const Walk *walk, const S *source, const S *target,
                      const Panel *panels, i64 count, i64 slice, S *gathered, Row *rows) {
  const i64 width = g->width;
  Row *end = rows;
  for (const Taps *tap = walk->taps; tap < walk->taps + walk->tap_count; tap++)
    for (i64 input = 0; input < slice; input++) *end++ = (Row){tap->number * slice + input, tap->offset + input};
  for (i64 q = 0; q < count; q++, sums += g->taps * slice * width) {
    gather(gathered, width, walk, target + panels[q].target, panels[q].columns);
    for (i64 row = 0, height; row < end - rows; row += height) {
      height = tile_height(end - rows - row);
      TILE_OF_SIZE(tile, height, panels[q].columns, sums, width, rows + row, end - rows - row,
                   source + panels[q].source, walk, gathered, g->lead)
    }
  }
}

#endif

static void add_padding(S *sums, const Geometry *g, const Walk *walk, const S *target, const Panel *panels, i64 count,
                        i64 slice, S fill) {
  for (i64 q = 0; q < count; q++, sums += g->taps * slice * g->width)
    for (i64 column = 0; column < panels[q].columns; column += W) {
      const S *in = target + panels[q].target + column;
      const i64 lanes = LESSER(W, panels[q].columns - column);
      V total = {0};
      for (i64 pixel = 0; pixel < walk->pixel_count; pixel++) {
        V term = {0};
        if (lanes == W) term = *(const V *)(in + walk->targets[pixel]);
        else __builtin_memcpy(&term, in + walk->targets[pixel], lanes * sizeof(S));
        total += fill * term;
      }
      for (i64 listed = 0, tap = 0; (tap = next_padded_tap(walk, tap, &listed)) < g->taps; tap++)
        for (i64 row = tap * slice; row < (tap + 1) * slice; row++) *(V *)(sums + row * g->width + column) += total;
    }
}

// With `shares_pixels` the trips are pixels, and each thread sums all of the panels. Otherwise they run over the slices,
// and within each over the panels.
void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const S *source = buffers[0], *target = buffers[1], *fill = buffers[2];
  const Geometry *g = (const Geometry *)(buffers + 5);
  S *sums = (S *)work, *gathered = (S *)(work + g->panel_bytes);
  Panel *panels = (Panel *)(gathered + g->block * g->width);
  Row *rows = (Row *)(panels + g->chunk);
  Walk walk;
  prepare_walk(&walk, g->dimensions, g->rank, g->taps, (char *)(rows + g->taps * g->slice));
  const i64 last = g->shares_pixels ? g->panels : end;
  for (i64 trip = g->shares_pixels ? 0 : begin, count; trip < last; trip += count) {
    const i64 first = trip % g->panels, input = trip / g->panels * g->slice;
    const i64 slice = LESSER(g->slice, g->inputs - input);
    count = LESSER(LESSER(g->chunk, g->panels - first), last - trip);
    list_panels(panels, g, DEPTHWISE, first, count, input);
    __builtin_memset(sums, 0, count * g->taps * slice * g->width * sizeof(S));
    start_walk(&walk, g->shares_pixels ? begin : 0, g->shares_pixels ? end : g->pixels, g->block);
    while (next_class(&walk, 0)) {
      add_class(sums, g, &walk, source, target, panels, count, slice, gathered, rows);
      if (g->fills && walk.tap_count < g->taps) add_padding(sums, g, &walk, target, panels, count, slice, *fill);
    }
    if (!g->shares_pixels) unpack(buffers[3], g, sums, panels, count, rows, slice);
  }
}

#define JOINED(a, b) a##b
#define COMBINE(name) JOINED(name, _combine)

void COMBINE(NAME)(void *const *buffers, i64 threads, char *work, i64 pitch) {
  const Geometry *g = (const Geometry *)(buffers + 5);
  Panel *panels = (Panel *)((S *)(work + g->panel_bytes) + g->block * g->width);
  for (i64 thread = 1; thread < threads; thread++)
    for (i64 i = 0; i < g->panels * g->taps * g->inputs * g->width / W; i++)
      ((V *)work)[i] += ((const V *)(work + thread * pitch))[i];
  unpack(buffers[3], g, (S *)work, panels, g->panels, (Row *)(panels + g->chunk), g->inputs);
}
