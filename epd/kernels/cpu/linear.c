// y = x W' on packed weights, with the norm that comes before it and the activation after.
#include "linear.h"

// Rows that one pass over a tile takes. Widening float16 takes Intel's AVX-512 as long as two
// multiply-adds, so there each widened vector serves twice as many rows.
#if LANES == 16 && defined(STORE_FLOAT16) && !defined(WEIGHTS_INT8)
#define ROWS 12
#else
#define ROWS 6
#endif
#define BLOCK_BYTES (320 << 10)  // a block of x of this size stays in the second-level cache
#define FEWEST_ROWS 24  // in a block; with fewer, the weights would be read too often
#define WANTED_BYTES (256 << 10)  // how much of the next matrix a waiting thread prefetches
// How far ahead a product of one or two rows fetches its weights, and into which cache. These
// were the best on a Zen 4 and on a Zen 3.
#define LEAD_BYTES (LANES == 16 ? 1536 : 384)
#define LEAD_LOCALITY (LANES == 16 ? 2 : 3)

int panel_width(void) { return LANES; }
int panel_depth(void) { return DEPTH; }
int panel_step(void) { return STEP; }
int tile_panels(void) { return PANELS; }

// An odd number of cache lines, so that the rows do not compete for the same sets of the cache.
static i64 stride_of(i64 inputs) { return ((inputs * sizeof(input) + 63) / 64 | 1) * 64; }

static i64 rows_that_fit(i64 stride) {
  return MIN(MAX(BLOCK_BYTES / stride / ROWS * ROWS, FEWEST_ROWS), MOST_ROWS);
}

i64 block_rows(i64 inputs) { return rows_that_fit(stride_of(inputs)); }

// A quantised matrix needs up to five bytes for an input, where a dense one may need only two.
// That also leaves room for a tile of nibbles as bytes.
i64 scratch_bytes(i64 inputs) {
  return 3 * (MAX(BLOCK_BYTES, FEWEST_ROWS * stride_of(inputs)) + (inputs / 16 + 2) * 64);
}

void normalise(const float *x, const float *gain, float *y, i64 width, float eps) {
  vec squares = splat(0);
  i64 i = 0;
  for (; i + LANES <= width; i += LANES) squares += *(const vec *)(x + i) * *(const vec *)(x + i);
  for (; i < width; i++) squares[0] += x[i] * x[i];
  const float scale = 1 / sqrtf(total(squares) / width + eps);
  for (i = 0; i < width; i++) y[i] = x[i] * scale * gain[i];
}

void fill_block(Block *b, const Product *p, i64 first, i64 rows, char *scratch) {
  if (p->matrix->integers) return fill_integer_block(b, p, first, rows, scratch);
  if (p->matrix->quantization) return fill_quantized_block(b, p, first, rows, scratch);
  const i64 inputs = p->matrix->inputs, stride = stride_of(inputs);
  float *normed = (float *)(scratch + block_rows(inputs) * stride);
  b->x = (input *)scratch, b->first = first, b->rows = rows;
  b->depth = depth_of(p->matrix), b->stride = stride / sizeof(input);
  for (i64 r = 0; r < rows; r++) {
    const float *x = p->x + (p->x_rows ? p->x_rows[first + r] : first + r) * inputs;
    if (p->gain) normalise(x, p->gain, normed, inputs, p->eps);
    b->scales[r] = convert(p->gain ? normed : x, b->x + r * b->stride, inputs);
    for (i64 i = inputs; i < b->depth; i++) b->x[r * b->stride + i] = 0;
  }
}

// `rows` and `panels` are constants at every call, so that the sums live in registers.
// `ahead` points into the next tile. For each two panels that it multiplies, a pass prefetches a
// quarter of that tile, or two quarters if it is the `lone` pass over this tile.
INLINE void multiply(const weight *w, const input *x, i64 depth, i64 stride, const int rows,
                     const int panels, vec *out, const weight *ahead, int lone) {
  sums s[ROWS][PANELS];
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int c = 0; c < panels; c++) s[r][c] = (sums){0};
  for (i64 k = 0; k < depth; k += STEP) {
    if (rows > 2) {
      UNROLL for (int i = 0; i < STEP * LANES * panels / 2; i += 64 / sizeof(weight))
        __builtin_prefetch(ahead + k * LANES * panels / 2 + i, 0, 2);
      if (lone)
        UNROLL for (int i = 0; i < STEP * LANES * panels / 2; i += 64 / sizeof(weight))
          __builtin_prefetch(ahead + (depth * PANELS + k * panels) * LANES / 2 + i, 0, 2);
    } else {  // a panel is too short for the hardware's prefetcher, so run on into the next tile
      const i64 at = k * LANES + LEAD_BYTES / sizeof(weight);
      const weight *lead = at < depth * LANES ? w + at : ahead + at - depth * LANES;
      UNROLL for (int c = 0; c < panels; c++)
        UNROLL for (int i = 0; i < STEP * LANES; i += 64 / sizeof(weight))
          __builtin_prefetch(lead + c * depth * LANES + i, 0, LEAD_LOCALITY);
    }
    UNROLL for (int j = 0; j < STEP; j += DEPTH)
      UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int c = 0; c < panels; c++)
          s[r][c] = accumulate(s[r][c], x + r * stride + k + j, w + (c * depth + k + j) * LANES);
  }
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int c = 0; c < panels; c++)
      out[r * PANELS + c] = __builtin_convertvector(s[r][c], vec);
}

INLINE void multiply_rows(const weight *w, const Block *b, i64 row, const int rows, vec *out,
                          const weight *ahead) {
  const int panels = rows <= 2 || (LANES == 16 && rows <= 6) ? PANELS : 2;  // to fit the registers
  for (int c = 0; c < PANELS; c += panels)
    multiply(w + c * b->depth * LANES, b->x + row * b->stride, b->depth, b->stride, rows, panels,
             out + c, ahead + c * b->depth * LANES / 2, b->rows <= ROWS);
}

// Scale, add the bias, activate, add the residual, and write one row of a tile.
INLINE void finish(const Product *p, i64 row, float scale, i64 tile, vec y[PANELS]) {
  const Matrix *m = p->matrix;
  UNROLL for (int c = 0; c < PANELS; c++) {
    if (m->scale) y[c] *= ((const vec *)m->scale)[tile * PANELS + c] * scale;
    if (m->bias) y[c] += ((const vec *)m->bias)[tile * PANELS + c];
    if (m->gated && c % 2) continue;
    y[c] = activated(y[c], m->activation);
  }
  const int panels = m->gated ? PANELS / 2 : PANELS;
  for (int c = 0; c < panels; c++) {
    const i64 column = (tile * panels + c) * LANES, at = row * m->outputs + column;
    const vec v = m->gated ? y[2 * c] * y[2 * c + 1] : y[c];
    if (column + LANES <= m->outputs)
      *(vec *)(p->y + at) = p->residual ? v + *(const vec *)(p->residual + at) : v;
    else
      for (i64 i = 0; i < m->outputs - column; i++)
        p->y[at + i] = v[i] + (p->residual ? p->residual[at + i] : 0);
  }
}

void finish_rows(const Product *p, i64 first, i64 rows, i64 tile, vec *y) {
  for (i64 r = 0; r < rows; r++) finish(p, first + r, 1, tile, y + r * PANELS);
}

static __attribute__((noinline)) void multiply_quantized_tile(const Product *p, const Block *b,
                                                              i64 tile, const weight *next) {
  vec y[MOST_ROWS * PANELS] __attribute__((aligned(64)));
  for (i64 r = 0; r < b->rows; r++) prefetch_outputs(p, b->first + r, tile);
  sum_quantized_tile(p->matrix, b, tile, next, y);
  finish_rows(p, b->first, b->rows, tile, y);
}

// A tile is in the cache after the first pass over it, so the memory bus would idle during the
// later passes. Instead the first two passes each prefetch half of the next tile.
void multiply_tile(const Product *p, const Block *b, i64 tile, const weight *next) {
  if (p->matrix->integers) return multiply_integer_tile(p, b, tile, next);
  if (p->matrix->quantization) return multiply_quantized_tile(p, b, tile, next);
  const i64 size = b->depth * PANELS * LANES, passes = (b->rows + ROWS - 1) / ROWS;
  const weight *w = tile_at(p->matrix, tile);
  for (i64 pass = 0, row = 0; pass < passes; pass++) {
    const int rows = (b->rows - row) / (passes - pass);
    const weight *ahead = pass < 2 ? next + pass * size / 2 : w;
    vec y[ROWS * PANELS];
    for (int r = 0; r < rows; r++) prefetch_outputs(p, b->first + row + r, tile);
    switch (rows) {
#define CASE(n) case n: multiply_rows(w, b, row, n, y, ahead); break;
      CASE(1) CASE(2) CASE(3) CASE(4) CASE(5)
#if ROWS == 12
      CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11)
#endif
      default: multiply_rows(w, b, row, ROWS, y, ahead);
    }
    for (int r = 0; r < rows; r++, row++)
      finish(p, b->first + row, b->scales[row], tile, y + r * PANELS);
  }
}

void prefetch_while_waiting(Team *team, const Matrix *m) {
  team->wanted = (const char *)tile_at(m, tiles_of(m) * team->thread / team->threads);
  team->wanted_end = team->wanted + WANTED_BYTES;
  for (i64 i = 0; m->factors && i < m->inputs; i += 16) __builtin_prefetch(m->factors + i, 0, 2);
}

// Each thread fills its own copy of a block, so that it need not wait for another thread to do so.
static void team_multiply(Team *team, const Product *p, i64 rows, char *scratch) {
  const Matrix *m = p->matrix;
  const i64 tiles = tiles_of(m);
  const i64 most = m->integers ? rows_that_fit(integer_row_bytes(m)) : block_rows(m->inputs);
  const i64 blocks = (rows + most - 1) / most, passes = (rows + ROWS - 1) / ROWS;
  Block b;
  b.first = -1;
  SHARE_OUT(team, i, blocks * tiles) {
    const i64 block = i / tiles, first = passes * block / blocks * ROWS;
    if (b.first != first)
      fill_block(&b, p, first, MIN(passes * (block + 1) / blocks * ROWS, rows) - first, scratch);
    multiply_tile(p, &b, i % tiles, tile_at(m, i % tiles + 1));
  }
}

typedef struct {
  const Matrix *matrix, *next;
  const float *gain;
  float eps;
} ProductOp;

void run_product(Team *team, const Op *op, const Step *step, char *scratch) {
  const ProductOp *a = op->arguments;
  const float *x = step->buffers[op->in[0]];
  const float *residual = op->in[1] < 0 ? NULL : step->buffers[op->in[1]];
  float *y = step->buffers[op->out];
  if (a->next) prefetch_while_waiting(team, a->next);
  team_multiply(team, &(Product){a->matrix, x, residual, y, a->gain, a->eps}, step->rows, scratch);
}

// Returns 0, or 1 if memory ran out.
int linear(const Matrix *m, const float *x, const float *residual, float *y, i64 rows,
           int threads) {
  const i64 each = scratch_bytes(m->inputs);
  char *scratch = aligned_alloc(64, threads * each);
  if (!scratch) return 1;
  const Product p = {m, x, residual, y};
  IN_TEAM(team, threads) team_multiply(team, &p, rows, scratch + team->thread * each);
  free(scratch);
  return 0;
}

void rms_norm(const float *x, const float *gain, float *y, i64 rows, i64 width, float eps,
              int threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > 1 << 16)
  for (i64 row = 0; row < rows; row++)
    normalise(x + row * width, gain, y + row * width, width, eps);
}
