/* Reporting a fiber that keeps the thread too long. */

#include "scheduler/extra/ticker/ticker.h"

struct stall {
    struct ticker_client client;
    rb_atomic_t reported; /* the last run that was reported */
    bool noticed;         /* by the worker, in the run that it is watching */
};

static struct attachment stall_attachment;

static inline struct stall *
stall_of(const struct scheduler *s)
{
    return scheduler_state(s, &stall_attachment);
}

static bool
stall_tick(struct ticker_client *client, const struct tick *tick)
{
    struct stall *stall = ccan_container_of(client, struct stall, client);
    bool before = stall->noticed;

    stall->noticed = tick->same_run && !tick->in_main && tick->held > client->period;
    if (before || !stall->noticed) return false;

    RUBY_VM_SET_INTERRUPT(vm_running(tick->thread));
    return true; /* it may be asleep in a blocking fiber */
}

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

/* The fiber may be anywhere, so no other may run meanwhile. */
static void
stall_report(struct scheduler *s, rb_hrtime_t held)
{
    rb_execution_context_t *ec = GET_EC();
    VALUE report = rb_sprintf("%"PRIsVALUE" has held the thread for %.3f s (stall_threshold is %g s):\n",
                              rb_any_to_s(task_fiber(current_task(s))), hrtime2double(held), hrtime2double(stall_of(s)->client.period));
    VALUE error = vm_errinfo(ec);
    int number = errno;

    describe_backtrace(report, ec, 0);
    rb_fiber_task_hold(VM_HELD_STRICTLY, stall_print, report);
    vm_set_errinfo(ec, error);
    errno = number;
}

static void
stall_check(struct scheduler *s, struct task *task)
{
    struct stall *stall = stall_of(s);
    rb_hrtime_t held = task_main_p(task) || stall->reported == ticker_run(s) ? 0 : ticker_run_time(s);

    if (held <= stall->client.period) return;

    stall->reported = ticker_run(s);
    stall_report(s, held);
}

static void
stall_observe(struct scheduler *s, void (*change)(struct scheduler *, enum moment, observer_t *))
{
    change(s, MOMENT_PAUSING, stall_check);
    change(s, MOMENT_CHECK, stall_check);
    change(s, MOMENT_INVITED_CHECK, stall_check);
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

    stall_observe(s, scheduler_ignore);
    stall_of(s)->client.tick = stall_tick;
    ticker_set(s, &stall_of(s)->client, threshold);
    if (threshold) stall_observe(s, scheduler_observe);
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
    return period_to_setting(stall_of(initialized_scheduler(self))->client.period);
}

static void
Init_scheduler_stall(void)
{
    static const struct module module = {.scheduler_size = sizeof(struct stall)};

    stall_attachment = module_attach(&module);
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
    cScheduler = rb_define_class_under(cFiber, "BuiltinScheduler", rb_cObject);
#endif
    rb_define_method(cScheduler, "stall_threshold=", scheduler_set_stall_threshold, 1);
    rb_define_method(cScheduler, "stall_threshold", scheduler_stall_threshold, 0);
}
