#ifndef SCHEDULER_THREAD_LIST_VM_H
#define SCHEDULER_THREAD_LIST_VM_H
/* What listing needs of the VM. */

#include "scheduler/vm/vm.h"

static inline VALUE
vm_thread_group(const rb_thread_t *th)
{
    return th->thgroup;
}

#endif /* SCHEDULER_THREAD_LIST_VM_H */
