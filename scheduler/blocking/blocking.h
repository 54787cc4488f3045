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
    bool unchecked;            /* for interrupts since it was made */
    void *(*callback)(void *); /* the last that it made into Ruby, if any */
    struct rb_fiber_scheduler_blocking_operation_state outcome;
};

/* Where an extra can take part. Each may be NULL. */
struct nogvl_points {
    /* May make a call that is not marked as safe for a worker. */
    void (*unmarked)(struct scheduler *, struct nogvl_call *);

    /* What goes with the call from one native thread to another. `lend` takes that from the caller's,
     * or returns NULL. `exchange` swaps it with what the calling thread has. `reclaim` ends the loan. */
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
