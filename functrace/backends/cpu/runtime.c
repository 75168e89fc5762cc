// Runs a list of native steps in one call from Python.
//
// The list is an array of integers that ends with 0. A step is a function, its own length in integers, and its
// arguments. A call copies the list and links it: it adds the addresses in its slots to the arguments that point
// into them. So a step finds its arguments ready, however often a loop runs it. native.py writes these lists.
// Build with -fno-strict-aliasing.

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef long long i64;
typedef struct { i64 check, whole; double real; } Failure;
typedef struct { i64 threads, unpolled; char *work; void *python_thread, *dispatcher; Failure failure; } Context;
typedef struct Step { void (*run)(const struct Step *, Context *); i64 length; } Step;
// The list is followed by a position in it and a slot for each link.
typedef struct { i64 length, link_count, list[]; } Code;

enum { OUT_OF_MEMORY = -1, RAISED = -2, POOL_FAILED = -3 };
enum { STACK_WORK = 32768, STACK_LIST = 2048, WORK_PER_POLL = 1 << 26, MAPPED_TAPE = 1 << 20 };

// Functions of Python's C interface, which native.py names and fills in.
struct {
  void *(*release)(void);
  void (*acquire)(void *);
  int (*check_signals)(void);
  void *(*new_bytes)(const void *, i64);
  void *(*call)(void *, const char *format, ...);
  void (*drop)(void *);
} ft_python;

// torch_parallel_for of torch's stable C interface, filled in by native.py, or null if torch lacks it. Going
// through torch, and not -fopenmp, shares its threads whichever compiler built this file.
int32_t (*ft_parallel_for)(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void *), void *);

// Runs Python's signal handlers now and then. One that raises leaves its exception set for the caller.
static inline int is_interrupted(Context *context, i64 work) {
  if ((context->unpolled += work) < WORK_PER_POLL) return 0;
  context->unpolled = 0;
  ft_python.acquire(context->python_thread);
  if (ft_python.check_signals()) context->failure.check = RAISED;
  context->python_thread = ft_python.release();
  return context->failure.check != 0;
}

// The pool's threads do not survive a fork, and a child would wait for them for ever.
static _Atomic int pool_was_used, pool_is_lost;
static void after_fork_in_child(void) { pool_is_lost = pool_was_used; }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(0, 0, after_fork_in_child); }

static int can_use_pool(void) {
  if (!pool_was_used) pool_was_used = 1;
  return ft_parallel_for && !pool_is_lost;
}

typedef struct {
  Step step;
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
void ft_launch(const Step *step, Context *context) {
  i64 copy[step->length];  // a routine that divides its own work may count in its settings
  const Launch *launch = memcpy(copy, step, sizeof copy);
  i64 threads = context->threads < launch->max_threads ? context->threads : launch->max_threads;
  const i64 pitch = launch->work_bytes;
  char *work = threads * pitch <= STACK_WORK ? context->work : aligned_alloc(64, threads * pitch);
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
  if (work != context->work) free(work);
}

static inline int is_small(const Launch *launch) {
  return launch->max_threads <= 1 && launch->trips >= 0 && launch->work_bytes <= STACK_WORK;
}

// Returns whether all steps succeeded. A small launch is only a call, since loops make millions of them.
static inline __attribute__((always_inline)) int run_steps(const Step *step, Context *context) {
  for (; step->run; step = (const Step *)((const i64 *)step + step->length)) {
    const Launch *launch = (const Launch *)step;
    if (step->run == ft_launch && is_small(launch)) {
      launch->rows(launch->buffers, 0, launch->trips, context->work, &context->failure);
      if (context->failure.check) return context->failure.check += launch->first_check, 0;
      if (launch->combine) launch->combine(launch->buffers, 1, context->work, launch->work_bytes);
    } else if (step->run(step, context), context->failure.check) return 0;
  }
  return 1;
}

static void run_code(const Code *code, char *const *slots, Context *context) {
  _Alignas(64) char work[STACK_WORK];
  i64 stack[STACK_LIST], *list = code->length <= STACK_LIST ? stack : malloc(code->length * sizeof(i64));
  if (!list) {
    context->failure.check = OUT_OF_MEMORY;
    return;
  }
  memcpy(list, code->list, code->length * sizeof(i64));
  const i64 *link = code->list + code->length;
  for (i64 i = 0; i < code->link_count; i++, link += 2) list[link[0]] += (i64)slots[link[1]];
  context->work = work;
  run_steps((const Step *)list, context);
  if (list != stack) free(list);
}

static _Thread_local Failure last_failure;

// Is called with Python's lock held. Returns whether a step failed, and `ft_last_failure` then says how.
// Nothing links to slot 0, which holds the Python function for `ft_call_back`.
int ft_run(const Code *code, char *const *slots, int threads) {
  Context context = {.threads = threads, .python_thread = ft_python.release(), .dispatcher = slots[0]};
  run_code(code, slots, &context);
  ft_python.acquire(context.python_thread);
  if (context.failure.check) last_failure = context.failure;
  return context.failure.check != 0;
}

Failure *ft_last_failure(void) { return &last_failure; }

typedef struct { Step step; i64 number; char *addresses[]; } Callback;

// Calls the dispatcher of callbacks.py. If that raises, its exception stays set for the caller.
void ft_call_back(const Step *step, Context *context) {
  const Callback *callback = (const Callback *)step;
  ft_python.acquire(context->python_thread);
  void *addresses = ft_python.new_bytes(callback->addresses, step->length * sizeof(i64) - sizeof(Callback));
  void *result = ft_python.call(context->dispatcher, "LN", callback->number, addresses);
  if (result) ft_python.drop(result);
  else context->failure.check = RAISED;
  context->python_thread = ft_python.release();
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
  i64 at[block->rank], first = begin ? begin % length : 0;  // a division takes longer than a small copy
  for (i64 d = 0; d < last; d++) at[d] = 0;
  for (i64 d = last - 1, rest = begin ? begin / length : 0; d >= 0 && rest; rest /= block->dimensions[d--].size) {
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
      if (rounds == 1) copy_runs(block, 0, block->runs);
      else copy_runs(block, block->runs * round / rounds, block->runs * (round + step) / rounds);
  }
}

// A loop or a branch. Its bodies and then its moves follow its arguments, at positions that count from its start.
typedef struct {
  Step step;
  i64 first_body, last_body, moves;
  union { const char *predicate; const i64 *trips; i64 length, frame_bytes; };
  union { i64 work_per_trip, row_bytes; };
  i64 carry_count;
  struct { char *result, *spare; i64 bytes; } carries[];
} Control;

// An argument in a body that differs from trip to trip. A row advances, and a carry alternates between two buffers.
typedef struct { i64 position, starts[2], step; } Move;

static inline const Step *step_at(const Control *control, i64 position) { return (const Step *)((i64 *)control + position); }

static inline void move_to(const Control *control, i64 trip) {
  i64 *list = (i64 *)control;
  const Move *move = (const Move *)(list + control->moves), *end = (const Move *)(list + control->step.length);
  for (; move < end; move++) list[move->position] = move->starts[trip & 1] + trip * move->step;
}

// The first trip reads each carry from its result, and writes to its spare.
static void finish_carries(const Control *loop, i64 trips) {
  for (i64 i = 0; trips & 1 && i < loop->carry_count; i++)
    memcpy(loop->carries[i].result, loop->carries[i].spare, loop->carries[i].bytes);
}

static inline void run_trips(const Control *loop, i64 length, Context *context) {
  for (i64 trip = 0; trip < length; trip++) {
    move_to(loop, trip);
    if (!run_steps(step_at(loop, loop->first_body), context) || is_interrupted(context, loop->work_per_trip)) return;
  }
  finish_carries(loop, length);
}

void ft_scan(const Step *step, Context *context) {
  const Control *loop = (const Control *)step;
  run_trips(loop, loop->length, context);
}

// A scan whose length an earlier step has computed.
void ft_counted_scan(const Step *step, Context *context) {
  const Control *loop = (const Control *)step;
  run_trips(loop, *loop->trips, context);
}

// The first body is the test, which writes the predicate.
void ft_while(const Step *step, Context *context) {
  const Control *loop = (const Control *)step;
  for (i64 trip = 0;; trip++) {
    move_to(loop, trip);
    if (!run_steps(step_at(loop, loop->first_body), context)) return;
    if (!*loop->predicate) return finish_carries(loop, trip);
    if (!run_steps(step_at(loop, loop->last_body), context) || is_interrupted(context, loop->work_per_trip)) return;
  }
}

void ft_cond(const Step *step, Context *context) {
  const Control *branch = (const Control *)step;
  run_steps(step_at(branch, *branch->predicate ? branch->first_body : branch->last_body), context);
}

// Runs its body with memory that lasts only that long. Arguments that point into it move a byte a trip.
void ft_with_frame(const Step *step, Context *context) {
  const Control *scope = (const Control *)step;
  char *frame = aligned_alloc(64, scope->frame_bytes);
  if (!frame) {
    context->failure.check = OUT_OF_MEMORY;
    return;
  }
  move_to(scope, (i64)frame);
  run_steps(step_at(scope, scope->first_body), context);
  free(frame);
}

// The same, with a row for each trip of the loops in its body. A move's step is in bytes for each of those trips.
void ft_with_tape(const Step *step, Context *context) {
  const Control *scope = (const Control *)step;
  const i64 trips = *scope->trips, bytes = (trips * scope->row_bytes / 64 + 1) * 64;
  // In the heap, a snapshot would settle in the hole that each tape leaves, and the next tape would go beyond it.
  char *tape = bytes < MAPPED_TAPE ? aligned_alloc(64, bytes)
                                   : mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (!tape || tape == MAP_FAILED) {
    context->failure.check = OUT_OF_MEMORY;
    return;
  }
#ifdef MADV_HUGEPAGE
  if (bytes >= MAPPED_TAPE) madvise(tape, bytes, MADV_HUGEPAGE);
#endif
  i64 *list = (i64 *)scope;
  const Move *move = (const Move *)(list + scope->moves), *end = (const Move *)(list + step->length);
  for (; move < end; move++) list[move->position] = (i64)tape + move->starts[0] + trips * move->step;
  run_steps(step_at(scope, scope->first_body), context);
  if (bytes < MAPPED_TAPE) free(tape);
  else munmap(tape, bytes);
}

// Runs the blocks of compiler/blocks/loop.py, each on one thread, whose work area is its slot 1. There are `blocks` for
// each position in the stack, of which the first `count` run `body`. Trips run over both.
//
// A slot moves `step` bytes a block, and `steps` along the stack. One with `bytes` is a sum over the blocks: all but
// the first write to `spare` and are added. A thread that starts within a position sums at `waiting`, to be combined.
typedef struct { char *start; i64 step, bytes, itemsize, spare, waiting, steps[]; } BlockSlot;
typedef struct { const Code *body, *tail; i64 trips, blocks, count, slot_count, rank, stack[]; } Blocks;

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
    run_code(block < loop->count ? loop->body : loop->tail, slots, &context);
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
