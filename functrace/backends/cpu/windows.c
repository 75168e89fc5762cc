// A walk over the windows of a convolution, for tensors whose channels are neighbours in memory.
//
// Each pixel of the target has a window of taps on the source. The walk lists pixels in classes, within which the
// same taps fall inside the source. So no inner loop tests a bound, and no arithmetic is spent on padding or on the
// gaps of a transposed convolution. Steps and offsets are in elements.

#define MOST_PIXELS 512

// Tap t of position p is at (p * stride + start + t * gap) / divisor in the source, if that is a whole number.
// It is for every `period`th tap. The examples are the first dimension, and have one tap.
typedef struct {
  i64 targets, sources, taps, stride, start, gap, divisor, period, target_step, source_step;
} Dimension;

// `count` positions that are `divisor` apart and have the same taps: `taps` of them from `tap`, which is at `source`.
typedef struct {
  i64 first, count, taps, tap, source;
} Run;

// `count` consecutive taps from `number` on, whose elements lie end to end from `offset`.
typedef struct {
  i64 number, count, offset;
} Taps;

typedef struct {
  const Dimension *dimensions;
  i64 rank, pitches[4], run_counts[4], chosen[4];
  Run *runs[4];
  i64 first, last, end, block;  // of pixels, in row-major order
  // The class at hand. `sources` are the offsets of the first taps.
  i64 pixel_count, targets[MOST_PIXELS], sources[MOST_PIXELS];
  i64 tap_count;
  Taps *taps;
} Walk;

// `spare` has room for a `Taps` for each tap, and then for the runs: in each dimension, two a tap and one a phase.
static void prepare_walk(Walk *walk, const Dimension *dimensions, i64 rank, i64 taps, char *spare) {
  walk->dimensions = dimensions, walk->rank = rank, walk->taps = (Taps *)spare;
  Run *run = (Run *)(walk->taps + taps);
  for (i64 dim = rank - 1, pitch = 1; dim >= 0; pitch *= dimensions[dim--].targets) {
    const Dimension *d = dimensions + dim;
    walk->pitches[dim] = pitch, walk->runs[dim] = run;
    for (i64 phase = 0; phase < d->divisor; phase++)
      for (i64 first = phase; first < d->targets; first += run++->count * d->divisor) {
        *run = (Run){first, (d->targets - first + d->divisor - 1) / d->divisor};
        for (i64 tap = 0; tap < d->taps; tap++) {
          const i64 reach = first * d->stride + d->start + tap * d->gap, source = reach / d->divisor;
          if (reach % d->divisor || source >= d->sources) continue;
          const i64 until_edge = source < 0 ? -source : d->sources - source;
          run->count = LESSER(run->count, (until_edge + d->stride - 1) / d->stride);
          if (source >= 0 && !run->taps++) run->tap = tap, run->source = source;
        }
      }
    walk->run_counts[dim] = run - walk->runs[dim];
  }
}

// The pixels are taken up to `block` at a time, so that the classes of a block share what is in the cache.
static void start_walk(Walk *walk, i64 begin, i64 end, i64 block) {
  const i64 blocks = (end - begin + block - 1) / block;
  walk->first = walk->last = begin, walk->end = end, walk->block = (end - begin + blocks - 1) / blocks;
  for (i64 dim = 0; dim < walk->rank; dim++) walk->chosen[dim] = walk->run_counts[dim] - 1;
}

static void list_pixels(Walk *walk, i64 dim, i64 pixel, i64 target, i64 source) {
  const Dimension *d = walk->dimensions + dim;
  const Run *run = walk->runs[dim] + walk->chosen[dim];
  const i64 pitch = walk->pitches[dim], step = pitch * d->divisor;
  const i64 target_step = d->divisor * d->target_step, source_step = d->stride * d->source_step;
  pixel += run->first * pitch;
  i64 i = pixel + pitch > walk->first ? 0 : (walk->first - pixel - pitch) / step + 1;
  pixel += i * step;
  target += run->first * d->target_step + i * target_step;
  source += run->source * d->source_step + i * source_step;
  const i64 last = LESSER(walk->last, pixel + (run->count - i) * step);
  if (dim + 1 < walk->rank) {
    for (; pixel < last; pixel += step, target += target_step, source += source_step)
      list_pixels(walk, dim + 1, pixel, target, source);
    return;
  }
  i64 count = walk->pixel_count;
  for (; pixel < last; pixel += step, target += target_step, source += source_step)
    walk->targets[count] = target, walk->sources[count++] = source;
  walk->pixel_count = count;
}

static void list_taps(Walk *walk, i64 joined, i64 dim, i64 number, i64 offset) {
  const Dimension *d = walk->dimensions + dim;
  const Run *run = walk->runs[dim] + walk->chosen[dim];
  const i64 step = d->period * d->gap / d->divisor * d->source_step;
  number = number * d->taps + run->tap;
  for (i64 i = 0; i < run->taps; i++, number += d->period, offset += step) {
    Taps *last = walk->taps + walk->tap_count - 1;
    if (dim + 1 < walk->rank) list_taps(walk, joined, dim + 1, number, offset);
    else if (joined && i && d->period == 1 && step == joined) last->count++;
    else walk->taps[walk->tap_count++] = (Taps){number, 1, offset};
  }
}

// Lists the next class, if there is one. Consecutive taps are listed as one if they are `joined` elements apart.
static int next_class(Walk *walk, i64 joined) {
  for (walk->pixel_count = 0; !walk->pixel_count; list_pixels(walk, 0, 0, 0, 0)) {
    i64 dim = walk->rank - 1;
    for (; dim >= 0 && ++walk->chosen[dim] == walk->run_counts[dim]; dim--) walk->chosen[dim] = 0;
    if (dim >= 0) continue;
    if (walk->last == walk->end) return 0;
    walk->first = walk->last, walk->last = LESSER(walk->last + walk->block, walk->end);
  }
  walk->tap_count = 0;
  list_taps(walk, joined, 0, 0, 0);
  return 1;
}

// The first tap from `number` on that falls in the padding. `listed` is a position in the list, and starts at 0.
INLINE i64 next_padded_tap(const Walk *walk, i64 number, i64 *listed) {
  for (; *listed < walk->tap_count && walk->taps[*listed].number == number; ++*listed)
    number += walk->taps[*listed].count;
  return number;
}

// The weights, as both routines hold them: in panels of `width` columns, which are channels of the target. A panel has
// a row for each tap and each of a `slice` of the source's channels. A `chunk` of panels stays in the cache.
// The source of the next block starts about `lead` elements on.
// A depthwise convolution is described as one group with one input.
typedef struct {
  i64 groups, outputs, inputs, taps, group_step, output_step, input_step, tap_step;
  i64 width, panels, chunk, slice, pixels, block, fills, shares_pixels, panel_bytes, bias_step, lead, rank;
  Dimension dimensions[];
} Geometry;

// Its first channel in the target and in the source, and its offset in the weights.
typedef struct {
  i64 columns, target, source, weight;
} Panel;

// A row of the panels, and its offset in the weights or in a window.
typedef struct {
  i64 number, offset;
} Row;

// A depthwise panel is one vector wide, and the last overlaps its neighbour.
static void list_panels(Panel *panels, const Geometry *g, int depthwise, i64 first, i64 count, i64 input) {
  const i64 in_group = g->panels / g->groups;
  for (i64 i = 0, group = first / in_group, column = first % in_group * g->width; i < count; i++) {
    if (depthwise) column = LESSER(column, g->outputs - W);
    panels[i] = (Panel){LESSER(g->width, g->outputs - column), group * g->outputs + column,
                        depthwise ? column : group * g->inputs + input,
                        group * g->group_step + column * g->output_step + input * g->input_step};
    if ((column += g->width) >= g->outputs) column = 0, group++;
  }
}

// In the order of the weights' memory.
static void list_weight_rows(Row *rows, const Geometry *g, i64 slice) {
  const int taps_last = g->tap_step <= g->input_step && g->taps > 1;
  for (i64 tap = 0; tap < g->taps; tap++)
    for (i64 input = 0; input < slice; input++)
      rows[taps_last ? input * g->taps + tap : tap * slice + input] =
          (Row){tap * slice + input, tap * g->tap_step + input * g->input_step};
}

// Whether the next four rows are neighbours, which can be transposed in registers.
INLINE int starts_quad(const Row *row, const Row *end) {
  return row + 4 <= end && row[1].offset == row->offset + 1 && row[2].offset == row->offset + 2 &&
         row[3].offset == row->offset + 3;
}

// A tile has 6 or 4 rows. Either keeps the multipliers busy, and together they fit most counts.
INLINE i64 tile_height(i64 left) { return left <= 4 || left == 7 || left == 8 ? 4 : 6; }

// Calls tile(rows, vectors, ...) with constants for its first two arguments.
#define TILE_OF_WIDTH(tile, rows, columns, ...)                         \
  if ((columns) <= W) tile(rows, 1, __VA_ARGS__);                       \
  else if (VECTORS == 2 || (columns) <= 2 * W) tile(rows, 2, __VA_ARGS__); \
  else if ((columns) <= 3 * W) tile(rows, 3, __VA_ARGS__);              \
  else tile(rows, VECTORS, __VA_ARGS__)
#define TILE_OF_SIZE(tile, rows, columns, ...)                     \
  if ((rows) == 6) { TILE_OF_WIDTH(tile, 6, columns, __VA_ARGS__); } \
  else { TILE_OF_WIDTH(tile, 4, columns, __VA_ARGS__); }
