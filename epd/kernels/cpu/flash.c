// Attention for many queries at once, as two matrix products around a running softmax.
//
// Each lane of a vector holds another query. So the softmax needs no sum across a vector. Keys and
// values are read one number at a time, so they need no packing, and any head size will do.
#include "kernels.h"

#define WIDE (LANES == 16 ? 4 : 2)  // vectors of queries
#define GROUP (WIDE * LANES)
#define TALL 6  // TALL * WIDE vectors of sums stay in registers
#define STRETCH 48  // keys at a time; with their values they stay in the first-level cache

// Where the CPU multiplies pairs of bfloat16, both operands of a product are folded into such
// pairs. A lane then holds two neighbouring terms of a sum.
#if defined(MULTIPLIES_BFLOAT16)
#define TERMS 2
INLINE vec add_terms(vec sum, float a, vec b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)b, (__m512bh)_mm512_set1_ps(a));
}
#else
#define TERMS 1
INLINE vec add_terms(vec sum, float a, vec b) { return add_product(sum, splat(a), b); }
#endif

INLINE vec pair(vec even, vec odd) {
  return (vec)(((uvec)even + 0x8000) >> 16 | (((uvec)odd + 0x8000) & 0xffff0000));
}

// Row n becomes the pairs of rows 2n and 2n + 1. A row has `width` vectors.
INLINE void fold_rows(vec *rows, i64 count, i64 width) {
  if (TERMS == 1) return;
  for (i64 n = 0; n < count; n += 2)
    for (i64 c = 0; c < width; c++)
      rows[n / 2 * width + c] =
          pair(rows[n * width + c], n + 1 < count ? rows[(n + 1) * width + c] : splat(0));
}

// Fold neighbouring numbers within one row. The row is padded to whole pairs of vectors.
INLINE void fold_within(float *row, i64 count) {
  if (TERMS == 1) return;
  row[count] = 0;
  for (i64 i = 0; i < count; i += 2 * LANES) {
    const vec low = *(vec *)(row + i), high = *(vec *)(row + i + LANES);
    *(vec *)(row + i / 2) = pair(__builtin_shuffle(low, high, LANE_IDS * 2),
                                 __builtin_shuffle(low, high, LANE_IDS * 2 + 1));
  }
}

typedef struct {
  vec peak[WIDE], mass[WIDE];
  ivec first[WIDE], last[WIDE];
} Softmax;

// out[n] = out[n] * fade + the sum over k of a[n][k] * b[k], for TALL values of n.
INLINE void outer(vec (*out)[WIDE], const vec *fade, const float *a, i64 n_stride, i64 k_stride,
                  const vec (*b)[WIDE], i64 depth) {
  vec sums[TALL][WIDE];
  UNROLL for (int n = 0; n < TALL; n++)
    UNROLL for (int c = 0; c < WIDE; c++) sums[n][c] = fade ? out[n][c] * fade[c] : splat(0);
#pragma GCC unroll 4
  for (i64 k = 0; k < (depth + TERMS - 1) / TERMS; k++)
    UNROLL for (int n = 0; n < TALL; n++)
      UNROLL for (int c = 0; c < WIDE; c++)
        sums[n][c] = add_terms(sums[n][c], a[n * n_stride + k * k_stride], b[k][c]);
  UNROLL for (int n = 0; n < TALL; n++)
    UNROLL for (int c = 0; c < WIDE; c++) out[n][c] = sums[n][c];
}

// Turn scores into weights. `fade` gets the factor by which the earlier stretches must shrink.
INLINE void weigh(Softmax *s, vec (*scores)[WIDE], i64 start, i64 count, vec fade[WIDE]) {
  vec top[WIDE];
  if (start + count - 1 > s->last[0][0])
    for (i64 t = 0; t < count; t++)
      UNROLL for (int c = 0; c < WIDE; c++)
        scores[t][c] = choose(s->last[c] < (int32_t)(start + t), splat(-INFINITY), scores[t][c]);
  if (start < s->first[WIDE - 1][LANES - 1])
    for (i64 t = 0; t < count; t++)
      UNROLL for (int c = 0; c < WIDE; c++)
        scores[t][c] = choose(s->first[c] > (int32_t)(start + t), splat(-INFINITY), scores[t][c]);
  UNROLL for (int c = 0; c < WIDE; c++) top[c] = s->peak[c];
  for (i64 t = 0; t < count; t++)
    UNROLL for (int c = 0; c < WIDE; c++) top[c] = larger(top[c], scores[t][c]);
  UNROLL for (int c = 0; c < WIDE; c++) {
    fade[c] = exponential(s->peak[c] - top[c]);
    vec mass = s->mass[c] * fade[c];
    for (i64 t = 0; t < count; t++) mass += scores[t][c] = exponential(scores[t][c] - top[c]);
    s->mass[c] = mass, s->peak[c] = top[c];
  }
}

#define ALIGNED __attribute__((aligned(64)))

void attend_many(const Queries *q) {
  const i64 dim = q->dim, padded = (dim + TALL - 1) / TALL * TALL;
  const i64 groups = (q->count + GROUP - 1) / GROUP;
  vec in[groups][dim][WIDE] ALIGNED, out[groups][padded][WIDE] ALIGNED;
  vec scores[STRETCH][WIDE] ALIGNED;
  const i64 room = (padded / (2 * LANES) + 1) * 2 * LANES;
  float keys[STRETCH][room] ALIGNED, values[STRETCH][room] ALIGNED;
  Softmax softmax[groups];
  memset(out, 0, sizeof out), memset(keys, 0, sizeof keys), memset(values, 0, sizeof values);

  for (i64 i = 0; i < groups * GROUP; i++) {  // the last query also fills what is left of a group
    const i64 g = i / GROUP, c = i % GROUP / LANES, lane = i % LANES, own = MIN(i, q->count - 1);
    for (i64 d = 0; d < dim; d++) ((float *)in[g][d])[i % GROUP] = q->in[own][d] * q->scale;
    // The peak starts finite: a window may hide a query's first stretch, and inf - inf is NaN.
    softmax[g].peak[c][lane] = -1e30f, softmax[g].mass[c][lane] = 0;
    softmax[g].first[c][lane] = q->first[own], softmax[g].last[c][lane] = q->last[own];
  }
  for (i64 g = 0; g < groups; g++) fold_rows(in[g][0], dim, WIDE);

  const i64 end = q->last[q->count - 1] + 1;
  for (i64 start = q->first[0]; start < end; start += STRETCH) {
    const i64 count = MIN(STRETCH, end - start);
    for (i64 t = 0; t < count; t++) q->fetch(q->source, start + t, keys[t], values[t]);
    for (i64 t = 0; t < count; t++) fold_within(keys[t], dim);
    fold_rows((vec *)values, count, room / LANES);
    for (i64 g = 0; g < groups; g++) {
      if (start > softmax[g].last[WIDE - 1][LANES - 1]) continue;
      vec fade[WIDE];
      for (i64 t = 0; t < count; t += TALL) outer(scores + t, NULL, keys[t], room, 1, in[g], dim);
      weigh(softmax + g, scores, start, count, fade);
      fold_rows(scores[0], count, WIDE);
      for (i64 d = 0; d < dim; d += TALL)
        outer(out[g] + d, fade, values[0] + d, 1, room, scores, count);
    }
  }

  for (i64 i = 0; i < q->count; i++) {
    const i64 g = i / GROUP;
    const float share = 1 / ((float *)softmax[g].mass)[i % GROUP];
    for (i64 d = 0; d < dim; d++) q->out[i][d] = ((float *)out[g][d])[i % GROUP] * share;
  }
}

typedef struct {
  const float *keys;
  i64 width, dim;
} Run;

static void fetch_from_run(const void *source, i64 index, float *key, float *value) {
  const Run *run = source;
  const float *row = run->keys + index * 3 * run->width;
  for (i64 i = 0; i < run->dim; i += 16) {  // rows lie too far apart for the hardware to follow
    __builtin_prefetch(row + STRETCH * 3 * run->width + i, 0, 2);
    __builtin_prefetch(row + (STRETCH * 3 + 1) * run->width + i, 0, 2);
  }
  memcpy(key, row, run->dim * sizeof(float));
  memcpy(value, row + run->width, run->dim * sizeof(float));
}

// `qkv` is [row, 3, head, dim]. A row attends within its run, and run i ends before ends[i].
void vision_attention(float *qkv, const float *cos, const float *sin, float *out, const i64 *ends,
                      i64 runs, i64 heads, i64 dim, int threads) {
  const i64 width = heads * dim, half = dim / 2;
#pragma omp parallel num_threads(threads)
  {
    if (cos) {
#pragma omp for
      for (i64 r = 0; r < ends[runs - 1]; r++)
        rotate(qkv + r * 3 * width, 2 * heads, dim, half, cos + r * half, sin + r * half);
    }
    for (i64 i = 0, start = 0; i < runs; start = ends[i++]) {
#pragma omp for schedule(dynamic) collapse(2) nowait
      for (i64 head = 0; head < heads; head++)
        for (i64 first = start; first < ends[i]; first += MOST_QUERIES) {
          const Run run = {qkv + (start * 3 + 1) * width + head * dim, width, dim};
          Queries q = {MIN(MOST_QUERIES, ends[i] - first), dim, 1 / sqrtf(dim)};
          q.fetch = fetch_from_run, q.source = &run;
          for (i64 n = 0; n < q.count; n++) {
            q.in[n] = qkv + (first + n) * 3 * width + head * dim;
            q.out[n] = out + (first + n) * width + head * dim;
            q.last[n] = ends[i] - start - 1;
          }
          attend_many(&q);
        }
    }
  }
}
