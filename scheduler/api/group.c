/* Groups: who is a member, who may start, and what a member's error does.
 *
 * A group belongs to the task that runs its block, its *owner*. With a limit, each
 * member holds one *place*. group_methods.c has the block's side.
 */

enum group_state {
    GROUP_OPEN,
    GROUP_FAILED,    /* a member's error has cancelled the rest, and is to be raised */
    GROUP_ABANDONED, /* the block was left early, which has cancelled them */
    GROUP_ENDED,
};

struct group {
    VALUE self;
    struct scheduler *scheduler;
    struct task *owner;         /* NULL once that or the group has ended */
    rb_execution_context_t *ec; /* the fiber that runs the block; NULL when it is over */
    struct ccan_list_node node; /* in the owner's list */
    enum group_state state;
    VALUE failed_fiber, cancellation;

    struct ccan_list_head members;
    size_t member_count, background_count;
    struct ccan_list_head draining; /* of struct waiter */

    size_t limit;
    size_t places;         /* that are held, or promised to a task that is about to start */
    size_t stalled_places; /* whose members are waiting for a place, or for other members */
    struct ccan_list_head applicants; /* of struct waiter */
};

static VALUE eGroupCancel;

static struct group_host *
group_host_of(struct task *task)
{
    return task_main_p(task) ? &api_of(task->scheduler)->main_host : &scheduled_of(task)->host;
}

static inline struct task *
group_owner_of(const struct task *task)
{
    const struct group *group = scheduled_of(task)->group;

    return group ? group->owner : NULL;
}

static void
group_mark_host(const struct group_host *host)
{
    const struct group *group;

    ccan_list_for_each(&host->groups, group, node) rb_gc_mark(group->self);
}

static void
group_mark_task(const struct task *task)
{
    const struct scheduled_task *scheduled = scheduled_of(task);

    group_mark_host(&scheduled->host);
    if (scheduled->group) rb_gc_mark(scheduled->group->self);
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
    if (group->state != GROUP_OPEN) line_wake_all(&group->applicants);
    else if (group_has_room_p(group)) waiter_wake(line_first(&group->applicants));
    if (group->member_count == group->background_count) line_wake_all(&group->draining);
}

/* A member takes or gives up its place. One in the background holds none. */
static void
group_count_place(const struct scheduled_task *member, int change)
{
    member->group->places += change;
    if (member->place_waits) member->group->stalled_places += change;
}

/* The member whose place is of no use while `task` waits: itself, or one that it works for. */
static struct scheduled_task *
group_member_behind(const struct group *group, const struct task *task)
{
    for (; task && !task_main_p(task); task = group_owner_of(task)) {
        if (scheduled_of(task)->group == group) return scheduled_of(task);
    }
    return NULL;
}

/* `member`, if any, begins or ends a wait that only a free place may end. */
static void
group_count_stall(struct scheduled_task *member, int change)
{
    bool holds_place = member && member->group && !member->background;

    if (holds_place) group_count_place(member, -1);
    if (member) member->place_waits += change;
    if (holds_place) group_count_place(member, 1);
}

/* The current task is about to wait for `tasks`, which may be waiting for a place in
 * turn. Returns the fiber of the member that this stalls, or nil. */
static VALUE
group_join_begin(struct task *const *tasks, long count)
{
    const struct group *group = scheduled_of(tasks[0])->group;
    struct scheduled_task *member = group ? group_member_behind(group, group->scheduler->current) : NULL;

    if (!member) return Qnil;

    for (long i = 1; i < count; i++) {
        if (scheduled_of(tasks[i])->group != group) return Qnil;
    }
    group_count_stall(member, 1);
    group_changed(group);
    return task_fiber(&member->core);
}

static void
group_join_end(VALUE fiber)
{
    struct task *task = NIL_P(fiber) ? NULL : task_of_fiber(fiber);

    if (task && !task_main_p(task)) group_count_stall(scheduled_of(task), -1); /* or else it has forked */
}

/* The caller, if it is one of them, is left for the last. */
static void
group_kill_members(const struct group *group)
{
    struct scheduled_task *member;
    struct task *caller = NULL;

    ccan_list_for_each(&group->members, member, member_node) {
        if (task_is_caller_p(&member->core)) caller = &member->core;
        else task_kill(&member->core);
    }
    if (caller) task_kill(caller);
}

static void
group_stop(struct group *group, enum group_state state)
{
    if (group->state == GROUP_OPEN) group->state = state;
    group_changed(group);
    group_kill_members(group);
}

static void
group_disown(struct group *group)
{
    if (group->owner) ccan_list_del(&group->node);
    group->owner = NULL;
}

static void background_inherit(struct task *task); /* api/background.c */

/* `task` is new, and its creator is current. */
static inline void
group_enrol(struct task *task)
{
    struct scheduled_task *member = scheduled_of(task);
    struct group_host *host = group_host_of(task->scheduler->current);
    struct group *group = host->enrolling;

    ccan_list_head_init(&member->host.groups);
    if (!group) return;

    /* It gets the place that its creator was promised. */
    host->enrolling = NULL;
    member->group = group;
    ccan_list_add_tail(&group->members, &member->member_node);
    group->member_count++;
    background_inherit(task); /* api/background.c */
    if (group->state != GROUP_OPEN) task_kill(task); /* others have run since the promise */
}

/* `task` is DONE. */
static inline void
group_retire(struct task *task)
{
    struct scheduled_task *member = scheduled_of(task);
    struct group *group = member->group;

    /* It has left their blocks in a fiber that it never resumed again. */
    for (struct group *own; (own = ccan_list_top(&member->host.groups, struct group, node)) != NULL;) {
        group_disown(own);
        group_stop(own, GROUP_ABANDONED);
    }
    if (!group) return;

    if (member->background) group->background_count--;
    else group_count_place(member, -1);
    ccan_list_del(&member->member_node);
    group->member_count--;
    member->group = NULL;
    group_changed(group);
}

/* The task that is in the block, if any. Another than its owner may have resumed an Enumerator. */
static struct task *
group_runner(const struct group *group)
{
    if (!group->ec || !group->owner || vm_fiber_yielding_p(group->ec)) return NULL;

    struct task *task = task_containing(group->ec);
    return task && task->life != TASK_DONE ? task : group->owner;
}

/* An error that the group cannot raise, since something else has come first. */
static void
group_report(VALUE fiber, VALUE error)
{
    failure_write(rb_sprintf("%"PRIsVALUE" raised an exception while its group was being cancelled:\n", fiber), error);
}

/* Runs on a task whose error has just been recorded. Returns false if it is in no group. */
static bool
group_take_failure(struct task *task)
{
    struct group *group = scheduled_of(task)->group;

    if (!group) return false;

    failure_collect(task);
    if (group->state != GROUP_OPEN) {
        bool seen = group->failed_fiber && task->result == task_of_fiber(group->failed_fiber)->result;

        if (!seen && !failure_hand_over(task)) group_report(task_fiber(task), task->result);
        return true;
    }

    group->failed_fiber = task_fiber(task);
    group_stop(group, GROUP_FAILED);

    /* An exception, not a kill or a throw: a transaction must see that it has failed. */
    VALUE cancellation = rb_exc_new_cstr(eGroupCancel, "a member of the group has failed");
    group->cancellation = cancellation;
    if (group_runner(group)) task_interrupt(group_runner(group), cancellation);
    return true;
}

static void
group_host_after_fork(struct group_host *host)
{
    for (struct group *group; (group = ccan_list_top(&host->groups, struct group, node)) != NULL;) {
        group_disown(group);
        line_disband(&group->applicants, false);
        line_disband(&group->draining, false);
    }
    host->enrolling = NULL;
}

/* Their members are about to be dropped, and nobody is to be woken or killed for that. */
static void
groups_after_fork(struct scheduler *s)
{
    struct task *task;

    group_host_after_fork(group_host_of(&s->main));
    ccan_list_for_each(&s->live, task, live_node) group_host_after_fork(group_host_of(task));
}
