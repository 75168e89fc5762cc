// Draws from a torch.Generator, with torch's numbers, and leaves it as torch would.
//
// KIND says what a dense result is filled with, in the order of its memory. With REPEATS, the numbers come from
// a copy of a state that `get_state` gave, and no generator moves.

#include <pthread.h>

#define CHUNK 512
// Where the processor can, torch's compiler rounds this once.
#if defined(__FMA__) || defined(__aarch64__)
#define MULTIPLY_ADD(a, b, c) _Generic(a, float: __builtin_fmaf, default: __builtin_fma)(a, b, c)
#else
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#endif

typedef struct {
#if REPEATS
  const SavedTwister *state;
#endif
#if KIND == BERNOULLI_EACH
  const S *chances;
#endif
  char *result;
  i64 count, is_contiguous;
  union { i64 whole; double real; } first, second;  // as draws.py gives them
  pthread_mutex_t *lock;
  Twister *twister;
} Arguments;

#if KIND == BERNOULLI
#define WORDS_EACH 2
INLINE void store_eight(const unsigned *words, char *into, i64 bound, i64 one) {
  Words high, low;
  wide_numbers(words, &high, &low);
  // Subtracting the comparison of the low parts, which is 0 or -1, borrows from the high ones.
  const Signed below = (Signed)high + (low < (unsigned)bound) < (int)(bound >> 32);
#if ITEM == 1
  typedef signed char Eight __attribute__((vector_size(8), aligned(1)));
  typedef short Shorts __attribute__((vector_size(16)));
  *(Eight *)into = __builtin_convertvector(__builtin_convertvector(below, Shorts), Eight) & (signed char)one;
#else
  UNROLLED for (int i = 0; i < 8; i++) __builtin_memcpy(into + i * ITEM, &(i64){below[i] & one}, ITEM);
#endif
}
#elif KIND == UNIFORM || KIND == NORMAL
#define WORDS_EACH (ITEM / 4)
INLINE void store_eight(const unsigned *words, char *into, i64 bound, i64 one) {
  typedef S Eight __attribute__((vector_size(8 * ITEM), aligned(ITEM)));
#if ITEM == 4
  *(Eight *)into = __builtin_convertvector((Signed)tempered(AT(words)) & 0xffffff, Eight) * 0x1p-24f;
#else
  Words high, low;
  wide_numbers(words, &high, &low);
  const Eight centred = __builtin_convertvector((Signed)(low ^ 0x80000000u), Eight);
  *(Eight *)into = __builtin_convertvector((Signed)high, Eight) * 0x1p-21 + (centred + 0x1p31) * 0x1p-53;
#endif
}
#endif

#ifdef WORDS_EACH
static void fill_by_eights(Twister *twister, char *result, i64 count, i64 bound, i64 one) {
  _Alignas(64) unsigned words[CHUNK * WORDS_EACH];
  for (i64 run; count; count -= run, result += run * ITEM) {
    run = LESSER(count, CHUNK);
    take(twister, words, run * WORDS_EACH);
    i64 i = 0;
    for (; i + 8 <= run; i += 8) store_eight(words + i * WORDS_EACH, result + i * ITEM, bound, one);
    if (i < run) {
      _Alignas(8) char last[8 * ITEM];
      store_eight(words + i * WORDS_EACH, last, bound, one);
      __builtin_memcpy(result + i * ITEM, last, (run - i) * ITEM);
    }
  }
}
#endif

INLINE S next_number(Twister *twister, const Arguments *draw) {
  const double first = draw->first.real, second = draw->second.real;
#if KIND == UNIFORM
  const S low = first, high = second, unit = ITEM == 4 ? next_float(twister) : next_double(twister);
  const S number = MULTIPLY_ADD(unit, high - low, low);
  return number == high ? low : number;
#elif KIND == RANDOM
  return draw->first.whole + next_32(twister) % (unsigned)draw->second.whole;
#elif KIND == NORMAL
  return MULTIPLY_ADD(next_normal(twister), second, first);
#elif KIND == LOG_NORMAL
  return __builtin_exp(MULTIPLY_ADD(next_normal(twister), second, first));
#elif KIND == EXPONENTIAL
  return -1 / first * __builtin_log1p(-next_double(twister));
#elif KIND == CAUCHY
  return MULTIPLY_ADD(__builtin_tan(PI * (next_double(twister) - 0.5)), second, first);
#elif KIND == GEOMETRIC
  return __builtin_ceil(__builtin_log(next_double(twister)) / __builtin_log1p(-first));
#else
  return 0;
#endif
}

static void fill(Twister *twister, const Arguments *draw, Failure *failure) {
  const i64 count = draw->count;
#if KIND == BERNOULLI
  fill_by_eights(twister, draw->result, count, draw->first.whole, draw->second.whole);
#elif KIND == BERNOULLI_EACH
  for (i64 i = 0; i < count; i++) {
    const S chance = draw->chances[i * draw->first.whole];
    if (!(chance >= 0 && chance <= 1)) return (void)(*failure = (Failure){1, 0, chance});
    const S unit = sizeof(S) == 4 ? next_float(twister) : next_double(twister);
    __builtin_memcpy(draw->result + i * ITEM, &(i64){-(i64)(unit < chance) & draw->second.whole}, ITEM);
  }
#else
  S *result = (S *)draw->result;
#if KIND == UNIFORM
  if (count >= 8 && draw->first.real == 0 && draw->second.real == 1) return fill_by_eights(twister, draw->result, count, 0, 0);
#elif KIND == NORMAL
  if (count >= 16 && draw->is_contiguous) {
    fill_by_eights(twister, draw->result, count, 0, 0);
    for (i64 i = 0; i + 16 <= count; i += 16) make_sixteen_normal(result + i, draw->first.real, draw->second.real);
    if (count % 16 == 0) return;
    fill_by_eights(twister, (char *)(result + count - 16), 16, 0, 0);
    return make_sixteen_normal(result + count - 16, draw->first.real, draw->second.real);
  }
#endif
  for (i64 i = 0; i < count; i++) result[i] = next_number(twister, draw);
#endif
}

void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const Arguments *draw = (const Arguments *)buffers;
#if REPEATS
  const SavedTwister *state = draw->state;
  Twister twister = {.left = state->left, .next = state->next, .normal = state->normal, .has_normal = state->has_normal};
  for (int i = 0; i < WORDS; i++) twister.words[i] = state->words[i];
  // A branch that was not taken saves zeros.
  if (twister.left) fill(&twister, draw, failure);
  else __builtin_memset(draw->result, 0, draw->count * ITEM);
#else
  pthread_mutex_lock(draw->lock);
  fill(draw->twister, draw, failure);
  pthread_mutex_unlock(draw->lock);
#endif
}
