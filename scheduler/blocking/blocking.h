#ifndef SCHEDULER_BLOCKING_H
#define SCHEDULER_BLOCKING_H
/* Waits that the kernel offers only as blocking calls: for child processes,
 * names, file locks and C libraries. A worker makes the call. Tasks that wait
 * for the very same thing share one. */

#include "scheduler/core/core.h"

struct blocking_layer {
    st_table *child_lines; /* blocking/child.c */

    /* blocking/slow_call.c */
    rb_hrtime_t threshold; /* 0 when off */
    st_table *slow_calls;
};

#endif /* SCHEDULER_BLOCKING_H */
