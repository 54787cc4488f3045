#ifndef SCHEDULER_API_PRIVATE_H
#define SCHEDULER_API_PRIVATE_H
/* What only the files of api/ may see. */

#include "scheduler/api/api.h"

/* Only phase.c reads it. It only moves forwards, except that the scheduler
 * is OPEN again for at_exit handlers and after Process.daemon. */
enum phase {
    PHASE_ALLOCATED,
    PHASE_INITIALIZED,
    PHASE_OPEN,
    PHASE_CANCELLING, /* the tasks were killed; their ensure blocks may wait */
    PHASE_SWEEPING,   /* those that the ensure blocks started were killed too; no new ones may start */
    PHASE_ABORTING,   /* every wait kills its task */
    PHASE_CLOSED,
};

enum exit_stage {
    EXIT_NOT_YET,
    EXIT_BEFORE_HANDLERS,
    EXIT_IN_HANDLERS,
    EXIT_AFTER_HANDLERS,
};

struct api_layer {
    enum phase phase;
    bool thread_failed;
    size_t cancelled_up_to;         /* the serial of the last task that closing has killed */
    struct ccan_list_head draining; /* of struct waiter: who waits for the tasks to end */

    VALUE first_failure;  /* the Fiber */
    VALUE later_failures; /* a WeakMap of them */
    size_t failure_count, uncollected_count;
    size_t forgiven_count; /* failures with a lower number no longer count */

    enum exit_stage exit_stage;
    VALUE exit_error;     /* $! when the at_exit handlers began */
    bool exit_error_ours; /* it is a fiber's uncollected one */
    size_t started_before_exit;
    bool ensure_overdue;
};

/* The error that has ended a task. */
struct failure {
    VALUE error; /* false if there is none */
    size_t number;
    bool collected;
};

static struct attachment api_attachment;

static inline struct api_layer *
api_of(const struct scheduler *s)
{
    return scheduler_state(s, &api_attachment);
}

static inline struct failure *
failure_of(const struct task *task)
{
    return task_state(task, &api_attachment);
}

static struct api_points api_extras;

#endif /* SCHEDULER_API_PRIVATE_H */
