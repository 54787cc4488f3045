/* Staying awake for a moment when another thread is about to answer.
 *
 * Waking a sleeping thread takes longer than most work that is handed to one. So
 * if a Ruby thread is in line for the GVL, or a worker has just got a job, the loop
 * first spins. Each spin that is in vain doubles the number of sleeps before the next.
 *
 * To other threads, the GC and extensions it is a short sleep: the GVL is released,
 * nothing of Ruby's is touched, and whatever would end the sleep ends the spin or
 * is found by the sleep that follows.
 */

#define LONGEST_SPIN (100 * RB_HRTIME_PER_USEC)
#define MOST_SPINS_SKIPPED 1024

struct spin {
    rb_thread_t *thread;
    rb_hrtime_t end;
    struct pool_inbox *inbox; /* NULL if no job is under way */
    rb_atomic_t interrupted;
    bool answered;
};

static void
spin_interrupt(void *argument)
{
    struct spin *spin = argument;

    RUBY_ATOMIC_SET(spin->interrupted, 1);
}

static VALUE
spin_without_gvl(void *argument)
{
    struct spin *spin = argument;

    do {
        bool called = RUBY_ATOMIC_LOAD(spin->interrupted) || (spin->inbox && rb_pool_inbox_filled_p(spin->inbox));

        spin->answered = called && rb_thread_task_gvl_free_p(spin->thread);
    } while (!spin->answered && rb_hrtime_now() < spin->end);
    return Qnil;
}

static bool
spin_promising_p(struct scheduler *s)
{
    bool new_job = s->job_count && s->spin.offloads != s->stats.offloads;

    s->spin.offloads = s->stats.offloads;
    if (!new_job && (rb_thread_alone() || !rb_thread_task_gvl_wanted_p(s->thread))) return false;
    if (!s->spin.skips_left) return true;

    s->spin.skips_left--;
    return false;
}

static void
spin_once(struct scheduler *s)
{
    struct spin spin = {s->thread, earlier(deadline_after(LONGEST_SPIN), timer_next_deadline(s)), s->job_count ? s->inbox : NULL};

    s->sleeping = true;
    rb_thread_task_without_gvl(spin_without_gvl, &spin, spin_interrupt, &spin, true);
    s->sleeping = false;

    if (spin.answered) {
        s->spin.skips /= 2;
    }
    else {
        if (s->spin.skips < MOST_SPINS_SKIPPED) s->spin.skips = s->spin.skips * 2 + 1;
        s->spin.skips_left = s->spin.skips;
    }
}

/* Returns false if it has done nothing, and the loop is to sleep. */
static bool
spin_before_sleep(struct scheduler *s)
{
    if (!spin_promising_p(s)) return false;

    /* Poll first: once the GVL is released, a busy thread may keep it for a whole time slice. */
    s->next_poll = 0;
    loop_gather(s);
    if (s->ready_count) return true;

    spin_once(s);
    loop_gather(s);
    return true;
}
