#ifndef SCHEDULER_API_H
#define SCHEDULER_API_H
/* What Ruby code sees: the lives of the scheduler and its fibers, and their methods. */

#include "scheduler/core/core.h"
#include "scheduler/io/io.h"
#include "scheduler/blocking/blocking.h"
#include "scheduler/api/group.h"

/* Only phase.c reads it. It moves forwards, except that at_exit handlers and a
 * daemon get a scheduler that is OPEN again. */
enum phase {
    PHASE_ALLOCATED,
    PHASE_INITIALIZED,
    PHASE_OPEN,
    PHASE_CANCELLING, /* the tasks were killed; their ensure blocks may wait */
    PHASE_SWEEPING,   /* so were those that the ensure blocks started; no new ones */
    PHASE_ABORTING,   /* every wait kills its task */
    PHASE_CLOSED,
};

/* api/exit.c */
enum exit_stage {
    EXIT_NOT_YET,
    EXIT_BEFORE_HANDLERS,
    EXIT_IN_HANDLERS,
    EXIT_AFTER_HANDLERS,
};

/* Every task but the main one. */
struct scheduled_task {
    struct task core;
    size_t failure_number;

    /* api/join.c */
    struct ccan_list_head joiners; /* of struct waiter */
    VALUE foreign_joiners;         /* an Array of the Queues that other threads wait on */
    rb_atomic_t end_order;

    struct group_member member; /* api/group.h */

    /* api/background.c */
    bool background;
    bool dispensable; /* it is, or it works for one that is */

};

struct api_layer {
    struct scheduler core;
    enum phase phase;
    bool thread_failed;
    size_t cancelled_up_to;          /* the serial of the last task that closing has killed */
    struct ccan_list_head draining;  /* of struct waiter */
    struct group_layer groups; /* api/group.h */

    /* api/background.c */
    size_t dispensable_count;
    bool all_dismissed;

    /* api/failure.c */
    VALUE first_failure;  /* the Fiber */
    VALUE later_failures; /* a WeakMap of them */
    size_t uncollected_count;
    size_t forgiven_count; /* failures with a lower number no longer count */
    VALUE error_handler; /* api/join.c */

    /* api/exit.c */
    enum exit_stage exit_stage;
    VALUE exit_error;     /* $! when the at_exit handlers began */
    bool exit_error_ours; /* it is a fiber's uncollected one */
    size_t started_before_exit;
    bool ensure_overdue;

    struct io_layer io; /* io/io.h */
    struct blocking_layer blocking; /* blocking/blocking.h */
};

static inline struct api_layer *
api_of(struct scheduler *s)
{
    return ccan_container_of(s, struct api_layer, core);
}

static inline struct scheduled_task *
scheduled_of(const struct task *task)
{
    VM_ASSERT(task != &task->scheduler->main);
    return ccan_container_of(task, struct scheduled_task, core);
}

#endif /* SCHEDULER_API_H */
