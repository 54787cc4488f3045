/* Installing, running and closing. */

static void
scheduler_mark(void *pointer)
{
    struct api_layer *api = pointer;
    const struct scheduler *s = &api->core;

    rb_gc_mark(s->self);
    rb_gc_mark(s->front);
    rb_gc_mark(s->hooks.klass);
    rb_gc_mark(api->first_failure);
    rb_gc_mark(api->later_failures);
    rb_gc_mark(api->error_handler); /* api/join.c */
    rb_gc_mark(api->exit_error); /* api/exit.c */
    group_mark_host(&api->groups.main); /* api/group.c */
    if (s->thread) tasks_mark(s);
}

/* A proxy that stands in its place may let go of it. */
void
rb_builtin_scheduler_mark(const rb_thread_t *th)
{
    rb_gc_mark(vm_scheduler(th)->self);
}

static void
scheduler_free(void *pointer)
{
    struct api_layer *api = pointer;
    struct scheduler *s = &api->core;

    ticker_free(s); /* core/ticker.c */
    if (s->backend) phase_discard(s);
    timeouts_free(s); /* core/timeout.c */
    io_layer_free(&api->io); /* io/descriptor.c */
    if (api->blocking.child_lines) st_free_table(api->blocking.child_lines); /* blocking/child.c */
    if (api->blocking.slow_calls) st_free_table(api->blocking.slow_calls); /* blocking/slow_call.c */
    rb_darray_free(s->timers);
    rb_darray_free(s->timer_records);
    rb_pool_inbox_free(s->inbox);
    xfree(api);
}

static size_t
scheduler_memsize(const void *pointer)
{
    const struct api_layer *api = pointer;
    size_t size = sizeof(*api) + rb_darray_capa(api->core.timers) * sizeof(struct timer) + rb_darray_capa(api->core.timer_records) * sizeof(struct timer_record);

    size += io_layer_memsize(&api->io); /* io/descriptor.c */
    return size;
}

static const rb_data_type_t scheduler_type = {
    "builtin_scheduler",
    {scheduler_mark, scheduler_free, scheduler_memsize,},
    0, 0, RUBY_TYPED_FREE_IMMEDIATELY
};

static VALUE cScheduler;

static VALUE
scheduler_allocate(VALUE klass)
{
    struct api_layer *api;
    VALUE self = TypedData_Make_Struct(klass, struct api_layer, &scheduler_type, api);
    struct scheduler *s = &api->core;

    s->self = s->front = self;
    s->unused_timer = NO_TIMER;
    s->next_trim = NO_DEADLINE;
    s->callbacks.mark_task = task_mark_scheduled;
    task_initialize(&s->main, s, NULL);
    ccan_list_head_init(&s->ready);
    ccan_list_head_init(&s->live);
    ccan_list_head_init(&s->unused_timeouts); /* core/timeout.c */
    ccan_list_head_init(&api->draining);
    groups_initialize(&api->groups); /* api/group.c */
    io_layer_initialize(s, &api->io); /* io/descriptor.c */
    s->blocking = &api->blocking; /* blocking/blocking.h */
    if (!(s->inbox = rb_pool_inbox_new())) rb_memerror();
    return self;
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
    if (s->current != &s->main) rb_raise(eFiberError, "can't %s the scheduler from a fiber that it runs", action);
}

/* NULL if it is some other scheduler. */
static struct scheduler *
installable_scheduler(VALUE scheduler)
{
    if (!rb_typeddata_is_instance_of(scheduler, &scheduler_type)) return NULL;

    struct scheduler *s = open_scheduler(scheduler);
    if (s->thread) rb_raise(eFiberError, "scheduler belongs to another thread");
    return s;
}

/* Raises unless the thread may change to `scheduler`. Returns false if it has that already. */
bool
rb_builtin_scheduler_check_change(VALUE scheduler)
{
    const struct scheduler *s = current_scheduler();

    if (s && s->front == scheduler) return false;

    installable_scheduler(scheduler);
    if (s) scheduler_check_main(s, "close");
    return true;
}

void
rb_builtin_scheduler_thread_failed(rb_thread_t *th)
{
    api_of(vm_scheduler(th))->thread_failed = true;
}

bool
rb_builtin_scheduler_reserved_fd_p(int fd)
{
    return rb_backend_owns_p(fd);
}

/* Returns false if `deadline` came first. */
static bool
scheduler_drain_until(struct scheduler *s, rb_hrtime_t deadline)
{
    while (!scheduler_drained_p(s)) {
        struct task_wait wait = wait_new_event(s, "fibers", Qnil, deadline);

        background_dismiss(s); /* api/background.c */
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

#include "scheduler/api/exit.c"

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
    if (!open_scheduler(self)->thread) return Qnil;

    struct scheduler *s = own_scheduler(self);
    scheduler_check_main(s, "run");
    scheduler_drain((VALUE)s);
    return Qnil;
}

/* Returns false if it has stopped waiting for them. */
static VALUE
scheduler_cancel_all(VALUE argument)
{
    struct scheduler *s = (struct scheduler *)argument;
    struct task *task;

    api_of(s)->cancelled_up_to = s->stats.started;
    ccan_list_for_each(&s->live, task, live_node) {
        if (cancel_requested_p(task) && !s->aborting) continue; /* api/cancel.c */

        /* One that was killed before is in its ensure blocks already. */
        if (!task_kill(task) && (task->life != TASK_KILLED || s->aborting)) task_interrupt(task, RUBY_FATAL_TASK_KILLED);
    }
    if (!exit_await_ensure(s)) return Qfalse; /* api/exit.c */
    return scheduler_drain(argument);
}

/* Kills the tasks that are left and closes. Each must unwind, since the VM's wait
 * queues point into its stack. `state` is the tag of the exception that is under
 * way, if any; returns the tag to go on with, errinfo set to match. */
static int
scheduler_shut_down(struct scheduler *s, int state)
{
    rb_execution_context_t *ec = GET_EC();
    VALUE error = VM_ERRINFO(ec);

    /* api/group.c */
    while (!phase_closed_p(s)) {
        int interruption;

        VM_ERRINFO(ec) = Qnil;
        rb_protect(groups_give_up_dropped, (VALUE)s, &interruption);
        if (!interruption) break;

        state = interruption;
        error = VM_ERRINFO(ec);
    }

    for (bool interrupted = false; s->live_count;) {
        int interruption;

        if (exit_postponed_p(s)) break; /* api/exit.c */
        phase_escalate(s, interrupted);
        VM_ERRINFO(ec) = Qnil;
        rb_protect(scheduler_cancel_all, (VALUE)s, &interruption);
        if (!interruption || phase_closed_p(s)) continue;

        /* A deadlock among the ensure blocks must not hide why they ran. */
        interrupted = true;
        if (interruption == TAG_RAISE && RTEST(rb_obj_is_kind_of(VM_ERRINFO(ec), rb_eFatal))) continue;
        state = interruption;
        error = VM_ERRINFO(ec);
    }

    if (!phase_closed_p(s) && !s->live_count) {
        rb_fiber_task_trim_stacks(SIZE_MAX);
        while (rb_fiber_task_unmap_stacks()) continue; /* vm/stack_size.c */
        s->next_trim = NO_DEADLINE;
        s->trim_left = 0;
        phase_detach(s, false);
    }
    VM_ERRINFO(ec) = error;
    return state;
}

/* The thread's scheduler becomes `scheduler`, which may be of any kind. Core gives
 * nil after closing ours, in case an override of #close never came to it. */
void
rb_builtin_scheduler_set(VALUE scheduler)
{
    struct scheduler *s = installable_scheduler(scheduler);
    int state = NIL_P(scheduler) ? scheduler_shut_down(current_scheduler(), 0) : 0;

    if (state) rb_jump_tag(state);
    if (s) phase_install(s, GET_THREAD(), scheduler);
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

    if (!s->thread) phase_close_unused(s);
    if (phase_closed_p(s)) return Qnil;

    scheduler_check_main(own_scheduler(self), "close");

    bool ending = api_of(s)->thread_failed || VM_DYING(s->thread);
    bool failing = ending && !scheduler_exiting_well_p(VM_ERRINFO(GET_EC()));

    groups_drop(s); /* api/group.c */
    if (!ending) rb_protect(scheduler_drain, (VALUE)s, &state);
    state = scheduler_shut_down(s, state);
    if (state) rb_jump_tag(state);

    VALUE error = failing ? Qnil : failure_first_uncollected(s);
    failures_forgive(s);
    if (NIL_P(error)) return Qnil;

    VM_ERRINFO(GET_EC()) = Qnil; /* the exit is not its cause */
    error = exit_disarm(s, error); /* api/exit.c */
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
Init_scheduler_class(VALUE cFiber)
{
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
#endif
    cScheduler = rb_define_class_under(cFiber, "BuiltinScheduler", rb_cObject);
    rb_define_alloc_func(cScheduler, scheduler_allocate);
    rb_define_method(cScheduler, "initialize", scheduler_initialize, 0);
    rb_define_method(cScheduler, "initialize_copy", scheduler_initialize_copy, 1);
    rb_define_method(cScheduler, "backend", scheduler_backend, 0);
    rb_define_method(cScheduler, "run", scheduler_run, 0);
    rb_define_method(cScheduler, "close", scheduler_close, 0);
    rb_define_method(cScheduler, "closed?", scheduler_closed_p, 0);
    rb_define_method(cScheduler, "scheduler_close", scheduler_scheduler_close, 0);
    rb_define_method(cScheduler, "fiber", scheduler_fiber, -1); /* in fiber.c */
}
