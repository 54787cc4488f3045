/* Collecting a fiber's result or error: Fiber#join, Fiber#value and #on_error. */

/* Counts the tasks that have ended, in all threads. */
static rb_atomic_t end_count;

struct join {
    struct task **tasks;
    long count;
    VALUE target;
    rb_hrtime_t deadline;
    struct waiter *waiters; /* one for each task; or else */
    VALUE queue;
};

/* The task of a scheduled fiber. */
static struct task *
joinable_task(VALUE fiber, const char *action)
{
    const rb_execution_context_t *ec = rb_fiber_task_context(fiber);
    struct task *task = vm_task(ec);

    if (!task || task->base != ec || task_main_p(task)) {
        rb_raise(eFiberError, "can't %s a fiber that was not started by Fiber.schedule on the built-in scheduler", action);
    }
    return task;
}

/* The first of them to have ended, or NULL. */
static struct task *
join_winner(const struct join *join)
{
    struct task *winner = NULL;

    for (long i = 0; i < join->count; i++) {
        struct task *task = join->tasks[i];

        if (task->life >= TASK_SETTLED && (!winner || (int)(scheduled_of(task)->end_order - scheduled_of(winner)->end_order) < 0)) winner = task;
    }
    return winner;
}

/* api/group.c */
static VALUE group_join_begin(struct task *const *tasks, long count);
static void group_join_end(VALUE fiber);

static void
join_park(struct join *join)
{
    struct scheduler *s = current_scheduler();
    struct task_wait wait = wait_new_event(s, "fiber", join->target, join->deadline);
    rb_execution_context_t *ec = wait.ec;
    enum ruby_tag_type state;

    for (long i = 0; i < join->count; i++) {
        line_join(&scheduled_of(join->tasks[i])->joiners, &join->waiters[i], s->current);
        join->waiters[i].wait = &wait;
    }
    volatile VALUE stalled = join->deadline == NO_DEADLINE ? group_join_begin(join->tasks, join->count) : Qnil; /* api/group.c */
    VM_PROTECT(ec, state, wait_park(s, &wait));
    group_join_end(stalled); /* api/group.c */
    for (long i = 0; i < join->count; i++) ccan_list_del(&join->waiters[i].node);

    if (state != TAG_NONE) EC_JUMP_TAG(ec, state);
}

static VALUE
join_pop(VALUE argument)
{
    const struct join *join = (struct join *)argument;
    VALUE options = rb_hash_new();

    if (join_winner(join)) return Qnil; /* it ended while we made the queue */

    for (long i = 0; i < join->count; i++) {
        struct scheduled_task *task = scheduled_of(join->tasks[i]);

        if (!task->foreign_joiners) task->foreign_joiners = rb_ary_hidden_new(1);
        rb_ary_push(task->foreign_joiners, join->queue);
    }
    if (join->deadline != NO_DEADLINE) rb_hash_aset(options, ID2SYM(rb_intern("timeout")), DBL2NUM(hrtime2double(rb_hrtime_sub(join->deadline, rb_hrtime_now()))));
    return rb_funcallv_kw(join->queue, rb_intern("pop"), 1, &options, RB_PASS_KEYWORDS);
}

static VALUE
join_drop_queue(VALUE argument)
{
    const struct join *join = (struct join *)argument;

    for (long i = 0; i < join->count; i++) {
        VALUE queues = scheduled_of(join->tasks[i])->foreign_joiners;

        if (queues) rb_ary_delete_same(queues, join->queue);
    }
    return Qnil;
}

/* Returns the first of the tasks to have ended, or NULL on timeout. */
static struct task *
join_any(struct join *join)
{
    struct task *winner = join_winner(join);
    bool local = true;

    if (winner) {
        if (current_scheduler() && wait_turn_over_p(current_scheduler())) wait_end_turn(current_scheduler());
        return winner;
    }

    for (long i = 0; i < join->count; i++) {
        if (task_is_caller_p(join->tasks[i])) rb_raise(eFiberError, "a fiber can't join itself");
        local &= join->tasks[i]->scheduler == current_scheduler();
    }

    if (local) {
        VALUE storage;

        join->waiters = ALLOCV_N(struct waiter, storage, join->count);
        join_park(join);
        ALLOCV_END(storage);
    }
    else {
        /* A Queue knows how to make any thread or fiber wait. */
        join->queue = rb_class_new_instance(0, NULL, rb_path2class("Thread::Queue"));
        rb_ensure(join_pop, (VALUE)join, join_drop_queue, (VALUE)join);
    }
    return join_winner(join);
}

/* Returns false on timeout, and raises the error that has ended the task, if any. */
static bool
join_task(struct task *task, VALUE limit)
{
    VALUE fiber = task_fiber(task);
    struct join join = {.tasks = &task, .count = 1, .target = fiber, .deadline = deadline_from_checked_limit(limit)};

    if (!join_any(&join)) return false;
    if (task->outcome != OUTCOME_VALUE) {
        failure_collect(task);
        rb_exc_raise(task->result);
    }
    RB_GC_GUARD(fiber);
    return true;
}

/* The task has just become SETTLED. */
static void
join_settle(struct task *task, bool forked)
{
    struct scheduled_task *scheduled = scheduled_of(task);

    scheduled->end_order = RUBY_ATOMIC_FETCH_ADD(end_count, 1);
    line_disband(&scheduled->joiners, !forked);
}

static inline bool
join_others_waiting_p(const struct task *task)
{
    VALUE queues = scheduled_of(task)->foreign_joiners;

    return queues && RARRAY_LEN(queues) > 0;
}

/* This may run another scheduler's Ruby code. */
static VALUE
join_wake_other(VALUE task)
{
    return rb_funcall(rb_ary_pop(scheduled_of((struct task *)task)->foreign_joiners), rb_intern("close"), 0);
}

/*
 *  call-seq:
 *    join(limit = nil) -> fiber or nil
 *
 *  Waits for a fiber that Fiber.schedule started on the built-in scheduler to
 *  end, and returns it; or +nil+ if +limit+ seconds pass first. If an error
 *  ended it, raises that error, which then counts as collected.
 *
 *  The other fibers run meanwhile, also when the main program calls this.
 */
static VALUE
fiber_join(int argc, VALUE *argv, VALUE fiber)
{
    VALUE limit = rb_check_arity(argc, 0, 1) ? argv[0] : Qnil;

    return join_task(joinable_task(fiber, "join"), limit) ? fiber : Qnil;
}

/*
 *  call-seq:
 *    value -> object
 *
 *  Waits as #join does, and returns the value of the fiber's block; +nil+ if it
 *  was killed or cancelled.
 *
 *    Fiber.set_scheduler(:builtin)
 *    [0.2, 0.1].map {|time| Fiber.schedule { sleep(time); time * 10 } }.map(&:value)
 *    # => [2.0, 1.0]
 */
static VALUE
fiber_value(VALUE fiber)
{
    struct task *task = joinable_task(fiber, "join");

    return join_task(task, Qnil) ? task->result : Qnil;
}

/*
 *  call-seq:
 *    on_error {|error, fiber| ... } -> self
 *
 *  Calls the block, on the failing fiber, in place of printing an error that
 *  ends a fiber. The error then counts as collected, unless the block raises.
 */
static VALUE
scheduler_on_error(VALUE self)
{
    api_of(open_scheduler(self))->error_handler = rb_block_proc();
    return self;
}

static void
Init_scheduler_join(VALUE cFiber, VALUE cScheduler)
{
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
    cScheduler = rb_define_class_under(cFiber, "BuiltinScheduler", rb_cObject);
#endif
    rb_define_method(cFiber, "join", fiber_join, -1);
    rb_define_method(cFiber, "value", fiber_value, 0);
    rb_define_method(cScheduler, "on_error", scheduler_on_error, 0);
}
