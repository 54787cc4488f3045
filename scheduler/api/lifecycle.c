/* Installing, running and closing. */

static inline struct api_points *
api_points(void)
{
    return &api_extras;
}

static void
api_mark(struct scheduler *s, struct task *task)
{
    rb_gc_mark(failure_of(task)->error);
    if (!task_main_p(task)) return;

    rb_gc_mark(api_of(s)->first_failure);
    rb_gc_mark(api_of(s)->later_failures);
    rb_gc_mark(api_of(s)->exit_error);
}

/* Makes whoever waits for the tasks to end look again. */
static void
scheduler_recheck_drained(struct scheduler *s)
{
    line_wake_all(&api_of(s)->draining);
}

static void
api_task_done(struct scheduler *s, struct task *task)
{
    if (scheduler_drained_p(s)) scheduler_recheck_drained(s);
}

static void
api_forked(struct scheduler *s, struct task *survivor)
{
    line_disband(&api_of(s)->draining, false);
    failures_forgive(s);
}

static void
api_initialize(struct scheduler *s)
{
    ccan_list_head_init(&api_of(s)->draining);
    scheduler_observe(s, MOMENT_INSTALLED, phase_installed);
    scheduler_observe(s, MOMENT_REMOVED, phase_removed);
    scheduler_observe(s, MOMENT_FORKED, api_forked);
    scheduler_observe(s, MOMENT_MARKING, api_mark);
    scheduler_observe(s, MOMENT_TASK_DONE, api_task_done);
}

static VALUE
scheduler_allocate(VALUE klass)
{
    static const struct scheduler_policy policy = {failure_of_block, failure_of_clean_up};

    return scheduler_new(klass, &policy);
}

VALUE
rb_builtin_scheduler_new(void)
{
    return rb_class_new_instance(0, NULL, cScheduler);
}

/*
 *  call-seq:
 *    Fiber::BuiltinScheduler.new -> scheduler
 *
 *  Returns a scheduler for Fiber.set_scheduler. It belongs to the thread that
 *  installs it, and holds no descriptor until then.
 */
static VALUE
scheduler_initialize(VALUE self)
{
    phase_initialize(RTYPEDDATA_DATA(self));
    return self;
}

/* :nodoc: */
static VALUE
scheduler_initialize_copy(VALUE self, VALUE other)
{
    rb_raise(rb_eTypeError, "can't copy %"PRIsVALUE, rb_obj_class(self));
    UNREACHABLE_RETURN(Qnil);
}

static void
scheduler_check_main(const struct scheduler *s, const char *action)
{
    if (current_task(s) != main_task(s)) rb_raise(eFiberError, "can't %s the scheduler from a fiber that it runs", action);
}

/* NULL if it is some other scheduler. */
static struct scheduler *
installable_scheduler(VALUE scheduler)
{
    if (!scheduler_of(scheduler)) return NULL;

    struct scheduler *s = open_scheduler(scheduler);
    if (scheduler_thread(s)) rb_raise(eFiberError, "scheduler belongs to another thread");
    return s;
}

/* Raises unless the thread may change to `scheduler`. Returns false if it has that already. */
bool
rb_builtin_scheduler_check_change(VALUE scheduler)
{
    const struct scheduler *s = current_scheduler();

    if (s && scheduler_front(s) == scheduler) return false;

    installable_scheduler(scheduler);
    if (s) scheduler_check_main(s, "close");
    return true;
}

void
rb_builtin_scheduler_thread_failed(rb_thread_t *th)
{
    api_of(vm_scheduler(th))->thread_failed = true;
}

/* Returns false if `deadline` came first. */
static bool
scheduler_drain_until(struct scheduler *s, rb_hrtime_t deadline)
{
    while (!scheduler_drained_p(s)) {
        struct task_wait wait = wait_new_event(s, "fibers", Qnil, deadline);

        if (api_extras.draining) api_extras.draining(s);
        if (wait_among(&api_of(s)->draining, &wait) == WAIT_TIMED_OUT) return false;
    }
    return true;
}

static VALUE
scheduler_drain(VALUE argument)
{
    return RBOOL(scheduler_drain_until((struct scheduler *)argument, NO_DEADLINE));
}

/* A plain `exit` ends the tasks, but is no failure that would hide theirs. */
static bool
scheduler_exiting_well_p(VALUE error)
{
    return RB_TYPE_P(error, T_OBJECT) && RTEST(rb_obj_is_kind_of(error, rb_eSystemExit)) && rb_attr_get(error, rb_intern("status")) == INT2FIX(EXIT_SUCCESS);
}

/* Ruby kills the other threads only after the at_exit handlers, and an ensure block may be
 * waiting for one to end. So if there are threads, the handlers wait only this long for it. */
#define ENSURE_GRACE RB_HRTIME_PER_SEC

/* The tasks have been killed. Returns false if the handlers are to go ahead without them. */
static bool
exit_await_ensure(struct scheduler *s)
{
    struct api_layer *api = api_of(s);

    if (api->exit_stage != EXIT_BEFORE_HANDLERS && api->exit_stage != EXIT_AFTER_HANDLERS) return true;
    if (rb_thread_alone() || (!api->ensure_overdue && scheduler_drain_until(s, deadline_after(ENSURE_GRACE)))) return true;

    api->ensure_overdue = true;
    if (api->exit_stage == EXIT_BEFORE_HANDLERS) return false;

    /* Poll while those threads end, since Ruby does not look for a deadlock when the last one does. */
    rb_thread_task_kill_others(scheduler_thread(s));
    while (!rb_thread_alone() && !scheduler_drain_until(s, deadline_after(PROBE_INTERVAL))) continue;
    return true;
}

static bool
exit_postponed_p(struct scheduler *s)
{
    return api_of(s)->exit_stage == EXIT_BEFORE_HANDLERS && api_of(s)->ensure_overdue;
}

/* A fiber's uncollected SignalException must not end the process by that signal. */
static VALUE
exit_disarm(struct scheduler *s, VALUE error)
{
    enum exit_stage stage = api_of(s)->exit_stage;

    if (!RTEST(rb_obj_is_kind_of(error, rb_eSignal)) || (stage != EXIT_BEFORE_HANDLERS && stage != EXIT_AFTER_HANDLERS)) return error;

    VALUE wrapper = rb_exc_new_cstr(eFiberError, "a scheduled fiber ended with an error that nobody collected");
    rb_ivar_set(wrapper, rb_intern("cause"), error);
    return wrapper;
}

/*
 *  call-seq:
 *    run -> nil
 *
 *  Runs the scheduled fibers until all have ended. The scheduler stays open.
 *  If a signal or Thread#raise ends this call, the fibers stay as they are.
 */
static VALUE
scheduler_run(VALUE self)
{
    if (!scheduler_thread(open_scheduler(self))) return Qnil;

    struct scheduler *s = own_scheduler(self);
    scheduler_check_main(s, "run");
    scheduler_drain((VALUE)s);
    return Qnil;
}

/* Kills the tasks and waits for them. Returns false if it has stopped waiting. */
static VALUE
scheduler_cancel_all(VALUE argument)
{
    struct scheduler *s = (struct scheduler *)argument;
    struct task *task;

    api_of(s)->cancelled_up_to = last_task_serial(s);
    EACH_TASK(s, task) {
        if (api_extras.ending_p && api_extras.ending_p(task) && !scheduler_aborting_p(s)) continue;

        /* One that was killed before is in its ensure blocks already. */
        if (!task_kill(task) && (task_life(task) != TASK_KILLED || scheduler_aborting_p(s))) task_interrupt(task, RUBY_FATAL_TASK_KILLED);
    }
    if (!exit_await_ensure(s)) return Qfalse;
    return scheduler_drain(argument);
}

/* Kills the tasks that are left and closes. Each must unwind, since the VM's wait
 * queues point into its stack. `state` is the tag of the exception that is under
 * way, if any; returns the tag to go on with, errinfo set to match. */
static int
scheduler_shut_down(struct scheduler *s, int state)
{
    rb_execution_context_t *ec = GET_EC();
    VALUE error = vm_errinfo(ec);

    while (api_extras.shutting_down && !phase_closed_p(s)) {
        int interruption;

        vm_set_errinfo(ec, Qnil);
        rb_protect(api_extras.shutting_down, (VALUE)s, &interruption);
        if (!interruption) break;

        state = interruption;
        error = vm_errinfo(ec);
    }

    for (bool interrupted = false; live_task_count(s);) {
        int interruption;

        if (exit_postponed_p(s)) break;
        phase_escalate(s, interrupted);
        vm_set_errinfo(ec, Qnil);
        rb_protect(scheduler_cancel_all, (VALUE)s, &interruption);
        if (!interruption || phase_closed_p(s)) continue;

        /* A deadlock among the ensure blocks must not hide why they ran. */
        interrupted = true;
        if (interruption == TAG_RAISE && RTEST(rb_obj_is_kind_of(vm_errinfo(ec), rb_eFatal))) continue;
        state = interruption;
        error = vm_errinfo(ec);
    }

    if (!phase_closed_p(s) && !live_task_count(s)) {
        loop_trim_all_stacks(s);
        scheduler_uninstall(s);
    }
    vm_set_errinfo(ec, error);
    return state;
}

/* :nodoc: */
static VALUE
scheduler_builtin_scheduler(VALUE self)
{
    return self;
}

/* The thread's scheduler is about to become `front`, which may be of any kind. The VM gives
 * nil after closing ours, in case an override of #close never came to it. */
void
rb_builtin_scheduler_set(VALUE front)
{
    if (NIL_P(front)) {
        int state = scheduler_shut_down(current_scheduler(), 0);

        if (state) rb_jump_tag(state);
    }
    else if (scheduler_of(front)) {
        phase_install(installable_scheduler(front), front);
    }
    else {
        /* A delegator passes this call on. Any other proxy is noticed at its first hook: phase_notice_proxy. */
        struct scheduler *s = rb_respond_to(front, rb_intern("builtin_scheduler")) ? scheduler_of(rb_funcall(front, rb_intern("builtin_scheduler"), 0)) : NULL;

        if (s && phase_unused_p(s)) phase_install(s, front);
    }
}

/* Makes a task for the block of the running method. It must be launched before anything else runs. */
static struct task *
scheduler_new_task(struct scheduler *s, int argc, const VALUE *argv, int kw_splat)
{
    if (!phase_admits_tasks_p(s)) rb_raise(eFiberError, "scheduler is closing");
    return task_new(s, rb_block_proc(), argc, argv, kw_splat);
}

/*
 *  call-seq:
 *    fiber(*arguments) {|*arguments| ... } -> fiber
 *
 *  Runs the block in a new non-blocking fiber, up to its first wait, and
 *  returns that fiber. This is what Fiber.schedule does.
 */
static VALUE
scheduler_fiber(int argc, VALUE *argv, VALUE self)
{
    struct scheduler *s = own_scheduler(self);

    task_pace(s);
    return task_launch(scheduler_new_task(s, argc, argv, rb_keyword_given_p()));
}

/*
 *  call-seq:
 *    close -> nil
 *
 *  Runs the scheduled fibers until all have ended, and removes the scheduler
 *  from its thread. Then raises the first error that ended a fiber and that
 *  nobody collected. Closing it again does nothing.
 *
 *  If the thread is ending by an exception or Thread#kill, or one comes
 *  meanwhile, the fibers are killed instead. Their +ensure+ blocks run and may
 *  wait, unless one more exception comes.
 */
static VALUE
scheduler_close(VALUE self)
{
    struct scheduler *s = initialized_scheduler(self);
    int state = 0;

    if (!scheduler_thread(s)) phase_close_unused(s);
    if (phase_closed_p(s)) return Qnil;

    scheduler_check_main(own_scheduler(self), "close");

    bool ending = api_of(s)->thread_failed || vm_dying_p(scheduler_thread(s));
    bool failing = ending && !scheduler_exiting_well_p(vm_errinfo(GET_EC()));

    if (api_extras.closing) api_extras.closing(s);
    if (!ending) rb_protect(scheduler_drain, (VALUE)s, &state);
    state = scheduler_shut_down(s, state);
    if (state) rb_jump_tag(state);

    VALUE error = failing ? Qnil : failure_first_uncollected(s);
    failures_forgive(s);
    if (NIL_P(error)) return Qnil;

    vm_set_errinfo(GET_EC(), Qnil); /* the exit is not its cause */
    error = exit_disarm(s, error);
    rb_exc_raise(error);
    UNREACHABLE_RETURN(Qnil);
}

/*
 *  call-seq:
 *    scheduler_close -> nil
 *
 *  Calls #close. Ruby calls this when the thread ends or gets another scheduler.
 */
static VALUE
scheduler_scheduler_close(VALUE self)
{
    return rb_funcall(self, rb_intern("close"), 0);
}

/*
 *  call-seq:
 *    closed? -> true or false
 *
 *  Returns whether the scheduler has been closed.
 */
static VALUE
scheduler_closed_p(VALUE self)
{
    return RBOOL(phase_closed_p(initialized_scheduler(self)));
}

/*
 *  call-seq:
 *    backend -> :epoll or :kqueue
 *
 *  Returns the kernel interface that the scheduler waits with.
 */
static VALUE
scheduler_backend(VALUE self)
{
    initialized_scheduler(self);
    return ID2SYM(rb_intern(ruby_backend_name));
}

/*
 *  Document-class: Fiber::BuiltinScheduler
 *
 *  The fiber scheduler that comes with Ruby, on systems with epoll or kqueue.
 *  Code gives the same results in a scheduled fiber as in a thread, and
 *  whenever it waits, other fibers run.
 *
 *    Fiber.set_scheduler(:builtin)
 *    3.times {|i| Fiber.schedule { sleep(1); puts i } }
 *    # The program ends after one second, when the fibers have.
 *
 *  The fibers run while the main program waits, and when the thread ends.
 *
 *  An exception that ends a fiber is printed at once, and the others go on.
 *  Unless it is collected, #close raises it.
 *
 *  It has every hook of Fiber::Scheduler. Ruby calls them in C, but a subclass
 *  or a singleton method that overrides one is called as usual.
 */
static void
Init_scheduler_class(void)
{
    static const struct module module = {.scheduler_size = sizeof(struct api_layer), .task_size = sizeof(struct failure), .initialize = api_initialize};

    api_attachment = module_attach(&module);
    cFiber = rb_define_class("Fiber", rb_cObject);
    cScheduler = rb_define_class_under(cFiber, "BuiltinScheduler", rb_cObject);
    rb_define_alloc_func(cScheduler, scheduler_allocate);
    rb_define_method(cScheduler, "initialize", scheduler_initialize, 0);
    rb_define_method(cScheduler, "initialize_copy", scheduler_initialize_copy, 1);
    rb_define_method(cScheduler, "backend", scheduler_backend, 0);
    rb_define_method(cScheduler, "run", scheduler_run, 0);
    rb_define_method(cScheduler, "close", scheduler_close, 0);
    rb_define_method(cScheduler, "closed?", scheduler_closed_p, 0);
    rb_define_method(cScheduler, "scheduler_close", scheduler_scheduler_close, 0);
    rb_define_method(cScheduler, "fiber", scheduler_fiber, -1);
    rb_define_method(cScheduler, "builtin_scheduler", scheduler_builtin_scheduler, 0);
}
