/* The end of the program.
 *
 * The scheduler closes before the at_exit handlers, as any does. But whole programs
 * run in those, such as test suites, so it opens again for them.
 */

/* Ruby kills the other threads only after the handlers, and an ensure block may
 * be waiting for just that. So with threads about, it gets only this long at first. */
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

    /* Ruby would not notice a deadlock that begins when the last of them ends. */
    rb_thread_task_kill_others(s->thread);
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

static void
exit_reopen(struct scheduler *s, VALUE earlier_error)
{
    struct api_layer *api = api_of(s);
    VALUE error = VM_ERRINFO(GET_EC());

    api->exit_stage = EXIT_IN_HANDLERS;
    api->exit_error = error;
    api->exit_error_ours = error != earlier_error;
    api->started_before_exit = s->stats.started;
    api->thread_failed = false;
    failures_forgive(s);

    if (s->backend) phase_relent(s);
    else if (NIL_P(VM_FRONT(s->thread))) phase_attach(s, s->thread, s->front);
}

/* The thread has no scheduler or another one; or a proxy for ours that has yet to call it. */
static void
exit_unannounced(void (*finalize)(rb_execution_context_t *))
{
    VALUE front = VM_FRONT(GET_THREAD());

    phase_last_proxied = NULL;
    finalize(GET_EC());
    if (phase_last_proxied) exit_reopen(phase_last_proxied, VM_ERRINFO(GET_EC()));
    RB_GC_GUARD(front);
}

/* `finalize` closes the thread's scheduler, and reports what that raises. */
void
rb_builtin_scheduler_exit(void (*finalize)(rb_execution_context_t *), bool before_handlers)
{
    struct scheduler *s = current_scheduler();

    if (!s) {
        exit_unannounced(finalize);
        return;
    }

    struct api_layer *api = api_of(s);
    rb_execution_context_t *ec = GET_EC();
    VALUE scheduler = s->self, error = VM_ERRINFO(ec);

    if (api->exit_error_ours && scheduler_exiting_well_p(error)) VM_ERRINFO(ec) = api->exit_error;

    /* An override of #close has been called, and there is nothing new to tell it. */
    if (api->exit_stage == EXIT_IN_HANDLERS && !s->live_count && s->stats.started == api->started_before_exit) {
        phase_detach(s, false);
        return;
    }

    api->thread_failed = api->ensure_overdue || (!NIL_P(error) && error != api->exit_error);
    api->exit_stage = before_handlers ? EXIT_BEFORE_HANDLERS : EXIT_AFTER_HANDLERS;
    finalize(ec);
    if (before_handlers && s->current == &s->main) exit_reopen(s, error);
    RB_GC_GUARD(scheduler);
}
