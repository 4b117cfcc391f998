// Causal attention that reads the paged KV pool in place.
#include "vector.h"

#define BLOCK 16     // tokens a block
#define STRETCH 256  // tokens scored at a time; a running softmax joins the stretches
#define GROUP 4      // query heads that share one pass over their keys and values

typedef struct {
  stored *kv;  // one layer: [block, kv_head, 2, BLOCK, head_dim], the first two strided
  i64 block_stride, head_stride, heads, kv_heads, head_dim;
} Layer;

INLINE stored *keys_of(const Layer *l, const i64 *table, i64 kv_head, i64 token) {
  return l->kv + table[token / BLOCK] * l->block_stride + kv_head * l->head_stride +
         token % BLOCK * l->head_dim;
}

static void rotate_and_store(const Layer *l, float *qkv, const float *cos, const float *sin,
                             const i64 *table, i64 token) {
  const i64 dim = l->head_dim, half = dim / 2;
  for (i64 head = 0; head < l->heads + l->kv_heads; head++) {
    float *restrict low = qkv + head * dim, *restrict high = low + half;
    for (i64 i = 0; i < half; i++) {
      float turned = low[i] * cos[i] - high[i] * sin[i];
      high[i] = high[i] * cos[i] + low[i] * sin[i];
      low[i] = turned;
    }
  }
  for (i64 head = 0; head < l->kv_heads; head++) {
    const float *key = qkv + (l->heads + head) * dim, *value = key + l->kv_heads * dim;
    stored *restrict slot = keys_of(l, table, head, token);
    for (i64 i = 0; i < dim; i++) slot[i] = narrow(key[i]);
    for (i64 i = 0; i < dim; i++) slot[BLOCK * dim + i] = narrow(value[i]);
  }
}

// scores[g][t] = q[g] . key[start + t], for LANES tokens at a time. What lies past `count` in the
// last block is another request's, and is masked whatever it holds.
INLINE void score(const Layer *l, const float *q, const int group, const i64 *table, i64 kv_head,
                  i64 start, i64 count, const i64 dim, float scores[GROUP][STRETCH]) {
  const float scale = 1 / sqrtf(dim);
  for (i64 t = 0; t < count; t += LANES) {
    const stored *keys = keys_of(l, table, kv_head, start + t);
    // Blocks lie far apart, where no hardware prefetcher follows.
    const stored *next = keys_of(l, table, kv_head, start + MIN(t + BLOCK, count - 1));
    vec products[GROUP][LANES];
    for (int j = 0; j < LANES; j++) {
      vec sums[GROUP] = {0};
      for (i64 i = 0; i < dim; i += 64 / sizeof(stored)) {
        __builtin_prefetch(next + j * dim + i);
        __builtin_prefetch(keys + (BLOCK + j) * dim + i, 0, 2);
      }
      for (i64 i = 0; i < dim; i += LANES) {
        vec key = widen(keys + j * dim + i);
        UNROLL for (int g = 0; g < group; g++) sums[g] += key * *(const vec *)(q + g * dim + i);
      }
      UNROLL for (int g = 0; g < group; g++) products[g][j] = sums[g];
    }
    ivec valid = LANE_IDS < (int32_t)(count - t);
    for (int g = 0; g < group; g++)
      *(vec *)(scores[g] + t) = choose(valid, totals(products[g]) * scale, splat(-INFINITY));
  }
}

// out[g][i...] += sum over t of weights[g][t] * value[start + t][i...], for `width` vectors.
INLINE void mix(const Layer *l, float *out, const int group, const i64 *table, i64 kv_head,
                i64 start, i64 count, const i64 dim, i64 i, const int width,
                float weights[GROUP][STRETCH]) {
  vec sums[GROUP][4] = {0};
  for (i64 first = 0; first < count; first += BLOCK) {
    const stored *values = keys_of(l, table, kv_head, start + first) + BLOCK * dim + i;
    for (i64 t = first; t < MIN(first + BLOCK, count); t++, values += dim)
      UNROLL for (int c = 0; c < width; c++) {
        vec value = widen(values + c * LANES);
        UNROLL for (int g = 0; g < group; g++) sums[g][c] += weights[g][t] * value;
      }
  }
  UNROLL for (int g = 0; g < group; g++)
    UNROLL for (int c = 0; c < width; c++) *(vec *)(out + g * dim + i + c * LANES) += sums[g][c];
}

INLINE void attend_sized(const Layer *l, const float *q, float *out, const int group,
                         const i64 *table, i64 kv_head, i64 context, const i64 dim) {
  float scores[GROUP][STRETCH] __attribute__((aligned(64))), peak[GROUP], mass[GROUP] = {0};
  for (int g = 0; g < group; g++) peak[g] = -INFINITY;
  memset(out, 0, group * dim * sizeof(float));

  for (i64 start = 0; start < context; start += STRETCH) {
    const i64 count = MIN(STRETCH, context - start);
    score(l, q, group, table, kv_head, start, count, dim, scores);
    for (int g = 0; g < group; g++) {
      vec *row = (vec *)scores[g], peaks = splat(peak[g]), masses = splat(0);
      for (i64 v = 0; v * LANES < count; v++) peaks = larger(peaks, row[v]);
      const float top = largest(peaks), fade = exponential(splat(peak[g] - top))[0];
      for (i64 v = 0; v * LANES < count; v++) masses += row[v] = exponential(row[v] - top);
      for (i64 i = 0; i < dim; i++) out[g * dim + i] *= fade;
      mass[g] = mass[g] * fade + total(masses);
      peak[g] = top;
    }
    const int width = LANES == 16 ? 4 : 2;
    i64 i = 0;
    for (; i + width * LANES <= dim; i += width * LANES)
      mix(l, out, group, table, kv_head, start, count, dim, i, width, scores);
    for (; i < dim; i += LANES) mix(l, out, group, table, kv_head, start, count, dim, i, 1, scores);
  }
  for (int g = 0; g < group; g++)
    for (i64 i = 0; i < dim; i++) out[g * dim + i] /= mass[g];
}

INLINE void attend(const Layer *l, const float *q, float *out, const int group, const i64 *table,
                   i64 kv_head, i64 context) {
  if (l->head_dim == 64)  // so short that loop overhead would show
    attend_sized(l, q, out, group, table, kv_head, context, 64);
  else
    attend_sized(l, q, out, group, table, kv_head, context, l->head_dim);
}

// Row r is token indices[r] of the sequence whose blocks are tables[owners[r]].
void paged_attention(const Layer *l, float *qkv, const float *cos, const float *sin, float *out,
                     i64 rows, const i64 *tables, i64 table_width, const i64 *owners,
                     const i64 *indices, int threads) {
  const i64 dim = l->head_dim, width = (l->heads + 2 * l->kv_heads) * dim;
  const i64 shared = l->heads / l->kv_heads, groups = (shared + GROUP - 1) / GROUP;
  for (i64 r = 0; r < rows; r++)
    rotate_and_store(l, qkv + r * width, cos + r * dim / 2, sin + r * dim / 2,
                     tables + owners[r] * table_width, indices[r]);

#pragma omp parallel for num_threads(threads) schedule(dynamic) collapse(3)
  for (i64 kv_head = 0; kv_head < l->kv_heads; kv_head++)
    for (i64 r = 0; r < rows; r++)
      for (i64 g = 0; g < groups; g++) {
        const i64 head = kv_head * shared + g * GROUP, context = indices[r] + 1;
        const i64 *table = tables + owners[r] * table_width;
        const float *q = qkv + r * width + head * dim;
        float *o = out + (r * l->heads + head) * dim;
        switch (shared - g * GROUP) {
          case 1: attend(l, q, o, 1, table, kv_head, context); break;
          case 2: attend(l, q, o, 2, table, kv_head, context); break;
          case 3: attend(l, q, o, 3, table, kv_head, context); break;
          default: attend(l, q, o, GROUP, table, kv_head, context);
        }
      }
}
