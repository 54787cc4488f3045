/* Reporting a fiber that keeps the thread too long. */

static VALUE
stall_write(VALUE report)
{
    rb_write_error_str(report);
    return Qnil;
}

/* $stderr is broken, or another task has its lock. That is no fault of this fiber's. */
static VALUE
stall_write_plainly(VALUE report, VALUE error)
{
    return RBOOL(fwrite(RSTRING_PTR(report), RSTRING_LEN(report), 1, stderr));
}

static VALUE
stall_print(VALUE report)
{
    return rb_rescue(stall_write, report, stall_write_plainly, report);
}

static VALUE
stall_print_blocking(VALUE report)
{
    return rb_fiber_task_blocking(stall_print, report);
}

static VALUE
stall_end(VALUE task)
{
    ((struct task *)task)->must_not_switch = false;
    return Qnil;
}

/* The fiber may be anywhere, so no other may run meanwhile. */
static void
stall_report(struct scheduler *s, rb_hrtime_t held)
{
    rb_execution_context_t *ec = GET_EC();
    VALUE report = rb_sprintf("%"PRIsVALUE" has held the thread for %.3f s (stall_threshold is %g s):\n",
                              rb_any_to_s(task_fiber(s->current)), hrtime2double(held), hrtime2double(s->ticker->alarm));
    VALUE error = VM_ERRINFO(ec);
    int number = errno;

    describe_backtrace(report, ec, 0);
    s->current->must_not_switch = true;
    rb_ensure(stall_print_blocking, report, stall_end, (VALUE)s->current);
    VM_ERRINFO(ec) = error;
    errno = number;
}

/*
 *  call-seq:
 *    stall_threshold = seconds or nil
 *
 *  Reports to <tt>$stderr</tt>, with a backtrace, each time that a scheduled
 *  fiber runs for longer than +seconds+ without waiting. +nil+, the default,
 *  turns that off.
 */
static VALUE
scheduler_set_stall_threshold(VALUE self, VALUE seconds)
{
    rb_hrtime_t threshold = period_from_setting(seconds, "stall threshold");
    struct scheduler *s = open_scheduler(self);

    ticker_get(s)->on_alarm = stall_report;
    ticker_set(s, &s->ticker->alarm, threshold);
    return seconds;
}

/*
 *  call-seq:
 *    stall_threshold -> float or nil
 *
 *  Returns what #stall_threshold= set.
 */
static VALUE
scheduler_stall_threshold(VALUE self)
{
    const struct ticker *ticker = initialized_scheduler(self)->ticker;

    return period_to_setting(ticker ? ticker->alarm : 0);
}

static void
Init_scheduler_stall(VALUE cScheduler)
{
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
    cScheduler = rb_define_class_under(cFiber, "BuiltinScheduler", rb_cObject);
#endif
    rb_define_method(cScheduler, "stall_threshold=", scheduler_set_stall_threshold, 1);
    rb_define_method(cScheduler, "stall_threshold", scheduler_stall_threshold, 0);
}
