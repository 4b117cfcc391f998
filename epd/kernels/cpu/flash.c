// A vision tower's attention, as two matrix products around a running softmax.
//
// Each lane of a vector holds another query. So the softmax needs no sum across a vector. Keys and
// values are read one number at a time, so they need no packing, and any head size will do.
#include "flash.h"

#define STRETCH 48        // keys at a time; with their values they stay in the first-level cache
#define MOST_QUERIES 256  // that share one pass over the keys and values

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
INLINE void weigh(Softmax *s, vec (*scores)[WIDE], i64 count, vec fade[WIDE]) {
  vec top[WIDE];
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

static void attend(const Queries *q) {
  const float scale = 1 / sqrtf(q->dim);
  const i64 dim = q->dim, padded = (dim + TALL - 1) / TALL * TALL;
  const i64 groups = (q->count + GROUP - 1) / GROUP;
  vec in[groups][dim][WIDE] ALIGNED, out[groups][padded][WIDE] ALIGNED;
  vec scores[STRETCH][WIDE] ALIGNED;
  const i64 room = (padded / (2 * LANES) + 1) * 2 * LANES;
  float keys[STRETCH][room] ALIGNED, values[STRETCH][room] ALIGNED;
  Softmax softmax[groups];
  memset(out, 0, sizeof out), memset(keys, 0, sizeof keys), memset(values, 0, sizeof values);

  for (i64 i = 0; i < groups * GROUP; i++) {  // the last query also fills what is left of a group
    const i64 g = i / GROUP, c = i % GROUP / LANES, lane = i % LANES;
    const float *query = q->in + MIN(i, q->count - 1) * 3 * q->width;
    for (i64 d = 0; d < dim; d++) ((float *)in[g][d])[i % GROUP] = query[d] * scale;
    softmax[g].peak[c][lane] = -1e30f, softmax[g].mass[c][lane] = 0;
  }
  for (i64 g = 0; g < groups; g++) fold_rows(in[g][0], dim, WIDE);

  for (i64 start = 0; start < q->length; start += STRETCH) {
    const i64 count = MIN(STRETCH, q->length - start);
    for (i64 t = 0; t < count; t++) fetch(q, start + t, STRETCH, keys[t], values[t]);
    for (i64 t = 0; t < count; t++) fold_within(keys[t], dim);
    fold_rows((vec *)values, count, room / LANES);
    for (i64 g = 0; g < groups; g++) {
      vec fade[WIDE];
      for (i64 t = 0; t < count; t += TALL) outer(scores + t, NULL, keys[t], room, 1, in[g], dim);
      weigh(softmax + g, scores, count, fade);
      fold_rows(scores[0], count, WIDE);
      for (i64 d = 0; d < dim; d += TALL)
        outer(out[g] + d, fade, values[0] + d, 1, room, scores, count);
    }
  }

  for (i64 i = 0; i < q->count; i++) {
    const i64 g = i / GROUP;
    const float share = 1 / ((float *)softmax[g].mass)[i % GROUP];
    for (i64 d = 0; d < dim; d++)
      q->out[i * q->width + d] = ((float *)out[g][d])[i % GROUP] * share;
  }
}

// `qkv` is [row, 3, head, dim]. A row attends within its run, and run i ends before ends[i].
void vision_attention(float *qkv, const float *cos, const float *sin, float *out, const i64 *ends,
                      i64 runs, i64 heads, i64 dim, int in_integers, int threads) {
  const i64 width = heads * dim, half = dim / 2;
  void (*const run)(const Queries *) = in_integers ? attend_in_integers : attend;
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
        for (i64 first = start; first < ends[i]; first += MOST_QUERIES)
          run(&(Queries){qkv + first * 3 * width + head * dim,
                         qkv + (start * 3 + 1) * width + head * dim,
                         out + first * width + head * dim, MIN(MOST_QUERIES, ends[i] - first),
                         ends[i] - start, width, dim});
    }
  }
}
