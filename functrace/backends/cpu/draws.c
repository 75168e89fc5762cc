// Draws from the Mersenne Twister of a torch.Generator with vector code, and leaves it as torch would.
//
// KIND says what a dense result is filled with, in the order of its memory. With REPEATS, the numbers come from
// a copy of a state that `get_state` gave, and no generator moves.

#include <pthread.h>

#define WORDS 624
#define LAG 397
#define CHUNK 512
#define BERNOULLI 0

typedef unsigned Words __attribute__((vector_size(32), aligned(4)));
typedef int Signed __attribute__((vector_size(32), aligned(4)));
typedef signed char Bytes __attribute__((vector_size(32), aligned(1)));

// `left` is one more than the number of words that are still unused.
typedef struct {
  i64 seed;
  int left, seeded;
  unsigned next, words[WORDS];
} Twister;

typedef struct {
  i64 seed;
  int left, seeded;
  i64 next, words[WORDS];
} __attribute__((packed)) SavedTwister;

#define TWISTED(this, after, lagged) \
  ((lagged) ^ (((this) & 0x80000000u) | ((after) & 0x7fffffffu)) >> 1 ^ (-((after) & 1) & 0x9908b0dfu))
#define AT(words) (*(Words *)(words))

INLINE void twist_range(unsigned *word, unsigned *end, int lag) {
  for (; word + 8 <= end; word += 8) AT(word) = TWISTED(AT(word), AT(word + 1), AT(word + lag));
  for (; word < end; word++) *word = TWISTED(word[0], word[1], word[lag]);
}

// The next `count` words, not yet tempered.
static void take(Twister *twister, unsigned *into, i64 count) {
  unsigned *words = twister->words;
  for (i64 run; count; count -= run, into += run) {
    if (twister->left == 1) {
      twist_range(words, words + WORDS - LAG, LAG);
      twist_range(words + WORDS - LAG, words + WORDS - 1, LAG - WORDS);
      words[WORDS - 1] = TWISTED(words[WORDS - 1], words[0], words[LAG - 1]);
      twister->left = WORDS + 1, twister->next = 0;
    }
    run = LESSER(count, twister->left - 1);
    __builtin_memcpy(into, words + twister->next, run * sizeof *into);
    twister->left -= run, twister->next += run;
  }
}

INLINE Words tempered(Words x) {
  x ^= x >> 11;
  x ^= x << 7 & 0x9d2c5680u;
  x ^= x << 15 & 0xefc60000u;
  return x ^ x >> 18;
}

// Eight numbers of 53 bits, each from two words, in a high and a low part.
INLINE void wide_numbers(const unsigned *words, Words *high, Words *low) {
  *high = tempered(MIX(AT(words), AT(words + 8), Signed, 0, 2, 4, 6, 8, 10, 12, 14)) & 0x1fffff;
  *low = tempered(MIX(AT(words), AT(words + 8), Signed, 1, 3, 5, 7, 9, 11, 13, 15));
}

typedef struct {
#if REPEATS
  const SavedTwister *state;
#endif
  char *result;
  i64 count;
  i64 bound, one;  // a Bernoulli draw has the bits `one` where its number is below `bound`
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
#else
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

static void fill(Twister *twister, char *result, i64 count, i64 bound, i64 one) {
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

void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure) {
  const Arguments *draw = (const Arguments *)buffers;
#if REPEATS
  Twister twister = {.left = draw->state->left, .next = draw->state->next};
  for (int i = 0; i < WORDS; i++) twister.words[i] = draw->state->words[i];
  // A branch that was not taken saves zeros.
  if (twister.left) fill(&twister, draw->result, draw->count, draw->bound, draw->one);
  else __builtin_memset(draw->result, 0, draw->count * ITEM);
#else
  pthread_mutex_lock(draw->lock);
  fill(draw->twister, draw->result, draw->count, draw->bound, draw->one);
  pthread_mutex_unlock(draw->lock);
#endif
}
