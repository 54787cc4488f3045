/* The main program's own waits let the tasks run.
 *
 * Its fiber stays a blocking one: Fiber.current_scheduler is nil there, and no
 * overridden hook is called for it. A call that need not wait switches nothing.
 */

static inline bool
main_waits_p(const struct scheduler *s)
{
    const rb_execution_context_t *ec = VM_RUNNING(s->thread);

    if (s->main.must_not_switch) return false; /* api/stall.c */
    return ec == s->main.base && !VM_HOLDS(ec) && !vm_in_trap_p(ec);
}

static VALUE
main_let_go(VALUE unused)
{
    VM_HOLDS(GET_EC()) = false;
    return Qnil;
}

/* Fiber.blocking, for a fiber that is blocking already. The flag is the fiber's,
 * so that a continuation restores it. */
VALUE
rb_builtin_scheduler_hold(VALUE fiber)
{
    VM_HOLDS(GET_EC()) = true;
    return rb_ensure(rb_yield, fiber, main_let_go, Qnil);
}
