#ifndef SCHEDULER_LIGHT_VM_H
#define SCHEDULER_LIGHT_VM_H
/* What light threads need of the VM. thread_vm.c and fiber_vm.c define it. */

#include "scheduler/vm/vm.h"

void rb_fiber_host_provide_root(rb_thread_t *host);

rb_thread_t *rb_thread_host_new(VALUE (*function)(void *));
void rb_thread_host_reveal(rb_thread_t *host, const rb_thread_t *heir);
void rb_thread_host_raise_in_main(VALUE error);

void rb_thread_light_prepare(rb_thread_t *light);
void rb_thread_light_attach(rb_thread_t *light, rb_execution_context_t *base);
VALUE rb_thread_light_run(VALUE thread);
VALUE rb_thread_light_wake_joiners(VALUE thread);
VALUE rb_thread_light_alarm_main(VALUE thread);
bool rb_thread_light_followed_p(void);
void rb_thread_light_announce(rb_thread_t *light, rb_event_flag_t event);

static inline bool
vm_runs_function_p(const rb_thread_t *th, VALUE (*function)(void *))
{
    return th->invoke_type == thread_invoke_type_func && th->invoke_arg.func.func == function;
}

/* Whether the Ractor has told its threads to end, and is waiting for them. */
static inline bool
vm_ractor_ending_p(const rb_thread_t *th)
{
    const rb_thread_t *main = th->ractor->threads.main;

    return main->status == THREAD_KILLED || !UNDEF_P(main->value);
}

static inline unsigned int
vm_ractor_thread_count(const rb_thread_t *th)
{
    return th->ractor->threads.cnt;
}

/* The error that has ended a light thread's block, or nil. A thread keeps that as its fiber's
 * errinfo, which a task still uses while it ends. Its `$?` is with the task, so that field is free. */
static inline VALUE
vm_light_error(const rb_thread_t *light)
{
    return light->last_status;
}

/* From now on a join returns. */
static inline void
vm_light_finish(rb_thread_t *light, VALUE value, VALUE error)
{
    light->value = value;
    light->ec->errinfo = light->last_status = error;
}

static inline bool
vm_joined_p(const rb_thread_t *th)
{
    return th->join_list;
}

static inline void
vm_forget_joiners(rb_thread_t *th)
{
    th->join_list = NULL;
}

#endif /* SCHEDULER_LIGHT_VM_H */
