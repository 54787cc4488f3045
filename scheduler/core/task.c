/* Tasks: the ready queue, switching from one to another, and ending a wait. */

size_t ruby_builtin_scheduler_count;

static VALUE eFiberError;

static inline struct scheduler *
current_scheduler(void)
{
    return vm_scheduler(GET_THREAD());
}

bool
rb_builtin_scheduler_current_p(void)
{
    const rb_thread_t *th = GET_THREAD();

    if (!vm_scheduler(th)) return false;
    if (vm_thread_blocking_p(th) && main_waits_p(vm_scheduler(th))) return true; /* core/main.c */
    return !vm_thread_blocking_p(th);
}

/* A blocking fiber switches only when it really has to wait, and sees no overridden hook. */
static inline bool
scheduler_blocking_p(const struct scheduler *s)
{
    return vm_thread_blocking_p(s->thread);
}

/* core/ticker.c */
static inline void
observe(struct scheduler *s, enum observation observation)
{
    if (UNLIKELY(s->observer)) s->observer(s, observation);
}

static inline VALUE
task_fiber(const struct task *task)
{
    return vm_fiber_object(task->base);
}

static inline bool
task_main_p(const struct task *task)
{
    return task == &task->scheduler->main;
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
    return task == task->scheduler->current && task->scheduler->backend ? VM_RUNNING(task->scheduler->thread) : task->ec;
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

/* `task` must be zeroed. */
static void
task_initialize(struct task *task, struct scheduler *s, rb_execution_context_t *base)
{
    task->ec = task->base = base;
    task->scheduler = s;
    task->locals.last_status = task->result = Qnil;
    task->announced = task->early_wake = Qundef; /* core/sync.c */
    ccan_list_head_init(&task->timeouts); /* core/timeout.c */
}

static inline void
task_advance(struct task *task, enum task_life life)
{
    VM_ASSERT(task->life < life && !task_main_p(task));
    task->life = life;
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
    observe(s, OBSERVE_AWAKE); /* core/ticker.c */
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
        rb_ary_push(VM_INTERRUPTS(th), error);
        vm_recheck_interrupts(th, VM_RUNNING(th));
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
    return task == task->scheduler->current ? VM_INTERRUPTS(task->scheduler->thread) : task->locals.interrupts;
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
    rb_execution_context_t *ec = VM_RUNNING(th);

    VM_ASSERT(th == GET_THREAD() && to != from && to->life != TASK_DONE);
    cpu_clock_switch(s); /* core/cpu_clock.c */
    library_state_switch(from, to); /* core/library_state.c */
    vm_locals_exchange(th, &from->locals, &to->locals, to->ec);
    s->current = to;
    s->stats.switches++;
    if (to == &s->main) s->main_interrupted = false;

    rb_fiber_task_switch(th, to->ec, from->life == TASK_DONE);

    VM_ASSERT(s->current == from);
    task_release_finished(s);
    vm_note_switch(ec);
}

static inline void
wait_unregister(struct scheduler *s, struct task_wait *wait)
{
    if (wait->timer != NO_TIMER) timer_remove(s, wait);

    for (int i = 0; i < wait->watch_count; i++) {
        struct watch *watch = &wait->watches[i];

        if (!watch->linked) continue;
        VM_ASSERT(s->watch_count > 0);
        ccan_list_del(&watch->node);
        watch->linked = false;
        s->watch_count--;
    }
}

static inline void
wait_wake(struct scheduler *s, struct task_wait *wait, enum wait_state state)
{
    VM_ASSERT(state != WAIT_PENDING && wait->task->scheduler == s);
    if (wait->state != WAIT_PENDING) return;

    wait->state = state;
    wait_unregister(s, wait);
    if (wait->task->wait == wait) task_enqueue(s, wait->task);
}

static inline void
waiter_wake(const struct waiter *waiter)
{
    if (waiter && waiter->wait) wait_wake(waiter->task->scheduler, waiter->wait, WAIT_WOKEN);
}

static inline struct waiter *
line_first(const struct ccan_list_head *line)
{
    return ccan_list_top(line, struct waiter, node);
}

static inline void
line_join(struct ccan_list_head *line, struct waiter *waiter, struct task *task)
{
    waiter->task = task;
    waiter->wait = NULL;
    ccan_list_add_tail(line, &waiter->node);
}

/* If it was the first, it is the next one's turn. */
static inline void
line_leave(struct ccan_list_head *line, struct waiter *waiter)
{
    bool was_first = line_first(line) == waiter;

    ccan_list_del(&waiter->node);
    if (was_first) waiter_wake(line_first(line));
}

static inline void
line_wake_all(const struct ccan_list_head *line)
{
    const struct waiter *waiter;

    ccan_list_for_each(line, waiter, node) waiter_wake(waiter);
}

/* Empties it. Its waiters may still leave it, to no effect. */
static inline void
line_disband(struct ccan_list_head *line, bool wake)
{
    for (struct waiter *waiter; (waiter = line_first(line)) != NULL;) {
        ccan_list_del_init(&waiter->node);
        if (wake) waiter_wake(waiter);
    }
}

static void timeouts_mark(const struct task *task); /* core/timeout.c */

static void
task_mark(const struct task *task)
{
    vm_locals_mark(&task->locals);
    rb_gc_mark(task->result);
    rb_gc_mark(task->announced); /* core/sync.c */
    rb_gc_mark(task->early_wake); /* core/sync.c */
    timeouts_mark(task); /* core/timeout.c */
    for (const struct task_wait *wait = task->wait; wait; wait = wait->outer) {
        if (wait->ec != task->base) rb_gc_mark_movable(vm_fiber_object(wait->ec));
    }
}

static void
task_mark_from_fiber(const rb_execution_context_t *ec)
{
    const struct task *task = vm_task(ec);

    rb_gc_mark(task->scheduler->self);
    task_mark(task);
    if (task->scheduler->callbacks.mark_task) task->scheduler->callbacks.mark_task(task);
}

/* The VM's wait queues point into parked stacks without marking them. */
static void
tasks_mark(const struct scheduler *s)
{
    const struct task *task;

    rb_gc_mark(vm_thread_object(s->thread));
    rb_gc_mark_movable(task_fiber(&s->main));
    task_mark(&s->main);
    if (s->finished) rb_gc_mark_movable(task_fiber(s->finished));
    ccan_list_for_each(&s->live, task, live_node) rb_gc_mark_movable(task_fiber(task));
}
