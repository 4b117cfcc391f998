// Resample 8-bit pixels of four bytes (red, green, blue and one unused) in fixed point.
#define STORE_FLOAT32
#include <stdlib.h>

#include "vector.h"

#define BITS 22  // of a weight's fraction

// Output i is the sum of count[i] inputs from first[i] on, times row i of weights.
typedef struct {
  const int32_t *first, *count, *weights;
  i64 taps;  // the length of a row of weights
} Filter;

INLINE ivec level(ivec sum) {
  ivec x = sum >> BITS;
  x &= ~(x >> 31);
  return (x | (x > 255)) & 255;
}

// Resample LANES pixels at once. A pixel's inputs lie `stride` pixels apart.
INLINE ivec blend(const int32_t *in, i64 stride, const int32_t *weights, int count) {
  ivec red = (ivec){0} + (1 << (BITS - 1)), green = red, blue = red;
  for (int k = 0; k < count; k++) {
    const ivec pixels = *(const ivec *)(in + k * stride);
    red += (pixels & 255) * weights[k];
    green += (pixels >> 8 & 255) * weights[k];
    blue += (pixels >> 16 & 255) * weights[k];
  }
  return level(red) | level(green) << 8 | level(blue) << 16;
}

INLINE void transpose(ivec x[LANES]) {
  UNROLL for (int step = 1; step < LANES; step *= 2) {
    const ivec upper = (LANE_IDS & step) != 0, low = LANE_IDS + (upper & (LANES - step));
    UNROLL for (int i = 0; i < LANES; i++)
      if (!(i & step)) {
        const ivec a = x[i], b = x[i + step];
        x[i] = __builtin_shuffle(a, b, low);
        x[i + step] = __builtin_shuffle(a, b, low + step);
      }
  }
}

// Change the width. LANES rows are transposed, so that each lane works on one row.
// Returns 0, or 1 if memory ran out.
int resize_across(const Filter *f, const int32_t *in, i64 width, i64 rows, int32_t *out,
                  i64 outputs) {
  ivec *columns = malloc(width * sizeof(ivec));
  if (!columns) return 1;
  for (i64 top = 0; top < rows; top += LANES) {
    const i64 last = MIN(LANES, rows - top) - 1;
    ivec square[LANES];
    i64 x = 0;
    for (; x + LANES <= width; x += LANES) {
      UNROLL for (int r = 0; r < LANES; r++)
        square[r] = *(const ivec *)(in + (top + MIN(r, last)) * width + x);
      transpose(square);
      UNROLL for (int c = 0; c < LANES; c++) columns[x + c] = square[c];
    }
    for (; x < width; x++)
      for (int r = 0; r < LANES; r++) columns[x][r] = in[(top + MIN(r, last)) * width + x];

    for (x = 0; x < outputs; x += LANES) {
      const i64 count = MIN(LANES, outputs - x);
      for (i64 c = 0, i = x; c < count; c++, i++)
        square[c] =
            blend((int32_t *)(columns + f->first[i]), LANES, f->weights + i * f->taps, f->count[i]);
      transpose(square);
      for (i64 r = 0; r <= last; r++)
        if (count == LANES)
          *(ivec *)(out + (top + r) * outputs + x) = square[r];
        else
          memcpy(out + (top + r) * outputs + x, square + r, count * sizeof(int32_t));
    }
  }
  free(columns);
  return 0;
}

// Change the height: make rows `top` to `bottom`, from input rows that begin at `offset`.
void resize_down(const Filter *f, const int32_t *in, i64 width, i64 offset, int32_t *out, i64 top,
                 i64 bottom) {
  for (i64 y = top; y < bottom; y++, out += width) {
    const int32_t *rows = in + (f->first[y] - offset) * width, *weights = f->weights + y * f->taps;
    for (i64 x = 0; width >= LANES && x < width; x += LANES) {
      const i64 at = MIN(x, width - LANES);  // the last vector overlaps the one before
      *(ivec *)(out + at) = blend(rows + at, width, weights, f->count[y]);
    }
    for (i64 x = 0; width < LANES && x < width; x++) {
      ivec sums = (ivec){0} + (1 << (BITS - 1));
      for (int k = 0; k < f->count[y]; k++)
        for (int c = 0; c < 3; c++) sums[c] += (rows[k * width + x] >> 8 * c & 255) * weights[k];
      sums = level(sums);
      out[x] = sums[0] | sums[1] << 8 | sums[2] << 16;
    }
  }
}

// Copy a rectangle, leaving out each pixel's fourth byte. The strides are in bytes.
void pack_rgb(const uint8_t *in, i64 in_stride, uint8_t *out, i64 out_stride, i64 width, i64 rows) {
  for (i64 y = 0; y < rows; y++, in += in_stride, out += out_stride) {
    for (i64 x = 0; x < width - 1; x++) memcpy(out + 3 * x, in + 4 * x, 4);
    memcpy(out + 3 * (width - 1), in + 4 * (width - 1), 3);
  }
}
