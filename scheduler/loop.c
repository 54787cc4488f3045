/* Choosing the next task: polling, firing timers and going to sleep.
 *
 * Tasks run in rounds, each of those that were ready when it began. Timers and
 * descriptors are looked at between rounds, so busy fibers cannot starve them.
 */

/* Between rounds that are shorter than this, a poll would be most of the work. */
#define POLL_INTERVAL (20 * RB_HRTIME_PER_USEC)

/* macOS refuses much longer timeouts. */
#define LONGEST_SLEEP (1000000 * RB_HRTIME_PER_SEC)

/* For loop_sleep_for_threads. */
#define BULK_WAKE 16
#define BRIEF_SLEEP (10 * RB_HRTIME_PER_MSEC)

/* Spare stacks are given back after this long without a fiber ending, a batch
 * at a time so that events are not kept waiting. */
#define TRIM_DELAY (100 * RB_HRTIME_PER_MSEC)
#define TRIM_BATCH 128

/* With this many tasks, one that has waited is no longer in the CPU's caches. */
static inline bool
scheduler_crowded_p(const struct scheduler *s)
{
    return s->live_count > 256;
}

/* Timers are fired this many at a time, so that their waits are fetched together. */
#define TIMER_BATCH 32

static void
loop_fire_timers(struct scheduler *s, rb_hrtime_t now)
{
    while (timer_next_deadline(s) <= now) {
        struct {
            struct task_wait *wait;
            rb_hrtime_t deadline;
        } due[TIMER_BATCH];
        int count = 0;

        do {
            struct timer timer = rb_darray_get(s->timers, 0);

            due[count].wait = timer_record(s, timer.number)->wait;
            due[count].deadline = timer.deadline;
            prefetch(due[count].wait, sizeof(struct task_wait));
            timer_release(s, timer.number);
        } while (++count < TIMER_BATCH && timer_next_deadline(s) <= now);

        for (int i = 0; i < count; i++) PREFETCH_MEMBERS(due[i].wait->task, ready_node, queued);

        for (int i = 0; i < count; i++) {
            struct task_wait *wait = due[i].wait;

            wait->timer = NO_TIMER;
            if (due[i].deadline == wait->deadline) {
                wait_wake(s, wait, WAIT_TIMED_OUT);
            }
            else {
                task_enqueue(s, wait->task); /* to raise a Timeout, for which the timer was set */
            }
        }
    }
}

static inline void
loop_fire_due_timers(struct scheduler *s)
{
    if (rb_darray_size(s->timers)) loop_fire_timers(s, rb_hrtime_now());
}

static void
loop_poll_now(struct scheduler *s)
{
    static const struct timespec no_time;

    s->stats.polls++;
    descriptors_dispatch(s, backend_wait(&s->backend, &no_time));
}

/* Queues whatever has become ready, without waiting. */
static void
loop_gather(struct scheduler *s)
{
    if (s->job_count) pool_collect_finished(s);
    if (!s->watch_count && !rb_darray_size(s->timers)) return;

    rb_hrtime_t now = rb_hrtime_now();
    if (s->watch_count && now >= s->next_poll) {
        s->next_poll = now + POLL_INTERVAL;
        loop_poll_now(s);
    }
    loop_fire_timers(s, now);
}

struct loop_sleep {
    struct backend *backend;
    const struct timespec *timeout;
    int count;
};

static void *
loop_sleep_in_backend(void *argument)
{
    struct loop_sleep *sleep = argument;

    sleep->count = backend_wait(sleep->backend, sleep->timeout);
    return NULL;
}

static void
loop_interrupt_sleep(void *backend)
{
    backend_wake(backend);
}

static void
loop_sleep_for_events(struct scheduler *s, const rb_hrtime_t *duration)
{
    if (s->job_count) pool_collect_finished(s);
    /* Getting the GVL back from a busy thread takes its whole time slice. */
    if (s->watch_count && !rb_thread_alone()) loop_poll_now(s);
    if (s->ready_count) return;

    struct timespec timeout;
    struct loop_sleep sleep = {.backend = &s->backend, .timeout = rb_hrtime2timespec(&timeout, duration)};

    s->sleeping = true;
    rb_nogvl(loop_sleep_in_backend, &sleep, loop_interrupt_sleep, &s->backend, RB_NOGVL_INTR_FAIL);
    s->sleeping = false;

    s->stats.polls++;
    descriptors_dispatch(s, sleep.count);
    if (s->job_count) pool_collect_finished(s);
}

/* A thread that was woken counts as a sleeper until it has the GVL. */
static bool
other_threads_stuck_p(const rb_thread_t *own)
{
    const rb_thread_t *th;

    if (rb_ractor_sleeper_thread_num(own->ractor) + 1 < rb_ractor_living_thread_num(own->ractor)) return false;

    ccan_list_for_each(&own->ractor->threads.set, th, lt_node) {
        if (th == own) continue;
        if (th->status != THREAD_STOPPED_FOREVER || RUBY_VM_INTERRUPTED(th->ec)) return false;
        if (th->locking_mutex && !RTEST(rb_mutex_locked_p(th->locking_mutex))) return false;
    }
    return true;
}

/* A blocking fiber that can never get its Mutex is told so, as without us. */
static bool
loop_refuse_hopeless_lock(struct scheduler *s)
{
    struct task_wait *wait = s->main.wait;

    if (wait->kind != WAIT_BLOCKING_LOCK || s->thread->vm->thread_ignore_deadlock || !other_threads_stuck_p(s->thread)) return false;

    wait_wake(s, wait, WAIT_TIMED_OUT);
    return true;
}

/* With no descriptor or job to wait for, sleep as any thread does. Ruby then
 * counts this one when it looks for a deadlock. */
static void
loop_sleep_as_thread(struct scheduler *s, rb_hrtime_t *duration)
{
    /* Kernel#sleep waits for a signal, so Ruby takes it for no deadlock. */
    bool deadlockable = !duration && !s->sleeper_count;

    if (deadlockable && loop_refuse_hopeless_lock(s)) return;

    s->sleeping = true;
    rb_threadptr_sleep_once(s->thread, duration, deadlockable);
    s->sleeping = false;
}

/* Asleep as a thread, ours is woken only once the GVL is free. Asleep in the
 * backend it is woken by the first unblock, and is on its way while the other
 * thread makes more. That hides a deadlock, so it is only tried briefly. */
static void
loop_sleep_for_threads(struct scheduler *s, rb_hrtime_t *duration)
{
    if (s->woken_in_bulk) {
        rb_hrtime_t brief = duration ? earlier(*duration, BRIEF_SLEEP) : BRIEF_SLEEP;

        loop_sleep_for_events(s, &brief);
    }
    else {
        loop_sleep_as_thread(s, duration);
    }
    s->woken_in_bulk = s->ready_count >= BULK_WAKE;
}

/* Returns when to come back for more. */
static rb_hrtime_t
loop_trim_stacks(struct scheduler *s)
{
    if (s->stacks_released) {
        s->stacks_released = false;
        s->next_trim = rb_fiber_pool_trim(0) ? deadline_after(TRIM_DELAY) : NO_DEADLINE;
    }
    else if (s->next_trim != NO_DEADLINE && s->next_trim <= rb_hrtime_now() && !rb_fiber_pool_trim(TRIM_BATCH)) {
        s->next_trim = NO_DEADLINE;
    }
    return s->next_trim;
}

static void
loop_sleep(struct scheduler *s)
{
    rb_hrtime_t deadline = earlier(timer_next_deadline(s), loop_trim_stacks(s));
    rb_hrtime_t remaining, *duration = NULL;

    if (deadline != NO_DEADLINE) {
        remaining = earlier(rb_hrtime_sub(deadline, rb_hrtime_now()), LONGEST_SLEEP);
        duration = &remaining;
    }

    if (s->watch_count || s->job_count) {
        loop_sleep_for_events(s, duration);
    }
    else if (!duration || *duration) {
        loop_sleep_for_threads(s, duration);
    }
    loop_fire_due_timers(s);
}

static void
loop_begin_round(struct scheduler *s)
{
    if (s->ready_count) {
        loop_gather(s);
    }
    else if (s->current == &s->main) {
        loop_sleep(s);
    }
    s->round_left = s->ready_count;
}

#define PREFETCH_DISTANCE 4

/* Works ahead in the line, one pointer further for each place nearer its head. */
static void
loop_prefetch(struct scheduler *s)
{
    struct task *line[PREFETCH_DISTANCE] = {ccan_list_top(&s->ready, struct task, ready_node)};

    for (int i = 1; i < numberof(line); i++) line[i] = ccan_list_next(&s->ready, line[i - 1], ready_node);

    rb_fiber_task_prefetch(line[1]->ec, line[2]->ec);
    PREFETCH_MEMBERS(line[2], scheduler, early_unblock);
    PREFETCH_MEMBERS(ccan_list_next(&s->ready, line[3], ready_node), ready_node, ec);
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
    /* What another thread has just woken is in the cache of its CPU, not ours. */
    if (UNLIKELY(scheduler_crowded_p(s) || s->woken_in_bulk) && s->ready_count > PREFETCH_DISTANCE) loop_prefetch(s);
    return task;
}
