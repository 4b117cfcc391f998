// A mixture of experts: route the rows, group them by expert, run each group's MLP, and add up.
//
// An expert that no row chose is not read. A row's terms are added in the order of the router's
// ranking, so its result does not depend on the other rows.
#include "linear.h"

// How much work there is depends on the routing, which a late thread can no longer read (see
// team.h). So each product's round has this many items for each thread, and they divide the work.
#define ITEMS 96

// `top_k`, `renormalise` and `scales` are those of Routing in ops.py.
typedef struct {
  const Matrix *gated, *down;  // [expert]
  const Matrix *next;          // of the product that follows, or null
  const float *scales;
  i64 experts, top_k, renormalise;
} ExpertsOp;

// Consecutive places that have the same expert, and fit one block.
typedef struct {
  int32_t expert, first, rows;
} Group;

// What the threads share. A choice is one of a row's `top_k`, and its place is its number once all
// choices are sorted by expert.
typedef struct {
  float *hidden, *terms;       // [place, the experts' inner width] and [place, width]
  float *weights;              // [row, top_k]
  int32_t *experts, *places;   // [row, top_k]
  int32_t *rows;               // [place]
  int32_t *group_count;
  Group *groups;
} Workspace;

// Point `w` into `memory`, and return the bytes that it takes.
static i64 lay_out(Workspace *w, const ExpertsOp *a, i64 rows, uintptr_t memory) {
  const i64 choices = rows * a->top_k;
  uintptr_t at = memory;
#define ARRAY(name, count) w->name = (void *)at, at += ((count) * sizeof *w->name + 63) / 64 * 64
  ARRAY(hidden, choices * a->gated->outputs), ARRAY(terms, choices * a->down->outputs);
  ARRAY(weights, choices), ARRAY(experts, choices), ARRAY(places, choices), ARRAY(rows, choices);
  ARRAY(group_count, 1), ARRAY(groups, choices);
  return at - memory;
}

i64 experts_workspace_bytes(const ExpertsOp *a, i64 rows) {
  return lay_out(&(Workspace){0}, a, rows, 0);
}

// One row's best experts, best first. They are distinct and valid even if a logit is no number.
static void route(const ExpertsOp *a, const float *logits, int32_t *chosen, float *weights) {
  const i64 top_k = a->top_k;
  for (i64 expert = 0; expert < a->experts; expert++) {
    i64 rank = MIN(expert, top_k);
    for (; rank && logits[expert] > logits[chosen[rank - 1]]; rank--)
      if (rank < top_k) chosen[rank] = chosen[rank - 1];
    if (rank < top_k) chosen[rank] = expert;
  }
  const float top = logits[chosen[0]];
  float mass = 0;
  for (i64 i = 0; i < (a->renormalise ? top_k : a->experts); i++)
    mass += expf(logits[a->renormalise ? chosen[i] : i] - top);
  for (i64 rank = 0; rank < top_k; rank++)
    weights[rank] =
        expf(logits[chosen[rank]] - top) / mass * (a->scales ? a->scales[chosen[rank]] : 1);
}

// A counting sort. An expert with more rows than fit a block gets several groups of equal size.
static void sort_by_expert(const ExpertsOp *a, const Workspace *w, i64 choices) {
  const i64 most = block_rows(MAX(a->gated->inputs, a->down->inputs));
  int32_t counts[a->experts], next_place[a->experts], groups = 0;
  memset(counts, 0, sizeof counts);
  for (i64 choice = 0; choice < choices; choice++) counts[w->experts[choice]]++;
  for (i64 expert = 0, place = 0; expert < a->experts; expert++) {
    next_place[expert] = place;
    for (i64 left = counts[expert]; left;) {
      const i64 rows = left / ((left + most - 1) / most);
      w->groups[groups++] = (Group){expert, place, rows};
      place += rows, left -= rows;
    }
  }
  *w->group_count = groups;
  for (i64 choice = 0; choice < choices; choice++) {
    w->places[choice] = next_place[w->experts[choice]]++;
    w->rows[w->places[choice]] = choice / a->top_k;
  }
}

// Multiply each group's rows by its expert's matrix. `p` has all but the matrix.
static void multiply_groups(Team *team, const Workspace *w, const Matrix *matrices, Product p,
                            char *scratch) {
  const i64 tiles = tiles_of(matrices), items = ITEMS * team->threads;
  Block b;
  b.first = -1;
  SHARE_OUT(team, item, items) {
    const i64 all = *w->group_count * tiles;
    for (i64 i = all * item / items; i < all * (item + 1) / items; i++) {
      const Group *group = w->groups + i / tiles;
      const i64 next = MIN(i + 1, all - 1);
      p.matrix = matrices + group->expert;
      if (b.first != group->first) fill_block(&b, &p, group->first, group->rows, scratch);
      multiply_tile(&p, &b, i % tiles,
                    tile_at(matrices + w->groups[next / tiles].expert, next % tiles));
    }
  }
}

// The inputs are x and the router's logits.
void run_experts(Team *team, const Op *op, const Step *step, char *scratch) {
  const ExpertsOp *a = op->arguments;
  const i64 top_k = a->top_k, width = op->width;
  const float *x = step->buffers[op->in[0]], *logits = step->buffers[op->in[1]];
  Workspace w;
  lay_out(&w, a, step->rows, (uintptr_t)step->workspace);

  SHARE_OUT(team, row, step->rows)
    route(a, logits + row * a->experts, w.experts + row * top_k, w.weights + row * top_k);
  SHARE_OUT(team, once, 1) sort_by_expert(a, &w, step->rows * top_k);
  multiply_groups(team, &w, a->gated, (Product){.x = x, .y = w.hidden, .x_rows = w.rows}, scratch);
  if (a->next) prefetch_while_waiting(team, a->next);
  multiply_groups(team, &w, a->down, (Product){.x = w.hidden, .y = w.terms}, scratch);
  SHARE_OUT(team, row, step->rows) {
    float *restrict y = step->buffers[op->out] + row * width;
    memset(y, 0, width * sizeof(float));
    for (i64 choice = row * top_k; choice < (row + 1) * top_k; choice++) {
      const float *restrict term = w.terms + w.places[choice] * width, share = w.weights[choice];
      for (i64 i = 0; i < width; i++) y[i] += share * term[i];
    }
  }
}
