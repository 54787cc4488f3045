/* Ending a wait from outside: Fiber#raise and #kill, signals, Thread#raise.
 *
 * Each task has its own queue of interrupts and its own handle_interrupt
 * masks (task.c), so the VM delivers them just as it does for threads.
 */

static VALUE mask_everything;

static void
task_interrupt(struct task *task, VALUE error)
{
    struct scheduler *s = task->scheduler;
    rb_thread_t *th = s->thread;

    if (task == s->current) {
        rb_ary_push(th->pending_interrupt_queue, error);
        th->pending_interrupt_queue_checked = 0;
        rb_threadptr_interrupt(th);
        return;
    }

    if (!task->interrupts) task->interrupts = rb_ary_hidden_new(1);
    task_touch(task);
    rb_ary_push(task->interrupts, error);

    if (task == &s->main) {
        s->main_interrupted = true;
        rb_threadptr_interrupt(th);
    }
    else {
        task_enqueue(s, task);
    }
}

/* As with any fiber, the target has dealt with it when the caller goes on. */
static void
task_interrupt_now(struct task *task, VALUE error)
{
    struct scheduler *s = task->scheduler;

    task_interrupt(task, error);
    if (s->thread == GET_THREAD()) wait_hand_off(s, task == &s->main ? NULL : task);
}

static bool
task_is_caller_p(const struct task *task)
{
    return task == task->scheduler->current && task->scheduler->thread == GET_THREAD();
}

bool
rb_builtin_scheduler_task_raise(rb_execution_context_t *ec, VALUE exception)
{
    struct task *task = task_of_fiber(ec);

    if (task->finished || task_is_caller_p(task)) return false;

    /* Fiber#kill passes nil, for a fiber that the task has resumed. */
    task_interrupt_now(task, NIL_P(exception) ? RUBY_FATAL_FIBER_KILLED : exception);
    return true;
}

bool
rb_builtin_scheduler_task_kill(rb_execution_context_t *ec)
{
    struct task *task = task_of_fiber(ec);

    if (ec != task->base || task == &task->scheduler->main) return false;
    if (task->finished || task->ending || task->killed) return true;

    task->killed = true;
    if (task_is_caller_p(task)) {
        GET_EC()->errinfo = RUBY_FATAL_TASK_KILLED;
        EC_JUMP_TAG(GET_EC(), TAG_FATAL);
    }
    task_interrupt_now(task, RUBY_FATAL_TASK_KILLED);
    return true;
}

/* What another thread sends to ours is for the main program. But a blocking
 * fiber stands in for the thread: a Timeout that does not know of us reaches it
 * in this way. */
bool
rb_builtin_scheduler_redirect_interrupt(rb_thread_t *th, VALUE error)
{
    struct scheduler *s = scheduler_of_thread(th);

    if (error == th->vm->special_exceptions[ruby_error_stream_closed]) {
        if (!s->preempted || !s->preempted->blocks_thread) return false;

        task_interrupt(s->preempted, error);
        return true;
    }
    if (s->current == &s->main || th == GET_THREAD()) return false;

    if (th->blocking) {
        s->current->thread_error = error;
        return false;
    }
    task_interrupt(&s->main, error);
    return true;
}

/* A closer waits for each thread that is inside a call on the descriptor. Ours
 * may have been taken out of one, and must go back in order to leave it. */
void
rb_builtin_scheduler_resume_preempted(void)
{
    struct scheduler *s = current_scheduler();

    if (s->preempted && s->preempted->blocks_thread) wait_hand_off(s, s->preempted);
}

/* Waking a thread only sets its status, which is not the preempted task's now. */
void
rb_builtin_scheduler_thread_woken(rb_thread_t *th)
{
    struct task *preempted = scheduler_of_thread(th)->preempted;

    if (preempted) preempted->thread_woken = true;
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

    if (s->preempted == s->current) s->preempted = NULL;
    return Qnil;
}

/* Called at each interrupt check. Lets the main task run its signal handlers
 * and raise its exceptions even if the current fiber never waits, or blocks the
 * thread; that fiber is then the next to run. Returns whether signals are the
 * main task's business. */
bool
rb_builtin_scheduler_run_main_interrupts(rb_thread_t *th, bool signals)
{
    struct scheduler *s = scheduler_of_thread(th);

    observe(s, OBSERVE_INTERRUPT);
    if (s->current == &s->main) return false;

    signals = signals && th == th->vm->ractor.main_thread && rb_signal_buff_size() > 0;
    if (signals && !(s->main.ec->interrupt_mask & TRAP_INTERRUPT_MASK)) s->main_interrupted = true;

    if (s->main_interrupted && !(th->ec->interrupt_mask & TRAP_INTERRUPT_MASK) && th->status != THREAD_KILLED) {
        enum rb_thread_status status = th->status;

        s->preempted = s->current;
        s->preempted->blocks_thread = th->blocking;
        s->preempted->thread_woken = false;
        th->status = THREAD_RUNNABLE;
        rb_ensure(preemption_begin, (VALUE)s, preemption_end, (VALUE)s);
        if (!s->current->thread_woken) th->status = status;
    }
    return true;
}

static struct task *
shield_raise(void)
{
    struct scheduler *s = current_scheduler();

    rb_ary_push(s->thread->pending_interrupt_mask_stack, mask_everything);
    s->current->shield_depth++;
    return s->current;
}

static VALUE
shield_lower(VALUE argument)
{
    struct task *task = (struct task *)argument;
    rb_thread_t *th = GET_THREAD();

    task->shield_depth--;
    rb_ary_pop(th->pending_interrupt_mask_stack);
    th->pending_interrupt_queue_checked = 0;
    if (RARRAY_LEN(th->pending_interrupt_queue) > 0) RUBY_VM_SET_INTERRUPT(th->ec);
    return Qnil;
}

/* Calls `function`, whose waits nothing may cut short. Unlike
 * rb_uninterruptible, it leaves what it deferred to the caller's next check. */
VALUE
rb_builtin_scheduler_shield(VALUE (*function)(VALUE), VALUE argument)
{
    return rb_ensure(function, argument, shield_lower, (VALUE)shield_raise());
}

static VALUE
relock_end(VALUE task)
{
    ((struct task *)task)->relock_depth--;
    return shield_lower(task);
}

/* The same for Mutex#sleep, but the second Ctrl-C does end it: the owner may be
 * a thread that will never let go. */
VALUE
rb_builtin_scheduler_relock(VALUE (*function)(VALUE), VALUE mutex)
{
    struct task *task = shield_raise();

    task->relock_depth++;
    return rb_ensure(function, mutex, relock_end, (VALUE)task);
}

static void
interrupt_initialize(void)
{
    rb_gc_register_address(&mask_everything);
    mask_everything = rb_ident_hash_new();
    rb_hash_aset(mask_everything, rb_cObject, ID2SYM(rb_intern("never")));
    rb_obj_hide(rb_obj_freeze(mask_everything));
}

/*
 *  call-seq:
 *    fiber_interrupt(fiber, exception) -> true or false
 *
 *  Has +exception+ raised in +fiber+ when its turn comes, and returns without
 *  switching to it. Returns +false+ if the fiber has ended. Any thread may
 *  call this.
 */
static VALUE
scheduler_fiber_interrupt(VALUE self, VALUE fiber, VALUE exception)
{
    exception = rb_make_exception(1, &exception);

    struct scheduler *s = installed_scheduler(self);
    struct task *task = NULL;

    for (rb_fiber_t *link = rb_fiber_ptr(fiber); link && !task; link = rb_fiberptr_resumer(link)) {
        task = task_of_fiber(rb_fiberptr_get_ec(link));
    }

    if (!RTEST(rb_fiber_alive_p(fiber))) return Qfalse;
    if (!task || task->scheduler != s) rb_raise(eFiberError, "fiber is not run by this scheduler");

    task_interrupt(task, exception);
    return Qtrue;
}
