/* Giving each task its own copy of what a C library keeps for each native thread.
 *
 * ffi keeps its list of open calls and its errno under pthread keys, and libxml2
 * its error handler. A task that waits inside a callback would find another's there
 * when it goes on. So a task takes those values along when it parks. It starts with
 * none, and their destructors run when it has ended, as for a thread.
 *
 * Which keys are a library's is seen when its extension is loaded: keys.c.
 */

#define MOST_LIBRARY_SLOTS 64

/* One pointer of a library's: under a key, or in a variable that only `thread` uses. */
struct library_slot {
    pthread_key_t key;
    void **variable;
    pthread_t thread;
    void *initial;
};

/* Only the main Ractor adds to it, and a slot is complete before it is counted. */
static struct library_slot library_slots[MOST_LIBRARY_SLOTS];
static rb_atomic_t library_slot_count;

/* A parked task has this only if some value is not the initial one. */
struct library_values {
    rb_atomic_t count;
    void *values[MOST_LIBRARY_SLOTS]; /* only `count` are allocated */
};

#define LIBRARY_VALUES_SIZE(count) (offsetof(struct library_values, values) + (count) * sizeof(void *))

struct library_task {
    struct library_values *parked; /* for free(3) */
};

static struct attachment library_attachment;

static inline struct library_task *
library_of_task(const struct task *task)
{
    return task_state(task, &library_attachment);
}

static inline void *
library_slot_get(const struct library_slot *slot)
{
    if (!slot->variable) return pthread_getspecific(slot->key);
    return pthread_equal(slot->thread, pthread_self()) ? *slot->variable : slot->initial;
}

static inline void
library_slot_set(const struct library_slot *slot, void *value)
{
    if (!slot->variable) pthread_setspecific(slot->key, value);
    else if (pthread_equal(slot->thread, pthread_self())) *slot->variable = value;
}

/* Reads this native thread's values. Returns whether any is not the initial one. */
static bool
library_values_get(struct library_values *state)
{
    bool used = false;

    state->count = RUBY_ATOMIC_LOAD(library_slot_count);
    for (rb_atomic_t i = 0; i < state->count; i++) {
        state->values[i] = library_slot_get(&library_slots[i]);
        used |= state->values[i] != library_slots[i].initial;
    }
    return used;
}

/* Sets the first `count` slots. Those that `state` lacks, or all if it is NULL, get their initial values. */
static void
library_values_set(const struct library_values *state, rb_atomic_t count)
{
    for (rb_atomic_t i = 0; i < count; i++) {
        library_slot_set(&library_slots[i], state && i < state->count ? state->values[i] : library_slots[i].initial);
    }
}

static void *
library_values_adopt(void *argument)
{
    struct library_values *state = argument;

    for (rb_atomic_t i = 0; i < state->count; i++) {
        if (!library_slots[i].variable) pthread_setspecific(library_slots[i].key, state->values[i]);
    }
    free(state);
    return NULL;
}

/* Only a thread's end calls the keys' destructors, so a thread is started just to end with these values. */
static void
library_values_destroy(struct library_values *state)
{
    pthread_t thread;
    bool keyed = false;

    for (rb_atomic_t i = 0; i < state->count; i++) keyed |= !library_slots[i].variable && state->values[i];

    if (keyed && pthread_create(&thread, NULL, library_values_adopt, state) == 0) pthread_detach(thread);
    else free(state);
}

/* A task's keys go to the worker that makes a call for it, and come back for each callback.
 * A value is never in two places, since the library may free it and set another. */
static void
library_exchange(void *argument)
{
    struct library_values *loan = argument;

    loan->count = RUBY_ATOMIC_LOAD(library_slot_count); /* a callback may have loaded an extension */
    for (rb_atomic_t i = 0; i < loan->count; i++) {
        if (library_slots[i].variable) continue;

        void *value = pthread_getspecific(library_slots[i].key);

        if (value != loan->values[i]) pthread_setspecific(library_slots[i].key, loan->values[i]);
        loan->values[i] = value;
    }
}

static void *
library_lend(void)
{
    if (!RUBY_ATOMIC_LOAD(library_slot_count)) return NULL;

    struct library_values *loan = calloc(1, sizeof(*loan));

    if (!loan) rb_memerror();
    library_exchange(loan);
    return loan;
}

/* What is left over was set meanwhile by a trap handler or a finalizer. */
static void
library_reclaim(void *loan)
{
    library_exchange(loan);
    library_values_destroy(loan);
}

static void
library_switch(struct scheduler *s, struct task *to)
{
    struct task *from = current_task(s);
    struct library_values state, *saved = NULL;

    if (library_values_get(&state)) {
        /* Not xmalloc: a GC could call the library, and change the values. */
        if (!(saved = malloc(LIBRARY_VALUES_SIZE(state.count)))) rb_memerror();
        memcpy(saved, &state, LIBRARY_VALUES_SIZE(state.count));
    }
    if (saved || library_of_task(to)->parked) library_values_set(library_of_task(to)->parked, state.count);

    free(library_of_task(to)->parked);
    library_of_task(to)->parked = NULL;
    if (saved && task_life(from) == TASK_DONE) library_values_destroy(saved);
    else library_of_task(from)->parked = saved;
}

static void
library_forked(struct scheduler *s, struct task *survivor)
{
    for (struct task *task = main_task(s); task; task = next_task(s, task_main_p(task) ? NULL : task)) {
        free(library_of_task(task)->parked);
        library_of_task(task)->parked = NULL;
    }
}

static void
library_observe(struct scheduler *s)
{
    scheduler_ignore(s, MOMENT_SWITCHING, library_switch);
    scheduler_observe(s, MOMENT_SWITCHING, library_switch);
}

/* Observe switches only once there is a slot. Other Ractors are not told of a new one, so they always observe. */
static void
library_installed(struct scheduler *s, struct task *main)
{
    if (RUBY_ATOMIC_LOAD(library_slot_count) || !rb_ractor_main_p()) library_observe(s);
}

#include "scheduler/extra/library_state/keys.c"

static void
library_initialize(struct scheduler *s)
{
    scheduler_observe(s, MOMENT_INSTALLED, library_installed);
    scheduler_observe(s, MOMENT_FORKED, library_forked);
}

static void
Init_scheduler_library_state(void)
{
    static const struct module module = {.task_size = sizeof(struct library_task), .initialize = library_initialize};

    library_attachment = module_attach(&module);
    nogvl_points()->lend = library_lend;
    nogvl_points()->exchange = library_exchange;
    nogvl_points()->reclaim = library_reclaim;
}
