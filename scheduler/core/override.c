/* Whether Ruby code overrides a hook, and calling it if so. The VM otherwise goes
 * straight to the C function. Behind a proxy, every hook that it has counts. */

static ID hook_ids[HOOK_COUNT];

size_t ruby_builtin_scheduler_method_serial;

static void
override_initialize(void)
{
    static const char *const names[HOOK_COUNT] = {
        "kernel_sleep", "block", "unblock", "io_wait", "io_select", "io_read", "io_write", "io_pread", "io_pwrite",
        "io_close", "process_wait", "address_resolve", "blocking_operation_wait",
    };

    for (int hook = 0; hook < HOOK_COUNT; hook++) hook_ids[hook] = rb_intern(names[hook]);
}

/* The set of hooks that a proxy has. Asking may run its respond_to_missing?, so that is done once, at installation. */
static unsigned int
override_survey(VALUE proxy)
{
    unsigned int hooks = 0;

    for (int hook = 0; hook < HOOK_COUNT; hook++) hooks |= (unsigned int)!!rb_obj_respond_to(proxy, hook_ids[hook], TRUE) << hook;
    return hooks;
}

static void
override_reset(struct scheduler *s, unsigned int proxy_hooks)
{
    s->hooks.klass = Qfalse;
    s->hooks.overridden = proxy_hooks;
}

static bool
override_look_up(struct scheduler *s, enum hook hook)
{
    VALUE klass = RBASIC_CLASS(s->self);

    if (s->front != s->self) return s->hooks.overridden >> hook & 1;

    if (s->hooks.klass != klass || s->hooks.serial != ruby_builtin_scheduler_method_serial) {
        s->hooks.klass = klass;
        s->hooks.serial = ruby_builtin_scheduler_method_serial;
        s->hooks.known = s->hooks.overridden = 0;
    }

    /* An undefined hook is no override. Ruby, too, does the work itself if a scheduler lacks an optional hook. */
    bool overridden = vm_method_replaced_p(klass, hook_ids[hook]);

    s->hooks.known |= 1U << hook;
    s->hooks.overridden |= (unsigned int)overridden << hook;
    return overridden;
}

static inline bool
override_defined_p(struct scheduler *s, enum hook hook)
{
    if (LIKELY(s->hooks.known >> hook & 1 &&
               s->hooks.klass == RBASIC_CLASS(s->self) &&
               s->hooks.serial == ruby_builtin_scheduler_method_serial)) {
        return s->hooks.overridden >> hook & 1;
    }
    return override_look_up(s, hook);
}

/* Whether the current fiber must go through an override. */
static inline bool
override_applies_p(struct scheduler *s, enum hook hook)
{
    return UNLIKELY(override_defined_p(s, hook)) && !scheduler_blocking_p(s);
}

/* Returns Qundef if none applies. */
static inline VALUE
override_call(struct scheduler *s, enum hook hook, int argc, const VALUE *argv)
{
    return override_applies_p(s, hook) ? rb_funcallv(s->front, hook_ids[hook], argc, argv) : Qundef;
}
