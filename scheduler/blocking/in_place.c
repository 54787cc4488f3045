/* A C function that runs without the GVL on the scheduler's own thread.
 *
 * The loop cannot fire its timers meanwhile. So if the task has a Timeout open, a worker
 * sleeps until that is due, and then calls the function's unblock function, as the
 * Timeout thread would. Between calls the worker sleeps on, so that most calls cost
 * no system call. It ends when it wakes and finds none.
 */

/* A call that is over sooner counts as computation, which a Timeout does not interrupt. */
#define ALARM_GRACE (2 * RB_HRTIME_PER_MSEC)

struct rb_builtin_call {
    struct scheduler *scheduler;
    const struct task *task;
    void *(*function)(void *);
    void *data;
    rb_hrtime_t deadline;
    rb_hrtime_t grace_end; /* 0 until it has had a deadline */
    bool made;
    void *(*callback)(void *); /* the last that it made, if any */
    bool struck; /* under the alarm's lock */
};

/* Interrupts a C call on the scheduler's own thread when a Timeout is due. */
struct alarm {
    struct pool_job job;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool submitted; /* the pool may know `job` */

    /* Under the lock. */
    struct rb_builtin_call *call; /* that is to be interrupted, if any */
    rb_hrtime_t wakes_at;         /* when the worker looks at it next; 0 if there is no worker */
};

struct in_place_state {
    struct rb_builtin_call *call; /* that is running; NULL during its callbacks */
    const struct task *overdue;   /* whose Timeout has interrupted a call, and strikes at the next check */
    struct alarm alarm;
};

static struct attachment in_place_attachment;

static inline struct in_place_state *
in_place_of(const struct scheduler *s)
{
    return scheduler_state(s, &in_place_attachment);
}

static void
alarm_initialize(struct alarm *alarm)
{
    *alarm = (struct alarm){0};
    pthread_mutex_init(&alarm->lock, NULL);
    rb_native_cond_initialize(&alarm->changed);
}

/* On the worker. While `alarm->call` is set, its thread is without the GVL, so it is safe to interrupt. */
static void *
alarm_work(void *argument)
{
    struct alarm *alarm = argument;

    pthread_mutex_lock(&alarm->lock);
    for (;;) {
        struct rb_builtin_call *call = alarm->call;
        rb_hrtime_t now = rb_hrtime_now();

        if (call && !call->struck && call->deadline <= now) {
            call->struck = true;
            rb_threadptr_interrupt(scheduler_thread(call->scheduler));
        }
        if (call && !call->struck) alarm->wakes_at = call->deadline;
        if (alarm->wakes_at <= now) break;

        rb_native_cond_timedwait(&alarm->changed, &alarm->lock, (unsigned long)(earlier(alarm->wakes_at - now, LONGEST_SLEEP) / RB_HRTIME_PER_MSEC) + 1);
    }
    alarm->wakes_at = 0;
    pthread_mutex_unlock(&alarm->lock);
    return NULL;
}

static void
alarm_await_worker(struct alarm *alarm)
{
    while (alarm->submitted && rb_pool_state(&alarm->job, PROBE_INTERVAL) != JOB_DONE) continue;
    alarm->submitted = false;
}

/* With no worker to be had, the Timeout strikes at the task's next wait. */
static void
alarm_set(struct alarm *alarm, struct rb_builtin_call *call)
{
    pthread_mutex_lock(&alarm->lock);
    alarm->call = call;
    if (!alarm->wakes_at) {
        alarm_await_worker(alarm);
        alarm->job = (struct pool_job){.function = alarm_work, .data = alarm};
        alarm->submitted = rb_pool_submit(&alarm->job) == 0;
        if (alarm->submitted) alarm->wakes_at = call->deadline;
    }
    else if (call->deadline < alarm->wakes_at) {
        pthread_cond_signal(&alarm->changed);
    }
    pthread_mutex_unlock(&alarm->lock);
}

static void
alarm_stop(struct alarm *alarm)
{
    pthread_mutex_lock(&alarm->lock);
    alarm->call = NULL;
    if (alarm->wakes_at) alarm->wakes_at = 1;
    pthread_cond_signal(&alarm->changed);
    pthread_mutex_unlock(&alarm->lock);
    alarm_await_worker(alarm);
}

/* When its task's first Timeout is to interrupt the call. No other thread changes those, so this needs no GVL. */
static rb_hrtime_t
in_place_deadline(struct rb_builtin_call *call)
{
    rb_hrtime_t deadline = vm_in_handler_p(GET_EC()) ? NO_DEADLINE : timeouts_deadline(call->task);

    if (deadline == NO_DEADLINE) return deadline;

    if (!call->grace_end) call->grace_end = deadline_after(ALARM_GRACE);
    return deadline > call->grace_end ? deadline : call->grace_end;
}

/* Starts watching the call, again after each callback. That may have rescued a Timeout,
 * or yielded and been resumed by another task. */
void
rb_builtin_scheduler_call_resume(struct rb_builtin_call *call)
{
    struct scheduler *s = call->scheduler;

    if (!scheduler_installed_p(s)) return; /* the callback has forked */

    in_place_of(s)->call = call;
    call->task = current_task(s);
    call->deadline = in_place_deadline(call);
    call->struck = false;
    if (call->deadline != NO_DEADLINE) alarm_set(&in_place_of(s)->alarm, call);
}

static void
in_place_leave(struct rb_builtin_call *call)
{
    struct scheduler *s = call->scheduler;
    struct alarm *alarm = &in_place_of(s)->alarm;

    in_place_of(s)->call = NULL;
    if (call->deadline == NO_DEADLINE) return;

    pthread_mutex_lock(&alarm->lock);
    alarm->call = NULL;
    if (call->struck) in_place_of(s)->overdue = call->task;
    pthread_mutex_unlock(&alarm->lock);
}

/* Stops watching the call during a callback into Ruby, where other tasks may run, and which may never return. */
struct rb_builtin_call *
rb_builtin_scheduler_call_pause(rb_thread_t *th, void *(*callback)(void *))
{
    struct rb_builtin_call *call = in_place_of(vm_scheduler(th))->call;

    if (!call) return NULL;

    call->callback = callback;
    in_place_leave(call);
    return call;
}

static void *
in_place_run(void *argument)
{
    struct rb_builtin_call *call = argument;
    int error = errno;

    call->made = true;
    rb_builtin_scheduler_call_resume(call);
    errno = error;

    void *result = call->function(call->data);

    error = errno;
    in_place_leave(call);
    errno = error;
    return result;
}

/* Does as rb_nogvl, but leaves the check for interrupts after the call to the caller. */
static void *
in_place_call(struct rb_builtin_call *call, rb_unblock_function_t *unblock, void *unblock_data, int flags)
{
    VALUE scheduler = scheduler_object(call->scheduler);
    void *result;

    do {
        if (!(flags & RB_NOGVL_INTR_FAIL)) RUBY_VM_CHECK_INTS(GET_EC());
        result = rb_nogvl(in_place_run, call, unblock, unblock_data, flags | RB_NOGVL_BRIEF | RB_NOGVL_INTR_FAIL);
    } while (!call->made && !(flags & RB_NOGVL_INTR_FAIL));

    RB_GC_GUARD(scheduler);
    return result;
}

static void
in_place_strike(struct scheduler *s, struct task *task)
{
    if (LIKELY(in_place_of(s)->overdue != task)) return;

    in_place_of(s)->overdue = NULL;
    timeouts_expire(task);
}

static void
in_place_forked(struct scheduler *s, struct task *survivor)
{
    alarm_initialize(&in_place_of(s)->alarm);
}

static void
in_place_removed(struct scheduler *s, struct task *unused)
{
    alarm_stop(&in_place_of(s)->alarm);
}

static void
in_place_freed(struct scheduler *s, struct task *unused)
{
    struct alarm *alarm = &in_place_of(s)->alarm;

    alarm_stop(alarm);
    pthread_mutex_destroy(&alarm->lock);
    pthread_cond_destroy(&alarm->changed);
}

static void
in_place_initialize(struct scheduler *s)
{
    alarm_initialize(&in_place_of(s)->alarm);
    scheduler_observe(s, MOMENT_CHECK, in_place_strike);
    scheduler_observe(s, MOMENT_INVITED_CHECK, in_place_strike);
    scheduler_observe(s, MOMENT_FORKED, in_place_forked);
    scheduler_observe(s, MOMENT_REMOVED, in_place_removed);
    scheduler_observe(s, MOMENT_FREED, in_place_freed);
}

static void
Init_scheduler_in_place(void)
{
    static const struct module module = {.scheduler_size = sizeof(struct in_place_state), .initialize = in_place_initialize};

    in_place_attachment = module_attach(&module);
}
