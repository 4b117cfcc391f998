// What flash.c shares with flash_integer.c, which multiplies the same operands as 16-bit integers.
#pragma once
#include "kernels.h"
#include "pairs.h"

#define GROUP (WIDE * LANES)  // queries that are scored at a time

// Queries of one head that attend to the same run of rows. The rows of `in` and `keys` are those of
// qkv, and so 3 * width apart.
typedef struct {
  const float *in, *keys;
  float *out;
  i64 count, length, width, dim;
} Queries;

// Copy one row's key and value, and prefetch those of the row that is `lead` further on.
INLINE void fetch(const Queries *q, i64 index, i64 lead, float *key, float *value) {
  const float *row = q->keys + index * 3 * q->width;
  for (i64 i = 0; i < q->dim; i += 16) {  // rows lie too far apart for the hardware to follow
    __builtin_prefetch(row + lead * 3 * q->width + i, 0, 2);
    __builtin_prefetch(row + (lead * 3 + 1) * q->width + i, 0, 2);
  }
  memcpy(key, row, q->dim * sizeof(float));
  memcpy(value, row + q->width, q->dim * sizeof(float));
}

void attend_in_integers(const Queries *q);
