// The formats in which epd itself rounds a matrix at load, so that products multiply integers.
//
// A panel is [word][LANES]. The inputs are taken a span at a time. A span's sum is an exact
// integer, and those sums are added in order as floats, so a row does not depend on the batch.
//
// A sum of products is at most the product of its operands' Euclidean lengths. So weights and
// inputs are scaled by their lengths within a span, as far as the sums have room.
#pragma once
#include "integer.h"
#include "linear.h"

// SHORTS: weights and inputs have 16 bits, and the sums 32.
#define SHORTS_SPAN 128
#define SHORT_WEIGHTS_LENGTH 65500  // both leave room for the rounding
#define SHORT_INPUTS_LENGTH 32700

// BYTES and NIBBLES: inputs have 8 bits. A weight is a byte less WEIGHT_ZERO, and a nibble names
// one of 16 such bytes. Byte b of a span's word j belongs to its input 8 * b + j. Each half of a
// span is summed in 16 bits if the CPU has no VNNI, so each half is held to BYTES_LENGTH.
#define BYTES_SPAN 32
#define BYTES_LENGTH 179  // rounding adds at most 2, and 181 squared is less than 2^15
#define WEIGHT_ZERO 128

#define ROWS 6  // at most, in a pass over a tile, so that the sums stay in registers
#define TURN 8  // words for each turn of the inner loop; rows are padded to whole turns

// The weights that nibbles stand for: Lloyd's algorithm gives these for spans of normal values,
// which mixing makes them. A span's scale may be negative. 16 of the largest are 180 long.
#define LEVELS(each) each(-45) each(-35) each(-28) each(-22) each(-17) each(-12) each(-8) each(-3) \
  each(1) each(5) each(8) each(13) each(17) each(23) each(29) each(38)

// One row's inputs in one span. A block is [pass][span][row] of these.
typedef struct {
  float step;     // what one unit stands for
  int32_t start;  // of the sum, which cancels WEIGHT_ZERO
  int32_t words[];
} Span;

INLINE i64 span_inputs(i64 format) { return format == SHORTS ? SHORTS_SPAN : BYTES_SPAN; }
INLINE i64 span_words(i64 format) { return format == SHORTS ? SHORTS_SPAN / 2 : BYTES_SPAN / 4; }
INLINE i64 span_bytes(i64 format) { return sizeof(Span) + span_words(format) * sizeof(int32_t); }
INLINE i64 spans_of(const Matrix *m) { return (m->inputs - 1) / span_inputs(m->integers) + 1; }

INLINE i64 passes_of(const Block *b) { return (b->rows + ROWS - 1) / ROWS; }

// The first row of a pass. The passes share the rows evenly.
INLINE i64 pass_start(const Block *b, i64 pass) {
  return (int)(b->rows * pass) / (int)passes_of(b);
}

// The Walsh-Hadamard transform mixes a span's values, so that no outlier coarsens the others.
// Applied to both weights and inputs, it multiplies their product by BYTES_SPAN. This is one stage.
#define BUTTERFLIES(x, count, distance)                       \
  UNROLL for (int i = 0; i < count; i++)                      \
    if (!(i & distance)) {                                    \
      const __auto_type difference = x[i] - x[i + distance];  \
      x[i] += x[i + distance], x[i + distance] = difference;  \
    }
