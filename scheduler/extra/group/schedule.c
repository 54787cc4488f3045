/* Starting a member: whether it may, its place, and which task it is. */

/* Whether the group's cancellation is on its way to `task`, through the groups in between. */
static bool
group_reaches_p(const struct group *group, const struct task *task)
{
    const struct group *own = group_task_of(task)->group;

    if (own == group) return true;

    /* A group that was opened in the block is cancelled with the block, which only a failure does. */
    for (const struct group *outer; own && (outer = group_enclosing(own)) != NULL; own = outer) {
        if (outer == group) return group->state == GROUP_FAILED || own->owner != group->owner;
    }
    return false;
}

static void
group_check_open(struct group *group)
{
    if (group->state == GROUP_ENDED) rb_raise(eFiberError, "the group has ended");
    if (group->scheduler != current_scheduler()) rb_raise(eFiberError, scheduler_installed_p(group->scheduler) ? "the group belongs to another thread" : "the group's scheduler is closed");
    if (LIKELY(group->state == GROUP_OPEN)) return;

    struct task *task = current_task(group->scheduler);

    if (group->block.error && cancel_runner(&group->block) == task) {
        /* To raise would replace what is leaving. The new member is cancelled when the block ends. */
        if (cancel_unwinding_p(&group->block, task)) return;
        cancel_raise(&group->block);
    }
    if (group_reaches_p(group, task)) {
        struct cancel_scope *scope = &group_task_of(task)->scope;

        cancel_task(task, "the group is being cancelled");
        vm_check_interrupts_blocking(GET_EC());
        if (scope->ec && !cancel_pending_p(scope) && !cancel_unwinding_p(scope, task)) cancel_raise(scope);
    }
    rb_raise(eFiberError, "the group is being cancelled");
}

struct place_request {
    struct group *group;
    struct group_task *member;
    struct waiter waiter;
};

static VALUE
place_await(VALUE argument)
{
    struct place_request *request = (struct place_request *)argument;
    struct group *group = request->group;

    for (;;) {
        group_check_open(group);

        const struct waiter *first = line_first(&group->applicants);
        if ((!first || first == &request->waiter) && group_has_room_p(group)) break;

        struct task_wait wait = wait_new_event(group->scheduler, "group", group->self, NO_DEADLINE);
        group_changed(group);
        wait_in_line(&request->waiter, &wait);
    }
    group->places++;
    return Qnil;
}

static VALUE
place_request_end(VALUE argument)
{
    struct place_request *request = (struct place_request *)argument;

    ccan_list_del(&request->waiter.node);
    group_count_stall(request->member, -1);
    group_changed(request->group);
    return Qnil;
}

static void
group_take_place(struct group *group)
{
    if (LIKELY(group->places < group->limit && !line_first(&group->applicants))) {
        group->places++;
        return;
    }

    struct task *task = current_task(group->scheduler);
    struct place_request request = {group, group_member_behind(group, task)};
    VALUE member = request.member ? task_fiber(task_of_member(request.member)) : Qnil;

    line_join(&group->applicants, &request.waiter, task);
    group_count_stall(request.member, 1);
    rb_ensure(place_await, (VALUE)&request, place_request_end, (VALUE)&request);
    RB_GC_GUARD(member);
}

/* An override of #fiber may wrap the block, and start other fibers too. So it gets a
 * block that makes a member of the new task that calls it. That block keeps its state in an Array, the *ticket*. */
enum ticket_field {
    TICKET_GROUP, /* false once the place is taken, or given back */
    TICKET_BLOCK,
    TICKET_STATE,   /* the group's, when it was issued */
    TICKET_STARTED, /* how many tasks there had been */
};

/* Returns false if `task` cannot have it. */
static bool
ticket_redeem(VALUE ticket, struct task *task)
{
    if (!RARRAY_AREF(ticket, TICKET_GROUP)) return false;

    struct group *group = RTYPEDDATA_DATA(RARRAY_AREF(ticket, TICKET_GROUP));

    if (task_scheduler(task) != group->scheduler || task_serial(task) <= NUM2SIZET(RARRAY_AREF(ticket, TICKET_STARTED))) return false;
    if (task_life(task) >= TASK_ENDING || group_task_of(task)->group) return false;

    if (group->state != GROUP_ENDED) {
        RARRAY_ASET(ticket, TICKET_GROUP, Qfalse);
        group_enrol(group, task);
    }
    if (INT2FIX(group->state) != RARRAY_AREF(ticket, TICKET_STATE)) cancel_task(task, "the group is being cancelled");
    return true;
}

static VALUE
ticket_call(RB_BLOCK_CALL_FUNC_ARGLIST(first, ticket))
{
    int kw_splat = rb_keyword_given_p();

    if (current_scheduler() && ticket_redeem(ticket, current_task(current_scheduler()))) vm_check_interrupts_blocking(GET_EC());
    return rb_proc_call_with_block_kw(RARRAY_AREF(ticket, TICKET_BLOCK), argc, argv, blockarg, kw_splat);
}

struct admission {
    struct group *group;
    int argc;
    const VALUE *argv;
    int kw_splat;
    VALUE ticket;
};

static VALUE
admission_through_override(VALUE argument)
{
    struct admission *admission = (struct admission *)argument;
    const struct group *group = admission->group;
    struct scheduler *s = group->scheduler;

    admission->ticket = rb_obj_hide(rb_ary_new_from_args(4, group->self, rb_block_proc(), INT2FIX(group->state), SIZET2NUM(last_task_serial(s))));

    VALUE block = rb_proc_new(ticket_call, admission->ticket);
    VALUE fiber = rb_funcall_with_block_kw(scheduler_front(s), rb_intern("fiber"), admission->argc, admission->argv, block, admission->kw_splat);

    /* The wrapper may be waiting before it calls the block. */
    if (RTEST(rb_obj_is_fiber(fiber)) && task_of_fiber(fiber)) ticket_redeem(admission->ticket, task_of_fiber(fiber));
    return fiber;
}

static VALUE
admission_end(VALUE argument)
{
    const struct admission *admission = (struct admission *)argument;

    if (admission->ticket && !RARRAY_AREF(admission->ticket, TICKET_GROUP)) return Qnil;

    if (admission->ticket) RARRAY_ASET(admission->ticket, TICKET_GROUP, Qfalse);
    admission->group->places--;
    group_changed(admission->group);
    return Qnil;
}

/* Runs the caller's block as a member, and returns its fiber. */
static VALUE
group_admit(struct group *group, int argc, const VALUE *argv, int kw_splat)
{
    struct scheduler *s = group->scheduler;
    struct admission admission = {group, argc, argv, kw_splat};

    if (s == current_scheduler()) task_pace(s);
    group_check_open(group);
    group_take_place(group);

    if (scheduler_front(s) != scheduler_object(s) || !rb_method_basic_definition_p(CLASS_OF(scheduler_object(s)), rb_intern("fiber"))) {
        return rb_ensure(admission_through_override, (VALUE)&admission, admission_end, (VALUE)&admission);
    }

    rb_execution_context_t *ec = GET_EC();
    struct task *volatile task = NULL;
    enum ruby_tag_type state;

    /* Nothing else runs between the promise of a place and the enrolment. */
    VM_PROTECT(ec, state, task = scheduler_new_task(s, argc, argv, kw_splat));
    if (state != TAG_NONE) {
        admission_end((VALUE)&admission);
        EC_JUMP_TAG(ec, state);
    }
    group_enrol(group, task);
    return task_launch(task);
}
