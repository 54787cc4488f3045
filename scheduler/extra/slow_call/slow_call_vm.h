#ifndef SCHEDULER_SLOW_CALL_VM_H
#define SCHEDULER_SLOW_CALL_VM_H
/* What slow_call.c needs of the VM. */

#include "scheduler/vm/vm.h"

/* The C method that is running, and its receiver. */
static inline ID
vm_current_method(const rb_execution_context_t *ec, VALUE *receiver)
{
    const rb_callable_method_entry_t *method = rb_vm_frame_method_entry(ec->cfp);

    *receiver = ec->cfp->self;
    return method ? method->def->original_id : 0;
}

#endif /* SCHEDULER_SLOW_CALL_VM_H */
