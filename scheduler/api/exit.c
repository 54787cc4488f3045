/* The end of the program, and Process.daemon.
 *
 * The scheduler closes before the at_exit handlers, as any does. But whole programs
 * run in those, such as test suites, so it opens again for them.
 */

static void
exit_reopen(struct scheduler *s, VALUE earlier_error)
{
    struct api_layer *api = api_of(s);
    VALUE error = vm_errinfo(GET_EC());

    api->exit_stage = EXIT_IN_HANDLERS;
    api->exit_error = error;
    api->exit_error_ours = error != earlier_error;
    api->started_before_exit = last_task_serial(s);
    api->thread_failed = false;
    failures_forgive(s);

    if (scheduler_installed_p(s)) phase_reopen(s);
    else if (NIL_P(vm_front(scheduler_thread(s)))) scheduler_install(s, scheduler_thread(s), scheduler_front(s));
}

/* `finalize` closes the thread's scheduler, and reports what that raises. */
void
rb_builtin_scheduler_exit(void (*finalize)(rb_execution_context_t *), bool before_handlers)
{
    struct scheduler *s = current_scheduler();

    if (!s) {
        finalize(GET_EC());
        return;
    }

    struct api_layer *api = api_of(s);
    rb_execution_context_t *ec = GET_EC();
    VALUE scheduler = scheduler_object(s), error = vm_errinfo(ec);

    if (api->exit_error_ours && scheduler_exiting_well_p(error)) vm_set_errinfo(ec, api->exit_error);

    /* The handlers have scheduled nothing, so do not call an override of #close a second time. */
    if (api->exit_stage == EXIT_IN_HANDLERS && !live_task_count(s) && last_task_serial(s) == api->started_before_exit) {
        scheduler_uninstall(s);
        return;
    }

    api->thread_failed = api->ensure_overdue || (!NIL_P(error) && error != api->exit_error);
    api->exit_stage = before_handlers ? EXIT_BEFORE_HANDLERS : EXIT_AFTER_HANDLERS;
    finalize(ec);
    if (before_handlers && current_task(s) == main_task(s)) exit_reopen(s, error);
    RB_GC_GUARD(scheduler);
}

/* Process.daemon forks, but it is the same program that goes on. */
int
rb_builtin_scheduler_daemon(int (*daemon)(int, int), int nochdir, int noclose)
{
    struct scheduler *s = current_scheduler();
    VALUE scheduler = scheduler_object(s);
    int result = daemon(nochdir, noclose);

    if (!current_scheduler() && !scheduler_install(s, scheduler_thread(s), scheduler_front(s))) result = -1;
    RB_GC_GUARD(scheduler);
    return result;
}
