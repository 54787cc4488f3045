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

/* The table has, for each function, how many more brief runs it makes in a worker, or why it makes none. */
#define BRIEF_RUNS_TO_RETURN 64
#define CALLS_BACK (BRIEF_RUNS_TO_RETURN + 1)
#define IN_CORE (BRIEF_RUNS_TO_RETURN + 2)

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
slow_call_note(struct blocking_layer *layer, st_data_t key, st_data_t entry)
{
    if (layer->slow_calls->num_entries >= MOST_SLOW_CALLS) st_clear(layer->slow_calls);
    st_insert(layer->slow_calls, key, entry);
}

/* `entry` is what the table said before this run. */
static void
slow_call_learn(struct blocking_layer *layer, st_data_t key, st_data_t entry, const struct timed_call *timed, bool called_back)
{
    if (entry == CALLS_BACK) return;

    if (called_back) slow_call_note(layer, key, CALLS_BACK);
    else if (timed->duration > layer->threshold) slow_call_note(layer, key, BRIEF_RUNS_TO_RETURN);
    else if (entry) slow_call_note(layer, key, entry - 1);
}

static void
slow_call_in_place(struct scheduler *s, struct nogvl_call *call)
{
    rb_execution_context_t *ec = GET_EC();
    struct task *task = s->current;
    enum ruby_tag_type state;

    task->inside_call_in_place = true;
    VM_PROTECT(ec, state, nogvl_in_place(s, call));
    task->inside_call_in_place = false;
    if (state != TAG_NONE) EC_JUMP_TAG(ec, state);
}

static void
slow_call_perform(struct scheduler *s, struct nogvl_call *call)
{
    struct timed_call timed = {call->function, call->data};
    st_data_t key = slow_call_key(call), entry;

    /* Inside a callback, a call runs on the native thread of the call that made it. A finalizer may be inside any. */
    if (s->current->inside_call_in_place || vm_in_handler_p(GET_EC())) return;

    if (!st_lookup(s->blocking->slow_calls, key, &entry)) slow_call_note(s->blocking, key, entry = slow_call_in_core_p(call->function) ? IN_CORE : 0);
    if (entry == IN_CORE) return;

    if (s->current->serving || call->unblock) nogvl_perform(s, call);
    if (call->made) return;

    call->function = slow_call_time;
    call->data = &timed;
    if (entry && entry != CALLS_BACK) nogvl_perform(s, call);
    if (!call->made) slow_call_in_place(s, call);

    /* Before any check for interrupts, or each fiber that gets a turn there would hold the thread as well. */
    if (timed.duration && s->blocking->threshold) slow_call_learn(s->blocking, key, entry, &timed, call->called_back);
}

static void
slow_call_set_threshold(struct blocking_layer *layer, rb_hrtime_t threshold)
{
    if (!layer->slow_calls) layer->slow_calls = st_init_numtable();
    st_clear(layer->slow_calls);
    layer->threshold = threshold;
}
