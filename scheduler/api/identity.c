/* Each task is a thread to the code inside it: there, Thread.current is a Thread
 * of the task's own, its *identity*. That is made when it is first asked for.
 * The real thread's object stands for the main program. */

/* NULL once it has ended. */
static struct task *
identity_task(const rb_thread_t *th)
{
    if (!RB_BUILTIN_SCHEDULER_IDENTITY_P(th)) return &vm_scheduler(th)->main;
    return VM_STATUS(th) == THREAD_KILLED ? NULL : vm_task(VM_RUNNING(th));
}

/* It is "aborting" from when the kill strikes, which handle_interrupt may defer. */
static void
identity_refresh(const struct task *task)
{
    if (LIKELY(task->life != TASK_KILLED) || !task->locals.identity) return;

    VALUE interrupts = task_pending_interrupts(task);
    for (long i = 0; interrupts && i < RARRAY_LEN(interrupts); i++) {
        if (RARRAY_AREF(interrupts, i) == RUBY_FATAL_TASK_KILLED) return;
    }
    VM_DYING(task->locals.identity) = true;
}

/* Thread.current, while `th` runs a task. */
VALUE
rb_builtin_scheduler_identity(rb_thread_t *th)
{
    struct task *task = vm_scheduler(th)->current;

    if (UNLIKELY(!task->locals.identity)) {
        if (!vm_may_allocate_p(th)) return vm_thread_object(th);
        VM_IDENTITY(th) = task->locals.identity = rb_thread_task_identity_new(th, task->base);
    }
    identity_refresh(task);
    return vm_thread_object(task->locals.identity);
}

static enum rb_thread_status
identity_status(const struct task *task)
{
    const struct scheduler *s = task->scheduler;
    const struct task_wait *wait = task->wait;

    if (task == s->current) return VM_STATUS(s->thread);
    if (!wait || wait->state != WAIT_PENDING || wait->kind == WAIT_TURN || task->queued) return THREAD_RUNNABLE;
    return wait->kind <= WAIT_UNBLOCK && wait->deadline == NO_DEADLINE ? THREAD_STOPPED_FOREVER : THREAD_STOPPED;
}

/* What the fields of `th` would say if its task were a thread. */
struct rb_thread_view
rb_builtin_scheduler_view(rb_thread_t *th)
{
    const struct task *task = identity_task(th);

    if (!task) return (struct rb_thread_view){VM_RUNNING(th), Qfalse, THREAD_KILLED};

    identity_refresh(task);
    return (struct rb_thread_view){task_running_fiber(task), task_pending_interrupts(task), (int)identity_status(task)};
}

/* Thread#raise and #kill, or with nil Thread#wakeup. */
void
rb_builtin_scheduler_identity_interrupt(rb_thread_t *th, VALUE error)
{
    struct task *task = identity_task(th);

    if (!task) return;

    if (error == RUBY_FATAL_THREAD_KILLED) task_kill(task);
    else if (!NIL_P(error)) task_interrupt(task, error);
    else if (task != task->scheduler->current) sync_wake_task(task);
    else vm_wake(task->scheduler->thread); /* it may be asleep in a blocking fiber */
}

VALUE
rb_builtin_scheduler_identity_join(rb_thread_t *th, VALUE limit)
{
    struct task *task = vm_task(VM_RUNNING(th));

    /* With no task, it is the main thread of the process that forked this one. */
    return !task || join_task(task, limit) ? vm_thread_object(th) : Qnil;
}

/* A thread gets its creator's group and priority. Mostly those are the real thread's anyway. */
static inline void
identity_inherit(struct task *task)
{
    rb_thread_t *th = task->scheduler->thread, *creator = VM_IDENTITY(th);

    if (LIKELY(!creator || vm_same_heritage_p(creator, th))) return;

    task->locals.identity = rb_thread_task_identity_new(th, task->base);
    vm_inherit(task->locals.identity, creator);
}

static inline void
identity_end(const struct task *task)
{
    rb_thread_t *identity = task->locals.identity;
    bool failed = task->outcome != OUTCOME_VALUE;

    if (identity && VM_STATUS(identity) != THREAD_KILLED) rb_thread_task_identity_end(identity, failed ? Qnil : task->result, failed ? task->result : Qnil);
}

/* `task` has forked, and this is the child. */
static void
identity_promote(struct task *task)
{
    rb_thread_t *identity = task->locals.identity;

    if (identity && VM_STATUS(identity) != THREAD_KILLED) rb_thread_task_identity_promote(identity, task->scheduler->main.base);
    else rb_thread_remove_event_hook(vm_thread_object(task->scheduler->thread), NULL); /* they were the main program's */
    task->locals.identity = NULL;
}

/*
 *  call-seq:
 *    thread -> thread or nil
 *
 *  Returns the thread that the scheduler is installed on. In a scheduled fiber,
 *  Thread.current is a Thread of that fiber's own, so keep what all of them share
 *  in this one.
 */
static VALUE
scheduler_thread(VALUE self)
{
    const struct scheduler *s = initialized_scheduler(self);

    return s->thread ? vm_thread_object(s->thread) : Qnil;
}

/*
 *  call-seq:
 *    thread -> thread
 *
 *  Returns what Thread.current is inside the fiber. For one that the built-in
 *  scheduler runs, that is a Thread of its own, also after it has ended.
 *
 *    Fiber.schedule { work }.thread.name = "worker"
 */
static VALUE
fiber_thread(VALUE fiber)
{
    const rb_execution_context_t *ec = rb_fiber_task_context(fiber);
    struct task *task = task_containing(ec);

    if (!task || task_main_p(task)) return vm_thread_object(VM_THREAD(ec));

    struct scheduler *s = task->scheduler;
    if (!task->locals.identity) {
        task->locals.identity = rb_thread_task_identity_new(s->thread, task->base);
        if (task == s->current) VM_IDENTITY(s->thread) = task->locals.identity;
        if (task->life >= TASK_SETTLED) identity_end(task);
    }
    identity_refresh(task);
    return vm_thread_object(task->locals.identity);
}

static void
Init_scheduler_identity(VALUE cFiber, VALUE cScheduler)
{
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
    cScheduler = rb_define_class_under(cFiber, "BuiltinScheduler", rb_cObject);
#endif
    rb_define_method(cFiber, "thread", fiber_thread, 0);
    rb_define_method(cScheduler, "thread", scheduler_thread, 0);
}
