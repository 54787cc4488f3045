/* What becomes of an exception that ends a task. */

/* Nil unless an error has ended it. */
static inline VALUE
failure_error(const struct task *task)
{
    return failure_of(task)->error ? failure_of(task)->error : Qnil;
}

static inline size_t
failure_count(const struct scheduler *s)
{
    return api_of(s)->failure_count;
}

static inline bool
failure_uncollected_p(const struct task *task)
{
    return failure_of(task)->error && !failure_of(task)->collected;
}

static void
failure_record(struct task *task, VALUE error)
{
    struct api_layer *api = api_of(task_scheduler(task));

    VM_ASSERT(task_life(task) == TASK_ENDING && !failure_of(task)->error);
    *failure_of(task) = (struct failure){error, api->failure_count++};
    api->uncollected_count++;
}

/* Remembers the failure, for #close to raise. Only the first is kept alive: a later one
 * matters only if the first is collected, and a server must not pile them up. */
static void
failure_keep(struct task *task)
{
    struct api_layer *api = api_of(task_scheduler(task));

    if (!api->first_failure) {
        api->first_failure = task_fiber(task);
        return;
    }
    if (!api->later_failures) api->later_failures = rb_class_new_instance(0, NULL, rb_path2class("ObjectSpace::WeakMap"));
    rb_funcall(api->later_failures, idASET, 2, task_fiber(task), Qtrue);
}

static void
failure_collect(struct task *task)
{
    struct api_layer *api = api_of(task_scheduler(task));

    if (!failure_uncollected_p(task)) return;

    failure_of(task)->collected = true;
    if (failure_of(task)->number >= api->forgiven_count) api->uncollected_count--;
    if (api->first_failure == task_fiber(task)) api->first_failure = Qfalse;
}

static void
failures_forgive(struct scheduler *s)
{
    struct api_layer *api = api_of(s);

    api->forgiven_count = api->failure_count;
    api->uncollected_count = 0;
    api->first_failure = api->later_failures = Qfalse;
}

/* The error that closing raises, or nil. */
static VALUE
failure_first_uncollected(struct scheduler *s)
{
    const struct api_layer *api = api_of(s);

    if (!api->uncollected_count) return Qnil;

    VALUE later = api->later_failures ? rb_funcall(api->later_failures, rb_intern("keys"), 0) : rb_ary_new();
    const struct task *first = api->first_failure ? task_of_fiber(api->first_failure) : NULL;

    for (long i = 0; i < RARRAY_LEN(later); i++) {
        const struct task *task = task_of_fiber(RARRAY_AREF(later, i));

        if (failure_uncollected_p(task) && (!first || failure_of(task)->number < failure_of(first)->number)) first = task;
    }

    VALUE error = first ? failure_error(first) : Qnil;
    RB_GC_GUARD(later);
    if (first) return error;
    return rb_exc_new_str(eFiberError, rb_sprintf("%"PRIuSIZE" scheduled fiber(s) ended with an error that nobody collected", api->uncollected_count));
}

/* One write, through $stderr, so that a slow reader parks this task alone. */
static void
failure_write(VALUE report, VALUE error)
{
    VALUE message = rb_funcall(error, rb_intern("full_message"), 0);

    StringValue(message);
    rb_enc_copy(rb_str_cat(report, RSTRING_PTR(message), RSTRING_LEN(message)), message);
    if (RSTRING_END(report)[-1] != '\n') rb_str_cat_cstr(report, "\n");
    rb_io_write(rb_ractor_stderr(), report);
}

static inline const rb_thread_t *
failure_thread_of(const struct task *task)
{
    return api_extras.thread_of ? api_extras.thread_of(task) : NULL;
}

static void
failure_print(const struct task *task, VALUE fiber, VALUE error)
{
    const rb_thread_t *own = failure_thread_of(task);
    bool wanted = own ? vm_reports_p(own) : vm_reports_by_default_p(scheduler_thread(task_scheduler(task)));

    if (wanted) failure_write(rb_sprintf("%"PRIsVALUE" terminated with exception (report_on_exception is true):\n", fiber), error);
}

/* Whether it ends the thread or program, not just the task. A Fixnum is Thread#kill. Signals
 * are handled in the main task, so in any other a SignalException is a plain error. */
static bool
failure_concerns_main_p(VALUE error)
{
    return FIXNUM_P(error) || RTEST(rb_obj_is_kind_of(error, rb_eSystemExit)) || RTEST(rb_obj_is_kind_of(error, rb_eFatal));
}

static void
failure_forward(struct scheduler *s, VALUE error)
{
    /* The program may be ending already. */
    if (!phase_cancelling_p(s)) task_interrupt(main_task(s), error);
}

static void
failure_report(struct task *task, VALUE error)
{
    struct scheduler *s = task_scheduler(task);

    failure_keep(task);

    enum handler_result result = api_extras.handle ? api_extras.handle(s, error, task_fiber(task)) : HANDLER_ABSENT;
    if (result == HANDLER_DONE) failure_collect(task);
    if (result == HANDLER_ABSENT) failure_print(task, task_fiber(task), error);

    if (failure_uncollected_p(task) && vm_aborts_p(failure_thread_of(task) ? failure_thread_of(task) : scheduler_thread(s))) {
        failure_collect(task);
        failure_forward(s, error);
    }
}

static void
failure_of_block(struct task *task, VALUE error)
{
    if (failure_concerns_main_p(error)) {
        failure_forward(task_scheduler(task), error);
    }
    else if (!api_extras.expected_p || !api_extras.expected_p(task, error)) {
        failure_record(task, error);
        if (!api_extras.claim || !api_extras.claim(task)) failure_report(task, error);
    }
}

/* An error in a task's clean-up has no caller to go to, and is dropped. But an exit must not get lost. */
static void
failure_of_clean_up(struct task *task, VALUE error)
{
    if (failure_concerns_main_p(error)) failure_forward(task_scheduler(task), error);
}
