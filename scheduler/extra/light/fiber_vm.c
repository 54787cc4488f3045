/* The hidden thread's first fiber. cont.c includes this. */

#include "scheduler/extra/light/light_vm.h"

/* Gives that its object before the thread has run, so that its creator can install a scheduler there. */
void
rb_fiber_host_provide_root(rb_thread_t *host)
{
    root_fiber_alloc(host);
}
