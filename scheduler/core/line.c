/* Ending a wait, and the lines in which tasks wait for the same thing. */

/* Whether Scheduler#unblock and Thread#wakeup end it. */
static inline bool
wait_unblockable_p(const struct task_wait *wait)
{
    switch (wait->kind) {
      case WAIT_SLEEP:
      case WAIT_CONDITION:
      case WAIT_BLOCK:
      case WAIT_BLOCKING_LOCK:
      case WAIT_UNBLOCK:
        return true;
      default:
        return false;
    }
}

/* `watch` is one of `wait->watches`. It leaves `list` when the wait ends. */
static inline void
watch_link(struct watch *watch, struct task_wait *wait, struct ccan_list_head *list)
{
    VM_ASSERT(!watch->linked);
    watch->wait = wait;
    watch->ready = 0;
    watch->linked = true;
    ccan_list_add_tail(list, &watch->node);
    wait->task->scheduler->watch_count++;
}

static inline void
wait_unregister(struct scheduler *s, struct task_wait *wait)
{
    if (wait->timer != NO_TIMER) timer_remove(s, wait);

    for (int i = 0; i < wait->watch_count; i++) {
        struct watch *watch = &wait->watches[i];

        if (!watch->linked) continue;
        VM_ASSERT(s->watch_count > 0);
        ccan_list_del(&watch->node);
        watch->linked = false;
        s->watch_count--;
    }
}

static inline void
wait_wake(struct scheduler *s, struct task_wait *wait, enum wait_state state)
{
    VM_ASSERT(state != WAIT_PENDING && wait->task->scheduler == s);
    if (wait->state != WAIT_PENDING) return;

    wait->state = state;
    wait_unregister(s, wait);
    if (wait->task->wait == wait) task_enqueue(s, wait->task);
}

static inline void
waiter_wake(const struct waiter *waiter)
{
    if (waiter && waiter->wait) wait_wake(waiter->task->scheduler, waiter->wait, WAIT_WOKEN);
}

static inline struct waiter *
line_first(const struct ccan_list_head *line)
{
    return ccan_list_top(line, struct waiter, node);
}

static inline void
line_join(struct ccan_list_head *line, struct waiter *waiter, struct task *task)
{
    waiter->task = task;
    waiter->wait = NULL;
    ccan_list_add_tail(line, &waiter->node);
}

/* If it was the first, it is the next one's turn. */
static inline void
line_leave(struct ccan_list_head *line, struct waiter *waiter)
{
    bool was_first = line_first(line) == waiter;

    ccan_list_del(&waiter->node);
    if (was_first) waiter_wake(line_first(line));
}

static inline void
line_wake_all(const struct ccan_list_head *line)
{
    const struct waiter *waiter;

    ccan_list_for_each(line, waiter, node) waiter_wake(waiter);
}

/* Empties the line. It stays safe to call line_leave for its former waiters. */
static inline void
line_disband(struct ccan_list_head *line, bool wake)
{
    for (struct waiter *waiter; (waiter = line_first(line)) != NULL;) {
        ccan_list_del_init(&waiter->node);
        if (wake) waiter_wake(waiter);
    }
}
