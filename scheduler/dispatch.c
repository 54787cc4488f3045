/* From a Ruby object to a scheduler, and whether its hooks are still ours. */

static const rb_data_type_t scheduler_type;

size_t ruby_builtin_scheduler_count;
size_t ruby_builtin_scheduler_method_serial;

static const char *const hook_names[HOOK_COUNT] = {
    "fiber", "kernel_sleep", "block", "unblock", "io_wait", "io_read", "io_write", "io_pread", "io_pwrite",
    "io_select", "io_close", "process_wait", "address_resolve", "blocking_operation_wait",
};
static ID hook_ids[HOOK_COUNT];

bool
rb_builtin_scheduler_p(VALUE object)
{
    return rb_typeddata_is_instance_of(object, &scheduler_type);
}

bool
rb_builtin_scheduler_current_p(void)
{
    const rb_thread_t *th = GET_THREAD();

    return th->builtin_scheduler && !th->blocking;
}

static inline struct scheduler *
scheduler_of_thread(const rb_thread_t *th)
{
    return (struct scheduler *)th->builtin_scheduler;
}

static inline struct scheduler *
current_scheduler(void)
{
    return scheduler_of_thread(GET_THREAD());
}

static inline struct task *
task_of_fiber(const rb_execution_context_t *ec)
{
    return (struct task *)ec->scheduler_task;
}

static inline void
fiber_set_task(rb_execution_context_t *ec, struct task *task)
{
    ec->scheduler_task = (struct rb_scheduler_task *)task;
}

static inline VALUE
task_fiber(const struct task *task)
{
    return rb_fiberptr_self(task->base->fiber_ptr);
}

static struct scheduler *
initialized_scheduler(VALUE self)
{
    struct scheduler *s = RTYPEDDATA_DATA(self);

    if (s->phase == PHASE_ALLOCATED) rb_raise(eFiberError, "uninitialized scheduler");
    return s;
}

static struct scheduler *
open_scheduler(VALUE self)
{
    struct scheduler *s = initialized_scheduler(self);

    if (s->phase == PHASE_CLOSED) rb_raise(eFiberError, "closed scheduler");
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

    if (UNLIKELY(s != current_scheduler())) {
        installed_scheduler(self);
        rb_raise(eFiberError, "scheduler belongs to another thread");
    }
    return s;
}

static bool
hook_look_up(struct scheduler *s, enum hook hook)
{
    VALUE klass = RBASIC_CLASS(s->self);

    if (s->hooks.klass != klass || s->hooks.serial != ruby_builtin_scheduler_method_serial) {
        s->hooks.klass = klass;
        s->hooks.serial = ruby_builtin_scheduler_method_serial;
        s->hooks.known = s->hooks.overridden = 0;
    }

    /* An undefined hook is left to us, as an optional one is left to core. */
    const rb_callable_method_entry_t *method = rb_callable_method_entry(klass, hook_ids[hook]);
    bool overridden = method && !METHOD_ENTRY_BASIC(method);

    s->hooks.known |= 1U << hook;
    s->hooks.overridden |= (unsigned int)overridden << hook;
    return overridden;
}

static inline bool
hook_overridden_p(struct scheduler *s, enum hook hook)
{
    if (LIKELY(s->hooks.known >> hook & 1 &&
               s->hooks.klass == RBASIC_CLASS(s->self) &&
               s->hooks.serial == ruby_builtin_scheduler_method_serial)) {
        return s->hooks.overridden >> hook & 1;
    }
    return hook_look_up(s, hook);
}

bool
rb_builtin_scheduler_bypass_p(VALUE scheduler, enum rb_builtin_scheduler_bypass hook)
{
    static const enum hook hooks[] = {
        [RB_BUILTIN_BYPASS_IO_WAIT] = HOOK_IO_WAIT,
        [RB_BUILTIN_BYPASS_IO_SELECT] = HOOK_IO_SELECT,
        [RB_BUILTIN_BYPASS_ADDRESS_RESOLVE] = HOOK_ADDRESS_RESOLVE,
    };

    return rb_builtin_scheduler_p(scheduler) && !hook_overridden_p(RTYPEDDATA_DATA(scheduler), hooks[hook]);
}
