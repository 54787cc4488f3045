/* Fibers that keep neither their group nor their scheduler open.
 *
 * The members of a background fiber's own groups must not keep the scheduler open
 * either, nor those of a dropped group. All of these are *dispensable*.
 */

static void
background_refresh(struct task *task)
{
    struct group_task *scheduled = group_task_of(task);
    const struct task *owner = group_owner_of(task);
    const struct group *group = scheduled->group;
    bool dispensable = scheduled->background || (group && group->dropped) || (owner && !task_main_p(owner) && group_task_of(owner)->dispensable);

    if (dispensable == scheduled->dispensable) return;

    scheduled->dispensable = dispensable;
    groups_of(task_scheduler(task))->dispensable_count += dispensable ? 1 : -1;
    ccan_list_for_each(&scheduled->groups, group, node) group_refresh_members(group);
}

static inline bool
background_alone_p(struct scheduler *s)
{
    return live_task_count(s) == groups_of(s)->dispensable_count;
}

/* `task` is DONE. */
static inline void
background_retire(const struct task *task)
{
    struct scheduler *s = task_scheduler(task);

    groups_of(s)->dispensable_count -= group_task_of(task)->dispensable;
    if (background_alone_p(s)) scheduler_recheck_drained(s);
}

/* The main program is waiting for all the tasks. */
static void
background_dismiss(struct scheduler *s)
{
    struct task *task;
    struct group *group;

    if (!background_alone_p(s)) return;

    if (!groups_of(s)->all_dismissed) {
        EACH_TASK(s, task) {
            if (group_task_of(task)->background) cancel_task(task, "only background fibers are left");
        }
        groups_of(s)->all_dismissed = true;
    }
    ccan_list_for_each(&group_task_of(main_task(s))->groups, group, node) {
        if (!group->dropped || !group->member_count) continue;

        group->cut_short = true;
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
    struct group_task *scheduled = group_task_of(task);

    if (scheduled->background == background) return value;

    scheduled->background = background;
    if (task_life(task) == TASK_DONE) return value;

    groups_of(task_scheduler(task))->all_dismissed = false;
    if (scheduled->group) {
        scheduled->group->background_count += background ? 1 : -1;
        group_count_place(scheduled, background ? -1 : 1);
        group_changed(scheduled->group);
    }
    background_refresh(task);
    if (background_alone_p(task_scheduler(task))) scheduler_recheck_drained(task_scheduler(task));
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

    return RBOOL(task && task_base(task) == ec && !task_main_p(task) && group_task_of(task)->background);
}

static void
Init_scheduler_background(void)
{
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
#endif
    rb_define_method(cFiber, "background=", fiber_set_background, 1);
    rb_define_method(cFiber, "background?", fiber_background_p, 0);
}
