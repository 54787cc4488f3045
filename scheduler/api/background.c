/* Fibers that keep neither their group nor their scheduler open.
 *
 * The members of a background fiber's own groups must not keep the scheduler open
 * either, nor those of a dropped group. All of these are *dispensable*.
 */

static void
background_refresh(struct task *task)
{
    struct scheduled_task *scheduled = scheduled_of(task);
    const struct task *owner = group_owner_of(task);
    const struct group *group = scheduled->member.group;
    bool dispensable = scheduled->background || (group && group->dropped) || (owner && !task_main_p(owner) && scheduled_of(owner)->dispensable);

    if (dispensable == scheduled->dispensable) return;

    scheduled->dispensable = dispensable;
    api_of(task->scheduler)->dispensable_count += dispensable ? 1 : -1;
    ccan_list_for_each(&scheduled->member.host.groups, group, node) group_refresh_members(group);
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
    struct group *group;

    if (!background_alone_p(s)) return;

    if (!api_of(s)->all_dismissed) {
        ccan_list_for_each(&s->live, task, live_node) {
            if (scheduled_of(task)->background) cancel_task(task, "only background fibers are left");
        }
        api_of(s)->all_dismissed = true;
    }
    ccan_list_for_each(&group_host_of(&s->main)->groups, group, node) {
        if (!group->dropped || !group->member_count) continue;

        group->bereaved = true;
        group_stop(group, GROUP_ABANDONED);
    }
}

/*
 *  call-seq:
 *    background = true or false
 *
 *  Marks a scheduled fiber as one that keeps neither its group nor its scheduler
 *  open. Once those have only such fibers to wait for, they raise
 *  Fiber::Group::Cancel in them, and wait for their +ensure+ blocks. It takes no
 *  place under a group's limit.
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

    api_of(task->scheduler)->all_dismissed = false;
    if (scheduled->member.group) {
        scheduled->member.group->background_count += background ? 1 : -1;
        group_count_place(scheduled, background ? -1 : 1);
        group_changed(scheduled->member.group);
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
