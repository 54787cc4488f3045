/* A task's life, from its start to its end. The states are in core.h. */

static inline void
task_advance(struct task *task, enum task_life life)
{
    VM_ASSERT(task->life < life && !task_main_p(task));
    task->life = life;
}

/* `task` must be zeroed. */
static void
task_initialize(struct task *task, struct scheduler *s, rb_execution_context_t *base)
{
    task->ec = task->base = base;
    task->scheduler = s;
    task->locals.last_status = task->value = Qnil;
    task->announced = task->early_wake = Qundef;
    ccan_list_head_init(&task->timeouts);
    MODULES_CALL(initialize_task, task);
}

/* Call it before task_new. Each new task runs at once, so a loop that starts tasks would starve
 * the older ones. The main program is exempt until its first wait, so that it can set all up. */
static inline void
task_pace(struct scheduler *s)
{
    if (s->current != s->main || s->main->has_waited) wait_checkpoint(s, ON_REQUEST);
}

/* It must be launched before anything else runs. */
static struct task *
task_new(struct scheduler *s, VALUE proc, int argc, const VALUE *argv, int kw_splat)
{
    /* As a new thread does, it starts with its creator's masks. */
    VALUE masks = vm_masks(s->thread);
    masks = RARRAY_LEN(masks) ? rb_obj_hide(rb_ary_dup(masks)) : Qfalse;

    rb_execution_context_t *ec = rb_fiber_task_new(proc, argc, argv, kw_splat, task_size);
    struct task *task = vm_task(ec);

    task_initialize(task, s, ec);
    task->locals.masks = masks;
    task->serial = ++s->task_serial;
    ccan_list_add_tail(&s->live, &task->live_node);
    s->live_count++;
    observers_tell(s, MOMENT_TASK_CREATED, task);
    return task;
}

/* Runs a new task up to its first wait, and returns its fiber. */
static inline VALUE
task_launch(struct task *task)
{
    VALUE fiber = task_fiber(task);

    wait_hand_off(task->scheduler, task);
    return fiber;
}

void
rb_builtin_scheduler_task_begin(rb_execution_context_t *ec)
{
    struct scheduler *s = vm_task(ec)->scheduler;

    VM_ASSERT(s->current == vm_task(ec));
    task_release_finished(s);
    observers_tell(s, MOMENT_RUNNING, s->current);
}

/* Returns false if it is killed or ending already. The caller's own task unwinds at once. */
static bool
task_kill(struct task *task)
{
    if (task->life != TASK_LIVE) return false;

    task_advance(task, TASK_KILLED);
    if (task_is_caller_p(task)) vm_unwind_task(GET_EC());
    task_interrupt(task, RUBY_FATAL_TASK_KILLED);
    return true;
}

/* Kills it at its next check for interrupts, even if it is in the ensure blocks of an earlier kill. */
static void
task_kill_again(struct task *task)
{
    if (task->life == TASK_LIVE) task_advance(task, TASK_KILLED);
    task_interrupt(task, RUBY_FATAL_TASK_KILLED);
}

/* Calls `function` on a task whose block has ended. There is no caller left to raise to. */
static void
task_clean_up(struct task *task, VALUE (*function)(VALUE), VALUE argument)
{
    VALUE before = vm_errinfo(task->base);
    int state;

    vm_set_errinfo(task->base, Qnil);
    rb_protect(function, argument, &state);
    if (UNLIKELY(task->life == TASK_DONE)) ruby_stop(0); /* that has forked, and this is the child */

    if (state == TAG_RAISE) task->scheduler->policy->clean_up_failed(task, vm_errinfo(task->base));
    vm_set_errinfo(task->base, before);
}

static VALUE
task_handle_error(VALUE error)
{
    const struct scheduler *s = current_scheduler();

    s->policy->task_failed(s->current, error);
    return Qnil;
}

/* Unlocking may run any scheduler's unblock hook. */
static VALUE
task_unlock(VALUE unused)
{
    rb_thread_task_release_mutexes(GET_THREAD(), task_mutexes_elsewhere);
    return Qnil;
}

static inline void
task_unlock_all(struct task *task)
{
    while (vm_holds_mutexes_p(task->scheduler->thread)) task_clean_up(task, task_unlock, Qnil);
}

static inline void
task_settle(struct task *task)
{
    task_advance(task, TASK_SETTLED);
    observers_tell(task->scheduler, MOMENT_TASK_SETTLED, task);
}

static inline void
task_retire(struct task *task)
{
    struct scheduler *s = task->scheduler;

    task_advance(task, TASK_DONE);
    ccan_list_del(&task->live_node);
    s->live_count--;
    timeouts_release(task);
    observers_tell(s, MOMENT_TASK_DONE, task);
}

/* Called as the block of a task's first fiber ends. Does not return. */
void
rb_builtin_scheduler_task_finish(rb_execution_context_t *ec, int state, VALUE value)
{
    struct task *task = vm_task(ec);
    struct scheduler *s = task->scheduler;
    rb_thread_t *th = s->thread;

    /* A fiber that forked is the child's main program. */
    if (task == s->main) ruby_stop(state);

    VALUE error = state == TAG_RAISE || state == TAG_FATAL ? vm_errinfo(ec) : state ? rb_vm_make_jump_tag_but_local_jump(state, vm_errinfo(ec)) : Qnil;

    VM_ASSERT(task == s->current && !task->wait && !vm_pinned_p(ec));
    task_advance(task, TASK_ENDING);
    timeouts_release(task);
    observers_tell(s, MOMENT_TASK_ENDING, task);
    vm_set_errinfo(ec, Qnil);
    if (RARRAY_LEN(vm_interrupts(th))) rb_ary_clear(vm_interrupts(th));

    if (NIL_P(error)) {
        task->value = value;
    }
    else if (error != RUBY_FATAL_TASK_KILLED && error != RUBY_FATAL_FIBER_KILLED) {
        task_clean_up(task, task_handle_error, error);
    }
    observers_tell(s, MOMENT_TASK_REPORTED, task);
    observers_tell(s, MOMENT_PAUSING, task);
    task_unlock_all(task);
    task_settle(task);
    task_unlock_all(task); /* an observer may have run Ruby code */

    if (RARRAY_LEN(vm_interrupts(th))) rb_ary_clear(vm_interrupts(th));
    if (RARRAY_LEN(vm_masks(th))) rb_ary_clear(vm_masks(th));
    task_retire(task);

    s->finished = task;
    task_switch(s, loop_next(s));
    rb_bug("a finished fiber was resumed");
}
