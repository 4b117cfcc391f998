// Products with FP8, int8 and four-bit weights, which stay packed in memory.
//
// A panel is [word][LANES] (see unpack.h). The inputs are taken a span at a time, and a span lies
// within one group: its sum is made of bare values, and only then meets the scale and the zero.
// One or two rows unpack in registers. More rows unpack each span once, into the first-level cache.
// Both ways add in the same order, so a row's result does not depend on the batch.
#include "linear.h"
#include "unpack.h"

#define SPAN_OPERANDS 64  // at most. 128 products of 16 bits by 8 cannot overflow a sum.
#define ROWS 6            // with PANELS, as many sums as stay in registers
#define FEW_ROWS 2
#define LEAD_BYTES (LANES == 16 ? 1536 : 384)  // how far ahead few rows fetch each panel

enum { FLOAT32, FLOAT16, BFLOAT16 };

typedef float eight_floats __attribute__((vector_size(32), aligned(4)));
typedef int32_t eight_ints __attribute__((vector_size(32), aligned(4)));
typedef int16_t eight_shorts __attribute__((vector_size(16), aligned(4)));

// One row's inputs in one span. A block is [span][row] of these, each followed by its operands.
typedef struct {
  float step;   // what one unit of a rounded input stands for
  float total;  // of the inputs, for the zero to multiply
  int32_t x[];
} Inputs;

int longest_span(int format) { return SPAN_OPERANDS << paired(format); }

INLINE i64 inputs_bytes(const Quantization *q) {
  return sizeof(Inputs) + (q->span >> paired(q->format)) * sizeof(int32_t);
}

INLINE float total_of_8(const eight_floats *x) {
  return ((*x)[0] + (*x)[4] + ((*x)[2] + (*x)[6])) + ((*x)[1] + (*x)[5] + ((*x)[3] + (*x)[7]));
}

static void copy_span(Inputs *out, const eight_floats *x, i64 eights, int format) {
  const float factor = format == FP8 ? FP8_SHORTFALL : 1;
  eight_floats totals = {0};
  for (i64 i = 0; i < eights; i++)
    totals += x[i], ((eight_floats *)out->x)[i] = x[i] * factor;
  out->total = total_of_8(&totals);
}

// Each span has its own step, so that an outlier coarsens only its neighbours.
static void round_span(Inputs *out, const eight_floats *x, i64 eights, int format) {
  const eight_shorts pairs = format == INT4 ? (eight_shorts){0, 4, 1, 5, 2, 6, 3, 7}
                                            : (eight_shorts){0, 2, 1, 3, 4, 6, 5, 7};
  union { int32_t bits; float size; } peak = {.size = 1e-30f};  // as bits, a NaN is the largest
  for (i64 i = 0; i < eights * 8; i++) {
    const int32_t bits = ((const int32_t *)x)[i] & 0x7fffffff;
    peak.bits = MAX(peak.bits, bits);
  }
  const float scale = 32767 / peak.size, rounder = 0x1.8p23f;  // leaves an integer in the low bits
  eight_floats totals = {0};
  for (i64 i = 0; i < eights; i++) {
    const eight_floats shifted = x[i] * scale + rounder;
    totals += shifted - rounder;
    ((eight_shorts *)out->x)[i] =
        __builtin_shuffle(__builtin_convertvector((eight_ints)shifted, eight_shorts), pairs);
  }
  out->step = peak.size / 32767, out->total = total_of_8(&totals) * out->step;
}

void fill_quantized_block(Block *b, const Product *p, i64 first, i64 rows, char *scratch) {
  const Quantization *q = p->matrix->quantization;
  const i64 inputs = p->matrix->inputs, depth = q->depth, each = inputs_bytes(q);
  float *normed = (float *)scratch, *stored = normed + depth;
  b->x = (input *)(stored + depth), b->first = first, b->rows = rows;
  for (i64 r = 0; r < rows; r++) {
    const float *x = p->x + (p->x_rows ? p->x_rows[first + r] : first + r) * inputs;
    if (p->gain) normalise(x, p->gain, normed, inputs, p->eps), x = normed;
    if (q->order || depth > inputs) {
      for (i64 k = 0; k < depth; k++) stored[k] = k < inputs ? x[q->order ? q->order[k] : k] : 0;
      x = stored;
    }
    char *out = (char *)b->x + r * each;
    for (i64 k = 0; k < depth; k += q->span, out += rows * each)
      (paired(q->format) ? round_span : copy_span)((Inputs *)out, (const eight_floats *)(x + k),
                                                   MIN(q->span, depth - k) / 8, q->format);
  }
}

// A panel's weights in one group stand for value * scale + offset.
typedef struct {
  vec scale, offset;
} Scaling;

// `at` counts a matrix's panels, group by group within each tile.
INLINE Scaling scaling_at(const Quantization *q, i64 at, const int format) {
  const uint16_t *halves = (const uint16_t *)q->scales + at * LANES;
  const vec scale = q->scale_type == BFLOAT16  ? (vec)((uvec)widen_16(halves) << 16)
                    : q->scale_type == FLOAT16 ? widen_float16(halves)
                                               : ((const vec *)q->scales)[at];
  if (format == FP8 || !q->zeros) return (Scaling){scale, scale * (format == INT4 ? -8.0f : 0.0f)};
  return (Scaling){scale, scale * -__builtin_convertvector(widen_8(q->zeros + at * LANES), vec)};
}

// Eight groups ahead, which may be in the next tile.
INLINE void prefetch_scaling(const Quantization *q, i64 at) {
  const i64 size = q->scale_type == FLOAT32 ? 4 : 2, ahead = (at + 8 * PANELS) * LANES;
  for (i64 i = 0; i < PANELS * LANES * size; i += 64)
    __builtin_prefetch((const char *)q->scales + ahead * size + i);
  if (q->zeros) __builtin_prefetch(q->zeros + ahead);
}

INLINE vec add_span(vec y, ivec sum, const Inputs *in, Scaling by, const int pairs,
                    const int offsets) {
  y = add_product(y, pairs ? __builtin_convertvector(sum, vec) * in->step : (vec)sum, by.scale);
  return offsets ? add_product(y, splat(in->total), by.offset) : y;
}

// `rows` and `format` are constants at every call, so that the sums live in registers.
INLINE void multiply_few(const Matrix *m, const Block *b, i64 tile, const char *next, vec *out,
                         const int rows, const int format) {
  const Quantization *q = m->quantization;
  const int pairs = paired(format), operands = operands_in_word(format);
  const i64 words = q->depth / inputs_in_word(format), span = q->span / inputs_in_word(format);
  const i64 each = inputs_bytes(q), lead = MIN(LEAD_BYTES / (i64)sizeof(ivec), words);
  const ivec *w = (const ivec *)tile_at(m, tile);
  const char *in = (const char *)b->x;
  vec y[FEW_ROWS][PANELS] = {0};
  for (i64 first = 0, at = tile * q->groups * PANELS, spans = 0; first < words; first += span) {
    prefetch_scaling(q, at);
    ivec s[FEW_ROWS][PANELS] = {0};
    const int32_t *x = ((const Inputs *)in)->x;
    for (i64 k = first, end = MIN(first + span, words); k < end; k++, x += operands) {
      const ivec *ahead = k + lead < words ? w + k + lead : (const ivec *)next + k + lead - words;
      UNROLL for (int c = 0; c < PANELS; c++) {
        __builtin_prefetch(ahead + c * words);
        const ivec packed = w[c * words + k];
        UNROLL for (int j = 0; j < operands; j++)
          UNROLL for (int r = 0; r < rows; r++)
            s[r][c] = add_operand(s[r][c], x[r * each / 4 + j], unpack(packed, j, format), pairs);
      }
    }
    UNROLL for (int c = 0; c < PANELS; c++) {
      const Scaling by = scaling_at(q, at + c, format);
      UNROLL for (int r = 0; r < rows; r++)
        y[r][c] =
            add_span(y[r][c], s[r][c], (const Inputs *)(in + r * each), by, pairs, format != FP8);
    }
    in += rows * each;
    if (++spans == q->spans_in_group) spans = 0, at += PANELS;
  }
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int c = 0; c < PANELS; c++) out[r * PANELS + c] = y[r][c];
}

// One span of a tile, unpacked, and the part of the next tile that is fetched while it is in use.
typedef struct {
  ivec operands[SPAN_OPERANDS][PANELS] __attribute__((aligned(64)));
  Scaling by[PANELS];
  i64 count, offsets;
  const char *ahead;
  i64 advance;  // of `ahead`, for each operand of each pass
} Span;

// `rows` and `pairs` are constants at every call.
INLINE void multiply_span(Span *span, const char *in, i64 each, vec *y, const int rows,
                          const int pairs) {
  const int panels = LANES == 16 ? PANELS : 2;  // narrower CPUs have 16 registers
  const i64 count = span->count, advance = span->advance, offsets = span->offsets;
  for (int first = 0; first < PANELS; first += panels) {
    ivec s[ROWS][PANELS];
    UNROLL for (int r = 0; r < rows; r++)
      UNROLL for (int c = 0; c < panels; c++) s[r][c] = (ivec){0};
    const char *ahead = span->ahead;
    for (i64 k = 0; k < count; k++, ahead += advance) {
      __builtin_prefetch(ahead, 0, 2);
      UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int c = 0; c < panels; c++)
          s[r][c] = add_operand(s[r][c], ((const Inputs *)(in + r * each))->x[k],
                                span->operands[k][first + c], pairs);
    }
    UNROLL for (int r = 0; r < rows; r++)
      UNROLL for (int c = 0; c < panels; c++) {
        vec *own = y + r * PANELS + first + c;
        *own = add_span(*own, s[r][c], (const Inputs *)(in + r * each), span->by[first + c], pairs,
                        pairs || offsets);
      }
  }
  span->ahead += count * advance;
}

// Formats that pair alike share this code. Passes are balanced, so each has more than FEW_ROWS.
static void multiply_pass(Span *span, const char *in, i64 each, vec *y, int rows, int pairs) {
#define CASE(n)                                                        \
  case n:                                                              \
    if (paired(INT4) && pairs) multiply_span(span, in, each, y, n, 1); \
    else multiply_span(span, in, each, y, n, 0);                       \
    break;
  switch (rows) { CASE(3) CASE(4) CASE(5) CASE(6) }
}

INLINE void multiply_many(const Matrix *m, const Block *b, i64 tile, const char *next, vec *y,
                          const int format) {
  const Quantization *q = m->quantization;
  const int operands = operands_in_word(format), passes = (b->rows + ROWS - 1) / ROWS;
  const i64 words = q->depth / inputs_in_word(format), most = q->span / inputs_in_word(format);
  const i64 each = inputs_bytes(q);
  const ivec *w = (const ivec *)tile_at(m, tile);
  const char *in = (const char *)b->x;
  Span span;
  span.offsets = format != FP8, span.ahead = next;
  span.advance = (PANELS * sizeof(ivec) - 1) / (operands * passes) + 1;
  memset(y, 0, b->rows * PANELS * sizeof(vec));
  for (i64 first = 0, at = tile * q->groups * PANELS, spans = 0; first < words; first += most) {
    const i64 count = MIN(most, words - first);
    prefetch_scaling(q, at);
    span.count = count * operands;
    for (int c = 0; c < PANELS; c++) {
      span.by[c] = scaling_at(q, at + c, format);
      for (i64 k = 0; k < count; k++) {
        const ivec packed = w[c * words + first + k];
        UNROLL for (int j = 0; j < operands; j++)
          span.operands[k * operands + j][c] = unpack(packed, j, format);
      }
    }
    for (int pass = 0, row = 0; pass < passes; pass++) {
      const int rows = ((int)b->rows - row) / (passes - pass);
      multiply_pass(&span, in, each, y + row * PANELS, rows, paired(format));
      row += rows, in += rows * each;
    }
    if (++spans == q->spans_in_group) spans = 0, at += PANELS;
  }
}

INLINE void multiply(const Matrix *m, const Block *b, i64 tile, const char *next, vec *y,
                     const int format) {
  if (b->rows == 1) multiply_few(m, b, tile, next, y, 1, format);
  else if (b->rows == FEW_ROWS) multiply_few(m, b, tile, next, y, FEW_ROWS, format);
  else multiply_many(m, b, tile, next, y, format);
}

void sum_quantized_tile(const Matrix *m, const Block *b, i64 tile, const void *next, vec *y) {
  switch (m->quantization->format) {
    case FP8: multiply(m, b, tile, next, y, FP8); break;
    case INT8: multiply(m, b, tile, next, y, INT8); break;
    default: multiply(m, b, tile, next, y, INT4);
  }
}
