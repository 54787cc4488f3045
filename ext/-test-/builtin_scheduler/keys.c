/* A library that keeps a number for each native thread. */

#include "ruby/ruby.h"
#include "ruby/atomic.h"
#include "ruby/thread.h"

#include <pthread.h>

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
    rb_define_module_function(module, "key", bug_key, 0);
    rb_define_module_function(module, "key_in_worker", bug_key_in_worker, 0);
    rb_define_module_function(module, "key=", bug_set_key, 1);
    rb_define_module_function(module, "destroyed", bug_destroyed, 0);
}
