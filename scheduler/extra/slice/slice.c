/* Time slices. They are off until #time_slice= is set.
 *
 * A task that has run for a slice gives way at its next check for interrupts,
 * which is where a thread would. It is then *spent*: it goes on when no other task
 * is ready, or when the others have had the thread for a slice.
 */

#include "scheduler/extra/main_waits/main_waits.h"
#include "scheduler/extra/slice/slice.h"
#include "scheduler/extra/slice/slice_vm.h"
#include "scheduler/extra/ticker/ticker.h"

/* After this many checks for interrupts with no Ruby code between, a C function counts as a loop,
 * and the slice ends. A C function that it calls gets more, so that the slice ends between calls. */
#define CHECKS_OF_A_LOOP 8
#define CHECKS_OF_AN_INNER_LOOP 64

struct slices {
    struct ticker_client client;

    struct ccan_list_head spent; /* of struct waiter: those that have used up a slice */
    rb_hrtime_t spent_due;       /* when the first of them goes on, whoever else is ready */
    const struct task *resumed;  /* the last of them to go on; only compared */

    /* While the end of a slice is being put off. */
    rb_atomic_t run;
    const void *c_frame; /* the outermost C frame seen meanwhile */
    int c_frame_checks;
    bool put_off;        /* by the check that is under way */

    /* The worker's own. */
    const void *gvl_holder;
    int gvl_ticks;
};

static struct attachment slices_attachment;

static inline struct slices *
slices_of(const struct scheduler *s)
{
    return scheduler_state(s, &slices_attachment);
}

static bool
slice_tick(struct ticker_client *client, const struct tick *tick)
{
    struct slices *slices = ccan_container_of(client, struct slices, client);
    bool overdue = slices->gvl_ticks >= TICKS_PER_PERIOD / 2;

    if (tick->same_run) RUBY_VM_SET_INTERRUPT(vm_running(tick->thread));

    /* The GVL changes hands within a slice too, in both directions. */
    const void *holder = rb_thread_task_contend(tick->thread, overdue ? slices->gvl_holder : NULL);
    slices->gvl_ticks = !holder ? 0 : holder == slices->gvl_holder && !overdue ? slices->gvl_ticks + 1 : 1;
    slices->gvl_holder = holder;
    return false;
}

static void
slice_give_way(struct scheduler *s, struct slices *slices)
{
    struct task_wait wait = wait_new(s, WAIT_TURN, Qnil, NO_DEADLINE);
    int error = errno;

    wait.spares_timeouts = true;
    loop_hasten_poll(s);

    /* The line's deadline starts again only if it is empty, or this task has just had its turn. */
    if (!line_first(&slices->spent) || slices->resumed == current_task(s)) slices->spent_due = deadline_after(slices->client.period);
    wait_among(&slices->spent, &wait);
    slices->resumed = current_task(s);
    errno = error;
}

/* The VM checks for interrupts whenever a C function calls a method, and few C functions are ready
 * for an exception there. Threads seldom switch at such a check, but slices often would.
 * So the slice goes on until Ruby code runs again, unless the function is a loop. */
static bool
slice_put_off_p(struct slices *slices, rb_atomic_t run, const void *c_frame)
{
    if (!c_frame) return false;

    if (slices->run != run || c_frame > slices->c_frame) {
        slices->run = run;
        slices->c_frame = c_frame;
        slices->c_frame_checks = 0;
    }
    return ++slices->c_frame_checks < (c_frame == slices->c_frame ? CHECKS_OF_A_LOOP : CHECKS_OF_AN_INNER_LOOP);
}

/* As a thread's, it doubles with each step of priority: here, above the real thread's. */
static rb_hrtime_t
slice_length(const struct scheduler *s)
{
    const rb_thread_t *own = api_points()->thread_of ? api_points()->thread_of(current_task(s)) : NULL;
    int steps = own ? vm_priority(own) - vm_priority(scheduler_thread(s)) : 0;
    rb_hrtime_t period = slices_of(s)->client.period;

    return steps < 0 ? period >> -steps : rb_hrtime_mul(period, 1U << steps);
}

static bool
slice_over_p(const struct scheduler *s)
{
    /* Not inside one of the VM's calls on a descriptor: IO#close would interrupt the wrong task. */
    return ticker_run_time(s) >= slice_length(s) && task_may_switch_p(s, JUST_ANYWHERE) && !rb_thread_task_in_io_call_p(scheduler_thread(s));
}

static void
slice_end(struct scheduler *s, struct task *task)
{
    slices_of(s)->run = 0;

    /* The caller goes on to raise what this queues. */
    if (timeouts_expire(task) == 0) return;
    if (live_task_count(s) && scheduler_installed_p(s)) slice_give_way(s, slices_of(s));
}

static void
slice_check(struct scheduler *s, struct task *task)
{
    struct slices *slices = slices_of(s);

    if (!slice_over_p(s)) return;

    slices->put_off = slice_put_off_p(slices, ticker_run(s), vm_c_frame(GET_EC()));
    if (!slices->put_off) slice_end(s, task);
}

static void
slice_check_invited(struct scheduler *s, struct task *task)
{
    if (slice_over_p(s)) slice_end(s, task);
}

/* Asks for another check if the slice is still to end. */
static void
slice_checked(struct scheduler *s, struct task *task)
{
    if (slices_of(s)->put_off) RUBY_VM_SET_INTERRUPT(GET_EC());
    slices_of(s)->put_off = false;
}

static void
slice_promote(struct scheduler *s, struct task *unused)
{
    struct slices *slices = slices_of(s);

    if (!line_first(&slices->spent)) return;

    if (!next_ready_task(s, NULL)) loop_hasten_poll(s);
    loop_gather(s);
    if (!line_first(&slices->spent) || (next_ready_task(s, NULL) && rb_hrtime_now() < slices->spent_due)) return;

    slices->spent_due = deadline_after(slices->client.period);
    do {
        struct waiter *waiter = line_first(&slices->spent);

        ccan_list_del_init(&waiter->node);
        waiter_wake(waiter); /* it is not queued if its trap handler is waiting */
    } while (!next_ready_task(s, NULL) && line_first(&slices->spent));
}

static void
slice_observe(struct scheduler *s, void (*change)(struct scheduler *, enum moment, observer_t *))
{
    change(s, MOMENT_CHECK, slice_check);
    change(s, MOMENT_INVITED_CHECK, slice_check_invited);
    change(s, MOMENT_CHECKED, slice_checked);
    change(s, MOMENT_ROUND, slice_promote);
}

static void
slice_release_spent(struct scheduler *s, struct task *unused)
{
    line_disband(&slices_of(s)->spent, true);
}

static void
slice_forked(struct scheduler *s, struct task *survivor)
{
    line_disband(&slices_of(s)->spent, false);
}

/* A `period` of 0 turns them off. */
static void
slice_set(struct scheduler *s, rb_hrtime_t period)
{
    slice_observe(s, scheduler_ignore);
    slice_release_spent(s, NULL);
    ticker_set(s, &slices_of(s)->client, period);
    if (period) slice_observe(s, scheduler_observe);
}

/*
 *  call-seq:
 *    time_slice = seconds or nil
 *
 *  A fiber that has run for +seconds+ without waiting gives way, wherever a thread
 *  could. So does the main program. Fibers that IO or a timer has woken go first.
 *  Timeout, Fiber#raise and Fiber#kill then reach a fiber that computes, and other
 *  threads hand the GVL over within the same time. The slice doubles with each
 *  step by which the Thread#priority of the fiber is above that of the real thread.
 *
 *  Code inside Fiber.blocking, a trap handler, a finalizer or a trace hook is never
 *  preempted. +nil+, the default, turns it off. With it on, shared state needs the
 *  locks that it would need with threads.
 */
static VALUE
scheduler_set_time_slice(VALUE self, VALUE seconds)
{
    rb_hrtime_t period = period_from_setting(seconds, "time slice");

    slice_set(open_scheduler(self), period);
    return seconds;
}

/*
 *  call-seq:
 *    time_slice -> float or nil
 *
 *  Returns what #time_slice= set.
 */
static VALUE
scheduler_time_slice(VALUE self)
{
    return period_to_setting(slices_of(initialized_scheduler(self))->client.period);
}

static void
slice_initialize(struct scheduler *s)
{
    slices_of(s)->client.tick = slice_tick;
    ccan_list_head_init(&slices_of(s)->spent);
    scheduler_observe(s, MOMENT_REMOVED, slice_release_spent);
    scheduler_observe(s, MOMENT_FORKED, slice_forked);
}

static void
Init_scheduler_slice(void)
{
    static const struct module module = {.scheduler_size = sizeof(struct slices), .initialize = slice_initialize};

    slices_attachment = module_attach(&module);
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
    cScheduler = rb_define_class_under(cFiber, "BuiltinScheduler", rb_cObject);
#endif
    rb_define_method(cScheduler, "time_slice=", scheduler_set_time_slice, 1);
    rb_define_method(cScheduler, "time_slice", scheduler_time_slice, 0);
}
