#ifndef SCHEDULER_TICKER_VM_H
#define SCHEDULER_TICKER_VM_H
/* What the ticker needs of the VM. fiber_vm.c and thread_vm.c define it. */

#include "scheduler/vm/vm.h"

void rb_fiber_task_peek(void (*function)(void *), void *argument);
void rb_fiber_task_forget_peeks(void);
void rb_thread_task_unblock(rb_thread_t *th);

#endif /* SCHEDULER_TICKER_VM_H */
