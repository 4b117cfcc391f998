// A decoder's layers in one call. A step of one token is hundreds of products of a few microseconds
// each, and Python would take longer to start them than they take to run.
#include "kernels.h"

typedef struct {
  const float *attention_norm, *head_gains, *mlp_norm;
  const Matrix *qkv, *out, *gated, *down;
} Layer;

// `pool` is the first layer's. Returns 0, or 1 if memory ran out.
int run_layers(const Layer *layers, i64 count, const Pool *pool, i64 layer_stride,
               const Batch *batch, float *x, float eps, int threads) {
  const i64 rows = batch->rows, dim = pool->head_dim, rotated = pool->heads + pool->kv_heads;
  const i64 qkv_width = layers->qkv->outputs, inner = MAX(layers->down->inputs, pool->heads * dim);
  const i64 each = scratch_bytes(MAX(inner, layers->qkv->inputs));
  char *memory = aligned_alloc(64, threads * each + (rows * (qkv_width + inner) / 16 + 1) * 64);
  if (!memory) return 1;
  float *qkv = (float *)(memory + threads * each), *hidden = qkv + rows * qkv_width;

  IN_TEAM(team, threads) {
    char *scratch = memory + team->thread * each;
    Pool own = *pool;
    for (const Layer *l = layers; l < layers + count; l++, own.kv += layer_stride) {
      const Product project = {l->qkv, x, NULL, qkv, rows, l->out, l->attention_norm, eps};
      team_multiply(team, &project, scratch);
      if (l->head_gains) {
        SHARE_OUT(team, i, rows * rotated) {
          float *head = qkv + i / rotated * qkv_width + i % rotated * dim;
          normalise(head, l->head_gains + i % rotated * dim, head, dim, eps);
        }
      }
      team_attend(team, &own, batch, qkv, hidden);
      const Product rest[] = {
          {l->out, hidden, x, x, rows, l->gated},
          {l->gated, x, NULL, hidden, rows, l->down, l->mlp_norm, eps},
          {l->down, hidden, x, x, rows, l + 1 < layers + count ? l[1].qkv : NULL},
      };
      for (int i = 0; i < 3; i++) team_multiply(team, rest + i, scratch);
    }
  }
  free(memory);
  return 0;
}
