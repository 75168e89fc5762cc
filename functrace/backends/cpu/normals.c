// Box and Muller's transform of uniform numbers to normal ones. Each operation rounds as it does in torch.

// With no header, since it would take longer to read than this file takes to compile.
void sincos(double, double *, double *);
void sincosf(float, float *, float *);

static double next_normal(Twister *twister) {
  if (twister->has_normal) return twister->has_normal = 0, twister->normal;
  const double angle = 2 * PI * next_double(twister);
  const double radius = __builtin_sqrt(-2 * __builtin_log1p(-next_double(twister)));
  double sine, cosine;
  sincos(angle, &sine, &cosine);
  twister->has_normal = 1, twister->normal = radius * sine;
  return radius * cosine;
}

#if BITS == 32 && defined(__AVX2__)
// Here torch evaluates the polynomials of Stephen Moshier's Cephes library, so these are their coefficients.
typedef float Floats __attribute__((vector_size(32), aligned(4)));
#define EACH(x) ((float)(x) - (Floats){0})

INLINE Floats fused(Floats a, Floats b, Floats c) {
  __asm__("vfmadd213ps %2, %1, %0" : "+x"(a) : "x"(b), "x"(c));
  return a;
}

INLINE Floats polynomial(Floats x, const float *coefficients, int count) {
  Floats sum = EACH(coefficients[0]);
  UNROLLED for (int i = 1; i < count; i++) sum = fused(sum, x, EACH(coefficients[i]));
  return sum;
}

// For 0 < x <= 1.
INLINE Floats logarithm(Floats x) {
  const float tail[] = {7.0376836292e-2,  -1.1514610310e-1, 1.1676998740e-1,  -1.2420140846e-1, 1.4249322787e-1,
                        -1.6668057665e-1, 2.0000714765e-1,  -2.4999993993e-1, 3.3333331174e-1};
  const Signed exponent = ((Signed)x - 0x3f3504f3) >> 23;  // leaves a mantissa between the square roots of 1/2 and 2
  const Floats f = (Floats)((Signed)x - (exponent << 23)) - 1, n = __builtin_convertvector(exponent, Floats);
  const Floats rest = fused(polynomial(f, tail, 9) * f, f * f, n * EACH(-2.12194440e-4)) - f * f * 0.5f;
  return fused(n, EACH(0.693359375), f + rest);
}

// For 0 <= x <= 2 pi.
INLINE void sine_and_cosine(Floats x, Floats *sine, Floats *cosine) {
  const float odd[] = {-1.9515295891e-4, 8.3321608736e-3, -1.6666654611e-1};
  const float even[] = {2.443315711809948e-5, -1.388731625493765e-3, 4.166664568298827e-2};
  const float eighth_turn[] = {0.78515625, 2.4187564849853515625e-4, 3.77489497744594108e-8};
  const Signed quarters = (__builtin_convertvector(x * EACH(4 / PI), Signed) + 1) >> 1;
  UNROLLED for (int i = 0; i < 3; i++) x = fused(__builtin_convertvector(2 * quarters, Floats), EACH(-eighth_turn[i]), x);
  const Floats square = x * x;
  const Signed s = (Signed)fused(polynomial(square, odd, 3) * square, x, x);
  const Signed c = (Signed)(fused(polynomial(square, even, 3) * square, square, square * -0.5f) + 1);
  const Signed swap = (s ^ c) & -(quarters & 1);
  *sine = (Floats)(s ^ swap ^ (quarters >> 1 << 31));
  *cosine = (Floats)(c ^ swap ^ ((quarters + 1) >> 1 << 31));
}

// In place. The first eight give the radii and the others the angles.
INLINE void make_sixteen_normal(S *numbers, S mean, S deviation) {
  Floats *halves = (Floats *)numbers, radius = -2 * logarithm(1 - halves[0]), sine, cosine;
  __asm__("vsqrtps %0, %0" : "+x"(radius));
  sine_and_cosine(EACH(2 * PI) * halves[1], &sine, &cosine);
  halves[0] = fused(radius * cosine, EACH(deviation), EACH(mean));
  halves[1] = fused(radius * sine, EACH(deviation), EACH(mean));
}
#else
#if BITS == 32
#define OF_S(function) function##f
#else
#define OF_S(function) function
#endif

static void make_sixteen_normal(S *numbers, S mean, S deviation) {
  for (int i = 0; i < 8; i++) {
    const S radius = OF_S(__builtin_sqrt)(-2 * OF_S(__builtin_log)(1 - numbers[i]));
    S sine, cosine;
    OF_S(sincos)(2 * PI * numbers[i + 8], &sine, &cosine);
    numbers[i] = OF_S(__builtin_fma)(radius * cosine, deviation, mean);
    numbers[i + 8] = OF_S(__builtin_fma)(radius * sine, deviation, mean);
  }
}
#endif
