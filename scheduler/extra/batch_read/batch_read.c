/* Making the reads of a round in one system call.
 *
 * The first task that is woken to read also reads for those that are ready behind it.
 * Each socket's bytes go into its IO's read buffer, and no more than its task has asked for.
 *
 * That is safe because the batch holds nothing afterwards. Every buffered read of any
 * fiber or thread looks there first, so the bytes stay in order, and outlast a kill or an
 * exception. During the call the GVL is held, no Ruby code runs, and no thread is in a call on
 * the socket. Only the end of the stream or an error is kept for the task, and is lost if that
 * is killed first. So it is for a thread, whose read returns before it has the GVL again.
 *
 * sysread, recv and IO::Buffer do not look at the read buffer, and make their own calls.
 */

#include "scheduler/extra/batch_read/batch_read_vm.h"

#if defined(__linux__) && defined(__has_include)
# if __has_include(<linux/io_uring.h>)
#  include <linux/io_uring.h>
# endif
#endif

struct batching {
    rb_darray(bool) ahead; /* by descriptor: its read buffer may hold bytes of a batch */
    size_t count;
};

static struct attachment batching_attachment;

static inline struct batching *
batching_of(const struct scheduler *s)
{
    return scheduler_state(s, &batching_attachment);
}

#ifdef IORING_SETUP_DEFER_TASKRUN

#include "scheduler/extra/batch_read/ring.c"

/* Fewer reads are cheaper one by one. */
#define SMALLEST_BATCH 4

/* The read buffer that io.c would allocate, and the largest that a batch does. */
#define USUAL_BUFFER 8192
#define LARGEST_BUFFER 16384

/* What a read's note says. A positive one is an errno. */
enum {
    NOTE_NONE = 0,
    NOTE_CONSIDERED = -1,
    NOTE_END_OF_STREAM = -2,
};

static ID id_sysread;

/* Whether the read of `task` can be in a batch. It is not asked again. */
static bool
batch_admits_p(const struct task *task, struct io_read *read)
{
    const struct rb_io *io = read->io;

    if (read->note != NOTE_NONE) return false;

    read->note = NOTE_CONSIDERED;
    if (io->rbuf.len || read->size > (size_t)(io->rbuf.ptr ? io->rbuf.capa : LARGEST_BUFFER)) return false;
    return !vm_in_method_p(task_running_fiber(task), id_sysread) && (rb_thread_alone() || !rb_thread_task_fd_in_use_p(io->fd));
}

/* This may run the GC, or raise, so it comes before any byte is taken. */
static struct receipt
batch_prepare(struct batching *batching, const struct io_read *read)
{
    struct rb_io *io = read->io;

    while (rb_darray_size(batching->ahead) <= (size_t)io->fd) rb_darray_append(&batching->ahead, false);
    if (!io->rbuf.ptr) {
        int capacity = read->size <= USUAL_BUFFER ? USUAL_BUFFER : LARGEST_BUFFER;

        io->rbuf.ptr = ALLOC_N(char, capacity);
        io->rbuf.capa = capacity;
    }
    return (struct receipt){io->fd, io->rbuf.ptr, read->size};
}

static void
batch_deliver(struct batching *batching, struct io_read *read, int result)
{
    if (result > 0) {
        read->io->rbuf.off = 0;
        read->io->rbuf.len = result;
        rb_darray_set(batching->ahead, read->io->fd, true);
        batching->count++;
    }
    else if (result != -EAGAIN && result != -EINTR && result != -ENOTSOCK) {
        read->note = result ? -result : NOTE_END_OF_STREAM;
    }
}

NOINLINE(static void batch_run(struct scheduler *s, struct io_read *own));

static void
batch_run(struct scheduler *s, struct io_read *own)
{
    struct io_read *reads[RING_SIZE] = {own};
    struct receipt receipts[RING_SIZE];
    const struct task *task = NULL;
    unsigned int count = 1;

    if (!batch_admits_p(current_task(s), own)) return;

    for (int seen = 1; seen < RING_SIZE && (task = next_ready_task(s, task)) != NULL; seen++) {
        struct io_read *read = operation_woken_read(task);

        if (read && batch_admits_p(task, read)) reads[count++] = read;
    }

    const struct ring *ring = count >= SMALLEST_BATCH ? ring_get() : NULL;
    if (!ring) return;

    for (unsigned int i = 0; i < count; i++) receipts[i] = batch_prepare(batching_of(s), reads[i]);
    ring_receive(ring, receipts, count, 0);
    for (unsigned int i = 0; i < count; i++) batch_deliver(batching_of(s), reads[i], receipts[i].result);
}

/* Takes what a batch has left in the read buffer, for this read or for one that was killed. */
static inline bool
batch_take(struct batching *batching, const struct io_read *read, ssize_t *result)
{
    struct rb_io *io = read->io;
    size_t size = read->size < (size_t)io->rbuf.len ? read->size : (size_t)io->rbuf.len;

    if ((size_t)io->fd >= rb_darray_size(batching->ahead) || !rb_darray_get(batching->ahead, io->fd)) return false;

    /* A read that was to fill the buffer has nothing to do. EINTR has its caller look again. */
    if (size && read->base == io->rbuf.ptr) {
        errno = EINTR;
        *result = -1;
    }
    else if (size) {
        memcpy(read->base, io->rbuf.ptr + io->rbuf.off, size);
        io->rbuf.off += (int)size;
        io->rbuf.len -= (int)size;
        *result = (ssize_t)size;
    }
    rb_darray_set(batching->ahead, io->fd, io->rbuf.len > 0);
    return size;
}

static bool
batch_serve(struct scheduler *s, struct io_read *read, bool announced, ssize_t *result)
{
    if (announced && read->note == NOTE_NONE && next_ready_task(s, NULL) && !ring_known_absent_p()) batch_run(s, read);

    int note = read->note;

    read->note = NOTE_NONE;
    if (note == NOTE_NONE || note == NOTE_CONSIDERED) return batch_take(batching_of(s), read, result);

    *result = note == NOTE_END_OF_STREAM ? 0 : -1;
    if (note > 0) errno = note;
    return true;
}

#endif /* IORING_SETUP_DEFER_TASKRUN */

static void
batch_free(struct scheduler *s, struct task *unused)
{
    rb_darray_free(batching_of(s)->ahead);
}

static size_t
batch_memsize(const struct scheduler *s)
{
    return rb_darray_capa(batching_of(s)->ahead);
}

static void
batch_count(const struct scheduler *s, VALUE stats)
{
    rb_hash_aset(stats, ID2SYM(rb_intern("batched_reads")), SIZET2NUM(batching_of(s)->count));
}

static void
batch_initialize(struct scheduler *s)
{
    scheduler_observe(s, MOMENT_FREED, batch_free);
}

static void
Init_scheduler_batch_read(void)
{
    static struct module module = {
        .scheduler_size = sizeof(struct batching),
        .initialize = batch_initialize,
        .memsize = batch_memsize,
        .count = batch_count,
    };

#ifdef IORING_SETUP_DEFER_TASKRUN
    if (pthread_key_create(&ring_key, ring_free) == 0) {
        id_sysread = rb_intern_const("sysread");
        module.after_fork = ring_after_fork;
        operation_set_server(batch_serve);
    }
#endif
    batching_attachment = module_attach(&module);
}
