/* Waiting for child processes. Only the fiber itself ever reaps one, without
 * blocking, so a cancelled wait cannot take a status with it. */

#include <sys/wait.h>

struct child_wait {
    struct scheduler *scheduler;
    rb_pid_t pid;
    int flags;
    int fd;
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

static VALUE
child_wait_for_exit(VALUE argument)
{
    const struct child_wait *child = (struct child_wait *)argument;
    struct readiness request = {descriptor_get(child->scheduler, child->fd), 0, POLLIN, NO_DEADLINE, WAIT_CHILD, PIDT2NUM(child->pid)};

    readiness_park(child->scheduler, &request);
    return Qnil;
}

static VALUE
child_close_descriptor(VALUE argument)
{
    const struct child_wait *child = (struct child_wait *)argument;
    struct descriptor *descriptor = descriptor_find(child->scheduler, child->fd);

    if (descriptor) descriptor_close(child->scheduler, descriptor);
    close_own_descriptor(child->fd);
    return Qnil;
}

static VALUE
child_wait(struct scheduler *s, rb_pid_t pid, int flags)
{
    struct child_wait child = {.scheduler = s, .pid = pid, .flags = flags};
    struct patience patience = {.kind = WAIT_CHILD, .target = PIDT2NUM(pid), .attempt = child_reap, .block = child_block, .argument = &child};

    if (child_reap(&child) || flags & WNOHANG) return child.status;

    /* The kernel offers a descriptor only for the exit of one child. */
    if (pid > 0 && !flags && (child.fd = backend_open_child(pid)) >= 0) {
        rb_ensure(child_wait_for_exit, (VALUE)&child, child_close_descriptor, (VALUE)&child);
    }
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
