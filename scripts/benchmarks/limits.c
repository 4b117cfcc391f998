// What this machine can do at best, for kernels.py to compare with.
#include <omp.h>

#include "../../epd/kernels/native/vector.h"

#define CHAINS 12
#define STREAMS 4

// Each thread does `count` rounds of independent multiply-adds. Returns the operations done.
double multiply_add(i64 count, float by, int threads) {
  float sum = 0;
#pragma omp parallel num_threads(threads) reduction(+ : sum)
  {
    vec chains[CHAINS];
    UNROLL for (int c = 0; c < CHAINS; c++) chains[c] = splat(c);
    for (i64 i = 0; i < count; i++)
      UNROLL for (int c = 0; c < CHAINS; c++) chains[c] = chains[c] * by + by;
    UNROLL for (int c = 0; c < CHAINS; c++) sum += total(chains[c]);
  }
  return sum ? 2.0 * count * CHAINS * LANES * threads : 0;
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
