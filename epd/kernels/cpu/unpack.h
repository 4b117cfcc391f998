// The innermost steps of a product with quantised weights, for each format and instruction set.
//
// A word is the 32 bits that a lane loads at once. It unpacks to operands, without scale or zero.
// An operand is one float in each lane or, if the product is `paired`, two 16-bit integers.
#pragma once
#include "integer.h"

enum { FP8, INT8, INT4 };

#define FP8_SHORTFALL 256  // an FP8 operand is this many times less than its value

// Integers multiply twice as fast as floats, but the inputs must be rounded to 16 bits for that.
INLINE int paired(i64 format) {
#if defined(STORE_FLOAT32)
  return 0;
#else
  return format != FP8;
#endif
}

INLINE int inputs_in_word(i64 format) { return format == INT4 ? 8 : 4; }
INLINE int operands_in_word(i64 format) { return inputs_in_word(format) >> paired(format); }

INLINE ivec widen_16(const void *p) {
#if LANES == 16
  return (ivec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p));
#elif LANES == 8
  return (ivec)_mm256_cvtepu16_epi32(_mm_loadu_si128(p));
#else
  return __builtin_convertvector(*(const hvec *)p, ivec);
#endif
}

INLINE vec widen_float16(const void *p) {
#if LANES == 16
  return _mm512_cvtph_ps(_mm256_loadu_si256(p));
#elif LANES == 8
  return _mm256_cvtph_ps(_mm_loadu_si128(p));
#else  // the product corrects the exponent's bias, for subnormals too
  const uvec bits = (uvec)widen_16(p);
  return (vec)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
#endif
}

// Half 0 or 1 of a vector of float16.
INLINE vec widen_half(svec both, const int half) {
#if LANES == 16
  return _mm512_cvtph_ps(half ? _mm512_extracti64x4_epi64((__m512i)both, 1)
                              : _mm512_castsi512_si256((__m512i)both));
#elif LANES == 8
  return _mm256_cvtph_ps(half ? _mm256_extracti128_si256((__m256i)both, 1)
                              : _mm256_castsi256_si128((__m256i)both));
#else
  return widen_float16((const int16_t *)&both + half * LANES);
#endif
}

// Operand `j` of LANES words. A pair is made of the word's inputs j and j + operands_in_word.
INLINE ivec unpack(ivec words, const int j, const int format) {
  if (format == FP8) {
    // These words are [2][LANES][2] bytes. With a zero put in after the sign, e4m3 is a float16.
    const svec high = j % 2 ? (svec)words : (svec)words << 8;
    return (ivec)widen_half(high >> 1 & (int16_t)0xbf80, j / 2);
  }
  if (paired(format) && format == INT8) return (ivec)((j ? (svec)words : (svec)words << 8) >> 8);
  if (paired(format)) return (ivec)((uvec)words >> 4 * j & 0x000f000f);
  if (format == INT8)
    return (ivec)__builtin_convertvector((ivec)((uvec)words << (24 - 8 * j)) >> 24, vec);
#if LANES == 16  // a look-up reads only the lowest four bits
  return (ivec)__builtin_shuffle(__builtin_convertvector(LANE_IDS, vec), words >> 4 * j);
#else
  return (ivec)__builtin_convertvector(words >> 4 * j & 15, vec);
#endif
}

// sum + x * operand. `x` and the sum are floats too, unless the product is paired.
INLINE ivec add_operand(ivec sum, int32_t x, ivec operand, const int pairs) {
  const ivec each = x - (ivec){0};
  if (!pairs) {
#if LANES >= 8 && defined(__FMA__)  // given the casts, GCC would copy the sums at every step
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(each), "v"(operand));
    return sum;
#else
    return (ivec)((vec)sum + (vec)each * (vec)operand);
#endif
  }
  return add_shorts(sum, each, operand);
}
