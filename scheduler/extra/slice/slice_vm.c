/* Sharing the GVL by a scheduler's time slices. thread.c includes this. */

#include "scheduler/extra/slice/slice_vm.h"

/* If `th` and another thread compete for the GVL, returns its holder, or else NULL.
 * If the holder is `overdue`, asks it to give the GVL up. Needs no GVL, and never waits. */
const void *
rb_thread_task_contend(rb_thread_t *th, const void *overdue)
{
    struct rb_thread_sched *sched = TH_SCHED(th);
    const rb_thread_t *waiting;
    rb_thread_t *holder = NULL;

    if (rb_native_mutex_trylock(&sched->lock_)) return NULL;

    ccan_list_for_each(&sched->readyq, waiting, sched.node.readyq) {
        if (waiting == th || sched->running == th) holder = sched->running;
    }
    if (holder && holder == overdue) {
        holder->running_time_us = UINT32_MAX / 2;
        RUBY_VM_SET_TIMER_INTERRUPT(holder->ec);
    }
    rb_native_mutex_unlock(&sched->lock_);
    return holder;
}

/* Whether IO#close would interrupt `th` and wait for it. */
bool
rb_thread_task_in_io_call_p(const rb_thread_t *th)
{
    const struct waiting_fd *call;
    bool found = false;

    RB_VM_LOCK_ENTER();
    ccan_list_for_each(&th->vm->waiting_fds, call, wfd_node) found |= call->th == th;
    RB_VM_LOCK_LEAVE();
    return found;
}
