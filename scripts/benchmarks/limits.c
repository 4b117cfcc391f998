// What this machine can do at best, for kernels.py to compare with.
#include <omp.h>

#include "../../epd/kernels/cpu/vector.h"

#define CHAINS 12
#define STREAMS 4

// The CPU's fastest multiply-add for this build's weights, which makes PRODUCTS in each lane.
#if defined(WEIGHTS_INT8) && LANES == 16 && defined(__AVX512BW__)
#define PRODUCTS 2
#define STEP(x, by) (vec) _mm512_madd_epi16((__m512i)x, (__m512i)by)
#elif defined(WEIGHTS_INT8) && LANES == 8
#define PRODUCTS 2
#define STEP(x, by) (vec) _mm256_madd_epi16((__m256i)x, (__m256i)by)
#elif defined(MULTIPLIES_BFLOAT16)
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
