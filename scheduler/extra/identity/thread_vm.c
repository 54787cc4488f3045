/* The Thread that stands for a task. It is a whole rb_thread_t, so that any C
 * code may read it, but it has no native thread and is in no Ractor's list.
 * thread.c includes this. */

#include "scheduler/extra/identity/identity_vm.h"

rb_thread_t *
rb_thread_task_identity_new(rb_thread_t *th, rb_execution_context_t *base)
{
    rb_thread_t *identity;
    VALUE self = TypedData_Make_Struct(rb_cThread, rb_thread_t, &ruby_threadptr_data_type, identity);

    *identity = (rb_thread_t){
        .self = self,
        .host = th,
        .ractor = th->ractor,
        .vm = th->vm,
        .ec = base,
        .root_fiber = base->fiber_ptr,
        .sched.malloc_stack = true, /* there is none to give back */
        .last_status = Qnil,
        .status = THREAD_RUNNABLE,
        .report_on_exception = vm_reports_by_default_p(th),
        .abort_on_exception = th->abort_on_exception,
        .priority = th->priority,
        .thgroup = th->thgroup,
        .value = Qundef,
        .pending_interrupt_queue = th->pending_interrupt_queue, /* only so that it counts as initialized */
        .invoke_type = thread_invoke_type_proc,
        .invoke_arg.proc = {.proc = rb_fiber_task_proc(base), .args = Qnil},
        .scheduler = Qnil,
        .name = Qnil,
    };
    ccan_list_head_init(&identity->interrupt_exec_tasks);
    rb_native_mutex_initialize(&identity->interrupt_lock);
    identity->specific_storage = ZALLOC_N(void *, RB_INTERNAL_THREAD_SPECIFIC_KEY_MAX);
    RB_GC_GUARD(self);
    return identity;
}

/* `error` is nil unless one ended the task. */
void
rb_thread_task_identity_end(rb_thread_t *identity, VALUE value, VALUE error)
{
    identity->status = THREAD_KILLED;
    identity->value = value;
    identity->ec->errinfo = error;
    rb_thread_remove_event_hook(identity->self, NULL);
    rb_native_mutex_destroy(&identity->interrupt_lock);
}

/* In a forked child, Thread.current must stay the same object, and be the main thread. So the task's
 * Thread and the real one swap objects. The former main Thread ends, with `dead` as its fiber. */
void
rb_thread_task_identity_promote(rb_thread_t *identity, rb_execution_context_t *dead)
{
    rb_thread_t *th = identity->host;
    VALUE former = th->self, former_name = th->name;

    th->self = identity->self;
    th->name = identity->name;
    vm_inherit(th, identity);
    th->report_on_exception = identity->report_on_exception;
    th->abort_on_exception = identity->abort_on_exception;
    RTYPEDDATA_DATA(th->self) = th;

    identity->self = former;
    identity->name = former_name;
    identity->ec = dead;
    identity->root_fiber = dead->fiber_ptr;
    RTYPEDDATA_DATA(former) = identity;
    rb_thread_task_exchange_hooks(th, identity);
    rb_thread_task_identity_end(identity, Qnil, Qnil);

    /* Since 3.4.7, a locked Mutex names this object, and reads it when it is freed. */
    rb_gc_register_mark_object(former);
}
