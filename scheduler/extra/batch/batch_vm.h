#ifndef SCHEDULER_BATCH_VM_H
#define SCHEDULER_BATCH_VM_H
/* What batching needs of the VM. */

#include "scheduler/vm/vm.h"

/* Whether a thread is in a blocking call on `fd`. */
bool rb_thread_task_fd_in_use_p(int fd);

/* Whether the method that `ec` is in was defined under that name. */
static inline bool
vm_in_method_p(const rb_execution_context_t *ec, ID name)
{
    const rb_callable_method_entry_t *method = rb_vm_frame_method_entry(ec->cfp);

    return method && method->def->original_id == name;
}

#endif /* SCHEDULER_BATCH_VM_H */
