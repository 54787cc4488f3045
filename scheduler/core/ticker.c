/* Noticing that one task has been running for long.
 *
 * A worker watches a counter of runs. When it stands still, the worker makes the
 * thread check for interrupts, and the thread looks at the clock. So even a task
 * that never waits again is found. The worker rests while there is nothing to watch.
 */

#define TICKS_PER_PERIOD 4
#define SHORTEST_TICK (50 * RB_HRTIME_PER_USEC)

struct ticker {
    struct pool_job job;
    rb_thread_t *thread;
    bool started;

    /* Changed only while the worker is stopped. 0 is off. */
    rb_hrtime_t alarm; /* for `on_alarm` */
    rb_hrtime_t slice;
    void (*on_alarm)(struct scheduler *, rb_hrtime_t held);

    rb_hrtime_t since; /* when the current run began */
    bool alarmed;

    /* core/slice.c */
    struct ccan_list_head spent; /* of struct waiter: those that have used up a slice */
    rb_hrtime_t spent_due;       /* when the first of them goes on, whoever else is ready */
    const struct task *resumed;  /* the last of them to go on; only compared */
    const void *c_frame;         /* the outermost one in which the slice's end has been put off */
    int c_frame_checks;
    bool put_off;                /* in the check that is under way */

    /* Shared with the worker. */
    rb_atomic_t run; /* odd while a task runs */
    rb_atomic_t asleep, resting, quitting;
    pthread_mutex_t lock;
    pthread_cond_t roused;
};

/* What the worker keeps between ticks. */
struct tick {
    struct ticker *ticker;
    rb_atomic_t run;
    rb_hrtime_t first_seen;
    bool alarmed;
    bool unblocks; /* the thread is to be woken after this tick */
    int idle_count;

    /* core/slice.c */
    const void *gvl_holder;
    int gvl_ticks;

};

#include "scheduler/core/slice.c"

static bool
ticker_idle_p(struct ticker *ticker)
{
    return ticker->slice ? RUBY_ATOMIC_LOAD(ticker->asleep) : !(RUBY_ATOMIC_LOAD(ticker->run) & 1);
}

static void
ticker_tick(void *argument)
{
    struct tick *tick = argument;
    struct ticker *ticker = tick->ticker;
    rb_atomic_t run = RUBY_ATOMIC_LOAD(ticker->run);
    bool same = run == tick->run;

    tick->idle_count = same && ticker_idle_p(ticker) ? tick->idle_count + 1 : 0;
    if (ticker->slice) slice_tick(tick, same && run & 1); /* core/slice.c */
    if (!same) {
        tick->run = run;
        tick->first_seen = rb_hrtime_now();
        tick->alarmed = false;
    }
    else if (run & 1 && ticker->alarm && !tick->alarmed && rb_hrtime_now() - tick->first_seen > ticker->alarm) {
        tick->alarmed = tick->unblocks = true;
        RUBY_VM_SET_INTERRUPT(VM_RUNNING(ticker->thread));
    }
}

/* Whoever ends the idleness has either seen `resting`, or is seen here. */
static void
ticker_rest(struct ticker *ticker)
{
    pthread_mutex_lock(&ticker->lock);
    RUBY_ATOMIC_SET(ticker->resting, 1);
    while (RUBY_ATOMIC_LOAD(ticker->resting) && ticker_idle_p(ticker) && !RUBY_ATOMIC_LOAD(ticker->quitting)) {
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
    struct tick tick = {.ticker = ticker, .run = RUBY_ATOMIC_LOAD(ticker->run) - 1};
    rb_hrtime_t period = earlier(ticker->alarm ? ticker->alarm : RB_HRTIME_MAX, ticker->slice ? ticker->slice : RB_HRTIME_MAX);
    rb_hrtime_t interval = period / TICKS_PER_PERIOD < SHORTEST_TICK ? SHORTEST_TICK : earlier(period / TICKS_PER_PERIOD, RB_HRTIME_PER_SEC);
    struct timespec pause;

    while (!RUBY_ATOMIC_LOAD(ticker->quitting)) {
        rb_fiber_task_peek(ticker_tick, &tick);
        if (tick.unblocks) rb_thread_task_unblock(ticker->thread); /* it may be asleep in a blocking fiber */
        tick.unblocks = false;
        if (tick.idle_count < 2) nanosleep(rb_hrtime2timespec(&pause, &interval), NULL);
        else ticker_rest(ticker);
    }
    return NULL;
}

static void
ticker_check(struct scheduler *s, struct ticker *ticker)
{
    if (!ticker->alarm || ticker->alarmed || !(ticker->run & 1) || s->current == &s->main) return;

    rb_hrtime_t held = rb_hrtime_now() - ticker->since;
    if (held <= ticker->alarm) return;

    ticker->alarmed = true;
    ticker->on_alarm(s, held);
}

static void
ticker_observe(struct scheduler *s, enum observation observation)
{
    struct ticker *ticker = s->ticker;

    switch (observation) {
      case OBSERVE_RUNNING:
        if (s->current == &s->main && !ticker->slice) break;
        ticker->since = rb_hrtime_now();
        ticker->alarmed = false;
        ticker->c_frame = NULL; /* core/slice.c */
        RUBY_ATOMIC_ADD(ticker->run, 1 + (ticker->run & 1));
        /* fall through */
      case OBSERVE_AWAKE:
        if (RUBY_ATOMIC_LOAD(ticker->asleep)) RUBY_ATOMIC_SET(ticker->asleep, 0);
        if (!ticker_idle_p(ticker)) ticker_rouse(ticker);
        break;
      case OBSERVE_PAUSING:
        ticker_check(s, ticker);
        if (ticker->run & 1) RUBY_ATOMIC_INC(ticker->run);
        break;
      case OBSERVE_INTERRUPT:
      case OBSERVE_BLOCKING_INTERRUPT:
        ticker_check(s, ticker);
        slice_check(s, ticker, observation == OBSERVE_BLOCKING_INTERRUPT); /* core/slice.c */
        break;
      case OBSERVE_ROUND:
        slice_promote(s, ticker); /* core/slice.c */
        break;
      case OBSERVE_SLEEPING:
        RUBY_ATOMIC_SET(ticker->asleep, 1);
        break;
    }
}

static void
ticker_stop(struct scheduler *s, bool forked)
{
    struct ticker *ticker = s->ticker;

    if (!ticker) return;

    if (forked) {
        pthread_mutex_init(&ticker->lock, NULL);
        pthread_cond_init(&ticker->roused, NULL);
        ccan_list_head_init(&ticker->spent); /* core/slice.c */
    }
    s->observer = NULL;
    s->punctual = false; /* core/slice.c */
    RUBY_ATOMIC_SET(ticker->quitting, 1);
    while (ticker->started && rb_pool_state(&ticker->job, SHORTEST_TICK) != JOB_DONE) {
        ticker_rouse(ticker);
        rb_pool_interrupt(&ticker->job);
    }
    ticker->started = false;
    line_disband(&ticker->spent, true); /* core/slice.c */
}

/* Returns 0, or an errno if there is no worker. */
static int
ticker_start(struct scheduler *s)
{
    struct ticker *ticker = s->ticker;

    if (!ticker || !s->backend || !(ticker->alarm || ticker->slice)) return 0;

    VM_ASSERT(!ticker->started);
    ticker->thread = s->thread;
    ticker->run = ticker->resting = ticker->quitting = 0;
    ticker->asleep = s->sleeping;
    ticker->job = (struct pool_job){.function = ticker_work, .data = ticker};

    int error = rb_pool_submit(&ticker->job);
    if (error) return error;

    ticker->started = true;
    s->observer = ticker_observe;
    s->punctual = ticker->slice; /* core/slice.c */
    if (!s->current->wait) observe(s, OBSERVE_RUNNING);
    return 0;
}

static struct ticker *
ticker_get(struct scheduler *s)
{
    if (s->ticker) return s->ticker;

    s->ticker = ZALLOC(struct ticker);
    ccan_list_head_init(&s->ticker->spent); /* core/slice.c */
    pthread_mutex_init(&s->ticker->lock, NULL);
    pthread_cond_init(&s->ticker->roused, NULL);
    return s->ticker;
}

/* `period` is its `alarm` or its `slice`. */
static void
ticker_set(struct scheduler *s, rb_hrtime_t *period, rb_hrtime_t value)
{
    ticker_stop(s, false);
    *period = value;

    int error = ticker_start(s);
    if (!error) return;

    *period = 0;
    offload_refuse(error);
}

static void
ticker_free(struct scheduler *s)
{
    if (!s->ticker) return;

    ticker_stop(s, false);
    pthread_mutex_destroy(&s->ticker->lock);
    pthread_cond_destroy(&s->ticker->roused);
    xfree(s->ticker);
}
