/* The scheduler's data. The GVL protects all of it; only pool.c runs without.
 *
 * A *task* is what a thread would be: a scheduled fiber, together with any
 * fibers that it resumes, such as an Enumerator's. The thread's own program
 * is a task too, the *main task*. One task is current. Every other one is
 * parked in wait_park, or has yet to start.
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
 */

#define NO_DEADLINE RB_HRTIME_MAX
#define NO_TIMER UINT32_MAX

enum wait_state {
    WAIT_PENDING,
    WAIT_WOKEN,
    WAIT_TIMED_OUT,
};

enum wait_kind {
    /* Scheduler#unblock ends these three. */
    WAIT_SLEEP,
    WAIT_CONDITION,
    WAIT_BLOCK,

    WAIT_BLOCKING_LOCK, /* so it does this one: a blocking fiber wants a Mutex */
    WAIT_HANDOFF,       /* lets another task run, and is next in line */
    WAIT_YIELD,
    WAIT_RUN,
    WAIT_JOIN,
    WAIT_IO,
    WAIT_SELECT,
    WAIT_CHILD,
    WAIT_FILE_LOCK,
    WAIT_FIFO,
    WAIT_LOOKUP,
    WAIT_OFFLOAD,
};

struct task_wait {
    struct task *task;
    rb_execution_context_t *ec; /* the fiber that waits */
    struct task_wait *outer;
    enum wait_kind kind;
    enum wait_state state;
    VALUE target;               /* only for describing the wait */
    int events;                 /* likewise */
    int watch_count;
    struct watch *watches;
    rb_hrtime_t deadline;
    uint32_t timer;             /* its number in `timer_records` */
};

/* One wait's interest in one descriptor. */
struct watch {
    struct ccan_list_node node;
    struct task_wait *wait;
    struct descriptor *descriptor;
    int events;
    int ready;  /* the poll(2) bits that ended the wait */
    bool linked;
};

/* A place in a first come, first served line. */
struct place {
    struct ccan_list_node node;
    struct task *task;
    struct task_wait *wait; /* while it waits */
};

/* What we know of a descriptor number. It outlives the files that have it. */
struct descriptor {
    int fd;
    int watched;              /* what the backend watches; may exceed what is waited for */
    uint32_t tag;             /* tells events from those of an earlier registration */
    unsigned int close_count;
    size_t owner;             /* the serial of the IO that registered it, or 0 */
    size_t selected_by;       /* likewise, of an IO given to the IO.select under way */
    unsigned char reads_to_skip, skip_length;
    struct ccan_list_head watches;
    struct ccan_list_head readers, writers; /* of struct place */
    struct ccan_list_head jobs;
};

/* An open Timeout.timeout block, on its fiber's stack. */
struct rb_scheduler_timeout {
    struct rb_scheduler_timeout *outer;
    rb_hrtime_t deadline;
    bool expired;
    int argc;
    const VALUE *argv; /* the exception class, then its arguments */
    VALUE exception;
};

/* What core is about to wait for, through an overridden hook. */
struct announcement {
    VALUE blocker;         /* Qundef if nothing */
    size_t stray_unblocks; /* the task's count at that time */
};

struct task {
    struct ccan_list_node ready_node;
    struct task_wait *wait;
    rb_execution_context_t *ec;   /* where to switch to */
    rb_execution_context_t *base; /* its first fiber, in whose memory this struct is */
    struct scheduler *scheduler;

    bool queued;
    bool rescan_due; /* the GC has been told that the fiber changed */
    bool has_waited;
    bool blocks_thread; /* it was in a blocking fiber when it was preempted */
    bool thread_woken;  /* and its sleep there was ended meanwhile */
    bool killed;
    bool ending; /* its block is over */
    bool cancelled;
    bool joinable; /* `result` is final */
    bool finished;
    bool failed;
    bool collected;
    bool sleep_timed_out;
    unsigned char calls_without_wait;
    unsigned int shield_depth, relock_depth;
    rb_hrtime_t slice_end;

    /* The thread's fields of the same meaning, while another task is current. */
    VALUE last_status, interrupts, interrupt_masks;
    struct rb_mutex_struct *mutexes;

    struct announcement announcement;
    size_t stray_unblocks; /* how many found no wait for their blocker */
    VALUE early_unblock;  /* the blocker of an unblock that came before its wait */
    VALUE thread_error;   /* a Thread#raise that arrived during Fiber.blocking */
    struct nogvl_call *offered_call;
    VALUE closing_io;

    struct ccan_list_node live_node;
    struct ccan_list_head joiners; /* of struct place */
    VALUE foreign_joiners;         /* a Queue that other threads wait on */
    VALUE result;                  /* the block's value, or the error if `failed` */
    size_t failure_number;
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

enum hook {
    HOOK_FIBER,
    HOOK_KERNEL_SLEEP,
    HOOK_BLOCK,
    HOOK_UNBLOCK,
    HOOK_IO_WAIT,
    HOOK_IO_READ,
    HOOK_IO_WRITE,
    HOOK_IO_PREAD,
    HOOK_IO_PWRITE,
    HOOK_IO_SELECT,
    HOOK_IO_CLOSE,
    HOOK_PROCESS_WAIT,
    HOOK_ADDRESS_RESOLVE,
    HOOK_BLOCKING_OPERATION_WAIT,
    HOOK_COUNT
};

enum phase {
    PHASE_ALLOCATED,
    PHASE_INITIALIZED,
    PHASE_INSTALLED,
    PHASE_CANCELLING, /* the fibers were killed; their ensure blocks may wait */
    PHASE_SWEEPING,   /* so were those that the ensure blocks started; no new ones */
    PHASE_ABORTING,   /* every wait kills its fiber */
    PHASE_CLOSED,
};

enum observation {
    OBSERVE_RUNNING,
    OBSERVE_PAUSING,
    OBSERVE_INTERRUPT,
    OBSERVE_CLOSING,
};

struct scheduler {
    rb_thread_t *thread;
    struct task *current;
    struct ccan_list_head ready;
    size_t ready_count;
    size_t round_left;    /* tasks to run before looking at timers and descriptors */
    struct task *finished; /* its stack is released once we are off it */
    struct task *preempted; /* by the main task's interrupts */
    void (*observer)(struct scheduler *, enum observation);
    bool sleeping;
    bool woken_in_bulk;
    bool main_interrupted;
    bool thread_failed;
    enum phase phase;

    VALUE self;
    struct {
        VALUE klass;
        size_t serial;
        unsigned int known, overridden; /* bit sets of enum hook */
    } hooks;

    rb_darray(struct timer) timers;
    rb_darray(struct timer_record) timer_records;
    uint32_t unused_timer, timer_sequence;

    rb_darray(struct descriptor *) descriptors;
    struct ccan_list_head children; /* that are being waited for */
    size_t watch_count;
    size_t sleeper_count;
    int stale_polls;
    rb_hrtime_t next_poll;
    bool stacks_released;
    rb_hrtime_t next_trim;

    size_t job_count;
    struct ccan_list_head finished_jobs; /* under the pool's lock */
    rb_atomic_t has_finished_jobs;

    struct ccan_list_head live;
    size_t live_count, cancelled_count;
    struct task main;

    VALUE first_failure;  /* the Fiber */
    VALUE later_failures; /* a WeakMap of them */
    size_t uncollected_count;
    VALUE error_handler;
    struct stall_watch *stall_watch;

    struct {
        size_t started, failed, switches, polls, offloads;
    } stats;

    struct backend backend;
};

static VALUE eFiberError;

/* What a part calls in one that is included after it. */
static void pool_collect_finished(struct scheduler *s);
static void pool_replace_backend(struct scheduler *s, const struct backend *fresh);
static void descriptor_stop_jobs(struct descriptor *descriptor);
static void children_wake(struct scheduler *s, rb_pid_t pid);
static void descriptors_dispatch(struct scheduler *s, int count);
static rb_hrtime_t timeouts_deliver(struct scheduler *s, struct task_wait *wait);
