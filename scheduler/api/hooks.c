/* The hooks for sleeping, waking and interrupting, as Ruby code calls them. */

/*
 *  call-seq:
 *    kernel_sleep(duration = nil) -> true or false
 *
 *  Parks the current fiber for +duration+ seconds, or for ever. Returns +true+
 *  if #unblock ended the sleep.
 */
static VALUE
scheduler_kernel_sleep(int argc, VALUE *argv, VALUE self)
{
    rb_hrtime_t deadline = sleep_deadline(argc, argv);

    return RBOOL(sync_wait_in_hook(own_scheduler(self), WAIT_SLEEP, Qnil, deadline));
}

/*
 *  call-seq:
 *    block(blocker, timeout = nil) -> true or false
 *
 *  Parks the current fiber until #unblock (+true+) or until +timeout+ seconds
 *  have passed (+false+).
 */
static VALUE
scheduler_block(int argc, VALUE *argv, VALUE self)
{
    rb_hrtime_t deadline = deadline_from_checked_limit(rb_check_arity(argc, 1, 2) == 2 ? argv[1] : Qnil);

    return RBOOL(sync_wait_in_hook(own_scheduler(self), WAIT_UNBLOCK, argv[0], deadline));
}

/*
 *  call-seq:
 *    unblock(blocker, fiber) -> true or false
 *
 *  Wakes +fiber+ from #block or #kernel_sleep, and returns whether it was
 *  waiting there. If it was not, its next #block returns at once, whatever
 *  the +blocker+. Any thread may call this; it never switches fibers.
 */
static VALUE
scheduler_unblock(VALUE self, VALUE blocker, VALUE fiber)
{
    const rb_execution_context_t *ec = rb_fiber_task_context(fiber);

    struct scheduler *s = installed_scheduler(self);
    if (vm_thread(ec) != scheduler_thread(s)) rb_raise(eFiberError, "fiber belongs to another thread");
    return RBOOL(sync_unblock(s, blocker, ec, true));
}

/*
 *  call-seq:
 *    yield -> nil
 *
 *  Lets every other fiber that is ready run first.
 */
static VALUE
scheduler_yield(VALUE self)
{
    wait_for(own_scheduler(self), WAIT_YIELD, Qnil, 0);
    return Qnil;
}

/*
 *  call-seq:
 *    fiber_interrupt(fiber, exception) -> true or false
 *
 *  Has +exception+ raised in +fiber+ when its turn comes, and returns without
 *  switching to it. Returns +false+ if the fiber has ended. Any thread may
 *  call this.
 */
static VALUE
scheduler_fiber_interrupt(VALUE self, VALUE fiber, VALUE exception)
{
    exception = rb_make_exception(1, &exception);

    const struct scheduler *s = installed_scheduler(self);
    struct task *task = task_containing(rb_fiber_task_context(fiber));

    if (!RTEST(rb_fiber_alive_p(fiber))) return Qfalse;
    if (!task || task_scheduler(task) != s) rb_raise(eFiberError, "fiber is not run by this scheduler");

    task_interrupt(task, exception);
    return Qtrue;
}

/*
 *  call-seq:
 *    timeout_after(duration, exception_class, *arguments) {|duration| ... } -> object
 *
 *  Returns the block's value. If the block is waiting once +duration+ seconds
 *  have passed, or waits after that, raises
 *  <tt>exception_class.new(*arguments)</tt> there. It does not interrupt
 *  computation by default; <tt>sleep(0)</tt> counts as waiting.
 */
static VALUE
scheduler_timeout_after(int argc, VALUE *argv, VALUE self)
{
    rb_check_arity(argc, 2, UNLIMITED_ARGUMENTS);
    rb_need_block();

    rb_hrtime_t deadline = deadline_from_checked_limit(argv[0]);
    struct scheduler *s = own_scheduler(self);

    VALUE result = api_extras.timeout_after ? api_extras.timeout_after(s, deadline, argc, argv) : Qundef;
    return UNDEF_P(result) ? timeout_run(s, deadline, argv[0], argc - 1, argv + 1) : result;
}

static void
Init_scheduler_hooks(void)
{
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
    cScheduler = rb_define_class_under(cFiber, "BuiltinScheduler", rb_cObject);
#endif
    rb_define_method(cScheduler, "kernel_sleep", scheduler_kernel_sleep, -1);
    rb_define_method(cScheduler, "block", scheduler_block, -1);
    rb_define_method(cScheduler, "unblock", scheduler_unblock, 2);
    rb_define_method(cScheduler, "yield", scheduler_yield, 0);
    rb_define_method(cScheduler, "fiber_interrupt", scheduler_fiber_interrupt, 2);
    rb_define_method(cScheduler, "timeout_after", scheduler_timeout_after, -1);
}
