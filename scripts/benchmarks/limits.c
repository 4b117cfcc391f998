// What this machine can do at best, for kernels.py to compare with.
#include <omp.h>

#include "../../epd/kernels/cpu/integer.h"

#define CHAINS 12
#define STREAMS 4

// The CPU's fastest multiply-add of this build's floats, which makes PRODUCTS in each lane.
#if defined(MULTIPLIES_BFLOAT16)
#define PRODUCTS 2
#define STEP(x, by) _mm512_dpbf16_ps(x, (__m512bh)by, (__m512bh)by)
#else
#define PRODUCTS 1
#define STEP(x, by) x * by + by
#endif

// Each thread does `count` rounds of independent multiply-adds. Returns the operations done.
double multiply_add(i64 count, float by, int threads) {
#pragma omp parallel num_threads(threads)
  {
    vec chains[CHAINS];
    UNROLL for (int c = 0; c < CHAINS; c++) chains[c] = splat(c);
    for (i64 i = 0; i < count; i++)
      UNROLL for (int c = 0; c < CHAINS; c++) chains[c] = STEP(chains[c], splat(by));
    vec sum = {0};
    UNROLL for (int c = 0; c < CHAINS; c++) sum += chains[c];
    asm volatile("" : : "m"(sum));  // or the compiler leaves out the work
  }
  return 2.0 * PRODUCTS * count * CHAINS * LANES * threads;
}

// The same for integers of 16 or 8 bits. Without VNNI a multiply-add is two instructions.
INLINE void add_integers(i64 count, int by, const int are_bytes) {
  ivec chains[CHAINS] = {0}, weights[2] = {each_lane(by), each_lane(-by)};
  for (i64 i = 0; i < count; i++)
    UNROLL for (int c = 0; c < CHAINS; c += 2)
      add_to_two(chains + c, weights, weights[0], are_bytes);
  ivec sum = {0};
  UNROLL for (int c = 0; c < CHAINS; c++) sum += chains[c];
  asm volatile("" : : "m"(sum));
}

double multiply_add_integers(i64 count, int bits, int threads) {
#pragma omp parallel num_threads(threads)
  if (bits == 8) add_integers(count, bits, 1);
  else add_integers(count, bits, 0);
  return 2.0 * 32 / bits * count * CHAINS * LANES * threads;
}

// Each thread reads its part of `data` in several streams. Returns the bytes read.
double read_all(const vec *data, i64 bytes, int threads) {
  const i64 each = bytes / sizeof(vec) / threads / STREAMS;
  float sum = 0;
#pragma omp parallel num_threads(threads) reduction(+ : sum)
  {
    const vec *own = data + omp_get_thread_num() * STREAMS * each;
    vec sums[STREAMS] = {0};
    for (i64 i = 0; i < each; i++)
      UNROLL for (int s = 0; s < STREAMS; s++) sums[s] += own[s * each + i];
    UNROLL for (int s = 0; s < STREAMS; s++) sum += total(sums[s]);
  }
  return sum ? (double)each * STREAMS * threads * sizeof(vec) : 0;
}
