#ifndef SCHEDULER_SLICE_VM_H
#define SCHEDULER_SLICE_VM_H
/* What time slices need of the VM. */

#include "scheduler/vm/vm.h"

const void *rb_thread_task_contend(rb_thread_t *th, const void *overdue);
bool rb_thread_task_in_io_call_p(const rb_thread_t *th);

static inline int
vm_priority(const rb_thread_t *th)
{
    return th->priority;
}

/* The innermost frame if it runs C code, or else NULL. An outer frame has a higher address. */
static inline const void *
vm_c_frame(const rb_execution_context_t *ec)
{
    return VM_FRAME_CFRAME_P(ec->cfp) ? ec->cfp : NULL;
}

#endif /* SCHEDULER_SLICE_VM_H */
