/* Fiber.group, Fiber::Group and Fiber.join_any. */

#include "scheduler/extra/group/group.h"
#include "scheduler/extra/group/cancel.c"
#include "scheduler/extra/group/members.c"
#include "scheduler/extra/group/background.c"
#include "scheduler/extra/group/errand.c"
#include "scheduler/extra/group/end.c"
#include "scheduler/extra/group/schedule.c"
#include "scheduler/extra/group/attach.c"

static VALUE cGroup;

static struct scheduler *(*group_host)(void);

/* `host` returns the scheduler for the members of guests. */
static inline void
group_set_host(struct scheduler *(*host)(void))
{
    group_host = host;
}

/* The members mark it, and the scheduler marks them. */
static void
group_mark(void *pointer)
{
    const struct group *group = pointer;

    rb_gc_mark(group->self);
    rb_gc_mark(group->failed_fiber);
    rb_gc_mark(group->known_errors);
    cancel_mark(&group->block);
    if (group->scheduler) rb_gc_mark(scheduler_object(group->scheduler));
    if (group->block.ec) rb_gc_mark_movable(vm_fiber_object(group->block.ec));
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

    *group = (struct group){.self = self, .scheduler = s, .guest = s != current_scheduler(), .limit = limit};
    group->owner = group->guest ? main_task(s) : current_task(s);
    group->block = group->guest ? (struct cancel_scope){.outer_error = vm_errinfo(GET_EC())} : cancel_scope_here(group->owner);
    ccan_list_head_init(&group->members);
    ccan_list_head_init(&group->draining);
    ccan_list_head_init(&group->applicants);
    ccan_list_add_tail(&group_task_of(group->owner)->groups, &group->node);
    return group;
}

static VALUE
group_run(VALUE limit)
{
    struct group *group = group_new(current_scheduler() ? current_scheduler() : group_host(), NUM2SIZET(limit));
    VALUE self = group->self;
    int state;
    VALUE result = rb_protect(rb_yield, self, &state), error = vm_errinfo(GET_EC());
    struct departure departure = group_end(group, (struct departure){state, error});

    vm_set_errinfo(GET_EC(), group->block.outer_error);
    RB_GC_GUARD(self);
    if (!departure.state) return result;
    if (departure.state == TAG_RAISE && departure.error != error) rb_exc_raise(departure.error);

    vm_set_errinfo(GET_EC(), departure.error);
    rb_jump_tag(departure.state);
    UNREACHABLE_RETURN(Qnil);
}

/* The scheduler is there only for groups, which Enumerators may end in any order.
 * Other fibers that the blocks have scheduled end with the last. */
static VALUE
group_run_temporary(struct scheduler *s, VALUE limit)
{
    VALUE scheduler = scheduler_object(s);
    int state;
    VALUE result = rb_protect(group_run, limit, &state), error = vm_errinfo(GET_EC());

    if (s == current_scheduler() && current_task(s) == main_task(s) && ccan_list_empty(&group_task_of(main_task(s))->groups)) {
        groups_of(s)->temporary = false;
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
 *  left in any other way, they are cancelled, and their +ensure+ blocks waited for.
 *
 *    pages = Fiber.group(limit: 20) do |group|
 *      urls.map {|url| group.schedule { Net::HTTP.get(url) } }.map(&:value)
 *    end
 *
 *  A member's first error cancels the others and the block, and is raised from
 *  here, unless something else was leaving the block already. Errors that cannot be
 *  raised go to Fiber::BuiltinScheduler#on_error, or are printed.
 *
 *  On a thread with no scheduler, the built-in one is installed for the block.
 *  Under any other, the members run on the thread of Thread::Light.scheduler, as
 *  light threads do. The block is then not cancelled: a member's error comes from
 *  the block's next Fiber::Group#schedule, or at its end.
 */
static VALUE
fiber_s_group(int argc, VALUE *argv, VALUE klass)
{
    VALUE limit = group_limit_argument(argc, argv), front = vm_front(GET_THREAD());

    if (!rb_block_given_p()) rb_raise(rb_eArgError, "Fiber.group needs a block");
    if (NIL_P(front)) groups_of(scheduler_of(rb_fiber_scheduler_set(rb_builtin_scheduler_new())))->temporary = true;

    if (!scheduler_behind_front() && !group_host) rb_raise(eFiberError, "Fiber.group needs the built-in scheduler, but this thread has %"PRIsVALUE, rb_obj_class(front));
    return current_scheduler() && groups_of(current_scheduler())->temporary ? group_run_temporary(current_scheduler(), limit) : group_run(limit);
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
 *  Any thread may call this. The member runs on the group's thread, so the call
 *  waits until that lets its fibers run. Raises FiberError after the group has ended.
 */
static VALUE
group_schedule(int argc, VALUE *argv, VALUE self)
{
    if (!rb_block_given_p()) rb_raise(rb_eArgError, "Fiber::Group#schedule needs a block");

    struct group *group = RTYPEDDATA_DATA(self);
    return (group->scheduler == current_scheduler() ? group_admit : group_admit_from_afar)(group, rb_block_proc(), argc, argv, rb_keyword_given_p());
}

/*
 *  call-seq:
 *    cancel -> nil
 *
 *  Raises Fiber::Group::Cancel in the members. The block goes on, and may
 *  schedule more. Any thread may call this.
 */
static VALUE
group_cancel(VALUE self)
{
    group_cancel_members(RTYPEDDATA_DATA(self), "the group was cancelled");
    RUBY_VM_CHECK_INTS(GET_EC()); /* the caller may be one of them */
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
 *  Raised in a member or a background fiber to end it, quietly and with the value
 *  +nil+; and in the block of Fiber.group when a member has failed. It is no
 *  StandardError, so a bare +rescue+ lets it pass.
 *
 *  It never interrupts an +ensure+ block that an exception, a kill or a +throw+ is
 *  passing through, and gives other clean-up a second. A fiber that rescues it and
 *  is still running a second later gets a warning and is cancelled again. After
 *  another second it is killed.
 */

static void
Init_scheduler_group(void)
{
    group_attach();
    Init_scheduler_background();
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
