/* IO#close. Ending the waits on the descriptor is descriptor.c's part. */

struct closing {
    struct task *task;
    VALUE io;
    VALUE (*close)(VALUE);
    VALUE outer; /* `closing_io` before this call; it is `io` if an override makes the call */
    rb_hrtime_t spared_until;
};

static VALUE
closing_run(VALUE argument)
{
    const struct closing *closing = (struct closing *)argument;

    /* An override of the hook is called first. If it closes the IO itself, it must not be called again. */
    if (closing->outer != closing->io) {
        io_of_task(closing->task)->closing_io = closing->io;
        override_call(task_scheduler(closing->task), HOOK_IO_CLOSE, 1, &closing->io);
    }
    return closing->close(closing->io);
}

static VALUE
closing_end(VALUE argument)
{
    const struct closing *closing = (struct closing *)argument;

    io_of_task(closing->task)->closing_io = closing->outer == closing->io ? Qfalse : closing->outer;
    timeouts_stop_sparing(closing->task, closing->spared_until);
    return Qnil;
}

VALUE
rb_builtin_scheduler_io_close(VALUE io, VALUE (*close)(VALUE))
{
    struct scheduler *s = current_scheduler();
    struct task *task = current_task(s);
    VALUE scheduler = scheduler_object(s);

    /* An overdue Timeout must not cut the flush short: in a thread, it would have struck before this call. */
    struct closing closing = {task, io, close, io_of_task(task)->closing_io, timeouts_spare(task)};
    VALUE result = rb_ensure(closing_run, (VALUE)&closing, closing_end, (VALUE)&closing);
    RB_GC_GUARD(scheduler);
    return result;
}

static inline bool
close_under_way_p(const struct task *task)
{
    return io_of_task(task)->closing_io;
}

/* The hook itself. */
static void
close_from_hook(struct scheduler *s, VALUE io)
{
    if (rb_builtin_scheduler_current_p()) io_of_task(current_task(s))->closing_io = io;
    rb_io_close(io);
}
