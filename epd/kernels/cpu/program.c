// Run a list of operations in one call. A step of one token is hundreds of products of a few
// microseconds each, and Python would take longer to start them than they take to run.
//
// Nothing here knows a model: program.py turns whatever the layers emitted into the list.
#include "kernels.h"

typedef struct {
  const float *gain;
  i64 gain_width;
  float eps;
} NormOp;

void run_norm(Team *team, const Op *op, const Step *step, char *scratch) {
  const NormOp *norm = op->arguments;
  const i64 width = norm->gain_width;
  const float *x = step->buffers[op->in[0]];
  float *y = step->buffers[op->out];
  SHARE_OUT(team, row, step->rows)
    for (i64 at = row * op->width; at < (row + 1) * op->width; at += width)
      normalise(x + at, norm->gain, y + at, width, norm->eps);
}

void run_add(Team *team, const Op *op, const Step *step, char *scratch) {
  const float scale = *(const float *)op->arguments;
  const float *a = step->buffers[op->in[0]], *b = step->buffers[op->in[1]];
  float *y = step->buffers[op->out];
  SHARE_OUT(team, row, step->rows)
    for (i64 i = row * op->width; i < (row + 1) * op->width; i++) y[i] = (a[i] + b[i]) * scale;
}

// The argument is the width of the second input: that of the first, or 1.
void run_multiply(Team *team, const Op *op, const Step *step, char *scratch) {
  const i64 factors = *(const i64 *)op->arguments, width = op->width;
  SHARE_OUT(team, row, step->rows) {
    const float *a = step->buffers[op->in[0]] + row * width;
    const float *b = step->buffers[op->in[1]] + row * factors;
    float *y = step->buffers[op->out] + row * width;
    for (i64 i = 0; i < width; i++) y[i] = a[i] * b[factors == 1 ? 0 : i];
  }
}

// Each thread gets `scratch_size` bytes of its own. Returns 0, or 1 if memory ran out.
int run_program(const Op *ops, i64 count, const Step *step, i64 scratch_size, int threads) {
  char *scratch = aligned_alloc(64, threads * scratch_size);
  if (!scratch) return 1;
  IN_TEAM(team, threads)
    for (const Op *op = ops; op < ops + count; op++)
      op->run(team, op, step, scratch + team->thread * scratch_size);
  free(scratch);
  return 0;
}
