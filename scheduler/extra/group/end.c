/* Leaving Fiber.group: waiting for the members, and choosing what goes on.
 * Rules 4 to 8 of group.h. */

/* How the group is being left: a tag, and the errinfo that goes with it. */
struct departure {
    int state;
    VALUE error;
};

struct group_ending {
    struct group *group;
    struct departure departure;
    bool yields;      /* a member's error may replace `departure` */
    VALUE carried;    /* the last error that was left to go on as a cause, or false */
    VALUE unreported; /* an Array of errors, each followed by its fiber; or false */
};

enum departure_weight {
    WEIGHT_NONE,
    WEIGHT_ORDINARY,
    WEIGHT_FIBER_KILL, /* of an Enumerator's fiber, say, and not of the whole task */
    WEIGHT_SIGNAL,
    WEIGHT_KILL,
};

/* A real signal comes only to the main task, and never as a subclass. */
static bool
departure_signal_p(VALUE error)
{
    const struct scheduler *s = current_scheduler();

    return (!s || current_task(s) == main_task(s)) && (rb_obj_class(error) == rb_eSignal || rb_obj_class(error) == rb_eInterrupt);
}

static enum departure_weight
departure_weight(struct departure departure)
{
    if (!departure.state) return WEIGHT_NONE;
    if (departure.state == TAG_FATAL) return departure.error == RUBY_FATAL_FIBER_KILLED ? WEIGHT_FIBER_KILL : WEIGHT_KILL;
    if (departure.state != TAG_RAISE) return WEIGHT_ORDINARY;
    return failure_concerns_main_p(departure.error) || departure_signal_p(departure.error) ? WEIGHT_SIGNAL : WEIGHT_ORDINARY;
}

/* Whether whoever gets the departure gets `error`. Nobody gets a cancellation. */
static bool
departure_carries_p(struct departure departure, VALUE error)
{
    if (departure.state != TAG_RAISE || cancel_error_p(departure.error)) return false;

    for (VALUE link = departure.error; RB_TYPE_P(link, T_OBJECT); link = rb_attr_get(link, rb_intern("cause"))) {
        if (link == error) return true;
    }
    return false;
}

/* The innermost Timeout block is 1. It is 0 if this is none's exception. */
static unsigned int
departure_timeout_level(struct departure departure)
{
    return departure.state == TAG_RAISE && current_scheduler() ? timeouts_level_of(current_task(current_scheduler()), departure.error) : 0;
}

static void
ending_note(struct group_ending *ending, VALUE error, VALUE fiber)
{
    if (departure_carries_p(ending->departure, error)) {
        ending->carried = error;
        return;
    }

    if (!ending->unreported) ending->unreported = rb_ary_hidden_new(2);
    rb_ary_push(rb_ary_push(ending->unreported, error), fiber);
}

/* `loser` will not go on. A cancellation, a signal or a Timeout is no error to report, but its cause may be. */
static void
ending_drop(struct group_ending *ending, struct departure loser)
{
    VALUE cause = ending->carried;

    if (loser.state != TAG_RAISE) return;

    if (cancel_error_p(loser.error)) {
        if (current_scheduler()) cancel_repeat(current_task(current_scheduler()), loser.error);
    }
    else if (departure_weight(loser) == WEIGHT_ORDINARY && !departure_timeout_level(loser)) {
        if (group_learn(ending->group, loser.error)) ending_note(ending, loser.error, rb_fiber_current());
    }
    else if (departure_carries_p(loser, cause)) {
        ending->carried = Qfalse;
        ending_note(ending, cause, rb_fiber_current());
    }
}

/* Something has come while it waited. */
static void
ending_interrupt(struct group_ending *ending, struct departure later)
{
    struct departure first = ending->departure;
    bool deadlock = later.state == TAG_RAISE && RTEST(rb_obj_is_kind_of(later.error, rb_eFatal));
    bool second = departure_weight(later) == WEIGHT_SIGNAL && departure_weight(first) >= WEIGHT_SIGNAL;
    bool wins = departure_weight(later) >= departure_weight(first) && !(first.state && cancel_error_p(later.error));

    /* The block that the later Timeout is for is being left anyway. */
    if (departure_timeout_level(later) && departure_timeout_level(later) < departure_timeout_level(first)) return;

    if (ending->group->state != GROUP_OPEN && (deadlock || second)) group_hurry(ending->group);
    if (wins) {
        ending->departure = later;
        ending->yields = false;
    }
    ending_drop(ending, wins ? first : later);
}

/* No member is left, and one has failed. */
static void
ending_settle(struct group_ending *ending)
{
    struct departure block = ending->departure;
    VALUE fiber = ending->group->failed_fiber, error = failure_error(task_of_fiber(fiber));

    ending->group->failed_fiber = Qfalse;
    if (ending->yields && !departure_carries_p(block, error)) {
        ending->departure = (struct departure){TAG_RAISE, error};
        ending->yields = false;
        rb_hash_delete(ending->group->known_errors, error); /* it may yet be replaced */
        ending_drop(ending, block);
    }
    else {
        ending_note(ending, error, fiber);
    }
}

static VALUE
ending_report(VALUE argument)
{
    const struct group_ending *ending = (struct group_ending *)argument;
    VALUE error = rb_ary_shift(ending->unreported), fiber = rb_ary_shift(ending->unreported);

    if (!departure_carries_p(ending->departure, error)) group_report(ending->group, error, fiber);
    return Qnil;
}

static VALUE
group_drain(VALUE argument)
{
    struct group *group = (struct group *)argument;
    struct task_wait wait = wait_new_event(group->scheduler, "group", group->self, NO_DEADLINE);

    if (group->member_count == group->background_count) group_cancel_members(group, "only background fibers are left");
    wait_among(&group->draining, &wait);
    return Qnil;
}

/* An aborting scheduler kills a task at any wait. The owner must outlast its members, so shield it. */
static VALUE
ending_drain(VALUE argument)
{
    const struct group *group = ((struct group_ending *)argument)->group;

    return scheduler_aborting_p(group->scheduler) ? rb_builtin_scheduler_shield(group_drain, (VALUE)group, false) : group_drain((VALUE)group);
}

/* Calls `step`, which may wait, as an ensure clause of the block. */
static void
ending_step(struct group_ending *ending, VALUE (*step)(VALUE))
{
    const struct departure *departure = &ending->departure;
    struct scheduler *s = ending->group->scheduler;
    struct cancellee *cancellee = cancellee_of(current_task(s));
    bool unwinding = s == current_scheduler() && (departure->state || ending->group->failed_fiber);
    VALUE fiber = scheduler_installed_p(s) ? task_fiber(current_task(s)) : Qnil;
    int state;

    /* It is the cause of whatever replaces it. */
    vm_set_errinfo(GET_EC(), departure->state == TAG_RAISE && !cancel_error_p(departure->error) ? departure->error : Qnil);
    cancellee->unwinding += unwinding;
    rb_protect(step, (VALUE)ending, &state);
    cancellee->unwinding -= unwinding;
    RB_GC_GUARD(fiber); /* in a forked child, nothing else keeps `cancellee` */

    if (state) ending_interrupt(ending, (struct departure){state, vm_errinfo(GET_EC())});
}

/* The block has been left by `departure`. Returns how to leave the group. */
static struct departure
group_end(struct group *group, struct departure departure)
{
    struct group_ending ending = {group, departure, !departure.state};

    cancel_close(group->scheduler, &group->block);
    if (departure.state == TAG_RAISE && group->block.sent) {
        ending.yields = cancel_own_error_p(&group->block, departure.error) || RTEST(rb_obj_is_kind_of(departure.error, rb_eStandardError));
    }

    for (;;) {
        if (ending.departure.state) group_stop(group, GROUP_ABANDONED);

        if (group->member_count) ending_step(&ending, ending_drain);
        else if (group->failed_fiber) ending_settle(&ending);
        else if (ending.unreported && RARRAY_LEN(ending.unreported)) ending_step(&ending, ending_report);
        else break;
    }

    group->state = GROUP_ENDED;
    group_disown(group);
    line_wake_all(&group->applicants);

    if (group->cut_short && (!ending.departure.state || cancel_own_error_p(&group->block, ending.departure.error))) {
        return (struct departure){TAG_RAISE, rb_exc_new_cstr(eFiberError, "the group was cancelled while its block was suspended")};
    }
    return ending.departure;
}
