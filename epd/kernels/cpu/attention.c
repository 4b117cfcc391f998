// Attention that reads the paged KV pool in place.
//
// Each stretch of keys gives a query a partial result, and these are merged in order. So it makes
// no difference whether one thread takes all of a context, or the threads divide its stretches.
#include "stretch.h"

#define RUN 32         // rows of a sequence that share one pass over its keys and values
#define FEW_ROWS 32    // in a step, for the threads to divide stretches
#define FEW_PASSES 8   // for each thread; with fewer, some threads would idle at the end

// The fields are those of AttentionOptions in ops.py. A `window` of 0 means no window.
typedef struct {
  const float *gains;
  i64 normed_heads, head_dim, rotary_half, window, bidirectional, stores;
  float eps, scale;
} AttentionOp;

// One layer during a step.
typedef struct {
  const AttentionOp *op;
  const Cache *cache;
  stored *kv;
  float *qkv, *out;
  i64 heads, qkv_width;
  i64 shared;  // query heads for each KV head
} Layer;

// One pass over a KV head, for the queries of some consecutive rows of one sequence.
typedef struct {
  i64 row, rows, kv_head;
} Pass;

void rotate(float *heads, i64 count, i64 dim, i64 half, const float *cos, const float *sin) {
  for (i64 head = 0; head < count; head++) {
    float *restrict low = heads + head * dim, *restrict high = low + half;
    for (i64 i = 0; i < half; i++) {
      float turned = low[i] * cos[i] - high[i] * sin[i];
      high[i] = high[i] * cos[i] + low[i] * sin[i];
      low[i] = turned;
    }
  }
}

INLINE Pages pages_of(const Layer *l, i64 row, i64 kv_head) {
  const Cache *c = l->cache;
  return (Pages){l->kv + kv_head * c->head_stride, c->tables + c->owners[row] * c->table_width,
                 c->block_stride, l->op->head_dim};
}

static void store(const Layer *l, i64 row) {
  const i64 dim = l->op->head_dim, kv_heads = l->cache->heads;
  for (i64 head = 0; head < kv_heads; head++) {
    const float *key = l->qkv + row * l->qkv_width + (l->heads + head) * dim;
    const float *value = key + kv_heads * dim;
    const Pages pages = pages_of(l, row, head);
    stored *restrict slot = keys_of(&pages, l->cache->indices[row]);
    for (i64 i = 0; i < dim; i++) slot[i] = narrow(key[i]);
    for (i64 i = 0; i < dim; i++) slot[BLOCK * dim + i] = narrow(value[i]);
  }
}

INLINE i64 first_visible(const Layer *l, i64 row) {
  return l->op->window ? MAX(l->cache->indices[row] + 1 - l->op->window, 0) : 0;
}

INLINE i64 last_visible(const Layer *l, i64 row) {
  return (l->op->bidirectional ? l->cache->last_visible : l->cache->indices)[row];
}

INLINE i64 first_stretch(const Layer *l, Pass p) { return first_visible(l, p.row) / STRETCH; }
INLINE i64 stretches_of(const Layer *l, Pass p) {
  return last_visible(l, p.row + p.rows - 1) / STRETCH + 1 - first_stretch(l, p);
}

// The starts of the first block that the pass reads, and of the block after its last.
INLINE i64 start_of(const Layer *l, Pass p) { return first_visible(l, p.row) / BLOCK * BLOCK; }
INLINE i64 end_of(const Layer *l, Pass p) {
  return (last_visible(l, p.row + p.rows - 1) / BLOCK + 1) * BLOCK;
}

// At most a stretch's worth of blocks, for the tokens from `from` to `to`. The tokens past the end
// of pass `p` are the first of `next`. `list` has room for the blocks and a null.
static Ahead blocks_of(const Layer *l, Pass p, Pass next, i64 from, i64 to, const stored **list) {
  const Pages own = pages_of(l, p.row, p.kv_head), later = pages_of(l, next.row, next.kv_head);
  const i64 end = end_of(l, p), shift = start_of(l, next) - end;
  i64 count = 0;
  for (i64 token = from; token < MIN(to, end_of(l, next) - shift); token += BLOCK)
    list[count++] = token < end ? keys_of(&own, token) : keys_of(&later, token + shift);
  list[count] = NULL;
  return (Ahead){list, 2 * BLOCK * own.dim * sizeof(stored)};
}

// `totals` gets each query's attention to `count` stretches, after the pass's first `skipped`.
// `next` is the pass that this thread is likely to take after this one, and `is_first` says that
// it has taken none before in this round.
static void attend(const Layer *l, Pass p, i64 skipped, i64 count, void *totals, Pass next,
                   int is_first) {
  const i64 dim = l->op->head_dim;
  const Pages pages = pages_of(l, p.row, p.kv_head);
  float terms[p.rows * l->shared][dim] ALIGNED;
  Queries q;
  q.count = p.rows * l->shared, q.terms = terms[0];
  for (i64 row = p.row, n = 0; row < p.row + p.rows; row++)
    for (i64 head = p.kv_head * l->shared; head < (p.kv_head + 1) * l->shared; head++, n++) {
      const float *query = l->qkv + row * l->qkv_width + head * dim;
      for (i64 i = 0; i < dim; i += LANES)
        write_terms(terms[n], i, *(const vec *)(query + i) * l->op->scale);
      q.first[n] = first_visible(l, row), q.last[n] = last_visible(l, row);
      clear_partial(partial_at(totals, n, dim), dim);
    }
  for (i64 i = skipped; i < skipped + count; i++) {
    const i64 start = (first_stretch(l, p) + i) * STRETCH;
    const i64 from = MAX(start, start_of(l, p)), to = MIN(start + STRETCH, end_of(l, p));
    const i64 lead = MIN(STRETCH, end_of(l, p) - start_of(l, p));
    const stored *list[STRETCH / BLOCK + 1];
    if (is_first && i == skipped)  // no earlier stretch has fetched this one
      for (Ahead own = blocks_of(l, p, next, from, from + lead, list); fetch_ahead(&own);) continue;
    const Ahead ahead = blocks_of(l, p, next, from + lead, to + lead, list);
    attend_to_stretch(&pages, &q, start, totals, ahead);
  }
}

static void write_results(const Layer *l, Pass p, const void *totals) {
  const i64 dim = l->op->head_dim;
  for (i64 row = p.row, n = 0; row < p.row + p.rows; row++)
    for (i64 head = p.kv_head * l->shared; head < (p.kv_head + 1) * l->shared; head++, n++) {
      const Partial *total = partial_at(totals, n, dim);
      float *out = l->out + (row * l->heads + head) * dim;
      const float share = 1 / total->mass;
      for (i64 i = 0; i < dim; i += LANES)
        *(vec *)(out + i) = *(const vec *)(total->out + i) * share;
    }
}

// Run i is the rows from starts[i] to starts[i + 1]. Returns the number of runs.
static i64 find_runs(const Layer *l, i64 rows, int32_t *starts) {
  const i64 most = MAX(MIN(RUN, MOST_QUERIES / l->shared), 1), *owners = l->cache->owners;
  i64 runs = 0;
  for (i64 r = 0; r < rows; r++)
    if (!r || owners[r] != owners[r - 1] || r - starts[runs - 1] == most) starts[runs++] = r;
  starts[runs] = rows;
  return runs;
}

// After the last pass, the first comes again.
INLINE Pass pass_at(const Layer *l, const int32_t *starts, i64 runs, i64 i) {
  return (Pass){starts[i % runs], starts[i % runs + 1] - starts[i % runs],
                i / runs % l->cache->heads};
}

i64 attention_workspace_bytes(i64 heads, i64 dim, i64 rows, i64 table_width) {
  const i64 stretches = table_width * BLOCK / STRETCH + 1;
  return rows > FEW_ROWS ? 0 : rows * heads * stretches * partial_bytes(dim);
}

// The partial results of one of a pass's `stretches`.
INLINE Partial *in_workspace(const Layer *l, const Step *step, Pass p, i64 stretch, i64 stretches) {
  const i64 before = (p.kv_head * step->rows + p.row) * stretches + stretch * p.rows;
  return partial_at(step->workspace, before * l->shared, l->op->head_dim);
}

static void divide_stretches(Team *team, const Layer *l, const Step *step, const int32_t *starts,
                             i64 runs, i64 stretches) {
  const i64 passes = runs * l->cache->heads, dim = l->op->head_dim;
  SHARE_OUT(team, i, passes * stretches) {
    const Pass p = pass_at(l, starts, runs, i / stretches);
    if (i % stretches >= stretches_of(l, p)) continue;
    attend(l, p, i % stretches, 1, in_workspace(l, step, p, i % stretches, stretches),
           pass_at(l, starts, runs, i / stretches + 1), team->taken == 1);
  }
  SHARE_OUT(team, i, passes) {
    const Pass p = pass_at(l, starts, runs, i);
    Partial *totals = in_workspace(l, step, p, 0, stretches);
    for (i64 s = 1; s < stretches_of(l, p); s++)
      for (i64 n = 0; n < p.rows * l->shared; n++)
        merge_partial(partial_at(totals, n, dim),
                      partial_at(in_workspace(l, step, p, s, stretches), n, dim), dim);
    write_results(l, p, totals);
  }
}

// The inputs are qkv, cos and sin.
void run_attention(Team *team, const Op *op, const Step *step, char *scratch) {
  const AttentionOp *a = op->arguments;
  const Cache *c = step->caches + op->cache;
  const i64 dim = a->head_dim, heads = op->width / dim, half = a->rotary_half;
  const i64 new_heads = a->stores ? c->heads : 0;
  const float *cos = step->buffers[op->in[1]], *sin = step->buffers[op->in[2]];
  const Layer l = {a, c, (stored *)c->pool + op->layer * c->layer_stride, step->buffers[op->in[0]],
                   step->buffers[op->out], heads, (heads + 2 * new_heads) * dim, heads / c->heads};

  SHARE_OUT(team, r, step->rows) {
    float *row = l.qkv + r * l.qkv_width;
    for (i64 at = 0; at < a->normed_heads * dim; at += dim)
      normalise(row + at, a->gains + at, row + at, dim, a->eps);
    rotate(row, heads + new_heads, dim, half, cos + r * half, sin + r * half);
    if (a->stores) store(&l, r);
  }

  int32_t starts[step->rows + 1];
  const i64 runs = find_runs(&l, step->rows, starts), passes = runs * c->heads;
  if (team->threads > 1 && step->rows <= FEW_ROWS && passes < FEW_PASSES * team->threads) {
    i64 stretches = 0;
    for (i64 i = 0; i < runs; i++)
      stretches = MAX(stretches, stretches_of(&l, pass_at(&l, starts, runs, i)));
    if (stretches > 1) return divide_stretches(team, &l, step, starts, runs, stretches);
  }
  SHARE_OUT(team, i, passes) {
    const Pass p = pass_at(&l, starts, runs, i);
    char totals[p.rows * l.shared * partial_bytes(dim)] ALIGNED;
    const Pass next = pass_at(&l, starts, runs, i + 1);
    attend(&l, p, 0, stretches_of(&l, p), totals, next, team->taken == 1);
    write_results(&l, p, totals);
  }
}
