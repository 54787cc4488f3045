/* Moving C functions that turn out to be slow to a worker, although they are not
 * marked as safe for that. It is off until #offload_threshold= is set.
 *
 * A function that comes with an unblock function may wait for ever, so it always
 * runs in a worker. Any other is timed, and runs in a worker once it has taken longer
 * than the threshold. It comes back after many brief runs in a row, so that one
 * hiccup of the machine does not slow a brief function for good.
 *
 * It also comes back once it has called back into Ruby. A callback runs on the
 * scheduler's thread, where it could not take a lock that the worker holds.
 */

#include <dlfcn.h>

#include "scheduler/extra/slow_call/slow_call_vm.h"

/* A function's entry in the table is how many more brief runs it makes in a worker, or one of two
 * reasons to stay in place: it calls back into Ruby, or it is part of Ruby itself. */
#define BRIEF_RUNS_TO_RETURN 64
#define CALLS_BACK (BRIEF_RUNS_TO_RETURN + 1)
#define IN_CORE (BRIEF_RUNS_TO_RETURN + 2)

/* The table is only a guess, so when it is full it starts again. */
#define MOST_SLOW_CALLS 4096

struct slow_calls {
    rb_hrtime_t threshold; /* 0 when off */
    st_table *table;       /* NULL until that is first set */
};

struct slow_caller {
    bool inside_call_in_place; /* its first fiber is, which resumes all its others; those may pause in a call, and do not count */
};

static struct attachment slow_calls_attachment;

static inline struct slow_calls *
slow_calls_of(const struct scheduler *s)
{
    return scheduler_state(s, &slow_calls_attachment);
}

static inline struct slow_caller *
slow_caller_of(const struct task *task)
{
    return task_state(task, &slow_calls_attachment);
}

struct timed_call {
    void *(*function)(void *);
    void *data;
    rb_hrtime_t duration; /* 0 until it has run */
};

static void *
slow_call_time(void *argument)
{
    struct timed_call *timed = argument;
    rb_hrtime_t start = rb_hrtime_now();
    void *result = timed->function(timed->data);
    int error = errno;

    timed->duration = rb_hrtime_now() - start + 1;
    errno = error;
    return result;
}

/* A binding such as Fiddle has one C function for all that it calls. The method
 * tells those apart, or for #call its receiver does. */
static st_data_t
slow_call_key(const struct nogvl_call *call)
{
    VALUE receiver;
    ID method = vm_current_method(GET_EC(), &receiver);

    return rb_hash_end(rb_hash_uint(rb_hash_start((st_index_t)call->function), method == idCall ? receiver : method));
}

/* Ruby's own unmarked calls depend on their thread: they sleep as it, or fork it. */
static bool
slow_call_in_core_p(void *(*function)(void *))
{
    Dl_info theirs, ours;

    return dladdr((void *)(uintptr_t)function, &theirs) && dladdr((void *)(uintptr_t)rb_nogvl, &ours) && theirs.dli_fbase == ours.dli_fbase;
}

static void
slow_call_note(struct slow_calls *calls, st_data_t key, st_data_t entry)
{
    if (calls->table->num_entries >= MOST_SLOW_CALLS) st_clear(calls->table);
    st_insert(calls->table, key, entry);
}

/* `entry` is what the table said before this run. */
static void
slow_call_learn(struct slow_calls *calls, st_data_t key, st_data_t entry, const struct timed_call *timed, void *(*callback)(void *))
{
    if (entry == CALLS_BACK) return;

    /* Ruby calls back by itself when an allocation needs a GC. */
    if (callback && !slow_call_in_core_p(callback)) slow_call_note(calls, key, CALLS_BACK);
    else if (timed->duration > calls->threshold) slow_call_note(calls, key, BRIEF_RUNS_TO_RETURN);
    else if (entry) slow_call_note(calls, key, entry - 1);
}

static void
slow_call_in_place(struct scheduler *s, struct nogvl_call *call)
{
    rb_execution_context_t *ec = GET_EC();
    struct task *task = current_task(s);
    const bool first = ec == task_base(task);
    enum ruby_tag_type state;

    if (first) slow_caller_of(task)->inside_call_in_place = true;
    VM_PROTECT(ec, state, nogvl_in_place(s, call));
    if (first) slow_caller_of(task)->inside_call_in_place = false;
    if (state != TAG_NONE) EC_JUMP_TAG(ec, state);
}

static void
slow_call_perform(struct scheduler *s, struct nogvl_call *call)
{
    if (LIKELY(!slow_calls_of(s)->threshold)) return;

    struct timed_call timed = {call->function, call->data};
    st_data_t key = slow_call_key(call), entry;

    /* Inside a callback, a call runs on the native thread of the call that made it. A finalizer may be inside any. */
    if (slow_caller_of(current_task(s))->inside_call_in_place || vm_in_handler_p(GET_EC())) return;

    if (!st_lookup(slow_calls_of(s)->table, key, &entry)) slow_call_note(slow_calls_of(s), key, entry = slow_call_in_core_p(call->function) ? IN_CORE : 0);
    if (entry == IN_CORE) return;

    if (offload_serving_p(current_task(s)) || call->unblock) nogvl_perform(s, call);
    if (call->made) return;

    call->function = slow_call_time;
    call->data = &timed;
    if (entry && entry != CALLS_BACK) nogvl_perform(s, call);
    if (!call->made) slow_call_in_place(s, call);

    /* Learn before the check for interrupts. Other fibers may run in that, and would make the same slow call in place. */
    if (timed.duration && slow_calls_of(s)->threshold) slow_call_learn(slow_calls_of(s), key, entry, &timed, call->callback);
}

/*
 *  call-seq:
 *    offload_threshold = seconds or nil
 *
 *  A C extension's function that has released the GVL for longer than +seconds+
 *  runs on a worker thread from then on, while the other fibers go on. One that
 *  comes with an unblock function always does. +nil+, the default, turns that off.
 *
 *  A library is unfit for this if it keeps state in the native thread between calls.
 *  Call such a one inside Fiber.blocking.
 */
static VALUE
scheduler_set_offload_threshold(VALUE self, VALUE seconds)
{
    rb_hrtime_t period = period_from_setting(seconds, "offload threshold");
    struct scheduler *s = open_scheduler(self);

    if (!slow_calls_of(s)->table) slow_calls_of(s)->table = st_init_numtable();
    st_clear(slow_calls_of(s)->table);
    slow_calls_of(s)->threshold = period;
    return seconds;
}

/*
 *  call-seq:
 *    offload_threshold -> float or nil
 *
 *  Returns what #offload_threshold= set.
 */
static VALUE
scheduler_offload_threshold(VALUE self)
{
    const struct scheduler *s = initialized_scheduler(self);

    return period_to_setting(slow_calls_of(s)->threshold);
}

static void
slow_call_freed(struct scheduler *s, struct task *unused)
{
    if (slow_calls_of(s)->table) st_free_table(slow_calls_of(s)->table);
}

static void
slow_call_initialize(struct scheduler *s)
{
    scheduler_observe(s, MOMENT_FREED, slow_call_freed);
}

static void
Init_scheduler_slow_call(void)
{
    static const struct module module = {
        .scheduler_size = sizeof(struct slow_calls),
        .task_size = sizeof(struct slow_caller),
        .initialize = slow_call_initialize,
    };

    slow_calls_attachment = module_attach(&module);
    nogvl_points()->unmarked = slow_call_perform;
#if 0 /* for RDoc */
    cFiber = rb_define_class("Fiber", rb_cObject);
    cScheduler = rb_define_class_under(cFiber, "BuiltinScheduler", rb_cObject);
#endif
    rb_define_method(cScheduler, "offload_threshold=", scheduler_set_offload_threshold, 1);
    rb_define_method(cScheduler, "offload_threshold", scheduler_offload_threshold, 0);
}
