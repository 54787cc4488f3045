/* Waking a thread from one that has no GVL. thread.c includes this. */

#include "scheduler/extra/ticker/ticker_vm.h"

/* Interrupts `th` if it is in a blocking call or asleep. Needs no GVL: unlike
 * rb_threadptr_interrupt, it touches the running fiber only while that cannot change. */
void
rb_thread_task_unblock(rb_thread_t *th)
{
    rb_native_mutex_lock(&th->interrupt_lock);
    if (th->unblock.func) threadptr_interrupt_locked(th, false);
    rb_native_mutex_unlock(&th->interrupt_lock);
}
