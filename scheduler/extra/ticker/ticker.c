/* The worker behind ticker.h. It rests while the scheduler sleeps. */

#include "scheduler/extra/ticker/ticker.h"
#include "scheduler/extra/ticker/ticker_vm.h"

#define SHORTEST_TICK (50 * RB_HRTIME_PER_USEC)

struct ticker {
    struct pool_job job;
    bool started;
    rb_hrtime_t since; /* when the current run began */

    /* Changed only while the worker is stopped. */
    rb_thread_t *thread;
    struct ccan_list_head clients;

    /* Shared with the worker. */
    rb_atomic_t run; /* odd while a task runs */
    rb_atomic_t in_main, asleep, resting, quitting;
    pthread_mutex_t lock;
    pthread_cond_t roused;
};

/* What the worker keeps between ticks. */
struct ticking {
    struct ticker *ticker;
    rb_atomic_t run;
    rb_hrtime_t first_seen;
    int idle_count;
    bool wakes;
};

static struct attachment ticker_attachment;

static inline struct ticker *
ticker_of(const struct scheduler *s)
{
    return scheduler_state(s, &ticker_attachment);
}

/* Tells the current run from others. 0 between runs. */
static inline rb_atomic_t
ticker_run(const struct scheduler *s)
{
    return ticker_of(s)->run & 1 ? ticker_of(s)->run : 0;
}

static inline rb_hrtime_t
ticker_run_time(const struct scheduler *s)
{
    return ticker_run(s) ? rb_hrtime_now() - ticker_of(s)->since : 0;
}

static void
ticker_tick(void *argument)
{
    struct ticking *ticking = argument;
    struct ticker *ticker = ticking->ticker;
    struct ticker_client *client;
    rb_atomic_t run = RUBY_ATOMIC_LOAD(ticker->run);
    rb_hrtime_t now = rb_hrtime_now();
    bool same = run == ticking->run;

    ticking->idle_count = same && RUBY_ATOMIC_LOAD(ticker->asleep) ? ticking->idle_count + 1 : 0;
    ticking->run = run;
    if (!same) ticking->first_seen = now;

    struct tick tick = {ticker->thread, same && run & 1, RUBY_ATOMIC_LOAD(ticker->in_main), now - ticking->first_seen};

    ticking->wakes = false;
    ccan_list_for_each(&ticker->clients, client, node) ticking->wakes |= client->tick(client, &tick);
}

/* No wake-up is lost: ticker_awake clears `asleep` before it reads `resting`, and this does the reverse. */
static void
ticker_rest(struct ticker *ticker)
{
    pthread_mutex_lock(&ticker->lock);
    RUBY_ATOMIC_SET(ticker->resting, 1);
    while (RUBY_ATOMIC_LOAD(ticker->resting) && RUBY_ATOMIC_LOAD(ticker->asleep) && !RUBY_ATOMIC_LOAD(ticker->quitting)) {
        pthread_cond_wait(&ticker->roused, &ticker->lock);
    }
    RUBY_ATOMIC_SET(ticker->resting, 0);
    pthread_mutex_unlock(&ticker->lock);
}

static void
ticker_rouse(struct ticker *ticker)
{
    if (!RUBY_ATOMIC_LOAD(ticker->resting)) return;

    pthread_mutex_lock(&ticker->lock);
    RUBY_ATOMIC_SET(ticker->resting, 0);
    pthread_cond_signal(&ticker->roused);
    pthread_mutex_unlock(&ticker->lock);
}

static void *
ticker_work(void *argument)
{
    struct ticker *ticker = argument;
    struct ticking ticking = {.ticker = ticker, .run = RUBY_ATOMIC_LOAD(ticker->run) - 1};
    const struct ticker_client *client;
    rb_hrtime_t interval = RB_HRTIME_PER_SEC;
    struct timespec pause;

    ccan_list_for_each(&ticker->clients, client, node) interval = earlier(interval, client->period / TICKS_PER_PERIOD);
    if (interval < SHORTEST_TICK) interval = SHORTEST_TICK;

    while (!RUBY_ATOMIC_LOAD(ticker->quitting)) {
        rb_fiber_task_peek(ticker_tick, &ticking);
        if (ticking.wakes) rb_thread_task_unblock(ticker->thread);
        if (ticking.idle_count < 2) nanosleep(rb_hrtime2timespec(&pause, &interval), NULL);
        else ticker_rest(ticker);
    }
    return NULL;
}

static void
ticker_awake(struct scheduler *s, struct task *unused)
{
    struct ticker *ticker = ticker_of(s);

    if (RUBY_ATOMIC_LOAD(ticker->asleep)) RUBY_ATOMIC_SET(ticker->asleep, 0);
    ticker_rouse(ticker);
}

static void
ticker_running(struct scheduler *s, struct task *task)
{
    struct ticker *ticker = ticker_of(s);

    ticker->since = rb_hrtime_now();
    if (ticker->in_main != task_main_p(task)) RUBY_ATOMIC_SET(ticker->in_main, task_main_p(task));
    RUBY_ATOMIC_ADD(ticker->run, 1 + (ticker->run & 1));
    ticker_awake(s, NULL);
}

static void
ticker_pausing(struct scheduler *s, struct task *task)
{
    if (ticker_of(s)->run & 1) RUBY_ATOMIC_INC(ticker_of(s)->run);
}

static void
ticker_sleeping(struct scheduler *s, struct task *task)
{
    RUBY_ATOMIC_SET(ticker_of(s)->asleep, 1);
}

/* Its clients start to observe after this, and so are told of a pause while the run still counts. */
static void
ticker_observe(struct scheduler *s, void (*change)(struct scheduler *, enum moment, observer_t *))
{
    change(s, MOMENT_RUNNING, ticker_running);
    change(s, MOMENT_PAUSING, ticker_pausing);
    change(s, MOMENT_SLEEPING, ticker_sleeping);
    change(s, MOMENT_AWAKE, ticker_awake);
}

static void
ticker_stop(struct scheduler *s, struct task *unused)
{
    struct ticker *ticker = ticker_of(s);

    RUBY_ATOMIC_SET(ticker->quitting, 1);
    while (ticker->started && rb_pool_state(&ticker->job, SHORTEST_TICK) != JOB_DONE) {
        ticker_rouse(ticker);
        rb_pool_interrupt(&ticker->job);
    }
    ticker->started = false;
}

/* Returns 0, or an errno if there is no worker. */
static int
ticker_start(struct scheduler *s)
{
    struct ticker *ticker = ticker_of(s);

    if (!scheduler_installed_p(s) || ccan_list_empty(&ticker->clients)) return 0;

    VM_ASSERT(!ticker->started);
    ticker->thread = scheduler_thread(s);
    ticker->resting = ticker->quitting = 0;
    ticker->asleep = scheduler_sleeping_p(s);
    ticker_pausing(s, NULL);
    if (!task_wait(current_task(s))) ticker_running(s, current_task(s));
    ticker->job = (struct pool_job){.function = ticker_work, .data = ticker};

    int error = rb_pool_submit(&ticker->job);
    ticker->started = !error;
    return error;
}

/* A `period` of 0 turns the client off. So does the lack of a worker, which raises. */
static void
ticker_set(struct scheduler *s, struct ticker_client *client, rb_hrtime_t period)
{
    struct ticker *ticker = ticker_of(s);

    ticker_stop(s, NULL);
    if (ccan_list_empty(&ticker->clients)) ticker_observe(s, scheduler_observe);
    if (client->period) ccan_list_del(&client->node);
    if ((client->period = period) != 0) ccan_list_add(&ticker->clients, &client->node);
    if (ccan_list_empty(&ticker->clients)) ticker_observe(s, scheduler_ignore);

    int error = ticker_start(s);
    if (!error || !period) return;

    ticker_set(s, client, 0);
    offload_refuse(error);
}

static void
ticker_installed(struct scheduler *s, struct task *unused)
{
    ticker_start(s);
}

static void
ticker_reset_lock(struct scheduler *s, struct task *unused)
{
    pthread_mutex_init(&ticker_of(s)->lock, NULL);
    pthread_cond_init(&ticker_of(s)->roused, NULL);
}

static void
ticker_freed(struct scheduler *s, struct task *unused)
{
    ticker_stop(s, NULL);
    pthread_mutex_destroy(&ticker_of(s)->lock);
    pthread_cond_destroy(&ticker_of(s)->roused);
}

static void
ticker_initialize(struct scheduler *s)
{
    ccan_list_head_init(&ticker_of(s)->clients);
    ticker_reset_lock(s, NULL);
    scheduler_observe(s, MOMENT_INSTALLED, ticker_installed);
    scheduler_observe(s, MOMENT_REMOVED, ticker_stop);
    scheduler_observe(s, MOMENT_FORKED, ticker_reset_lock);
    scheduler_observe(s, MOMENT_FREED, ticker_freed);
}

static void
Init_scheduler_ticker(void)
{
    static const struct module module = {
        .scheduler_size = sizeof(struct ticker),
        .initialize = ticker_initialize,
        .after_fork = rb_fiber_task_forget_peeks,
    };

    ticker_attachment = module_attach(&module);
}
