// Add each row's adapter, B(Ax), to a product's output, and then apply the product's activation.
//
// A decode step is bound by reading the adapters, so rows with the same adapter share one read.
#include "linear.h"

#define WINDOW 32  // rows among which those of one adapter are gathered
#define ROWS 4     // of a tile
#define SIDE (LANES == 16 ? 4 : 2)  // a tile's ranks or vectors: its sums must fit the registers

typedef struct {
  const stored *a, *b;  // [part, slot, max_rank, inputs] and [slot, max_rank, outputs]
  const i64 *ranks;     // [part, slot]; 0 where the slot's adapter leaves the part alone
  const i64 *starts;    // each part's first output, and then the number of outputs
  i64 parts, slots, max_rank, inputs, activation, gated;
} LoraOp;

// A row's last vector may be partial. That is rare, and inlining it would slow the build.
static __attribute__((noinline)) vec partial(const float *p, i64 count) {
  vec x = {0};
  memcpy(&x, p, count * sizeof *p);
  return x;
}

static __attribute__((noinline)) vec partial_stored(const stored *p, i64 count) {
  stored padded[LANES] = {0};
  memcpy(padded, p, count * sizeof *p);
  return widen(padded);
}

// The first `count` values at `p`, and then zeros.
INLINE vec some(const float *p, i64 count) {
  return count >= LANES ? *(const vec *)p : partial(p, count);
}

INLINE void put(float *p, vec x, i64 count) {
  if (count >= LANES) *(vec *)p = x;
  else memcpy(p, &x, count * sizeof *p);
}

// shrunk[k * ROWS + r] = a[k] . x[r]. A last tile that is not full repeats its last row of `a`.
INLINE void shrink(const int rows, const float *const *x, const stored *a, i64 rank, i64 inputs,
                   float *shrunk) {
  const i64 rest = inputs % LANES, whole = inputs - rest;
  for (i64 k = 0; k < rank; k += SIDE) {
    const stored *own[SIDE];
    vec sums[SIDE][ROWS] = {0};
    UNROLL for (int s = 0; s < SIDE; s++) own[s] = a + MIN(k + s, rank - 1) * inputs;
    for (i64 i = 0; i < whole; i += LANES)
      UNROLL for (int s = 0; s < SIDE; s++) {
        __builtin_prefetch(own[s] + SIDE * inputs + i, 0, 2);
        const vec weight = widen(own[s] + i);
        UNROLL for (int r = 0; r < rows; r++) sums[s][r] += weight * *(const vec *)(x[r] + i);
      }
    UNROLL for (int s = 0; s < SIDE; s++)
      UNROLL for (int r = 0; r < rows; r++) shrunk[(k + s) * ROWS + r] = total(sums[s][r]);
  }
  for (i64 n = 0; rest && n < rank * rows; n++) {
    const i64 k = n / rows, r = n % rows;
    const vec weight = partial_stored(a + k * inputs + whole, rest);
    shrunk[k * ROWS + r] += total(weight * partial(x[r] + whole, rest));
  }
}

// Add to SIDE vectors of each row of `y`, from output `at` on.
INLINE void expand(const int rows, const float *shrunk, const stored *b, i64 rank, i64 outputs,
                   float *const *y, i64 at) {
  vec sums[SIDE][ROWS] = {0};
  for (i64 k = 0; k < rank; k++)
    UNROLL for (int s = 0; s < SIDE; s++) {
      const stored *own = b + k * outputs + at + s * LANES;
      __builtin_prefetch(own + 2 * SIDE * LANES, 0, 2);
      const vec weight = widen(own);
      UNROLL for (int r = 0; r < rows; r++) sums[s][r] += weight * shrunk[k * ROWS + r];
    }
  UNROLL for (int s = 0; s < SIDE; s++)
    UNROLL for (int r = 0; r < rows; r++) *(vec *)(y[r] + at + s * LANES) += sums[s][r];
}

// The same for one vector of one row, which has `count` outputs left.
static void expand_rest(const float *shrunk, const stored *b, i64 rank, i64 outputs, float *y,
                        i64 count) {
  vec sum = {0};
  for (i64 k = 0; k < rank; k++, b += outputs)
    sum += (count >= LANES ? widen(b) : partial_stored(b, count)) * shrunk[k * ROWS];
  put(y, some(y, count) + sum, count);
}

INLINE void add_term(const int rows, const LoraOp *lora, i64 part, i64 slot,
                     const float *const *x, float *const *y, float *shrunk) {
  const i64 own = part * lora->slots + slot, rank = lora->ranks[own];
  const i64 outputs = lora->starts[lora->parts], end = lora->starts[part + 1];
  const stored *b = lora->b + slot * lora->max_rank * outputs;
  shrink(rows, x, lora->a + own * lora->max_rank * lora->inputs, rank, lora->inputs, shrunk);
  i64 at = lora->starts[part];
  for (; at + SIDE * LANES <= end; at += SIDE * LANES)
    expand(rows, shrunk, b, rank, outputs, y, at);
  for (; at < end; at += LANES)
    for (i64 r = 0; r < rows; r++)
      expand_rest(shrunk + r, b + at, rank, outputs, y[r] + at, end - at);
}

static void add_terms(const Op *op, const Step *step, i64 first, i64 part, i64 slot,
                      float *shrunk) {
  const LoraOp *lora = op->arguments;
  const float *slots = step->buffers[op->in[2]], *x[WINDOW];
  float *y[WINDOW];
  i64 count = 0;
  for (i64 row = first; row < MIN(first + WINDOW, step->rows); row++)
    if (slots[row] == slot) {
      x[count] = step->buffers[op->in[0]] + row * lora->inputs;
      y[count++] = step->buffers[op->in[1]] + row * lora->starts[lora->parts];
    }
  i64 at = 0;
  for (; at + ROWS <= count; at += ROWS) add_term(ROWS, lora, part, slot, x + at, y + at, shrunk);
  for (; at < count; at++) add_term(1, lora, part, slot, x + at, y + at, shrunk);
}

i64 lora_scratch_bytes(const LoraOp *lora) {
  return (lora->max_rank / SIDE + 1) * 64;  // SIDE * ROWS floats fit in 64 bytes
}

// The inputs are x, the product's output, which this overwrites, and each row's slot.
void run_lora(Team *team, const Op *op, const Step *step, char *scratch) {
  const LoraOp *lora = op->arguments;
  const i64 each = lora->slots * lora->parts, width = op->width;
  SHARE_OUT(team, item, (step->rows + WINDOW - 1) / WINDOW * each) {
    const i64 part = item % lora->parts, slot = item % each / lora->parts;
    if (lora->ranks[part * lora->slots + slot])
      add_terms(op, step, item / each * WINDOW, part, slot, (float *)scratch);
  }
  SHARE_OUT(team, row, step->rows) {
    const float *y = step->buffers[op->in[1]] + row * lora->starts[lora->parts];
    float *out = step->buffers[op->out] + row * width;
    for (i64 at = 0; at < width; at += LANES) {
      const vec own = activated(some(y + at, width - at), lora->activation);
      put(out + at, lora->gated ? own * some(y + width + at, width - at) : own, width - at);
    }
  }
}
