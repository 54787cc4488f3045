/* What becomes of an exception that ends a fiber. */

static void
failure_record(struct scheduler *s, struct task *task)
{
    task->collected = false;
    s->uncollected_count++;

    if (!s->first_failure) {
        s->first_failure = task_fiber(task);
        return;
    }

    /* A later one matters only if the first is collected, so it is not kept alive. */
    if (!s->later_failures) s->later_failures = rb_class_new_instance(0, NULL, rb_path2class("ObjectSpace::WeakMap"));
    rb_funcall(s->later_failures, idASET, 2, task_fiber(task), Qtrue);
}

static struct task *
failure_task(VALUE fiber)
{
    return task_of_fiber(rb_fiberptr_get_ec(rb_fiber_ptr(fiber)));
}

static void
failure_collect(struct task *task)
{
    struct scheduler *s = task->scheduler;

    if (task->collected) return;

    task->collected = true;
    s->uncollected_count--;
    if (s->first_failure == task_fiber(task)) s->first_failure = Qfalse;
}

/* The error that closing raises, or nil. */
static VALUE
failure_first_uncollected(const struct scheduler *s)
{
    if (!s->uncollected_count) return Qnil;

    const struct task *first = s->first_failure ? failure_task(s->first_failure) : NULL;
    VALUE later = s->later_failures ? rb_funcall(s->later_failures, rb_intern("keys"), 0) : rb_ary_new();

    for (long i = 0; i < RARRAY_LEN(later); i++) {
        const struct task *task = failure_task(RARRAY_AREF(later, i));

        if (!task->collected && (!first || task->failure_number < first->failure_number)) first = task;
    }

    VALUE error = first ? first->result : Qnil;
    RB_GC_GUARD(later);
    if (first) return error;
    return rb_exc_new_str(eFiberError, rb_sprintf("%"PRIuSIZE" scheduled fiber(s) ended with an error that nobody collected", s->uncollected_count));
}

static void
failure_print(const struct scheduler *s, const struct task *task, VALUE error)
{
    if (!s->thread->report_on_exception || !s->thread->vm->thread_report_on_exception) return;

    /* One write, through $stderr, so that a slow reader parks this fiber alone. */
    VALUE report = rb_sprintf("%"PRIsVALUE" terminated with exception (report_on_exception is true):\n", task_fiber(task));
    VALUE message = rb_funcall(error, rb_intern("full_message"), 0);

    StringValue(message);
    rb_enc_copy(rb_str_cat(report, RSTRING_PTR(message), RSTRING_LEN(message)), message);
    if (RSTRING_END(report)[-1] != '\n') rb_str_cat_cstr(report, "\n");
    rb_io_write(rb_ractor_stderr(), report);
}

static VALUE
failure_call_handler(VALUE argument)
{
    struct task *task = (struct task *)argument;

    rb_funcall(task->scheduler->error_handler, idCall, 2, task->result, task_fiber(task));
    failure_collect(task);
    return Qnil;
}

/* Ends the thread or program, not just the fiber. */
static bool
failure_concerns_main_p(VALUE error)
{
    return RTEST(rb_obj_is_kind_of(error, rb_eSystemExit)) || RTEST(rb_obj_is_kind_of(error, rb_eSignal)) ||
        RTEST(rb_obj_is_kind_of(error, rb_eFatal));
}

static void
failure_forward(struct scheduler *s, VALUE error)
{
    /* The program is ending already; only a signal may hurry it. */
    if (s->phase >= PHASE_CANCELLING && (FIXNUM_P(error) || !RTEST(rb_obj_is_kind_of(error, rb_eSignal)))) return;

    task_interrupt(&s->main, error);
}

static VALUE
failure_handler_failed(VALUE argument, VALUE error)
{
    struct task *task = (struct task *)argument;

    if (failure_concerns_main_p(error)) {
        failure_forward(task->scheduler, error);
    }
    else {
        failure_print(task->scheduler, task, task->result);
        failure_print(task->scheduler, task, error);
    }
    return Qnil;
}

/* Runs on the fiber that `error` has ended. A Fixnum is Thread#kill. */
static void
failure_handle(struct task *task, VALUE error)
{
    struct scheduler *s = task->scheduler;
    const rb_thread_t *th = s->thread;

    if (FIXNUM_P(error) || error == task->thread_error || failure_concerns_main_p(error)) {
        failure_forward(s, error);
        return;
    }

    task->failed = true;
    task->result = error;
    task->failure_number = s->stats.failed++;
    failure_record(s, task);

    if (s->error_handler) {
        rb_rescue2(failure_call_handler, (VALUE)task, failure_handler_failed, (VALUE)task, rb_eException, (VALUE)0);
    }
    else {
        failure_print(s, task, error);
    }

    if (!task->collected && (th->abort_on_exception || th->vm->thread_abort_on_exception || RTEST(ruby_debug))) {
        failure_collect(task);
        failure_forward(s, error);
    }
}
