/* A task's fibers as cont.c sees them: memory and switch. That file
 * includes this one, for its private types. */

/* One allocation holds both, and they are freed together. */
struct fiber_with_task {
    rb_fiber_t fiber;
    uint64_t task[FLEX_ARY_LEN];
};

static inline rb_fiber_t *
fiber_of_context(const rb_execution_context_t *ec)
{
    return ccan_container_of(ec, rb_fiber_t, cont.saved_ec);
}

#include "scheduler/vm/stack_fork.c"
#include "scheduler/vm/stacks.c"

static void (*task_mark_callback)(const rb_execution_context_t *);

void
rb_fiber_task_initialize(void (*mark)(const rb_execution_context_t *))
{
    task_mark_callback = mark;
}

/* Like any fiber it has no write barrier, so every GC scans its stacks. Even a
 * parked one's may change: a block written in C keeps its state there, and any
 * fiber may call it. */
static void
fiber_task_mark(void *pointer)
{
    struct fiber_with_task *memory = pointer;
    const rb_execution_context_t *ec = &memory->fiber.cont.saved_ec;

    /* In a forked child, it may be an ordinary fiber or the main task's. */
    if ((const void *)ec->scheduler_task == memory->task) task_mark_callback(ec);
    fiber_mark(&memory->fiber);
}

static const rb_data_type_t fiber_task_data_type = {
    "fiber",
    {fiber_task_mark, fiber_free, fiber_memsize, fiber_compact,},
    &fiber_data_type, 0, RUBY_TYPED_FREE_IMMEDIATELY
};

/* Returns a fiber that has its stack, so that switching to it cannot fail. Its
 * scheduler_task points to `task_size` zeroed bytes, which the caller must fill
 * in before it allocates anything. */
rb_execution_context_t *
rb_fiber_task_new(VALUE proc, int argc, const VALUE *argv, int kw_splat, size_t task_size)
{
    if (!task_fiber_pool.warm) task_pool_provide(GET_VM());

    VALUE arguments = make_passing_arg(argc, argv);
    VALUE storage = inherit_fiber_storage();
    VALUE self = TypedData_Wrap_Struct(rb_cFiber, &fiber_task_data_type, 0);
    rb_fiber_t *fiber = fiber_t_alloc_sized(self, 0, sizeof(struct fiber_with_task) + task_size);
    rb_execution_context_t *ec = &fiber->cont.saved_ec;

    fiber->first_proc = proc;
    fiber->stack.pool = &task_fiber_pool;
    fiber->cont.argc = argc;
    fiber->cont.kw_splat = kw_splat;
    fiber->cont.value = arguments;
    ec->storage = storage;
    /* It is not inside the rescue clause, trap handler or trace hook that may be creating it. */
    ec->errinfo = Qnil;
    ec->interrupt_mask = 0;
    ec->trace_arg = NULL;

    fiber_prepare_stack(fiber);
    if (task_fiber_pool.warm_count < task_stacks_low_water) task_stacks_low_water = task_fiber_pool.warm_count;
    fiber_status_set(fiber, FIBER_SUSPENDED);
    ec->scheduler_task = (struct rb_scheduler_task *)((struct fiber_with_task *)fiber)->task;
    RB_GC_GUARD(self);
    return ec;
}

rb_execution_context_t *
rb_fiber_task_context(VALUE fiber)
{
    return &fiber_ptr(fiber)->cont.saved_ec;
}

rb_execution_context_t *
rb_fiber_task_resumer(const rb_execution_context_t *ec)
{
    rb_fiber_t *resumer = fiber_of_context(ec)->prev;

    return resumer ? &resumer->cont.saved_ec : NULL;
}

bool
rb_fiber_task_yielding_p(const rb_execution_context_t *ec)
{
    return fiber_of_context(ec)->yielding;
}

bool
rb_fiber_task_dead_p(const rb_execution_context_t *ec)
{
    return FIBER_TERMINATED_P(fiber_of_context(ec));
}

VALUE
rb_fiber_task_proc(const rb_execution_context_t *ec)
{
    return fiber_of_context(ec)->first_proc;
}

/* A Mutex of this suspended fiber is being released. Resuming it must raise from now on,
 * or it would go on in its critical section without the lock. */
void
rb_fiber_task_lose_locks(rb_fiber_t *fiber)
{
    if (FIBER_SUSPENDED_P(fiber)) fiber->lost_locks = 1;
}

/* Passes no value, checks no interrupt, and leaves the resume chains alone. */
void
rb_fiber_task_switch(rb_thread_t *th, rb_execution_context_t *to_ec, bool terminate)
{
    rb_fiber_t *from = fiber_of_context(th->ec), *to = fiber_of_context(to_ec);

    /* Interrupts are posted to the running fiber, but most are meant for the thread. */
    if (UNLIKELY(th->ec->interrupt_flag)) ATOMIC_OR(to_ec->interrupt_flag, ATOMIC_EXCHANGE(th->ec->interrupt_flag, 0));
    th->blocking = to->blocking;

    fiber_status_set(from, terminate ? FIBER_TERMINATED : FIBER_SUSPENDED);
    fiber_status_set(to, FIBER_RESUMED);
    fiber_setcontext(to, from);
}

struct fiber_hold {
    rb_fiber_t *fiber;
    enum vm_hold before;
    bool was_blocking;
};

static VALUE
fiber_hold_end(VALUE argument)
{
    const struct fiber_hold *hold = (struct fiber_hold *)argument;

    hold->fiber->cont.saved_ec.scheduler_hold = hold->before;
    return hold->was_blocking ? Qnil : fiber_blocking_ensure(hold->fiber->cont.self);
}

/* Calls `function` as Fiber.blocking calls its block. The hold is kept in the
 * execution context, so that a continuation restores it. */
VALUE
rb_fiber_task_hold(enum vm_hold strength, VALUE (*function)(VALUE), VALUE argument)
{
    rb_fiber_t *fiber = fiber_current();
    rb_execution_context_t *ec = &fiber->cont.saved_ec;
    struct fiber_hold hold = {fiber, ec->scheduler_hold, fiber->blocking};

    if (strength > hold.before) ec->scheduler_hold = strength;
    if (!fiber->blocking) ec->thread_ptr->blocking += 1;
    fiber->blocking = 1;
    return rb_ensure(function, argument, fiber_hold_end, (VALUE)&hold);
}

/* In a forked child: this fiber, and those that resumed it, will never run. */
void
rb_fiber_task_abandon(rb_execution_context_t *ec)
{
    for (rb_fiber_t *fiber = fiber_of_context(ec); fiber; fiber = fiber->prev) {
        fiber->status = FIBER_TERMINATED;
        fiber->cont.saved_ec.machine.stack_end = NULL;
        rb_ec_clear_vm_stack(&fiber->cont.saved_ec);
    }
}
