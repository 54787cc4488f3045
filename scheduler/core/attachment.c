/* Modules: the state that each keeps with every scheduler and task, and the moments
 * that it observes. Core knows none of them by name. */

#define STATE_ALIGNMENT sizeof(uint64_t)

static const struct module *modules[MOST_MODULES];
static int module_count;

/* These grow by the state of each module that attaches. */
static size_t scheduler_size = sizeof(struct scheduler), task_size = sizeof(struct task);

static size_t
module_reserve(size_t *total, size_t size)
{
    size_t offset = roomof(*total, STATE_ALIGNMENT) * STATE_ALIGNMENT;

    *total = offset + size;
    return offset;
}

/* Call it only while Ruby starts, since it changes the size of tasks. `module` must stay valid. */
static struct attachment
module_attach(const struct module *module)
{
    RUBY_ASSERT_ALWAYS(module_count < MOST_MODULES);
    modules[module_count++] = module;
    return (struct attachment){module_reserve(&scheduler_size, module->scheduler_size), module_reserve(&task_size, module->task_size)};
}

static inline void *
scheduler_state(const struct scheduler *s, const struct attachment *attachment)
{
    return (char *)s + attachment->scheduler_offset;
}

static inline void *
task_state(const struct task *task, const struct attachment *attachment)
{
    return (char *)task + attachment->task_offset;
}

static inline struct task *
state_task(const void *state, const struct attachment *attachment)
{
    return (struct task *)((char *)state - attachment->task_offset);
}

/* Calls `member` of each module that has it. */
#define MODULES_CALL(member, ...) do { \
    for (int i_ = 0; i_ < module_count; i_++) { \
        if (modules[i_]->member) modules[i_]->member(__VA_ARGS__); \
    } \
} while (0)

static inline void
modules_count(const struct scheduler *s, VALUE stats)
{
    MODULES_CALL(count, s, stats);
}

/* Observers are called newest first, so that an extra is told before what it builds on. */
static void
scheduler_observe(struct scheduler *s, enum moment moment, observer_t *observer)
{
    RUBY_ASSERT_ALWAYS(s->observer_counts[moment] < MOST_OBSERVERS);
    s->observers[moment][s->observer_counts[moment]++] = observer;
}

/* Removes `observer`, if it is there. */
static inline void
scheduler_ignore(struct scheduler *s, enum moment moment, observer_t *observer)
{
    unsigned char kept = 0;

    for (int i = 0; i < s->observer_counts[moment]; i++) {
        if (s->observers[moment][i] != observer) s->observers[moment][kept++] = s->observers[moment][i];
    }
    s->observer_counts[moment] = kept;
}

/* An observer may let other tasks run, and those may change the list. */
static inline void
observers_tell(struct scheduler *s, enum moment moment, struct task *task)
{
    for (int i = s->observer_counts[moment]; i-- > 0;) {
        if (i < s->observer_counts[moment]) s->observers[moment][i](s, task);
    }
}
