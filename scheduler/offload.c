/* Parking a fiber while a worker makes a blocking call for it. */

/* Between tries when no worker is free for a wait. */
#define FIRST_RETRY_DELAY RB_HRTIME_PER_MSEC
#define LAST_RETRY_DELAY (50 * RB_HRTIME_PER_MSEC)

/* A descriptor that a job uses. Closing it stops the job. */
struct job_use {
    struct ccan_list_node node;
    struct job *job;
    struct descriptor *descriptor; /* or NULL */
    unsigned int close_count;
};

struct offload {
    struct scheduler *scheduler;
    struct job *job;
    enum wait_kind kind;
    VALUE target;
    struct job_use uses[2]; /* the second only with the first */
    rb_hrtime_t grace;      /* block the thread this long before parking */
    rb_hrtime_t deadline;   /* of IO#timeout; 0 for none */
    bool cancelling;
    bool done;
    VALUE error;            /* what ended the wait, if it did not return */
};

static int
offload_use_count(const struct offload *offload)
{
    return !!offload->uses[0].descriptor + !!offload->uses[1].descriptor;
}

static VALUE
offload_run_callback(VALUE argument)
{
    struct job *job = (struct job *)argument;

    return (VALUE)job->callback(job->callback_value);
}

static void
offload_serve_callback(struct job *job)
{
    int state;
    VALUE result = rb_protect(offload_run_callback, (VALUE)job, &state);

    pool_answer(job, state ? NULL : (void *)result);
    if (state) rb_jump_tag(state);
}

static void
offload_request_stop(struct job *job)
{
    if (job->unblock == RUBY_UBF_IO) {
        pool_interrupt(job);
    }
    else if (job->unblock) {
        job->unblock(job->unblock_data);
        job->unblock = NULL;
    }
}

static VALUE
offload_await(VALUE argument)
{
    struct offload *offload = (struct offload *)argument;
    struct scheduler *s = offload->scheduler;
    struct job *job = offload->job;
    rb_hrtime_t retry_delay = FIRST_RETRY_DELAY;

    for (enum job_state state; (state = pool_state(job, offload->grace)) != JOB_DONE;) {
        struct task_wait wait = wait_new(s, offload->kind, offload->target, offload->deadline ? offload->deadline : NO_DEADLINE);

        offload->grace = 0;
        if (state == JOB_CALLING) {
            offload_serve_callback(job);
            continue;
        }
        if (offload->cancelling) {
            offload_request_stop(job);
            wait.deadline = deadline_after(retry_delay);
            retry_delay = earlier(retry_delay * 2, LAST_RETRY_DELAY);
        }
        if (s->phase == PHASE_CLOSED) { /* by a trap handler, inside this very wait */
            offload->grace = retry_delay;
            continue;
        }

        job->wait = &wait;
        if (wait_park(s, &wait) == WAIT_TIMED_OUT) offload->cancelling = true;
        job->wait = NULL;
    }
    offload->done = true;
    return Qnil;
}

static VALUE
offload_await_shielded(VALUE argument)
{
    const struct offload *offload = (struct offload *)argument;

    return offload->scheduler->phase == PHASE_CLOSED ? offload_await(argument) : rb_builtin_scheduler_shield(offload_await, argument);
}

/* Waits for a submitted job, and returns the tag of an exception that came
 * meanwhile, with errinfo set. Even then the job has ended, since it uses the
 * fiber's stack; one that can be discarded is left to the pool instead. */
static int
offload_finish(struct offload *offload)
{
    struct scheduler *s = offload->scheduler;
    struct job *job = offload->job;
    rb_execution_context_t *ec = s->thread->ec;
    VALUE scheduler = s->self;
    int state;

    s->job_count++;
    s->stats.offloads++;
    for (int i = 0; i < offload_use_count(offload); i++) {
        struct job_use *use = &offload->uses[i];

        use->job = job;
        use->close_count = use->descriptor->close_count;
        ccan_list_add_tail(&use->descriptor->jobs, &use->node);
    }

    rb_protect(offload_await, (VALUE)offload, &state);
    job->wait = NULL;
    offload->error = ec->errinfo;
    offload->cancelling = true;

    if (state && job->discard) {
        pool_abandon(job);
    }
    else {
        while (!offload->done) {
            int later_state; /* from a trap handler or a callback */

            rb_protect(offload_await_shielded, (VALUE)offload, &later_state);
            job->wait = NULL;
            if (later_state) {
                state = later_state;
                offload->error = ec->errinfo;
            }
        }
    }

    for (int i = 0; i < offload_use_count(offload); i++) ccan_list_del(&offload->uses[i].node);
    s->job_count--;
    RB_GC_GUARD(scheduler);
    ec->errinfo = offload->error;
    return state;
}

static void
descriptor_stop_jobs(struct descriptor *descriptor)
{
    for (struct job_use *use; (use = ccan_list_top(&descriptor->jobs, struct job_use, node)) != NULL;) {
        struct job *job = use->job;

        ccan_list_del_init(&use->node);
        pool_stop(job);
        if (job->wait) wait_wake(job->scheduler, job->wait, WAIT_WOKEN);
    }
}

/* Gives up an exception caught by offload_finish, to be raised again later. */
static void
offload_postpone(const struct offload *offload, int state, bool until_wait)
{
    if (state != TAG_RAISE && offload->error != RUBY_FATAL_TASK_KILLED) rb_jump_tag(state);

    offload->scheduler->thread->ec->errinfo = Qnil;
    interrupt_postpone(offload->scheduler, offload->error, until_wait);
}

/* Has a worker make a system call, whose result and errno this returns. If it
 * took effect just as the fiber was interrupted, the caller hears of that first,
 * so no byte, lock or descriptor is lost. False: no worker could be had. */
static bool
offload_system_call(struct offload *offload, enum lane lane, rb_blocking_function_t *function, void *argument, ssize_t *result)
{
    struct scheduler *s = offload->scheduler;
    struct job job = {.lane = lane, .function = (void *(*)(void *))function, .data = argument, .scheduler = s, .unblock = RUBY_UBF_IO};

    if (pool_submit(&job)) return false;

    offload->job = &job;
    int state = offload_finish(offload);
    offload->job = NULL;
    *result = (ssize_t)job.result;

    if (state && *result < 0) rb_jump_tag(state);
    if (state) offload_postpone(offload, state, true);
    for (int i = 0; i < offload_use_count(offload); i++) descriptor_check_open(offload->uses[i].descriptor, offload->uses[i].close_count);
    errno = job.error;
    return true;
}

/* For a call that ends by itself. Without a worker it is still better made than refused. */
static ssize_t
offload_work(struct scheduler *s, struct descriptor *descriptor, VALUE target, rb_blocking_function_t *function, void *argument)
{
    struct offload offload = {.scheduler = s, .kind = WAIT_OFFLOAD, .target = target, .uses = {{.descriptor = descriptor}}};
    ssize_t result;

    return offload_system_call(&offload, LANE_WORK, function, argument, &result) ? result : (ssize_t)function(argument);
}

/* A wait that only a blocking call offers, and that another fiber may have to end. */
struct patience {
    enum wait_kind kind;
    VALUE target;
    struct descriptor *descriptor;
    bool (*attempt)(void *argument); /* never blocks; true if the wait is over */
    rb_blocking_function_t *block;   /* waits; returns 1 if it is over, 0 if worth an attempt, or -1 */
    void *argument;
};

/* Queueing for a worker could deadlock, so when none is free this polls.
 * Returns with errno as the deciding call left it. */
static void
offload_until(struct scheduler *s, const struct patience *patience)
{
    struct descriptor *descriptor = patience->descriptor;
    unsigned int close_count = descriptor ? descriptor->close_count : 0;
    rb_hrtime_t delay = FIRST_RETRY_DELAY;

    while (!patience->attempt(patience->argument)) {
        struct offload offload = {.scheduler = s, .kind = patience->kind, .target = patience->target, .uses = {{.descriptor = descriptor}}};
        ssize_t result;

        if (patience->block && offload_system_call(&offload, LANE_WAIT, patience->block, patience->argument, &result)) {
            if (result > 0 || patience->attempt(patience->argument)) return;
            delay = FIRST_RETRY_DELAY;
        }

        wait_for(s, patience->kind, patience->target, deadline_after(delay));
        if (descriptor) descriptor_check_open(descriptor, close_count);
        delay = earlier(delay * 2, LAST_RETRY_DELAY);
    }
}

VALUE
rb_builtin_scheduler_io_offload(struct rb_io *io, rb_blocking_function_t *function, void *argument)
{
    /* Closing must not wait for the disk, and does such a call no harm. */
    ssize_t result = offload_work(current_scheduler(), NULL, io->self, function, argument);

    rb_io_check_closed(io);
    return (VALUE)result;
}
