/* Staying awake for a moment when another thread is about to answer.
 *
 * Waking a sleeping thread takes longer than most work that is handed to one. So
 * if a Ruby thread is in line for the GVL, or a worker has just got a job, the loop
 * first spins. Each spin that is in vain doubles the number of sleeps before the next.
 *
 * To other threads, the GC and extensions it looks like a short sleep: the GVL is
 * released, and nothing of Ruby's is touched. No event is lost, since the sleep
 * that follows finds whatever the spin did not.
 */

#include "scheduler/extra/spin/spin_vm.h"

#define LONGEST_SPIN (100 * RB_HRTIME_PER_USEC)
#define MOST_SPINS_SKIPPED 1024

struct spinning {
    size_t offloads; /* as counted at the last sleep */
    unsigned int skips, skips_left;
    size_t count;
};

static struct attachment spinning_attachment;

static inline struct spinning *
spinning_of(const struct scheduler *s)
{
    return scheduler_state(s, &spinning_attachment);
}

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
    bool new_job = scheduler_counts(s).jobs && spinning_of(s)->offloads != scheduler_counts(s).offloads;

    spinning_of(s)->offloads = scheduler_counts(s).offloads;
    if (!new_job && (rb_thread_alone() || !rb_thread_task_gvl_wanted_p(scheduler_thread(s)))) return false;
    if (!spinning_of(s)->skips_left) return true;

    spinning_of(s)->skips_left--;
    return false;
}

static void
spin_once(struct scheduler *s)
{
    struct spin spin = {scheduler_thread(s), earlier(deadline_after(LONGEST_SPIN), timer_next_deadline(s)), scheduler_counts(s).jobs ? offload_inbox(s) : NULL};

    loop_doze(s, spin_without_gvl, &spin, spin_interrupt, &spin);
    spinning_of(s)->count++;

    if (spin.answered) {
        spinning_of(s)->skips /= 2;
    }
    else {
        if (spinning_of(s)->skips < MOST_SPINS_SKIPPED) spinning_of(s)->skips = spinning_of(s)->skips * 2 + 1;
        spinning_of(s)->skips_left = spinning_of(s)->skips;
    }
}

static void
spin_before_sleep(struct scheduler *s, struct task *unused)
{
    if (!spin_promising_p(s)) return;

    /* Poll first: once the GVL is released, a busy thread may keep it for a whole time slice. */
    loop_hasten_poll(s);
    loop_gather(s);
    if (next_ready_task(s, NULL)) return;

    spin_once(s);
    loop_gather(s);
}

static void
spin_count(const struct scheduler *s, VALUE stats)
{
    rb_hash_aset(stats, ID2SYM(rb_intern("spins")), SIZET2NUM(spinning_of(s)->count));
}

static void
spin_initialize(struct scheduler *s)
{
    scheduler_observe(s, MOMENT_IDLE, spin_before_sleep);
}

static void
Init_scheduler_spin(void)
{
    static const struct module module = {.scheduler_size = sizeof(struct spinning), .initialize = spin_initialize, .count = spin_count};

    spinning_attachment = module_attach(&module);
}
