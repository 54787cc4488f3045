/* A task whose read was in a batch leaves its reply in the *outbox*, and parks until that is flushed:
 * when it is full, and at the end of the round. The writers then go on first.
 *
 * To all others this is a thread that has entered its write, and has yet to make the system call.
 * The task has the IO's write lock, its place in line and bytes that cannot change, as for any wait.
 * It gets the call's result, and writes the rest of a partial one in the usual way. The replies are
 * sent before whatever could pass or lose them: an interrupt of that wait, any other write to a socket,
 * a close, a shutdown, and the end of the process.
 *
 * The round may not end soon: a task computes, a C function blocks, or another thread has the GVL.
 * So a worker, the *courier*, looks now and then. It sends any reply that was there at its last look.
 */

/* Larger writes are mostly copying, and may not fit. */
#define LARGEST_REPLY 16384

/* Other fibers may change an IO::Buffer, so such a reply is copied to the stack. */
#define LARGEST_COPY 1024

#define COURIER_INTERVAL_NSEC 400000

/* It leaves after so many looks at an outbox that is not in use. */
#define COURIER_IDLE_LOOKS 25

struct reply {
    struct plain_call *call;
    int fd;
    struct task_wait *wait; /* NULL if its task is not parked */
};

/* These two need the lock. They leave the replies in the outbox. */

static void
outbox_send_plainly(const struct outbox *outbox)
{
    for (unsigned int i = 0; i < outbox->count; i++) {
        struct plain_call *call = outbox->replies[i]->call;
        if (call->made) continue;

        ssize_t result = send(outbox->replies[i]->fd, call->base, call->size, MSG_DONTWAIT);
        call->result = result < 0 ? -errno : result;
        call->made = true;
    }
}

static void
outbox_send_by_ring(const struct outbox *outbox, const struct ring *ring)
{
    struct plain_call *writes[RING_SIZE];
    struct ring_call calls[RING_SIZE];
    unsigned int count = 0;

    for (unsigned int i = 0; i < outbox->count; i++) {
        struct plain_call *write = outbox->replies[i]->call;
        if (write->made) continue;

        calls[count] = (struct ring_call){write->base, write->size, outbox->replies[i]->fd};
        writes[count++] = write;
    }
    if (count) ring_perform(ring, IORING_OP_SEND, calls, count, 0);

    /* io_uring raises no SIGPIPE, so that call is made again. So is one that it did not take. */
    for (unsigned int i = 0; i < count; i++) {
        writes[i]->result = calls[i].result;
        writes[i]->made = calls[i].result != -EPIPE && calls[i].result != -EAGAIN;
    }
}

static void
outbox_flush(struct scheduler *s, struct task *unused)
{
    struct outbox *outbox = &batching_of(s)->outbox;
    int error = errno;

    if (!outbox->count) return;

    const struct ring *ring = outbox->count > 1 ? ring_get() : NULL;

    pthread_mutex_lock(&outbox->lock);
    if (ring) outbox_send_by_ring(outbox, ring);
    outbox_send_plainly(outbox);

    unsigned int count = outbox->count;
    outbox->count = 0;
    outbox->flushes++;
    pthread_mutex_unlock(&outbox->lock);

    while (count-- > 0) {
        struct task_wait *wait = outbox->replies[count]->wait;
        if (!wait) continue;

        wait_wake(s, wait, WAIT_WOKEN);
        if (task_queued_p(wait->task)) loop_run_next(s, wait->task);
    }
    errno = error;
}

static void *
courier_work(void *argument)
{
    struct outbox *outbox = argument;
    unsigned int flushes = 0, idle_looks = 0;
    bool found = false;

    for (bool attended = true; attended;) {
        nanosleep(&(struct timespec){0, COURIER_INTERVAL_NSEC}, NULL);
        if (pthread_mutex_trylock(&outbox->lock) != 0) continue;

        bool flushed = outbox->flushes != flushes;
        if (found && !flushed) outbox_send_plainly(outbox);

        found = outbox->count > 0;
        flushes = outbox->flushes;
        idle_looks = found || flushed ? 0 : idle_looks + 1;
        if (idle_looks == COURIER_IDLE_LOOKS) outbox->attended = false;
        attended = outbox->attended;
        pthread_mutex_unlock(&outbox->lock);
    }
    return NULL;
}

/* Waits until the last courier, if any, has ended. `attended` must be false. */
static void
courier_await(struct outbox *outbox)
{
    while (outbox->courier.function && rb_pool_state(&outbox->courier, COURIER_INTERVAL_NSEC) != JOB_DONE) continue;
    outbox->courier.function = NULL;
}

/* Needs the lock. Returns false if there is no worker. */
static bool
courier_start(struct outbox *outbox)
{
    courier_await(outbox);
    outbox->courier = (struct pool_job){.function = courier_work, .data = outbox};
    outbox->attended = rb_pool_submit(&outbox->courier) == 0;
    if (!outbox->attended) outbox->courier.function = NULL;
    return outbox->attended;
}

/* Sends the replies now. Their tasks are woken at the next flush, by the scheduler's own thread. */
static void
batch_settle(const struct scheduler *s)
{
    struct outbox *outbox = &batching_of(s)->outbox;

    if (LIKELY(!outbox->count)) return;

    int error = errno;

    pthread_mutex_lock(&outbox->lock);
    outbox_send_plainly(outbox);
    pthread_mutex_unlock(&outbox->lock);
    errno = error;
}

/* Only the first write to the socket that the task has just read from, and only if others will join it. */
static bool
batch_wants_write_p(const struct scheduler *s, int fd, size_t size)
{
    const struct batching *batching = batching_of(s);

    if (fd != batching->reply_fd || batching->reply_switches != scheduler_counts(s).switches || size > LARGEST_REPLY) return false;

    /* An aborting scheduler kills a task at any wait. */
    return (batching->outbox.count || next_ready_task(s, NULL)) && task_may_switch_p(s, AFTER_A_TURN) && !scheduler_aborting_p(s);
}

static void
batch_post(struct scheduler *s, struct plain_call *call)
{
    struct batching *batching = batching_of(s);
    struct outbox *outbox = &batching->outbox;
    struct task_wait wait = wait_new_event(s, "io", call->io->self, NO_DEADLINE);
    struct reply reply = {call, call->io->fd};
    rb_execution_context_t *ec = wait.ec;
    enum ruby_tag_type state = TAG_NONE;

    pthread_mutex_lock(&outbox->lock);
    bool attended = outbox->attended || courier_start(outbox);
    if (attended) outbox->replies[outbox->count++] = &reply;
    pthread_mutex_unlock(&outbox->lock);
    if (!attended) return;

    unsigned int flushes = outbox->flushes;

    batching->write_count++;
    if (outbox->count < RING_SIZE) {
        /* A write that fits is no place for a Timeout. */
        wait.spares_timeouts = true;
        wait.events = POLLOUT;
        reply.wait = &wait;
        VM_PROTECT(ec, state, wait_park(s, &wait));
        reply.wait = NULL;
    }
    if (outbox->flushes == flushes) outbox_flush(s, NULL);
    if (state != TAG_NONE) EC_JUMP_TAG(ec, state);
}

static void
batch_write(struct scheduler *s, struct plain_call *call)
{
    void *base = call->base;

    batching_of(s)->reply_fd = -1;
    if (!call->buffered && call->size > LARGEST_COPY) {
        batch_settle(s);
        return;
    }
    if (!call->buffered) call->base = memcpy(ALLOCA_N(char, call->size), base, call->size);
    batch_post(s, call);
    call->base = base;
}

static void (*plain_checkpoint)(VALUE);

/* It comes before the non-blocking calls that others make by themselves. */
static void
batch_checkpoint(VALUE front)
{
    plain_checkpoint(front);
    rb_builtin_scheduler_send_replies();
}

static void
outbox_removed(struct scheduler *s, struct task *unused)
{
    struct outbox *outbox = &batching_of(s)->outbox;

    pthread_mutex_lock(&outbox->lock);
    outbox_send_plainly(outbox);
    outbox->count = 0;
    outbox->attended = false;
    pthread_mutex_unlock(&outbox->lock);
    courier_await(outbox);
}

/* The parent sends the replies, and has the courier. */
static void
outbox_forked(struct scheduler *s, struct task *survivor)
{
    struct outbox *outbox = &batching_of(s)->outbox;

    for (unsigned int i = 0; i < outbox->count; i++) {
        struct plain_call *call = outbox->replies[i]->call;

        call->made = true;
        call->result = (ssize_t)call->size;
    }
    *outbox = (struct outbox){.lock = PTHREAD_MUTEX_INITIALIZER};
}

static void
outbox_initialize(struct scheduler *s)
{
    batching_of(s)->reply_fd = -1;
    batching_of(s)->outbox = (struct outbox){.lock = PTHREAD_MUTEX_INITIALIZER};
    scheduler_observe(s, MOMENT_ROUND, outbox_flush);
    scheduler_observe(s, MOMENT_REMOVED, outbox_removed);
    scheduler_observe(s, MOMENT_FREED, outbox_removed);
    scheduler_observe(s, MOMENT_FORKED, outbox_forked);
}
