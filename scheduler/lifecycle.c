/* Installing, running and closing. */

static void
scheduler_free(void *pointer)
{
    struct scheduler *s = pointer;

    /* Only at exit, if a finalizer installed it. */
    if (s->phase >= PHASE_INSTALLED && s->phase != PHASE_CLOSED) ruby_builtin_scheduler_count = 0;

    rb_darray_for(s->descriptors, fd) xfree(rb_darray_get(s->descriptors, fd));
    rb_darray_free(s->descriptors);
    rb_darray_free(s->timers);
    rb_darray_free(s->timer_records);
    xfree(s->stall_watch);
    xfree(s);
}

static size_t
scheduler_memsize(const void *pointer)
{
    const struct scheduler *s = pointer;
    size_t size = sizeof(*s) + rb_darray_capa(s->descriptors) * sizeof(void *) +
        rb_darray_capa(s->timers) * sizeof(struct timer) + rb_darray_capa(s->timer_records) * sizeof(struct timer_record);

    rb_darray_for(s->descriptors, fd) size += rb_darray_get(s->descriptors, fd) ? sizeof(struct descriptor) : 0;
    return size;
}

/* Not write-barrier protected: collector.c relies on every GC marking it. */
static const rb_data_type_t scheduler_type = {
    "builtin_scheduler",
    {scheduler_mark, scheduler_free, scheduler_memsize,},
    0, 0, RUBY_TYPED_FREE_IMMEDIATELY
};

static VALUE
scheduler_allocate(VALUE klass)
{
    struct scheduler *s;
    VALUE self = TypedData_Make_Struct(klass, struct scheduler, &scheduler_type, s);

    s->self = self;
    s->unused_timer = NO_TIMER;
    s->next_trim = NO_DEADLINE;
    ccan_list_head_init(&s->ready);
    ccan_list_head_init(&s->live);
    ccan_list_head_init(&s->children);
    ccan_list_head_init(&s->finished_jobs);
    return self;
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
    struct scheduler *s = RTYPEDDATA_DATA(self);

    if (s->phase == PHASE_ALLOCATED) s->phase = PHASE_INITIALIZED;
    return self;
}

/* :nodoc: */
static VALUE
scheduler_initialize_copy(VALUE self, VALUE other)
{
    rb_raise(rb_eTypeError, "can't copy %"PRIsVALUE, rb_obj_class(self));
    UNREACHABLE_RETURN(Qnil);
}

void
rb_builtin_scheduler_check_installable(VALUE scheduler)
{
    if (open_scheduler(scheduler)->thread) rb_raise(eFiberError, "scheduler belongs to another thread");
}

void
rb_builtin_scheduler_install(VALUE scheduler)
{
    struct scheduler *s = RTYPEDDATA_DATA(scheduler);
    rb_thread_t *th = GET_THREAD();

    rb_fiber_current(); /* gives the root fiber its object */
    rb_builtin_scheduler_check_installable(scheduler);
    if (backend_open(&s->backend) < 0 && !(rb_gc_for_fd(errno) && backend_open(&s->backend) == 0)) rb_sys_fail(BACKEND_NAME);

    task_initialize(&s->main, s, rb_fiberptr_get_ec(th->root_fiber));
    fiber_set_task(s->main.base, &s->main);
    s->current = &s->main;
    s->thread = th;
    s->phase = PHASE_INSTALLED;
    th->builtin_scheduler = (struct rb_builtin_scheduler *)s;
    RUBY_ATOMIC_SIZE_INC(ruby_builtin_scheduler_count);
}

static void
scheduler_check_main(const struct scheduler *s, const char *action)
{
    if (s->current != &s->main) rb_raise(eFiberError, "can't %s the scheduler from a fiber that it runs", action);
}

void
rb_builtin_scheduler_check_removable(rb_thread_t *th)
{
    scheduler_check_main(scheduler_of_thread(th), "close");
}

void
rb_builtin_scheduler_thread_failed(rb_thread_t *th)
{
    scheduler_of_thread(th)->thread_failed = true;
}

static VALUE
scheduler_drain(VALUE argument)
{
    struct scheduler *s = (struct scheduler *)argument;

    while (!scheduler_drained_p(s)) wait_for(s, WAIT_RUN, Qnil, NO_DEADLINE);
    return Qnil;
}

static void
scheduler_trim_stacks(struct scheduler *s)
{
    while (rb_fiber_pool_trim(TRIM_BATCH)) continue;
    s->stacks_released = false;
    s->next_trim = NO_DEADLINE;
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
    if (!open_scheduler(self)->thread) return Qnil;

    struct scheduler *s = own_scheduler(self);
    scheduler_check_main(s, "run");
    return scheduler_drain((VALUE)s);
}

static VALUE
scheduler_cancel_all(VALUE argument)
{
    struct scheduler *s = (struct scheduler *)argument;
    struct task *task;

    ccan_list_for_each(&s->live, task, live_node) {
        s->cancelled_count += !task->cancelled;
        task->cancelled = true;
        /* One that was killed before is in its ensure blocks already. */
        if (!task->killed || s->phase == PHASE_ABORTING) task_interrupt(task, RUBY_FATAL_TASK_KILLED);
        task->killed = true;
    }
    return scheduler_drain(argument);
}

/* After this, nothing in the VM leads to `s`. */
static void
scheduler_detach(struct scheduler *s, bool forked)
{
    rb_thread_t *th = s->thread;

    /* A trap handler may be doing this in the middle of a wait. */
    for (struct task_wait *wait = s->main.wait; wait; wait = wait->outer) {
        wait_unregister(s, wait);
        fiber_set_task(wait->ec, NULL);
    }
    task_dequeue(s, &s->main);
    fiber_set_task(s->main.base, NULL);

    pthread_mutex_lock(&pool.lock);
    backend_close(&s->backend, forked);
    pthread_mutex_unlock(&pool.lock);

    s->phase = PHASE_CLOSED;
    th->builtin_scheduler = NULL;
    th->scheduler = Qnil;
    RUBY_ATOMIC_SIZE_DEC(ruby_builtin_scheduler_count);
}

/* Kills the fibers that are left and closes. Each must unwind, since the VM's
 * wait queues point into its stack. `state` is the tag of the exception that is
 * under way, if any; returns the tag to go on with, errinfo set to match. */
static int
scheduler_shut_down(struct scheduler *s, int state)
{
    rb_execution_context_t *ec = s->thread->ec;
    VALUE error = ec->errinfo;

    while (s->live_count) {
        int interruption;

        if (s->phase < PHASE_ABORTING) s->phase++;
        ec->errinfo = Qnil;
        rb_protect(scheduler_cancel_all, (VALUE)s, &interruption);
        if (!interruption || s->phase == PHASE_CLOSED) continue;

        /* A deadlock among the ensure blocks must not hide why they ran. */
        s->phase = PHASE_ABORTING;
        if (interruption == TAG_RAISE && RTEST(rb_obj_is_kind_of(ec->errinfo, rb_eFatal))) continue;
        state = interruption;
        error = ec->errinfo;
    }

    if (s->phase != PHASE_CLOSED) {
        observe(s, OBSERVE_CLOSING);
        scheduler_trim_stacks(s);
        scheduler_detach(s, false);
    }
    ec->errinfo = error;
    return state;
}

/* Core's last word, in case an override of #close never came to ours. */
void
rb_builtin_scheduler_uninstall(rb_thread_t *th)
{
    int state = scheduler_shut_down(scheduler_of_thread(th), 0);

    if (state) rb_jump_tag(state);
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

    if (!s->thread) s->phase = PHASE_CLOSED;
    if (s->phase == PHASE_CLOSED) return Qnil;

    scheduler_check_main(own_scheduler(self), "close");

    bool ending = s->thread_failed || s->thread->to_kill;
    if (!ending) rb_protect(scheduler_drain, (VALUE)s, &state);
    state = scheduler_shut_down(s, state);
    if (state) rb_jump_tag(state);

    VALUE error = ending ? Qnil : failure_first_uncollected(s);
    if (!NIL_P(error)) rb_exc_raise(error);
    return Qnil;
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
    return RBOOL(initialized_scheduler(self)->phase == PHASE_CLOSED);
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
    return ID2SYM(rb_intern(BACKEND_NAME));
}
