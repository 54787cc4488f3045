#ifndef SCHEDULER_CORE_PRIVATE_H
#define SCHEDULER_CORE_PRIVATE_H
/* What only the files of core/ may see. */

#include "scheduler/core/core.h"

#define NO_TIMER UINT32_MAX
#define MOST_MODULES 32
#define MOST_OBSERVERS 20 /* of one moment */

/* The modules' states follow it in memory. */
struct task {
    struct ccan_list_node ready_node;
    struct task_wait *wait;       /* the innermost */
    rb_execution_context_t *ec;   /* where to switch to */
    rb_execution_context_t *base; /* its first fiber, in whose memory this struct is */
    struct scheduler *scheduler;
    bool queued;
    bool has_waited;
    unsigned char calls_without_wait;
    unsigned int shields, abortable_shields;
    rb_hrtime_t turn_end;
    struct vm_locals locals;

    struct ccan_list_head timeouts;
    rb_hrtime_t spared_until; /* Timeouts that were due by then do not strike */

    /* See sync.c. */
    VALUE announced;    /* what the VM is about to wait for through an override, or Qundef */
    VALUE early_wake;   /* the blocker of the VM's unblock that came before its wait, or Qundef */
    unsigned int strays, strays_seen; /* unblocks that found no wait for their blocker */
    bool permit;        /* Ruby code's unblock came before its block */
    bool timed_out;     /* how the last wait in a hook ended */

    struct ccan_list_node live_node;
    size_t serial; /* the order of starting */
    enum task_life life;
    VALUE value;             /* of its block; nil unless that has returned */
    struct offload *serving; /* the job whose callback it is running, if any */
    struct offload *calling; /* the innermost foreign one that it has under way, if any */
    rb_atomic_t knows_thread; /* it has called rb_thread_current */
};

struct timer {
    rb_hrtime_t deadline;
    uint32_t sequence;
    uint32_t number;
};

/* Where a timer is in the heap. Keeping that in its wait would make each move
 * in the heap touch the stack of some parked fiber. */
struct timer_record {
    struct task_wait *wait;
    uint32_t position; /* or the number of the next unused record */
};

/* The modules' states follow it in memory. */
struct scheduler {
    rb_thread_t *thread; /* stays when it is no longer installed */
    struct task *current, *main;
    struct ccan_list_head ready;
    size_t ready_count;
    size_t round_left;     /* tasks to run before looking at timers and descriptors */
    struct task *finished; /* its stack is released once we are off it */
    reviewer_t *reviewer;
    unsigned char observer_counts[MOMENT_COUNT];
    bool installed;
    bool sleeping;
    bool serves_main;      /* the main program's own waits let the tasks run */
    bool main_interrupted;
    bool aborting;         /* every wait kills its task */
    bool loss_reported;    /* the main task has been told that the event queue is lost */

    /* The task that was stopped so that the main task could handle its interrupts. */
    struct {
        struct task *task;
        bool blocks_thread; /* it was in a blocking fiber */
        bool woken;         /* and its sleep there has been ended since */
    } preempted;

    VALUE self;
    VALUE front; /* what Fiber.scheduler returns: `self`, or a proxy for it */
    const struct scheduler_policy *policy;

    /* What override.c has found out, and for which state of the method tables. */
    struct {
        VALUE klass;
        size_t serial;
        unsigned int known, overridden; /* bit sets of enum hook */
    } hooks;

    rb_darray(struct timer) timers;
    rb_darray(struct timer_record) timer_records;
    uint32_t unused_timer, timer_sequence;
    struct ccan_list_head unused_timeouts;

    struct backend *backend;
    const struct dispatcher *dispatcher;
    struct pool_inbox *inbox;
    size_t watch_count, job_count, sleeper_count, poller_count;
    size_t poll_serial;
    rb_hrtime_t next_poll;
    rb_hrtime_t next_trim;
    size_t trim_left;

    struct ccan_list_head live; /* the oldest first */
    size_t live_count;
    size_t task_serial; /* of the newest task */

    /* Only reported. */
    size_t switch_count, offload_count;

    observer_t *observers[MOMENT_COUNT][MOST_OBSERVERS];
    struct backend_event events[BACKEND_BATCH];
};

#endif /* SCHEDULER_CORE_PRIVATE_H */
