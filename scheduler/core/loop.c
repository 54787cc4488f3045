/* Choosing the next task: polling, firing timers and going to sleep.
 *
 * Tasks run in rounds. A round runs each task that was ready when it began. Timers and
 * descriptors are looked at between rounds, so busy fibers cannot starve them.
 */

/* Busy rounds poll at most this often, or polling would be most of their work. */
#define POLL_INTERVAL (20 * RB_HRTIME_PER_USEC)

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
            task_enqueue(s, wait->task); /* the timer was set for a Timeout, or for a review */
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
    if (!s->trim_left && rb_fiber_task_unmap_stacks()) return;

    if (!s->trim_left) s->trim_left = rb_fiber_task_spare_stacks(true);

    size_t batch = s->trim_left < TRIM_BATCH ? s->trim_left : TRIM_BATCH;
    rb_fiber_task_trim_stacks(batch);
    s->trim_left -= batch;
    if (!s->trim_left) s->next_trim = batch || rb_fiber_task_spare_stacks(false) ? now + TRIM_PERIOD : NO_DEADLINE;
}

static void
loop_trim_all_stacks(struct scheduler *s)
{
    rb_fiber_task_trim_stacks(SIZE_MAX);
    while (rb_fiber_task_unmap_stacks()) continue;
    s->next_trim = NO_DEADLINE;
    s->trim_left = 0;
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

static void
loop_set_dispatcher(struct scheduler *s, const struct dispatcher *dispatcher)
{
    s->dispatcher = dispatcher;
}

/* As rb_backend_watch. */
static int
loop_watch(struct scheduler *s, int fd, uint32_t tag, int previous, int events)
{
    errno = EBADF;
    return s->installed ? rb_backend_watch(s->backend, fd, tag, previous, events) : -1;
}

/* Goes up by one with each batch of events from the backend. */
static inline size_t
loop_poll_serial(const struct scheduler *s)
{
    return s->poll_serial;
}

/* Makes the next loop_gather ask the backend, however lately that was asked. */
static inline void
loop_hasten_poll(struct scheduler *s)
{
    s->next_poll = 0;
}

/* Returns false, with errno set, if there is no new queue to be had. */
static bool
loop_renew_backend(struct scheduler *s, bool lost)
{
    if (rb_backend_renew(s->backend, lost) < 0) return false;

    s->loss_reported = false;
    if (s->dispatcher) s->dispatcher->rewatch(s);
    return true;
}

/* Must follow every rb_backend_wait: even one with no events may have used up a worker's wake-up. */
static void
loop_receive(struct scheduler *s, int count)
{
    s->poll_serial++;
    if (count > 0) s->dispatcher->dispatch(s, s->events, count);

    /* Some C library has closed descriptors that were not its own. */
    if (count < 0 && !loop_renew_backend(s, true)) {
        const rb_hrtime_t pause = PROBE_INTERVAL;
        VALUE error = rb_syserr_new(errno, "the scheduler has lost its event queue");

        rb_thread_task_sleep(s->thread, &pause, false);

        /* Only watches need the queue. Do not raise again while tasks that the first error cancelled are ending. */
        if (s->watch_count && !(s->loss_reported && s->ready_count)) {
            s->loss_reported = true;
            task_interrupt(s->main, error);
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

/* Calls `function` without the GVL. Any thread that makes a task ready, or interrupts
 * this one, calls `wake`. If an interrupt is pending, no call is made. */
static void
loop_doze(struct scheduler *s, rb_blocking_function_t *function, void *argument, rb_unblock_function_t *wake, void *wake_data)
{
    s->sleeping = true;
    rb_thread_task_without_gvl(function, argument, wake, wake_data, true);
    s->sleeping = false;
}

struct loop_sleep {
    struct scheduler *scheduler;
    const struct timespec *timeout;
    int count;

    /* A copy of those of MOMENT_AWAKE, since another thread may change the list while we have no GVL. */
    int observer_count;
    observer_t *observers[MOST_OBSERVERS];
};

static VALUE
loop_sleep_without_gvl(void *argument)
{
    struct loop_sleep *sleep = argument;
    struct scheduler *s = sleep->scheduler;

    sleep->count = rb_backend_wait(s->backend, sleep->timeout, s->events);
    for (int i = sleep->observer_count; i-- > 0;) sleep->observers[i](s, NULL);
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
    /* Poll first: once the GVL is released, a busy thread may keep it for a whole time slice. */
    if (s->watch_count && !rb_thread_alone()) loop_poll(s);
    loop_collect_jobs(s);
    if (s->ready_count) return;

    struct timespec timeout;
    struct loop_sleep sleep = {s, rb_hrtime2timespec(&timeout, duration), 0, s->observer_counts[MOMENT_AWAKE]};

    MEMCPY(sleep.observers, s->observers[MOMENT_AWAKE], observer_t *, sleep.observer_count);
    observers_tell(s, MOMENT_SLEEPING, s->current);
    loop_doze(s, loop_sleep_without_gvl, &sleep, loop_wake_backend, s->backend);
    loop_receive(s, sleep.count);
}

/* With no descriptor or job to wait for, sleep as any thread does. Ruby then
 * counts this one when it looks for a deadlock. */
static void
loop_sleep_as_thread(struct scheduler *s, const rb_hrtime_t *duration)
{
    /* A signal may end Kernel#sleep, so Ruby does not count that as a deadlock. */
    bool deadlockable = !duration && !s->sleeper_count;

    /* A blocking fiber that can never get its Mutex is told so, as under any scheduler. */
    if (deadlockable && s->main->wait->kind == WAIT_BLOCKING_LOCK && rb_thread_task_others_stuck_p(s->thread)) {
        wait_wake(s, s->main->wait, WAIT_TIMED_OUT);
        return;
    }

    s->sleeping = true;
    observers_tell(s, MOMENT_SLEEPING, s->current);
    rb_thread_task_sleep(s->thread, duration, deadlockable);
    s->sleeping = false;
}

static void
loop_sleep(struct scheduler *s)
{
    VM_ASSERT(s->current == s->main && s->main->wait);
    observers_tell(s, MOMENT_IDLE, s->current);
    if (s->ready_count || s->main->wait->state != WAIT_PENDING || vm_interrupt_due_p(s->main->wait->ec)) return;

    rb_hrtime_t deadline = timer_next_deadline(s), remaining, *duration = NULL;

    if (earlier(deadline, s->next_trim) != NO_DEADLINE) {
        rb_hrtime_t now = rb_hrtime_now();

        loop_trim_stacks(s, now);
        deadline = earlier(deadline, s->next_trim);
        remaining = earlier(rb_hrtime_sub(deadline, now), LONGEST_SLEEP);
        if (deadline != NO_DEADLINE) duration = &remaining;
    }

    /* Observers of MOMENT_AWAKE must hear of a timer before the GVL is back, which only this sleep allows. */
    if (s->watch_count || s->job_count || (duration && s->observer_counts[MOMENT_AWAKE])) {
        loop_sleep_in_backend(s, duration);
    }
    else if (!duration || *duration) {
        loop_sleep_as_thread(s, duration);
    }
    loop_fire_due_timers(s);
}

static inline bool
loop_handing_off_p(const struct task *task)
{
    return task && task->wait && task->wait->kind == WAIT_TURN;
}

/* Puts a ready task first, and lengthens the round by it. But nothing may come between
 * the two tasks of a hand-off. The one that has handed off is first or second in line. */
static inline void
loop_run_next(struct scheduler *s, struct task *task)
{
    const struct task *first = next_ready_task(s, NULL);

    if (loop_handing_off_p(first) || loop_handing_off_p(next_ready_task(s, first))) return;

    task_enqueue_first(s, task);
    s->round_left++;
}

static void
loop_begin_round(struct scheduler *s)
{
    s->round_left = 0;
    observers_tell(s, MOMENT_ROUND, s->current);
    if (s->round_left) return; /* an observer has made the old round longer */

    if (s->ready_count) {
        loop_gather(s);
    }
    else if (s->current == s->main) {
        loop_sleep(s);
    }
    s->round_left = s->ready_count;
}

/* The task to run now. If none is ready it is the main task, out of turn. */
static inline struct task *
loop_next(struct scheduler *s)
{
    if (UNLIKELY(s->main_interrupted)) return s->main;
    if (!s->round_left || !s->ready_count) loop_begin_round(s);

    struct task *task = ccan_list_top(&s->ready, struct task, ready_node);
    if (!task) return s->main;

    task_dequeue(s, task);
    s->round_left--;
    return task;
}
