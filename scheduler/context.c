/* A task's first fiber, as cont.c sees it: its memory, stack and switch.
 *
 * This part needs that file's private types, so cont.c includes it, and not
 * scheduler_builtin.c. internal/cont.h declares what it offers.
 */

#include "scheduler/prefetch.h"

/* The scheduler calls rb_fiber_pool_trim when things are quiet, so it may keep many. */
#define FIBER_TASK_WARM_STACKS 16384

/* Stacks that a burst of fibers left should not count as resident any longer. */
#ifdef __linux__
# define FIBER_TASK_ADVICE MADV_DONTNEED
#else
# define FIBER_TASK_ADVICE 0
#endif

/* How much of its machine stack a fiber uses between two waits. */
#define FIBER_TASK_HOT_STACK 1280

/* And how much, with how many control frames, on the way to its first. */
#define FIBER_TASK_FIRST_STACK 4096
#define FIBER_TASK_FIRST_FRAMES 12

/* One allocation holds both, and they are freed together. */
struct fiber_with_task {
    rb_fiber_t fiber;
    uint64_t task[FLEX_ARY_LEN];
};

/* Not so in a forked child, where it may even be the main task's first fiber. */
static inline bool
fiber_has_own_task_p(const rb_fiber_t *fiber)
{
    return (const void *)fiber->cont.saved_ec.scheduler_task == ((const struct fiber_with_task *)fiber)->task;
}

void
rb_fiber_task_mark_running(rb_fiber_t *fiber)
{
    if (fiber_has_own_task_p(fiber)) rb_builtin_scheduler_task_mark(&fiber->cont.saved_ec);
    fiber_mark(fiber);
}

/* See collector.c for why this can be WB-protected. */
static void
fiber_task_mark(void *pointer)
{
    rb_fiber_t *fiber = pointer;
    rb_execution_context_t *ec = &fiber->cont.saved_ec;
    VALUE *stack_end = ec->machine.stack_end;

    if (fiber_has_own_task_p(fiber) && !rb_builtin_scheduler_task_begin_scan(ec)) return;

    /* A stale word on the machine stack may look like a young object, which
     * GC.verify_internal_consistency would take for a missed write barrier. */
    if (!rb_during_gc()) ec->machine.stack_end = NULL;
    rb_fiber_task_mark_running(fiber);
    ec->machine.stack_end = stack_end;
}

static const rb_data_type_t fiber_task_data_type = {
    "fiber",
    {fiber_task_mark, fiber_free, fiber_memsize, fiber_compact,},
    &fiber_data_type, 0, RUBY_TYPED_FREE_IMMEDIATELY | RUBY_TYPED_WB_PROTECTED
};

bool
rb_fiber_task_p(VALUE object)
{
    return rb_typeddata_is_instance_of(object, &fiber_task_data_type);
}

/* Returns a fiber that has its stack, so that switching to it cannot fail. Its
 * scheduler_task points to `task_size` bytes, which the caller must fill in
 * before it allocates anything. */
rb_execution_context_t *
rb_fiber_task_new(VALUE proc, int argc, const VALUE *argv, int kw_splat, size_t task_size)
{
    VALUE arguments = make_passing_arg(argc, argv);
    VALUE storage = inherit_fiber_storage();
    VALUE self = TypedData_Wrap_Struct(rb_cFiber, &fiber_task_data_type, 0);
    struct fiber_with_task *memory = ruby_xmalloc(sizeof(*memory) + task_size);
    rb_fiber_t *fiber = &memory->fiber;
    rb_execution_context_t *ec = &fiber->cont.saved_ec;

    MEMZERO(fiber, rb_fiber_t, 1);
    fiber_t_init(fiber, self, GET_THREAD(), 0);
    fiber->first_proc = proc;
    fiber->stack.pool = &shared_fiber_pool;
    fiber->cont.argc = argc;
    fiber->cont.kw_splat = kw_splat;
    fiber->cont.value = arguments;
    ec->storage = storage;
    /* It is not inside the trap handler or trace hook that may be creating it. */
    ec->interrupt_mask = 0;
    ec->trace_arg = NULL;
    if (RB_OBJ_PROMOTED(self)) rb_fiber_task_remember(fiber);

    fiber_prepare_stack(fiber);
    fiber_status_set(fiber, FIBER_SUSPENDED);
    ec->scheduler_task = (struct rb_scheduler_task *)memory->task;
    RB_GC_GUARD(self);
    return ec;
}

/* Passes no value, checks no interrupt, and leaves the resume chains alone. */
void
rb_fiber_task_switch(rb_thread_t *th, rb_execution_context_t *to_ec, bool terminate)
{
    rb_fiber_t *from = ccan_container_of(th->ec, rb_fiber_t, cont.saved_ec);
    rb_fiber_t *to = ccan_container_of(to_ec, rb_fiber_t, cont.saved_ec);

    /* Interrupts are posted to the running fiber, but most are meant for the thread. */
    if (UNLIKELY(th->ec->interrupt_flag)) ATOMIC_OR(to_ec->interrupt_flag, ATOMIC_EXCHANGE(th->ec->interrupt_flag, 0));
    th->blocking = to->blocking;

    fiber_status_set(from, terminate ? FIBER_TERMINATED : FIBER_SUSPENDED);
    fiber_status_set(to, FIBER_RESUMED);
    fiber_setcontext(to, from);
}

/* Fetches the innermost frames of `next`, and for `later` what leads to those. */
void
rb_fiber_task_prefetch(const rb_execution_context_t *next, const rb_execution_context_t *later)
{
    const rb_fiber_t *fiber = ccan_container_of(later, rb_fiber_t, cont.saved_ec);

    if (next->machine.stack_end) prefetch((const char *)next->machine.stack_end - CACHE_LINE, FIBER_TASK_HOT_STACK);
    prefetch(next->cfp, 4 * sizeof(*next->cfp));
    prefetch(next->vm_stack, 2 * (size_t)CACHE_LINE);

    PREFETCH_MEMBERS(&fiber->cont, machine, saved_ec.thread_ptr);
    PREFETCH_MEMBERS(later, scheduler_task, machine.stack_end);
    PREFETCH_MEMBERS(fiber, resuming_fiber, context);
}

/* Fetches the start of the spare stack that the next new fiber will get. It is
 * laid out as that of `fresh`, which has yet to run. */
void
rb_fiber_task_prefetch_spare(const rb_execution_context_t *fresh)
{
    RB_VM_LOCK_ENTER_NO_BARRIER();
    const struct fiber_pool_vacancy *spare = shared_fiber_pool.warm;
    if (spare) {
        uintptr_t distance = (uintptr_t)spare->stack.base - (uintptr_t)fresh->fiber_ptr->stack.base;

        prefetch(spare->next, sizeof(*spare));
        prefetch((void *)((uintptr_t)(fresh->cfp - FIBER_TASK_FIRST_FRAMES) + distance), FIBER_TASK_FIRST_FRAMES * sizeof(*fresh->cfp));
        prefetch((void *)((uintptr_t)fresh->vm_stack + distance - FIBER_TASK_FIRST_STACK), FIBER_TASK_FIRST_STACK + 4 * CACHE_LINE);
    }
    RB_VM_LOCK_LEAVE_NO_BARRIER();
}

void
rb_fiber_task_release_stack(rb_fiber_t *fiber)
{
#ifndef COROUTINE_PTHREAD_CONTEXT
    fiber_stack_release_with(fiber, FIBER_TASK_WARM_STACKS, FIBER_TASK_ADVICE);
#endif
}

/* Gives up to `limit` spare stacks' memory back. Returns whether there are more. */
bool
rb_fiber_pool_trim(size_t limit)
{
    bool more;

    RB_VM_LOCK_ENTER();
    while ((more = shared_fiber_pool.warm_count > FIBER_POOL_INITIAL_SIZE) && limit--) {
        fiber_pool_stack_release(fiber_pool_warm_pop(&shared_fiber_pool), 0, FIBER_TASK_ADVICE);
    }
    RB_VM_LOCK_LEAVE();

    return more;
}

void
rb_fiber_task_remember(rb_fiber_t *fiber)
{
    RB_VM_LOCK_ENTER_NO_BARRIER();
    rb_gc_writebarrier_remember(fiber->cont.self);
    RB_VM_LOCK_LEAVE_NO_BARRIER();
}

/* In a forked child: `fiber`, and those that resumed it, will never run. */
void
rb_fiber_task_abandon(rb_fiber_t *fiber)
{
    for (; fiber; fiber = fiber->prev) {
        fiber->status = FIBER_TERMINATED;
        fiber->cont.saved_ec.machine.stack_end = NULL;
        rb_ec_clear_vm_stack(&fiber->cont.saved_ec);
    }
}

/* In a forked child: `fiber` goes on as an ordinary one. */
void
rb_fiber_task_disown(rb_fiber_t *fiber)
{
    fiber->cont.saved_ec.scheduler_task = NULL;
    rb_gc_writebarrier_unprotect(fiber->cont.self);
}
