/* The first task that is woken to read also reads for those that are ready behind it.
 *
 * Each call has the task's own buffer and size. Afterwards the task is like a thread whose read has
 * returned, and which waits for the GVL: to other fibers, threads and C extensions its read has happened.
 * A Timeout lets it have the bytes. If a kill or an exception comes before it runs, such a thread would
 * drop them. We put them in the IO's read buffer, for the next read. sysread refuses that buffer, so it
 * is never batched. IO::Buffer ignores that buffer, so its bytes are dropped.
 *
 * During the call the GVL is held, and neither Ruby code nor the GC runs. The memory that a task reads into
 * is locked or private, unless it is the IO's read buffer. Bytes that go there count as buffered at once,
 * and no such read is batched while another thread may be filling the same buffer.
 */

static ID id_sysread;

static inline bool
batch_fills_p(const struct plain_call *read)
{
    return read->base == read->io->rbuf.ptr;
}

/* Whether the read can join a batch. It gets one chance each time that it is woken. */
static bool
batch_admits_p(const struct task *task, struct plain_call *read)
{
    const struct rb_io *io = read->io;

    if (read->seen) return false;

    read->seen = true;
    if (!read->buffered) return true;
    if (io->rbuf.len || (io->rbuf.ptr && read->size > (size_t)io->rbuf.capa)) return false;
    return batch_fills_p(read) ? rb_thread_alone() || !rb_thread_task_fd_in_use_p(io->fd) : !vm_in_method_p(task_running_fiber(task), id_sysread);
}

static void
batch_deliver(struct plain_call *read, int result)
{
    /* The task's own try will tell what these mean. */
    if (result == -EAGAIN || result == -EINTR || result == -ENOTSOCK) return;

    read->made = true;
    read->result = result;
    if (result <= 0 || !batch_fills_p(read)) return;

    read->io->rbuf.off = 0;
    read->io->rbuf.len = result;
    read->result = -EINTR; /* which has its caller look at the buffer again */
}

NOINLINE(static void batch_gather(struct scheduler *s, struct plain_call *own));

static void
batch_gather(struct scheduler *s, struct plain_call *own)
{
    struct plain_call *reads[RING_SIZE] = {own};
    struct ring_call calls[RING_SIZE];
    const struct task *task = NULL;
    unsigned int count = 1;
    size_t room = LARGE_TRANSFER - own->size;

    if (own->size >= LARGE_TRANSFER || !batch_admits_p(current_task(s), own)) return;

    for (int looked = 1; looked < RING_SIZE && (task = next_ready_task(s, task)) != NULL; looked++) {
        struct plain_call *read = operation_woken_read(task);

        if (!read || read->size > room || !batch_admits_p(task, read)) continue;
        reads[count++] = read;
        room -= read->size;
    }

    const struct ring *ring = count >= SMALLEST_BATCH ? ring_get() : NULL;
    if (!ring) return;

    for (unsigned int i = 0; i < count; i++) calls[i] = (struct ring_call){reads[i]->base, reads[i]->size, reads[i]->io->fd};
    ring_perform(ring, IORING_OP_RECV, calls, count, 0);
    for (unsigned int i = 0; i < count; i++) batch_deliver(reads[i], calls[i].result);
    batching_of(s)->read_count += count;
}

/* Keeps the bytes of an interrupted read. They fit in the IO's buffer, unless another reader has used it meanwhile. */
static void
batch_put_back(const struct plain_call *read)
{
    const struct rb_io *io = read->io;

    if (!read->buffered || read->result <= 0 || io->fd < 0 || !(io->mode & FMODE_READABLE) || io->cbuf.len || io->wbuf.len) return;
    if (!io->rbuf.ptr || read->result <= io->rbuf.capa - io->rbuf.len) rb_io_ungetbyte(io->self, rb_str_new(read->base, read->result));
}

/* Notes the socket, so that the current task may reply to it through the outbox. */
static void
batch_served(struct scheduler *s, const struct plain_call *read)
{
    batching_of(s)->reply_fd = read->io->fd;
    batching_of(s)->reply_switches = scheduler_counts(s).switches;
}

static void
batch_read(struct scheduler *s, struct plain_call *read)
{
    if (read->woken && !read->seen && next_ready_task(s, NULL) && !ring_known_absent_p()) batch_gather(s, read);
    if (read->made) batch_served(s, read);
    read->seen = false;
}
