#ifndef SCHEDULER_POOL_H
#define SCHEDULER_POOL_H
/* Native threads that make blocking calls, shared by the whole process. This
 * layer knows nothing of fibers or Ruby objects, and needs no GVL.
 *
 * Any job may wait for the outside world, and so for another job. Therefore
 * none ever queues: it gets an idle worker or a new one, or is refused. Workers
 * end when they have been idle for a while, and never delay exit.
 *
 *    submit or expect --> RUNNING --> DONE
 *                          |   ^
 *        rb_pool_call_back v   | rb_pool_answer
 *                         CALLING
 *
 * A job goes to its inbox when it becomes CALLING or DONE. Once rb_pool_state
 * has said DONE, the pool has no more use for its memory.
 */

#include <stdbool.h>
#include <stdint.h>

#include "ccan/list/list.h"
#include "ruby/atomic.h"

struct pool_inbox;
struct pool_worker;

enum job_state {
    JOB_RUNNING,
    JOB_CALLING,
    JOB_DONE,
};

struct pool_job { /* NOLINT(clang-analyzer-optin.performance.Padding): grouped by who may read them */
    void *(*function)(void *);
    void *data;
    struct pool_inbox *inbox; /* or NULL */
    bool detached;            /* `function` frees the job, and nobody waits for it */
    bool may_call_back;       /* it is any C function, which has no way to fail, so it starts even if interrupted */

    /* To be read when it is DONE. One that was interrupted before it started fails with EINTR. */
    bool started;
    bool lost; /* this is a forked child, and the parent has the worker */
    int error;
    void *result;

    /* To be read when it is CALLING. */
    void *(*callback)(void *);
    void *callback_value;

    /* The pool's own, under its lock. */
    enum job_state state;
    unsigned int generation;
    struct pool_worker *worker;
    struct ccan_list_node node;
    rb_atomic_t stopped; /* may be read without the lock */
    bool interrupted, listed;
};

/* Returns 0 or an errno. Workers are interrupted with `signal`, whose handler must do nothing. */
int rb_pool_initialize(int signal);

/* In a forked child. The parent's jobs are then DONE, with EINTR. */
void rb_pool_after_fork(void);

/* Returns 0, or an errno if no thread could be started. */
int rb_pool_submit(struct pool_job *job);

/* The same, but if `outer` is CALLING, the job runs on its worker, and so may take the locks that `outer` holds. */
int rb_pool_submit_within(struct pool_job *job, struct pool_job *outer);

/* For a job that has no worker of its own: it is RUNNING from the first call to the second. */
void rb_pool_expect(struct pool_job *job);
void rb_pool_fulfil(struct pool_job *job);

/* Asks the job to stop. This only sets a flag, until the next answer. The job may read it with
 * rb_pool_stopped_p, also in a signal handler. */
void rb_pool_stop(struct pool_job *job);
bool rb_pool_stopped_p(struct pool_job *job);

/* As rb_pool_stop, and makes the job's system call fail with EINTR. The signal may come
 * just before that call, so repeat this until the job is DONE. */
void rb_pool_interrupt(struct pool_job *job);

/* Waits up to `patience` nanoseconds for the job to stop RUNNING, and takes it from its inbox. */
enum job_state rb_pool_state(struct pool_job *job, uint64_t patience);

/* NULL unless the caller is a worker. */
struct pool_job *rb_pool_current_job(void);

/* On a worker: makes the job CALLING, and waits until its owner has called `function` and
 * passed the result to rb_pool_answer. Returns false on any other thread. */
bool rb_pool_call_back(void *(*function)(void *), void *data, void **result);
void rb_pool_answer(struct pool_job *job, void *result);

/* NULL if there is no memory. No job may be under way when it is freed. */
struct pool_inbox *rb_pool_inbox_new(void);
void rb_pool_inbox_free(struct pool_inbox *inbox);

/* `wake`, which may be NULL, is called when the inbox stops being empty. Once this
 * returns, no call of the previous `wake` is under way, so its data may be freed. */
void rb_pool_inbox_notify(struct pool_inbox *inbox, void (*wake)(void *), void *data);

bool rb_pool_inbox_filled_p(struct pool_inbox *inbox);

/* Empties the inbox. `receive` runs under the pool's lock. */
void rb_pool_inbox_collect(struct pool_inbox *inbox, void (*receive)(struct pool_job *));

/* Ends the idle workers, which count against the limit on processes. If the caller
 * has just been `refused` a thread or a process, returns whether to try again. */
bool rb_pool_make_room(bool refused);

#endif /* SCHEDULER_POOL_H */
