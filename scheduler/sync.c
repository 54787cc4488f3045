/* Sleeping, and the block and unblock behind Mutex, Queue and Thread#join.
 *
 * Core joins a wait queue and then calls a hook. If Ruby code overrides that
 * hook, the unblock can come before the wait does, even while the override
 * waits for something else. So the wait is announced, and an unblock that
 * finds nobody waiting for its blocker counts for every open announcement.
 */

/* Returns false on timeout. */
static inline bool
sync_wait(struct scheduler *s, enum wait_kind kind, VALUE blocker, rb_hrtime_t deadline)
{
    s->current->early_unblock = Qundef;
    return wait_for(s, kind, blocker, deadline) == WAIT_WOKEN;
}

/* The same for a hook that Ruby code called, perhaps on behalf of core. */
static bool
sync_wait_in_hook(struct scheduler *s, enum wait_kind kind, VALUE blocker, rb_hrtime_t deadline)
{
    struct task *task = s->current;
    bool announced = !UNDEF_P(task->announcement.blocker);
    bool woken = announced ? task->announcement.stray_unblocks != task->stray_unblocks : kind == WAIT_BLOCK && task->early_unblock == blocker;

    if (announced) blocker = task->announcement.blocker;
    if (announced && kind == WAIT_SLEEP) kind = WAIT_CONDITION;
    woken = woken || sync_wait(s, kind, blocker, deadline);

    task->early_unblock = Qundef;
    task->announcement.stray_unblocks = task->stray_unblocks;
    task->sleep_timed_out = !woken;
    return woken;
}

struct hook_call {
    struct task *task;
    enum hook hook;
    int argc;
    const VALUE *argv;
    struct announcement outer;
};

static VALUE
hook_call_make(VALUE argument)
{
    const struct hook_call *call = (struct hook_call *)argument;

    return rb_funcallv(call->task->scheduler->self, hook_ids[call->hook], call->argc, call->argv);
}

static VALUE
hook_call_leave(VALUE argument)
{
    const struct hook_call *call = (struct hook_call *)argument;

    call->task->announcement = call->outer;
    return Qnil;
}

/* Calls an override as core starts to wait for `blocker` (Qundef: for nothing). */
static VALUE
sync_call_override(struct scheduler *s, VALUE blocker, enum hook hook, int argc, const VALUE *argv)
{
    struct task *task = s->current;
    struct hook_call call = {task, hook, argc, argv, task->announcement};
    VALUE scheduler = s->self;

    task->announcement = (struct announcement){blocker, task->stray_unblocks};
    VALUE result = rb_ensure(hook_call_make, (VALUE)&call, hook_call_leave, (VALUE)&call);
    RB_GC_GUARD(scheduler);
    return result;
}

static inline rb_hrtime_t
sleep_deadline(int argc, const VALUE *argv)
{
    return deadline_from_interval(rb_check_arity(argc, 0, 1) ? argv[0] : Qnil);
}

static inline void
sync_wake(struct scheduler *s, struct task_wait *wait)
{
    /* Core has spent this wake-up on the fiber, so it must not report a timeout. */
    if (wait->state == WAIT_TIMED_OUT) wait->state = WAIT_WOKEN;
    wait_wake(s, wait, WAIT_WOKEN);
}

static inline VALUE
sync_unblock(struct scheduler *s, VALUE blocker, const rb_execution_context_t *ec)
{
    struct task *task = ec == s->thread->ec ? s->current : task_of_fiber(ec);
    struct task_wait *innermost = NULL;
    bool found = false;

    if (!task || task->finished) return Qfalse;

    task_touch(task); /* a C extension may have left a VALUE on its stack */

    /* If a trap handler waits for the same thing, either may be meant. Core
     * makes the other one wait again. */
    for (struct task_wait *wait = task->wait; wait; wait = wait->outer) {
        if (wait->ec != ec || wait->kind > WAIT_BLOCKING_LOCK) continue;

        if (!innermost) innermost = wait;
        if (wait->target != blocker) continue;
        sync_wake(s, wait);
        found = true;
    }
    if (found) return Qtrue;

    task->stray_unblocks++;
    if (innermost && blocker != task->announcement.blocker) {
        sync_wake(s, innermost);
        return Qtrue;
    }
    task->early_unblock = blocker;
    return Qfalse;
}

/*
 *  call-seq:
 *    kernel_sleep(duration = nil) -> true or false
 *
 *  Parks the current fiber for +duration+ seconds, or for ever. Returns +true+
 *  if #unblock ended the sleep.
 */
static VALUE
scheduler_kernel_sleep(int argc, VALUE *argv, VALUE self)
{
    rb_hrtime_t deadline = sleep_deadline(argc, argv);

    return RBOOL(sync_wait_in_hook(own_scheduler(self), WAIT_SLEEP, Qnil, deadline));
}

/*
 *  call-seq:
 *    block(blocker, timeout = nil) -> true or false
 *
 *  Parks the current fiber until #unblock (+true+) or until +timeout+ seconds
 *  have passed (+false+).
 */
static VALUE
scheduler_block(int argc, VALUE *argv, VALUE self)
{
    rb_hrtime_t deadline = deadline_from_checked_limit(rb_check_arity(argc, 1, 2) == 2 ? argv[1] : Qnil);

    return RBOOL(sync_wait_in_hook(own_scheduler(self), WAIT_BLOCK, argv[0], deadline));
}

/*
 *  call-seq:
 *    unblock(blocker, fiber) -> true or false
 *
 *  Wakes +fiber+ from #block or #kernel_sleep, and returns whether it was
 *  waiting there. If it was not, its next #block on this same +blocker+
 *  returns at once. Any thread may call this; it never switches fibers.
 */
static VALUE
scheduler_unblock(VALUE self, VALUE blocker, VALUE fiber)
{
    struct scheduler *s = installed_scheduler(self);
    const rb_execution_context_t *ec = rb_fiberptr_get_ec(rb_fiber_ptr(fiber));

    if (ec->thread_ptr != s->thread) rb_raise(eFiberError, "fiber belongs to another thread");
    return sync_unblock(s, blocker, ec);
}

/*
 *  call-seq:
 *    yield -> nil
 *
 *  Lets every other fiber that is ready run first.
 */
static VALUE
scheduler_yield(VALUE self)
{
    wait_for(own_scheduler(self), WAIT_YIELD, Qnil, 0);
    return Qnil;
}

VALUE
rb_builtin_scheduler_kernel_sleep(VALUE scheduler, int argc, VALUE *argv)
{
    struct scheduler *s = own_scheduler(scheduler);

    if (hook_overridden_p(s, HOOK_KERNEL_SLEEP)) return sync_call_override(s, Qundef, HOOK_KERNEL_SLEEP, argc, argv);
    return RBOOL(sync_wait(s, WAIT_SLEEP, Qnil, sleep_deadline(argc, argv)));
}

VALUE
rb_builtin_scheduler_block(VALUE scheduler, VALUE blocker, VALUE timeout)
{
    struct scheduler *s = own_scheduler(scheduler);

    if (hook_overridden_p(s, HOOK_BLOCK)) return sync_call_override(s, blocker, HOOK_BLOCK, 2, (VALUE[]){blocker, timeout});
    return RBOOL(sync_wait(s, WAIT_BLOCK, blocker, deadline_from_limit(timeout)));
}

VALUE
rb_builtin_scheduler_unblock(VALUE scheduler, VALUE blocker, VALUE fiber)
{
    struct scheduler *s = installed_scheduler(scheduler);

    if (hook_overridden_p(s, HOOK_UNBLOCK)) return Qundef;
    return sync_unblock(s, blocker, rb_fiberptr_get_ec(rb_fiber_ptr(fiber)));
}

/* Mutex#sleep's first half. Waking the next owner may run any scheduler's
 * unblock hook, and the signal may come during that. */
void
rb_builtin_scheduler_mutex_unlock(VALUE mutex)
{
    struct task *task = current_scheduler()->current;
    size_t stray_unblocks = task->stray_unblocks;

    rb_mutex_unlock(mutex);
    task->early_unblock = task->stray_unblocks == stray_unblocks ? Qundef : mutex;
}

bool
rb_builtin_scheduler_mutex_sleep(VALUE mutex, VALUE timeout)
{
    struct scheduler *s = current_scheduler();
    struct task *task = s->current;

    if (task->early_unblock == mutex) {
        task->early_unblock = Qundef;
        return true;
    }
    if (!hook_overridden_p(s, HOOK_KERNEL_SLEEP)) return sync_wait(s, WAIT_CONDITION, mutex, deadline_from_interval(timeout));

    /* What an override returns has no meaning. */
    task->sleep_timed_out = false;
    sync_call_override(s, mutex, HOOK_KERNEL_SLEEP, 1, &timeout);
    return !task->sleep_timed_out;
}

/* A blocking fiber wants a Mutex that only a parked task can give up, as when
 * the main program prints while a fiber's output is stuck. Returns false if
 * that will never happen. */
bool
rb_builtin_scheduler_mutex_wait_blocking(VALUE mutex)
{
    return wait_for(current_scheduler(), WAIT_BLOCKING_LOCK, mutex, NO_DEADLINE) == WAIT_WOKEN;
}

void
rb_builtin_scheduler_sleep(const struct timeval *timeout)
{
    struct scheduler *s = current_scheduler();
    VALUE duration = timeout ? DBL2NUM(hrtime2double(rb_timeval2hrtime(timeout))) : Qnil;

    rb_fiber_scheduler_kernel_sleep(s->self, timeout && timeout->tv_sec < 0 ? INT2FIX(0) : duration);
}

/* Not a wait of the hooks', but a loop around Thread.pass must let others run. */
void
rb_builtin_scheduler_pass(void)
{
    struct scheduler *s = current_scheduler();

    if (!in_interrupt_handler_p(s->thread->ec)) wait_for(s, WAIT_YIELD, Qnil, 0);
}
