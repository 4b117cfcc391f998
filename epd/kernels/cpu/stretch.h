// What attention.c asks of stretch.c: the attention of some queries to one stretch of their keys.
#pragma once
#include "kernels.h"
#include "pairs.h"

#define BLOCK 16     // tokens in a block of the pool
#define STRETCH 128  // tokens; a stretch starts at a multiple of this
#define MOST_QUERIES 256

// One KV head of one sequence. A block is [2, BLOCK, dim]: the keys, and then the values.
typedef struct {
  stored *kv;
  const i64 *table;
  i64 block_stride, dim;
} Pages;

INLINE stored *keys_of(const Pages *p, i64 token) {
  return p->kv + p->table[token / BLOCK] * p->block_stride + token % BLOCK * p->dim;
}

// The blocks of a sequence lie far apart, where no hardware prefetcher follows. So every loop over
// a stretch fetches a little of the blocks that this thread reads a stretch's length later.
typedef struct {
  const stored *const *blocks;  // those that are left, and then a null
  i64 block_bytes;
  const char *at, *block_end;
} Ahead;

// Returns whether anything was left to fetch.
INLINE int fetch_ahead(Ahead *a) {
  if (a->at >= a->block_end) {
    if (!*a->blocks) return 0;
    a->at = (const char *)*a->blocks++, a->block_end = a->at + a->block_bytes;
  }
  // So much that the fetches spread over the whole of a stretch, whose loops are shorter if wider.
  UNROLL for (int line = 0; line < (LANES == 16 ? 2 : 1); line++, a->at += 64)
    __builtin_prefetch(a->at, 0, 2);
  return 1;
}

typedef struct {
  i64 count;
  const float *terms;  // [query][dim], scaled, and written by `write_terms`
  int32_t first[MOST_QUERIES], last[MOST_QUERIES];  // each query's visible keys; neither list falls
} Queries;

// One query's attention to some of its keys. A key's weight is e^(score - peak).
typedef struct {
  float peak, mass;     // the highest score, and the sum of the weights
  float out[] ALIGNED;  // the sum of the weighted values
} Partial;

INLINE i64 partial_bytes(i64 dim) { return sizeof(Partial) + dim * sizeof(float); }
INLINE Partial *partial_at(const void *partials, i64 n, i64 dim) {
  return (Partial *)((char *)partials + n * partial_bytes(dim));
}

void clear_partial(Partial *total, i64 dim);
void merge_partial(Partial *total, const Partial *part, i64 dim);

// Merge the stretch that begins at `start` into `totals`, which has a Partial for each query.
void attend_to_stretch(const Pages *pages, const Queries *q, i64 start, void *totals, Ahead ahead);
