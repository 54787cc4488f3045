/* The main program's own waits let the tasks run.
 *
 * Its fiber stays a blocking one: Fiber.current_scheduler is nil there, and no
 * overridden hook is called for it. A call that need not wait switches nothing.
 */

/* Fiber.blocking, for a fiber that is blocking already. */
VALUE
rb_builtin_scheduler_hold(VALUE fiber)
{
    return rb_fiber_task_hold(VM_HELD, rb_yield, fiber);
}

static void
Init_scheduler_main_waits(void)
{
    static const struct module module = {.initialize = scheduler_serve_main};

    module_attach(&module);
}
