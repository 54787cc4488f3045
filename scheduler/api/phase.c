/* From a Ruby object to its scheduler, and that one's way on and off a thread. */

/* Returns false, with errno set, if there is no event queue to be had. */
static bool
phase_attach(struct scheduler *s, rb_thread_t *th, VALUE front)
{
    VM_ASSERT(!s->backend && !vm_scheduler(th));
    s->backend = rb_backend_open();
    if (!s->backend && rb_gc_for_fd(errno)) s->backend = rb_backend_open();
    if (!s->backend) return false;

    rb_pool_inbox_notify(s->inbox, loop_wake_backend, s->backend);
    s->main.base = vm_root(th);
    if (!s->main.wait) s->main.ec = s->main.base;
    s->main.locals.identity = th; /* api/identity.c */
    vm_set_task(s->main.base, &s->main);
    for (const struct task_wait *wait = s->main.wait; wait; wait = wait->outer) vm_set_task(wait->ec, &s->main);

    s->current = &s->main;
    s->thread = th;
    s->front = VM_FRONT(th) = front;
    api_of(s)->phase = PHASE_OPEN;
    vm_set_scheduler(th, s);
    RUBY_ATOMIC_SIZE_INC(ruby_builtin_scheduler_count);
    ticker_start(s); /* core/ticker.c */
    return true;
}

/* After this, nothing in the VM leads to `s`. */
static void
phase_detach(struct scheduler *s, bool forked)
{
    rb_thread_t *th = s->thread;

    VM_ASSERT(!s->live_count && s->current == &s->main);
    ticker_stop(s, forked); /* core/ticker.c */

    /* A trap handler may be doing this in the middle of a wait. */
    for (struct task_wait *wait = s->main.wait; wait; wait = wait->outer) {
        wait_unregister(s, wait);
        vm_set_task(wait->ec, NULL);
        if (wait->kind > WAIT_SLEEP) wait->state = WAIT_WOKEN;
    }
    task_dequeue(s, &s->main);
    vm_set_task(s->main.base, NULL);
    timeouts_release(&s->main); /* core/timeout.c */
    rb_thread_task_move_mutexes(vm_mutexes(th), &s->suspended_mutexes);
    io_layer_detach(s); /* io/descriptor.c */

    rb_pool_inbox_notify(s->inbox, NULL, NULL);
    rb_backend_close(s->backend, forked);
    s->backend = NULL;
    s->aborting = s->main_interrupted = false;

    api_of(s)->phase = PHASE_CLOSED;
    vm_set_scheduler(th, NULL);
    VM_FRONT(th) = Qnil;
    RUBY_ATOMIC_SIZE_DEC(ruby_builtin_scheduler_count);
}

/* It is being freed, and was installed too late to be closed: by a hook on a thread
 * that has ended since, or by a finalizer at exit. Its thread may be freed already. */
static void
phase_discard(struct scheduler *s)
{
    if (current_scheduler() == s) {
        vm_set_scheduler(s->thread, NULL);
        VM_FRONT(s->thread) = Qnil;
    }
    rb_pool_inbox_notify(s->inbox, NULL, NULL);
    rb_backend_close(s->backend, false);
    RUBY_ATOMIC_SIZE_DEC(ruby_builtin_scheduler_count);
}

static void
phase_install(struct scheduler *s, rb_thread_t *th, VALUE front)
{
    unsigned int proxy_hooks = front == s->self ? 0 : override_survey(front);

    if (th == GET_THREAD()) rb_fiber_current(); /* gives the root fiber its object */
    if (s->thread || vm_scheduler(th)) return;  /* the proxy's code has got there first */

    override_reset(s, proxy_hooks);
    if (!phase_attach(s, th, front)) rb_sys_fail(ruby_backend_name);
}

/* api/exit.c */
static struct scheduler *phase_last_proxied; /* on the main thread; it may have been collected since */

/* A scheduler behind a proxy learns that it is installed when the proxy first calls it. */
static void
phase_notice_proxy(struct scheduler *s, rb_thread_t *th)
{
    VALUE front = VM_FRONT(th);

    if (api_of(s)->phase != PHASE_INITIALIZED || NIL_P(front) || vm_scheduler(th) || !vm_called_through_p(GET_EC(), front)) return;

    phase_install(s, th, front);
    if (vm_main_thread_p(th)) phase_last_proxied = s; /* api/exit.c */
}

static void
phase_initialize(struct scheduler *s)
{
    if (api_of(s)->phase == PHASE_ALLOCATED) api_of(s)->phase = PHASE_INITIALIZED;
}

/* For one that was never installed. */
static void
phase_close_unused(struct scheduler *s)
{
    VM_ASSERT(!s->thread);
    api_of(s)->phase = PHASE_CLOSED;
}

/* Goes on to the next and harsher way of ending the tasks, or at once to the last. */
static void
phase_escalate(struct scheduler *s, bool abort)
{
    struct api_layer *api = api_of(s);

    VM_ASSERT(PHASE_OPEN <= api->phase && api->phase < PHASE_CLOSED);
    api->phase = abort || api->phase == PHASE_ABORTING ? PHASE_ABORTING : api->phase + 1;
    s->aborting = api->phase == PHASE_ABORTING;
}

/* api/exit.c */
static void
phase_relent(struct scheduler *s)
{
    VM_ASSERT(s->backend);
    api_of(s)->phase = PHASE_OPEN;
    s->aborting = false;
    VM_FRONT(s->thread) = s->front;
}

static inline bool
phase_cancelling_p(struct scheduler *s)
{
    return api_of(s)->phase >= PHASE_CANCELLING;
}

static inline bool
phase_admits_tasks_p(struct scheduler *s)
{
    return api_of(s)->phase < PHASE_SWEEPING;
}

static inline bool
phase_closed_p(struct scheduler *s)
{
    return api_of(s)->phase == PHASE_CLOSED;
}

static struct scheduler *
initialized_scheduler(VALUE self)
{
    struct scheduler *s = RTYPEDDATA_DATA(self);

    if (api_of(s)->phase == PHASE_ALLOCATED) rb_raise(eFiberError, "uninitialized scheduler");
    phase_notice_proxy(s, GET_THREAD());
    return s;
}

static struct scheduler *
open_scheduler(VALUE self)
{
    struct scheduler *s = initialized_scheduler(self);

    if (phase_closed_p(s)) rb_raise(eFiberError, "closed scheduler");
    return s;
}

/* For what any thread may do. */
static struct scheduler *
installed_scheduler(VALUE self)
{
    struct scheduler *s = open_scheduler(self);

    if (!s->thread) rb_raise(eFiberError, "scheduler is not installed; pass it to Fiber.set_scheduler first");
    return s;
}

/* For what only its own thread may do. */
static inline struct scheduler *
own_scheduler(VALUE self)
{
    struct scheduler *s = RTYPEDDATA_DATA(self);

    if (UNLIKELY(s != current_scheduler()) && installed_scheduler(self) != current_scheduler()) rb_raise(eFiberError, "scheduler belongs to another thread");
    return s;
}

/* Closing waits only for those that it has killed. The live list is in order of starting. */
static inline bool
scheduler_drained_p(struct scheduler *s)
{
    const struct task *oldest = ccan_list_top(&s->live, struct task, live_node);

    return !oldest || (phase_cancelling_p(s) && oldest->serial > api_of(s)->cancelled_up_to);
}
