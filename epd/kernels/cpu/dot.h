// The innermost step of a product, for each type of weight and each instruction set.
//
// `convert` turns a row of floats into inputs, and returns the scale of a sum over those inputs.
// `accumulate` adds DEPTH inputs, times their weights for LANES outputs, to those outputs' sums.
#pragma once
#include "vector.h"

#if defined(WEIGHTS_INT8)
// Inputs get 16 bits. Eight bits would be no faster on AVX2, and a row's few outliers would leave
// almost no precision for its other values.
#define DEPTH 2
typedef int8_t weight;
typedef int16_t input;
typedef ivec sums;

INLINE float convert(const float *x, input *out, i64 count) {
  vec peaks = splat(0), masses = splat(0);
  i64 i = 0;
  for (; i + LANES <= count; i += LANES) {
    const vec size = (vec)(*(const ivec *)(x + i) & 0x7fffffff);
    peaks = larger(peaks, size), masses += size;
  }
  for (; i < count; i++) peaks[0] = MAX(peaks[0], fabsf(x[i])), masses[0] += fabsf(x[i]);
  // The second bound keeps any sum within 32 bits, with room for the rounding.
  const float step = MAX(MAX(largest(peaks) / 32766, 1e-30f), total(masses) / (0x1p24f - count));
  const float scale = 1 / step;
  for (i = 0; i < count; i++) out[i] = (int32_t)(x[i] * scale + copysignf(0.5f, x[i]));
  return step;
}

INLINE sums accumulate(sums sum, const input *x, const weight *w) {
#if LANES == 16 && defined(__AVX512BW__)
  const __m512i pair = _mm512_set1_epi32(*(const int32_t *)x);
  const __m512i wide = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)w));
#ifdef __AVX512VNNI__
  return (sums)_mm512_dpwssd_epi32((__m512i)sum, pair, wide);
#else
  return sum + (sums)_mm512_madd_epi16(pair, wide);
#endif
#elif LANES == 8
  const __m256i pair = _mm256_set1_epi32(*(const int32_t *)x);
  const __m256i wide = _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)w));
#ifdef __AVXVNNI__
  return (sums)_mm256_dpwssd_avx_epi32((__m256i)sum, pair, wide);
#else
  sum += (sums)_mm256_madd_epi16(pair, wide);
  asm("" : "+x"(sum));  // or GCC does all the products first, and runs out of registers
  return sum;
#endif
#else
  const ivec both = __builtin_convertvector(*(const hvec *)w, ivec);
  return sum + x[0] * ((ivec)((uvec)both << 24) >> 24) + x[1] * ((ivec)((uvec)both << 16) >> 24);
#endif
}

#else
typedef stored weight;
typedef vec sums;

#if defined(STORE_BFLOAT16)
#define DEPTH 2  // two neighbouring inputs share a 32-bit lane
#else
#define DEPTH 1
#endif

#if defined(MULTIPLIES_BFLOAT16)
typedef stored input;
INLINE float convert(const float *x, input *out, i64 count) {
  for (i64 i = 0; i < count; i++) out[i] = narrow(x[i]);
  return 1;
}
INLINE sums accumulate(sums sum, const input *x, const weight *w) {
  return _mm512_dpbf16_ps(sum, (__m512bh)*(const uvec *)w,
                          (__m512bh)_mm512_set1_epi32(*(const int32_t *)x));
}

#else
typedef float input;
INLINE float convert(const float *x, input *out, i64 count) {
  memcpy(out, x, count * sizeof(float));
  return 1;
}
INLINE sums accumulate(sums sum, const input *x, const weight *w) {
#if defined(STORE_BFLOAT16)
  const uvec pair = *(const uvec *)w;
  return sum + x[0] * (vec)(pair << 16) + x[1] * (vec)(pair & 0xffff0000);
#else
  return add_product(sum, splat(*x), widen(w));
#endif
}
#endif
#endif
