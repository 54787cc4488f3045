/* The worker threads. The contract is in pool.h. */

#include "ruby/internal/config.h"

#if defined(BUILTIN_SCHEDULER_EPOLL) || defined(BUILTIN_SCHEDULER_KQUEUE)

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

#include "ruby/assert.h"
#include "ruby/atomic.h"
#include "scheduler/pool/pool.h"

#define NANOSECONDS ((uint64_t)1000 * 1000 * 1000)
#define WORKER_IDLE_TIME (5 * NANOSECONDS)
#define WORKER_EXIT_TIME (NANOSECONDS / 10)
#define WORKER_STACK_SIZE ((size_t)1024 * 1024)

/* macOS can only wait by the wall clock. */
#if defined(HAVE_PTHREAD_CONDATTR_SETCLOCK) && !defined(__APPLE__)
# define POOL_CLOCK CLOCK_MONOTONIC
# define condattr_set_clock(attributes) pthread_condattr_setclock(attributes, POOL_CLOCK)
#else
# define POOL_CLOCK CLOCK_REALTIME
# define condattr_set_clock(attributes) ((void)0)
#endif

struct pool_worker {
    struct ccan_list_node node; /* while it is idle */
    pthread_t thread;
    pthread_cond_t signal;      /* it has a job, or an answer */
    struct pool_job *job;
    bool dismissed;             /* rb_pool_make_room joins and frees it */
};

struct pool_inbox {
    struct ccan_list_head jobs;
    rb_atomic_t filled; /* may be read without the lock */
    unsigned int generation;
    void (*wake)(void *);
    void *wake_data;
};

static struct {
    pthread_mutex_t lock;
    pthread_cond_t progress;    /* a job has stopped RUNNING */
    struct ccan_list_head idle; /* the latest first, so that the surplus times out */
    unsigned int generation;    /* counts forks */
    struct timespec gone_by;    /* when the kernel will have let go of the dismissed workers */
    pthread_key_t worker_key;
    int signal;
} pool;

static void
condition_initialize(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;

    pthread_condattr_init(&attributes);
    condattr_set_clock(&attributes);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

static struct timespec
time_after(uint64_t duration)
{
    struct timespec time;

    clock_gettime(POOL_CLOCK, &time);
    duration += time.tv_nsec;
    return (struct timespec){.tv_sec = time.tv_sec + (time_t)(duration / NANOSECONDS), .tv_nsec = (long)(duration % NANOSECONDS)};
}

/* The child has no workers, and one of the parent's may have held the lock. */
void
rb_pool_after_fork(void)
{
    pthread_mutex_init(&pool.lock, NULL);
    condition_initialize(&pool.progress);
    ccan_list_head_init(&pool.idle);
    pool.generation++;
}

int
rb_pool_initialize(int signal)
{
    pool.signal = signal;
    rb_pool_after_fork();
    return pthread_key_create(&pool.worker_key, NULL);
}

/* The inbox_, job_ and worker_ functions need the lock. */

/* Empties an inbox that is new, or holds the jobs of a parent process. */
static void
inbox_refresh(struct pool_inbox *inbox)
{
    if (inbox->generation == pool.generation) return;

    inbox->generation = pool.generation;
    ccan_list_head_init(&inbox->jobs);
    RUBY_ATOMIC_SET(inbox->filled, 0);
}

static void
job_begin(struct pool_job *job, struct pool_worker *worker)
{
    job->state = JOB_RUNNING;
    job->started = job->lost = job->interrupted = job->listed = false;
    job->stopped = 0;
    job->generation = pool.generation;
    job->worker = worker;
    job->result = (void *)-1;
    job->error = EINTR;
}

static void
job_report(struct pool_job *job, enum job_state state)
{
    struct pool_inbox *inbox = job->inbox;

    RUBY_ASSERT(job->state == JOB_RUNNING && !job->listed);
    job->state = state;
    pthread_cond_broadcast(&pool.progress);
    if (!inbox) return;

    inbox_refresh(inbox);
    ccan_list_add_tail(&inbox->jobs, &job->node);
    job->listed = true;
    if (!RUBY_ATOMIC_EXCHANGE(inbox->filled, 1) && inbox->wake) inbox->wake(inbox->wake_data);
}

static void
job_unlist(struct pool_job *job)
{
    if (job->listed) ccan_list_del(&job->node);
    job->listed = false;
}

static void
job_refresh(struct pool_job *job)
{
    if (job->generation == pool.generation) return;

    job->lost |= job->state != JOB_DONE;
    job->state = JOB_DONE;
    job->listed = false;
}

static void
worker_assign(struct pool_worker *worker, struct pool_job *job)
{
    job_begin(job, worker);
    worker->job = job;
    pthread_cond_signal(&worker->signal);
}

/* `outer` is the job that it goes back to, if any. */
static void
worker_run(struct pool_worker *worker, struct pool_job *outer)
{
    struct pool_job *job = worker->job;
    bool detached = job->detached;

    if (!job->interrupted || job->may_call_back) {
        job->started = true;
        pthread_mutex_unlock(&pool.lock);

        errno = 0;
        void *result = job->function(job->data);
        int error = errno;

        pthread_mutex_lock(&pool.lock);
        if (!detached) {
            job->result = result;
            job->error = error;
        }
    }

    worker->job = outer;
    if (!detached) job_report(job, JOB_DONE);
}

/* Returns false if no job has come in time, or it is dismissed. */
static bool
worker_rest(struct pool_worker *worker)
{
    struct timespec end = time_after(WORKER_IDLE_TIME);

    ccan_list_add(&pool.idle, &worker->node);
    while (!worker->job && !worker->dismissed && pthread_cond_timedwait(&worker->signal, &pool.lock, &end) == 0) continue;
    if (!worker->job && !worker->dismissed) ccan_list_del(&worker->node);
    return worker->job;
}

static void
pool_worker_free(struct pool_worker *worker)
{
    pthread_cond_destroy(&worker->signal);
    free(worker);
}

static void *
pool_worker_main(void *argument)
{
    struct pool_worker *worker = argument;

    pthread_setspecific(pool.worker_key, worker);
    pthread_mutex_lock(&pool.lock);
    worker->thread = pthread_self();
    do {
        worker_run(worker, NULL);
    } while (worker_rest(worker));
    pthread_mutex_unlock(&pool.lock);
    if (worker->dismissed) return NULL;

    pthread_detach(pthread_self());
    pool_worker_free(worker);
    return NULL;
}

static int
pool_start_thread(struct pool_worker *worker)
{
    /* These go to the thread that causes them, and blocking them would change what they do (signal(7)). */
    static const int own_signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGPIPE, SIGXFSZ, SIGTTIN, SIGTTOU};
    pthread_attr_t attributes;
    pthread_t thread;
    sigset_t blocked, previous;

    sigfillset(&blocked);
    sigdelset(&blocked, pool.signal);
    for (size_t i = 0; i < sizeof(own_signals) / sizeof(own_signals[0]); i++) sigdelset(&blocked, own_signals[i]);

    int error = pthread_attr_init(&attributes);
    if (error) return error;

    pthread_attr_setstacksize(&attributes, WORKER_STACK_SIZE);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    error = pthread_create(&thread, &attributes, pool_worker_main, worker);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);
    return error;
}

static int
pool_start_worker(struct pool_job *job)
{
    struct pool_worker *worker = calloc(1, sizeof(*worker));

    if (!worker) return ENOMEM;

    condition_initialize(&worker->signal);
    worker->job = job;
    job->worker = worker;

    int error = pool_start_thread(worker);
    if (error) pool_worker_free(worker);
    return error;
}

int
rb_pool_submit(struct pool_job *job)
{
    pthread_mutex_lock(&pool.lock);
    struct pool_worker *worker = ccan_list_pop(&pool.idle, struct pool_worker, node);

    if (worker) worker_assign(worker, job);
    else job_begin(job, NULL);
    pthread_mutex_unlock(&pool.lock);

    return worker ? 0 : pool_start_worker(job);
}

int
rb_pool_submit_within(struct pool_job *job, struct pool_job *outer)
{
    pthread_mutex_lock(&pool.lock);
    job_refresh(outer);

    struct pool_worker *worker = outer->state == JOB_CALLING && outer->worker->job == outer ? outer->worker : NULL;
    if (worker) worker_assign(worker, job);
    pthread_mutex_unlock(&pool.lock);

    return worker ? 0 : rb_pool_submit(job);
}

void
rb_pool_expect(struct pool_job *job)
{
    pthread_mutex_lock(&pool.lock);
    job_begin(job, NULL);
    pthread_mutex_unlock(&pool.lock);
}

void
rb_pool_fulfil(struct pool_job *job)
{
    pthread_mutex_lock(&pool.lock);
    job_report(job, JOB_DONE);
    pthread_mutex_unlock(&pool.lock);
}

void
rb_pool_stop(struct pool_job *job)
{
    RUBY_ATOMIC_SET(job->stopped, 1);
}

void
rb_pool_interrupt(struct pool_job *job)
{
    pthread_mutex_lock(&pool.lock);
    job_refresh(job);
    rb_pool_stop(job);
    job->interrupted = true;
    if (job->state == JOB_RUNNING && job->started) pthread_kill(job->worker->thread, pool.signal);
    pthread_mutex_unlock(&pool.lock);
}

enum job_state
rb_pool_state(struct pool_job *job, uint64_t patience)
{
    pthread_mutex_lock(&pool.lock);
    job_refresh(job);
    if (patience) {
        struct timespec end = time_after(patience);

        while (job->state == JOB_RUNNING && pthread_cond_timedwait(&pool.progress, &pool.lock, &end) == 0) continue;
    }

    enum job_state state = job->state;
    job_unlist(job);
    pthread_mutex_unlock(&pool.lock);
    return state;
}

struct pool_job *
rb_pool_current_job(void)
{
    const struct pool_worker *worker = pthread_getspecific(pool.worker_key);

    return worker ? worker->job : NULL;
}

bool
rb_pool_stopped_p(struct pool_job *job)
{
    return RUBY_ATOMIC_LOAD(job->stopped);
}

bool
rb_pool_call_back(void *(*function)(void *), void *data, void **result)
{
    struct pool_worker *worker = pthread_getspecific(pool.worker_key);

    if (!worker) return false;

    pthread_mutex_lock(&pool.lock);
    struct pool_job *job = worker->job;

    RUBY_ASSERT(!job->detached);
    job->callback = function;
    job->callback_value = data;
    job_report(job, JOB_CALLING);
    while (job->state == JOB_CALLING) {
        if (worker->job == job) pthread_cond_wait(&worker->signal, &pool.lock);
        if (worker->job != job) worker_run(worker, job);
    }
    *result = job->callback_value;
    pthread_mutex_unlock(&pool.lock);
    return true;
}

void
rb_pool_answer(struct pool_job *job, void *result)
{
    pthread_mutex_lock(&pool.lock);
    job_refresh(job);
    if (job->state == JOB_CALLING) {
        job_unlist(job);
        RUBY_ATOMIC_SET(job->stopped, 0);
        job->callback_value = result;
        job->state = JOB_RUNNING;
        pthread_cond_signal(&job->worker->signal);
    }
    pthread_mutex_unlock(&pool.lock);
}

struct pool_inbox *
rb_pool_inbox_new(void)
{
    struct pool_inbox *inbox = calloc(1, sizeof(*inbox));

    if (inbox) rb_pool_inbox_notify(inbox, NULL, NULL);
    return inbox;
}

void
rb_pool_inbox_free(struct pool_inbox *inbox)
{
    free(inbox);
}

void
rb_pool_inbox_notify(struct pool_inbox *inbox, void (*wake)(void *), void *data)
{
    pthread_mutex_lock(&pool.lock);
    inbox_refresh(inbox);
    inbox->wake = wake;
    inbox->wake_data = data;
    pthread_mutex_unlock(&pool.lock);
}

bool
rb_pool_inbox_filled_p(struct pool_inbox *inbox)
{
    return RUBY_ATOMIC_LOAD(inbox->filled);
}

void
rb_pool_inbox_collect(struct pool_inbox *inbox, void (*receive)(struct pool_job *))
{
    if (!RUBY_ATOMIC_LOAD(inbox->filled)) return;

    pthread_mutex_lock(&pool.lock);
    inbox_refresh(inbox);
    RUBY_ATOMIC_SET(inbox->filled, 0);
    for (struct pool_job *job; (job = ccan_list_top(&inbox->jobs, struct pool_job, node)) != NULL;) {
        job_unlist(job);
        receive(job);
    }
    pthread_mutex_unlock(&pool.lock);
}

bool
rb_pool_make_room(bool refused)
{
    struct ccan_list_head dismissed;
    struct pool_worker *worker;

    if (!pool.generation) return false; /* Ruby is still starting */

    ccan_list_head_init(&dismissed);
    pthread_mutex_lock(&pool.lock);
    if (!ccan_list_empty(&pool.idle)) pool.gone_by = time_after(WORKER_EXIT_TIME);
    ccan_list_append_list(&dismissed, &pool.idle);
    ccan_list_for_each(&dismissed, worker, node) {
        worker->dismissed = true;
        pthread_cond_signal(&worker->signal);
    }
    struct timespec end = pool.gone_by;
    pthread_mutex_unlock(&pool.lock);

    /* Wait for them: an ending thread holds locks of the C library, and the caller may be about to fork. */
    bool ended = !ccan_list_empty(&dismissed);
    while ((worker = ccan_list_pop(&dismissed, struct pool_worker, node)) != NULL) {
        pthread_join(worker->thread, NULL);
        pool_worker_free(worker);
    }
    if (ended || !refused) return ended;

    /* The kernel counts a thread for a moment after it has been joined, so a later try may still succeed. */
    struct timespec now = time_after(0);
    if (now.tv_sec > end.tv_sec || (now.tv_sec == end.tv_sec && now.tv_nsec >= end.tv_nsec)) return false;

    nanosleep(&(struct timespec){.tv_nsec = WORKER_EXIT_TIME / 100}, NULL);
    return true;
}

#endif
