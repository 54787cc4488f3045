/* Calls without the GVL, as C extensions make them. */

#include "ruby/ruby.h"
#include "ruby/atomic.h"
#include "ruby/thread.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>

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
bug_unmarked(VALUE self, VALUE milliseconds, VALUE interruptible)
{
    struct unmarked_call call = {.milliseconds = NUM2INT(milliseconds)};

    errno = 0;
    if (rb_thread_call_without_gvl(unmarked_poll, &call, RTEST(interruptible) ? RUBY_UBF_IO : NULL, NULL) != &call || errno != EDOM) rb_raise(rb_eRuntimeError, "lost the result or errno");
    return pthread_equal(call.thread, pthread_self()) ? Qfalse : Qtrue;
}

/* Has a function of Ruby's own called without the GVL. Returns what that says: whether it is on a Ruby thread. */
static VALUE
bug_unmarked_in_core(VALUE self)
{
    return (int)(intptr_t)rb_thread_call_without_gvl((void *(*)(void *))(void (*)(void))ruby_native_thread_p, NULL, NULL, NULL) ? Qtrue : Qfalse;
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
bug_careful(VALUE self, VALUE log, VALUE marked)
{
    struct careful_call call = {0};

    rb_nogvl(careful_work, &call, careful_interrupt, &call, RTEST(marked) ? RB_NOGVL_OFFLOAD_SAFE : 0);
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

static void *
watchful_work(void *thread)
{
    while (!rb_thread_interrupted((VALUE)thread)) poll(NULL, 0, 1);
    return NULL;
}

/* Works until rb_thread_interrupted tells it to stop. */
static VALUE
bug_watchful(VALUE self, VALUE marked)
{
    rb_nogvl(watchful_work, (void *)rb_thread_current(), NULL, NULL, RTEST(marked) ? RB_NOGVL_OFFLOAD_SAFE : 0);
    return Qnil;
}

static void *
call_proc(void *proc)
{
    return (void *)rb_proc_call_with_block((VALUE)proc, 0, NULL, Qnil);
}

struct repeating_call {
    long count;
    VALUE block;
};

static void *
repeating_work(void *argument)
{
    const struct repeating_call *call = argument;

    for (long i = 0; i < call->count; i++) {
        poll(NULL, 0, 1);
        rb_thread_call_with_gvl(call_proc, (void *)call->block);
    }
    return NULL;
}

/* Calls the block `count` times from callbacks, with a pause before each. */
static VALUE
bug_repeating(VALUE self, VALUE count, VALUE marked)
{
    struct repeating_call call = {NUM2LONG(count), rb_block_proc()};

    rb_nogvl(repeating_work, &call, NULL, NULL, RTEST(marked) ? RB_NOGVL_OFFLOAD_SAFE : 0);
    return Qnil;
}

static void *
native_thread_work(void *block)
{
    if (!NIL_P(*(VALUE *)block)) rb_thread_call_with_gvl(call_proc, (void *)*(VALUE *)block);
    return (void *)pthread_self();
}

/* Returns a number for the native thread that has made the call, after calling the block from a callback. */
static VALUE
bug_native_thread(VALUE self, VALUE interruptible)
{
    VALUE block = rb_block_given_p() ? rb_block_proc() : Qnil;

    return SIZET2NUM((size_t)rb_thread_call_without_gvl(native_thread_work, &block, RTEST(interruptible) ? RUBY_UBF_IO : NULL, NULL));
}

static void *
asking_work(void *unused)
{
    while (!rb_thread_interrupted(rb_thread_current())) poll(NULL, 0, 1);
    return NULL;
}

/* As `watchful`, but it asks for its thread without the GVL. */
static VALUE
bug_asking(VALUE self)
{
    rb_nogvl(asking_work, NULL, NULL, NULL, RB_NOGVL_OFFLOAD_SAFE);
    return Qnil;
}

static volatile VALUE sampled_thread;

static void
sample_thread(int number)
{
    sampled_thread = rb_thread_current(); /* NOLINT(bugprone-signal-handler): profilers do */
}

static void *
sampled_work(void *unused)
{
    pthread_kill(pthread_self(), SIGPROF);
    return NULL;
}

/* What rb_thread_current tells a profiler's signal handler in the middle of a call. */
static VALUE
bug_sampled_thread(VALUE self)
{
    struct sigaction before;

    sampled_thread = Qnil;
    sigaction(SIGPROF, &(struct sigaction){.sa_handler = sample_thread}, &before);
    rb_nogvl(sampled_work, NULL, NULL, NULL, RB_NOGVL_OFFLOAD_SAFE);
    sigaction(SIGPROF, &before, NULL);
    return sampled_thread;
}

struct patient_call {
    rb_atomic_t unblocked;
    VALUE block;
};

static void *
patient_work(void *argument)
{
    struct patient_call *call = argument;

    do {
        while (!RUBY_ATOMIC_EXCHANGE(call->unblocked, 0)) poll(NULL, 0, 1);
    } while (!NIL_P(call->block) && RTEST((VALUE)rb_thread_call_with_gvl(call_proc, (void *)call->block)));
    return NULL;
}

static void
patient_unblock(void *argument)
{
    RUBY_ATOMIC_SET(((struct patient_call *)argument)->unblocked, 1);
}

static VALUE
patient_rescue(VALUE log, VALUE error)
{
    return rb_ary_push(log, rb_obj_class(error));
}

/* Checks for interrupts, and only logs the first error. */
static VALUE
patient_callback(RB_BLOCK_CALL_FUNC_ARGLIST(unused, log))
{
    if (RARRAY_LEN(log)) careful_check(Qnil);
    else rb_rescue2(careful_check, Qnil, patient_rescue, log, rb_eException, (VALUE)0);
    return Qtrue;
}

/* Waits until its unblock function is called. With a `log` it then calls back, and waits again. */
static VALUE
bug_patient(VALUE self, VALUE log, VALUE marked)
{
    struct patient_call call = {.block = NIL_P(log) ? Qnil : rb_proc_new(patient_callback, log)};

    rb_nogvl(patient_work, &call, patient_unblock, &call, RTEST(marked) ? RB_NOGVL_OFFLOAD_SAFE : 0);
    return Qnil;
}

static void *
mask_work(void *mask)
{
    pthread_sigmask(SIG_BLOCK, NULL, mask);
    return NULL;
}

/* Whether a child that a worker starts would have SIGTERM blocked. */
static VALUE
bug_blocks_signals(VALUE self)
{
    sigset_t mask;

    rb_nogvl(mask_work, &mask, NULL, NULL, RB_NOGVL_OFFLOAD_SAFE);
    return sigismember(&mask, SIGTERM) ? Qtrue : Qfalse;
}

void
Init_builtin_scheduler_nogvl(VALUE module)
{
    rb_define_module_function(module, "offload", bug_offload, 1);
    rb_define_module_function(module, "unmarked", bug_unmarked, 2);
    rb_define_module_function(module, "unmarked_in_core", bug_unmarked_in_core, 0);
    rb_define_module_function(module, "careful", bug_careful, 2);
    rb_define_module_function(module, "reporting", bug_reporting, 0);
    rb_define_module_function(module, "watchful", bug_watchful, 1);
    rb_define_module_function(module, "repeating", bug_repeating, 2);
    rb_define_module_function(module, "native_thread", bug_native_thread, 1);
    rb_define_module_function(module, "asking", bug_asking, 0);
    rb_define_module_function(module, "sampled_thread", bug_sampled_thread, 0);
    rb_define_module_function(module, "patient", bug_patient, 2);
    rb_define_module_function(module, "blocks_signals?", bug_blocks_signals, 0);
}
