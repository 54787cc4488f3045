/* Marking tasks, so that a minor GC need not look at parked fibers.
 *
 * A scheduled fiber is write-barrier protected although its stack has no
 * barrier. That holds because the scheduler, which is not protected, marks
 * the current one itself, and task_touch remembers a fiber whenever it stops
 * being current or is changed from outside. Each live fiber marks the next,
 * as a list in the scheduler would have to be walked by every GC.
 */

/* Ruby leaves free slots in proportion to the number of objects. But a fiber
 * that has run costs each minor GC as much as dozens do, and an IO, which has no
 * write barrier, as much as several. More room makes those GCs rarer. */
#define BYTES_PER_RESCAN 4096 /* about as much as is scanned */
#define BYTES_PER_WATCH 512

static size_t wanted_bytes; /* only the GC touches it */

size_t
rb_builtin_scheduler_take_wanted_bytes(void)
{
    size_t bytes = wanted_bytes;

    wanted_bytes = 0;
    return bytes;
}

static inline void
task_touch(struct task *task)
{
    if (task->rescan_due || task == &task->scheduler->main) return;

    task->rescan_due = true;
    rb_fiber_task_remember(task->base->fiber_ptr);
}

/* The GC has come to a task's fiber. Returns false if the scheduler marks it. */
bool
rb_builtin_scheduler_task_begin_scan(const rb_execution_context_t *ec)
{
    struct task *task = task_of_fiber(ec);

    if (task->rescan_due && !task->finished && rb_during_gc()) wanted_bytes += BYTES_PER_RESCAN;
    task->rescan_due = false;
    return task->finished || task->scheduler->current != task;
}

static void
task_mark_fiber(const struct task *task)
{
    if (task) rb_gc_mark_movable(task_fiber(task));
}

static void
task_mark(const struct task *task)
{
    rb_gc_mark(task->scheduler->self);
    rb_gc_mark(task->last_status);
    rb_gc_mark(task->interrupts);
    rb_gc_mark(task->interrupt_masks);
    rb_gc_mark(task->announcement.blocker);
    rb_gc_mark(task->early_unblock);
    rb_gc_mark(task->thread_error);
    rb_gc_mark(task->foreign_joiners);
    rb_gc_mark(task->result);
    if (task->wait) rb_gc_mark_movable(rb_fiberptr_self(task->wait->ec->fiber_ptr));
}

void
rb_builtin_scheduler_task_mark(const rb_execution_context_t *ec)
{
    struct task *task = task_of_fiber(ec);

    task_mark(task);
    if (!task->finished) task_mark_fiber(ccan_list_next(&task->scheduler->live, task, live_node));
}

static void
task_link(struct scheduler *s, struct task *task)
{
    struct task *last = ccan_list_tail(&s->live, struct task, live_node);

    ccan_list_add_tail(&s->live, &task->live_node);
    s->live_count++;
    if (last) task_touch(last);
}

static void
task_unlink(struct scheduler *s, struct task *task)
{
    struct task *previous = ccan_list_prev(&s->live, task, live_node);

    ccan_list_del(&task->live_node);
    s->live_count--;
    task->finished = true;
    task_touch(task);
    if (previous) task_touch(previous);
}

static void
scheduler_mark(void *pointer)
{
    struct scheduler *s = pointer;

    rb_gc_mark(s->self);
    rb_gc_mark(s->hooks.klass);
    rb_gc_mark(s->first_failure);
    rb_gc_mark(s->later_failures);
    rb_gc_mark(s->error_handler);
    if (!s->thread) return;

    if (rb_during_gc()) wanted_bytes += s->watch_count * BYTES_PER_WATCH;
    rb_gc_mark(s->thread->self);
    task_mark(&s->main);
    task_mark_fiber(ccan_list_top(&s->live, struct task, live_node));
    task_mark_fiber(s->finished);
    if (s->current != &s->main) rb_fiber_task_mark_running(s->current->base->fiber_ptr);
}
