/* thread.c includes this, for its list of the threads' calls on descriptors. */

#include "scheduler/extra/batch/batch_vm.h"

bool
rb_thread_task_fd_in_use_p(int fd)
{
    const struct waiting_fd *call;
    bool used = false;

    RB_VM_LOCK_ENTER();
    ccan_list_for_each(&GET_VM()->waiting_fds, call, wfd_node) used |= call->fd == fd;
    RB_VM_LOCK_LEAVE();
    return used;
}
