#ifndef SCHEDULER_BLOCKING_H
#define SCHEDULER_BLOCKING_H
/* Waits that the kernel offers only as blocking calls: for child processes,
 * names, file locks and C libraries. A worker makes the call. Tasks that wait
 * for the very same thing share one. */

#include "scheduler/io/io.h"

/* nogvl.c */

/* One call of rb_nogvl. */
struct nogvl_call {
    void *(*function)(void *);
    void *data;
    rb_unblock_function_t *unblock;
    void *unblock_data;
    int flags;

    bool made;
    bool unchecked;            /* the caller still has to check for interrupts */
    void *(*callback)(void *); /* the last that it made into Ruby, if any */
    struct rb_fiber_scheduler_blocking_operation_state outcome;
};

/* Where an extra can take part. Each may be NULL. */
struct nogvl_points {
    /* Gets each call without RB_NOGVL_OFFLOAD_SAFE, and may make it. */
    void (*unmarked)(struct scheduler *, struct nogvl_call *);

    /* `lend` takes from the caller's native thread what has to go with the call, or returns NULL.
     * `exchange` swaps that with what the calling thread has. `reclaim` ends the loan. */
    void *(*lend)(void);
    void (*exchange)(void *lent);
    void (*reclaim)(void *lent);
};

static inline struct nogvl_points *nogvl_points(void);
static void nogvl_perform(struct scheduler *s, struct nogvl_call *call);
static void nogvl_in_place(struct scheduler *s, struct nogvl_call *call);
static VALUE nogvl_from_hook(struct scheduler *s, VALUE work);

/* child.c */
static VALUE child_wait(struct scheduler *s, rb_pid_t pid, int flags);

/* resolver.c */
static VALUE resolver_from_hook(VALUE hostname);

#endif /* SCHEDULER_BLOCKING_H */
