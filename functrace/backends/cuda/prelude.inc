// Helpers for CUDA that the notation of ../c/library.py cannot express. Each heading names one.

//: Pack
// One load or store instruction's worth of elements.
template <int BYTES> struct Word;
template <> struct Word<1> { typedef unsigned char Type; };
template <> struct Word<2> { typedef unsigned short Type; };
template <> struct Word<4> { typedef unsigned Type; };
template <> struct Word<8> { typedef uint2 Type; };
template <> struct Word<16> { typedef uint4 Type; };
template <class T, int N> union Pack { typedef typename Word<sizeof(T) * N>::Type Whole; Whole whole; T at[N]; };

//: read
// Neighbouring elements, N at a time. If fewer than V are left, the first stands in for the rest.
template <int N, class T, int V>
static __device__ __forceinline__ void read(T (&to)[V], const T *__restrict__ from, int left = V) {
  if (left < V) {
#pragma unroll
    for (int e = 0; e < V; e++) to[e] = from[e < left ? e : 0];
    return;
  }
#pragma unroll
  for (int first = 0; first < V; first += N) {
    Pack<T, N> pack;
    pack.whole = *(const typename Pack<T, N>::Whole *)(from + first);
#pragma unroll
    for (int e = 0; e < N; e++) to[first + e] = pack.at[e];
  }
}

//: write
template <int N, class T, int V>
static __device__ __forceinline__ void write(T *__restrict__ to, const T (&from)[V], int left = V) {
  if (left < V) {
#pragma unroll
    for (int e = 0; e < V; e++) if (e < left) to[e] = from[e];
    return;
  }
#pragma unroll
  for (int first = 0; first < V; first += N) {
    Pack<T, N> pack;
#pragma unroll
    for (int e = 0; e < N; e++) pack.at[e] = from[first + e];
    *(typename Pack<T, N>::Whole *)(to + first) = pack.whole;
  }
}

//: divide
// `count / divisor` for both up to 2^31, given that `inverse` is 2^62 / divisor + 1.
static __device__ __forceinline__ unsigned divide(unsigned count, unsigned long long inverse) {
  const unsigned long long wide = count;
  return (wide * (unsigned)(inverse >> 32) + (wide * (unsigned)inverse >> 32)) >> 30;
}

//: warp_reduce
// Combines the values of COUNT threads that are STRIDE apart. Each of them gets the same bits.
template <class T, T COMBINE(T, T), int STRIDE, int COUNT>
static __device__ __forceinline__ T warp_reduce(T x) {
#pragma unroll
  for (int step = STRIDE; step < STRIDE * COUNT; step *= 2) x = COMBINE(x, __shfl_xor_sync(0xffffffffu, x, step));
  return x;
}

//: block_reduce
// The same, where those threads lie in several warps.
template <class T, T COMBINE(T, T), int STRIDE, int COUNT, int THREADS>
static __device__ __forceinline__ T block_reduce(T x, T (&shared)[THREADS]) {
  const int STEP = STRIDE < 32 ? 32 : STRIDE, WARPS = STRIDE * COUNT / STEP;
  const unsigned first = threadIdx.x & ~(STRIDE * COUNT - STEP);
  shared[threadIdx.x] = warp_reduce<T, COMBINE, STRIDE, STEP / STRIDE>(x);
  __syncthreads();  // before reading
  if (STRIDE == 1) {
    x = warp_reduce<T, COMBINE, 1, WARPS>(shared[first + threadIdx.x % WARPS * STEP]);
  } else {
    x = shared[first];
#pragma unroll
    for (int warp = 1; warp < WARPS; warp++) x = COMBINE(x, shared[first + warp * STEP]);
  }
  __syncthreads();  // before writing again
  return x;
}

//: report
// The first thread to fail a check tells the host which one, and the value. failures.py reads the record.
static __device__ __forceinline__ void report(int *failed, volatile long long *record, int site, int check, long long value) {
  if (atomicCAS(failed, 0, 1) != 0) return;
  record[1] = check;
  record[2] = value;
  __threadfence_system();
  record[0] = site;
}
