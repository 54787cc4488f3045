/* The start and the end of a scheduled fiber. */

static void
task_initialize(struct task *task, struct scheduler *s, rb_execution_context_t *base)
{
    *task = (struct task){
        .ec = base,
        .base = base,
        .scheduler = s,
        .last_status = Qnil,
        .announcement.blocker = Qundef,
        .early_unblock = Qundef,
        .result = Qnil,
    };
    ccan_list_head_init(&task->joiners);
}

static VALUE
task_start(struct scheduler *s, int argc, const VALUE *argv, int kw_splat)
{
    /* Each new fiber has a time slice of its own, so a stream of them must pause too. */
    if (s->current != &s->main && !s->thread->blocking) wait_checkpoint(s);
    if (s->phase >= PHASE_SWEEPING) rb_raise(eFiberError, "scheduler is closing");

    /* As a new thread does, it starts with its creator's masks. */
    VALUE masks = s->thread->pending_interrupt_mask_stack;
    masks = RARRAY_LEN(masks) ? rb_obj_hide(rb_ary_dup(masks)) : Qfalse;

    rb_execution_context_t *ec = rb_fiber_task_new(rb_block_proc(), argc, argv, kw_splat, sizeof(struct task));
    struct task *task = task_of_fiber(ec);
    VALUE fiber = rb_fiberptr_self(ec->fiber_ptr);

    task_initialize(task, s, ec);
    task->interrupt_masks = masks;
    task_touch(task);
    task_link(s, task);
    s->stats.started++;
    if (scheduler_crowded_p(s)) rb_fiber_task_prefetch_spare(ec);

    wait_hand_off(s, task);
    return fiber;
}

/*
 *  call-seq:
 *    fiber(*arguments) {|*arguments| ... } -> fiber
 *
 *  Runs the block in a new non-blocking fiber, up to its first wait, and
 *  returns that fiber. This is what Fiber.schedule does.
 */
static VALUE
scheduler_fiber(int argc, VALUE *argv, VALUE self)
{
    return task_start(own_scheduler(self), argc, argv, rb_keyword_given_p());
}

VALUE
rb_builtin_scheduler_fiber(VALUE scheduler, int argc, VALUE *argv, int kw_splat)
{
    struct scheduler *s = own_scheduler(scheduler);

    return hook_overridden_p(s, HOOK_FIBER) ? Qundef : task_start(s, argc, argv, kw_splat);
}

void
rb_builtin_scheduler_task_begin(rb_execution_context_t *ec)
{
    struct scheduler *s = task_of_fiber(ec)->scheduler;

    task_release_finished(s);
    observe(s, OBSERVE_RUNNING);
}

rb_execution_context_t *
rb_builtin_scheduler_task_base(rb_thread_t *th)
{
    return scheduler_of_thread(th)->current->base;
}

static VALUE
task_handle_error(VALUE error)
{
    failure_handle(current_scheduler()->current, error);
    return Qnil;
}

static VALUE
task_let_go(VALUE argument)
{
    struct task *task = (struct task *)argument;

    rb_threadptr_unlock_all_locking_mutexes(task->scheduler->thread);
    for (VALUE queue; (queue = task->foreign_joiners) != Qfalse;) {
        task->foreign_joiners = Qfalse;
        task->joinable = true;
        rb_funcall(queue, rb_intern("close"), 0);
    }
    return Qnil;
}

/* There is no caller left to raise to, but a signal must not get lost. */
static void
task_clean_up(struct task *task, VALUE (*function)(VALUE), VALUE argument)
{
    int state;

    rb_protect(function, argument, &state);

    VALUE error = task->base->errinfo;
    if (state == TAG_RAISE && failure_concerns_main_p(error)) failure_forward(task->scheduler, error);
    task->base->errinfo = Qnil;
}

/* The main task's `run` waits for this. */
static inline bool
scheduler_drained_p(const struct scheduler *s)
{
    return (s->phase >= PHASE_CANCELLING ? s->cancelled_count : s->live_count) == 0;
}

static void
task_wake_joiners(struct scheduler *s, struct task *task)
{
    const struct place *place;

    ccan_list_for_each(&task->joiners, place, node) place_wake(s, place);

    if (!scheduler_drained_p(s)) return;
    for (struct task_wait *wait = s->main.wait; wait; wait = wait->outer) {
        if (wait->kind == WAIT_RUN) wait_wake(s, wait, WAIT_WOKEN);
    }
}

/* Called as the block of a task's first fiber ends. Does not return. */
void
rb_builtin_scheduler_task_finish(rb_execution_context_t *ec, int state, VALUE value)
{
    struct task *task = task_of_fiber(ec);
    struct scheduler *s = task->scheduler;
    rb_thread_t *th = s->thread;
    VALUE scheduler = s->self;

    /* A fiber that forked is the child's main program. */
    if (task == &s->main) ruby_stop(state);

    VALUE error = state == TAG_RAISE || state == TAG_FATAL ? ec->errinfo : state ? rb_vm_make_jump_tag_but_local_jump(state, ec->errinfo) : Qnil;

    task->ending = true;
    task->killed = false; /* closing must still be able to cancel the error handler */
    ec->errinfo = Qnil;
    if (RARRAY_LEN(th->pending_interrupt_queue)) rb_ary_clear(th->pending_interrupt_queue);

    if (NIL_P(error)) {
        task->result = value;
    }
    else if (error != RUBY_FATAL_TASK_KILLED && error != RUBY_FATAL_FIBER_KILLED) {
        task_clean_up(task, task_handle_error, error);
    }
    observe(s, OBSERVE_PAUSING);
    while (th->keeping_mutexes || task->foreign_joiners) task_clean_up(task, task_let_go, (VALUE)task);

    if (UNLIKELY(task->finished)) ruby_stop(0); /* the handler forked */
    RB_GC_GUARD(scheduler);

    if (RARRAY_LEN(th->pending_interrupt_queue)) rb_ary_clear(th->pending_interrupt_queue);
    if (RARRAY_LEN(th->pending_interrupt_mask_stack)) rb_ary_clear(th->pending_interrupt_mask_stack);
    s->cancelled_count -= task->cancelled;
    task->joinable = true;
    task_unlink(s, task);
    task_wake_joiners(s, task);

    s->finished = task;
    task_switch(s, loop_next(s));
    rb_bug("a finished fiber was resumed");
}
