/* Fetching ahead what the next tasks will need. The ready queue tells which they are. */

#include "scheduler/vm/prefetch.h"

/* With this many tasks, one that has waited is no longer in the CPU's caches. */
#define PREFETCH_FROM 256
#define PREFETCH_DISTANCE 4

/* Works ahead in the line, one pointer further for each place nearer its head. */
static void
prefetch_line(struct scheduler *s)
{
    struct task *line[PREFETCH_DISTANCE] = {ccan_list_top(&s->ready, struct task, ready_node)};

    for (int i = 1; i < numberof(line); i++) line[i] = ccan_list_next(&s->ready, line[i - 1], ready_node);

    rb_fiber_task_prefetch(line[1]->ec, line[2]->ec);
    PREFETCH_MEMBERS(line[2], scheduler, early_wake);
    PREFETCH_MEMBERS(ccan_list_next(&s->ready, line[3], ready_node), ready_node, ec);
}

static inline void
prefetch_ready(struct scheduler *s)
{
    if (UNLIKELY(s->live_count > PREFETCH_FROM) && s->ready_count > PREFETCH_DISTANCE) prefetch_line(s);
}
