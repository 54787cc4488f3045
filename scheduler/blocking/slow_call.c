/* Moving C functions that turn out to be slow to a worker, although they are not
 * marked as safe for that. It is off until #offload_threshold= is set.
 *
 * Each function that releases the GVL is timed. Once it has taken longer than the
 * threshold, it runs in a worker. It comes back after many brief runs in a row, so
 * that one hiccup of the machine does not slow a brief function for good.
 */

#include <dlfcn.h>

#define BRIEF_RUNS_TO_RETURN 64

/* The table is only a guess, so when it is full it starts again. */
#define MOST_SLOW_CALLS 4096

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
slow_call_learn(struct blocking_layer *layer, st_data_t key, const struct timed_call *timed)
{
    st_data_t runs_left;

    if (timed->duration > layer->threshold) {
        if (slow_call_in_core_p(timed->function)) return;
        if (layer->slow_calls->num_entries >= MOST_SLOW_CALLS) st_clear(layer->slow_calls);
        st_insert(layer->slow_calls, key, BRIEF_RUNS_TO_RETURN);
    }
    else if (st_delete(layer->slow_calls, &key, &runs_left) && runs_left > 1) {
        st_insert(layer->slow_calls, key, runs_left - 1);
    }
}

/* Leaves the check for interrupts after the call to the caller. */
static void
slow_call_in_place(struct nogvl_call *call, const struct timed_call *timed)
{
    do {
        if (!(call->flags & RB_NOGVL_INTR_FAIL)) RUBY_VM_CHECK_INTS(GET_EC());
        call->outcome.result = rb_nogvl(call->function, call->data, call->unblock, call->unblock_data, call->flags | RB_NOGVL_BRIEF | RB_NOGVL_INTR_FAIL);
        call->outcome.saved_errno = errno;
    } while (!timed->duration && !(call->flags & RB_NOGVL_INTR_FAIL));
    call->made = true;
}

static void
slow_call_perform(struct scheduler *s, struct nogvl_call *call)
{
    struct timed_call timed = {call->function, call->data};
    st_data_t key = slow_call_key(call);

    /* A finalizer may be the caller, or a library that is inside a callback of its own. */
    if (vm_in_handler_p(GET_EC())) return;

    call->function = slow_call_time;
    call->data = &timed;
    if (st_is_member(s->blocking->slow_calls, key)) nogvl_perform(s, call);

    bool in_place = !call->made;
    if (in_place) slow_call_in_place(call, &timed);
    if (timed.duration && s->blocking->threshold) slow_call_learn(s->blocking, key, &timed);

    /* Only now, or each fiber that gets a turn here would hold the thread as well. */
    if (in_place && !(call->flags & RB_NOGVL_INTR_FAIL)) vm_check_interrupts_blocking(GET_EC());
}

static void
slow_call_set_threshold(struct blocking_layer *layer, rb_hrtime_t threshold)
{
    if (!layer->slow_calls) layer->slow_calls = st_init_numtable();
    st_clear(layer->slow_calls);
    layer->threshold = threshold;
}
