/* Groups: who is a member, who has a place, and what a member's error does.
 * The states and rules are in group.h. */

static inline struct task *
group_owner_of(const struct task *task)
{
    const struct group *group = group_task_of(task)->group;

    return group ? group->owner : NULL;
}

/* If every member is waiting for a place, none will come free. One is then let through. */
static inline bool
group_has_room_p(const struct group *group)
{
    return group->places < group->limit || group->places == group->stalled_places;
}

/* Tells whoever waits on the group that its numbers have changed. */
static void
group_changed(const struct group *group)
{
    VM_ASSERT(group->stalled_places <= group->places && group->background_count <= group->member_count);
    if (group_has_room_p(group)) waiter_wake(line_first(&group->applicants));
    if (group->member_count == group->background_count) line_wake_all(&group->draining);
}

/* A member takes or gives up its place. One in the background holds none. */
static void
group_count_place(const struct group_task *task, int change)
{
    task->group->places += change;
    if (task->place_waits) task->group->stalled_places += change;
}

/* The member whose place is of no use while `task` waits: itself, or one that it works for. */
static struct group_task *
group_member_behind(const struct group *group, const struct task *task)
{
    for (; task && !task_main_p(task); task = group_owner_of(task)) {
        if (group_task_of(task)->group == group) return group_task_of(task);
    }
    return NULL;
}

/* `task`, if any, begins or ends a wait that only a free place may end. */
static void
group_count_stall(struct group_task *task, int change)
{
    bool holds_place = task && task->group && !task->background;

    if (holds_place) group_count_place(task, -1);
    if (task) task->place_waits += change;
    if (holds_place) group_count_place(task, 1);
}

/* The current task is about to wait for `tasks`, which may be waiting for a place in
 * turn. Returns the fiber of the member that this stalls, or nil. */
static VALUE
group_join_begin(struct task *const *tasks, long count)
{
    const struct group *group = group_task_of(tasks[0])->group;
    struct group_task *member = group ? group_member_behind(group, current_task(group->scheduler)) : NULL;

    if (!member) return Qnil;

    for (long i = 1; i < count; i++) {
        if (group_task_of(tasks[i])->group != group) return Qnil;
    }
    group_count_stall(member, 1);
    group_changed(group);
    return task_fiber(task_of_member(member));
}

static void
group_join_end(VALUE fiber)
{
    struct task *task = NIL_P(fiber) ? NULL : task_of_fiber(fiber);

    if (task && !task_main_p(task)) group_count_stall(group_task_of(task), -1); /* in a forked child, it is no member any more */
}

static void
group_cancel_members(struct group *group, const char *reason)
{
    struct group_task *task;

    if (group->all_cancelled) return;

    ccan_list_for_each(&group->members, task, node) cancel_task(task_of_member(task), reason);
    group->all_cancelled = true;
}

/* Ends the members' ensure clauses too, and those of their own members. */
static void
group_hurry(const struct group *group)
{
    struct group_task *task;
    const struct group *own;

    ccan_list_for_each(&group->members, task, node) {
        task_interrupt(task_of_member(task), RUBY_FATAL_TASK_KILLED);
        ccan_list_for_each(&task->groups, own, node) group_hurry(own);
    }
}

static void
group_stop(struct group *group, enum group_state state)
{
    if (group->state == GROUP_OPEN) {
        group->state = state;
        line_wake_all(&group->applicants);
    }
    group_cancel_members(group, group->state == GROUP_FAILED ? "a member of the group has failed" : "the group's block was left");
}

static void
group_disown(struct group *group)
{
    if (group->owner) ccan_list_del(&group->node);
    group->owner = NULL;
}

static void background_refresh(struct task *task);

/* `task` gets the place that its creator was promised. */
static inline void
group_enrol(struct group *group, struct task *task)
{
    struct group_task *scheduled = group_task_of(task);

    VM_ASSERT(!scheduled->group && group->state != GROUP_ENDED);
    scheduled->group = group;
    ccan_list_add_tail(&group->members, &scheduled->node);
    group->member_count++;
    group->all_cancelled = false;
    if (scheduled->background) {
        group->background_count++;
        group->places--;
        group_changed(group);
    }
    background_refresh(task);
}

/* Returns false if the group has seen to `error` already. Fiber#value passes one around. */
static bool
group_learn(struct group *group, VALUE error)
{
    if (!group->known_errors) group->known_errors = rb_obj_hide(rb_ident_hash_new());
    if (RTEST(rb_hash_lookup(group->known_errors, error))) return false;

    rb_hash_aset(group->known_errors, error, Qtrue);
    return true;
}

/* The group in whose block or member `group` was opened, or NULL. */
static const struct group *
group_enclosing(const struct group *group)
{
    if (!group->owner) return NULL;

    const struct group_task *owner = group_task_of(group->owner);
    const struct group *earlier = ccan_list_prev(&owner->groups, group, node);
    return earlier ? earlier : owner->group;
}

static VALUE
group_write_report(VALUE argument)
{
    const VALUE *failure = (VALUE *)argument;

    failure_write(rb_sprintf("%"PRIsVALUE" raised an exception while its group was being cancelled:\n", failure[1]), failure[0]);
    return Qnil;
}

/* An error that the group cannot raise, since something else has come first. */
static void
group_report(const struct group *group, VALUE error, VALUE fiber)
{
    for (const struct group *outer = group; (outer = group_enclosing(outer)) != NULL;) {
        if (outer->known_errors && RTEST(rb_hash_lookup(outer->known_errors, error))) return;
    }
    if (join_hand_over(group->scheduler, error, fiber) != HANDLER_ABSENT) return;

    /* A $stderr that cannot be written to must not replace what is leaving. */
    rb_rescue2(group_write_report, (VALUE)(VALUE[]){error, fiber}, NULL, Qnil, rb_eIOError, rb_eSystemCallError, (VALUE)0);
}

/* Runs on a task whose error has just been recorded. Returns false if it is in no group. */
static bool
group_take_failure(struct task *task)
{
    struct group *group = group_task_of(task)->group;

    if (!group) return false;

    failure_collect(task);
    if (!group_learn(group, failure_error(task))) return true;

    if (group->state == GROUP_OPEN) {
        group->failed_fiber = task_fiber(task);
        group_stop(group, GROUP_FAILED);
        cancel_request(group->scheduler, &group->block, "a member of the group has failed");
    }
    else {
        group_report(group, failure_error(task), task_fiber(task));
    }
    return true;
}

/* Its block is suspended, and may never go on. Returns the fiber whose error is then to be reported, or false. */
static VALUE
group_orphan(struct group *group)
{
    VALUE fiber = group->failed_fiber;

    group->cut_short |= fiber || group->member_count > group->background_count;
    group->failed_fiber = Qfalse;
    cancel_close(group->scheduler, &group->block);
    group_disown(group);
    group_stop(group, GROUP_ABANDONED);
    return fiber;
}

static VALUE
group_give_up(VALUE argument)
{
    struct group *group = (struct group *)argument;
    VALUE self = group->self, fiber = group_orphan(group);

    if (fiber) group_report(group, failure_error(task_of_fiber(fiber)), fiber);
    RB_GC_GUARD(self);
    return Qnil;
}

/* The task that is in the group's block, or waits for its members; or NULL. In an Enumerator, that need not be the owner. */
static struct task *
group_runner(const struct group *group)
{
    const struct waiter *waiter = line_first(&group->draining);

    return waiter ? waiter->task : cancel_runner(&group->block);
}

static void
group_refresh_members(const struct group *group)
{
    struct group_task *task;

    ccan_list_for_each(&group->members, task, node) background_refresh(task_of_member(task));
}

/* The block of `task` has ended. Returns one of its groups that nobody is in, or NULL. */
static inline struct group *
group_left_behind(struct task *task)
{
    struct group *group;

    while ((group = ccan_list_top(&group_task_of(task)->groups, struct group, node)) != NULL) {
        struct task *heir = group_runner(group);

        /* One that works for the group cannot own it. */
        if (!heir || heir == task || group_member_behind(group, heir)) break;

        group_disown(group);
        group->owner = heir;
        ccan_list_add_tail(&group_task_of(heir)->groups, &group->node);
        group_refresh_members(group);
    }
    return group;
}

/* `task` is DONE. */
static inline void
group_retire(struct task *task)
{
    struct group_task *member = group_task_of(task);
    struct group *group = member->group;

    cancel_close(task_scheduler(task), &member->scope);
    for (struct group *own; (own = group_left_behind(task)) != NULL;) group_orphan(own);
    for (struct cancel_scope *scope; (scope = ccan_list_top(&member->cancellee.scopes, struct cancel_scope, node)) != NULL;) {
        cancel_move(task_scheduler(task), scope, NULL);
    }
    if (!group) return;

    if (member->background) group->background_count--;
    else group_count_place(member, -1);
    ccan_list_del(&member->node);
    group->member_count--;
    member->group = NULL;
    group_changed(group);
}

/* The main program is over, so its groups in suspended Enumerators keep nothing open. */
static void
groups_drop(struct scheduler *s)
{
    struct group *group;

    ccan_list_for_each(&group_task_of(main_task(s))->groups, group, node) {
        group->dropped = group->block.ec && group_runner(group) != main_task(s);
        group_refresh_members(group);
    }
}

/* Gives those up, once the scheduler waits for nothing else. This may run Ruby code. */
static VALUE
groups_give_up_dropped(VALUE argument)
{
    struct scheduler *s = (struct scheduler *)argument;

    groups_drop(s);
    for (;;) {
        struct group *group, *dropped = NULL;

        ccan_list_for_each(&group_task_of(main_task(s))->groups, group, node) {
            if (!group->dropped) continue;
            dropped = group;
            break;
        }
        if (!dropped) return Qnil;
        group_give_up((VALUE)dropped);
    }
}

static void
group_host_after_fork(struct scheduler *s, struct group_task *host)
{
    for (struct group *group; (group = ccan_list_top(&host->groups, struct group, node)) != NULL;) {
        cancel_close(s, &group->block);
        group_disown(group);
        line_disband(&group->applicants, false);
        line_disband(&group->draining, false);
    }
}

/* Their members are about to be dropped, and nobody is to be woken or cancelled for that. */
static void
groups_after_fork(struct scheduler *s)
{
    struct task *task;

    group_host_after_fork(s, group_task_of(main_task(s)));
    EACH_TASK(s, task) group_host_after_fork(s, group_task_of(task));
}
