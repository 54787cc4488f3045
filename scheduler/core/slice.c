/* Time slices. They are off until #time_slice= is set.
 *
 * A task that has run for a slice gives way at its next check for interrupts,
 * which is where a thread would. It is then *spent*: it goes on when no other task
 * is ready, or when the others have had the thread for a slice.
 */

/* After this many checks for interrupts with no Ruby code between, a C function counts as a
 * loop. If it calls others, the slice had better end between those than inside one. */
#define CHECKS_OF_A_LOOP 8
#define CHECKS_OF_AN_INNER_LOOP 64

/* On the worker. `same_run` means that a task has been running since the last tick. */
static void
slice_tick(struct tick *tick, bool same_run)
{
    rb_thread_t *th = tick->ticker->thread;
    bool overdue = tick->gvl_ticks >= TICKS_PER_PERIOD / 2;

    if (same_run) RUBY_VM_SET_INTERRUPT(VM_RUNNING(th));

    /* The GVL changes hands within a slice too, in both directions. */
    const void *holder = rb_thread_task_contend(th, overdue ? tick->gvl_holder : NULL);
    tick->gvl_ticks = !holder ? 0 : holder == tick->gvl_holder && !overdue ? tick->gvl_ticks + 1 : 1;
    tick->gvl_holder = holder;
}

/* A handler or Fiber.blocking also covers the fibers that it resumes. */
static bool
slice_held_p(const struct scheduler *s)
{
    for (const rb_execution_context_t *ec = VM_RUNNING(s->thread); ec; ec = rb_fiber_task_resumer(ec)) {
        if (vm_in_handler_p(ec) || (ec == s->main.base ? VM_HOLDS(ec) : vm_fiber_blocking_p(ec))) return true;
        if (ec == s->current->base) break;
    }
    return false;
}

static bool
slice_may_end_p(const struct scheduler *s)
{
    const struct task *task = s->current;

    if (task->wait || task->must_not_switch || slice_held_p(s) || !rb_builtin_scheduler_current_p()) return false;

    /* The thread's own sleeps and calls on descriptors are not the task's to take along. */
    return VM_STATUS(s->thread) == THREAD_RUNNABLE && !rb_thread_task_in_io_call_p(s->thread);
}

static void
slice_give_way(struct scheduler *s, struct ticker *ticker)
{
    struct task_wait wait = wait_new(s, WAIT_TURN, Qnil, NO_DEADLINE);
    int error = errno;

    wait.spares_timeouts = true;
    s->next_poll = 0;

    /* The line's deadline starts again only if it is empty, or this task has just had its turn. */
    if (!line_first(&ticker->spent) || ticker->resumed == s->current) ticker->spent_due = deadline_after(ticker->slice);
    wait_among(&ticker->spent, &wait);
    ticker->resumed = s->current;
    errno = error;
}

/* A C function that calls a method gets a check for interrupts with it, and few are ready
 * for an exception there. A thread is seldom stopped at one; a slice would be all the time.
 * So the slice goes on until Ruby code runs again, unless the function is evidently a loop. */
static bool
slice_put_off_p(struct ticker *ticker, const void *c_frame)
{
    if (!c_frame) return false;

    if (!ticker->c_frame || c_frame > ticker->c_frame) {
        ticker->c_frame = c_frame;
        ticker->c_frame_checks = 0;
    }
    return ++ticker->c_frame_checks < (c_frame == ticker->c_frame ? CHECKS_OF_A_LOOP : CHECKS_OF_AN_INNER_LOOP);
}

/* Follows each check for interrupts, and asks for another if the slice is still to end. */
void
rb_builtin_scheduler_interrupts_checked(rb_thread_t *th)
{
    struct ticker *ticker = vm_scheduler(th)->ticker;

    if (!ticker || !ticker->put_off) return;

    ticker->put_off = false;
    RUBY_VM_SET_INTERRUPT(VM_RUNNING(th));
}

/* `invited` means that C code has asked for this check itself. */
static void
slice_check(struct scheduler *s, struct ticker *ticker, bool invited)
{
    if (!ticker->slice || !(ticker->run & 1) || rb_hrtime_now() - ticker->since < ticker->slice || !slice_may_end_p(s)) return;

    ticker->put_off = !invited && slice_put_off_p(ticker, vm_c_frame(VM_RUNNING(s->thread)));
    if (ticker->put_off) return;
    ticker->c_frame = NULL;

    /* The caller goes on to raise what this queues. */
    if (timeouts_expire(s->current) == 0) return;
    if (s->live_count && s->backend) slice_give_way(s, ticker);
}

static void
slice_wake_first(struct ticker *ticker)
{
    struct waiter *waiter = line_first(&ticker->spent);

    ccan_list_del_init(&waiter->node);
    waiter_wake(waiter);
}

/* Between rounds. */
static void
slice_promote(struct scheduler *s, struct ticker *ticker)
{
    if (!line_first(&ticker->spent)) return;

    if (!s->ready_count) s->next_poll = 0;
    loop_gather(s);
    if (!line_first(&ticker->spent) || (s->ready_count && rb_hrtime_now() < ticker->spent_due)) return;

    ticker->spent_due = deadline_after(ticker->slice);
    do {
        slice_wake_first(ticker); /* it is not queued if its trap handler is waiting */
    } while (!s->ready_count && line_first(&ticker->spent));
}
