/* A task's fibers as cont.c sees them: memory, stack and switch. That file
 * includes this one, for its private types. */

/* The scheduler trims spare stacks as time passes, so the pool may keep many. */
#define TASK_WARM_STACKS 16384

/* After MADV_FREE, a burst's stacks would still count as resident (madvise(2)). */
#ifdef __linux__
# define TASK_STACK_ADVICE MADV_DONTNEED
#else
# define TASK_STACK_ADVICE 0
#endif

/* The fewest spare stacks that there have been since the scheduler last asked. */
static size_t task_stacks_low_water;
static bool task_stacks_trimmed; /* vm/stack_size.c */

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

#include "scheduler/vm/stack_size.c"
#include "scheduler/vm/stack_fork.c"

static void
task_pool_initialize(const rb_vm_t *vm)
{
    size_t vm_stack = vm->default_params.fiber_vm_stack_size, machine_stack = vm->default_params.fiber_machine_stack_size;

    task_stack_sizes(vm, &vm_stack, &machine_stack); /* vm/stack_size.c */
    fiber_pool_initialize(&task_fiber_pool, vm_stack + machine_stack, FIBER_POOL_INITIAL_SIZE, vm_stack);
    task_fiber_pool.free_stacks = shared_fiber_pool.free_stacks;
    task_fork_initialize(); /* vm/stack_fork.c */
}

static void
task_pool_provide(const rb_vm_t *vm)
{
    RB_VM_LOCK_ENTER();
    if (!task_fiber_pool.count) task_pool_initialize(vm);
    if (!task_fiber_pool.warm && !task_fiber_pool.vacancies) task_pool_expand(); /* vm/stack_size.c */
    RB_VM_LOCK_LEAVE();
}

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
rb_fiber_task_yielding_p(const rb_fiber_t *fiber)
{
    return fiber->yielding;
}

/* It would go on in a critical section that is no longer its own, so it may never be resumed. */
void
rb_fiber_task_lose_locks(rb_fiber_t *fiber)
{
    if (FIBER_SUSPENDED_P(fiber)) fiber->lost_locks = 1;
}

/* api/identity.c */
VALUE
rb_fiber_task_proc(const rb_execution_context_t *ec)
{
    return fiber_of_context(ec)->first_proc;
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

/* Comes before a yield, a transfer to `target`, and making or calling a continuation. */
void
rb_builtin_scheduler_check_jump(rb_fiber_t *target)
{
    rb_thread_t *th = GET_THREAD();

    if (th->ec->scheduler_pins) rb_raise(rb_eFiberError, "can't leave a fiber in the middle of a wait in the scheduler");

    /* Another task is as much out of reach as another thread. */
    if (target) th = target->cont.saved_ec.thread_ptr;
    for (; target && th->builtin_scheduler && !FIBER_TERMINATED_P(target); target = target->prev) {
        const struct rb_scheduler_task *task = target->cont.saved_ec.scheduler_task;

        if (task && task != rb_builtin_scheduler_task_base(th)->scheduler_task) {
            rb_raise(rb_eFiberError, "attempt to transfer to a fiber that waits in the scheduler");
        }
    }
}

/* api/stall.c */
/* Calls `function` as Fiber.blocking calls its block. */
VALUE
rb_fiber_task_blocking(VALUE (*function)(VALUE), VALUE argument)
{
    rb_fiber_t *fiber = fiber_current();

    if (fiber->blocking) return function(argument);

    fiber->blocking = 1;
    GET_THREAD()->blocking += 1;
    return rb_ensure(function, argument, fiber_blocking_ensure, fiber->cont.self);
}

void
rb_fiber_task_release_stack(rb_execution_context_t *ec)
{
#ifndef COROUTINE_PTHREAD_CONTEXT
    fiber_stack_release_with(fiber_of_context(ec), TASK_WARM_STACKS, TASK_STACK_ADVICE);
#endif
}

/* How many stacks could be trimmed: all that are spare, or only those that no
 * fiber has needed since this was last asked. */
size_t
rb_fiber_task_spare_stacks(bool unused_lately)
{
    size_t count = task_fiber_pool.warm_count;

    if (unused_lately) {
        if (task_stacks_low_water < count) count = task_stacks_low_water;
        task_stacks_low_water = task_fiber_pool.warm_count;
    }
    return count > FIBER_POOL_INITIAL_SIZE ? count - FIBER_POOL_INITIAL_SIZE : 0;
}

/* Gives the memory of up to `count` spare stacks back. */
void
rb_fiber_task_trim_stacks(size_t count)
{
    RB_VM_LOCK_ENTER();
    while (count-- && task_fiber_pool.warm_count > FIBER_POOL_INITIAL_SIZE) {
        fiber_pool_stack_release(fiber_pool_warm_pop(&task_fiber_pool), 0, TASK_STACK_ADVICE);
        task_stacks_trimmed = true; /* vm/stack_size.c */
    }
    RB_VM_LOCK_LEAVE();
}

/* core/ticker.c */
static rb_atomic_t task_peek_count;

/* core/ticker.c */
/* Lets a thread without the GVL touch another's running fiber: none is freed during
 * the call. The GC waits for it, so `function` must not wait for anything. */
void
rb_fiber_task_peek(void (*function)(void *), void *argument)
{
    RUBY_ATOMIC_INC(task_peek_count);
    function(argument);
    RUBY_ATOMIC_DEC(task_peek_count);
}

/* core/ticker.c */
/* Comes before a fiber is freed. Later peeks cannot find it, since it is not running. */
void
rb_builtin_scheduler_await_peeks(void)
{
    while (RUBY_ATOMIC_FETCH_ADD(task_peek_count, 0)) sched_yield();
}

/* core/ticker.c */
/* In a forked child. */
void
rb_fiber_task_forget_peeks(void)
{
    task_peek_count = 0;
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

#include "scheduler/vm/prefetch.c"
