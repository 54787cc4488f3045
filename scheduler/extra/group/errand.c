/* Only a group's own thread can wait for a place, or for the members. Any other thread
 * starts a task there to do it, an *errand*, and joins that. */

NORETURN(static void group_refuse_closed(void));

static void
group_refuse_closed(void)
{
    rb_raise(eFiberError, "the group's scheduler is closed");
}

static VALUE
errand_await(VALUE fiber)
{
    join_task(task_of_fiber(fiber), Qnil);
    return task_value(task_of_fiber(fiber));
}

static VALUE
errand_recall(VALUE fiber)
{
    task_kill(task_of_fiber(fiber));
    return Qnil;
}

/* Returns what `proc` does, or nil if the scheduler has closed first. */
static VALUE
errand_run(const struct group *group, VALUE proc, int argc, const VALUE *argv, int kw_splat)
{
    struct scheduler *s = group->scheduler;

    if (!scheduler_installed_p(s)) return Qnil;

    struct task *task = task_new(s, proc, argc, argv, kw_splat);
    VALUE fiber = task_fiber(task);

    task_enqueue(s, task);

    /* Its thread may have run while the task was being made. */
    VALUE result = scheduler_installed_p(s) ? rb_ensure(errand_await, fiber, errand_recall, fiber) : errand_recall(fiber);
    RB_GC_GUARD(fiber);
    return result;
}
