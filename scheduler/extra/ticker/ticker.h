#ifndef SCHEDULER_TICKER_H
#define SCHEDULER_TICKER_H
/* Noticing that one task has been running for long.
 *
 * A *run* lasts from when a task starts or goes on until it waits. A worker watches
 * a counter of runs, and tells its clients what it sees, several times in each
 * one's period. They then make the thread check for interrupts. So even a task that
 * never waits again is found. */

#include "scheduler/api/api.h"

#define TICKS_PER_PERIOD 4

/* What the worker sees. */
struct tick {
    rb_thread_t *thread;
    bool same_run;    /* a task has been running since the last tick */
    bool in_main;     /* that is the main one */
    rb_hrtime_t held; /* since the worker first saw that run */
};

struct ticker_client {
    struct ccan_list_node node;
    rb_hrtime_t period; /* 0 while it is off */

    /* On the worker. It may touch any running fiber, and must not wait for anything.
     * Returns whether the thread is to be woken, if it is asleep or in a blocking call. */
    bool (*tick)(struct ticker_client *, const struct tick *);
};

static void ticker_set(struct scheduler *s, struct ticker_client *client, rb_hrtime_t period);
static inline rb_atomic_t ticker_run(const struct scheduler *s);
static inline rb_hrtime_t ticker_run_time(const struct scheduler *s);

#endif /* SCHEDULER_TICKER_H */
