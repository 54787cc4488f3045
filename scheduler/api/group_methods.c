/* Fiber.group, Fiber::Group and Fiber.join_any. */

static VALUE cGroup;

/* The members mark it, and the scheduler marks them. */
static void
group_mark(void *pointer)
{
    const struct group *group = pointer;

    rb_gc_mark(group->self);
    rb_gc_mark(group->failed_fiber);
    rb_gc_mark(group->cancellation);
    if (group->scheduler) rb_gc_mark(group->scheduler->self);
    if (group->ec) rb_gc_mark_movable(vm_fiber_object(group->ec));
}

static const rb_data_type_t group_type = {
    "fiber_group",
    {group_mark, RUBY_TYPED_DEFAULT_FREE,},
    0, 0, RUBY_TYPED_FREE_IMMEDIATELY
};

static struct group *
group_new(struct scheduler *s, size_t limit)
{
    struct group *group;
    VALUE self = TypedData_Make_Struct(cGroup, struct group, &group_type, group);

    *group = (struct group){.self = self, .scheduler = s, .owner = s->current, .ec = GET_EC(), .limit = limit};
    ccan_list_head_init(&group->members);
    ccan_list_head_init(&group->draining);
    ccan_list_head_init(&group->applicants);
    ccan_list_add_tail(&group_host_of(s->current)->groups, &group->node);
    return group;
}

static VALUE
group_drain(VALUE argument)
{
    struct group *group = (struct group *)argument;

    while (group->member_count) {
        struct task_wait wait = wait_new_event(group->scheduler, "group", group->self, NO_DEADLINE);

        if (group->member_count == group->background_count) group_kill_members(group);
        wait_among(&group->draining, &wait);
    }
    return Qnil;
}

/* When every wait kills its task, ours must still be there for the members to end. */
static VALUE
group_drain_firmly(VALUE argument)
{
    return ((struct group *)argument)->scheduler->aborting ? rb_builtin_scheduler_shield(group_drain, argument, false) : group_drain(argument);
}

/* A second Ctrl-C, or a deadlock, ends the members' ensure blocks too. */
static void
group_hurry(const struct group *group)
{
    struct scheduled_task *member;

    ccan_list_for_each(&group->members, member, member_node) task_interrupt(&member->core, RUBY_FATAL_TASK_KILLED);
}

/* How the block was left: a tag, and the errinfo that goes with it. */
struct departure {
    int state;
    VALUE error;
    bool unrelated; /* to the block's cancellation */
};

/* Waits for the members, whatever comes meanwhile. */
static void
group_end(struct group *group, struct departure *departure)
{
    rb_execution_context_t *ec = GET_EC();
    VALUE interrupts = VM_INTERRUPTS(GET_THREAD());
    long pending = RARRAY_LEN(interrupts);

    group->ec = NULL;
    if (group->cancellation) rb_ary_delete_same(interrupts, group->cancellation);
    departure->unrelated = RARRAY_LEN(interrupts) < pending;
    if (departure->state) group_stop(group, GROUP_ABANDONED);

    while (group->member_count) {
        int state;

        /* As in an ensure block, it is the cause of whatever replaces it. */
        VM_ERRINFO(ec) = departure->state == TAG_RAISE && departure->error != group->cancellation ? departure->error : Qnil;
        rb_protect(group_drain_firmly, (VALUE)group, &state);
        if (!state) break;

        if (group->state != GROUP_OPEN && state == TAG_RAISE && failure_concerns_main_p(VM_ERRINFO(ec))) group_hurry(group);
        if (departure->state != TAG_FATAL) *departure = (struct departure){state, VM_ERRINFO(ec), true};
        group_stop(group, GROUP_ABANDONED);
    }

    group->state = GROUP_ENDED;
    group_disown(group);
    group_changed(group);
}

/* A member's error comes before whatever the block made of its cancellation, but
 * not before a kill, a signal, a Timeout or a throw. The other one is reported. */
static void
group_settle(const struct group *group, struct departure departure, VALUE outer_error)
{
    VALUE failure = group->failed_fiber ? task_of_fiber(group->failed_fiber)->result : Qnil;
    bool raised = departure.state == TAG_RAISE;

    VM_ERRINFO(GET_EC()) = outer_error;
    if (!NIL_P(failure)) {
        if (!departure.state || (raised && (departure.error == group->cancellation || departure.error == failure))) rb_exc_raise(failure);
        if (raised && !departure.unrelated && RTEST(rb_obj_is_kind_of(departure.error, rb_eStandardError))) {
            group_report(rb_fiber_current(), departure.error);
            rb_exc_raise(failure);
        }
        if (!failure_hand_over(task_of_fiber(group->failed_fiber))) group_report(group->failed_fiber, failure);
    }
    if (!departure.state) return;

    VM_ERRINFO(GET_EC()) = departure.error;
    rb_jump_tag(departure.state);
}

static VALUE
group_run(VALUE limit)
{
    struct group *group = group_new(current_scheduler(), NUM2SIZET(limit));
    VALUE self = group->self, outer_error = VM_ERRINFO(GET_EC());
    struct departure departure;
    VALUE result = rb_protect(rb_yield, self, &departure.state);

    departure.error = VM_ERRINFO(GET_EC());
    group_end(group, &departure);
    group_settle(group, departure, outer_error);
    RB_GC_GUARD(self);
    return result;
}

/* On a thread that has no scheduler. Other fibers that the block has scheduled end with it. */
static VALUE
group_run_alone(VALUE limit)
{
    VALUE scheduler = rb_fiber_scheduler_set(rb_builtin_scheduler_new());
    int state;
    VALUE result = rb_protect(group_run, limit, &state), error = VM_ERRINFO(GET_EC());
    struct scheduler *s = RTYPEDDATA_DATA(scheduler);

    if (s == current_scheduler() && s->current == &s->main) {
        if (state) state = scheduler_shut_down(s, state);
        else scheduler_close(scheduler);
    }
    RB_GC_GUARD(error);
    RB_GC_GUARD(scheduler);
    if (state) rb_jump_tag(state);
    return result;
}

static VALUE
group_limit_argument(int argc, const VALUE *argv)
{
    const ID keyword = rb_intern("limit");
    VALUE options, limit = Qundef;

    rb_scan_args(argc, argv, "0:", &options);
    if (!NIL_P(options)) rb_get_kwargs(options, &keyword, 0, 1, &limit);
    if (NIL_OR_UNDEF_P(limit)) return INT2FIX(FIXNUM_MAX);

    if (!RB_INTEGER_TYPE_P(limit)) rb_raise(rb_eTypeError, "limit must be an Integer or nil, not %"PRIsVALUE, rb_obj_class(limit));
    if (FIXNUM_P(limit) ? FIX2LONG(limit) < 1 : RBIGNUM_NEGATIVE_P(limit)) rb_raise(rb_eArgError, "limit must be positive, not %"PRIsVALUE, limit);
    return FIXNUM_P(limit) ? limit : INT2FIX(FIXNUM_MAX);
}

/*
 *  call-seq:
 *    Fiber.group(limit: nil) {|group| ... } -> object
 *
 *  Yields a Fiber::Group, and returns the block's value once every fiber that
 *  was scheduled in it has ended. No member outlives this call: if the block is
 *  left in any other way, they are killed, and their +ensure+ blocks waited for.
 *
 *    pages = Fiber.group(limit: 20) do |group|
 *      urls.map {|url| group.schedule { Net::HTTP.get(url) } }.map(&:value)
 *    end
 *
 *  A member's first error cancels the others and the block, and is raised from
 *  here. The members' other errors go to Fiber::BuiltinScheduler#on_error, or are printed.
 *
 *  On a thread with no scheduler, the built-in one is installed for the block.
 *  Under any other, this raises FiberError.
 */
static VALUE
fiber_s_group(int argc, VALUE *argv, VALUE klass)
{
    VALUE limit = group_limit_argument(argc, argv), front = VM_FRONT(GET_THREAD());

    if (!rb_block_given_p()) rb_raise(rb_eArgError, "Fiber.group needs a block");
    if (NIL_P(front)) return group_run_alone(limit);

    /* If it is a proxy for ours, any call makes that known. */
    if (!current_scheduler()) rb_check_funcall(front, rb_intern("closed?"), 0, NULL);
    if (!current_scheduler()) rb_raise(eFiberError, "Fiber.group needs the built-in scheduler, but this thread has %"PRIsVALUE, rb_obj_class(front));
    return group_run(limit);
}

static void
group_check_open(const struct group *group)
{
    if (group->state == GROUP_ENDED) rb_raise(eFiberError, "the group has ended");
    if (group->scheduler != current_scheduler()) rb_raise(eFiberError, group->scheduler->backend ? "the group belongs to another thread" : "the group's scheduler is closed");
    if (group->state == GROUP_OPEN) return;

    if (group->cancellation && group_runner(group) == group->scheduler->current) {
        rb_ary_delete_same(VM_INTERRUPTS(GET_THREAD()), group->cancellation);
        rb_exc_raise(group->cancellation);
    }
    vm_check_interrupts_blocking(GET_EC()); /* a member may have deferred its kill until it would wait */
    rb_raise(eFiberError, "the group is being cancelled");
}

struct application {
    struct group *group;
    struct scheduled_task *member;
    struct waiter waiter;
};

static VALUE
application_wait(VALUE argument)
{
    struct application *application = (struct application *)argument;
    struct group *group = application->group;

    for (;;) {
        group_check_open(group);

        const struct waiter *first = line_first(&group->applicants);
        if ((!first || first == &application->waiter) && group_has_room_p(group)) break;

        struct task_wait wait = wait_new_event(group->scheduler, "group", group->self, NO_DEADLINE);
        group_changed(group);
        wait_in_line(&application->waiter, &wait);
    }
    group->places++;
    return Qnil;
}

static VALUE
application_end(VALUE argument)
{
    struct application *application = (struct application *)argument;

    ccan_list_del(&application->waiter.node);
    group_count_stall(application->member, -1);
    group_changed(application->group);
    return Qnil;
}

static void
group_take_place(struct group *group)
{
    if (LIKELY(group->places < group->limit && !line_first(&group->applicants))) {
        group->places++;
        return;
    }

    struct task *task = group->scheduler->current;
    struct application application = {group, group_member_behind(group, task)};
    VALUE member = application.member ? task_fiber(&application.member->core) : Qnil;

    line_join(&group->applicants, &application.waiter, task);
    group_count_stall(application.member, 1);
    rb_ensure(application_wait, (VALUE)&application, application_end, (VALUE)&application);
    RB_GC_GUARD(member);
}

/*
 *  call-seq:
 *    schedule(*arguments) {|*arguments| ... } -> fiber
 *
 *  Does what Fiber.schedule does, and makes the fiber a member. At the limit, it
 *  first waits until a member has ended.
 *
 *  A member may schedule more. If all of them are waiting to do so, or for each
 *  other's end, one is let through above the limit, since none could end otherwise.
 *
 *  Raises FiberError after the group has ended, and on another thread.
 */
static VALUE
group_schedule(int argc, VALUE *argv, VALUE self)
{
    struct group *group = RTYPEDDATA_DATA(self);
    rb_execution_context_t *ec = GET_EC();
    int kw_splat = rb_keyword_given_p();
    volatile VALUE fiber = Qnil;
    enum ruby_tag_type state;

    if (!rb_block_given_p()) rb_raise(rb_eArgError, "Fiber::Group#schedule needs a block");
    group_check_open(group);
    group_take_place(group);

    struct group_host *host = group_host_of(group->scheduler->current);
    struct group *outer = host->enrolling;

    host->enrolling = group;
    VM_PROTECT(ec, state, fiber = rb_fiber_scheduler_fiber(group->scheduler->front, argc, argv, kw_splat));
    if (host->enrolling == group) { /* no task has started */
        group->places--;
        group_changed(group);
    }
    host->enrolling = outer;

    if (state != TAG_NONE) EC_JUMP_TAG(ec, state);
    return fiber;
}

/*
 *  call-seq:
 *    cancel -> nil
 *
 *  Kills the members. The block goes on, and may schedule more.
 */
static VALUE
group_cancel(VALUE self)
{
    group_kill_members(RTYPEDDATA_DATA(self));
    return Qnil;
}

/*
 *  call-seq:
 *    Fiber.join_any(fibers, limit = nil) -> fiber or nil
 *
 *  Returns the first of the scheduled +fibers+ to have ended, and waits for one
 *  if none has; or +nil+ after +limit+ seconds. It does not raise that one's error.
 *
 *    Fiber.group do |group|
 *      Fiber.join_any(mirrors.map {|url| group.schedule { get(url) } }).value.tap { group.cancel }
 *    end
 */
static VALUE
fiber_s_join_any(int argc, VALUE *argv, VALUE klass)
{
    rb_hrtime_t deadline = deadline_from_checked_limit(rb_check_arity(argc, 1, 2) == 2 ? argv[1] : Qnil);
    VALUE fibers = rb_ary_dup(rb_convert_type(argv[0], T_ARRAY, "Array", "to_ary")), storage;
    long count = RARRAY_LEN(fibers);

    if (!count) rb_raise(rb_eArgError, "no fibers to wait for");

    struct join join = {ALLOCV_N(struct task *, storage, count), count, rb_ary_freeze(fibers), deadline};
    for (long i = 0; i < count; i++) join.tasks[i] = joinable_task(RARRAY_AREF(fibers, i), "join");

    const struct task *winner = join_any(&join);
    VALUE fiber = winner ? task_fiber(winner) : Qnil;

    ALLOCV_END(storage);
    RB_GC_GUARD(fibers);
    return fiber;
}

/*
 *  Document-class: Fiber::Group
 *
 *  The fibers that belong to one call of Fiber.group.
 */

/*
 *  Document-class: Fiber::Group::Cancel
 *
 *  Raised in the block of Fiber.group when a member has failed, and never out of
 *  it. It is no StandardError, so a bare +rescue+ lets it pass.
 */

static void
Init_scheduler_group(VALUE cFiber)
{
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
#endif
    cGroup = rb_define_class_under(cFiber, "Group", rb_cObject);
    eGroupCancel = rb_define_class_under(cGroup, "Cancel", rb_eException);
    rb_undef_alloc_func(cGroup);
    rb_undef_method(CLASS_OF(cGroup), "new");
    rb_define_method(cGroup, "schedule", group_schedule, -1);
    rb_define_method(cGroup, "cancel", group_cancel, 0);
    rb_define_singleton_method(cFiber, "group", fiber_s_group, -1);
    rb_define_singleton_method(cFiber, "join_any", fiber_s_join_any, -1);
}
