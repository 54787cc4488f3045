/* What C extensions do, for test/fiber/builtin. */

#include "ruby/ruby.h"
#include "ruby/io.h"
#include "ruby/thread.h"

#include <errno.h>
#include <poll.h>
#include <unistd.h>

static VALUE
bug_wait_for(VALUE self, VALUE seconds)
{
    rb_thread_wait_for(rb_time_interval(seconds));
    return Qnil;
}

static VALUE
bug_wait_for_single_fd(VALUE self, VALUE fd, VALUE events, VALUE seconds)
{
    struct timeval timeout = rb_time_interval(seconds);
    int ready = rb_wait_for_single_fd(NUM2INT(fd), NUM2INT(events), &timeout);

    return INT2NUM(ready < 0 ? -errno : ready);
}

struct select_call {
    int fd;
    rb_fdset_t set;
    struct timeval timeout;
};

static VALUE
select_readable(VALUE argument)
{
    struct select_call *call = (struct select_call *)argument;
    int count = rb_thread_fd_select(call->fd + 1, &call->set, NULL, NULL, &call->timeout);

    return rb_assoc_new(INT2NUM(count < 0 ? -errno : count), count > 0 && rb_fd_isset(call->fd, &call->set) ? Qtrue : Qfalse);
}

static VALUE
select_free(VALUE argument)
{
    rb_fd_term(&((struct select_call *)argument)->set);
    return Qnil;
}

static VALUE
bug_fd_select(VALUE self, VALUE fd, VALUE seconds)
{
    struct select_call call = {.fd = NUM2INT(fd), .timeout = rb_time_interval(seconds)};

    rb_fd_init(&call.set);
    rb_fd_set(call.fd, &call.set);
    return rb_ensure(select_readable, (VALUE)&call, select_free, (VALUE)&call);
}

struct offload_call {
    int fd;
    VALUE callback;
};

static void *
offload_callback(void *argument)
{
    return (void *)rb_funcall(((struct offload_call *)argument)->callback, rb_intern("call"), 0);
}

static void *
offload_poll(void *argument)
{
    const struct offload_call *call = argument;
    struct pollfd readable = {.fd = call->fd, .events = POLLIN};

    if (poll(&readable, 1, -1) < 0) return (void *)Qfalse;
    return NIL_P(call->callback) ? (void *)Qtrue : rb_thread_call_with_gvl(offload_callback, argument);
}

/* Blocks until `fd` is readable, and returns the block's value, or true. */
static VALUE
bug_offload(VALUE self, VALUE fd)
{
    struct offload_call call = {.fd = NUM2INT(fd), .callback = rb_block_given_p() ? rb_block_proc() : Qnil};

    return (VALUE)rb_nogvl(offload_poll, &call, RUBY_UBF_IO, NULL, RB_NOGVL_OFFLOAD_SAFE);
}

/* As a C library does, without telling Ruby. */
static VALUE
bug_close(VALUE self, VALUE fd)
{
    return INT2NUM(close(NUM2INT(fd)));
}

void
Init_scheduler(void)
{
    VALUE module = rb_define_module_under(rb_define_module("Bug"), "Scheduler");

    rb_define_module_function(module, "wait_for", bug_wait_for, 1);
    rb_define_module_function(module, "wait_for_single_fd", bug_wait_for_single_fd, 3);
    rb_define_module_function(module, "fd_select", bug_fd_select, 2);
    rb_define_module_function(module, "offload", bug_offload, 1);
    rb_define_module_function(module, "close", bug_close, 1);
}
