/* Making a round's reads of sockets in one system call, and its replies in another.
 *
 * epoll still tells what is ready. reads.c and writes.c each say why they are safe.
 * Where ring.c gets no ring, or with few tasks ready, every call is made by itself.
 */

#include "scheduler/extra/batch/batch_vm.h"

#if defined(__linux__) && defined(__has_include)
# if __has_include(<linux/io_uring.h>)
#  include <linux/io_uring.h>
# endif
#endif

#define RING_SIZE 64

/* Fewer calls are cheaper one by one. */
#define SMALLEST_BATCH 4

/* The writes that wait for the next flush. */
struct outbox {
    pthread_mutex_t lock; /* for all but `courier`, which only the scheduler's thread touches */
    struct reply *replies[RING_SIZE];
    unsigned int count;
    unsigned int flushes;
    bool attended; /* the courier is looking after it */
    struct pool_job courier;
};

struct batching {
    /* The last read of a batch that was taken, and the scheduler's count of switches then. */
    int reply_fd;
    size_t reply_switches;

    struct outbox outbox;
    size_t read_count, write_count;
};

static struct attachment batching_attachment;

static inline struct batching *
batching_of(const struct scheduler *s)
{
    return scheduler_state(s, &batching_attachment);
}

static void
batch_count(const struct scheduler *s, VALUE stats)
{
    rb_hash_aset(stats, ID2SYM(rb_intern("batched_reads")), SIZET2NUM(batching_of(s)->read_count));
    rb_hash_aset(stats, ID2SYM(rb_intern("batched_writes")), SIZET2NUM(batching_of(s)->write_count));
}

#ifdef IORING_SETUP_DEFER_TASKRUN
# include "scheduler/extra/batch/ring.c"
# include "scheduler/extra/batch/reads.c"
# include "scheduler/extra/batch/writes.c"
#endif

/* Comes before shutdown(2), and before a call that drops the other tasks: daemon, exec and exit!. */
void
rb_builtin_scheduler_send_replies(void)
{
#ifdef IORING_SETUP_DEFER_TASKRUN
    if (current_scheduler()) batch_settle(current_scheduler());
#endif
}

static void
Init_scheduler_batch(void)
{
    static struct module module = {.scheduler_size = sizeof(struct batching), .count = batch_count};

#ifdef IORING_SETUP_DEFER_TASKRUN
    static const struct call_server server = {batch_read, batch_served, batch_put_back, batch_wants_write_p, batch_write, batch_settle};

    if (pthread_key_create(&ring_key, ring_free) == 0) {
        id_sysread = rb_intern_const("sysread");
        module.initialize = outbox_initialize;
        module.after_fork = ring_after_fork;
        transfer_set_server(&server);
        plain_checkpoint = scheduler_hooks()->checkpoint;
        scheduler_hooks()->checkpoint = batch_checkpoint;
    }
#endif
    batching_attachment = module_attach(&module);
}
