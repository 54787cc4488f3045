/* Parking: the one way in which a task stops. The states are in core.h. */

/* How long a task whose calls never have to wait may keep the thread. A new one
 * gets longer, since its creator expects it to run up to its first real wait. */
#define TURN (2 * RB_HRTIME_PER_MSEC)
#define FIRST_TURN (20 * RB_HRTIME_PER_MSEC)

/* The clock is read once in this many calls. Most tasks wait sooner, and never read it. */
#define CALLS_PER_LOOK 4

/* Between tries of something that has no event. */
#define FIRST_RETRY_DELAY RB_HRTIME_PER_MSEC
#define LAST_RETRY_DELAY (50 * RB_HRTIME_PER_MSEC)

/* The delay is at least this for each task that polls, which bounds their total rate of tries. */
#define RETRY_SPACING (200 * RB_HRTIME_PER_USEC)

static inline struct task_wait
wait_new(struct scheduler *s, enum wait_kind kind, VALUE target, rb_hrtime_t deadline)
{
    return (struct task_wait){
        .task = s->current,
        .ec = vm_running(s->thread),
        .kind = kind,
        .target = target,
        .deadline = deadline,
        .timer = NO_TIMER,
    };
}

static inline struct task_wait
wait_new_event(struct scheduler *s, const char *activity, VALUE target, rb_hrtime_t deadline)
{
    struct task_wait wait = wait_new(s, WAIT_EVENT, target, deadline);

    wait.activity = activity;
    return wait;
}

/* Makes `wait` end for another try after about `delay`, unless its own deadline comes first. */
static void
wait_poll_after(struct task_wait *wait, rb_hrtime_t delay)
{
    rb_hrtime_t crowding = wait->task->scheduler->poller_count * RETRY_SPACING;

    if (!wait->polls) wait->deadline = earlier(wait->deadline, deadline_after(delay > crowding ? delay : crowding));
    wait->polls = true;
}

static inline void
wait_raise_interrupts(const struct task_wait *wait)
{
    if (wait->kind == WAIT_TURN) {
        RUBY_VM_CHECK_INTS(wait->ec);
    }
    else {
        vm_check_interrupts_blocking(wait->ec);
    }
}

/* A scheduler has at most one reviewer. NULL removes it. */
static inline void
wait_set_reviewer(struct scheduler *s, reviewer_t *reviewer)
{
    s->reviewer = reviewer;
}

/* Asks the reviewer again after each round of interrupts, since a trap handler may have changed what is due. */
static void
wait_review(struct scheduler *s, struct task_wait *wait)
{
    for (;;) {
        rb_hrtime_t due = s->reviewer ? s->reviewer(wait->task, true) : NO_DEADLINE;

        if (due == NO_DEADLINE) due = 0;
        if (due != wait->review && wait->timer != NO_TIMER) timer_remove(s, wait);
        wait->review = due;
        if (!vm_interrupt_due_p(wait->ec)) return;
        wait_raise_interrupts(wait);
    }
}

static inline void
wait_check_interrupts(struct task_wait *wait)
{
    wait_raise_interrupts(wait);
    if (UNLIKELY(wait->task->scheduler->reviewer || wait->review)) wait_review(wait->task->scheduler, wait);
}

/* One timer serves the wait's own deadline, its review, and its task's Timeout blocks. */
static inline void
wait_set_timer(struct scheduler *s, struct task_wait *wait)
{
    rb_hrtime_t deadline = wait->deadline;

    if (!ccan_list_empty(&wait->task->timeouts) && !wait->spares_timeouts) {
        rb_hrtime_t expiry;

        while ((expiry = timeouts_expire(wait->task)) == 0) wait_check_interrupts(wait);
        if (wait->state != WAIT_PENDING || !s->installed) return;
        deadline = earlier(deadline, expiry);
    }

    if (UNLIKELY(wait->review)) deadline = earlier(deadline, wait->review);
    if (deadline == 0) {
        loop_fire_due_timers(s); /* they were due first */
        wait_wake(s, wait, WAIT_TIMED_OUT);
    }
    else if (deadline != NO_DEADLINE) {
        timer_add(s, wait, deadline);
    }
}

/* A trap handler has closed the scheduler, or forked, in the middle of a wait.
 * A sleep goes on. Anything else counts as woken, and its caller looks again. */
static void
wait_without_scheduler(struct scheduler *s, struct task_wait *wait)
{
    rb_hrtime_t left = earlier(rb_hrtime_sub(wait->deadline, rb_hrtime_now()), wait->kind == WAIT_SLEEP ? LONGEST_SLEEP : PROBE_INTERVAL);

    task_dequeue(s, wait->task);
    if (wait->state != WAIT_PENDING) return;

    if (wait->kind == WAIT_SLEEP || wait->kind == WAIT_EVENT) rb_thread_task_sleep(s->thread, &left, false);
    if (wait->deadline <= rb_hrtime_now()) wait->state = WAIT_TIMED_OUT;
    else if (wait->kind != WAIT_SLEEP) wait->state = WAIT_WOKEN;
}

NOINLINE(static void wait_until_turn(struct scheduler *s, struct task_wait *wait));

static void
wait_until_turn(struct scheduler *s, struct task_wait *wait)
{
    observers_tell(s, MOMENT_PAUSING, s->current);
    if (wait->kind != WAIT_TURN) wait_check_interrupts(wait);

    while (wait->state == WAIT_PENDING || wait->task->queued) {
        struct task *task = wait->task;

        if (wait->state == WAIT_PENDING && LIKELY(s->installed)) {
            if (UNLIKELY(s->aborting) && task != s->main && task->shields == task->abortable_shields) vm_unwind_task(wait->ec);
            if (wait->timer == NO_TIMER) wait_set_timer(s, wait);
            if (wait->state != WAIT_PENDING && !task->queued) break;
        }

        if (LIKELY(s->installed)) {
            task->ec = wait->ec; /* loop_next reads it if this task is in line */
            struct task *next = loop_next(s);
            if (next != task) task_switch(s, next);
        }
        else {
            wait_without_scheduler(s, wait);
        }
        wait_check_interrupts(wait);
    }
}

static enum wait_state
wait_park(struct scheduler *s, struct task_wait *wait)
{
    struct task *task = wait->task, *owner = vm_task(wait->ec);
    rb_execution_context_t *ec = wait->ec;
    VALUE scheduler = s->self; /* a trap handler may close it meanwhile */
    enum ruby_tag_type state;

    VM_ASSERT(task == s->current && ec == GET_EC() && task->life != TASK_DONE);
    wait->outer = task->wait;
    task->wait = wait;
    s->sleeper_count += wait->kind == WAIT_SLEEP;
    s->poller_count += wait->polls;
    if (LIKELY(s->installed)) vm_set_task(ec, task);

    vm_pin(ec);
    VM_PROTECT(ec, state, wait_until_turn(s, wait));
    vm_unpin(ec);

    task = wait->task; /* in a forked child, it has become the main one */
    VM_ASSERT(task->wait == wait);
    wait_unregister(s, wait);
    task_dequeue(s, task);
    if (vm_task(ec) == task && ec != task->base) vm_set_task(ec, owner);
    s->sleeper_count -= wait->kind == WAIT_SLEEP;
    s->poller_count -= wait->polls;
    task->wait = wait->outer;
    if (wait->kind == WAIT_TURN) {
        vm_recheck_interrupts(s->thread, ec); /* the caller may be in a blocking check, which ours were not */
    }
    else {
        task->has_waited = true;
        task->calls_without_wait = 0;
    }
    observers_tell(s, MOMENT_RUNNING, s->current);
    RB_GC_GUARD(scheduler);

    if (state != TAG_NONE) EC_JUMP_TAG(ec, state);
    return wait->state;
}

static inline enum wait_state
wait_for(struct scheduler *s, enum wait_kind kind, VALUE target, rb_hrtime_t deadline)
{
    struct task_wait wait = wait_new(s, kind, target, deadline);

    return wait_park(s, &wait);
}

/* Parks a task that is in a line. The caller takes it out again, however this ends. */
static inline enum wait_state
wait_in_line(struct waiter *waiter, struct task_wait *wait)
{
    waiter->wait = wait;
    enum wait_state state = wait_park(wait->task->scheduler, wait);
    waiter->wait = NULL;
    return state;
}

/* Parks the current task as one of `line`. */
static enum wait_state
wait_among(struct ccan_list_head *line, struct task_wait *wait)
{
    rb_execution_context_t *ec = wait->ec;
    struct waiter waiter;
    enum ruby_tag_type state;

    line_join(line, &waiter, wait->task);
    VM_PROTECT(ec, state, wait_in_line(&waiter, wait));
    ccan_list_del(&waiter.node);

    if (state != TAG_NONE) EC_JUMP_TAG(ec, state);
    return wait->state;
}

/* Sleeps for `*delay`, which starts at 0 and grows with each call. */
static void
wait_back_off(struct scheduler *s, const char *activity, VALUE target, rb_hrtime_t *delay)
{
    *delay = *delay ? earlier(*delay * 2, LAST_RETRY_DELAY) : FIRST_RETRY_DELAY;

    struct task_wait wait = wait_new_event(s, activity, target, NO_DEADLINE);
    wait_poll_after(&wait, *delay);
    wait_park(s, &wait);
}

/* Runs `next` until it waits, and then goes on before any other task. NULL runs only an interrupted main task. */
static void
wait_hand_off(struct scheduler *s, struct task *next)
{
    struct task_wait wait = wait_new(s, WAIT_TURN, Qnil, NO_DEADLINE);

    /* The main task has interrupted a blocking section, and no third task may run before that ends. */
    if (UNLIKELY(s->preempted.task) && s->preempted.blocks_thread && s->preempted.task != s->current && next && next != s->preempted.task) {
        task_enqueue(s, next);
        return;
    }

    wait.state = WAIT_WOKEN;
    task_enqueue_first(s, s->current);
    if (next) task_enqueue_first(s, next);
    wait_park(s, &wait);
}

/* Counts a call that could have waited. Returns whether others should run first. */
static inline bool
wait_turn_over_p(struct scheduler *s, enum occasion occasion)
{
    struct task *task = s->current;

    if (occasion == AFTER_A_TURN && scheduler_blocking_p(s)) return false; /* such calls do not count */

    unsigned char calls = ++task->calls_without_wait;
    if (LIKELY(calls % CALLS_PER_LOOK)) return false;

    if (calls == CALLS_PER_LOOK) {
        task->turn_end = deadline_after(task->has_waited ? TURN : FIRST_TURN);
        return false;
    }

    bool over = rb_hrtime_now() >= task->turn_end && task_may_switch_p(s, occasion);
    task->calls_without_wait = over ? 2 * CALLS_PER_LOOK - 1 : CALLS_PER_LOOK;
    return over;
}

/* For a shortcut that never waits. Counts the call, and returns true if it must take the
 * usual way instead, because an interrupt is pending or the task has had its turn. */
static inline bool
wait_due_p(struct scheduler *s)
{
    return RARRAY_LEN(vm_interrupts(s->thread)) > 0 || wait_turn_over_p(s, AFTER_A_TURN);
}

static void
wait_end_turn(struct scheduler *s)
{
    struct task_wait wait = wait_new(s, WAIT_YIELD, Qnil, 0);

    /* A Timeout that came due during this turn is spared for one more. In a thread it would have
     * struck already, so it must not now cut short the clean-up that follows the computation. */
    const struct timeout *timeout = timeouts_first(wait.task);
    wait.spares_timeouts = timeout && timeout->deadline > wait.task->turn_end - (wait.task->has_waited ? TURN : FIRST_TURN);

    wait_park(s, &wait);
}

/* Counts a call, and lets other tasks run if this one has had its turn. Returns whether they did. */
static inline bool
wait_checkpoint(struct scheduler *s, enum occasion occasion)
{
    if (LIKELY(!wait_turn_over_p(s, occasion))) return false;

    wait_end_turn(s);
    return true;
}
