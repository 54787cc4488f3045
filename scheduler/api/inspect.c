/* The view inside: #waits, #dump and #stats. Any thread may ask. */

static void
inspect_set(VALUE hash, const char *key, VALUE value)
{
    rb_hash_aset(hash, ID2SYM(rb_intern(key)), value);
}

static VALUE
inspect_task(const struct task *task)
{
    const struct task_wait *wait = describe_pending_wait(task);
    VALUE entry = rb_hash_new(), target = wait ? describe_target(wait) : Qnil;

    if (wait && wait->kind == WAIT_EVENT && strcmp(wait->activity, "select") == 0) {
        target = rb_ary_new();
        for (int i = 0; i < wait->watch_count; i++) rb_ary_push(target, INT2FIX(wait->watches[i].fd));
    }

    inspect_set(entry, "fiber", task_fiber(task));
    inspect_set(entry, "waiting_for", ID2SYM(rb_intern(describe_activity(task))));
    inspect_set(entry, "target", target);
    inspect_set(entry, "events", wait && wait->events ? INT2FIX(wait->events) : Qnil);
    inspect_set(entry, "deadline", wait && wait->deadline != NO_DEADLINE ? DBL2NUM(hrtime2double(wait->deadline)) : Qnil);

    /* api/group.c */
    if (group_owner_of(task)) {
        inspect_set(entry, "group", scheduled_of(task)->member.group->self);
        inspect_set(entry, "parent", task_fiber(group_owner_of(task)));
    }

    return entry;
}

/*
 *  call-seq:
 *    waits -> array of hashes
 *
 *  Returns a hash for each live scheduled fiber, oldest first:
 *
 *  +:fiber+::       The fiber.
 *  +:waiting_for+:: +:io+, +:select+, +:timer+, +:sleep+, +:lock+, +:condition+,
 *                   +:queue+, +:thread+, +:fiber+, +:child+, +:lookup+,
 *                   +:file_lock+, +:fifo+, +:ractor+, +:offload+, +:group+ or +:unblock+;
 *                   or else +:ready+ or +:running+.
 *  +:target+::      The IO, lock, queue, process ID, host name and so on.
 *  +:events+::      For +:io+, a mask such as IO::READABLE.
 *  +:deadline+::    When the wait ends by itself, on Process::CLOCK_MONOTONIC.
 *
 *  A member of a Fiber.group also has +:group+, and +:parent+, the fiber that opened it.
 */
static VALUE
scheduler_waits(VALUE self)
{
    struct scheduler *s = initialized_scheduler(self);
    VALUE waits = rb_ary_new_capa((long)s->live_count);
    const struct task *task;

    ccan_list_for_each(&s->live, task, live_node) rb_ary_push(waits, inspect_task(task));
    return waits;
}

/*
 *  call-seq:
 *    dump(io = $stderr) -> nil
 *
 *  Writes what each live fiber waits for, and its backtrace, to +io+. A trap
 *  handler or another thread may call this.
 *
 *    scheduler = Fiber.set_scheduler(:builtin)
 *    trap(:USR1) { scheduler.dump }
 */
static VALUE
scheduler_dump(int argc, VALUE *argv, VALUE self)
{
    VALUE io = rb_check_arity(argc, 0, 1) ? argv[0] : rb_ractor_stderr();
    struct scheduler *s = initialized_scheduler(self);
    VALUE text = rb_utf8_str_new_cstr("");

    rb_str_catf(text, "%"PRIsVALUE" has %"PRIuSIZE" live fiber(s)\n", rb_any_to_s(self), s->live_count);
    describe_tasks(text, s, SIZE_MAX);
    rb_io_write(io, text);
    return Qnil;
}

/*
 *  call-seq:
 *    stats -> hash
 *
 *  Returns counts, as GC.stat does. Of the present: +:live_fibers+,
 *  +:ready_fibers+, +:timers+, +:watches+ (of descriptors) and
 *  +:running_offloads+. Of the past: +:started_fibers+, +:failed_fibers+,
 *  +:switches+, +:polls+ and +:offloads+.
 */
static VALUE
scheduler_stats(VALUE self)
{
    const struct scheduler *s = initialized_scheduler(self);
    VALUE stats = rb_hash_new();

    inspect_set(stats, "live_fibers", SIZET2NUM(s->live_count));
    inspect_set(stats, "ready_fibers", SIZET2NUM(s->ready_count - s->main.queued));
    inspect_set(stats, "timers", SIZET2NUM(timer_count(s)));
    inspect_set(stats, "watches", SIZET2NUM(s->watch_count));
    inspect_set(stats, "running_offloads", SIZET2NUM(s->job_count));
    inspect_set(stats, "started_fibers", SIZET2NUM(s->stats.started));
    inspect_set(stats, "failed_fibers", SIZET2NUM(s->stats.failed));
    inspect_set(stats, "switches", SIZET2NUM(s->stats.switches));
    inspect_set(stats, "polls", SIZET2NUM(s->stats.polls));
    inspect_set(stats, "offloads", SIZET2NUM(s->stats.offloads));
    return stats;
}

static void
Init_scheduler_inspect(VALUE cScheduler)
{
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
    cScheduler = rb_define_class_under(cFiber, "BuiltinScheduler", rb_cObject);
#endif
    rb_define_method(cScheduler, "waits", scheduler_waits, 0);
    rb_define_method(cScheduler, "dump", scheduler_dump, -1);
    rb_define_method(cScheduler, "stats", scheduler_stats, 0);
}
