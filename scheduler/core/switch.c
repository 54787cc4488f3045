/* When a task may let others run, and when a fiber may be left. */

/* A blocking fiber switches only when it really has to wait, and sees no overridden hook. */
static inline bool
scheduler_blocking_p(const struct scheduler *s)
{
    return vm_thread_blocking_p(s->thread);
}

/* From now on, the main program's own waits let the tasks run. */
static inline void
scheduler_serve_main(struct scheduler *s)
{
    s->serves_main = true;
}

/* Whether the running fiber, or one that has resumed it, is in a handler or in Fiber.blocking. */
static bool
task_held_anywhere_p(const struct scheduler *s)
{
    for (const rb_execution_context_t *ec = vm_running(s->thread); ec; ec = rb_fiber_task_resumer(ec)) {
        if (vm_in_handler_p(ec) || vm_hold(ec) || (ec != s->main->base && vm_fiber_blocking_p(ec))) return true;
        if (ec == s->current->base) break;
    }
    return false;
}

static inline bool
task_may_switch_p(const struct scheduler *s, enum occasion occasion)
{
    const rb_execution_context_t *ec = vm_running(s->thread);
    bool blocking = scheduler_blocking_p(s);
    bool waits = LIKELY(!blocking) || (s->serves_main && ec == s->main->base && !vm_hold(ec) && !vm_in_trap_p(ec));

    switch (occasion) {
      case FOR_A_WAIT:    return waits;
      case FOR_A_LOCK:    return vm_hold(ec) != VM_HELD_STRICTLY;
      case ON_REQUEST:    return waits && !vm_in_handler_p(ec);
      case AFTER_A_TURN:  return !blocking && !vm_in_handler_p(ec);
      case JUST_ANYWHERE: return waits && !s->current->wait && vm_status(s->thread) == THREAD_RUNNABLE && !task_held_anywhere_p(s);
    }
    UNREACHABLE_RETURN(false);
}

bool
rb_builtin_scheduler_current_p(void)
{
    const struct scheduler *s = current_scheduler();

    return s && !NIL_P(vm_front(s->thread)) && task_may_switch_p(s, FOR_A_WAIT);
}

/* Comes before a yield, a transfer to `target`, and making or calling a continuation. */
void
rb_builtin_scheduler_check_jump(rb_fiber_t *target)
{
    if (vm_pinned_p(GET_EC())) rb_raise(eFiberError, "can't leave a fiber in the middle of a wait in the scheduler");
    if (!target) return;

    /* As with another thread's fibers, a transfer to another task's is refused. */
    const rb_execution_context_t *ec = rb_fiberptr_get_ec(target);
    const struct scheduler *s = vm_scheduler(vm_thread(ec));

    for (; s && ec && !rb_fiber_task_dead_p(ec); ec = rb_fiber_task_resumer(ec)) {
        if (vm_task(ec) && vm_task(ec) != vm_task(s->current->base)) rb_raise(eFiberError, "attempt to transfer to a fiber that waits in the scheduler");
    }
}
