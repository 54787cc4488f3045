/* Parking a read without the try that would fail.
 *
 * A fiber that has just sent a request or a reply seldom has an answer yet, so a third
 * of its system calls would be in vain. Once a descriptor's tries keep failing, they
 * are left out.
 *
 * A wrong guess loses nothing. No byte has left the kernel, and the next poll reports it,
 * as it would the end of the stream or an error. The read has its place in line, so no
 * later one passes it. To other fibers, threads, the GC and C extensions, this is a read
 * whose bytes came a moment later. It is done only where the fiber could lose its turn
 * anyway, and only while others are ready to run, so a lone connection is never delayed.
 */

/* So many tries in a row must have failed. */
#define FAILURES_TO_SKIP 3

/* Then this many are skipped between two that are made, in case the peer has begun to stream. */
#define SKIPS_PER_TRY 31

struct skipping {
    rb_darray(unsigned char) streaks; /* by descriptor: its failed tries, and then its skipped ones too */
    size_t count;
};

static struct attachment skipping_attachment;

static inline struct skipping *
skipping_of(const struct scheduler *s)
{
    return scheduler_state(s, &skipping_attachment);
}

static bool
skip_try_futile_p(struct scheduler *s, int fd)
{
    struct skipping *skipping = skipping_of(s);

    while (UNLIKELY(rb_darray_size(skipping->streaks) <= (size_t)fd)) rb_darray_append(&skipping->streaks, 0);

    unsigned char *streak = rb_darray_ref(skipping->streaks, fd);
    if (*streak < FAILURES_TO_SKIP || *streak == FAILURES_TO_SKIP + SKIPS_PER_TRY) return false;

    /* An aborting scheduler kills a task at any wait. */
    if (!next_ready_task(s, NULL) || !task_may_switch_p(s, AFTER_A_TURN) || scheduler_aborting_p(s)) return false;

    ++*streak;
    skipping->count++;
    return true;
}

static void
skip_try_note(struct scheduler *s, int fd, bool failed)
{
    unsigned char *streak = rb_darray_ref(skipping_of(s)->streaks, fd);

    *streak = !failed ? 0 : *streak < FAILURES_TO_SKIP ? *streak + 1 : FAILURES_TO_SKIP;
}

static void
skip_try_free(struct scheduler *s, struct task *unused)
{
    rb_darray_free(skipping_of(s)->streaks);
}

static size_t
skip_try_memsize(const struct scheduler *s)
{
    return rb_darray_capa(skipping_of(s)->streaks);
}

static void
skip_try_count(const struct scheduler *s, VALUE stats)
{
    rb_hash_aset(stats, ID2SYM(rb_intern("skipped_tries")), SIZET2NUM(skipping_of(s)->count));
}

static void
skip_try_initialize(struct scheduler *s)
{
    scheduler_observe(s, MOMENT_FREED, skip_try_free);
}

static void
Init_scheduler_skip_try(void)
{
    static const struct read_advisor advisor = {skip_try_futile_p, skip_try_note};
    static const struct module module = {
        .scheduler_size = sizeof(struct skipping),
        .initialize = skip_try_initialize,
        .memsize = skip_try_memsize,
        .count = skip_try_count,
    };

    skipping_attachment = module_attach(&module);
    operation_set_advisor(&advisor);
}
