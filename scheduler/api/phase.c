/* The phases of a scheduler's life, and the checks that its methods make on `self`. */

static void
phase_installed(struct scheduler *s, struct task *unused)
{
    api_of(s)->phase = PHASE_OPEN;
}

static void
phase_removed(struct scheduler *s, struct task *unused)
{
    api_of(s)->phase = PHASE_CLOSED;
}

static void
phase_install(struct scheduler *s, VALUE front)
{
    unsigned int proxy_hooks = front == scheduler_object(s) ? 0 : override_survey(front);

    rb_fiber_current(); /* gives the root fiber its object */
    if (scheduler_thread(s) || current_scheduler()) return; /* the proxy's own code has installed one meanwhile */

    override_reset(s, proxy_hooks);
    if (!scheduler_install(s, GET_THREAD(), front)) rb_sys_fail(ruby_backend_name);
}

static inline bool
phase_unused_p(const struct scheduler *s)
{
    return api_of(s)->phase == PHASE_INITIALIZED;
}

/* If we are called while the VM calls the thread's front, that is a proxy for us. So install behind it. */
static void
phase_notice_proxy(struct scheduler *s)
{
    rb_thread_t *th = GET_THREAD();

    if (phase_unused_p(s) && !NIL_P(vm_front(th)) && !vm_scheduler(th) && vm_calling_front_p(th)) phase_install(s, vm_front(th));
}

/* The current thread's built-in scheduler, or NULL. Calls #closed? on another front, in case that is a proxy. */
static inline struct scheduler *
scheduler_behind_front(void)
{
    rb_thread_t *th = GET_THREAD();

    if (vm_scheduler(th) || NIL_P(vm_front(th))) return vm_scheduler(th);

    vm_set_calling_front(th, true);
    rb_check_funcall(vm_front(th), rb_intern("closed?"), 0, NULL);
    vm_set_calling_front(th, false);
    return vm_scheduler(th);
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
    VM_ASSERT(!scheduler_thread(s));
    api_of(s)->phase = PHASE_CLOSED;
}

/* Goes on to the next and harsher way of ending the tasks, or at once to the last. */
static void
phase_escalate(struct scheduler *s, bool abort)
{
    struct api_layer *api = api_of(s);

    VM_ASSERT(PHASE_OPEN <= api->phase && api->phase < PHASE_CLOSED);
    api->phase = abort || api->phase == PHASE_ABORTING ? PHASE_ABORTING : api->phase + 1;
    scheduler_abort(s, api->phase == PHASE_ABORTING);
}

/* Closing has stopped halfway, and the scheduler is to serve again. */
static void
phase_reopen(struct scheduler *s)
{
    api_of(s)->phase = PHASE_OPEN;
    scheduler_abort(s, false);
    scheduler_reinstate(s);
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
    phase_notice_proxy(s);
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

    if (!scheduler_thread(s)) rb_raise(eFiberError, "scheduler is not installed; pass it to Fiber.set_scheduler first");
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

/* Whether no task is left to wait for. Closing waits only for those that it has killed, which are the oldest. */
static inline bool
scheduler_drained_p(struct scheduler *s)
{
    const struct task *oldest = next_task(s, NULL);

    return !oldest || (phase_cancelling_p(s) && task_serial(oldest) > api_of(s)->cancelled_up_to);
}
