/* Choosing the next task: polling, firing timers and going to sleep.
 *
 * Tasks run in rounds, each of those that were ready when it began. Timers and
 * descriptors are looked at between rounds, so busy fibers cannot starve them.
 */

/* Between rounds that are shorter than this, a poll would be most of the work. */
#define POLL_INTERVAL (20 * RB_HRTIME_PER_USEC)

/* macOS refuses much longer timeouts (Go's runtime/netpoll_kqueue.go). */
#define LONGEST_SLEEP (1000000 * RB_HRTIME_PER_SEC)

/* The pace of whatever has no event to wait for. */
#define PROBE_INTERVAL (10 * RB_HRTIME_PER_MSEC)

/* Stacks that nobody has needed for this long are given back, a batch at a time
 * so that events are not kept waiting. */
#define TRIM_PERIOD (200 * RB_HRTIME_PER_MSEC)
#define TRIM_BATCH 128

static void
loop_fire_timers(struct scheduler *s, rb_hrtime_t now)
{
    for (rb_hrtime_t deadline; (deadline = timer_next_deadline(s)) <= now;) {
        struct task_wait *wait = timer_first_wait(s);

        timer_remove(s, wait);
        if (deadline == wait->deadline) {
            wait_wake(s, wait, WAIT_TIMED_OUT);
        }
        else {
            task_enqueue(s, wait->task); /* to raise a Timeout, for which the timer was set */
        }
    }
}

static inline void
loop_fire_due_timers(struct scheduler *s)
{
    if (timer_count(s)) loop_fire_timers(s, rb_hrtime_now());
}

static void
loop_trim_stacks(struct scheduler *s, rb_hrtime_t now)
{
    if (now < s->next_trim) return;
    if (!s->trim_left && rb_fiber_task_unmap_stacks()) return; /* vm/stack_size.c */

    if (!s->trim_left) s->trim_left = rb_fiber_task_spare_stacks(true);

    size_t batch = s->trim_left < TRIM_BATCH ? s->trim_left : TRIM_BATCH;
    rb_fiber_task_trim_stacks(batch);
    s->trim_left -= batch;
    if (!s->trim_left) s->next_trim = batch || rb_fiber_task_spare_stacks(false) ? now + TRIM_PERIOD : NO_DEADLINE;
}

static void
loop_receive_job(struct pool_job *job)
{
    const struct offload *offload = ccan_container_of(job, struct offload, job);

    if (offload->wait) wait_wake(offload->scheduler, offload->wait, WAIT_WOKEN);
}

static inline void
loop_collect_jobs(struct scheduler *s)
{
    if (s->job_count) rb_pool_inbox_collect(s->inbox, loop_receive_job);
}

/* Returns false, with errno set, if there is no new queue to be had. */
static bool
loop_renew_backend(struct scheduler *s, bool lost)
{
    if (rb_backend_renew(s->backend, lost) < 0) return false;

    s->loss_reported = false;
    if (s->callbacks.rewatch) s->callbacks.rewatch(s);
    return true;
}

/* Takes the result of any rb_backend_wait, since each may use up a worker's wake-up. */
static void
loop_receive(struct scheduler *s, int count)
{
    s->stats.polls++;
    if (count > 0) s->callbacks.dispatch(s, s->events, count);

    /* Some C library has closed descriptors that were not its own. */
    if (count < 0 && !loop_renew_backend(s, true)) {
        const rb_hrtime_t pause = PROBE_INTERVAL;
        VALUE error = rb_syserr_new(errno, "the scheduler has lost its event queue");

        rb_thread_task_sleep(s->thread, &pause, false);

        /* Jobs and timers need no queue, and tasks that the first error has cancelled must get to end. */
        if (s->watch_count && !(s->loss_reported && s->ready_count)) {
            s->loss_reported = true;
            task_interrupt(&s->main, error);
        }
    }
    loop_collect_jobs(s);
}

static void
loop_poll(struct scheduler *s)
{
    static const struct timespec no_time;

    loop_receive(s, rb_backend_wait(s->backend, &no_time, s->events));
}

/* Queues whatever has become ready, without waiting. */
static void
loop_gather(struct scheduler *s)
{
    loop_collect_jobs(s);
    if (!s->watch_count && !timer_count(s) && s->next_trim == NO_DEADLINE) return;

    rb_hrtime_t now = rb_hrtime_now();
    if (s->watch_count && now >= s->next_poll) {
        s->next_poll = now + POLL_INTERVAL;
        loop_poll(s);
    }
    loop_fire_timers(s, now);
    loop_trim_stacks(s, now);
}

struct loop_sleep {
    struct scheduler *scheduler;
    const struct timespec *timeout;
    int count;

    /* core/ticker.c */
    void (*observer)(struct scheduler *, enum observation); /* another thread may change the scheduler's */
};

static VALUE
loop_sleep_without_gvl(void *argument)
{
    struct loop_sleep *sleep = argument;
    struct scheduler *s = sleep->scheduler;

    sleep->count = rb_backend_wait(s->backend, sleep->timeout, s->events);
    if (sleep->observer) sleep->observer(s, OBSERVE_AWAKE); /* core/ticker.c */
    return Qnil;
}

static void
loop_wake_backend(void *backend)
{
    rb_backend_wake(backend);
}

static void
loop_sleep_in_backend(struct scheduler *s, const rb_hrtime_t *duration)
{
    /* Getting the GVL back from a busy thread takes its whole time slice. */
    if (s->watch_count && !rb_thread_alone()) loop_poll(s);
    loop_collect_jobs(s);
    if (s->ready_count) return;

    struct timespec timeout;
    struct loop_sleep sleep = {s, rb_hrtime2timespec(&timeout, duration)};

    sleep.observer = s->observer; /* core/ticker.c */
    s->sleeping = true;
    observe(s, OBSERVE_SLEEPING); /* core/ticker.c */
    rb_thread_task_without_gvl(loop_sleep_without_gvl, &sleep, loop_wake_backend, s->backend, true);
    s->sleeping = false;
    loop_receive(s, sleep.count);
}

/* With no descriptor or job to wait for, sleep as any thread does. Ruby then
 * counts this one when it looks for a deadlock. */
static void
loop_sleep_as_thread(struct scheduler *s, const rb_hrtime_t *duration)
{
    /* Kernel#sleep waits for a signal, so Ruby takes it for no deadlock. */
    bool deadlockable = !duration && !s->sleeper_count;

    /* A blocking fiber that can never get its Mutex is told so, as under any scheduler. */
    if (deadlockable && s->main.wait->kind == WAIT_BLOCKING_LOCK && rb_thread_task_others_stuck_p(s->thread)) {
        wait_wake(s, s->main.wait, WAIT_TIMED_OUT);
        return;
    }

    s->sleeping = true;
    observe(s, OBSERVE_SLEEPING); /* core/ticker.c */
    rb_thread_task_sleep(s->thread, duration, deadlockable);
    s->sleeping = false;
}

static bool spin_before_sleep(struct scheduler *s); /* core/spin.c */

static void
loop_sleep(struct scheduler *s)
{
    rb_hrtime_t deadline = timer_next_deadline(s), remaining, *duration = NULL;

    VM_ASSERT(s->current == &s->main && s->main.wait);
    if (spin_before_sleep(s)) return; /* core/spin.c */
    if (earlier(deadline, s->next_trim) != NO_DEADLINE) {
        rb_hrtime_t now = rb_hrtime_now();

        loop_trim_stacks(s, now);
        deadline = earlier(deadline, s->next_trim);
        remaining = earlier(rb_hrtime_sub(deadline, now), LONGEST_SLEEP);
        if (deadline != NO_DEADLINE) duration = &remaining;
    }

    bool in_backend = s->watch_count || s->job_count;

    /* core/slice.c */
    /* The ticker must hear when a timer ends the sleep, before the GVL is back. */
    if (s->punctual && duration) in_backend = true;

    if (in_backend) {
        loop_sleep_in_backend(s, duration);
    }
    else if (!duration || *duration) {
        loop_sleep_as_thread(s, duration);
    }
    loop_fire_due_timers(s);
}

static void
loop_begin_round(struct scheduler *s)
{
    observe(s, OBSERVE_ROUND); /* core/ticker.c */
    if (s->ready_count) {
        loop_gather(s);
    }
    else if (s->current == &s->main) {
        loop_sleep(s);
    }
    s->round_left = s->ready_count;
}

/* The task to run now. If none is ready it is the main task, out of turn. */
static inline struct task *
loop_next(struct scheduler *s)
{
    if (UNLIKELY(s->main_interrupted)) return &s->main;
    if (!s->round_left || !s->ready_count) loop_begin_round(s);

    struct task *task = ccan_list_top(&s->ready, struct task, ready_node);
    if (!task) return &s->main;

    task_dequeue(s, task);
    s->round_left--;
    prefetch_ready(s); /* core/prefetch.c */
    return task;
}
