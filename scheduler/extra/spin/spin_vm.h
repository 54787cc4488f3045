#ifndef SCHEDULER_SPIN_VM_H
#define SCHEDULER_SPIN_VM_H
/* Watching the GVL without waiting for it. Neither call needs it. */

#include "scheduler/vm/vm.h"

bool rb_thread_task_gvl_wanted_p(rb_thread_t *th);
bool rb_thread_task_gvl_free_p(rb_thread_t *th);

#endif /* SCHEDULER_SPIN_VM_H */
