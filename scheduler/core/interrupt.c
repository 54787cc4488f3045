/* Ending a wait from outside: Fiber#raise and #kill, signals, Thread#raise. */

static VALUE mask_everything;

/* Returns false if it is ending already. The caller's own task unwinds at once. */
static bool
task_kill(struct task *task)
{
    if (task->life != TASK_LIVE) return false;

    task_advance(task, TASK_KILLED);
    if (task_is_caller_p(task)) vm_unwind_task(GET_EC());
    task_interrupt(task, RUBY_FATAL_TASK_KILLED);
    return true;
}

/* Fiber#raise, and Fiber#kill, which passes RUBY_FATAL_TASK_KILLED first and then,
 * for a fiber that a task has resumed, nil. False leaves the matter to cont.c. */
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

/* The current task, unless that has preempted one in a blocking fiber. */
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
    struct task *task = &s->main;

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
    enum rb_thread_status status = VM_STATUS(th);

    s->preempted.task = s->current;
    s->preempted.blocks_thread = vm_thread_blocking_p(th);
    s->preempted.woken = false;
    VM_STATUS(th) = THREAD_RUNNABLE;
    rb_ensure(preemption_begin, (VALUE)s, preemption_end, (VALUE)s);
    if (!s->preempted.woken) VM_STATUS(th) = status;
}

/* Called at each interrupt check. Returns whether signals are another task's business. */
bool
rb_builtin_scheduler_check_interrupts(rb_thread_t *th, bool signals)
{
    struct scheduler *s = vm_scheduler(th);
    bool in_main = s->current == &s->main;

    if (!in_main) {
        if (signals && vm_signals_waiting_p(th) && !vm_in_trap_p(s->main.ec)) s->main_interrupted = true;
        if (s->main_interrupted && !vm_in_trap_p(VM_RUNNING(th)) && VM_STATUS(th) != THREAD_KILLED) interrupt_preempt(s);
    }

    /* core/ticker.c */
    /* The main task's handlers come first. */
    if (!(in_main && signals)) observe(s, OBSERVE_INTERRUPT);

    if (UNLIKELY(s->callbacks.review)) s->callbacks.review(s->current); /* api/cancel.c */
    return !in_main;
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

    /* A closer waits for each call on the descriptor, and this task may have been taken out of one. */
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
    rb_ary_pop(VM_MASKS(th));
    vm_recheck_interrupts(th, VM_RUNNING(th));
    return Qnil;
}

/* Calls `function`, whose waits nothing may cut short. Unlike rb_uninterruptible,
 * it leaves what it deferred to the caller's next check. If `abortable`, the second
 * Ctrl-C does end it, since it waits for something that may never come. */
VALUE
rb_builtin_scheduler_shield(VALUE (*function)(VALUE), VALUE argument, bool abortable)
{
    struct scheduler *s = current_scheduler();
    struct shield shield = {s->current, abortable, function, argument};
    VALUE scheduler = s->self;

    rb_ary_push(VM_MASKS(s->thread), mask_everything);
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
