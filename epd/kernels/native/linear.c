// y = x W' on packed weights, and the norm that comes before it.
//
// W is packed as [panel][in / DEPTH][LANES][DEPTH]: a panel holds LANES outputs, and is read front
// to back. A tile is PANELS panels, so that a thread streams from several places at once, which
// memory serves faster than one. Each output sums its inputs in the same order whatever the batch.
#include <stdlib.h>

#include "vector.h"

#define PANELS 4
#define ROWS 6         // with PANELS, as many sums as stay in registers
#define ROW_BLOCK 192  // as many rows of x as stay in the second-level cache

#ifdef STORE_BFLOAT16
#define DEPTH 2  // two neighbouring inputs share a 32-bit lane
#else
#define DEPTH 1
#endif

#if defined(STORE_BFLOAT16) && defined(__AVX512BF16__)
#define DOT_BFLOAT16
typedef stored input;
#else
typedef float input;
#endif

int panel_width(void) { return LANES; }
int panel_depth(void) { return DEPTH; }
int tile_panels(void) { return PANELS; }

typedef struct {
  const stored *weight;
  const float *bias;  // padded like the weight, or null
  i64 inputs, outputs;
  i64 gated;  // panels alternate between gate and value, and y = silu(gate) * value
} Matrix;

typedef struct {
  const Matrix *matrix;
  const input *x;
  const float *residual;
  float *y;
} Product;

INLINE vec accumulate(vec sum, const input *x, const stored *w) {
#if defined(DOT_BFLOAT16)
  return _mm512_dpbf16_ps(sum, (__m512bh)*(const uvec *)w,
                          (__m512bh)_mm512_set1_epi32(*(const int32_t *)x));
#elif defined(STORE_BFLOAT16)
  uvec pair = *(const uvec *)w;
  return sum + x[0] * (vec)(pair << 16) + x[1] * (vec)(pair & 0xffff0000);
#else
  return sum + *x * widen(w);
#endif
}

// `rows` and `panels` are constants at every call, so that the sums live in registers.
// Meanwhile half a tile is fetched from `ahead`.
INLINE void multiply(const stored *w, const input *x, i64 inputs, const int rows, const int panels,
                     vec *out, const stored *ahead) {
  vec sums[ROWS][PANELS];
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int c = 0; c < panels; c++) sums[r][c] = splat(0);
  for (i64 k = 0; k < inputs; k += DEPTH) {
    if (rows > 2)
      UNROLL for (int i = 0; i < DEPTH * LANES * PANELS / 2; i += 64 / sizeof(stored))
        __builtin_prefetch(ahead + k * LANES * PANELS / 2 + i, 0, 2);
    UNROLL for (int r = 0; r < rows; r++)
      UNROLL for (int c = 0; c < panels; c++)
        sums[r][c] = accumulate(sums[r][c], x + r * inputs + k, w + (c * inputs + k) * LANES);
  }
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int c = 0; c < panels; c++) out[r * PANELS + c] = sums[r][c];
}

INLINE void multiply_rows(const stored *w, const input *x, i64 inputs, const int rows, vec *out,
                          const stored *ahead) {
  const int panels = LANES == 16 || rows <= 2 ? PANELS : 2;  // narrower CPUs have 16 registers
  for (int c = 0; c < PANELS; c += panels)
    multiply(w + c * inputs * LANES, x, inputs, rows, panels, out + c, ahead);
}

// Add the bias, apply the gate, add the residual, and write one row of a tile.
static void finish(const Product *p, i64 row, i64 tile, vec sums[PANELS]) {
  const Matrix *m = p->matrix;
  const int panels = m->gated ? PANELS / 2 : PANELS;
  for (int c = 0; c < panels; c++) {
    const i64 column = (tile * panels + c) * LANES, at = row * m->outputs + column;
    vec y = m->gated ? sums[2 * c] / (1.0f + exponential(-sums[2 * c])) * sums[2 * c + 1] : sums[c];
    if (m->bias) y += *(const vec *)(m->bias + column);
    if (column + LANES <= m->outputs)
      *(vec *)(p->y + at) = p->residual ? y + *(const vec *)(p->residual + at) : y;
    else
      for (i64 i = 0; i < m->outputs - column; i++)
        p->y[at + i] = y[i] + (p->residual ? p->residual[at + i] : 0);
  }
}

// Only the first pass over a tile would touch memory, and leave it idle during the others. So the
// first two passes each fetch half of the next tile instead.
static void multiply_tile(const Product *p, i64 row, i64 end, i64 tile) {
  const i64 inputs = p->matrix->inputs, size = inputs * PANELS * LANES;
  const stored *w = p->matrix->weight + tile * size;
  const i64 passes = (end - row + ROWS - 1) / ROWS;
  for (i64 pass = 0; pass < passes; pass++) {
    const int rows = (end - row) / (passes - pass);
    const input *x = p->x + row * inputs;
    const stored *ahead = pass < 2 ? w + size + pass * size / 2 : w;
    vec sums[ROWS * PANELS];
    switch (rows) {
      case 1: multiply_rows(w, x, inputs, 1, sums, ahead); break;
      case 2: multiply_rows(w, x, inputs, 2, sums, ahead); break;
      case 3: multiply_rows(w, x, inputs, 3, sums, ahead); break;
      case 4: multiply_rows(w, x, inputs, 4, sums, ahead); break;
      case 5: multiply_rows(w, x, inputs, 5, sums, ahead); break;
      default: multiply_rows(w, x, inputs, ROWS, sums, ahead);
    }
    for (int r = 0; r < rows; r++) finish(p, row++, tile, sums + r * PANELS);
  }
}

// Returns 0, or 1 if memory ran out.
int linear(const Matrix *m, const float *x, const float *residual, float *y, i64 rows,
           int threads) {
#ifdef DOT_BFLOAT16
  input *narrowed = malloc(rows * m->inputs * sizeof(input));
  if (!narrowed) return 1;
  for (i64 i = 0, n = rows * m->inputs; i < n; i++) narrowed[i] = narrow(x[i]);
  const Product p = {m, narrowed, residual, y};
#else
  const Product p = {m, x, residual, y};
#endif
  const i64 tile_outputs = PANELS * LANES / (m->gated ? 2 : 1);
  const i64 tiles = (m->outputs + tile_outputs - 1) / tile_outputs;
  const i64 blocks = (rows + ROW_BLOCK - 1) / ROW_BLOCK;
  // Guided shares are long runs of tiles, and shrink so that a delayed thread holds up little.
#pragma omp parallel for num_threads(threads) schedule(guided)
  for (i64 i = 0; i < blocks * tiles; i++) {
    i64 block = i / tiles;
    multiply_tile(&p, rows * block / blocks, rows * (block + 1) / blocks, i % tiles);
  }
#ifdef DOT_BFLOAT16
  free(narrowed);
#endif
  return 0;
}

void rms_norm(const float *x, const float *weight, float *y, i64 rows, i64 width, float eps,
              int threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > 1 << 16)
  for (i64 row = 0; row < rows; row++) {
    const float *in = x + row * width;
    vec squares = splat(0);
    i64 i = 0;
    for (; i + LANES <= width; i += LANES) squares += *(const vec *)(in + i) * *(const vec *)(in + i);
    for (; i < width; i++) squares[0] += in[i] * in[i];
    float scale = 1 / sqrtf(total(squares) / width + eps);
    for (i = 0; i < width; i++) y[row * width + i] = in[i] * scale * weight[i];
  }
}
