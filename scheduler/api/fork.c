/* A forked child has no scheduler. The task that forked goes on as its main
 * program; the others are dead there, as the other threads are. */

/* A task that goes on has waits only if it has forked from a trap handler or the like. */
static void
fork_drop_waits(struct scheduler *s, struct task *task, bool survives)
{
    for (struct task_wait *wait = task->wait; wait; wait = wait->outer) {
        wait_unregister(s, wait);
        if (wait->ec != task->base) vm_set_task(wait->ec, NULL);

        if (survives) {
            wait->task = &s->main;
            continue;
        }
        rb_fiber_task_abandon(wait->ec);
        s->sleeper_count -= wait->kind == WAIT_SLEEP;
        s->poller_count -= wait->polls;
    }
    task_dequeue(s, task);
    rb_thread_task_abandon_mutexes(&task->locals.mutexes);
    if (!survives) task->wait = NULL;

    /* core/library_state.c */
    free(task->library_values);
    task->library_values = NULL;
}

static void
fork_drop_task(struct scheduler *s, struct task *task, bool survives)
{
    fork_drop_waits(s, task, survives);
    if (survives) identity_promote(task); /* api/identity.c */
    if (task->life < TASK_SETTLED) task_settle(task, true);
    task_retire(task);

    if (survives) vm_set_task(task->base, NULL);
    else rb_fiber_task_abandon(task->base);
}

/* The main task of the child is what `survivor` was. */
static void
fork_replace_main(struct scheduler *s, struct task *survivor)
{
    s->main.wait = survivor->wait;
    s->main.shields = s->main.abortable_shields = 0;
    s->main.locals.interrupts = s->main.locals.masks = Qfalse;
    s->main.announced = Qundef; /* core/sync.c */
    s->main.offered_call = NULL; /* blocking/nogvl.c */
    s->main.serving = NULL; /* core/offload.c */
    survivor->wait = NULL;
}

/* Called in the child for each thread that the parent had. */
void
rb_builtin_scheduler_atfork(rb_thread_t *th)
{
    struct scheduler *s = vm_scheduler(th);

    /* Even with no scheduler: workers may outlive them all. */
    rb_pool_after_fork();
    lookups_after_fork(); /* blocking/lookup.c */
    rb_fiber_task_forget_peeks(); /* core/ticker.c */
    if (!s) return;

    struct task *survivor = th == GET_THREAD() ? s->current : NULL;

    ticker_stop(s, true); /* core/ticker.c */
    alarm_after_fork(&s->blocking->alarm); /* blocking/in_place.c */
    children_after_fork(s, survivor); /* blocking/child.c */
    groups_after_fork(s); /* api/group.c */
    s->sleeping = false;
    s->preempted.task = NULL;
    if (survivor != &s->main) s->job_count = 0;
    line_disband(&api_of(s)->draining, false);

    fork_drop_waits(s, &s->main, survivor == &s->main);
    for (struct task *task; (task = ccan_list_top(&s->live, struct task, live_node)) != NULL;) fork_drop_task(s, task, task == survivor);
    if (survivor && survivor != &s->main) fork_replace_main(s, survivor);
    if (survivor) VM_HOLDS(survivor->base) = false; /* core/main.c */
    failures_forgive(s);

    s->current = &s->main;
    VM_IDENTITY(th) = th; /* api/identity.c */
    phase_detach(s, true);
}

/* Process.daemon forks, but it is the same program that goes on. */
int
rb_builtin_scheduler_daemon(int (*daemon)(int, int), int nochdir, int noclose)
{
    struct scheduler *s = current_scheduler();
    VALUE scheduler = s->self;

    rb_thread_identity(); /* api/identity.c */

    int result = daemon(nochdir, noclose);
    if (!current_scheduler() && !phase_attach(s, s->thread, s->front)) result = -1;
    RB_GC_GUARD(scheduler);
    return result;
}
