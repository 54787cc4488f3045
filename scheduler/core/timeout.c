/* Timeout.timeout. A block that never waits costs no timer: each wait looks
 * for the open blocks of its task.
 *
 * The records are the scheduler's, not the stack's, since a continuation or an
 * Enumerator may leave a block for good, or come back to it later.
 */

#define TIMEOUT_INLINE_ARGUMENTS 2

struct timeout {
    struct ccan_list_node node; /* in its task's list, the innermost first; or unused */
    size_t uses;                /* tells this use of the record from earlier ones */
    rb_hrtime_t deadline;
    bool expired;
    int argc;                   /* the exception class and its arguments; -1 if argv[0] is an Array of them */
    VALUE argv[TIMEOUT_INLINE_ARGUMENTS];
    VALUE exception;
};

static void
timeouts_mark(const struct task *task)
{
    const struct timeout *timeout;

    ccan_list_for_each(&task->timeouts, timeout, node) {
        rb_gc_mark_locations(timeout->argv, timeout->argv + TIMEOUT_INLINE_ARGUMENTS);
        rb_gc_mark(timeout->exception);
    }
}

static void
timeout_release(struct scheduler *s, struct timeout *timeout)
{
    timeout->uses++;
    ccan_list_del(&timeout->node);
    ccan_list_add(&s->unused_timeouts, &timeout->node);
}

static inline void
timeouts_release(struct task *task)
{
    for (struct timeout *timeout; (timeout = ccan_list_top(&task->timeouts, struct timeout, node)) != NULL;) timeout_release(task->scheduler, timeout);
}

static void
timeouts_free(struct scheduler *s)
{
    for (struct timeout *timeout; (timeout = ccan_list_pop(&s->unused_timeouts, struct timeout, node)) != NULL;) xfree(timeout);
}

static VALUE
timeout_make_exception(const struct timeout *timeout)
{
    VALUE arguments = timeout->argc < 0 ? timeout->argv[0] : rb_ary_new_from_values(timeout->argc, timeout->argv);
    VALUE klass = RARRAY_AREF(arguments, 0);
    int argc = RARRAY_LENINT(arguments);
    const VALUE *argv = RARRAY_CONST_PTR(arguments);
    VALUE exception = RB_TYPE_P(klass, T_CLASS) && RTEST(rb_class_inherited_p(klass, rb_eException))
        ? rb_class_new_instance(argc - 1, argv + 1, klass)
        : rb_make_exception(argc, argv);

    RB_GC_GUARD(arguments);
    return exception;
}

static struct timeout *
timeouts_first(const struct task *task)
{
    struct timeout *timeout, *first = NULL;

    ccan_list_for_each(&task->timeouts, timeout, node) {
        if (timeout->expired || (task->spared_until && timeout->deadline <= task->spared_until)) continue;
        if (!first || timeout->deadline < first->deadline) first = timeout;
    }
    return first;
}

/* When the task's earliest Timeout is due, or NO_DEADLINE. */
static inline rb_hrtime_t
timeouts_deadline(const struct task *task)
{
    const struct timeout *timeout = ccan_list_empty(&task->timeouts) || task->shields ? NULL : timeouts_first(task);

    return timeout ? timeout->deadline : NO_DEADLINE;
}

/* Keeps the blocks that are overdue now from striking. Returns what to give timeouts_stop_sparing. */
static inline rb_hrtime_t
timeouts_spare(struct task *task)
{
    rb_hrtime_t before = task->spared_until;

    if (!ccan_list_empty(&task->timeouts)) task->spared_until = rb_hrtime_now();
    return before;
}

static inline void
timeouts_stop_sparing(struct task *task, rb_hrtime_t before)
{
    task->spared_until = before;
}

/* If the current task's earliest Timeout is due, queues its exception and returns 0.
 * Otherwise returns when to ask again. */
static rb_hrtime_t
timeouts_expire(struct task *task)
{
    struct timeout *timeout = task->shields ? NULL : timeouts_first(task);

    if (!timeout) return NO_DEADLINE;
    if (timeout->deadline > rb_hrtime_now()) return timeout->deadline;

    timeout->expired = true;
    if (!timeout->exception) timeout->exception = timeout_make_exception(timeout);
    task_interrupt(task, timeout->exception);
    return 0;
}

/* Takes back a block's exception, to strike again at the next wait. False if `error` is not one. */
static bool
timeouts_postpone(struct task *task, VALUE error)
{
    struct timeout *timeout;

    ccan_list_for_each(&task->timeouts, timeout, node) {
        if (!timeout->expired || timeout->exception != error) continue;

        timeout->expired = false;
        return true;
    }
    return false;
}

/* Which of its blocks has raised `error`: the innermost is 1, and 0 is none. */
static inline unsigned int
timeouts_level_of(const struct task *task, VALUE error)
{
    const struct timeout *timeout;
    unsigned int level = 0;

    ccan_list_for_each(&task->timeouts, timeout, node) {
        level++;
        if (timeout->exception == error) return level;
    }
    return 0;
}

struct timeout_block {
    struct scheduler *scheduler;
    struct timeout *timeout;
    size_t use;
};

static VALUE
timeout_leave(VALUE argument)
{
    const struct timeout_block *block = (struct timeout_block *)argument;

    if (block->timeout->uses == block->use) timeout_release(block->scheduler, block->timeout);
    return Qnil;
}

/* Yields `duration`. `argv` is the exception's class and arguments. */
static VALUE
timeout_run(struct scheduler *s, rb_hrtime_t deadline, VALUE duration, int argc, const VALUE *argv)
{
    VALUE scheduler = s->self, first = argc > TIMEOUT_INLINE_ARGUMENTS ? rb_ary_new_from_values(argc, argv) : argv[0];
    struct timeout *timeout = ccan_list_pop(&s->unused_timeouts, struct timeout, node);

    if (!timeout) timeout = ZALLOC(struct timeout);
    *timeout = (struct timeout){
        .uses = timeout->uses,
        .deadline = deadline,
        .argc = argc > TIMEOUT_INLINE_ARGUMENTS ? -1 : argc,
        .argv = {first, argc > 1 ? argv[1] : Qnil},
    };
    ccan_list_add(&s->current->timeouts, &timeout->node);

    struct timeout_block block = {s, timeout, timeout->uses};
    VALUE result = rb_ensure(rb_yield, duration, timeout_leave, (VALUE)&block);
    RB_GC_GUARD(scheduler);
    return result;
}
