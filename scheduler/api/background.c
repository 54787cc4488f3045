/* Fibers that keep neither their group nor their scheduler open.
 *
 * The members of a background fiber's own groups must not keep the scheduler open
 * either. All of these are *dispensable*.
 */

static void
background_refresh(struct task *task)
{
    struct scheduled_task *scheduled = scheduled_of(task), *member;
    const struct task *owner = group_owner_of(task);
    const struct group *group;
    bool dispensable = scheduled->background || (owner && !task_main_p(owner) && scheduled_of(owner)->dispensable);

    if (dispensable == scheduled->dispensable) return;

    scheduled->dispensable = dispensable;
    api_of(task->scheduler)->dispensable_count += dispensable ? 1 : -1;
    ccan_list_for_each(&scheduled->host.groups, group, node) {
        ccan_list_for_each(&group->members, member, member_node) background_refresh(&member->core);
    }
}

static void
background_inherit(struct task *task)
{
    if (api_of(task->scheduler)->dispensable_count) background_refresh(task);
}

static inline bool
background_alone_p(struct scheduler *s)
{
    return s->live_count == api_of(s)->dispensable_count;
}

/* `task` is DONE. */
static inline void
background_retire(const struct task *task)
{
    struct scheduler *s = task->scheduler;

    api_of(s)->dispensable_count -= scheduled_of(task)->dispensable;
    if (background_alone_p(s)) line_wake_all(&api_of(s)->draining);
}

/* The main program is waiting for all the tasks. */
static void
background_dismiss(struct scheduler *s)
{
    struct task *task;

    if (!background_alone_p(s)) return;

    ccan_list_for_each(&s->live, task, live_node) {
        if (scheduled_of(task)->background) task_kill(task);
    }
}

/*
 *  call-seq:
 *    background = true or false
 *
 *  Marks a scheduled fiber as one that keeps neither its group nor its scheduler
 *  open. Once those have only such fibers to wait for, they kill them, and wait
 *  for their +ensure+ blocks. It takes no place under a group's limit.
 *
 *    Fiber.group do |group|
 *      group.schedule { loop { heartbeat; sleep(1) } }.background = true
 *      group.schedule { work }
 *    end
 */
static VALUE
fiber_set_background(VALUE fiber, VALUE value)
{
    bool background = rb_bool_expected(value, "background", TRUE);
    struct task *task = joinable_task(fiber, "put in the background");
    struct scheduled_task *scheduled = scheduled_of(task);

    if (scheduled->background == background) return value;

    scheduled->background = background;
    if (task->life == TASK_DONE) return value;

    if (scheduled->group) {
        scheduled->group->background_count += background ? 1 : -1;
        group_count_place(scheduled, background ? -1 : 1);
        group_changed(scheduled->group);
    }
    background_refresh(task);
    if (background_alone_p(task->scheduler)) line_wake_all(&api_of(task->scheduler)->draining);
    return value;
}

/*
 *  call-seq:
 *    background? -> true or false
 *
 *  Returns what #background= set.
 */
static VALUE
fiber_background_p(VALUE fiber)
{
    const rb_execution_context_t *ec = rb_fiber_task_context(fiber);
    const struct task *task = vm_task(ec);

    return RBOOL(task && task->base == ec && !task_main_p(task) && scheduled_of(task)->background);
}

static void
Init_scheduler_background(VALUE cFiber)
{
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
#endif
    rb_define_method(cFiber, "background=", fiber_set_background, 1);
    rb_define_method(cFiber, "background?", fiber_background_p, 0);
}
