/* The setting for core/slice.c. */

/*
 *  call-seq:
 *    time_slice = seconds or nil
 *
 *  A fiber that has run for +seconds+ without waiting gives way, wherever a thread
 *  could. So does the main program. Fibers that IO or a timer has woken go first.
 *  Timeout, Fiber#raise and Fiber#kill then reach a fiber that computes, and other
 *  threads hand the GVL over within the same time.
 *
 *  Code inside Fiber.blocking, a trap handler, a finalizer or a trace hook is never
 *  preempted. +nil+, the default, turns it off. With it on, shared state needs the
 *  locks that it would need with threads.
 */
static VALUE
scheduler_set_time_slice(VALUE self, VALUE seconds)
{
    rb_hrtime_t period = period_from_setting(seconds, "time slice");
    struct scheduler *s = open_scheduler(self);

    ticker_set(s, &ticker_get(s)->slice, period);
    return seconds;
}

/*
 *  call-seq:
 *    time_slice -> float or nil
 *
 *  Returns what #time_slice= set.
 */
static VALUE
scheduler_time_slice(VALUE self)
{
    const struct scheduler *s = initialized_scheduler(self);

    return period_to_setting(s->ticker ? s->ticker->slice : 0);
}

static void
Init_scheduler_time_slice(VALUE cScheduler)
{
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
    cScheduler = rb_define_class_under(cFiber, "BuiltinScheduler", rb_cObject);
#endif
    rb_define_method(cScheduler, "time_slice=", scheduler_set_time_slice, 1);
    rb_define_method(cScheduler, "time_slice", scheduler_time_slice, 0);
}
