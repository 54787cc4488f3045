/* The hooks that wait in a worker, as Ruby code calls them. */

/*
 *  call-seq:
 *    process_wait(pid, flags) -> Process::Status
 *
 *  Returns what Process::Status.wait does, parking the current fiber meanwhile.
 */
static VALUE
scheduler_process_wait(VALUE self, VALUE pid, VALUE flags)
{
    rb_pid_t child = NUM2PIDT(pid);
    int options = NUM2INT(flags);

    return child_wait(own_scheduler(self), child, options);
}

/*
 *  call-seq:
 *    blocking_operation_wait(work) -> object
 *
 *  Calls +work+ on another thread, and parks the current fiber until it has
 *  returned.
 */
static VALUE
scheduler_blocking_operation_wait(VALUE self, VALUE work)
{
    return nogvl_from_hook(own_scheduler(self), work);
}

static void
Init_scheduler_blocking_hooks(void)
{
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
    cScheduler = rb_define_class_under(cFiber, "BuiltinScheduler", rb_cObject);
#endif
    rb_define_method(cScheduler, "process_wait", scheduler_process_wait, 2);
    rb_define_method(cScheduler, "blocking_operation_wait", scheduler_blocking_operation_wait, 1);
}
