/* The setting for blocking/slow_call.c. */

/*
 *  call-seq:
 *    offload_threshold = seconds or nil
 *
 *  A C extension's function that has released the GVL for longer than +seconds+
 *  runs on a worker thread from then on, while the other fibers go on. One that
 *  comes with an unblock function always does. +nil+, the default, turns that off.
 *
 *  A library is unfit for this if it keeps state in the native thread between calls.
 *  Call such a one inside Fiber.blocking.
 */
static VALUE
scheduler_set_offload_threshold(VALUE self, VALUE seconds)
{
    rb_hrtime_t period = period_from_setting(seconds, "offload threshold");
    struct scheduler *s = open_scheduler(self);

    slow_call_set_threshold(s->blocking, period);
    return seconds;
}

/*
 *  call-seq:
 *    offload_threshold -> float or nil
 *
 *  Returns what #offload_threshold= set.
 */
static VALUE
scheduler_offload_threshold(VALUE self)
{
    const struct scheduler *s = initialized_scheduler(self);

    return period_to_setting(s->blocking->threshold);
}

static void
Init_scheduler_offload_threshold(VALUE cScheduler)
{
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
    cScheduler = rb_define_class_under(cFiber, "BuiltinScheduler", rb_cObject);
#endif
    rb_define_method(cScheduler, "offload_threshold=", scheduler_set_offload_threshold, 1);
    rb_define_method(cScheduler, "offload_threshold", scheduler_offload_threshold, 0);
}
