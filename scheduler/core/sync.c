/* Sleeping, and the block and unblock behind Mutex, Queue and Thread#join.
 *
 * An unblock can come before the wait that it is meant for, in three ways:
 *
 * - The VM has put the fiber in a wait queue, and Ruby code runs before it parks.
 *   The unblock leaves its blocker in `early_wake`, and the wait then returns at once.
 * - That Ruby code is an override of the hook, which may wait for other things before
 *   it calls `super`. So the VM's blocker is *announced* first. An unblock that finds no
 *   wait for its blocker is a *stray*, and ends each announced wait that began before it.
 * - Ruby code calls #block and #unblock itself, and need not give both the same blocker.
 *   So its early unblock leaves a `permit`, which ends its next #block.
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

/* For #kernel_sleep and #block when Ruby code calls them, such as an override that calls `super`. */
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

    vm_unpin(GET_EC());
    call->task->announced = call->outer;
    call->task->strays_seen = call->outer_seen;
    return Qnil;
}

/* Calls an override as the VM starts to wait for `blocker` (Qundef: for nothing).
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
    vm_pin(GET_EC()); /* the VM's wait queue points into it */
    rb_ensure(announcement_call, (VALUE)&call, announcement_end, (VALUE)&call);
    RB_GC_GUARD(scheduler);
    return true;
}

static inline void
sync_wake(struct scheduler *s, struct task_wait *wait)
{
    /* The VM has taken the fiber off its wait queue and will wake no other, so this beats a timeout. */
    if (wait->state == WAIT_TIMED_OUT) wait->state = WAIT_WOKEN;
    wait_wake(s, wait, WAIT_WOKEN);
}

/* Returns whether the fiber was waiting. */
static inline bool
sync_unblock(struct scheduler *s, VALUE blocker, const rb_execution_context_t *ec, bool from_ruby)
{
    struct task *task = ec == vm_running(s->thread) ? s->current : task_containing(ec);
    struct task_wait *innermost = NULL;
    bool found = false;

    if (!task || task->life == TASK_DONE) return false;

    /* A trap handler may wait for the same thing as the code that it has interrupted.
     * Both are woken then, and the one that finds nothing waits again. */
    for (struct task_wait *wait = task->wait; wait; wait = wait->outer) {
        if (wait->ec != ec || !wait_unblockable_p(wait)) continue;

        /* This wait has had its unblock. A second one is meant for the task's next #block. */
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

    /* Ruby code's unblock is meant for its own #block. If the task is not in one, keep it for the next. */
    if (from_ruby && (!innermost || innermost->kind == WAIT_BLOCK)) task->permit = true;
    if (!innermost) return false;

    task->early_wake = Qundef;
    sync_wake(s, innermost);
    return true;
}

/* Whether it waits for a worker that is in a C function, and not for one of its callbacks. */
static inline bool
sync_in_worker_p(const struct task *task)
{
    return task->calling && task->calling->wait;
}

/* What Thread#wakeup does to a thread. */
static void
sync_wake_task(struct task *task)
{
    struct scheduler *s = task->scheduler;
    struct task_wait *wait = task->wait;

    if (task == s->preempted.task) s->preempted.woken = true;
    if (wait && wait_unblockable_p(wait)) wait_wake(s, wait, WAIT_WOKEN);
    if (sync_in_worker_p(task)) offload_cancel(task->calling);
}

static inline rb_hrtime_t
sleep_deadline(int argc, const VALUE *argv)
{
    return deadline_from_interval(rb_check_arity(argc, 0, 1) ? argv[0] : Qnil);
}

static VALUE
sync_kernel_sleep(VALUE front, int argc, const VALUE *argv)
{
    struct scheduler *s = current_scheduler();

    if (sync_announce(s, Qundef, HOOK_KERNEL_SLEEP, argc, argv)) return RBOOL(!s->current->timed_out);
    return RBOOL(sync_wait(s, WAIT_SLEEP, Qnil, sleep_deadline(argc, argv)));
}

/* Mutex#sleep, or with no mutex Thread.stop. */
static bool
sync_mutex_sleep(VALUE front, VALUE mutex, VALUE timeout)
{
    struct scheduler *s = current_scheduler();
    struct task *task = s->current;

    if (NIL_P(mutex) && !s->live_count && rb_thread_alone()) rb_raise(rb_eThreadError, "stopping only thread\n\tnote: use sleep to stop forever");

    /* Unlocking the mutex may have run Ruby code, so the wake-up may be here already.
     * An override's result is ignored: the wait that it passed on tells whether it timed out. */
    if (task->early_wake != mutex && sync_announce(s, mutex, HOOK_KERNEL_SLEEP, 1, &timeout)) return !task->timed_out;
    return sync_wait(s, WAIT_CONDITION, mutex, deadline_from_interval(timeout));
}

static VALUE
sync_block(VALUE front, VALUE blocker, VALUE timeout)
{
    struct scheduler *s = current_scheduler();

    if (sync_announce(s, blocker, HOOK_BLOCK, 2, (VALUE[]){blocker, timeout})) return RBOOL(!s->current->timed_out);

    rb_hrtime_t deadline = deadline_from_limit(timeout);
    if (LIKELY(!scheduler_blocking_p(s))) return RBOOL(sync_wait(s, WAIT_BLOCK, blocker, deadline));
    if (!RTEST(rb_obj_is_mutex(blocker)) || !rb_thread_task_ahead_p(s->thread, blocker)) return RBOOL(deadline && sync_wait(s, WAIT_BLOCK, blocker, deadline));
    if (!sync_wait(s, WAIT_BLOCKING_LOCK, blocker, NO_DEADLINE)) rb_raise(rb_eThreadError, "deadlock; lock already owned by another fiber belonging to the same thread");
    return Qtrue;
}

/* Even a blocking fiber must let other tasks run if one holds the Mutex or is in line for
 * it, or it would never get it. If its own task has the lock, the VM raises instead. */
static bool
sync_takes_wait(VALUE front, VALUE mutex)
{
    const struct scheduler *s = current_scheduler();

    if (NIL_P(mutex)) return task_may_switch_p(s, FOR_A_WAIT);
    if (!task_may_switch_p(s, FOR_A_LOCK) || rb_thread_task_holds_p(s->thread, mutex)) return false;
    return task_may_switch_p(s, FOR_A_WAIT) || rb_thread_task_ahead_p(s->thread, mutex);
}

/* On any thread. */
static VALUE
sync_unblock_fiber(VALUE front, VALUE blocker, VALUE fiber)
{
    const rb_execution_context_t *ec = rb_fiber_task_context(fiber);
    struct scheduler *s = vm_scheduler(vm_thread(ec));

    if (override_defined_p(s, HOOK_UNBLOCK) && !vm_fiber_blocking_p(ec)) return rb_fiber_scheduler_hooks_of(Qnil)->unblock(front, blocker, fiber);
    return RBOOL(sync_unblock(s, blocker, ec, false));
}

/* Whether it is in an extension's sleep or C call, which a wake-up would end.
 * ConditionVariable and Monitor sleep in Ruby's own Mutex#sleep, and so do not count. */
static bool
sync_in_extension_p(const struct task *task)
{
    const struct task_wait *wait = task->wait;
    const struct scheduler *s = task->scheduler;

    if (!wait) return task == task_holding_thread(s) && s->thread != GET_THREAD() && vm_in_extension_p(task_running_fiber(task), s->self);
    return (wait->kind == WAIT_SLEEP || wait->kind == WAIT_CONDITION || sync_in_worker_p(task)) && vm_in_extension_p(wait->ec, s->self);
}

/* Whether the main program can do without a wake-up that may have been for another task. C code
 * can have its Thread without asking, as from Thread.main. So it is spared only in a wait
 * that something else will end: a ConditionVariable's signal, or a time limit. */
static bool
sync_spares_main_p(struct task *main)
{
    const struct task_wait *wait = main->wait;

    if (!wait || sync_in_extension_p(main)) return false;
    if (wait->kind == WAIT_CONDITION && !NIL_P(wait->target)) return true;
    return wait->deadline != NO_DEADLINE && !RUBY_ATOMIC_LOAD(main->knows_thread);
}

/* An extension wakes a task by the real thread, which is all that rb_thread_current gave it. So wake
 * each that has called that and waits in an extension. Returns whether the current task was woken. */
static bool
sync_wake_extensions(struct scheduler *s)
{
    struct task *task;
    bool found = false, current = false;

    ccan_list_for_each(&s->live, task, live_node) {
        if (!RUBY_ATOMIC_LOAD(task->knows_thread) || !sync_in_extension_p(task)) continue;

        sync_wake_task(task);
        found = true;
        current |= task == s->current;
    }
    if (found && sync_spares_main_p(s->main)) return current;

    sync_wake_task(s->main);
    return current || s->current == s->main;
}

/* The VM is about to wake `th` by setting its status. If a task has been preempted, that status
 * is not its own, so note the wake-up for it. `by_name` is Thread#wakeup or rb_thread_wakeup.
 * Those mean the main program, unless a blocking fiber is in IO#close, which is woken that way.
 * An extension's call may also mean other tasks.
 * Returns whether the VM has nothing more to do. */
bool
rb_builtin_scheduler_thread_woken(rb_thread_t *th, bool by_name)
{
    struct scheduler *s = vm_scheduler(th);
    const struct task *holder = task_holding_thread(s);

    if (by_name && (holder == s->main || !holder->shields || !vm_fiber_blocking_p(task_running_fiber(holder)))) {
        if (vm_in_extension_p(GET_EC(), s->self)) return !sync_wake_extensions(s);

        sync_wake_task(s->main);
        return s->current != s->main;
    }
    if (holder == s->preempted.task) s->preempted.woken = true;
    return false;
}

static void
sync_checkpoint(VALUE front)
{
    int error = errno;

    if (wait_checkpoint(current_scheduler(), AFTER_A_TURN)) errno = error;
}

/* Lets other tasks run, as in Thread.pass. A caller that `polls` for what another
 * task holds sleeps for a moment, so that its loop does not spin. */
void
rb_builtin_scheduler_pass(bool polls)
{
    struct scheduler *s = current_scheduler();

    if (polls) wait_back_off(s, "lock", Qnil, &(rb_hrtime_t){0});
    else if (task_may_switch_p(s, ON_REQUEST)) wait_for(s, WAIT_YIELD, Qnil, 0);
}

static void
sync_initialize(struct rb_fiber_scheduler_hooks *hooks)
{
    hooks->takes_wait = sync_takes_wait;
    hooks->kernel_sleep = sync_kernel_sleep;
    hooks->mutex_sleep = sync_mutex_sleep;
    hooks->block = sync_block;
    hooks->unblock = sync_unblock_fiber;
    hooks->checkpoint = sync_checkpoint;
}
