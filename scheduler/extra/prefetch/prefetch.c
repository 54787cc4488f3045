/* Fetching ahead what the next tasks will need. The ready queue tells which they are. */

#include "scheduler/extra/prefetch/prefetch_vm.h"

/* With this many tasks, one that has waited is no longer in the CPU's caches. */
#define PREFETCH_FROM 256
#define PREFETCH_DISTANCE 4

struct prefetching {
    bool on;
    size_t count;
};

static struct attachment prefetching_attachment;

static inline struct prefetching *
prefetching_of(const struct scheduler *s)
{
    return scheduler_state(s, &prefetching_attachment);
}

/* Fetches in stages, since each needs pointers from the last: a task, then its fiber, then its stacks. */
static void
prefetch_line(struct scheduler *s, struct task *to)
{
    struct task *line[PREFETCH_DISTANCE + 1] = {next_ready_task(s, NULL)};

    if (live_task_count(s) <= PREFETCH_FROM) {
        prefetching_of(s)->on = false;
        scheduler_ignore(s, MOMENT_SWITCHING, prefetch_line);
        return;
    }
    if (scheduler_counts(s).ready <= PREFETCH_DISTANCE) return;

    for (int i = 1; i < numberof(line); i++) line[i] = next_ready_task(s, line[i - 1]);

    rb_fiber_task_prefetch(task_running_fiber(line[1]), task_running_fiber(line[2]));
    prefetch(line[2], task_busy_size());
    prefetch(line[PREFETCH_DISTANCE], CACHE_LINE);
    prefetching_of(s)->count++;
}

static void
prefetch_task_created(struct scheduler *s, struct task *task)
{
    if (live_task_count(s) <= PREFETCH_FROM || prefetching_of(s)->on) return;

    prefetching_of(s)->on = true;
    scheduler_observe(s, MOMENT_SWITCHING, prefetch_line);
}

static void
prefetch_count(const struct scheduler *s, VALUE stats)
{
    rb_hash_aset(stats, ID2SYM(rb_intern("prefetches")), SIZET2NUM(prefetching_of(s)->count));
}

static void
prefetch_initialize(struct scheduler *s)
{
    scheduler_observe(s, MOMENT_TASK_CREATED, prefetch_task_created);
}

static void
Init_scheduler_prefetch(void)
{
    static const struct module module = {
        .scheduler_size = sizeof(struct prefetching),
        .initialize = prefetch_initialize,
        .count = prefetch_count,
    };

    prefetching_attachment = module_attach(&module);
}
