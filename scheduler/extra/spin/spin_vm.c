/* Watching the GVL. thread.c includes this. */

#include "scheduler/extra/spin/spin_vm.h"

bool
rb_thread_task_gvl_wanted_p(rb_thread_t *th)
{
    struct rb_thread_sched *sched = TH_SCHED(th);

    rb_native_mutex_lock(&sched->lock_);
    bool wanted = !ccan_list_empty(&sched->readyq);
    rb_native_mutex_unlock(&sched->lock_);
    return wanted;
}

/* Only a hint. Whoever has let go of the GVL holds its lock a little longer. */
bool
rb_thread_task_gvl_free_p(rb_thread_t *th)
{
    struct rb_thread_sched *sched = TH_SCHED(th);

    if (*(rb_thread_t *volatile *)&sched->running || rb_native_mutex_trylock(&sched->lock_)) return false;

    rb_native_mutex_unlock(&sched->lock_);
    return true;
}
