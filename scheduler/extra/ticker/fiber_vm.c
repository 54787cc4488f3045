/* Keeping running fibers alive for a thread that has no GVL. cont.c includes this. */

#include "scheduler/extra/ticker/ticker_vm.h"

static rb_atomic_t task_peek_count;

/* Lets a thread without the GVL touch another's running fiber: none is freed during
 * the call. The GC waits for it, so `function` must not wait for anything. */
void
rb_fiber_task_peek(void (*function)(void *), void *argument)
{
    RUBY_ATOMIC_INC(task_peek_count);
    function(argument);
    RUBY_ATOMIC_DEC(task_peek_count);
}

/* Comes before a fiber is freed. Later peeks cannot find it, since it is not running. */
void
rb_builtin_scheduler_await_peeks(void)
{
    while (RUBY_ATOMIC_FETCH_ADD(task_peek_count, 0)) sched_yield();
}

/* In a forked child. */
void
rb_fiber_task_forget_peeks(void)
{
    task_peek_count = 0;
}
