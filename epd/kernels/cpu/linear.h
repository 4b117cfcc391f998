// The parts of a matrix product, for the operations that put them together in their own way.
//
// W is packed as [panel][in / DEPTH][LANES][DEPTH]: a panel holds LANES outputs, and is read front
// to back. A tile is PANELS panels, so that a thread streams from several places at once, which
// memory serves faster than one. Each output sums its inputs in the same order whatever the batch.
#pragma once
#include "dot.h"
#include "kernels.h"

#define PANELS 4
#define STEP (4 * DEPTH)  // inputs for each turn of the inner loop; rows are padded to whole steps
#define MOST_ROWS 192     // in a block

enum { PLAIN, GELU_TANH, QUICK_GELU, SILU, SIGMOID };

INLINE vec activated(vec y, i64 activation) {
  switch (activation) {
    case GELU_TANH:  // (1 + tanh(u)) / 2 is the logistic function of 2u
      return gate(y, y * (1.5957691f + 1.5957691f * 0.044715f * y * y));
    case QUICK_GELU: return gate(y, 1.702f * y);
    case SILU: return gate(y, y);
    case SIGMOID: return gate(splat(1), y);
    default: return y;
  }
}

// What a matrix has besides its values, if it is in one of the formats of quantized.c.
typedef struct {
  const void *scales;    // [tile][group][PANELS][LANES]
  const int8_t *zeros;   // the same, or null for the format's own
  const int32_t *order;  // stored column k multiplies input order[k]; if null, input k
  i64 format, scale_type;
  i64 depth, groups, span, spans_in_group;  // `depth` and `span` count inputs, in multiples of 8
  i64 tile_bytes;
} Quantization;

enum { SHORTS = 1, BYTES, NIBBLES };  // the formats of spans.h

typedef struct {
  const void *weight;
  const float *scale, *bias;  // ordered and padded like the weight's outputs, or null
  const Quantization *quantization;  // or null, if the weights are of this build's own type
  const int8_t *span_scales;  // of bytes and nibbles: [tile][span][PANELS][LANES]
  const float *factors;       // of those too: they multiply the inputs, and divided the weights
  i64 inputs, outputs, activation;
  i64 gated;  // if so, panels alternate between gate and value: y = activation(gate) * value
  i64 integers;  // one of the formats of spans.h, or 0
} Matrix;

// y = activation(norm(x) W' + bias) + residual. `y` may be `residual`.
typedef struct {
  const Matrix *matrix;
  const float *x, *residual;
  float *y;
  const float *gain;  // of an RMS norm, or null for none
  float eps;
  const int32_t *x_rows;  // row r of y comes from row x_rows[r] of x; if null, from row r
} Product;

// A thread's own copy of some rows of x, as the products read them: normalised, converted, padded.
typedef struct {
  input *x;
  i64 first, rows, depth, stride;
  float scales[MOST_ROWS];
  char *spare;  // what is left of the scratch memory
} Block;

INLINE i64 depth_of(const Matrix *m) { return (m->inputs + STEP - 1) / STEP * STEP; }
INLINE i64 tile_outputs(const Matrix *m) { return PANELS * LANES / (m->gated ? 2 : 1); }
INLINE i64 tiles_of(const Matrix *m) { return (m->outputs - 1) / tile_outputs(m) + 1; }

// A panel of integers has so many inputs with its padding, and so many 32-bit words in each lane.
INLINE i64 integer_depth(const Matrix *m) { return (m->inputs + 31) / 32 * 32; }
INLINE i64 integer_words(const Matrix *m) { return integer_depth(m) >> m->integers; }

INLINE const weight *tile_at(const Matrix *m, i64 tile) {
  if (m->integers) return (const weight *)((ivec *)m->weight + tile * integer_words(m) * PANELS);
  if (m->quantization)
    return (const weight *)((char *)m->weight + tile * m->quantization->tile_bytes);
  return (const weight *)m->weight + tile * depth_of(m) * PANELS * LANES;
}

// The rows of y lie too far apart for the hardware to fetch them by itself.
INLINE void prefetch_outputs(const Product *p, i64 row, i64 tile) {
  const i64 columns = tile_outputs(p->matrix);
  const i64 at = row * p->matrix->outputs + tile * columns;
  for (i64 i = 0; i < columns; i += 16) {
    __builtin_prefetch(p->y + at + i, 1);
    if (p->residual) __builtin_prefetch(p->residual + at + i);
  }
}

i64 block_rows(i64 inputs);     // the most that a block of such rows may have
i64 scratch_bytes(i64 inputs);  // what `fill_block` needs

void fill_block(Block *b, const Product *p, i64 first, i64 rows, char *scratch);

// Write one tile's outputs for the block's rows. Meanwhile fetch `next`, this thread's next tile.
void multiply_tile(const Product *p, const Block *b, i64 tile, const weight *next);

// The same two steps for a quantised matrix. The sums, [row][PANELS], still lack the bias.
void fill_quantized_block(Block *b, const Product *p, i64 first, i64 rows, char *scratch);
void sum_quantized_tile(const Matrix *m, const Block *b, i64 tile, const void *next, vec *y);

// And for a matrix of integers.
i64 integer_row_bytes(const Matrix *m);
void fill_integer_block(Block *b, const Product *p, i64 first, i64 rows, char *scratch);
void multiply_integer_tile(const Product *p, const Block *b, i64 tile, const void *next);

// Scale the sums, [row][PANELS], add the bias, activate, add the residual, and write them.
void finish_rows(const Product *p, i64 first, i64 rows, i64 tile, vec *y);

// Whenever this thread waits for the others, it will fetch the start of its share of `m`.
void prefetch_while_waiting(Team *team, const Matrix *m);
