/* Saying what a task waits for. None of it calls Ruby code. */

/* A deadlock report lists only this many tasks, to stay readable. */
#define MOST_DESCRIBED 50

static const char *
describe_blocker(VALUE blocker)
{
    if (RTEST(rb_obj_is_mutex(blocker))) return "lock";
    if (RTEST(rb_obj_is_kind_of(blocker, rb_cThread))) return "thread";
    return RTEST(rb_obj_is_kind_of(blocker, rb_path2class("Thread::Queue"))) ? "queue" : "unblock";
}

static const char *
describe_activity(const struct task *task)
{
    const struct task_wait *wait = task_wait(task);

    if (!wait) return task_queued_p(task) ? "ready" : "running";
    if (wait->state != WAIT_PENDING) return "ready";

    switch (wait->kind) {
      case WAIT_SLEEP:         return wait->deadline == NO_DEADLINE ? "sleep" : "timer";
      case WAIT_CONDITION:     return "condition";
      case WAIT_BLOCK:
      case WAIT_UNBLOCK:       return describe_blocker(wait->target);
      case WAIT_BLOCKING_LOCK: return "lock";
      case WAIT_EVENT:         return wait->activity;
      default:                 return "ready";
    }
}

static const struct task_wait *
describe_pending_wait(const struct task *task)
{
    return task_wait(task) && task_wait(task)->state == WAIT_PENDING && task_wait(task)->kind != WAIT_TURN && task_wait(task)->kind != WAIT_YIELD ? task_wait(task) : NULL;
}

/* The VM hides some of its own locks, which must not reach Ruby code. */
static VALUE
describe_target(const struct task_wait *wait)
{
    return !SPECIAL_CONST_P(wait->target) && !RBASIC_CLASS(wait->target) ? Qnil : wait->target;
}

static void
describe_object(VALUE text, VALUE object)
{
    if (RB_TYPE_P(object, T_FILE) && RFILE(object)->fptr) {
        rb_str_catf(text, " #<%"PRIsVALUE":fd %d>", rb_class_name(rb_obj_class(object)), RFILE(object)->fptr->fd);
    }
    else if (FIXNUM_P(object)) {
        rb_str_catf(text, " %ld", FIX2LONG(object));
    }
    else if (!NIL_P(object)) {
        object = SYMBOL_P(object) ? rb_sym2str(object) : object;
        rb_str_catf(text, " %"PRIsVALUE, RB_TYPE_P(object, T_STRING) ? rb_str_dump(object) : rb_any_to_s(object));
    }
}

/* As bytes, so that no encoding can make it raise. */
static void
describe_append(VALUE text, VALUE part)
{
    rb_str_cat(text, RSTRING_PTR(part), RSTRING_LEN(part));
    RB_GC_GUARD(part);
}

static void
describe_backtrace(VALUE text, const rb_execution_context_t *ec, int depth)
{
    VALUE lines = rb_ec_backtrace_str_ary(ec, 0, -1);

    for (long i = 0; i < RARRAY_LEN(lines); i++) {
        rb_str_catf(text, "%*s", 2 * depth + 4, "");
        describe_append(text, RARRAY_AREF(lines, i));
        rb_str_cat_cstr(text, "\n");
    }
}

/* In a String of its own, since rb_str_catf takes time for all that is there already. */
static VALUE
describe_task(const struct task *task, int depth)
{
    VALUE text = rb_utf8_str_new_cstr("");
    const struct task_wait *wait = describe_pending_wait(task);

    rb_str_catf(text, "%*s%"PRIsVALUE" %s%s", 2 * depth + 2, "", rb_any_to_s(task_fiber(task)), wait ? "waits for " : "is ", describe_activity(task));
    if (wait) {
        describe_object(text, describe_target(wait));
        if (wait->events & POLLIN) rb_str_cat_cstr(text, " readable");
        if (wait->events & POLLOUT) rb_str_cat_cstr(text, " writable");
        if (wait->events & POLLPRI) rb_str_cat_cstr(text, " priority");
        if (wait->deadline != NO_DEADLINE) rb_str_catf(text, ", %.3f s left", hrtime2double(rb_hrtime_sub(wait->deadline, rb_hrtime_now())));
    }
    rb_str_cat_cstr(text, "\n");
    describe_backtrace(text, task_running_fiber(task), depth);
    return text;
}

static void
describe_branch(struct description *description, struct task *task, int depth)
{
    if (description->count == description->limit) return;

    description->count++;
    describe_append(description->text, describe_task(task, depth));
    if (api_extras.describe_nested) api_extras.describe_nested(description, task, depth + 1);
}

static void
describe_tasks(VALUE text, struct scheduler *s, size_t limit)
{
    struct description description = {text, 0, limit};
    struct task *task;

    if (api_extras.describe_nested) api_extras.describe_nested(&description, main_task(s), 0);
    EACH_TASK(s, task) {
        if (!api_extras.nested_p || !api_extras.nested_p(task)) describe_branch(&description, task, 0);
    }
    if (description.count < live_task_count(s)) rb_str_catf(text, "  ... and %"PRIuSIZE" more\n", live_task_count(s) - description.count);
}

void
rb_builtin_scheduler_describe_deadlock(rb_thread_t *th, VALUE message)
{
    struct scheduler *s = vm_scheduler(th);

    if (!live_task_count(s)) return;

    if (!scheduler_sleeping_p(s)) {
        rb_str_catf(message,
                    "This thread is blocked outside its scheduler, so its %"PRIuSIZE" scheduled fiber(s) cannot run.\n"
                    "Move the wait out of the blocking fiber or trap handler, or call Fiber.scheduler.run before it.\n", live_task_count(s));
    }
    rb_str_cat_cstr(message, "Scheduled fibers:\n");
    describe_tasks(message, s, MOST_DESCRIBED);
}
