/* Thread::Light: a Thread whose block runs as a task of the host.
 *
 * thread.c makes the object as it makes any thread, and comes here in place of
 * starting a native one. The object becomes the task's identity. Joining and
 * errors go the way of a thread's, and not that of a scheduled fiber's.
 */

#include "scheduler/extra/identity/identity.h"
#include "scheduler/extra/light/host.c"

static VALUE cLight;

/* The block of every light thread's task. */
static VALUE light_proc;

bool
rb_builtin_scheduler_light_p(const rb_thread_t *th)
{
    return RTEST(rb_obj_is_kind_of(vm_thread_object(th), cLight));
}

/* NULL for any other task of the host. */
static rb_thread_t *
light_of(const struct task *task)
{
    rb_thread_t *identity = identity_so_far(task);

    return identity && rb_builtin_scheduler_light_p(identity) ? identity : NULL;
}

static VALUE
light_body(RB_BLOCK_CALL_FUNC_ARGLIST(unused, nothing))
{
    return rb_thread_light_run(vm_thread_object(identity_so_far(current_task(current_scheduler()))));
}

static VALUE
light_launch(VALUE thread)
{
    rb_thread_light_prepare(rb_thread_ptr(thread));

    struct scheduler *s = host_scheduler();
    struct task *task = task_new(s, light_proc, 0, NULL, RB_NO_KEYWORDS);

    rb_thread_light_attach(rb_thread_ptr(thread), task_base(task));
    identity_assign(task, rb_thread_ptr(thread));
    task_enqueue(s, task);
    rb_thread_light_announce(rb_thread_ptr(thread), RUBY_INTERNAL_THREAD_EVENT_STARTED);
    return thread;
}

/* There is no stack, descriptor or native thread to be had. */
static VALUE
light_refuse(VALUE thread, VALUE error)
{
    if (RTEST(rb_obj_is_kind_of(error, rb_eThreadError))) rb_exc_raise(error);
    rb_raise(rb_eThreadError, "can't create Thread: %"PRIsVALUE, error);
    UNREACHABLE_RETURN(Qnil);
}

VALUE
rb_builtin_scheduler_start_light(rb_thread_t *th)
{
    VALUE thread = vm_thread_object(th);

    return rb_rescue2(light_launch, thread, light_refuse, thread, eFiberError, rb_eSystemCallError, rb_eThreadError, (VALUE)0);
}

/* A joiner that gives up takes itself off the list only while the thread is alive. So that ends last. */
static void
light_settled(struct scheduler *s, struct task *task)
{
    rb_thread_t *light = light_of(task);

    if (!light) return;

    /* A hook on fiber switches may have raised before the body began. */
    VALUE error = NIL_P(failure_error(task)) ? vm_light_error(light) : failure_error(task);

    vm_light_finish(light, task_value(task), error);
    if (!NIL_P(error)) task_clean_up(task, rb_thread_light_alarm_main, vm_thread_object(light));
    while (vm_joined_p(light)) task_clean_up(task, rb_thread_light_wake_joiners, vm_thread_object(light));
    identity_end_by(task, error);
}

/* To a profiler that follows the GVL, a light thread has that from one switch to the next. */
static void
light_switching(struct scheduler *s, struct task *to)
{
    if (LIKELY(!rb_thread_light_followed_p())) return;

    const struct task *from = current_task(s);

    if (light_of(from)) rb_thread_light_announce(light_of(from), task_life(from) == TASK_DONE ? RUBY_INTERNAL_THREAD_EVENT_EXITED : RUBY_INTERNAL_THREAD_EVENT_SUSPENDED);
    if (!light_of(to)) return;

    rb_thread_light_announce(light_of(to), RUBY_INTERNAL_THREAD_EVENT_READY);
    rb_thread_light_announce(light_of(to), RUBY_INTERNAL_THREAD_EVENT_RESUMED);
}

/* The joiners are gone with their threads. */
static void
light_forked(struct scheduler *s, struct task *survivor)
{
    const struct task *task;

    scheduler_ignore(s, MOMENT_SWITCHING, light_switching);
    scheduler_ignore(s, MOMENT_TASK_SETTLED, light_settled);
    EACH_TASK(s, task) {
        if (light_of(task)) vm_forget_joiners(light_of(task));
    }
}

static void
light_observe(struct scheduler *s)
{
    scheduler_observe(s, MOMENT_SWITCHING, light_switching);
    scheduler_observe(s, MOMENT_TASK_SETTLED, light_settled);
    scheduler_observe(s, MOMENT_FORKED, light_forked);
}

/*
 *  call-seq:
 *    Thread::Light.scheduler -> scheduler
 *
 *  Returns the Fiber::BuiltinScheduler that runs this Ractor's light threads, and
 *  starts it if need be. A forked child gets a new one, with the default settings.
 *
 *    Thread::Light.scheduler.time_slice = 0.001
 *    trap(:USR1) { Thread::Light.scheduler.dump }
 */
static VALUE
light_s_scheduler(VALUE klass)
{
    return scheduler_object(host_scheduler());
}

/*
 *  Document-class: Thread::Light
 *
 *  A Thread that has no native thread of its own. It is a fiber of the built-in
 *  scheduler, so it is quick to start, and a program can have many thousands.
 *
 *    threads = urls.map {|url| Thread::Light.new(url) {|url| Net::HTTP.get(URI(url)) } }
 *    pages = threads.map(&:value)
 *
 *  Any thread may start one, under any scheduler or none, and so may a trap handler.
 *  All that Thread has applies: the creator goes on first, an error is reported and
 *  raised by #join, and what is left is killed after the +at_exit+ handlers.
 *
 *  The light threads of a Ractor share one hidden native thread. One that computes
 *  gives way after 5 ms, or after twice as long for each step of #priority. They
 *  differ from other threads in what follows from that:
 *
 *  - A C extension that blocks without telling the scheduler, and code inside
 *    Fiber.blocking, hold up all of them.
 *  - Fiber.scheduler is Thread::Light.scheduler there, and Fiber.set_scheduler
 *    raises FiberError.
 *  - They have the same #native_thread_id.
 */
static void
Init_scheduler_light(void)
{
    Init_scheduler_host();
    light_proc = rb_proc_new(light_body, Qnil);
    rb_gc_register_mark_object(light_proc);
#if 0 /* for RDoc */
    rb_cThread = rb_define_class("Thread", rb_cObject);
#endif
    cLight = rb_define_class_under(rb_cThread, "Light", rb_cThread);
    rb_define_singleton_method(cLight, "scheduler", light_s_scheduler, 0);
}
