// flash.c's attention with 16-bit integer operands, which multiply up to twice as fast as floats.
//
// A sum of products is at most the product of its two operands' Euclidean lengths. So each query,
// each key, and each column of a stretch of values is scaled to a length that the sums can hold.
#include "flash.h"
#include "integer.h"

#define STRETCH 72  // keys at a time; with their values they stay in the first-level cache
#define LENGTH 32700  // of a query, a key or a column of values, so each value fits 16 bits
#define HEAVIEST 7700  // a stretch's largest weight: sqrt(STRETCH) of it are less than 2^16
#define TINY 1e-30f

// out[n] = out[n] * fade + a_steps[n] * b_steps * the sum over k of a[n][k] * b[k], for TALL n.
INLINE void outer(vec (*out)[WIDE], const vec *fade, const int32_t *a, const float *a_steps,
                  i64 n_stride, i64 k_stride, const ivec (*b)[WIDE], const vec *b_steps,
                  i64 words) {
  ivec sums[TALL][WIDE];
  UNROLL for (int n = 0; n < TALL; n++)
    UNROLL for (int c = 0; c < WIDE; c++) sums[n][c] = (ivec){0};
#pragma GCC unroll 4
  for (i64 k = 0; k < words; k++)
    UNROLL for (int n = 0; n < TALL; n++)
      UNROLL for (int c = 0; c < WIDE; c += 2)
        add_to_two(sums[n] + c, b[k] + c, each_lane(a[n * n_stride + k * k_stride]), 0);
  UNROLL for (int n = 0; n < TALL; n++)
    UNROLL for (int c = 0; c < WIDE; c++) {
      const vec sum = to_floats(sums[n][c]) * a_steps[n];
      out[n][c] = fade ? out[n][c] * fade[c] + sum * b_steps[c] : sum;
    }
}

// GROUP queries, one in each lane. A score is in units of its query's step.
typedef struct {
  vec step[WIDE], peak[WIDE], mass[WIDE];
} Softmax;

// 2^x for x <= 0, times HEAVIEST, by a polynomial that is within 4e-6: less than the rounding.
INLINE vec weight_of(vec x) {
  x = larger(splat(-30), x);
  const vec shifted = x + ROUNDER, r = x - (shifted - ROUNDER);
  const float terms[] = {0.99999926f, 0.69312181f, 0.24024745f, 0.05591786f, 0.00957010f};
  vec series = splat(terms[4] * HEAVIEST);
  UNROLL for (int term = 3; term >= 0; term--) series = series * r + terms[term] * HEAVIEST;
  return (vec)((uvec)series + ((uvec)shifted << 23));
}

// Turn scores into pairs of weights, in place. `fade` gets the factor by which the earlier
// stretches must shrink, and `steps` what one unit of a weight stands for.
INLINE void weigh(Softmax *s, vec (*scores)[WIDE], i64 count, vec fade[WIDE], vec steps[WIDE]) {
  vec top[2][WIDE];
  UNROLL for (int c = 0; c < WIDE; c++) {
    if (count % 2) scores[count][c] = splat(-INFINITY);
    top[0][c] = top[1][c] = scores[0][c];
  }
  for (i64 t = 0; t < count; t += 2)
    UNROLL for (int i = 0; i < 2; i++)
      UNROLL for (int c = 0; c < WIDE; c++) top[i][c] = larger(top[i][c], scores[t + i][c]);
  for (int c = 0; c < WIDE; c++) {
    const vec own = larger(top[0][c], top[1][c]), peak = larger(own, s->peak[c]);
    const vec exponent = s->step[c] * (float)M_LOG2E;
    ivec mass = {0};
    for (i64 t = 0; t < count; t += 2) {
      const ivec weights = pair_of_shorts(weight_of((scores[t][c] - own) * exponent),
                                          weight_of((scores[t + 1][c] - own) * exponent));
      mass = add_shorts(mass, weights, each_lane(0x10001)), scores[t / 2][c] = (vec)weights;
    }
    fade[c] = exponential((s->peak[c] - peak) * s->step[c]);
    steps[c] = exponential((own - peak) * s->step[c]);
    s->mass[c] = s->mass[c] * fade[c] + to_floats(mass) * steps[c], s->peak[c] = peak;
  }
}

// Round `vectors` of floats to shorts, and return the step.
INLINE float round_row(const vec *x, i64 vectors, int32_t *out) {
  vec squares = splat(TINY);
  for (i64 i = 0; i < vectors; i++) squares += x[i] * x[i];
  const float step = sqrtf(total(squares)) / LENGTH, scale = 1 / step;
  for (i64 i = 0; i < vectors; i++) store_shorts(out + i * LANES / 2, x[i] * scale);
  return step;
}

// The same for each column of `rows`, [count][vectors]. A word of `out` holds two rows' values.
INLINE void round_columns(const vec *rows, i64 count, i64 vectors, ivec *out, vec *steps) {
  for (i64 i = 0; i < vectors; i++) {
    vec squares = splat(TINY);
    for (i64 t = 0; t < count; t++) squares += rows[t * vectors + i] * rows[t * vectors + i];
    steps[i] = square_root(squares) / LENGTH;
    const vec scale = 1 / steps[i];
    for (i64 t = 0; t < count; t += 2) {
      const vec second = t + 1 < count ? rows[(t + 1) * vectors + i] : splat(0);
      out[t / 2 * vectors + i] = pair_of_shorts(rows[t * vectors + i] * scale, second * scale);
    }
  }
}

void attend_in_integers(const Queries *q) {
  const i64 dim = q->dim, words = (dim + 1) / 2, padded = (dim + TALL - 1) / TALL * TALL;
  const i64 groups = (q->count + GROUP - 1) / GROUP;
  const i64 vectors = (padded + LANES - 1) / LANES, room = vectors * LANES;
  ivec in[groups][words][WIDE] ALIGNED;
  vec out[groups][padded][WIDE] ALIGNED, scores[STRETCH][WIDE] ALIGNED;
  float row[room] ALIGNED, float_values[STRETCH][room] ALIGNED;
  int32_t keys[STRETCH][room / 2] ALIGNED, values[STRETCH / 2][room] ALIGNED;
  float key_steps[STRETCH] = {0}, value_steps[room] ALIGNED;
  Softmax softmax[groups];
  memset(out, 0, sizeof out), memset(row, 0, sizeof row);
  memset(keys, 0, sizeof keys), memset(float_values, 0, sizeof float_values);

  for (i64 i = 0; i < groups * GROUP; i++) {  // the last query also fills what is left of a group
    const i64 g = i / GROUP, c = i % GROUP / LANES, lane = i % LANES;
    __builtin_prefetch(q->in + (i + 8) * 3 * q->width);
    memcpy(row, q->in + MIN(i, q->count - 1) * 3 * q->width, dim * sizeof(float));
    softmax[g].step[c][lane] = round_row((vec *)row, vectors, keys[0]) / sqrtf(dim);
    softmax[g].peak[c][lane] = -1e30f, softmax[g].mass[c][lane] = 0;
    for (i64 k = 0; k < words; k++) ((int32_t *)in[g][k])[i % GROUP] = keys[0][k];
  }

  for (i64 start = 0; start < q->length; start += STRETCH) {
    const i64 count = MIN(STRETCH, q->length - start);
    for (i64 t = 0; t < count; t++) {
      fetch(q, start + t, STRETCH, row, float_values[t]);
      key_steps[t] = round_row((vec *)row, vectors, keys[t]);
    }
    round_columns((vec *)float_values, count, vectors, (ivec *)values, (vec *)value_steps);
    for (i64 g = 0; g < groups; g++) {
      vec fade[WIDE], steps[WIDE];
      for (i64 t = 0; t < count; t += TALL)
        outer(scores + t, NULL, keys[t], key_steps + t, room / 2, 1, in[g], NULL, words);
      weigh(softmax + g, scores, count, fade, steps);
      for (i64 d = 0; d < dim; d += TALL)
        outer(out[g] + d, fade, values[0] + d, value_steps + d, 1, room, (const void *)scores,
              steps, (count + 1) / 2);
    }
  }

  for (i64 i = 0; i < q->count; i++) {
    const i64 g = i / GROUP;
    const float share = 1 / ((float *)softmax[g].mass)[i % GROUP];
    for (i64 d = 0; d < dim; d++)
      q->out[i * q->width + d] = ((float *)out[g][d])[i % GROUP] * share;
  }
}
