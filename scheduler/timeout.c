/* Timeout.timeout. A block that never waits costs no timer: each wait looks
 * for the open blocks around it. */

/* The fiber whose open blocks apply after those of `ec`. */
static const rb_execution_context_t *
timeouts_enclosing_fiber(const struct task *task, const rb_execution_context_t *ec)
{
    if (ec == task->base) return NULL;

    rb_fiber_t *resumer = rb_fiberptr_resumer(ec->fiber_ptr);
    return resumer ? rb_fiberptr_get_ec(resumer) : task->base;
}

/* Of the current task's blocks: the one that raised `exception`, or with
 * Qundef the one that expires first. */
static struct rb_scheduler_timeout *
timeouts_find(const struct scheduler *s, VALUE exception)
{
    struct rb_scheduler_timeout *found = NULL;

    for (const rb_execution_context_t *ec = s->thread->ec; ec; ec = timeouts_enclosing_fiber(s->current, ec)) {
        for (struct rb_scheduler_timeout *timeout = ec->scheduler_timeouts; timeout; timeout = timeout->outer) {
            if (timeout->expired) {
                if (timeout->exception == exception) return timeout;
            }
            else if (UNDEF_P(exception) && (!found || timeout->deadline < found->deadline)) {
                found = timeout;
            }
        }
    }
    return found;
}

/* Raises for a block that has expired, unless handle_interrupt defers it.
 * Returns when the next one expires. */
static rb_hrtime_t
timeouts_deliver(struct scheduler *s, struct task_wait *wait)
{
    if (wait->task->shield_depth) return NO_DEADLINE;

    for (struct rb_scheduler_timeout *timeout; (timeout = timeouts_find(s, Qundef)) != NULL;) {
        if (timeout->deadline > rb_hrtime_now()) return timeout->deadline;

        timeout->expired = true;
        if (!timeout->exception) {
            VALUE klass = timeout->argv[0];

            timeout->exception = RB_TYPE_P(klass, T_CLASS) && RTEST(rb_class_inherited_p(klass, rb_eException))
                ? rb_class_new_instance(timeout->argc - 1, timeout->argv + 1, klass)
                : rb_make_exception(timeout->argc, timeout->argv);
        }
        task_interrupt(wait->task, timeout->exception);
        rb_vm_check_ints_blocking(wait->ec);
    }
    return NO_DEADLINE;
}

/* Takes back an interrupt that was caught on its way up, for a later time:
 * the next wait if `until_wait` and it is a Timeout's, else the next check. */
static void
interrupt_postpone(struct scheduler *s, VALUE error, bool until_wait)
{
    struct rb_scheduler_timeout *timeout = until_wait ? timeouts_find(s, error) : NULL;

    if (timeout) {
        timeout->expired = false;
    }
    else {
        task_interrupt(s->current, error);
    }
}

static VALUE
timeout_leave(VALUE argument)
{
    GET_EC()->scheduler_timeouts = ((struct rb_scheduler_timeout *)argument)->outer;
    return Qnil;
}

/*
 *  call-seq:
 *    timeout_after(duration, exception_class, *arguments) {|duration| ... } -> object
 *
 *  Returns the block's value. If the block is waiting once +duration+ seconds
 *  have passed, or waits after that, raises
 *  <tt>exception_class.new(*arguments)</tt> there. It does not interrupt
 *  computation; <tt>sleep(0)</tt> counts as waiting.
 */
static VALUE
scheduler_timeout_after(int argc, VALUE *argv, VALUE self)
{
    rb_check_arity(argc, 2, UNLIMITED_ARGUMENTS);
    rb_need_block();

    struct rb_scheduler_timeout timeout = {.deadline = deadline_from_checked_limit(argv[0]), .argc = argc - 1, .argv = argv + 1};
    rb_execution_context_t *ec = own_scheduler(self)->thread->ec;

    timeout.outer = ec->scheduler_timeouts;
    ec->scheduler_timeouts = &timeout;
    return rb_ensure(rb_yield, argv[0], timeout_leave, (VALUE)&timeout);
}
