// The innermost steps of integer products, for each instruction set.
//
// A word is 32 bits: two 16-bit integers, or four bytes. A product multiplies each lane's word by
// one word of inputs, and adds up the terms.
#pragma once
#include "vector.h"

typedef int16_t svec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int8_t bvec __attribute__((vector_size(LANES), aligned(1)));

#if LANES == 16 && defined(__AVX512VNNI__)
#define VNNI(instruction) instruction " %2, %1, %0"
#elif LANES == 8 && defined(__AVXVNNI__)
#define VNNI(instruction) "%{vex%} " instruction " %2, %1, %0"
#endif
#if LANES == 8 || (LANES == 16 && defined(__AVX512BW__))
#define HAS_INTEGER_PRODUCTS
#endif
#if LANES == 16
#define REGISTER "v"
#else
#define REGISTER "x"
#endif

// Bytes multiply unsigned by signed. Without VNNI a lane then holds two 16-bit sums, one for its
// first two bytes and one for its last two, until `scaled` adds them. Those sums may wrap around on
// the way, but each step's two terms, and the final sums, must fit in 16 bits.
#if defined(HAS_INTEGER_PRODUCTS) && !defined(VNNI)
#define HALVED_SUMS
#endif

// The steps are in assembly, or GCC would copy the sums, or reorder until it runs out of registers.
#define UPDATE(text, sum, a, b) asm volatile(text : "+" REGISTER(sum) : REGISTER(a), REGISTER(b))
#define COMPUTE(text, out, a, b) asm volatile(text : "=" REGISTER(out) : REGISTER(a), REGISTER(b))

// Add the products of `x` with two vectors of weights to two sums. The words hold shorts or bytes.
INLINE void add_to_two(ivec sums[2], const ivec weights[2], ivec x, const int are_bytes) {
#if defined(VNNI)
  UNROLL for (int c = 0; c < 2; c++)
    if (are_bytes) UPDATE(VNNI("vpdpbusd"), sums[c], weights[c], x);
    else UPDATE(VNNI("vpdpwssd"), sums[c], weights[c], x);
#elif defined(HAS_INTEGER_PRODUCTS)
  ivec terms[2];  // a Zen 3 is faster if both products come before both additions
  UNROLL for (int c = 0; c < 2; c++)
    if (are_bytes) COMPUTE("vpmaddubsw %2, %1, %0", terms[c], weights[c], x);
    else COMPUTE("vpmaddwd %2, %1, %0", terms[c], weights[c], x);
  UNROLL for (int c = 0; c < 2; c++)
    if (are_bytes) asm volatile("vpaddw %1, %0, %0" : "+" REGISTER(sums[c]) : REGISTER(terms[c]));
    else asm volatile("vpaddd %1, %0, %0" : "+" REGISTER(sums[c]) : REGISTER(terms[c]));
#else
  const int bits = are_bytes ? 8 : 16;
  UNROLL for (int c = 0; c < 2; c++)
    UNROLL for (int above = 32 - bits; above >= 0; above -= bits) {
      const ivec weight = (ivec)((uvec)weights[c] << above) >> (32 - bits);
      sums[c] += (are_bytes ? weight & 255 : weight) * ((ivec)((uvec)x << above) >> (32 - bits));
    }
#endif
}

// sum + a * b, for one vector of shorts.
INLINE ivec add_shorts(ivec sum, ivec a, ivec b) {
#if defined(VNNI)
  asm(VNNI("vpdpwssd") : "+" REGISTER(sum) : REGISTER(a), REGISTER(b));
#elif defined(HAS_INTEGER_PRODUCTS)
  ivec terms;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
      : "+" REGISTER(sum), "=&" REGISTER(terms) : REGISTER(a), REGISTER(b));
#else
  sum += ((ivec)((uvec)a << 16) >> 16) * ((ivec)((uvec)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
  return sum;
}

// The word from which a sum of bytes starts, if its two halves are to start from these.
INLINE int32_t starting_sum(int32_t first, int32_t second) {
#if defined(HALVED_SUMS)
  return (uint16_t)first | (uint32_t)second << 16;
#else
  return first + second;
#endif
}

INLINE ivec widen_8(const void *p) {
#if LANES == 16
  return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128(p));
#elif LANES == 8
  return (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(p));
#else
  return __builtin_convertvector(*(const bvec *)p, ivec);
#endif
}

INLINE ivec each_lane(int32_t word) { return word - (ivec){0}; }
INLINE vec to_floats(ivec x) { return __builtin_convertvector(x, vec); }
INLINE vec magnitude(vec x) { return (vec)((ivec)x & 0x7fffffff); }

// LANES scales in the form that `scaled` takes.
INLINE ivec load_scales(const int8_t *p) {
#if defined(HALVED_SUMS)
  const ivec scales = widen_8(p);
  return (ivec)__builtin_shuffle((svec)scales, (svec)(LANE_IDS * 0x20002));  // in both halves
#else
  return (ivec)to_floats(widen_8(p));
#endif
}

// A sum of bytes, times its scales. That is an integer below 2^24, so a float holds it exactly.
INLINE vec scaled(ivec sum, ivec scales) {
#if defined(HALVED_SUMS) && LANES == 16
  return to_floats((ivec)_mm512_madd_epi16((__m512i)sum, (__m512i)scales));
#elif defined(HALVED_SUMS)
  return to_floats((ivec)_mm256_madd_epi16((__m256i)sum, (__m256i)scales));
#else
  return to_floats(sum) * (vec)scales;
#endif
}

// The nearest integers, in the low 16 bits of each lane. Adding this number leaves them there.
#define ROUNDER 0x1.8p23f
INLINE uvec low_bits(vec x) { return (uvec)(x + ROUNDER); }
INLINE vec nearest(vec x) { return x + ROUNDER - ROUNDER; }
INLINE ivec pair_of_shorts(vec first, vec second) {
  return (ivec)((low_bits(first) & 0xffff) | low_bits(second) << 16);
}

INLINE vec square_root(vec x) {
#if LANES == 16
  return _mm512_sqrt_ps(x);
#elif LANES == 8
  return _mm256_sqrt_ps(x);
#else
  UNROLL for (int i = 0; i < LANES; i++) x[i] = sqrtf(x[i]);
  return x;
#endif
}

// Round LANES floats to 16-bit integers at `out`.
INLINE void store_shorts(void *out, vec x) {
#if LANES == 8
  const __m256i whole = _mm256_cvtps_epi32(x);
  const __m128i high = _mm256_extracti128_si256(whole, 1);
  _mm_storeu_si128(out, _mm_packs_epi32(_mm256_castsi256_si128(whole), high));
#else
  *(hvec *)out = __builtin_convertvector(low_bits(x), hvec);
#endif
}
