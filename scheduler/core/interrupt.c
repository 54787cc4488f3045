/* Ending a wait from outside: Fiber#raise and #kill, signals, Thread#raise. */

static VALUE mask_everything;

/* Fiber#raise and #kill. The latter passes RUBY_FATAL_TASK_KILLED. If that returns false,
 * as for a fiber that a task has resumed, it passes nil to end that fiber alone.
 * Returns false if cont.c is to deal with it in its usual way. */
bool
rb_builtin_scheduler_task_interrupt(rb_execution_context_t *ec, VALUE exception)
{
    struct task *task = vm_task(ec);

    if (exception == RUBY_FATAL_TASK_KILLED) {
        if (ec != task->base || task_main_p(task)) return false;
        if (!task_kill(task)) return true;
    }
    else {
        if (task->life == TASK_DONE || task_is_caller_p(task)) return false;
        task_interrupt(task, NIL_P(exception) ? RUBY_FATAL_FIBER_KILLED : exception);
    }

    /* As with any fiber, the target has dealt with it when the caller goes on. */
    if (task->scheduler == current_scheduler()) wait_hand_off(task->scheduler, task_main_p(task) ? NULL : task);
    return true;
}

/* The current task; but a preempted task that was in a blocking fiber still counts as holding the thread. */
static inline struct task *
task_holding_thread(const struct scheduler *s)
{
    return s->preempted.task && s->preempted.blocks_thread ? s->preempted.task : s->current;
}

/* What is sent to the thread is for its main program, except that a closed stream
 * concerns the fiber that is holding the thread in a call on it. */
bool
rb_builtin_scheduler_redirect_interrupt(rb_thread_t *th, VALUE error)
{
    struct scheduler *s = vm_scheduler(th);
    struct task *task = s->main;

    if (vm_stream_closed_p(th, error)) task = task_holding_thread(s);
    if (task == s->current) return false;

    task_interrupt(task, error);
    return true;
}

static VALUE
preemption_begin(VALUE argument)
{
    wait_hand_off((struct scheduler *)argument, NULL);
    return Qnil;
}

static VALUE
preemption_end(VALUE argument)
{
    struct scheduler *s = (struct scheduler *)argument;

    if (s->preempted.task == s->current) s->preempted.task = NULL;
    return Qnil;
}

/* Lets the main task run its signal handlers and raise its exceptions even if the
 * current task never waits, or holds the thread. That task is then the next to run. */
static void
interrupt_preempt(struct scheduler *s)
{
    rb_thread_t *th = s->thread;
    enum rb_thread_status status = vm_status(th);

    s->preempted.task = s->current;
    s->preempted.blocks_thread = vm_thread_blocking_p(th);
    s->preempted.woken = false;
    vm_set_status(th, THREAD_RUNNABLE);
    rb_ensure(preemption_begin, (VALUE)s, preemption_end, (VALUE)s);
    if (!s->preempted.woken) vm_set_status(th, status);
}

/* Called at each check for interrupts. Returns true if the VM must leave signals to the main task. */
bool
rb_builtin_scheduler_check_interrupts(rb_thread_t *th, bool signals, bool invited)
{
    struct scheduler *s = vm_scheduler(th);
    bool in_main = s->current == s->main;

    if (!in_main) {
        if (signals && vm_signals_waiting_p(th) && !vm_in_trap_p(s->main->ec)) s->main_interrupted = true;
        if (s->main_interrupted && !vm_in_trap_p(vm_running(th)) && vm_status(th) != THREAD_KILLED) interrupt_preempt(s);
    }

    /* The main task's handlers come first. */
    if (!(in_main && signals)) observers_tell(s, invited ? MOMENT_INVITED_CHECK : MOMENT_CHECK, s->current);
    if (UNLIKELY(s->reviewer)) s->reviewer(s->current, false);
    return !in_main;
}

void
rb_builtin_scheduler_interrupts_checked(rb_thread_t *th)
{
    observers_tell(vm_scheduler(th), MOMENT_CHECKED, vm_scheduler(th)->current);
}

struct shield {
    struct task *task;
    bool abortable;
    VALUE (*function)(VALUE);
    VALUE argument;
};

static VALUE
shield_run(VALUE argument)
{
    const struct shield *shield = (struct shield *)argument;
    struct scheduler *s = shield->task->scheduler;

    /* IO#close waits for each call on the descriptor. The preempted task may be in one, so it runs first. */
    if (task_holding_thread(s) != s->current) wait_hand_off(s, s->preempted.task);
    return shield->function(shield->argument);
}

static VALUE
shield_lower(VALUE argument)
{
    const struct shield *shield = (struct shield *)argument;
    rb_thread_t *th = GET_THREAD();

    VM_ASSERT(shield->task->shields > 0);
    shield->task->shields--;
    shield->task->abortable_shields -= shield->abortable;
    rb_ary_pop(vm_masks(th));
    vm_recheck_interrupts(th, vm_running(th));
    return Qnil;
}

/* Calls `function` so that no interrupt or Timeout ends its waits. Unlike rb_uninterruptible,
 * it leaves what it deferred to the caller's next check. With `abortable`, a second Ctrl-C
 * still ends them: that is for waits for something that may never come. */
VALUE
rb_builtin_scheduler_shield(VALUE (*function)(VALUE), VALUE argument, bool abortable)
{
    struct scheduler *s = current_scheduler();
    struct shield shield = {s->current, abortable, function, argument};
    VALUE scheduler = s->self;

    rb_ary_push(vm_masks(s->thread), mask_everything);
    s->current->shields++;
    s->current->abortable_shields += abortable;

    VALUE result = rb_ensure(shield_run, (VALUE)&shield, shield_lower, (VALUE)&shield);
    RB_GC_GUARD(scheduler);
    return result;
}

static void
interrupt_initialize(void)
{
    rb_gc_register_address(&mask_everything);
    mask_everything = rb_ident_hash_new();
    rb_hash_aset(mask_everything, rb_cObject, ID2SYM(rb_intern("never")));
    rb_obj_hide(rb_obj_freeze(mask_everything));
}
