/* A forked child has no scheduler. The fiber that forked goes on as its main
 * program; the others are dead there, as the other threads are. */

static void
fork_drop_task(struct scheduler *s, struct task *task, const struct task *survivor)
{
    for (struct task_wait *wait = task->wait; wait; wait = wait->outer) {
        wait_unregister(s, wait);
        if (wait->ec != task->base) fiber_set_task(wait->ec, NULL);
        if (task != survivor) rb_fiber_task_abandon(wait->ec->fiber_ptr);
        /* A trap handler forked inside `run`, which has nothing left to wait for. */
        if (wait->kind == WAIT_RUN) wait->state = WAIT_WOKEN;
    }
    task_dequeue(s, task);
    rb_mutex_abandon_all(task->mutexes);
    task->mutexes = NULL;
    if (task != survivor) task->wait = NULL;
    if (task == &s->main) return;

    task->joinable = true;
    task_unlink(s, task);
    if (task == survivor) {
        rb_fiber_task_disown(task->base->fiber_ptr);
    }
    else {
        rb_fiber_task_abandon(task->base->fiber_ptr);
    }
}

/* Called in the child for each thread that the parent had. */
void
rb_builtin_scheduler_atfork(rb_thread_t *th)
{
    struct scheduler *s = scheduler_of_thread(th);

    pool_reset(); /* even with no scheduler: workers may outlive them all */
    if (!s) return;

    const struct task *survivor = th == GET_THREAD() ? s->current : NULL;

    /* As Timeout's thread is gone, so are the open timeouts. */
    for (struct rb_scheduler_timeout *timeout; survivor && (timeout = timeouts_find(s, Qundef)) != NULL;) timeout->expired = true;

    s->sleeping = false;
    s->preempted = NULL;
    s->observer = NULL;
    s->uncollected_count = s->cancelled_count = 0;
    for (struct task *task; (task = ccan_list_top(&s->live, struct task, live_node)) != NULL;) fork_drop_task(s, task, survivor);
    fork_drop_task(s, &s->main, survivor);
    s->current = &s->main;
    scheduler_detach(s, true);
}
