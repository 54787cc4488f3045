/* A forked child has no scheduler. The task that forked goes on as its main
 * program; the others are dead there, as the other threads are. */

/* The task that `survives` has waits only if it forked in the middle of one, as a trap handler can. */
static void
fork_drop_waits(struct scheduler *s, struct task *task, bool survives)
{
    for (struct task_wait *wait = task->wait; wait; wait = wait->outer) {
        wait_unregister(s, wait);
        if (wait->ec != task->base) vm_set_task(wait->ec, NULL);

        if (survives) {
            wait->task = s->main;
            continue;
        }
        rb_fiber_task_abandon(wait->ec);
        s->sleeper_count -= wait->kind == WAIT_SLEEP;
        s->poller_count -= wait->polls;
    }
    task_dequeue(s, task);
    rb_thread_task_abandon_mutexes(&task->locals.mutexes);
    if (!survives) task->wait = NULL;
}

static void
fork_drop_task(struct scheduler *s, struct task *task, bool survives)
{
    fork_drop_waits(s, task, survives);
    if (task->life < TASK_SETTLED) task_settle(task);
    task_retire(task);

    if (survives) vm_set_task(task->base, NULL);
    else rb_fiber_task_abandon(task->base);
}

/* `survivor` goes on as the child's main task, so that takes over its waits. */
static void
fork_replace_main(struct scheduler *s, struct task *survivor)
{
    s->main->wait = survivor->wait;
    s->main->shields = s->main->abortable_shields = 0;
    s->main->locals.interrupts = s->main->locals.masks = Qfalse;
    s->main->announced = Qundef;
    s->main->serving = s->main->calling = NULL;
    survivor->wait = NULL;
}

/* Called in the child for each thread that the parent had. */
void
rb_builtin_scheduler_atfork(rb_thread_t *th)
{
    struct scheduler *s = vm_scheduler(th);

    /* Even with no scheduler: workers may outlive them all. */
    rb_pool_after_fork();
    for (int i = 0; i < module_count; i++) {
        if (modules[i]->after_fork) modules[i]->after_fork();
    }
    if (!s) return;

    struct task *survivor = th == GET_THREAD() ? s->current : NULL;

    s->sleeping = false;
    s->preempted.task = NULL;
    observers_tell(s, MOMENT_FORKED, survivor);
    if (survivor != s->main) s->job_count = 0;

    fork_drop_waits(s, s->main, survivor == s->main);
    for (struct task *task; (task = next_task(s, NULL)) != NULL;) fork_drop_task(s, task, task == survivor);
    if (survivor && survivor != s->main) fork_replace_main(s, survivor);
    if (survivor) vm_drop_hold(survivor->base);

    s->current = s->main;
    scheduler_leave_thread(s, true);
}
