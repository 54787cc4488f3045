#ifndef SCHEDULER_CORE_H
#define SCHEDULER_CORE_H
/* Tasks, waits and the loop. The GVL protects all that is here.
 *
 * A *task* is what a thread would be: a scheduled fiber, together with any
 * fibers that it resumes, such as an Enumerator's. The thread's own program
 * is a task too, the *main task*. One task is current. Every other one is
 * parked in wait_park, or has yet to start.
 *
 *    LIVE --- kill ---> KILLED
 *      |                  |        its block returns or unwinds
 *      '------> ENDING <--'        its error is reported, its mutexes are unlocked
 *                 |
 *              SETTLED             its outcome is final; joiners are told
 *                 |
 *               DONE               it is off the live list, and never runs again
 *
 * The main task is always LIVE. Only an ENDING task's outcome changes, but an
 * error may be collected at any time.
 *
 * A *wait* lives on the stack of the fiber that waits:
 *
 *                .-- event, unblock, job done --> WOKEN
 *                |                                  ^
 *    PENDING ----+                                  | unblock, before it runs
 *       |        |                                  |
 *       |        '-- its deadline --------------> TIMED_OUT
 *       |
 *       '-- Fiber#raise or #kill, Timeout, signal: the task runs while its wait
 *           is still PENDING, and raises. If Thread.handle_interrupt defers the
 *           interrupt, or it was a trap handler, the task parks again.
 *
 * - wait_wake is the only way out of PENDING. It removes the wait's timer and
 *   watches and queues the task, so a wait has one winner.
 * - wait_park returns once the wait is not PENDING and the task's turn in the
 *   ready queue has come. However it ends, nothing stays registered.
 * - Timeout does not end a wait that was won; it strikes at the next one.
 *   Fiber#raise and #kill do, and the caller passes the wake-up on.
 * - Waits nest when a trap handler or finalizer waits. Only the innermost
 *   one queues the task.
 * - Only the main task sleeps in the kernel and runs signal handlers. For
 *   either it is switched to out of turn, keeping its place in the queue.
 * - While anything here points into a fiber's stack and Ruby code may run on it,
 *   the fiber is *pinned*: it can only be left by unwinding.
 */

#include "scheduler/backend/backend.h"
#include "scheduler/pool/pool.h"
#include "scheduler/vm/vm.h"

#define NO_DEADLINE RB_HRTIME_MAX
#define NO_TIMER UINT32_MAX

enum wait_state {
    WAIT_PENDING,
    WAIT_WOKEN,
    WAIT_TIMED_OUT,
};

enum wait_kind {
    /* Scheduler#unblock ends these. */
    WAIT_SLEEP,
    WAIT_CONDITION,
    WAIT_BLOCK,         /* for core's Mutex, Queue or Thread#join */
    WAIT_BLOCKING_LOCK, /* a blocking fiber, for a Mutex that another task has */
    WAIT_UNBLOCK,       /* Ruby code has called #block */

    WAIT_TURN,  /* it was not about to wait, so only immediate interrupts apply */
    WAIT_YIELD,
    WAIT_EVENT, /* whatever `activity` says */
};

struct task_wait {
    struct task *task;
    rb_execution_context_t *ec; /* the fiber that waits */
    struct task_wait *outer;
    enum wait_kind kind;
    enum wait_state state;
    const char *activity;       /* with `target` and `events`, only for describing it */
    VALUE target;
    int events;
    bool spares_timeouts;
    bool polls;                 /* it has no event, and its deadline is only the next try */
    int watch_count;
    struct watch *watches;
    rb_hrtime_t deadline;
    rb_hrtime_t review; /* api/cancel.c */
    uint32_t timer;             /* its number in `timer_records` */
};

/* One wait's interest in one descriptor. */
struct watch {
    struct ccan_list_node node;
    struct task_wait *wait;
    int fd;
    int events;
    int ready; /* the poll(2) bits that ended the wait */
    bool linked;
};

/* A task in a first come, first served line. */
struct waiter {
    struct ccan_list_node node;
    struct task *task;
    struct task_wait *wait; /* while it is parked */
};

enum task_life {
    TASK_LIVE,
    TASK_KILLED,
    TASK_ENDING,
    TASK_SETTLED,
    TASK_DONE,
};

enum task_outcome {
    OUTCOME_VALUE, /* nil until it has ended, and if it was killed */
    OUTCOME_ERROR,
    OUTCOME_COLLECTED_ERROR,
};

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

    /* core/timeout.c */
    struct ccan_list_head timeouts;
    rb_hrtime_t spared_until; /* those that were due by then do not strike */

    /* core/sync.c */
    VALUE announced;    /* what core is about to wait for through an override, or Qundef */
    VALUE early_wake;   /* the blocker of core's unblock that came before its wait, or Qundef */
    unsigned int strays, strays_seen; /* unblocks that found no wait for their blocker */
    bool permit;        /* Ruby code's unblock came before its block */
    bool timed_out;     /* how the last wait in a hook ended */

    bool must_not_switch; /* api/stall.c */

    struct ccan_list_node live_node;
    size_t serial; /* the order of starting */
    enum task_life life;
    enum task_outcome outcome;
    VALUE result; /* the block's value, or the error */

    struct nogvl_call *offered_call; /* blocking/nogvl.c */
    VALUE closing_io; /* io/close.c */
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

/* core/ticker.c */
/* What the loop tells an observer. */
enum observation {
    OBSERVE_RUNNING,   /* the current task starts or goes on */
    OBSERVE_PAUSING,   /* it is about to wait, or has ended */
    OBSERVE_INTERRUPT, /* it is checking for interrupts */
    OBSERVE_ROUND,
    OBSERVE_SLEEPING,
    OBSERVE_AWAKE,     /* from any thread, and perhaps without the GVL */
};

/* How the loop reaches the layers above it. */
struct loop_callbacks {
    void (*dispatch)(struct scheduler *, const struct backend_event *, int count);
    void (*rewatch)(struct scheduler *); /* the backend has forgotten every watch */
    void (*mark_task)(const struct task *);

    /* api/cancel.c */
    /* May change the current task's interrupts before they are checked. Returns when to ask again. */
    rb_hrtime_t (*review)(struct task *);
};

struct scheduler {
    rb_thread_t *thread;
    struct task *current;
    struct ccan_list_head ready;
    size_t ready_count;
    size_t round_left;     /* tasks to run before looking at timers and descriptors */
    struct task *finished; /* its stack is released once we are off it */
    void (*observer)(struct scheduler *, enum observation); /* core/ticker.c */
    bool sleeping;
    bool main_interrupted;
    bool aborting; /* every wait kills its task */
    bool loss_reported; /* the main task has been told that there is no event queue */
    bool punctual; /* core/slice.c */

    /* The task that the main task's interrupts have stopped, wherever it was. */
    struct {
        struct task *task;
        bool blocks_thread; /* it was in a blocking fiber */
        bool woken;         /* and its sleep there has been ended since */
    } preempted;

    VALUE self;
    VALUE front; /* what Fiber.scheduler returns: `self`, or a proxy for it */

    /* core/override.c */
    struct {
        VALUE klass;
        size_t serial;
        unsigned int known, overridden; /* bit sets of enum hook */
    } hooks;

    rb_darray(struct timer) timers;
    rb_darray(struct timer_record) timer_records;
    uint32_t unused_timer, timer_sequence;

    /* core/timeout.c */
    struct ccan_list_head unused_timeouts;

    struct backend *backend; /* NULL unless it is installed */
    struct pool_inbox *inbox;
    struct loop_callbacks callbacks;
    size_t watch_count, job_count, sleeper_count, poller_count;
    rb_hrtime_t next_poll;
    rb_hrtime_t next_trim;
    size_t trim_left;

    /* core/spin.c */
    struct {
        size_t offloads; /* as counted at the last sleep */
        unsigned int skips, skips_left;
    } spin;

    struct ccan_list_head live; /* the oldest first */
    size_t live_count;
    struct task main;
    struct rb_mutex_struct *suspended_mutexes; /* of fibers whose task has ended */

    struct ticker *ticker;     /* core/ticker.c */
    struct io_layer *io;       /* io/io.h */
    struct blocking_layer *blocking; /* blocking/blocking.h */

    struct {
        size_t started, failed, switches, polls, offloads;
    } stats;

    struct backend_event events[BACKEND_BATCH];
};

/* A call that a worker makes while a task is parked. */
struct offload {
    struct pool_job job;
    struct scheduler *scheduler;
    const char *activity;
    VALUE target;
    rb_unblock_function_t *unblock; /* RUBY_UBF_IO, a function, or NULL if it cannot be hurried */
    void *unblock_data;
    rb_hrtime_t grace;    /* hold the thread this long before parking */
    rb_hrtime_t deadline; /* when to interrupt it; 0 for never */

    struct task_wait *wait;
    bool cancelling;
    bool reminds; /* its next callback finds `error` pending */
    bool taken;   /* that has raised it, and the caller will after its clean-up */
    bool done;
    VALUE error;   /* what ended the wait, if it did not return */
    VALUE errinfo; /* the fiber's, as the call's callbacks have left it for rb_jump_tag */
};

#endif /* SCHEDULER_CORE_H */
