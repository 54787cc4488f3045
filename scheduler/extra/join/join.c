/* Collecting a fiber's result or error: Fiber#join, Fiber#value and #on_error. */

#include "scheduler/extra/join/join.h"

/* Counts the tasks that have ended, in all threads. */
static rb_atomic_t end_count;

static const struct join_watcher *join_watcher;

struct join_state {
    VALUE error_handler; /* or false */
};

struct joinable {
    struct ccan_list_head joiners; /* of struct waiter */
    VALUE foreign_joiners;         /* an Array of the Queues that other threads wait on */
    rb_atomic_t end_order;
};

static struct attachment join_attachment;

static inline struct join_state *
join_of(const struct scheduler *s)
{
    return scheduler_state(s, &join_attachment);
}

static inline struct joinable *
joinable_of(const struct task *task)
{
    return task_state(task, &join_attachment);
}

static inline void
join_set_watcher(const struct join_watcher *watcher)
{
    join_watcher = watcher;
}

/* The task of a scheduled fiber. */
static struct task *
joinable_task(VALUE fiber, const char *action)
{
    const rb_execution_context_t *ec = rb_fiber_task_context(fiber);
    struct task *task = vm_task(ec);

    if (!task || task_base(task) != ec || task_main_p(task)) {
        rb_raise(eFiberError, "can't %s a fiber that was not started by Fiber.schedule on the built-in scheduler", action);
    }
    return task;
}

/* The first of its tasks to have ended, or NULL. */
static struct task *
join_winner(const struct join *join)
{
    struct task *winner = NULL;

    for (long i = 0; i < join->count; i++) {
        struct task *task = join->tasks[i];

        if (task_life(task) >= TASK_SETTLED && (!winner || (int)(joinable_of(task)->end_order - joinable_of(winner)->end_order) < 0)) winner = task;
    }
    return winner;
}

static void
join_park(struct join *join)
{
    struct scheduler *s = current_scheduler();
    struct task_wait wait = wait_new_event(s, "fiber", join->target, join->deadline);
    rb_execution_context_t *ec = wait.ec;
    enum ruby_tag_type state;

    for (long i = 0; i < join->count; i++) {
        line_join(&joinable_of(join->tasks[i])->joiners, &join->waiters[i], current_task(s));
        join->waiters[i].wait = &wait;
    }
    volatile VALUE watched = join_watcher && join->deadline == NO_DEADLINE ? join_watcher->begin(join->tasks, join->count) : Qundef;
    VM_PROTECT(ec, state, wait_park(s, &wait));
    if (!UNDEF_P(watched)) join_watcher->end(watched);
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
        struct joinable *task = joinable_of(join->tasks[i]);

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
        VALUE queues = joinable_of(join->tasks[i])->foreign_joiners;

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
        if (current_scheduler()) wait_checkpoint(current_scheduler(), ON_REQUEST);
        return winner;
    }

    for (long i = 0; i < join->count; i++) {
        if (task_is_caller_p(join->tasks[i])) rb_raise(eFiberError, "a fiber can't join itself");
        local &= task_scheduler(join->tasks[i]) == current_scheduler();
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
    if (!NIL_P(failure_error(task))) {
        failure_collect(task);
        rb_exc_raise(failure_error(task));
    }
    RB_GC_GUARD(fiber);
    return true;
}

/* This may run another scheduler's Ruby code. */
static VALUE
join_wake_other(VALUE task)
{
    return rb_funcall(rb_ary_pop(joinable_of((struct task *)task)->foreign_joiners), rb_intern("close"), 0);
}

static void
join_settled(struct scheduler *s, struct task *task)
{
    struct joinable *joinable = joinable_of(task);

    joinable->end_order = RUBY_ATOMIC_FETCH_ADD(end_count, 1);
    line_disband(&joinable->joiners, true);
    while (joinable->foreign_joiners && RARRAY_LEN(joinable->foreign_joiners) > 0) task_clean_up(task, join_wake_other, (VALUE)task);
}

static VALUE
join_call_handler(VALUE argument)
{
    const VALUE *call = (const VALUE *)argument;

    return rb_funcallv(call[0], idCall, 2, call + 1);
}

/* If the handler fails, both errors are printed. What was meant for the caller, such
 * as a kill, a signal or a Timeout, goes on after that. */
static enum handler_result
join_hand_over(struct scheduler *s, VALUE error, VALUE fiber)
{
    const VALUE call[] = {join_of(s)->error_handler, error, fiber};
    const struct task *task = current_task(s);
    VALUE before = vm_errinfo(GET_EC());
    int state;

    if (!call[0]) return HANDLER_ABSENT;

    rb_protect(join_call_handler, (VALUE)call, &state);
    if (!state) return HANDLER_DONE;

    VALUE own = vm_errinfo(GET_EC());
    bool passes = state != TAG_RAISE || failure_concerns_main_p(own) || (task_life(task) < TASK_ENDING && !RTEST(rb_obj_is_kind_of(own, rb_eStandardError)));

    vm_set_errinfo(GET_EC(), before);
    if (!passes || task_life(task) < TASK_ENDING) failure_print(task, fiber, error);
    if (passes) {
        vm_set_errinfo(GET_EC(), own);
        rb_jump_tag(state);
    }
    failure_print(task, fiber, own);
    return HANDLER_FAILED;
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

    return join_task(task, Qnil) ? task_value(task) : Qnil;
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
    join_of(open_scheduler(self))->error_handler = rb_block_proc();
    return self;
}

static void
join_mark(struct scheduler *s, struct task *task)
{
    rb_gc_mark(task_main_p(task) ? join_of(s)->error_handler : joinable_of(task)->foreign_joiners);
}

/* The joiners are gone with their fibers and threads. */
static void
join_forked(struct scheduler *s, struct task *survivor)
{
    struct task *task;

    EACH_TASK(s, task) {
        line_disband(&joinable_of(task)->joiners, false);
        joinable_of(task)->foreign_joiners = Qfalse;
    }
}

static void
join_initialize_task(struct task *task)
{
    ccan_list_head_init(&joinable_of(task)->joiners);
}

static void
join_initialize(struct scheduler *s)
{
    scheduler_observe(s, MOMENT_MARKING, join_mark);
    scheduler_observe(s, MOMENT_FORKED, join_forked);
    scheduler_observe(s, MOMENT_TASK_SETTLED, join_settled);
}

static void
Init_scheduler_join(void)
{
    static const struct module module = {
        .scheduler_size = sizeof(struct join_state),
        .task_size = sizeof(struct joinable),
        .initialize = join_initialize,
        .initialize_task = join_initialize_task,
    };

    join_attachment = module_attach(&module);
    api_points()->handle = join_hand_over;
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
    cScheduler = rb_define_class_under(cFiber, "BuiltinScheduler", rb_cObject);
#endif
    rb_define_method(cFiber, "join", fiber_join, -1);
    rb_define_method(cFiber, "value", fiber_value, 0);
    rb_define_method(cScheduler, "on_error", scheduler_on_error, 0);
}
