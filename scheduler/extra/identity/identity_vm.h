#ifndef SCHEDULER_IDENTITY_VM_H
#define SCHEDULER_IDENTITY_VM_H
/* What a task's Thread needs of the VM. thread_vm.c and trace_vm.c define it. */

#include "scheduler/vm/vm.h"

rb_thread_t *rb_thread_task_identity_new(rb_thread_t *th, rb_execution_context_t *base);
void rb_thread_task_identity_end(rb_thread_t *identity, VALUE value, VALUE error);
void rb_thread_task_identity_promote(rb_thread_t *identity, rb_execution_context_t *dead);
void rb_thread_task_exchange_hooks(rb_thread_t *a, rb_thread_t *b);

/* The identity of the task that `th` is running; NULL if it has none yet. */
static inline rb_thread_t *
vm_identity(const rb_thread_t *th)
{
    return th->identity;
}

static inline void
vm_set_identity(rb_thread_t *th, rb_thread_t *identity)
{
    th->identity = identity;
}

static inline void
vm_mark_dying(rb_thread_t *identity)
{
    identity->to_kill = true;
}

static inline bool
vm_same_heritage_p(const rb_thread_t *a, const rb_thread_t *b)
{
    return a->thgroup == b->thgroup && a->priority == b->priority;
}

static inline void
vm_inherit(rb_thread_t *heir, const rb_thread_t *creator)
{
    heir->thgroup = creator->thgroup;
    heir->priority = creator->priority;
}

static inline void
vm_wake(rb_thread_t *th)
{
    rb_threadptr_interrupt(th);
    if (th->status != THREAD_KILLED) th->status = THREAD_RUNNABLE;
}

#endif /* SCHEDULER_IDENTITY_VM_H */
