/* Waiting for child processes.
 *
 * A worker waits until there is a status, without taking it. Only the task itself
 * ever reaps, without blocking, so a cancelled wait cannot take a status with it.
 * Tasks that give the same ID and flags form a line, and only the first has a worker.
 */

#include <sys/wait.h>

struct child_line {
    rb_pid_t pid;
    int flags;
    struct ccan_list_head waiters;
};

struct child_wait {
    struct scheduler *scheduler;
    struct child_line *line;
    struct waiter waiter;
};

struct children {
    st_table *lines; /* or NULL */
};

static struct attachment children_attachment;

static inline struct children *
children_of(const struct scheduler *s)
{
    return scheduler_state(s, &children_attachment);
}

static int
child_line_compare(st_data_t a, st_data_t b)
{
    const struct child_line *first = (struct child_line *)a, *second = (struct child_line *)b;

    return first->pid != second->pid || first->flags != second->flags;
}

static st_index_t
child_line_hash(st_data_t line)
{
    return rb_hash_end(rb_hash_uint(rb_hash_start(0), (st_index_t)((struct child_line *)line)->pid));
}

static struct child_line *
child_line_for(struct children *children, rb_pid_t pid, int flags)
{
    static const struct st_hash_type type = {child_line_compare, child_line_hash};
    struct child_line key = {pid, flags}, *line;

    if (!children->lines) children->lines = st_init_table(&type);
    if (st_lookup(children->lines, (st_data_t)&key, (st_data_t *)&line)) return line;

    line = ALLOC(struct child_line);
    *line = key;
    ccan_list_head_init(&line->waiters);
    st_insert(children->lines, (st_data_t)line, (st_data_t)line);
    return line;
}

/* Waits until there is a status, without taking it. Errors are left for the reaping to find. */
static VALUE
child_block(void *argument)
{
#if defined(HAVE_WAITID) && defined(WNOWAIT)
    const struct child_line *line = argument;
    rb_pid_t pid = line->pid ? line->pid : -getpgrp();
    int options = WEXITED | WNOWAIT | (line->flags & ~WUNTRACED) | (line->flags & WUNTRACED ? WSTOPPED : 0);
    siginfo_t info;

    if (line->pid == -1) waitid(P_ALL, 0, &info, options);
    else waitid(pid > 0 ? P_PID : P_PGID, pid > 0 ? pid : -pid, &info, options);
#endif
    return (VALUE)-1; /* it has taken nothing, so an interrupt need not wait */
}

static VALUE
child_await(VALUE argument)
{
    struct child_wait *child = (struct child_wait *)argument;
    struct scheduler *s = child->scheduler;
    struct child_line *line = child->line;
    VALUE status, target = PIDT2NUM(line->pid);
    rb_hrtime_t delay = 0;

    for (bool in_vain = false; NIL_P(status = rb_process_status_wait(line->pid, line->flags | WNOHANG));) {
        struct task_wait wait = wait_new_event(s, "child", target, NO_DEADLINE);
        struct offload offload = {.scheduler = s, .activity = "child", .target = target, .unblock = RUBY_UBF_IO};

        if (line_first(&line->waiters) != &child->waiter) {
            wait_in_line(&child->waiter, &wait);
            continue;
        }

        /* The last try found no status: somebody else reaped first, there was no worker, or macOS's
         * waitid returned for a stopped child (golang/go#19314). Pause, so as not to spin. */
        if (in_vain) wait_back_off(s, "child", target, &delay);
        in_vain = true;
        if (offload_submit(&offload, (void *(*)(void *))child_block, line) == 0) offload_result(&offload, offload_finish(&offload));
    }
    return status;
}

static VALUE
child_leave(VALUE argument)
{
    struct child_wait *child = (struct child_wait *)argument;
    st_data_t key = (st_data_t)child->line;

    vm_unpin(GET_EC());
    line_leave(&child->line->waiters, &child->waiter);
    if (line_first(&child->line->waiters)) return Qnil;

    st_delete(children_of(child->scheduler)->lines, &key, NULL);
    xfree(child->line);
    return Qnil;
}

static VALUE
child_wait(struct scheduler *s, rb_pid_t pid, int flags)
{
    if (flags & WNOHANG) return rb_process_status_wait(pid, flags);

    struct child_wait child = {s, child_line_for(children_of(s), pid, flags)};
    VALUE scheduler = scheduler_object(s);

    line_join(&child.line->waiters, &child.waiter, current_task(s));
    vm_pin(GET_EC());
    VALUE status = rb_ensure(child_await, (VALUE)&child, child_leave, (VALUE)&child);
    RB_GC_GUARD(scheduler);
    return status;
}

static VALUE
child_process_wait(VALUE front, rb_pid_t pid, int flags)
{
    struct scheduler *s = current_scheduler();
    VALUE status = override_call(s, HOOK_PROCESS_WAIT, 2, (VALUE[]){PIDT2NUM(pid), INT2NUM(flags)});

    return UNDEF_P(status) ? child_wait(s, pid, flags) : status;
}

static int
child_line_after_fork(st_data_t key, st_data_t value, st_data_t survivor)
{
    struct child_line *line = (struct child_line *)value;
    struct waiter *waiter, *next;

    ccan_list_for_each_safe(&line->waiters, waiter, next, node) {
        if (waiter->task != (struct task *)survivor) ccan_list_del(&waiter->node);
    }
    if (line_first(&line->waiters)) return ST_CONTINUE;

    xfree(line);
    return ST_DELETE;
}

static void
children_forked(struct scheduler *s, struct task *survivor)
{
    if (children_of(s)->lines) st_foreach(children_of(s)->lines, child_line_after_fork, (st_data_t)survivor);
}

static void
children_freed(struct scheduler *s, struct task *unused)
{
    if (children_of(s)->lines) st_free_table(children_of(s)->lines);
}

static void
children_initialize(struct scheduler *s)
{
    scheduler_observe(s, MOMENT_FORKED, children_forked);
    scheduler_observe(s, MOMENT_FREED, children_freed);
}

static void
Init_scheduler_children(void)
{
    static const struct module module = {.scheduler_size = sizeof(struct children), .initialize = children_initialize};

    children_attachment = module_attach(&module);
    scheduler_hooks()->process_wait = child_process_wait;
}
