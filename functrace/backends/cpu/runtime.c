// Runs a list of native steps in one call from Python.
//
// The list is an array of integers that ends with 0. A step is a function, a count, and that many
// arguments, each a slot number and a byte offset from that slot's address. Slot 0 holds 0, so it passes
// plain numbers. native.py writes these lists. Build with -fno-strict-aliasing.

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef long long i64;
typedef struct { i64 check, whole; double real; } Failure;
typedef struct { i64 threads, unpolled; void *python_thread; Failure failure; } Context;
typedef void Step(char **arguments, Context *context);

enum { OUT_OF_MEMORY = -1, INTERRUPTED = -2, POOL_FAILED = -3, STACK_WORK = 32768, WORK_PER_POLL = 1 << 26 };

// Python's PyEval_SaveThread, PyEval_RestoreThread and PyErr_CheckSignals, filled in by native.py.
struct { void *(*release)(void); void (*acquire)(void *); int (*check_signals)(void); } ft_python;

// torch_parallel_for of torch's stable C interface, filled in by native.py, or null if torch lacks it. Going
// through torch, and not -fopenmp, shares its threads whichever compiler built this file.
int32_t (*ft_parallel_for)(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void *), void *);

// Runs Python's signal handlers now and then. One that raises leaves its exception set for the caller.
static void poll_signals(Context *context, i64 work) {
  if (context->failure.check || (context->unpolled += work) < WORK_PER_POLL) return;
  context->unpolled = 0;
  ft_python.acquire(context->python_thread);
  if (ft_python.check_signals()) context->failure.check = INTERRUPTED;
  context->python_thread = ft_python.release();
}

// The pool's threads do not survive a fork, and a child would wait for them for ever.
static _Atomic int pool_was_used, pool_is_lost;
static void after_fork_in_child(void) { pool_is_lost = pool_was_used; }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(0, 0, after_fork_in_child); }

static int can_use_pool(void) {
  if (!pool_was_used) pool_was_used = 1;
  return ft_parallel_for && !pool_is_lost;
}

static void run_steps(const i64 *code, char *const *slots, Context *context) {
  while (*code && !context->failure.check) {
    Step *step = (Step *)code[0];
    const i64 count = code[1];
    char *arguments[count];
    for (i64 i = 0; i < count; i++) arguments[i] = (char *)((i64)slots[code[2 + 2 * i]] + code[3 + 2 * i]);
    step(arguments, context);
    code += 2 + 2 * count;
  }
}

static _Thread_local Failure last_failure;

// Is called with Python's lock held. Returns whether a step failed, and `ft_last_failure` then says how.
int ft_run(const i64 *code, char *const *slots, int threads) {
  Context context = {threads, 0, ft_python.release(), {0, 0, 0}};
  run_steps(code, slots, &context);
  ft_python.acquire(context.python_thread);
  if (context.failure.check) last_failure = context.failure;
  return context.failure.check != 0;
}

Failure *ft_last_failure(void) { return &last_failure; }

typedef struct {
  void (*rows)(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure);
  void (*combine)(void *const *buffers, i64 threads, char *work, i64 pitch);
  i64 trips, max_threads, work_bytes;
  i64 first_check;  // added to the kernel's own check numbers
  void *buffers[];
} Launch;

typedef struct { const Launch *launch; i64 threads; char *work; Failure *failures; } Shares;

static void run_shares(int64_t begin, int64_t end, void *argument) {
  const Shares *shares = argument;
  const Launch *launch = shares->launch;
  const i64 trips = launch->trips, threads = shares->threads;
  for (i64 i = begin; i < end; i++)
    launch->rows(launch->buffers, trips < 0 ? i : trips * i / threads, trips < 0 ? threads : trips * (i + 1) / threads,
                 shares->work + i * launch->work_bytes, shares->failures + i);
}

// Each thread gets an equal share of the rows, and shares are combined in order, so results repeat for a given
// thread count. With negative trips a routine divides its own work: it gets a thread's number and their count.
void ft_launch(char **arguments, Context *context) {
  const Launch *launch = (const Launch *)arguments;
  i64 threads = context->threads < launch->max_threads ? context->threads : launch->max_threads;
  const i64 pitch = launch->work_bytes;
  _Alignas(64) char stack[STACK_WORK];
  char *work = threads * pitch <= STACK_WORK ? stack : aligned_alloc(64, threads * pitch);
  if (!work) {
    context->failure.check = OUT_OF_MEMORY;
    return;
  }
  Failure failures[threads];
  for (i64 thread = 0; thread < threads; thread++) failures[thread] = (Failure){0, 0, 0};
  Shares shares = {launch, threads, work, failures};
  if (threads <= 1) launch->rows(launch->buffers, 0, launch->trips < 0 ? 1 : launch->trips, work, failures);
  else if (!can_use_pool()) run_shares(0, threads, &shares);
  else if (ft_parallel_for(0, threads, 1, run_shares, &shares)) context->failure.check = POOL_FAILED;
  for (i64 thread = threads - 1; thread >= 0; thread--)
    if (failures[thread].check) {
      context->failure = failures[thread];
      context->failure.check += launch->first_check;
    }
  if (launch->combine && !context->failure.check) launch->combine(launch->buffers, threads, work, pitch);
  if (work != stack) free(work);
}

// Its buffers are a 0-dim target, a number, and whether that becomes an i64 (0), a double (1) or a float (2).
void ft_store_size(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const i64 value = (i64)buffers[1], type = (i64)buffers[2];
  if (type == 0) *(i64 *)buffers[0] = value;
  else if (type == 1) *(double *)buffers[0] = (double)value;
  else *(float *)buffers[0] = (float)value;
}

// Fills `total` bytes with copies of a pattern. What has been filled is the next source, up to a length that stays in cache.
static void repeat(char *target, const char *pattern, i64 length, i64 total) {
  i64 zeros = 0;
  while (zeros < length && !pattern[zeros]) zeros++;
  if (zeros == length) return (void)memset(target, 0, total);
  memcpy(target, pattern, length);
  for (i64 done = length; done < total; done += length) {
    if (done <= 8192) length = done;
    memcpy(target + done, target, total - done < length ? total - done : length);
  }
}

// A strided block, in bytes: how many contiguous runs it has, their length, and the dimensions around them.
typedef struct {
  const char *source;
  char *target;
  i64 runs, run, rank;
  struct { i64 size, source, target; } dimensions[];
} Block;

static inline void copy_row(char *target, i64 target_step, const char *source, i64 source_step, i64 run, i64 count) {
#define EACH_RUN for (i64 i = 0; i < count; i++, target += target_step, source += source_step)
// A call of memcpy would take longer than a short run does. The last piece may overlap the one before it.
#define IN_PIECES(bytes) EACH_RUN { \
    for (i64 at = 0; at < run - bytes; at += bytes) memcpy(target + at, source + at, bytes); \
    memcpy(target + run - bytes, source + run - bytes, bytes); \
  }
  if (target_step == run && source_step == run) memcpy(target, source, count * run);
  else if (target_step == run && !source_step && count > 16) repeat(target, source, run, count * run);
  else if (run == 4) EACH_RUN memcpy(target, source, 4);
  else if (run > 512) EACH_RUN memcpy(target, source, run);
  else if (run >= 32) IN_PIECES(32)
  else if (run >= 8) IN_PIECES(8)
  else if (run >= 2) IN_PIECES(2)
  else EACH_RUN *target = *source;
}

static void copy_runs(const Block *block, i64 begin, i64 end) {
  const i64 last = block->rank - 1, length = block->dimensions[last].size, run = block->run;
  const i64 source_step = block->dimensions[last].source, target_step = block->dimensions[last].target;
  const char *source = block->source;
  char *target = block->target;
  i64 at[block->rank], first = begin % length;
  for (i64 d = last - 1, rest = begin / length; d >= 0; rest /= block->dimensions[d--].size) {
    at[d] = rest % block->dimensions[d].size;
    source += at[d] * block->dimensions[d].source, target += at[d] * block->dimensions[d].target;
  }
  for (i64 left = end - begin; left > 0; left -= length - first, first = 0) {
    const i64 count = left < length - first ? left : length - first;
    copy_row(target + first * target_step, target_step, source + first * source_step, source_step, run, count);
    for (i64 d = last - 1; d >= 0; d--) {
      const i64 move = at[d] + 1 < block->dimensions[d].size ? 1 : -at[d];
      at[d] += move, source += move * block->dimensions[d].source, target += move * block->dimensions[d].target;
      if (move == 1) break;
    }
  }
}

// Its buffers are the number of blocks and of rounds, and then the blocks. Each round copies an equal share of every
// block, so rows that they share are still in cache for the next.
void ft_copy_blocks(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const i64 count = (i64)buffers[0], rounds = (i64)buffers[1], step = count == 1 ? end - begin : 1;
  for (i64 round = begin; round < end; round += step) {
    const Block *block = (const Block *)(buffers + 2);
    for (i64 i = 0; i < count; i++, block = (const Block *)(block->dimensions + block->rank))
      copy_runs(block, block->runs * round / rounds, block->runs * (round + step) / rounds);
  }
}

// A loop or a branch, with one or two bodies. Their slot 1 is the frame, and each later slot starts at `start` and
// moves `step` bytes a trip. A carry instead alternates between `start`, which has its first value and must have
// its last, and the frame's `spare`.
typedef struct {
  const i64 *first_body, *last_body;
  const char *predicate;
  i64 length, work_per_trip;
  char *frame;  // or null, and then each run allocates one
  i64 frame_bytes, slot_count;
  struct { char *start; i64 role, step, spare, bytes; } slots[];
} Control;

enum { ADVANCES, CARRY_IN, CARRY_OUT, IN_FRAME };

static void aim_slots(const Control *control, char **slots, i64 trip, int reads_spares) {
  for (i64 i = 0; i < control->slot_count; i++) {
    const i64 role = control->slots[i].role;
    const int is_spare = role == IN_FRAME || role == (reads_spares ? CARRY_IN : CARRY_OUT);
    slots[2 + i] = is_spare ? slots[1] + control->slots[i].spare : control->slots[i].start + trip * control->slots[i].step;
  }
}

static void move_carries(const Control *control, char *frame, int to_spares) {
  for (i64 i = 0; i < control->slot_count; i++) {
    char *start = control->slots[i].start, *spare = frame + control->slots[i].spare;
    if (control->slots[i].role == CARRY_IN)
      memcpy(to_spares ? spare : start, to_spares ? start : spare, control->slots[i].bytes);
  }
}

static void run_scan(const Control *control, char **slots, Context *context) {
  if (control->length % 2) move_carries(control, slots[1], 1);
  for (i64 trip = 0; trip < control->length && !context->failure.check; trip++) {
    aim_slots(control, slots, trip, (control->length - trip) % 2);
    run_steps(control->first_body, slots, context);
    poll_signals(context, control->work_per_trip);
  }
}

// The first body is the test, which writes to the last slot.
static void run_while(const Control *control, char **slots, Context *context) {
  for (int reads_spares = 0;; reads_spares = !reads_spares) {
    aim_slots(control, slots, 0, reads_spares);
    run_steps(control->first_body, slots, context);
    if (context->failure.check) return;
    if (!*slots[1 + control->slot_count]) {
      if (reads_spares) move_carries(control, slots[1], 0);
      return;
    }
    run_steps(control->last_body, slots, context);
    poll_signals(context, control->work_per_trip);
  }
}

static void run_cond(const Control *control, char **slots, Context *context) {
  aim_slots(control, slots, 0, 0);
  run_steps(*control->predicate ? control->first_body : control->last_body, slots, context);
}

static void in_frame(void run(const Control *, char **, Context *), char **arguments, Context *context) {
  const Control *control = (const Control *)arguments;
  char *slots[2 + control->slot_count];
  slots[0] = 0, slots[1] = control->frame ? control->frame : aligned_alloc(64, control->frame_bytes);
  if (slots[1]) run(control, slots, context);
  else context->failure.check = OUT_OF_MEMORY;
  if (!control->frame) free(slots[1]);
}

void ft_scan(char **arguments, Context *context) { in_frame(run_scan, arguments, context); }
void ft_while(char **arguments, Context *context) { in_frame(run_while, arguments, context); }
void ft_cond(char **arguments, Context *context) { in_frame(run_cond, arguments, context); }

// Runs the blocks of compiler/blocks/loop.py, each on one thread, whose work area is its slot 1. There are `blocks` for
// each position in the stack, of which the first `count` run `body`. Trips run over both.
//
// A slot moves `step` bytes a block, and `steps` along the stack. One with `bytes` is a sum over the blocks: all but
// the first write to `spare` and are added. A thread that starts within a position sums at `waiting`, to be combined.
typedef struct { char *start; i64 step, bytes, itemsize, spare, waiting, steps[]; } BlockSlot;
typedef struct { const i64 *body, *tail; i64 trips, blocks, count, slot_count, rank, stack[]; } Blocks;

static const BlockSlot *block_slot(const Blocks *loop, i64 number) {
  return (const BlockSlot *)(loop->stack + loop->rank + number * (sizeof(BlockSlot) / sizeof(i64) + loop->rank));
}

static char *slot_at(const Blocks *loop, const BlockSlot *slot, i64 trip) {
  char *address = slot->start + trip % loop->blocks * slot->step;
  for (i64 d = loop->rank - 1, rest = trip / loop->blocks; d >= 0; rest /= loop->stack[d--])
    address += rest % loop->stack[d] * slot->steps[d];
  return address;
}

#define ADD_TO(type)                                                                                 \
  do {                                                                                               \
    typedef type Vector __attribute__((vector_size(32), aligned(1)));                                \
    i64 i = 0;                                                                                       \
    for (; i + 32 <= slot->bytes; i += 32) *(Vector *)(total + i) += *(const Vector *)(term + i);    \
    for (; i < slot->bytes; i += sizeof(type)) *(type *)(total + i) += *(const type *)(term + i);    \
  } while (0)

static void add_to(char *total, const char *term, const BlockSlot *slot) {
  if (slot->itemsize == 4) ADD_TO(float);
  else ADD_TO(double);
}

void ft_blocks(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const Blocks *loop = (const Blocks *)buffers;
  Context context = {1};
  char *slots[2 + loop->slot_count], *totals[loop->slot_count];
  slots[0] = 0, slots[1] = work;
  for (i64 trip = begin; trip < end && !context.failure.check; trip++) {
    const i64 block = trip % loop->blocks, adds = block && trip > begin;
    for (i64 i = 0; i < loop->slot_count; i++) {
      const BlockSlot *slot = block_slot(loop, i);
      totals[i] = slot->bytes && trip - block < begin ? work + slot->waiting : slot_at(loop, slot, trip);
      slots[2 + i] = slot->bytes && adds ? work + slot->spare : totals[i];
    }
    run_steps(block < loop->count ? loop->body : loop->tail, slots, &context);
    for (i64 i = 0; adds && i < loop->slot_count; i++) add_to(totals[i], slots[2 + i], block_slot(loop, i));
  }
  *failure = context.failure;
}

void ft_blocks_combine(void *const *buffers, i64 threads, char *work, i64 pitch) {
  const Blocks *loop = (const Blocks *)buffers;
  for (i64 thread = 1; thread < threads; thread++) {
    const i64 begin = loop->trips * thread / threads;
    for (i64 i = 0; begin % loop->blocks && i < loop->slot_count; i++) {
      const BlockSlot *slot = block_slot(loop, i);
      add_to(slot_at(loop, slot, begin), work + thread * pitch + slot->waiting, slot);
    }
  }
}
