// Threads that share out rounds of work. They wait for the work, and not for each other.
//
// At a barrier, one thread that has lost its core to another process would stop all threads. Here
// the others take over its share. When the late thread is back, it runs through the rounds that it
// missed and finds no item left in them.
//
// So a round's item count must never depend on memory that the team writes: a late thread would
// compute another count. Inside an item such memory is safe, since the round cannot end meanwhile.
#pragma once
#include <omp.h>
#include <time.h>

#include "vector.h"

#define SPINS 2000  // before a waiting thread sleeps: some 50 microseconds, more than most items

typedef struct {
  i64 value __attribute__((aligned(64)));
} Counter;

// One thread's view of its team. Items are numbered through all rounds, so no counter is reset.
typedef struct {
  Counter *counters;  // the first counts finished items; the others hold each share's next item
  i64 thread, threads;
  i64 first, count;  // of this round's items
  i64 shares_left, taken;
  const char *wanted, *wanted_end;  // memory that this thread prefetches while it waits
} Team;

// `counters` has one entry more than there are threads, and all are zero.
INLINE Team join(Counter *counters) {
  return (Team){counters, omp_get_thread_num(), omp_get_num_threads()};
}

// The next item of this thread's share, or else of another thread's. If none is left, this waits
// until the round is finished, and returns -1.
static inline i64 take(Team *t) {
  for (; t->shares_left; t->shares_left--) {
    const i64 share = (t->thread + t->shares_left) % t->threads;
    const i64 start = t->first + t->count * share / t->threads;
    const i64 end = t->first + t->count * (share + 1) / t->threads;
    i64 *next = &t->counters[1 + share].value, seen = __atomic_load_n(next, __ATOMIC_RELAXED);
    for (i64 item; (item = MAX(seen, start)) < end;)
      if (__atomic_compare_exchange_n(next, &seen, item + 1, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        return t->taken++, item - t->first;
  }
  t->first += t->count;
  i64 *done = &t->counters->value, seen = __atomic_add_fetch(done, t->taken, __ATOMIC_ACQ_REL);
  for (i64 spins = 0; seen < t->first; seen = __atomic_load_n(done, __ATOMIC_ACQUIRE)) {
    for (int n = 0; n < 16 && t->wanted < t->wanted_end; n++, t->wanted += 64)
      __builtin_prefetch(t->wanted, 0, 2);
    // The thread that holds the last item may be waiting for a core, so give up this core.
    if (spins++ > SPINS) nanosleep(&(struct timespec){0, 1000}, NULL);
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  return -1;
}

INLINE i64 begin(Team *t, i64 count) {
  t->count = count, t->shares_left = t->threads, t->taken = 0;
  return take(t);
}

// One round: each `i` below `count` goes to one thread, which mostly gets consecutive values.
// Every thread must run the same rounds in the same order.
#define SHARE_OUT(team, i, count) for (i64 i = begin(team, count); i >= 0; i = take(team))

// The statement that follows runs on `threads` threads, each with its `team`.
#define IN_TEAM(team, threads)                 \
  Counter counters[threads + 1];               \
  memset(counters, 0, sizeof counters);        \
  _Pragma("omp parallel num_threads(threads)") \
  for (Team own_view = join(counters), *team = &own_view; team; team = NULL)
