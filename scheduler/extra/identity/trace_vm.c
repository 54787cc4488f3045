/* Trace hooks as vm_trace.c sees them. That file includes this one, for its private types. */

#include "scheduler/extra/identity/identity_vm.h"

/* Hooks that are for one of the two threads become the other's. */
void
rb_thread_task_exchange_hooks(rb_thread_t *a, rb_thread_t *b)
{
    for (rb_event_hook_t *hook = rb_ec_ractor_hooks(GET_EC())->hooks; hook; hook = hook->next) {
        if (hook->hook_flags & RUBY_EVENT_HOOK_FLAG_DELETED || (hook->filter.th != a && hook->filter.th != b)) continue;

        hook->filter.th = hook->filter.th == a ? b : a;
        if (hook->func == (rb_event_hook_func_t)tp_call_trace) tpptr(hook->data)->target_th = hook->filter.th;
    }
}

/* Whose hook a C extension wants to remove when it names the real thread `th`: the running
 * task's if that has one, or else the main program's, or else any task's. */
rb_thread_t *
rb_builtin_scheduler_hook_owner(rb_thread_t *th, rb_event_hook_func_t function, VALUE data)
{
    rb_thread_t *found = NULL;

    for (rb_event_hook_t *hook = rb_ec_ractor_hooks(GET_EC())->hooks; hook; hook = hook->next) {
        rb_thread_t *owner = hook->filter.th;

        if (hook->hook_flags & RUBY_EVENT_HOOK_FLAG_DELETED || !owner || RB_THREAD_HOST(owner) != th) continue;
        if ((function && hook->func != function) || (!UNDEF_P(data) && hook->data != data)) continue;
        if (owner == th->identity) return owner;
        if (found != th) found = owner;
    }
    return found ? found : th;
}
