/* Fetching a parked fiber into the CPU's caches before its turn. cont.c includes this. */

#include "scheduler/extra/prefetch/prefetch_vm.h"

/* How much of its machine stack a fiber uses between two waits. */
#define TASK_HOT_STACK 1280

/* Fetches the innermost frames of `next`, and the fields of `later` that point to its frames. */
void
rb_fiber_task_prefetch(const rb_execution_context_t *next, const rb_execution_context_t *later)
{
    const rb_fiber_t *fiber = ccan_container_of(later, rb_fiber_t, cont.saved_ec);

    if (next->machine.stack_end) prefetch((const char *)next->machine.stack_end - CACHE_LINE, TASK_HOT_STACK);
    prefetch(next->cfp, 4 * sizeof(*next->cfp));
    prefetch(next->vm_stack, 2 * (size_t)CACHE_LINE);

    PREFETCH_MEMBERS(&fiber->cont, machine, saved_ec.thread_ptr);
    PREFETCH_MEMBERS(later, machine.stack_start, machine.stack_end);
    PREFETCH_MEMBERS(later, scheduler_task, scheduler_pins);
    PREFETCH_MEMBERS(fiber, resuming_fiber, context);
}
