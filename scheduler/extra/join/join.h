#ifndef SCHEDULER_JOIN_H
#define SCHEDULER_JOIN_H
/* What other extras may use of Fiber#join and #on_error. */

#include "scheduler/api/api.h"

struct join {
    struct task **tasks;
    long count;
    VALUE target;
    rb_hrtime_t deadline;
    struct waiter *waiters; /* one for each task, if all are on this thread; otherwise `queue` is used */
    VALUE queue;
};

/* Told of a join that has no time limit. `end` gets what `begin` has returned. */
struct join_watcher {
    VALUE (*begin)(struct task *const *tasks, long count);
    void (*end)(VALUE);
};

static inline void join_set_watcher(const struct join_watcher *watcher);
static struct task *joinable_task(VALUE fiber, const char *action);
static struct task *join_any(struct join *join);
static bool join_task(struct task *task, VALUE limit);
static enum handler_result join_hand_over(struct scheduler *s, VALUE error, VALUE fiber);

#endif /* SCHEDULER_JOIN_H */
