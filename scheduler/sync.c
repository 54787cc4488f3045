/* Sleeping, and the block and unblock behind Mutex, Queue and Thread#join.
 *
 * Core joins a wait queue and then calls a hook. If Ruby code overrides that
 * hook, the unblock can come before the wait does. It is then kept, for that
 * wait alone.
 */

/* Called by core as it starts to wait for `blocker` (Qundef: for nothing). */
static inline void
sync_announce(struct scheduler *s, VALUE blocker)
{
    s->current->blocker = blocker;
    s->current->early_unblock = Qundef;
}

/* Returns false on timeout. */
static inline bool
sync_wait(struct scheduler *s, enum wait_kind kind, VALUE blocker, rb_hrtime_t deadline)
{
    struct task *task = s->current;
    VALUE early = task->early_unblock;
    bool woken = !UNDEF_P(early) && (!UNDEF_P(task->blocker) || (kind == WAIT_BLOCK && early == blocker));

    sync_announce(s, Qundef);
    woken = woken || wait_for(s, kind, blocker, deadline) == WAIT_WOKEN;
    task->sleep_timed_out = !woken;
    return woken;
}

static inline VALUE
sync_sleep(struct scheduler *s, int argc, const VALUE *argv)
{
    rb_hrtime_t deadline = deadline_from_interval(rb_check_arity(argc, 0, 1) ? argv[0] : Qnil);
    VALUE mutex = s->current->blocker;

    return RBOOL(UNDEF_P(mutex) ? sync_wait(s, WAIT_SLEEP, Qnil, deadline) : sync_wait(s, WAIT_CONDITION, mutex, deadline));
}

static inline VALUE
sync_unblock(struct scheduler *s, VALUE blocker, const rb_execution_context_t *ec)
{
    struct task *task = ec == s->thread->ec ? s->current : task_of_fiber(ec);

    if (!task || task->finished) return Qfalse;

    task_touch(task); /* a C extension may have left a VALUE on its stack */
    for (struct wait *wait = task->wait; wait; wait = wait->outer) {
        if (wait->ec != ec || wait->kind > WAIT_BLOCKING_LOCK) continue;

        /* Core has spent this wake-up on the fiber, so it must not report a timeout. */
        if (wait->state == WAIT_TIMED_OUT) wait->state = WAIT_WOKEN;
        wait_wake(s, wait, WAIT_WOKEN);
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
    return sync_sleep(own_scheduler(self), argc, argv);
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

    return RBOOL(sync_wait(own_scheduler(self), WAIT_BLOCK, argv[0], deadline));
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

    sync_announce(s, Qundef);
    return hook_overridden_p(s, HOOK_KERNEL_SLEEP) ? Qundef : sync_sleep(s, argc, argv);
}

VALUE
rb_builtin_scheduler_block(VALUE scheduler, VALUE blocker, VALUE timeout)
{
    struct scheduler *s = own_scheduler(scheduler);

    sync_announce(s, blocker);
    if (hook_overridden_p(s, HOOK_BLOCK)) return Qundef;
    return RBOOL(sync_wait(s, WAIT_BLOCK, blocker, deadline_from_limit(timeout)));
}

VALUE
rb_builtin_scheduler_unblock(VALUE scheduler, VALUE blocker, VALUE fiber)
{
    struct scheduler *s = installed_scheduler(scheduler);

    if (hook_overridden_p(s, HOOK_UNBLOCK)) return Qundef;
    return sync_unblock(s, blocker, rb_fiberptr_get_ec(rb_fiber_ptr(fiber)));
}

bool
rb_builtin_scheduler_mutex_sleep(VALUE mutex, VALUE timeout)
{
    struct scheduler *s = current_scheduler();

    sync_announce(s, mutex);
    if (!hook_overridden_p(s, HOOK_KERNEL_SLEEP)) return RTEST(sync_sleep(s, 1, &timeout));

    /* What an override returns has no meaning. */
    s->current->sleep_timed_out = false;
    rb_funcall(s->self, hook_ids[HOOK_KERNEL_SLEEP], 1, timeout);
    return !s->current->sleep_timed_out;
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
