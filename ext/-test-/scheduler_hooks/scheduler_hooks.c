/* Hooks as a native gem would supply them: a few of its own, and the methods for the rest. */

#include "ruby/ruby.h"
#include "ruby/fiber/scheduler.h"
#include "ruby/io.h"

static struct rb_fiber_scheduler_hooks hooks;

static void
record(VALUE scheduler, const char *name, VALUE detail)
{
    rb_ary_push(rb_iv_get(scheduler, "@calls"), rb_assoc_new(ID2SYM(rb_intern(name)), detail));
}

static VALUE
hook_kernel_sleep(VALUE scheduler, int argc, const VALUE *argv)
{
    record(scheduler, "kernel_sleep", rb_ary_new_from_values(argc, argv));
    return Qtrue;
}

static VALUE
hook_unblock(VALUE scheduler, VALUE blocker, VALUE fiber)
{
    record(scheduler, "unblock", blocker);
    return rb_fiber_scheduler_hooks_of(Qnil)->unblock(scheduler, blocker, fiber);
}

static VALUE
hook_io_memory(VALUE scheduler, struct rb_io *io, int direction, void *base, size_t size, const rb_off_t *from, int flags)
{
    record(scheduler, direction == RUBY_IO_READABLE ? "read" : "write", SIZET2NUM(size));
    return RUBY_Qundef;
}

static void
hook_checkpoint(VALUE scheduler)
{
    record(scheduler, "checkpoint", Qnil);
}

static VALUE
bug_install(VALUE self)
{
    rb_fiber_scheduler_set_hooks(&hooks);
    return Qnil;
}

void
Init_scheduler_hooks(void)
{
    hooks = *rb_fiber_scheduler_hooks_of(Qnil);
    hooks.kernel_sleep = hook_kernel_sleep;
    hooks.unblock = hook_unblock;
    hooks.io_memory = hook_io_memory;
    hooks.checkpoint = hook_checkpoint;

    rb_define_module_function(rb_define_module_under(rb_define_module("Bug"), "SchedulerHooks"), "install", bug_install, 0);
}
