/* Trace hooks as vm_trace.c sees them. That file includes this one, for its private types. */

#include "scheduler/vm/vm.h"

/* Those that are for one of the two threads become the other's. */
void
rb_thread_task_exchange_hooks(rb_thread_t *a, rb_thread_t *b)
{
    for (rb_event_hook_t *hook = rb_ec_ractor_hooks(GET_EC())->hooks; hook; hook = hook->next) {
        if (hook->hook_flags & RUBY_EVENT_HOOK_FLAG_DELETED || (hook->filter.th != a && hook->filter.th != b)) continue;

        hook->filter.th = hook->filter.th == a ? b : a;
        if (hook->func == (rb_event_hook_func_t)tp_call_trace) tpptr(hook->data)->target_th = hook->filter.th;
    }
}

#include "scheduler/vm/clause.c"
