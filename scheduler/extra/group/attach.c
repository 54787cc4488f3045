/* Where groups take part in the lives of tasks and of the scheduler, and in its reports. */

#define DEEPEST_INDENT 40

static void
group_initialize_task(struct task *task)
{
    struct group_task *state = group_task_of(task);

    ccan_list_head_init(&state->groups);
    ccan_list_head_init(&state->cancellee.scopes);
    state->scope.ec = task_base(task);
    state->scope.outer_error = Qnil;
}

static void
group_mark_task(struct scheduler *s, struct task *task)
{
    const struct group_task *state = group_task_of(task);
    const struct group *group;

    ccan_list_for_each(&state->groups, group, node) rb_gc_mark(group->self);
    if (UNLIKELY(state->scope.error)) cancel_mark(&state->scope);
    if (state->group) rb_gc_mark(state->group->self);
}

static void
group_task_ending(struct scheduler *s, struct task *task)
{
    cancel_close(s, &group_task_of(task)->scope);
}

static void
group_task_reported(struct scheduler *s, struct task *task)
{
    for (struct group *group; (group = group_left_behind(task)) != NULL;) task_clean_up(task, group_give_up, (VALUE)group);
}

static void
group_task_done(struct scheduler *s, struct task *task)
{
    group_retire(task);
    background_retire(task);
}

static void
group_forked(struct scheduler *s, struct task *survivor)
{
    groups_after_fork(s);
}

static bool
group_expects_p(const struct task *task, VALUE error)
{
    return cancel_requested_p(task) && cancel_error_p(error);
}

static bool
group_nested_p(const struct task *task)
{
    return group_owner_of(task);
}

static void
group_describe(struct description *description, struct task *owner, int depth)
{
    const struct group *group;
    struct group_task *task;

    ccan_list_for_each(&group_task_of(owner)->groups, group, node) {
        if (description->count == description->limit) return;

        describe_append(description->text, rb_sprintf("%*s%"PRIsVALUE" has %"PRIuSIZE" member(s)\n", 2 * depth + 2, "", rb_any_to_s(group->self), group->member_count));
        ccan_list_for_each(&group->members, task, node) describe_branch(description, task_of_member(task), depth < DEEPEST_INDENT ? depth + 1 : depth);
    }
}

static void
group_annotate(const struct task *task, VALUE hash)
{
    if (!group_nested_p(task)) return;

    rb_hash_aset(hash, ID2SYM(rb_intern("group")), group_task_of(task)->group->self);
    rb_hash_aset(hash, ID2SYM(rb_intern("parent")), task_fiber(group_owner_of(task)));
}

static void
group_initialize(struct scheduler *s)
{
    ccan_list_head_init(&groups_of(s)->suspended);
    scheduler_observe(s, MOMENT_FORKED, group_forked);
    scheduler_observe(s, MOMENT_MARKING, group_mark_task);
    scheduler_observe(s, MOMENT_TASK_ENDING, group_task_ending);
    scheduler_observe(s, MOMENT_TASK_REPORTED, group_task_reported);
    scheduler_observe(s, MOMENT_TASK_DONE, group_task_done);
}

static void
group_attach(void)
{
    static const struct module module = {
        .scheduler_size = sizeof(struct group_layer),
        .task_size = sizeof(struct group_task),
        .initialize = group_initialize,
        .initialize_task = group_initialize_task,
    };
    static const struct join_watcher watcher = {group_join_begin, group_join_end};
    struct api_points *points = api_points();

    group_attachment = module_attach(&module);
    join_set_watcher(&watcher);
    points->expected_p = group_expects_p;
    points->claim = group_take_failure;
    points->closing = groups_drop;
    points->draining = background_dismiss;
    points->shutting_down = groups_give_up_dropped;
    points->ending_p = cancel_requested_p;
    points->nested_p = group_nested_p;
    points->describe_nested = group_describe;
    points->annotate = group_annotate;
}
