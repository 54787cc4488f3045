/* Light threads and their host as thread.c sees them. That file includes this one. */

#include "scheduler/extra/light/light_vm.h"

void rb_threadptr_root_fiber_release(rb_thread_t *th);

/* It has nothing of the thread that happened to need it first, and has yet to run. */
rb_thread_t *
rb_thread_host_new(VALUE (*function)(void *))
{
    rb_thread_t *host = rb_thread_ptr(rb_thread_create(function, NULL));

    rb_ary_clear(host->pending_interrupt_mask_stack);
    host->ec->storage = Qnil;
    host->priority = 0;
    host->thgroup = host->ractor->threads.main->thgroup;
    host->report_on_exception = true;
    host->name = rb_fstring_lit("Thread::Light");
    return host;
}

/* In a forked child it is the main thread. `heir` is the Thread that has forked, or NULL. */
void
rb_thread_host_reveal(rb_thread_t *host, const rb_thread_t *heir)
{
    host->name = Qnil;
    host->invoke_arg.func.func = NULL;
    if (!heir) return;

    host->invoke_type = heir->invoke_type;
    host->invoke_arg = heir->invoke_arg;
}

void
rb_thread_host_raise_in_main(VALUE error)
{
    rb_threadptr_raise(GET_RACTOR()->threads.main, 1, &error);
}

/* Until it is attached it is dead, as a thread is that could not be started. */
void
rb_thread_light_prepare(rb_thread_t *light)
{
    light->status = THREAD_KILLED;

    /* A key that is created later gets its room only in the threads of the Ractor's list. */
    if (!light->specific_storage) light->specific_storage = ZALLOC_N(void *, RB_INTERNAL_THREAD_SPECIFIC_KEY_MAX);
}

/* Turns a Thread that was about to get a native thread into that of the task at `base`. */
void
rb_thread_light_attach(rb_thread_t *light, rb_execution_context_t *base)
{
    /* A subclass may have set locals before it called super. */
    base->local_storage = light->ec->local_storage;
    light->ec->local_storage = NULL;
    rb_threadptr_root_fiber_release(light);

    light->ec = base;
    light->root_fiber = base->fiber_ptr;
    light->host = base->thread_ptr;
    light->identity = NULL;
    light->status = THREAD_RUNNABLE;
    light->sched.malloc_stack = true; /* there is none to give back */
    light->pending_interrupt_queue = light->host->pending_interrupt_queue; /* only so that it counts as initialized */
    light->pending_interrupt_mask_stack = Qfalse;
}

static VALUE
light_call_block(VALUE thread)
{
    EXEC_EVENT_HOOK(GET_EC(), RUBY_EVENT_THREAD_BEGIN, thread, 0, 0, 0, Qundef);
    return thread_do_start_proc(rb_thread_ptr(thread));
}

static VALUE
light_announce_end(VALUE thread)
{
    EXEC_EVENT_HOOK(GET_EC(), RUBY_EVENT_THREAD_END, thread, 0, 0, 0, Qundef);
    return Qnil;
}

static bool
light_ends_program_p(VALUE error)
{
    return RTEST(rb_obj_is_kind_of(error, rb_eSystemExit)) || RTEST(rb_obj_is_kind_of(error, rb_eFatal));
}

static VALUE
light_report(VALUE thread)
{
    VALUE error = GET_EC()->errinfo;

    if (!RB_TYPE_P(error, T_OBJECT) || light_ends_program_p(error) || !rb_thread_ptr(thread)->report_on_exception) return Qnil;

    rb_write_error_str(rb_str_cat_cstr(rb_thread_to_s(thread), " terminated with exception (report_on_exception is true):\n"));
    rb_ec_error_print(GET_EC(), error);
    return Qnil;
}

/* Calls `step` with `*error` as `$!`. What ends that early takes its place: an exception, or nil for a kill. */
static VALUE
light_step(VALUE (*step)(VALUE), VALUE thread, VALUE *error)
{
    rb_execution_context_t *ec = GET_EC();
    int state;

    ec->errinfo = *error;
    VALUE result = rb_protect(step, thread, &state);
    if (!state) return result;

    *error = rb_vm_make_jump_tag_but_local_jump(state, Qundef);
    if (NIL_P(*error) && RB_TYPE_P(ec->errinfo, T_OBJECT)) *error = ec->errinfo;
    return Qundef;
}

/* What thread_start_func_2 does, up to where the thread can be joined. Returns its value. */
VALUE
rb_thread_light_run(VALUE thread)
{
    VALUE error = Qnil, value = light_step(light_call_block, thread, &error);

    if (UNDEF_P(light_step(light_announce_end, thread, &error))) value = Qundef;
    while (!NIL_P(error) && UNDEF_P(light_step(light_report, thread, &error))) continue;

    /* Only now, since a fork in the block has given the object another struct. */
    rb_thread_t *light = rb_thread_ptr(thread);

    if (light == light->vm->ractor.main_thread) {
        light->ec->errinfo = error;
        ruby_stop(0);
    }
    light->last_status = error;

    /* A thread's outcome is final from here on, but the task has a frame left, and so a check for interrupts. */
    light->ec->interrupt_mask |= PENDING_INTERRUPT_MASK;
    return UNDEF_P(value) ? Qnil : value;
}

/* This may run any scheduler's unblock hook. */
VALUE
rb_thread_light_wake_joiners(VALUE thread)
{
    rb_thread_t *light = rb_thread_ptr(thread);

    light->ec->errinfo = vm_light_error(light);
    rb_threadptr_join_list_wakeup(light);
    return Qnil;
}

/* Passes an exit on to the main thread, and any error under abort_on_exception. */
VALUE
rb_thread_light_alarm_main(VALUE thread)
{
    const rb_thread_t *light = rb_thread_ptr(thread);
    VALUE error = vm_light_error(light);

    light->ec->errinfo = error;
    if (light_ends_program_p(error) || vm_aborts_p(light)) rb_thread_host_raise_in_main(error);
    return Qnil;
}

/* Whether anybody has called rb_internal_thread_add_event_hook. */
bool
rb_thread_light_followed_p(void)
{
    return rb_internal_thread_event_hooks;
}

void
rb_thread_light_announce(rb_thread_t *light, rb_event_flag_t event)
{
    RB_INTERNAL_THREAD_HOOK(event, light);
}
