/**********************************************************************

  scheduler_builtin.c - Fiber::BuiltinScheduler

  Each folder of scheduler/ is a layer that uses only those before it here,
  and has one header. Start reading at scheduler/core/core.h. The rest of
  the VM knows only internal/scheduler_builtin.h.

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
#include <signal.h>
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
#include "internal/object.h"
#include "internal/thread.h"
#include "ractor_core.h"
#include "ruby/atomic.h"
#include "ruby/debug.h"
#include "ruby/encoding.h"
#include "ruby/fiber/scheduler.h"
#include "ruby/io/buffer.h"
#include "ruby/ractor.h"
#include "vm_core.h"

#include "darray.h"

/* backend/ and pool/ are compiled by themselves, and vm/ with the files of the VM that it extends. */

#include "scheduler/core/core.h"
#include "scheduler/core/timer.c"
#include "scheduler/core/main.c"
#include "scheduler/core/task.c"
#include "scheduler/core/pacing.c"
#include "scheduler/core/override.c"
#include "scheduler/core/prefetch.c"
#include "scheduler/core/loop.c"
#include "scheduler/core/spin.c"
#include "scheduler/core/timeout.c"
#include "scheduler/core/wait.c"
#include "scheduler/core/interrupt.c"
#include "scheduler/core/sync.c"
#include "scheduler/core/offload.c"
#include "scheduler/core/ticker.c"

#include "scheduler/io/io.h"
#include "scheduler/io/descriptor.c"
#include "scheduler/io/readiness.c"
#include "scheduler/io/select.c"
#include "scheduler/io/file_kind.c"
#include "scheduler/io/operation.c"
#include "scheduler/io/transfer.c"
#include "scheduler/io/direct_write.c"
#include "scheduler/io/buffer.c"
#include "scheduler/io/close.c"
#include "scheduler/io/socket.c"
#include "scheduler/io/copy.c"

#include "scheduler/blocking/blocking.h"
#include "scheduler/blocking/nogvl.c"
#include "scheduler/blocking/child.c"
#include "scheduler/blocking/files.c"
#include "scheduler/blocking/cached.c"
#include "scheduler/blocking/lookup.c"
#include "scheduler/blocking/resolver.c"
#include "scheduler/blocking/ractor.c"

#include "scheduler/api/api.h"
#include "scheduler/api/phase.c"
#include "scheduler/api/failure.c"
#include "scheduler/api/join.c"
#include "scheduler/api/identity.c"
#include "scheduler/api/cancel.c"
#include "scheduler/api/group.c"
#include "scheduler/api/background.c"
#include "scheduler/api/fiber.c"
#include "scheduler/api/lifecycle.c"
#include "scheduler/api/fork.c"
#include "scheduler/api/hooks.c"
#include "scheduler/api/wait_hooks.c"
#include "scheduler/api/buffer_hooks.c"
#include "scheduler/api/blocking_hooks.c"
#include "scheduler/api/resolver_hook.c"
#include "scheduler/api/describe.c"
#include "scheduler/api/inspect.c"
#include "scheduler/api/period.c"
#include "scheduler/api/stall.c"
#include "scheduler/api/time_slice.c"
#include "scheduler/api/offload_threshold.c"
#include "scheduler/api/group_end.c"
#include "scheduler/api/group_schedule.c"
#include "scheduler/api/group_methods.c"

void
Init_BuiltinScheduler(void)
{
    VALUE cFiber = rb_path2class("Fiber"); /* api/lifecycle.c */

    eFiberError = rb_path2class("FiberError");
    rb_fiber_task_initialize(task_mark_from_fiber);
    rb_backend_initialize();
    override_initialize(); /* core/override.c */
    interrupt_initialize(); /* core/interrupt.c */
    offload_initialize(); /* core/offload.c */

    Init_scheduler_class(cFiber); /* api/lifecycle.c */
    Init_scheduler_hooks(cScheduler); /* api/hooks.c */
    Init_scheduler_wait_hooks(cScheduler); /* api/wait_hooks.c */
    Init_scheduler_buffer_hooks(cScheduler); /* api/buffer_hooks.c */
    Init_scheduler_blocking_hooks(cScheduler); /* api/blocking_hooks.c */
    Init_scheduler_resolver_hook(cScheduler); /* api/resolver_hook.c */
    Init_scheduler_join(cFiber, cScheduler); /* api/join.c */
    Init_scheduler_inspect(cScheduler); /* api/inspect.c */
    Init_scheduler_stall(cScheduler); /* api/stall.c */
    Init_scheduler_identity(cFiber, cScheduler); /* api/identity.c */
    Init_scheduler_group(cFiber); /* api/group_methods.c */
    Init_scheduler_background(cFiber); /* api/background.c */
    Init_scheduler_time_slice(cScheduler); /* api/time_slice.c */
    Init_scheduler_offload_threshold(cScheduler); /* api/offload_threshold.c */
}

#else

void
Init_BuiltinScheduler(void)
{
}

#endif /* USE_BUILTIN_SCHEDULER */
