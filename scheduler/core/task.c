/* Tasks: what they are doing, the ready queue, and switching from one to another. */

static inline struct task *
current_task(const struct scheduler *s)
{
    return s->current;
}

static inline struct task *
main_task(const struct scheduler *s)
{
    return s->main;
}

/* Walks the live list, oldest first: all tasks that are not DONE, without the main one. Start with NULL. */
static inline struct task *
next_task(const struct scheduler *s, const struct task *task)
{
    return task ? ccan_list_next(&s->live, (struct task *)task, live_node) : ccan_list_top(&s->live, struct task, live_node);
}

/* Walks the ready queue in the same way. */
static inline struct task *
next_ready_task(const struct scheduler *s, const struct task *task)
{
    return task ? ccan_list_next(&s->ready, (struct task *)task, ready_node) : ccan_list_top(&s->ready, struct task, ready_node);
}

static inline size_t
live_task_count(const struct scheduler *s)
{
    return s->live_count;
}

static inline size_t
last_task_serial(const struct scheduler *s)
{
    return s->task_serial;
}

/* NULL unless it is a task's first fiber, or is parked. */
static inline struct task *
task_of_fiber(VALUE fiber)
{
    return vm_task(rb_fiber_task_context(fiber));
}

static inline struct scheduler *
task_scheduler(const struct task *task)
{
    return task->scheduler;
}

static inline rb_execution_context_t *
task_base(const struct task *task)
{
    return task->base;
}

static inline enum task_life
task_life(const struct task *task)
{
    return task->life;
}

static inline size_t
task_serial(const struct task *task)
{
    return task->serial;
}

static inline VALUE
task_value(const struct task *task)
{
    return task->value;
}

static inline const struct task_wait *
task_wait(const struct task *task)
{
    return task->wait;
}

static inline bool
task_queued_p(const struct task *task)
{
    return task->queued;
}

static inline bool
task_shielded_p(const struct task *task)
{
    return task->shields;
}

/* How many of a task's first bytes are used at each wait. */
static inline size_t
task_busy_size(void)
{
    return offsetof(struct task, live_node);
}

static inline VALUE
task_fiber(const struct task *task)
{
    return vm_fiber_object(task->base);
}

static inline bool
task_main_p(const struct task *task)
{
    return task == task->scheduler->main;
}

static inline bool
task_is_caller_p(const struct task *task)
{
    return task == task->scheduler->current && task->scheduler == current_scheduler();
}

/* The fiber of `task` that is running, or that will be switched to. */
static inline rb_execution_context_t *
task_running_fiber(const struct task *task)
{
    return task == task->scheduler->current && task->scheduler->installed ? vm_running(task->scheduler->thread) : task->ec;
}

/* The task that is running `ec` or has it in a chain of resumes, if any. */
static struct task *
task_containing(const rb_execution_context_t *ec)
{
    while (ec && !vm_task(ec)) ec = rb_fiber_task_resumer(ec);
    return ec ? vm_task(ec) : NULL;
}

/* If a task other than the current one is running `ec`, its list of held mutexes. */
static struct rb_mutex_struct **
task_mutexes_elsewhere(const rb_execution_context_t *ec)
{
    struct task *task = task_containing(ec);

    return task && task != task->scheduler->current && task->life != TASK_DONE ? &task->locals.mutexes : NULL;
}

rb_execution_context_t *
rb_builtin_scheduler_task_base(rb_thread_t *th)
{
    return vm_scheduler(th)->current->base;
}

static inline void
task_dequeue(struct scheduler *s, struct task *task)
{
    if (!task->queued) return;

    VM_ASSERT(s->ready_count > 0);
    ccan_list_del(&task->ready_node);
    task->queued = false;
    s->ready_count--;
}

static void
scheduler_rouse(struct scheduler *s)
{
    s->sleeping = false;
    observers_tell(s, MOMENT_AWAKE, NULL);
    rb_threadptr_interrupt(s->thread);
}

/* Another thread may call this too. It has the GVL, so ours is not running. */
static inline void
task_enqueue(struct scheduler *s, struct task *task)
{
    VM_ASSERT(task->life != TASK_DONE);
    if (task->queued) return;

    ccan_list_add_tail(&s->ready, &task->ready_node);
    task->queued = true;
    s->ready_count++;
    if (UNLIKELY(s->sleeping)) scheduler_rouse(s);
}

static void
task_enqueue_first(struct scheduler *s, struct task *task)
{
    VM_ASSERT(task->life != TASK_DONE && !s->sleeping);
    task_dequeue(s, task);
    ccan_list_add(&s->ready, &task->ready_node);
    task->queued = true;
    s->ready_count++;
}

/* Has `error` raised in `task` as Thread#raise would. Each task has its own queue
 * of interrupts and its own masks, so the VM gives handle_interrupt its meaning. */
static void
task_interrupt(struct task *task, VALUE error)
{
    struct scheduler *s = task->scheduler;
    rb_thread_t *th = s->thread;

    VM_ASSERT(task->life != TASK_DONE);
    if (task == s->current) {
        rb_ary_push(vm_interrupts(th), error);
        vm_recheck_interrupts(th, vm_running(th));
        rb_threadptr_interrupt(th);
        return;
    }

    if (!task->locals.interrupts) task->locals.interrupts = rb_ary_hidden_new(1);
    rb_ary_push(task->locals.interrupts, error);

    if (task_main_p(task)) {
        s->main_interrupted = true;
        rb_threadptr_interrupt(th);
    }
    else {
        task_enqueue(s, task);
    }
}

/* An Array, or false if there are none. */
static inline VALUE
task_pending_interrupts(const struct task *task)
{
    return task == task->scheduler->current ? vm_interrupts(task->scheduler->thread) : task->locals.interrupts;
}

static inline bool
task_interrupt_queued_p(const struct task *task, VALUE interrupt)
{
    VALUE interrupts = task_pending_interrupts(task);

    for (long i = 0; interrupts && i < RARRAY_LEN(interrupts); i++) {
        if (RARRAY_AREF(interrupts, i) == interrupt) return true;
    }
    return false;
}

/* The first thing that a task does when it is switched to. */
static inline void
task_release_finished(struct scheduler *s)
{
    if (!s->finished) return;

    rb_fiber_task_release_stack(s->finished->base);
    s->finished = NULL;
    if (s->next_trim == NO_DEADLINE && rb_fiber_task_spare_stacks(false)) s->next_trim = 0;
}

static inline void
task_switch(struct scheduler *s, struct task *to)
{
    rb_thread_t *th = s->thread;
    struct task *from = s->current;
    rb_execution_context_t *ec = vm_running(th);

    VM_ASSERT(th == GET_THREAD() && to != from && to->life != TASK_DONE);
    vm_locals_exchange(th, &from->locals, &to->locals, to->ec);
    observers_tell(s, MOMENT_SWITCHING, to);
    s->current = to;
    s->switch_count++;
    if (to == s->main) s->main_interrupted = false;

    rb_fiber_task_switch(th, to->ec, from->life == TASK_DONE);

    VM_ASSERT(s->current == from);
    task_release_finished(s);
    vm_note_switch(ec);
}
