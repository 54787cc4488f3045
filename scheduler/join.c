/* Collecting a fiber's result or error: Fiber#join, Fiber#value and #on_error. */

struct join {
    struct task *task;
    rb_hrtime_t deadline;
    struct place place;
};

static VALUE
join_park(VALUE argument)
{
    struct join *join = (struct join *)argument;
    struct scheduler *s = join->task->scheduler;
    struct task_wait wait = wait_new(s, WAIT_JOIN, task_fiber(join->task), join->deadline);

    join->place.wait = &wait;
    wait_park(s, &wait);
    return Qnil;
}

static VALUE
join_leave(VALUE argument)
{
    ccan_list_del(&((struct join *)argument)->place.node);
    return Qnil;
}

/* A Queue knows how to make any thread or fiber wait. */
static void
join_from_other_thread(struct task *task, VALUE limit)
{
    VALUE queue = task->foreign_joiners ? task->foreign_joiners : rb_class_new_instance(0, NULL, rb_path2class("Thread::Queue"));
    VALUE options = rb_hash_new();

    if (task->joinable) return; /* it ended while we made the queue */
    if (!task->foreign_joiners) task->foreign_joiners = queue;
    task_touch(task);

    rb_hash_aset(options, ID2SYM(rb_intern("timeout")), limit);
    rb_funcallv_kw(task->foreign_joiners, rb_intern("pop"), 1, &options, RB_PASS_KEYWORDS);
}

/* Returns NULL on timeout. */
static const struct task *
join_task(VALUE fiber, VALUE limit)
{
    struct join join = {.deadline = deadline_from_checked_limit(limit)};
    const rb_execution_context_t *ec = rb_fiberptr_get_ec(rb_fiber_ptr(fiber));
    struct task *task = join.task = task_of_fiber(ec);

    if (!task || task->base != ec || task == &task->scheduler->main) {
        rb_raise(eFiberError, "can't join a fiber that was not started by Fiber.schedule on the built-in scheduler");
    }

    if (task->joinable) {
        if (scheduler_of_thread(GET_THREAD())) wait_checkpoint(current_scheduler());
    }
    else {
        if (task_is_caller_p(task)) rb_raise(eFiberError, "a fiber can't join itself");

        if (task->scheduler->thread == GET_THREAD()) {
            ccan_list_add_tail(&task->joiners, &join.place.node);
            rb_ensure(join_park, (VALUE)&join, join_leave, (VALUE)&join);
        }
        else {
            join_from_other_thread(task, limit);
        }
        if (!task->joinable) return NULL;
    }

    if (task->failed) {
        failure_collect(task);
        rb_exc_raise(task->result);
    }
    RB_GC_GUARD(fiber);
    return task;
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
    return join_task(fiber, rb_check_arity(argc, 0, 1) ? argv[0] : Qnil) ? fiber : Qnil;
}

/*
 *  call-seq:
 *    value -> object
 *
 *  Waits as #join does, and returns the value of the fiber's block; +nil+ if it
 *  was killed.
 *
 *    Fiber.set_scheduler(:builtin)
 *    [0.2, 0.1].map {|time| Fiber.schedule { sleep(time); time * 10 } }.map(&:value)
 *    # => [2.0, 1.0]
 */
static VALUE
fiber_value(VALUE fiber)
{
    const struct task *task = join_task(fiber, Qnil);

    return task ? task->result : Qnil;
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
    open_scheduler(self)->error_handler = rb_block_proc();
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
