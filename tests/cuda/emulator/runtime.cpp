// Runs a CUDA grid on one CPU thread. Each thread of a block is a fiber, which yields at barriers and shuffles.
//
// A warp runs as far as the next barrier before another starts, so that some order of the warps exposes a
// missing barrier. Kernels are compiled with the sanitizers' instrumentation, whose hooks are defined here.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <random>
#include <ucontext.h>

namespace {

constexpr int WARP = 32, MAX_THREADS = 1024;
constexpr size_t STACK = 1 << 16;
enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };
enum Order { FORWARD, REVERSED, SHUFFLED };
struct Range { uintptr_t start, end, writable; };
struct Fiber { ucontext_t context; State state; unsigned long long bits; int distance; };

Fiber fibers[MAX_THREADS];
alignas(64) char stacks[MAX_THREADS][STACK];
ucontext_t scheduler;
void (*kernel)(const void *);
const void *arguments;
const Range *ranges;
const char *message;
unsigned threads;

}  // namespace

extern "C" {

struct { unsigned x; } threadIdx, blockIdx;
unsigned long long bytes_read;

void fault(const char *text) {
  message = text;
  setcontext(&scheduler);
}

static void yield(State state) {
  fibers[threadIdx.x].state = state;
  swapcontext(&fibers[threadIdx.x].context, &scheduler);
}

void __syncthreads() { yield(AT_BARRIER); }

unsigned long long exchange(unsigned long long bits, int distance) {
  Fiber &fiber = fibers[threadIdx.x];
  fiber.bits = bits;
  fiber.distance = distance;
  yield(AT_SHUFFLE);
  return fiber.bits;
}

static void run_thread() {
  kernel(arguments);
  fibers[threadIdx.x].state = DONE;
}

// Returns the state that the whole warp has reached.
static State run_warp(int warp, bool backwards) {
  Fiber *lanes = fibers + warp * WARP;
  for (;;) {
    for (int i = 0; i < WARP && !message; i++) {
      threadIdx.x = warp * WARP + (backwards ? WARP - 1 - i : i);
      swapcontext(&scheduler, &fibers[threadIdx.x].context);
    }
    for (int i = 0; i < WARP && !message; i++)
      if (lanes[i].state != lanes[0].state) message = "threads of a warp that do not reach the same shuffle or barrier";
    if (message) return DONE;
    if (lanes[0].state != AT_SHUFFLE) return lanes[0].state;
    unsigned long long offered[WARP];
    for (int i = 0; i < WARP; i++) offered[i] = lanes[i].bits;
    for (int i = 0; i < WARP; i++) lanes[i].bits = offered[i ^ lanes[i].distance];
  }
}

static void prepare(unsigned thread, void (*function)()) {
  ucontext_t &context = fibers[thread].context;
  if (!context.uc_link) getcontext(&context);
  context.uc_stack = {.ss_sp = stacks[thread], .ss_flags = 0, .ss_size = STACK};
  context.uc_link = &scheduler;
  makecontext(&context, function, 0);
}

// Threads that never wait for each other need only one fiber.
static void run_threads_in_turn() {
  for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) kernel(arguments);
}

static void run_block(Order order, std::mt19937 &random) {
  int count = threads / WARP, warps[MAX_THREADS / WARP];
  std::iota(warps, warps + count, 0);
  if (order == REVERSED) std::reverse(warps, warps + count);
  for (unsigned thread = 0; thread < threads; thread++) prepare(thread, run_thread);
  for (int done = 0; !done && !message;) {
    if (order == SHUFFLED) std::shuffle(warps, warps + count, random);
    for (int i = 0; i < count && !message; i++) done += run_warp(warps[i], order == REVERSED) == DONE;
    if (done % count && !message) message = "warps of a block that do not reach the same barrier";
  }
}

// Runs the blocks from `first` on. `allowed` ends with an empty range. Returns what went wrong, if anything.
const char *launch(void (*entry)(const void *), const void *given, const Range *allowed, long long first,
                   long long blocks, int block_size, int order, int cooperates) {
  kernel = entry, arguments = given, ranges = allowed, threads = block_size, message = nullptr;
  std::mt19937 random(blocks);
  for (long long i = first; i < blocks && !message; i++) {
    blockIdx.x = order == FORWARD ? i : blocks - 1 - i + first;
    if (cooperates) {
      run_block(Order(order), random);
    } else {
      prepare(0, run_threads_in_turn);
      swapcontext(&scheduler, &fibers[0].context);
    }
  }
  return message;
}

// The kernel's own library, with its constants and shared arrays. -fsanitize=bounds checks their indices.
uintptr_t statics_start, statics_end;

static void check(uintptr_t address, size_t size, bool writes) {
  if (address - uintptr_t(stacks) < sizeof stacks || (statics_start <= address && address < statics_end)) return;
  if (address == uintptr_t(&threadIdx) || address == uintptr_t(&blockIdx)) return;
  if (address % size) fault("a misaligned access");
  bytes_read += writes ? 0 : size;
  for (const Range *range = ranges; range->end; range++)
    if (range->start <= address && address + size <= range->end && (range->writable || !writes)) return;
  fault(writes ? "a write out of bounds" : "a read out of bounds");
}

#define HOOKS(size) \
  void __asan_load##size##_noabort(uintptr_t address) { check(address, size, false); } \
  void __asan_store##size##_noabort(uintptr_t address) { check(address, size, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __asan_loadN_noabort(uintptr_t address, size_t size) { check(address, size, false); }
void __asan_storeN_noabort(uintptr_t address, size_t size) { check(address, size, true); }
void __asan_handle_no_return() {}
void __ubsan_handle_out_of_bounds() { fault("an array index out of bounds"); }
void __ubsan_handle_add_overflow() { fault("a signed overflow"); }
void __ubsan_handle_sub_overflow() { fault("a signed overflow"); }
void __ubsan_handle_mul_overflow() { fault("a signed overflow"); }
void __ubsan_handle_negate_overflow() { fault("a signed overflow"); }
void __ubsan_handle_divrem_overflow() { fault("a signed overflow"); }

float cvt_f32_f16(uint16_t bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                              : std::ldexp(float(exponent ? fraction + 1024 : fraction), std::max(exponent, 1) - 25);
  return bits >> 15 ? -size : size;
}

uint16_t cvt_rn_f16_f32(float x) {
  if (std::isnan(x)) return 0x7fff;
  float size = std::min(std::fabs(x), 65536.0f);
  int exponent = std::ilogb(std::max(size, 0x1p-14f));
  return std::signbit(x) << 15 | (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(size, 10 - exponent))));
}

uint16_t cvt_rn_bf16_f32(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, 4);
  return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float max_NaN_f32(float a, float b) { return a != a || b != b ? NAN : a > b || (a == b && std::signbit(b)) ? a : b; }
float min_NaN_f32(float a, float b) { return -max_NaN_f32(-a, -b); }
}
