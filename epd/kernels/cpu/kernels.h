// What the files of the kernels share. ops.py mirrors the structs that it fills.
//
// A function named `team_...` is called by every thread of a team. They divide its work, and it
// returns when all of that is done.
#pragma once
#include <stdlib.h>

#include "team.h"
#include "vector.h"

enum { PLAIN, GELU_TANH, QUICK_GELU, GATED };

typedef struct {
  const void *weight;
  const float *scale, *bias;  // ordered and padded like the weight's outputs, or null
  i64 inputs, outputs;
  i64 activation;  // if GATED, panels alternate between gate and value: y = silu(gate) * value
} Matrix;

// y = activation(norm(x) W' + bias) + residual. `y` may be `residual`.
typedef struct {
  const Matrix *matrix;
  const float *x, *residual;
  float *y;
  i64 rows;
  const Matrix *next;  // the one that the team multiplies by afterwards, or null
  const float *gain;  // of an RMS norm, or null for none
  float eps;
} Product;

i64 scratch_bytes(i64 inputs);  // for each thread
void team_multiply(Team *team, const Product *p, char *scratch);
void normalise(const float *x, const float *gain, float *y, i64 width, float eps);

typedef struct {
  stored *kv;  // one layer: [block, kv_head, 2, BLOCK, head_dim], the first two strided
  i64 block_stride, head_stride, heads, kv_heads, head_dim;
} Pool;

// Row r is token indices[r] of the sequence whose blocks are tables[owners[r]].
typedef struct {
  const float *cos, *sin;
  const i64 *tables, *owners, *indices;
  i64 rows, table_width;
} Batch;

void rotate(float *heads, i64 count, i64 dim, const float *cos, const float *sin);
void team_attend(Team *team, const Pool *pool, const Batch *batch, float *qkv, float *out);

// Many queries that attend to the same keys.
#define MOST_QUERIES 256
typedef struct {
  i64 count, dim, keys;
  const float *in[MOST_QUERIES];
  float *out[MOST_QUERIES];
  int32_t last[MOST_QUERIES];  // the last key that each may see, in rising order
  void (*fetch)(const void *source, i64 index, float *key, float *value);
  const void *source;
} Queries;

void attend_many(const Queries *q);
