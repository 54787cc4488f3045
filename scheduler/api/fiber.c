/* The start and the end of a scheduled fiber. Its states are in core.h. */

/* Each new fiber has a turn of its own, so a stream of them must pause too.
 * The main program may first set up all its fibers in peace. */
static inline void
task_pace(struct scheduler *s)
{
    if ((s->current != &s->main || s->main.has_waited) && rb_builtin_scheduler_current_p() && wait_turn_over_p(s)) wait_end_turn(s);
}

/* For the caller's block. It must be launched before anything else runs. */
static struct task *
task_new(struct scheduler *s, int argc, const VALUE *argv, int kw_splat)
{
    if (!phase_admits_tasks_p(s)) rb_raise(eFiberError, "scheduler is closing");

    /* As a new thread does, it starts with its creator's masks. */
    VALUE masks = VM_MASKS(s->thread);
    masks = RARRAY_LEN(masks) ? rb_obj_hide(rb_ary_dup(masks)) : Qfalse;

    rb_execution_context_t *ec = rb_fiber_task_new(rb_block_proc(), argc, argv, kw_splat, sizeof(struct scheduled_task));
    struct task *task = vm_task(ec);

    task_initialize(task, s, ec);
    task->locals.masks = masks;
    task->serial = ++s->stats.started;
    ccan_list_add_tail(&s->live, &task->live_node);
    s->live_count++;
    ccan_list_head_init(&scheduled_of(task)->joiners); /* api/join.c */
    group_initialize_task(task); /* api/group.c */
    identity_inherit(task); /* api/identity.c */
    return task;
}

static inline VALUE
task_launch(struct task *task)
{
    VALUE fiber = task_fiber(task);

    wait_hand_off(task->scheduler, task);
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
    struct scheduler *s = own_scheduler(self);

    task_pace(s);
    return task_launch(task_new(s, argc, argv, rb_keyword_given_p()));
}

void
rb_builtin_scheduler_task_begin(rb_execution_context_t *ec)
{
    struct scheduler *s = vm_task(ec)->scheduler;

    VM_ASSERT(s->current == vm_task(ec));
    task_release_finished(s);
    observe(s, OBSERVE_RUNNING); /* core/ticker.c */
}

static void
task_mark_scheduled(const struct task *task)
{
    rb_gc_mark(scheduled_of(task)->foreign_joiners); /* api/join.c */
    group_mark_task(task); /* api/group.c */
}

static VALUE
task_handle_error(VALUE error)
{
    struct task *task = current_scheduler()->current;

    if (failure_concerns_main_p(error)) {
        failure_forward(task->scheduler, error);
        return Qnil;
    }

    if (cancel_requested_p(task) && cancel_error_p(error)) return Qnil; /* api/cancel.c */
    failure_record(task, error);
    if (group_take_failure(task)) return Qnil; /* api/group.c */
    failure_report(task);
    return Qnil;
}

/* Unlocking may run any scheduler's unblock hook. */
static VALUE
task_unlock(VALUE argument)
{
    struct scheduler *s = (struct scheduler *)argument;

    rb_thread_task_release_mutexes(s->thread, &s->suspended_mutexes);
    return Qnil;
}

/* There is no caller left to raise to, but an exit must not get lost. */
static void
task_clean_up(struct task *task, VALUE (*function)(VALUE), VALUE argument)
{
    VALUE before = VM_ERRINFO(task->base);
    int state;

    VM_ERRINFO(task->base) = Qnil;
    rb_protect(function, argument, &state);
    if (UNLIKELY(task->life == TASK_DONE)) ruby_stop(0); /* that has forked, and this is the child */

    VALUE error = VM_ERRINFO(task->base);
    if (state == TAG_RAISE && failure_concerns_main_p(error)) failure_forward(task->scheduler, error);
    VM_ERRINFO(task->base) = before;
}

static inline void
task_unlock_all(struct task *task)
{
    while (*vm_mutexes(task->scheduler->thread)) task_clean_up(task, task_unlock, (VALUE)task->scheduler);
}

static inline void
task_settle(struct task *task, bool forked)
{
    task_advance(task, TASK_SETTLED);
    identity_end(task); /* api/identity.c */
    join_settle(task, forked); /* api/join.c */
}

static inline void
task_retire(struct task *task)
{
    struct scheduler *s = task->scheduler;

    task_advance(task, TASK_DONE);
    ccan_list_del(&task->live_node);
    s->live_count--;
    timeouts_release(task); /* core/timeout.c */
    identity_end(task); /* api/identity.c */
    group_retire(task); /* api/group.c */
    background_retire(task); /* api/background.c */
    if (scheduler_drained_p(s)) line_wake_all(&api_of(s)->draining);
}

/* Called as the block of a task's first fiber ends. Does not return. */
void
rb_builtin_scheduler_task_finish(rb_execution_context_t *ec, int state, VALUE value)
{
    struct task *task = vm_task(ec);
    struct scheduler *s = task->scheduler;
    rb_thread_t *th = s->thread;

    /* A fiber that forked is the child's main program. */
    if (task == &s->main) ruby_stop(state);

    VALUE error = state == TAG_RAISE || state == TAG_FATAL ? VM_ERRINFO(ec) : state ? rb_vm_make_jump_tag_but_local_jump(state, VM_ERRINFO(ec)) : Qnil;

    VM_ASSERT(task == s->current && !task->wait && !VM_PINS(ec));
    task_advance(task, TASK_ENDING);
    timeouts_release(task); /* core/timeout.c */
    cancel_close(s, &scheduled_of(task)->member.scope); /* api/cancel.c */
    VM_ERRINFO(ec) = Qnil;
    if (RARRAY_LEN(VM_INTERRUPTS(th))) rb_ary_clear(VM_INTERRUPTS(th));

    if (NIL_P(error)) {
        task->result = value;
    }
    else if (error != RUBY_FATAL_TASK_KILLED && error != RUBY_FATAL_FIBER_KILLED) {
        task_clean_up(task, task_handle_error, error);
    }
    for (struct group *group; (group = group_left_behind(task)) != NULL;) task_clean_up(task, group_give_up, (VALUE)group); /* api/group.c */
    observe(s, OBSERVE_PAUSING); /* core/ticker.c */
    task_unlock_all(task);
    task_settle(task, false);

    /* api/join.c */
    while (join_others_waiting_p(task)) {
        task_clean_up(task, join_wake_other, (VALUE)task);
        task_unlock_all(task);
    }

    if (RARRAY_LEN(VM_INTERRUPTS(th))) rb_ary_clear(VM_INTERRUPTS(th));
    if (RARRAY_LEN(VM_MASKS(th))) rb_ary_clear(VM_MASKS(th));
    task_retire(task);

    s->finished = task;
    task_switch(s, loop_next(s));
    rb_bug("a finished fiber was resumed");
}
