/* Parking a task while a worker makes a blocking call for it. */

/* Ruby's handler for it does nothing, so it only makes a system call fail with EINTR. */
#define WORKER_SIGNAL SIGVTALRM

static void
offload_initialize(void)
{
    int error = rb_pool_initialize(WORKER_SIGNAL);

    if (error) rb_syserr_fail(error, "pthread_key_create");
}

bool
rb_builtin_scheduler_make_room(bool refused)
{
    return rb_pool_make_room(refused);
}

/* NULL unless the caller is a worker in a foreign call. */
static struct offload *
offload_of_worker(void)
{
    struct pool_job *job = rb_pool_current_job();

    return job && job->may_call_back ? ccan_container_of(job, struct offload, job) : NULL;
}

enum rb_builtin_worker
rb_builtin_scheduler_worker_state(void)
{
    struct offload *offload = offload_of_worker();

    if (!offload) return RB_BUILTIN_NO_WORKER;
    return rb_pool_stopped_p(&offload->job) ? RB_BUILTIN_WORKER_INTERRUPTED : RB_BUILTIN_WORKER_RUNNING;
}

/* rb_thread_current, on any native thread and in any signal handler. The caller may keep the
 * answer to have its task woken by it, so that task is noted for sync_wake_extensions. */
VALUE
rb_builtin_scheduler_thread_current(void)
{
    const rb_execution_context_t *ec = rb_current_execution_context(false);
    const struct offload *offload = ec ? NULL : offload_of_worker();

    if (!ec && !offload) return Qnil;

    const rb_thread_t *th = ec ? vm_thread(ec) : offload->scheduler->thread;
    struct task *task = offload ? offload->task : vm_scheduler(th) ? vm_scheduler(th)->current : NULL;

    if (task && !RUBY_ATOMIC_LOAD(task->knows_thread)) RUBY_ATOMIC_SET(task->knows_thread, 1);
    return vm_thread_object(th);
}

static inline void
offload_exchange(const struct offload *offload)
{
    if (offload && offload->exchange) offload->exchange(offload->lent);
}

/* A worker has no Ruby thread, so the task that waits for it makes the call. If that
 * raises, the C function is left by a jump, as it would be on the task's own stack. */
bool
rb_builtin_scheduler_call_with_gvl(void *(*function)(void *), void *data, void **result)
{
    const struct offload *offload = offload_of_worker();

    offload_exchange(offload);
    bool called = rb_pool_call_back(function, data, result);
    offload_exchange(offload);

    if (offload && offload->abandoned) longjmp(*offload->escape, 1);
    return called;
}

/* Counts a call that has gone to a worker. */
static inline void
offload_count(struct scheduler *s)
{
    s->offload_count++;
}

static inline struct pool_inbox *
offload_inbox(const struct scheduler *s)
{
    return s->inbox;
}

/* Whether it is inside a callback from a worker. */
static inline bool
offload_serving_p(const struct task *task)
{
    return task->serving;
}

static VALUE
offload_run_callback(VALUE argument)
{
    const struct pool_job *job = (struct pool_job *)argument;

    return (VALUE)job->callback(job->callback_value);
}

/* Some unblock functions, such as OpenSSL's, only make the C function call back to check for
 * interrupts. We have caught the exception already, so put it back for that check to find. */
static VALUE
offload_run_interrupted_callback(VALUE argument)
{
    struct offload *offload = (struct offload *)argument;
    rb_thread_t *th = GET_THREAD();
    int state;

    rb_ary_unshift(vm_interrupts(th), offload->error);
    vm_recheck_interrupts(th, GET_EC());

    VALUE result = rb_protect(offload_run_callback, (VALUE)&offload->job, &state);
    if (state) rb_jump_tag(state);

    offload->error_taken = !RARRAY_LEN(vm_interrupts(th)) || RARRAY_AREF(vm_interrupts(th), 0) != offload->error;
    if (!offload->error_taken) rb_ary_shift(vm_interrupts(th));
    return result;
}

static VALUE
offload_serve_callback(VALUE argument)
{
    struct offload *offload = (struct offload *)argument;
    struct pool_job *job = &offload->job;
    struct task *task = offload->scheduler->current;
    struct offload *outer = task->serving;
    int state;

    task->serving = offload;
    if (!offload->error_pending) offload->callback = job->callback;
    offload_exchange(offload);

    VALUE result = offload->error_pending ? rb_protect(offload_run_interrupted_callback, (VALUE)offload, &state) : rb_protect(offload_run_callback, (VALUE)job, &state);

    offload_exchange(offload);
    task->serving = outer;
    offload->seen = JOB_RUNNING;
    offload->abandoned = state;
    if (state) offload->unblock = NULL; /* there will be no call left to stop */
    rb_pool_answer(job, state ? NULL : (void *)result);
    if (state) rb_jump_tag(state);
    offload->errinfo = vm_errinfo(GET_EC());
    return Qnil;
}

static void
offload_request_stop(struct offload *offload)
{
    if (offload->unblock == RUBY_UBF_IO) {
        rb_pool_interrupt(&offload->job);
    }
    else {
        rb_pool_stop(&offload->job);
        if (offload->unblock && !offload->unblocked) offload->unblock(offload->unblock_data);
        offload->unblocked = true;
    }
}

/* Makes its task stop the job, and wait until it has. Any thread may call this. */
static void
offload_cancel(struct offload *offload)
{
    offload->cancelling = true;
    if (offload->foreign) offload->unblocked = false;
    if (offload->wait) wait_wake(offload->scheduler, offload->wait, WAIT_WOKEN);
}

/* Until the job is done, or calls back. */
static VALUE
offload_await(VALUE argument)
{
    struct offload *offload = (struct offload *)argument;
    struct scheduler *s = offload->scheduler;
    rb_hrtime_t delay = FIRST_RETRY_DELAY;

    while ((offload->seen = rb_pool_state(&offload->job, offload->grace)) == JOB_RUNNING) {
        struct task_wait wait = wait_new_event(s, offload->activity, offload->target, offload->deadline ? offload->deadline : NO_DEADLINE);

        offload->grace = 0;
        if (offload->cancelling) {
            offload_request_stop(offload);
            wait.deadline = offload->unblock == RUBY_UBF_IO ? deadline_after(delay) : NO_DEADLINE;
            delay = earlier(delay * 2, LAST_RETRY_DELAY);
        }

        offload->wait = &wait;
        if (wait_park(s, &wait) == WAIT_TIMED_OUT) offload->cancelling = true;
        offload->wait = NULL;
    }
    return Qnil;
}

static VALUE
offload_await_shielded(VALUE argument)
{
    const struct offload *offload = (struct offload *)argument;

    return offload->scheduler->installed ? rb_builtin_scheduler_shield(offload_await, argument, false) : offload_await(argument);
}

/* Waits for a job that is under way, and returns the tag of an exception that came
 * meanwhile, with errinfo set. Even then the job has ended, since it uses the stack. */
static int
offload_finish(struct offload *offload)
{
    struct scheduler *s = offload->scheduler;
    struct task *task = s->current;
    struct offload *outer = task->calling;
    rb_execution_context_t *ec = GET_EC();
    VALUE scheduler = s->self;
    int state = 0;

    VM_ASSERT(offload->job.inbox == s->inbox);
    s->job_count++;
    offload_count(s);
    offload->errinfo = vm_errinfo(ec);
    offload->seen = JOB_RUNNING;
    if (offload->foreign) task->calling = offload;

    vm_pin(ec);
    while (offload->seen != JOB_DONE) {
        bool calls_back = offload->seen == JOB_CALLING;
        int interruption; /* while one is kept, only from a trap handler or a callback */

        rb_protect(calls_back ? offload_serve_callback : state ? offload_await_shielded : offload_await, (VALUE)offload, &interruption);

        /* Once a callback has dealt with what stopped the call, that goes on as if it were new. */
        if (offload->error_taken) state = 0;
        if (calls_back && !state) offload->cancelling = offload->error_pending = offload->error_taken = false;
        if (!interruption) continue;

        state = interruption;
        offload->wait = NULL;
        offload_cancel(offload);
        offload->error = vm_errinfo(ec);
        vm_set_errinfo(ec, offload->errinfo);
        offload->error_pending = offload->foreign && (state == TAG_RAISE || offload->error == RUBY_FATAL_TASK_KILLED);
    }
    vm_unpin(ec);

    task->calling = outer;
    s->job_count--;
    RB_GC_GUARD(scheduler);
    vm_set_errinfo(ec, state ? offload->error : offload->errinfo);
    return state;
}

/* Queues an exception that offload_finish has caught, to be raised at the next check
 * for interrupts. With `until_wait`, a Timeout's is kept for the next wait instead. */
static void
offload_postpone(const struct offload *offload, int state, bool until_wait)
{
    struct task *task = offload->scheduler->current;

    if (state != TAG_RAISE && offload->error != RUBY_FATAL_TASK_KILLED) rb_jump_tag(state);

    vm_set_errinfo(GET_EC(), Qnil);
    if (!(until_wait && timeouts_postpone(task, offload->error))) task_interrupt(task, offload->error);
}

/* For a job that somebody else will end with rb_pool_fulfil. */
static void
offload_expect(struct offload *offload)
{
    offload->job = (struct pool_job){.inbox = offload->scheduler->inbox};
    rb_pool_expect(&offload->job);
}

/* Returns 0, or an errno if no worker can be had. */
static int
offload_submit(struct offload *offload, void *(*function)(void *), void *data)
{
    offload->job = (struct pool_job){.function = function, .data = data, .inbox = offload->scheduler->inbox, .may_call_back = offload->foreign};
    offload->cancelling = offload->error_pending = offload->error_taken = offload->unblocked = false;
    offload->task = offload->scheduler->current;

    /* A library may hold a lock across its callback that only the same thread can take again. */
    struct offload *outer = offload->foreign ? offload->scheduler->current->serving : NULL;
    return outer ? rb_pool_submit_within(&offload->job, &outer->job) : rb_pool_submit(&offload->job);
}

static void
offload_refuse(int error)
{
    rb_raise(rb_eThreadError, "can't create a worker thread to wait in: %s", strerror(error));
}

/* The result and errno of a system call, given what offload_finish returned. If it
 * took effect just as the task was interrupted, the caller hears of that first, so
 * no byte, lock or descriptor is lost. */
static ssize_t
offload_result(const struct offload *offload, int state)
{
    ssize_t result = (ssize_t)offload->job.result;

    if (state && result < 0) rb_jump_tag(state);
    if (state) offload_postpone(offload, state, true);
    errno = offload->job.error;
    return result;
}

/* Makes a call in place that is likely to be brief. It may not be, as on a network
 * file system, so other threads get the GVL. Interrupts wait for the caller's next check. */
static VALUE
call_in_place(rb_blocking_function_t *function, void *argument)
{
    return rb_thread_alone() ? function(argument) : rb_thread_task_without_gvl(function, argument, RUBY_UBF_IO, NULL, false);
}

/* Whether a call that ends by itself is worth a worker. */
static inline bool
offload_worthwhile_p(const struct scheduler *s)
{
    return s->live_count > 0;
}

/* Has a worker make a system call that signals interrupt. One that `ends_by_itself`
 * is better made in place than refused. */
static ssize_t
offload_call(struct offload *offload, rb_blocking_function_t *function, void *argument, bool ends_by_itself)
{
    if (ends_by_itself && !offload_worthwhile_p(offload->scheduler)) return (ssize_t)call_in_place(function, argument);

    offload->unblock = RUBY_UBF_IO;

    int error = offload_submit(offload, (void *(*)(void *))function, argument);
    if (error && ends_by_itself) return (ssize_t)call_in_place(function, argument);
    if (error) offload_refuse(error);
    return offload_result(offload, offload_finish(offload));
}
