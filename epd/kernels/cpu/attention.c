// Causal attention that reads the paged KV pool in place.
#include "kernels.h"

#define BLOCK 16     // tokens a block
#define STRETCH 256  // tokens scored at a time; a running softmax joins the stretches
#define GROUP 4      // query heads that share one pass over their keys and values
#define RUN 32       // a prompt's rows that attend together

INLINE stored *keys_of(const Pool *l, const i64 *table, i64 kv_head, i64 token) {
  return l->kv + table[token / BLOCK] * l->block_stride + kv_head * l->head_stride +
         token % BLOCK * l->head_dim;
}

void rotate(float *heads, i64 count, i64 dim, const float *cos, const float *sin) {
  for (i64 head = 0; head < count; head++) {
    float *restrict low = heads + head * dim, *restrict high = low + dim / 2;
    for (i64 i = 0; i < dim / 2; i++) {
      float turned = low[i] * cos[i] - high[i] * sin[i];
      high[i] = high[i] * cos[i] + low[i] * sin[i];
      low[i] = turned;
    }
  }
}

static void store(const Pool *l, const float *qkv, const i64 *table, i64 token) {
  const i64 dim = l->head_dim;
  for (i64 head = 0; head < l->kv_heads; head++) {
    const float *key = qkv + (l->heads + head) * dim, *value = key + l->kv_heads * dim;
    stored *restrict slot = keys_of(l, table, head, token);
    for (i64 i = 0; i < dim; i++) slot[i] = narrow(key[i]);
    for (i64 i = 0; i < dim; i++) slot[BLOCK * dim + i] = narrow(value[i]);
  }
}

// scores[g][t] = q[g] . key[start + t], for LANES tokens at a time. What lies past `count` in the
// last block is another request's, and is masked whatever it holds.
INLINE void score(const Pool *l, const float *q, const int group, const i64 *table, i64 kv_head,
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
INLINE void mix(const Pool *l, float *out, const int group, const i64 *table, i64 kv_head,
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

INLINE void attend_sized(const Pool *l, const float *q, float *out, const int group,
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

INLINE void attend(const Pool *l, const float *q, float *out, const int group, const i64 *table,
                   i64 kv_head, i64 context) {
  if (l->head_dim == 64)  // so short that loop overhead would show
    attend_sized(l, q, out, group, table, kv_head, context, 64);
  else
    attend_sized(l, q, out, group, table, kv_head, context, l->head_dim);
}

static void attend_row(const Pool *l, const float *q, float *out, const i64 *table, i64 kv_head,
                       i64 context) {
  const i64 shared = l->heads / l->kv_heads, size = GROUP * l->head_dim;
  for (i64 left = shared; left > 0; left -= GROUP, q += size, out += size) switch (left) {
      case 1: attend(l, q, out, 1, table, kv_head, context); break;
      case 2: attend(l, q, out, 2, table, kv_head, context); break;
      case 3: attend(l, q, out, 3, table, kv_head, context); break;
      default: attend(l, q, out, GROUP, table, kv_head, context);
    }
}

typedef struct {
  const Pool *pool;
  const i64 *table;
  i64 kv_head;
} Pages;

static void fetch_from_pages(const void *source, i64 index, float *key, float *value) {
  const Pages *p = source;
  const i64 dim = p->pool->head_dim;
  const stored *slot = keys_of(p->pool, p->table, p->kv_head, index);
  for (i64 i = 0; i < dim; i += LANES) {
    *(vec *)(key + i) = widen(slot + i);
    *(vec *)(value + i) = widen(slot + BLOCK * dim + i);
  }
}

// Rows are cut into runs at the start of each segment and at multiples of `most`.
// Returns the length of the run that row `r` leads, or 0 if it leads none.
INLINE i64 run_from(const Batch *b, i64 r, i64 most) {
  if (r % most && b->owners[r - 1] == b->owners[r]) return 0;
  i64 end = r + 1;
  while (end < b->rows && end % most && b->owners[end] == b->owners[r]) end++;
  return end - r;
}

void team_attend(Team *team, const Pool *l, const Batch *b, float *qkv, float *out) {
  const i64 dim = l->head_dim, width = (l->heads + 2 * l->kv_heads) * dim;
  const i64 shared = l->heads / l->kv_heads, most = MAX(MIN(RUN, MOST_QUERIES / shared), 1);
  SHARE_OUT(team, r, b->rows) {
    rotate(qkv + r * width, l->heads + l->kv_heads, dim, b->cos + r * dim / 2, b->sin + r * dim / 2);
    store(l, qkv + r * width, b->tables + b->owners[r] * b->table_width, b->indices[r]);
  }

  SHARE_OUT(team, i, b->rows * l->kv_heads) {
    const i64 r = i / l->kv_heads, kv_head = i % l->kv_heads, rows = run_from(b, r, most);
    const Pages pages = {l, b->tables + b->owners[r] * b->table_width, kv_head};
    const float *q = qkv + r * width + kv_head * shared * dim;
    float *o = out + (r * l->heads + kv_head * shared) * dim;
    if (rows == 1) attend_row(l, q, o, pages.table, kv_head, b->indices[r] + 1);
    if (rows <= 1) continue;
    Queries many = {rows * shared, dim, b->indices[r] + rows};
    many.fetch = fetch_from_pages, many.source = &pages;
    for (i64 n = 0; n < many.count; n++) {
      many.in[n] = q + n / shared * width + n % shared * dim;
      many.out[n] = o + (n / shared * l->heads + n % shared) * dim;
      many.last[n] = b->indices[r] + n / shared;
    }
    attend_many(&many);
  }
}

void paged_attention(const Pool *pool, const Batch *batch, float *qkv, float *out, int threads) {
  IN_TEAM(team, threads) team_attend(team, pool, batch, qkv, out);
}
