// Gated DeltaNet between its projections. `Kernels.delta_rule` gives the layout of rows and state.
//
// Prefill runs the same recurrence as decode, token by token, so a result does not depend on where
// a prompt was split. The columns of a head's matrix do not depend on each other. So a tile of
// columns stays in the first-level cache while a run of tokens passes through it.
#include "kernels.h"

#define RUN 32                      // tokens that pass through one tile before the next tile starts
#define WIDE (LANES == 16 ? 4 : 2)  // vectors across a tile
#define L2_EPS 1e-6f
#define FORGOTTEN -40  // below this logarithm a decay counts as 0, or it would make slow denormals

// The fields are those of DeltaRuleWeights in ops.py. Both dims are multiples of LANES.
typedef struct {
  const float *conv, *decay_rate, *decay_bias, *gain;
  i64 key_heads, value_heads, key_dim, value_dim, taps;
  float eps;
} DeltaRuleOp;

// Up to RUN tokens of one sequence, as one key head sees them.
typedef struct {
  i64 count;
  i64 channels;   // of the key head: its query, its key, and the values of its value heads
  float *inputs;  // [taps - 1 + RUN, channels]: the convolution's history, and then the tokens
  float *mixed;   // [RUN, channels]: what the convolution makes of them
  float *tile;    // [key_dim, WIDE * LANES]
  float decay[RUN], strength[RUN];  // for the value head that is being computed
} Run;

INLINE i64 group_of(const DeltaRuleOp *a) { return a->value_heads / a->key_heads; }
INLINE i64 channels_of(const DeltaRuleOp *a) { return 2 * a->key_dim + group_of(a) * a->value_dim; }
INLINE i64 row_width(const DeltaRuleOp *a) {
  return a->key_heads * channels_of(a) + a->value_heads * (a->value_dim + 2);
}

i64 delta_rule_scratch_bytes(const DeltaRuleOp *a) {
  const i64 floats = (a->taps - 1 + 2 * RUN) * channels_of(a) + a->key_dim * WIDE * LANES;
  return (floats * sizeof(float) + 63) / 64 * 64;
}

// Convolve `width` channels, which lie at `column` in `rows` and at `own` in the run.
static void convolve(const DeltaRuleOp *a, const Run *run, const float *rows, i64 column, i64 own,
                     i64 width) {
  const i64 channels = run->channels, stride = row_width(a), all = a->key_heads * channels;
  for (i64 t = 0; t < run->count; t++)
    for (i64 i = 0; i < width; i += LANES) {
      const float *in = rows + t * stride + column + i, *filter = a->conv + column + i;
      float *window = run->inputs + t * channels + own + i;
      __builtin_prefetch(in + 4 * stride);  // rows lie too far apart for the hardware to follow
      *(vec *)(window + (a->taps - 1) * channels) = *(const vec *)in;
      vec sum = {0};
      for (i64 tap = 0; tap < a->taps; tap++)
        sum += *(vec *)(window + tap * channels) * *(const vec *)(filter + tap * all);
      *(vec *)(run->mixed + t * channels + own + i) = gate(sum, sum);
    }
}

static void scale_to_length(float *x, i64 dim, float length) {
  vec squares = {0};
  for (i64 i = 0; i < dim; i += LANES) squares += *(vec *)(x + i) * *(vec *)(x + i);
  const float scale = length / sqrtf(total(squares) + L2_EPS);
  for (i64 i = 0; i < dim; i += LANES) *(vec *)(x + i) *= scale;
}

// Take `wide` vectors of a matrix's columns through the run. `values` are those columns' values in
// the first row of `mixed`. One pass over the tile updates it for a token, answers that token's
// query, and recalls what it holds for the next token's key.
INLINE void advance_tile(const DeltaRuleOp *a, const Run *run, float *matrix, const float *values,
                         float *out, const int wide) {
  const i64 dim = a->key_dim, channels = run->channels, last = run->count - 1;
  const float *from = matrix;
  i64 from_stride = a->value_dim;
  vec recalled[WIDE] = {0};
  for (i64 i = 0; i < dim; i++)
    UNROLL for (int c = 0; c < wide; c++) {
      const float *cell = matrix + i * from_stride + c * LANES;
      __builtin_prefetch(cell + wide * LANES, 1, 2);  // the next tile
      recalled[c] = add_product(recalled[c], splat(run->mixed[dim + i]), *(const vec *)cell);
    }
  for (i64 t = 0; t <= last; t++) {
    const float *query = run->mixed + t * channels, *key = query + dim;
    const float *next_key = t < last ? key + channels : key;
    // Between tokens the tile is contiguous. The matrix's rows would compete for the cache's sets.
    float *to = t < last ? run->tile : matrix;
    const i64 to_stride = t < last ? wide * LANES : a->value_dim;
    const vec decay = splat(run->decay[t]);
    vec correction[WIDE], answer[WIDE] = {0};
    UNROLL for (int c = 0; c < wide; c++) {
      const vec value = ((const vec *)(values + t * channels))[c];
      correction[c] = run->strength[t] * (value - decay * recalled[c]);
      recalled[c] = splat(0);
    }
    for (i64 i = 0; i < dim; i++) {
      const vec k = splat(key[i]), q = splat(query[i]), next = splat(next_key[i]);
      UNROLL for (int c = 0; c < wide; c++) {
        const vec old = ((const vec *)(from + i * from_stride))[c];
        const vec cell = add_product(old * decay, k, correction[c]);
        ((vec *)(to + i * to_stride))[c] = cell;
        answer[c] = add_product(answer[c], q, cell);
        recalled[c] = add_product(recalled[c], next, cell);
      }
    }
    UNROLL for (int c = 0; c < wide; c++)
      ((vec *)(out + t * a->value_heads * a->value_dim))[c] = answer[c];
    from = to, from_stride = to_stride;
  }
}

// `rows` and `out` point at the run's first token.
static void advance_value_head(const DeltaRuleOp *a, Run *run, i64 head, float *matrix,
                               const float *rows, float *out) {
  const i64 dim = a->value_dim, stride = row_width(a), out_stride = a->value_heads * dim;
  const float *gates = rows + a->key_heads * run->channels + head * dim;
  for (i64 t = 0; t < run->count; t++) {
    const float *logits = rows + (t + 1) * stride - 2 * a->value_heads + head;
    const float x = logits[a->value_heads] + a->decay_bias[head];
    const float log_decay = a->decay_rate[head] * (x > 20 ? x : log1pf(expf(x)));
    run->decay[t] = log_decay < FORGOTTEN ? 0 : expf(log_decay);
    run->strength[t] = 1 / (1 + expf(-logits[0]));
    for (i64 i = 0; i < dim; i += 16) __builtin_prefetch(gates + t * stride + i, 0, 2);
  }
  const float *values = run->mixed + 2 * a->key_dim + head % group_of(a) * dim;
  out += head * dim;
  i64 i = 0;
  for (; i + WIDE * LANES <= dim; i += WIDE * LANES)
    advance_tile(a, run, matrix + i, values + i, out + i, WIDE);
  for (; i < dim; i += LANES) advance_tile(a, run, matrix + i, values + i, out + i, 1);
  for (i64 t = 0; t < run->count; t++, out += out_stride, gates += stride) {
    normalise(out, a->gain, out, dim, a->eps);
    for (i = 0; i < dim; i += LANES)
      *(vec *)(out + i) *= gate(*(const vec *)(gates + i), *(const vec *)(gates + i));
  }
}

// Take the `state` of one key head through `count` rows of its sequence.
static void advance(const DeltaRuleOp *a, i64 head, float *state, const float *rows, i64 count,
                    float *out, float *scratch) {
  const i64 group = group_of(a), channels = channels_of(a), dim = a->key_dim;
  const i64 matrix_size = dim * a->value_dim, history_size = (a->taps - 1) * channels;
  float *history = state + group * matrix_size, *mixed = scratch + history_size + RUN * channels;
  Run run = {0, channels, scratch, mixed, mixed + RUN * channels};
  for (; count > 0; count -= RUN) {
    run.count = MIN(count, RUN);
    memcpy(run.inputs, history, history_size * sizeof(float));
    const i64 keys = a->key_heads * dim, values = group * a->value_dim;
    convolve(a, &run, rows, head * dim, 0, dim);
    convolve(a, &run, rows, keys + head * dim, dim, dim);
    convolve(a, &run, rows, 2 * keys + head * values, 2 * dim, values);
    memcpy(history, run.inputs + run.count * channels, history_size * sizeof(float));
    for (i64 t = 0; t < run.count; t++) {
      scale_to_length(mixed + t * channels, dim, 1 / sqrtf(dim));
      scale_to_length(mixed + t * channels + dim, dim, 1);
    }
    for (i64 g = 0; g < group; g++)
      advance_value_head(a, &run, head * group + g, state + g * matrix_size, rows, out);
    rows += RUN * row_width(a), out += RUN * a->value_heads * a->value_dim;
  }
}

// The first row of `slice`, or `rows` if there is no such slice. `owners` never falls.
static i64 first_row(const i64 *owners, i64 rows, i64 slice) {
  i64 low = 0;
  for (i64 high = rows; low < high;) {
    const i64 middle = (low + high) / 2;
    if (owners[middle] < slice) low = middle + 1;
    else high = middle;
  }
  return low;
}

void run_delta_rule(Team *team, const Op *op, const Step *step, char *scratch) {
  const DeltaRuleOp *a = op->arguments;
  const Cache *c = step->caches + op->cache;
  const i64 slices = c->owners[step->rows - 1] + 1;
  const i64 size = group_of(a) * a->key_dim * a->value_dim + (a->taps - 1) * channels_of(a);
  // A thread's share has the same heads of every slice, so that long and short slices even out.
  SHARE_OUT(team, i, a->key_heads * slices) {
    const i64 head = i / slices, slice = i % slices;
    const i64 first = first_row(c->owners, step->rows, slice);
    const i64 end = first_row(c->owners, step->rows, slice + 1);
    float *state = (float *)c->pool + c->tables[slice * c->table_width] * c->block_stride +
                   head * c->head_stride + op->layer * c->layer_stride;
    if (c->indices[first] == 0) memset(state, 0, size * sizeof(float));
    advance(a, head, state, step->buffers[op->in[0]] + first * row_width(a), end - first,
            step->buffers[op->out] + first * op->width, (float *)scratch);
  }
}
