// Round rows of inputs for the products of integer.c.
#include "spans.h"

typedef float floats __attribute__((vector_size(32), aligned(4)));
typedef int32_t ints __attribute__((vector_size(32), aligned(4)));
typedef uint32_t bits __attribute__((vector_size(32), aligned(4)));

#define IDS ((ints){0, 1, 2, 3, 4, 5, 6, 7})
#define TINY 1e-30f

static void round_to_shorts(const float *x, i64 count, Span *span) {
  vec squares = splat(TINY);
  for (i64 i = 0; i < count; i += LANES) squares += *(const vec *)(x + i) * *(const vec *)(x + i);
  span->step = sqrtf(total(squares)) * (1.0f / SHORT_INPUTS_LENGTH);
  const float scale = 1 / span->step;
  for (i64 i = 0; i < count; i += LANES)
    store_shorts(span->words + i / 2, *(const vec *)(x + i) * scale);
}

#ifdef __AVX2__
#define LARGER(a, b) _mm256_max_ps(a, b)
#else
#define LARGER(a, b) ((floats)(((a) > (b) & (ints)(a)) | (~((a) > (b)) & (ints)(b))))
#endif
#define MAGNITUDE(x) ((floats)((ints)(x) & 0x7fffffff))
#define SWAPPED(x, distance) __builtin_shuffle(x, IDS ^ (distance))
// Lanes 0 and 4 of the result have the totals of `a` and of `b`.
#define TWO_TOTALS(a, b)                                                       \
  ({                                                                           \
    __auto_type t = __builtin_shuffle(a, b, (ints){0, 1, 2, 3, 8, 9, 10, 11}) + \
                    __builtin_shuffle(a, b, (ints){4, 5, 6, 7, 12, 13, 14, 15}); \
    t += SWAPPED(t, 2), t + SWAPPED(t, 1);                                     \
  })

INLINE void round_to_bytes(const floats *inputs, const floats *factors, Span *span) {
  floats x[4];
  UNROLL for (int b = 0; b < 4; b++) x[b] = inputs[b] * factors[b];
  BUTTERFLIES(x, 4, 1) BUTTERFLIES(x, 4, 2)
  UNROLL for (int distance = 1; distance < 8; distance *= 2) {  // the stages within a vector
    const floats signs = __builtin_convertvector(((IDS & distance) != 0) | 1, floats);
    UNROLL for (int b = 0; b < 4; b++) x[b] = x[b] * signs + SWAPPED(x[b], distance);
  }
  // Two neighbouring bytes meet weights of up to 255, so their sum must not exceed 128 either.
  floats peak = LARGER(MAGNITUDE(x[0] + x[1]), MAGNITUDE(x[2] + x[3]));
  UNROLL for (int b = 0; b < 4; b++) peak = LARGER(peak, MAGNITUDE(x[b]));
  const floats squares = TWO_TOTALS(x[0] * x[0] + x[1] * x[1], x[2] * x[2] + x[3] * x[3]);
  peak = LARGER(peak * peak * (1.0f / (127 * 127)),
                squares * (1.0f / (BYTES_LENGTH * BYTES_LENGTH)));
  UNROLL for (int distance = 4; distance; distance /= 2)
    peak = LARGER(peak, SWAPPED(peak, distance));
  // The last term passes a NaN on, which a maximum may drop.
  span->step = sqrtf(peak[0] + TINY + 0 * (squares[0] + squares[4]));

  const float scale = 1 / span->step;
  bits units[4], words = {0};
  UNROLL for (int b = 0; b < 4; b++) {
    units[b] = (bits)(x[b] * scale + ROUNDER);
    words |= (units[b] & 255) << 8 * b;
  }
  *(bits *)span->words = words;
  const bits sums = TWO_TOTALS(units[0] + units[1], units[2] + units[3]);
  span->start = starting_sum(-WEIGHT_ZERO * (int16_t)sums[0], -WEIGHT_ZERO * (int16_t)sums[4]);
}

i64 integer_row_bytes(const Matrix *m) { return spans_of(m) * span_bytes(m->integers); }

// The row's spans lie `stride` bytes apart.
static void round_row(const Matrix *m, const float *x, char *out, i64 stride) {
  const i64 depth = integer_depth(m);
  if (m->integers == SHORTS)
    for (i64 k = 0; k < depth; k += SHORTS_SPAN, out += stride)
      round_to_shorts(x + k, MIN(SHORTS_SPAN, depth - k), (Span *)out);
  else
    for (i64 k = 0; k < depth; k += BYTES_SPAN, out += stride)
      round_to_bytes((const floats *)(x + k), (const floats *)(m->factors + k), (Span *)out);
}

void fill_integer_block(Block *b, const Product *p, i64 first, i64 rows, char *scratch) {
  const Matrix *m = p->matrix;
  const i64 inputs = m->inputs, depth = integer_depth(m), each = span_bytes(m->integers);
  float *padded = (float *)scratch;
  b->x = (input *)(padded + depth), b->first = first, b->rows = rows;
  b->stride = integer_row_bytes(m), b->spare = (char *)b->x + (rows * b->stride + 63) / 64 * 64;
  for (i64 i = inputs; i < depth; i++) padded[i] = 0;
  for (i64 pass = 0; pass < passes_of(b); pass++) {
    const i64 start = pass_start(b, pass), end = pass_start(b, pass + 1);
    for (i64 r = start; r < end; r++) {
      const float *x = p->x + (p->x_rows ? p->x_rows[first + r] : first + r) * inputs;
      if (p->gain) normalise(x, p->gain, padded, inputs, p->eps), x = padded;
      else if (depth > inputs) x = memcpy(padded, x, inputs * sizeof(float));
      round_row(m, x, (char *)b->x + start * b->stride + (r - start) * each, (end - start) * each);
    }
  }
}
