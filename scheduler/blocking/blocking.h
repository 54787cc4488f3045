#ifndef SCHEDULER_BLOCKING_H
#define SCHEDULER_BLOCKING_H
/* Waits that the kernel offers only as blocking calls: for child processes,
 * names, file locks and C libraries. A worker makes the call. Tasks that wait
 * for the very same thing share one. */

#include "scheduler/core/core.h"

/* blocking/in_place.c */
/* Interrupts a C call on the scheduler's own thread when a Timeout is due. */
struct alarm {
    struct pool_job job;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool submitted; /* the pool may know `job` */

    /* Under the lock. */
    struct rb_builtin_call *call; /* that is to be interrupted, if any */
    rb_hrtime_t wakes_at;         /* when the worker looks at it next; 0 if there is no worker */
};

struct blocking_layer {
    struct rb_builtin_call *in_place; /* blocking/in_place.c */
    struct alarm alarm; /* blocking/in_place.c */
    bool opened_regular; /* blocking/files.c */
    st_table *child_lines; /* blocking/child.c */

    /* blocking/slow_call.c */
    rb_hrtime_t threshold; /* 0 when off */
    st_table *slow_calls;
};

#endif /* SCHEDULER_BLOCKING_H */
