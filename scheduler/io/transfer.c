/* Reading and writing, in the cheapest way that cannot block each kind of file. */

#define TRANSFER_FROM_HOOK 0x100 /* a flag beside RB_FIBER_SCHEDULER_IO_*: the hook method calls, so skip overrides */

#if defined(HAVE_PREADV2) && defined(RWF_NOWAIT)
# define USE_RWF_NOWAIT 1
#else
# define USE_RWF_NOWAIT 0
#endif

struct transfer {
    struct operation op;
    const struct iovec *iov;
    int count;
    const rb_off_t *from;
    int flags;
    VALUE buffer; /* an IO::Buffer that must still be valid at each try, or false */
};

static size_t
transfer_size(const struct transfer *transfer)
{
    size_t size = 0;

    for (int i = 0; i < transfer->count; i++) size += transfer->iov[i].iov_len;
    return size;
}

static VALUE
transfer_plainly(void *argument)
{
    const struct transfer *transfer = argument;
    const struct iovec *iov = transfer->iov;
    int fd = transfer->op.descriptor->fd;
    ssize_t result;

    if (transfer->op.direction == POLLIN) {
        return (VALUE)(transfer->from ? pread(fd, iov->iov_base, iov->iov_len, *transfer->from) : read(fd, iov->iov_base, iov->iov_len));
    }
    if (transfer->from) return (VALUE)pwrite(fd, iov->iov_base, iov->iov_len, *transfer->from);

    result = transfer->count == 1 ? write(fd, iov->iov_base, iov->iov_len) : writev(fd, iov, transfer->count);

    /* macOS says so when the peer has just closed, and with some VPNs for ever (libuv, src/unix/stream.c). */
    if (result < 0 && errno == EPROTOTYPE) errno = ECONNRESET;
    return (VALUE)result;
}

static inline void
transfer_set_server(const struct call_server *server)
{
    call_server = server;
}

static inline ssize_t
transfer_on_socket(struct transfer *transfer)
{
    struct operation *op = &transfer->op;
    const struct iovec *iov = transfer->iov;
    int fd = op->descriptor->fd;

    if (call_server) {
        bool plain = op->plain.io && op->line;

        if (op->direction == POLLIN && plain) call_server->read(op->scheduler, &op->plain);
        if (op->direction == POLLOUT && plain && call_server->wants_write_p(op->scheduler, fd, iov->iov_len)) call_server->write(op->scheduler, &op->plain);
        else if (op->direction == POLLOUT) call_server->settle(op->scheduler);
        if (op->plain.made) return operation_take_served(op);
    }
    if (transfer->op.direction == POLLIN) return recv(fd, iov->iov_base, iov->iov_len, MSG_DONTWAIT);
    if (transfer->count == 1) return send(fd, iov->iov_base, iov->iov_len, MSG_DONTWAIT);

    struct msghdr message = {.msg_iov = (struct iovec *)iov, .msg_iovlen = transfer->count};
    return sendmsg(fd, &message, MSG_DONTWAIT);
}

#if USE_RWF_NOWAIT
/* gVisor ignores RWF_NOWAIT on pipes and terminals, so trying that flag could hang. Test with
 * flags that do not exist instead: a kernel that reads the flags refuses them. */
static bool
transfer_flags_heeded_p(void)
{
    enum {UNTRIED, HEEDED, IGNORED};
    static rb_atomic_t verdict = UNTRIED;
    rb_atomic_t known = RUBY_ATOMIC_LOAD(verdict);
    int ends[2];
    char byte = 0;

    if (LIKELY(known != UNTRIED) || pipe2(ends, O_CLOEXEC) < 0) return known == HEEDED;

    known = pwritev2(ends[1], &(struct iovec){&byte, 1}, 1, -1, ~0) < 0 ? HEEDED : IGNORED;
    close(ends[0]);
    close(ends[1]);
    RUBY_ATOMIC_SET(verdict, known);
    return known == HEEDED;
}
#endif

/* Fails with EOPNOTSUPP if the file or the kernel cannot do it. */
static ssize_t
transfer_fd_without_waiting(int fd, int direction, const struct iovec *iov, int count, const rb_off_t *from)
{
#if USE_RWF_NOWAIT
    if (ruby_backend_linux_calls && transfer_flags_heeded_p()) {
        ssize_t result = (direction == POLLIN ? preadv2 : pwritev2)(fd, iov, count, from ? *from : -1, RWF_NOWAIT);

        /* These may mean that the kernel refuses the flag; if not, the plain call fails with them too.
         * Other errors are returned now, since a socket reports its own only once (socket(7), SO_ERROR). */
        if (result >= 0 || !(errno == EOPNOTSUPP || errno == ENOSYS || errno == EPERM || errno == EINVAL)) return result;
    }
#endif
    errno = EOPNOTSUPP;
    return -1;
}

static ssize_t
transfer_without_waiting(const struct transfer *transfer)
{
    return transfer_fd_without_waiting(transfer->op.descriptor->fd, transfer->op.direction, transfer->iov, transfer->count, transfer->from);
}

/* Holds this thread, but releases the GVL if there are others, since the disk may be slow after all. */
static ssize_t
transfer_in_place(struct transfer *transfer)
{
    return (ssize_t)(rb_thread_alone() ? transfer_plainly(transfer) : rb_io_blocking_region(transfer->op.io, transfer_plainly, transfer));
}

static ssize_t
transfer_on_stream(struct transfer *transfer)
{
    struct operation *op = &transfer->op;
    struct scheduler *s = op->scheduler;
    ssize_t result;

    if (!blocking_mode_p(op->descriptor->fd)) return (ssize_t)transfer_plainly(transfer);
    if (!operation_ready_p(op)) {
        /* If no event reports end of file, only a read in a worker can find it. */
        if (op->direction == POLLIN && !scheduler_aborting_p(s) && rb_backend_hides_end_p(op->descriptor->fd) && operation_offload(op, transfer_plainly, transfer, &result)) return result;

        errno = EAGAIN;
        return -1;
    }

    /* A blocking fiber must not switch for a call that is ready, and small enough to return at once. */
    bool in_place = scheduler_blocking_p(s) && (op->direction == POLLIN ? !terminal_times_out_p(op->descriptor->fd) : transfer_size(transfer) <= PIPE_BUF);

    /* Waiting for a worker could lose a task's last output: an aborting scheduler kills
     * it at any wait, and an exit may cancel the report of its error. */
    if (scheduler_aborting_p(s) || (op->direction == POLLOUT && task_life(current_task(s)) == TASK_ENDING)) in_place = true;
    if (!in_place && operation_offload(op, transfer_plainly, transfer, &result)) return result;

    /* A pipe that is ready has room for this much (pipe(7)). */
    struct iovec part = transfer->iov[0];
    struct transfer small = *transfer;
    if (op->direction == POLLOUT && transfer_size(transfer) > PIPE_BUF) {
        for (int i = 1; !part.iov_len; i++) part = transfer->iov[i];
        if (part.iov_len > PIPE_BUF) part.iov_len = PIPE_BUF;
        small.iov = &part;
        small.count = 1;
    }
    return (ssize_t)rb_io_blocking_region(op->io, transfer_plainly, &small);
}

static ssize_t
transfer_on_tuned_socket(struct transfer *transfer)
{
    ssize_t result;

    if (!blocking_mode_p(transfer->op.descriptor->fd)) return (ssize_t)transfer_plainly(transfer);
    if (!operation_offload(&transfer->op, transfer_plainly, transfer, &result)) offload_refuse(errno);
    return result;
}

static ssize_t
transfer_on_disk(struct transfer *transfer)
{
    struct operation *op = &transfer->op;
    struct offload offload = {.scheduler = op->scheduler, .activity = "offload", .target = op->io->self};
    bool slow = transfer_size(transfer) >= LARGE_TRANSFER && !scheduler_blocking_p(op->scheduler);
    ssize_t result;

    if (!slow && op->direction == POLLIN && op->io->scheduling.file_kind == FILE_DISK) {
        result = transfer_without_waiting(transfer);

        /* Linux 5.9 and 5.10 may return 0 before the end (readv(2), BUGS), so the plain call decides. */
        if (result > 0 || (result < 0 && errno != EAGAIN && errno != EOPNOTSUPP)) return result;
        slow = result < 0 && errno == EAGAIN;
        if (result < 0 && !slow) op->io->scheduling.file_kind = FILE_OPAQUE_DISK;
    }

    if (slow && offload_worthwhile_p(op->scheduler) && descriptor_offload(&offload, op->descriptor, NULL, transfer_plainly, transfer, &result)) return result;
    return transfer_in_place(transfer);
}

/* Finds the IO's file_kind, without an fstat where it can: a duplex IO is taken for a socket,
 * and a file is just read if it is cached. Returns true if it has made that read. */
static bool
transfer_identify(struct transfer *transfer, ssize_t *result)
{
    struct rb_io *io = transfer->op.io;
    bool duplex = io->mode & FMODE_DUPLEX;

    if (!duplex && RB_TYPE_P(io->pathv, T_STRING) && !(io->mode & FMODE_EXTERNAL) && transfer->op.direction == POLLIN &&
        !(transfer->flags & RB_FIBER_SCHEDULER_IO_WHOLE) && transfer_size(transfer) < LARGE_TRANSFER) {
        *result = transfer_without_waiting(transfer);
        if (*result > 0 || (*result < 0 && errno != EAGAIN && errno != EOPNOTSUPP)) return true;
    }
    io->scheduling.file_kind = (int)(duplex ? socket_kind_of(io->fd) : file_kind_of(io));
    return false;
}

static inline ssize_t
transfer_attempt_natively(struct transfer *transfer)
{
    struct rb_io *io = transfer->op.io;
    ssize_t result;

    /* Its owner may have put a pipe behind the number. */
    if (UNLIKELY(io->mode & FMODE_EXTERNAL) && io->scheduling.file_kind >= FILE_DISK && file_kind_of(io) != FILE_DISK) {
        io->scheduling.file_kind = FILE_UNKNOWN;
    }
    if (UNLIKELY(io->scheduling.file_kind == FILE_UNKNOWN) && transfer_identify(transfer, &result)) return result;
    file_kind_refresh(io);

    if (io->scheduling.file_kind == FILE_SOCKET && !transfer->from) {
        /* macOS ignores MSG_DONTWAIT when sending (xnu, bsd/kern/uipc_socket.c, sosendcheck). */
        if (!ruby_backend_linux_calls && transfer->op.direction == POLLOUT) return transfer_on_stream(transfer);
        if ((result = transfer_on_socket(transfer)) >= 0 || errno != ENOTSOCK) return result;
        io->scheduling.file_kind = file_kind_of(io);
    }

    if (io->scheduling.file_kind >= FILE_DISK) return transfer_on_disk(transfer);
    if (transfer->from) return (ssize_t)transfer_plainly(transfer); /* ESPIPE, or a device */
    if (io->scheduling.file_kind == FILE_TUNED_SOCKET) return transfer_on_tuned_socket(transfer);

    if (io->scheduling.file_kind == FILE_PIPE) {
        if ((result = transfer_without_waiting(transfer)) >= 0 || errno != EOPNOTSUPP) return result;
        io->scheduling.file_kind = FILE_STREAM;
    }
    return transfer_on_stream(transfer);
}

static inline enum hook
transfer_hook(int direction, const rb_off_t *from)
{
    if (direction == POLLIN) return from ? HOOK_IO_PREAD : HOOK_IO_READ;
    return from ? HOOK_IO_PWRITE : HOOK_IO_WRITE;
}

/* Returns Qundef if no override applies. */
static VALUE
transfer_call_override(struct scheduler *s, int direction, VALUE io, VALUE buffer, const rb_off_t *from, size_t length, size_t offset)
{
    enum hook hook = transfer_hook(direction, from);

    if (from) return override_call(s, hook, 5, (VALUE[]){io, buffer, OFFT2NUM(*from), SIZET2NUM(length), SIZET2NUM(offset)});
    return override_call(s, hook, 4, (VALUE[]){io, buffer, SIZET2NUM(length), SIZET2NUM(offset)});
}

static VALUE
transfer_call_hook(VALUE arguments)
{
    const VALUE *argv = (VALUE *)arguments;
    const struct transfer *transfer = (struct transfer *)argv[0];

    return transfer_call_override(transfer->op.scheduler, transfer->op.direction, transfer->op.io->self, argv[1], transfer->from, 0, 0);
}

static VALUE
transfer_free_buffer(VALUE buffer)
{
    rb_io_buffer_try_unlock(buffer);
    return rb_io_buffer_free(buffer);
}

static ssize_t
transfer_attempt_by_hook(const struct transfer *transfer)
{
    const struct iovec *iov = transfer->iov;

    while (!iov->iov_len && iov + 1 < transfer->iov + transfer->count) iov++;

    int flags = RB_IO_BUFFER_LOCKED | (transfer->op.direction == POLLOUT ? RB_IO_BUFFER_READONLY : 0);
    VALUE argv[] = {(VALUE)transfer, rb_io_buffer_new(iov->iov_base, iov->iov_len, flags)};
    ssize_t result = rb_fiber_scheduler_io_result_apply(rb_ensure(transfer_call_hook, (VALUE)argv, transfer_free_buffer, argv[1]));

    if (result > (ssize_t)iov->iov_len) rb_raise(rb_eRangeError, "scheduler hook reported more bytes than the buffer holds");
    return result;
}

static ssize_t
transfer_attempt(struct operation *op)
{
    struct transfer *transfer = op->argument;

    if (UNLIKELY(transfer->buffer)) rb_io_buffer_get_bytes_for_reading(transfer->buffer, &(const void *){0}, &(size_t){0});
    if (UNLIKELY(op->descriptor->unreported_error) && op->direction == POLLOUT) {
        errno = op->descriptor->unreported_error;
        op->descriptor->unreported_error = 0;
        return -1;
    }
    if (!(transfer->flags & TRANSFER_FROM_HOOK) && override_applies_p(op->scheduler, transfer_hook(op->direction, transfer->from))) {
        return transfer_attempt_by_hook(transfer);
    }
    return transfer_attempt_natively(transfer);
}

static inline ssize_t
transfer_some(struct rb_io *io, int direction, const struct iovec *iov, int count, const rb_off_t *from, int flags, VALUE buffer)
{
    struct transfer transfer = {
        .op = {
            .scheduler = current_scheduler(),
            .io = io,
            .direction = direction,
            .once = flags & RB_FIBER_SCHEDULER_IO_ONCE,
            .attempt = transfer_attempt,
            .argument = &transfer,
            .timeout_message = "Blocking operation timed out!",
            .receives = direction == POLLIN && !from && iov->iov_len,
            .fills_read_buffer = iov->iov_base == io->rbuf.ptr,
            .unordered = from != NULL,
        },
        .iov = iov,
        .count = count,
        .from = from,
        .flags = flags,
        .buffer = buffer,
    };

    if (!from && !buffer && count == 1 && iov->iov_len) transfer.op.plain = (struct plain_call){io, iov->iov_base, iov->iov_len, !(flags & TRANSFER_FROM_HOOK)};
    if (from && *from < 0) { /* preadv2 would take -1 for "no position" */
        errno = EINVAL;
        return -1;
    }
    return operation_perform(&transfer.op);
}

/* Whether the plain system call would not have stopped short. */
static inline bool
transfer_goes_on_p(const struct rb_io *io, int direction, int flags)
{
    if (direction == POLLIN) return flags & RB_FIBER_SCHEDULER_IO_WHOLE && io->scheduling.file_kind == FILE_DISK;
    return !(flags & RB_FIBER_SCHEDULER_IO_ONCE) && io->scheduling.file_kind < FILE_DISK && io->scheduling.file_kind != FILE_TUNED_SOCKET && blocking_mode_p(io->fd);
}

static inline ssize_t
transfer_bytes(struct rb_io *io, int direction, void *base, size_t size, const rb_off_t *from, int flags, VALUE buffer)
{
    for (size_t total = 0;;) {
        struct iovec rest = {.iov_base = (char *)base + total, .iov_len = size - total};
        rb_off_t position = from ? *from + (rb_off_t)total : 0;
        ssize_t result = transfer_some(io, direction, &rest, 1, from ? &position : NULL, flags, buffer);

        /* We must return the count, and a socket reports its error only once. So keep that for the next write. */
        if (result < 0 && total && direction == POLLOUT && io->scheduling.file_kind == FILE_SOCKET && current_scheduler()) {
            descriptor_get(current_scheduler(), io->fd)->unreported_error = errno;
        }
        if (result <= 0) return total ? (ssize_t)total : result;
        total += result;
        if (total == size || !current_scheduler() || !transfer_goes_on_p(io, direction, flags)) return (ssize_t)total;
    }
}

static ssize_t
transfer_write(struct rb_io *io, const void *base, size_t size)
{
    return transfer_bytes(io, POLLOUT, (void *)base, size, NULL, 0, Qfalse);
}

static VALUE
transfer_io_memory(VALUE front, struct rb_io *io, int direction, void *base, size_t size, const rb_off_t *from, int flags)
{
    ssize_t result = transfer_bytes(io, direction, base, size, from, flags, Qfalse);

    return rb_fiber_scheduler_io_result(result, result < 0 ? errno : 0);
}

static VALUE
transfer_io_writev(VALUE front, struct rb_io *io, const struct iovec *iov, int count)
{
    ssize_t result = transfer_some(io, POLLOUT, iov, count, NULL, 0, Qfalse);

    return rb_fiber_scheduler_io_result(result, result < 0 ? errno : 0);
}

static void
Init_scheduler_transfer(void)
{
    scheduler_hooks()->io_memory = transfer_io_memory;
    scheduler_hooks()->io_writev = transfer_io_writev;
}
