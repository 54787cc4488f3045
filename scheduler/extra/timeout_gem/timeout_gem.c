/* Versions of the timeout gem up to 0.6.0, which a bundle may pin.
 *
 * Given no class, Timeout.timeout in a thread raises an exception that a bare `rescue`
 * lets pass, and turns it into Timeout::Error outside the block. Those versions give a
 * scheduler Timeout::Error itself, so only their frame tells whether the caller gave a
 * class. If it gave none, this does what 0.6.1 does.
 */

#include "scheduler/extra/timeout_gem/timeout_gem_vm.h"

static bool
timeout_gem_error_p(VALUE klass)
{
    static const char expected[] = "Timeout::Error";
    VALUE name = RB_TYPE_P(klass, T_CLASS) ? rb_mod_name(klass) : Qnil;

    return !NIL_P(name) && RSTRING_LEN(name) == sizeof(expected) - 1 && memcmp(RSTRING_PTR(name), expected, sizeof(expected) - 1) == 0;
}

/* Whether timeout_after has got `klass` from a Timeout.timeout that was given none. */
static bool
timeout_gem_default_p(const struct scheduler *s, VALUE klass)
{
    struct vm_call call;

    if (!timeout_gem_error_p(klass) || !vm_find_call(GET_EC(), rb_intern("timeout"), &call)) return false;
    if (RTEST(call.second) || call.callee != scheduler_front(s)) return false;

    VALUE module = rb_const_get(rb_cObject, rb_intern("Timeout"));
    return (call.owner == module || call.owner == CLASS_OF(module)) && rb_respond_to(klass, rb_intern("handle_timeout"));
}

struct timeout_gem_call {
    struct scheduler *scheduler;
    rb_hrtime_t deadline;
    VALUE duration;
};

static VALUE
timeout_gem_perform(RB_BLOCK_CALL_FUNC_ARGLIST(exception, argument))
{
    const struct timeout_gem_call *call = (struct timeout_gem_call *)argument;

    return timeout_run(call->scheduler, call->deadline, call->duration, 1, &exception);
}

/* `argv` is the duration, the class and the message. */
static VALUE
timeout_gem_run(struct scheduler *s, rb_hrtime_t deadline, int argc, const VALUE *argv)
{
    struct timeout_gem_call call = {s, deadline, argv[0]};

    if (argc != 3 || !timeout_gem_default_p(s, argv[1])) return Qundef;
    return rb_block_call(argv[1], rb_intern("handle_timeout"), 1, &argv[2], timeout_gem_perform, (VALUE)&call);
}

static void
Init_scheduler_timeout_gem(void)
{
    api_points()->timeout_after = timeout_gem_run;
}
