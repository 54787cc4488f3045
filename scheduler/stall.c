/* Reporting a fiber that keeps the thread too long.
 *
 * A worker watches a counter of runs. When it stands still, the worker
 * interrupts the thread, which reports where it is; so even a fiber that never
 * waits again is found. The worker goes away while no fiber runs.
 */

#define SHORTEST_TICK RB_HRTIME_PER_MSEC

struct stall_watch {
    struct job job;
    rb_thread_t *thread;
    double threshold;  /* in seconds; 0 when off */
    rb_hrtime_t tick;
    rb_hrtime_t since; /* when the current run began */
    bool submitted;
    bool reported;

    /* Shared with the worker. */
    rb_atomic_t run;   /* odd while a scheduled fiber runs */
    rb_atomic_t watching;
};

static void *
stall_watch_run(void *argument)
{
    struct stall_watch *watch = argument;
    struct timespec tick;

    for (rb_atomic_t before = RUBY_ATOMIC_LOAD(watch->run), run;; before = run) {
        if (nanosleep(rb_hrtime2timespec(&tick, &watch->tick), NULL) < 0 && !RUBY_ATOMIC_LOAD(watch->watching)) return NULL;
        if ((run = RUBY_ATOMIC_LOAD(watch->run)) != before) continue;

        if (run & 1) {
            rb_threadptr_interrupt(watch->thread);
            continue;
        }
        /* A fiber that starts just now has either seen this, or is seen here. */
        RUBY_ATOMIC_SET(watch->watching, 0);
        if (RUBY_ATOMIC_LOAD(watch->run) == run || RUBY_ATOMIC_EXCHANGE(watch->watching, 1)) return NULL;
    }
}

static void
stall_watch_stop(struct stall_watch *watch)
{
    RUBY_ATOMIC_SET(watch->watching, 0);
    if (watch->submitted) pool_stop(&watch->job);
    watch->submitted = false;
}

static void
stall_begin_run(struct scheduler *s, struct stall_watch *watch)
{
    watch->since = rb_hrtime_now();
    watch->reported = false;
    RUBY_ATOMIC_ADD(watch->run, 1 + (watch->run & 1));
    if (RUBY_ATOMIC_EXCHANGE(watch->watching, 1)) return;

    if (watch->submitted) pool_stop(&watch->job); /* it is on its way out */
    watch->thread = s->thread;
    watch->job = (struct job){.lane = LANE_WORK, .function = stall_watch_run, .data = watch};
    watch->submitted = pool_submit(&watch->job) == 0;
}

static VALUE
stall_print(VALUE report)
{
    rb_write_error_str(report);
    return Qnil;
}

static void
stall_check(struct scheduler *s, struct stall_watch *watch)
{
    if (!(watch->run & 1) || watch->reported) return;

    double held = hrtime2double(rb_hrtime_now() - watch->since);
    if (held <= watch->threshold) return;

    rb_execution_context_t *ec = s->thread->ec;
    VALUE report = rb_sprintf("%+"PRIsVALUE" has held the thread for %.3f s (stall_threshold is %g s):\n", task_fiber(s->current), held, watch->threshold);
    VALUE error = ec->errinfo;

    watch->reported = true;
    describe_backtrace(report, ec);
    /* A broken $stderr is no fault of this fiber's. */
    rb_rescue(stall_print, report, NULL, Qnil);
    ec->errinfo = error;
}

static void
stall_observe(struct scheduler *s, enum observation observation)
{
    struct stall_watch *watch = s->stall_watch;

    switch (observation) {
      case OBSERVE_RUNNING:
        if (s->current != &s->main) stall_begin_run(s, watch);
        break;
      case OBSERVE_INTERRUPT:
        stall_check(s, watch);
        break;
      case OBSERVE_PAUSING:
        stall_check(s, watch);
        RUBY_ATOMIC_ADD(watch->run, watch->run & 1);
        break;
      case OBSERVE_CLOSING:
        stall_watch_stop(watch);
        s->observer = NULL;
        break;
    }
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
    double threshold = NIL_P(seconds) ? 0 : NUM2DBL(seconds);

    if (!NIL_P(seconds) && !(threshold > 0 && isfinite(threshold))) rb_raise(rb_eArgError, "stall threshold must be a positive number of seconds, or nil");

    struct scheduler *s = open_scheduler(self);
    if (!s->stall_watch) s->stall_watch = ZALLOC(struct stall_watch);

    struct stall_watch *watch = s->stall_watch;
    double tick = threshold / 2 * (double)RB_HRTIME_PER_SEC;

    stall_watch_stop(watch);
    watch->threshold = threshold;
    watch->tick = tick < SHORTEST_TICK ? SHORTEST_TICK : (rb_hrtime_t)fmin(tick, RB_HRTIME_PER_SEC);
    watch->run = 0;
    s->observer = NIL_P(seconds) ? NULL : stall_observe;
    if (s->thread && (!s->current->wait || s->current->wait->state != WAIT_PENDING)) observe(s, OBSERVE_RUNNING);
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
    const struct stall_watch *watch = initialized_scheduler(self)->stall_watch;

    return watch && watch->threshold > 0 ? DBL2NUM(watch->threshold) : Qnil;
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
