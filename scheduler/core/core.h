#ifndef SCHEDULER_CORE_H
#define SCHEDULER_CORE_H
/* Tasks, waits and the loop. The GVL protects all that is here. Each function is
 * described where it is defined.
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
 * The main task is always LIVE. Only life.c moves a task on.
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
 * - wait_wake removes the wait's timer and watches and queues the task, so only
 *   the first event counts. A wait also stops being PENDING if a trap handler
 *   closes the scheduler, or forks, in the middle of it.
 * - wait_park returns once the wait is not PENDING and the task's turn in the
 *   ready queue has come. However it ends, nothing stays registered.
 * - Timeout does not end a wait that is WOKEN already; it strikes at the next one.
 *   Fiber#raise and #kill do, and the task passes its wake-up to the next waiter.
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

/* macOS refuses much longer timeouts (Go's runtime/netpoll_kqueue.go). */
#define LONGEST_SLEEP (1000000 * RB_HRTIME_PER_SEC)

/* How often to look at something that has no event to wait for. */
#define PROBE_INTERVAL (10 * RB_HRTIME_PER_MSEC)

enum wait_state {
    WAIT_PENDING,
    WAIT_WOKEN,
    WAIT_TIMED_OUT,
};

enum wait_kind {
    WAIT_SLEEP,
    WAIT_CONDITION,
    WAIT_BLOCK,         /* for the VM's Mutex, Queue or Thread#join */
    WAIT_BLOCKING_LOCK, /* a blocking fiber, for a Mutex that another task has */
    WAIT_UNBLOCK,       /* Ruby code has called #block */
    WAIT_TURN,          /* it was not about to wait, so interrupts that are masked :on_blocking stay pending */
    WAIT_YIELD,
    WAIT_PASS,          /* Thread.pass: a yield, but no blocking call either */
    WAIT_EVENT,         /* whatever `activity` says */
};

/* Made by wait_new. Its caller may then set the second group of fields. */
struct task_wait {
    struct task *task;
    rb_execution_context_t *ec; /* the fiber that waits */
    enum wait_kind kind;
    enum wait_state state;
    const char *activity;       /* with `target` and `events`, only for describing it */
    VALUE target;

    int events;
    bool spares_timeouts;
    int watch_count;
    struct watch *watches;
    rb_hrtime_t deadline;

    struct task_wait *outer;
    rb_hrtime_t review;         /* when the scheduler's reviewer is to be asked again, or 0 */
    uint32_t timer;             /* its number in `timer_records` */
    bool polls;                 /* it has no event, and its deadline is only the next try */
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

/* In this order. */
enum task_life {
    TASK_LIVE,
    TASK_KILLED,
    TASK_ENDING,
    TASK_SETTLED,
    TASK_DONE,
};

/* attachment.c: how the layers above, and the extras, keep state and take part. */

/* The points at which observers are called. Their `task` is the current one unless this says otherwise. */
enum moment {
    MOMENT_INSTALLED,
    MOMENT_REMOVED,
    MOMENT_FORKED,  /* in the child; every task but `task`, which may be NULL, is about to be dropped */
    MOMENT_MARKING, /* the GC is marking `task`; with the main one, also the scheduler */
    MOMENT_FREED,

    MOMENT_TASK_CREATED,  /* `task` is new; on the thread of its creator */
    MOMENT_TASK_ENDING,
    MOMENT_TASK_REPORTED, /* its error, if any, has been dealt with */
    MOMENT_TASK_SETTLED,  /* these two also come for the tasks that a forked child drops */
    MOMENT_TASK_DONE,

    MOMENT_SWITCHING, /* from the current task to `task` */
    MOMENT_RUNNING,   /* it starts, or goes on after a wait */
    MOMENT_PAUSING,   /* it is about to wait, or has ended */

    MOMENT_CHECK,         /* the VM is checking for interrupts, as part of any call or jump */
    MOMENT_INVITED_CHECK, /* the same, at a blocking call or where C code has asked for the check */
    MOMENT_CHECKED,       /* either kind of check is over */

    MOMENT_ROUND,
    MOMENT_IDLE,     /* no task is ready; the loop sleeps unless an observer makes one ready */
    MOMENT_SLEEPING,
    MOMENT_AWAKE,    /* `task` is NULL; from any thread, and perhaps without the GVL */

    MOMENT_COUNT
};

typedef void observer_t(struct scheduler *s, struct task *task);

/* A layer or an extra that keeps state with each scheduler or task. Any member may be left out. */
struct module {
    size_t scheduler_size, task_size;          /* of its state, which starts as zeros */
    void (*initialize)(struct scheduler *);    /* this is where it starts to observe */
    void (*initialize_task)(struct task *);    /* also the main one; must not allocate */
    void (*after_fork)(void);                  /* in each child, scheduler or not */
    size_t (*memsize)(const struct scheduler *);
    void (*count)(const struct scheduler *, VALUE stats); /* adds its own counters */
};

/* Where a module's state is. */
struct attachment {
    size_t scheduler_offset, task_offset;
};

static struct attachment module_attach(const struct module *module);
static inline void *scheduler_state(const struct scheduler *s, const struct attachment *attachment);
static inline void *task_state(const struct task *task, const struct attachment *attachment);
static inline struct task *state_task(const void *state, const struct attachment *attachment);
static void scheduler_observe(struct scheduler *s, enum moment moment, observer_t *observer);
static inline void scheduler_ignore(struct scheduler *s, enum moment moment, observer_t *observer);
static inline void modules_count(const struct scheduler *s, VALUE stats);

/* scheduler.c */

/* What to do with a task's errors, which api/ decides. Both run on a task that is ENDING. */
struct scheduler_policy {
    void (*task_failed)(struct task *, VALUE error);
    void (*clean_up_failed)(struct task *, VALUE error); /* must not call Ruby code */
};

struct scheduler_counts {
    size_t ready, timers, watches, jobs; /* now */
    size_t switches, polls, offloads;    /* so far */
};

static VALUE eFiberError;

static VALUE scheduler_new(VALUE klass, const struct scheduler_policy *policy);
static struct scheduler *scheduler_of(VALUE object);
static struct rb_fiber_scheduler_hooks *scheduler_hooks(void);
static bool scheduler_install(struct scheduler *s, rb_thread_t *th, VALUE front);
static void scheduler_reinstate(struct scheduler *s);
static void scheduler_uninstall(struct scheduler *s);
static void scheduler_abort(struct scheduler *s, bool aborting);
static inline struct scheduler *current_scheduler(void);
static inline VALUE scheduler_object(const struct scheduler *s);
static inline VALUE scheduler_front(const struct scheduler *s);
static inline rb_thread_t *scheduler_thread(const struct scheduler *s);
static inline bool scheduler_installed_p(const struct scheduler *s);
static inline bool scheduler_aborting_p(const struct scheduler *s);
static inline bool scheduler_sleeping_p(const struct scheduler *s);
static inline struct scheduler_counts scheduler_counts(const struct scheduler *s);

/* switch.c */

/* Why the current task might let others run. */
enum occasion {
    FOR_A_WAIT,
    FOR_A_LOCK,    /* that another task of the thread has */
    ON_REQUEST,    /* its code has asked for that, or keeps starting or joining tasks */
    AFTER_A_TURN,  /* its calls could have waited, but for a whole turn none had to */
    JUST_ANYWHERE, /* where the VM checks for interrupts */
};

static inline bool task_may_switch_p(const struct scheduler *s, enum occasion occasion);
static inline bool scheduler_blocking_p(const struct scheduler *s);
static inline void scheduler_serve_main(struct scheduler *s);
bool rb_builtin_scheduler_current_p(void);

/* task.c */

#define EACH_TASK(s, task) for ((task) = next_task(s, NULL); (task); (task) = next_task(s, task))

static inline struct task *current_task(const struct scheduler *s);
static inline struct task *main_task(const struct scheduler *s);
static inline struct task *next_task(const struct scheduler *s, const struct task *task);
static inline struct task *next_ready_task(const struct scheduler *s, const struct task *task);
static inline size_t live_task_count(const struct scheduler *s);
static inline size_t last_task_serial(const struct scheduler *s);
static inline struct task *task_of_fiber(VALUE fiber);
static struct task *task_containing(const rb_execution_context_t *ec);
static inline struct scheduler *task_scheduler(const struct task *task);
static inline VALUE task_fiber(const struct task *task);
static inline rb_execution_context_t *task_base(const struct task *task);
static inline rb_execution_context_t *task_running_fiber(const struct task *task);
static inline enum task_life task_life(const struct task *task);
static inline size_t task_serial(const struct task *task);
static inline VALUE task_value(const struct task *task);
static inline const struct task_wait *task_wait(const struct task *task);
static inline bool task_main_p(const struct task *task);
static inline bool task_is_caller_p(const struct task *task);
static inline bool task_queued_p(const struct task *task);
static inline bool task_shielded_p(const struct task *task);
static inline size_t task_busy_size(void);
static inline void task_enqueue(struct scheduler *s, struct task *task);
static void task_interrupt(struct task *task, VALUE error);
static inline VALUE task_pending_interrupts(const struct task *task);
static inline bool task_interrupt_queued_p(const struct task *task, VALUE interrupt);

/* line.c */
static inline void wait_wake(struct scheduler *s, struct task_wait *wait, enum wait_state state);
static inline void wait_unregister(struct scheduler *s, struct task_wait *wait);
static inline bool wait_unblockable_p(const struct task_wait *wait);
static inline void watch_link(struct watch *watch, struct task_wait *wait, struct ccan_list_head *list);
static inline void waiter_wake(const struct waiter *waiter);
static inline struct waiter *line_first(const struct ccan_list_head *line);
static inline void line_join(struct ccan_list_head *line, struct waiter *waiter, struct task *task);
static inline void line_leave(struct ccan_list_head *line, struct waiter *waiter);
static inline void line_wake_all(const struct ccan_list_head *line);
static inline void line_disband(struct ccan_list_head *line, bool wake);

/* life.c */
static inline void task_pace(struct scheduler *s);
static struct task *task_new(struct scheduler *s, VALUE proc, int argc, const VALUE *argv, int kw_splat);
static inline VALUE task_launch(struct task *task);
static bool task_kill(struct task *task);
static void task_kill_again(struct task *task);
static void task_clean_up(struct task *task, VALUE (*function)(VALUE), VALUE argument);

/* timer.c */
static inline rb_hrtime_t earlier(rb_hrtime_t a, rb_hrtime_t b);
static rb_hrtime_t deadline_after(rb_hrtime_t duration);
static rb_hrtime_t deadline_from_timeval(const struct timeval *timeout);
static inline rb_hrtime_t deadline_from_interval(VALUE interval);
static rb_hrtime_t deadline_from_checked_limit(VALUE limit);
static inline rb_hrtime_t timer_next_deadline(const struct scheduler *s);

/* loop.c */

/* Takes the backend's events. */
struct dispatcher {
    void (*dispatch)(struct scheduler *, const struct backend_event *, int count);
    void (*rewatch)(struct scheduler *); /* the backend has forgotten every watch */
};

static void loop_set_dispatcher(struct scheduler *s, const struct dispatcher *dispatcher);
static int loop_watch(struct scheduler *s, int fd, uint32_t tag, int previous, int events);
static bool loop_renew_backend(struct scheduler *s, bool lost);
static inline size_t loop_poll_serial(const struct scheduler *s);
static inline void loop_run_next(struct scheduler *s, struct task *task);
static inline void loop_hasten_poll(struct scheduler *s);
static void loop_gather(struct scheduler *s);
static void loop_doze(struct scheduler *s, rb_blocking_function_t *function, void *argument, rb_unblock_function_t *wake, void *wake_data);
static void loop_trim_all_stacks(struct scheduler *s);

/* timeout.c */
static VALUE timeout_run(struct scheduler *s, rb_hrtime_t deadline, VALUE duration, int argc, const VALUE *argv);
static inline rb_hrtime_t timeouts_deadline(const struct task *task);
static rb_hrtime_t timeouts_expire(struct task *task);
static inline unsigned int timeouts_level_of(const struct task *task, VALUE error);
static inline rb_hrtime_t timeouts_spare(struct task *task);
static inline void timeouts_stop_sparing(struct task *task, rb_hrtime_t before);

/* wait.c */

/* Called at each check for interrupts, and may add to or take from the current task's.
 * Returns when to call it again if the task is still waiting, or NO_DEADLINE. */
typedef rb_hrtime_t reviewer_t(struct task *, bool waiting);

static inline struct task_wait wait_new(struct scheduler *s, enum wait_kind kind, VALUE target, rb_hrtime_t deadline);
static inline struct task_wait wait_new_event(struct scheduler *s, const char *activity, VALUE target, rb_hrtime_t deadline);
static void wait_poll_after(struct task_wait *wait, rb_hrtime_t delay);
static enum wait_state wait_park(struct scheduler *s, struct task_wait *wait);
static inline enum wait_state wait_for(struct scheduler *s, enum wait_kind kind, VALUE target, rb_hrtime_t deadline);
static inline enum wait_state wait_in_line(struct waiter *waiter, struct task_wait *wait);
static enum wait_state wait_among(struct ccan_list_head *line, struct task_wait *wait);
static void wait_back_off(struct scheduler *s, const char *activity, VALUE target, rb_hrtime_t *delay);
static inline bool wait_checkpoint(struct scheduler *s, enum occasion occasion);
static inline bool wait_due_p(struct scheduler *s);
static inline void wait_set_reviewer(struct scheduler *s, reviewer_t *reviewer);

/* interrupt.c */

VALUE rb_builtin_scheduler_shield(VALUE (*function)(VALUE), VALUE argument, bool abortable);

/* sync.c */
static inline rb_hrtime_t sleep_deadline(int argc, const VALUE *argv);
static bool sync_wait_in_hook(struct scheduler *s, enum wait_kind kind, VALUE blocker, rb_hrtime_t deadline);
static inline bool sync_unblock(struct scheduler *s, VALUE blocker, const rb_execution_context_t *ec, bool from_ruby);
static void sync_wake_task(struct task *task);

/* override.c */

enum hook {
    HOOK_KERNEL_SLEEP,
    HOOK_BLOCK,
    HOOK_UNBLOCK,
    HOOK_IO_WAIT,
    HOOK_IO_SELECT,
    HOOK_IO_READ,
    HOOK_IO_WRITE,
    HOOK_IO_PREAD,
    HOOK_IO_PWRITE,
    HOOK_IO_CLOSE,
    HOOK_PROCESS_WAIT,
    HOOK_ADDRESS_RESOLVE,
    HOOK_BLOCKING_OPERATION_WAIT,
    HOOK_COUNT
};

static inline bool override_applies_p(struct scheduler *s, enum hook hook);
static inline VALUE override_call(struct scheduler *s, enum hook hook, int argc, const VALUE *argv);
static unsigned int override_survey(VALUE proxy);
static void override_reset(struct scheduler *s, unsigned int proxy_hooks);

/* offload.c */

/* A call that a worker makes while a task is parked. Its caller sets the first group of fields. */
struct offload {
    struct scheduler *scheduler;
    const char *activity;
    VALUE target;
    rb_unblock_function_t *unblock; /* RUBY_UBF_IO, a function, or NULL if it cannot be hurried */
    void *unblock_data;
    rb_hrtime_t grace;    /* hold the thread this long before parking */
    rb_hrtime_t deadline; /* when to interrupt it; 0 for never */
    bool foreign;         /* it is any C function, and may call back into Ruby */
    jmp_buf *escape;      /* a foreign call sets this on the worker */
    void (*exchange)(void *lent); /* if set, the worker and the task each call it before and after a callback */
    void *lent;

    /* To be read when it has finished. */
    struct pool_job job;
    void *(*callback)(void *); /* the last that it made, if any */
    bool abandoned;            /* a callback has raised, and the worker has left the call by `escape` */

    struct task *task;
    struct task_wait *wait;
    enum job_state seen; /* what the task last knew the job to be */
    bool cancelling;
    bool unblocked;     /* `unblock` has been called since the last reason to */
    bool error_pending; /* the next callback is to find `error` among its interrupts */
    bool error_taken;   /* a callback has caught `error`, so it is the C function's business */
    VALUE error;        /* what interrupted the wait */
    VALUE errinfo;      /* the fiber's, as the callbacks have left it for rb_jump_tag */
};

static int offload_submit(struct offload *offload, void *(*function)(void *), void *data);
static void offload_expect(struct offload *offload);
static int offload_finish(struct offload *offload);
static ssize_t offload_result(const struct offload *offload, int state);
static void offload_postpone(const struct offload *offload, int state, bool until_wait);
static void offload_cancel(struct offload *offload);
static ssize_t offload_call(struct offload *offload, rb_blocking_function_t *function, void *argument, bool ends_by_itself);
NORETURN(static void offload_refuse(int error));
static inline bool offload_worthwhile_p(const struct scheduler *s);
static inline bool offload_serving_p(const struct task *task);
static inline void offload_count(struct scheduler *s);
static inline struct pool_inbox *offload_inbox(const struct scheduler *s);
static VALUE call_in_place(rb_blocking_function_t *function, void *argument);

#endif /* SCHEDULER_CORE_H */
