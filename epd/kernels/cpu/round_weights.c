// Round a matrix to the formats of spans.h, and read it back. Each lane of a vector is one output.
#include "spans.h"

#define TINY 1e-30f

INLINE vec clamped(vec x, float bound) { return -larger(splat(-bound), -larger(splat(-bound), x)); }
INLINE ivec *panel_at(const Matrix *m, i64 panel) {
  return (ivec *)m->weight + panel * integer_words(m);
}

INLINE int8_t *span_scales_at(const Matrix *m, i64 panel, i64 span) {
  const i64 at = (panel / PANELS * spans_of(m) + span) * PANELS + panel % PANELS;
  return (int8_t *)m->span_scales + at * LANES;
}

static vec length_of(const vec *w, i64 count) {
  vec squares = splat(TINY);
  for (i64 k = 0; k < count; k++) squares += w[k] * w[k];
  return square_root(squares);
}

static vec peak_of(const vec *w, i64 count) {
  vec peak = splat(0);
  for (i64 k = 0; k < count; k++) peak = larger(peak, magnitude(w[k]));
  return peak;
}

static void round_to_shorts(const Matrix *m, i64 panel, const vec *w) {
  const i64 depth = integer_depth(m);
  vec step = peak_of(w, depth) / 32767;
  for (i64 k = 0; k < depth; k += SHORTS_SPAN)
    step = larger(step, length_of(w + k, MIN(SHORTS_SPAN, depth - k)) / SHORT_WEIGHTS_LENGTH);
  const vec scale = 1 / step;
  ivec *words = panel_at(m, panel);
  for (i64 k = 0; k < depth; k += 2) words[k / 2] = pair_of_shorts(w[k] * scale, w[k + 1] * scale);
  ((vec *)m->scale)[panel] = step;
}

static void mix(vec *w) {
  BUTTERFLIES(w, BYTES_SPAN, 1) BUTTERFLIES(w, BYTES_SPAN, 2) BUTTERFLIES(w, BYTES_SPAN, 4)
  BUTTERFLIES(w, BYTES_SPAN, 8) BUTTERFLIES(w, BYTES_SPAN, 16)
}

// The smallest step at which a span's bytes keep the sums within their bounds.
static vec step_of_bytes(const vec *w) {
  const int half = BYTES_SPAN / 2;
  return larger(peak_of(w, BYTES_SPAN) / 127,
                larger(length_of(w, half), length_of(w + half, half)) / BYTES_LENGTH);
}

#define NUMBER(level) level,
static const float levels[16] = {LEVELS(NUMBER)};

INLINE vec level_at(ivec nibbles) {
#if LANES == 16
  return __builtin_shuffle(*(const vec *)levels, nibbles);
#elif LANES == 8
  return __builtin_shuffle(*(const vec *)levels, *(const vec *)(levels + 8), nibbles);
#else
  return (vec){levels[nibbles[0]], levels[nibbles[1]], levels[nibbles[2]], levels[nibbles[3]]};
#endif
}

// The nibbles of the levels that are nearest to `x`. A cubic finds the level at or below it, or
// else one so near that it is the nearest.
INLINE ivec nibbles_of(vec x) {
  x = clamped(x, 45);
  const vec place = 7.9146f + x * (0.24085f - x * (0.0000662f + x * 0.00003475f));
  const ivec below = __builtin_convertvector(clamped(place - 7, 7) + 7, ivec);
  return below - (x + x > level_at(below) + level_at(below + 1));
}

// Of a few steps that put the largest weight near either end of the levels, the best one.
static vec step_of_nibbles(const vec *w) {
  static const float ends[] = {-41, -45, -49, 36, 40};
  vec extreme = splat(1e-15f), best = splat(0), most = splat(-1);
  for (int k = 0; k < BYTES_SPAN; k++)
    extreme = choose(magnitude(w[k]) > magnitude(extreme), w[k], extreme);
  for (int n = 0; n < sizeof ends / sizeof *ends; n++) {
    const vec scale = ends[n] / extreme;
    vec products = splat(0), squares = splat(TINY);
    for (int k = 0; k < BYTES_SPAN; k++) {
      const vec level = level_at(nibbles_of(w[k] * scale));
      products += level * w[k], squares += level * level;
    }
    const vec step = products / squares, explained = step * products;  // by least squares
    best = choose(explained > most, step, best), most = larger(most, explained);
  }
  return best;
}

// A span's step is a byte times its output's scale.
static void round_to_bytes_or_nibbles(const Matrix *m, i64 panel, vec *w) {
  const i64 spans = spans_of(m), is_bytes = m->integers == BYTES;
  vec steps[spans], unit = splat(1e-20f);
  for (i64 span = 0; span < spans; span++) {
    const i64 first = span * BYTES_SPAN;
    for (i64 k = first; k < first + BYTES_SPAN; k++) w[k] *= 1 / m->factors[k];
    mix(w + first);
    steps[span] = is_bytes ? step_of_bytes(w + first) : step_of_nibbles(w + first);
    unit = larger(unit, magnitude(steps[span]) / 126.9f);
  }
  ((vec *)m->scale)[panel] = unit / BYTES_SPAN;
  ivec *words = panel_at(m, panel);
  for (i64 span = 0; span < spans; span++, w += BYTES_SPAN) {
    const vec units = nearest(steps[span] / unit + (is_bytes ? 0.5f : 0));  // bytes round it up
    const vec scale = choose(units == 0, splat(0), 1 / (units * unit));
    for (int lane = 0; lane < LANES; lane++) span_scales_at(m, panel, span)[lane] = units[lane];
    uvec packed[TURN] = {0};
    for (int k = 0; k < BYTES_SPAN; k++)
      if (is_bytes) packed[k % 8] |= (low_bits(w[k] * scale) + WEIGHT_ZERO & 255) << k / 8 * 8;
      else packed[k % 8 / 2] |= (uvec)nibbles_of(w[k] * scale) << (k / 8 * 8 + k % 2 * 4);
    for (int j = 0; j < (is_bytes ? TURN : TURN / 2); j++) *words++ = (ivec)packed[j];
  }
}

// `w` has the panel's weights for each input, padded with zeros. It is overwritten.
static void round_panel(const Matrix *m, i64 panel, vec *w) {
  if (m->integers == SHORTS) round_to_shorts(m, panel, w);
  else round_to_bytes_or_nibbles(m, panel, w);
}

// The weights by which input `k` of a panel of linear.h is multiplied.
INLINE vec dense_weights(const weight *panel, i64 k) {
#if defined(WEIGHTS_INT8)
  vec w;
  for (int lane = 0; lane < LANES; lane++) w[lane] = panel[(k / 2 * LANES + lane) * 2 + k % 2];
  return w;
#elif DEPTH == 2
  const uvec pair = ((const uvec *)panel)[k / 2];
  return (vec)(k % 2 ? pair & 0xffff0000 : pair << 16);
#else
  return widen(panel + k * LANES);
#endif
}

// The reverse of `round_panel`. `m` may also be a matrix of this build's own type.
static void read_panel(const Matrix *m, i64 panel, vec *w) {
  const i64 depth = integer_depth(m), format = m->integers;
  const ivec *words = panel_at(m, panel);
  const vec scale = m->scale ? ((const vec *)m->scale)[panel] : splat(1);
  const weight *dense = (const weight *)m->weight + panel * depth_of(m) * LANES;
  for (i64 k = 0; k < depth && !format; k++)
    w[k] = k < m->inputs ? dense_weights(dense, k) * scale : splat(0);
  for (i64 k = 0; k < depth && format == SHORTS; k++)
    w[k] = to_floats((ivec)((uvec)words[k / 2] << (k % 2 ? 0 : 16)) >> 16) * scale;
  for (i64 span = 0; format >= BYTES && span < spans_of(m); span++, w += BYTES_SPAN) {
    const vec step = to_floats(widen_8(span_scales_at(m, panel, span))) * scale;
    for (int k = 0; k < BYTES_SPAN; k++)
      w[k] = format == BYTES ? to_floats((words[k % 8] >> k / 8 * 8 & 255) - WEIGHT_ZERO)
                             : level_at(words[k % 8 / 2] >> (k / 8 * 8 + k % 2 * 4) & 15);
    mix(w);
    for (int k = 0; k < BYTES_SPAN; k++) w[k] *= step * m->factors[span * BYTES_SPAN + k];
    words += format == BYTES ? TURN : TURN / 2;
  }
}

// The functions below return 0, or 1 if memory ran out.
// The statement that follows runs for each `i` below `count`, with room for a panel at `w`.
#define WITH_PANEL(w, m, i, count, threads)                                        \
  const int team_size = count > 1 ? threads : 1;                                   \
  vec *const memory = aligned_alloc(64, team_size * integer_depth(m) * sizeof(vec)); \
  if (!memory) return 1;                                                           \
  _Pragma("omp parallel for num_threads(threads) if (team_size > 1)")              \
  for (i64 i = 0; i < count; i++)                                                  \
    for (vec *w = memory + omp_get_thread_num() * integer_depth(m); w; w = NULL)

// `rows`, [count, inputs], go to the panels `first`, `first + stride` and so on.
int round_rows(const Matrix *m, const float *rows, i64 count, i64 first, i64 stride, int threads) {
  const i64 panels = (count + LANES - 1) / LANES;
  WITH_PANEL(w, m, i, panels, threads) {
    memset(w, 0, integer_depth(m) * sizeof(vec));
    for (i64 row = i * LANES; row < MIN(count, (i + 1) * LANES); row++)
      for (i64 k = 0; k < m->inputs; k++)
        ((float *)w)[k * LANES + row % LANES] = rows[row * m->inputs + k];
    round_panel(m, first + i * stride, w);
  }
  return free(memory), 0;
}

int round_copy(const Matrix *m, const Matrix *source, int threads) {
  const i64 panels = tiles_of(m) * PANELS;
  WITH_PANEL(w, m, i, panels, threads) read_panel(source, i, w), round_panel(m, i, w);
  return free(memory), 0;
}

// Add each input's squared weights to `squares`.
int add_squares(const Matrix *m, float *squares) {
  const i64 depth = integer_depth(m);
  vec *const w = aligned_alloc(64, 2 * depth * sizeof(vec)), *const sums = w + depth;
  if (!w) return 1;
  memset(sums, 0, depth * sizeof(vec));
  for (i64 panel = 0; panel < tiles_of(m) * PANELS; panel++) {
    read_panel(m, panel, w);
    for (i64 k = 0; k < depth; k++) sums[k] += w[k] * w[k];
  }
  for (i64 k = 0; k < m->inputs; k++) squares[k] += total(sums[k]);
  return free(w), 0;
}

// `rows`, [count, inputs], gets the weights of the outputs at `indices`. Returns 2 for a bad index.
int read_rows(const Matrix *m, const i64 *indices, i64 count, float *rows, int threads) {
  for (i64 i = 0; i < count; i++)
    if (indices[i] < 0 || indices[i] >= m->outputs) return 2;
  WITH_PANEL(w, m, i, count, threads) {
    read_panel(m, indices[i] / LANES, w);
    for (i64 k = 0; k < m->inputs; k++) rows[i * m->inputs + k] = w[k][indices[i] % LANES];
  }
  return free(memory), 0;
}
