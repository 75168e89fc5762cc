// The Mersenne Twister of a torch.Generator, as it lies in memory and as `get_state` gives it.

#define WORDS 624
#define LAG 397
#define PI 3.141592653589793

typedef unsigned Words __attribute__((vector_size(32), aligned(4)));
typedef int Signed __attribute__((vector_size(32), aligned(4)));

// `left` is one more than the number of words that are still unused.
typedef struct {
  i64 seed;
  int left, seeded;
  unsigned next, words[WORDS];
  // Normal numbers come in pairs, and the second waits here.
  _Alignas(8) char unused[8];
  double normal;
  char has_normal;
} Twister;

typedef struct {
  i64 seed;
  int left, seeded;
  i64 next, words[WORDS];
  double unused, normal, also_unused;
  int has_normal;
} __attribute__((packed)) SavedTwister;

#define TWISTED(this, after, lagged) \
  ((lagged) ^ (((this) & 0x80000000u) | ((after) & 0x7fffffffu)) >> 1 ^ (-((after) & 1) & 0x9908b0dfu))
#define AT(words) (*(Words *)(words))

INLINE void twist_range(unsigned *word, unsigned *end, int lag) {
  for (; word + 8 <= end; word += 8) AT(word) = TWISTED(AT(word), AT(word + 1), AT(word + lag));
  for (; word < end; word++) *word = TWISTED(word[0], word[1], word[lag]);
}

static void twist(Twister *twister) {
  unsigned *words = twister->words;
  twist_range(words, words + WORDS - LAG, LAG);
  twist_range(words + WORDS - LAG, words + WORDS - 1, LAG - WORDS);
  words[WORDS - 1] = TWISTED(words[WORDS - 1], words[0], words[LAG - 1]);
  twister->left = WORDS + 1, twister->next = 0;
}

// The next `count` words, not yet tempered.
static void take(Twister *twister, unsigned *into, i64 count) {
  for (i64 run; count; count -= run, into += run) {
    if (twister->left == 1) twist(twister);
    run = LESSER(count, twister->left - 1);
    __builtin_memcpy(into, twister->words + twister->next, run * sizeof *into);
    twister->left -= run, twister->next += run;
  }
}

#define TEMPER(x) (x ^= x >> 11, x ^= x << 7 & 0x9d2c5680u, x ^= x << 15 & 0xefc60000u, x ^ x >> 18)
INLINE Words tempered(Words x) { return TEMPER(x); }

INLINE unsigned next_32(Twister *twister) {
  if (twister->left == 1) twist(twister);
  unsigned word = twister->words[twister->next++];
  twister->left--;
  return TEMPER(word);
}

INLINE unsigned long long next_64(Twister *twister) {
  const unsigned long long high = next_32(twister);
  return high << 32 | next_32(twister);
}

INLINE float next_float(Twister *twister) { return (int)(next_32(twister) & 0xffffff) * 0x1p-24f; }
INLINE double next_double(Twister *twister) { return (i64)(next_64(twister) & 0x1fffffffffffff) * 0x1p-53; }

// Eight numbers of 53 bits, each from two words, in a high and a low part.
INLINE void wide_numbers(const unsigned *words, Words *high, Words *low) {
  *high = tempered(MIX(AT(words), AT(words + 8), Signed, 0, 2, 4, 6, 8, 10, 12, 14)) & 0x1fffff;
  *low = tempered(MIX(AT(words), AT(words + 8), Signed, 1, 3, 5, 7, 9, 11, 13, 15));
}
