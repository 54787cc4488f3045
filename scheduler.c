/**********************************************************************

  scheduler_builtin.c - Fiber::BuiltinScheduler

  Each folder of scheduler/ is a layer, and each of scheduler/extra/ an optional
  feature. Each uses only what the headers of those before it here declare.
  Start reading at scheduler/core/core.h.
  The rest of the VM knows only internal/scheduler_builtin.h.

**********************************************************************/

#include "ruby/internal/config.h"

#include "internal.h"
#include "internal/scheduler_builtin.h"

#if USE_BUILTIN_SCHEDULER

#include "scheduler/prelude.h"

/* backend/ and pool/ are compiled by themselves, and vm/ with the files of the VM that it extends. */

#include "scheduler/core/private.h"
#include "scheduler/core/attachment.c"
#include "scheduler/core/timer.c"
#include "scheduler/core/task.c"
#include "scheduler/core/line.c"
#include "scheduler/core/switch.c"
#include "scheduler/core/override.c"
#include "scheduler/core/loop.c"
#include "scheduler/core/timeout.c"
#include "scheduler/core/wait.c"
#include "scheduler/core/interrupt.c"
#include "scheduler/core/sync.c"
#include "scheduler/core/offload.c"
#include "scheduler/core/life.c"
#include "scheduler/core/scheduler.c"
#include "scheduler/core/fork.c"

#include "scheduler/io/private.h"
#include "scheduler/io/descriptor.c"
#include "scheduler/io/readiness.c"
#include "scheduler/io/select.c"
#include "scheduler/io/file_kind.c"
#include "scheduler/io/operation.c"
#include "scheduler/io/transfer.c"
#include "scheduler/io/buffer.c"
#include "scheduler/io/close.c"
#include "scheduler/io/socket.c"
#include "scheduler/io/copy.c"

#include "scheduler/blocking/blocking.h"
#include "scheduler/blocking/in_place.c"
#include "scheduler/blocking/nogvl.c"
#include "scheduler/blocking/child.c"
#include "scheduler/blocking/files.c"
#include "scheduler/blocking/lookup.c"
#include "scheduler/blocking/resolver.c"

#include "scheduler/api/private.h"
#include "scheduler/api/phase.c"
#include "scheduler/api/failure.c"
#include "scheduler/api/lifecycle.c"
#include "scheduler/api/exit.c"
#include "scheduler/api/describe.c"
#include "scheduler/api/period.c"
#include "scheduler/api/hooks.c"
#include "scheduler/api/wait_hooks.c"
#include "scheduler/api/buffer_hooks.c"
#include "scheduler/api/blocking_hooks.c"
#include "scheduler/api/resolver_hook.c"

/* Extras. Each may be left out, with those that include its header. */
#include "scheduler/extra/timeout_gem/timeout_gem.c"
#include "scheduler/extra/join/join.c"
#include "scheduler/extra/inspect/inspect.c"
#include "scheduler/extra/ticker/ticker.c"
#include "scheduler/extra/stall/stall.c"
#include "scheduler/extra/pacing/pacing.c"
#include "scheduler/extra/prefetch/prefetch.c"
#include "scheduler/extra/spin/spin.c"
#include "scheduler/extra/direct_write/direct_write.c"
#include "scheduler/extra/skip_try/skip_try.c"
#include "scheduler/extra/batch/batch.c"
#include "scheduler/extra/cached_read/cached_read.c"
#include "scheduler/extra/identity/identity.c"
#include "scheduler/extra/cpu_clock/cpu_clock.c"
#include "scheduler/extra/main_waits/main_waits.c"
#include "scheduler/extra/group/group.c"
#include "scheduler/extra/slice/slice.c"
#include "scheduler/extra/slow_call/slow_call.c"
#include "scheduler/extra/library_state/library_state.c"
#include "scheduler/extra/ractor/ractor.c"
#include "scheduler/extra/thread_list/thread_list.c"
#include "scheduler/extra/light/light.c"
#include "scheduler/extra/guest_group/guest_group.c"

void
Init_BuiltinScheduler(void)
{
    Init_scheduler_core();
    Init_scheduler_descriptors();
    Init_scheduler_readiness();
    Init_scheduler_select();
    Init_scheduler_class();
    Init_scheduler_hooks();
    Init_scheduler_wait_hooks();
    Init_scheduler_transfer();
    Init_scheduler_buffer();
    Init_scheduler_buffer_hooks();
    Init_scheduler_in_place();
    Init_scheduler_nogvl();
    Init_scheduler_children();
    Init_scheduler_blocking_hooks();
    Init_scheduler_lookups();
    Init_scheduler_resolver_hook();
    Init_scheduler_timeout_gem();
    Init_scheduler_join();
    Init_scheduler_inspect();
    Init_scheduler_ticker();
    Init_scheduler_stall();
    Init_scheduler_prefetch();
    Init_scheduler_spin();
    Init_scheduler_skip_try();
    Init_scheduler_batch();
    Init_scheduler_identity();
    Init_scheduler_cpu_clock();
    Init_scheduler_main_waits();
    Init_scheduler_group();
    Init_scheduler_slice();
    Init_scheduler_slow_call();
    Init_scheduler_library_state();
    Init_scheduler_light();
    Init_scheduler_guest_group();
}

#else

void
Init_BuiltinScheduler(void)
{
}

#endif /* USE_BUILTIN_SCHEDULER */
