/* Parking: the one way in which a task stops. The states are in state.h. */

/* How long a task whose IO is always ready may keep the thread. A new one gets
 * longer, since its creator expects it to run up to its first real wait. */
#define TIME_SLICE (2 * RB_HRTIME_PER_MSEC)
#define FIRST_TIME_SLICE (20 * RB_HRTIME_PER_MSEC)

/* Most tasks wait again within this many calls, and never pay for the clock. */
#define CALLS_BEFORE_SLICE 4

static inline struct task_wait
wait_new(struct scheduler *s, enum wait_kind kind, VALUE target, rb_hrtime_t deadline)
{
    return (struct task_wait){
        .task = s->current,
        .ec = s->thread->ec,
        .kind = kind,
        .target = target,
        .deadline = deadline,
        .timer = NO_TIMER,
    };
}

static inline void
wait_check_interrupts(struct scheduler *s, const struct task_wait *wait)
{
    rb_execution_context_t *ec = wait->ec;

    if (wait->kind == WAIT_HANDOFF) {
        RUBY_VM_CHECK_INTS(ec);
    }
    else if (UNLIKELY(RUBY_VM_INTERRUPTED_ANY(ec) || RARRAY_LEN(ec->thread_ptr->pending_interrupt_queue) > 0)) {
        rb_vm_check_ints_blocking(ec);
    }
}

static void
wait_check_phase(struct scheduler *s, const struct task_wait *wait)
{
    if (s->phase == PHASE_CLOSED) rb_raise(eFiberError, "scheduler was closed during this wait");

    if (wait->task != &s->main && wait->task->shield_depth == wait->task->relock_depth) {
        wait->ec->errinfo = RUBY_FATAL_TASK_KILLED;
        EC_JUMP_TAG(wait->ec, TAG_FATAL);
    }
}

/* One timer serves the wait's own deadline and those of Timeout blocks. */
static inline void
wait_set_timer(struct scheduler *s, struct task_wait *wait)
{
    rb_hrtime_t deadline = wait->deadline;

    if (wait->ec->scheduler_timeouts || wait->ec != wait->task->base) {
        deadline = earlier(deadline, timeouts_deliver(s, wait));
        if (wait->state != WAIT_PENDING) return;
    }

    if (deadline == 0) {
        loop_fire_due_timers(s); /* they were due first */
        wait_wake(s, wait, WAIT_TIMED_OUT);
    }
    else if (deadline != NO_DEADLINE) {
        timer_add(s, wait, deadline);
    }
}

NOINLINE(static void wait_until_turn(struct scheduler *s, struct task_wait *wait));

static void
wait_until_turn(struct scheduler *s, struct task_wait *wait)
{
    struct task *task = wait->task;

    observe(s, OBSERVE_PAUSING);
    if (wait->kind != WAIT_HANDOFF) wait_check_interrupts(s, wait);

    while (wait->state == WAIT_PENDING || task->queued) {
        if (wait->state == WAIT_PENDING) {
            if (UNLIKELY(s->phase >= PHASE_ABORTING)) wait_check_phase(s, wait);
            if (wait->timer == NO_TIMER) wait_set_timer(s, wait);
            if (wait->state != WAIT_PENDING && !task->queued) break;
        }

        task->ec = wait->ec; /* loop_next reads it if this task is in line */
        struct task *next = loop_next(s);
        if (next != task) task_switch(s, next);
        wait_check_interrupts(s, wait);
    }
}

static enum wait_state
wait_park(struct scheduler *s, struct task_wait *wait)
{
    struct task *task = wait->task;
    rb_execution_context_t *ec = wait->ec;
    VALUE scheduler = s->self; /* a trap handler may close it meanwhile */
    enum ruby_tag_type state;

    wait->outer = task->wait;
    task->wait = wait;
    s->sleeper_count += wait->kind == WAIT_SLEEP;
    struct task *owner = task_of_fiber(ec);
    fiber_set_task(ec, task);

    EC_PUSH_TAG(ec);
    if ((state = EC_EXEC_TAG()) == TAG_NONE) wait_until_turn(s, wait);
    EC_POP_TAG();

    wait_unregister(s, wait);
    task_dequeue(s, task);
    if (task_of_fiber(ec) == task) fiber_set_task(ec, owner); /* unless a trap handler closed us */
    s->sleeper_count -= wait->kind == WAIT_SLEEP;
    task->wait = wait->outer;
    if (wait->kind != WAIT_HANDOFF) {
        task->has_waited = true;
        task->calls_without_wait = 0;
    }
    observe(s, OBSERVE_RUNNING);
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

/* Runs `next` until it waits, and then goes on before any other task. */
static void
wait_hand_off(struct scheduler *s, struct task *next)
{
    struct task_wait wait = wait_new(s, WAIT_HANDOFF, Qnil, NO_DEADLINE);

    wait.state = WAIT_WOKEN;
    task_enqueue_first(s, s->current);
    if (next) task_enqueue_first(s, next);
    wait_park(s, &wait);
}

/* Trap handlers and finalizers must not be left half done for no reason. */
static inline bool
in_interrupt_handler_p(const rb_execution_context_t *ec)
{
    return ec->interrupt_mask & TRAP_INTERRUPT_MASK || ec->trace_arg;
}

/* Counts a call that could have waited. Returns whether others should run first. */
static inline bool
wait_slice_ended_p(struct scheduler *s)
{
    struct task *task = s->current;

    if (task->calls_without_wait > CALLS_BEFORE_SLICE) return rb_hrtime_now() >= task->slice_end && !in_interrupt_handler_p(s->thread->ec);

    if (task->calls_without_wait++ == CALLS_BEFORE_SLICE) task->slice_end = deadline_after(task->has_waited ? TIME_SLICE : FIRST_TIME_SLICE);
    return false;
}

/* Counts a call too. A shortcut that never waits must then leave it to the usual
 * way, which raises what is pending and lets others run. */
static inline bool
wait_due_p(struct scheduler *s)
{
    return RARRAY_LEN(s->thread->pending_interrupt_queue) > 0 || wait_slice_ended_p(s);
}

/* Returns whether other tasks ran. */
static inline bool
wait_checkpoint(struct scheduler *s)
{
    if (LIKELY(!wait_slice_ended_p(s))) return false;

    wait_for(s, WAIT_YIELD, Qnil, 0);
    return true;
}

void
rb_builtin_scheduler_checkpoint(void)
{
    wait_checkpoint(current_scheduler());
}
