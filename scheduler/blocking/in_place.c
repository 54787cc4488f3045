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
    bool made, called_back;
    bool struck; /* under the alarm's lock */
};

static void
alarm_initialize(struct alarm *alarm)
{
    pthread_mutex_init(&alarm->lock, NULL);
    rb_native_cond_initialize(&alarm->changed);
}

static void
alarm_after_fork(struct alarm *alarm)
{
    *alarm = (struct alarm){0};
    alarm_initialize(alarm);
}

/* While it is listed here, the call's thread is in its blocking region. */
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
            rb_threadptr_interrupt(call->scheduler->thread);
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

static void
alarm_free(struct alarm *alarm)
{
    alarm_stop(alarm);
    pthread_mutex_destroy(&alarm->lock);
    pthread_cond_destroy(&alarm->changed);
}

void
rb_builtin_scheduler_call_resume(struct rb_builtin_call *call)
{
    struct scheduler *s = call->scheduler;

    if (!s->backend) return; /* the callback has forked */

    s->blocking->in_place = call;
    if (call->deadline != NO_DEADLINE && !call->struck) alarm_set(&s->blocking->alarm, call);
}

static void
in_place_leave(struct rb_builtin_call *call)
{
    struct scheduler *s = call->scheduler;
    struct alarm *alarm = &s->blocking->alarm;

    s->blocking->in_place = NULL;
    if (call->deadline == NO_DEADLINE) return;

    pthread_mutex_lock(&alarm->lock);
    alarm->call = NULL;
    if (call->struck) s->overdue = call->task;
    pthread_mutex_unlock(&alarm->lock);
}

/* Other tasks may run in a callback, and it may never return. */
struct rb_builtin_call *
rb_builtin_scheduler_call_pause(rb_thread_t *th)
{
    struct rb_builtin_call *call = vm_scheduler(th)->blocking->in_place;

    if (!call) return NULL;

    call->called_back = true;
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

/* When the current task's first Timeout is to interrupt a call that begins now. */
static rb_hrtime_t
in_place_deadline(const struct task *task)
{
    const struct timeout *timeout = task->shields || vm_in_handler_p(GET_EC()) ? NULL : timeouts_first(task);

    if (!timeout) return NO_DEADLINE;

    rb_hrtime_t soonest = deadline_after(ALARM_GRACE);
    return timeout->deadline > soonest ? timeout->deadline : soonest;
}

/* Does as rb_nogvl, but leaves the check for interrupts after the call to the caller. */
static void *
in_place_call(struct rb_builtin_call *call, rb_unblock_function_t *unblock, void *unblock_data, int flags)
{
    VALUE scheduler = call->scheduler->self;
    void *result;

    call->task = call->scheduler->current;
    do {
        if (!(flags & RB_NOGVL_INTR_FAIL)) RUBY_VM_CHECK_INTS(GET_EC());
        call->deadline = in_place_deadline(call->task);
        result = rb_nogvl(in_place_run, call, unblock, unblock_data, flags | RB_NOGVL_BRIEF | RB_NOGVL_INTR_FAIL);
    } while (!call->made && !(flags & RB_NOGVL_INTR_FAIL));

    RB_GC_GUARD(scheduler);
    return result;
}
