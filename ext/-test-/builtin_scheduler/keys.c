/* A library that keeps a number for each native thread. */

#include "ruby/ruby.h"
#include "ruby/atomic.h"
#include "ruby/thread.h"

#include <pthread.h>
#include <stdlib.h>

static pthread_key_t key;
static rb_atomic_t destroyed;

static void
key_destroy(void *number)
{
    RUBY_ATOMIC_ADD(destroyed, (rb_atomic_t)(size_t)number);
}

static void *
key_get(void *unused)
{
    return pthread_getspecific(key);
}

static VALUE
bug_key(VALUE self)
{
    return SIZET2NUM((size_t)key_get(NULL));
}

static VALUE
bug_key_in_worker(VALUE self)
{
    return SIZET2NUM((size_t)rb_nogvl(key_get, NULL, NULL, NULL, RB_NOGVL_OFFLOAD_SAFE));
}

static VALUE
bug_set_key(VALUE self, VALUE number)
{
    pthread_setspecific(key, (void *)NUM2SIZET(number));
    return number;
}

struct replacement {
    size_t number, before;
    VALUE block;
};

static void *
key_report(void *argument)
{
    const struct replacement *call = argument;

    return (void *)rb_funcall(call->block, rb_intern("call"), 1, SIZET2NUM(call->before));
}

static void *
key_replace(void *argument)
{
    struct replacement *call = argument;

    call->before = (size_t)pthread_getspecific(key);
    pthread_setspecific(key, (void *)call->number);
    rb_thread_call_with_gvl(key_report, call);

    size_t number = (size_t)pthread_getspecific(key);

    pthread_setspecific(key, (void *)(number + 1));
    return (void *)number;
}

/* Without the GVL: sets the key, and calls the block with what it was. Then adds 1 to it, and returns what the block left. */
static VALUE
bug_replace_key(VALUE self, VALUE number)
{
    struct replacement call = {.number = NUM2SIZET(number), .block = rb_block_proc()};

    return SIZET2NUM((size_t)rb_nogvl(key_replace, &call, NULL, NULL, RB_NOGVL_OFFLOAD_SAFE));
}

/* The sum of the numbers that the destructor has been given. */
static VALUE
bug_destroyed(VALUE self)
{
    return UINT2NUM(RUBY_ATOMIC_LOAD(destroyed));
}

void
Init_builtin_scheduler_keys(VALUE module)
{
    int error = pthread_key_create(&key, key_destroy);

    if (error) rb_syserr_fail(error, "pthread_key_create");

    /* The first makes keys of its own, and the second none. */
    if (getenv("BUG_SCHEDULER_LOADS_OTHERS")) {
        rb_require("openssl.so");
        rb_require("fcntl.so");
    }
    rb_define_module_function(module, "replace_key", bug_replace_key, 1);
    rb_define_module_function(module, "key", bug_key, 0);
    rb_define_module_function(module, "key_in_worker", bug_key_in_worker, 0);
    rb_define_module_function(module, "key=", bug_set_key, 1);
    rb_define_module_function(module, "destroyed", bug_destroyed, 0);
}
