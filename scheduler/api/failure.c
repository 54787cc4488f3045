/* What becomes of an exception that ends a task. */

static struct task *
task_of_fiber(VALUE fiber)
{
    return vm_task(rb_fiber_task_context(fiber));
}

static void
failure_record(struct task *task, VALUE error)
{
    struct api_layer *api = api_of(task->scheduler);

    VM_ASSERT(task->life == TASK_ENDING && task->outcome == OUTCOME_VALUE);
    task->outcome = OUTCOME_ERROR;
    task->result = error;
    scheduled_of(task)->failure_number = task->scheduler->stats.failed++;
    api->uncollected_count++;
}

/* Remembers it for closing. A later one matters only if the first is collected, so it is not kept alive. */
static void
failure_keep(struct task *task)
{
    struct api_layer *api = api_of(task->scheduler);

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
    struct api_layer *api = api_of(task->scheduler);

    if (task->outcome != OUTCOME_ERROR) return;

    task->outcome = OUTCOME_COLLECTED_ERROR;
    if (scheduled_of(task)->failure_number >= api->forgiven_count) api->uncollected_count--;
    if (api->first_failure == task_fiber(task)) api->first_failure = Qfalse;
}

static void
failures_forgive(struct scheduler *s)
{
    struct api_layer *api = api_of(s);

    api->forgiven_count = s->stats.failed;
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

        if (task->outcome == OUTCOME_ERROR && (!first || scheduled_of(task)->failure_number < scheduled_of(first)->failure_number)) first = task;
    }

    VALUE error = first ? first->result : Qnil;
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

static void
failure_print(const struct task *task, VALUE fiber, VALUE error)
{
    bool wanted = vm_reports_by_default_p(task->scheduler->thread);

    if (task->locals.identity) wanted = vm_reports_p(task->locals.identity); /* api/identity.c */
    if (wanted) failure_write(rb_sprintf("%"PRIsVALUE" terminated with exception (report_on_exception is true):\n", fiber), error);
}

/* Ends the thread or program, not just the task. A Fixnum is Thread#kill. Signals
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
    if (!phase_cancelling_p(s)) task_interrupt(&s->main, error);
}

/* api/join.c */
enum handler_result {
    HANDLER_ABSENT,
    HANDLER_FAILED,
    HANDLER_DONE,
};

/* api/join.c */
static VALUE
failure_call_handler(VALUE argument)
{
    const VALUE *call = (const VALUE *)argument;

    return rb_funcallv(call[0], idCall, 2, call + 1);
}

/* api/join.c */
/* If the handler fails, both errors are printed. What was meant for the caller, such
 * as a kill, a signal or a Timeout, goes on after that. */
static enum handler_result
failure_hand_over(struct scheduler *s, VALUE error, VALUE fiber)
{
    const VALUE call[] = {api_of(s)->error_handler, error, fiber};
    const struct task *task = s->current;
    VALUE before = VM_ERRINFO(GET_EC());
    int state;

    if (!call[0]) return HANDLER_ABSENT;

    rb_protect(failure_call_handler, (VALUE)call, &state);
    if (!state) return HANDLER_DONE;

    VALUE own = VM_ERRINFO(GET_EC());
    bool passes = state != TAG_RAISE || failure_concerns_main_p(own) || (task->life < TASK_ENDING && !RTEST(rb_obj_is_kind_of(own, rb_eStandardError)));

    VM_ERRINFO(GET_EC()) = before;
    if (!passes || task->life < TASK_ENDING) failure_print(task, fiber, error);
    if (passes) {
        VM_ERRINFO(GET_EC()) = own;
        rb_jump_tag(state);
    }
    failure_print(task, fiber, own);
    return HANDLER_FAILED;
}

/* Runs on the task whose error has just been recorded. */
static void
failure_report(struct task *task)
{
    struct scheduler *s = task->scheduler;
    bool aborts = vm_aborts_p(s->thread), handled = false;

    failure_keep(task);

    /* api/join.c */
    enum handler_result result = failure_hand_over(s, task->result, task_fiber(task));
    if (result == HANDLER_DONE) failure_collect(task);
    handled = result != HANDLER_ABSENT;

    if (!handled) failure_print(task, task_fiber(task), task->result);

    if (task->locals.identity) aborts = vm_aborts_p(task->locals.identity); /* api/identity.c */
    if (task->outcome == OUTCOME_ERROR && aborts) {
        failure_collect(task);
        failure_forward(s, task->result);
    }
}
