/* The ready queue, and switching from one task to another. */

static inline void
observe(struct scheduler *s, enum observation observation)
{
    if (UNLIKELY(s->observer)) s->observer(s, observation);
}

static inline void
task_dequeue(struct scheduler *s, struct task *task)
{
    if (!task->queued) return;

    ccan_list_del(&task->ready_node);
    task->queued = false;
    s->ready_count--;
}

/* Another thread may call this too. It has the GVL, so ours is not running. */
static inline void
task_enqueue(struct scheduler *s, struct task *task)
{
    if (task->queued) return;

    ccan_list_add_tail(&s->ready, &task->ready_node);
    task->queued = true;
    s->ready_count++;

    if (UNLIKELY(s->sleeping)) {
        s->sleeping = false;
        rb_threadptr_interrupt(s->thread);
    }
}

static void
task_enqueue_first(struct scheduler *s, struct task *task)
{
    task_dequeue(s, task);
    ccan_list_add(&s->ready, &task->ready_node);
    task->queued = true;
    s->ready_count++;
}

/* Gives the thread the incoming task's array. Tasks whose arrays are empty,
 * which is nearly all, have none and pass the thread's along. */
static void
task_exchange_array(VALUE *thread_array, VALUE *outgoing, VALUE *incoming)
{
    if (RARRAY_LEN(*thread_array) > 0) {
        if (!*incoming) *incoming = rb_ary_hidden_new(0);
        *outgoing = *thread_array;
    }
    if (*incoming) *thread_array = *incoming;
    *incoming = Qfalse;
}

/* What a thread has for itself, each task has for itself. */
static inline void
task_exchange_thread_state(rb_thread_t *th, struct task *from, struct task *to)
{
    if (UNLIKELY(to->interrupts | to->interrupt_masks |
                 RARRAY_LEN(th->pending_interrupt_queue) | RARRAY_LEN(th->pending_interrupt_mask_stack))) {
        task_exchange_array(&th->pending_interrupt_queue, &from->interrupts, &to->interrupts);
        task_exchange_array(&th->pending_interrupt_mask_stack, &from->interrupt_masks, &to->interrupt_masks);
        th->pending_interrupt_queue_checked = 0;
        if (RARRAY_LEN(th->pending_interrupt_queue) > 0) RUBY_VM_SET_INTERRUPT(to->ec);
    }

    if (th->keeping_mutexes || to->mutexes) {
        rb_mutex_list_move(&from->mutexes, &th->keeping_mutexes);
        rb_mutex_list_move(&th->keeping_mutexes, &to->mutexes);
    }

    from->last_status = th->last_status;
    th->last_status = to->last_status;
}

/* The first thing that a task does when it is switched to. */
static inline void
task_release_finished(struct scheduler *s)
{
    if (!s->finished) return;

    rb_fiber_task_release_stack(s->finished->base->fiber_ptr);
    s->finished = NULL;
    s->stacks_released = true;
}

static inline void
task_switch(struct scheduler *s, struct task *to)
{
    rb_thread_t *th = s->thread;
    struct task *from = s->current;
    rb_execution_context_t *ec = th->ec;

    task_exchange_thread_state(th, from, to);
    task_touch(from);
    s->current = to;
    s->stats.switches++;
    if (to == &s->main) s->main_interrupted = false;

    rb_fiber_task_switch(th, to->ec, from->finished);

    task_release_finished(s);
    EXEC_EVENT_HOOK(ec, RUBY_EVENT_FIBER_SWITCH, th->self, 0, 0, 0, Qnil);
}

static inline void
wait_unregister(struct scheduler *s, struct task_wait *wait)
{
    if (wait->timer != NO_TIMER) timer_remove(s, wait);

    for (int i = 0; i < wait->watch_count; i++) {
        struct watch *watch = &wait->watches[i];

        if (!watch->linked) continue;
        ccan_list_del(&watch->node);
        watch->linked = false;
        s->watch_count--;
    }
}

static inline void
wait_wake(struct scheduler *s, struct task_wait *wait, enum wait_state state)
{
    if (wait->state != WAIT_PENDING) return;

    wait->state = state;
    wait_unregister(s, wait);
    if (wait->task->wait == wait) task_enqueue(s, wait->task);
}

static void
place_wake(struct scheduler *s, const struct place *place)
{
    if (place && place->wait) wait_wake(s, place->wait, WAIT_WOKEN);
}
