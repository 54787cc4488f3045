/* The *host*: the hidden thread on which a Ractor's light threads are tasks.
 *
 * Whoever needs it first makes it, and installs its scheduler before it has run. So
 * nobody ever waits for it, which a trap handler could not. Its main program only
 * sleeps, in a way that Ruby counts when it looks for a deadlock. It is killed with
 * the other threads, and its scheduler then kills the tasks.
 */

#include "scheduler/extra/identity/identity.h"
#include "scheduler/extra/light/light.h"
#include "scheduler/extra/light/light_vm.h"
#include "scheduler/extra/slice/slice.h"
#include "scheduler/extra/thread_list/thread_list.h"

#define HOST_TIME_SLICE (5 * RB_HRTIME_PER_MSEC)

/* The scheduler that takes the Ractor's new light threads, or nil. */
static rb_ractor_local_key_t host_key;

static VALUE host_main(void *unused);
static void light_observe(struct scheduler *s);

bool
rb_builtin_scheduler_hidden_p(const rb_thread_t *th)
{
    return vm_runs_function_p(th, host_main);
}

/* NULL before the first use, after a fork, and once the host has been killed. */
static struct scheduler *
host_if_serving(void)
{
    struct scheduler *s = scheduler_of(rb_ractor_local_storage_value(host_key));

    if (!s || !scheduler_installed_p(s)) return NULL;
    return rb_builtin_scheduler_hidden_p(scheduler_thread(s)) && vm_status(scheduler_thread(s)) != THREAD_KILLED ? s : NULL;
}

/* Whether the only other thread is a host with nothing to run. */
bool
rb_builtin_scheduler_idle_host_only_p(void)
{
    const struct scheduler *s = host_if_serving();

    return s && !live_task_count(s) && vm_ractor_thread_count(scheduler_thread(s)) == 2;
}

/* A host that an ensure block has started while the Ractor ends is waited for, and never killed. */
static bool
host_needless_p(const struct scheduler *s)
{
    return !live_task_count(s) && vm_ractor_ending_p(scheduler_thread(s));
}

static void
host_task_done(struct scheduler *s, struct task *task)
{
    if (UNLIKELY(host_needless_p(s))) sync_wake_task(main_task(s));
}

/* An exception is some scheduled fiber's exit, or its error under abort_on_exception. */
static VALUE
host_sleep(VALUE error)
{
    if (NIL_P(error)) wait_for(current_scheduler(), WAIT_CONDITION, Qnil, NO_DEADLINE);
    else rb_thread_host_raise_in_main(error);
    return Qnil;
}

/* Closing leaves a task that was killed before in its ensure blocks. The end of the program kills a thread again. */
static void
host_kill_dying(const struct scheduler *s)
{
    struct task *task;

    EACH_TASK(s, task) {
        if (task_life(task) == TASK_KILLED) task_kill_again(task);
    }
}

static VALUE
host_main(void *unused)
{
    struct scheduler *s = current_scheduler();
    VALUE error = Qnil;
    int state = 0;

    while (s && s == host_if_serving() && !host_needless_p(s) && state != TAG_FATAL) {
        vm_set_errinfo(GET_EC(), Qnil);
        rb_protect(host_sleep, error, &state);
        error = state == TAG_RAISE ? vm_errinfo(GET_EC()) : Qnil;
    }
    if (!s || s != host_if_serving()) return Qnil;

    rb_ractor_local_storage_value_set(host_key, Qnil);
    host_kill_dying(s);
    if (state == TAG_FATAL) rb_jump_tag(state);
    return Qnil;
}

static void
host_forked(struct scheduler *s, struct task *survivor)
{
    scheduler_ignore(s, MOMENT_TASK_DONE, host_task_done);
    if (!survivor || !rb_builtin_scheduler_hidden_p(scheduler_thread(s))) return;

    rb_thread_host_reveal(scheduler_thread(s), task_main_p(survivor) ? NULL : identity_so_far(survivor));
}

/* If this raises, the thread finds that it does not serve, and ends. */
static void
host_start(struct scheduler *s)
{
    rb_thread_t *host = rb_thread_host_new(host_main);

    rb_fiber_host_provide_root(host);
    override_reset(s, 0);
    if (!scheduler_install(s, host, scheduler_object(s))) rb_sys_fail(ruby_backend_name);

    scheduler_observe(s, MOMENT_TASK_DONE, host_task_done);
    scheduler_observe(s, MOMENT_FORKED, host_forked);
    light_observe(s);
    slice_set(s, HOST_TIME_SLICE);
    rb_ractor_local_storage_value_set(host_key, scheduler_object(s));
}

/* Starts the host if need be. It serves at least until the caller runs Ruby code or waits. */
static struct scheduler *
host_scheduler(void)
{
    struct scheduler *s;

    while (UNLIKELY((s = host_if_serving()) == NULL)) {
        /* This calls #initialize, during which another thread may get there first. */
        VALUE scheduler = rb_builtin_scheduler_new();

        if (!host_if_serving()) host_start(scheduler_of(scheduler));
        RB_GC_GUARD(scheduler);
    }
    return s;
}

static void
Init_scheduler_host(void)
{
    host_key = rb_ractor_local_storage_value_newkey();
    thread_list_hide(rb_builtin_scheduler_hidden_p);
}
