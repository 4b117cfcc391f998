// Products of integer weights and integer inputs. spans.h describes the formats.
#include "spans.h"

#define FEW_ROWS 2     // so few are bound by memory, and read all of a tile's panels at once
#define NIBBLE_ROWS 4  // for more, a tile of nibbles is turned into bytes once, for all passes
#define LINE_WORDS (64 / (int)sizeof(ivec))
// How far ahead a lone pass fetches each panel. AVX2's figures were the best on a Zen 3.
#define LEAD_BYTES(rows) (LANES == 16 ? 1536 : MIN(256 + 256 * (rows), 1536))

// The widest integers, in bits, that this CPU multiplies faster than floats, or 0.
// Without VNNI, AVX-512 takes two instructions for 16 bits, and so gains nothing on floats.
int widest_fast_integers(void) {
#if defined(VNNI) || LANES == 8
  return 16;
#elif defined(HAS_INTEGER_PRODUCTS)
  return 8;
#else
  return 0;
#endif
}

// Half 0 or 1 of each byte's nibbles, as the bytes that they stand for.
INLINE ivec bytes_of(const ivec *word, const int half) {
  const ivec packed = *word;
#define BYTE(level) WEIGHT_ZERO + level,
  static const uint8_t levels[16] __attribute__((aligned(16))) = {LEVELS(BYTE)};
  const ivec nibbles = (half ? (ivec)((uvec)packed >> 4) : packed) & 0x0f0f0f0f;
#if defined(HAS_INTEGER_PRODUCTS) && LANES == 16
  const __m512i table = _mm512_broadcast_i32x4(*(const __m128i *)levels);
  return (ivec)_mm512_shuffle_epi8(table, (__m512i)nibbles);
#elif defined(HAS_INTEGER_PRODUCTS)
  const __m256i table = _mm256_broadcastsi128_si256(*(const __m128i *)levels);
  return (ivec)_mm256_shuffle_epi8(table, (__m256i)nibbles);
#else
  typedef uint8_t bytes __attribute__((vector_size(sizeof(ivec))));
  bytes each = (bytes)nibbles;
  for (int i = 0; i < sizeof each; i++) each[i] = levels[each[i]];
  return (ivec)each;
#endif
}

// GCC would otherwise keep a pointer for each unrolled load, and run out of registers.
#define OPAQUE(pointer) asm("" : "+r"(pointer))

// One tile, and the next one that this thread takes.
typedef struct {
  const ivec *weights, *next;
  const int8_t *scales;  // [span][PANELS][LANES]
  i64 words, turns;      // of a panel
  // A lone pass fetches a little ahead of itself. Several passes share the fetching of the next
  // tile, since this one is in the cache after the first.
  int is_lone;
  const char *ahead;
  i64 advance;  // of `ahead`, for each cache line of weights that a pass reads
} Tile;

// Add to `y`, [row][PANELS]. The arguments after it are constants at every call, so that the sums
// live in registers.
INLINE void multiply_panels(Tile *t, const char *inputs, int first, vec *y, const int rows,
                            const int panels, const int format) {
  const int stored_words = format == NIBBLES ? TURN / 2 : TURN, each = span_bytes(format);
  const i64 words = t->words, lead = MIN(LEAD_BYTES(rows) / (i64)sizeof(ivec), words);
  // From `turning` on, the lead runs on into the panels that follow these.
  const i64 following =
      first + panels < PANELS ? panels * words : t->next - t->weights - first * words;
  const i64 jump = following + lead - words;
  const int lines = stored_words / LINE_WORDS, is_lone = rows <= FEW_ROWS || t->is_lone;
  const i64 advance = rows <= FEW_ROWS ? 64 : t->advance;
  const ivec *w[PANELS], *turning = t->weights + (first + 1) * words - lead;
  UNROLL for (int c = 0; c < panels; c++) w[c] = t->weights + (first + c) * words;
  const int8_t *scales = t->scales + first * LANES;
  const char *ahead = t->ahead;
  y += first;
  for (i64 left = t->turns; left; inputs += rows * each, scales += PANELS * LANES) {
    OPAQUE(inputs);
    ivec sums[ROWS][PANELS];
    UNROLL for (int r = 0; r < rows; r++)
      UNROLL for (int c = 0; c < panels; c++)
        sums[r][c] = each_lane(format == SHORTS ? 0 : ((const Span *)(inputs + r * each))->start);
    if (format != SHORTS) __builtin_prefetch(scales + 16 * PANELS * LANES);
    const int32_t *x = ((const Span *)inputs)->words;
    i64 turns = format == SHORTS ? MIN(left, span_words(format) / TURN) : 1;
    left -= turns;
    do {
      OPAQUE(x);
      UNROLL for (int c = 0; c < panels; c++) OPAQUE(w[c]);
      const i64 distance = w[0] < turning ? lead : jump;
      const char *wanted[PANELS];
      UNROLL for (int c = 0; c < panels; c++, ahead += lines * advance) {
        wanted[c] = is_lone ? (const char *)(w[c] + distance) : ahead;
        OPAQUE(wanted[c]);
      }
      UNROLL for (int k = 0; k < TURN; k++) {
        UNROLL for (int c = 0; c < panels && k * lines % TURN == 0; c++)
          __builtin_prefetch(wanted[c], 0, 2), wanted[c] += advance;
        ivec weights[PANELS];
        UNROLL for (int i = 0; i < rows * panels / 2; i++) {  // few rows hold two panels at a time
          const int r = rows > FEW_ROWS ? i / (panels / 2) : i % rows;
          const int c = 2 * (rows > FEW_ROWS ? i % (panels / 2) : i / rows);
          UNROLL for (int own = c; own < c + 2 && !r; own++)
            weights[own] = format == NIBBLES ? bytes_of(w[own] + k / 2, k % 2) : w[own][k];
          add_to_two(sums[r] + c, weights + c, each_lane(x[r * each / 4 + k]), format != SHORTS);
        }
      }
      UNROLL for (int c = 0; c < panels; c++) w[c] += stored_words;
      x += TURN;
    } while (--turns);
    OPAQUE(y);  // or GCC spills the sums to keep `y` in registers
    ivec by_panel[PANELS];
    UNROLL for (int c = 0; c < panels && format != SHORTS; c++)
      by_panel[c] = load_scales(scales + c * LANES);
    UNROLL for (int r = 0; r < rows; r++) {
      const vec step = splat(((const Span *)(inputs + r * each))->step);
      UNROLL for (int c = 0; c < panels; c++) {
        const vec sum = format == SHORTS ? to_floats(sums[r][c]) : scaled(sums[r][c], by_panel[c]);
        y[r * PANELS + c] = add_product(y[r * PANELS + c], sum, step);
      }
    }
  }
  t->ahead = ahead;
}

INLINE int panels_for(int rows) { return rows <= FEW_ROWS || LANES == 16 ? PANELS : 2; }

INLINE void multiply_rows(Tile *t, const char *inputs, vec *restrict y, const int rows,
                          const int format) {
  UNROLL for (int i = 0; i < rows * PANELS; i++) y[i] = splat(0);
  for (int first = 0; first < PANELS; first += panels_for(rows))
    multiply_panels(t, inputs, first, y, rows, panels_for(rows), format);
}

#define CASE(n, format) case n: return multiply_rows(t, inputs, y, n, format);
#define UP_TO_4(format) CASE(1, format) CASE(2, format) CASE(3, format) CASE(4, format)

static __attribute__((noinline)) void multiply_pass(Tile *t, const char *inputs, vec *restrict y,
                                                    int rows, i64 format) {
  if (format == SHORTS) switch (rows) { UP_TO_4(SHORTS) CASE(5, SHORTS) CASE(6, SHORTS) }
  if (format == BYTES) switch (rows) { UP_TO_4(BYTES) CASE(5, BYTES) CASE(6, BYTES) }
  switch (rows) { UP_TO_4(NIBBLES) }
}

void multiply_integer_tile(const Product *p, const Block *b, i64 tile, const void *next) {
  const Matrix *m = p->matrix;
  const i64 words = integer_words(m), passes = passes_of(b);
  i64 format = m->integers;
  Tile t = {.weights = (const ivec *)tile_at(m, tile), .next = next,
            .scales = m->span_scales + tile * spans_of(m) * PANELS * LANES,
            .words = words, .turns = words / (format == NIBBLES ? TURN / 2 : TURN),
            .is_lone = passes == 1, .ahead = next, .advance = (64 + passes - 1) / passes};
  UNROLL for (int i = 0; i < PANELS * LANES; i += 16)
    __builtin_prefetch(m->scale + tile * PANELS * LANES + i);
  if (format == NIBBLES && b->rows > NIBBLE_ROWS) {
    ivec *bytes = (ivec *)b->spare;
    for (i64 k = 0; k < words * PANELS; k++)
      bytes[2 * k] = bytes_of(t.weights + k, 0), bytes[2 * k + 1] = bytes_of(t.weights + k, 1);
    t.weights = bytes, t.words *= 2, t.advance = (t.advance + 1) / 2, t.is_lone = 0, format = BYTES;
  }
  for (i64 pass = 0, row = 0; pass < passes; pass++) {
    const int rows = pass_start(b, pass + 1) - row;
    vec y[ROWS * PANELS] __attribute__((aligned(64)));
    for (int r = 0; r < rows; r++) prefetch_outputs(p, b->first + row + r, tile);
    multiply_pass(&t, (const char *)b->x + row * b->stride, y, rows, format);
    finish_rows(p, b->first + row, rows, tile, y);
    row += rows;
  }
}
