/* What a C library keeps for each native thread, each task has for itself.
 *
 * ffi keeps its list of open calls and its errno under pthread keys, and libxml2
 * its error handler. A task that waits inside a callback would find another's there
 * when it goes on. So a task takes those values along when it parks. It starts with
 * none, and their destructors run when it has ended, as for a thread.
 *
 * Which keys are a library's is seen when its extension is loaded: library_keys.c.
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

#include "scheduler/core/library_keys.c"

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

/* A worker uses a task's keys during a call that it makes for that task, so that the
 * library knows its callbacks. For a key that the task has not used, it has its own. */
static void
library_values_borrow(const struct library_values *lent, struct library_values *own)
{
    for (rb_atomic_t i = 0; i < lent->count; i++) {
        if (library_slots[i].variable || !lent->values[i]) continue;

        own->values[i] = pthread_getspecific(library_slots[i].key);
        pthread_setspecific(library_slots[i].key, lent->values[i]);
    }
}

static void
library_values_return(const struct library_values *lent, const struct library_values *own)
{
    for (rb_atomic_t i = 0; i < lent->count; i++) {
        if (!library_slots[i].variable && lent->values[i]) pthread_setspecific(library_slots[i].key, own->values[i]);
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

static void
library_state_exchange(struct task *from, struct task *to)
{
    struct library_values state, *saved = NULL;

    if (library_values_get(&state)) {
        /* Not xmalloc: a GC could call the library, and change the values. */
        if (!(saved = malloc(LIBRARY_VALUES_SIZE(state.count)))) rb_memerror();
        memcpy(saved, &state, LIBRARY_VALUES_SIZE(state.count));
    }
    if (saved || to->library_values) library_values_set(to->library_values, state.count);

    free(to->library_values);
    to->library_values = NULL;
    if (saved && from->life == TASK_DONE) library_values_destroy(saved);
    else from->library_values = saved;
}

static inline void
library_state_switch(struct task *from, struct task *to)
{
    if (UNLIKELY(library_slot_count)) library_state_exchange(from, to);
}
