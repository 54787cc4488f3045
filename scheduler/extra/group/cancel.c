/* Ending a task, or a group's block, by raising Fiber::Group::Cancel in it.
 *
 * The exception goes through the task's interrupts, so handle_interrupt defers it.
 * But before each wait the cancellation is *reviewed*, and put in or taken out again.
 * Rules 1 to 3 of group.h say when. Any other check for interrupts only takes it out.
 */

/* For how long code may run on, outside the ensure clauses that it is unwinding through. */
#define CANCEL_GRACE RB_HRTIME_PER_SEC

/* A loop may raise and rescue, or jump, for ever, and wait nowhere but in its ensure clause. */
#define MOST_ERRORS_AWAITED 8

static VALUE eGroupCancel;

static struct cancellee *
cancellee_of(struct task *task)
{
    return &group_task_of(task)->cancellee;
}

static bool
cancel_error_p(VALUE error)
{
    return RB_TYPE_P(error, T_OBJECT) && RTEST(rb_obj_is_kind_of(error, eGroupCancel));
}

/* Whether it is the scope's cancellation, or one that the program has raised in place of that. */
static bool
cancel_own_error_p(const struct cancel_scope *scope, VALUE error)
{
    for (; cancel_error_p(error); error = rb_attr_get(error, rb_intern("cause"))) {
        if (error == scope->error) return true;
    }
    return false;
}

/* Whether a kill has struck it. */
static bool
cancel_dying_p(const struct task *task)
{
    if (task_main_p(task)) return vm_dying_p(scheduler_thread(task_scheduler(task)));
    return task_life(task) == TASK_KILLED && !task_interrupt_queued_p(task, RUBY_FATAL_TASK_KILLED);
}

/* For what the current fiber is about to call. */
static struct cancel_scope
cancel_scope_here(struct task *task)
{
    rb_execution_context_t *ec = GET_EC();

    return (struct cancel_scope){
        .ec = ec,
        .outside = vm_extent(ec),
        .outer_error = vm_errinfo(ec),
        .outer_unwinding = cancellee_of(task)->unwinding,
        .outer_kill = cancel_dying_p(task),
        .outer_trap = vm_in_trap_p(ec),
    };
}

/* The task that is inside the scope, or NULL if its fiber is suspended. */
static struct task *
cancel_runner(const struct cancel_scope *scope)
{
    struct task *task = scope->ec && !rb_fiber_task_yielding_p(scope->ec) ? task_containing(scope->ec) : NULL;

    return task && task_life(task) != TASK_DONE ? task : NULL;
}

/* The clean-up that the scope is in the middle of. */
static enum vm_clause
cancel_clause(const struct cancel_scope *scope, struct task *task, struct vm_held *held)
{
    enum vm_clause clause = close_under_way_p(task) ? VM_CLAUSE_TIDYING : VM_CLAUSE_NONE;

    *held = (struct vm_held){Qnil};
    if (cancellee_of(task)->unwinding > scope->outer_unwinding) return VM_CLAUSE_UNWINDING;

    for (const rb_execution_context_t *ec = task_running_fiber(task); ec; ec = rb_fiber_task_resumer(ec)) {
        bool last = ec == scope->ec;
        struct vm_held own_held = {Qnil};

        if (vm_in_trap_p(ec) && !scope->outer_trap) return VM_CLAUSE_UNWINDING;

        enum vm_clause own = rb_ec_task_clause(ec, last ? scope->outside : (struct vm_extent){0}, &own_held);

        /* C code has caught this. It may be about to raise it again, or may just have left it there. */
        if (own != VM_CLAUSE_UNWINDING && !NIL_P(vm_errinfo(ec)) && !(last && vm_errinfo(ec) == scope->outer_error)) {
            own = task_shielded_p(task) ? VM_CLAUSE_UNWINDING : VM_CLAUSE_TIDYING;
            own_held.error = RB_TYPE_P(vm_errinfo(ec), T_OBJECT) ? vm_errinfo(ec) : Qnil;
        }
        if (own && own >= clause) {
            clause = own;
            *held = own_held;
        }
        if (last) break;
    }
    return clause;
}

static bool
cancel_unwinding_p(const struct cancel_scope *scope, struct task *task)
{
    struct vm_held held;

    return cancel_clause(scope, task, &held) == VM_CLAUSE_UNWINDING;
}

static void
cancel_mark(const struct cancel_scope *scope)
{
    rb_gc_mark(scope->outer_error);
    rb_gc_mark(scope->error);
    rb_gc_mark(scope->awaited);
}

static bool
cancel_pending_p(const struct cancel_scope *scope)
{
    return scope->task && task_interrupt_queued_p(scope->task, scope->error);
}

/* Takes it back, unless it has been raised. */
static void
cancel_withdraw(struct cancel_scope *scope)
{
    if (!cancel_pending_p(scope)) return;

    rb_ary_delete_same(task_pending_interrupts(scope->task), scope->error);
    if (scope->sent) scope->sent--;
}

/* Puts it on the list of `task`, or with NULL on that of the suspended ones. */
static void
cancel_move(struct scheduler *s, struct cancel_scope *scope, struct task *task)
{
    cancel_withdraw(scope);
    ccan_list_del(&scope->node);
    ccan_list_add_tail(task ? &cancellee_of(task)->scopes : &groups_of(s)->suspended, &scope->node);
    scope->task = task;
    scope->since = 0;
}

static VALUE
cancel_write_warning(VALUE held)
{
    VALUE text = rb_sprintf("%"PRIsVALUE" is still running a second after it was cancelled:\n", rb_any_to_s(rb_fiber_current()));
    VALUE lines = rb_ec_backtrace_str_ary(GET_EC(), 0, -1);

    for (long i = 0; i < RARRAY_LEN(lines); i++) rb_str_catf(text, "\tfrom %"PRIsVALUE"\n", RARRAY_AREF(lines, i));
    if (NIL_P(held)) rb_io_write(rb_ractor_stderr(), text);
    else failure_write(rb_str_cat_cstr(text, "It was cleaning up after:\n"), held);
    return Qnil;
}

/* The task may be in the middle of a wait, or of anything else. */
static VALUE
cancel_write_blocking(VALUE held)
{
    return rb_fiber_task_hold(VM_HELD, cancel_write_warning, held);
}

/* A $stderr that cannot be written to must not take the place of the cancellation. */
static VALUE
cancel_warn(VALUE held)
{
    return rb_rescue(cancel_write_blocking, held, NULL, Qnil);
}

/* As cancel_clause. But after too many errors or jumps, the next gets only the time of rule 2. */
static enum vm_clause
cancel_judge(struct cancel_scope *scope, VALUE *error)
{
    struct vm_held held;
    enum vm_clause clause = cancel_clause(scope, scope->task, &held);

    *error = held.error;
    if (clause != VM_CLAUSE_UNWINDING || !held.flags || cancel_own_error_p(scope, held.error)) return clause;

    if (vm_clause_first_sight_p(&held)) {
        bool same_going_outwards = held.error == scope->awaited && held.depth < scope->awaited_depth;

        scope->awaited_count += !same_going_outwards;
        scope->awaited = held.error;
        scope->awaited_depth = held.depth;
    }
    return scope->awaited_count > MOST_ERRORS_AWAITED ? VM_CLAUSE_TIDYING : clause;
}

/* Takes it back if it has to wait for `clause`. */
static void
cancel_defer_for(struct cancel_scope *scope, enum vm_clause clause)
{
    if (clause == VM_CLAUSE_UNWINDING || (clause == VM_CLAUSE_TIDYING && !scope->overdue)) cancel_withdraw(scope);
}

/* Returns when to look again. Sets `*warning`, if given, to what rule 2 or 3 wants said: nil or an error. */
static rb_hrtime_t
cancel_review_scope(struct cancel_scope *scope, VALUE *warning)
{
    struct task *task = scope->task;
    rb_hrtime_t now = rb_hrtime_now();
    VALUE held = Qnil;

    if (scope->since) scope->grace = rb_hrtime_sub(scope->grace, now - scope->since);
    scope->since = 0;
    if (task_shielded_p(task) && scope->sent) return NO_DEADLINE;

    enum vm_clause clause = cancel_judge(scope, &held);

    cancel_defer_for(scope, clause);
    if (clause == VM_CLAUSE_UNWINDING || cancel_pending_p(scope)) return NO_DEADLINE;
    if (scope->sent >= 2 && task_interrupt_queued_p(task, RUBY_FATAL_TASK_KILLED)) return NO_DEADLINE;

    /* Another interrupt has struck while this one was about to be raised, so it has no backtrace yet. */
    if (NIL_P(rb_attr_get(scope->error, idBt))) scope->sent = 0;

    /* A kill counts as having been told. */
    bool told = scope->sent || (cancel_dying_p(task) && !scope->outer_kill);

    if (told || clause == VM_CLAUSE_TIDYING) {
        if (scope->grace || !warning) {
            scope->since = now;
            return now + scope->grace;
        }
        if (cancel_error_p(held)) held = Qnil;
        if (!NIL_P(held) || (told && !scope->warned)) *warning = held;
        scope->warned |= told;
        scope->overdue = true;
        scope->grace = CANCEL_GRACE;
    }

    /* A group's block cannot be killed without the code around it. */
    if (scope->sent >= 2 && !scope->outside.depth) {
        task_kill_again(task);
    }
    else {
        scope->sent++;
        task_interrupt(task, scope->error);
    }
    return NO_DEADLINE;
}

/* The scheduler's reviewer, while anything is cancelled. */
static rb_hrtime_t
cancel_review(struct task *task, bool waiting)
{
    struct scheduler *s = task_scheduler(task);
    struct cancel_scope *scope, *next;
    rb_hrtime_t due = NO_DEADLINE;
    VALUE warning = Qundef, held;

    if (task_life(task) == TASK_DONE) return due;

    if (task_running_fiber(task) != task_base(task)) {
        ccan_list_for_each_safe(&groups_of(s)->suspended, scope, next, node) {
            if (cancel_runner(scope) == task) cancel_move(s, scope, task);
        }
    }
    ccan_list_for_each_safe(&cancellee_of(task)->scopes, scope, next, node) {
        if (cancel_runner(scope) != task) cancel_move(s, scope, NULL);
        else if (waiting) due = earlier(due, cancel_review_scope(scope, &warning));
        else if (cancel_pending_p(scope) && !task_shielded_p(task)) cancel_defer_for(scope, cancel_judge(scope, &held));
    }
    if (!UNDEF_P(warning)) rb_builtin_scheduler_shield(cancel_warn, warning, true);
    return due;
}

/* Calls no Ruby code, so any thread may do this to a whole list. A second time changes nothing. */
static void
cancel_request(struct scheduler *s, struct cancel_scope *scope, const char *reason)
{
    if (scope->error || !scope->ec) return;

    VALUE error = rb_obj_alloc(eGroupCancel);
    rb_ivar_set(error, idMesg, rb_usascii_str_new_cstr(reason));
    scope->error = error;
    scope->grace = CANCEL_GRACE;
    if (!groups_of(s)->cancel_count++) wait_set_reviewer(s, cancel_review);

    struct task *task = cancel_runner(scope);
    ccan_list_node_init(&scope->node);
    cancel_move(s, scope, task);

    /* If it is put off for a while, run the task, so that its wait sets a timer for then. */
    if (task && cancel_review_scope(scope, NULL) != NO_DEADLINE && task != current_task(s)) task_enqueue(s, task);
}

/* The scope has been left, or will never go on. */
static void
cancel_close(struct scheduler *s, struct cancel_scope *scope)
{
    if (scope->error && scope->ec) {
        cancel_withdraw(scope);
        ccan_list_del(&scope->node);
        if (!--groups_of(s)->cancel_count) wait_set_reviewer(s, NULL);
    }
    scope->task = NULL;
    scope->ec = NULL;
}

/* Something else has taken the place of `error`. If that is a cancellation, it must come again. */
static void
cancel_repeat(struct task *task, VALUE error)
{
    struct cancel_scope *scope;

    ccan_list_for_each(&cancellee_of(task)->scopes, scope, node) {
        if (cancel_own_error_p(scope, error)) scope->sent = 0;
    }
}

NORETURN(static void cancel_raise(struct cancel_scope *scope));

/* In the scope itself, which cannot go on. */
static void
cancel_raise(struct cancel_scope *scope)
{
    cancel_withdraw(scope);
    if (!scope->sent) scope->sent = 1;
    rb_exc_raise(scope->error);
}

static void
cancel_task(struct task *task, const char *reason)
{
    cancel_request(task_scheduler(task), &group_task_of(task)->scope, reason);
}

static inline bool
cancel_requested_p(const struct task *task)
{
    return group_task_of(task)->scope.error;
}
