#ifndef SCHEDULER_BATCH_VM_H
#define SCHEDULER_BATCH_VM_H
/* What batching needs of the VM. */

#include "scheduler/vm/vm.h"

/* Whether a thread is in a blocking call on `fd`. */
bool rb_thread_task_fd_in_use_p(int fd);

#endif /* SCHEDULER_BATCH_VM_H */
