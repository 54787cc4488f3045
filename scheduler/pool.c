/* The worker threads, shared by every scheduler in the process. They are not
 * Ruby threads: they start when needed, end when idle and never delay exit.
 *
 * Each lane has its own bound, so slow jobs of one kind hold up no other kind.
 * Within a lane so has each group, such as the lookups of one name.
 */

#include <pthread.h>
#include <signal.h>

enum lane {
    LANE_WORK,   /* ends by itself */
    LANE_LOOKUP, /* likewise, but may take a long time and cannot be interrupted */
    LANE_WAIT,   /* may depend on another job, so it never queues: see offload_until */
    LANE_COUNT
};

static const int lane_limits[LANE_COUNT] = {[LANE_WORK] = 64, [LANE_LOOKUP] = 256, [LANE_WAIT] = 32};

#define GROUP_COUNT 251
#define GROUP_LIMIT 64

/* Lets a limited number of jobs through, and keeps the rest in order. */
struct gate {
    struct ccan_list_head backlog;
    int admitted;
};

#define WORKER_IDLE_TIME (5 * RB_HRTIME_PER_SEC)
#define WORKER_STACK_SIZE ((size_t)1024 * 1024)

/* Ruby's handler for it does nothing, so it only makes a system call fail with EINTR. */
#define WORKER_SIGNAL SIGVTALRM

enum job_state {
    JOB_HELD,     /* its group is full */
    JOB_BACKLOG,  /* its lane is full */
    JOB_RUNNABLE,
    JOB_RUNNING,
    JOB_CALLING,  /* it waits for its fiber to run `callback` */
    JOB_DONE,
};

struct job {
    enum lane lane;
    struct gate *group; /* or NULL */
    void *(*function)(void *);
    void *data;
    void (*discard)(struct job *); /* if set, its fiber may leave it; this then frees it */

    /* Under the pool's lock. */
    struct ccan_list_node node;
    enum job_state state;
    struct scheduler *scheduler; /* whom to tell; NULL once abandoned */
    bool listed;                 /* in its scheduler's finished_jobs */
    bool started;
    pthread_t worker;
    void *result;
    int error;
    void *(*callback)(void *);
    void *callback_value;        /* the argument, and then the result */

    /* Under the GVL. */
    struct task_wait *wait;
    rb_unblock_function_t *unblock;
    void *unblock_data;
};

static struct {
    pthread_mutex_t lock;
    pthread_cond_t work;     /* a job became runnable */
    pthread_cond_t progress; /* a job changed its state */
    struct ccan_list_head runnable;
    int runnable_count;
    int idle_count;
    struct gate lanes[LANE_COUNT];
    struct gate groups[GROUP_COUNT]; /* come before the lanes */
} pool;

static pthread_key_t running_job_key;

/* Also in a forked child, where no worker is left and the lock may be taken. */
static void
pool_reset(void)
{
    memset(&pool, 0, sizeof(pool));
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.work, NULL);
    pthread_cond_init(&pool.progress, NULL);
    ccan_list_head_init(&pool.runnable);
    for (int lane = 0; lane < LANE_COUNT; lane++) ccan_list_head_init(&pool.lanes[lane].backlog);
    for (int group = 0; group < GROUP_COUNT; group++) ccan_list_head_init(&pool.groups[group].backlog);
}

static void
pool_initialize(void)
{
    int error = pthread_key_create(&running_job_key, NULL);

    if (error) rb_syserr_fail(error, "pthread_key_create");
    pool_reset();
}

static struct gate *
pool_group(st_index_t hash)
{
    return &pool.groups[hash % GROUP_COUNT];
}

/* As pthread_cond_timedwait wants it. */
static struct timespec
pool_time_after(rb_hrtime_t duration)
{
    struct timespec time;

    rb_timespec_now(&time);
    rb_hrtime_t end = rb_timespec2hrtime(&time) + duration;
    return *rb_hrtime2timespec(&time, &end);
}

/* From here to pool_submit, the caller holds the lock. */

static void
pool_make_runnable(struct job *job)
{
    job->state = JOB_RUNNABLE;
    ccan_list_add_tail(&pool.runnable, &job->node);
    pool.runnable_count++;
}

static void
pool_queue_for_lane(struct job *job)
{
    job->state = JOB_BACKLOG;
    ccan_list_add_tail(&pool.lanes[job->lane].backlog, &job->node);
}

/* Gives up a place, and returns the job that takes it. */
static struct job *
gate_leave(struct gate *gate)
{
    struct job *next = ccan_list_pop(&gate->backlog, struct job, node);

    if (!next) gate->admitted--;
    return next;
}

static void
pool_leave_group(const struct job *job)
{
    struct job *next = job->group ? gate_leave(job->group) : NULL;

    if (next) pool_queue_for_lane(next);
}

/* The caller is, or replaces, a worker that is about to look for a job. */
static void
pool_leave_lane(const struct job *job)
{
    pool_leave_group(job);

    struct job *next = gate_leave(&pool.lanes[job->lane]);
    if (next) pool_make_runnable(next);
}

static void
pool_report(struct job *job, enum job_state state)
{
    struct scheduler *s = job->scheduler;

    job->state = state;
    pthread_cond_broadcast(&pool.progress);
    if (!s) return;

    ccan_list_add_tail(&s->finished_jobs, &job->node);
    job->listed = true;
    if (!RUBY_ATOMIC_EXCHANGE(s->has_finished_jobs, 1)) backend_wake(&s->backend);
}

static void
pool_unlist(struct job *job)
{
    if (job->listed) ccan_list_del(&job->node);
    job->listed = false;
}

static void
pool_run(struct job *job)
{
    job->state = JOB_RUNNING;
    job->started = true;
    job->worker = pthread_self();
    pthread_mutex_unlock(&pool.lock);

    pthread_setspecific(running_job_key, job);
    errno = 0;
    void *result = job->function(job->data);
    int error = errno;

    pthread_mutex_lock(&pool.lock);
    job->result = result;
    job->error = error;
    pool_leave_lane(job);
    pool_report(job, JOB_DONE);
    if (!job->scheduler && job->discard) job->discard(job);
}

static void *
pool_worker(void *unused)
{
    pthread_mutex_lock(&pool.lock);
    for (int status = 0; status != ETIMEDOUT || pool.runnable_count;) {
        struct job *job = ccan_list_pop(&pool.runnable, struct job, node);

        if (job) {
            pool.runnable_count--;
            pool.idle_count--;
            pool_run(job);
            pool.idle_count++;
            status = 0;
        }
        else {
            struct timespec end = pool_time_after(WORKER_IDLE_TIME);

            status = pthread_cond_timedwait(&pool.work, &pool.lock, &end);
        }
    }
    pool.idle_count--;
    pthread_mutex_unlock(&pool.lock);
    return NULL;
}

/* Returns 0 or an errno. */
static int
pool_start_worker(void)
{
    /* With the last two blocked, a background job would fail rather than stop. */
    static const int unblocked[] = {WORKER_SIGNAL, SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTTIN, SIGTTOU};
    pthread_attr_t attributes;
    pthread_t thread;
    sigset_t blocked, previous;

    sigfillset(&blocked);
    for (int i = 0; i < numberof(unblocked); i++) sigdelset(&blocked, unblocked[i]);

    int error = pthread_attr_init(&attributes);
    if (error) return error;

    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, WORKER_STACK_SIZE);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    error = pthread_create(&thread, &attributes, pool_worker, NULL);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);

    if (!error) pool.idle_count++;
    return error;
}

/* Ends a job that has not started, as if interrupted. Returns whether it had not. */
static bool
pool_withdraw(struct job *job)
{
    if (job->state > JOB_RUNNABLE) return false;

    ccan_list_del(&job->node);
    if (job->state == JOB_RUNNABLE) {
        pool.runnable_count--;
        pool_leave_lane(job);
    }
    else if (job->state == JOB_BACKLOG) {
        pool_leave_group(job);
    }
    job->result = (void *)-1;
    job->error = EINTR;
    pool_report(job, JOB_DONE);
    return true;
}

/* Returns 0 or an errno, and sets `wake` if an idle worker is to take the job. */
static int
pool_enter_lane(struct job *job, bool *wake)
{
    struct gate *lane = &pool.lanes[job->lane];
    int error = EAGAIN;

    if (lane->admitted < lane_limits[job->lane]) {
        *wake = pool.runnable_count < pool.idle_count;
        error = *wake ? 0 : pool_start_worker();
    }

    if (!error) {
        lane->admitted++;
        pool_make_runnable(job);
    }
    else if (lane->admitted > 0 && job->lane != LANE_WAIT) {
        pool_queue_for_lane(job);
        error = 0;
    }
    return error;
}

/* Returns 0, or an errno if the job was not accepted. */
static int
pool_submit(struct job *job)
{
    struct gate *group = job->group;
    int error = 0;
    bool wake = false;

    pthread_mutex_lock(&pool.lock);
    if (group && group->admitted == GROUP_LIMIT) {
        job->state = JOB_HELD;
        ccan_list_add_tail(&group->backlog, &job->node);
    }
    else {
        error = pool_enter_lane(job, &wake);
        if (group && !error) group->admitted++;
    }
    pthread_mutex_unlock(&pool.lock);

    if (wake) pthread_cond_signal(&pool.work);
    return error;
}

/* The signal is lost if it comes before the system call, so callers repeat this. */
static void
pool_interrupt(struct job *job)
{
    pthread_mutex_lock(&pool.lock);
    if (!pool_withdraw(job) && job->state == JOB_RUNNING) pthread_kill(job->worker, WORKER_SIGNAL);
    pthread_mutex_unlock(&pool.lock);
}

/* Blocks the thread for up to `patience`. Once the job is seen to be done or
 * calling, the pool has no more use for it until it is answered. */
static enum job_state
pool_state(struct job *job, rb_hrtime_t patience)
{
    pthread_mutex_lock(&pool.lock);
    if (patience) {
        struct timespec end = pool_time_after(patience);

        while (job->state < JOB_CALLING && pthread_cond_timedwait(&pool.progress, &pool.lock, &end) == 0) continue;
    }

    enum job_state state = job->state;
    pool_unlist(job);
    pthread_mutex_unlock(&pool.lock);
    return state;
}

/* Blocks the thread until the job's system call has returned. */
static void
pool_stop(struct job *job)
{
    do {
        pool_interrupt(job);
    } while (pool_state(job, RB_HRTIME_PER_MSEC) != JOB_DONE);
}

static void
pool_abandon(struct job *job)
{
    pthread_mutex_lock(&pool.lock);
    pool_withdraw(job);
    pool_unlist(job);
    job->scheduler = NULL;
    if (job->state == JOB_DONE) job->discard(job);
    pthread_mutex_unlock(&pool.lock);
}

static void
pool_answer(struct job *job, void *result)
{
    pthread_mutex_lock(&pool.lock);
    job->callback_value = result;
    job->state = JOB_RUNNING;
    pthread_cond_broadcast(&pool.progress);
    pthread_mutex_unlock(&pool.lock);
}

/* A worker has no Ruby thread, so the fiber that waits for it makes the call. */
bool
rb_builtin_scheduler_call_with_gvl(void *(*function)(void *), void *data, void **result)
{
    struct job *job = pthread_getspecific(running_job_key);

    if (!job) return false;

    pthread_mutex_lock(&pool.lock);
    job->callback = function;
    job->callback_value = data;
    pool_report(job, JOB_CALLING);
    while (job->state == JOB_CALLING) pthread_cond_wait(&pool.progress, &pool.lock);
    *result = job->callback_value;
    pthread_mutex_unlock(&pool.lock);
    return true;
}

static void
pool_collect_finished(struct scheduler *s)
{
    if (!RUBY_ATOMIC_LOAD(s->has_finished_jobs)) return;

    pthread_mutex_lock(&pool.lock);
    RUBY_ATOMIC_SET(s->has_finished_jobs, 0);
    for (struct job *job; (job = ccan_list_top(&s->finished_jobs, struct job, node)) != NULL;) {
        pool_unlist(job);
        if (job->wait) wait_wake(s, job->wait, WAIT_WOKEN);
    }
    pthread_mutex_unlock(&pool.lock);
}

/* Workers wake the backend, under the lock. */
static void
pool_replace_backend(struct scheduler *s, const struct backend *fresh)
{
    pthread_mutex_lock(&pool.lock);
    backend_close(&s->backend, false);
    s->backend = *fresh;
    pthread_mutex_unlock(&pool.lock);
}
