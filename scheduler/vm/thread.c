/* A task's thread and mutexes as thread.c sees them. That file includes this
 * one, for its private types and functions. */

#include "scheduler/vm/vm.h"

/* Sleeps until the timeout or any interrupt, which is left pending. */
void
rb_thread_task_sleep(rb_thread_t *th, const uint64_t *timeout, bool deadlockable)
{
    if (timeout) {
        enum rb_thread_status previous = th->status;
        rb_hrtime_t duration = *timeout;

        th->status = THREAD_STOPPED;
        native_sleep(th, &duration);
        th->status = previous;
    }
    else {
        sleep_forever(th, (deadlockable ? SLEEP_DEADLOCKABLE : 0) | SLEEP_ALLOW_SPURIOUS | SLEEP_NO_CHECKINTS);
    }
}

/* Like rb_nogvl, but it never raises and never comes back to the scheduler. If
 * `skippable`, an interrupt that is pending keeps the call from being made. */
VALUE
rb_thread_task_without_gvl(rb_blocking_function_t *function, void *argument, rb_unblock_function_t *unblock, void *unblock_data, bool skippable)
{
    rb_thread_t *volatile th = GET_THREAD();
    rb_execution_context_t *ec = th->ec;
    rb_atomic_t mask = ec->interrupt_mask;
    volatile VALUE result = (VALUE)-1;
    volatile int error = EINTR;

    if (unblock == RUBY_UBF_IO) {
        unblock = ubf_select;
        unblock_data = th;
    }
    if (!skippable) ec->interrupt_mask = ~(rb_atomic_t)0;
    BLOCKING_REGION(th, {
        result = function(argument);
        error = rb_errno();
    }, unblock, unblock_data, TRUE);
    th->ec->interrupt_mask = mask;

    rb_errno_set(error);
    return result;
}

static void
task_mutex_push(rb_mutex_t **list, rb_mutex_t *mutex)
{
    thread_mutex_remove(mutex);
    mutex_link(&mutex->next_mutex, *list);
    mutex_link(list, mutex);
}

/* Adds one list of held mutexes to another. */
void
rb_thread_task_move_mutexes(rb_mutex_t **to, rb_mutex_t **from)
{
    if (!*to) {
        mutex_link(to, *from);
        *from = NULL;
    }
    while (*from) task_mutex_push(to, *from);
}

void
rb_thread_task_abandon_mutexes(rb_mutex_t **mutexes)
{
#ifdef HAVE_WORKING_FORK
    rb_mutex_abandon_all(*mutexes);
    *mutexes = NULL;
#endif
}

static bool
task_mutexes_all_own_p(const rb_thread_t *th)
{
    for (const rb_mutex_t *mutex = th->keeping_mutexes; mutex; mutex = mutex->next_mutex) {
        if (mutex->fiber != th->ec->fiber_ptr) return false;
    }
    return true;
}

/* Unlocks what the ending task still holds, also through fibers that it has resumed. If another
 * task is running such a fiber now, the lock moves to that task's list, which `keeper_of` returns. */
void
rb_thread_task_release_mutexes(rb_thread_t *th, rb_mutex_t **(*keeper_of)(const rb_execution_context_t *))
{
    /* Finish sweeping: a Mutex that is garbage may point to a fiber that is freed already. */
    if (!task_mutexes_all_own_p(th) && !RTEST(rb_gc_disable())) rb_gc_enable();

    for (rb_mutex_t *mutex = th->keeping_mutexes, *next; mutex; mutex = next) {
        rb_mutex_t **keeper = keeper_of(rb_fiberptr_get_ec(mutex->fiber));

        next = mutex->next_mutex;
        if (keeper) task_mutex_push(keeper, mutex);
        else rb_fiber_task_lose_locks(mutex->fiber);
    }
    while (th->keeping_mutexes) rb_mutex_unlock_th(th->keeping_mutexes, th, th->keeping_mutexes->fiber);
}

/* Whether a fiber of the current task holds `mutex`. */
bool
rb_thread_task_holds_p(const rb_thread_t *th, VALUE mutex)
{
    const rb_mutex_t *wanted = mutex_ptr(mutex);

    for (const rb_mutex_t *held = th->keeping_mutexes; held; held = held->next_mutex) {
        if (held == wanted) return true;
    }
    return false;
}

/* Whether a fiber of `th` holds `mutex`, or is in line for it. */
bool
rb_thread_task_ahead_p(const rb_thread_t *th, VALUE mutex)
{
    rb_mutex_t *wanted = mutex_ptr(mutex);
    struct ccan_list_head *waitq = mutex_waitq(wanted);
    const struct sync_waiter *waiter;

    if (wanted->fiber && rb_fiber_threadptr(wanted->fiber) == th) return true;

    ccan_list_for_each(waitq, waiter, node) {
        if (waiter->th == th && waiter->fiber != th->ec->fiber_ptr) return true;
    }
    return false;
}

/* Whether it would be a deadlock for `th` to sleep for ever, as rb_check_deadlock sees it. */
bool
rb_thread_task_others_stuck_p(const rb_thread_t *th)
{
    const rb_thread_t *other;

    if (th->vm->thread_ignore_deadlock) return false;
    if (rb_ractor_sleeper_thread_num(th->ractor) + 1 < rb_ractor_living_thread_num(th->ractor)) return false;

    /* A thread that was woken counts as a sleeper until it has the GVL. */
    ccan_list_for_each(&th->ractor->threads.set, other, lt_node) {
        if (other == th) continue;
        if (other->status != THREAD_STOPPED_FOREVER || RUBY_VM_INTERRUPTED(other->ec)) return false;
        if (other->locking_mutex && !mutex_ptr(other->locking_mutex)->fiber) return false;
    }
    return true;
}

void
rb_thread_task_kill_others(rb_thread_t *th)
{
    terminate_all(th->ractor, th);
}
