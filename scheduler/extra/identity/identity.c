/* Each task is a thread to the code inside it: there, Thread.current is a Thread
 * of the task's own, its *identity*. That is made when it is first asked for.
 * The real thread's object stands for the main program.
 *
 * C code gets the real thread from rb_thread_current, since profilers call that in
 * signal handlers, and match it with the thread that their hooks are given. */

#include "scheduler/extra/identity/identity_vm.h"
#include "scheduler/extra/join/join.h"

struct identity {
    rb_thread_t *thread; /* NULL until it is asked for */
};

static struct attachment identity_attachment;

static inline struct identity *
identity_of(const struct task *task)
{
    return task_state(task, &identity_attachment);
}

/* The task that `th` stands for, or NULL once that has ended. */
static struct task *
identity_task(const rb_thread_t *th)
{
    if (!RB_BUILTIN_SCHEDULER_IDENTITY_P(th)) return main_task(vm_scheduler(th));
    return vm_status(th) == THREAD_KILLED ? NULL : vm_task(vm_running(th));
}

/* Thread#status says "aborting" only once the kill has struck, which handle_interrupt may defer. */
static void
identity_refresh(const struct task *task)
{
    if (LIKELY(task_life(task) != TASK_KILLED) || !identity_of(task)->thread) return;
    if (!task_interrupt_queued_p(task, RUBY_FATAL_TASK_KILLED)) vm_mark_dying(identity_of(task)->thread);
}

static void
identity_end(struct scheduler *s, struct task *task)
{
    rb_thread_t *identity = identity_of(task)->thread;

    if (identity && vm_status(identity) != THREAD_KILLED) rb_thread_task_identity_end(identity, task_value(task), failure_error(task));
}

/* Makes it if need be. */
static rb_thread_t *
identity_get(struct task *task)
{
    struct scheduler *s = task_scheduler(task);
    struct identity *identity = identity_of(task);

    if (UNLIKELY(!identity->thread)) {
        identity->thread = rb_thread_task_identity_new(scheduler_thread(s), task_base(task));
        if (task == current_task(s)) vm_set_identity(scheduler_thread(s), identity->thread);
    }
    identity_refresh(task);
    return identity->thread;
}

/* Thread.current, while `th` runs a task. */
VALUE
rb_builtin_scheduler_identity(rb_thread_t *th)
{
    return vm_thread_object(identity_get(current_task(vm_scheduler(th))));
}

static enum rb_thread_status
identity_status(const struct task *task)
{
    const struct scheduler *s = task_scheduler(task);
    const struct task_wait *wait = task_wait(task);

    if (task == current_task(s)) return vm_status(scheduler_thread(s));
    if (!wait || wait->state != WAIT_PENDING || wait->kind == WAIT_TURN || task_queued_p(task)) return THREAD_RUNNABLE;
    return wait_unblockable_p(wait) && wait->deadline == NO_DEADLINE ? THREAD_STOPPED_FOREVER : THREAD_STOPPED;
}

/* What the fields of `th` would say if its task were a thread. */
struct rb_thread_view
rb_builtin_scheduler_view(rb_thread_t *th)
{
    const struct task *task = identity_task(th);

    if (!task) return (struct rb_thread_view){vm_running(th), Qfalse, THREAD_KILLED};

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
    else sync_wake_task(task);

    /* It may be asleep in a blocking fiber, or in a call in place. */
    if (NIL_P(error) && task == current_task(task_scheduler(task))) vm_wake(scheduler_thread(task_scheduler(task)));
}

VALUE
rb_builtin_scheduler_identity_join(rb_thread_t *th, VALUE limit)
{
    struct task *task = vm_task(vm_running(th));

    /* With no task, it is the main thread of the process that forked this one. */
    return !task || join_task(task, limit) ? vm_thread_object(th) : Qnil;
}

/* A thread gets its creator's group and priority. Unless they differ from the real thread's, no identity is needed yet. */
static void
identity_inherit(struct scheduler *s, struct task *task)
{
    const rb_thread_t *creator = vm_identity(scheduler_thread(s));

    if (UNLIKELY(creator && !vm_same_heritage_p(creator, scheduler_thread(s)))) vm_inherit(identity_get(task), creator);
}

static void
identity_switch(struct scheduler *s, struct task *to)
{
    vm_set_identity(scheduler_thread(s), identity_of(to)->thread);
}

static void
identity_installed(struct scheduler *s, struct task *main)
{
    identity_of(main)->thread = scheduler_thread(s);
}

/* The task that has forked becomes the main program, and its Thread the real one. */
static void
identity_forked(struct scheduler *s, struct task *survivor)
{
    rb_thread_t *th = scheduler_thread(s);

    vm_set_identity(th, th);
    if (!survivor || task_main_p(survivor)) return;

    rb_thread_t *identity = identity_of(survivor)->thread;

    if (identity && vm_status(identity) != THREAD_KILLED) rb_thread_task_identity_promote(identity, task_base(main_task(s)));
    else rb_thread_remove_event_hook(vm_thread_object(th), NULL); /* they were the main program's */
    identity_of(survivor)->thread = NULL;
}

static void
identity_mark(struct scheduler *s, struct task *task)
{
    if (identity_of(task)->thread) rb_gc_mark(vm_thread_object(identity_of(task)->thread));
}

static const rb_thread_t *
identity_if_any(const struct task *task)
{
    return identity_of(task)->thread;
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

    if (!task || task_main_p(task)) return vm_thread_object(vm_thread(ec));

    rb_thread_t *identity = identity_get(task);
    if (task_life(task) >= TASK_SETTLED) identity_end(task_scheduler(task), task);
    return vm_thread_object(identity);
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
scheduler_real_thread(VALUE self)
{
    const struct scheduler *s = initialized_scheduler(self);

    return scheduler_thread(s) ? vm_thread_object(scheduler_thread(s)) : Qnil;
}

static void
identity_initialize(struct scheduler *s)
{
    scheduler_observe(s, MOMENT_INSTALLED, identity_installed);
    scheduler_observe(s, MOMENT_FORKED, identity_forked);
    scheduler_observe(s, MOMENT_MARKING, identity_mark);
    scheduler_observe(s, MOMENT_TASK_CREATED, identity_inherit);
    scheduler_observe(s, MOMENT_TASK_SETTLED, identity_end);
    scheduler_observe(s, MOMENT_TASK_DONE, identity_end); /* it may have been made since */
    scheduler_observe(s, MOMENT_SWITCHING, identity_switch);
}

static void
Init_scheduler_identity(void)
{
    static const struct module module = {.task_size = sizeof(struct identity), .initialize = identity_initialize};

    identity_attachment = module_attach(&module);
    api_points()->thread_of = identity_if_any;
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
    cScheduler = rb_define_class_under(cFiber, "BuiltinScheduler", rb_cObject);
#endif
    rb_define_method(cFiber, "thread", fiber_thread, 0);
    rb_define_method(cScheduler, "thread", scheduler_real_thread, 0);
}
