/**********************************************************************

  scheduler_builtin.c - Fiber::BuiltinScheduler

  The parts in scheduler/ are included here, each after those that it
  uses. Start reading at scheduler/state.h. The rest of the VM knows only
  internal/scheduler_builtin.h.

**********************************************************************/

#include "ruby/internal/config.h"

#include "internal.h"
#include "internal/scheduler_builtin.h"

#if USE_BUILTIN_SCHEDULER

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <math.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ccan/list/list.h"
#include "eval_intern.h"
#include "hrtime.h"
#include "internal/array.h"
#include "internal/cont.h"
#include "internal/error.h"
#include "internal/gc.h"
#include "internal/hash.h"
#include "internal/io.h"
#include "internal/thread.h"
#include "ractor_core.h"
#include "ruby/atomic.h"
#include "ruby/encoding.h"
#include "ruby/fiber/scheduler.h"
#include "ruby/io/buffer.h"
#include "ruby/ractor.h"
#include "vm_core.h"

#include "darray.h"

/* The kernel's event queue. */
#include "scheduler/platform.c"
#include "scheduler/backend.h"
#ifdef BUILTIN_SCHEDULER_EPOLL
# include "scheduler/epoll.c"
#else
# include "scheduler/kqueue.c"
#endif

/* Parking and waking. */
#include "scheduler/prefetch.h"
#include "scheduler/state.h"
#include "scheduler/dispatch.c"
#include "scheduler/timer.c"
#include "scheduler/collector.c"
#include "scheduler/task.c"
#include "scheduler/loop.c"
#include "scheduler/wait.c"
#include "scheduler/interrupt.c"
#include "scheduler/timeout.c"

/* What a fiber can wait for. */
#include "scheduler/sync.c"
#include "scheduler/descriptor.c"
#include "scheduler/readiness.c"
#include "scheduler/select.c"
#include "scheduler/pool.c"
#include "scheduler/offload.c"
#include "scheduler/nogvl.c"
#include "scheduler/operation.c"
#include "scheduler/transfer.c"
#include "scheduler/buffer.c"
#include "scheduler/child.c"
#include "scheduler/resolver.c"
#include "scheduler/files.c"
#include "scheduler/cached.c"
#include "scheduler/copy.c"

/* The lives of fibers and of the scheduler. */
#include "scheduler/failure.c"
#include "scheduler/fiber.c"
#include "scheduler/lifecycle.c"
#include "scheduler/fork.c"
#include "scheduler/describe.c"
#include "scheduler/join.c"
#include "scheduler/inspect.c"
#include "scheduler/stall.c"

static VALUE cScheduler;

VALUE
rb_builtin_scheduler_new(void)
{
    return rb_class_new_instance(0, NULL, cScheduler);
}

/*
 *  Document-class: Fiber::BuiltinScheduler
 *
 *  The fiber scheduler that comes with Ruby, on systems with epoll or kqueue.
 *  Code gives the same results in a scheduled fiber as in a thread, and
 *  whenever it waits, other fibers run.
 *
 *    Fiber.set_scheduler(:builtin)
 *    3.times {|i| Fiber.schedule { sleep(1); puts i } }
 *    # The program ends after one second, when the fibers have.
 *
 *  The fibers run while the main program is in Fiber.schedule, #run or #close,
 *  and when the thread ends; not while it blocks in some other call.
 *
 *  An exception that ends a fiber is printed at once, and the others go on.
 *  Unless it is collected, #close raises it.
 *
 *  It has every hook of Fiber::Scheduler. Ruby calls them in C, but a subclass
 *  or a singleton method that overrides one is called as usual.
 */
void
Init_BuiltinScheduler(void)
{
    VALUE cFiber = rb_path2class("Fiber");
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
#endif

    eFiberError = rb_path2class("FiberError");
    for (int hook = 0; hook < HOOK_COUNT; hook++) hook_ids[hook] = rb_intern(hook_names[hook]);
    platform_initialize();
    interrupt_initialize();
    pool_initialize();

    cScheduler = rb_define_class_under(cFiber, "BuiltinScheduler", rb_cObject);
    rb_define_alloc_func(cScheduler, scheduler_allocate);
    rb_define_method(cScheduler, "initialize", scheduler_initialize, 0);
    rb_define_method(cScheduler, "initialize_copy", scheduler_initialize_copy, 1);
    rb_define_method(cScheduler, "backend", scheduler_backend, 0);
    rb_define_method(cScheduler, "run", scheduler_run, 0);
    rb_define_method(cScheduler, "close", scheduler_close, 0);
    rb_define_method(cScheduler, "closed?", scheduler_closed_p, 0);

    rb_define_method(cScheduler, "scheduler_close", scheduler_scheduler_close, 0);
    rb_define_method(cScheduler, "fiber", scheduler_fiber, -1);
    rb_define_method(cScheduler, "fiber_interrupt", scheduler_fiber_interrupt, 2);
    rb_define_method(cScheduler, "yield", scheduler_yield, 0);
    rb_define_method(cScheduler, "kernel_sleep", scheduler_kernel_sleep, -1);
    rb_define_method(cScheduler, "block", scheduler_block, -1);
    rb_define_method(cScheduler, "unblock", scheduler_unblock, 2);
    rb_define_method(cScheduler, "timeout_after", scheduler_timeout_after, -1);
    rb_define_method(cScheduler, "io_wait", scheduler_io_wait, -1);
    rb_define_method(cScheduler, "io_select", scheduler_io_select, -1);
    rb_define_method(cScheduler, "io_read", scheduler_io_read, -1);
    rb_define_method(cScheduler, "io_write", scheduler_io_write, -1);
    rb_define_method(cScheduler, "io_pread", scheduler_io_pread, -1);
    rb_define_method(cScheduler, "io_pwrite", scheduler_io_pwrite, -1);
    rb_define_method(cScheduler, "io_close", scheduler_io_close, 1);
    rb_define_method(cScheduler, "process_wait", scheduler_process_wait, 2);
    rb_define_method(cScheduler, "address_resolve", scheduler_address_resolve, 1);
    rb_define_method(cScheduler, "blocking_operation_wait", scheduler_blocking_operation_wait, 1);

    Init_scheduler_join(cFiber, cScheduler);
    Init_scheduler_inspect(cScheduler);
    Init_scheduler_stall(cScheduler);
}

#else

void
Init_BuiltinScheduler(void)
{
}

#endif /* USE_BUILTIN_SCHEDULER */
