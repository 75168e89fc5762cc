// What CUDA gives a kernel without any header, for a C++ compiler. runtime.cpp runs the threads.

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

struct Index { unsigned x; };
extern "C" Index threadIdx, blockIdx;
extern "C" void __syncthreads();
extern "C" unsigned long long exchange(unsigned long long bits, int distance);
extern "C" void fault(const char *message);

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

#define UNCHECKED static inline __attribute__((no_sanitize("kernel-address", "undefined")))
template <class To, class From> UNCHECKED To reinterpreted(From x) {
  union { From from; To to; } both;
  both.to = 0;
  both.from = x;
  return both.to;
}
#define __float_as_int reinterpreted<int, float>
#define __int_as_float reinterpreted<float, int>
#define __double_as_longlong reinterpreted<long long, double>
#define __longlong_as_double reinterpreted<double, long long>

template <class T> static T __shfl_xor_sync(unsigned mask, T x, int distance) {
  if (mask != 0xffffffffu || distance >= 32) fault("a shuffle that is not within one whole warp");
  return reinterpreted<T>(exchange(reinterpreted<unsigned long long>(x), distance));
}
static inline int atomicCAS(int *at, int expected, int x) { int old = *at; if (old == expected) *at = x; return old; }
static inline void __threadfence_system() {}

#define UNARY(name) extern "C" double name(double); extern "C" float name##f(float);
#define BINARY(name) extern "C" double name(double, double); extern "C" float name##f(float, float);
UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log)
UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(erf) UNARY(erfc) UNARY(lgamma)
BINARY(pow) BINARY(atan2) BINARY(hypot) BINARY(fmod) BINARY(nextafter)

// Inline PTX becomes a call of the function named after its instruction.
extern "C" float cvt_f32_f16(unsigned short), max_NaN_f32(float, float), min_NaN_f32(float, float);
extern "C" unsigned short cvt_rn_f16_f32(float), cvt_rn_bf16_f32(float);

// Where this library lies in memory.
extern "C" {
__attribute__((visibility("hidden"))) extern char __ehdr_start[], _end[];
char *statics[] = {__ehdr_start, _end};
}

// A kernel's arguments are read by its own signature, as the driver reads them.
struct Argument { unsigned long long bits; long long size; };
template <class T> UNCHECKED T take(const Argument *&next) {
  if (next->size != sizeof(T)) fault("an argument that does not match the signature");
  return reinterpreted<T>(next++->bits);
}
template <class... Ts> struct Call {
  __attribute__((no_sanitize("kernel-address", "undefined")))
  Call(void (*kernel)(Ts...), const Argument *rest, Ts... values) { kernel(values...); }
};
template <class... Ts> UNCHECKED void call(void (*kernel)(Ts...), const Argument *next) {
  Call<Ts...>{kernel, next, take<Ts>(next)...};  // braces evaluate from left to right
  if (next->size) fault("an argument too many");
}
#define ENTRY(name) extern "C" void run_##name(const Argument *arguments) { call(name, arguments); }
