/* Calls without the GVL, as C extensions make them. */

#include "ruby/ruby.h"
#include "ruby/atomic.h"
#include "ruby/thread.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>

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

struct unmarked_call {
    int milliseconds;
    pthread_t thread;
};

static void *
unmarked_poll(void *argument)
{
    struct unmarked_call *call = argument;

    call->thread = pthread_self();
    if (call->milliseconds) poll(NULL, 0, call->milliseconds);
    errno = EDOM;
    return argument;
}

/* Sleeps in a function that is not marked as safe for a worker. Returns whether one ran it. */
static VALUE
bug_unmarked(VALUE self, VALUE milliseconds)
{
    struct unmarked_call call = {.milliseconds = NUM2INT(milliseconds)};

    errno = 0;
    if (rb_thread_call_without_gvl(unmarked_poll, &call, RUBY_UBF_IO, NULL) != &call || errno != EDOM) rb_raise(rb_eRuntimeError, "lost the result or errno");
    return pthread_equal(call.thread, pthread_self()) ? Qfalse : Qtrue;
}

/* Has a function of Ruby's own called without the GVL. Returns whether a worker ran it. */
static VALUE
bug_unmarked_in_core(VALUE self)
{
    return (int)(intptr_t)rb_thread_call_without_gvl((void *(*)(void *))(void (*)(void))ruby_native_thread_p, NULL, NULL, NULL) ? Qfalse : Qtrue;
}

struct careful_call {
    rb_atomic_t interrupted;
    int state;
};

static VALUE
careful_check(VALUE unused)
{
    rb_thread_check_ints();
    return Qnil;
}

static void *
careful_check_protected(void *argument)
{
    rb_protect(careful_check, Qnil, &((struct careful_call *)argument)->state);
    return NULL;
}

static void *
careful_work(void *argument)
{
    struct careful_call *call = argument;

    while (!call->state) {
        if (RUBY_ATOMIC_EXCHANGE(call->interrupted, 0)) rb_thread_call_with_gvl(careful_check_protected, call);
        else poll(NULL, 0, 1);
    }
    return NULL;
}

static void
careful_interrupt(void *argument)
{
    RUBY_ATOMIC_SET(((struct careful_call *)argument)->interrupted, 1);
}

/* Works until an exception comes, and cleans up before raising it, as OpenSSL's key generation does. */
static VALUE
bug_careful(VALUE self, VALUE log)
{
    struct careful_call call = {0};

    rb_nogvl(careful_work, &call, careful_interrupt, &call, RB_NOGVL_OFFLOAD_SAFE);
    rb_ary_push(log, ID2SYM(rb_intern("cleaned")));
    rb_jump_tag(call.state);
    UNREACHABLE_RETURN(Qnil);
}

static void *
reporting_yield(void *state)
{
    rb_protect(rb_yield, Qnil, state);
    return NULL;
}

static void *
reporting_work(void *state)
{
    return rb_thread_call_with_gvl(reporting_yield, state);
}

/* Yields from a callback, and leaves as the block did only once the call has returned. */
static VALUE
bug_reporting(VALUE self)
{
    int state;

    rb_nogvl(reporting_work, &state, NULL, NULL, RB_NOGVL_OFFLOAD_SAFE);
    if (state) rb_jump_tag(state);
    return Qnil;
}

void
Init_builtin_scheduler_nogvl(VALUE module)
{
    rb_define_module_function(module, "offload", bug_offload, 1);
    rb_define_module_function(module, "unmarked", bug_unmarked, 1);
    rb_define_module_function(module, "unmarked_in_core", bug_unmarked_in_core, 0);
    rb_define_module_function(module, "careful", bug_careful, 1);
    rb_define_module_function(module, "reporting", bug_reporting, 0);
}
