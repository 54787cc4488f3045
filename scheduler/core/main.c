/* The main program's own waits let the tasks run.
 *
 * Its fiber stays a blocking one: Fiber.current_scheduler is nil there, and no
 * overridden hook is called for it. A call that need not wait switches nothing.
 */

static inline bool
main_waits_p(const struct scheduler *s)
{
    const rb_execution_context_t *ec = VM_RUNNING(s->thread);

    return ec == s->main.base && !s->main_holds && !s->main.must_not_switch && !vm_in_trap_p(ec);
}

static VALUE
main_let_go(VALUE argument)
{
    ((struct scheduler *)argument)->main_holds--;
    return Qnil;
}

/* Fiber.blocking, for a fiber that is blocking already. */
VALUE
rb_builtin_scheduler_hold(VALUE fiber)
{
    struct scheduler *s = vm_scheduler(GET_THREAD());
    VALUE scheduler = s->self;

    s->main_holds++;
    VALUE result = rb_ensure(rb_yield, fiber, main_let_go, (VALUE)s);
    RB_GC_GUARD(scheduler);
    return result;
}
