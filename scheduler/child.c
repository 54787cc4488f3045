/* Waiting for child processes. Only the fiber itself ever reaps one, without
 * blocking, so a cancelled wait cannot take a status with it. */

#include <sys/wait.h>

struct child_wait {
    struct scheduler *scheduler;
    rb_pid_t pid;
    int flags;
    int fd;
    struct place place;
    VALUE status;
};

static bool
child_reap(void *argument)
{
    struct child_wait *child = argument;

    child->status = rb_process_status_wait(child->pid, child->flags | WNOHANG);
    return !NIL_P(child->status);
}

#if defined(HAVE_WAITID) && defined(WNOWAIT)
static VALUE
child_block(void *argument)
{
    const struct child_wait *child = argument;
    rb_pid_t pid = child->pid ? child->pid : -getpgrp();
    int options = WEXITED | WNOWAIT | (child->flags & ~WUNTRACED) | (child->flags & WUNTRACED ? WSTOPPED : 0);
    siginfo_t info;

    if (child->pid == -1) return (VALUE)(ssize_t)waitid(P_ALL, 0, &info, options);
    return (VALUE)(ssize_t)waitid(pid > 0 ? P_PID : P_PGID, pid > 0 ? pid : -pid, &info, options);
}
#else
# define child_block NULL
#endif

/* 0 stands for every child. */
static void
children_wake(struct scheduler *s, rb_pid_t pid)
{
    const struct child_wait *child;

    ccan_list_for_each(&s->children, child, place.node) {
        if (!pid || child->pid == pid) place_wake(s, &child->place);
    }
}

static VALUE
child_watch_begin(VALUE argument)
{
    struct child_wait *child = (struct child_wait *)argument;
    struct scheduler *s = child->scheduler;
    struct task_wait wait = wait_new(s, WAIT_CHILD, PIDT2NUM(child->pid), NO_DEADLINE);

    child->place.wait = &wait;
    ccan_list_add_tail(&s->children, &child->place.node);
    s->watch_count++;
    if (backend_watch_child(&s->backend, child->pid, &child->fd) == 0) wait_park(s, &wait);
    return Qnil;
}

static VALUE
child_watch_end(VALUE argument)
{
    struct child_wait *child = (struct child_wait *)argument;
    struct scheduler *s = child->scheduler;

    ccan_list_del(&child->place.node);
    s->watch_count--;
    backend_unwatch_child(&s->backend, child->pid, child->fd);
    children_wake(s, child->pid); /* they may have shared the watch */
    return Qnil;
}

static VALUE
child_wait(struct scheduler *s, rb_pid_t pid, int flags)
{
    struct child_wait child = {.scheduler = s, .pid = pid, .flags = flags, .fd = -1};
    struct patience patience = {.kind = WAIT_CHILD, .target = PIDT2NUM(pid), .attempt = child_reap, .block = child_block, .argument = &child};

    if (child_reap(&child) || flags & WNOHANG) return child.status;

    /* The kernel offers an event only for the exit of one child. */
    if (pid > 0 && !flags) rb_ensure(child_watch_begin, (VALUE)&child, child_watch_end, (VALUE)&child);
    offload_until(s, &patience);
    return child.status;
}

/*
 *  call-seq:
 *    process_wait(pid, flags) -> Process::Status
 *
 *  Returns what Process::Status.wait does, parking the current fiber meanwhile.
 */
static VALUE
scheduler_process_wait(VALUE self, VALUE pid, VALUE flags)
{
    rb_pid_t child = NUM2PIDT(pid);
    int options = NUM2INT(flags);

    return child_wait(own_scheduler(self), child, options);
}

VALUE
rb_builtin_scheduler_process_wait(VALUE scheduler, rb_pid_t pid, int flags)
{
    struct scheduler *s = own_scheduler(scheduler);

    return hook_overridden_p(s, HOOK_PROCESS_WAIT) ? Qundef : child_wait(s, pid, flags);
}
