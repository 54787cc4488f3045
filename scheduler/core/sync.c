/* Sleeping, and the block and unblock behind Mutex, Queue and Thread#join.
 *
 * An unblock can come before the wait that it is meant for, in three ways:
 *
 * - Core has joined a wait queue, and Ruby code runs before it parks. The
 *   blocker is kept in `early_wake`.
 * - That Ruby code is an override of the hook, and may wait for other things
 *   first. So core's wait is *announced*, and each unblock that finds nobody
 *   waiting for its blocker counts for every open announcement.
 * - Ruby code calls both hooks itself. To it the blocker is only a remark, so
 *   its unblock leaves a `permit` for its next block, whatever that names.
 */

/* These return false on timeout. */

static inline bool
sync_wait(struct scheduler *s, enum wait_kind kind, VALUE blocker, rb_hrtime_t deadline)
{
    struct task *task = s->current;
    bool early = task->early_wake == blocker && kind != WAIT_SLEEP;

    task->early_wake = Qundef;
    return early || wait_for(s, kind, blocker, deadline) == WAIT_WOKEN;
}

/* For #kernel_sleep and #block when Ruby code calls them, perhaps on behalf of core. */
static bool
sync_wait_in_hook(struct scheduler *s, enum wait_kind kind, VALUE blocker, rb_hrtime_t deadline)
{
    struct task *task = s->current;
    bool woken;

    if (!UNDEF_P(task->announced)) {
        woken = task->strays != task->strays_seen || sync_wait(s, kind == WAIT_SLEEP ? WAIT_CONDITION : WAIT_BLOCK, task->announced, deadline);
        task->strays_seen = task->strays;
        task->early_wake = Qundef;
    }
    else {
        woken = (kind == WAIT_UNBLOCK && task->permit) || wait_for(s, kind, blocker, deadline) == WAIT_WOKEN;
        if (kind == WAIT_UNBLOCK) task->permit = false;
    }
    task->timed_out = !woken;
    return woken;
}

struct announcement {
    struct task *task;
    enum hook hook;
    int argc;
    const VALUE *argv;
    VALUE outer;
    unsigned int outer_seen;
};

static VALUE
announcement_call(VALUE argument)
{
    const struct announcement *call = (struct announcement *)argument;

    return override_call(call->task->scheduler, call->hook, call->argc, call->argv);
}

static VALUE
announcement_end(VALUE argument)
{
    const struct announcement *call = (struct announcement *)argument;

    VM_PINS(GET_EC())--;
    call->task->announced = call->outer;
    call->task->strays_seen = call->outer_seen;
    return Qnil;
}

/* Calls an override as core starts to wait for `blocker` (Qundef: for nothing).
 * Returns false if none applies. */
static inline bool
sync_announce(struct scheduler *s, VALUE blocker, enum hook hook, int argc, const VALUE *argv)
{
    if (LIKELY(!override_applies_p(s, hook))) return false;

    struct task *task = s->current;
    struct announcement call = {task, hook, argc, argv, task->announced, task->strays_seen};
    VALUE scheduler = s->self;

    task->announced = blocker;
    task->strays_seen = task->strays;
    task->timed_out = false;
    VM_PINS(GET_EC())++; /* core's wait queue points into it */
    rb_ensure(announcement_call, (VALUE)&call, announcement_end, (VALUE)&call);
    RB_GC_GUARD(scheduler);
    return true;
}

static inline void
sync_wake(struct scheduler *s, struct task_wait *wait)
{
    /* Core has spent this wake-up on the fiber, so it must not report a timeout. */
    if (wait->state == WAIT_TIMED_OUT) wait->state = WAIT_WOKEN;
    wait_wake(s, wait, WAIT_WOKEN);
}

/* Returns whether the fiber was waiting. */
static inline bool
sync_unblock(struct scheduler *s, VALUE blocker, const rb_execution_context_t *ec, bool from_ruby)
{
    struct task *task = ec == VM_RUNNING(s->thread) ? s->current : task_containing(ec);
    struct task_wait *innermost = NULL;
    bool found = false;

    if (!task || task->life == TASK_DONE) return false;

    /* If a trap handler waits for the same thing, either may be meant. Core
     * makes the other one wait again. */
    for (struct task_wait *wait = task->wait; wait; wait = wait->outer) {
        if (wait->ec != ec || wait->kind > WAIT_UNBLOCK) continue;

        /* One that is woken already has had its unblock, and this is the next block's. */
        if (wait->kind == WAIT_UNBLOCK && wait->state == WAIT_WOKEN) continue;

        if (!innermost) innermost = wait;
        if (wait->target != blocker) continue;
        sync_wake(s, wait);
        found = true;
    }
    if (found) return true;

    task->strays++;
    task->early_wake = blocker;
    if (blocker == task->announced) return false;

    /* Core would take it for a spurious wake-up, and wait again. */
    if (from_ruby && (!innermost || innermost->kind == WAIT_BLOCK)) task->permit = true;
    if (!innermost) return false;

    task->early_wake = Qundef;
    sync_wake(s, innermost);
    return true;
}

/* What Thread#wakeup does to a thread. */
static void
sync_wake_task(struct task *task)
{
    struct scheduler *s = task->scheduler;
    struct task_wait *wait = task->wait;

    if (task == s->preempted.task) s->preempted.woken = true;
    if (wait && wait->kind <= WAIT_UNBLOCK) wait_wake(s, wait, WAIT_WOKEN);
}

static inline rb_hrtime_t
sleep_deadline(int argc, const VALUE *argv)
{
    return deadline_from_interval(rb_check_arity(argc, 0, 1) ? argv[0] : Qnil);
}

void
rb_builtin_scheduler_sleep(int argc, const VALUE *argv)
{
    struct scheduler *s = current_scheduler();

    if (!sync_announce(s, Qundef, HOOK_KERNEL_SLEEP, argc, argv)) sync_wait(s, WAIT_SLEEP, Qnil, sleep_deadline(argc, argv));
}

/* Mutex#sleep, or with no mutex Thread.stop. */
bool
rb_builtin_scheduler_await_signal(VALUE mutex, VALUE timeout)
{
    struct scheduler *s = current_scheduler();
    struct task *task = s->current;

    if (NIL_P(mutex) && !s->live_count && rb_thread_alone()) rb_raise(rb_eThreadError, "stopping only thread\n\tnote: use sleep to stop forever");

    /* Unlocking may run any scheduler's unblock hook, and the signal may have come
     * during that. What an override of ours returns has no meaning. */
    if (task->early_wake != mutex && sync_announce(s, mutex, HOOK_KERNEL_SLEEP, 1, &timeout)) return !task->timed_out;
    return sync_wait(s, WAIT_CONDITION, mutex, deadline_from_interval(timeout));
}

void
rb_builtin_scheduler_block(VALUE blocker, VALUE timeout)
{
    struct scheduler *s = current_scheduler();

    if (sync_announce(s, blocker, HOOK_BLOCK, 2, (VALUE[]){blocker, timeout})) return;

    rb_hrtime_t deadline = deadline_from_limit(timeout);
    if (LIKELY(!scheduler_blocking_p(s))) {
        sync_wait(s, WAIT_BLOCK, blocker, deadline);
    }
    else if (!RTEST(rb_obj_is_mutex(blocker)) || !rb_thread_task_ahead_p(s->thread, blocker)) {
        if (deadline) sync_wait(s, WAIT_BLOCK, blocker, deadline);
    }
    else if (!sync_wait(s, WAIT_BLOCKING_LOCK, blocker, NO_DEADLINE)) {
        rb_raise(rb_eThreadError, "deadlock; lock already owned by another fiber belonging to the same thread");
    }
}

/* Whether the wait for a locked Mutex is ours. Even a fiber that holds the thread
 * must let other tasks run if they are ahead of it, as when it prints while one's
 * output is stuck. If its own task has the lock, core raises. */
bool
rb_builtin_scheduler_lock_waits_p(VALUE mutex)
{
    const struct scheduler *s = current_scheduler();

    if (s->current->must_not_switch) return false; /* api/stall.c */
    if (rb_thread_task_holds_p(s->thread, mutex)) return false;
    return rb_builtin_scheduler_current_p() || rb_thread_task_ahead_p(s->thread, mutex);
}

/* False if the fiber's scheduler is not ours, or overrides the hook. */
bool
rb_builtin_scheduler_unblock(VALUE blocker, VALUE fiber)
{
    const rb_execution_context_t *ec = rb_fiber_task_context(fiber);
    struct scheduler *s = vm_scheduler(VM_THREAD(ec));

    if (!s || (override_defined_p(s, HOOK_UNBLOCK) && !vm_fiber_blocking_p(ec))) return false;

    sync_unblock(s, blocker, ec, false);
    return true;
}

static bool
sync_wake_in_extension(struct task *task)
{
    const struct task_wait *wait = task->wait;
    bool asleep = wait && (wait->kind == WAIT_SLEEP || wait->kind == WAIT_CONDITION) && NIL_P(wait->target) && vm_in_extension_p(wait->ec, task->scheduler->self);

    if (asleep) sync_wake_task(task);
    return asleep;
}

/* An extension has only the real thread's name for a task that it has put to sleep.
 * So its wake-up is for all such tasks. Returns whether there was one. */
static bool
sync_wake_extensions(struct scheduler *s)
{
    struct task *task;
    bool found = sync_wake_in_extension(&s->main);

    ccan_list_for_each(&s->live, task, live_node) found |= sync_wake_in_extension(task);
    return found;
}

/* Core wakes a thread by setting its status, which is not the preempted task's now.
 * `by_name` is Thread#wakeup, which means the main program; but it is also how a
 * shielded IO#close is woken. Returns whether core has nothing more to do. */
bool
rb_builtin_scheduler_thread_woken(rb_thread_t *th, bool by_name)
{
    struct scheduler *s = vm_scheduler(th);
    const struct task *holder = task_holding_thread(s);

    if (by_name && (holder == &s->main || !holder->shields || !vm_fiber_blocking_p(task_running_fiber(holder)))) {
        if (!vm_in_extension_p(GET_EC(), s->self) || !sync_wake_extensions(s)) sync_wake_task(&s->main);
        return s->current != &s->main;
    }
    if (holder == s->preempted.task) s->preempted.woken = true;
    return false;
}

/* Lets other tasks run, in a call that does not wait. */
void
rb_builtin_scheduler_pass(enum rb_builtin_pass when)
{
    struct scheduler *s = current_scheduler();
    int error = errno;

    switch (when) {
      case RB_BUILTIN_PASS_IF_DUE:
        if (wait_checkpoint(s)) errno = error;
        break;
      case RB_BUILTIN_PASS_NOW:
        if (!vm_in_handler_p(VM_RUNNING(s->thread))) wait_for(s, WAIT_YIELD, Qnil, 0);
        break;
      case RB_BUILTIN_PASS_IDLE:
        wait_back_off(s, "lock", Qnil, &(rb_hrtime_t){0});
        break;
    }
}
