// A convolution, or its gradient for the input, as a product whose rows are read where they lie. With DEPTHWISE, each
// channel has weights of its own. windows.c describes the walk and the panels.

static void pack_rows(S *panel, i64 width, const S *weights, i64 step, i64 columns, const Row *row, const Row *end) {
  for (i64 column = 0; column < columns; column += W, panel += W, weights += W * step)
    for (const Row *r = row; r < end; r++) {
      S *out = panel + r->number * width;
      const S *in = weights + r->offset;
      _Alignas(64) V four[4];
      if (column + W > columns) {
        for (i64 lane = 0; lane < W; lane++) out[lane] = column + lane < columns ? in[lane * step] : 0;
      } else if (step == 1) {
        *(V *)out = *(const V *)in;
      } else if (starts_quad(r, end)) {
        READ_COLUMNS(four, in, step);
        UNROLLED for (int i = 0; i < 4; i++) *(V *)(panel + r[i].number * width) = four[i];
        r += 3;
      } else {
        UNROLLED for (int lane = 0; lane < W; lane++) out[lane] = in[lane * step];
      }
    }
}

// Where the columns lie closer than the rows, it takes a few rows of all the panels at a time.
static void pack(S *packed, const Geometry *g, const S *weights, const Panel *panels, i64 count, const Row *rows,
                 i64 depth) {
  const i64 band = g->output_step < g->input_step ? 8 * g->taps : depth;
  for (i64 first = 0; first < depth; first += band)
    for (i64 i = 0; i < count; i++)
      pack_rows(packed + i * depth * g->width, g->width, weights + panels[i].weight, g->output_step, panels[i].columns,
                rows + first, rows + LESSER(first + band, depth));
}

static void pack_bias(S *packed, const Geometry *g, const S *bias, const Panel *panels, i64 count) {
  __builtin_memset(packed, 0, count * g->width * sizeof(S));
  for (i64 i = 0; bias && i < count; i++)
    for (i64 j = 0; j < panels[i].columns; j++) packed[i * g->width + j] = bias[(panels[i].target + j) * g->bias_step];
}

// Adds what the taps in the padding give each pixel of the class.
static void add_padding(S *sums, const Geometry *g, const Walk *walk, const S *packed, i64 count, i64 slice, S fill) {
  for (i64 listed = 0, tap = 0; (tap = next_padded_tap(walk, tap, &listed)) < g->taps; tap++)
    for (i64 row = tap * slice; row < (tap + 1) * slice; row++)
      for (i64 i = 0; i < count; i++)
        for (i64 column = 0; column < g->width; column += W)
          *(V *)(sums + i * g->width + column) += fill * *(const V *)(packed + (i * g->taps * slice + row) * g->width + column);
}

#if DEPTHWISE

// The pixels past `count` repeat the last one.
static void sweep(const Geometry *g, const Walk *walk, const S *source, S *target, const S *packed, const S *initial,
                  const Panel *panels, i64 panel_count, i64 slice, int adds) {
  const Taps *const first = walk->taps, *const end = first + walk->tap_count;
  for (i64 pixel = 0; pixel < walk->pixel_count; pixel += 6) {
    i64 starts[6];
    S *outs[6];
    UNROLLED for (int i = 0; i < 6; i++) {
      const i64 at = LESSER(pixel + i, walk->pixel_count - 1);
      starts[i] = walk->sources[at], outs[i] = target + walk->targets[at];
    }
    for (i64 q = 0; q < panel_count; q++) {
      const i64 channel = panels[q].target;
      const V *weights = (const V *)packed + q * g->taps;
      _Alignas(64) V sums[6];
      UNROLLED for (int i = 0; i < 6; i++) sums[i] = ((const V *)initial)[q];
      for (const Taps *tap = first; tap < end; tap++) {
        const S *in = source + channel + tap->offset;
        __asm__("" : "+r"(in));  // or the compiler adds the offset to each row apart
        UNROLLED for (int i = 0; i < 6; i++) sums[i] = FMA(*(const V *)(in + starts[i]), weights[tap->number], sums[i]);
      }
      UNROLLED for (int i = 0; i < 6; i++) *(V *)(outs[i] + channel) = sums[i];
    }
  }
}

#else

static void store_edge(S *target, const i64 *targets, const S *sums, i64 rows, i64 columns, int adds) {
  for (i64 i = 0; i < rows; i++, sums += WIDTH) {
    S *out = target + targets[i];
    i64 j = 0;
    for (; j + W <= columns; j += W) *(V *)(out + j) = *(const V *)(sums + j) + (adds ? *(V *)(out + j) : (V){0});
    for (; j < columns; j++) out[j] = sums[j] + (adds ? out[j] : 0);
  }
}

// The rows past `count` repeat the last one, and are not stored.
INLINE void tile(int rows, int vectors, const Walk *walk, i64 pixel, i64 count, const S *source, S *target,
                 const S *panel, i64 width, const S *initial, i64 columns, i64 slice, int adds) {
  _Alignas(64) V sums[6][VECTORS];
  i64 starts[6];
  UNROLLED for (int i = 0; i < rows; i++) {
    starts[i] = walk->sources[pixel + LESSER(i, count - 1)];
    UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = ((const V *)initial)[j];
  }
  for (const Taps *taps = walk->taps, *last = taps + walk->tap_count; taps < last; taps++) {
    const S *a = source + taps->offset, *end = a + taps->count * slice, *b = panel + taps->number * slice * width;
    do {
      __asm__("" : "+r"(a));  // or the compiler advances each row apart
      UNROLLED for (int i = 0; i < rows; i++) {
        const V factor = a[starts[i]] - (V){0};
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = FMA(factor, ((const V *)b)[j], sums[i][j]);
      }
      b += width;
    } while (++a < end);
  }
  if (count == rows && columns == vectors * W) {
    UNROLLED for (int i = 0; i < rows; i++) {
      V *out = (V *)(target + walk->targets[pixel + i]);
      if (adds) UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += out[j];
      UNROLLED for (int j = 0; j < vectors; j++) out[j] = sums[i][j];
    }
    return;
  }
  _Alignas(64) S edge[6][WIDTH];
  UNROLLED for (int i = 0; i < rows; i++)
    UNROLLED for (int j = 0; j < vectors; j++) ((V *)edge[i])[j] = sums[i][j];
  store_edge(target, walk->targets + pixel, edge[0], count, columns, adds);
}

static void sweep(const Geometry *g, const Walk *walk, const S *source, S *target, const S *packed, const S *initial,
                  const Panel *panels, i64 panel_count, i64 slice, int adds) {
  const i64 width = g->width, panel_size = g->taps * slice * width;
  for (i64 pixel = 0, rows; pixel < walk->pixel_count; pixel += rows) {
    rows = tile_height(walk->pixel_count - pixel);
    const i64 count = LESSER(rows, walk->pixel_count - pixel);
    for (i64 q = 0; q < panel_count; q++) {
      TILE_OF_SIZE(tile, rows, panels[q].columns, walk, pixel, count, source + panels[q].source,
                   target + panels[q].target, packed + q * panel_size, width, initial + q * width, panels[q].columns,
                   slice, adds)
    }
  }
}

#endif

// The buffers are the source, the weights, the padding's number, the target, and a bias or null.
// Trips run over the chunks of panels, within each over the pixels, and then over the panels.
void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const S *source = buffers[0], *weights = buffers[1], *fill = buffers[2];
  const Geometry *g = (const Geometry *)(buffers + 5);
  S *packed = (S *)work, *bias = (S *)(work + g->panel_bytes), *initial = bias + g->chunk * g->width;
  Panel *panels = (Panel *)(initial + g->chunk * g->width);
  Row *rows = (Row *)(panels + g->chunk);
  Walk walk;
  prepare_walk(&walk, g->dimensions, g->rank, g->taps, (char *)(rows + g->taps * g->slice));
  for (i64 panel = begin / g->pixels / g->chunk * g->chunk, listed = 0; panel * g->pixels < end; panel += g->chunk) {
    const i64 count = LESSER(g->chunk, g->panels - panel), skipped = panel * g->pixels;
    const i64 first = begin > skipped ? (begin - skipped) / count : 0, last = LESSER((end - skipped) / count, g->pixels);
    for (i64 input = 0; first < last && input < g->inputs; input += g->slice) {
      const i64 slice = LESSER(g->slice, g->inputs - input);
      if (slice != listed) list_weight_rows(rows, g, listed = slice);
      list_panels(panels, g, DEPTHWISE, panel, count, input);
      pack(packed, g, weights, panels, count, rows, g->taps * slice);
      pack_bias(bias, g, input ? 0 : buffers[4], panels, count);
      start_walk(&walk, first, last, g->block);
      while (next_class(&walk, DEPTHWISE ? 0 : slice)) {
        if (g->fills) {
          __builtin_memcpy(initial, bias, count * g->width * sizeof(S));
          add_padding(initial, g, &walk, packed, count, slice, *fill);
        }
        sweep(g, &walk, source, buffers[3], packed, g->fills ? initial : bias, panels, count, slice, input > 0);
      }
    }
  }
}
